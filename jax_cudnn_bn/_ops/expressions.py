"""What elementwise code computes, in a form that shapes, nesting and factors' order do not change.

An expression is a constant, or a tuple of an operation and its operands. None is anything else.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, primitives

from jax_cudnn_bn import _compat

Expression = Any
INPUT = ("input", "0")

# What vmap, shard_map and type promotion put around a value.
PASS_THROUGH = frozenset({"broadcast_in_dim", "pvary", "reshard", "mesh_cast", "stage", "copy"})
# Far beyond any activation's. Shared parts count once for each use, and so can multiply.
_MOST_PARTS = 300


@dataclasses.dataclass(eq=False)
class _Derivative:
    """A `custom_jvp`'s rule. It is the user's code, so it runs only once all else has matched."""

    eqn: JaxprEqn

    @functools.cached_property
    def expression(self) -> Expression:
        types = [atom.aval for atom in self.eqn.invars]

        def rule(*values: Any) -> Any:
            bind = functools.partial(_compat.bind, self.eqn)
            return jax.jvp(bind, values[: len(types)], values[len(types) :])

        try:
            with _compat.context_of(self.eqn):
                traced = jax.make_jaxpr(rule)(*types, *types)
        except Exception:  # A rule may refuse to run, which is no fault until someone needs it.
            return None
        return tuple(_of_jaxpr(traced.jaxpr, traced.consts, _inputs(2 * len(types)), by_value=True))


def constant(value: Any) -> float | None:
    is_known = not isinstance(value, jax.core.Tracer) and np.shape(value) == ()
    if not is_known or not jax.dtypes.issubdtype(jax.typeof(value).dtype, np.number):
        return None
    return float(value) if np.isrealobj(value) else None


def of_function(function: Any, dtype: Any) -> Expression:
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2,), dtype))
    results = _of_jaxpr(traced.jaxpr, traced.consts, [INPUT], by_value=False)
    return results[0] if [aval.shape for aval in traced.out_avals] == [(2,)] else None


def of_equation(
    eqn: JaxprEqn, operands: Sequence[Expression], by_value: bool = False
) -> Expression:
    """Of the equation's first result. `by_value` ignores custom derivatives."""
    if not operands or any(operand is None for operand in operands):
        return None
    found = _of_operation(eqn, operands, by_value)
    return found if len(list(itertools.islice(_parts(found), _MOST_PARTS))) < _MOST_PARTS else None


def _of_operation(eqn: JaxprEqn, operands: Sequence[Expression], by_value: bool) -> Expression:
    name, first = eqn.primitive.name, operands[0]
    if name in PASS_THROUGH:
        kept = list(eqn.params.get("broadcast_dimensions", ()))
        return first if kept == sorted(kept) else None
    if eqn.primitive is primitives.convert_element_type_p:
        dtype = eqn.params["new_dtype"]
        if isinstance(first, float):
            return _rounded(first, dtype)
        return first if dtype == eqn.invars[0].aval.dtype else None  # type: ignore[attr-defined]
    if body := _compat.custom_jvp_body(eqn):
        inputs = operands if by_value else _inputs(len(operands))
        value = _of_jaxpr(body.jaxpr, body.consts, inputs, by_value=True)[0]
        return value if by_value else ("custom_jvp", value, *operands, _Derivative(eqn))
    if name == "integer_pow" and 0 < eqn.params["y"] <= 4:
        return _product([first] * eqn.params["y"])
    if any(value is not None for value in eqn.params.values()):
        return None
    if name == "mul":
        return _product(operands)
    if name == "neg":
        return _product([-1.0, first])
    if name == "div" and isinstance(operands[1], float) and operands[1]:
        return _product([first, 1 / operands[1]])
    return (name, *(sorted(operands, key=_structure) if name == "add" else operands))


def same(first: Expression, second: Expression, dtype: Any) -> bool:
    """Whether two expressions agree, once their constants are rounded to `dtype`."""
    if isinstance(first, _Derivative) and isinstance(second, _Derivative):
        return same(first.expression, second.expression, dtype)
    if isinstance(first, tuple) and isinstance(second, tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(same(*pair, dtype) for pair in pairs)
    if isinstance(first, float) and isinstance(second, float):
        return _rounded(first, dtype) == _rounded(second, dtype)
    return isinstance(first, str) and first == second


def constants_in(expression: Expression) -> Iterator[float]:
    return (part for part in _parts(expression) if isinstance(part, float))


def _parts(expression: Expression) -> Iterator[Expression]:
    pending = [expression]
    while pending:
        yield (part := pending.pop())
        pending += reversed(part) if isinstance(part, tuple) else ()


def _inputs(count: int) -> list[Expression]:
    return [("input", str(index)) for index in range(count)]


def _rounded(value: float, dtype: Any) -> float | None:
    with np.errstate(all="ignore"):
        return constant(np.array(value).astype(dtype))


def _product(factors: Sequence[Expression]) -> Expression:
    flat = [part for f in factors for part in (f[1:] if _is_product(f) else [f])]
    coefficient = math.prod((part for part in flat if isinstance(part, float)), start=1.0)
    others = sorted((part for part in flat if not isinstance(part, float)), key=_structure)
    if not others:
        return coefficient
    return others[0] if (coefficient, len(others)) == (1, 1) else ("mul", coefficient, *others)


def _is_product(expression: Expression) -> bool:
    return isinstance(expression, tuple) and expression[0] == "mul"


def _structure(expression: Expression) -> str:
    if isinstance(expression, tuple):
        return f"({' '.join(map(_structure, expression))})"
    return expression if isinstance(expression, str) else ""


def _of_jaxpr(
    jaxpr: Any, constants: Sequence[Any], operands: Sequence[Expression], by_value: bool
) -> list[Expression]:
    # Some bodies take their constants as leading inputs.
    known = dict(zip(jaxpr.constvars, map(constant, constants), strict=False))
    known.update(zip(reversed(jaxpr.invars), reversed(operands), strict=False))

    def read(atom: Any) -> Expression:
        return constant(atom.val) if isinstance(atom, Literal) else known.get(atom)

    for eqn in jaxpr.eqns:
        inputs = [read(atom) for atom in eqn.invars]
        if eqn.primitive is primitives.jit_p:
            body = eqn.params["jaxpr"]
            results = _of_jaxpr(body.jaxpr, body.consts, inputs, by_value)
            known.update(zip(eqn.outvars, results, strict=True))
        elif len(eqn.outvars) == 1:
            known[eqn.outvars[0]] = of_equation(eqn, inputs, by_value)
    return [read(atom) for atom in jaxpr.outvars]
