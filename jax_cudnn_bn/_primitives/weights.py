"""Prepares the weights of many layers in one kernel, or by its formula if they are transformed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import jet
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding

from jax_cudnn_bn import _compat
from jax_cudnn_bn._kernels import cards
from jax_cudnn_bn._kernels import weights as kernel
from jax_cudnn_bn._kernels.family import Target
from jax_cudnn_bn._ops.weights import Part, each, formula
from jax_cudnn_bn._primitives import lowering, stages
from jax_cudnn_bn._version import __version__

Parts = tuple[Part, ...]


def prepared(parts: Parts, dtype: Any, *operands: jax.Array) -> list[jax.Array]:
    return _prepare.bind(*operands, parts=parts, dtype=dtype)


def _result_avals(*avals: Any, parts: Parts, dtype: Any) -> list[Any]:
    stages.lower_for_each_card([_prepare])
    return [
        _compat.with_varying_axes(
            own[0].update(dtype=dtype, weak_type=False),
            frozenset().union(*map(_compat.varying_axes, own)),
        )
        for _, own in each(parts, avals)
    ]


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, parts: Parts, dtype: Any) -> Any:
    """A part that does not move keeps a symbolic zero, so its layer needs no gradient."""

    def pushed(part: Part, own: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Any, Any]:
        moving = {i: tangent for i, tangent in enumerate(given) if type(tangent) is not ad.Zero}

        def of_moving(moved: dict[int, jax.Array]) -> jax.Array:
            return part.formula(dtype, *(dict(enumerate(own)) | moved).values())

        if moving:
            return jax.jvp(of_moving, ({i: own[i] for i in moving},), (moving,))
        return (result := of_moving({})), ad.Zero(jax.typeof(result).to_tangent_aval())

    return tuple(zip(*(pushed(*entry) for entry in each(parts, operands, tangents)), strict=True))


def _expand(operands: Any, series: Any, *, parts: Parts, dtype: Any) -> Any:
    return jet.jet2(functools.partial(formula, parts, dtype), operands, series)


def _batch(axis: Any, operands: Any, dims: Any, *, parts: Parts, dtype: Any) -> Any:
    if all(dim is None for dim in dims):
        return prepared(parts, dtype, *operands), [None] * len(parts)

    def by_place(arrays: dict[Any, jax.Array]) -> dict[int, jax.Array]:
        return dict(enumerate(formula(parts, dtype, *arrays.values())))

    mapped: Any = {index: dim for index, dim in enumerate(dims) if dim is not None}
    results, mapped = _compat.mapped(axis, by_place, dict(enumerate(operands)), mapped)  # type: ignore[arg-type]
    return list(results.values()), list(map(mapped.get, results))


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, parts: Parts, dtype: Any) -> Any:
    run: Callable[..., Any] = functools.partial(formula, parts, dtype)
    declared = jax.sharding.get_abstract_mesh()
    declared = ctx.avals_in[0].sharding.mesh if declared.empty else declared  # type: ignore[attr-defined]
    is_typed = declared.explicit_axes and not declared.auto_axes
    target = Target(_compat.platform(ctx), _compat.devices(ctx))
    if _compat.is_export(ctx) or cards.absence(target):
        pass
    elif _compat.unpartitioned_devices(ctx) == 1 or is_typed:
        run = functools.partial(kernel.run, parts, dtype)
    elif not declared.explicit_axes and (mesh := lowering.mesh_to_partition(ctx, declared)):
        ctx, run = _compat.with_mesh(ctx, mesh), _under_custom_partitioning(parts, dtype)
    with _compat.untyped_replicas(ctx) as ctx:
        return mlir.lower_fun(run)(ctx, *values)


def _under_custom_partitioning(parts: Parts, dtype: Any) -> Callable[..., Any]:
    """The kernel takes replicated weights. Sharded ones stay in place, and get the formula."""

    def on_shards(function: Callable[..., Any], *operands: jax.Array) -> tuple[jax.Array, ...]:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return tuple(function(parts, dtype, *operands))

    def partition(mesh: Any, types: Any, _: Any) -> tuple[Any, ...]:
        specs = [_even_spec(mesh, own[0]) for _, own in each(parts, types)]
        function = formula if any(map(any, specs)) else kernel.run
        results, operands = (
            tuple(NamedSharding(mesh, jax.P(*spec)) for spec in some)
            for some in (specs, _for_operands(parts, specs))
        )
        return mesh, functools.partial(on_shards, function), results, operands

    factors = [[f"axis_{i}_{a}" for a in range(len(part.order))] for i, part in enumerate(parts)]
    mappings = (
        tuple(ArrayMapping(*names) for names in some)
        for some in (_for_operands(parts, factors), factors)
    )
    call = custom_partitioning(lambda *operands: on_shards(formula, *operands))
    call.def_partition(partition, sharding_rule=SdyShardingRule(*mappings))

    def partitioned(*operands: jax.Array) -> Any:
        # The persistent cache does not see what the callback captures, but it does see metadata.
        with set_xla_metadata(batch_norm=f"{__version__} {parts}"):
            return call(*operands)

    return partitioned


def _for_operands(parts: Parts, of_results: Sequence[list[Any]]) -> list[list[Any]]:
    """From an entry for each axis of each result."""
    of_operands = []
    for part, entries in zip(parts, of_results, strict=True):
        of_gain = [entries[part.order[0]]]
        of_operands += [entries, of_gain] if part.has_gain else [entries]
    return of_operands


def _even_spec(mesh: Any, array: Any) -> list[Any]:
    def divides(entry: Any, size: int) -> bool:
        names = entry if isinstance(entry, tuple) else (entry,)
        return size % math.prod(mesh.shape.get(name, 1) for name in names) == 0

    entries = zip((*array.sharding.spec, *[None] * array.ndim), array.shape, strict=False)
    return [entry if divides(entry, size) else None for entry, size in entries]


_prepare = Primitive("batch_norm_weights")
_prepare.multiple_results = True
_prepare.def_impl(lambda *operands, parts, dtype: formula(parts, dtype, *operands))
_prepare.def_abstract_eval(_result_avals)
ad.primitive_jvps[_prepare] = _jvp
jet.jet_rules[_prepare] = _expand  # type: ignore[assignment]
batching.fancy_primitive_batchers[_prepare] = _batch
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(_prepare, _lower, platform=_platform)
