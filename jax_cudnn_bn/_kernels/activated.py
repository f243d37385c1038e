"""Our kernels for a norm with an activation before it. They take the norm kernels' buffers."""

from typing import Any

from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._kernels.norm import NormKernels
from jax_cudnn_bn._ops.activated import Activated
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.operands import SUMS, Arrays, only, result_names
from jax_cudnn_bn._ops.problem import Problem

# Beside x and the input's bias.
_OPERANDS = {
    "forward": ("scale", "bias"),
    "moments": (),
    "normalise": ("scale", "bias", "mean", "var"),
    "backward": ("scale", "mean", "var", "dy", "count"),
    "gradient_sums": ("scale", "mean", "var", "dy"),
    "input_gradient": ("scale", "mean", "var", "dy", "count", *SUMS),
}


class ActivatedKernels(NormKernels):
    source = Activated
    takes_group_norm = False

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        norm = problem.norm
        if norm.activation or norm.has_residual or problem.branch_shape or problem.mask_shape:
            return "the kernels take it only without a mask, and with nothing after the norm"
        if problem.has_mixed_types or norm.copy_dtype is not None:
            return "the kernels take it only if y has x's type"
        if not cuda.has_whole_rows(problem):
            return "the kernels take it only with channels last, in a multiple of 8"
        return super().refusal(stage, problem, site)

    def objection(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        if problem.settings.implementation == "auto" and super().objection(stage, problem, site):
            return "XLA runs a part of the norm, and fuses the activation with that"
        return None

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        given = only(arrays, "x", "input_bias", *_OPERANDS[stage])
        if stage != "input_gradient":
            return self._call(stage, problem, given, result_names(stage, problem))
        dx = self._call(stage, problem, given, ("dx",))["dx"]
        return {"dx": dx, "dinput_bias": dx.sum(problem.reduced_axes, problem.stats_dtype)}

    def _target(self, stage: Stage, problem: Problem, buffers: Any) -> tuple[str, dict[str, Any]]:
        assert isinstance(problem.source, Activated)
        return f"cuda_activated_{stage}_v1", cuda.attributes(problem, (), problem.source.activation)
