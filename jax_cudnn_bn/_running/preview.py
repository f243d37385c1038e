"""The steps that a traced call will run, worked out from types alone as lowering would."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jax_cudnn_bn._backends.interface import Target
from jax_cudnn_bn._routing import route
from jax_cudnn_bn._routing.route import Site, Step
from jax_cudnn_bn._running.shards import Shards
from jax_cudnn_bn._spec.call import Pass, Replicas
from jax_cudnn_bn._spec.problem import Problem


def default_target() -> Target:
    chosen = jax.config.values["jax_default_device"]
    device = chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    return route.target_of(device)


def with_gradient(first: Pass, problem: Problem, site: Site, sharding: Any) -> Iterator[Step]:
    """The steps of a forward pass, then those of its first-order backward pass.

    Args:
      sharding: x's. A type does not say what its mesh's Auto axes split, so the batch is assumed.
    """
    problem = route.for_backward(first, problem)
    if isinstance(sharding, NamedSharding):
        mesh = sharding.mesh.abstract_mesh
        auto = Replicas(mesh.auto_axes).on(mesh)
        problem = problem.replace(
            partitioned=bool(auto.names and (mesh.explicit_axes or mesh.manual_axes))
        )
        spec = sharding.spec
        if auto.names and not any(spec) and isinstance(sharding.mesh, AbstractMesh):
            spec = jax.P(*[None] * min(problem.reduced_axes, default=0), auto.names)
        shards = Shards.of(problem, mesh, spec)
        problem, site = shards.own_problem(), shards.site(site)
        site = dataclasses.replace(site, is_automatic=bool(auto.names))
    yield from route.route(first, problem, site)
    if first != "moments":
        yield from route.route("backward" if first == "forward" else "gradient_sums", problem, site)
