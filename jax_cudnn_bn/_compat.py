"""Every use of JAX's private modules, and of the private state of its tracing and lowering."""

import contextlib
import dataclasses
import inspect
import itertools
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, primitives, unmapped_aval
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

T = TypeVar("T")

_WIDE_TYPES = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))

# What this JAX was found to lack. With any entry, no primitive of ours may be bound.
faults: list[str] = []


def failure() -> str | None:
    if not faults:
        return None
    return (
        f"JAX {jax.__version__} lacks a private part that it uses ({faults[0]}); "
        "upgrade jax_cudnn_bn, or install an older JAX"
    )


def _private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        faults.append(name.replace(":", "."))
        return None


_apply_primitive = _private("jax._src.dispatch:apply_primitive")
_backends_have_started = _private("jax._src.xla_bridge:backends_are_initialized")
_batching = _private("jax._src.interpreters.batching")
_core = _private("jax._src.core")
_check_vma = _private("jax._src.config:_check_vma")
_NamedAxisEffect = _private("jax._src.core:NamedAxisEffect")
_primitives_given_devices = _private("jax._src.dispatch:prim_requires_devices_during_lowering")
_trace_context = _private("jax._src.core:trace_ctx")

_FIELDS = {
    "core": ("TraceTag", "add_explicit_mesh_axis_names", "add_spmd_axis_names", "get_axis_env"),
    "interpreters.batching": ("BatchTrace", "BatchTracer"),
    "interpreters.partial_eval:JaxprStackFrame": ("get_eqns",),
    "interpreters.mlir:LoweringParameters": ("for_export",),
    "interpreters.mlir:LoweringRuleContext": ("module_context", "platforms", "replace"),
    "interpreters.mlir:ModuleContext": (
        "axis_context",
        "backend",
        "lowering_parameters",
        "replace",
    ),
    "sharding_impls:ShardingContext": ("abstract_mesh", "device_assignment", "num_devices"),
    "sharding_impls:SPMDAxisContext": ("manual_axes", "mesh"),
}
for _name, _fields in _FIELDS.items():
    if _class := _private(f"jax._src.{_name}"):
        _present = {*dir(_class), *inspect.get_annotations(_class)}
        faults += [f"{_class.__name__}.{field}" for field in _fields if field not in _present]

# Types


def varying_axes(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def varying_like(array: jax.Array, model: jax.Array) -> jax.Array:
    return varying_as(array, jax.typeof(model))


def varying_as(array: jax.Array, aval: Any) -> jax.Array:
    missing = varying_axes(aval) - varying_axes(jax.typeof(array))
    return jax.lax.pcast(array, tuple(missing), to="varying")


def with_varying_axes(aval: Any, axes: frozenset[Any]) -> Any:
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(varying=axes))


def batched(aval: Any, axis_data: Any) -> Any:
    """With a vmap's axis in front."""
    return unmapped_aval(axis_data.size, 0, aval, axis_data.explicit_mesh_axis)


def in_precision_of_types(*avals: Any) -> contextlib.AbstractContextManager[Any]:
    is_wide = any(getattr(aval, "dtype", None) in _WIDE_TYPES for aval in avals)
    return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


# vmap


def mapped(
    axis_data: Any, function: Callable[[Any], Any], arrays: dict[str, Any], dims: dict[str, int]
) -> tuple[dict[str, Any], dict[str, int]]:
    """Runs a function under a vmap that is in progress. Results are mapped only if they must be."""
    trace = _batching.BatchTrace(_trace_context.trace, _core.TraceTag(), axis_data)
    with (
        _core.set_current_trace(trace),
        _core.extend_axis_env_nd([(axis_data.name, axis_data.size)]),
        _core.add_spmd_axis_names(axis_data.spmd_name),
        _core.add_explicit_mesh_axis_names(axis_data.explicit_mesh_axis),
    ):
        tracers = {name: _batching.BatchTracer(trace, arrays[name], dims[name]) for name in dims}
        found = {name: trace.to_batch_info(a) for name, a in function(arrays | tracers).items()}
    dims = {name: dim for name, (_, dim) in found.items() if dim is not None}
    return {name: array for name, (array, _) in found.items()}, dims


def enclosing_vmaps() -> dict[Any, Any]:
    """How many examples each has on one device. Beyond a `jit`, only the named ones are known."""
    mesh, trace = jax.sharding.get_abstract_mesh(), _trace_context.trace
    sizes = {n: size for n, size in _core.get_axis_env().axis_sizes.items() if n not in mesh.shape}
    while trace is not None and not hasattr(trace, "frame"):
        if isinstance(trace, _batching.BatchTrace):
            axis = trace.axis_data
            devices = math.prod(mesh.shape.get(name, 1) for name in axis.explicit_mesh_axis or ())
            sizes[axis.name if axis.name in sizes else trace] = axis.size // devices
        trace = getattr(trace, "parent_trace", None)
    return sizes


