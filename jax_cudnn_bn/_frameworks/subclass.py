"""A fused model as an instance of a subclass, which the framework's own tools then carry along.

The subclass keeps the name, after which Linen names variables, and adds no field.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from jax_cudnn_bn._fuse import FusionReport, survey
from jax_cudnn_bn._fuse.steps import Step

# Given a model's class and the disabled patterns: the subclass's members, and its class options.
Describe = Callable[[Any, frozenset[str]], tuple[dict[str, Any], dict[str, Any]]]

_originals: dict[type, type] = {}


def is_a(model: Any, framework: type) -> bool:
    return issubclass(model if isinstance(model, type) else type(model), framework)


def fuse(model: Any, disabled: frozenset[str], describe: Describe) -> Any:
    """For an instance, one that shares all its attributes. For a class, the subclass."""
    if isinstance(model, type):
        return _subclass(_originals.get(model, model), disabled, describe)
    fused = empty(_originals.get(type(model), type(model)), disabled, describe)
    object.__setattr__(fused, "__dict__", vars(model))
    return fused


def empty(base: type, disabled: frozenset[str], describe: Describe) -> Any:
    """Pickles name this function and `describe`."""
    return object.__new__(_subclass(base, disabled, describe))


def report(model: Any, /, *args: Any, **kwargs: Any) -> FusionReport:
    """What a call with these arguments would run. See `jax_cudnn_bn.report`."""
    return survey.of_step(Step(model, args, kwargs))


@functools.cache
def _subclass(base: Any, disabled: frozenset[str], describe: Describe) -> Any:
    members, options = describe(base, disabled)
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    kind = types.new_class(base.__name__, (base,), options, lambda body: body.update(names))

    def reduce(model: Any, protocol: int) -> Any:
        found = base.__reduce_ex__(model, max(protocol, 2))
        if type(model) is not kind:  # A user's subclass of it has a name of its own.
            return found
        state = found[2:] if found[1] == (kind,) else [vars(model)]
        return empty, (base, disabled, describe), *state

    members["__reduce_ex__"] = reduce
    if not hasattr(base, "report"):
        members.setdefault("report", report)
    # Only now, or the framework would wrap the methods a second time.
    for name, member in members.items():
        type.__setattr__(kind, name, member)
    _originals[kind] = base
    return kind
