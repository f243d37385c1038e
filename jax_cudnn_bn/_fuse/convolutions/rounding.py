"""Which values are computed from a norm's result, and so are centred and rounded already.

Folding rounds a layer's weights anew, which costs as much accuracy as rounding its input once. That
is no more than the model has lost already, unless the input is exact and far from centred, as an
image's pixels are. Behind weights that cancel, the new error could then be many times all others.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse.graph import Atom, variables
from jax_cudnn_bn._primitives import stages

_ROOTS = ("rsqrt", "sqrt", "pow")
_ARITHMETIC = ("add", "sub", "mul", "div", "conv_general_dilated", "dot_general")
_bodies = weakref.WeakKeyDictionary[Any, dict[frozenset[int], set[Var]]]()


def rounded(eqns: Iterable[JaxprEqn], given: Iterable[Atom]) -> set[Var]:
    """The `given` values, and those that the equations show to be rounded too."""
    found, constants = set(variables(given)), set[Var]()
    for eqn in eqns:
        floats = [v for v in variables(eqn.invars) if v not in constants and _is_float(v)]
        if eqn.primitive.name in _ROOTS or isinstance(eqn.primitive, stages.StagePrimitive):
            found.update(eqn.outvars)
        elif len(bodies := _compat.bodies(eqn)) == 1:
            inner = _inside(bodies[0], positions(eqn, bodies[0], found))
            pairs = zip(eqn.outvars, bodies[0].outvars, strict=False)
            found.update(value for value, own in pairs if isinstance(own, Var) and own in inner)
        elif constants.issuperset(variables(eqn.invars)):
            constants.update(eqn.outvars)
        # Anything else may hand on an operand's elements as they are.
        elif floats and (any if eqn.primitive.name in _ARITHMETIC else all)(
            v in found for v in floats
        ):
            found.update(eqn.outvars)
    return found


def positions(eqn: JaxprEqn, body: Any, found: set[Var]) -> frozenset[int]:
    """Those of a body's inputs that are rounded. A loop's must be so in every turn."""
    if len(body.invars) != len(eqn.invars) or eqn.primitive.name == "while":
        return frozenset()
    own = frozenset(
        i for i, atom in enumerate(eqn.invars) if isinstance(atom, Var) and atom in found
    )
    if own and eqn.primitive.name == "scan":
        results = filter(_is_float, variables(body.outvars))
        return own if _inside(body, own).issuperset(results) else frozenset()
    return own


def _inside(body: Any, given: frozenset[int]) -> set[Var]:
    known = _bodies.setdefault(body, {})
    if given not in known:
        known[given] = rounded(body.eqns, (body.invars[index] for index in given))
    return known[given]


def _is_float(value: Var) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", int), jnp.floating)
