"""The layers that are timed."""

import dataclasses
import math

import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Layer:
    """Channels are last. Both ends are padded by half a window, which every contender can do.

    Attributes:
      activation: that of the norm before the layer.
      checks_scaling: whether it is also timed at ten times the batch.
    """

    sides: tuple[int, ...]
    channels: int
    window: int = 3
    stride: int = 1
    activation: str = "relu6"
    dtype: str = "bfloat16"
    batch: int = 128
    checks_scaling: bool = dataclasses.field(default=False, compare=False)

    def __str__(self) -> str:
        shape, window = ("×".join(map(str, sizes)) for sizes in (self.x_shape, self.windows))
        return f"{shape}, {window}/{self.stride}, {self.dtype} {self.activation}"

    @property
    def windows(self) -> tuple[int, ...]:
        return (self.window,) * len(self.sides)

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.batch, *self.sides, self.channels

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self.batch, *(-(-side // self.stride) for side in self.sides), self.channels

    @property
    def input_bytes(self) -> int:
        """Of x and dy."""
        return (math.prod(self.x_shape) + math.prod(self.y_shape)) * jnp.dtype(self.dtype).itemsize

    def tenfold(self) -> "Layer":
        return dataclasses.replace(self, batch=10 * self.batch)

    def shrunk(self) -> "Layer":
        return dataclasses.replace(self, sides=(9,) * len(self.sides), channels=16, batch=8)


LAYERS = [
    # MobileNetV2.
    Layer((112, 112), 32),
    Layer((112, 112), 96, stride=2),
    Layer((56, 56), 144, checks_scaling=True),
    Layer((28, 28), 192, stride=2),
    Layer((14, 14), 576),
    Layer((7, 7), 960),
    Layer((56, 56), 144, dtype="float32"),
    # EfficientNet-B0.
    Layer((56, 56), 144, 5, 2, "silu", checks_scaling=True),
    Layer((28, 28), 240, 5, 1, "silu"),
    Layer((7, 7), 1152, 5, 1, "silu"),
    # Wider windows.
    Layer((14, 14), 384, 7, 1, "hard_swish"),
    Layer((500,), 512, 31, 1, "silu", batch=64, checks_scaling=True),
]
