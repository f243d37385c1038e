"""Casts and reshapes, which an elementwise operation can be moved across."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cudnn_bn._fuse.graph import Node, type_of

_FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32)))

# For each axis of a value, the axis of an earlier one that it is, if it is any one of them whole.
Labels = list[int | None]


def is_cast(node: Node) -> bool:
    if node.eqn.primitive is not primitives.convert_element_type_p:
        return False
    before, after = type_of(node.eqn.invars[0]), type_of(node.result)
    # A call on narrower data has no double-precision arithmetic to offer.
    is_float = after.dtype in _FLOATS and jnp.issubdtype(before.dtype, jnp.floating)
    return is_float and after == before.update(dtype=after.dtype)


def is_reshape(node: Node) -> bool:
    """Whether the node only rearranges its operand's elements."""
    eqn = node.eqn
    if eqn.primitive is primitives.reshape_p:
        return eqn.params["dimensions"] is None
    if eqn.primitive is primitives.broadcast_in_dim_p:
        kept = list(eqn.params["broadcast_dimensions"])
        return type_of(eqn.invars[0]).size == type_of(node.result).size and kept == sorted(kept)
    return eqn.primitive in (primitives.transpose_p, primitives.squeeze_p)


def is_view(node: Node) -> bool:
    return is_cast(node) or is_reshape(node)


@dataclasses.dataclass(frozen=True)
class Path:
    """The views that lead from one value to another, none of which has any other use."""

    start: Var
    nodes: tuple[Node, ...] = ()

    @property
    def end(self) -> Var:
        return self.nodes[-1].result if self.nodes else self.start

    @property
    def dtypes(self) -> list[np.dtype]:
        """Each type that the value has on the way."""
        values = [self.start, *(node.result for node in self.nodes)]
        return [dtype for dtype, _ in itertools.groupby(type_of(v).dtype for v in values)]

    @property
    def labels(self) -> Labels:
        """For the axes of the end, among those of the start."""
        labels: Labels = list(range(type_of(self.start).ndim))
        for eqn in self._reshapes:
            labels = [None if axis is None else labels[axis] for axis in axis_labels(eqn)]
        return labels

    def follow(self, array: jax.Array) -> jax.Array:
        """Rearranges an array like the start. Labelled axes may differ in size."""
        for eqn in self._reshapes:
            if eqn.primitive is primitives.transpose_p:
                array = lax.transpose(array, eqn.params["permutation"])
            else:
                target = type_of(eqn.outvars[0])
                sizes = zip(target.shape, axis_labels(eqn), strict=True)
                shape = [size if axis is None else array.shape[axis] for size, axis in sizes]
                array = _reshaped(array, shape, target)
        return array

    def retrace(self, array: jax.Array) -> jax.Array:
        """Takes an array like the end back to the start's shape."""
        for eqn in reversed(self._reshapes):
            if eqn.primitive is primitives.transpose_p:
                array = lax.transpose(array, np.argsort(eqn.params["permutation"]).tolist())
            else:
                target = type_of(eqn.invars[0])
                array = _reshaped(array, target.shape, target)
        return array

    @property
    def _reshapes(self) -> list[JaxprEqn]:
        return [node.eqn for node in self.nodes if not is_cast(node)]


def _reshaped(array: jax.Array, shape: Any, like: Any) -> jax.Array:
    sharding = like.sharding if like.sharding.mesh.explicit_axes else None
    return lax.reshape(array, shape, out_sharding=sharding)


def axis_labels(eqn: JaxprEqn) -> Labels:
    """For the axes of a reshape's result, among those of its operand."""
    if eqn.primitive is primitives.transpose_p:
        return list(eqn.params["permutation"])

    def spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]

    before, after = (spans(type_of(value).shape) for value in (eqn.invars[0], eqn.outvars[0]))
    return [before.index(span) if span in before and span[1] != 1 else None for span in after]
