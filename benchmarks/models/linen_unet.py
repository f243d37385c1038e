"""A U-Net in Flax Linen, with leaky ReLUs and with biases on its convolutions."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.linen import model_of, norm_of
from benchmarks.models.model import DTYPE, Model, Variant

PIXEL_CLASSES = 8


class UNet(nn.Module):
    widths: tuple[int, ...]
    batch_norm: type[nn.BatchNorm]

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def twice(x: jax.Array, width: int) -> jax.Array:
            for _ in range(2):
                x = nn.Conv(width, (3, 3), dtype=DTYPE)(x)
                x = nn.leaky_relu(self.batch_norm(not training, momentum=0.9, dtype=DTYPE)(x))
            return x

        skips = []
        for width in self.widths[:-1]:
            skips.append(twice(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = twice(x, self.widths[-1])
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2), dtype=DTYPE)(x)
            x = twice(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return nn.Conv(PIXEL_CLASSES, (1, 1), dtype=DTYPE)(x)


def unet(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    net = UNet((32, 64) if shallow else (32, 64, 128, 256), norm_of(variant))
    return model_of(net, variant, disable, batch_divisor=4)
