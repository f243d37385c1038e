"""ResNet-18 in Equinox: channels first, one example at a time under a named vmap."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax

import jax_cudnn_bn as bn
import jax_cudnn_bn.equinox
from benchmarks.models.model import CLASSES, DTYPE, WITH_FUSE, WITH_OUR_LAYER, Model, Variant

Result = tuple[jax.Array, eqx.nn.State]

# The benchmark sets the weights itself.
_SEED = 0


class ConvNorm(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm

    def __init__(
        self, inputs: int, outputs: int, side: int, stride: int, batch_norm: type[eqx.nn.BatchNorm]
    ) -> None:
        self.conv = eqx.nn.Conv2d(
            inputs, outputs, side, stride, side // 2, use_bias=False, key=jax.random.key(_SEED)
        )
        self.norm = batch_norm(outputs, "batch", momentum=0.9, mode="batch")

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> Result:
        y, state = self.norm(self.conv(x), state)
        # In inference the float32 running statistics promote the result.
        return y.astype(x.dtype), state


class Block(eqx.Module):
    first: ConvNorm
    last_norm: ConvNorm
    projection: ConvNorm | None

    def __init__(self, inputs: int, outputs: int, batch_norm: type[eqx.nn.BatchNorm]) -> None:
        stride = outputs // inputs
        self.first = ConvNorm(inputs, outputs, 3, stride, batch_norm)
        self.last_norm = ConvNorm(outputs, outputs, 3, 1, batch_norm)
        self.projection = ConvNorm(inputs, outputs, 1, stride, batch_norm) if stride > 1 else None

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> Result:
        y, state = self.first(x, state)
        y, state = self.last_norm(jax.nn.relu(y), state)
        if self.projection is not None:
            x, state = self.projection(x, state)
        return jax.nn.relu(x + y), state


class ResNet(eqx.Module):
    stem: ConvNorm
    pool: eqx.nn.MaxPool2d
    blocks: list[Block]
    classifier: eqx.nn.Linear

    def __init__(self, widths: tuple[int, ...], batch_norm: type[eqx.nn.BatchNorm]) -> None:
        self.stem = ConvNorm(3, 64, 7, 2, batch_norm)
        self.pool = eqx.nn.MaxPool2d(3, 2, 1)
        self.blocks = [
            Block(inputs, outputs, batch_norm)
            for inputs, outputs in zip((64, *widths), widths, strict=False)
        ]
        self.classifier = eqx.nn.Linear(widths[-1], CLASSES, key=jax.random.key(_SEED))

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> Result:
        x, state = self.stem(x, state)
        x = self.pool(jax.nn.relu(x))
        for block in self.blocks:
            x, state = block(x, state)
        return self.classifier(x.mean((1, 2))), state


def resnet18(
    variant: Variant, shallow: bool, disable: Sequence[str] = (), fuses_module: bool = False
) -> Model:
    """With `fuses_module`, the vmap and the weights' cast are outside `fuse`, as in the manual."""
    batch_norm = jax_cudnn_bn.equinox.BatchNorm if variant in WITH_OUR_LAYER else eqx.nn.BatchNorm
    widths = (64, 128) if shallow else (64, 64, 128, 128, 256, 256, 512, 512)
    net, state = eqx.filter_eval_shape(eqx.nn.make_with_state(ResNet), widths, batch_norm)
    shapes, static = eqx.partition(net, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def fused(model: Any) -> Any:
        return bn.fuse(model, disable=disable) if variant in WITH_FUSE else model

    def apply(params: Any, stats: Any, images: jax.Array, training: bool) -> Result:
        net = eqx.combine(jax.tree.map(lambda leaf: leaf.astype(DTYPE), params), static)
        net = eqx.nn.inference_mode(net, not training)
        net = fused(net) if fuses_module else net
        return jax.vmap(net, (0, None), (0, None), axis_name="batch")(images, stats)

    return Model(
        shapes,
        state,
        apply if fuses_module else fused(apply),
        example_shape=lambda side: (3, side, side),
        fan_in=lambda shape: math.prod(shape[1:]),
    )
