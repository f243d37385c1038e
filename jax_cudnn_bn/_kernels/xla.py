"""The formulas as families, which XLA compiles. They refuse nothing."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_cudnn_bn._kernels.family import SPLIT_STAGES, Family
from jax_cudnn_bn._ops import maximum, norm, winners
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.layer import Layer
from jax_cudnn_bn._ops.maximum import Maximum
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.pool import MaxPool
from jax_cudnn_bn._ops.problem import Problem

# The elements that win, and the function that takes their gradient back to x's shape.
Winners = tuple[jax.Array, Callable[[jax.Array], jax.Array]]


class Formula(Family):
    backend = "xla"
    stages = SPLIT_STAGES

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        return norm.run(stage, problem, arrays)


class PooledFormula(Formula):
    """The norm of just the elements that win the pool.

    All that precedes the pool is monotone in each channel, so a winner is its window's largest x
    where the scale is positive, and its smallest where negative. A NaN or an infinity in x needs no
    care: it spoils its channel through the statistics.
    """

    layer: type[Layer] = MaxPool

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        if stage == "input_gradient":
            return {"dx": norm.corrected(problem, arrays, arrays["dx"].astype(problem.stats_dtype))}
        direction = problem.spread(jnp.sign(arrays["scale"]).astype(problem.dtype))
        x, scatter = self._winners(problem, arrays["x"], direction)
        pooled, arrays = problem.without_layer().replace(x_shape=x.shape), arrays | {"x": x}
        results = norm.run(stage, pooled, arrays)
        if stage == "gradient_sums":
            results["dx"] = scatter(norm.direct_term(pooled, arrays))
        return results

    def _winners(self, problem: Problem, x: jax.Array, direction: jax.Array) -> Winners:
        assert isinstance(problem.layer, MaxPool)
        windows = problem.layer.windows
        found, position = winners.select(windows, x, direction)
        return found, lambda direct: winners.scatter(windows, position, direct.astype(x.dtype))


class MaximumFormula(PooledFormula):
    """The same for a window of whole axes."""

    layer = Maximum

    def _winners(self, problem: Problem, x: jax.Array, direction: jax.Array) -> Winners:
        assert isinstance(problem.layer, Maximum)
        found, shares = maximum.select(problem.layer.axes, x, direction)
        return found, functools.partial(jnp.multiply, shares)
