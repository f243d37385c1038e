"""Opens the nested calls that would hide a batch norm from what follows it."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from jax_cudnn_bn._fuse import calls, views
from jax_cudnn_bn._fuse.graph import Atom, Graph, fresh, variables

_TAIL_STEPS = (primitives.add_p, primitives.custom_jvp_call_p)


def flatten(jaxpr: Any) -> Graph:
    """The equations of a jaxpr, with plain `jit`s inlined where they hold or follow a norm."""
    eqns: list[JaxprEqn] = []
    follows_norm: set[Var] = set()

    def visit(body: Any, renamed: dict[Var, Atom], caller: JaxprEqn | None) -> list[Atom]:
        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

        for original in body.eqns:
            eqn = original.replace(invars=read(original.invars))
            if caller is not None:
                # One body may be inlined several times, so each copy gets its own variables.
                stack = caller.source_info.name_stack + eqn.source_info.name_stack
                eqn = eqn.replace(
                    outvars=[fresh(value) for value in eqn.outvars],
                    source_info=eqn.source_info.replace(name_stack=stack),
                )
            holds_norm = calls.holds_call(eqn)
            reads_norm = not follows_norm.isdisjoint(variables(eqn.invars))
            results: Sequence[Atom] = eqn.outvars
            if (holds_norm or reads_norm) and len(jaxpr.eqns) > 1 and _can_inline(eqn):
                results = visit(*_callee(eqn), eqn)
            else:
                eqns.append(eqn)
                if holds_norm or (reads_norm and _may_be_in_tail(eqn)):
                    follows_norm.update(eqn.outvars)
            renamed.update(zip(original.outvars, results, strict=True))
        return read(body.outvars)

    outputs = visit(jaxpr, {}, None)
    return Graph(eqns, outputs)


def _callee(eqn: JaxprEqn) -> tuple[Any, dict[Var, Atom]]:
    """A call's body, and what its inputs stand for."""
    closed = eqn.params["jaxpr"]
    body = calls.open_jaxpr(closed)
    inputs = dict(zip(body.invars, eqn.invars, strict=True))
    for name, value in zip(body.constvars, getattr(closed, "consts", ()), strict=True):
        inputs[name] = Literal(value, name.aval)
    return body, inputs


def _can_inline(eqn: JaxprEqn) -> bool:
    # Effects on a mutable array name the variable that they act on.
    if any(hasattr(effect, "input") or hasattr(effect, "input_index") for effect in eqn.effects):
        return False
    if eqn.primitive is primitives.remat_p:
        return _is_only_tail(eqn)
    if eqn.primitive is not primitives.jit_p:
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in layouts)
        or eqn.params["compiler_options_kvs"]
    )


def _may_be_in_tail(eqn: JaxprEqn) -> bool:
    return eqn.primitive in _TAIL_STEPS or views.is_cast(eqn) or views.is_reshape(eqn)


def _is_only_tail(eqn: JaxprEqn) -> bool:
    """Whether a remat holds no more than an add and an activation.

    A fused call keeps no more for backward than such a remat does.
    """
    body = calls.open_jaxpr(eqn.params["jaxpr"])
    steps = [inner for inner in body.eqns if not (views.is_cast(inner) or views.is_reshape(inner))]
    names = [_function_name(inner) for inner in steps]
    if names[:1] == ["add"]:
        del names[0]
    return names in ([], ["relu"], ["relu6"], ["silu"])


def _function_name(eqn: JaxprEqn) -> str:
    if eqn.primitive is primitives.custom_jvp_call_p:
        return eqn.params["call_jaxpr"].jaxpr.debug_info.func_name
    return eqn.params.get("name", eqn.primitive.name)
