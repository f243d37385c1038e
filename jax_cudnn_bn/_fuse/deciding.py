"""Asks the table of kernels about a call, at the size that one device will really get."""

import math

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.scope import own_shape
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._kernels import route
from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._ops.call import with_new_axis
from jax_cudnn_bn._ops.problem import Problem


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
