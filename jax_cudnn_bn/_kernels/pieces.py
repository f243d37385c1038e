"""Our streaming kernels for a norm that reads a concatenation's pieces where they lie."""

import math

from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.custom_call import call_by_name
from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._kernels.norm import UNKNOWN_READER
from jax_cudnn_bn._kernels.streaming import StreamingKernels
from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.concatenation import Concatenation
from jax_cudnn_bn._ops.operands import SUMS, Arrays, gradients_of, only
from jax_cudnn_bn._ops.problem import Problem

MOST_PIECES = 64


class PieceKernels(StreamingKernels):
    source, layer = Concatenation, type(None)  # type: ignore[assignment]

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        return unfit_widths(problem) or super().refusal(stage, problem, site)

    def objection(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        return UNKNOWN_READER if problem.surroundings.reader == "unknown" else None

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        (axis,), dims = problem.norm.channel_axes, problem.dims

        def buffer_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            is_tensor = operands.has_rank_of_x(name)
            return tuple(dims._replace(channels=shape[axis])) if is_tensor else (math.prod(shape),)

        pieces = "x", *problem.parameters
        given = only(arrays, *pieces, "scale", "bias", "mean", "var")
        if stage == "normalise":
            target, types, scratch = "forward", cuda.types_of(problem, ["y"]), 0
        else:
            given |= only(arrays, "dy")
            types = cuda.types_of(problem, (*gradients_of(*pieces), *SUMS))
            target, scratch = "backward", self.workspace_bytes(stage, problem)
        attributes = cuda.attributes(problem)
        return call_by_name(
            f"cuda_pieces_{target}_v1", given, types, buffer_shape, scratch, **attributes
        )


def unfit_widths(problem: Problem) -> str | None:
    assert isinstance(problem.source, Concatenation)
    widths = problem.source.widths
    if len(widths) > MOST_PIECES or any(not n or n % cuda.LANES for n in widths):
        return f"the kernels take up to {MOST_PIECES} pieces, each a multiple of 8 channels"
    return None
