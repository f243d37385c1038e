"""Our kernel that prepares the weights of many convolutions at once."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.custom_call import custom_call
from jax_cudnn_bn._ops.weights import SHIFT, Part, each

MOST_LAYERS = 16
_MOST_ELEMENTS = 1 << 28
_HWIO, _OIHW, _OHWI = (3, 0, 1, 2), (0, 2, 3, 1), (0, 1, 2, 3)


def takes(order: tuple[int, ...], stored: Any, dtype: Any) -> bool:
    """Whether it can round weights of the `stored` type and shape."""
    if order not in (_HWIO, _OIHW, _OHWI) or not isinstance(stored.size, int):
        return False
    has_packets = not any(stored.shape[axis] % cuda.LANES for axis in (order[0], order[-1]))
    has_types = dtype in cuda.HALF and stored.dtype in (dtype, jnp.float32)
    return has_packets and has_types and 0 < stored.size <= _MOST_ELEMENTS


def run(parts: Sequence[Part], dtype: Any, *operands: jax.Array) -> list[jax.Array]:
    """The shifts come last. XLA makes all the vectors in one kernel, since they are one array."""
    vectors, buffers, types = [jnp.zeros(0, jnp.float32)], [], []
    for part, (array, *gain) in each(parts, operands):
        if part == SHIFT:
            vectors.append(array)
            types.append(jax.ShapeDtypeStruct(array.shape, dtype))
            continue
        vectors += gain
        *matrices, rows, columns = shape = _as_matrices(part.order, array.shape)
        buffers.append(array.reshape(shape))
        types.append(jax.ShapeDtypeStruct((*matrices, columns, rows), dtype))
    scaled = np.array([part.has_gain for part in parts if part != SHIFT], np.int32)
    given = jnp.concatenate(vectors), *buffers
    results = custom_call("cuda_weights_v1", given, types, scaled=scaled)
    return [
        result.reshape([array.shape[axis] for axis in part.order]).transpose(np.argsort(part.order))
        for result, (part, (array, *_)) in zip(results, each(parts, operands), strict=True)
    ]


def _as_matrices(order: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Such that transposing each puts the axes in that order."""
    if order == _HWIO:
        return math.prod(shape[:-1]), shape[-1]
    taps = math.prod(shape[2:]) if order == _OIHW else 1
    return shape[0], math.prod(shape[1:]) // taps, taps
