"""A convolution that reads y is spared the padded copies that would be made for it."""

import functools
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching, nvidia
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.nvidia import Form, Operation
from jax_cudnn_bn._fuse.unit import Unit

# In a smaller image, the results that are dropped cost as much as the copy.
_LEAST_INFERRED_BYTES = 32 << 20


def merge_explicit(context: Context, unit: Unit) -> None:
    """A pad with zeros becomes the padding of the convolution that alone reads it."""
    graph, y = context.graph, matching.after(context.graph, unit).end
    pad = graph.only_reader(y)
    if pad is None or pad.eqn.primitive is not primitives.pad_p or pad.eqn.invars[0] is not y:
        return
    node = graph.only_reader(pad.result)
    if not node or not _is_plain(node) or not context.is_free(pad, node):
        return
    (x, weights), params, edges = node.eqn.invars, node.eqn.params, pad.eqn.params["padding_config"]
    batch, features, *spatial = params["dimension_numbers"].lhs_spec
    is_border = all(
        isinstance(n, int | np.integer) and n >= 0 for edge in edges for n in edge
    ) and not any([*edges[batch], *edges[features], *(inner for *_, inner in edges)])
    if x is not pad.result or not is_border or matching.constant(graph, pad.eqn.invars[1]) != 0:
        return
    own = zip(params["padding"], spatial, strict=True)
    padding = tuple((low + edges[a][0], high + edges[a][1]) for (low, high), a in own)
    unit.beside.append(Node(node.eqn.replace([y, weights], params=params | {"padding": padding})))
    unit.taken += [pad, node]
    unit.notes.append("the pad after it has moved into the next convolution")
    is_even = all(low == high for low, high in padding) or context.scope.xla_fuses_convolutions
    if is_even and not unit.problem.layer:
        unit.problem = unit.problem.with_surroundings(reader="memory")


def spare_copies(context: Context, unit: Unit) -> None:
    problem, y = unit.problem, matching.after(context.graph, unit).end
    merged = next((node for node in unit.beside if _is_plain(node)), None)
    node = merged or context.graph.only_reader(y)
    if node is None or not context.is_free(node) or node.eqn.invars[0] is not y or problem.layer:
        return
    # Its gradient multiplies more values by zero, which would not hide a NaN. In training, without
    # a residual or a branch, a NaN fills its whole channel anyway.
    if problem.norm.frozen:
        form = for_inference(context, node) if problem.source else None
    else:
        is_exact = not (problem.norm.has_residual or problem.branch_shape)
        form = Form.of(node, evenly_padded) if is_exact and _pays(context, node) else None
    if form:
        unit.problem = problem.with_surroundings(reader="memory")
        nvidia.rewrite(unit, form)
        unit.notes.append("on NVIDIA GPUs, the convolution after it is padded evenly")


def for_inference(context: Context, node: Node) -> Form | None:
    """One that leaves the convolution as it is if it is differentiated."""
    x = node.eqn.invars[0]
    is_wanted = context.allows("padding") and _pays(context, node)
    is_large = is_wanted and context.scope.is_large(x, type_of(x).dtype, _LEAST_INFERRED_BYTES)
    return Form.of(node, _evenly_padded_alone) if is_large else None


def _pays(context: Context, node: Node) -> bool:
    """It saves one copy of x, or two, for two copies of the result."""
    if not _is_plain(node) or context.scope.xla_fuses_convolutions:
        return False
    sizes = type_of(node.eqn.invars[0]).size, type_of(node.result).size
    shrinks = all(isinstance(size, int) for size in sizes) and 0 < 3 * sizes[1] <= sizes[0]
    return shrinks and any(low < high for low, high in node.eqn.params["padding"])


def evenly_padded(convolution: Operation, x: jax.Array, weights: jax.Array) -> jax.Array:
    """One that pads its ends more than its starts, as "SAME" often does.

    cuDNN pads both sides alike, so XLA would copy x. This pads by whole strides more, and drops the
    results that they add.
    """
    params = convolution.params
    edges = list(zip(params["padding"], params["window_strides"], strict=True))
    extra = [-((low - high) // stride) for (low, high), stride in edges]
    padding = tuple(
        (low + n * stride,) * 2 for ((low, _), stride), n in zip(edges, extra, strict=True)
    )
    result = convolution(x, weights, padding=padding)
    shape = jax.eval_shape(convolution, x, weights).shape
    for axis, start in zip(params["dimension_numbers"].out_spec[2:], extra, strict=True):
        result = lax.slice_in_dim(result, start, start + shape[axis], axis=axis)
    return result


_evenly_padded_alone = jax.custom_jvp(evenly_padded, nondiff_argnums=(0,))


@functools.partial(_evenly_padded_alone.defjvp, symbolic_zeros=True)
def _as_written_jvp(convolution: Operation, operands: Any, tangents: Any) -> Any:
    (x, weights), (dx, dweights) = operands, tangents
    pairs = (dx, weights), (x, dweights)
    moving = (pair for pair in pairs if not any(isinstance(a, SymbolicZero) for a in pair))
    return convolution(x, weights), functools.reduce(lax.add, (convolution(*p) for p in moving))


def _is_plain(node: Node) -> bool:
    if node.eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    params, result = node.eqn.params, type_of(node.result)
    return (
        all(n == 1 for n in params["lhs_dilation"])
        and all(result.sharding.spec[a] is None for a in params["dimension_numbers"].out_spec[2:])
        and all(isinstance(edge, Integral) for edges in params["padding"] for edge in edges)
        and all(0 <= low <= high for low, high in params["padding"])
    )
