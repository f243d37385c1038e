"""A call through `fuse`, and the function that it returns for a function."""

import functools
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, Self, TypeVar

import jax

from jax_cudnn_bn import _compat, config
from jax_cudnn_bn._fuse import rewriting, stock, survey, tracing
from jax_cudnn_bn._fuse.findings import Finding
from jax_cudnn_bn._fuse.report import FusionReport
from jax_cudnn_bn._fuse.scope import Scope
from jax_cudnn_bn._fuse.steps import Step
from jax_cudnn_bn._primitives import stages

P = ParamSpec("P")
R = TypeVar("R")
CallFused = Callable[[Any, tuple[Any, ...], dict[str, Any], frozenset[str], bool], Any]


def is_idle() -> bool:
    """Whether `fuse` has nothing to do here, perhaps because another is tracing this very call."""
    return bool(_compat.failure()) or config.current().fuse == "off" or tracing.is_enclosed()


def call_fused(
    fn: Callable[..., R],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    disabled: frozenset[str],
    expects_norms: bool,
) -> R:
    if is_idle():
        return fn(*args, **kwargs)
    traced = tracing.trace(fn, args, kwargs)
    graph, findings = rewriting.rewrite(traced.jaxpr, traced.constants, Scope.current(disabled))
    is_in_vain = all(finding.entry.reason in stock.REASONS_TO_LEAVE for finding in findings)
    if is_in_vain and expects_norms and not survey.is_under_way():
        _warn_of_no_effect(traced.jaxpr, findings)
    with survey.marked(traced.jaxpr, findings):
        return traced.evaluate(graph)


@jax.tree_util.register_pytree_with_keys_class
class Fused(Generic[P, R]):
    """Like the function that it wraps, it can be a pytree, compared, copied and pickled."""

    __wrapped__: Callable[P, R]

    def __init__(self, fn: Callable[P, R], disable: str | Iterable[str] = ()) -> None:
        if not callable(fn):
            raise TypeError(
                f"fuse needs a model or a function, but got fn={fn!r}. Pass it without calling it."
            )
        self._wrap(fn, pattern_names(disable))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return call_fused(self.__wrapped__, args, kwargs, self.disabled, True)

    def report(self, /, *args: P.args, **kwargs: P.kwargs) -> FusionReport:
        """What a call with these arguments would run. See `jax_cudnn_bn.report`."""
        return survey.of_step(Step(self, args, kwargs))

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
        first, *_ = str(left[0].entry).splitlines()
        message = f"fuse left every norm alone, and has no effect: {first}."
    elif _is_differentiated(jaxpr):
        message = (
            "fuse got a function that is already differentiated, and has no effect on it. "
            "Fuse the model, and differentiate that: jax.grad(fuse(fn))."
        )
    else:
        message = "fuse found no batch, group or instance norm, and has no effect."
    warnings.warn(message, stacklevel=4)


def _is_differentiated(jaxpr: Any) -> bool:
    return any(
        _compat.is_differentiated(eqn)
        or eqn.primitive is stages.OF_STAGE["backward"]
        or any(map(_is_differentiated, _compat.bodies(eqn)))
        for eqn in jaxpr.eqns
    )
