"""This project's own kernels. `cc/ffi/cuda_handlers.h` lists each call's buffers."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn._backends import cards, extension, xla
from jax_cudnn_bn._backends.custom_call import custom_call
from jax_cudnn_bn._backends.interface import Target
from jax_cudnn_bn._spec import gate, operands
from jax_cudnn_bn._spec.call import Pass
from jax_cudnn_bn._spec.operands import STATS, SUMS, Arrays, only, without
from jax_cudnn_bn._spec.problem import Problem

_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32)
_LANES = 8
_PRIMALS = ("x", "mask", "branch", "scale", "bias")
# The buffers that a call may lack, with the handlers' names for them.
_OPTIONAL = {
    "mask": "mask",
    "branch": "branch",
    "copy": "copy",
    "dcopy": "second_dy",
    "gate": "gate",
    "residual": "residual",
    "dresidual": "dz",
    "direct": "direct",
    "scaled": "scaled",
}

# Up to 256 blocks each have two 16-byte boxes per channel. Past the cap, the planner takes
# fewer channels at a time.
_WORKSPACE_BYTES_PER_CHANNEL = 256 * 2 * 16
_WORKSPACE_CHANNEL_CAP = 128


def absence(target: Target) -> str | None:
    if reason := extension.absence(target.platform):
        return reason
    if fault := cards.fault(target):
        extension.warn_once(f"jax_cudnn_bn runs without its own kernels, because {fault}")
    return fault


def refusal(pass_: Pass, problem: Problem, target: Target | None) -> str | None:
    if problem.dtype not in _DTYPES:
        return f"it takes float16, bfloat16 and float32, not {problem.dtype}"
    if problem.mask_shape and any(problem.mask_shape[a] != 1 for a in problem.norm.channel_axes):
        return f"it takes masks that are the same for every channel, not shape {problem.mask_shape}"
    return None


def takes_mixed_types(problem: Problem) -> bool:
    """float32 beside a half-precision x, in whole packets."""
    norm, dims = problem.norm, problem.dims
    others = {norm.dtype, norm.residual_dtype, norm.copy_dtype} - {None, problem.dtype}
    return (
        others == {np.dtype(np.float32)}
        and problem.dtype in (jnp.float16, jnp.bfloat16)
        and problem.mask_shape is None
        and (dims.channels if dims.inner == 1 else dims.inner) % _LANES == 0
    )


def fuses(pass_: Pass, problem: Problem) -> bool:
    dims = problem.dims
    return problem.branch_shape is None or (dims.inner == 1 and dims.channels % _LANES == 0)


def input_activation_refusal(problem: Problem) -> str | None:
    """Why the fused passes cannot apply an activation before the norm, or None."""
    dims, norm = problem.dims, problem.norm
    if norm.activation or norm.has_residual or problem.branch_shape or problem.mask_shape:
        return "the kernels take it only without a mask, and with nothing after the norm"
    if problem.has_mixed_types or norm.copy_dtype is not None:
        return "the kernels take it only if y has x's type"
    if not (dims.inner == 1 and dims.channels % _LANES == 0):
        return "the kernels take it only with channels last, in a multiple of 8"
    return None


def with_branch_words(problem: Problem, arrays: Arrays) -> Arrays:
    """Adds each row's factor as bits. Those of minus zero stand for a row that is not kept."""
    if problem.branch_shape is None:
        return arrays
    dropped = np.uint32(1 << 31)
    bits = lax.bitcast_convert_type(arrays["factor"], np.uint32)
    words = jnp.where(arrays["keep"], jnp.where(bits == dropped, np.uint32(0), bits), dropped)
    return arrays | {"branch": jnp.broadcast_to(words, problem.positions_shape)}


def workspace_bytes(pass_: Pass, problem: Problem) -> int:
    if pass_ in ("normalise", "input_gradient"):
        return 0
    channels = problem.dims.channels
    known = isinstance(channels, int) and channels < _WORKSPACE_CHANNEL_CAP
    return _WORKSPACE_BYTES_PER_CHANNEL * (channels if known else _WORKSPACE_CHANNEL_CAP)


def reserve_bytes(problem: Problem) -> int:
    return 0


