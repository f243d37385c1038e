"""Our kernels for a norm with its max pool. `cc/ffi/pool_handlers.h` lists the buffers.

They run the last three split stages, on channels-last data.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.custom_call import call_by_name
from jax_cudnn_bn._kernels.family import SPLIT_STAGES, Site
from jax_cudnn_bn._kernels.norm import NormKernels
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.operands import SUMS, Arrays, only
from jax_cudnn_bn._ops.pool import MaxPool, Windows
from jax_cudnn_bn._ops.problem import Problem

_MOST_CHANNELS = 1024
_MOST_PIXELS = 1 << 30
# A block of the kernel leaves one partial sum, of at least so many elements.
_MOST_PARTS = 1024
_ELEMENTS_PER_PART = 2048


class PoolKernels(cuda.CudaFamily):
    layer = MaxPool
    stages = SPLIT_STAGES
    private = ("winners",)

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        norm, shape, windows = problem.norm, problem.shape, _windows(problem)
        plane = [w for w in windows[-3:-1] if w and w.stride == 2 and w.size in (2, 3)]
        if len(plane) != 2 or any(windows[:-3]):
            return "the pool kernels take windows 2 or 3 wide and high, at a stride of 2"
        if norm.group_rank or norm.channel_axes != (len(shape) - 1,):
            return "the pool kernels take one channel axis, last, and no vmap without an axis_name"
        if not all(isinstance(size, int) for size in shape):
            return "the pool kernels take no symbolic size"
        if shape[-1] % cuda.LANES or shape[-1] > _MOST_CHANNELS:
            return f"the pool kernels take a multiple of 8 channels, up to {_MOST_CHANNELS}"
        if math.prod((*shape[:-3], shape[-3] + 2, shape[-2] + 2)) > _MOST_PIXELS:
            return "the pool kernels take fewer than 2**30 pixels"
        if norm.dtype not in (problem.dtype, np.float32):
            return "the pool kernels return x's type or float32"
        if site.is_automatic:
            return "XLA may shard this call across the pool's windows"
        return NormKernels().refusal(stage, problem, site)

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        return math.prod(problem.y_shape) + 4 * _partial_sums(problem).size

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        given = only(arrays, "x", "scale", "bias", "mean", "var")
        if stage == "normalise":
            return _call(stage, problem, given, cuda.types_of(problem, ["y"]))
        if stage == "input_gradient":
            given |= only(arrays, "dy", "winners", "count", *SUMS)
            return _call(stage, problem, given, cuda.types_of(problem, ["dx"]))
        winners = jax.ShapeDtypeStruct(problem.y_shape, np.uint8)
        types = {"winners": winners, "parts": _partial_sums(problem)}
        results = _call(stage, problem, given | only(arrays, "dy"), types)
        sums = jnp.unstack(results.pop("parts").sum(0).reshape(2, -1))
        return results | dict(zip(SUMS, sums, strict=True))


def _windows(problem: Problem) -> Windows:
    assert isinstance(problem.layer, MaxPool)
    return problem.layer.windows


def _partial_sums(problem: Problem) -> jax.ShapeDtypeStruct:
    parts = min(_MOST_PARTS, -(-math.prod(problem.y_shape) // _ELEMENTS_PER_PART))
    return jax.ShapeDtypeStruct((parts, 2 * problem.shape[-1]), np.float32)


def _buffer_shape(_: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) < 3 else (math.prod(shape[:-3]), *shape[-3:])


def _call(stage: Stage, problem: Problem, given: Arrays, types: dict[str, Any]) -> Arrays:
    plane = list(filter(None, _windows(problem)))
    window = np.array([w.size for w in plane] + [w.padding[0] for w in plane], np.int32)
    attributes: dict[str, Any] = cuda.attributes(problem) | {"window": window}
    return call_by_name(f"cuda_pool_{stage}_v1", given, types, _buffer_shape, **attributes)
