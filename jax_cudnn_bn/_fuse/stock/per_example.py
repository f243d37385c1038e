"""Group and instance norms: where their examples and channels lie, and what only looks like one."""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Var

from jax_cudnn_bn._fuse.graph import Graph, Node, type_of, variables
from jax_cudnn_bn._fuse.stock import elements, kinds, normalisation
from jax_cudnn_bn._fuse.stock.elements import Element, Split
from jax_cudnn_bn._fuse.stock.normalisation import Normalisation

_MOST_VALUES = 32
# Of a batch of sequences with their channels first.
_SEQUENCES_RANK = 3


def group_norms(graph: Graph, root: Node) -> Iterator[Normalisation]:
    """The ways to read a group norm around a root, the longest first."""
    if (total := _nearest_sum(graph, root)) is None:
        return
    for found in normalisation.split_candidates(graph, root, lambda y: _splits(total, y)):
        assert found.split
        member = found.split.member
        has_groups = found.split.group in found.channels
        # Without parameters to show its channels, a single group is a layer norm.
        is_group_norm = has_groups or (found.split.groups == 1 and _has_parameters(found, member))
        if is_group_norm and member not in found.channels and fields(found):
            yield found


def is_instance_norm(graph: Graph, found: Normalisation) -> bool:
    """A layer norm has the same arithmetic over its last axes, so those need more evidence."""
    if not (own := fields(found)) or kinds.is_other_norm(graph, found):
        return False
    (axis,), sizes = own["channel_axes"], type_of(found.y).shape
    later = [size for size in sizes[axis + 1 :] if size > 1]
    if not later or _is_convolved(graph, found, axis):
        return True
    channel = max(found.channels, key=lambda channel: channel.position)
    return _has_parameters(found, channel) and (len(later) > 1 or len(sizes) <= _SEQUENCES_RANK)


def fields(found: Normalisation) -> dict[str, Any] | None:
    """Those of its `Norm`, if the examples come first, and the channels next or last."""
    if found.shares_x or not (found.split or found.channels):
        return None
    shared = {axis.position for axis in found.channels}
    channel = found.split.position if found.split else max(shared)
    reduced = sorted({axis.position for axis in found.x.axes} - shared - {channel})
    if not reduced or reduced[0] < channel < reduced[-1]:
        return None
    rank = min(channel, reduced[0])
    if any(position >= rank for position in shared - {channel}):
        return None
    merged = found.split.members if found.split else 1
    return {
        "channel_axes": (channel,),
        "group_rank": rank,
        "merged_channels": merged,
        "is_per_example": True,
    }


def _has_parameters(found: Normalisation, axis: Any) -> bool:
    return any(axis in element.axes for element in (*found.scale.symbols, *found.bias.symbols))


def _is_convolved(graph: Graph, found: Normalisation, axis: int) -> bool:
    """Whether x comes from a convolution whose features lie along an axis of y."""
    pending = [found.x]
    for element in pending:  # It grows as the search goes on.
        node = graph.producer(element.value)
        if node and node.name == "conv_general_dilated":
            return element.positions[node.eqn.params["dimension_numbers"].out_spec[1]] == axis
        if node and node.name == "add" and len(pending) < _MOST_VALUES:
            operands = (Element.at(operand, element.index) for operand in node.eqn.invars)
            pending += [elements.source(graph, operand) for operand in operands]
    return False


def _nearest_sum(graph: Graph, root: Node) -> Node | None:
    values = variables(root.eqn.invars)
    for value in values:  # It grows as the search goes on.
        node = graph.producer(value)
        if node and node.name == "reduce_sum" and type_of(node.eqn.invars[0]).size != 1:
            return node
        if node and len(values) < _MOST_VALUES:
            values += [other for other in variables(node.eqn.invars) if other not in values]
    return None


def _splits(total: Node, y: Var) -> Iterator[Split]:
    """Those that would give y as many statistics as the sum has results."""
    shape, sums = type_of(y).shape, type_of(total.result).size
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    is_reshaped = type_of(total.eqn.invars[0]).shape != shape
    for count in range(len(axes) - 1) if isinstance(sums, int) else ():
        groups, rest = divmod(sums, math.prod(shape[axis] for axis in axes[:count]))
        for axis in (axes[-1], axes[count]) if not rest and (is_reshaped or groups == 1) else ():
            if 0 < groups < shape[axis] and not shape[axis] % groups:
                yield Split(axis, groups, shape[axis] // groups)
