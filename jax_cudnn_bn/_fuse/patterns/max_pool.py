"""A max pool that alone reads y moves ahead of the normalisation. Others stop keeping y."""

import dataclasses
import functools
import math
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching, nvidia, views
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Context, Match
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._kernels import route
from jax_cudnn_bn._ops import winners
from jax_cudnn_bn._ops.pool import MAX_POSITIONS, MaxPool, Window, Windows, max_pool
from jax_cudnn_bn._primitives.tangents import by_pullback


@dataclasses.dataclass(frozen=True)
class Pool(Match):
    windows: Windows


def find(context: Context, unit: Unit) -> Pool | None:
    if not may_pool_first(unit):
        return None
    graph = context.graph
    path = matching.downstream(graph, unit.y, views.is_reshape)
    node = graph.only_reader(path.end)
    pads: list[Node] = []
    if node and _is_neutral_pad(graph, unit, node):
        pads.append(node)
        node = graph.only_reader(node.result)
    if node is None or node.eqn.primitive is not primitives.reduce_window_max_p:
        return None
    padding = node.eqn.params["padding"]
    for pad in pads:
        edges = zip(padding, pad.eqn.params["padding_config"], strict=True)
        padding = [(low + before, high + after) for (low, high), (before, after, _) in edges]
    windows = _windows(unit, node, padding, (unit.tail + path).labels)
    return Pool(path, (*pads, node), windows) if windows else None


def _is_neutral_pad(graph: Graph, unit: Unit, node: Node) -> bool:
    """Keras pads with zeros. After a ReLU they win only where the gradient is zero anyway."""
    activation = unit.norm.activation
    return (
        node.eqn.primitive is primitives.pad_p
        and bool(activation and activation.only_selects and activation.keeps_order)
        and matching.constant(graph, node.eqn.invars[1]) == 0
        and all(
            low >= 0 <= high and not interior
            for low, high, interior in node.eqn.params["padding_config"]
        )
    )


def absorb(context: Context, unit: Unit) -> None:
    if unit.is_training and (pool := find(context, unit)):
        take(unit, pool)
        unit.problem = unit.problem.replace(layer=MaxPool(pool.windows))
        unit.problem = unit.problem.with_settings(forward_mode=True)


def take(unit: Unit, pool: Pool) -> None:
    unit.end_at(pool.path, pool.nodes)
    unit.absorbed.append("max pool")


def keep_positions(context: Context, unit: Unit) -> None:
    """XLA's gradient reads y again. It can recompute its own norm's, but must keep a kernel's."""
    path = matching.downstream(context.graph, unit.y, views.is_reshape)
    labels = (unit.tail + path).labels
    for node in context.graph.readers(path.end) if "max pool" not in unit.absorbed else ():
        if node.eqn.primitive is not primitives.reduce_window_max_p:
            continue
        if windows := _windows(unit, node, node.eqn.params["padding"], labels):
            own = tuple(None if axis is None else windows[axis] for axis in labels)
            nvidia.rewrite(unit, nvidia.Form.of(node, _keeping_positions, own))
            unit.notes.append("on NVIDIA GPUs, the max pool after it keeps only its choices")


def _keeping_positions(_: Any, windows: Windows, x: jax.Array) -> jax.Array:
    return extremes(windows, x, None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def extremes(windows: Windows, x: jax.Array, direction: jax.Array | None) -> jax.Array:
    """Each window's largest x, or its smallest where `direction` is -1.

    Its gradient needs a byte for each window, rather than x. Where `direction` is 0 all elements
    will tie, and the first gets the gradient.
    """
    if direction is None:
        return max_pool(windows, x)
    sign = jnp.where(direction < 0, direction, jnp.ones_like(direction))
    return max_pool(windows, x * sign) * sign


@extremes.defjvp
def _extremes_jvp(windows: Windows, operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, direction), pooled = operands, extremes(windows, *operands)
    sign = jnp.ones((), x.dtype) if direction is None else direction
    first, position = winners.select(windows, x, sign)
    if direction is not None:
        pooled = jnp.where((direction == 0) & ~jnp.isnan(pooled), first, pooled)
    pullback = functools.partial(winners.scatter, windows)
    return pooled, by_pullback(pullback, position, tangents[0], pooled)


def may_pool_first(unit: Unit) -> bool:
    norm, problem = unit.norm, unit.problem
    return (
        (unit.is_training or unit.is_left_to_xla)
        and not (problem.mask_shape or problem.branch_shape or problem.has_offset or problem.layers)
        and not (norm.has_residual or norm.is_per_example)
        and (norm.activation is None or norm.activation.keeps_order)
        and norm.copy_dtype is None
        and not route.is_pinned(problem)
    )


def _windows(unit: Unit, pool: Node, paddings: Any, labels: views.Labels) -> Windows | None:
    """The pool's windows on x's axes, or None if it is not a plain pool within each channel."""
    params, x = pool.eqn.params, type_of(unit.tail.start)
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
