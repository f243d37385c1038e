"""MobileNetV2, MobileNetV3-Large and EfficientNet-B0 in Flax NNX, channels last."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.nn import hard_swish, relu, relu6, silu
from jax.typing import DTypeLike

import jax_cudnn_bn.nnx
from benchmarks.models.model import CLASSES, DTYPE, WITH_FUSE, WITH_OUR_LAYER, Model, Variant

Activation = Callable[[jax.Array], jax.Array]


class Block(NamedTuple):
    """`squeezed` is the width of the squeeze and excitation, or 0 without one."""

    hidden: int
    outputs: int
    stride: int
    side: int
    activation: Activation
    squeezed: int = 0


@dataclasses.dataclass(frozen=True)
class Design:
    """One of the three networks.

    Attributes:
      activation: that of the stem and the head.
      head: the width of the last convolution, then those of any hidden dense layers.
      gate: the two activations of a squeeze and excitation.
      drop_rate: stochastic depth rises to this at the last block.
      dtype: that of the images and of every layer.
    """

    stem: int
    blocks: tuple[Block, ...]
    activation: Activation
    head: tuple[int, ...] = (1280,)
    gate: tuple[Activation, Activation] = (silu, jax.nn.sigmoid)
    drop_rate: float = 0
    dtype: DTypeLike = DTYPE


def _staged(activation: Activation, squeezes: bool, *stages: tuple[int, ...]) -> tuple[Block, ...]:
    """Each stage is (expansion, width, blocks, stride, kernel side)."""
    blocks, width = [], 32
    for expansion, outputs, depth, stride, side in stages:
        for index in range(depth):
            squeezed = width // 4 * squeezes
            blocks.append(
                Block(
                    width * expansion, outputs, 1 if index else stride, side, activation, squeezed
                )
            )
            width = outputs
    return tuple(blocks)


MOBILENET_V2 = Design(
    32,
    _staged(
        relu6,
        False,
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 32, 3, 2, 3),
        (6, 64, 4, 2, 3),
        (6, 96, 3, 1, 3),
        (6, 160, 3, 2, 3),
        (6, 320, 1, 1, 3),
    ),
    relu6,
)
MOBILENET_V2_FLOAT32 = dataclasses.replace(MOBILENET_V2, dtype="float32")
MOBILENET_V2_FLOAT16 = dataclasses.replace(MOBILENET_V2, dtype="float16")
EFFICIENTNET_B0 = Design(
    32,
    _staged(
        silu,
        True,
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 40, 2, 2, 5),
        (6, 80, 3, 2, 3),
        (6, 112, 3, 1, 5),
        (6, 192, 4, 2, 5),
        (6, 320, 1, 1, 3),
    ),
    silu,
    drop_rate=0.2,
)
MOBILENET_V3 = Design(
    16,
    (
        Block(16, 16, 1, 3, relu),
        Block(64, 24, 2, 3, relu),
        Block(72, 24, 1, 3, relu),
        Block(72, 40, 2, 5, relu, 24),
        *[Block(120, 40, 1, 5, relu, 32)] * 2,
        Block(240, 80, 2, 3, hard_swish),
        Block(200, 80, 1, 3, hard_swish),
        *[Block(184, 80, 1, 3, hard_swish)] * 2,
        Block(480, 112, 1, 3, hard_swish, 120),
        Block(672, 112, 1, 3, hard_swish, 168),
        Block(672, 160, 2, 5, hard_swish, 168),
        *[Block(960, 160, 1, 5, hard_swish, 240)] * 2,
    ),
    hard_swish,
    head=(960, 1280),
    gate=(relu, jax.nn.hard_sigmoid),
)


class ConvNorm(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        side: int = 1,
        *,
        batch_norm: type[nnx.BatchNorm],
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (side, side), use_bias=False, dtype=dtype, rngs=rngs, **options
        )
        self.norm = batch_norm(outputs, momentum=0.9, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class SqueezeExcite(nnx.Module):
    def __init__(self, design: Design, block: Block, rngs: nnx.Rngs) -> None:
        self.inner, self.outer = design.gate
        self.squeeze = nnx.Linear(block.hidden, block.squeezed, dtype=design.dtype, rngs=rngs)
        self.excite = nnx.Linear(block.squeezed, block.hidden, dtype=design.dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.outer(self.excite(self.inner(self.squeeze(x.mean((1, 2), keepdims=True)))))


class InvertedResidual(nnx.Module):
    def __init__(
        self,
        design: Design,
        block: Block,
        layer: Callable[..., ConvNorm],
        inputs: int,
        rngs: nnx.Rngs,
    ) -> None:
        hidden = block.hidden
        self.activation = block.activation
        self.expand = layer(inputs, hidden) if hidden != inputs else None
        self.depthwise = layer(
            hidden, hidden, block.side, strides=block.stride, feature_group_count=hidden
        )
        self.gate = SqueezeExcite(design, block, rngs) if block.squeezed else None
        self.last_norm = layer(hidden, block.outputs)

    def __call__(self, x: jax.Array, drop: Callable[[jax.Array], jax.Array]) -> jax.Array:
        y = self.activation(self.expand(x)) if self.expand else x
        y = self.activation(self.depthwise(y))
        y = self.last_norm(self.gate(y) if self.gate else y)
        return x + drop(y) if x.shape == y.shape else y


class MobileNet(nnx.Module):
    def __init__(self, design: Design, batch_norm: type[nnx.BatchNorm], rngs: nnx.Rngs) -> None:
        layer = functools.partial(ConvNorm, batch_norm=batch_norm, dtype=design.dtype, rngs=rngs)
        self.activation, self.drop_rate = design.activation, design.drop_rate
        widths = [design.stem, *(block.outputs for block in design.blocks)]
        self.stem = layer(3, design.stem, 3, strides=2)
        self.blocks = nnx.List(
            InvertedResidual(design, block, layer, inputs, rngs)
            for block, inputs in zip(design.blocks, widths, strict=False)
        )
        self.head = layer(widths[-1], design.head[0])
        self.dense = nnx.List(
            nnx.Linear(*pair, dtype=design.dtype, rngs=rngs)
            for pair in zip(design.head, (*design.head[1:], CLASSES), strict=True)
        )

    def __call__(self, x: jax.Array, key: jax.Array | None) -> jax.Array:
        """Without a key, no block is dropped."""
        x = self.activation(self.stem(x))
        for index, block in enumerate(self.blocks):
            rate = self.drop_rate * index / len(self.blocks)
            drop = nnx.Dropout(rate, broadcast_dims=(1, 2, 3), deterministic=key is None)
            own = None if key is None else jax.random.fold_in(key, index)
            x = block(x, functools.partial(drop, rngs=own))
        x = self.activation(self.head(x)).mean((1, 2))
        for hidden in self.dense[:-1]:
            x = self.activation(hidden(x))
        return self.dense[-1](x)


def mobilenet(
    design: Design, variant: Variant, shallow: bool, disable: Sequence[str] = ()
) -> Model:
    if shallow:
        design = dataclasses.replace(design, blocks=design.blocks[:3])
    batch_norm = jax_cudnn_bn.nnx.BatchNorm if variant in WITH_OUR_LAYER else nnx.BatchNorm
    net = nnx.eval_shape(lambda: MobileNet(design, batch_norm, nnx.Rngs(0)))
    graph, param_shapes, stat_shapes = nnx.split(net, nnx.Param, nnx.BatchStat)

    def apply(params: Any, stats: Any, images: jax.Array, training: bool) -> tuple[jax.Array, Any]:
        net = nnx.merge(graph, params, stats, copy=True)
        net.set_attributes(use_running_average=not training)
        forward = jax_cudnn_bn.nnx.fuse(net, disable=disable) if variant in WITH_FUSE else net
        # From the data, so that XLA cannot draw the masks while compiling.
        key = jax.random.key(images[0, 0, 0, 0].astype("int32")) if training else None
        return forward(images, key), nnx.state(net, nnx.BatchStat)

    return Model(param_shapes, stat_shapes, apply, dtype=design.dtype)
