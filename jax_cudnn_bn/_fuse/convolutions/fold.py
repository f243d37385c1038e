"""A frozen norm moves into the weights of the convolution or dense layer that alone feeds it.

Where that would cost accuracy, the layer and the pool around the norm can still be rewritten.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import matching, nvidia
from jax_cudnn_bn._fuse.convolutions import stem
from jax_cudnn_bn._fuse.graph import Atom, Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns import activation, max_pool
from jax_cudnn_bn._fuse.patterns.max_pool import Pool
from jax_cudnn_bn._fuse.unit import Operand, Run, Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem

_LEAST_BYTES = 4 << 20
# A convolution with an epilogue takes the host longer to launch.
_LEAST_EPILOGUE_BYTES = 16 << 20
_NO_LAYER = "no convolution or dense layer feeds it alone"


def absorb(context: Context, unit: Unit) -> str | None:
    """Returns why the norm is not folded, or None."""
    found = matching.layer_before(context.graph, unit.head)
    if not context.allows("fold"):
        return "folding is disabled"
    if found is None or not context.is_free(found[1]):
        return _NO_LAYER
    path, node = found
    place = len(unit.problem.stats_axes) == 1 and _weights_of(found, unit.problem.stats_axes[0])
    if not place:
        return _NO_LAYER
    (side, weight_axis), pool = place, context.allows("max pool") and max_pool.find(context, unit)
    x, weights = node.eqn.invars[1 - side], node.eqn.invars[side]
    if reason := _why_it_does_not_pay(context, unit, node.result, weights):
        return reason
    faster = stem.form(context, unit, path, node)
    source, arranged = matching.unrounded(context.graph, weights)
    unit.before[:0] = ["stem"] * bool(faster)
    if pool:
        max_pool.take(unit, pool)

    if reason := _why_it_cannot(context, unit, node, x, type_of(source).dtype.itemsize >= 4):
        if faster:
            nvidia.rewrite(unit, faster)
        if pool:
            unit.run = functools.partial(_pooled_first, pool, unit.run)
        return reason

    product = faster or nvidia.Operation.of(node)

    def layer(x: jax.Array, weights: jax.Array) -> jax.Array:
        weights = _compat.varying_like(weights, x)
        return path.follow(product(x, weights) if side else product(weights, x))

    problem, size = unit.problem, context.scope.size_of(node.result)
    # An epilogue only slows a layer that a pass follows anyway.
    is_last = not pool and (
        problem.norm.activation is None or problem.norm.activation.name == "relu"
    )
    is_large = not isinstance(size, int) or size * problem.dtype.itemsize >= _LEAST_EPILOGUE_BYTES
    unit.run = functools.partial(
        _folded, problem, layer, weight_axis, pool or None, is_last and is_large
    )
    unit.operands |= {"x": Operand((x,)), "weights": Operand((source,), arranged)}
    unit.taken += [node, *path.nodes]
    unit.before.insert(0, "fold")
    unit.notes.append("it is folded into the layer before it")
    return None


def _why_it_does_not_pay(context: Context, unit: Unit, result: Var, weights: Atom) -> str | None:
    """Folding saves trips of the layer's result through memory, for one of its weights."""
    following = activation.functions(context.graph, matching.after(context.graph, unit))
    if not unit.norm.activation and any(following):
        return "a function follows that XLA fuses with the norm"
    size = context.scope.size_of(result)
    if context.scope.ignores_sizes:
        return None
    if not isinstance(size, int):
        return "the layer's size is symbolic"
    if size * type_of(result).dtype.itemsize < _LEAST_BYTES or size < type_of(weights).size:
        return "the layer's result is too small for folding to pay"
    return None


