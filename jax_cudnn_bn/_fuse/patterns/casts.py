"""Takes in the casts that a float32 norm between half-precision layers has on both sides."""

import jax.numpy as jnp
from jax.extend.core import Var

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Result, Unit
from jax_cudnn_bn._fuse.views import Path


def absorb_input(context: Context, unit: Unit) -> None:
    """The kernels widen x as they read it."""
    found = matching.private_source(context.graph, unit.head)
    if not found or not views.is_cast(found[1]) or unit.problem.dtype != jnp.float32:
        return
    path, cast = found
    (source,) = cast.eqn.invars
    if isinstance(source, Var) and (dtype := type_of(source).dtype) in (jnp.float16, jnp.bfloat16):
        unit.start_at(Path.through(cast) + path, [])
        unit.problem = unit.problem.replace(dtype=dtype)
        unit.before.append("cast")


def absorb_output(context: Context, unit: Unit) -> None:
    """Readers that cast y to x's type get it in that type.

    If others need it as it is, as a float32 residual stream does, the call returns both.
    """
    graph, norm, narrow = context.graph, unit.norm, unit.problem.dtype
    if norm.dtype.itemsize <= narrow.itemsize or norm.copy_dtype is not None:
        return
    path = matching.downstream(graph, unit.y, views.is_reshape)
    casts = [
        node
        for node in graph.readers(path.end)
        if views.is_cast(node) and type_of(node.result).dtype == narrow
    ]
    is_shared = graph.use_count(path.end) > len(casts)
    if not casts or (is_shared and not norm.has_residual):
        return
    tail = unit.tail + path
    unit.tail = tail if is_shared else tail + Path.at(casts[0].result)
    copies = casts if is_shared else casts[1:]
    unit.results |= {
        node.result: Result("copy" if is_shared else "y", tail.follow) for node in copies
    }
    unit.taken += [*path.nodes, *casts]
    unit.set_norm(**{"copy_dtype" if is_shared else "dtype": narrow})
    unit.absorbed.append("cast")
