"""Applies the patterns to a jaxpr and to those nested in it."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import checkpoints, nesting, obstacles, patterns
from jax_cudnn_bn._fuse.findings import Finding
from jax_cudnn_bn._fuse.graph import Graph, Node
from jax_cudnn_bn._fuse.nesting import Rewritten
from jax_cudnn_bn._fuse.patterns import fold, max_pool, updates
from jax_cudnn_bn._fuse.unit import NORMS, Unit, is_norm
from jax_cudnn_bn._primitives import frozen

_NOT_BEFORE_FOLDING = frozenset(patterns.NAMES) - patterns.BEFORE_FOLDING

_rewritten: nesting.Cache = weakref.WeakKeyDictionary()


def rewrite(jaxpr: Any, constants: Sequence[Any], disabled: frozenset[str]) -> Rewritten:
    """An equivalent of an open jaxpr with the same signature, and what became of each norm."""
    if not nesting.holds(jaxpr, NORMS):
        return jaxpr, ()
    graph = Graph(jaxpr, constants)
    if len(jaxpr.eqns) > 1:  # A lone `jit` hides nothing, and should stay compiled.
        graph.open_all(_has_norm)
    found: list[Unit | Finding] = []
    # Backwards, so that of two norms that meet in an add, the later takes it: the other's result
    # is ready by then.
    for node in reversed([node for node in graph.nodes() if _has_norm(node.eqn)]):
        if is_norm(node.eqn):
            found.append(_start(Unit(graph, node), disabled))
        else:
            found += reversed(_rewrite_inside(graph, node, disabled))
    found.reverse()
    units = [unit for unit in found if isinstance(unit, Unit)]
    frozen_units = [unit for unit in units if unit.is_left_to_xla]
    for unit in units:
        if not unit.is_left_to_xla:
            _apply(patterns.LATE, unit, disabled)
        elif unit.reason is None:
            _apply(patterns.LATE, unit, disabled | _NOT_BEFORE_FOLDING)
            fold.absorb(unit, stems="stem" not in disabled, pools="max pool" not in disabled)
            if unit.is_folded and "max pool" not in disabled:
                max_pool.keep_positions(unit)
    for unit in units:
        is_closed = unit.call.norm.activation or unit.is_pooled or unit.is_folded
        if unit.reason is None and not is_closed:
            unit.reason = obstacles.describe(unit)
    findings = tuple(Finding.of(item) if isinstance(item, Unit) else item for item in found)
    for unit in frozen_units:
        if not unit.is_folded:
            unit.replace([], functools.partial(frozen.formula, call=unit.call))
    if "updates" not in disabled:
        updates.merge(graph, (unit for unit in units if unit.operation.pass_ == "forward"))
    return graph.jaxpr(), findings


def _start(unit: Unit, disabled: frozenset[str]) -> Unit:
    if unit.is_left_to_xla:
        known = unit.call.norm.activation
        reason = fold.refusal(
            unit.graph, unit.operands["x"], unit.node, disabled, known.name if known else None
        )
        if reason is None:
            _apply(patterns.EARLY, unit, disabled | _NOT_BEFORE_FOLDING)
        unit.reason = reason
        return unit
    if unit.call.norm.activation is None and "activation" not in disabled:
        checkpoints.open_tails(unit.graph, unit.node, unit.y)
    _apply(patterns.EARLY, unit, disabled)
    if unit.call.norm.activation or unit.is_pooled:
        unit.reason = None
    return unit


def _apply(some: Sequence[patterns.Pattern], unit: Unit, disabled: frozenset[str]) -> None:
    for name, pattern in some:
        if name not in disabled and not unit.is_pooled:
            pattern(unit)


def _rewrite_inside(graph: Graph, node: Node, disabled: frozenset[str]) -> list[Finding]:
    if _compat.is_checkpoint(node.eqn):
        node = checkpoints.extend(graph, node)
    inner = functools.partial(rewrite, disabled=disabled)
    return nesting.rewrite_bodies(graph, node, inner, _rewritten, disabled)


def _has_norm(eqn: JaxprEqn) -> bool:
    return is_norm(eqn) or any(nesting.holds(body, NORMS) for body in _compat.bodies(eqn))