def run(pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    if pass_ == "moments":
        return _call(pass_, problem, only(arrays, "x", "mask"), STATS)
    if problem.norm.input_activation:
        return _activated(pass_, problem, arrays)
    arrays = with_branch_words(problem, arrays)
    if pass_ in ("forward", "normalise"):
        return _output(pass_, problem, arrays)
    if pass_ == "input_gradient":
        return _input_gradient(problem, arrays)
    return _gradients(pass_, problem, arrays)


def _kernel_takes_gate(problem: Problem) -> bool:
    """Whether the gate's bits lie in x's own order, with no padding."""
    is_last = problem.saved.gate_axis == len(problem.shape) - 1
    return is_last and problem.shape[-1] % gate.BITS_PER_BYTE == 0


def with_one_cotangent(arrays: Arrays) -> Arrays:
    if "dcopy" not in arrays:
        return arrays
    dtype = max(arrays["dy"].dtype, arrays["dcopy"].dtype, key=lambda dtype: dtype.itemsize)
    total = arrays["dy"].astype(dtype) + arrays["dcopy"].astype(dtype)
    return without(arrays, "dcopy") | {"dy": total}


def has_narrow_copy(problem: Problem) -> bool:
    return problem.norm.dtype != problem.dtype and problem.norm.copy_dtype == problem.dtype


def _output(pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    given = ("mean", "var") if pass_ == "normalise" else ()
    names = ("y",) + ("copy",) * has_narrow_copy(problem) + ("gate",) * _kernel_takes_gate(problem)
    names += () if given else STATS
    results = _call(pass_, problem, only(arrays, *_PRIMALS, "residual", *given), names)
    return results if "gate" in results else results | xla.packed_gate(problem, arrays | results)


def _gradients(pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    has_residual = problem.norm.has_residual
    # The kernel has room for one more tensor, and adds cotangents only where it stores their sum.
    if "residual" in arrays or not has_residual:
        arrays = with_one_cotangent(arrays)
    if "gate" in arrays and not _kernel_takes_gate(problem):
        dz = xla.pull_back(problem, arrays).astype(problem.norm.residual_dtype)
        arrays = without(arrays, "gate", "dcopy") | {"dy": dz}
        problem = problem.with_norm(activation=None)
    stores_dz = has_residual and (problem.norm.activation is not None or "dcopy" in arrays)

    applies = pass_ == "backward"
    given = (*_PRIMALS, "mean", "var", "dy", *["count"] * applies, "dcopy", "gate", "residual")
    names = ("dx",) * applies + ("dresidual",) * stores_dz + SUMS
    results = _call(pass_, problem, only(arrays, *given), names)
    return {"dresidual": arrays["dy"]} | results if has_residual else results


def _input_gradient(problem: Problem, arrays: Arrays) -> Arrays:
    if problem.norm.has_residual:
        problem, arrays = problem.with_norm(activation=None), arrays | {"dy": arrays["dresidual"]}
    else:
        arrays = with_one_cotangent(arrays)
    given = only(arrays, *_PRIMALS, "mean", "var", "dy", "count", *SUMS)
    return _call("input_gradient", problem, given, ("dx",))


def _activated(pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    more = ("bias",) if pass_ == "forward" else ("mean", "var", "dy", "count")
    given = only(arrays, "x", "input_bias", "scale", *more)
    return _call(pass_, problem, given, operands.result_names(pass_, problem))


def attributes(problem: Problem, buffers: Iterable[str]) -> dict[str, Any]:
    activation = problem.norm.activation or problem.norm.input_activation
    return {
        "epsilon": np.float32(problem.norm.epsilon),
        "activation": activation.name if activation else "none",
        "parameter": np.float32((activation and activation.parameter) or 0),
        "optional": " ".join(_OPTIONAL[name] for name in buffers if name in _OPTIONAL),
    }


def _call(pass_: Pass, problem: Problem, given: Arrays, names: tuple[str, ...]) -> Arrays:
    types = [operands.type_of(name, problem) for name in names]
    buffers = [
        jax.ShapeDtypeStruct(_kernel_shape(name, problem), like.dtype)
        for name, like in zip(names, types, strict=True)
    ]
    if scratch := workspace_bytes(pass_, problem):
        buffers.append(jax.ShapeDtypeStruct((scratch,), np.uint8))
    named = attributes(problem, (*given, *names))
    # The older call serves wherever it can, so that an export also runs on an older release.
    is_plain = problem.branch_shape is None and not problem.has_mixed_types
    if problem.norm.input_activation:
        target = f"activated_{pass_}_v1"
    elif is_plain and named["activation"] in ("none", "relu", "relu6", "silu"):
        target, named = f"{pass_}_v1", without(named, "parameter")
    else:
        target = f"{pass_}_v2"
    # Under MPS, CUDA forbids these kernels' cooperative launches in a graph's conditional nodes.
    suffix = "_uncaptured" if cards.any_under_mps() else ""
    results = custom_call(
        f"cuda_{target}{suffix}",
        (_for_kernel(name, array, problem) for name, array in given.items()),
        buffers,
        **named,
    )
    shaped = zip(names, types, results, strict=False)
    return {name: array.reshape(like.shape) for name, like, array in shaped}


def _kernel_shape(name: str, problem: Problem) -> tuple[int, ...]:
    dims = problem.dims
    if name == "mask":
        return dims.groups, dims.outer, dims.inner
    if name == "branch":
        return (dims.groups * dims.outer,)
    # Flat, because a reshape between two casts of a parameter keeps XLA from cancelling them.
    if name == "gate" or name in operands.PER_CHANNEL:
        return (math.prod(operands.type_of(name, problem).shape),)
    return tuple(dims)


def _for_kernel(name: str, array: jax.Array, problem: Problem) -> jax.Array:
    if name == "mask":
        array = jnp.broadcast_to(array, problem.positions_shape)
    return array.reshape(_kernel_shape(name, problem))
