"""Checks a public function's arguments, and turns them into a primitive's operands and `Call`."""

import math
import numbers
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import InconclusiveDimensionOperation

from jax_cudnn_bn import _compat, config
from jax_cudnn_bn._ops import activations
from jax_cudnn_bn._ops.activations import Activation, Function
from jax_cudnn_bn._ops.call import Call, Norm, Replicas, Surroundings
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives.placement import per_channel, placed_like_x

Axis = int | Sequence[int] | None
AxisName = Hashable | Sequence[Hashable] | None
AxisIndexGroups = Sequence[Sequence[int]] | None

_DTYPES = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def prepare(
    given: dict[str, Any],
    *,
    axis: Axis = None,
    layout: str | None = None,
    num_groups: int | None = None,
    epsilon: float = 1e-5,
    activation: Activation | None = None,
    axis_name: AxisName = None,
    axis_index_groups: AxisIndexGroups = None,
    dtype: Any = None,
    implementation: str | None = None,
    mode: str | None = None,
    frozen: bool = False,
    surroundings: Surroundings | None = None,
) -> tuple[Arrays, Call]:
    """`given` holds the array arguments by name."""
    x = as_array("x", given["x"])
    _check_dtype("x", x.dtype, "Cast it, for example with x.astype(jnp.float32).")
    settings = config.current(implementation=implementation, mode=mode, layout=layout)
    if axis is not None and layout is not None:
        raise ValueError(f"Got both axis={axis!r} and layout={layout!r}; pass only one of them.")
    names = _axis_names(axis_name)
    norm = Norm(
        channel_axes=_channel_axes(axis, settings.layout, x.shape, mapped=bool(names)),
        dtype=x.dtype if dtype is None else _output_dtype(dtype),
        epsilon=_epsilon(epsilon),
        activation=activation,
        replicas=Replicas(names, _index_groups(axis_index_groups, names)),
        frozen=frozen,
    )
    call = Call(norm, settings, surroundings or Surroundings())
    if num_groups is not None:
        call = _in_groups(call, num_groups, x.shape)
    problem = Problem.of(call, {"x": x})
    arrays = {"x": x}
    for name in ("scale", "bias", "mean", "var"):
        if name in given:
            arrays[name] = _per_channel(name, given[name], problem, x)
    if given.get("mask") is not None:
        arrays["mask"] = _mask(given["mask"], problem)
    if given.get("residual") is not None:
        arrays["residual"] = _residual(given["residual"], problem)
        call = call.with_norm(residual_dtype=arrays["residual"].dtype)
    return placed_like_x(arrays, call), call


def as_array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array; got {type(value).__name__}.") from error


def _check_dtype(name: str, dtype: np.dtype, remedy: str) -> None:
    if dtype not in _DTYPES:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64; got {dtype}. {remedy}"
        )


def _output_dtype(dtype: Any) -> np.dtype:
    try:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    except TypeError as error:
        raise TypeError(f"dtype must be a floating-point type or None; got {dtype!r}.") from error
    _check_dtype("dtype", dtype, "Leave it out to keep x's type.")
    return dtype


def floating(name: str, value: Any) -> jax.Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} must have a floating-point type; got {array.dtype}. "
            f"Cast it, for example with {name}.astype(jnp.float32)."
        )
    return array


