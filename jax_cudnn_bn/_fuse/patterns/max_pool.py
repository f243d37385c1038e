"""A max pool that alone reads y moves ahead of the normalisation. Others stop keeping y."""

import dataclasses
import functools
import math
from numbers import Integral
from typing import Any

from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.matching import Match
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import norm, pooling
from jax_cudnn_bn._routing import route
from jax_cudnn_bn._spec.operands import Arrays
from jax_cudnn_bn._spec.windows import MAX_POSITIONS, Window, Windows


@dataclasses.dataclass(frozen=True)
class Pool(Match):
    windows: Windows


def find(unit: Unit) -> Pool | None:
    if not _may_pool_first(unit):
        return None
    path = matching.downstream(unit.graph, unit.y, views.is_reshape)
    node = unit.graph.only_reader(path.end)
    pads: list[Node] = []
    if node and _is_neutral_pad(unit, node):
        pads.append(node)
        node = unit.graph.only_reader(node.result)
    if node is None or node.eqn.primitive is not primitives.reduce_window_max_p:
        return None
    padding = node.eqn.params["padding"]
    for pad in pads:
        edges = zip(padding, pad.eqn.params["padding_config"], strict=True)
        padding = [(low + before, high + after) for (low, high), (before, after, _) in edges]
    windows = _windows(unit, node, padding, path.labels)
    return Pool(path, (*pads, node), windows) if windows else None


def _is_neutral_pad(unit: Unit, node: Node) -> bool:
    """Keras pads with zeros. After a ReLU they win only where the gradient is zero anyway."""
    activation = unit.call.norm.activation
    return (
        node.eqn.primitive is primitives.pad_p
        and bool(activation and activation.only_selects and activation.keeps_order)
        and matching.constant(unit.graph, node.eqn.invars[1]) == 0
        and all(
            low >= 0 <= high and not interior
            for low, high, interior in node.eqn.params["padding_config"]
        )
    )


def absorb(unit: Unit) -> None:
    pool, call = find(unit), unit.call
    if pool is None:
        return

    pooled = call.with_norm(pool=pool.windows).with_settings(forward_mode=True)

    def build(arrays: Arrays) -> Arrays:
        results = unit.bind(arrays, pooled)
        return results | {"y": pool.path.follow(results["y"])}

    unit.replace(pool.all_nodes, build, results={"y": pool.result})
    unit.absorbed.append("max pool")


def keep_positions(unit: Unit) -> None:
    """XLA's gradient reads y again. It can recompute its own norm's, but must keep a kernel's."""
    path = matching.downstream(unit.graph, unit.y, views.is_reshape)
    for node in unit.graph.readers(path.end):
        if node.eqn.primitive is not primitives.reduce_window_max_p:
            continue
        if windows := _windows(unit, node, node.eqn.params["padding"], path.labels):
            own = tuple(None if axis is None else windows[axis] for axis in path.labels)
            unit.rewrite_for_nvidia(node, functools.partial(pooling.max_pool, own))
            unit.notes.append("on NVIDIA GPUs, the max pool after it keeps only its choices")


def _may_pool_first(unit: Unit) -> bool:
    call = unit.call
    return (
        (unit.operation is norm.training or unit.is_left_to_xla)
        and unit.operands.keys() <= {"x", "scale", "bias", "mean", "var"}
        and (call.norm.activation is None or call.norm.activation.keeps_order)
        and call.norm.copy_dtype is None
        and not route.is_pinned(call)
    )


def _windows(unit: Unit, pool: Node, paddings: Any, labels: views.Labels) -> Windows | None:
    """The pool's windows on x's axes, or None if it is not a plain pool within each channel."""
    params, x = pool.eqn.params, type_of(unit.operands["x"])
    if any(step != 1 for step in (*params["base_dilation"], *params["window_dilation"])):
        return None
    windows: list[Window | None] = [None] * x.ndim
    geometry = params["window_dimensions"], params["window_strides"], paddings
    for axis, size, stride, padding in zip(labels, *geometry, strict=True):
        if (size, stride, tuple(padding)) == (1, 1, (0, 0)):
            continue
        if axis is None or axis not in unit.problem.reduced_axes:
            return None
        if not all(isinstance(n, Integral) for n in (x.shape[axis], size, stride, *padding)):
            return None
        window = Window(x.shape[axis], size, stride, (int(padding[0]), int(padding[1])))
        # Every window must hold an element.
        if not all(0 <= edge < size for edge in padding) or min(window.length, window.count) < 1:
            return None
        if x.sharding.spec[axis] is not None:
            return None
        windows[axis] = window
    positions = math.prod(window.span for window in windows if window)
    return tuple(windows) if 1 < positions <= MAX_POSITIONS else None
