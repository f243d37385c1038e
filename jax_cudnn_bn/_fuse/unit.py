"""One norm, and the call that will take its place."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import draft
from jax_cudnn_bn._fuse.graph import Atom, Node, type_of
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._kernels import route
from jax_cudnn_bn._ops.call import Call, Replicas
from jax_cudnn_bn._ops.operands import STATS, Arrays, only, result_names, without
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives import frozen, placement, stages

Run = Callable[[Arrays, Call], Arrays]


def _unchanged(array: jax.Array) -> jax.Array:
    return array


class Operand(NamedTuple):
    """`make` gets the arrays of the `sources`."""

    sources: tuple[Atom, ...]
    make: Callable[..., jax.Array] = _unchanged

    def combined(self, function: Callable[..., jax.Array], other: "Operand") -> "Operand":
        def make(*arrays: jax.Array) -> jax.Array:
            own = len(self.sources)
            return function(self.make(*arrays[:own]), other.make(*arrays[own:]))

        return Operand(self.sources + other.sources, make)


class Result(NamedTuple):
    """`make` gets the call's result of this name, and then the arrays of the `sources`."""

    name: str
    make: Callable[..., jax.Array] = _unchanged
    sources: tuple[Atom, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Measurement:
    """The call for a batch's statistics, where other code stands between them and the norm."""

    place: JaxprEqn
    problem: Problem
    operands: dict[str, Operand]
    results: dict[Var, Result]
    run: Run

    def definition(self) -> Node:
        return _definition(self, self.results, measurement=self)


@dataclasses.dataclass(eq=False)
class Unit:
    """Patterns change this description, never the graph.

    Attributes:
      place: the equation in whose context the call runs, and at which the report points.
      head: from a value to the call's x, unless x is only a part of one.
      tail: from the call's y to the value that it now defines.
      results: the other values that it defines.
      run: computes them. A pattern may wrap it.
      measurement: where its given statistics come from, if from its own x.
      twin: a second y, for all its readers but the first.
      carriers: the calls of layers near it that have no entry in the report, or that do its work.
      is_carried: whether one of those does all its work.
      is_declined: whether its own code stays, since no kernel would run it in one pass.
      taken: the nodes whose work it now does.
      beside: other definitions that come with it.
      before, absorbed: what moved into the call, from before the norm and from after it.
      source_names: how many of `before`, from the first, name the call's source.
      reason: why no more moved from after it.
      notes: what became of the layers around it.
    """

    place: JaxprEqn
    primitive: stages.StagePrimitive
    problem: Problem
    operands: dict[str, Operand]
    head: Path | None
    tail: Path
    results: dict[Var, Result]
    run: Run
    measurement: Measurement | None = None
    twin: Var | None = None
    carriers: list["Unit"] = dataclasses.field(default_factory=list)
    is_carried: bool = False
    is_declined: bool = False
    taken: list[Node] = dataclasses.field(default_factory=list)
    beside: list[Node] = dataclasses.field(default_factory=list)
    before: list[str] = dataclasses.field(default_factory=list)
    absorbed: list[str] = dataclasses.field(default_factory=list)
    source_names: int = 0
    reason: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Unit":
        """For a call of one of our own functions."""
        primitive: Any = eqn.primitive
        atoms, call = dict(zip(eqn.params["operands"], eqn.invars, strict=True)), eqn.params["call"]
        problem = Problem.of(call, {name: type_of(atom) for name, atom in atoms.items()})
        operands = {name: Operand((atom,)) for name, atom in atoms.items()}
        head = Path.at(atoms["x"]) if isinstance(atoms["x"], Var) else None
        y, *others = zip(eqn.outvars, map(Result, result_names(primitive.stage, call)), strict=True)
        run = functools.partial(bind, primitive)
        return cls(eqn, primitive, problem, operands, head, Path.at(y[0]), dict(others), run)

    def copy(self) -> "Unit":
        parts = {
            name: part.copy() for name, part in vars(self).items() if isinstance(part, dict | list)
        }
        return dataclasses.replace(self, **parts)  # type: ignore[arg-type]

    def declined(self, reason: str) -> "Unit":
        return dataclasses.replace(self.copy(), is_declined=True, reason=reason)

    @property
    def y(self) -> Var:
        return self.tail.end

    @property
    def norm(self) -> Any:
        return self.problem.norm

    @property
    def is_training(self) -> bool:
        return self.primitive is stages.training

    @property
    def is_left_to_xla(self) -> bool:
        return route.is_left_to_xla(self.problem)

    @property
    def runs_as_written(self) -> bool:
        """Another library's norm does if it is declined, or is frozen and has taken nothing."""
        is_alone = self.is_left_to_xla and not (self.taken or self.is_carried)
        return self.norm.is_stock and (is_alone or self.is_declined)

    @property
    def definitions(self) -> list[Node]:
        is_called = not (self.runs_as_written or self.is_carried)
        return [*self.beside, self.definition()] if is_called else self.beside

    def set_norm(self, **changes: Any) -> None:
        self.problem = self.problem.with_norm(**changes)

    def start_at(self, head: Path, nodes: Iterable[Node]) -> None:
        """Takes x from further back. `head` leads from there to the call."""
        self.head, self.operands["x"] = head, Operand((head.start,), head.follow)
        self.taken += [*head.nodes, *nodes]

    def end_at(self, path: Path, nodes: Iterable[Node]) -> None:
        """Takes in some nodes that follow y by a path. The last defines the new y."""
        *_, last = nodes = [*path.nodes, *nodes]
        self.tail = self.tail + path + Path.at(last.result)
        self.taken += nodes
        self.problem = self.problem.with_surroundings(reader="memory")

    def take_source(self, problem: Problem, *names: str) -> None:
        self.problem, self.source_names = problem, len(names)
        self.before[:0] = names

    def statistics(self, channels: int) -> dict[str, Var]:
        """New values for the statistics of so many channels, which span the unit's replicas."""
        y, replicas = type_of(self.y), self.norm.replicas
        sharding = y.sharding.update(spec=jax.P(None))
        aval = jax.core.ShapedArray((channels,), np.dtype(np.float32), sharding=sharding)
        shared = () if replicas.groups else replicas.names
        aval = _compat.with_varying_axes(aval, _compat.varying_axes(y).difference(shared))
        return {name: Var(aval) for name in STATS}

    def take_statistics(self, given: dict[str, Operand]) -> None:
        """A training norm is left to apply those that other calls find."""
        self.primitive, self.run = stages.inference, _by_given_statistics
        self.operands |= given
        if not self.problem.measures:  # Or they still say what y's moments span.
            self.set_norm(replicas=Replicas())

    def return_like_y(self) -> None:
        """The kernels do best on x and y of one type, so a cast down from it stays outside."""
        own, final = self.norm.dtype, type_of(self.y).dtype
        if own != self.problem.dtype or final.itemsize >= own.itemsize:
            self.set_norm(dtype=final)

    def definition(self) -> Node:
        return _definition(self, {self.y: Result("y", self.tail.follow)} | self.results, unit=self)


def _definition(owner: Unit | Measurement, results: dict[Var, Result], **notes: Any) -> Node:
    operands, call, run = dict(owner.operands), owner.problem.call, owner.run
    parts: list[Operand | Result] = [*operands.values(), *results.values()]
    inputs = [atom for part in parts for atom in part.sources]

    def compute(*values: jax.Array) -> list[jax.Array]:
        given = iter(values)
        arrays = {n: o.make(*(next(given) for _ in o.sources)) for n, o in operands.items()}
        found = run(arrays, call)
        return [r.make(found[r.name], *(next(given) for _ in r.sources)) for r in results.values()]

    return draft.definition(owner.place, inputs, list(results), compute, **notes)


def bind(primitive: stages.StagePrimitive, arrays: Arrays, call: Call) -> Arrays:
    arrays = placement.placed_like_x(arrays, call)
    is_plain = call.norm.frozen and route.is_left_to_xla(Problem.of(call, arrays))
    return frozen.formula(arrays, call) if is_plain else primitive(arrays, call)


def _by_given_statistics(arrays: Arrays, call: Call) -> Arrays:
    return bind(stages.inference, without(arrays, "count"), call) | only(arrays, *STATS)


def unit_at(node: Node) -> Unit | None:
    return node.eqn.params.get("unit")
