"""In inference, one kernel folds, rounds and transposes the weights of neighbouring convolutions.

XLA would launch one for each shape, and most of those are too small to fill the GPU.
"""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import Tracer
from jax.extend.core import Var, primitives

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import draft, views
from jax_cudnn_bn._fuse.convolutions import folded, products
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of, variables
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels import weights as kernel
from jax_cudnn_bn._ops.operands import only
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._ops.weights import SHIFT, Part
from jax_cudnn_bn._primitives.weights import prepared

NAME = "weights"
NOTE = "inference prepares the weights before it in a kernel that layers share"

# The kernel and its vectors may take two launches.
_LEAST_LAYERS = 4
# Of the program's memory. Without it, no weights could wait while the largest layer runs.
_SLACK = 0.005


class _Layer(NamedTuple):
    """`unit` is the norm after it, and `vectors` are that norm's if it is folded."""

    node: Node
    unit: Unit
    stored: Var
    vectors: dict[str, Operand]

    @property
    def rounded(self) -> Any:
        return type_of(self.node.eqn.invars[1])

    @property
    def weight_bytes(self) -> int:
        return self.rounded.size * self.rounded.dtype.itemsize


def prepare_together(context: Context, units: dict[Node, Unit]) -> None:
    if cuda.other_choice(context.scope.settings):
        return
    alike = collections.defaultdict(list)
    for layer in _layers(context, units):
        alike[layer.rounded.dtype].append(layer)
    for layers in alike.values():
        for group in _groups(context, layers):
            if len(group) >= _LEAST_LAYERS or context.scope.ignores_sizes:
                _prepare(group)


def note_for(absence: str | None, sharding: Any) -> str:
    """What the report says in place of `NOTE`. Types do not tell what Auto axes split."""
    if absence:
        return f"XLA prepares the weights before it, and not our kernel: {absence}"
    may_be_split = sharding is not None and bool(sharding.mesh.auto_axes)
    return NOTE + ", unless one of their weights is sharded" * may_be_split


def _layers(context: Context, units: dict[Node, Unit]) -> list[_Layer]:
    """The convolutions that stay cuDNN's, and whose weights wait for no other layer."""
    graph, late = context.graph, set[Var]()
    for node in graph.nodes:
        is_layer = _is_convolution(node) or not context.is_free(node) or node in graph.effects
        if is_layer or not late.isdisjoint(variables(node.eqn.invars)):
            late.update(node.eqn.outvars)

    found, following = [], None
    for node in reversed(graph.nodes):
        following = units.get(node, following)
        unit = context.owners.get(node, following)
        if not (unit and unit.norm.frozen and _is_plain(context, node)):
            continue
        x, weights = node.eqn.invars
        is_folded = "fold" in unit.before and node in context.owners
        is_folded = is_folded and unit.operands["x"].sources == (x,)
        vectors = only(unit.operands, *folded.VECTORS) if is_folded else {}
        stored = _stored(graph, weights)
        if not stored or not (is_folded or context.is_free(node)):
            continue
        sources = variables([stored, *(a for vector in vectors.values() for a in vector.sources)])
        is_whole = not any(any(type_of(source).sharding.spec) for source in sources)
        if is_whole and late.isdisjoint(sources) and _gains(node, stored, is_folded):
            found.append(_Layer(node, unit, stored, vectors))
    return found[::-1]


def _is_convolution(node: Node) -> bool:
    return node.eqn.primitive is primitives.conv_general_dilated_p


def _is_plain(context: Context, node: Node) -> bool:
    """XLA rearranges the weights of the others further, or multiplies them as they lie."""
    if not _is_convolution(node) or (context.reserved and products.is_product(node.eqn)):
        return False
    params = node.eqn.params
    counts = params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]
    return all(n == 1 for n in counts) and isinstance(_bytes_in_use(context, node), int)


def _stored(graph: Graph, weights: Atom) -> Var | None:
    """The weights before their cast, if they are an argument of the program.

    XLA prepares constants while it compiles, and other weights in the kernel that computes them.
    """

    def unvaried(value: Atom) -> Atom:
        node = graph.producer(value)
        return unvaried(node.eqn.invars[0]) if node and node.name == "pvary" else value

    cast = graph.producer(unvaried(weights))
    stored = cast.eqn.invars[0] if cast and views.is_cast(cast) else weights
    given = unvaried(stored)
    if not isinstance(stored, Var) or not isinstance(given, Var) or graph.producer(given):
        return None
    is_constant = given in graph.constants and not isinstance(graph.constants[given], Tracer)
    return None if is_constant else stored


