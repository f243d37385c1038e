"""A frozen norm moves into the weights of the convolution or dense layer that alone feeds it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Match
from jax_cudnn_bn._fuse.patterns import activation, add, max_pool, stem
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import frozen
from jax_cudnn_bn._routing import fold_rule
from jax_cudnn_bn._spec.operands import Arrays

_NO_LAYER = "no convolution or dense layer feeds it alone"
_IF_IN_RANGE = ", if that fits float16 and no gradient is taken"


def refusal(
    graph: Graph, x: Atom, last: Node, disabled: frozenset[str], known: str | None = None
) -> str | None:
    """Why a norm from x to the result of `last` will not be folded, as far as can be told early.

    `known` is an activation that the norm has already.
    """
    reason = "folding is disabled" if "fold" in disabled else _refusal(graph, x, last, known)
    return reason and f"it is inference, and {reason}"


def _refusal(graph: Graph, x: Atom, last: Node, known: str | None) -> str | None:
    layer = matching.layer_before(graph, x)
    if layer is None:
        return _NO_LAYER
    side = min((1, 0), key=lambda side: _static_size(layer.eqn.invars[side]))
    weights = layer.eqn.invars[side if layer.name == "dot_general" else 1]
    if _unrounded(graph, weights) is None:
        return "the layer's weights are in half precision already, and would be rounded twice"
    added = add.find(graph, last, last.result)
    functions = activation.functions(
        graph, added.result if isinstance(added, Match) else last.result
    )
    names = [f.activation.name if f.activation else None for f in functions]
    known = known or next(filter(None, names), None)
    if names and not known:
        return "a function follows that XLA fuses with the norm"
    return fold_rule.refusal(type_of(layer.result), type_of(weights), known)


def absorb(unit: Unit, stems: bool, pools: bool) -> None:
    graph, problem = unit.graph, unit.problem
    found = matching.private_source(graph, unit.operands["x"])
    place = found and len(problem.stats_axes) == 1 and _weights_of(found, problem.stats_axes[0])
    if (
        not found
        or not place
        or not (unrounded := _unrounded(graph, found[1].eqn.invars[place[0]]))
    ):
        unit.reason = _NO_LAYER
        return
    (path, node), (side, weight_axis), (weights, moves) = found, place, unrounded
    eqn = node.eqn
    if problem.has_mixed_types or any(type_of(v).dtype != problem.dtype for v in eqn.invars):
        unit.reason = "its layer, its result and the residual differ in type"
        return
    if type_of(unit.y).sharding.spec[problem.stats_axes[0]] is not None:
        unit.reason = "its channels are sharded"
        return
    product: Callable[..., jax.Array] = functools.partial(eqn.primitive.bind, **eqn.params)
    if stems and (rewritten := stem.rewritten(unit, node)):
        product = functools.partial(lax.platform_dependent, cuda=rewritten, default=product)
        unit.before.insert(0, "stem")

    def layer(x: jax.Array, weights: jax.Array) -> jax.Array:
        weights = _compat.varying_like(weights, x)
        return path.follow(product(x, weights) if side else product(weights, x))

    pool = max_pool.find(unit) if pools else None
    folded = frozen.Folded(problem, layer, weight_axis, pool.windows if pool else None)

    def build(arrays: Arrays) -> Arrays:
        for move in moves:
            arrays["weights"] = move.primitive.bind(arrays["weights"], **move.params)
        y = folded(arrays)
        return {"y": pool.path.follow(y) if pool else y}

    nodes = [node, *path.nodes, *(pool.all_nodes if pool else ())]
    operands = {"x": eqn.invars[1 - side], "weights": weights}
    unit.replace(nodes, build, operands, {"y": pool.result if pool else unit.y})
    unit.before.insert(0, "fold")
    unit.absorbed += ["max pool"] * bool(pool)
    condition = _IF_IN_RANGE if problem.dtype == jnp.float16 else ""
    unit.notes.append(f"it is folded into the layer before it{condition}")
    unit.reason, unit.is_folded = None, True


def _static_size(value: Atom) -> float:
    size = type_of(value).size
    return size if isinstance(size, int) else float("inf")


def _weights_of(found: tuple[views.Path, Node], channel_axis: int) -> tuple[int, int] | None:
    """Which operand makes the channels, and along which of its axes."""
    path, node = found
    axis = path.labels[channel_axis]
    numbers: Any = node.eqn.params.get("dimension_numbers")
    if node.name == "conv_general_dilated":
        return (1, numbers.rhs_spec[0]) if axis == numbers.out_spec[1] else None
    if node.name != "dot_general" or axis is None or any(numbers[1]):
        return None
    return [
        (side, own)
        for side, operand in enumerate(node.eqn.invars)
        for own in range(type_of(operand).ndim)
        if own not in numbers[0][side]
    ][axis]


def _unrounded(graph: Graph, weights: Atom) -> tuple[Atom, list[Any]] | None:
    """The weights in at least single precision, and the equations that then rearrange them."""
    moves: list[Any] = []
    while type_of(weights).dtype.itemsize < 4:
        node = graph.producer(weights) if isinstance(weights, Var) else None
        if node is None or not (views.is_view(node) or node.name in ("rev", "pvary")):
            return None
        moves = moves if views.is_cast(node) else [node.eqn, *moves]
        (weights,) = node.eqn.invars
    return weights, moves
