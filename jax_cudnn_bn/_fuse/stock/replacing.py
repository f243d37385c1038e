"""Visits every root in a jaxpr and in those nested in it."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import nesting
from jax_cudnn_bn._fuse.findings import Finding
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of
from jax_cudnn_bn._fuse.nesting import Rewritten
from jax_cudnn_bn._fuse.patterns import fold
from jax_cudnn_bn._fuse.stock import kinds, normalisation
from jax_cudnn_bn._fuse.stock.normalisation import ROOTS, Normalisation
from jax_cudnn_bn._fuse.stock.statistics import Statistics
from jax_cudnn_bn._fuse.stock.substitution import Substitution
from jax_cudnn_bn.config import Settings

# Any other body, such as a Pallas kernel's or a custom derivative's, has rules of its own.
_CONTROL_FLOW = ("jit", "scan", "while", "cond", "shard_map", "closed_call")

OTHER_STATISTICS = "its statistics are not simply the mean and biased variance of its input"

_replaced: nesting.Cache = weakref.WeakKeyDictionary()


def replace_norms(
    jaxpr: Any, constants: Sequence[Any], settings: Settings, disabled: frozenset[str]
) -> Rewritten:
    """An equivalent jaxpr, or the very same if it has no norm; and the norms that were left."""
    if not nesting.holds(jaxpr, ROOTS):
        return jaxpr, ()
    graph = Graph(jaxpr, constants)
    if len(jaxpr.eqns) > 1:
        graph.open_all(_has_root)
    left: list[Finding] = []
    is_changed = False
    for node in graph.nodes():
        eqn = node.eqn
        if node not in graph or not _has_root(eqn):
            continue
        if eqn.primitive in ROOTS:
            outcome = _replace(graph, node, settings, disabled)
            left += [outcome] if isinstance(outcome, Finding) else []
            is_changed |= outcome is True
        else:
            inner = functools.partial(replace_norms, settings=settings, disabled=disabled)
            left += nesting.rewrite_bodies(graph, node, inner, _replaced, (settings, disabled))
            is_changed |= node.eqn is not eqn
    return graph.jaxpr() if is_changed else jaxpr, tuple(left)


def _has_root(eqn: JaxprEqn) -> bool:
    # A gradient reads a norm's intermediate values, so XLA would compute them all the same.
    if _compat.is_differentiated(eqn):
        return False
    if eqn.primitive.name in _CONTROL_FLOW or _compat.is_checkpoint(eqn):
        return any(nesting.holds(body, ROOTS) for body in _compat.bodies(eqn))
    return eqn.primitive in ROOTS


def _replace(
    graph: Graph, root: Node, settings: Settings, disabled: frozenset[str]
) -> Finding | bool:
    """Whether a norm was replaced, or the report's entry for a batch norm that stays."""
    left: Normalisation | None = None
    for matches in normalisation.candidates(graph, root):
        longest = matches[0]
        if not longest.channel_axes:
            continue
        if kinds.is_frozen(graph, longest):
            substitution = Substitution(graph, longest, settings)
            reason = fold.refusal(graph, longest.x.value, longest.last, disabled)
            if reason and substitution.is_left_to_xla:
                return Finding.left(root.eqn, type_of(longest.y).shape, reason)
            substitution.normalise(frozen=True)
            return True
        statistics = Statistics(graph, longest)
        if not kinds.is_training(graph, longest, statistics):
            continue
        sample = statistics.sample()
        if sample is None:
            left = left or longest
            continue
        # Under a mask our training call would hide a NaN that the original passes on.
        for found in matches if sample.mask is None else ():
            is_standard = statistics.normalises_by(found, sample)
            if is_standard and Substitution(graph, found, settings).train(statistics, sample):
                return True
        Substitution(graph, longest, settings).measure(statistics, sample)
        if rest := normalisation.again(graph, root, longest):
            Substitution(graph, rest, settings).normalise(frozen=False)
        return True
    return left is not None and Finding.left(root.eqn, type_of(left.y).shape, OTHER_STATISTICS)
