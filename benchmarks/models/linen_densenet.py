"""DenseNet-121 in Flax Linen, whose norms come before its convolutions and read concatenations."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.linen import model_of, norm_of
from benchmarks.models.linen_resnet import Conv
from benchmarks.models.model import CLASSES, DTYPE, Model, Variant

GROWTH = 32


class DenseNet(nn.Module):
    depths: tuple[int, ...]
    batch_norm: type[nn.BatchNorm]

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def activated(x: jax.Array) -> jax.Array:
            return nn.relu(self.batch_norm(not training, momentum=0.9, dtype=DTYPE)(x))

        x = activated(Conv(2 * GROWTH, (7, 7), 2, padding=3)(x))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            if stage:
                x = nn.avg_pool(Conv(x.shape[-1] // 2, (1, 1))(activated(x)), (2, 2), (2, 2))
            for _ in range(depth):
                y = Conv(4 * GROWTH, (1, 1))(activated(x))
                x = jnp.concatenate([x, Conv(GROWTH, (3, 3))(activated(y))], -1)
        return nn.Dense(CLASSES, dtype=DTYPE)(activated(x).mean((1, 2)))


def densenet121(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    net = DenseNet((2, 1) if shallow else (6, 12, 24, 16), norm_of(variant))
    return model_of(net, variant, disable)
