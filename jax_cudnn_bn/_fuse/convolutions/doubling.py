"""Finds the image that a convolution's input repeats twice in both directions."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn_bn._fuse import views
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.unit import Operand

_MOST_INDEX_STEPS = 12
# What `jax.image.resize` computes its indices with.
_ON_INDICES: dict[str, Any] = {
    "add": np.add,
    "mul": np.multiply,
    "div": np.divide,
    "floor": np.floor,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "pvary": lambda array: array,
}


class _Digit(NamedTuple):
    """A part of an index. It runs along an axis of the image, or else counts copies."""

    axis: int | None
    size: int


# For each axis of a value, the digits of its index, the most significant first.
_Digits = list[list[_Digit]]
_TWICE = _Digit(None, 2)


def halved(graph: Graph, convolution: Node) -> Operand | None:
    """The input at half its height and width, if nothing else needs it doubled."""
    x, spatial = convolution.eqn.invars[0], convolution.eqn.params["dimension_numbers"].lhs_spec[2:]
    source, chain = x, list[Node]()
    while isinstance(size := type_of(source).size, int) and 4 * size > type_of(x).size:
        node = graph.producer(source)
        is_move = node and (views.is_view(node) or node.name in ("broadcast_in_dim", "gather"))
        if not node or not is_move or not graph.only_reader(node.result):
            return None
        source, chain = node.eqn.invars[0], [node, *chain]

    sizes = type_of(source).shape
    if not all(isinstance(size, int) for size in sizes):
        return None
    digits: _Digits | None = [[_Digit(a, size)] * (size > 1) for a, size in enumerate(sizes)]
    for node in chain:
        digits = digits and _moved(graph, node, digits)
    if not digits or any(digits[axis][-1:] != [_TWICE] for axis in spatial):
        return None
    order = [digit.axis for axis in digits for digit in axis if digit.axis is not None]
    shape = [size // 2 if axis in spatial else size for axis, size in enumerate(type_of(x).shape)]
    if math.prod(sizes) != math.prod(shape):
        return None

    def arranged(image: jax.Array) -> jax.Array:
        for cast in filter(views.is_cast, chain):
            image = image.astype(type_of(cast.result).dtype)
        ones = (axis for axis in range(image.ndim) if axis not in order)
        return lax.transpose(image, [*order, *ones]).reshape(shape)

    return Operand((source,), arranged)


def _moved(graph: Graph, node: Node, digits: _Digits) -> _Digits | None:
    params, shape = node.eqn.params, type_of(node.result).shape
    if node.name == "transpose":
        return [digits[axis] for axis in params["permutation"]]
    if node.name == "broadcast_in_dim":
        kept = dict(zip(params["broadcast_dimensions"], digits, strict=True))
        return [kept.get(a) or [_Digit(None, size)] * (size > 1) for a, size in enumerate(shape)]
    if node.name == "gather":
        axis = _doubled_axis(graph, node.eqn)
        return None if axis is None else [d + [_TWICE] * (a == axis) for a, d in enumerate(digits)]
    pending, regrouped = [digit for axis in digits for digit in axis], []
    for size in shape:
        own: list[_Digit] = []
        while (count := math.prod(digit.size for digit in own)) < size:
            own.append(pending.pop(0))
        if count != size:
            return None
        regrouped.append(own)
    return regrouped


def _doubled_axis(graph: Graph, gather: JaxprEqn) -> int | None:
    numbers, before = gather.params["dimension_numbers"], type_of(gather.invars[0]).shape
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims:
        return None
    axis = int(numbers.start_index_map[0])
    is_along_axis = (
        tuple(numbers.collapsed_slice_dims) == (axis,)
        and list(numbers.offset_dims) == [a for a in range(len(before)) if a != axis]
        and type_of(gather.outvars[0]).shape
        == (*before[:axis], 2 * before[axis], *before[axis + 1 :])
    )
    indices = _known(graph, gather.invars[1], _MOST_INDEX_STEPS) if is_along_axis else None
    wanted = np.arange(before[axis]).repeat(2)[:, None]
    return axis if indices is not None and np.array_equal(indices, wanted) else None


def _known(graph: Graph, value: Atom, steps: int) -> np.ndarray | None:
    """A vector of indices, if it is computed from constants alone."""
    aval, node = type_of(value), graph.producer(value)
    if isinstance(value, Literal):
        return None if isinstance(value.val, jax.core.Tracer) else np.asarray(value.val, aval.dtype)
    if node is None or steps == 0 or math.prod(aval.shape[1:]) != 1:
        return None
    if node.name == "iota" and aval.ndim == 1:
        return np.arange(aval.size).astype(aval.dtype)
    is_kept = node.name == "convert_element_type" or views.is_reshape(node)
    function = np.asarray if is_kept else _ON_INDICES.get(node.name)
    operands = [_known(graph, atom, steps - 1) for atom in node.eqn.invars] if function else [None]
    if function is None or any(operand is None for operand in operands):
        return None
    return np.asarray(function(*operands)).astype(aval.dtype).reshape(aval.shape)
