"""A 1×1 convolution or dense layer with few outputs carries the norms beside it.

It applies the norm before it as it loads, so that norm's output is never stored. It can read a
concatenation's pieces, with or without a norm. As it stores, it measures for the norm after it, or
applies that norm if it is frozen.
"""

import dataclasses
from collections.abc import Collection, Iterable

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
        path = matching.downstream(context.graph, unit.y, views.is_reshape)
        node = context.graph.only_reader(path.end)
        if not (context.allows(_NAME) and is_open and node and context.is_free(node)):
            return False
        axis = matrix.channel_axis(node.eqn, path.end)
        product = None if axis is None else matrix.read(context.graph, node.eqn, axis)
        if (
            axis is None
            or not product
            or product.x.sources != (path.end,)
            or None in product.labels
        ):
            return False
        move = Move(path.end.aval, node.result.aval, product.labels)
        path += Path(path.end, node.result, (move,), (node,))
        if problem.stats_axes != ((unit.tail + path).labels[axis],) or carrying.waits(
            context, [product.weights], unit
        ):
            return False
        # One that widens gains more from the norm after it, as a merged layer.
        (inputs,), channels = problem.stats_shape, type_of(node.result).shape[axis]
        is_known = isinstance(inputs, int) and isinstance(channels, int)
        if not is_known or (channels > inputs and not problem.source):
            return False
        if reason := self._refusal(unit, node, axis):
            unit.notes.append(f"the layer after it stays: {reason}")
            return False
        weights = product.weights
        unit.operands["weights"] = Operand(
            weights.sources, lambda array: weights.make(array).astype(np.float32)
        )
        carrying.take_layer(unit, _record(node, axis), unit.tail + path, path.nodes, _NAME)
        self._carriers[node.result] = unit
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

    def _refusal(self, unit: Unit, node: Node, axis: int) -> str | None:
        if any(type_of(unit.tail.start).sharding.spec[a] for a in unit.problem.stats_axes):
            return "its inputs are sharded"
        scope, channels = self._context.scope, type_of(node.result).shape[axis]
        pays = channels <= _MOST_UNMEASURED_CHANNELS and scope.is_large(
            unit.y, unit.problem.dtype, _LEAST_UNMEASURED_BYTES
        )
        if not (pays or scope.ignores_sizes or self._is_measured(unit)):
            return "at this size, the norm's own kernel and XLA's product are faster"
        return matrix.unlike_the_kernels(node.eqn, axis) or deciding.refusal(
            unit, unit.problem.replace(layer=_record(node, axis))
        )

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


def _record(node: Node, axis: int) -> Projection:
    return Projection(type_of(node.result).shape[axis], matrix.precision(node.eqn))
