"""Turns a call of the user's function into a jaxpr, and a jaxpr back into its result."""

import dataclasses
import gc
import sys
from collections.abc import Callable, Iterable
from itertools import count
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_bn import _compat
from jax_cudnn_bn._primitives import frozen

# Code and its globals, which hold no result.
_NOT_DATA = (type, ModuleType, CodeType, jax.Array, jax.core.Tracer)
_MOST_OBJECTS_SEARCHED = 10_000
_COMPUTED = object()


@dataclasses.dataclass(frozen=True)
class Traced:
    """`leaves` are those of the result, with a marker for each that the jaxpr computes."""

    jaxpr: Any
    constants: list[Any]
    tree: Any
    leaves: list[Any]

    def evaluate(self, jaxpr: Any) -> Any:
        """The function's result, as an equivalent jaxpr computes it in the caller's trace."""
        # A jaxpr returns its constants as Python or NumPy values.
        values = map(jnp.asarray, _compat.evaluate(jaxpr, self.constants))
        return self.tree.unflatten(
            next(values) if leaf is _COMPUTED else leaf for leaf in self.leaves
        )


def trace(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], takes_types: bool = False
) -> Traced:
    """The arguments are closed over, so JAX itself tells traced values from static ones.

    With `takes_types`, each `jax.ShapeDtypeStruct` among them becomes an input of the jaxpr.
    """
    given, structure = jax.tree.flatten((fn, args, kwargs) if takes_types else ())
    types = {i: leaf for i, leaf in enumerate(given) if isinstance(leaf, jax.ShapeDtypeStruct)}
    tree: Any = None
    static: list[Any] = []

    def call(inputs: dict[int, jax.Array]) -> list[Any]:
        nonlocal tree, fn, args, kwargs
        if inputs:
            fn, args, kwargs = jax.tree.unflatten(structure, map(inputs.get, count(), given))
        leaves, tree = jax.tree.flatten(fn(*args, **kwargs))
        static.extend(_COMPUTED if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves)
        _check_nothing_escapes(static, (fn, *args, *kwargs.values()))
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    try:
        with frozen.keeps_primitive(True):
            traced = jax.make_jaxpr(call)(types)
    except Exception as error:
        # Matched by name, because Flax is optional.
        if type(error).__name__ != "TraceContextError":
            raise
        raise TypeError(
            "fuse needs a pure function, but this one mutates an NNX module. Use "
            "jax_cudnn_bn.nnx.fuse, and pass the module to the function as an argument."
        ) from error
    return Traced(traced.jaxpr, traced.consts, tree, static)


def _check_nothing_escapes(static_results: Iterable[Any], arguments: Iterable[Any]) -> None:
    for result in static_results:
        if _holds_own_tracer(result):
            raise TypeError(
                f"fuse cannot return the arrays inside a {type(result).__name__}, which JAX does "
                "not know as a container. Return a tuple or a dict, or register the type, for "
                "example with jax.tree_util.register_dataclass."
            )
    for module in _bound_linen_modules(arguments):
        if any(map(_compat.is_own_tracer, jax.tree.leaves(module.variables))):
            raise TypeError(
                f"fuse needs a pure function, but this one creates or updates the variables of "
                f"{type(module).__name__}. Fuse the Linen model from outside: fuse(model.apply)."
            )


def _holds_own_tracer(root: Any) -> bool:
    found, seen = [root], {id(root)}
    for value in found:  # It grows as the search goes on.
        if _compat.is_own_tracer(value):
            return True
        if isinstance(value, _NOT_DATA) or len(found) > _MOST_OBJECTS_SEARCHED:
            continue
        is_function = isinstance(value, FunctionType)
        for part in (value.__closure__ or ()) if is_function else gc.get_referents(value):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return False


def _bound_linen_modules(arguments: Iterable[Any]) -> list[Any]:
    """Those that the function is given, and the one whose method is calling it."""
    linen = sys.modules.get("flax.linen.module")
    if linen is None:
        return []
    owners = [getattr(value, "__self__", value) for value in arguments]
    modules = [*owners, *linen._context.module_stack[-1:]]
    return [m for m in modules if isinstance(m, linen.Module) and m.scope is not None]
