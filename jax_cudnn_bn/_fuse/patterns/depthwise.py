"""A depthwise layer carries the norms beside it.

It joins the call of the norm before it, which it applies as it loads. Without one it gets a call
of its own. As it stores, it measures for the norm after it, or applies that norm if it is frozen.
"""

import dataclasses

from jax_cudnn_bn._fuse import carrying, deciding, matching, views
from jax_cudnn_bn._fuse.convolutions import depthwise
from jax_cudnn_bn._fuse.convolutions.windows import Convolution
from jax_cudnn_bn._fuse.graph import Node
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns import activation, sizes, squeeze
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops.identity import Identity
from jax_cudnn_bn._primitives import stages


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
        elif found and carrying.can_be_finished(self._context, unit):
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
            if "depthwise" in unit.before:
                _stream(self._context, unit)

    def _tried(self, convolution: Convolution) -> _Layer | str:
        alone = convolution.alone(self._context)
        if reason := deciding.refusal(
            alone, alone.problem.replace(layer=depthwise.record(convolution))
        ):
            return reason
        self._context.reserved.update(convolution.path.nodes)
        return _Layer(convolution)

    def _layer_before(self, unit: Unit) -> tuple[_Layer, Path] | None:
        """It comes with the path from its result to the unit's x."""
        path = carrying.link_to(self._context, unit)
        if not path or (layer := self._by_result.get(path.start)) is None:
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
            and carrying.is_plain(unit)
            and not unit.norm.is_per_example
            and unit.problem.stats_axes == (convolution.channel_axis,)
            and not carrying.waits(self._context, list(convolution.operands.values()), unit)
            and not deciding.refusal(
                unit, unit.problem.replace(layer=depthwise.record(convolution))
            )
        )

    def _on_axes_of(self, unit: Unit, layer: _Layer) -> Convolution | None:
        path = matching.downstream(self._context.graph, unit.y, views.is_reshape)
        return layer.convolution.behind(unit.tail + path)

    def _absorb(self, layer: _Layer, nearest: Unit) -> None:
        before, after = layer.before, layer.after
        link = after and self._layer_before(after)
        needed = (
            [after.operands[n] for n in carrying.VECTORS] if after and after.norm.frozen else []
        )
        if before and carrying.waits(self._context, needed, before):
            before = None
        carrier = before or layer.convolution.alone(self._context)
        convolution = self._on_axes_of(carrier, layer) if before else layer.convolution
        assert convolution
        carrier.operands |= convolution.operands
        path = convolution.path
        carrying.take_layer(carrier, depthwise.record(convolution), path, path.nodes, "depthwise")
        footprint = sizes.footprint(self._context, carrier)
        carrier.problem = carrier.problem.with_surroundings(footprint=footprint)
        if after and link and after.norm.frozen:
            carrying.finish(carrier, after, link[1], "depthwise")
        elif after and link:
            carrying.measure(carrier, after, "depthwise")
        if not before:
            (after or nearest).beside.append(carrier.definition())
        if not before or (after and after.is_carried):
            (after or nearest).carriers.append(carrier)
        self._context.settle(carrier)


def _stream(context: Context, unit: Unit) -> None:
    """For a norm that is left to apply a layer's moments. That layer reads its dx from memory."""
    if unit.primitive is not stages.inference or unit.is_carried:
        return
    problem = unit.problem.replace(layer=Identity()).with_settings(forward_mode=True)
    if problem.surroundings.reader == "unknown" and activation.is_left_after(context.graph, unit):
        return
    if unit.problem.layers or deciding.refusal(unit, problem):
        return
    unit.problem = problem
    if context.allows("squeeze"):
        squeeze.absorb(context, unit)
    context.settle(unit)
