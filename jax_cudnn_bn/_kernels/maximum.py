"""Our kernels for a pointwise layer, its norm and a maximum. `cc/cuda/maximum/` has the design.

They reduce the layer's result to a peak for each tile of points. XLA finds the winners among those,
and runs the norm's formula on them. The last stage is that of the linear kernels.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.custom_call import call_by_name
from jax_cudnn_bn._kernels.family import SPLIT_STAGES, Site
from jax_cudnn_bn._kernels.pointwise import PointwiseKernels, ends_of_products
from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.maximum import Maximum
from jax_cudnn_bn._ops.operands import STATS, Arrays, only
from jax_cudnn_bn._ops.pointwise import Pointwise
from jax_cudnn_bn._ops.problem import Problem

_TILE_POINTS = 32
_MOST_INPUTS, _MOST_CHANNELS, _MOST_ROWS = 128, 1 << 16, 1 << 29
# Blocks leave partial sums in the workspace. A smaller one would only mean fewer blocks.
_WORKSPACE_BYTES = 4 << 20

# Backward reads a row of x and one of the weights for each winner, so those must be rare.
_LEAST_POINTS = 256
_LEAST_WIDENING = 2
_LEAST_BYTES = 64 << 20

_LINEAR = PointwiseKernels()


class MaximumKernels(cuda.CudaFamily):
    source = Pointwise
    layer = Maximum
    stages = SPLIT_STAGES
    private = ("winners", "products")

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        if reason := _LINEAR.refusal(stage, problem.bare(problem.dtype), site):
            return reason
        (_, _, inputs, channels), axes = _sizes(problem), _axes(problem)
        if isinstance(problem.source, Pointwise) and problem.source.loads_norm:
            return "the kernels for a maximum apply no norm as they load"
        if inputs > _MOST_INPUTS or channels > _MOST_CHANNELS:
            return f"it has more than {_MOST_INPUTS} inputs or {_MOST_CHANNELS} outputs"
        if any(size != 1 for size in problem.y_shape[min(axes) : -1]):
            return "the points of a maximum do not lie next to each other"
        if isinstance(problem.rows, int) and problem.rows > _MOST_ROWS:
            return f"it has more than {_MOST_ROWS} rows"
        return None

    def objection(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        """They save all trips of the layer's result through memory, for more of x, and launches."""
        (_, points, inputs, channels), rows = _sizes(problem), problem.rows
        if problem.settings.fuse == "always":
            return None
        if points < _LEAST_POINTS:
            return f"its maximum is over {points} points, which are too few to pay"
        if channels < _LEAST_WIDENING * inputs:
            return f"it takes {inputs} channels to {channels}, which widens too little to pay"
        if isinstance(rows, int) and rows * channels * problem.dtype.itemsize < _LEAST_BYTES:
            return f"it has {rows} rows, which at these widths are too few to pay"
        return None

    def takes_mixed_types(self, problem: Problem) -> bool:
        """Only the formula meets y and its cotangent."""
        return True

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        if stage == "input_gradient":
            return _LINEAR.workspace_bytes(stage, problem)
        if stage == "gradient_sums" and not problem.norm.frozen:
            return max(_scratch(problem), _LINEAR.workspace_bytes(stage, _narrowest(problem)))
        return 0 if stage == "normalise" else _scratch(problem)

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        if stage == "input_gradient":
            return _LINEAR.run(
                stage, problem.bare(problem.dtype), arrays | {"direct": arrays["dx"]}
            )
        if stage == "gradient_sums":
            return self._gradient_sums(problem, arrays)
        if stage == "moments":
            found = _find_peaks("moments", problem, arrays, cuda.types_of(problem, STATS))
            return only(found, *STATS, "winners")
        found = arrays if "winners" in arrays else _find_peaks("peaks", problem, arrays, {})
        return norm.run(stage, _of_winners(problem), arrays | {"x": found["winners"]})

    def _gradient_sums(self, problem: Problem, arrays: Arrays) -> Arrays:
        clouds, _, inputs, channels = _sizes(problem)
        found = _find_peaks("marks", problem, arrays, {"marks": _per_tile(problem, np.uint32)})
        pooled, of_winners = _of_winners(problem), arrays | {"x": found["winners"]}
        sums = norm.run("gradient_sums", pooled, of_winners)
        marks = jnp.where(found["peaks"] == found["highest"], found["marks"], 0)
        ties = lax.population_count(marks).sum(1, np.uint32).astype(np.float32)
        shares = norm.pull_back(pooled, of_winners).reshape(clouds, channels) / jnp.maximum(ties, 1)
        gain = arrays["scale"] * norm.inverse_deviation(problem, arrays["var"])
        gram, shift = None, jnp.zeros(inputs, np.float32)
        if not problem.norm.frozen:
            gram, shift = _gram(problem, arrays["x"])

        given = {"marks": marks, "shares": shares, "gain": gain}
        given |= {"mean": arrays["mean"], "shift": shift}
        types = {"dx": arrays["x"], "sums": _floats(channels, inputs), "offsets": _floats(channels)}
        found = _call("gradients", problem, arrays, given, types)
        x_times_g = found["sums"].T + jnp.outer(shift, sums["dbias"])
        results = sums | {"dx": found["dx"], "dweights": x_times_g * gain[None]}
        if gram is not None:  # In the order of `Products` in `cc/cuda/linear/linear_norm.h`.
            parts = found["sums"].ravel(), gram, sums["dbias"], shift, found["offsets"]
            results["products"] = jnp.concatenate(parts)
        return results


