"""A 1×1 convolution or a dense layer whose result only the norm reads moves into the call.

A frozen norm is then applied in float32 as the kernel stores, where folding would cost accuracy.
"""

import jax.numpy as jnp

from jax_cudnn_bn._fuse import deciding, matching
from jax_cudnn_bn._fuse.convolutions import matrix
from jax_cudnn_bn._fuse.graph import type_of, variables
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns import readers
from jax_cudnn_bn._fuse.unit import Unit, unit_at
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._kernels import route
from jax_cudnn_bn._ops.layer import with_channels
from jax_cudnn_bn._ops.pointwise import Pointwise

_LEAST_UNFOLDED_ELEMENTS = 1 << 24


def absorb(context: Context, unit: Unit) -> None:
    graph, problem = context.graph, unit.problem
    if not (unit.is_training or unit.is_left_to_xla or problem.layer):
        return
    has_room = all(layer.outlasts_source for layer in problem.layers)
    if unit.head is None or not has_room or len(problem.stats_axes) != 1:
        return
    path = matching.upstream(graph, unit.head.start) + unit.head
    node, axis = graph.producer(path.start), path.labels[unit.norm.channel_axes[0]]
    if node is None or axis is None or not context.is_free(node):
        return
    if (product := matrix.read(graph, node.eqn, axis)) is None:
        return
    if unit.norm.frozen:
        problem = problem.with_settings(forward_mode=True).with_surroundings(reader="memory")
    (channels,), weights = problem.stats_shape, product.weights
    stored = type_of(*weights.sources)
    layer = Pointwise(stored.size // channels, channels, stored.dtype, matrix.precision(node.eqn))
    x_shape = with_channels(problem.shape, problem.stats_axes, layer.inputs)
    problem = problem.replace(source=layer, x_shape=x_shape)
    reason = (
        ("its result is read elsewhere too" if not graph.only_reader(unit.head.start) else None)
        or matrix.unlike_the_kernels(node.eqn, axis)
        or deciding.refusal(unit, problem)
        or (_fused_by_xla(context, unit) if unit.is_left_to_xla else None)
    )
    if reason:
        unit.notes.append(f"the layer before it stays: {reason}")
        return
    unit.operands["x"] = product.x._replace(make=lambda x: path.follow(product.x.make(x)))
    unit.operands["weights"] = weights
    unit.head = None
    unit.taken += [node, *path.nodes]
    unit.take_source(problem, "linear")
    if reason := route.obstacle_to_gradient(deciding.own(unit, problem)):
        unit.notes.append(f"in a gradient, XLA runs it and the layer before it: {reason}")


def in_place_of_folding(context: Context, unit: Unit) -> Unit | None:
    """A residual block's last layer is about as fast either way, but not its gradient."""
    size, problem = context.scope.size_of(unit.y), unit.problem
    is_large = isinstance(size, int) and size >= _LEAST_UNFOLDED_ELEMENTS
    if not (is_large and unit.norm.has_residual and problem.dtype == jnp.bfloat16):
        return None
    absorb(context, merged := unit.copy())
    stays_merged = not route.obstacle_to_gradient(deciding.own(merged, merged.problem))
    return merged if merged.problem.source and stays_merged else None


def _fused_by_xla(context: Context, unit: Unit) -> str | None:
    """What would need a pass of its own, once a frozen norm beside it has become a kernel."""
    graph, y = context.graph, matching.after(context.graph, unit).end
    is_stored = unit.norm.copy_dtype is not None or graph.is_output(y)
    if not (is_stored or readers.reaches_memory(context, y)):
        return "XLA fuses the norm with what follows"
    # A shortcut in the layer's own type costs a kernel less to store than it saves.
    wide = unit.operands.get("residual") if unit.problem.has_mixed_types else None
    for residual in variables(wide.sources if wide else ()):
        source = matching.private_source(graph, Path.at(residual))
        if source and (other := unit_at(source[1])) and other.is_left_to_xla:
            return "XLA applies the norm and its residual's in one pass"
    return None
