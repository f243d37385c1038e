"""Rewrites a jaxpr, and those nested in it: finds the norms, matches, decides, and then emits."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import checkpoints, nvidia, obstacles, stock
from jax_cudnn_bn._fuse.convolutions import (
    excitation,
    fold,
    padding,
    phases,
    pointwise,
    rounding,
    stem,
    upsampling,
    weight_gradient,
    weights,
)
from jax_cudnn_bn._fuse.draft import Draft, as_jaxpr
from jax_cudnn_bn._fuse.findings import Finding
from jax_cudnn_bn._fuse.graph import Graph, Node, opened, type_of
from jax_cudnn_bn._fuse.matching import LAYERS, Context
from jax_cudnn_bn._fuse.patterns import (
    activation,
    add,
    bias,
    branch,
    casts,
    concatenation,
    depthwise,
    in_place,
    input_activation,
    linear,
    max_pool,
    maximum,
    next_layer,
    pieces,
    placement,
    projection,
    readers,
    saturation,
    sizes,
    updates,
    vectors,
)
from jax_cudnn_bn._fuse.scope import Scope
from jax_cudnn_bn._fuse.unit import Unit, unit_at
from jax_cudnn_bn._primitives import stages

Patterns = Sequence[tuple[str, Callable[[Context, Unit], None]]]

# With the names by which users turn them off. Each grows a unit from where the last one left it.
_ELEMENTWISE: Patterns = (
    ("cast", casts.absorb_input),
    ("scale", branch.absorb),
    ("add", add.absorb),
    ("activation", activation.absorb),
    ("bias", bias.absorb),
)
_EXCITATION: Patterns = (("excitation", excitation.absorb),)
_LAYERS: Patterns = (*_EXCITATION, ("stem", stem.absorb), ("max pool", max_pool.absorb))
_LINEAR: Patterns = (("linear", linear.absorb),)
_NEXT_LAYER: Patterns = ((next_layer.NAME, next_layer.absorb),)
_OUTPUT_CAST: Patterns = (("cast", casts.absorb_output),)
# These depend on who reads y, and so wait until every norm has had the others.
_BY_READERS: Patterns = (
    ("readers", readers.describe),
    ("explicit pad", padding.merge_explicit),
    ("padding", padding.spare_copies),
    ("upsampling", upsampling.as_product),
    ("max pool", max_pool.keep_positions),
    ("readers", readers.split_cotangent),
    ("maximum", maximum.absorb),  # First, since it decides which kernels would take the layer.
    *_LINEAR,
    ("input activation", input_activation.absorb),
    ("placement", placement.describe),
)
_CONCATENATION: Patterns = (("concatenation", concatenation.repeat_for_backward),)
_LAST: Patterns = (
    ("concatenation", pieces.repeat_for_backward),
    (next_layer.NAME, next_layer.absorb_in_training),
    (in_place.NAME, in_place.describe),
)
_LISTED = (name for name, _ in (*_ELEMENTWISE, *_LAYERS, *_BY_READERS, *_NEXT_LAYER, *_LAST))
_UNLISTED = (
    "depthwise",
    "squeeze",
    "pieces",
    "projection",
    "product",
    "fold",
    "vectors",
    "updates",
    weight_gradient.NAME,
    weights.NAME,
)
NAMES = tuple(dict.fromkeys(["stock", "group norm", *_LISTED, *_UNLISTED]))

_NORMS = tuple(stages.PAIRS)
# Outside `jit`, an opened function runs one operation at a time. One that holds no norm is worth
# that only if it is about one layer.
_LARGEST_OPENED = 32


class Rewritten(NamedTuple):
    """`graph` is None if nothing has changed."""

    graph: Graph | None
    findings: tuple[Finding, ...]


class _Found(NamedTuple):
    """A jaxpr as it was written, and a `view` of it in which each norm is one node."""

    written: Graph
    definitions: list[Node]
    view: Graph
    left: list[Finding]


def rewrite(jaxpr: Any, constants: Sequence[Any], scope: Scope) -> Rewritten:
    if not _holds_norm(jaxpr, scope):
        return Rewritten(None, ())
    scope = dataclasses.replace(
        scope,
        convolved=scope.convolved or _convolved(jaxpr, scope),
        footprint=scope.footprint or _footprint(jaxpr, scope),
    )
    # A lone `jit` hides nothing, and should stay compiled.
    opens = len(jaxpr.eqns) > 1
    found = _find(as_graph(jaxpr, constants, scope, opens), scope)
    written, definitions, view, left = _with_checkpoints_moved(found, scope)
    inputs = [jaxpr.invars[index] for index in scope.rounded]
    context = Context(view, scope, lambda: rounding.rounded((n.eqn for n in written.nodes), inputs))
    units = _match(context)

    draft = Draft(written, (node for node in definitions if not unit_at(node)))
    for unit in units.values():
        for node in unit.definitions:
            draft.add(node)
    graph = readers.hand_out_twins(draft.finished(), units.values())

    findings, eqns = [], {}
    for node in view.nodes:
        if node in units:
            findings += [] if units[node].norm.is_absent else [Finding.of(units[node])]
        elif _has_bodies_with_norms(node.eqn, scope):
            eqns[node], inner = _rewrite_bodies(node.eqn, context)
            findings += inner
    graph = graph.with_equations({node: eqn for node, eqn in eqns.items() if eqn is not node.eqn})
    graph = weight_gradient.keep_layout(context, units.values(), graph)
    return Rewritten(None if graph is written else graph, (*findings, *left))


def as_graph(jaxpr: Any, constants: Sequence[Any], scope: Scope, opens: bool = True) -> Graph:
    """With the jitted functions opened that could hide a part of a pattern."""

    def body_of(eqn: JaxprEqn) -> Any:
        if not opens or eqn.primitive is not primitives.jit_p or not _compat.is_plain_call(eqn):
            return None
        body = _compat.body_of_call(eqn)
        is_small = len(body.eqns) <= _LARGEST_OPENED and not any(map(_is_key, body.in_avals))
        return body if is_small or _holds_norm(body, scope) else None

    known = dict(zip(jaxpr.constvars, constants, strict=False))
    return Graph(*opened(jaxpr.eqns, jaxpr.outvars, body_of), known)


def _find(written: Graph, scope: Scope) -> _Found:
    definitions, left = ([], []) if "stock" in scope.disabled else stock.find_norms(written, scope)
    for unit in (Unit.of(node.eqn) for node in written.nodes if node.eqn.primitive in _NORMS):
        if scope.convolutions_beside(unit.y) == "seen":
            unit.problem = unit.problem.with_surroundings(convolutions="seen")
        definitions.append(unit.definition())
    return _Found(written, definitions, Draft(written, definitions).finished(), left)


def _with_checkpoints_moved(found: _Found, scope: Scope) -> _Found:
    written, definitions, view, left = found
    read = functools.partial(_view_of_body, scope=dataclasses.replace(scope, rounded=frozenset()))
    has_checkpoints = any(_compat.is_checkpoint(node.eqn) for node in view.nodes)
    while has_checkpoints and (
        moved := checkpoints.tails_opened(view, read) or checkpoints.extended(view, read)
    ):
        written = Draft(written, moved).finished()
        view = Draft(written, definitions).finished()
    return _Found(written, definitions, view, left)


def _match(context: Context) -> dict[Node, Unit]:
    """The unit that each norm's node has grown into, in the order of the program."""
    found = {node: unit for node in context.graph.nodes if (unit := unit_at(node))}
    if reason := sizes.objection_to_all(context, found.values()):
        return {node: unit.declined(reason) for node, unit in found.items()}
    layers, shared = depthwise.Layers(context), pieces.Pieces(context, found.values())
    projections = projection.Projections(context, shared, found.values())
    # Backwards, so that of two norms that meet in an add, the later takes it: the other's result
    # is ready by then. But one that reads pieces gains more from its layer than folding would.
    first = (node for node, unit in found.items() if unit.is_left_to_xla and shared.joins(unit))
    units = {
        node: _grown(context, layers, shared, projections, found[node])
        for node in dict.fromkeys([*first, *reversed(found)])
    }
    context.owners |= units
    units = {node: units[node] for node in found}
    for node, unit in units.items():
        if "projection" in unit.absorbed:
            continue
        if not unit.is_left_to_xla:
            _apply((*_OUTPUT_CAST, *_BY_READERS), context, unit)
            if reason := sizes.objection_to_group_norm(context, unit) or sizes.objection(
                context, unit
            ):
                units[node] = found[node].declined(reason)
                continue
            if not shared.absorb(unit):
                _apply(_CONCATENATION, context, unit)
            if not layers.claim(unit):
                projections.load(unit)
            if unit.reason is None and not (unit.norm.activation or unit.problem.layer):
                unit.reason = obstacles.describe(context, unit)
        elif "fold" in unit.before and context.allows("max pool"):
            max_pool.keep_positions(context, unit)
    layers.absorb(units)
    projections.absorb(units.values())
    shared.leave_moments_to_producers(list(units.values()))
    pointwise.absorb(context, units)
    if context.allows("upsampling"):
        phases.absorb(context, units)
    context.owners |= {node: unit for unit in units.values() for node in unit.taken}
    for unit in units.values():
        _apply(_LAST, context, unit)
        saturation.close(context, unit)
    if context.allows("vectors"):
        vectors.merge(context, units.values())
    if context.allows(weights.NAME):  # After the vectors, which its formula needs merged.
        weights.prepare_together(context, units)
    if context.allows("updates"):
        updates.merge(context, units.values())
    return units


