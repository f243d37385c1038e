"""Our kernels for a norm with given statistics, in one pass each way.

`cc/ffi/streaming_handlers.h` lists the buffers. They run on channels-last data.
"""

import math
from typing import Any

import jax.numpy as jnp

from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.custom_call import call_by_name
from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._kernels.norm import NormKernels
from jax_cudnn_bn._ops import norm, operands
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.identity import Identity
from jax_cudnn_bn._ops.operands import SUMS, Arrays, only
from jax_cudnn_bn._ops.problem import Problem

_MOST_VECTOR_ELEMENTS = 1 << 28
# Each block leaves sums for a slice of the channels. Less room would only mean fewer blocks.
_BLOCKS, _SLICE = 320, 512
_ELEMENTS_PER_BLOCK = 4096


class StreamingKernels(cuda.CudaFamily):
    layer = Identity
    stages = ("normalise", "gradient_sums")

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        if not all(isinstance(size, int) for size in problem.shape):
            return "the streaming kernels take no symbolic size"
        if (
            not cuda.has_whole_rows(problem)
            or math.prod(problem.stats_shape) > _MOST_VECTOR_ELEMENTS
        ):
            return "the streaming kernels take channels in multiples of 8, up to 2**28"
        if not problem.is_plain:
            return "the streaming kernels apply no mask, scale, residual or cast"
        return NormKernels().refusal(stage, problem, site)

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        blocks = min(_BLOCKS, math.prod(problem.shape) // _ELEMENTS_PER_BLOCK)
        return 8 * max(math.prod(problem.stats_shape), blocks * min(problem.dims.channels, _SLICE))

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        given = only(arrays, "x", "scale", "bias", "mean", "var")
        if stage == "gradient_sums":
            given |= only(arrays, "dy", "y_mean", "dy_sum", "dy_squares")
            return self._call(stage, problem, given, ("dx", *SUMS))
        if not problem.measures:
            return NormKernels().run(stage, problem.without_layer(), arrays)
        results = self._call(stage, problem, given, ("y", "y_mean"))
        # A squeeze needs only the mean, and XLA then drops these.
        others = norm.run("moments", problem, {"x": results["y"]})
        return results | {"y_var": others["var"], "y_count": jnp.asarray(others["count"])}

    def _call(self, stage: Stage, problem: Problem, given: Arrays, names: Any) -> Arrays:
        def buffer_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(problem.dims) if operands.has_rank_of_x(name) else (math.prod(shape),)

        target = f"cuda_streaming_{'forward' if stage == 'normalise' else 'backward'}_v1"
        attributes = cuda.attributes(problem) | {"optional": "moments" * ("dy_sum" in given)}
        types, scratch = cuda.types_of(problem, names), self.workspace_bytes(stage, problem)
        return call_by_name(target, given, types, buffer_shape, scratch, **attributes)