def _channel_axes(axis: Any, layout: str, shape: tuple[int, ...], mapped: bool) -> tuple[int, ...]:
    rank = len(shape)
    if axis is None:
        # Under a named axis, a bare vector of channels is one example of a batch.
        if rank < (1 if mapped and layout == "NHWC" else 2):
            raise ValueError(
                f"x needs a batch axis and a channel axis; got shape {shape}. "
                "For a single channel, pass x[:, None]."
            )
        return (rank - 1 if layout == "NHWC" else 1,)
    try:
        axes = [operator.index(one) for one in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError as error:
        raise TypeError(f"axis must be an integer or a tuple of them; got {axis!r}.") from error
    if rank == 0 or any(not -rank <= one < rank for one in axes):
        raise ValueError(
            f"axis={axis!r} is out of range for x of shape {shape}; "
            f"use values from {-rank} to {rank - 1}."
        )
    distinct = {one % rank for one in axes}
    if len(distinct) != len(axes):
        raise ValueError(f"axis={axis!r} names an axis of x twice; name each only once.")
    return tuple(sorted(distinct))


def _in_groups(call: Call, num_groups: Any, shape: tuple[int, ...]) -> Call:
    """Axis 0 holds the examples, unless it holds the channels of a single one."""
    if len(call.norm.channel_axes) != 1:
        raise ValueError(f"A group norm has one channel axis; got {call.norm.channel_axes}.")
    (axis,) = call.norm.channel_axes
    if isinstance(num_groups, bool) or not isinstance(num_groups, numbers.Integral):
        raise TypeError(
            f"num_groups must be an integer known while tracing; got {num_groups!r}. "
            "Under jit, make it a static argument."
        )
    if not isinstance(shape[axis], int) or num_groups < 1 or shape[axis] % int(num_groups):
        raise ValueError(
            f"num_groups={num_groups} must divide the {shape[axis]} channels on axis {axis} of x "
            f"{shape}. If the channels lie elsewhere, pass axis or layout."
        )
    merged = max(shape[axis] // int(num_groups), 1)
    return call.with_norm(is_per_example=True, group_rank=min(axis, 1), merged_channels=merged)


def _epsilon(epsilon: Any) -> float:
    try:
        value = float(epsilon)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"epsilon must be a number known while tracing; got {epsilon!r}. "
            "Under jit, make it a static argument."
        ) from error
    if not 0 <= value < math.inf:
        raise ValueError(f"epsilon must be finite and at least 0; got {epsilon!r}.")
    return value


def split_activation(activation: Any) -> tuple[Activation | None, Function | None]:
    """What the call computes, or else the function to apply after it."""
    if callable(activation):
        known = None if _compat.failure() else activations.of_function(activation)
        return (known, None) if known else (None, activation)
    if activation is not None and activation not in tuple(activations.BY_NAME):
        raise ValueError(
            f"activation must be None, a function, or one of "
            f"{', '.join(map(repr, activations.BY_NAME))}; got {activation!r}."
            + config.suggestion(activation, activations.BY_NAME)
        )
    return activations.BY_NAME.get(activation), None


def _axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if len(set(names)) != len(names):
        raise ValueError(f"axis_name={axis_name!r} repeats a name; give each only once.")
    for name in names:
        try:
            lax.axis_size(name)
        except InconclusiveDimensionOperation:
            pass  # Bound, to a symbolic size.
        except NameError as error:
            raise NameError(
                f"axis_name has an unbound axis name: {name!r}. Call this inside a vmap, "
                "shard_map or pmap that names the axis, or leave axis_name out."
            ) from error
    return names


def _index_groups(
    groups: AxisIndexGroups, names: tuple[Hashable, ...]
) -> tuple[tuple[int, ...], ...] | None:
    if groups is None:
        return None
    if not names:
        raise ValueError(f"axis_index_groups={groups!r} needs an axis_name to split.")
    size = math.prod(lax.axis_size(name) for name in names)
    nested = all(isinstance(group, Sequence | np.ndarray) for group in groups)
    members = [index for group in groups for index in group] if nested else []
    integral = all(isinstance(index, numbers.Integral) for index in members)
    if not integral or sorted(members) != list(range(size)):
        raise ValueError(
            f"axis_index_groups must be lists that hold each index below {size} once; "
            f"got {groups!r}."
        )
    return tuple(tuple(map(int, group)) for group in groups)


def _per_channel(name: str, value: Any, problem: Problem, x: jax.Array) -> jax.Array:
    if value is None and name in ("scale", "bias"):
        return jnp.full(problem.stats_shape, name == "scale", problem.stats_dtype)
    array = floating(name, value)
    axes = problem.norm.channel_axes
    for own in dict.fromkeys([axes, problem.stats_axes]):
        compact = tuple(problem.shape[axis] for axis in own)
        if array.shape in (
            compact,
            tuple(n if a in own else 1 for a, n in enumerate(problem.shape)),
        ):
            return per_channel(array.reshape(compact), problem, jax.typeof(x))
    each = f", or {problem.stats_shape} for each example" * bool(problem.norm.group_rank)
    raise ValueError(
        f"{name} must have shape {tuple(problem.shape[axis] for axis in axes)}, one value for each "
        f"channel on axes {axes} of x {problem.shape}{each}; got {array.shape}. If the channels "
        "lie elsewhere, pass axis or layout."
    )


def _mask(value: Any, problem: Problem) -> jax.Array:
    mask = as_array("mask", value)
    missing = len(problem.shape) - mask.ndim
    pairs = zip(reversed(mask.shape), reversed(problem.shape), strict=False)
    if missing < 0 or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"mask must broadcast to x's shape {problem.shape}; got {mask.shape}. "
            "Give it axes of size 1 where it does not vary, such as mask[..., None]."
        )
    return lax.expand_dims(mask.astype(bool), range(missing))


def _residual(value: Any, problem: Problem) -> jax.Array:
    residual = floating("residual", value)
    if residual.shape != problem.shape:
        raise ValueError(
            f"residual must have x's shape {problem.shape}; got {residual.shape}. "
            "Use jnp.broadcast_to if it is meant to repeat."
        )
    return residual.astype(problem.type_for_residual(residual.dtype))
