"""An array with one's value and another's derivatives.

A `custom_jvp` would not do, since `jet` ignores its rule.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cudnn_bn import _compat


def standing_in(value: jax.Array, other: jax.Array) -> jax.Array:
    """The two have one shape and type. XLA computes `other` only if something else needs it."""
    value = _compat.varying_like(jax.lax.stop_gradient(value), other)
    return _stand_in.bind(value, _compat.varying_like(other, value))


def _batch(axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
    if all(dim is None for dim in dims):
        return _stand_in.bind(*arrays), None
    mapped = (
        batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
        for array, dim in zip(arrays, dims, strict=True)
    )
    return _stand_in.bind(*mapped), 0


def _differentiate(arrays: Sequence[jax.Array], derivatives: Sequence[Any]) -> Any:
    return _stand_in.bind(*arrays), derivatives[1]


_stand_in = Primitive("batch_norm_stand_in")
_stand_in.def_impl(lambda value, _: value)
_stand_in.def_abstract_eval(lambda value, _: value)
mlir.register_lowering(_stand_in, lambda _, value, other: [value])
batching.fancy_primitive_batchers[_stand_in] = _batch
ad.primitive_jvps[_stand_in] = _differentiate
jet.jet_rules[_stand_in] = _differentiate  # type: ignore[assignment]
