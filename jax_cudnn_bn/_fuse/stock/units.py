"""Describes each normalisation, and its statistics, as calls of our primitives."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import views
from jax_cudnn_bn._fuse.draft import Draft
from jax_cudnn_bn._fuse.findings import Finding
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of
from jax_cudnn_bn._fuse.scope import Scope
from jax_cudnn_bn._fuse.stock import kinds, normalisation, per_example
from jax_cudnn_bn._fuse.stock.elements import Element
from jax_cudnn_bn._fuse.stock.normalisation import ROOTS, Normalisation
from jax_cudnn_bn._fuse.stock.polynomial import Polynomial
from jax_cudnn_bn._fuse.stock.statistics import Sample, Statistics
from jax_cudnn_bn._fuse.unit import Measurement, Operand, Result, Unit, bind, unit_at
from jax_cudnn_bn._fuse.views import Move, Path
from jax_cudnn_bn._ops.call import Call, Kind, Norm, Surroundings
from jax_cudnn_bn._ops.operands import Arrays, only
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives import placement, stages

_OTHER_STATISTICS = "its statistics are not simply the mean and biased variance of its input"
_SHARED_INPUT = (
    "several sets of parameters share its input, whose statistics XLA computes just once"
)
_MASKED = "only a batch norm is taken with a mask"
REASONS_TO_LEAVE = (_OTHER_STATISTICS, _SHARED_INPUT, _MASKED)
_WEIGHTED = "XLA computes its weighted statistics"


def find_norms(graph: Graph, scope: Scope) -> tuple[list[Node], list[Finding]]:
    """The definitions that take the place of norms, and the norms that must stay."""
    found, definitions, left = Draft(graph), [], []
    for root in graph.nodes:
        # A gradient reads a norm's intermediate values, so XLA would compute them all the same.
        if root.eqn.primitive in ROOTS and not _compat.is_differentiated(root.eqn):
            for outcome in _at_root(found, root, scope):
                if isinstance(outcome, Finding):
                    left.append(outcome)
                else:
                    found.add(outcome)
                    definitions.append(outcome)
    return definitions, left


def norm_at(graph: Graph, node: Node, scope: Scope) -> tuple[Kind, tuple[int, ...]] | None:
    """The kind and shape of the norm whose root it is, even in a differentiated program."""
    if node.eqn.primitive in ROOTS:
        for outcome in _at_root(Draft(graph), node, scope):
            if isinstance(outcome, Finding):
                return outcome.entry.kind, outcome.entry.shape
            if unit := unit_at(outcome):
                return unit.norm.kind, unit.problem.shape
    return None


def _per_example(
    found: Draft, root: Node, matches: Iterable[Normalisation], scope: Scope
) -> Node | Finding | None:
    """Whatever else reads such a norm's statistics keeps their code."""
    left = None
    for match in matches:
        norm = _Norm(found.graph, match, scope, **per_example.fields(match) or {})
        statistics = Statistics(found.graph, match)
        sample = statistics.sample()
        if not sample or sample.mask or not statistics.normalises_by(match, sample):
            is_masked = statistics.is_masked or statistics.is_weighted
            left = left or norm.left(root, _MASKED if is_masked else _OTHER_STATISTICS)
        elif _varies_like_x(match):
            node = norm.by_own(sample, {})
            if not found.needs(node.eqn.invars, node.eqn.outvars):
                return node
    return left


def _at_root(found: Draft, root: Node, scope: Scope) -> Iterable[Node | Finding]:
    graph = found.graph
    takes_others = "group norm" not in scope.disabled
    groups = per_example.group_norms(graph, root) if takes_others else ()
    if isinstance(left := _per_example(found, root, groups, scope), Node):
        yield left
        return
    for matches in normalisation.candidates(graph, root):
        matches = [match for match in matches if not match.shares_x] or matches
        longest = matches[0]
        if not longest.channel_axes:
            continue
        is_frozen, shape = kinds.is_frozen(graph, longest), type_of(longest.y).shape
        if is_frozen and not longest.shares_x:
            yield _Norm(graph, longest, scope).by_given(frozen=True)
            return
        statistics = Statistics(graph, longest)
        sample = statistics.sample()
        if not (is_frozen or kinds.is_training(graph, longest, statistics, sample)):
            if (
                takes_others
                and not left
                and sample
                and per_example.is_instance_norm(graph, longest)
            ):
                alike = [match for match in matches if per_example.fields(match)]
                if outcome := _per_example(found, root, alike, scope):
                    yield outcome
                    return
            continue
        if longest.shares_x:
            left = left or Finding.left(root.eqn, "batch", shape, _SHARED_INPUT)
            continue
        if sample is None and statistics.is_weighted:
            # The kernels' masks hold only 0 and 1, and a float's values are not known yet.
            yield _Norm(graph, longest, scope).by_given(notes=[_WEIGHTED])
            return
        if sample is None:
            left = left or Finding.left(root.eqn, "batch", shape, _OTHER_STATISTICS)
            continue
        # Under a mask our training call would hide a NaN that the original passes on.
        for match in matches if sample.mask is None else ():
            if statistics.normalises_by(match, sample) and _varies_like_x(match):
                norm = _Norm(graph, match, scope)
                node = norm.by_own(sample, norm.results(statistics, sample))
                if not found.needs(node.eqn.invars, node.eqn.outvars):
                    yield node
                    return
        measurement = _Norm(graph, longest, scope).measurement(statistics, sample)
        moments = measurement.definition()
        is_measured = not found.needs(moments.eqn.invars, moments.eqn.outvars)
        if is_measured:
            yield moments
        if rest := normalisation.in_terms_of(graph, root, longest, set(moments.eqn.outvars)):
            yield _Norm(graph, rest, scope).by_given(
                measurement=measurement if is_measured else None
            )
        return
    if left:
        yield left


