"""ResNet-50 v1.5, and a ResNet-18 for small images, in Flax Linen with channels last."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax

from benchmarks.models.linen import model_of, norm_of
from benchmarks.models.model import CLASSES, DTYPE, Model, Variant

Conv = functools.partial(nn.Conv, use_bias=False, dtype=DTYPE)


class Bottleneck(nn.Module):
    width: int
    stride: int
    norm: Callable[..., nn.Module]
    dtype: Any = DTYPE

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(Conv, dtype=self.dtype)
        y = nn.relu(self.norm()(conv(self.width, (1, 1))(x)))
        y = nn.relu(self.norm()(conv(self.width, (3, 3), self.stride)(y)))
        y = self.norm(name="last_norm")(conv(4 * self.width, (1, 1))(y))
        if x.shape != y.shape:
            x = self.norm()(conv(4 * self.width, (1, 1), self.stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    depths: tuple[int, ...]
    layer: type[nn.Module]
    norm_dtype: Any
    dtype: Any = DTYPE

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        norm = functools.partial(self.layer, dtype=self.norm_dtype)
        if self.layer is not nn.GroupNorm:
            norm = functools.partial(norm, use_running_average=not training, momentum=0.9)
        x = nn.relu(norm()(Conv(64, (7, 7), 2, padding=3, dtype=self.dtype)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                x = Bottleneck(64 << stage, 2 if stage and not block else 1, norm, self.dtype)(x)
        return nn.Dense(CLASSES, dtype=self.dtype)(x.mean((1, 2)))


class SmallResNet(nn.Module):
    """With basic blocks, and all types left at Flax's default."""

    widths: tuple[int, ...]
    batch_norm: type[nn.BatchNorm]

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def layer(x: jax.Array, width: int, side: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(width, (side, side), stride, use_bias=False)(x)
            return self.batch_norm(not training, momentum=0.9)(x)

        x = nn.relu(layer(x, 64, 3))
        for width in self.widths:
            stride = width // x.shape[-1]
            y = layer(nn.relu(layer(x, width, 3, stride)), width, 3)
            x = nn.relu(y + (x if stride == 1 else layer(x, width, 1, stride)))
        return nn.Dense(10)(x.mean((1, 2)))


def _depths(shallow: bool) -> tuple[int, ...]:
    return (2,) if shallow else (3, 4, 6, 3)


def resnet50(
    variant: Variant,
    shallow: bool,
    disable: Sequence[str] = (),
    dtype: Any = DTYPE,
    has_norm_dtype: bool = True,
) -> Model:
    net = ResNet(_depths(shallow), norm_of(variant), dtype if has_norm_dtype else None, dtype)
    return model_of(net, variant, disable, dtype=dtype)


def resnet50_stored_in(dtype: Any, *arguments: Any, **keywords: Any) -> Model:
    """For serving, with every parameter and statistic cast beforehand."""
    model = resnet50(*arguments, **keywords, dtype=dtype)
    params, stats = jax.tree.map(lambda leaf: leaf.update(dtype=dtype), (model.params, model.stats))
    return dataclasses.replace(model, params=params, stats=stats, phases=("inference",))


def resnet50_group_norm(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    model = model_of(ResNet(_depths(shallow), nn.GroupNorm, DTYPE), variant, disable)
    return dataclasses.replace(model, phases=("training", "inference"), takes_our_layer=False)


def small_resnet(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    widths = (64, 128) if shallow else (64, 64, 128, 128, 256, 256, 512, 512)
    net = SmallResNet(widths, norm_of(variant))
    return model_of(net, variant, disable, example_shape=lambda _: (32, 32, 3), dtype="float32")
