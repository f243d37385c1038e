"""The pattern that moves a max pool into the batch norm before it."""

import math

import jax
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cudnn_bn._fuse import calls, pooling, views
from jax_cudnn_bn._fuse.graph import Graph, type_of
from jax_cudnn_bn._fuse.pooling import Window, Windows


def absorb(graph: Graph, call: JaxprEqn) -> bool:
    """Rewrites a call whose only reader is a max pool. Returns whether it did."""
    if not _may_pool_first(call):
        return False
    value, passed = calls.result(call), []
    # For each axis of `value`, the axis of x that it is, or None for a new one of size 1.
    axes: list[int | None] = list(range(type_of(value).ndim))
    while graph.use_count(value) == 1 and not graph.is_output(value):
        (eqn,) = graph.readers(value)
        passed.append(eqn)
        if eqn.primitive is primitives.reduce_window_max_p:
            windows = _windows(call, eqn, axes)
            if windows is not None:
                graph.merge(call, passed, _pool_first(call, eqn, axes, windows))
            return windows is not None
        moved = views.track_axes(eqn, axes)
        if moved is None:
            break
        value, axes = eqn.outvars[0], moved
    return False


def _may_pool_first(call: JaxprEqn) -> bool:
    options = calls.options(call)
    settings = options.settings
    return (
        calls.is_training(call)
        and options.activation != "silu"
        and options.residual_dtype is None
        and options.fanout == 1
        and calls.operand(call, "mask") is None
        # A named kernel must run the whole call, and `pooling` uses a `custom_vjp`.
        and settings.implementation in ("auto", "xla")
        and settings.mode == "auto"
        and not settings.forward_mode
    )


def _windows(call: JaxprEqn, pool: JaxprEqn, axes: list[int | None]) -> Windows | None:
    """The pool's windows on x's axes, or None if it is not a plain pool within each channel."""
    params, options, x = pool.params, calls.options(call), type_of(calls.operand(call, "x"))
    if any(step != 1 for step in (*params["base_dilation"], *params["window_dilation"])):
        return None
    windows: list[Window | None] = [None] * x.ndim
    geometry = params["window_dimensions"], params["window_strides"], params["padding"]
    for axis, size, stride, padding in zip(axes, *geometry, strict=True):
        if (size, stride, tuple(padding)) == (1, 1, (0, 0)):
            continue
        if axis is None or axis < options.group_rank or axis in options.channel_axes:
            return None
        if not all(isinstance(number, int) for number in (x.shape[axis], size, stride, *padding)):
            return None
        window = Window(x.shape[axis], size, stride, tuple(padding))
        # Every window must hold an element.
        if not all(0 <= edge < size for edge in padding) or min(window.length, window.count) < 1:
            return None
        if x.sharding.spec[axis] is not None:
            return None
        windows[axis] = window
    positions = math.prod(window.span for window in windows if window)
    return tuple(windows) if 1 < positions <= pooling.MAX_POSITIONS else None


def _pool_first(
    call: JaxprEqn, pool: JaxprEqn, axes: list[int | None], windows: Windows
) -> list[JaxprEqn]:
    """Equations from the call's operands to the pool's result and the call's statistics."""
    kept = [axis for axis in axes if axis is not None]
    dropped = [axis for axis in range(len(windows)) if axis not in kept]

    def replacement(*operands: jax.Array) -> list[jax.Array]:
        arrays = dict(zip(call.params["operands"], operands, strict=True))
        y, *statistics = pooling.norm_and_pool(arrays, calls.options(call), windows)
        y = y.transpose(*dropped, *kept).squeeze(range(len(dropped)))
        new = [index for index, axis in enumerate(axes) if axis is None]
        return [jax.lax.expand_dims(y, new), *statistics]

    with call.ctx.manager:
        traced = jax.make_jaxpr(jax.jit(replacement))(*(type_of(atom) for atom in call.invars))
    (eqn,) = traced.eqns
    results: list[Var] = [*pool.outvars, *call.outvars[1:]]
    return [eqn.replace(invars=call.invars, outvars=results, source_info=call.source_info)]
