"""Works out which per-channel values are x's mean and biased variance."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of, variables
from jax_cudnn_bn._fuse.stock import elements
from jax_cudnn_bn._fuse.stock.algebra import Algebra
from jax_cudnn_bn._fuse.stock.elements import Axis, Element
from jax_cudnn_bn._fuse.stock.normalisation import Normalisation
from jax_cudnn_bn._fuse.stock.polynomial import Monomial, Polynomial
from jax_cudnn_bn._ops.call import Replicas

SUMS = ("reduce_sum", "psum", "psum_invariant")
_COMPARISONS = {name: getattr(operator, name) for name in ("gt", "ge", "lt", "le", "eq", "ne")}
# What statistics pass through on their way into running averages and corrections.
_ELEMENTWISE = {
    *("convert_element_type", "stop_gradient", "select_n", "max", "min", "clamp"),
    *("sqrt", "rsqrt", "pow", "abs", "exp", "log"),
}
Name = Literal["mean", "var"]


@dataclasses.dataclass(frozen=True)
class Sample:
    """The values of each channel that statistics are taken over."""

    mask: Element | None = None
    replicas: Replicas = dataclasses.field(default_factory=Replicas)


@dataclasses.dataclass(frozen=True)
class _Moment:
    """The mean of a power of x."""

    power: int
    sample: Sample


@dataclasses.dataclass(frozen=True)
class _Bit:
    """A mask's element as 0 or 1. Unlike a factor, one that `selects` hides a NaN."""

    mask: Element
    selects: bool

    @property
    def axes(self) -> frozenset[Axis]:
        return self.mask.axes


@dataclasses.dataclass(frozen=True)
class _Count:
    """How many of a channel's values a mask keeps. Its index is None on the summed axes."""

    mask: Element


@dataclasses.dataclass(frozen=True)
class _PartialSum:
    factors: Monomial
    summed: frozenset[Axis]

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(factor.axes for factor in self.factors)) - self.summed


