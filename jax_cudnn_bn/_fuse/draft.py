"""A rewrite, as new definitions of some of a graph's values.

Nothing is ever deleted by hand: code goes once nothing reads it. So a value that a pattern has
overlooked is still computed as it was written.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive, Var

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, opened, type_of, variables
from jax_cudnn_bn._ops.problem import in_precision_of
from jax_cudnn_bn._primitives import placement


class _Definition(Primitive):
    """Binding it just calls a function, in whichever trace is current."""

    multiple_results = True

    def bind(self, *values: Any, **params: Any) -> list[jax.Array]:
        with in_precision_of():
            results = zip(params["compute"](*values), params["types"], strict=True)
            return [conformed(array, aval) for array, aval in results]


_definition = _Definition("definition")


def definition(
    place: JaxprEqn,
    inputs: Sequence[Atom],
    outputs: Sequence[Var],
    compute: Callable[..., Sequence[jax.Array]],
    **notes: Any,
) -> Node:
    """A node that runs a function in the context of an equation. It is not traced until then."""
    params = {"compute": compute, "types": list(map(type_of, outputs)), **notes}
    return Node(place.replace(list(inputs), list(outputs), _definition, params, frozenset()))


def conformed(array: jax.Array, aval: Any) -> jax.Array:
    if jax.typeof(array) == aval:
        return array
    return _compat.varying_as(placement.sharded_like(array.astype(aval.dtype), aval), aval)


class Draft:
    """The definitions so far. A later one of the same value wins."""

    def __init__(self, graph: Graph, nodes: Iterable[Node] = ()) -> None:
        self.graph = graph
        self._producers: dict[Var, Node] = {}
        self._ranks = dict(graph.rank)
        # Definitions that read something from beyond their first result's place: both ranks.
        self._reaches: list[tuple[int, int]] = []
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        """It stands where its last result stood, or else behind what it reads."""
        inputs, outputs = (self._places(atoms) for atoms in (node.eqn.invars, node.eqn.outvars))
        self._ranks[node] = max(outputs or inputs, default=-1)
        self._producers.update(dict.fromkeys(node.eqn.outvars, node))
        if outputs and max(inputs, default=-1) > min(outputs):
            self._reaches.append((min(outputs), max(inputs)))

    def needs(self, values: Iterable[Atom], others: Iterable[Var]) -> bool:
        """Whether one of the values waits for one of the others, through data or effects."""
        wanted = set(others)
        earliest = min(self._places(wanted), default=len(self._ranks))
        for first, last in sorted(self._reaches, reverse=True):
            earliest = min(earliest, first) if last >= earliest else earliest
        pending = variables(values)
        seen: set[Node] = set()
        while pending:
            if (value := pending.pop()) in wanted:
                return True
            node = self._producer(value)
            while node and node not in seen and self._ranks[node] >= earliest:
                seen.add(node)
                pending += variables(node.eqn.invars)
                node = self.graph.effects.get(node)
        return False

    def finished(self) -> Graph:
        graph = self.graph
        if not self._producers:
            return graph
        nodes = [self._without_redefined(node) for node in self._in_order(self._live())]
        return Graph(nodes, graph.outputs, graph.constants)

    def _places(self, atoms: Iterable[Atom]) -> list[int]:
        return [self.graph.rank[node] for node in map(self.graph.producer, atoms) if node]

    def _producer(self, value: Var) -> Node | None:
        return self._producers.get(value) or self.graph.producer(value)

    def _sources(self, node: Node) -> list[Node]:
        found = [*map(self._producer, variables(node.eqn.invars)), self.graph.effects.get(node)]
        return [source for source in found if source]

    def _live(self) -> list[Node]:
        """What was never read to begin with stays, so that the report still shows its norms."""
        graph = self.graph
        unread = (
            n.result
            for n in graph.nodes
            if n.eqn.outvars and not any(map(graph.use_count, n.eqn.outvars))
        )
        roots = map(self._producer, [*variables(graph.outputs), *unread])
        live = dict.fromkeys([*filter(None, roots), *graph.effects])
        pending = list(live)
        while pending:
            new = [node for node in self._sources(pending.pop()) if node not in live]
            live.update(dict.fromkeys(new))
            pending += new
        return sorted(live, key=self._ranks.__getitem__)

    def _in_order(self, nodes: list[Node]) -> list[Node]:
        """The program's own, but for nodes that now have to wait."""
        done: dict[Node, None] = {}
        waiting: dict[Node, list[Node]] = collections.defaultdict(list)
        pending = nodes[::-1]
        while pending:
            node = pending.pop()
            if missing := next((s for s in self._sources(node) if s not in done), None):
                waiting[missing].append(node)
            else:
                done[node] = None
                pending += reversed(waiting.pop(node, []))
        assert len(done) == len(nodes), "the definitions wait for each other"
        return list(done)

    def _without_redefined(self, node: Node) -> Node:
        outputs = node.eqn.outvars
        if len(outputs) < 2 or all(self._producer(value) is node for value in outputs):
            return node
        own = [v if self._producer(v) is node else Var(v.aval) for v in outputs]
        return Node(node.eqn.replace(outvars=own), node.origin)


def as_jaxpr(graph: Graph, original: Any) -> Any:
    """An open jaxpr with the signature of the one that the graph was made from."""

    def traced(eqn: JaxprEqn) -> Any:
        if eqn.primitive is not _definition:
            return None
        with _compat.context_of(eqn):
            return jax.make_jaxpr(lambda *values: _compat.bind(eqn, *values))(
                *map(type_of, eqn.invars)
            )

    nodes, outputs = opened([node.eqn for node in graph.nodes], graph.outputs, traced)
    return _compat.with_equations(original, [node.eqn for node in nodes], outputs)
