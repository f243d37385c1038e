"""The convolution that takes in an image has too few channels for cuDNN's fast kernels.

Ours run it. One that they refuse, such as a volume's, is rearranged for cuDNN in training.
"""

import math
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import carrying, deciding, matching, nvidia
from jax_cudnn_bn._fuse.convolutions import matrix, windows
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.nvidia import Form, Operation
from jax_cudnn_bn._fuse.patterns import max_pool, sizes
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.stem import MOST_INPUTS
from jax_cudnn_bn._ops.stem import Stem

# cuDNN's tensor-core kernels need about so many outputs.
_FULL_CHANNELS = 256
_MOST_NEIGHBOURS = 4
# Of the result's size. Beyond that, the rearranged image shows in a model's peak memory.
_MOST_KEPT_SHARE = 1 / 8


def absorb(context: Context, unit: Unit) -> None:
    found = matching.layer_before(context.graph, unit.head)
    if not found or not _is_stem(node := found[1]) or not context.is_free(node):
        return
    if sizes.is_small_stem(context, node):
        unit.notes.append("the convolution before it stays: it is too small for a kernel to pay")
        return
    convolution = windows.read(context.graph, node)
    axis, carrier = node.eqn.params["dimension_numbers"].out_spec[1], convolution.alone(context)
    layer = Stem(convolution.windows, matrix.precision(node.eqn), type_of(node.result).shape[axis])
    reason = matrix.unlike_the_kernels(node.eqn, axis)
    reason = reason or deciding.refusal(carrier, carrier.problem.replace(layer=layer))
    if not reason:
        carrier.operands |= convolution.operands
        carrying.take_layer(carrier, layer, convolution.path, convolution.path.nodes, "stem")
        unit.beside.append(carrier.definition())
        unit.carriers.append(carrier)
        unit.taken += carrier.taken
    elif faster := _form(context, unit, *found):
        nvidia.rewrite(unit, faster)
    else:
        unit.notes.append(f"the convolution before it stays: {reason}")
        return
    unit.before.insert(0, "stem")


