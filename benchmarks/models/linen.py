"""Turns a Linen module into a `Model`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax

import jax_cudnn_bn as bn
import jax_cudnn_bn.linen
from benchmarks.models.model import WITH_FUSE, WITH_OUR_LAYER, Model, Variant


def norm_of(variant: Variant) -> type[nn.BatchNorm]:
    return jax_cudnn_bn.linen.BatchNorm if variant in WITH_OUR_LAYER else nn.BatchNorm


def model_of(net: nn.Module, variant: Variant, disable: Sequence[str], **options: Any) -> Model:
    forward: Any = bn.fuse(net.apply, disable=disable) if variant in WITH_FUSE else net.apply

    def apply(params: Any, stats: Any, inputs: jax.Array, training: bool) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": stats}
        logits, updated = forward(variables, inputs, training, mutable="batch_stats")
        return logits, updated.get("batch_stats", {})

    model = Model(None, None, apply, **options)
    inputs = model.input_type(batch=1, side=32)
    shapes = jax.eval_shape(lambda x: net.init(jax.random.key(0), x, False), inputs)
    return dataclasses.replace(model, params=shapes["params"], stats=shapes.get("batch_stats", {}))
