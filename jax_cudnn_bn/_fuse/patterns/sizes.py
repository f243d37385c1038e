"""Another library's norms, and stems, keep their own code where they are too small to gain.

A kernel takes several microseconds whatever it moves, while XLA's passes over a tensor that stays
in the cache take about one each. With channels first, XLA's sums run at the memory's speed too.
"""

import math
from collections.abc import Collection

from jax_cudnn_bn._fuse import deciding
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._kernels import cuda, layout, route
from jax_cudnn_bn._kernels.family import Site

# For the largest norm in a function.
_LEAST_ELEMENTS = 1 << 18
_LEAST_ELEMENTS_AT_LOW_GAIN = 1 << 22  # With few rows, or channels that fill no whole packets.
_FEW_ROWS = 128
# For a norm with no layer beside it.
_LEAST_BYTES = 4 << 20
_LEAST_BYTES_AT_LOW_GAIN = 16 << 20  # With channels first, or with no activation to merge.
_LEAST_GROUP_NORM_ELEMENTS = 4 << 20
# For any group or instance norm, whose kernels have vectors for each example, and a workspace.
_LEAST_GROUP_NORM_BYTES = 1 << 20
_LEAST_ODD_GROUP_NORM_BYTES = 16 << 20
_LEAST_POSITIONS = 32
# With fewer, the gradient's kernel has work for only a few blocks.
_LEAST_STEM_PIXELS = 2048
# Shorter rows fill at most half of the kernels' tiles.
_LEAST_STEM_COLUMNS = 9


def objection_to_all(context: Context, units: Collection[Unit]) -> str | None:
    """Beside a large norm, the small ones' few microseconds are worth the memory that they save."""
    are_tiny = all(_is_tiny(context, unit) for unit in units)
    are_free = all(unit.norm.is_stock and not route.is_pinned(unit.problem) for unit in units)
    if are_tiny and are_free and not context.scope.ignores_sizes:
        return "it is too small for a kernel to pay, as are all the norms beside it"
    return None


def objection(context: Context, unit: Unit) -> str | None:
    """Why the norm would not gain from being our call."""
    scope, problem, x = context.scope, unit.problem, unit.tail.start
    is_forced = scope.ignores_sizes or route.is_pinned(problem)
    if is_forced or not isinstance(scope.size_of(x), int) or not _is_alone(context, unit):
        return None
    is_first = layout.transposed(deciding.joined(problem)).dims.inner != 1
    if is_first and not unit.norm.activation:
        return "with channels first and no activation to merge, XLA is as fast"
    least = _LEAST_BYTES_AT_LOW_GAIN if is_first or not unit.norm.activation else _LEAST_BYTES
    if unit.norm.is_per_example:
        least = max(least, _LEAST_GROUP_NORM_ELEMENTS * problem.dtype.itemsize)
    if not scope.is_large(x, problem.dtype, least):
        return "it is too small for a kernel to pay, with no layer beside it"
    return None


def objection_to_group_norm(context: Context, unit: Unit) -> str | None:
    """Why another library's group or instance norm would not gain from being our call."""
    if not (unit.norm.is_stock and unit.norm.is_per_example) or route.is_pinned(unit.problem):
        return None
    steps, _ = route.unfolded("forward", unit.problem, Site())
    on_xla = (step.reasons["cuda"] for step in steps if step.backend == "xla")
    if reason := route.obstacle_to_fusing(unit.problem) or next(on_xla, None):
        return reason
    scope, rows, channels = context.scope, unit.problem.rows, unit.problem.stats_shape[-1]
    least = _LEAST_ODD_GROUP_NORM_BYTES if channels % cuda.LANES else _LEAST_GROUP_NORM_BYTES
    if not scope.is_large(unit.tail.start, unit.problem.dtype, least):
        return "it is too small for a kernel to pay"
    if isinstance(rows, int) and rows < _LEAST_POSITIONS and not scope.ignores_sizes:
        return f"an example has {rows} positions, too few for a kernel to pay"
    return None


def is_small_stem(context: Context, node: Node) -> bool:
    scope, shape = context.scope, type_of(node.result).shape
    _, features, *_, along_row = node.eqn.params["dimension_numbers"].out_spec
    pixels = scope.size_of(node.result) // shape[features]
    if scope.ignores_sizes or scope.settings.implementation != "auto":
        return False
    return isinstance(pixels, int) and (
        pixels < _LEAST_STEM_PIXELS or shape[along_row] < _LEAST_STEM_COLUMNS
    )


def footprint(context: Context, unit: Unit) -> int | None:
    """For its `Surroundings`. Unlike a size, this ratio stays as it is under `vmap` or sharding."""
    size = math.prod(unit.problem.shape)
    return None if context.scope.ignores_sizes or not size else context.scope.footprint // size


def _is_tiny(context: Context, unit: Unit) -> bool:
    size = context.scope.size_of(unit.tail.start)
    if not isinstance(size, int):
        return False
    channels = unit.problem.stats_shape[-1]
    gains_little = channels % cuda.LANES or size <= _FEW_ROWS * channels
    return size < (_LEAST_ELEMENTS_AT_LOW_GAIN if gains_little else _LEAST_ELEMENTS)


def _is_alone(context: Context, unit: Unit) -> bool:
    has_layer = unit.problem.layers or context.scope.convolved or context.has_dense_layer
    return unit.norm.is_stock and not has_layer
