"""This project's own kernels. `cc/ffi/cuda_handlers.h` lists each call's buffers."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn import _extension, _gate
from jax_cudnn_bn._backends import xla
from jax_cudnn_bn._backends.custom_call import custom_call
from jax_cudnn_bn._backends.interface import GradientSums, Inputs, Pass, Saved, Stats
from jax_cudnn_bn._problem import Problem

_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32)
_STATS = ("mean", "var", "count")
_SUMS = ("dscale", "dbias")
_OPTIONAL = ("mask", "second_dy", "gate", "residual", "dz")

# Up to 256 blocks each have two 16-byte boxes per channel. Past the cap, the planner takes
# fewer channels at a time.
_WORKSPACE_BYTES_PER_CHANNEL = 256 * 2 * 16
_WORKSPACE_CHANNEL_CAP = 128


def refusal(problem: Problem, pass_: Pass, platform: str) -> str | None:
    if reason := _platform_refusal(platform):
        return reason
    if problem.dtype not in _DTYPES:
        return f"it takes float16, bfloat16 and float32, not {problem.dtype}"
    if problem.mask_shape and any(problem.mask_shape[a] != 1 for a in problem.channel_axes):
        return f"it takes masks that are the same for every channel, not shape {problem.mask_shape}"
    return None


def workspace_bytes(problem: Problem, pass_: Pass) -> int:
    if pass_ in ("normalise", "input_gradient"):
        return 0
    channels = problem.dims.channels
    known = isinstance(channels, int) and channels < _WORKSPACE_CHANNEL_CAP
    return _WORKSPACE_BYTES_PER_CHANNEL * (channels if known else _WORKSPACE_CHANNEL_CAP)


def forward(problem: Problem, inputs: Inputs) -> tuple[jax.Array, Stats, Saved]:
    results = _output_names(problem) + _STATS
    out = _call(problem, "forward", _primals(inputs) | {"residual": inputs.residual}, results)
    return out["y"], Stats(*(out[name] for name in _STATS)), _saved(problem, inputs, out)


def moments(problem: Problem, x: jax.Array, mask: jax.Array | None) -> Stats:
    return Stats(*_call(problem, "moments", {"x": x, "mask": mask}, _STATS).values())


def normalise(
    problem: Problem, inputs: Inputs, mean: jax.Array, var: jax.Array
) -> tuple[jax.Array, Saved]:
    operands = _primals(inputs) | {"residual": inputs.residual, "mean": mean, "var": var}
    out = _call(problem, "normalise", operands, _output_names(problem))
    return out["y"], _saved(problem, inputs, operands | out)


def backward(
    problem: Problem, inputs: Inputs, stats: Stats, saved: Saved, dys: tuple[jax.Array, ...]
) -> tuple[jax.Array, GradientSums]:
    out, sums = _reduce_gradients(problem, inputs, stats.mean, stats.var, saved, dys, stats.size)
    return out["dx"], sums


def gradient_sums(
    problem: Problem,
    inputs: Inputs,
    mean: jax.Array,
    var: jax.Array,
    saved: Saved,
    dys: tuple[jax.Array, ...],
) -> GradientSums:
    return _reduce_gradients(problem, inputs, mean, var, saved, dys, count=None)[1]


def input_gradient(
    problem: Problem, inputs: Inputs, stats: Stats, sums: GradientSums, dys: tuple[jax.Array, ...]
) -> jax.Array:
    if sums.dresidual is not None:
        problem, dys = dataclasses.replace(problem, activation=None), (sums.dresidual,)
    operands = _primals(inputs) | {"mean": stats.mean, "var": stats.var, "dy": _total(dys)}
    operands |= {"count": stats.size, "dscale": sums.dscale, "dbias": sums.dbias}
    return _call(problem, "input_gradient", operands, ("dx",))["dx"]


def _platform_refusal(platform: str) -> str | None:
    return _extension.refusal(platform) or _extension.native().cuda_unavailable()


def _primals(inputs: Inputs) -> dict[str, jax.Array | None]:
    return {"x": inputs.x, "mask": inputs.mask, "scale": inputs.scale, "bias": inputs.bias}


def _total(dys: tuple[jax.Array, ...]) -> jax.Array:
    return functools.reduce(operator.add, dys)


def _kernel_takes_gate(problem: Problem) -> bool:
    """Whether the gate's bits lie in x's own order, with no padding."""
    is_last = problem.gate_axis == len(problem.shape) - 1
    return is_last and problem.shape[-1] % _gate.BITS_PER_BYTE == 0


def _output_names(problem: Problem) -> tuple[str, ...]:
    return ("y", "gate") if _kernel_takes_gate(problem) else ("y",)


def _saved(problem: Problem, inputs: Inputs, out: Mapping[str, Any]) -> Saved:
    if problem.gate_axis is None or "gate" in out:
        return Saved(out.get("gate"))
    # From x, because rounding can move y onto a kink.
    return xla.normalise(problem, inputs, out["mean"], out["var"])[1]


def _reduce_gradients(
    problem: Problem,
    inputs: Inputs,
    mean: jax.Array,
    var: jax.Array,
    saved: Saved,
    dys: tuple[jax.Array, ...],
    count: jax.Array | None,
) -> tuple[dict[str, jax.Array], GradientSums]:
    """Runs `backward`, or without a count `gradient_sums`."""
    gate = saved.gate
    # The kernel has room for one more tensor, and adds cotangents only where it stores their sum.
    if inputs.residual is not None or not problem.residual:
        dys = (_total(dys),)
    if gate is not None and problem.gate_axis is not None and not _kernel_takes_gate(problem):
        is_open = _gate.unpack(gate, problem.gate_axis, problem.shape[problem.gate_axis])
        dys, gate = (jnp.where(is_open, _total(dys), 0),), None
        problem = dataclasses.replace(problem, activation=None)
    dy, second_dy = dys if len(dys) == 2 else (dys[0], None)
    stores_dz = problem.residual and (problem.activation is not None or second_dy is not None)

    operands = _primals(inputs) | {"mean": mean, "var": var, "dy": dy, "count": count}
    operands |= {"second_dy": second_dy, "gate": gate, "residual": inputs.residual}
    results = ("dx",) * (count is not None) + ("dz",) * stores_dz + _SUMS
    out = _call(problem, "gradient_sums" if count is None else "backward", operands, results)
    dresidual = out.get("dz", dy) if problem.residual else None
    return out, GradientSums(out["dscale"], out["dbias"], dresidual)


def _call(
    problem: Problem,
    pass_: Pass,
    operands: Mapping[str, jax.Array | None],
    results: tuple[str, ...],
) -> dict[str, jax.Array]:
    present = {name: array for name, array in operands.items() if array is not None}
    buffers = [_buffer(problem, name) for name in results]
    result_types = [jax.ShapeDtypeStruct(b.kernel_shape, b.dtype) for b in buffers]
    if scratch := workspace_bytes(problem, pass_):
        result_types.append(jax.ShapeDtypeStruct((scratch,), np.uint8))
    arrays = custom_call(
        f"cuda_{pass_}_v1",
        (_buffer(problem, name).for_kernel(array) for name, array in present.items()),
        result_types,
        epsilon=np.float32(problem.epsilon),
        activation=problem.activation or "none",
        optional=" ".join(name for name in (*present, *results) if name in _OPTIONAL),
    )
    named = zip(results, buffers, arrays[: len(results)], strict=True)
    return {name: array.reshape(buffer.shape) for name, buffer, array in named}


@dataclasses.dataclass(frozen=True)
class _Buffer:
    """An array's shape for the caller and for the kernel."""

    shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    dtype: jax.typing.DTypeLike

    def for_kernel(self, array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, self.shape).reshape(self.kernel_shape)


def _buffer(problem: Problem, name: str) -> _Buffer:
    dims = problem.dims
    if name in ("scale", "bias", *_STATS, *_SUMS):
        # Flat, because a reshape between two casts of a parameter keeps XLA from cancelling them.
        return _Buffer(problem.stats_shape, (dims.groups * dims.channels,), np.float32)
    if name == "mask":
        shape = tuple(1 if a in problem.channel_axes else n for a, n in enumerate(problem.shape))
        return _Buffer(shape, (dims.groups, dims.outer, dims.inner), np.bool_)
    if name == "gate":
        shape = _gate.packed_shape(problem.shape, len(problem.shape) - 1)
        return _Buffer(shape, (math.prod(shape),), np.uint8)
    return _Buffer(problem.shape, tuple(dims), problem.dtype)