class Statistics(Algebra):
    """Reads the per-channel values around a normalisation as polynomials in x's moments.

    Attributes:
      spans_examples: whether x is summed over a leading or a named axis.
      is_weighted: whether x's squares are summed over each channel, times something else.
      is_masked: whether a mask takes part.
    """

    def __init__(self, graph: Graph, found: Normalisation) -> None:
        super().__init__(graph, found.x)
        self.spans_examples = self.is_weighted = self.is_masked = False
        self._found = found
        self._rows = math.prod(axis.size for axis in found.x.axes - found.channels)
        # A reciprocal of the count has been rounded.
        is_double = type_of(self.x.value).dtype == np.float64
        self._tolerance = 4 * float(np.finfo(np.float64 if is_double else np.float32).eps)
        for element in (found.var, *found.parts):
            self.of(element)

    def sample(self) -> Sample | None:
        """The one whose mean and variance are both computed, if any is."""
        variances = filter(None, (self._sample_of(p, "var") for p in self.known.values()))
        return next((sample for sample in variances if any(self.values("mean", sample))), None)

    def normalises_by(self, found: Normalisation, sample: Sample) -> bool:
        """Whether it takes exactly the sample's mean and variance."""
        ((monomial, coefficient),) = found.mean.terms.items()
        mean = Polynomial.constant(coefficient)
        for element, exponent in monomial.items():
            mean *= self.of(element).power(exponent) or Polynomial.symbol(element)
        return self._sample_of(mean, "mean") == self._sample_of(self.of(found.var), "var") == sample

    def values(self, name: Name, sample: Sample) -> Iterator[Element]:
        """The arrays that hold a statistic, once for each channel, and nothing else."""
        channels = self._found.channels
        for element, polynomial in self.known.items():
            is_whole = element.axes == channels and type_of(element.value).size == element.size
            if is_whole and self._sample_of(polynomial, name) == sample:
                yield element

    def _sample_of(self, polynomial: Polynomial, name: Name) -> Sample | None:
        moment = next((s for s in polynomial.symbols if isinstance(s, _Moment)), None)
        if moment is None:
            return None
        mean, squares = (Polynomial.symbol(_Moment(power, moment.sample)) for power in (1, 2))
        wanted = mean if name == "mean" else squares - mean * mean
        return moment.sample if polynomial.is_close(wanted, self._tolerance) else None

    def expand(self, node: Node, element: Element) -> Polynomial | None:
        if node.name in SUMS:
            return self._sum(node, element) if len(node.eqn.outvars) == 1 else None
        if (found := super().expand(node, element)) is not None:
            return found
        if node.name not in _ELEMENTWISE and node.name not in _COMPARISONS:
            return None
        operands = self.operands(node, element)
        numbers = [operand.number for operand in operands]
        if node.name in _COMPARISONS and None not in numbers:
            return Polynomial.constant(_COMPARISONS[node.name](*numbers))
        if node.name == "max" and 0 in numbers:
            other = operands[1 - numbers.index(0)]
            return other if self._sample_of(other, "var") else None
        if node.name == "select_n" and numbers[0] is not None:
            return operands[1 + int(numbers[0])]
        source = Element.at(node.eqn.invars[0], element.index)
        dtype = type_of(source.value).dtype
        if node.name == "select_n" and dtype == np.bool_ and numbers[1] == 0:
            return operands[2] * self._bit(source, selects=True)
        if node.name == "convert_element_type" and dtype == np.bool_:
            return self._bit(source, selects=False)
        if node.name == "convert_element_type" and jnp.issubdtype(dtype, jnp.integer):
            is_count = all(isinstance(s, _Bit | _Count) for s in operands[0].symbols)
            return operands[0] if is_count and type_of(element.value).dtype.itemsize >= 4 else None
        return None

    def _bit(self, mask: Element, selects: bool) -> Polynomial:
        self.is_masked = True
        return Polynomial.symbol(_Bit(_first_of(self.graph, mask), selects))

    def _sum(self, node: Node, element: Element) -> Polynomial | None:
        (operand,), axes = node.eqn.invars, node.eqn.params["axes"]
        positions = [int(axis) for axis in axes if isinstance(axis, int | np.integer)]
        shape, kept = type_of(operand).shape, iter(element.index)
        if not all(isinstance(size, int) for size in shape):
            return None
        index = [Axis(a, n, node) if a in positions else next(kept) for a, n in enumerate(shape)]
        summand = Element.at(operand, index)
        polynomial = self.of(summand)
        if any(map(self._is_of_x, polynomial.symbols)):
            self.spans_examples |= node.name != "reduce_sum" or 0 in positions

        summed = frozenset(axis for axis in summand.axes if axis.sum is node)
        names = tuple(axis for axis in axes if not isinstance(axis, int | np.integer))
        copies = 1
        if node.name == "psum_invariant":  # Types then show along which axes x is only repeated.
            varying = _compat.varying_axes(self.x.value.aval)
            copies = math.prod(lax.axis_size(name) for name in names if name not in varying)
            names = tuple(name for name in names if name in varying)
            if copies > 1 and not all(map(_is_unmasked_moment, polynomial.symbols)):
                return None
        replicas = Replicas(names, node.eqn.params.get("axis_index_groups"))
        total = Polynomial.constant(0)
        for monomial, coefficient in polynomial.terms.items():
            term = self._sum_of_product(monomial, summed)
            term = _over_replicas(term, replicas) if term and names else term
            if term is None:
                return None
            total += term * Polynomial.constant(coefficient * copies)
        return total

    def _is_of_x(self, symbol: Any) -> bool:
        is_x = isinstance(symbol, Element) and symbol.value is self.x.value
        return is_x or isinstance(symbol, _Moment | _PartialSum)

    def _sum_of_product(self, monomial: Monomial, summed: frozenset[Axis]) -> Polynomial | None:
        def varies(symbol: Any) -> bool:
            axes: frozenset[Axis] = getattr(symbol, "axes", frozenset())
            # With one value per channel, x is its own sum.
            return bool(axes & summed) or (self._rows == 1 and isinstance(symbol, Element))

        inside = Monomial(pair for pair in monomial.items() if varies(pair[0]))
        outside = Polynomial({monomial.without(*inside): 1.0})
        if not inside:
            return outside * Polynomial.constant(math.prod(axis.size for axis in summed))
        partials = [symbol for symbol in inside if isinstance(symbol, _PartialSum)]
        if sum(abs(inside[partial]) for partial in partials) > 1 or min(inside.values()) < 0:
            return None
        for partial in partials:
            inside, summed = inside.without(partial) * partial.factors, summed | partial.summed
        partial = _PartialSum(inside, summed)
        if any(axis.sum for axis in partial.axes):
            return outside * Polynomial.symbol(partial)
        whole = self._whole_sum(partial)
        return whole and outside * whole

    def _whole_sum(self, total: _PartialSum) -> Polynomial | None:
        """A count times a moment, if it sums a power of x, perhaps under a mask."""
        bits = [symbol for symbol in total.factors if isinstance(symbol, _Bit)]
        others = total.factors.without(*bits)
        share = math.prod(axis.size for axis in total.summed) / self._rows
        is_squared = any(self._is_of_x(s) and power == 2 for s, power in others.items())
        multiplies = len(others) > 1 or not all(bit.selects for bit in bits)
        self.is_weighted |= is_squared and multiplies and share == 1
        if len(bits) > 1 or len(others) > 1:
            return None
        count = _count(bits[0].mask) if bits else Polynomial.constant(self._rows)
        if not others:
            return count * Polynomial.constant(share)
        ((x, power),) = others.items()
        if not self._is_of_x(x) or share != 1 or not all(bit.selects for bit in bits):
            return None
        # The sum's indices, as the axes of y that they run along.
        pairs = list(zip(x.index, self.x.index, strict=True))
        for own, wanted in pairs:
            summed = _runs(own, lambda axes: axes <= total.summed)
            if summed != _runs(wanted, self._found.channels.isdisjoint):
                return None
        mask = None
        for bit in bits:
            index = tuple(
                dict(pairs).get(e) if not isinstance(e, int) else e for e in bit.mask.index
            )
            if None in index or not all(isinstance(own, int | Axis) for own, _ in pairs):
                return None
            mask = Element(bit.mask.value, index)  # type: ignore[arg-type]
        return count * Polynomial.symbol(_Moment(power, Sample(mask)))


