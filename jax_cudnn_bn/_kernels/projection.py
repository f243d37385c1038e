"""Our kernels for a norm with the projection after it, on channels-last data.

`cc/ffi/projection_handlers.h` lists the buffers. `benchmarks/layers.py` measures where they pay.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn._kernels import cuda, pieces
from jax_cudnn_bn._kernels.custom_call import call_by_name
from jax_cudnn_bn._kernels.family import SPLIT_STAGES, Site
from jax_cudnn_bn._kernels.norm import corrected
from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.call import SPLIT, Stage
from jax_cudnn_bn._ops.concatenation import Concatenation
from jax_cudnn_bn._ops.operands import SUMS, Y_STATS, Arrays, gradients_of, only
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._ops.projection import Projection

_MOST_INPUTS = 2048
_MOST_CHANNELS = 128
_MOST_ROWS = 1 << 30
_FINISHES = ("relu", "relu6")
# Each block leaves sums for a slice of the inputs. Less room would only mean fewer blocks.
_BLOCKS, _SLICE = 640, 64
_ROWS_PER_BLOCK = 128
_MOST_WORKSPACE_BYTES = 20 << 20
_TENSOR_FLOAT = {"exponent_bits": 8, "mantissa_bits": 10}

# A warp takes its rows through all the inputs, so fewer would leave much of a card idle.
_LEAST_ROWS = 1 << 14
_LEAST_BYTES = 4 << 20


class ProjectionKernels(cuda.CudaFamily):
    layer = Projection
    stages: tuple[Stage, ...] = SPLIT_STAGES

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        layer, inputs = _layer(problem), problem.shape[-1]
        if problem.settings.kernel_layout == "NCHW":
            return "the projection kernels run channels last, and kernel_layout is 'NCHW'"
        if not all(isinstance(size, int) for size in problem.shape) or problem.rows > _MOST_ROWS:
            return "the projection kernels take up to 2**30 rows, and no symbolic size"
        if inputs % cuda.LANES or layer.channels % cuda.LANES:
            return f"its widths, {inputs} and {layer.channels}, are not multiples of 8"
        if inputs > _MOST_INPUTS or not 0 < layer.channels <= _MOST_CHANNELS:
            return f"the projection kernels take up to {_MOST_INPUTS} channels to {_MOST_CHANNELS}"
        if not problem.is_plain:
            return "the projection kernels apply no mask, scale, residual or cast as they load"
        if layer.activation and layer.activation.name not in _FINISHES:
            return f"the projection kernels do not apply {layer.activation.name} as they store"
        if layer.finishes and stage in SPLIT["backward"]:
            return "the projection kernels take no gradient through a norm that they store"
        return cuda.obstacle_to_multiplying(problem.dtype, layer.precision)

    def objection(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        if problem.settings.fuse == "always":
            return None
        size = math.prod(problem.shape) * problem.dtype.itemsize
        if problem.rows < _LEAST_ROWS or size < _LEAST_BYTES:
            return f"it has {problem.rows} rows, which at these widths are too few to pay"
        return None

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        inputs, channels = problem.shape[-1], _layer(problem).channels
        blocks = min(_BLOCKS, -(-problem.rows // _ROWS_PER_BLOCK))
        if stage != "gradient_sums":
            return 16 * channels * blocks * (stage == "normalise" and problem.measures)
        part = 4 * inputs * (channels + 2)
        return min(part * min(blocks, _BLOCKS * _SLICE // inputs), _MOST_WORKSPACE_BYTES)

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        if stage == "input_gradient":
            return corrected(problem, arrays)
        xs = "x", *(problem.source.parameters if problem.source else ())
        given = only(arrays, *xs, "weights", "scale", "bias", "mean", "var", "gain", "shift")
        if stage == "gradient_sums":
            given |= only(arrays, "dy", "y", "y_mean", "dy_sum", "dy_squares")
            return self._call(stage, problem, given, (*gradients_of(*xs, "weights"), *SUMS))
        weights = arrays["weights"].T.astype(problem.dtype)
        is_float = problem.dtype == jnp.float32
        given["weights"] = lax.reduce_precision(weights, **_TENSOR_FLOAT) if is_float else weights
        if "centre" in arrays:
            given["shift"] -= arrays["centre"] * arrays["gain"]
        return self._call(stage, problem, given, ("y", *Y_STATS * problem.measures))

    def _call(self, stage: Stage, problem: Problem, given: Arrays, names: Any) -> Arrays:
        def buffer_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            is_tensor = operands.has_rank_of_x(name)
            return (1, math.prod(shape[:-1]), shape[-1], 1) if is_tensor else shape

        layer = _layer(problem)
        groups = {"finish": layer.finishes, "moments": problem.measures}
        attributes = cuda.attributes(problem) | {
            "optional": " ".join(name for name, is_present in groups.items() if is_present),
            "pieces": np.int32(1 + len(problem.source.parameters if problem.source else ())),
            "finish": layer.activation.name if layer.activation else "none",
        }
        target = f"cuda_projection_{'forward' if stage == 'normalise' else 'backward'}_v1"
        types, scratch = cuda.types_of(problem, names), self.workspace_bytes(stage, problem)
        return call_by_name(target, given, types, buffer_shape, scratch, **attributes)


class PieceProjectionKernels(ProjectionKernels):
    """The same for a norm with given statistics that reads a concatenation's pieces."""

    source = Concatenation
    stages = ("normalise", "gradient_sums")

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        return pieces.unfit_widths(problem) or super().refusal(stage, problem, site)


def _layer(problem: Problem) -> Projection:
    assert isinstance(problem.layer, Projection)
    return problem.layer
