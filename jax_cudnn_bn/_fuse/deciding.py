"""Asks the table of kernels about a call, at the size that one device will really get."""

import math

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.scope import Scope, own_shape
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._kernels import cuda, route
from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._ops.call import with_new_axis
from jax_cudnn_bn._ops.problem import Problem

# For a group or instance norm, whose kernels have vectors for each example, and a workspace.
_LEAST_BYTES = 1 << 20
_LEAST_ODD_BYTES = 16 << 20  # With channels that fill no whole packets.
_LEAST_POSITIONS = 32


def refusal(unit: Unit, problem: Problem) -> str | None:
    """Why the unit should not take in the outermost layer of this problem, or None."""
    try:
        found = route.route(unit.primitive.stage, own(unit, problem), Site())
    except route.UnsupportedError as error:  # Lowering raises it, and names the platform.
        return str(error)
    # XLA would keep the layer's result, unless the call has it repeat that.
    is_left = isinstance(found, route.Apart) and not found.problem.layers[-1].is_repeated
    return found.reason if isinstance(found, route.Apart) and is_left else None


def obstacle_to_kernels(unit: Unit, problem: Problem) -> str | None:
    """The same, where a layer that XLA repeats would not do."""
    if reason := refusal(unit, problem):
        return reason
    found = route.route(unit.primitive.stage, own(unit, problem), Site())
    return found.reason if isinstance(found, route.Apart) else None


def objection(scope: Scope, unit: Unit) -> str | None:
    """Why another library's group or instance norm would not gain from being our call."""
    if not (unit.norm.is_stock and unit.norm.is_per_example) or route.is_pinned(unit.problem):
        return None
    steps, _ = route.unfolded("forward", unit.problem, Site())
    on_xla = (step.reasons["cuda"] for step in steps if step.backend == "xla")
    if reason := route.obstacle_to_fusing(unit.problem) or next(on_xla, None):
        return reason
    rows, channels = unit.problem.rows, unit.problem.stats_shape[-1]
    least = _LEAST_ODD_BYTES if channels % cuda.LANES else _LEAST_BYTES
    if not scope.is_large(unit.tail.start, unit.problem.dtype, least):
        return "it is too small for a kernel to pay"
    if isinstance(rows, int) and rows < _LEAST_POSITIONS and not scope.ignores_sizes:
        return f"an example has {rows} positions, too few for a kernel to pay"
    return None


def own(unit: Unit, problem: Problem) -> Problem:
    """One device's part of a problem that the unit might have."""
    sharding = type_of(unit.tail.start).sharding
    return joined(problem.replace(x_shape=own_shape(problem.x_shape, sharding)))


def joined(problem: Problem) -> Problem:
    """Once the vmaps around `fuse` that share its statistics have added their examples."""
    vmaps = _compat.enclosing_vmaps()
    names = vmaps if problem.norm.frozen else problem.norm.replicas.names
    sizes = [vmaps[name] for name in names if name in vmaps]
    order = with_new_axis(len(problem.shape), problem.norm.group_rank)
    return problem.moved(order, math.prod(sizes)) if sizes else problem
