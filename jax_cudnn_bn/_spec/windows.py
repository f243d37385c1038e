"""The geometry of a max pool."""

import dataclasses
import math

# Bounds the unrolled code, and keeps a position within a window in one byte.
MAX_POSITIONS = 64


@dataclasses.dataclass(frozen=True)
class Window:
    """A pool's geometry along one axis of `length` elements."""

    length: int
    size: int
    stride: int
    padding: tuple[int, int]

    @property
    def count(self) -> int:
        return (self.length + sum(self.padding) - self.size) // self.stride + 1

    @property
    def overlap(self) -> int:
        """The most windows that share an element."""
        return math.ceil(self.size / self.stride)

    @property
    def span(self) -> int:
        """The size rounded up to whole strides."""
        return self.overlap * self.stride


# One entry for each axis of x; None where it is not pooled.
Windows = tuple[Window | None, ...]


def pooled_shape(shape: tuple[int, ...], windows: Windows | None) -> tuple[int, ...]:
    pairs = zip(shape, windows or [None] * len(shape), strict=True)
    return tuple(window.count if window else size for size, window in pairs)
