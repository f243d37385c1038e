"""Applies the patterns to a jaxpr and to those nested in it."""

import os
import pathlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cudnn_bn._fuse import calls, inline, max_pool, patterns, tail
from jax_cudnn_bn._fuse.graph import Graph, fresh, type_of
from jax_cudnn_bn._fuse.report import FusedCall

T = TypeVar("T")
Rewritten = tuple[Any, tuple[FusedCall, ...]]

# A report should point at the user's call, not at this package's insides.
source_info_util.register_exclusion(f"{pathlib.Path(__file__).parents[1]}{os.sep}")

# Patterns that look at a call's readers, and so run once every tail is absorbed.
_LATE_PATTERNS = (patterns.suit_readers, patterns.split_cotangent)

# JAX's compilation caches are keyed by the identity of a `jit`'s or loop's body.
_bodies: weakref.WeakKeyDictionary[Any, Rewritten] = weakref.WeakKeyDictionary()


def rewrite(jaxpr: Any) -> Rewritten:
    """An equivalent of an open jaxpr with the same signature, and a record of each call."""
    if not calls.has_call_inside(jaxpr):
        return jaxpr, ()
    graph = inline.flatten(jaxpr)
    records: list[FusedCall] = []
    # Backwards, so that of two norms that meet in an add, the later takes it: the other's result
    # is ready by then.
    for eqn in reversed(list(filter(calls.holds_call, graph.eqns))):
        records[:0] = [_fuse_call(graph, eqn)] if calls.is_call(eqn) else _fuse_inside(graph, eqn)
    for pattern in _LATE_PATTERNS:
        for index in range(len(graph.eqns)):
            if calls.is_call(graph.eqns[index]):
                pattern(graph, graph.eqns[index])
    return jaxpr.replace(eqns=graph.eqns, outvars=graph.outputs), tuple(records)


def _fuse_call(graph: Graph, call: JaxprEqn) -> FusedCall:
    absorbed: list[str] = []
    reason = None
    options = calls.options(call)
    if calls.is_plain_inference(call):
        reason = "it is inference, which XLA fuses by itself"
    elif options.activation is None and options.fanout > 1:
        reason = "the value has several uses"
    elif options.activation is None:
        may_add = options.residual_dtype is None
        found = tail.follow(graph, call, calls.result(call), may_add=may_add)
        absorbed += ["add"] if found.residual is not None else []
        absorbed += [found.activation] if found.activation else []
        reason = found.obstacle
        if found.eqns:
            call = patterns.absorb_tail(graph, call, found)
    if max_pool.absorb(graph, call):
        absorbed.append("max pool")
        reason = None
    return FusedCall(
        name=str(call.source_info.name_stack),
        source=source_info_util.summarize(call.source_info),
        shape=type_of(calls.result(call)).shape,
        absorbed=tuple(absorbed),
        reason=reason,
    )


def _fuse_inside(graph: Graph, eqn: JaxprEqn) -> list[FusedCall]:
    """Rewrites the bodies of a loop, a branch, a remat or another call."""
    if eqn.primitive is primitives.remat_p:
        for index in range(len(eqn.outvars)):
            eqn = _extend_remat(graph, eqn, index)
    records: list[FusedCall] = []

    def visit(param: Any) -> Any:
        if not calls.has_call_inside(param):
            return param
        if isinstance(param, tuple):
            return tuple(map(visit, param))
        if param not in _bodies:
            body, found = rewrite(calls.open_jaxpr(param))
            _bodies[param] = calls.with_body(param, body), found
        records.extend(_bodies[param][1])
        return _bodies[param][0]

    params = _in_scope_of(eqn, lambda: {name: visit(value) for name, value in eqn.params.items()})
    graph.replace(eqn, eqn.replace(params=params))
    scope = str(eqn.source_info.name_stack)
    return [record.within(scope) for record in records]


def _extend_remat(graph: Graph, remat: JaxprEqn, index: int) -> JaxprEqn:
    """Moves the tail of one result into the remat, if a norm in there can absorb it."""
    outer = remat.outvars[index]
    found = tail.follow(graph, remat, outer, may_add=True)
    if not found.eqns:
        return remat
    body = calls.open_jaxpr(remat.params["jaxpr"])
    residuals = [] if found.residual is None else [found.residual]
    inside = {outer: body.outvars[index], **{value: fresh(value) for value in residuals}}
    moved = []
    for eqn in found.eqns:
        inside.update((value, fresh(value)) for value in eqn.outvars)
        operands = [inside[atom] if isinstance(atom, Var) else atom for atom in eqn.invars]
        moved.append(eqn.replace(invars=operands, outvars=[inside[v] for v in eqn.outvars]))
    extended = body.replace(
        invars=[*body.invars, *(inside[value] for value in residuals)],
        eqns=[*body.eqns, *moved],
        outvars=[*body.outvars[:index], inside[found.result], *body.outvars[index + 1 :]],
        debug_info=body.debug_info.with_unknown_names(),
    )
    if _absorbed_count(extended) == _absorbed_count(body):
        return remat

    params = {**remat.params, "jaxpr": calls.with_body(remat.params["jaxpr"], extended)}
    if isinstance(params["prevent_cse"], tuple):
        params["prevent_cse"] += (True,) * len(residuals)
    merged = remat.replace(
        invars=[*remat.invars, *residuals],
        outvars=[found.result if value is outer else value for value in remat.outvars],
        params=params,
    )
    graph.merge(remat, found.eqns, [merged])
    return merged


def _absorbed_count(jaxpr: Any) -> int:
    return sum(len(record.absorbed) for record in rewrite(jaxpr)[1])


def _in_scope_of(eqn: JaxprEqn, action: Callable[[], T]) -> T:
    """Runs `action` with a `shard_map`'s axes bound, since it may trace derivatives in its body."""
    if eqn.primitive.name != "shard_map":
        return action()
    results = []
    scoped = jax.shard_map(
        lambda: results.append(action()),
        mesh=eqn.params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=eqn.params.get("newly_manual_axes") or eqn.params["manual_axes"],
        check_vma=eqn.params["check_vma"],
    )
    with eqn.ctx.manager:
        jax.eval_shape(scoped)
    return results[0]
