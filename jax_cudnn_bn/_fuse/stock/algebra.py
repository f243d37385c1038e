"""Reads an element as a polynomial in the elements that it is computed from."""

import math
from collections.abc import Container

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of, variables
from jax_cudnn_bn._fuse.stock import elements
from jax_cudnn_bn._fuse.stock.elements import Element
from jax_cudnn_bn._fuse.stock.polynomial import Polynomial

# Far beyond any norm's. They bound the work spent on other code.
_MOST_DEPTH = 64
_MOST_TERMS = 16


class Algebra:
    """x, the values to keep `whole`, and whatever is not understood, stay symbols.

    Attributes:
      known: every element that has been read.
    """

    def __init__(self, graph: Graph, x: Element, whole: Container[Var] = ()) -> None:
        self.graph, self.x, self._whole = graph, x, whole
        self.known: dict[Element, Polynomial] = {}
        self._depth = 0

    def of(self, element: Element) -> Polynomial:
        if element not in self.known:
            self._depth += 1
            found = self._read(element) if self._depth <= _MOST_DEPTH else None
            self._depth -= 1
            if found is None or not _is_manageable(found):
                found = Polynomial.symbol(element)
            self.known[element] = found
        return self.known[element]

    def operands(self, node: Node, element: Element) -> list[Polynomial]:
        return [self.of(Element.at(operand, element.index)) for operand in node.eqn.invars]

    def expand(self, node: Node, element: Element) -> Polynomial | None:
        """The arithmetic of the node that computes an element."""
        if not jnp.issubdtype(type_of(element.value).dtype, jnp.floating):
            return None
        if node.name in ("add", "sub", "mul", "div"):
            left, right = self.operands(node, element)
            if node.name == "div":
                inverse = right.power(-1)
                return inverse and left * inverse
            return {"add": left.__add__, "sub": left.__sub__, "mul": left.__mul__}[node.name](right)
        if node.name == "neg":
            return -self.operands(node, element)[0]
        if exponent := self._whole_exponent(node):
            return self.operands(node, element)[0].power(exponent)
        return self.operands(node, element)[0] if self._only_rounds(node) else None

    def _read(self, element: Element) -> Polynomial | None:
        if element.value is self.x.value:
            return None
        if (number := matching.constant(self.graph, element.value)) is not None:
            return Polynomial.constant(number)
        if isinstance(element.value, Var) and element.value in self._whole:
            return None
        node = self.graph.producer(element.value)
        if node is None:
            return self.of(Element(self.x.value, element.index)) if self._is_copy(element) else None
        earlier = elements.before(node, element.index)
        return self.of(earlier) if earlier else self.expand(node, element)

    def _is_copy(self, element: Element) -> bool:
        """Tracing makes a new constant of a NumPy array at each of its uses."""
        values = variables([element.value, self.x.value])
        arrays = [self.graph.constants.get(value) for value in values]
        is_concrete = all(a is not None and not isinstance(a, jax.core.Tracer) for a in arrays)
        is_alike = len(values) == 2 and values[0].aval == values[1].aval
        return is_concrete and is_alike and len({np.asarray(a).tobytes() for a in arrays}) == 1

    def _whole_exponent(self, node: Node) -> int | None:
        if node.name == "pow":
            exponent = matching.constant(self.graph, node.eqn.invars[1])
            return int(exponent) if exponent in (-1, 2) else None
        return node.eqn.params["y"] if node.name == "integer_pow" else 2 * (node.name == "square")

    def _only_rounds(self, node: Node) -> bool:
        """A cast to less than x's precision may be deliberate."""
        dtypes = type_of(self.x.value).dtype, jnp.float32
        is_exact_enough = dtypes[0] != jnp.float64 and type_of(node.result).dtype in dtypes
        return views.is_cast(node) and is_exact_enough


def _is_manageable(polynomial: Polynomial) -> bool:
    coefficients = polynomial.terms.values()
    return len(coefficients) <= _MOST_TERMS and all(map(math.isfinite, coefficients))
