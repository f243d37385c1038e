"""MobileNetV2 and EfficientNet-B0 in Flax NNX, channels last, without dropout."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

import jax_cudnn_bn.nnx
from benchmarks.models.model import CLASSES, DTYPE, Model, Variant


@dataclasses.dataclass(frozen=True)
class Design:
    """Each stage is (expansion, width, blocks, stride, kernel side)."""

    stages: tuple[tuple[int, int, int, int, int], ...]
    activation: Callable[[jax.Array], jax.Array]
    squeeze_excite: bool


MOBILENET_V2 = Design(
    stages=(
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 32, 3, 2, 3),
        (6, 64, 4, 2, 3),
        (6, 96, 3, 1, 3),
        (6, 160, 3, 2, 3),
        (6, 320, 1, 1, 3),
    ),
    activation=jax.nn.relu6,
    squeeze_excite=False,
)
EFFICIENTNET_B0 = Design(
    stages=(
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 40, 2, 2, 5),
        (6, 80, 3, 2, 3),
        (6, 112, 3, 1, 5),
        (6, 192, 4, 2, 5),
        (6, 320, 1, 1, 3),
    ),
    activation=jax.nn.silu,
    squeeze_excite=True,
)


class ConvNorm(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        side: int = 1,
        *,
        batch_norm: type[nnx.BatchNorm],
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (side, side), use_bias=False, dtype=DTYPE, rngs=rngs, **options
        )
        self.norm = batch_norm(outputs, momentum=0.9, dtype=DTYPE, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class SqueezeExcite(nnx.Module):
    def __init__(self, width: int, squeezed: int, rngs: nnx.Rngs) -> None:
        self.squeeze = nnx.Linear(width, squeezed, dtype=DTYPE, rngs=rngs)
        self.excite = nnx.Linear(squeezed, width, dtype=DTYPE, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        summary = jax.nn.silu(self.squeeze(x.mean((1, 2), keepdims=True)))
        return x * jax.nn.sigmoid(self.excite(summary))


class InvertedResidual(nnx.Module):
    def __init__(
        self,
        design: Design,
        layer: Callable[..., ConvNorm],
        widths: tuple[int, int, int],
        stride: int,
        side: int,
        rngs: nnx.Rngs,
    ) -> None:
        inputs, hidden, outputs = widths
        self.activation = design.activation
        self.expand = layer(inputs, hidden) if hidden != inputs else None
        self.depthwise = layer(hidden, hidden, side, strides=stride, feature_group_count=hidden)
        self.gate = SqueezeExcite(hidden, inputs // 4, rngs) if design.squeeze_excite else None
        self.last_norm = layer(hidden, outputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.activation(self.expand(x)) if self.expand else x
        y = self.activation(self.depthwise(y))
        y = self.last_norm(self.gate(y) if self.gate else y)
        return x + y if x.shape == y.shape else y


class MobileNet(nnx.Module):
    def __init__(self, design: Design, batch_norm: type[nnx.BatchNorm], rngs: nnx.Rngs) -> None:
        layer = functools.partial(ConvNorm, batch_norm=batch_norm, rngs=rngs)
        self.activation = design.activation
        width = 32
        self.stem = layer(3, width, 3, strides=2)
        self.blocks: nnx.List[InvertedResidual] = nnx.List()
        for expansion, outputs, depth, stride, side in design.stages:
            for block in range(depth):
                widths = (width, width * expansion, outputs)
                self.blocks.append(
                    InvertedResidual(design, layer, widths, 1 if block else stride, side, rngs)
                )
                width = outputs
        self.head = layer(width, 1280)
        self.classifier = nnx.Linear(1280, CLASSES, dtype=DTYPE, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.activation(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.classifier(self.activation(self.head(x)).mean((1, 2)))


def mobilenet(design: Design, variant: Variant, shallow: bool) -> Model:
    if shallow:
        design = dataclasses.replace(design, stages=design.stages[:2])
    batch_norm = nnx.BatchNorm if variant == "original" else jax_cudnn_bn.nnx.BatchNorm
    net = nnx.eval_shape(lambda: MobileNet(design, batch_norm, nnx.Rngs(0)))
    graph, param_shapes, stat_shapes = nnx.split(net, nnx.Param, nnx.BatchStat)

    def apply(params: Any, stats: Any, images: jax.Array, training: bool) -> tuple[jax.Array, Any]:
        net = nnx.merge(graph, params, stats, copy=True)
        net.set_attributes(use_running_average=not training)
        logits = jax_cudnn_bn.nnx.fuse(net)(images) if variant == "fused" else net(images)
        return logits, nnx.state(net, nnx.BatchStat)

    return Model(param_shapes, stat_shapes, apply)
