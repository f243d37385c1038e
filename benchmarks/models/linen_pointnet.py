"""PointNet's classifier in Flax Linen and float32, without its two alignment networks."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from benchmarks.models.linen import model_of, norm_of
from benchmarks.models.model import SIDE, Model, Variant

POINTS, SHAPES = 2048, 40


class PointNet(nn.Module):
    widths: tuple[int, ...]
    batch_norm: type[nn.BatchNorm]

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def layers(x: jax.Array, *widths: int) -> jax.Array:
            for width in widths:
                x = nn.relu(self.batch_norm(not training, momentum=0.9)(nn.Dense(width)(x)))
            return x

        return nn.Dense(SHAPES)(layers(layers(x, *self.widths).max(1), 512, 256))


def pointnet(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    net = PointNet((64, 128) if shallow else (64, 64, 64, 128, 1024), norm_of(variant))
    # Rounding decides which points win. From the third step on, Flax's own loss in TF32 is up to 3%
    # from that at the highest precision.
    options = {"example_shape": _cloud, "batch_divisor": 2, "checked_steps": 2}
    return model_of(net, variant, disable, dtype="float32", **options)


def _cloud(side: int) -> tuple[int, ...]:
    """Smaller images mean fewer points."""
    return POINTS * side // SIDE, 3