def _form(context: Context, unit: Unit, path: Path, node: Node) -> Form | None:
    """A faster form of the layer from which a path leads to the unit, if it has one."""
    params, (x, weights) = node.eqn.params, map(type_of, node.eqn.invars)
    if cuda.obstacle_to_multiplying(x.dtype, matrix.precision(node.eqn)):
        return None
    _, features, *_, along_row = params["dimension_numbers"].out_spec
    window = weights.shape[params["dimension_numbers"].rhs_spec[-1]]
    # Zero weights take a NaN a little further, which only statistics over the image make up for.
    is_spoilt_whole = (
        unit.is_training
        and unit.problem.mask_shape is None
        and [path.labels[axis] for axis in unit.problem.stats_axes] == [features]
    )
    if not is_spoilt_whole:
        return None
    shape, strides = type_of(node.result).shape, params["window_strides"]
    wanted = min(_FULL_CHANNELS // shape[features], _MOST_NEIGHBOURS) if window > strides[-1] else 1
    neighbours = next(n for n in range(max(wanted, 1), 0, -1) if shape[along_row] % n == 0)
    # With so few channels, the rearranged image would be the largest tensor.
    if neighbours * math.prod(strides) == 1 or shape[features] <= MOST_INPUTS:
        return None
    if neighbours * shape[features] % cuda.LANES:  # XLA would pad the result, and copy it back.
        return None
    faster = by_space_to_depth if _can_keep_copy(context, unit, node) else _without_keeping_copy
    return Form.of(node, faster, neighbours)


def _can_keep_copy(context: Context, unit: Unit, node: Node) -> bool:
    """Whether the rearranged image is small, or a layer that carries the norm saves more."""
    readers = context.graph.readers(matching.after(context.graph, unit).end)
    if max_pool.find(context, unit) or not context.reserved.isdisjoint(readers):
        return True
    strides, numbers = (node.eqn.params[name] for name in ("window_strides", "dimension_numbers"))
    copy = MOST_INPUTS * math.prod(strides)  # For each position of the result.
    return copy <= _MOST_KEPT_SHARE * type_of(node.result).shape[numbers.out_spec[1]]


def _is_stem(node: Node) -> bool:
    if node.eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    params, (x, weights) = node.eqn.params, map(type_of, node.eqn.invars)
    _, features, *spatial = params["dimension_numbers"].lhs_spec
    groups = params["feature_group_count"], params["batch_group_count"]
    return (
        all(n == 1 for n in (*groups, *params["lhs_dilation"], *params["rhs_dilation"]))
        and all(
            isinstance(x.shape[a], int) and x.sharding.spec[a] is None for a in (features, *spatial)
        )
        and isinstance(node.eqn.invars[0], Var)
        and all(isinstance(n, Integral) for n in (*weights.shape, *np.ravel(params["padding"])))
        and not any(weights.sharding.spec)
        and x.shape[features] <= MOST_INPUTS
        and bool(spatial)
        and type_of(node.result).size != 0
    )


def by_space_to_depth(
    convolution: Operation, neighbours: int, x: jax.Array, weights: jax.Array
) -> jax.Array:
    """Each patch of one stride moves into the channels: 7×7 over 3 at stride 2 becomes 4×4 over 16.

    So many `neighbours` along a row of the result first become one position.
    """
    params, (x, weights) = convolution.params, _channels_last(convolution, x, weights)
    strides, channels = params["window_strides"], len(weights)
    weights = _side_by_side(weights, strides[-1], neighbours)
    strides = (*strides[:-1], strides[-1] * neighbours)
    x_edges, weight_edges = [], []
    for length, size, stride, (low, high) in zip(
        x.shape[1:-1], weights.shape[1:-1], strides, params["padding"], strict=True
    ):
        outputs = (low + length + high - size) // stride + 1
        extra = -size % stride
        x_edges.append((low, (outputs - 1) * stride + size - low - length, extra))
        weight_edges.append((0, 0, extra))

    x, weights = _to_depth(x, x_edges, strides), _to_depth(weights, weight_edges, strides)
    result = _convolve(convolution, x, weights, (1,) * len(strides), ((0, 0),) * len(strides))
    result = _reshaped(result, *result.shape[1:-2], result.shape[-2] * neighbours, channels)
    return _in_own_layout(convolution, result)


_without_keeping_copy = jax.checkpoint(by_space_to_depth, static_argnums=(0, 1))


def _channels_last(convolution: Operation, *operands: jax.Array) -> list[jax.Array]:
    pairs = zip(operands, convolution.params["dimension_numbers"], strict=False)
    return [lax.transpose(array, (axes[0], *axes[2:], axes[1])) for array, axes in pairs]


def _convolve(
    convolution: Operation, x: jax.Array, weights: jax.Array, strides: Any, padding: Any
) -> jax.Array:
    layout, params = (0, x.ndim - 1, *range(1, x.ndim - 1)), convolution.params
    return lax.conv_general_dilated(
        x,
        weights,
        strides,
        padding,
        dimension_numbers=lax.ConvDimensionNumbers(layout, layout, layout),
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )


def _in_own_layout(convolution: Operation, result: jax.Array) -> jax.Array:
    return nvidia.from_channels_last(result, convolution.params["dimension_numbers"].out_spec)


def _side_by_side(weights: jax.Array, stride: int, copies: int) -> jax.Array:
    """Copies of the weights, as further output channels, each one stride along from the last."""
    zero, whole = np.zeros((), weights.dtype), [(0, 0, 0)] * (weights.ndim - 2)
    edges = [(n * stride, (copies - 1 - n) * stride, 0) for n in range(copies)]
    return lax.concatenate([lax.pad(weights, zero, [*whole, e, (0, 0, 0)]) for e in edges], 0)


def _reshaped(array: jax.Array, *sizes: int) -> jax.Array:
    """The first axis stays, and is the only one that may be sharded."""
    sharding = jax.typeof(array).sharding
    kept = sharding.update(spec=jax.P(sharding.spec[0])) if sharding.mesh.explicit_axes else None
    return lax.reshape(array, (array.shape[0], *sizes), out_sharding=kept)


def _to_depth(array: jax.Array, edges: list[tuple[int, int, int]], strides: Any) -> jax.Array:
    """Each edge is the padding before, after, and then some more after.

    The second is negative where the convolution reads no further. What it cuts must not come
    back, since a zero weight would not hide a NaN.
    """
    zero, channels = np.zeros((), array.dtype), (0, MOST_INPUTS - array.shape[-1], 0)
    array = lax.pad(array, zero, [(0, 0, 0), *((low, high, 0) for low, high, _ in edges), channels])
    array = lax.pad(array, zero, [(0, 0, 0), *((0, more, 0) for *_, more in edges), (0, 0, 0)])
    blocks = [length // stride for length, stride in zip(array.shape[1:-1], strides, strict=True)]
    split = [size for pair in zip(blocks, strides, strict=True) for size in pair]
    array = _reshaped(array, *split, MOST_INPUTS)
    last = array.ndim - 1
    array = jnp.transpose(array, (0, *range(1, last, 2), *range(2, last, 2), last))
    return lax.collapse(array, 1 + len(blocks))