def _why_it_cannot(context: Context, unit: Unit, node: Node, x: Atom, is_wide: bool) -> str | None:
    problem, precision = unit.problem, node.eqn.params["precision"]
    if not is_wide:
        return "the layer's weights are in half precision already, and would be rounded twice"
    if problem.dtype == jnp.float16:
        return "in float16, a folded weight could overflow or lose its digits"
    if problem.has_mixed_types or any(type_of(v).dtype != problem.dtype for v in node.eqn.invars):
        return "its layer, its result and the residual differ in type"
    if type_of(unit.tail.start).sharding.spec[problem.stats_axes[0]] is not None:
        return "its channels are sharded"
    source = matching.private_source(context.graph, unit.head)
    if not source or source[1] is not node:
        return "a bias or a cast stays between it and its layer"
    is_exact = problem.dtype == jnp.float64 or (
        problem.dtype == jnp.float32 and precision == (lax.Precision.HIGHEST,) * 2
    )
    if not is_exact and (not isinstance(x, Var) or x not in context.rounded()):
        return "no norm comes before its layer, on whose input folding could lose accuracy"
    return None


def _folded(
    problem: Problem,
    layer: Callable[[jax.Array, jax.Array], jax.Array],
    weight_axis: int,
    pool: Pool | None,
    wants_epilogue: bool,
    arrays: Arrays,
    call: Call,
) -> Arrays:
    """The weights come unrounded, so that folding rounds them no more often than the model does."""
    gain = arrays["scale"] * norm.inverse_deviation(problem, arrays["var"])
    others = [axis for axis in range(arrays["weights"].ndim) if axis != weight_axis]
    z = layer(
        arrays["x"], (arrays["weights"] * lax.expand_dims(gain, others)).astype(problem.dtype)
    )
    z = max_pool.extremes(pool.windows, z, None) if pool else z
    sharding = jax.typeof(z).sharding
    placed = {"out_sharding": sharding if sharding.mesh.explicit_axes else None}

    def spread(vector: jax.Array) -> jax.Array:
        """Rounded after it is repeated, so that its gradient is summed before it is rounded."""
        return lax.broadcast_in_dim(vector, z.shape, problem.stats_axes, **placed).astype(z.dtype)

    # XLA hands a sum to cuDNN's own epilogue, but not a difference.
    if wants_epilogue:
        z += spread(arrays["bias"] - arrays["mean"] * gain)
    else:
        z -= spread(arrays["mean"] * gain - arrays["bias"])
    z = z + arrays["residual"] if "residual" in arrays else z
    if function := call.norm.activation:
        z = _selected(function, z) if function.only_selects else function(z)
    return {"y": z, "copy": z}


def _pooled_first(pool: Pool, run: Run, arrays: Arrays, call: Call) -> Arrays:
    x = arrays["x"]
    direction = Problem.of(call, arrays).spread(jnp.sign(lax.stop_gradient(arrays["scale"])))
    pooled = max_pool.extremes(pool.windows, x, direction.astype(x.dtype))
    return run(arrays | {"x": pooled}, call)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _selected(function: Activation, z: jax.Array) -> jax.Array:
    """Its slope comes from its result. z then has one use, and cuDNN never writes it."""
    return function(z)


@_selected.defjvp
def _selected_jvp(function: Activation, z: tuple, dz: tuple) -> tuple[jax.Array, jax.Array]:
    assert function.is_open
    y = _selected(function, *z)
    # Without the barrier, XLA would simplify the comparison to one of z.
    return y, jnp.where(function.is_open(lax.optimization_barrier(y)), dz[0], 0)


def _weights_of(found: tuple[Path, Node], channel_axis: int) -> tuple[int, int] | None:
    """Which operand makes the channels, and along which of its axes."""
    path, node = found
    axis = path.labels[channel_axis]
    numbers: Any = node.eqn.params.get("dimension_numbers")
    if node.name == "conv_general_dilated":
        return (1, numbers.rhs_spec[0]) if axis == numbers.out_spec[1] else None
    if node.name != "dot_general" or axis is None or any(numbers[1]):
        return None
    return [
        (side, own)
        for side, operand in enumerate(node.eqn.invars)
        for own in range(type_of(operand).ndim)
        if own not in numbers[0][side]
    ][axis]
