"""Every array that a stage takes or returns: its axes, its type and its gradient.

Arrays travel in dictionaries, by these names, and a gradient's is its primal's behind a "d". The
table, and the layers' records, are all that batching, sharding and transposing know about them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jax_cudnn_bn._ops import gate
from jax_cudnn_bn._ops.call import Call, Stage
from jax_cudnn_bn._ops.layer import Axes, Shape
from jax_cudnn_bn._ops.problem import Problem

Arrays = dict[str, jax.Array]

STATS = ("mean", "var", "count")
Y_STATS = ("y_mean", "y_var", "y_count")
# This device's sums of y and of its squared deviations. Only their cotangents are ever computed.
Y_SUMS = ("y_sum", "y_squares")
SUMS = ("dscale", "dbias")
OUTPUTS = ("y", "copy")
COTANGENTS = ("dy", "dcopy")
# The normalised values become `where(keep, values * factor, 0)`.
BRANCH = ("factor", "keep")
# These may have size 1 where x does not.
BROADCAST = ("mask", *BRANCH)
# With a number, it names a layer's operand that is like x but for its channels.
PIECE = "piece"

# The shape and type of each array that has an axis for each of x's.
_TENSORS: dict[str, Callable[[Any], tuple[Shape, Any]]] = {
    "x": lambda p: (p.x_shape, p.dtype),
    "mask": lambda p: (p.mask_shape, np.bool_),
    "factor": lambda p: (p.branch_shape, p.stats_dtype),
    "keep": lambda p: (p.branch_shape, np.bool_),
    "residual": lambda p: (p.shape, p.norm.residual_dtype),
    "y": lambda p: (p.y_shape, p.norm.dtype),
    "copy": lambda p: (p.shape, p.norm.copy_dtype),
    "gate": lambda p: (gate.packed_shape(p.shape, p.saved.gate_axis), np.uint8),
}


def has_rank_of_x(name: str) -> bool:
    """Whether the array is transposed and mapped with x."""
    primal = name.removeprefix("d")
    return primal in _TENSORS or primal.startswith(PIECE)


def _describe(name: str, problem: Problem) -> tuple[Axes, Any]:
    primal, whole = name.removeprefix("d"), problem.whole_axes
    if primal in _TENSORS:
        shape, dtype = _TENSORS[primal](problem)
        sizes = enumerate(shape)
        axes: Axes = [(n, None if n == 1 and name in BROADCAST else a) for a, n in sizes]
    elif layer := next((layer for layer in problem.layers if primal in layer.parameters), None):
        axes, dtype = layer.parameter_type(primal, problem)
    else:
        shape = problem.y_shape if primal in Y_STATS + Y_SUMS else problem.shape
        axes, dtype = [(shape[a], a) for a in problem.stats_axes], problem.stats_dtype
    return [(size, None if axis in whole else axis) for size, axis in axes], dtype


def type_of(name: str, problem: Problem) -> jax.ShapeDtypeStruct:
    axes, dtype = _describe(name, problem)
    return jax.ShapeDtypeStruct([size for size, _ in axes], dtype)


def axes_of(name: str, problem: Problem) -> tuple[int | None, ...]:
    """For each axis of the array, the axis of x that it is sharded with, if any."""
    return tuple(axis for _, axis in _describe(name, problem)[0])


def gradients_of(*names: str) -> tuple[str, ...]:
    return tuple(f"d{name}" for name in names)


def given_names(problem: Problem) -> tuple[str, ...]:
    """The operands of a forward stage."""
    optional: dict[str, Any] = {"mask": problem.mask_shape, "residual": problem.norm.residual_dtype}
    optional |= dict.fromkeys(BRANCH, problem.branch_shape) | {"offset": problem.has_offset or None}
    return ("x", "scale", "bias", *only(optional, *optional), *problem.parameters)


def for_backward(call: Call, given: Arrays, results: Arrays) -> Arrays:
    """What a backward stage needs of its forward stage's operands and results."""
    kept = given if call.keeps_residual else without(given, "residual")
    keeps_y = call.measures or bool(call.layer and call.layer.keeps_result)
    return kept | only(results, *STATS, "gate", "y_mean", *["y"] * keeps_y)


def result_names(stage: Stage, call: Call) -> tuple[str, ...]:
    outputs = OUTPUTS[: 1 if call.norm.copy_dtype is None else 2]
    outputs += ("gate",) * (call.saved.gate_axis is not None) + Y_STATS * call.measures
    sums = SUMS + ("dresidual",) * call.norm.has_residual
    inputs = gradients_of("x", *call.parameters)
    return {
        "forward": outputs + STATS + ("own_mean",) * call.saved.has_own_mean,
        "backward": inputs + sums,
        "moments": STATS,
        "normalise": outputs,
        "gradient_sums": sums + inputs * call.sums_find_direct_term,
        "input_gradient": inputs,
    }[stage]


def only(arrays: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Those of the named entries that are present."""
    return {name: arrays[name] for name in names if arrays.get(name) is not None}


def without(arrays: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if name not in names}
