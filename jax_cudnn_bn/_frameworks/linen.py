"""A Linen module runs through `apply`, or through its methods once something has bound it."""

import functools
from typing import Any

import flax.linen as nn

from jax_cudnn_bn._frameworks import methods, subclass
from jax_cudnn_bn._fuse import FusionReport
from jax_cudnn_bn._fuse.fused import call_fused


def fuse(model: Any, disabled: frozenset[str]) -> Any:
    return subclass.fuse(model, disabled, describe) if subclass.is_a(model, nn.Module) else None


def describe(base: Any, disabled: frozenset[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    # As a whole, because `method=Model.encode` names the function of the original class.
    @functools.wraps(base.apply)
    def apply(*args: Any, **kwargs: Any) -> Any:
        return call_fused(base.apply, args, kwargs, disabled, kwargs.get("method") is None)

    def report(module: Any, /, *args: Any, **kwargs: Any) -> FusionReport:
        """What `apply` would run with these arguments. See `jax_cudnn_bn.report`."""
        return subclass.report(module.apply, *args, **kwargs)

    members = {
        name: _once_bound(method, disabled, name == "__call__")
        for name, method in methods.of(base, nn.Module).items()
    }
    # Linen makes a dataclass of every subclass, which would replace any that the user wrote.
    kept = {name: getattr(base, name) for name in ("__init__", "__eq__", "__hash__", "__repr__")}
    return members | kept | {"apply": apply} | (
        {} if hasattr(base, "report") else {"report": report}
    ), {}


def _once_bound(member: Any, disabled: frozenset[str], is_main: bool) -> methods.Method:
    method = methods.unbound(member)

    @functools.wraps(method)
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module.scope is None or module.is_initializing():
            return method(module, *args, **kwargs)
        return call_fused(method, (module, *args), kwargs, disabled, is_main)

    return call
