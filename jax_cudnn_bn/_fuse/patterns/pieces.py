"""A norm reads the pieces of a concatenation where they lie.

In a DenseNet every norm reads all earlier features. A piece's moments are the same for each of
them, so one call finds those, and its gradient takes what comes through them just once.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import carrying, deciding, draft, matching, views
from jax_cudnn_bn._fuse.graph import Graph, type_of, variables
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.nvidia import Operation
from jax_cudnn_bn._fuse.unit import Measurement, Operand, Result, Unit, bind
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._kernels import cuda, layout
from jax_cudnn_bn._kernels.pieces import MOST_PIECES
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.concatenation import Concatenation
from jax_cudnn_bn._ops.finishing import Finishing
from jax_cudnn_bn._ops.layer import with_channels
from jax_cudnn_bn._ops.operands import STATS, Arrays, without
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives import stages

_PRODUCTS = (primitives.conv_general_dilated_p, primitives.dot_general_p)
# More than the shared memory of a large card holds.
_LEAST_UNSHARED_BYTES = 32 << 20


class Pieces:
    """Those of one graph, with the calls that measure them."""

    def __init__(self, context: Context, units: Iterable[Unit]) -> None:
        self._context, self._joined = context, _concatenations(context.graph)
        inputs = filter(None, map(self._input_of, units))
        self._readers = collections.Counter(p for _, pieces in inputs for p in set(pieces))
        self._measured: dict[Any, tuple[Measurement, dict[str, Var]]] = {}

    def absorb(self, unit: Unit) -> bool:
        """Whether it has taken a unit that has grown as far as it can."""
        found = self._context.allows("pieces") and self._input_of(unit)
        if not found or unit.problem.layers or "offset" in unit.operands:
            return False
        head, pieces = found
        widths = _widths(unit, head, pieces)
        shared = sum(n for piece, n in zip(pieces, widths, strict=True) if self._readers[piece] > 1)
        is_shared = 0 < sum(widths) <= 2 * shared
        gains = unit.is_training or (unit.norm.frozen and len(pieces) > 1)
        if not gains or not (is_shared or self._gains_alone(unit, head.start, pieces)):
            return False
        if reason := _refusal(unit, _with_source(unit.problem, Concatenation(widths))):
            unit.notes += [f"the concatenation before it is written: {reason}"] * (len(pieces) > 1)
            return False

        if unit.is_training:
            moments = [
                self._moments(unit, head, *pair) for pair in zip(pieces, widths, strict=True)
            ]
            unit.take_statistics(
                {name: Operand(tuple(own[name] for own in moments), _joined) for name in STATS}
            )
        _read(unit, head, pieces, is_repeated=is_shared)
        return True

    def leave_moments_to_producers(self, units: Sequence[Unit]) -> None:
        """A piece that one of our layers stores is measured on its way."""
        carriers = (own for unit in units for own in (unit, *unit.carriers))
        producers = {own.y: own for own in carriers if _can_measure(own)}
        found = set()
        for (piece, axis, *_), (call, _) in self._measured.items():
            carrier = producers.get(piece)
            if not carrier or (carrier.tail.labels[axis],) != carrier.problem.stats_axes:
                continue
            if given := carrying.moments(carrier, call.problem):
                # The last unit's definitions come last, and so win.
                units[-1].beside += [carrying.handed_on(call, given), carrier.definition()]
                found.add(call)
        for unit in units:
            unit.measurement = None if unit.measurement in found else unit.measurement

    def joins(self, unit: Unit) -> bool:
        """Whether its x is a concatenation along the channels."""
        found = self._input_of(unit)
        return found is not None and len(found[1]) > 1

    def axis_of(self, value: Var) -> int | None:
        """Along which a concatenation makes it, if one does."""
        return next((a for a in range(type_of(value).ndim) if (value, a) in self._joined), None)

    def reading(self, unit: Unit) -> Unit | None:
        """A copy of a frozen unit that reads its x in pieces, whether or not that alone pays."""
        found = self._context.allows("pieces") and self._input_of(unit)
        if not found or len(found[1]) < 2 or unit.problem.layers or "offset" in unit.operands:
            return None
        if _refusal(unit, _with_source(unit.problem, Concatenation(_widths(unit, *found)))):
            return None
        _read(copy := unit.copy(), *found, is_repeated=False)
        return copy

    def _gains_alone(self, unit: Unit, joined: Var, pieces: list[Var]) -> bool:
        """It spares the concatenation and its gradient's slices, but x cannot stay on the chip."""
        graph, scope = self._context.graph, self._context.scope
        if not unit.is_training or len(pieces) < 2 or not graph.only_reader(joined):
            return False
        return scope.is_large(joined, unit.problem.dtype, _LEAST_UNSHARED_BYTES)

    def _input_of(self, unit: Unit) -> tuple[Path, list[Var]] | None:
        """The pieces of a batch norm's x, and the path from there to the call."""
        if not self._joined or unit.head is None or unit.norm.is_per_example:
            return None
        head = matching.upstream(self._context.graph, unit.head.start) + unit.head
        axes = [head.labels[axis] for axis in unit.problem.stats_axes]
        if len(axes) != 1 or axes[0] is None or type_of(head.start).dtype != unit.problem.dtype:
            return None
        return head, self._joined.get((head.start, axes[0]), [head.start])

    def _moments(self, unit: Unit, head: Path, piece: Var, width: int) -> dict[str, Var]:
        (axis,), problem = unit.problem.stats_axes, unit.problem
        key = piece, head.labels[axis], problem.norm.replicas, problem.settings
        if key not in self._measured:
            shape = with_channels(problem.shape, (axis,), width)
            own = problem.bare(problem.dtype).replace(x_shape=shape)
            moments = unit.statistics(width)
            run = functools.partial(bind, stages.OF_STAGE["moments"])
            results = {value: Result(name) for name, value in moments.items()}
            call = Measurement(unit.place, own, {"x": Operand((piece,), head.follow)}, results, run)
            unit.beside.append(call.definition())
            self._measured[key] = call, moments
        unit.measurement, moments = self._measured[key]
        return moments


