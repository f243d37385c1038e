"""Dense layers and 1×1 convolutions whose weights' gradient is never rounded.

A product of matrices can return its float32 sums at no cost, which XLA's convolutions cannot.
"""

import functools
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Primitive, primitives
from jax.interpreters import ad, batching, mlir

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse.convolutions.folded import rounding_weights
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.nvidia import Operation

# The axes of two operands and of their product, as `einsum` names them.
Labels = tuple[str, str, str]


def is_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive is primitives.dot_general_p:
        return True
    params, weights = eqn.params, type_of(eqn.invars[1])
    sizes = [weights.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
    groups = params["feature_group_count"], params["batch_group_count"]
    is_pointwise = all(n == 1 for n in (*sizes, *groups, *params["lhs_dilation"]))
    return is_pointwise and not any(map(any, params["padding"]))


def of_unrounded(layer: Operation, side: int, x: jax.Array, weights: jax.Array) -> jax.Array:
    """Like `rounding_weights`. Replicas too add up their gradients before any rounding."""
    return _layer(layer, side, x, _compat.varying_like(weights, x))


_layer = jax.custom_jvp(rounding_weights, nondiff_argnums=(0, 1))


@functools.partial(_layer.defjvp, symbolic_zeros=True)
def _layer_jvp(layer: Operation, side: int, operands: Any, tangents: Any) -> Any:
    (x, weights), (dx, dweights) = operands, tangents
    z, terms = _layer(layer, side, x, weights), []
    if not isinstance(dx, SymbolicZero):
        terms.append(rounding_weights(layer, side, dx, weights))
    if not isinstance(dweights, SymbolicZero):
        *factors, labels = as_einsum(layer, side, x, dweights)
        terms.append(_product.bind(*factors, labels=labels, result=jax.typeof(z), dtype=x.dtype))
    return z, functools.reduce(lax.add, terms)


def as_einsum(layer: Operation, side: int, x: Any, weights: Any) -> tuple[Any, Any, Labels]:
    """`side` is the weights' place among the layer's operands."""
    read = _dense if layer.primitive is primitives.dot_general_p else _convolution
    return read(layer.params, side, x, weights)


def _dense(params: Any, side: int, x: jax.Array, weights: jax.Array) -> tuple[Any, Any, Labels]:
    summed, _ = params["dimension_numbers"]
    pairs = dict(zip(summed[side], summed[1 - side], strict=True))
    of_x = string.ascii_letters[: x.ndim]
    of_weights = "".join(
        string.ascii_letters[pairs.get(a, x.ndim + a)] for a in range(weights.ndim)
    )
    both = of_x + of_weights if side else of_weights + of_x
    return x, weights, (of_x, of_weights, "".join(a for a in both if both.count(a) == 1))


def _convolution(params: Any, _: int, x: jax.Array, weights: jax.Array) -> tuple[Any, Any, Labels]:
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    for axis, stride in zip(x_axes[2:], params["window_strides"], strict=True):
        x = lax.slice_in_dim(x, 0, None, stride, axis) if stride > 1 else x

    def named(axes: Sequence[int], roles: str) -> str:
        letters = roles + string.ascii_lowercase
        return "".join(role for _, role in sorted(zip(axes, letters, strict=False)))

    labels = named(x_axes, "NI"), named(weight_axes[:2], "OI"), named(result_axes, "NO")
    return x, lax.squeeze(weights, weight_axes[2:]), labels


def _multiply(*operands: jax.Array, labels: Labels, result: Any, dtype: Any) -> jax.Array:
    """The operands are rounded to `dtype`, and the sums to the type of `result`."""
    return jnp.einsum(
        "{},{}->{}".format(*labels),
        *(operand.astype(dtype) for operand in operands),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=result.dtype,
        out_sharding=result.sharding if result.sharding.mesh.explicit_axes else None,
    )


def _pull(
    side: int, cotangent: Any, *operands: Any, labels: Labels, result: Any, dtype: Any
) -> Any:
    own, wanted = (labels[1 - side], labels[2], labels[side]), operands[side].aval.to_ct_aval()
    # XLA would compute a stored operand again inside the product, and store its inputs too.
    factors = map(lax.optimization_barrier, (operands[1 - side], cotangent))
    return _multiply(*factors, labels=own, result=wanted, dtype=dtype)


def _batch(axis: Any, operands: Any, dims: Any, *, labels: Labels, result: Any, dtype: Any) -> Any:
    if all(dim is None for dim in dims):
        return _product.bind(*operands, labels=labels, result=result, dtype=dtype), None
    new = next(letter for letter in string.ascii_letters if letter not in "".join(labels))
    pairs = zip(labels, (*dims, 0), strict=True)
    mapped = tuple(own if dim is None else own[:dim] + new + own[dim:] for own, dim in pairs)
    result = _compat.batched(result, axis)
    return _product.bind(*operands, labels=mapped, result=result, dtype=dtype), 0


# The transpose of `dot_general` takes a float32 cotangent if it is to return float32, and that of
# `by_pullback` makes one gradient for each example of a `vmap`.
_product = Primitive("batch_norm_product")
_product.def_impl(_multiply)
_product.def_abstract_eval(lambda *_, result, **__: result)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.defbilinear(_product, functools.partial(_pull, 0), functools.partial(_pull, 1))
batching.fancy_primitive_batchers[_product] = _batch
