"""The jaxprs inside an equation: what they hold, and rewriting each of them once."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse.findings import Finding
from jax_cudnn_bn._fuse.graph import Graph, Node

Rewritten = tuple[Any, tuple[Finding, ...]]
# JAX's compilation caches are keyed by the identity of a `jit`'s or loop's body. None stands for
# an unchanged one, which as a value would keep its own key alive.
Cache = weakref.WeakKeyDictionary[Any, dict[Hashable, Rewritten]]

_primitives: weakref.WeakKeyDictionary[Any, frozenset[Any]] = weakref.WeakKeyDictionary()


def holds(jaxpr: Any, wanted: Sequence[Any]) -> bool:
    """Whether one of these primitives occurs in a jaxpr, at any depth."""
    return not _primitives_in(jaxpr).isdisjoint(wanted)


def rewrite_bodies(
    graph: Graph,
    node: Node,
    rewrite: Callable[[Any, Sequence[Any]], Rewritten],
    cache: Cache,
    options: Hashable,
) -> list[Finding]:
    """Of a loop, a branch, a checkpoint or another call. `options` are those of `rewrite`."""
    findings: list[Finding] = []

    def visit(body: Any) -> Any:
        known = cache.setdefault(body, {})
        if options not in known:
            closed = _compat.closed(body)
            jaxpr, found = rewrite(closed.jaxpr, closed.consts)
            known[options] = (
                None if jaxpr is closed.jaxpr else _compat.in_form_of(body, jaxpr),
                found,
            )
        rewritten, found = known[options]
        findings.extend(found)
        return body if rewritten is None else rewritten

    eqn = node.eqn
    changed = _compat.in_scope_of(eqn, lambda: _compat.map_bodies(eqn, visit))
    if any(a is not b for a, b in zip(_compat.bodies(eqn), _compat.bodies(changed), strict=True)):
        graph.update(node, changed)
    return [finding.within(str(eqn.source_info.name_stack)) for finding in findings]


def _primitives_in(jaxpr: Any) -> frozenset[Any]:
    if jaxpr not in _primitives:
        inner = (_primitives_in(body) for eqn in jaxpr.eqns for body in _compat.bodies(eqn))
        _primitives[jaxpr] = frozenset(eqn.primitive for eqn in jaxpr.eqns).union(*inner)
    return _primitives[jaxpr]