def _grown(
    context: Context,
    layers: depthwise.Layers,
    shared: pieces.Pieces,
    projections: projection.Projections,
    found: Unit,
) -> Unit:
    unit = found.copy()
    # An earlier `fuse` may have given it a layer, which these would step over.
    _apply(() if unit.problem.layers else _ELEMENTWISE, context, unit)
    if not unit.is_left_to_xla:
        _apply(_LAYERS, context, unit)
        unit.reason = None if unit.norm.activation or unit.problem.layer else unit.reason
    else:
        _apply(_OUTPUT_CAST, context, unit)
        if layers.claim(unit):
            _apply(_LAYERS, context, unit)
        elif projected := projections.load_pieces(unit):
            unit = projected
        elif not (shared.absorb(unit) or projections.finish(unit)):
            unit = maximum.with_layer(context, unit) or _folded(context, unit, found)
    context.settle(unit)
    return unit


def _folded(context: Context, unit: Unit, found: Unit) -> Unit:
    _apply(_EXCITATION, context, unit)
    is_gated = "excitation" in unit.before
    if context.allows("linear") and (merged := linear.in_place_of_folding(context, unit)):
        return merged
    refusal = "its layer's weights take a gate" if is_gated else fold.absorb(context, unit)
    if refusal and "max pool" not in unit.absorbed:
        _apply(_LINEAR, context, unit)
        _apply(_NEXT_LAYER, context, unit)
        if unit.problem.source or next_layer.NAME in unit.absorbed:
            return unit
        # XLA fuses the norm as it is.
        before = [name for name in unit.before if name in nvidia.NAMES]
        unit = dataclasses.replace(
            found.copy(),
            beside=unit.beside,
            notes=unit.notes,
            before=before,
            carriers=unit.carriers,
        )
    unit.reason = refusal and f"it is inference, and {refusal}"
    return unit


