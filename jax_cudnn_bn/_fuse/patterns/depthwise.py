"""A depthwise layer carries the norms beside it.

It joins the call of the norm before it, which it applies as it loads. Without one it gets a call
of its own. As it stores, it measures for the norm after it, or applies that norm if it is frozen.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import Var

from jax_cudnn_bn._fuse import deciding, matching, views
from jax_cudnn_bn._fuse.convolutions import depthwise
from jax_cudnn_bn._fuse.convolutions.depthwise import Convolution
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns import activation, squeeze
from jax_cudnn_bn._fuse.unit import Operand, Result, Unit, bind
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.call import Call, Norm, Surroundings
from jax_cudnn_bn._ops.identity import Identity
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives import stages

_VECTORS = {"scale": 1, "bias": 0, "mean": 0, "var": 1}


@dataclasses.dataclass(eq=False)
class _Layer:
    """A convolution that the kernels will run, and the units that it carries."""

    convolution: Convolution
    before: Unit | None = None
    after: Unit | None = None


class Layers:
    """Those of one graph. Their nodes are set aside before any norm grows."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._found: list[tuple[Node, _Layer | str]] = []
        if context.allows("depthwise") and context.owners:
            for node, found in depthwise.find_all(context.graph):
                self._found.append((node, found if isinstance(found, str) else self._tried(found)))
        layers = [layer for _, layer in self._found if isinstance(layer, _Layer)]
        self._by_input = {layer.convolution.path.start: layer for layer in layers}
        self._by_result = {layer.convolution.path.end: layer for layer in layers}

    def claim(self, unit: Unit) -> bool:
        """Whether a layer will carry a unit that has grown as far as it can."""
        graph, found = self._context.graph, self._layer_before(unit)
        if found and not unit.norm.frozen:
            found[0].after = unit
        elif found and unit.head and graph.only_reader(unit.head.start) and _is_plain(unit):
            found[0].after = unit
            return True
        path = matching.downstream(graph, unit.y, views.is_reshape)
        layer = self._by_input.get(path.end)
        if layer and graph.only_reader(path.end) and self._may_load(unit, layer):
            layer.before = unit
        return bool(layer and layer.before is unit)

    def absorb(self, units: dict[Node, Unit]) -> None:
        """`units` are in the order of the program."""
        rank, pending = self._context.graph.rank, list(units)[::-1]
        for node, layer in self._found:
            while len(pending) > 1 and rank[pending[-1]] < rank[node]:
                pending.pop()
            if isinstance(layer, str):
                units[pending[-1]].notes.append(f"a depthwise layer near it stays: {layer}")
            else:
                self._absorb(layer, units[pending[-1]])
        for unit in units.values():
            if (
                "depthwise" in unit.before
                and unit.primitive is stages.inference
                and not unit.is_carried
            ):
                _stream(self._context, unit)

    def _tried(self, convolution: Convolution) -> _Layer | str:
        alone = _without_norm(self._context, convolution)
        if reason := deciding.refusal(alone, alone.problem.replace(layer=convolution.record)):
            return reason
        self._context.reserved.update(convolution.path.nodes)
        return _Layer(convolution)

    def _layer_before(self, unit: Unit) -> tuple[_Layer, Path] | None:
        """It comes with the path from its result to the unit's x."""
        if unit.head is None or unit.problem.layers or "offset" in unit.operands:
            return None
        if unit.norm.is_per_example:  # The layer would measure the whole batch's channels.
            return None
        path = matching.upstream(self._context.graph, unit.head.start) + unit.head
        if (layer := self._by_result.get(path.start)) is None:
            return None
        labels = (layer.convolution.path + path).labels
        is_aligned = [labels[a] for a in unit.problem.stats_axes] == [
            layer.convolution.channel_axis
        ]
        return (layer, path) if is_aligned else None

    def _may_load(self, unit: Unit, layer: _Layer) -> bool:
        convolution = self._on_axes_of(unit, layer)
        return (
            convolution is not None
            and _is_plain(unit)
            and not unit.norm.is_per_example
            and unit.problem.stats_axes == (convolution.channel_axis,)
            and not self._waits(list(convolution.operands.values()), unit.y, *unit.results)
            and not deciding.refusal(unit, unit.problem.replace(layer=convolution.record))
        )

    def _waits(self, operands: Sequence[Operand], *values: Var) -> bool:
        sources = [source for operand in operands for source in operand.sources]
        return self._context.draft.needs(sources, values)

    def _on_axes_of(self, unit: Unit, layer: _Layer) -> Convolution | None:
        path = matching.downstream(self._context.graph, unit.y, views.is_reshape)
        return layer.convolution.behind(unit.tail + path)

    def _absorb(self, layer: _Layer, nearest: Unit) -> None:
        before, after = layer.before, layer.after
        link = after and self._layer_before(after)
        needed = [after.operands[n] for n in _VECTORS] if after and after.norm.frozen else []
        if before and self._waits(needed, before.y, *before.results):
            before = None
        carrier = before or _without_norm(self._context, layer.convolution)
        convolution = self._on_axes_of(carrier, layer) if before else layer.convolution
        assert convolution
        carrier.tail = convolution.path
        carrier.taken += convolution.path.nodes
        carrier.operands |= convolution.operands
        carrier.problem = carrier.problem.replace(layer=convolution.record).with_settings(
            forward_mode=True
        )
        carrier.absorbed.append("depthwise")
        carrier.reason = None
        if after and link and after.norm.frozen:
            _finish(carrier, after, link[1])
        elif after and link:
            _measure(self._context.graph, carrier, after)
        if not before:
            (after or nearest).beside.append(carrier.definition())
        if not before or (after and after.is_carried):
            (after or nearest).carriers.append(carrier)
        self._context.settle(carrier)