def _varies_like_x(found: Normalisation) -> bool:
    """One call would type the statistics as varying wherever a parameter does."""
    elements = (found.x, *found.scale.symbols, *found.bias.symbols)
    x_varies, *others = (_compat.varying_axes(element.value.aval) for element in elements)
    return all(axes <= x_varies for axes in others)


class _Norm:
    def __init__(self, graph: Graph, found: Normalisation, scope: Scope, **fields: Any) -> None:
        reader = graph.only_reader(found.y)
        self._found, self._y = found, reader.result if reader and views.is_cast(reader) else found.y
        y = type_of(self._y)
        self._x = y.update(dtype=type_of(found.x.value).dtype)
        norm = Norm(found.channel_axes, y.dtype, found.epsilon, is_stock=True)
        surroundings = Surroundings("unknown", scope.convolutions_beside(self._y))
        call = Call(norm, scope.settings, surroundings).with_norm(**fields)
        self._problem = Problem.of(call.with_settings(forward_mode=True), {"x": self._x})

    def left(self, root: Node, reason: str) -> Finding:
        return Finding.left(root.eqn, self._problem.norm.kind, self._problem.shape, reason)

    def by_own(self, sample: Sample, results: dict[Var, Result]) -> Node:
        problem = self._problem.with_norm(replicas=sample.replicas)
        return self._unit(stages.training, problem, results).definition()

    def by_given(self, frozen: bool = False, **fields: Any) -> Node:
        problem = self._problem.with_norm(frozen=frozen)
        unit = self._unit(stages.inference, problem, {}, "mean", "var")
        return dataclasses.replace(unit, **fields).definition()

    def measurement(self, statistics: Statistics, sample: Sample) -> Measurement:
        problem = self._problem.with_norm(replicas=sample.replicas).bare(self._problem.dtype)
        operands = {
            name: Operand((element.value,), functools.partial(element.gather, rank=self._x.ndim))
            for name, element in only(
                {"x": self._found.x, "mask": sample.mask}, "x", "mask"
            ).items()
        }
        if sample.mask:
            sizes = {axis.position: axis.size for axis in sample.mask.axes}
            problem = problem.replace(
                mask_shape=tuple(sizes.get(a, 1) for a in range(self._x.ndim))
            )

        def run(arrays: Arrays, call: Call) -> Arrays:
            found = self._run(stages.OF_STAGE["moments"], arrays, call)
            if "mask" not in arrays:
                return found
            # The original divides 0 by 0 where the mask leaves nothing.
            spoilt = found["count"] / found["count"]
            return {name: found[name] * spoilt for name in ("mean", "var")}

        results = self.results(statistics, sample)
        return Measurement(self._found.last.eqn, problem, operands, results, run)

    def _unit(
        self,
        primitive: stages.StagePrimitive,
        problem: Problem,
        results: dict[Var, Result],
        *more: str,
    ) -> Unit:
        found, head = self._found, self._head()
        gather = functools.partial(found.x.gather, rank=self._x.ndim)
        operands = {"x": Operand((found.x.value,), head.follow if head else gather)}
        operands |= {name: self._vector(getattr(found, name)) for name in ("scale", "bias", *more)}
        run, tail = functools.partial(self._run, primitive), Path.at(self._y)
        return Unit(found.last.eqn, primitive, problem, operands, head, tail, results, run)

    def _run(self, primitive: stages.StagePrimitive, arrays: Arrays, call: Call) -> Arrays:
        return bind(primitive, arrays | {"x": placement.sharded_like(arrays["x"], self._x)}, call)

    def _head(self) -> Path | None:
        value, positions = self._found.x.value, self._found.x.positions
        if not isinstance(value, Var) or self._found.x.size != type_of(value).size:
            return None
        return Path(
            value, value, (Move(value.aval, self._x, views.inverted(positions, self._x.ndim)),)
        )

    def _vector(self, operand: Element | Polynomial) -> Operand:
        polynomial = operand if isinstance(operand, Polynomial) else Polynomial.symbol(operand)
        problem, elements = self._problem, polynomial.symbols
        dtype = problem.stats_dtype

        def make(*values: jax.Array) -> jax.Array:
            pairs = zip(elements, values, strict=True)
            vectors = {e: e.vector(v, problem.stats_axes).astype(dtype) for e, v in pairs}
            terms = []
            for monomial, coefficient in polynomial.terms.items():
                factors = [vectors[e] if n == 1 else vectors[e] ** n for e, n in monomial.items()]
                factors += [coefficient] * (coefficient != 1 or not factors)
                terms.append(functools.reduce(jnp.multiply, factors))
            total = functools.reduce(jnp.add, terms) if terms else 0
            return placement.per_channel(total, problem, self._x)

        return Operand(tuple(element.value for element in elements), make)

    def results(self, statistics: Statistics, sample: Sample) -> dict[Var, Result]:
        axes = self._problem.stats_axes
        return {
            element.value: Result(name, functools.partial(element.from_vector, axes=axes))  # type: ignore[misc]
            for name in ("mean", "var")
            for element in statistics.values(name, sample)
        }
