"""A frozen norm moves into the weights of the convolution or dense layer that alone feeds it.

Where that would cost accuracy, the layer and the pool around the norm can still be rewritten.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_cudnn_bn._fuse import matching, nvidia
from jax_cudnn_bn._fuse.convolutions import folded, padding, pointwise, products, stem
from jax_cudnn_bn._fuse.graph import Atom, Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns import activation, max_pool
from jax_cudnn_bn._fuse.patterns.max_pool import Pool
from jax_cudnn_bn._fuse.unit import Operand, Run, Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem

_LEAST_BYTES = 4 << 20
# A convolution with an epilogue takes the host longer to launch, which either size hides.
_LEAST_EPILOGUE_BYTES = 16 << 20
_LEAST_EPILOGUE_PRODUCTS = 5 << 30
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
    if context.allows("stem"):
        stem.absorb(context, unit)
    if pool:
        max_pool.take(unit, pool)

    if reason := _why_it_cannot(context, unit, node, x):
        if pool:
            unit.run = functools.partial(_pooled_first, pool, unit.run)
        return reason

    problem, size = unit.problem, context.scope.size_of(node.result)
    # An epilogue only slows a layer that a pass follows anyway.
    is_last = not pool and (
        problem.norm.activation is None or problem.norm.activation.name == "relu"
    )
    depth = type_of(weights).size // type_of(weights).shape[weight_axis]
    wants_epilogue = is_last and (
        not isinstance(size * depth, int)
        or size * problem.dtype.itemsize >= _LEAST_EPILOGUE_BYTES
        or size * depth >= _LEAST_EPILOGUE_PRODUCTS
    )
    if faster := padding.for_inference(context, node):
        unit.notes.append("on NVIDIA GPUs, inference pads the convolution before it evenly")
    elif faster := None if wants_epilogue else pointwise.form(context, node):
        unit.notes.append(pointwise.NOTE)
    product = functools.partial(folded.rounding_weights, faster or nvidia.Operation.of(node), side)
    windows = pool.windows if pool else None
    both = folded.Folded(problem, product, path, weight_axis, windows, wants_epilogue)
    unit.run = _run(both, node, side)
    source, arranged = matching.unrounded(context.graph, weights)
    wide = Operand((source,), lambda stored: arranged(stored).astype(problem.stats_dtype))
    unit.operands |= {"x": Operand((x,)), "weights": wide}
    unit.taken += [node, *path.nodes]
    unit.before.insert(0, "fold")
    unit.notes.append("it is folded into the layer before it")
    return None


def _run(both: folded.Folded, node: Node, side: int) -> Run:
    """Chooses how the scale and variance get their gradients."""
    dtype, careful = both.problem.dtype, both.scaling_result
    if dtype == jnp.float32 and not _is_exact(both.problem, node):
        return both.scaling_weights  # The weights' gradient is finer than operands in TF32.
    if dtype == jnp.bfloat16 and products.is_product(node.eqn):
        product = functools.partial(products.of_unrounded, nvidia.Operation.of(node), side)
        careful = dataclasses.replace(both, product=product).scaling_weights
    return functools.partial(folded.either, both.scaling_weights, careful)


def _why_it_does_not_pay(context: Context, unit: Unit, result: Var, weights: Atom) -> str | None:
    """Folding saves trips of the layer's result through memory, for one of its weights."""
    if activation.is_left_after(context.graph, unit):
        return "a function follows that XLA fuses with the norm"
    size = context.scope.size_of(result)
    if context.scope.ignores_sizes:
        return None
    if not isinstance(size, int):
        return "the layer's size is symbolic"
    if size * type_of(result).dtype.itemsize < _LEAST_BYTES or size < type_of(weights).size:
        return "the layer's result is too small for folding to pay"
    return None


def _why_it_cannot(context: Context, unit: Unit, node: Node, x: Atom) -> str | None:
    problem = unit.problem
    if "stem" in unit.before:
        return "its layer is a stem, which has a kernel of its own"
    if problem.dtype == jnp.float16:
        return "in float16, a folded weight could overflow or lose its digits"
    if problem.has_mixed_types or any(type_of(v).dtype != problem.dtype for v in node.eqn.invars):
        return "its layer, its result and the residual differ in type"
    if type_of(unit.tail.start).sharding.spec[problem.stats_axes[0]] is not None:
        return "its channels are sharded"
    source = matching.private_source(context.graph, unit.head)
    if not source or source[1] is not node:
        return "a bias or a cast stays between it and its layer"
    if not _is_exact(problem, node) and (not isinstance(x, Var) or x not in context.rounded()):
        return "no norm comes before its layer, on whose input folding could lose accuracy"
    return None


def _is_exact(problem: Problem, node: Node) -> bool:
    is_highest = node.eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2
    return problem.dtype == jnp.float64 or (problem.dtype == jnp.float32 and is_highest)


def _pooled_first(pool: Pool, run: Run, arrays: Arrays, call: Call) -> Arrays:
    x = arrays["x"]
    direction = Problem.of(call, arrays).spread(jnp.sign(lax.stop_gradient(arrays["scale"])))
    pooled = max_pool.extremes(pool.windows, x, direction.astype(x.dtype))
    return run(arrays | {"x": pooled}, call)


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
