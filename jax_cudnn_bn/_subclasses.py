"""A subclass written for the framework's layer may use the name of one of our options itself."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, ClassVar

DEFAULTS = {
    "activation": None,
    "implementation": None,
    "mode": None,
    "cudnn_mode": None,
    "unbiased": False,
}


@functools.cache
def own_names(kind: type, ours: type) -> frozenset[str]:
    """Those that the subclass both declares and reads. Declaring alone only changes a default."""
    declared, read = set[str](), set[str]()
    for base in set(kind.__mro__).difference(ours.__mro__):
        declared |= {*vars(base), *inspect.get_annotations(base)}
        for step in (step for member in vars(base).values() for step in _instructions(member)):
            if step.opname == "STORE_ATTR":
                declared.add(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                read.add(step.argval)
    return frozenset(declared & read & DEFAULTS.keys())


def options(layer: Any, ours: type, *names: str) -> list[Any]:
    own = own_names(layer.__class__, ours)
    return [DEFAULTS[n] if n in own else getattr(layer, n, DEFAULTS[n]) for n in names]


def store(layer: Any, ours: type, **given: Any) -> None:
    """Sets the options that our `__init__` got, but none that the subclass has taken."""
    for name, value in given.items():
        if name not in own_names(layer.__class__, ours):
            setattr(layer, name, value)
        elif value != DEFAULTS[name]:
            raise ValueError(
                f"{type(layer).__name__} uses the attribute {name!r} itself, and so cannot also "
                f"pass {name}={value!r} to jax_cudnn_bn's layer. Rename the attribute."
            )


def withdraw_fields(kind: type, ours: type) -> set[str]:
    """Keeps dataclass fields of ours from hiding a method or an attribute of the subclass."""
    annotations = map(inspect.get_annotations, set(kind.__mro__).difference(ours.__mro__))
    fields = {name for some in annotations for name in some if some[name] is not ClassVar}
    names = inspect.get_annotations(ours).keys() & own_names(kind, ours) - fields
    kind.__annotations__ = inspect.get_annotations(kind) | dict.fromkeys(sorted(names), ClassVar)
    return names


def _instructions(member: Any) -> Iterator[dis.Instruction]:
    """Those of a method as it was written. Equinox's wrapper keeps it as `method`."""
    function = inspect.getattr_static(member, "fget", None) and member.fget
    function = inspect.unwrap(function or getattr(member, "method", member))
    code = getattr(function, "__code__", function)
    # What `dataclass` generates reads every field.
    if isinstance(code, types.CodeType) and not code.co_qualname.startswith("__create_fn__"):
        yield from dis.get_instructions(code)
        for constant in code.co_consts:
            yield from _instructions(constant)
