"""The identity, whose cotangent XLA stores in row-major order on NVIDIA GPUs.

JAX's own constraint would bind the primal too, and other platforms, and cannot be exported.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cudnn_bn import _compat


@jax.custom_jvp
def with_row_major_gradient(array: jax.Array) -> jax.Array:
    return array


@with_row_major_gradient.defjvp
def _mark_tangent(arrays: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
    return arrays[0], _row_major.bind(tangents[0], is_cotangent=False)


def _transpose(cotangent: Any, _: Any, *, is_cotangent: bool) -> list[jax.Array]:
    return [_row_major.bind(cotangent, is_cotangent=not is_cotangent)]


def _lower_for_nvidia(ctx: mlir.LoweringRuleContext, array: Any, *, is_cotangent: bool) -> Any:
    # JAX 0.10's partitioner would gather a sharded array for it.
    if not is_cotangent or _compat.is_export(ctx) or _compat.unpartitioned_devices(ctx) > 1:
        return [array]
    layout = Layout(tuple(range(ctx.avals_in[0].ndim)))  # type: ignore[attr-defined]
    constrain = functools.partial(with_layout_constraint, layouts=layout)
    return mlir.lower_fun(constrain, multiple_results=False)(ctx, array)


_row_major = Primitive("batch_norm_row_major")
_row_major.def_impl(lambda array, **_: array)
_row_major.def_abstract_eval(lambda array, **_: array)
mlir.register_lowering(_row_major, lambda _, array, **__: [array])
mlir.register_lowering(_row_major, _lower_for_nvidia, "cuda")
ad.deflinear2(_row_major, _transpose)
# The gradients of separate examples are summed or clipped before any update.
batching.primitive_batchers[_row_major] = lambda arrays, dims, **_: (arrays[0], dims[0])
