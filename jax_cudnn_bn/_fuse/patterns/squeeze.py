"""A norm with given statistics also takes each example's mean of y, to squeeze and excite."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Result, Run, Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import STATS, Arrays, only


def absorb(context: Context, unit: Unit) -> None:
    """The unit's layer must be one that can measure."""
    graph, problem = context.graph, unit.problem
    for reader in graph.readers(unit.y):
        path, total = Path.at(unit.y), reader
        if views.is_view(reader):
            path = Path.through(reader) + matching.downstream(graph, reader.result)
            total = graph.only_reader(path.end)  # type: ignore[assignment]
        if not total or total.eqn.primitive is not primitives.reduce_sum_p:
            continue
        labels, summed = (unit.tail + path).labels, total.eqn.params["axes"]
        kept = [axis for index, axis in enumerate(labels) if index not in summed]
        examples = len(kept) - 1
        is_narrowed = any(
            type_of(n.result).dtype != np.float32 for n in filter(views.is_cast, path.nodes)
        )
        if (
            context.is_free(total)
            and not is_narrowed
            and kept == [*range(examples), *problem.stats_axes]
            and not any(type_of(unit.tail.start).sharding.spec[examples:])
        ):
            count = math.prod(type_of(path.end).shape[axis] for axis in summed)
            unit.results[total.result] = Result("y_mean", functools.partial(jnp.multiply, count))
            unit.run = functools.partial(_by_example, unit.run, examples)
            unit.taken.append(total)
            unit.absorbed.append("squeeze")
            return


def _by_example(run: Run, examples: int, arrays: Arrays, call: Call) -> Arrays:
    """Each example is a group of its own, with a copy of the vectors."""
    x = jax.typeof(arrays["x"])
    placed = x.sharding.update(spec=jax.P(*x.sharding.spec[:examples], None))

    def repeated(vector: jax.Array) -> jax.Array:
        sharding = placed if placed.mesh.explicit_axes else None
        shape = (*x.shape[:examples], *vector.shape)
        return lax.broadcast_in_dim(vector, shape, [examples], out_sharding=sharding)

    vectors = only(arrays, "scale", "bias", "mean", "var")
    grouped = call.with_norm(group_rank=examples).replace(measures=True)
    results = run(arrays | jax.tree.map(repeated, vectors), grouped)
    return results | only(arrays, *STATS)
