"""A maximum over whole axes that alone reads y moves ahead of the normalisation, as in PointNet."""

import math

from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns import linear, max_pool
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._fuse.views import Move, Path
from jax_cudnn_bn._ops.maximum import Maximum

# Finding the winners writes three float32 arrays of their size, which must be far below x's.
_LEAST_CANDIDATES = 16


def absorb(context: Context, unit: Unit) -> None:
    if unit.is_training:
        _take(context, unit)


def with_layer(context: Context, unit: Unit) -> Unit | None:
    """A frozen norm gains only together with the layer before it, and then more than by folding."""
    grown = unit.copy()
    if context.allows("maximum") and context.allows("linear"):
        _take(context, grown)
    if not grown.problem.layer:
        return None
    linear.absorb(context, grown)
    for note in grown.notes[len(unit.notes) :]:
        unit.notes.append(f"the maximum after it stays: {note.partition(': ')[2]}")
    return grown if grown.problem.source else None


def _take(context: Context, unit: Unit) -> None:
    path = matching.downstream(context.graph, unit.y, views.is_reshape)
    node, problem = context.graph.only_reader(path.end), unit.problem
    if not node or node.eqn.primitive is not primitives.reduce_max_p or not context.is_free(node):
        return
    labels, reduced = (unit.tail + path).labels, node.eqn.params["axes"]
    axes = [labels[axis] for axis in reduced]
    if not max_pool.may_pool_first(unit) or not set(axes) <= set(problem.reduced_axes):
        return
    layer = Maximum(tuple(sorted(axis for axis in axes if axis is not None)))
    count = math.prod(problem.shape[axis] for axis in layer.axes)
    least = 2 if context.scope.ignores_sizes else _LEAST_CANDIDATES
    is_sharded = any(type_of(unit.tail.start).sharding.spec[axis] for axis in layer.axes)
    if not isinstance(count, int) or count < least or is_sharded:
        return
    y = type_of(path.end)
    kept: views.Labels = [axis for axis in range(y.ndim) if axis not in reduced]
    unit.end_at(path, [node])
    unit.tail += Path(node.result, node.result, (Move(y, type_of(node.result), kept),))
    unit.problem = unit.problem.replace(layer=layer).with_settings(forward_mode=True)
    unit.absorbed.append("maximum")
