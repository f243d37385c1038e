"""Casts and reshapes, which an elementwise operation can be moved across."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cudnn_bn._fuse.graph import fresh, type_of

_FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32)))


def is_cast(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not primitives.convert_element_type_p:
        return False
    before, after = type_of(eqn.invars[0]), type_of(eqn.outvars[0])
    # A call on narrower data has no double-precision arithmetic to offer.
    return after.dtype in _FLOATS and after == before.update(dtype=after.dtype)


def is_reshape(eqn: JaxprEqn) -> bool:
    """Whether the equation only rearranges its operand's elements."""
    if eqn.primitive is primitives.reshape_p:
        return eqn.params["dimensions"] is None
    if eqn.primitive is primitives.broadcast_in_dim_p:
        return type_of(eqn.invars[0]).size == type_of(eqn.outvars[0]).size
    return eqn.primitive in (primitives.transpose_p, primitives.squeeze_p)


def cast(value: Var, dtype: np.dtype, origin: JaxprEqn) -> list[JaxprEqn]:
    """Equations that convert a value, with the source location of `origin`."""
    if type_of(value).dtype == dtype:
        return []
    params = {"new_dtype": dtype, "weak_type": False, "sharding": None}
    result = fresh(value, dtype=dtype, weak_type=False)
    return [origin.replace([value], [result], primitives.convert_element_type_p, params, set())]


def redo(reshapes: Sequence[JaxprEqn], value: Var) -> list[JaxprEqn]:
    """Equations that apply `reshapes` to another value."""
    eqns = []
    for eqn in reshapes:
        result = fresh(eqn.outvars[0], dtype=type_of(value).dtype)
        eqns.append(eqn.replace(invars=[value], outvars=[result]))
        value = result
    return eqns


def undo(reshapes: Sequence[JaxprEqn], value: Var) -> list[JaxprEqn]:
    """Equations that take a value shaped like the result of `reshapes` to their operand's shape."""
    eqns = []
    for eqn in reversed(reshapes):
        result = fresh(eqn.invars[0], dtype=type_of(value).dtype)
        params: dict[str, Any]
        if eqn.primitive is primitives.transpose_p:
            primitive = primitives.transpose_p
            params = {"permutation": tuple(np.argsort(eqn.params["permutation"]).tolist())}
        else:
            primitive = primitives.reshape_p
            target = type_of(result)
            sharding = target.sharding if target.sharding.mesh.explicit_axes else None
            params = {"new_sizes": target.shape, "dimensions": None, "sharding": sharding}
        eqns.append(
            eqn.replace(primitive=primitive, invars=[value], outvars=[result], params=params)
        )
        value = result
    return eqns


def track_axes(eqn: JaxprEqn, labels: list[int | None]) -> list[int | None] | None:
    """Carries a label for each axis through an equation that moves, adds or drops whole axes.

    New axes get None. Returns None for any other equation.
    """
    if eqn.primitive is primitives.transpose_p:
        return [labels[axis] for axis in eqn.params["permutation"]]
    if eqn.primitive is primitives.squeeze_p:
        return [label for axis, label in enumerate(labels) if axis not in eqn.params["dimensions"]]
    if eqn.primitive is primitives.broadcast_in_dim_p and is_reshape(eqn):
        placed = dict(zip(eqn.params["broadcast_dimensions"], labels, strict=True))
        return [placed.get(axis) for axis in range(type_of(eqn.outvars[0]).ndim)]
    return None
