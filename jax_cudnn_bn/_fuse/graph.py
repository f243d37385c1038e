"""A jaxpr's equations, which know who computes and who reads each value. It never changes."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from jax_cudnn_bn import _compat

Atom = Var | Literal


def type_of(value: Atom) -> ShapedArray:
    return cast(ShapedArray, value.aval)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


@dataclasses.dataclass(eq=False)
class Node:
    """An equation, and the name of the jitted function that it came out of, if any."""

    eqn: JaxprEqn
    origin: str | None = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def result(self) -> Var:
        return self.eqn.outvars[0]


class Graph:
    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Atom], constants: Mapping[Var, Any]
    ) -> None:
        self.nodes, self.outputs, self.constants = nodes, outputs, constants
        self.rank = {node: index for index, node in enumerate(nodes)}
        self._producers = {value: node for node in nodes for value in node.eqn.outvars}
        self._output_counts = Counter(variables(outputs))
        self._uses: dict[Var, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in variables(node.eqn.invars):
                self._uses[value].append(node)
        effects = [
            node for node in nodes if node.eqn.effects and _compat.has_side_effects(node.eqn)
        ]
        # For each node with a side effect, the one before it.
        self.effects = dict(zip(effects, [None, *effects], strict=False))

    def with_equations(self, eqns: Mapping[Node, JaxprEqn]) -> "Graph":
        """Each takes the place of a node, and has its results."""
        nodes = [Node(eqns[node], node.origin) if node in eqns else node for node in self.nodes]
        return Graph(nodes, self.outputs, self.constants) if eqns else self

    def producer(self, value: Atom) -> Node | None:
        return self._producers.get(value) if isinstance(value, Var) else None

    def readers(self, value: Var) -> list[Node]:
        return list(dict.fromkeys(self._uses[value]))

    def is_output(self, value: Var) -> bool:
        return value in self._output_counts

    def use_count(self, value: Var) -> int:
        return len(self._uses[value]) + self._output_counts[value]

    def only_reader(self, value: Var) -> Node | None:
        """The node that makes the one use of a value."""
        uses = self._uses[value]
        return uses[0] if len(uses) == 1 and not self.is_output(value) else None


def opened(
    eqns: Sequence[JaxprEqn], outputs: Sequence[Atom], body_of: Callable[[JaxprEqn], Any]
) -> tuple[list[Node], list[Atom]]:
    """Nodes and outputs, with a closed jaxpr in the place of each equation that has a `body_of`."""
    nodes, aliases = [], dict[Var, Atom]()
    pending = [Node(eqn) for eqn in reversed(eqns)]
    while pending:
        node = pending.pop()
        if aliases and not aliases.keys().isdisjoint(variables(node.eqn.invars)):
            node.eqn = node.eqn.replace(invars=renamed(node.eqn.invars, aliases))
        if (body := body_of(node.eqn)) is None:
            nodes.append(node)
            continue
        inner, more = _copy(body, node.eqn)
        aliases |= more
        pending += (Node(eqn, node.origin or node.eqn.params.get("name")) for eqn in inner[::-1])
    return nodes, renamed(outputs, aliases)


def renamed(atoms: Iterable[Atom], names: Mapping[Var, Atom]) -> list[Atom]:
    """A new name may have been renamed in its turn."""

    def latest(atom: Atom) -> Atom:
        while isinstance(atom, Var) and atom in names:
            atom = names[atom]
        return atom

    return list(map(latest, atoms))


def _copy(closed: Any, call: JaxprEqn) -> tuple[list[JaxprEqn], dict[Var, Atom]]:
    """A body's equations on the call's variables, and the results that are just another value."""
    body, outer = closed.jaxpr, call.source_info
    names: dict[Var, Atom] = dict(zip(body.invars, call.invars, strict=True))
    eqns = []
    for name, value in zip(body.constvars, closed.consts, strict=True):
        names[name] = literal = Literal(value, name.aval)
        # Patterns match only variables, and this may be a batch that the function closes over.
        if type_of(name).ndim > 1 and jnp.issubdtype(type_of(name).dtype, jnp.floating):
            names[name] = variable = Var(name.aval)
            identity = primitives.stop_gradient_p
            eqns.append(call.replace([literal], [variable], identity, {}, frozenset()))

    def read(atom: Atom) -> Atom:
        return names[atom] if isinstance(atom, Var) else atom

    aliases = {}
    for result, output in zip(body.outvars, call.outvars, strict=True):
        if isinstance(result, Var) and result not in names:
            names[result] = output
        else:
            aliases[output] = read(result)
    eqns += [
        eqn.replace(
            invars=list(map(read, eqn.invars)),
            outvars=[names.setdefault(value, Var(value.aval)) for value in eqn.outvars],
            source_info=eqn.source_info.replace(
                name_stack=outer.name_stack + eqn.source_info.name_stack
            ),
        )
        for eqn in body.eqns
    ]
    return eqns, aliases
