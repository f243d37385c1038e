"""Finds `scale * (x - mean) / sqrt(var + epsilon) + bias` around a root, however it is arranged."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Iterator

import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of, variables
from jax_cudnn_bn._fuse.stock import elements
from jax_cudnn_bn._fuse.stock.algebra import Algebra
from jax_cudnn_bn._fuse.stock.elements import Axis, Element, Split
from jax_cudnn_bn._fuse.stock.polynomial import Polynomial

ROOTS = (primitives.rsqrt_p, primitives.sqrt_p, primitives.pow_p)
_ARITHMETIC = ("add", "sub", "mul", "div", "neg")
_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
_MOST_NODES = 16


@dataclasses.dataclass(frozen=True)
class Normalisation:
    """Elements are indexed by the axes of y.

    Attributes:
      last: the node that computes y.
      scale, bias, mean: polynomials in elements that vary only along the channels.
      parts: all such elements that y is computed through.
      split: if the scale and the bias may also vary among the channels that share a variance.
    """

    last: Node
    x: Element
    scale: Polynomial
    bias: Polynomial
    mean: Polynomial
    var: Element
    epsilon: float
    parts: tuple[Element, ...]
    split: Split | None

    @property
    def y(self) -> Var:
        return self.last.result

    @property
    def channels(self) -> frozenset[Axis]:
        return self.var.axes

    @property
    def shares_x(self) -> bool:
        """Whether x is repeated along an axis of the parameters, as under an ensemble's `vmap`."""
        return self.x.axes != Element.each(self.y, self.split).axes

    @property
    def channel_axes(self) -> tuple[int, ...]:
        """A single channel lies on the last axis of size 1."""
        single = [axis for axis, size in enumerate(type_of(self.y).shape) if size == 1][-1:]
        return tuple(sorted(axis.position for axis in self.channels) or single)


@dataclasses.dataclass(frozen=True)
class _InverseRoot:
    operand: Element


class _Affine(Algebra):
    """Keeps a sum or a cast whole unless x or the root is in it, so that factors stay factors."""

    def __init__(self, graph: Graph, x: Element, root: Node, whole: Container[Var] = ()) -> None:
        super().__init__(graph, x, whole)
        self._root = root
        readers = graph.readers(x.value) if isinstance(x.value, Var) else []
        self._first_rank = min(graph.rank[node] for node in (root, *readers[:1]))

    def expand(self, node: Node, element: Element) -> Polynomial | None:
        if node is self._root:
            root = _InverseRoot(Element.at(node.eqn.invars[0], element.index))
            return Polynomial.symbol(root, -1 if _exponent(self.graph, node) > 0 else 1)
        if node.name not in ("add", "sub") and not views.is_cast(node):
            return super().expand(node, element)
        found = None if self._is_earlier_tensor(node) else super().expand(node, element)
        if found is None:
            return None
        is_part = (isinstance(s, _InverseRoot) or s.value is self.x.value for s in found.symbols)
        return found if any(is_part) else None

    def _is_earlier_tensor(self, node: Node) -> bool:
        """Neither x nor the root can be in it, and it may be a long chain of residuals."""
        size, channels = type_of(node.result).size, type_of(self._root.result).size
        is_earlier = self.graph.rank[node] < self._first_rank
        return is_earlier and isinstance(size, int) and size >= max(self.x.size, channels + 1)


def candidates(graph: Graph, root: Node) -> Iterator[list[Normalisation]]:
    """For each tensor that a root may normalise, the ways to end the norm, the longest first."""
    if abs(_exponent(graph, root)) != 0.5 or not _is_plain(root.result):
        return
    for product, operand in _products(graph, root):
        ends = list(_ends(graph, product))
        for tensor in _tensors(graph, operand, type_of(root.result).size):
            found = (_match(_Affine(graph, tensor, root), last) for last in reversed(ends))
            if matches := [match for match in found if match]:
                yield matches


def split_candidates(
    graph: Graph, root: Node, splits_of: Callable[[Var], Iterable[Split]]
) -> Iterator[Normalisation]:
    """The same for a group norm, in the shape in which its channels are one axis."""
    if abs(_exponent(graph, root)) != 0.5 or not _is_plain(root.result):
        return
    for product, operand in _products(graph, root):
        ends = _ends(graph, product, (*_ARITHMETIC, "reshape"))
        tries = [(last, split) for last in ends for split in splits_of(last.result)][::-1]
        for tensor in _tensors(graph, operand, type_of(root.result).size) if tries else ():
            for last, split in tries:
                if found := _match_split(graph, root, tensor, last, split):
                    yield found


def _match_split(
    graph: Graph, root: Node, tensor: Element, last: Node, split: Split
) -> Normalisation | None:
    """x is the earliest form of the tensor that has y's axes, and so perhaps its narrowest."""
    found, y = _match(_Affine(graph, tensor, root), last, split), Element.each(last.result, split)
    if found is None:
        return None
    forms = [form for form in elements.sources(graph, found.x) if form.is_aligned_with(y)]
    if forms and forms[-1] != found.x:
        found = _match(_Affine(graph, forms[-1], root), last, split)
    operands = (found.x, *found.scale.symbols, *found.bias.symbols) if found else ()
    return found if all(element.is_aligned_with(y) for element in operands) else None