def _find_peaks(name: str, problem: Problem, arrays: Arrays, more: Any) -> Arrays:
    """Adds each cloud's `highest` peak, and the `winners` as `_ops.maximum.select` defines them."""
    types, scale = {"peaks": _per_tile(problem, np.float32)} | more, arrays["scale"][None, None]
    found = _call(name, problem, arrays, only(arrays, "scale"), types)
    highest = found["peaks"].max(1, keepdims=True)
    mean = found["peaks"].sum(1, keepdims=True) / _sizes(problem)[1]
    winners = jnp.where(scale == 0, mean, jnp.where(scale < 0, -highest, highest))
    return found | {"highest": highest, "winners": winners.reshape(problem.y_shape)}


def _gram(problem: Problem, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The part of the linear kernels' `Products` that depends on x alone, and their shift.

    They find both for any layer, so they get the narrowest, with a cotangent of zero.
    """
    narrow = _narrowest(problem)
    inputs, channels = x.shape[-1], narrow.shape[-1]
    given = {"x": x.reshape(-1, inputs), "weights": jnp.zeros((inputs, channels), x.dtype)}
    given |= dict.fromkeys(("scale", "bias", "mean", "var"), jnp.ones(channels, np.float32))
    given["dy"] = jnp.zeros((problem.rows, channels), x.dtype)
    ends = ends_of_products(narrow)
    types = {"dscale": given["scale"], "dbias": given["scale"], "products": _floats(ends[-1])}
    scratch = _LINEAR.workspace_bytes("gradient_sums", narrow)
    found = call_by_name(
        "cuda_linear_gradient_sums_v1",
        given,
        types,
        lambda _, shape: shape,
        scratch,
        **cuda.attributes(narrow),
    )
    _, gram, _, shift, _ = jnp.split(found["products"], ends[:-1])
    return gram, shift


def _call(name: str, problem: Problem, arrays: Arrays, given: Arrays, types: Any) -> Arrays:
    def buffer_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*_sizes(problem)[:3], 1) if name in ("x", "dx") else shape

    layer = {"x": arrays["x"], "weights": arrays["weights"].astype(problem.dtype).T}
    scratch = _scratch(problem) if name in ("moments", "gradients") else 0
    return call_by_name(f"cuda_maximum_{name}_v1", layer | given, types, buffer_shape, scratch)


def _axes(problem: Problem) -> tuple[int, ...]:
    assert isinstance(problem.layer, Maximum)
    return problem.layer.axes


def _sizes(problem: Problem) -> tuple[Any, Any, Any, Any]:
    """The numbers of clouds, points, inputs and channels."""
    points = math.prod(problem.shape[axis] for axis in _axes(problem))
    return math.prod(problem.y_shape[:-1]), points, problem.x_shape[-1], problem.shape[-1]


def _of_winners(problem: Problem) -> Problem:
    return problem.without_layer().replace(source=None, x_shape=problem.y_shape)


def _narrowest(problem: Problem) -> Problem:
    layer = Pointwise(problem.x_shape[-1], cuda.LANES, problem.dtype)
    return problem.bare(problem.dtype).replace(source=layer)


def _scratch(problem: Problem) -> int:
    *_, inputs, channels = _sizes(problem)
    return max(_WORKSPACE_BYTES, 4 * inputs * channels)


def _per_tile(problem: Problem, dtype: Any) -> jax.ShapeDtypeStruct:
    clouds, points, _, channels = _sizes(problem)
    return jax.ShapeDtypeStruct((clouds, -(-points // _TILE_POINTS), channels), dtype)


def _floats(*shape: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)
