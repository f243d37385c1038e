"""An Equinox module stays a pytree with the same paths."""

from typing import Any

import equinox as eqx
import jax

from jax_cudnn_bn._frameworks import methods, subclass
from jax_cudnn_bn._fuse.fused import call_fused


def fuse(model: Any, disabled: frozenset[str]) -> Any:
    # Equinox's bound methods and transformed functions are modules too.
    is_function = type(model).__module__.startswith("equinox._") and not isinstance(model, type)
    is_model = subclass.is_a(model, eqx.Module) and not is_function
    return subclass.fuse(model, disabled, describe) if is_model else None


def describe(base: Any, disabled: frozenset[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    members = {
        name: methods.fused(method, disabled, call_fused, name == "__call__", _states_in)
        for name, method in methods.of(base, eqx.nn.StatefulLayer).items()
        if name not in base.__dataclass_fields__
    }

    def hashed(model: Any) -> int:
        """`jax.jit(model)` needs a hash, which a module that holds arrays lacks."""
        try:
            return base.__hash__(model)
        except TypeError:
            return id(model)

    return members | {"__hash__": hashed}, {}


def _states_in(*arguments: Any) -> list[eqx.nn.State]:
    """Using a state invalidates it."""

    def is_state(value: Any) -> bool:
        return isinstance(value, eqx.nn.State)

    return list(filter(is_state, jax.tree.leaves(arguments, is_state)))
