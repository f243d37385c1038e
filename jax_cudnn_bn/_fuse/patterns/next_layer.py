"""A merged layer applies the norm before it as it loads, so that norm's output is never stored.

The norm keeps its call, for its statistics and its gradient. XLA drops what would compute its y.
"""

import dataclasses

import jax
from jax import lax

from jax_cudnn_bn._fuse import carrying, deciding, matching, views
from jax_cudnn_bn._fuse.convolutions import matrix
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Operand, Result, Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops.pointwise import INPUT_NORM, Pointwise
from jax_cudnn_bn._ops.stand_in import standing_in

NAME = "next layer"


def absorb_in_training(context: Context, unit: Unit) -> None:
    if unit.is_training and not unit.is_declined and "x" in unit.operands:
        absorb(context, unit)


def absorb(context: Context, unit: Unit) -> None:
    path = matching.downstream(context.graph, unit.y, views.is_reshape)
    carrier = carrying.is_plain(unit) and _reader(context, unit, path)
    if not carrier:
        return
    layer = carrier.problem.source
    assert isinstance(layer, Pointwise)
    layer = dataclasses.replace(layer, loads_norm=True, input_activation=unit.norm.activation)
    problem = carrier.problem.replace(source=layer)
    # A layer that XLA repeats backward can repeat the norm too, but none leaves the kernels for it.
    is_repeated = deciding.obstacle_to_kernels(carrier, carrier.problem)
    ask = deciding.refusal if is_repeated else deciding.obstacle_to_kernels
    if reason := ask(carrier, problem):
        unit.notes.append(f"the layer after it does not apply it: {reason}")
        return
    x, rows, way = unit.operands["x"], carrier.operands["x"], unit.tail + path

    def in_place_of_y(x: jax.Array, y: jax.Array) -> jax.Array:
        return standing_in(rows.make(way.follow(x)), y)

    carrier.operands["x"] = x.combined(in_place_of_y, rows)
    carrier.operands |= zip(INPUT_NORM, map(_as_constant, _vectors(unit)), strict=True)
    carrier.problem = problem
    unit.problem = unit.problem.with_surroundings(reader="layer")
    unit.carriers.append(carrier)
    unit.absorbed.append(NAME)
    context.settle(unit)
    context.settle(carrier)


def _vectors(unit: Unit) -> tuple[Operand, ...]:
    given = dict(unit.operands)
    for name, value in (
        unit.statistics(*unit.problem.stats_shape).items() if unit.is_training else ()
    ):
        unit.results[value], given[name] = Result(name), Operand((value,))
    return carrying.gain(dataclasses.replace(unit, operands=given)), given["mean"], given["bias"]


def _as_constant(vector: Operand) -> Operand:
    return Operand(vector.sources, lambda *arrays: lax.stop_gradient(vector.make(*arrays)))


def _reader(context: Context, unit: Unit, path: Path) -> Unit | None:
    """The unit whose merged layer alone reads y, and sums over its channels."""
    node = context.graph.only_reader(path.end)
    carrier = context.owners.get(node) if node else None
    if not (node and carrier) or carrier.is_declined:
        return None
    layer, axis = carrier.problem.source, matrix.channel_axis(node.eqn, path.end)
    is_open = isinstance(layer, Pointwise) and not layer.loads_norm
    if not is_open or axis is None or carrier.operands["x"].sources != (path.end,):
        return None
    product = matrix.read(context.graph, node.eqn, axis)
    summed = product.labels[axis] if product else None
    is_aligned = summed is not None and unit.problem.stats_axes == (
        (unit.tail + path).labels[summed],
    )
    return carrier if is_aligned else None
