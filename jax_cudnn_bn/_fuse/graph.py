"""An editable view of one jaxpr's equations, which knows who computes and who reads each value.

An edit costs time in proportion to what it touches, not to the size of the jaxpr.
"""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from jax_cudnn_bn import _compat

Atom = Var | Literal

# Outside `jit`, an opened function runs one operation at a time. One that merely feeds a norm is
# worth that only if it is about one layer.
_LARGEST_OPENED_PRODUCER = 32


def type_of(value: Atom) -> ShapedArray:
    return cast(ShapedArray, value.aval)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


@dataclasses.dataclass(eq=False)
class Node:
    """An equation, which keeps its identity when its operands change.

    Attributes:
      rank: sorts the nodes into an order of execution.
      origin: the name of the jitted function that it came out of, if any.
    """

    eqn: JaxprEqn
    rank: tuple[int, ...]
    origin: str | None = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def result(self) -> Var:
        return self.eqn.outvars[0]


class Graph:
    """Plain `jit`s are opened when a walk reaches them, so that they hide nothing."""

    def __init__(self, jaxpr: Any, constants: Sequence[Any] = ()) -> None:
        self._jaxpr = jaxpr
        self.constants = dict(zip(jaxpr.constvars, constants, strict=False))
        self._outputs = list(jaxpr.outvars)
        self._output_counts = Counter(variables(self._outputs))
        self._nodes: set[Node] = set()
        self._producers: dict[Var, Node] = {}
        self._readers: dict[Var, dict[Node, None]] = defaultdict(dict)
        self._effectful: set[Node] = set()
        for index, eqn in enumerate(jaxpr.eqns):
            self._link(Node(eqn, (index,)))

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def nodes(self) -> list[Node]:
        return _in_order(self._nodes)

    def outputs(self) -> list[Atom]:
        return list(self._outputs)

    def jaxpr(self) -> Any:
        return self._jaxpr.replace(eqns=[node.eqn for node in self.nodes()], outvars=self._outputs)

    def readers(self, value: Var) -> list[Node]:
        while closed := next(filter(_is_plain_jit, self._readers[value]), None):
            self.open(closed)
        return _in_order(self._readers[value])

    def is_output(self, value: Var) -> bool:
        return self._output_counts[value] > 0

    def use_count(self, value: Var) -> int:
        operands = (atom for node in self.readers(value) for atom in node.eqn.invars)
        return sum(atom is value for atom in operands) + self._output_counts[value]

    def only_reader(self, value: Var) -> Node | None:
        """The node that makes the one use of a value."""
        is_private = self.use_count(value) == 1 and not self.is_output(value)
        return self.readers(value)[0] if is_private else None

    def producer(self, value: Atom) -> Node | None:
        while isinstance(value, Var) and (node := self._producers.get(value)):
            if not _is_plain_jit(node) or not _is_small_producer(node, value):
                return node
            self.open(node)
        return None

    def rank_of(self, value: Var) -> tuple[int, ...]:
        """That of its producer."""
        return self._producers[value].rank

    def open_all(self, is_wanted: Any) -> None:
        """Opens every plain `jit` whose equation `is_wanted`, at any depth."""
        pending = self.nodes()
        while pending:
            node = pending.pop()
            if _is_plain_jit(node) and is_wanted(node.eqn):
                pending += self.open(node)

    def open(self, node: Node) -> list[Node]:
        """Puts the body of a call in its place."""
        eqn = node.eqn
        body = _compat.body_of_call(eqn)
        scope = eqn.source_info.name_stack

        def located(inner: Any) -> Any:
            return inner.replace(name_stack=scope + inner.name_stack)

        nodes = self._splice([node], body, eqn.invars, eqn.outvars, located)
        for new in nodes:
            new.origin = node.origin or eqn.params.get("name")
        return nodes

    def can_merge(self, nodes: Sequence[Node]) -> bool:
        """Whether they can run as one, because none waits for anything that waits for another."""
        followers = set(self._followers(nodes))
        inputs = (value for node in nodes for value in variables(node.eqn.invars))
        return followers.isdisjoint(map(self._producers.get, inputs))

    def waits_for(self, values: Iterable[Atom], nodes: Sequence[Node]) -> bool:
        """Whether a value that exists before the last of some nodes needs one of them."""
        needing = {*nodes, *self._followers(nodes)}
        return not needing.isdisjoint(map(self._producers.get, variables(values)))

    def retrace(
        self, nodes: Sequence[Node], function: Any, inputs: Sequence[Atom], outputs: Sequence[Var]
    ) -> list[Node]:
        """`merge`, with whatever a function traces to in the context of the first node."""
        eqn = nodes[0].eqn
        with _compat.context_of(eqn):
            body = jax.make_jaxpr(function)(*map(type_of, inputs))
        return self._splice(nodes, body, inputs, outputs, lambda _: eqn.source_info)

    def insert_after(self, value: Var, function: Any, inputs: Sequence[Atom]) -> Var:
        """The one result of a function, computed right behind the producer of a value."""
        node = self._producers[value]
        with _compat.context_of(node.eqn):
            body = jax.make_jaxpr(function)(*map(type_of, inputs))
        result = Var(*body.out_avals)
        eqns, _ = _copy(body, inputs, [result], lambda _: node.eqn.source_info)
        self.merge([node], [node.eqn, *eqns])
        return result

    def _splice(
        self,
        nodes: Sequence[Node],
        body: Any,
        inputs: Sequence[Atom],
        outputs: Sequence[Var],
        located: Any,
    ) -> list[Node]:
        """`merge`, with a copy of a closed jaxpr that computes `outputs` from `inputs`.

        `located` gives each new equation its source information, from its own.
        """
        eqns, aliases = _copy(body, inputs, outputs, located)
        added = self.merge(nodes, eqns)
        for value, alias in aliases.items():
            self.redirect(value, alias)
        return added

    def merge(self, nodes: Sequence[Node], eqns: Sequence[JaxprEqn]) -> list[Node]:
        """Replaces nodes that `can_merge`.

        The equations go where the last stood, and whatever must follow one moves behind them.
        """
        end, delayed = max(node.rank for node in nodes), self._followers(nodes)
        for node in nodes:
            self._unlink(node)
        ranks = ((*end, index) for index in itertools.count())
        added = [Node(eqn, next(ranks)) for eqn in eqns]
        for node in added:
            self._link(node)
        for node in delayed:
            node.rank = next(ranks)
        return added

    def drop_unread(self, values: Iterable[Atom], may_drop: Any) -> None:
        """Removes the producers of values that have lost their last use, if they `may_drop`."""
        for value in variables(values):
            node = self._producers.get(value)
            if node and may_drop(node) and not self._readers[value] and not self.is_output(value):
                self._unlink(node)
                self.drop_unread(node.eqn.invars, may_drop)

    def update(self, node: Node, eqn: JaxprEqn) -> None:
        self._unlink(node)
        node.eqn = eqn
        self._link(node)

    def redirect(self, value: Var, new: Atom, readers: Sequence[Node] | None = None) -> None:
        """Makes some readers of a value, or else all its uses, take another."""

        def swapped(atoms: Sequence[Atom]) -> list[Atom]:
            return [new if atom is value else atom for atom in atoms]

        for node in list(self._readers[value] if readers is None else readers):
            self.update(node, node.eqn.replace(invars=swapped(node.eqn.invars)))
        if readers is None and self.is_output(value):
            self._outputs = swapped(self._outputs)
            self._output_counts = Counter(variables(self._outputs))

    def _followers(self, nodes: Sequence[Node]) -> list[Node]:
        """The other nodes before the last of these that wait for their data or effects."""
        end = max(node.rank for node in nodes)
        seen, pending = set(nodes), [node for node in nodes if node.rank < end]
        while pending:
            node = pending.pop()
            later = [reader for value in node.eqn.outvars for reader in self._readers[value]]
            if node in self._effectful:
                later += (other for other in self._effectful if other.rank > node.rank)
            for other in later:
                if other.rank < end and other not in seen:
                    seen.add(other)
                    pending.append(other)
        return _in_order(seen.difference(nodes))

    def _link(self, node: Node) -> None:
        self._nodes.add(node)
        self._producers.update(dict.fromkeys(node.eqn.outvars, node))
        for value in variables(node.eqn.invars):
            self._readers[value][node] = None
        if _compat.has_side_effects(node.eqn):
            self._effectful.add(node)

    def _unlink(self, node: Node) -> None:
        self._nodes.remove(node)
        self._effectful.discard(node)
        for value in node.eqn.outvars:
            self._producers.pop(value, None)
        for value in variables(node.eqn.invars):
            self._readers[value].pop(node, None)


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.rank)