def _order(node: Node) -> tuple[int, ...]:
    outputs, inputs, *window = node.eqn.params["dimension_numbers"].rhs_spec
    return outputs, *window, inputs


def _gains(node: Node, stored: Var, is_folded: bool) -> bool:
    """Weights that are ready as they lie need no launch at all."""
    source, dtype = type_of(stored), type_of(node.eqn.invars[1]).dtype
    moved = [axis for axis in _order(node) if source.shape[axis] != 1]
    has_work = is_folded or source.dtype != dtype or moved != sorted(moved)
    return has_work and kernel.takes(_order(node), source, dtype)


def _bytes_in_use(context: Context, node: Node) -> Any:
    (x, weights), size_of = node.eqn.invars, context.scope.size_of
    elements = size_of(x) + size_of(node.result) + type_of(weights).size
    return elements * type_of(weights).dtype.itemsize


def _groups(context: Context, layers: Sequence[_Layer]) -> Iterator[list[_Layer]]:
    """Weights that wait for their turn may only fill the memory that the largest layer needs."""
    in_use = [_bytes_in_use(context, layer.node) for layer in layers]
    group, room = list[_Layer](), math.inf
    slack = _SLACK * (max(in_use) + sum(layer.weight_bytes for layer in layers))
    for layer, own in zip(layers, in_use, strict=True):
        fits = layer.weight_bytes <= room or context.scope.ignores_sizes
        if not fits or len(group) == kernel.MOST_LAYERS:
            yield group
            group, room = [], math.inf
        group.append(layer)
        room = min(room - layer.weight_bytes, slack + max(in_use) - own)
    yield group


def _prepare(group: Sequence[_Layer]) -> None:
    weights, shifts, inputs = list[Var](), list[Var](), list[Atom]()
    for node, unit, stored, vectors in group:
        x, rounded = node.eqn.invars
        inputs += [stored, *(source for vector in vectors.values() for source in vector.sources)]
        if vectors:
            ready = _folded_types(type_of(rounded), unit)
            weights.append(Var(ready[0]))
            shifts.append(Var(ready[1]))
            unit.operands |= {"folded": Operand((weights[-1],)), "shift": Operand((shifts[-1],))}
        else:
            weights.append(Var(type_of(rounded)))
            unit.beside.append(Node(node.eqn.replace(invars=[x, weights[-1]]), node.origin))
        unit.notes.append(NOTE)
    parts = tuple(Part(_order(layer.node), bool(layer.vectors)) for layer in group)
    norms = [(layer.unit.problem, layer.vectors) for layer in group]
    compute = functools.partial(_compute, parts, group[0].rounded.dtype, norms)
    group[0].unit.beside.append(
        draft.definition(group[0].node.eqn, inputs, weights + shifts, compute)
    )


def _folded_types(rounded: Any, unit: Unit) -> tuple[Any, Any]:
    """Those of the weights and the shift. The vectors may differ between replicas where y does."""
    weights = _compat.with_varying_axes(rounded, _compat.varying_axes(type_of(unit.y)))
    sharding = weights.sharding.update(spec=jax.P(None))
    return weights, weights.update(shape=unit.problem.stats_shape, sharding=sharding)


def _compute(
    parts: tuple[Part, ...],
    dtype: Any,
    norms: Sequence[tuple[Problem, dict[str, Operand]]],
    *values: jax.Array,
) -> list[jax.Array]:
    given, operands, shifts = iter(values), [], []
    for problem, vectors in norms:
        operands.append(next(given))
        if vectors:
            arrays = {n: v.make(*(next(given) for _ in v.sources)) for n, v in vectors.items()}
            operands.append(gain := folded.gain_of(problem, arrays))
            shifts.append(folded.shift_of(arrays, gain))
    return prepared(parts + (SHIFT,) * len(shifts), dtype, *operands, *shifts)
