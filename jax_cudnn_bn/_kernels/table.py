"""The families of kernels in order of preference, and why one does not run a stage."""

from collections.abc import Iterator

from jax_cudnn_bn._kernels import layout
from jax_cudnn_bn._kernels.activated import ActivatedKernels
from jax_cudnn_bn._kernels.cudnn import Cudnn
from jax_cudnn_bn._kernels.depthwise import DepthwiseKernels
from jax_cudnn_bn._kernels.family import Family, Site
from jax_cudnn_bn._kernels.maximum import MaximumKernels
from jax_cudnn_bn._kernels.norm import NormKernels
from jax_cudnn_bn._kernels.pieces import PieceKernels
from jax_cudnn_bn._kernels.pointwise import PointwiseKernels
from jax_cudnn_bn._kernels.pool import PoolKernels
from jax_cudnn_bn._kernels.projection import PieceProjectionKernels, ProjectionKernels
from jax_cudnn_bn._kernels.stem import StemKernels
from jax_cudnn_bn._kernels.streaming import StreamingKernels
from jax_cudnn_bn._kernels.xla import Formula, MaximumFormula, PooledFormula
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.problem import Problem

# Each backend's family for a norm alone.
BACKENDS: dict[str, Family] = {"cudnn": Cudnn(), "cuda": NormKernels(), "xla": Formula()}
FAMILIES = [
    PointwiseKernels(),
    ActivatedKernels(),
    DepthwiseKernels(),
    StreamingKernels(),
    PieceKernels(),
    ProjectionKernels(),
    PieceProjectionKernels(),
    StemKernels(),
    PoolKernels(),
    MaximumKernels(),
    PooledFormula(),
    MaximumFormula(),
    *BACKENDS.values(),
]


def families_for(problem: Problem) -> Iterator[Family]:
    for family in FAMILIES:
        if isinstance(problem.source, family.source) and isinstance(problem.layer, family.layer):
            yield family


def refusal(family: Family, stage: Stage, problem: Problem, site: Site) -> str | None:
    """Why the family cannot run the stage there, or None."""
    if family.backend == "xla":
        return None
    if any(size == 0 for size in problem.shape):
        return "x is empty, so there is nothing to launch"
    if problem.norm.merged_channels > 1 and not family.takes_group_norm:
        return "those kernels take no group norm"
    seen = layout.transposed(problem)
    if reason := (site.target and family.absence(site.target)) or family.refusal(stage, seen, site):
        return reason
    if stage not in family.stages:
        return "the kernels take it only if the statistics are one device's own"
    if problem.partitioned:
        return (
            "XLA shards this call by itself (a mesh with Auto axes inside shard_map, beside "
            "Explicit axes, or in an export), and would gather x for a kernel"
        )
    if (limit := problem.settings.workspace_limit) is None:
        return None
    # A layer's kernels serve all stages or none.
    stages = family.stages if problem.layers else [stage]
    seen = layout.Handover.of(problem, family).problem
    for needed in (family.workspace_bytes(each, seen) for each in stages):
        if not isinstance(needed, int):
            return f"its scratch memory depends on a symbolic size, and workspace_limit is {limit}"
        if needed > limit:
            return f"it needs {needed} bytes of scratch memory, over workspace_limit={limit}"
    return None


def objection(family: Family, stage: Stage, problem: Problem, site: Site) -> str | None:
    """Why the family would not pay there, or None."""
    if family.backend == "xla":
        return None
    return family.objection(stage, layout.transposed(problem), site)
