"""The steps that a traced call will run, worked out from types alone as lowering would."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jax_cudnn_bn._kernels import route
from jax_cudnn_bn._kernels.family import Site, Target
from jax_cudnn_bn._kernels.route import Apart, Step
from jax_cudnn_bn._ops.call import Replicas, Stage
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._running.shards import Shards

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def target_for(platform: str | None, x: Any = None) -> Target:
    """JAX's default device stands in for a platform that is not named, and for x's devices."""
    if platform not in (None, *_PLATFORMS, "gpu"):
        raise ValueError(f"platform must be None or one of {_PLATFORMS}; got {platform!r}.")
    target = Target("cuda" if platform == "gpu" else platform) if platform else _default_target()
    is_placed = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed
    return target._replace(devices=tuple(x.devices())) if is_placed else target


def _default_target() -> Target:
    chosen = jax.config.values["jax_default_device"]
    device = chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    return route.target_of(device)


def with_gradient(
    first: Stage, problem: Problem, site: Site, sharding: Any
) -> Iterator[Step | Apart]:
    """The layers that run apart, the steps of a forward stage, and those of its backward stage.

    Args:
      sharding: x's. A type does not say what its mesh's Auto axes split, so the batch is assumed.
    """
    has_backward = first != "moments" and not route.obstacle_to_gradient(problem)
    problem = route.for_backward(first, problem) if has_backward else problem
    if isinstance(sharding, NamedSharding):
        mesh = sharding.mesh.abstract_mesh
        auto = Replicas(mesh.auto_axes).on(mesh)
        problem = problem.replace(
            partitioned=bool(auto.names and (mesh.explicit_axes or mesh.manual_axes))
        )
        spec = sharding.spec
        if auto.names and not any(spec) and isinstance(sharding.mesh, AbstractMesh):
            batch_axis = 0 if problem.norm.is_per_example else min(problem.reduced_axes, default=0)
            spec = jax.P(*[None] * batch_axis, auto.names)
        shards = Shards.of(problem, mesh, spec)
        problem, site = shards.own_problem(), shards.site(site)
        site = dataclasses.replace(site, is_automatic=bool(auto.names))
    steps, layers = route.unfolded(first, problem, site)
    yield from layers
    yield from steps
    if has_backward:
        second: Stage = "backward" if first == "forward" else "gradient_sums"
        yield from route.unfolded(second, problem, site)[0]
