"""An editable view of one jaxpr's equations, which knows who reads each value."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

Atom = Var | Literal


def type_of(value: Atom) -> ShapedArray:
    return cast(ShapedArray, value.aval)


def fresh(model: Atom, **changes: Any) -> Var:
    """A new variable of `model`'s type, with `changes` such as `dtype` applied."""
    return Var(model.aval.update(**changes) if changes else model.aval)


def variables(atoms: Sequence[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _has_side_effects(eqn: JaxprEqn) -> bool:
    # JAX records the use of a named axis as an effect, but it imposes no order.
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


class Graph:
    """Equations in a valid order of execution."""

    def __init__(self, eqns: Sequence[JaxprEqn], outputs: Sequence[Atom]) -> None:
        self.eqns = list(eqns)
        self.outputs = list(outputs)
        self._readers: dict[Var, list[JaxprEqn]] = defaultdict(list)
        for eqn in self.eqns:
            self._link(eqn)

    def readers(self, value: Var) -> list[JaxprEqn]:
        """The equations that read `value`, once per operand."""
        return list(self._readers[value])

    def is_output(self, value: Var) -> bool:
        return any(value is output for output in self.outputs)

    def use_count(self, value: Var) -> int:
        return len(self._readers[value]) + sum(value is output for output in self.outputs)

    def can_delay(self, eqn: JaxprEqn, reader: JaxprEqn, operand: Var) -> bool:
        """Whether `eqn` can wait for `operand`, which the later equation `reader` reads."""
        return not any(operand in later.outvars for later in self._followers(eqn, reader))

    def merge(
        self, first: JaxprEqn, absorbed: Sequence[JaxprEqn], merged: Sequence[JaxprEqn]
    ) -> None:
        """Puts `merged` in the place of `first` and of the later equations `absorbed`.

        It goes where the last of those stood, since it may read what they read. Whatever must
        follow `first` moves behind it.
        """
        start, end = self.eqns.index(first), self.eqns.index(absorbed[-1])
        removed = {first, *absorbed}
        delayed = [eqn for eqn in self._followers(first, absorbed[-1]) if eqn not in removed]
        moved = removed.union(delayed)
        staying = [eqn for eqn in self.eqns[start:end] if eqn not in moved]
        self.eqns[start : end + 1] = [*staying, *merged, *delayed]
        for eqn in removed:
            self._unlink(eqn)
        for eqn in merged:
            self._link(eqn)

    def replace(self, old: JaxprEqn, new: JaxprEqn) -> None:
        self.eqns[self.eqns.index(old)] = new
        self._unlink(old)
        self._link(new)

    def _followers(self, first: JaxprEqn, end: JaxprEqn) -> list[JaxprEqn]:
        """The equations between two that must stay behind the first, for its data or effects."""
        values = set(first.outvars)
        ordered = _has_side_effects(first)
        followers = []
        for eqn in self.eqns[self.eqns.index(first) + 1 : self.eqns.index(end)]:
            if values.intersection(variables(eqn.invars)) or (ordered and _has_side_effects(eqn)):
                followers.append(eqn)
                values.update(eqn.outvars)
                ordered = ordered or _has_side_effects(eqn)
        return followers

    def _link(self, eqn: JaxprEqn) -> None:
        for value in variables(eqn.invars):
            self._readers[value].append(eqn)

    def _unlink(self, eqn: JaxprEqn) -> None:
        for value in variables(eqn.invars):
            self._readers[value].remove(eqn)
