"""A Conformer's convolution modules in Flax Linen, without the attention between them."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from benchmarks.models.linen import model_of, norm_of
from benchmarks.models.model import CLASSES, DTYPE, SIDE, Model, Variant

FRAMES, WIDTH, WINDOW = 500, 512, 31


class Conformer(nn.Module):
    depth: int
    batch_norm: type[nn.BatchNorm]

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for _ in range(self.depth):
            y = nn.glu(nn.Dense(2 * WIDTH, dtype=DTYPE)(nn.LayerNorm(dtype=DTYPE)(x)))
            y = nn.Conv(WIDTH, (WINDOW,), feature_group_count=WIDTH, dtype=DTYPE)(y)
            y = nn.swish(self.batch_norm(not training, momentum=0.9, dtype=DTYPE)(y))
            x = x + nn.Dense(WIDTH, dtype=DTYPE)(y)
        return nn.Dense(CLASSES, dtype=DTYPE)(x.mean(1))


def conformer(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    net = Conformer(1 if shallow else 4, norm_of(variant))
    return model_of(net, variant, disable, example_shape=_sequence, batch_divisor=2)


def _sequence(side: int) -> tuple[int, ...]:
    """Smaller images mean shorter sequences."""
    return FRAMES * side // SIDE, WIDTH
