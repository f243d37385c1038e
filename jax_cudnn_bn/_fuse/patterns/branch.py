"""A scale or a select on y, with one value for all channels, moves into the call.

Stochastic depth has one before the add, and a Conformer has one before the activation.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Match
from jax_cudnn_bn._fuse.patterns import activation, add
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._spec.call import Call
from jax_cudnn_bn._spec.operands import Arrays


class Term(NamedTuple):
    kind: Literal["times", "over", "keep", "drop"]
    operand: Atom


@dataclasses.dataclass(frozen=True)
class Branch(Match):
    terms: tuple[Term, ...]


def find(graph: Graph, first: Node, value: Var) -> Branch | None:
    """The scales and selects of a value, if an add or an activation follows them."""
    path = matching.downstream(graph, value)
    nodes: list[Node] = []
    terms: list[Term] = []
    value = path.end
    while (node := graph.only_reader(value)) and (term := _term(graph, node, value, terms)):
        nodes.append(node)
        terms.append(term)
        value = node.result
    if not nodes or not graph.can_merge([first, *path.nodes, *nodes]):
        return None
    leads_on = isinstance(add.find(graph, nodes[-1], value), Match) or activation.find(graph, value)
    return Branch(path, tuple(nodes), tuple(terms)) if leads_on else None


def absorb(unit: Unit) -> None:
    norm, problem = unit.call.norm, unit.problem
    if norm.activation or norm.has_residual or "factor" in unit.operands:
        return
    branch = find(unit.graph, unit.node, unit.y)
    if branch is None:
        return
    labels, spreads = branch.path.labels, {}
    for index, term in enumerate(branch.terms):
        spread = matching.spread(unit.graph, term.operand, len(labels))
        moved = spread.moved(labels, len(problem.shape))
        if moved is None or moved.varies_along.intersection(norm.channel_axes):
            unit.reason = "a scale or select follows that differs between channels"
            return
        spreads[f"term {index}"] = moved

    def extend(arrays: Arrays, call: Call) -> tuple[Arrays, Call]:
        unit_shape = (1,) * len(problem.shape)
        factor, keep = jnp.ones(unit_shape, problem.stats_dtype), jnp.ones(unit_shape, bool)
        for (name, spread), (kind, _) in zip(spreads.items(), branch.terms, strict=True):
            operand = spread.array(arrays.pop(name))
            if kind in ("keep", "drop"):
                keep &= operand if kind == "keep" else ~operand
            else:
                operand = operand.astype(factor.dtype)
                factor = factor * operand if kind == "times" else factor / operand
        factor, keep = jnp.broadcast_arrays(factor, keep)
        return arrays | {"factor": factor, "keep": keep}, call

    unit.absorb(branch, extend, {name: spread.source for name, spread in spreads.items()})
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
