"""Lowers a stage so that each device runs it on its own shard of x."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jax_cudnn_bn import _compat
from jax_cudnn_bn._kernels.family import Site, Target
from jax_cudnn_bn._kernels.route import is_pinned, unfolded
from jax_cudnn_bn._ops import gate
from jax_cudnn_bn._ops.call import Call, Replicas, Stage
from jax_cudnn_bn._ops.operands import STATS, Arrays, axes_of, only, result_names
from jax_cudnn_bn._ops.problem import Problem, in_precision_of
from jax_cudnn_bn._running import steps
from jax_cudnn_bn._running.shards import Shards
from jax_cudnn_bn._version import __version__


def lower(
    ctx: mlir.LoweringRuleContext, values: Mapping[str, Any], stage: Stage, call: Call
) -> Any:
    avals: dict[str, Any] = dict(zip(values, ctx.avals_in, strict=True))
    is_plain_without_fuse = call.norm.is_stock or (call.norm.frozen and call.layers)
    if is_plain_without_fuse and _compat.is_export(ctx) and not is_pinned(call):
        call = call.with_settings(implementation="xla")  # `jax.export` rejects unknown calls.
    names = result_names(stage, call)
    for name in set(call.norm.replicas.names).difference(_compat.mesh(ctx).axis_names):
        raise NameError(
            f"The statistics span the axis {name!r}, which is unbound here. Call a pullback inside "
            "the same vmap or shard_map as its jax.vjp."
        )
    if stage == "forward" and call.layer and not call.source:
        # Each on its own, so that the moments keep their kernel where XLA must run the layer.
        measured = only(avals, "x", "mask", "offset")
        ctx, measure = _plan(ctx, measured, "moments", call.bare(avals["x"].dtype))
        with_stats = avals | dict.fromkeys(STATS, avals["scale"])
        ctx, normalise = _plan(ctx, with_stats, "normalise", call)

        def run(arrays: Arrays) -> Arrays:
            stats = measure(only(arrays, *measured))
            return stats | normalise(arrays | stats)
    else:
        ctx, run = _plan(ctx, avals, stage, call)

    def flat(*operands: jax.Array) -> list[jax.Array]:
        results = run(dict(zip(values, operands, strict=True)))
        return [results[name] for name in names]

    with _compat.untyped_replicas(ctx) as ctx:
        return mlir.lower_fun(flat)(ctx, *values.values())


def _plan(
    ctx: mlir.LoweringRuleContext, avals: Mapping[str, Any], stage: Stage, call: Call
) -> tuple[mlir.LoweringRuleContext, Callable[..., Arrays]]:
    """The function that runs the stage on every device, and the context to lower it in."""
    problem, mesh = Problem.of(call, avals), avals["x"].sharding.mesh
    target = Target(_compat.platform(ctx), _compat.devices(ctx))
    site = Site(target, replicas=call.norm.replicas.on(_compat.mesh(ctx)))
    names = result_names(stage, call)
    devices = _compat.unpartitioned_devices(ctx)
    device = None if _compat.is_export(ctx) else _compat.any_device(ctx)

    run: Callable[[Arrays], Arrays]
    if devices == 1 or mesh.explicit_axes:
        partitioned = devices > 1 and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
        problem = problem.replace(partitioned=partitioned)
        shards = Shards.of(problem, mesh, avals["x"].sharding.spec)
        run = functools.partial(shards.run, stage, site, tune_on=device)
        if mesh.explicit_axes:
            run = _under_shard_map(run, shards, tuple(avals), names)
    elif (mesh := mesh_to_partition(ctx, mesh)) and _takes_a_kernel(stage, problem, site, mesh):
        ctx = _compat.with_mesh(ctx, mesh)
        run = _under_custom_partitioning(stage, problem, site, tuple(avals), devices)
    else:
        run = functools.partial(steps.run, stage, problem.replace(partitioned=True), site)

    return ctx, run


def _under_shard_map(
    run: Callable[[Arrays], Arrays],
    shards: Shards,
    operands: tuple[str, ...],
    results: tuple[str, ...],
) -> Callable[[Arrays], Arrays]:
    specs = {name: shards.spec(name) for name in operands}

    def mapped(arrays: Arrays) -> Arrays:
        with jax.sharding.use_abstract_mesh(shards.mesh):
            return jax.shard_map(
                run,
                in_specs=(specs,),
                out_specs={name: shards.spec(name) for name in results},
                axis_names=frozenset(shards.mesh.explicit_axes),
                check_vma=False,
            )(jax.sharding.reshard(arrays, specs))

    return mapped


def mesh_to_partition(ctx: mlir.LoweringRuleContext, declared: AbstractMesh) -> AbstractMesh | None:
    """One that can express whichever sharding XLA settles on, if XLA can call us back with it."""
    has_device = not _compat.is_export(ctx) and _compat.any_device(ctx) is not None
    if not has_device or _compat.manual_axes(ctx) or not _compat.uses_shardy():
        return None
    devices = _compat.unpartitioned_devices(ctx)
    if declared.size == devices:
        return declared
    # x's type names no mesh when the sharding comes from jit's arguments alone.
    factor = next(factor for factor in range(2, devices + 1) if devices % factor == 0)
    sizes: tuple[int, ...] = ()
    while devices % factor == 0:
        sizes, devices = (*sizes, factor), devices // factor
    names = tuple(f"batch_norm_{index}" for index in range(len(sizes)))
    auto = (jax.sharding.AxisType.Auto,) * len(sizes)
    return AbstractMesh(sizes, names, auto) if devices == 1 else None


def _takes_a_kernel(stage: Stage, problem: Problem, site: Site, mesh: AbstractMesh) -> bool:
    """Also raises `UnsupportedError` now: from a partition callback it would lose its type."""
    sharded = dataclasses.replace(site, shards=Replicas(mesh.axis_names), is_automatic=True)
    return any(step.backend != "xla" for step in unfolded(stage, problem, sharded)[0])


def _under_custom_partitioning(
    stage: Stage, problem: Problem, site: Site, operands: tuple[str, ...], devices: int
) -> Callable[[Arrays], Arrays]:
    results = result_names(stage, problem)
    axis = problem.saved.gate_axis
    whole_gate = axis is not None and problem.shape[axis] % (gate.BITS_PER_BYTE * devices) != 0

    def flat(run: Callable[[Arrays], Arrays]) -> Callable[..., tuple[jax.Array, ...]]:
        def function(*values: jax.Array) -> tuple[jax.Array, ...]:
            # XLA calls this while compiling, when the context may hold a mesh of Explicit axes.
            no_mesh = jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
            with no_mesh, in_precision_of(problem.dtype, problem.norm.dtype):
                arrays = run(dict(zip(operands, values, strict=True)))
            return tuple(arrays[name] for name in results)

        return function

    def partition(mesh: Any, operand_types: Any, _: Any) -> tuple[Any, ...]:
        spec = operand_types[operands.index("x")].sharding.spec
        shards = Shards.of(problem, mesh, spec, whole_gate)
        return (
            mesh,
            flat(functools.partial(shards.run, stage, site)),
            tuple(NamedSharding(mesh, shards.spec(name)) for name in results),
            tuple(NamedSharding(mesh, shards.spec(name)) for name in operands),
        )

    # The wrapped function only supplies result types.
    formula = problem.with_settings(implementation="xla")
    call = custom_partitioning(flat(functools.partial(steps.run, stage, formula, site)))
    call.def_partition(partition, sharding_rule=_rule(problem, operands, results, whole_gate))

    def partitioned(arrays: Arrays) -> Arrays:
        # The persistent cache does not see what the callback captures, but it does see metadata.
        with set_xla_metadata(batch_norm=f"{__version__} {stage} {problem.call}"):
            return dict(zip(results, call(*arrays.values()), strict=True))

    return partitioned


def _rule(
    problem: Problem, operands: tuple[str, ...], results: tuple[str, ...], whole_gate: bool
) -> SdyShardingRule:
    """Tells Shardy which axes of the operands and results are one and the same."""
    splits_gate = "gate" in operands + results and not whole_gate

    def factor(name: str, index: int, axis: int | None) -> Any:
        packed = axis is not None and axis == problem.saved.gate_axis
        if axis is None or (packed and name == "gate" and whole_gate):
            return f"{name}_{index}"
        if packed and name != "gate" and splits_gate:
            return CompoundFactor(f"axis_{axis}", "bit")
        return f"axis_{axis}"

    def mappings(names: tuple[str, ...]) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(*(factor(name, *pair) for pair in enumerate(axes_of(name, problem))))
            for name in names
        )

    sizes: dict[str, Any] = {"bit": gate.BITS_PER_BYTE} if splits_gate else {}
    return SdyShardingRule(mappings(operands), mappings(results), **sizes)