def _apply(patterns: Patterns, context: Context, unit: Unit) -> None:
    for name, pattern in patterns:
        if context.allows(name):
            pattern(context, unit)
            context.owners |= dict.fromkeys(unit.taken, unit)


# JAX's compilation caches are keyed by the identity of a `jit`'s or a loop's body.
_bodies: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _once_for_each_body(function: Callable[..., Any]) -> Callable[..., Any]:
    """What it returns must not hold the body, which would then live for ever."""

    def remembered(body: Any, scope: Scope) -> Any:
        known = _bodies.setdefault(body, {})
        if (function, scope) not in known:
            known[function, scope] = function(body, scope)
        return known[function, scope]

    return remembered


@_once_for_each_body
def _holds_norm(body: Any, scope: Scope) -> bool:
    wanted = _NORMS + stock.ROOTS * ("stock" not in scope.disabled)
    return any(e.primitive in wanted or _has_bodies_with_norms(e, scope) for e in body.eqns)


@_once_for_each_body
def _convolved(body: Any, scope: Scope) -> frozenset[Any]:
    sizes: set[Any] = set()
    for eqn in body.eqns:
        if eqn.primitive is primitives.conv_general_dilated_p:
            sizes.update(type_of(value).size for value in (eqn.invars[0], *eqn.outvars))
        sizes.update(*(_convolved(inner, scope) for inner in _compat.bodies(eqn)))
    return frozenset(sizes)


