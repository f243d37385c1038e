"""A backbone like YOLOv8-s's in Flax Linen, which splits and concatenates around every block."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.linen import model_of, norm_of
from benchmarks.models.linen_resnet import Conv
from benchmarks.models.model import CLASSES, DTYPE, SIDE, Model, Variant

_SIDE = 640
_STRIDE = 32


class Backbone(nn.Module):
    """Each of the `stages` is a width and a number of bottlenecks."""

    stages: tuple[tuple[int, int], ...]
    batch_norm: type[nn.BatchNorm]

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def layer(x: jax.Array, width: int, side: int = 1, stride: int = 1) -> jax.Array:
            x = Conv(width, (side, side), stride, padding=side // 2)(x)
            return nn.silu(self.batch_norm(not training, momentum=0.97, dtype=DTYPE)(x))

        x = layer(x, 32, 3, 2)
        for width, depth in self.stages:
            pieces = jnp.split(layer(layer(x, width, 3, 2), width), 2, -1)
            for _ in range(depth):
                pieces.append(pieces[-1] + layer(layer(pieces[-1], width // 2, 3), width // 2, 3))
            x = layer(jnp.concatenate(pieces, -1), width)
        pieces = [layer(x, width // 2)]
        for _ in range(3):
            pieces.append(nn.max_pool(pieces[-1], (5, 5), padding="SAME"))
        x = layer(jnp.concatenate(pieces, -1), width)
        return nn.Dense(CLASSES, dtype=DTYPE)(x.mean((1, 2)))


def backbone(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    stages = ((64, 1), (128, 2), (256, 2), (512, 1))
    net = Backbone(stages[:1] if shallow else stages, norm_of(variant))
    return model_of(net, variant, disable, example_shape=_image, batch_divisor=4)


def _image(side: int) -> tuple[int, ...]:
    return *[_STRIDE * max(_SIDE * side // SIDE // _STRIDE, 1)] * 2, 3
