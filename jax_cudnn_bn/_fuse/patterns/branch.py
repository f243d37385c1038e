"""A scale or a select on y, with one value for all channels, moves into the call.

Stochastic depth has one before the add, and a Conformer has one before the activation.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.draft import Draft
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Context, Match
from jax_cudnn_bn._fuse.patterns import activation, add
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._fuse.views import Path


class Term(NamedTuple):
    kind: Literal["times", "over", "keep", "drop"]
    operand: Atom


@dataclasses.dataclass(frozen=True)
class Branch(Match):
    terms: tuple[Term, ...]


def find(draft: Draft, results: Sequence[Var], path: Path) -> Branch | None:
    """The scales and selects of a path's end, if an add or an activation follows them."""
    graph, value = draft.graph, path.end
    nodes: list[Node] = []
    terms: list[Term] = []
    while (node := graph.only_reader(value)) and (term := _term(graph, node, value, terms)):
        nodes.append(node)
        terms.append(term)
        value = node.result
    if not nodes or draft.needs((term.operand for term in terms), results):
        return None
    rest = matching.downstream(graph, value)
    leads_on = isinstance(add.find(draft, results, rest), Match) or activation.find(graph, rest)
    return Branch(path, tuple(nodes), tuple(terms)) if leads_on else None


def absorb(context: Context, unit: Unit) -> None:
    norm, problem, rank = unit.norm, unit.problem, len(unit.problem.shape)
    if norm.activation or norm.has_residual or problem.branch_shape or unit.is_left_to_xla:
        return
    branch = find(context.draft, [unit.y, *unit.results], matching.after(context.graph, unit))
    if branch is None or not context.is_free(*branch.nodes):
        return
    labels, spreads = (unit.tail + branch.path).labels, []
    for term in branch.terms:
        spread = matching.spread(context.graph, term.operand, len(labels)).moved(labels, rank)
        if spread is None or spread.varies_along.intersection(norm.channel_axes):
            unit.reason = "a scale or select follows that differs between channels"
            return
        spreads.append(spread)
    varying = set().union(*(spread.varies_along for spread in spreads))
    shape = tuple(size if axis in varying else 1 for axis, size in enumerate(problem.shape))

    def operand(dtype: Any, **steps: Callable[[jax.Array, jax.Array], jax.Array]) -> Operand:
        found = Operand((), lambda: jnp.ones(shape, dtype))
        for (kind, _), spread in zip(branch.terms, spreads, strict=True):
            if kind in steps:
                cast = dataclasses.replace(spread, dtypes=(*spread.dtypes, dtype))
                found = found.combined(steps[kind], Operand((spread.source,), cast.array))
        return found

    unit.operands["factor"] = operand(problem.stats_dtype, times=jnp.multiply, over=jnp.divide)
    unit.operands["keep"] = operand(bool, keep=jnp.logical_and, drop=lambda a, b: a & ~b)
    unit.problem = problem.replace(branch_shape=shape)
    unit.end_at(branch.path, branch.nodes)
    unit.return_like_y()
    unit.absorbed.append("scale")


def _term(graph: Graph, node: Node, value: Var, earlier: list[Term]) -> Term | None:
    primitive, operands = node.eqn.primitive, node.eqn.invars
    if len(node.eqn.outvars) != 1 or node.result.aval != type_of(value):
        return None
    if primitive is primitives.select_n_p and type_of(operands[0]).dtype == bool:
        condition, *cases = operands
        keeps = cases[-1] is value
        is_zero = matching.constant(graph, cases[0 if keeps else -1]) == 0
        return Term("keep" if keeps else "drop", condition) if is_zero else None
    if primitive is not primitives.mul_p and not (
        primitive is primitives.div_p and operands[0] is value
    ):
        return None
    other = matching.other_operand(node, value)
    # After a select, a factor that is not finite would turn the zeros into NaN.
    number = matching.constant(graph, other)
    if any(term.kind in ("keep", "drop") for term in earlier) and not (
        number and math.isfinite(number)
    ):
        return None
    return Term("times" if primitive is primitives.mul_p else "over", other)
