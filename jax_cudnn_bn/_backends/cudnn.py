"""cuDNN's batch-norm calls. Whatever they cannot fuse is applied around them."""

import dataclasses
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn import _extension
from jax_cudnn_bn._backends import xla
from jax_cudnn_bn._backends.cudnn_plan import Fusion, Plan, training_plan
from jax_cudnn_bn._backends.custom_call import custom_call
from jax_cudnn_bn._backends.interface import GradientSums, Inputs, Pass, Saved, Stats
from jax_cudnn_bn._problem import Problem

_MAX_ELEMENTS = 2**31 - 1
_NO_SPLIT = "cuDNN cannot stop between the statistics and their use"


def refusal(problem: Problem, pass_: Pass, platform: str) -> str | None:
    if reason := _extension.refusal(platform):
        return reason
    if pass_ not in ("forward", "backward", "normalise"):
        return _NO_SPLIT
    if problem.mask_shape is not None:
        return "cuDNN takes no mask"
    if problem.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
        return f"cuDNN takes float16, bfloat16, float32 or float64, not {problem.dtype}"
    elements = math.prod(problem.shape)
    if isinstance(elements, int) and not 0 < elements <= _MAX_ELEMENTS:
        return f"cuDNN takes 1 to 2^31 - 1 elements, not {elements}"
    return _machine_refusal(problem.dtype)


def workspace_bytes(problem: Problem, pass_: Pass) -> int:
    return 0 if pass_ == "normalise" else training_plan(problem).workspace_bytes


def reserve_bytes(problem: Problem) -> int:
    """The size of `Saved.reserve`. Zero if backward needs neither it nor `Saved.y`."""
    plan = training_plan(problem)
    return 0 if plan.fusion == "none" else plan.saved_bytes(problem.stats_dtype)


def forward(problem: Problem, inputs: Inputs) -> tuple[jax.Array, Stats, Saved]:
    plan = training_plan(problem)
    x, scale, bias = plan.fold(inputs.x), inputs.scale.ravel(), inputs.bias.ravel()
    # cuDNN blends the variance into a running one, which must therefore start out finite.
    running = jnp.zeros((2, plan.channels), problem.stats_dtype)
    operands = [x, scale, bias, running]
    if inputs.residual is not None and plan.fusion == "add_relu":
        operands.append(plan.fold(inputs.residual))
    saved_bytes = plan.saved_bytes(problem.stats_dtype)
    y, mean, running, reserve, _ = custom_call(
        "cudnn_forward_v1",
        operands,
        [_like(x), _like(scale), _like(running), _bytes(saved_bytes), _bytes(plan.workspace_bytes)],
        aliases={3: 2},
        **_attributes(problem, plan, fusion=plan.fusion),
    )

    y = plan.unfold(y, problem.shape)
    stats = _stats(problem, mean, unbiased_var=running[0])
    if plan.fusion == "none":
        y, saved = _finish(problem, inputs, stats.mean, stats.var, y)
        return y, stats, saved
    gate = xla.normalise(problem, inputs, stats.mean, stats.var)[1].gate
    return y, stats, Saved(gate, y, reserve)


def backward(
    problem: Problem, inputs: Inputs, stats: Stats, saved: Saved, dys: tuple[jax.Array, ...]
) -> tuple[jax.Array, GradientSums]:
    plan = training_plan(problem)
    fusion: Fusion
    if saved.reserve is not None and saved.y is not None and plan.fusion != "none":
        fusion, state = plan.fusion, [saved.reserve, plan.fold(saved.y)]
        dy = sum(dys[1:], dys[0])
    else:
        fusion, state = "none", [xla.inverse_deviation(problem, stats.var).ravel()]
        dy = _through_activation(problem, inputs, stats, saved, dys)

    x, scale, bias = plan.fold(inputs.x), inputs.scale.ravel(), inputs.bias.ravel()
    results = [_like(x), _like(scale), _like(scale), _bytes(plan.workspace_bytes)]
    if fusion == "add_relu":
        results.append(_like(x))
    operands = [x, plan.fold(dy), scale, bias, stats.mean.ravel(), *state]
    attributes = _attributes(problem, plan, fusion=fusion)
    dx, dscale, dbias, _, *dz = custom_call("cudnn_backward_v1", operands, results, **attributes)

    dresidual = plan.unfold(dz[0], problem.shape) if dz else dy if problem.residual else None
    shape = problem.stats_shape
    sums = GradientSums(dscale.reshape(shape), dbias.reshape(shape), dresidual)
    return plan.unfold(dx, problem.shape), sums


def normalise(
    problem: Problem, inputs: Inputs, mean: jax.Array, var: jax.Array
) -> tuple[jax.Array, Saved]:
    plan = Plan(problem.dims)
    x = plan.fold(inputs.x)
    per_channel = (array.ravel() for array in (inputs.scale, inputs.bias, mean, var))
    epsilon = np.float64(problem.epsilon)
    (y,) = custom_call("cudnn_inference_v1", (x, *per_channel), [_like(x)], epsilon=epsilon)
    return _finish(problem, inputs, mean, var, plan.unfold(y, problem.shape))


def _refused(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(_NO_SPLIT)


moments = gradient_sums = input_gradient = _refused


def _machine_refusal(dtype: np.dtype) -> str | None:
    try:
        # This also makes JAX load its cuDNN, so that the extension finds the same one.
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None  # Lowering for another machine, whose handlers will do the checking.
    try:
        _extension.native().cudnn_version()
    except RuntimeError as error:
        return str(error)
    capability = min(float(device.compute_capability) for device in devices)
    if dtype == jnp.bfloat16 and capability < 8:
        return f"cuDNN needs compute capability 8.0 for bfloat16, and this GPU has {capability}"
    return None


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _bytes(size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), np.uint8)


def _attributes(problem: Problem, plan: Plan, fusion: Fusion) -> dict[str, Any]:
    return {"epsilon": np.float64(problem.epsilon), "mode": plan.algorithm, "fusion": fusion}


def _stats(problem: Problem, mean: jax.Array, unbiased_var: jax.Array) -> Stats:
    # Undoing the inverse deviation instead would lose any variance far below epsilon.
    size = jnp.full_like(mean, problem.dims.outer * problem.dims.inner)
    # For a single value cuDNN divides by zero. `0 * mean` keeps a NaN in the data visible.
    var = jnp.where(size > 1, unbiased_var * ((size - 1) / size), jnp.abs(0 * mean))
    return Stats(*(array.reshape(problem.stats_shape) for array in (mean, var, size)))


def _finish(
    problem: Problem, inputs: Inputs, mean: jax.Array, var: jax.Array, normalised: jax.Array
) -> tuple[jax.Array, Saved]:
    """Applies the residual and activation to the result of a plain call."""
    y = normalised.astype(problem.stats_dtype)
    if inputs.residual is not None:
        y += inputs.residual.astype(y.dtype)
    if problem.activation is not None:
        y = getattr(jax.nn, problem.activation)(y)
    # The gate comes from x, because rounding cuDNN's output can move it across a kink.
    _, saved = xla.normalise(problem, inputs, mean, var)
    return y.astype(problem.dtype), saved


def _through_activation(
    problem: Problem, inputs: Inputs, stats: Stats, saved: Saved, dys: tuple[jax.Array, ...]
) -> jax.Array:
    """The cotangent of the activation's input, which is also that of a residual."""
    with_residual = dataclasses.replace(problem, residual=True)
    dz = xla.gradient_sums(with_residual, inputs, stats.mean, stats.var, saved, dys).dresidual
    assert dz is not None
    return dz.astype(problem.dtype)
