"""cuDNN's batch-norm calls."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._kernels import cards, extension
from jax_cudnn_bn._kernels.cudnn_request import Request, training_request
from jax_cudnn_bn._kernels.custom_call import custom_call
from jax_cudnn_bn._kernels.family import Family, Site, Target
from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.operands import Arrays, only
from jax_cudnn_bn._ops.problem import Problem

_MAX_ELEMENTS = 2**31 - 1


def absence(target: Target) -> str | None:
    if reason := extension.absence(target.platform):
        return reason
    if cards.of(target):
        try:
            extension.native().cudnn_version()
        except RuntimeError as error:
            return str(error)
    return None


class Cudnn(Family):
    backend = "cudnn"

    def absence(self, target: Target) -> str | None:
        return absence(target)

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        if stage not in ("forward", "backward", "normalise"):
            return "cuDNN cannot stop between the statistics and their use"
        if problem.mask_shape is not None:
            return "cuDNN takes no mask"
        elements = math.prod(problem.shape)
        if isinstance(elements, int) and not 0 < elements <= _MAX_ELEMENTS:
            return f"cuDNN takes 1 to 2^31 - 1 elements, not {elements}"
        is_bfloat16 = problem.dtype == problem.norm.dtype == jnp.bfloat16
        for card in cards.of(site.target) if is_bfloat16 and site.target else ():
            if (capability := float(card.compute_capability)) < 8:
                return f"cuDNN needs compute capability 8.0 for bfloat16, not {capability}"
        return None

    def exclusion(self, stage: Stage, problem: Problem) -> str | None:
        if problem.settings.mode == "auto":
            return "auto takes cuDNN only when a mode is named, or when autotune picks it"
        if stage == "normalise" and not problem.norm.frozen:
            return "auto takes cuDNN in training only for the fused stages"
        return None

    def takes_mixed_types(self, problem: Problem) -> bool:
        return False

    def fuses(self, stage: Stage, problem: Problem) -> bool:
        is_able = stage == "forward" or (stage == "backward" and problem.saved.gate_axis is None)
        return is_able and training_request(problem).fusion != "none"

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        return 0 if stage == "normalise" else training_request(problem).workspace_bytes

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        stages = {"forward": _forward, "backward": _backward, "normalise": _normalise}
        return stages[stage](problem, arrays)


def _call_forward(problem: Problem, request: Request, arrays: Arrays) -> list[jax.Array]:
    given = only(arrays, "x", "scale", "bias", *["residual"] * (request.fusion == "add_relu"))
    return _forward_function(problem, request, given)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward_function(problem: Problem, request: Request, arrays: Arrays) -> list[jax.Array]:
    """One function of the program, which both stages call."""
    x, scale, bias = request.fold(arrays["x"]), arrays["scale"].ravel(), arrays["bias"].ravel()
    # cuDNN blends the variance into a running one, which must therefore start out finite.
    running = jnp.zeros((2, request.channels), problem.stats_dtype)
    operands = [x, scale, bias, running]
    if request.fusion == "add_relu":
        operands.append(request.fold(arrays["residual"]))
    scratch = _bytes(request.saved_bytes(problem.stats_dtype)), _bytes(request.workspace_bytes)
    return custom_call(
        "cudnn_forward_v1",
        operands,
        [_like(x), _like(scale), _like(running), *scratch],
        aliases={3: 2},
        **_attributes(problem, request),
    )


def _forward(problem: Problem, arrays: Arrays) -> Arrays:
    request = training_request(problem)
    y, mean, running, *_ = _call_forward(problem, request, arrays)
    results = {"y": request.unfold(y, problem.shape)} | _stats(problem, mean, running[0])
    return results | norm.packed_gate(problem, arrays | results)


def _backward(problem: Problem, arrays: Arrays) -> Arrays:
    request = training_request(problem)
    x, scale, bias = request.fold(arrays["x"]), arrays["scale"].ravel(), arrays["bias"].ravel()
    dy = arrays["dy"] + arrays["dcopy"] if "dcopy" in arrays else arrays["dy"]
    if request.fusion == "none":
        state = [norm.inverse_deviation(problem, arrays["var"]).ravel()]
    else:
        # The reserve suits only the very problem that filled it, which `vmap` or sharding may have
        # changed since. So it is made again here, and XLA merges that with an equal forward call.
        y, _, _, reserve, _ = _call_forward(problem, request, arrays)
        state = [reserve, y]
    types = [_like(x), _like(scale), _like(scale), _bytes(request.workspace_bytes)]
    dx, dscale, dbias, _, *dz = custom_call(
        "cudnn_backward_v1",
        [x, request.fold(dy), scale, bias, arrays["mean"].ravel(), *state],
        types + [_like(x)] * (request.fusion == "add_relu"),
        **_attributes(problem, request),
    )
    results = {
        "dx": request.unfold(dx, problem.shape),
        "dscale": dscale.reshape(problem.stats_shape),
        "dbias": dbias.reshape(problem.stats_shape),
    }
    return results | {"dresidual": request.unfold(dz[0], problem.shape)} if dz else results


def _normalise(problem: Problem, arrays: Arrays) -> Arrays:
    request = Request(problem.dims)
    x = request.fold(arrays["x"])
    per_channel = (arrays[name].ravel() for name in ("scale", "bias", "mean", "var"))
    epsilon = np.float64(problem.norm.epsilon)
    (y,) = custom_call("cudnn_inference_v1", (x, *per_channel), [_like(x)], epsilon=epsilon)
    return {"y": request.unfold(y, problem.shape)}


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _bytes(size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), np.uint8)


def _attributes(problem: Problem, request: Request) -> dict[str, Any]:
    epsilon = np.float64(problem.norm.epsilon)
    return {"epsilon": epsilon, "mode": request.algorithm, "fusion": request.fusion}


def _stats(problem: Problem, mean: jax.Array, unbiased_var: jax.Array) -> Arrays:
    # Undoing the inverse deviation instead would lose any variance far below epsilon.
    count = jnp.full_like(mean, problem.dims.outer * problem.dims.inner)
    # For a single value cuDNN divides by zero. `0 * mean` keeps a NaN in the data visible.
    var = jnp.where(count > 1, unbiased_var * ((count - 1) / count), jnp.abs(0 * mean))
    stats = {"mean": mean, "var": var, "count": count}
    return {name: array.reshape(problem.stats_shape) for name, array in stats.items()}
