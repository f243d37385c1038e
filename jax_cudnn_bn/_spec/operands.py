"""Every array that a pass takes or returns: its axes, its type and its gradient.

Arrays travel in dictionaries, by these names. The table is all that batching, sharding and
transposing know about them.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_cudnn_bn._spec import gate
from jax_cudnn_bn._spec.call import Call, Pass
from jax_cudnn_bn._spec.problem import Problem
from jax_cudnn_bn._spec.windows import pooled_shape

Arrays = dict[str, jax.Array]
# For each axis of an array: its size, and the axis of the normalised tensor that it runs along.
Axes = list[tuple[Any, int | None]]

STATS = ("mean", "var", "count")
SUMS = ("dscale", "dbias")
OUTPUTS = ("y", "copy")
COTANGENTS = ("dy", "dcopy")
BRANCH = ("factor", "keep")
# The parameters of what a call may compute from x before the norm.
LAYER = ("weights", "input_bias")
# These may have size 1 where x does not.
BROADCAST = ("mask", *BRANCH)


def _full(problem: Problem) -> Axes:
    return [(size, axis) for axis, size in enumerate(problem.shape)]


def _output(problem: Problem) -> Axes:
    return [(n, axis) for axis, n in enumerate(pooled_shape(problem.shape, problem.norm.pool))]


def _input(problem: Problem) -> Axes:
    if problem.inputs is None:
        return _full(problem)
    channel = problem.norm.channel_axes[0]
    return [(problem.inputs, None) if axis == channel else (n, axis) for n, axis in _full(problem)]


def _weights(problem: Problem) -> Axes:
    return [(problem.inputs, None), (problem.stats_shape[0], None)]


def _per_channel(problem: Problem) -> Axes:
    return [(problem.shape[axis], axis) for axis in problem.stats_axes]


def _broadcast(shape: Any) -> Axes:
    return [(size, None if size == 1 else axis) for axis, size in enumerate(shape)]


def _per_position(problem: Problem) -> Axes:
    return _broadcast(problem.branch_shape)


def _packed(problem: Problem) -> Axes:
    assert problem.saved.gate_axis is not None
    shape = gate.packed_shape(problem.shape, problem.saved.gate_axis)
    return [(size, axis) for axis, size in enumerate(shape)]


def _opaque(problem: Problem) -> Axes:
    return [(problem.saved.reserve_bytes, None)]


class _Operand(NamedTuple):
    axes: Callable[[Problem], Axes]
    dtype: Callable[[Problem], Any]
    gradient: str | None = None


def _vector(gradient: str | None = None) -> _Operand:
    return _Operand(_per_channel, lambda problem: problem.stats_dtype, gradient)


_PRIMALS = {
    "x": _Operand(_input, lambda problem: problem.dtype, "dx"),
    "weights": _Operand(_weights, lambda problem: problem.dtype, "dweights"),
    "mask": _Operand(lambda problem: _broadcast(problem.mask_shape), lambda _: np.bool_),
    "shift": _vector("dshift"),
    "input_bias": _vector("dinput_bias"),
    # The branch: the normalised values become `where(keep, values * factor, 0)`.
    "factor": _Operand(_per_position, lambda problem: problem.stats_dtype),
    "keep": _Operand(_per_position, lambda _: np.bool_),
    "scale": _vector("dscale"),
    "bias": _vector("dbias"),
    "mean": _vector("dmean"),
    "var": _vector("dvar"),
    "count": _vector(),
    "residual": _Operand(_full, lambda problem: problem.norm.residual_dtype, "dresidual"),
    "y": _Operand(_output, lambda problem: problem.norm.dtype, "dy"),
    "copy": _Operand(_full, lambda problem: problem.norm.copy_dtype, "dcopy"),
    "gate": _Operand(_packed, lambda _: np.uint8),
    "reserve": _Operand(_opaque, lambda _: np.uint8),
}
_TABLE = _PRIMALS | {
    operand.gradient: operand._replace(gradient=None)
    for operand in _PRIMALS.values()
    if operand.gradient
}

PER_CHANNEL = tuple(name for name, operand in _TABLE.items() if operand.axes is _per_channel)


def type_of(name: str, problem: Problem) -> jax.ShapeDtypeStruct:
    operand = _TABLE[name]
    return jax.ShapeDtypeStruct([size for size, _ in operand.axes(problem)], operand.dtype(problem))


def axes_of(name: str, problem: Problem) -> tuple[int | None, ...]:
    """For each axis of the array, the axis of the normalised tensor that it runs along, if any."""
    return tuple(axis for _, axis in _TABLE[name].axes(problem))


def gradient_of(name: str) -> str | None:
    return _TABLE[name].gradient


def has_rank_of_x(name: str) -> bool:
    """Whether the array has an axis for each of x's, and so is transposed and mapped with it."""
    return _TABLE[name].axes not in (_per_channel, _weights, _opaque)


def given_names(problem: Problem) -> tuple[str, ...]:
    """The operands of a forward pass."""
    optional: dict[str, Any] = {"mask": problem.mask_shape, "residual": problem.norm.residual_dtype}
    optional |= dict.fromkeys(BRANCH, problem.branch_shape) | {"shift": problem.is_shifted or None}
    optional |= {"weights": problem.inputs, "input_bias": problem.norm.input_activation}
    return ("x", "scale", "bias", *only(optional, *optional))


def for_backward(call: Call, given: Arrays, results: Arrays) -> Arrays:
    """What a backward pass needs of its forward pass's operands and results."""
    kept = given if call.keeps_residual else without(given, "residual")
    private = ("y", "reserve") if call.saved.reserve_bytes else ()
    return kept | only(results, *STATS, "gate", *private)


def result_names(pass_: Pass, call: Call, has_layer: bool = False) -> tuple[str, ...]:
    outputs = OUTPUTS[: 1 if call.norm.copy_dtype is None else 2]
    outputs += ("gate",) * (call.saved.gate_axis is not None)
    sums = SUMS + ("dresidual",) * call.norm.has_residual
    inputs = ("dx",) + ("dweights",) * has_layer
    inputs += ("dinput_bias",) * bool(call.norm.input_activation)
    return {
        "forward": outputs + STATS + ("reserve",) * bool(call.saved.reserve_bytes),
        "backward": inputs + sums,
        "moments": STATS,
        "normalise": outputs,
        "gradient_sums": sums,
        "input_gradient": inputs,
    }[pass_]


def only(arrays: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Those of the named entries that are present."""
    return {name: arrays[name] for name in names if arrays.get(name) is not None}


def without(arrays: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if name not in names}
