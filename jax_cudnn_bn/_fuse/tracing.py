"""Turns a call of the user's function into a jaxpr, and a graph back into its result."""

import collections
import contextvars
import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn_bn import _compat, config
from jax_cudnn_bn._fuse import escapes
from jax_cudnn_bn._fuse.graph import Atom, Graph, variables
from jax_cudnn_bn._primitives import frozen

_COMPUTED = object()
# The innermost trace of ours, with the settings that it began under.
_enclosing = contextvars.ContextVar[Any]("enclosing", default=None)


@dataclasses.dataclass(frozen=True)
class Traced:
    """Attributes:
    leaves: those of the result, with a marker for each that the jaxpr computes.
    escaped: the tracers behind the jaxpr's last outputs, each with the slot that holds it.
    """

    jaxpr: Any
    constants: list[Any]
    tree: Any
    leaves: list[Any]
    escaped: list[tuple[Any, escapes.Slot]]

    def evaluate(self, graph: Graph | None) -> Any:
        """The function's result, as an equivalent graph computes it in the caller's trace."""
        eqns = [node.eqn for node in graph.nodes] if graph else self.jaxpr.eqns
        outputs = graph.outputs if graph else self.jaxpr.outvars
        values = dict(zip(self.jaxpr.constvars, self.constants, strict=True))
        # Outside `jit`, a value that is kept holds its memory.
        last_readers = {value: eqn for eqn in eqns for value in variables(eqn.invars)}
        last_readers |= dict.fromkeys(variables(outputs))
        slots = collections.defaultdict(list)
        for atom, escaped in zip(reversed(outputs), reversed(self.escaped), strict=False):
            slots[id(atom)].append(escaped)

        def read(atom: Atom) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        def hand_back(atoms: Sequence[Atom]) -> None:
            """At once, since a derivative rule may run while the very next equation does."""
            for atom in atoms if slots else ():
                for tracer, slot in slots.pop(id(atom), ()):
                    slot.fill(tracer, jnp.asarray(read(atom)))

        hand_back([atom for atom in outputs if isinstance(atom, Literal) or atom in values])
        for eqn in eqns:
            values.update(zip(eqn.outvars, _run(eqn, list(map(read, eqn.invars))), strict=True))
            hand_back(eqn.outvars)
            for value in variables(eqn.invars):
                if last_readers[value] is eqn:
                    values.pop(value, None)
        # A jaxpr returns its constants as Python or NumPy values.
        results = (jnp.asarray(read(atom)) for atom in outputs)
        return self.tree.unflatten(next(results) if v is _COMPUTED else v for v in self.leaves)


def is_enclosed() -> bool:
    """Whether `trace` is recording this code, with no transformation or new setting between."""
    return _enclosing.get() == (_compat.current_trace(), config.current())


def trace(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    """The arguments are closed over, so JAX itself tells traced values from static ones."""
    tree: Any = None
    static: list[Any] = []
    escaped: list[tuple[Any, escapes.Slot]] = []

    def call() -> list[Any]:
        nonlocal tree
        token = _enclosing.set((_compat.current_trace(), config.current()))
        try:
            leaves, tree = jax.tree.flatten(fn(*args, **kwargs))
        finally:
            _enclosing.reset(token)
        static.extend(_COMPUTED if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves)
        escaped.extend(escapes.find(_compat.current_trace(), (fn, args, kwargs, static)))
        computed = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
        return computed + [tracer for tracer, _ in escaped]

    try:
        with frozen.keeps_primitive(True):
            traced = jax.make_jaxpr(call)()
    except Exception as error:
        # Matched by name, because Flax is optional.
        if type(error).__name__ != "TraceContextError":
            raise
        raise TypeError(
            "fuse needs a pure function, but this one mutates an NNX module. Fuse the module "
            "itself, or use jax_cudnn_bn.nnx.fuse and pass the module as an argument."
        ) from error
    return Traced(traced.jaxpr, traced.consts, tree, static, escaped)


def _run(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """In the precision that it was traced in."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), _compat.context_of(eqn):
        has_rules = "_prim" in eqn.params or _compat.bodies(eqn)
        return _compat.bind(eqn, *(map(_as_jax_array, operands) if has_rules else operands))


def _as_jax_array(value: Any) -> Any:
    """Tracing makes a NumPy array of a constant one. A custom derivative rule could tell."""
    if not isinstance(value, np.ndarray | numbers.Number):
        return value
    # A constant may become an argument of the whole program, which cannot be on a manual mesh.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return jax.device_put(value)
    with jax.ensure_compile_time_eval():
        return jnp.asarray(value)
