"""A 1×1 convolution or dense layer with few outputs carries the norms beside it.

It applies the norm before it as it loads, so that norm's output is never stored. It can read a
concatenation's pieces, with or without a norm. As it stores, it measures for the norm after it, or
applies that norm if it is frozen.
"""

import dataclasses
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from jax_cudnn_bn._fuse import carrying, deciding, matching, views
from jax_cudnn_bn._fuse.convolutions import matrix
from jax_cudnn_bn._fuse.graph import Node, type_of, variables
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns.pieces import Pieces
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._fuse.views import Move, Path
from jax_cudnn_bn._ops.concatenation import Concatenation
from jax_cudnn_bn._ops.projection import Projection

_NAME = "projection"
# A norm that finds its own statistics then needs two passes more, which its own kernel spares it
# while it can keep x on the chip. With more outputs, the products take what is gained.
_LEAST_UNMEASURED_BYTES = 32 << 20
_MOST_UNMEASURED_CHANNELS = 64


class _Layer(NamedTuple):
    """`path` leads from a unit's y to its result, which has its channels along `axis`."""

    path: Path
    axis: int
    record: Projection
    weights: Operand


class Projections:
    """Those of one graph. The ones that read a concatenation itself are taken at once."""

    def __init__(self, context: Context, pieces: Pieces, units: Iterable[Unit]) -> None:
        self._context, self._pieces = context, pieces
        self._carriers: dict[Var, Unit] = {}
        for unit in units if context.allows(_NAME) else ():
            if found := matching.layer_before(context.graph, unit.head):
                self._load_concatenation(found[1])

    def load(self, unit: Unit) -> bool:
        """Whether a unit that has grown as far as it can takes the layer after it."""
        context, problem = self._context, unit.problem
        is_open = (
            isinstance(problem.source, Concatenation | None)
            and not (problem.layer or problem.has_offset or unit.norm.is_per_example)
            and type_of(unit.y).dtype == problem.dtype
        )
        layer = _layer_after(context, unit) if is_open and context.allows(_NAME) else None
        if layer is None:
            return False
        # One that widens gains more from the norm after it, as a merged layer.
        (inputs,), channels = problem.stats_shape, layer.record.channels
        is_known = isinstance(inputs, int) and isinstance(channels, int)
        if not is_known or (channels > inputs and not problem.source):
            return False
        if reason := self._refusal(unit, layer):
            unit.notes.append(f"the layer after it stays: {reason}")
            return False
        unit.operands["weights"] = layer.weights
        carrying.take_layer(unit, layer.record, unit.tail + layer.path, layer.path.nodes, _NAME)
        self._carriers[layer.path.end] = unit
        context.settle(unit)
        return True

    def load_pieces(self, unit: Unit) -> Unit | None:
        """A frozen unit that reads a concatenation in place and takes its layer, if it can."""
        reading = self._pieces.reading(unit)
        return reading if reading and self.load(reading) else None

    def finish(self, unit: Unit) -> bool:
        """Whether the layer before a frozen norm applies it."""
        found = self._carrier_of(unit)
        if not found or not carrying.can_be_finished(self._context, unit):
            return False
        carrier, link = found
        assert isinstance(carrier.problem.layer, Projection)
        layer = dataclasses.replace(carrier.problem.layer, activation=unit.norm.activation)
        vectors = [unit.operands[name] for name in carrying.VECTORS]
        if carrying.waits(self._context, vectors, carrier):
            return False
        if deciding.refusal(carrier, carrier.problem.replace(layer=layer)):
            return False
        carrying.finish(carrier, unit, link, _NAME)
        self._context.settle(carrier)
        return True

    def absorb(self, units: Collection[Unit]) -> None:
        """`units` are in the order of the program."""
        context = self._context
        for unit in units:
            found = self._carrier_of(unit)
            # A norm with a kernel of its own would gain nothing.
            if found and not unit.norm.frozen and unit.problem.layer:
                carrying.measure(found[0], unit, _NAME)
                context.settle(found[0])
            self._report(unit)

    def _load_concatenation(self, node: Node) -> None:
        graph = self._context.graph
        for joined in variables(node.eqn.invars):
            axis = self._pieces.axis_of(joined)
            if axis is not None and graph.only_reader(joined):
                carrier = carrying.without_norm(self._context, node, joined, axis)
                carrier.head = Path.at(joined)
                carrier.taken += filter(None, [graph.producer(joined)])
                self.load_pieces(carrier)

    def _refusal(self, unit: Unit, layer: _Layer) -> str | None:
        if any(type_of(unit.tail.start).sharding.spec[a] for a in unit.problem.stats_axes):
            return "its inputs are sharded"
        scope = self._context.scope
        is_large = scope.is_large(unit.y, unit.problem.dtype, _LEAST_UNMEASURED_BYTES)
        pays = is_large and layer.record.channels <= _MOST_UNMEASURED_CHANNELS
        if not (pays or scope.ignores_sizes or self._is_measured(unit)):
            return "at this size, the norm's own kernel and XLA's product are faster"
        reason = matrix.unlike_the_kernels(layer.path.nodes[-1].eqn, layer.axis)
        return reason or deciding.refusal(unit, unit.problem.replace(layer=layer.record))

    def _carrier_of(self, unit: Unit) -> tuple[Unit, Path] | None:
        """It comes with the path from its result to the unit's x."""
        link = carrying.link_to(self._context, unit) if self._carriers else None
        if not link or (carrier := self._carriers.get(link.start)) is None:
            return None
        labels = [(carrier.tail + link).labels[axis] for axis in unit.problem.stats_axes]
        return (carrier, link) if tuple(labels) == carrier.problem.stats_axes else None

    def _is_measured(self, unit: Unit) -> bool:
        """Whether its statistics are given, or the layer before it will find them."""
        link = carrying.link_to(self._context, unit)
        producer = link and self._context.graph.producer(link.start)
        return (
            not unit.is_training
            or producer in self._context.reserved
            or bool(self._carrier_of(unit))
        )

    def _report(self, unit: Unit) -> None:
        """A call with no norm of its own is listed with the norm after it."""
        found = matching.layer_before(self._context.graph, unit.head)
        carrier = found and self._carriers.get(found[1].result)
        if carrier and carrier.norm.is_absent:
            unit.beside.append(carrier.definition())
            unit.before[:0] = ["pieces", *[_NAME] * (_NAME not in unit.before)]
        if carrier and (carrier.norm.is_absent or unit.is_carried):
            unit.carriers.append(carrier)


def _layer_after(context: Context, unit: Unit) -> _Layer | None:
    """The one that alone reads y, along the norm's channels and with no stride."""
    graph = context.graph
    path = matching.downstream(graph, unit.y, views.is_reshape)
    node = graph.only_reader(path.end)
    axis = matrix.channel_axis(node.eqn, path.end) if node and context.is_free(node) else None
    if not node or axis is None or not (product := matrix.read(graph, node.eqn, axis)):
        return None
    if product.x.sources != (path.end,) or None in product.labels:
        return None
    move, weights = Move(path.end.aval, node.result.aval, product.labels), product.weights
    path += Path(path.end, node.result, (move,), (node,))
    is_aligned = unit.problem.stats_axes == ((unit.tail + path).labels[axis],)
    if not is_aligned or carrying.waits(context, [weights], unit):
        return None
    record = Projection(type_of(node.result).shape[axis], matrix.precision(node.eqn))
    wide = weights._replace(make=lambda array: weights.make(array).astype(np.float32))
    return _Layer(path, axis, record, wide)
