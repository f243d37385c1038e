"""The rewrites. Each edits a graph around one batch-norm call."""

from jax.extend.core import JaxprEqn, Var, primitives

from jax_cudnn_bn._fuse import calls, views
from jax_cudnn_bn._fuse.graph import Graph, fresh, type_of
from jax_cudnn_bn._fuse.tail import Tail

# Operations that read their operand from memory, whoever computes it.
_OPAQUE = (
    primitives.conv_general_dilated_p,
    primitives.dot_general_p,
    primitives.reduce_window_p,
    primitives.reduce_window_max_p,
    primitives.reduce_window_sum_p,
)


def absorb_tail(graph: Graph, call: JaxprEqn, tail: Tail) -> JaxprEqn:
    """Returns the call with an add and an activation in it. Casts and reshapes go behind it."""
    before: list[JaxprEqn] = []
    residual = tail.residual
    if residual is not None:
        before = views.undo(tail.reshapes_before_add, residual)
        residual = _last_value(before, residual)
        before += views.cast(residual, calls.residual_dtype(call, type_of(residual).dtype), call)
        residual = _last_value(before, residual)

    x_dtype, y_dtype = type_of(calls.operand(call, "x")).dtype, type_of(calls.result(call)).dtype
    # The kernels want x and y of one type, so a cast down from that type stays outside.
    keeps_type = x_dtype == y_dtype and tail.dtype.itemsize < y_dtype.itemsize
    y = fresh(calls.result(call), dtype=y_dtype if keeps_type else tail.dtype)
    after = [calls.with_tail(call, y, residual, tail.activation)]
    after += views.redo([eqn for eqn in tail.eqns if views.is_reshape(eqn)], y)
    after += views.cast(_last_value(after, y), type_of(tail.result).dtype, call)
    after[-1] = after[-1].replace(outvars=[tail.result, *after[-1].outvars[1:]])
    graph.merge(call, tail.eqns, [*before, *after])
    return after[0]


def suit_readers(graph: Graph, call: JaxprEqn) -> None:
    """Tells a call whether XLA can fuse the formula into what reads its result."""
    options, y = calls.options(call), calls.result(call)
    reader = _only_reader(graph, y)
    if reader and reader.primitive is primitives.reduce_sum_p:
        graph.replace(call, calls.with_options(call, open_ended=False, only_use="sum"))
    # Behind a residual, the kernel saves more than the copy costs.
    elif reader and _pads(reader) and options.residual_dtype is None:
        graph.replace(call, calls.with_options(call, open_ended=False, only_use="pad"))
    elif options.open_ended and _reaches_memory(graph, y):
        graph.replace(call, calls.with_options(call, open_ended=False))


def split_cotangent(graph: Graph, call: JaxprEqn) -> None:
    """Gives a residual block's two readers a copy each, so that backward adds their cotangents.

    Otherwise that sum would take a kernel and a trip through memory of its own.
    """
    y = calls.result(call)
    others = list(dict.fromkeys(graph.readers(y)))[1:]
    options = calls.options(call)
    if not others or options.residual_dtype is None or not options.training or options.fanout > 1:
        return
    copy = fresh(y)
    graph.replace(call, calls.with_second_result(call, copy))
    for eqn in others:
        graph.replace(eqn, eqn.replace(invars=[copy if v is y else v for v in eqn.invars]))


def _last_value(eqns: list[JaxprEqn], start: Var) -> Var:
    return eqns[-1].outvars[0] if eqns else start


def _reaches_memory(graph: Graph, value: Var) -> bool:
    return any(
        eqn.primitive in _OPAQUE
        or calls.is_call(eqn)
        or (views.is_reshape(eqn) and _reaches_memory(graph, eqn.outvars[0]))
        for eqn in graph.readers(value)
    )


def _only_reader(graph: Graph, value: Var) -> JaxprEqn | None:
    """The one use of a value, past casts and reshapes."""
    if graph.use_count(value) != 1 or graph.is_output(value):
        return None
    (eqn,) = graph.readers(value)
    is_view = views.is_reshape(eqn) or views.is_cast(eqn)
    return _only_reader(graph, eqn.outvars[0]) if is_view else eqn


def _pads(eqn: JaxprEqn) -> bool:
    """cuDNN pads both sides alike, so XLA does the rest, as for "SAME" with a stride of 2."""
    if eqn.primitive is primitives.conv_general_dilated_p:
        return any(low != high for low, high in eqn.params["padding"])
    return eqn.primitive is primitives.pad_p