def _is_plain_jit(node: Node) -> bool:
    return node.eqn.primitive is primitives.jit_p and _compat.is_plain_call(node.eqn)


def _is_small_producer(node: Node, value: Var) -> bool:
    """One that only hands an operand back is left shut, so that `value` keeps its producer."""
    body = _compat.body_of_call(node.eqn).jaxpr
    index = node.eqn.outvars.index(value)
    result = body.outvars[index]
    is_own = any(result in eqn.outvars for eqn in body.eqns[-_LARGEST_OPENED_PRODUCER:])
    is_first = not any(other is result for other in body.outvars[:index])
    return len(body.eqns) <= _LARGEST_OPENED_PRODUCER and is_own and is_first


def _copy(
    closed: Any, inputs: Sequence[Atom], outputs: Sequence[Var], located: Any
) -> tuple[list[JaxprEqn], dict[Var, Atom]]:
    """A jaxpr's equations on new variables, and the outputs that are just another value."""
    body = closed.jaxpr
    names: dict[Var, Atom] = dict(zip(body.invars, inputs, strict=True))
    for name, value in zip(body.constvars, closed.consts, strict=True):
        names[name] = Literal(value, name.aval)

    def read(atom: Atom) -> Atom:
        return names[atom] if isinstance(atom, Var) else atom

    aliases = {}
    for result, output in zip(body.outvars, outputs, strict=True):
        if isinstance(result, Var) and result not in names:
            names[result] = output
        else:
            aliases[output] = read(result)
    eqns = [
        eqn.replace(
            invars=list(map(read, eqn.invars)),
            outvars=[names.setdefault(value, Var(value.aval)) for value in eqn.outvars],
            source_info=located(eqn.source_info),
        )
        for eqn in body.eqns
    ]
    return eqns, aliases