@_once_for_each_body
def _footprint(body: Any, scope: Scope) -> int:
    layers = (eqn for eqn in body.eqns if eqn.primitive.name in LAYERS)
    sizes = (type_of(value).size for eqn in layers for value in (*eqn.invars, *eqn.outvars))
    nested = (_footprint(inner, scope) for eqn in body.eqns for inner in _compat.bodies(eqn))
    return sum(size for size in sizes if isinstance(size, int)) + sum(nested)


@_once_for_each_body
def _view_of_body(body: Any, scope: Scope) -> Graph:
    closed = _compat.closed(body)
    return _find(as_graph(closed.jaxpr, closed.consts, scope), scope).view


@_once_for_each_body
def _rewritten_body(body: Any, scope: Scope) -> tuple[Any, tuple[Finding, ...]]:
    closed = _compat.closed(body)
    graph, findings = rewrite(closed.jaxpr, closed.consts, scope)
    return graph and _compat.in_form_of(body, as_jaxpr(graph, closed.jaxpr)), findings


def _has_bodies_with_norms(eqn: JaxprEqn, scope: Scope) -> bool:
    return any(_holds_norm(body, _inside(eqn, scope)) for body in _compat.bodies(eqn))


def _inside(eqn: JaxprEqn, scope: Scope) -> Scope:
    keeps_stock = not _compat.is_control_flow(eqn) or _compat.is_differentiated(eqn)
    return dataclasses.replace(
        scope, disabled=scope.disabled | ({"stock"} if keeps_stock else set()), rounded=frozenset()
    )


def _rewrite_bodies(eqn: JaxprEqn, context: Context) -> tuple[JaxprEqn, list[Finding]]:
    """Of a loop, a branch, a checkpoint or another call."""
    findings: list[Finding] = []

    def visit(body: Any) -> Any:
        rounded = rounding.positions(eqn, _compat.closed(body).jaxpr, context.rounded())
        rewritten, found = _rewritten_body(
            body, dataclasses.replace(_inside(eqn, context.scope), rounded=rounded)
        )
        findings.extend(finding.within(str(eqn.source_info.name_stack)) for finding in found)
        return rewritten or body

    changed = _compat.in_scope_of(eqn, lambda: _compat.map_bodies(eqn, visit))
    is_same = all(map(operator.is_, _compat.bodies(eqn), _compat.bodies(changed)))
    return eqn if is_same else changed, findings


def _is_key(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return dtype == jnp.uint32 or jax.dtypes.issubdtype(dtype or int, jax.dtypes.extended)
