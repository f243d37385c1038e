"""Another form of an operation beside a norm, for NVIDIA GPUs. Others keep the original."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_cudnn_bn._fuse import draft
from jax_cudnn_bn._fuse.graph import Node
from jax_cudnn_bn._fuse.unit import Operand, Unit

# The rewrites of this kind that a report lists before a norm.
NAMES = ("stem", "excitation")


@dataclasses.dataclass(frozen=True)
class Operation:
    """A primitive with its parameters."""

    primitive: Any
    items: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, node: Node) -> "Operation":
        return cls(node.eqn.primitive, tuple(node.eqn.params.items()))

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.items)

    def __call__(self, *operands: jax.Array, **changes: Any) -> jax.Array:
        return self.primitive.bind(*operands, **self.params | changes)


@dataclasses.dataclass(frozen=True)
class Form:
    """`faster` takes the original operation, the `options` and the operands. `plain`, which other
    devices run, takes no options.

    Equal forms are traced and compiled once, even outside `jit`.
    """

    node: Node
    faster: Callable[..., jax.Array]
    options: tuple[Any, ...] = ()
    plain: Callable[..., jax.Array] = Operation.__call__

    @classmethod
    def of(cls, node: Node, faster: Callable[..., jax.Array], *options: Any) -> "Form":
        return cls(node, faster, options)

    def __call__(self, *operands: jax.Array) -> jax.Array:
        original = Operation.of(self.node)
        return _on_each_platform(original, self.faster, self.options, self.plain, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _on_each_platform(
    original: Operation, faster: Any, options: Any, plain: Any, *operands: jax.Array
) -> Any:
    cuda = functools.partial(faster, original, *options)
    return lax.platform_dependent(*operands, cuda=cuda, default=functools.partial(plain, original))


def from_channels_last(array: jax.Array, spec: Sequence[int]) -> jax.Array:
    """`spec` is one of a convolution's dimension numbers."""
    layout = (0, array.ndim - 1, *range(1, array.ndim - 1))
    return lax.transpose(array, [layout[role] for role in np.argsort(spec)])


def rewrite(unit: Unit, form: Form, first: Operand | None = None) -> None:
    """The form may take another `first` operand, made from one source."""
    eqn = form.node.eqn
    sources, make = first or Operand((eqn.invars[0],))

    def compute(source: jax.Array, *others: jax.Array) -> list[jax.Array]:
        return [form(make(source), *others)]

    unit.beside.append(draft.definition(eqn, [*sources, *eqn.invars[1:]], eqn.outvars, compute))
    unit.taken.append(form.node)