def repeat_for_backward(context: Context, unit: Unit) -> None:
    """The layer after the norm gets y again for its weights' gradient.

    Keeping every y would keep a shared piece as often as it is read.
    """
    source = unit.problem.source
    if not isinstance(source, Concatenation) or not source.is_repeated or unit.problem.layer:
        return
    path = matching.downstream(context.graph, unit.y, views.is_reshape)
    node = context.graph.only_reader(path.end)
    if not node or not context.is_free(node):
        return
    if node.eqn.primitive not in _PRODUCTS or node.eqn.invars[0] is not path.end:
        return
    weights, layer, tail, run = node.eqn.invars[1], Operation.of(node), unit.tail + path, unit.run
    if context.draft.needs([weights], unit.results):
        return

    def normalise_and_multiply(arrays: Arrays, call: Call) -> Arrays:
        # Behind a barrier, XLA would lay the weights out once more.
        @functools.partial(jax.checkpoint, prevent_cse=(True, False))
        def product(arrays: Arrays, weights: jax.Array) -> jax.Array:
            y = tail.follow(run(arrays, call)["y"])
            return layer(draft.conformed(y, type_of(tail.end)), weights)

        return arrays | {"y": product(without(arrays, "weights"), arrays["weights"])}

    unit.operands["weights"], unit.run = Operand((weights,)), normalise_and_multiply
    unit.tail = Path(tail.start, node.result)
    unit.taken.append(node)
    unit.notes.append("it runs again backward, to save memory")
    context.settle(unit)


def _can_measure(unit: Unit) -> bool:
    layer = unit.problem.layer
    return isinstance(layer, Finishing) and not layer.is_centred


def _widths(unit: Unit, head: Path, pieces: list[Var]) -> tuple[int, ...]:
    (axis,) = unit.problem.stats_axes
    return tuple(type_of(piece).shape[head.labels[axis] or 0] for piece in pieces)


def _with_source(problem: Problem, source: Concatenation) -> Problem:
    shape = with_channels(problem.shape, problem.stats_axes, source.widths[0])
    return problem.replace(source=source, x_shape=shape)


def _read(unit: Unit, head: Path, pieces: list[Var], *, is_repeated: bool) -> None:
    source = Concatenation(_widths(unit, head, pieces), is_repeated=is_repeated)
    names = "x", *source.parameters
    unit.operands |= {n: Operand((p,), head.follow) for n, p in zip(names, pieces, strict=True)}
    unit.take_source(_with_source(unit.problem, source).with_settings(forward_mode=True), "pieces")
    unit.head = None


def _refusal(unit: Unit, problem: Problem) -> str | None:
    if layout.transposed(deciding.joined(unit.problem)).dims.inner != 1:
        return "the kernels read its pieces only with channels last"
    if any(type_of(unit.tail.start).sharding.spec[axis] for axis in problem.stats_axes):
        return "its channels are sharded"
    return deciding.refusal(dataclasses.replace(unit, primitive=stages.inference), problem)


def _joined(*vectors: jax.Array) -> jax.Array:
    return lax.concatenate(vectors, 0)


def _concatenations(graph: Graph) -> dict[tuple[Var, int], list[Var]]:
    """The pieces of each, by its result and axis. Nested ones come apart while the kernels fit."""
    found: dict[tuple[Var, int], list[Var]] = {}
    for node in graph.nodes:
        if node.eqn.primitive is not primitives.concatenate_p:
            continue
        axis, operands = node.eqn.params["dimension"], variables(node.eqn.invars)
        widths = [type_of(operand).shape[axis] for operand in operands]
        is_whole = all(isinstance(n, int) and n and n % cuda.LANES == 0 for n in widths)
        if is_whole and len(operands) == len(node.eqn.invars):
            pieces = [piece for value in operands for piece in found.get((value, axis), [value])]
            found[node.result, axis] = pieces if len(pieces) <= MOST_PIECES else operands
    return found
