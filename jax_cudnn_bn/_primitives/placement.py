"""Gives a primitive's operands the varying axes and the sharding that it expects."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jax_cudnn_bn import _compat
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._running.shards import Shards


def placed_like_x(arrays: Arrays, call: Call) -> Arrays:
    """Gives all operands the same varying axes, and x's Explicit sharding.

    The transposes of these casts carry each gradient back to its primal's type.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    varying = {name: _compat.varying_axes(jax.typeof(array)) for name, array in arrays.items()}
    wanted = set(call.norm.replicas.names).union(*varying.values())
    sharding = jax.typeof(arrays["x"]).sharding
    shards = Shards.of(Problem.of(call, arrays), sharding.mesh, sharding.spec)

    def place(name: str, array: jax.Array) -> jax.Array:
        if sharding.mesh.explicit_axes:
            array = _resharded(array, NamedSharding(sharding.mesh, shards.spec(name)))
        axes = tuple(axis for axis in manual if axis in wanted - varying[name])
        return lax.pcast(array, axes, to="varying")

    return {name: place(name, array) for name, array in arrays.items()}


def _resharded(array: jax.Array, target: NamedSharding) -> jax.Array:
    current = jax.typeof(array).sharding
    # Outside `jax.set_mesh`, an eager reshard cannot move an array onto a mesh; the lowering can.
    left_to_lowering = current.mesh.empty and not isinstance(array, jax.core.Tracer)
    if left_to_lowering or tuple(current.spec) == tuple(target.spec):
        return array
    return jax.sharding.reshard(array, target)


def per_channel(vector: Any, problem: Problem, x: Any) -> jax.Array:
    """Repeated to the statistics' shape, with the examples sharded as in x's type.

    Resharding it afterwards would gather its gradient from all devices before adding that up.
    """
    examples = x.sharding.spec[: problem.norm.group_rank]
    sharding = x.sharding.update(spec=jax.P(*examples)) if any(examples) else None
    vector = jnp.asarray(vector, problem.stats_dtype)
    return jnp.broadcast_to(vector, problem.stats_shape, out_sharding=sharding)


def like(array: jax.Array, model: jax.Array) -> jax.Array:
    """`array` with the axes of size 1 that `model` has, and its Explicit sharding."""
    return sharded_like(array.reshape(model.shape), jax.typeof(model))


def sharded_like(array: jax.Array, aval: Any) -> jax.Array:
    return _resharded(array, aval.sharding) if aval.sharding.mesh.explicit_axes else array