def _is_plain(unit: Unit) -> bool:
    """Whether it is a norm and at most an activation, in one type."""
    problem = unit.problem
    has_more = problem.layers or problem.has_offset or not problem.is_plain
    return not has_more and type_of(unit.y).dtype == problem.dtype


def _without_norm(context: Context, convolution: Convolution) -> Unit:
    """A norm that changes nothing, on the convolution's input."""
    x, axis = convolution.path.start, convolution.channel_axis
    absent = Norm((axis,), type_of(x).dtype, 0, frozen=True, is_stock=True, is_absent=True)
    call = Call(absent, context.scope.settings, Surroundings(convolutions="seen"))
    problem = Problem.of(call, {"x": type_of(x)})
    full = functools.partial(jnp.full, problem.stats_shape, dtype=problem.stats_dtype)
    operands = {name: Operand((), functools.partial(full, n)) for name, n in _VECTORS.items()}
    operands, run = {"x": Operand((x,))} | operands, functools.partial(bind, stages.inference)
    return Unit(
        convolution.node.eqn, stages.inference, problem, operands, None, Path.at(x), {}, run
    )


def _measure(graph: Graph, carrier: Unit, unit: Unit) -> None:
    """The unit's statistics come from the carrier, and it is left to apply them."""
    measured = unit.measurement or unit
    replicas = measured.problem.norm.replicas
    if not (unit.is_training or unit.measurement) or measured.problem.mask_shape:
        return
    if carrier.is_training and carrier.norm.replicas != replicas:
        return
    carrier.problem = carrier.problem.replace(measures=True).with_norm(replicas=replicas)
    moments = carrier.statistics(*carrier.problem.stats_shape)
    carrier.results |= {value: Result(f"y_{name}") for name, value in moments.items()}
    given = {name: Operand((value,)) for name, value in moments.items()}
    if unit.measurement:
        handed_on = dataclasses.replace(unit.measurement, operands=given, run=lambda a, _: a)
        unit.beside.append(handed_on.definition())
        unit.measurement = None
    else:
        unit.take_statistics(given)
    unit.before.insert(0, "depthwise")


def _finish(carrier: Unit, unit: Unit, link: Path) -> None:
    """The carrier applies the unit's frozen norm, and defines its y."""
    own, theirs, layer = carrier.operands, unit.operands, carrier.problem.layer
    inverse_deviation = functools.partial(norm.inverse_deviation, unit.problem)
    centre = (
        theirs["mean"].combined(jnp.subtract, own["shift"]) if "shift" in own else theirs["mean"]
    )
    gain = theirs["scale"].combined(
        lambda scale, var: scale * inverse_deviation(var), theirs["var"]
    )
    own |= {"gain": gain, "centre": centre, "shift": theirs["bias"]}
    layer = dataclasses.replace(
        layer, finishes=True, is_centred=True, activation=unit.norm.activation
    )  # type: ignore[type-var]
    carrier.problem = carrier.problem.replace(layer=layer)
    carrier.tail += link + unit.tail
    unit.is_carried, unit.reason = True, None
    unit.before.insert(0, "depthwise")


def _stream(context: Context, unit: Unit) -> None:
    """For a norm that is left to apply a layer's moments. That layer reads its dx from memory."""
    problem = unit.problem.replace(layer=Identity()).with_settings(forward_mode=True)
    if problem.surroundings.reader == "unknown" and activation.is_left_after(context.graph, unit):
        return
    if unit.problem.layers or deciding.refusal(unit, problem):
        return
    unit.problem = problem
    if context.allows("squeeze"):
        squeeze.absorb(context, unit)
    context.settle(unit)
