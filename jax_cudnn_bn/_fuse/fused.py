"""The function that `fuse` returns."""

import functools
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, Self, TypeVar

import jax
from jax.sharding import NamedSharding

from jax_cudnn_bn import _compat, config
from jax_cudnn_bn._fuse import rewriting, stock, tracing
from jax_cudnn_bn._fuse.findings import Finding
from jax_cudnn_bn._fuse.report import FusionReport
from jax_cudnn_bn._fuse.scope import Scope
from jax_cudnn_bn._primitives import stages
from jax_cudnn_bn._running import preview

P = ParamSpec("P")
R = TypeVar("R")


def fuse(fn: Callable[P, R], *, disable: str | Iterable[str] = ()) -> "Fused[P, R]":
    """Returns `fn` with any library's batch norms, and what surrounds them, on our kernels.

    `fn` is traced at each call, so put `jax.jit` and `jax.grad` outside. Its arguments reach it
    unchanged, whatever their types.

    Args:
      fn: a pure function. For one that mutates NNX modules, use `jax_cudnn_bn.nnx.fuse`.
      disable: the names of patterns to leave alone, such as "add" or "activation".

    Returns:
      A function with the same results up to rounding, and a `report` method.
    """
    return Fused(fn, disable)


@jax.tree_util.register_pytree_with_keys_class
class Fused(Generic[P, R]):
    """Like the function that it wraps, it can be a pytree, compared, copied and pickled."""

    __wrapped__: Callable[P, R]

    def __init__(self, fn: Callable[P, R], disable: str | Iterable[str] = ()) -> None:
        if not callable(fn):
            raise TypeError(
                f"fuse needs a function, but got fn={fn!r}. Pass it without calling it."
            )
        self._wrap(fn, pattern_names(disable))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if _compat.failure() or config.current().fuse == "off":
            return self.__wrapped__(*args, **kwargs)
        traced = tracing.trace(self.__wrapped__, args, kwargs)
        graph, findings = self._rewrite(traced)
        if all(finding.entry.reason == stock.OTHER_STATISTICS for finding in findings):
            _warn_of_no_effect(traced.jaxpr, findings)
        return traced.evaluate(graph)

    def report(self, *args: P.args, **kwargs: P.kwargs) -> FusionReport:
        """What a call with these arguments would run on JAX's default device. Computes nothing.

        A `jax.ShapeDtypeStruct` may stand for any array.
        """
        if failure := _compat.failure():
            warnings.warn(f"fuse can look for no norm, because {failure}", RuntimeWarning, 2)
            return FusionReport(())
        traced = tracing.trace(self.__wrapped__, args, kwargs, takes_types=True)
        _, findings = self._rewrite(traced)
        target, sharding = preview.target_for(None), _mesh_of((args, kwargs))
        return FusionReport(tuple(finding.routed(target, sharding) for finding in findings))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fused) or type(other) is not type(self):
            return NotImplemented
        return self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"fuse({self.__wrapped__!r})"

    def __reduce__(self) -> Any:
        # As a decorator it has taken the function's own name, by which pickle would look that up.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return type(self), (self.__wrapped__, tuple(self.disabled))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        """In a class it becomes a plain function, because the frameworks wrap only those."""

        @functools.wraps(self)
        def method(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        method.report = self.report  # type: ignore[attr-defined]
        type.__setattr__(owner, name, method)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], frozenset[str]]:
        return [(jax.tree_util.GetAttrKey("__wrapped__"), self.__wrapped__)], self.disabled

    @classmethod
    def tree_unflatten(cls, disabled: frozenset[str], children: Any) -> Self:
        fused = object.__new__(cls)
        fused._wrap(children[0], disabled)
        return fused

    def _rewrite(self, traced: tracing.Traced) -> rewriting.Rewritten:
        return rewriting.rewrite(traced.jaxpr, traced.constants, Scope.current(self.disabled))

    def _wrap(self, fn: Any, disabled: frozenset[str]) -> None:
        # Decorators mark a function with attributes, but a module's must not be copied.
        is_function = isinstance(fn, types.FunctionType) and not hasattr(fn, "report")
        functools.update_wrapper(self, fn, updated=("__dict__",) * is_function)
        self.disabled = disabled

    def _key(self) -> tuple[Any, ...]:
        """Anything but a function counts by identity, since a module may hold arrays."""
        fn = self.__wrapped__
        return fn if isinstance(fn, types.MethodType | Fused) else id(fn), self.disabled


def pattern_names(disable: str | Iterable[str]) -> frozenset[str]:
    names = frozenset([disable] if isinstance(disable, str) else disable)
    for name in names.difference(rewriting.NAMES):
        raise ValueError(
            f"disable must hold names among {', '.join(map(repr, rewriting.NAMES))}; "
            f"got {name!r}.{config.suggestion(name, rewriting.NAMES)}"
        )
    return names


def _warn_of_no_effect(jaxpr: Any, left: tuple[Finding, ...]) -> None:
    if left:
        message = f"fuse left every batch norm alone, and has no effect: {left[0].entry}."
    elif _is_differentiated(jaxpr):
        message = (
            "fuse got a function that is already differentiated, and has no effect on it. "
            "Fuse the model, and differentiate that: jax.grad(fuse(fn))."
        )
    else:
        message = "fuse found no batch norm, and has no effect."
    warnings.warn(message, stacklevel=3)


def _is_differentiated(jaxpr: Any) -> bool:
    return any(
        _compat.is_differentiated(eqn)
        or eqn.primitive is stages.OF_STAGE["backward"]
        or any(map(_is_differentiated, _compat.bodies(eqn)))
        for eqn in jaxpr.eqns
    )


def _mesh_of(arguments: Any) -> Any:
    """A sharding that names the mesh of the arguments, since types leave an Auto mesh out."""
    for leaf in jax.tree.leaves(arguments):
        sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
            return NamedSharding(sharding.mesh.abstract_mesh, jax.P())
    return None