def _first_of(graph: Graph, mask: Element) -> Element:
    """Each reduction converts its mask to booleans anew. The first conversion stands for all."""
    mask = elements.source(graph, mask)
    node = graph.producer(mask.value)
    if node is None or node.name != "convert_element_type":
        return mask
    readers = (other for given in variables(node.eqn.invars) for other in graph.readers(given))
    alike = (n for n in readers if n.name == node.name and n.result.aval == node.result.aval)
    return Element(next(alike, node).result, mask.index)


def _runs(entry: Any, is_reduced: Callable[[frozenset[Axis]], bool]) -> list[Any]:
    """An index's digits, with each run of reduced ones as its length."""
    if isinstance(entry, int):
        return [("at", entry)]
    found: list[Any] = []
    for digit in elements.digits(entry):
        if not is_reduced(elements.axes_in((digit,))):
            found.append(digit)
        elif found and isinstance(found[-1], int):
            found[-1] *= digit.size
        else:
            found.append(digit.size)
    return found


def _count(mask: Element) -> Polynomial:
    index: Any = [None if any(a.sum for a in elements.axes_in((e,))) else e for e in mask.index]
    return Polynomial.symbol(_Count(Element(mask.value, tuple(index))))


def _is_unmasked_moment(symbol: Any) -> bool:
    return isinstance(symbol, _Moment) and symbol.sample.mask is None


def _over_replicas(term: Polynomial, replicas: Replicas) -> Polynomial | None:
    """A sum over named axes, of one moment of each replica times what all replicas share."""
    ((monomial, coefficient),) = term.terms.items()
    size = len(replicas.groups[0]) if replicas.groups else lax.axis_size(replicas.names)
    if not all(map(_is_unmasked_moment, monomial)) or not isinstance(size, int):
        return None
    if replicas.groups and any(len(group) != size for group in replicas.groups):
        return None

    def is_shared(own: Replicas) -> bool:
        return own == replicas or (own.groups is None and set(own.names) >= set(replicas.names))

    local = [moment for moment in monomial if not is_shared(moment.sample.replicas)]
    if local:
        moment, own = local[0], local[0].sample.replicas
        is_nested = own.names and (
            own.groups or replicas.groups or set(own.names) & {*replicas.names}
        )
        if local[1:] or monomial[moment] != 1 or is_nested:
            return None
        wider = Sample(replicas=replicas._replace(names=own.names + replicas.names))
        monomial = monomial.without(moment) * Monomial({_Moment(moment.power, wider): 1})
    return Polynomial({monomial: coefficient * size})
