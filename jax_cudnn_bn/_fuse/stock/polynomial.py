"""Sums of products of symbols, whose exponents may be negative."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

# Relative, and that of the double-precision arithmetic here.
_OWN_ROUNDING = 2.0**-50


class Monomial(dict[Any, int]):
    """The exponent of each symbol. It keeps their order, so that generated code is reproducible."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __mul__(self, other: "Monomial") -> "Monomial":
        exponents = ((s, self.get(s, 0) + other.get(s, 0)) for s in self | other)
        return Monomial(pair for pair in exponents if pair[1])

    def __pow__(self, power: int) -> "Monomial":
        return Monomial((symbol, exponent * power) for symbol, exponent in self.items())

    def without(self, *symbols: Any) -> "Monomial":
        return Monomial(pair for pair in self.items() if pair[0] not in symbols)

    def divides(self, other: "Monomial") -> bool:
        return all(other.get(symbol, 0) / exponent >= 1 for symbol, exponent in self.items())


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """The coefficient of each monomial. None is zero."""

    terms: dict[Monomial, float]

    @classmethod
    def constant(cls, value: float) -> "Polynomial":
        return cls.sum([(Monomial(), value)])

    @classmethod
    def symbol(cls, symbol: Any, exponent: int = 1) -> "Polynomial":
        return cls({Monomial({symbol: exponent}): 1.0})

    @classmethod
    def sum(cls, terms: Iterable[tuple[Monomial, float]]) -> "Polynomial":
        total: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            before = total.get(monomial, 0)
            cancels = math.isclose(before, -coefficient, rel_tol=_OWN_ROUNDING)
            total[monomial] = 0 if cancels else before + coefficient
        return cls({monomial: value for monomial, value in total.items() if value})

    @property
    def symbols(self) -> list[Any]:
        return list(dict.fromkeys(symbol for monomial in self.terms for symbol in monomial))

    @property
    def number(self) -> float | None:
        return None if self.symbols else sum(self.terms.values(), 0.0)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.sum([*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> "Polynomial":
        return self * Polynomial.constant(-1)

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.sum(
            (a * b, p * q) for a, p in self.terms.items() for b, q in other.terms.items()
        )

    def power(self, exponent: int) -> "Polynomial | None":
        """None if the result is no polynomial, or is of no use here."""
        if len(self.terms) == 1 and 0 < abs(exponent) <= 2:
            ((monomial, coefficient),) = self.terms.items()
            coefficient = coefficient if exponent > 0 else 1 / coefficient
            coefficient *= coefficient if abs(exponent) == 2 else 1
            return Polynomial.sum([(monomial**exponent, coefficient)])
        return {1: self, 2: self * self}.get(exponent)

    def is_close(self, other: "Polynomial", tolerance: float) -> bool:
        """The tolerance is relative, so no term is too small to count."""
        return self.terms.keys() == other.terms.keys() and all(
            math.isclose(value, other.terms[monomial], rel_tol=tolerance)
            for monomial, value in self.terms.items()
        )
