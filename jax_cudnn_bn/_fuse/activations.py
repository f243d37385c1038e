"""Recognises `jax.nn`'s activations by what they compute, derivative included.

A name proves nothing: a straight-through estimator may be called `relu` too.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from jax_cudnn_bn._fuse.graph import Graph, type_of
from jax_cudnn_bn._problem import Activation

_RELUS: dict[Activation, Any] = {"relu": jax.nn.relu, "relu6": jax.nn.relu6}

# What vmap, shard_map and type promotion put around a constant.
_KEEPS_CONSTANT = {"broadcast_in_dim", "convert_element_type", "pvary", "reshard", "mesh_cast"}


def match(graph: Graph, value: Var) -> tuple[Activation, list[JaxprEqn]] | None:
    """The activation that is the only use of `value`, and its equations."""
    if graph.is_output(value):
        return None
    readers = graph.readers(value)
    if len(readers) == 1 and (name := _relu_name(readers[0])):
        return name, readers
    by_primitive = {eqn.primitive: eqn for eqn in readers}
    if len(readers) == 2 and by_primitive.keys() == {primitives.logistic_p, primitives.mul_p}:
        sigmoid, product = by_primitive[primitives.logistic_p], by_primitive[primitives.mul_p]
        gate = sigmoid.outvars[0]
        same_type = type_of(product.outvars[0]).dtype == type_of(value).dtype
        if same_type and graph.use_count(gate) == 1 and graph.readers(gate) == [product]:
            return "silu", [sigmoid, product]
    return None


def _relu_name(eqn: JaxprEqn) -> Activation | None:
    if eqn.primitive is not primitives.custom_jvp_call_p or len(eqn.invars) != 1:
        return None
    value = _value(eqn)
    for name in _RELUS:
        known_value, known_derivative = _reference(name)
        if value == known_value and _derivative(eqn) == known_derivative:
            return name
    return None


@functools.cache
def _reference(name: Activation) -> tuple[Hashable, Hashable]:
    (eqn,) = jax.make_jaxpr(_RELUS[name])(jax.ShapeDtypeStruct((2,), np.float32)).eqns
    return _value(eqn), _derivative(eqn)


def _value(eqn: JaxprEqn) -> Hashable:
    return _expressions(eqn.params["call_jaxpr"].jaxpr, ["x"])


def _derivative(eqn: JaxprEqn) -> Hashable:
    jaxpr, _, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(False)
    return _expressions(jaxpr, ["x", "dx"])


def _expressions(jaxpr: Any, operands: Sequence[Hashable]) -> tuple[Hashable, ...]:
    """A jaxpr's results as trees of primitive names, free of shapes and of nested calls."""
    known = dict(zip(reversed(jaxpr.invars), reversed(operands), strict=False))

    def read(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            real_scalar = np.ndim(atom.val) == 0 and np.isrealobj(atom.val)
            return float(atom.val) if real_scalar else "unknown"
        return known.get(atom, "unknown")

    for eqn in jaxpr.eqns:
        inputs = [read(atom) for atom in eqn.invars]
        results: Sequence[Hashable]
        if eqn.primitive is primitives.jit_p:
            results = _expressions(eqn.params["jaxpr"].jaxpr, inputs)
        elif eqn.primitive is primitives.custom_jvp_call_p:
            results = _expressions(eqn.params["call_jaxpr"].jaxpr, inputs)
        elif eqn.primitive.name in _KEEPS_CONSTANT and isinstance(inputs[0], float):
            results = inputs[:1]
        else:
            results = [(eqn.primitive.name, *inputs)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results, strict=True))
    return tuple(read(atom) for atom in jaxpr.outvars)
