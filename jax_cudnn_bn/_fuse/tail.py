"""Follows a batch norm's result to the add and the activation that its call can absorb."""

import dataclasses

import numpy as np
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cudnn_bn._fuse import activations, calls, views
from jax_cudnn_bn._fuse.graph import Graph, type_of
from jax_cudnn_bn._problem import Activation


@dataclasses.dataclass(frozen=True)
class Tail:
    """The equations from a result to its last add or activation.

    Attributes:
      result: the value that they end in.
      dtype: the type in which the call must return it.
      reshapes_before_add: those that the residual has to be taken back through.
      obstacle: why the tail ends before an activation.
    """

    result: Var
    dtype: np.dtype
    eqns: tuple[JaxprEqn, ...] = ()
    residual: Var | None = None
    reshapes_before_add: tuple[JaxprEqn, ...] = ()
    activation: Activation | None = None
    obstacle: str | None = None


def follow(graph: Graph, producer: JaxprEqn, value: Var, *, may_add: bool) -> Tail:
    """The tail of `value`, which `producer` computes."""
    tail = Tail(value, type_of(value).dtype)
    passed: list[JaxprEqn] = []
    narrowed = False
    while True:
        if found := activations.match(graph, value):
            name, eqns = found
            # A ReLU commutes exactly with a widening cast, so the call keeps the cheaper type.
            dtype = type_of(value).dtype if narrowed or name == "silu" else tail.dtype
            return dataclasses.replace(
                tail,
                result=eqns[-1].outvars[0],
                dtype=dtype,
                eqns=(*passed, *eqns),
                activation=name,
            )
        if obstacle := _obstacle(graph, producer, value, may_add=may_add, narrowed=narrowed):
            return dataclasses.replace(tail, obstacle=obstacle)
        (eqn,) = graph.readers(value)
        passed.append(eqn)
        result = eqn.outvars[0]
        if eqn.primitive is primitives.add_p:
            may_add = False
            tail = Tail(
                result,
                type_of(result).dtype,
                eqns=tuple(passed),
                residual=_other_operand(eqn, value),
                reshapes_before_add=tuple(filter(views.is_reshape, passed)),
            )
        elif views.is_cast(eqn):
            narrowed = narrowed or type_of(result).dtype.itemsize <= type_of(value).dtype.itemsize
        value = result


def _obstacle(
    graph: Graph, producer: JaxprEqn, value: Var, *, may_add: bool, narrowed: bool
) -> str | None:
    """Why the tail cannot go on past `value`, which no activation reads."""
    uses = graph.use_count(value)
    if uses != 1:
        return f"the value is used {uses} times" if uses else "the value is never used"
    if graph.is_output(value):
        return "the value leaves the function or loop body"
    (eqn,) = graph.readers(value)
    if views.is_reshape(eqn):
        return None
    if views.is_cast(eqn):
        return "the value is rounded to a narrower type on the way" if narrowed else None
    if eqn.primitive is not primitives.add_p:
        return _describe(eqn, value)
    if not may_add:
        return "a second add follows"
    other = _other_operand(eqn, value)
    same_type = type_of(other) == type_of(value) == type_of(eqn.outvars[0])
    if not isinstance(other, Var) or not same_type:
        return "the add broadcasts an operand"
    if not graph.can_delay(producer, eqn, other):
        return "the add's other operand depends on this call"
    return None


def _other_operand(add: JaxprEqn, value: Var) -> Var:
    left, right = add.invars
    return right if left is value else left  # type: ignore[return-value]


def _describe(eqn: JaxprEqn, value: Var) -> str:
    if calls.is_call(eqn) and calls.operand(eqn, "residual") is value:
        return "the value is another batch norm's residual"
    if eqn.primitive is primitives.max_p:
        return "maximum follows, whose gradient at zero differs from jax.nn.relu's"
    if eqn.primitive is primitives.custom_jvp_call_p:
        name = eqn.params["call_jaxpr"].jaxpr.debug_info.func_name
        return f"{name} follows, which has its own custom derivative"
    return f"{eqn.params.get('name', eqn.primitive.name)} follows"
