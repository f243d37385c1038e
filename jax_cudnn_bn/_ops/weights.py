"""A convolution's weights as it reads them: times a folded norm's gain, and then rounded."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax


class Part(NamedTuple):
    """One result: a layer's weights, or the shift of its folded norm.

    Attributes:
      order: its axes as cuDNN wants them in memory, with the outputs first.
      has_gain: whether a vector follows its array among the operands.
    """

    order: tuple[int, ...]
    has_gain: bool = False

    def formula(self, dtype: Any, array: jax.Array, gain: jax.Array | None = None) -> jax.Array:
        if gain is not None:
            array = array.astype(gain.dtype) * lax.expand_dims(gain, self.order[1:])
        return array.astype(dtype)


SHIFT = Part((0,))


def each(parts: Sequence[Part], *lists: Sequence[Any]) -> Iterator[Any]:
    """Every part, with its share of lists that have an entry for each operand."""
    start = 0
    for part in parts:
        end = start + 1 + part.has_gain
        yield part, *(tuple(entries[start:end]) for entries in lists)
        start = end


def formula(parts: Sequence[Part], dtype: Any, *operands: jax.Array) -> list[jax.Array]:
    return [part.formula(dtype, *own) for part, own in each(parts, operands)]
