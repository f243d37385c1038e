"""Finds the arrays that a traced function has left in Python objects, and puts their values there.

A module's state, a tensor kept for the loss and a derivative rule's closure all outlive the trace.
"""

import collections
import dataclasses
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn_bn import _compat

# Where the frameworks keep the state of the call in progress.
_FRAMEWORK_STATE = {
    "flax.linen.module": "_context",
    "haiku._src.base": "frame_stack",
    "keras.src.backend.common.global_state": "GLOBAL_STATE_TRACKER",
}
_NOT_DATA = (str, bytes, int, float, type, types.NoneType, types.ModuleType, jax.Array, np.ndarray)
# Bounds the time spent on a function that can reach much else, such as its data set.
_MOST_OBJECTS = 300_000

Write = Callable[[Any], Any]


@dataclasses.dataclass
class Slot:
    """A place that holds a tracer, or tuples with tracers in them."""

    value: Any
    write: Write

    def fill(self, tracer: Any, array: jax.Array) -> None:
        def is_leaf(value: Any) -> bool:
            return not isinstance(value, tuple)

        self.value = jax.tree.map(
            lambda v: array if v is tracer else v, self.value, is_leaf=is_leaf
        )
        self.write(self.value)


def find(trace: Any, roots: Iterable[Any]) -> list[tuple[Any, Slot]]:
    """Each of the trace's tracers that can be reached from the roots, with a slot that holds it."""
    states = (getattr(sys.modules.get(name), part, None) for name, part in _FRAMEWORK_STATE.items())
    pending = [*roots, *states, *_rules(_compat.equations_so_far(trace))]
    seen: set[int] = set()
    found = []
    for holder in pending:  # It grows as the search goes on.
        if id(holder) in seen or _compat.is_machinery(holder) or len(seen) > _MOST_OBJECTS:
            continue
        seen.add(id(holder))
        for value, write in _contents(holder):
            slot = write and Slot(value, write)
            for part in _flattened(value):
                if isinstance(part, jax.core.Tracer):
                    found += [(part, slot)] if slot and _compat.trace_of(part) is trace else []
                elif not isinstance(part, _NOT_DATA):
                    pending.append(part)
    return found


def _rules(eqns: Iterable[JaxprEqn]) -> Iterator[Any]:
    """The parameters that may hold a custom derivative's functions."""
    for eqn in eqns:
        if eqn.primitive.name.startswith(("custom_", "call_hi_")):
            yield eqn.params
        for body in _compat.bodies(eqn):
            yield from _rules(body.eqns)


def _flattened(value: Any) -> Iterable[Any]:
    return (
        [leaf for part in value for leaf in _flattened(part)]
        if isinstance(value, tuple)
        else [value]
    )


def _contents(holder: Any) -> Iterator[tuple[Any, Write | None]]:
    """What an object refers to, each with the way to replace it. No hook of the object's runs."""
    partial = functools.partial
    for base in (dict, list, collections.deque):
        if issubclass(type(holder), base):
            items = dict.items(holder) if base is dict else enumerate(base.__iter__(holder))
            yield from ((v, partial(base.__setitem__, holder, key)) for key, v in list(items))
    if isinstance(holder, types.FunctionType):
        yield holder.__closure__ or (), None
        yield holder.__defaults__, partial(setattr, holder, "__defaults__")
        yield holder.__kwdefaults__, None
    elif isinstance(holder, types.CellType):
        if holder != types.CellType():
            yield holder.cell_contents, partial(setattr, holder, "cell_contents")
    elif isinstance(holder, types.MethodType):
        yield (holder.__self__, holder.__func__), None
    elif isinstance(holder, functools.partial):
        yield (holder.func, holder.keywords), None
        yield holder.args, partial(_set_arguments, holder)
    elif isinstance(holder, tuple):
        yield holder, None
    if type(holder).__dictoffset__ or isinstance(holder, threading.local):
        yield getattr(holder, "__dict__", None), None
    kind: Any = type(holder)
    for member in _members(kind):
        try:
            yield member.__get__(holder), partial(member.__set__, holder)
        except AttributeError:  # It has not been set.
            continue


def _set_arguments(call: Any, args: tuple[Any, ...]) -> None:
    call.__setstate__((call.func, args, call.keywords, vars(call)))


@functools.lru_cache(maxsize=1024)
def _members(kind: Any) -> list[Any]:
    slotted = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [m for members in slotted for m in members if isinstance(m, types.MemberDescriptorType)]
