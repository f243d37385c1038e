"""Which of a model's methods are fused, and what happens to one that cannot be traced."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse.fused import CallFused, is_idle

Method = Callable[..., Any]

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def of(kind: type, framework: type) -> dict[str, Method]:
    """`__call__`, and the methods that a class adds to the framework's own."""
    names = (n for n in dir(kind) if not (n.startswith("__") or hasattr(framework, n)))
    members = {name: inspect.getattr_static(kind, name, None) for name in ("__call__", *names)}
    return {
        name: member
        for name, member in members.items()
        if _is_method(member) and not (name == "__call__" and not _is_callable(kind))
    }


def _is_callable(kind: type) -> bool:
    return any("__call__" in vars(base) for base in kind.__mro__)


def _is_method(member: Any) -> bool:
    """A function, or what a decorator such as `jax.jit` has made of one."""
    if isinstance(member, staticmethod | classmethod | type) or inspect.isgeneratorfunction(member):
        return False
    is_partial = isinstance(member, functools.partialmethod)
    return is_partial or (callable(member) and hasattr(type(member), "__get__"))


def unbound(member: Any) -> Method:
    """A plain function, which takes the model first."""
    if inspect.isfunction(member):
        return member
    return functools.wraps(member, updated=())(
        lambda model, /, *args, **kwargs: member.__get__(model, type(model))(*args, **kwargs)
    )


def fused(
    member: Any,
    disabled: frozenset[str],
    call_fused: CallFused,
    is_main: bool,
    mutable: Callable[..., Iterable[Any]] = lambda *_: (),
) -> Method:
    """Beside its main method, a model may have some that load files or plot. Those run as written.

    Args:
      mutable: given the model and the arguments, the objects that a failed trace may have spoilt.
    """
    method = unbound(member)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_main or is_idle() or _compat.is_tracing():
            return call_fused(method, args, kwargs, disabled, is_main)
        leaves = jax.tree.leaves((args[1:], kwargs))
        if not any(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
            return method(*args, **kwargs)
        saved = [(holder, vars(holder).copy()) for holder in mutable(*args, kwargs)]
        try:
            return call_fused(method, args, kwargs, disabled, False)
        except _NEEDS_VALUES as error:
            cause = type(error).__name__
        for holder, attributes in saved:
            vars(holder).update(attributes)
        result = method(*args, **kwargs)
        warnings.warn(
            f"{method.__qualname__} needs its arrays' values ({cause}), so it ran as written. "
            "The model's other methods that it calls are still fused.",
            stacklevel=2,
        )
        return result

    return call