# Lowering


def run_eagerly(primitive: Any, *operands: Any, **params: Any) -> Any:
    return _apply_primitive(primitive, *operands, **params)


def backends_have_started() -> bool:
    return _backends_have_started()


def lower_for_each_device(operations: Iterable[Any]) -> None:
    """Has JAX tell their lowering its devices, which forbids lowering them on an abstract mesh."""
    _primitives_given_devices.update(operations)


def devices(ctx: mlir.LoweringRuleContext) -> tuple[Any, ...]:
    """Those that the program runs on, or none if JAX does not say."""
    if isinstance(mesh(ctx), jax.sharding.Mesh):
        return tuple(mesh(ctx).devices.flat)
    return tuple(getattr(ctx.module_context.axis_context, "device_assignment", None) or ())


@contextlib.contextmanager
def untyped_replicas(ctx: mlir.LoweringRuleContext) -> Iterator[mlir.LoweringRuleContext]:
    """Lowers as under `check_vma=False`: abstract evaluation has settled what varies."""
    avals = [with_varying_axes(aval, frozenset()) for aval in ctx.avals_in]
    with _check_vma(False):
        yield ctx.replace(avals_in=avals)


def uses_shardy() -> bool:
    return jax.config.values.get("jax_use_shardy_partitioner", True)


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def platform(ctx: mlir.LoweringRuleContext) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def mesh(ctx: mlir.LoweringRuleContext) -> Any:
    """That of the enclosing `shard_map`, or an empty one."""
    return getattr(ctx.module_context.axis_context, "mesh", AbstractMesh((), ()))


def manual_axes(ctx: mlir.LoweringRuleContext) -> frozenset[Any]:
    return getattr(ctx.module_context.axis_context, "manual_axes", frozenset())


def unpartitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA may still spread an operand."""
    context: Any = ctx.module_context.axis_context
    if not hasattr(context, "mesh"):
        return getattr(context, "num_devices", 1)
    return context.mesh.size // math.prod(context.mesh.shape[axis] for axis in context.manual_axes)


def any_device(ctx: mlir.LoweringRuleContext) -> Any:
    """A local device of the backend being compiled for; None when lowering without one."""
    backend = ctx.module_context.backend
    # A compile-only topology has a backend, but no devices.
    local = [] if backend is None else backend.local_devices()
    return max(local, key=devices(ctx).__contains__, default=None)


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


# Equations


def has_side_effects(eqn: JaxprEqn) -> bool:
    # JAX records the use of a named axis as an effect, but it imposes no order.
    return any(not isinstance(effect, _NamedAxisEffect) for effect in eqn.effects)


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """The mesh and the precision under which an equation was traced."""
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    with eqn.ctx.manager, in_precision_of_types(*avals):
        yield


def _transformations(eqn: JaxprEqn) -> list[str]:
    return [s.name for s in eqn.source_info.name_stack.stack if type(s).__name__ == "Transform"]


def is_differentiated(eqn: JaxprEqn) -> bool:
    return "jvp" in _transformations(eqn)


def is_transposed(eqn: JaxprEqn) -> bool:
    return "transpose" in _transformations(eqn)


def in_scope_of(eqn: JaxprEqn, action: Callable[[], T]) -> T:
    """Runs `action` with a `shard_map`'s axes bound, as tracing within its body needs."""
    if eqn.primitive.name != "shard_map":
        return action()
    results = []
    scoped = jax.shard_map(
        lambda: results.append(action()),
        mesh=eqn.params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=eqn.params.get("newly_manual_axes") or eqn.params["manual_axes"],
        check_vma=eqn.params["check_vma"],
    )
    with eqn.ctx.manager:
        jax.eval_shape(scoped)
    return results[0]


def custom_jvp_body(eqn: JaxprEqn) -> Any:
    """The closed jaxpr of a function that has a `custom_jvp`, or None for any other equation."""
    if eqn.primitive is primitives.custom_jvp_call_p:
        return closed(eqn.params["call_jaxpr"])
    operation = eqn.params.get("_prim")  # Under `jax_custom_jvp3`.
    is_custom = type(operation).__name__ == "CustomJVPTraced"
    return closed(operation.traced.jaxpr) if is_custom else None  # type: ignore[union-attr]


def function_name(body: Any) -> str:
    return body.jaxpr.debug_info.func_name


