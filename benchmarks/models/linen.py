"""Turns a Linen module into a `Model`."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_cudnn_bn as bn
import jax_cudnn_bn.linen
from benchmarks.models.model import WITH_FUSE, WITH_OUR_LAYER, Model, Variant


def norm_of(variant: Variant) -> type[nn.BatchNorm]:
    return jax_cudnn_bn.linen.BatchNorm if variant in WITH_OUR_LAYER else nn.BatchNorm


def model_of(net: nn.Module, variant: Variant, disable: Sequence[str], **options: Any) -> Model:
    forward: Any = bn.fuse(net.apply, disable=disable) if variant in WITH_FUSE else net.apply

    def apply(params: Any, stats: Any, images: jax.Array, training: bool) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": stats}
        logits, updated = forward(variables, images, training, mutable="batch_stats")
        return logits, updated["batch_stats"]

    shapes = jax.eval_shape(lambda: net.init(jax.random.key(0), jnp.zeros((1, 32, 32, 3)), False))
    return Model(shapes["params"], shapes["batch_stats"], apply, **options)
