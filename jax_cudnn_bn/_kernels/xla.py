"""The formulas as families, which XLA compiles. They refuse nothing."""

import jax.numpy as jnp

from jax_cudnn_bn._kernels.family import SPLIT_STAGES, Family
from jax_cudnn_bn._ops import norm, winners
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.pool import MaxPool
from jax_cudnn_bn._ops.problem import Problem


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

    layer = MaxPool

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        assert isinstance(problem.layer, MaxPool)
        if stage == "input_gradient":
            return {"dx": norm.corrected(problem, arrays, arrays["dx"].astype(problem.stats_dtype))}
        windows, direction = problem.layer.windows, jnp.sign(arrays["scale"]).astype(problem.dtype)
        x, position = winners.select(windows, arrays["x"], problem.spread(direction))
        pooled, arrays = problem.without_layer().replace(x_shape=x.shape), arrays | {"x": x}
        results = norm.run(stage, pooled, arrays)
        if stage == "gradient_sums":
            direct = norm.direct_term(pooled, arrays).astype(problem.dtype)
            results["dx"] = winners.scatter(windows, position, direct)
        return results
