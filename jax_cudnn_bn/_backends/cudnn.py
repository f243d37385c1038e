"""cuDNN's batch-norm calls."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._backends import cards, extension, xla
from jax_cudnn_bn._backends.cudnn_request import Request, training_request
from jax_cudnn_bn._backends.custom_call import custom_call
from jax_cudnn_bn._backends.interface import Target
from jax_cudnn_bn._spec.call import Pass
from jax_cudnn_bn._spec.operands import Arrays
from jax_cudnn_bn._spec.problem import Problem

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


def refusal(pass_: Pass, problem: Problem, target: Target | None) -> str | None:
    if pass_ not in ("forward", "backward", "normalise"):
        return "cuDNN cannot stop between the statistics and their use"
    if problem.mask_shape is not None:
        return "cuDNN takes no mask"
    elements = math.prod(problem.shape)
    if isinstance(elements, int) and not 0 < elements <= _MAX_ELEMENTS:
        return f"cuDNN takes 1 to 2^31 - 1 elements, not {elements}"
    if problem.dtype == jnp.bfloat16 and target:
        capability = min((float(card.compute_capability) for card in cards.of(target)), default=8)
        if capability < 8:
            return f"cuDNN needs compute capability 8.0 for bfloat16, and this GPU has {capability}"
    return None


def takes_mixed_types(problem: Problem) -> bool:
    return False


def fuses(pass_: Pass, problem: Problem) -> bool:
    """A fused backward pass reads the ReLU's bits from the reserve."""
    is_able = pass_ == "forward" or (pass_ == "backward" and problem.saved.reserve_bytes > 0)
    return is_able and training_request(problem).fusion != "none"


def workspace_bytes(pass_: Pass, problem: Problem) -> int:
    return 0 if pass_ == "normalise" else training_request(problem).workspace_bytes


def reserve_bytes(problem: Problem) -> int:
    request = training_request(problem)
    return 0 if request.fusion == "none" else request.saved_bytes(problem.stats_dtype)


def run(pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    passes = {"forward": _forward, "backward": _backward, "normalise": _normalise}
    return passes[pass_](problem, arrays)


def _forward(problem: Problem, arrays: Arrays) -> Arrays:
    request = training_request(problem)
    x, scale, bias = request.fold(arrays["x"]), arrays["scale"].ravel(), arrays["bias"].ravel()
    # cuDNN blends the variance into a running one, which must therefore start out finite.
    running = jnp.zeros((2, request.channels), problem.stats_dtype)
    operands = [x, scale, bias, running]
    if request.fusion == "add_relu":
        operands.append(request.fold(arrays["residual"]))
    scratch = _bytes(request.saved_bytes(problem.stats_dtype)), _bytes(request.workspace_bytes)
    y, mean, running, reserve, _ = custom_call(
        "cudnn_forward_v1",
        operands,
        [_like(x), _like(scale), _like(running), *scratch],
        aliases={3: 2},
        **_attributes(problem, request),
    )
    results = {"y": request.unfold(y, problem.shape)} | _stats(problem, mean, running[0])
    if problem.saved.reserve_bytes:
        results["reserve"] = reserve
    return results | xla.packed_gate(problem, arrays | results)


def _backward(problem: Problem, arrays: Arrays) -> Arrays:
    request = training_request(problem)
    x, scale, bias = request.fold(arrays["x"]), arrays["scale"].ravel(), arrays["bias"].ravel()
    dy = arrays["dy"] + arrays["dcopy"] if "dcopy" in arrays else arrays["dy"]
    if request.fusion == "none":
        state = [xla.inverse_deviation(problem, arrays["var"]).ravel()]
    else:
        state = [arrays["reserve"], request.fold(arrays["y"])]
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
