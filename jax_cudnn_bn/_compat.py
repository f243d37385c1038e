"""Every use of JAX's private modules and of the private state of its lowering."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import config as _config
from jax._src.dispatch import apply_primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

__all__ = ["apply_primitive"]


def varying_axes(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def varying_like(array: jax.Array, model: jax.Array) -> jax.Array:
    missing = varying_axes(jax.typeof(model)) - varying_axes(jax.typeof(array))
    return jax.lax.pcast(array, tuple(missing), to="varying")


def with_varying_axes(aval: Any, axes: frozenset[Any]) -> Any:
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(varying=axes))


@contextlib.contextmanager
def untyped_replicas(ctx: mlir.LoweringRuleContext) -> Iterator[mlir.LoweringRuleContext]:
    """Lowers as under `check_vma=False`: abstract evaluation has settled what varies."""
    avals = [with_varying_axes(aval, frozenset()) for aval in ctx.avals_in]
    with _config._check_vma(False):
        yield ctx.replace(avals_in=avals)


def uses_shardy() -> bool:
    return jax.config.values.get("jax_use_shardy_partitioner", True)


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def platform(ctx: mlir.LoweringRuleContext) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def manual_axes(ctx: mlir.LoweringRuleContext) -> frozenset[Any]:
    return getattr(ctx.module_context.axis_context, "manual_axes", frozenset())


def unpartitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA may still spread an operand."""
    context: Any = ctx.module_context.axis_context
    if not hasattr(context, "mesh"):
        return getattr(context, "num_devices", 1)
    devices = context.mesh.size
    for axis in context.manual_axes:
        devices //= context.mesh.shape[axis]
    return devices


def any_device(ctx: mlir.LoweringRuleContext) -> Any:
    """A local device of the backend being compiled for; None when lowering without one."""
    backend = ctx.module_context.backend
    # A compile-only topology has a backend, but no devices.
    return None if backend is None else next(iter(backend.local_devices()), None)


def with_mesh(ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> mlir.LoweringRuleContext:
    """A context in which `custom_partitioning` decodes shardings against `mesh`.

    It asks for the program's devices but only counts them, so one stands in for all. Having JAX
    supply the real ones would forbid abstract meshes, and programs with two meshes, to everyone.
    """
    context: Any = ctx.module_context.axis_context
    context = dataclasses.replace(
        context, device_assignment=(any_device(ctx),) * mesh.size, abstract_mesh=mesh
    )
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))