def in_terms_of(
    graph: Graph, root: Node, found: Normalisation, whole: Container[Var]
) -> Normalisation | None:
    """The same norm, without looking into how some values are computed."""
    return _match(_Affine(graph, found.x, root, whole), found.last)


def _exponent(graph: Graph, root: Node) -> float:
    if root.name == "pow":
        return matching.constant(graph, root.eqn.invars[1]) or 0
    return 0.5 if root.name == "sqrt" else -0.5


def _is_plain(value: Atom) -> bool:
    aval = type_of(value)
    return aval.dtype in _FLOATS and all(isinstance(size, int) and size for size in aval.shape)


def _moves(node: Node) -> bool:
    return views.is_view(node) or matching.is_expansion(node)


def _products(graph: Graph, root: Node) -> Iterator[tuple[Node, Var]]:
    """The products that the root is a factor of, each with its other operand."""
    values = [root.result]
    for value in values:  # It grows as the search goes on.
        for node in graph.readers(value) if len(values) < _MOST_NODES else ():
            if node.name in ("mul", "div"):
                for other in variables([matching.other_operand(node, value)]):
                    yield node, other
            elif not (_moves(node) or node.name in ("neg", "integer_pow", "pow")):
                continue
            if node.result not in values:
                values.append(node.result)


def _tensors(graph: Graph, value: Var, channels: int) -> Iterator[Element]:
    """A value, and those that simple arithmetic makes it from, the nearest first."""
    found = [elements.source(graph, Element.each(value))] if _is_plain(value) else []
    for element in found:
        is_whole = element.size == found[0].size
        if not isinstance(element.value, Var) or not (is_whole or element.size > channels):
            continue
        yield element
        if not is_whole:  # An ensemble's members share it.
            continue
        node = graph.producer(element.value)
        if node and (node.name in _ARITHMETIC or views.is_cast(node)) and len(found) < _MOST_NODES:
            operands = (Element.at(operand, element.index) for operand in node.eqn.invars)
            sources = [elements.source(graph, operand) for operand in operands]
            # A sum of two tensors, such as a residual's, can only be x itself.
            is_residual = node.name == "add" and all(s.size == element.size for s in sources)
            found += [] if is_residual and element.size > channels else sources


def _ends(graph: Graph, node: Node, kinds: Container[str] = _ARITHMETIC) -> Iterator[Node]:
    """A product, and the arithmetic that is the only use of it."""
    for _ in range(_MOST_NODES):
        if node.name in kinds and _is_plain(node.result):
            yield node
        reader = graph.only_reader(node.result)
        if reader is None or not (reader.name in _ARITHMETIC or _moves(reader)):
            return
        node = reader


def _match(algebra: _Affine, last: Node, split: Split | None = None) -> Normalisation | None:
    y = Element.each(last.result, split)
    polynomial = algebra.of(y)
    roots = [symbol for symbol in polynomial.symbols if isinstance(symbol, _InverseRoot)]
    xs = [s for s in polynomial.symbols if isinstance(s, Element) and s.value is algebra.x.value]
    if len(roots) != 1 or len(xs) != 1 or not _is_plain(xs[0].value):
        return None
    (root,), (x,) = roots, xs
    var, epsilon = _without_epsilon(algebra.graph, root.operand)
    per_channel = var.axes | (y.axes - x.axes)
    allowed = per_channel | {split.member} if split else per_channel
    others = (symbol for symbol in polynomial.symbols if symbol not in (root, x))
    if not all(symbol.axes <= allowed for symbol in others) or per_channel > var.axes >= x.axes:
        return None

    by_degree: dict[tuple[int, int], list] = {}
    for monomial, coefficient in polynomial.terms.items():
        degree = monomial.get(x, 0), monomial.get(root, 0)
        by_degree.setdefault(degree, []).append((monomial.without(x, root), coefficient))
    bias = Polynomial.sum(by_degree.pop((0, 0), []))
    if {degree: len(terms) for degree, terms in by_degree.items()} != {(1, 1): 1, (0, 1): 1}:
        return None
    ((scale, gain),), ((scaled_mean, offset),) = by_degree[1, 1], by_degree[0, 1]
    if not scale.divides(scaled_mean):
        return None
    return Normalisation(
        last=last,
        x=x,
        scale=Polynomial({scale: gain}),
        bias=bias,
        mean=Polynomial({scaled_mean * scale**-1: -offset / gain}),
        var=var,
        epsilon=epsilon,
        parts=tuple(element for element in algebra.known if element.axes <= var.axes),
        split=split,
    )


def _without_epsilon(graph: Graph, operand: Element) -> tuple[Element, float]:
    operand = elements.source(graph, operand)
    node = graph.producer(operand.value)
    if node and node.name == "add":
        for var, other in (node.eqn.invars, node.eqn.invars[::-1]):
            epsilon = matching.constant(graph, other)
            if epsilon is not None and 0 <= epsilon < math.inf:
                return elements.source(graph, Element.at(var, operand.index)), epsilon
    return operand, 0.0
