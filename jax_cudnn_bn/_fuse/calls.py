"""Finds, reads and edits the equations that the public functions bind."""

from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jax_cudnn_bn import _primitives, _select
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._options import Options
from jax_cudnn_bn._problem import Activation


def is_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (_primitives.training, _primitives.inference)


def is_training(eqn: JaxprEqn) -> bool:
    return eqn.primitive is _primitives.training


def is_plain_inference(call: JaxprEqn) -> bool:
    """Whether the statistics are frozen, and no setting could send the call to a kernel."""
    own = options(call)
    may_take_a_kernel = own.settings.implementation == "cuda" or _select.cudnn_is_candidate(own)
    return not own.training and not may_take_a_kernel


def is_differentiated(jaxpr: Any) -> bool:
    """Whether a jaxpr has batch norms, and `jax.grad` has already split them all into passes."""
    return not has_call_inside(jaxpr) and _has_backward_pass(jaxpr)


def _has_backward_pass(jaxpr: Any) -> bool:
    return any(
        eqn.primitive is _primitives.backward
        or any(map(_has_backward_pass, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def holds_call(eqn: JaxprEqn) -> bool:
    return is_call(eqn) or any(map(has_call_inside, eqn.params.values()))


def has_call_inside(param: Any) -> bool:
    """Whether an equation's parameter is a jaxpr with a batch norm, or a tuple with such."""
    if isinstance(param, Jaxpr | ClosedJaxpr):
        return any(map(holds_call, param.eqns))
    return type(param) is tuple and any(map(has_call_inside, param))


def open_jaxpr(param: Any) -> Any:
    return getattr(param, "jaxpr", param)


def with_body(param: Any, body: Any) -> Any:
    """`body` in the form of `param`: closed over the same constants, or open."""
    return body if open_jaxpr(param) is param else ClosedJaxpr(body, param.consts)


def options(call: JaxprEqn) -> Options:
    return call.params["options"]


def operand(call: JaxprEqn, name: str) -> Any:
    """The operand of that name, or None."""
    return dict(zip(call.params["operands"], call.invars, strict=True)).get(name)


def result(call: JaxprEqn) -> Var:
    return call.outvars[0]


def residual_dtype(call: JaxprEqn, given: np.dtype) -> np.dtype:
    """The type in which the call takes a residual of the `given` type."""
    x_dtype = type_of(operand(call, "x")).dtype
    return given if given == x_dtype else type_of(operand(call, "scale")).dtype


def with_options(call: JaxprEqn, **changes: Any) -> JaxprEqn:
    return call.replace(params={**call.params, "options": options(call).replace(**changes)})


def with_tail(
    call: JaxprEqn, y: Var, residual: Var | None, activation: Activation | None
) -> JaxprEqn:
    """The call with a new result, an activation, and a residual that it did not have."""
    if residual is not None:
        params = {**call.params, "operands": (*call.params["operands"], "residual")}
        call = call.replace(invars=[*call.invars, residual], params=params)
        call = with_options(call, residual_dtype=type_of(residual).dtype)
    call = with_options(call, activation=activation, dtype=type_of(y).dtype, open_ended=False)
    return call.replace(outvars=[y, *call.outvars[1:]])


def with_second_result(call: JaxprEqn, copy: Var) -> JaxprEqn:
    y, *statistics = call.outvars
    return with_options(call, fanout=2).replace(outvars=[y, copy, *statistics])