def bind(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def donated_operands(eqn: JaxprEqn) -> list[Any]:
    """Those of a `jit`, whose donation JAX ignores inside another."""
    return list(itertools.compress(eqn.invars, eqn.params.get("donated_invars", ())))


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether a `jit` or a checkpoint means the same as its body."""
    # Effects on a mutable array name the variable that they act on.
    if any(hasattr(effect, "input") or hasattr(effect, "input_index") for effect in eqn.effects):
        return False
    if eqn.primitive is not primitives.jit_p:
        return True
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in layouts)
        or eqn.params["compiler_options_kvs"]
    )


# Nested jaxprs


def _object_with_body(eqn: JaxprEqn) -> Any:
    """Under `jax_remat3` and `jax_scan3`, these equations' parameters are those of an object."""
    operation = eqn.params.get("_prim")
    return operation if type(operation).__name__ in ("RematTraced", "Scan3") else None


def _params(eqn: JaxprEqn) -> dict[str, Any]:
    return (_object_with_body(eqn) or eqn).params


def _with_params(eqn: JaxprEqn, params: dict[str, Any]) -> JaxprEqn:
    operation = _object_with_body(eqn)
    return eqn.replace(params={"_prim": type(operation)(**params)} if operation else params)


def is_checkpoint(eqn: JaxprEqn) -> bool:
    is_newer = type(_object_with_body(eqn)).__name__ == "RematTraced"
    return is_newer or eqn.primitive is primitives.remat_p


def is_control_flow(eqn: JaxprEqn) -> bool:
    """Whether its bodies are ordinary code, unlike a Pallas kernel's or a custom derivative's."""
    names = "jit", "scan", "while", "cond", "shard_map", "closed_call"
    return eqn.primitive.name in names or is_checkpoint(eqn) or bool(_object_with_body(eqn))


def closed(body: Any) -> Any:
    return body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())


def in_form_of(body: Any, jaxpr: Any) -> Any:
    """An open jaxpr, closed over the constants of `body` if that is closed."""
    return jaxpr if getattr(body, "jaxpr", body) is body else ClosedJaxpr(jaxpr, body.consts)


def with_equations(jaxpr: Any, eqns: list[JaxprEqn], outputs: list[Any]) -> Any:
    """JAX lowers its newer kind of primitive only in a jaxpr that says it has one."""
    is_high = any("_prim" in e.params or any(closed(b).is_high for b in bodies(e)) for e in eqns)
    return jaxpr.replace(eqns=eqns, outvars=outputs, is_high=is_high or jaxpr.is_high)


def body_of_call(eqn: JaxprEqn) -> Any:
    """The closed jaxpr of a `jit` or a checkpoint."""
    return closed(_params(eqn)["jaxpr"])


def bodies(eqn: JaxprEqn) -> list[Any]:
    values = (p for v in _params(eqn).values() for p in (v if type(v) is tuple else [v]))
    return [value for value in values if isinstance(value, (Jaxpr, ClosedJaxpr))]


def map_bodies(eqn: JaxprEqn, function: Callable[[Any], Any]) -> JaxprEqn:
    def visit(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(visit, value))
        return function(value) if isinstance(value, Jaxpr | ClosedJaxpr) else value

    return _with_params(eqn, {name: visit(value) for name, value in _params(eqn).items()})


def with_checkpoint_body(
    eqn: JaxprEqn, eqns: list[JaxprEqn], more_inputs: list[Any], outputs: list[Any]
) -> JaxprEqn:
    """Changes the parameters alone. The caller adds the operands and swaps the results."""
    params, body = dict(_params(eqn)), body_of_call(eqn).jaxpr
    body = body.replace(
        invars=[*body.invars, *more_inputs],
        eqns=eqns,
        outvars=outputs,
        debug_info=body.debug_info.with_unknown_names(),
    )
    params["jaxpr"] = in_form_of(params["jaxpr"], body)
    if isinstance(params.get("prevent_cse"), tuple):
        params["prevent_cse"] += (True,) * len(more_inputs)
    return _with_params(eqn, params)


# Tracing


def current_trace() -> Any:
    return _trace_context.trace


def is_tracing() -> bool:
    return not _trace_context.is_top_level()


def trace_of(tracer: Any) -> Any:
    return tracer._trace


def equations_so_far(trace: Any) -> list[JaxprEqn]:
    return trace.frame.get_eqns()


def is_machinery(value: Any) -> bool:
    """Whether it is a part of JAX's tracing, through which every tracer can be reached."""
    return isinstance(value, _core.Trace | _core.AbstractValue | Jaxpr | ClosedJaxpr)
