"""Takes in the casts that a float32 norm between half-precision layers has on both sides."""

import jax
import numpy as np

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._spec.operands import Arrays


def absorb_input(unit: Unit) -> None:
    """The kernels widen x as they read it."""
    found = matching.private_source(unit.graph, unit.operands["x"])
    if not found or not views.is_cast(found[1]) or unit.problem.dtype != np.float32:
        return
    (path, cast), call = found, unit.call
    (source,) = cast.eqn.invars
    if type_of(source).dtype in (np.float16, jax.dtypes.bfloat16):

        def build(arrays: Arrays) -> Arrays:
            return unit.bind(arrays | {"x": path.follow(arrays["x"])}, call)

        unit.replace([cast, *path.nodes], build, {"x": source})
        unit.before.append("cast")


def absorb_output(unit: Unit) -> None:
    """Readers that cast y to x's type get it in that type.

    If others need it as it is, as a float32 residual stream does, the call returns both.
    """
    graph, call, narrow = unit.graph, unit.call, unit.problem.dtype
    if call.norm.dtype.itemsize <= narrow.itemsize or call.norm.copy_dtype is not None:
        return
    path = matching.downstream(graph, unit.y, views.is_reshape)
    casts = [
        node
        for node in graph.readers(path.end)
        if views.is_cast(node) and type_of(node.result).dtype == narrow
    ]
    is_shared = graph.use_count(path.end) > len(casts)
    if not casts or (is_shared and not call.norm.has_residual):
        return
    call = call.with_norm(copy_dtype=narrow) if is_shared else call.with_norm(dtype=narrow)
    first, *others = casts
    for node in others:
        graph.redirect(node.result, first.result)
        graph.drop_unread([node.result], views.is_cast)

    def build(arrays: Arrays) -> Arrays:
        results = unit.bind(arrays, call)
        return results | {n: path.follow(results[n]) for n in ("y", "copy") if n in results}

    results = {"y": path.end, "copy": first.result} if is_shared else {"y": first.result}
    unit.replace([*path.nodes, first], build, results=results)
    unit.absorbed.append("cast")
