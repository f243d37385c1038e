"""Puts our primitives in the place of one normalisation and of its statistics."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import views
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.stock.elements import Element
from jax_cudnn_bn._fuse.stock.normalisation import Normalisation
from jax_cudnn_bn._fuse.stock.polynomial import Polynomial
from jax_cudnn_bn._fuse.stock.statistics import Sample, Statistics
from jax_cudnn_bn._fuse.unit import is_norm
from jax_cudnn_bn._primitives import norm, placement
from jax_cudnn_bn._primitives.frozen import is_left_to_xla
from jax_cudnn_bn._spec.call import Call, Neighbours, Norm
from jax_cudnn_bn._spec.operands import Arrays, only
from jax_cudnn_bn._spec.problem import Problem
from jax_cudnn_bn.config import Settings

Operands = dict[str, Element | Polynomial]


class Substitution:
    """The code that is replaced stays for as long as anything else reads it."""

    def __init__(self, graph: Graph, found: Normalisation, settings: Settings) -> None:
        self._graph, self._found = graph, found
        reader = graph.only_reader(found.y)
        is_rounded = reader is not None and views.is_cast(reader)
        self._y = Element.each(reader.result if reader and is_rounded else found.y)
        y = type_of(self._y.value)
        described = Norm(found.channel_axes, y.dtype, found.epsilon, is_stock=True)
        self._call = Call(described, settings, Neighbours("unknown", convolutions=True))
        self._call = self._call.with_settings(forward_mode=True)
        self._problem = Problem.of(self._call, {"x": y.update(dtype=type_of(found.x.value).dtype)})

    @property
    def is_left_to_xla(self) -> bool:
        """If its statistics are frozen."""
        return is_left_to_xla(self._problem.with_norm(frozen=True))

    def train(self, statistics: Statistics, sample: Sample) -> bool:
        """One call, unless the scale or the bias depends on the statistics."""
        found, call = self._found, self._call.with_norm(replicas=sample.replicas)
        # One call would type the statistics as varying wherever a parameter does.
        parameters = (*found.scale.symbols, *found.bias.symbols)
        x_varies, *others = (_compat.varying_axes(e.value.aval) for e in (found.x, *parameters))
        if not all(axes <= x_varies for axes in others):
            return False
        operands: Operands = {"x": found.x, "scale": found.scale, "bias": found.bias}
        results = {self._y: "y"} | _statistics(statistics, sample)
        return self._replace(norm.training, call, operands, results)

    def measure(self, statistics: Statistics, sample: Sample) -> None:
        def moments(arrays: Arrays, call: Call) -> Arrays:
            results = norm.moments(arrays, call)
            if sample.mask is None:
                return results
            # The original divides 0 by 0 where the mask leaves nothing.
            spoilt = jnp.where(results["count"] > 0, 1, jnp.nan).astype(results["mean"].dtype)
            return {name: results[name] * spoilt for name in ("mean", "var")}

        call = self._call.with_norm(replicas=sample.replicas).bare(self._problem.dtype)
        operands: Operands = only({"x": self._found.x, "mask": sample.mask}, "x", "mask")
        self._replace(moments, call, operands, _statistics(statistics, sample))

    def normalise(self, frozen: bool) -> None:
        names = "x", "scale", "bias", "mean", "var"
        operands = {name: getattr(self._found, name) for name in names}
        self._replace(norm.inference, self._call.with_norm(frozen=frozen), operands, {self._y: "y"})

    def _replace(
        self,
        operation: Callable[[Arrays, Call], Arrays],
        call: Call,
        operands: Operands,
        results: dict[Element, str],
    ) -> bool:
        graph = self._graph
        leaves = [e for v in operands.values() for e in getattr(v, "symbols", [v])]
        inputs: list[Atom] = [element.value for element in leaves]
        outputs: list[Any] = [element.value for element in results]
        nodes: list[Any] = list(map(graph.producer, outputs))
        if graph.waits_for(inputs, nodes):
            return False

        def function(*values: jax.Array) -> list[jax.Array]:
            given = dict(zip(leaves, values, strict=True))
            arrays = {name: self._operand(name, value, given) for name, value in operands.items()}
            built = operation(placement.placed_like_x(arrays, call), call)
            return [self._result(built[name], name, element) for element, name in results.items()]

        unread = [atom for node in nodes for atom in node.eqn.invars]
        graph.retrace(nodes, function, inputs, outputs)
        graph.drop_unread([*unread, *(v for v in outputs if v is not self._y.value)], _is_pure)
        return True

    def _operand(self, name: str, operand: Any, given: dict[Element, jax.Array]) -> jax.Array:
        problem, rank = self._problem, len(self._problem.shape)
        if name in ("x", "mask"):
            array = operand.gather(given[operand], rank)
            return placement.sharded_like(array, self._y.value.aval) if name == "x" else array
        polynomial = operand if isinstance(operand, Polynomial) else Polynomial.symbol(operand)
        terms = []
        for monomial, coefficient in polynomial.terms.items():
            term = jnp.full(problem.stats_shape, coefficient, problem.stats_dtype)
            for element, exponent in monomial.items():
                factor = element.gather(given[element], rank).squeeze(problem.reduced_axes)
                factor = lax.integer_pow(factor.astype(term.dtype), abs(exponent))
                term = term * factor if exponent > 0 else term / factor
            terms.append(term)
        return (
            sum(terms[1:], terms[0])
            if terms
            else jnp.zeros(problem.stats_shape, problem.stats_dtype)
        )

    def _result(self, array: jax.Array, name: str, element: Element) -> jax.Array:
        aval = type_of(element.value)
        if name != "y":
            array = element.scatter(lax.expand_dims(array, self._problem.reduced_axes))
        array = placement.sharded_like(array.astype(aval.dtype), aval)
        return _compat.varying_as(array, aval)


def _statistics(statistics: Statistics, sample: Sample) -> dict[Element, str]:
    return {
        element: name for name in ("mean", "var") for element in statistics.values(name, sample)
    }


def _is_pure(node: Node) -> bool:
    return (
        len(node.eqn.outvars) == 1
        and not _compat.has_side_effects(node.eqn)
        and not is_norm(node.eqn)
    )
