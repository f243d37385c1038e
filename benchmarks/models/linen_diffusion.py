"""A diffusion U-Net without attention, and a latent decoder, in Flax Linen with group norm."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.models.linen import model_of
from benchmarks.models.model import DTYPE, SIDE, Model, Variant

GROUPS = 32
LATENT_CHANNELS = 4
_TIME_FEATURES = 128


def activated(x: jax.Array, dtype: Any, name: str | None = None) -> jax.Array:
    return nn.silu(nn.GroupNorm(GROUPS, dtype=dtype, name=name)(x))


def doubled(x: jax.Array) -> jax.Array:
    return x.repeat(2, 1).repeat(2, 2)


class Block(nn.Module):
    """Its layers have the names that Diffusers gives them."""

    width: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array | None = None) -> jax.Array:
        conv = functools.partial(nn.Conv, self.width, dtype=self.dtype)
        y = conv((3, 3), name="conv1")(activated(x, self.dtype, "norm1"))
        if time is not None:
            y += nn.Dense(self.width, dtype=self.dtype)(time)[:, None, None]
        y = conv((3, 3), name="conv2")(activated(y, self.dtype, "norm2"))
        return y + (x if x.shape == y.shape else conv((1, 1), name="conv_shortcut")(x))


class UNet(nn.Module):
    widths: tuple[int, ...]
    depth: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), dtype=self.dtype)
        angles = jnp.outer(jnp.arange(len(x)), jnp.geomspace(1, 1e-4, _TIME_FEATURES))
        time = nn.silu(nn.Dense(4 * self.widths[0], dtype=self.dtype)(jnp.sin(angles)))
        skips = [x := conv(self.widths[0])(x)]
        for level, width in enumerate(self.widths):
            if level:
                skips.append(x := conv(x.shape[-1], strides=2, padding=1)(x))
            for _ in range(self.depth):
                skips.append(x := Block(width, self.dtype)(x, time))
        x = Block(self.widths[-1], self.dtype)(x, time)
        for level, width in reversed(list(enumerate(self.widths))):
            for _ in range(self.depth + 1):
                x = Block(width, self.dtype)(jnp.concatenate([x, skips.pop()], -1), time)
            x = conv(width)(doubled(x)) if level else x
        return conv(3)(activated(x, self.dtype))


class Decoder(nn.Module):
    """Stable Diffusion's, without the attention in its middle."""

    widths: tuple[int, ...] = (512, 512, 256, 128)
    depth: int = 3
    dtype: Any = DTYPE

    @nn.compact
    def __call__(self, x: jax.Array, training: bool = False) -> jax.Array:
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), dtype=self.dtype)
        x = conv(self.widths[0], name="conv_in")(x)
        for index in range(self.depth - 1):
            x = Block(self.widths[0], self.dtype, name=f"mid_block.resnets.{index}")(x)
        for level, width in enumerate(self.widths):
            if level:
                x = conv(x.shape[-1], name=f"up_blocks.{level - 1}.upsamplers.0.conv")(doubled(x))
            for index in range(self.depth):
                x = Block(width, self.dtype, name=f"up_blocks.{level}.resnets.{index}")(x)
        return conv(3, name="conv_out")(activated(x, self.dtype, "conv_norm_out"))


def _scaled(side: int, channels: int) -> tuple[int, ...]:
    """64×64 at the benchmark's own side, and always a multiple of 8."""
    return *[8 * max(8 * side // SIDE, 1)] * 2, channels


def unet(variant: Variant, shallow: bool, disable: Sequence[str] = (), dtype: Any = DTYPE) -> Model:
    net = UNet((64, 128), 1, dtype) if shallow else UNet((128, 256, 256, 512), 2, dtype)
    shape = functools.partial(_scaled, channels=3)
    model = model_of(net, variant, disable, example_shape=shape, dtype=dtype, batch_divisor=2)
    return dataclasses.replace(model, phases=("training", "inference"), takes_our_layer=False)


def decoder(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    net = Decoder((64, 64), 1) if shallow else Decoder()
    shape = functools.partial(_scaled, channels=LATENT_CHANNELS)
    model = model_of(net, variant, disable, example_shape=shape, batch_divisor=32)
    return dataclasses.replace(model, phases=("inference",), takes_our_layer=False)
