"""ResNet-50 v1.5 in Flax Linen, channels last."""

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

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(self.norm()(Conv(self.width, (1, 1))(x)))
        y = nn.relu(self.norm()(Conv(self.width, (3, 3), self.stride)(y)))
        y = self.norm(name="last_norm")(Conv(4 * self.width, (1, 1))(y))
        if x.shape != y.shape:
            x = self.norm()(Conv(4 * self.width, (1, 1), self.stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    depths: tuple[int, ...]
    batch_norm: type[nn.BatchNorm]
    norm_dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        norm = functools.partial(
            self.batch_norm, use_running_average=not training, momentum=0.9, dtype=self.norm_dtype
        )
        x = nn.relu(norm()(Conv(64, (7, 7), 2, padding=3)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                x = Bottleneck(64 << stage, 2 if stage and not block else 1, norm)(x)
        return nn.Dense(CLASSES, dtype=DTYPE)(x.mean((1, 2)))


def resnet50(
    variant: Variant, shallow: bool, disable: Sequence[str] = (), norm_dtype: Any = DTYPE
) -> Model:
    net = ResNet((2,) if shallow else (3, 4, 6, 3), norm_of(variant), norm_dtype)
    return model_of(net, variant, disable)
