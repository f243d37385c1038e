"""The kernels for a norm with its max pool. `cc/ffi/pool_handlers.h` lists the buffers.

They run the last three split passes, on channels-last data. Between the last two travel `winners`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._backends import cuda
from jax_cudnn_bn._backends.custom_call import custom_call
from jax_cudnn_bn._spec import operands
from jax_cudnn_bn._spec.call import Pass
from jax_cudnn_bn._spec.operands import SUMS, Arrays, only
from jax_cudnn_bn._spec.problem import Problem

PRIVATE = ("winners",)

_MOST_CHANNELS = 1024
_MOST_PIXELS = 1 << 30
# A block of the kernel leaves one partial sum, of at least so many elements.
_MOST_PARTS = 1024
_ELEMENTS_PER_PART = 2048


def refusal(problem: Problem) -> str | None:
    norm, shape = problem.norm, problem.shape
    windows = norm.pool or ()
    plane = [w for w in windows[-3:-1] if w and w.stride == 2 and w.size in (2, 3)]
    if len(plane) != 2 or any(windows[:-3]):
        return "the pool kernels take windows 2 or 3 wide and high, at a stride of 2"
    if norm.group_rank or norm.channel_axes != (len(shape) - 1,):
        return "the pool kernels take one channel axis, last, and no vmap without an axis_name"
    if not all(isinstance(size, int) for size in shape):
        return "the pool kernels take no symbolic size"
    if shape[-1] % 8 or shape[-1] > _MOST_CHANNELS:
        return f"the pool kernels take a multiple of 8 channels, up to {_MOST_CHANNELS}"
    if math.prod((*shape[:-3], shape[-3] + 2, shape[-2] + 2)) > _MOST_PIXELS:
        return "the pool kernels take fewer than 2**30 pixels"
    if norm.dtype not in (problem.dtype, np.float32):
        return "the pool kernels return x's type or float32"
    return None


def workspace_bytes(problem: Problem) -> int:
    return operands.type_of("y", problem).size + 4 * _partial_sums(problem).size


def run(pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    given = only(arrays, "x", "scale", "bias", "mean", "var")
    y = operands.type_of("y", problem)
    if pass_ == "normalise":
        return _call(pass_, problem, given, {"y": y})
    if pass_ == "input_gradient":
        given |= only(arrays, "dy", "winners", "count", *SUMS)
        return _call(pass_, problem, given, {"dx": operands.type_of("dx", problem)})
    types = {"winners": jax.ShapeDtypeStruct(y.shape, np.uint8), "parts": _partial_sums(problem)}
    results = _call(pass_, problem, given | only(arrays, "dy"), types)
    sums = jnp.unstack(results.pop("parts").sum(0).reshape(2, -1))
    return results | dict(zip(SUMS, sums, strict=True))


def _partial_sums(problem: Problem) -> jax.ShapeDtypeStruct:
    parts = min(_MOST_PARTS, -(-operands.type_of("y", problem).size // _ELEMENTS_PER_PART))
    return jax.ShapeDtypeStruct((parts, 2 * problem.shape[-1]), np.float32)


def _kernel_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) < 3 else (math.prod(shape[:-3]), *shape[-3:])


def _call(
    pass_: Pass, problem: Problem, given: Arrays, types: dict[str, jax.ShapeDtypeStruct]
) -> Arrays:
    plane = list(filter(None, problem.norm.pool or ()))
    results = custom_call(
        f"cuda_pool_{pass_}_v1",
        (array.reshape(_kernel_shape(array.shape)) for array in given.values()),
        [jax.ShapeDtypeStruct(_kernel_shape(like.shape), like.dtype) for like in types.values()],
        window=np.array([w.size for w in plane] + [w.padding[0] for w in plane], np.int32),
        **cuda.attributes(problem, ()),
    )
    return {name: a.reshape(types[name].shape) for name, a in zip(types, results, strict=True)}
