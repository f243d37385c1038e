"""A frozen norm that cannot fold is applied by the merged layer after it, as that loads."""

import dataclasses

from jax_cudnn_bn._fuse import carrying, deciding, matching, views
from jax_cudnn_bn._fuse.convolutions import matrix
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops.pointwise import INPUT_NORM, Pointwise

NAME = "next layer"


def absorb(context: Context, unit: Unit) -> None:
    path = matching.downstream(context.graph, unit.y, views.is_reshape)
    carrier = carrying.is_plain(unit) and _reader(context, unit, path)
    if not carrier:
        return
    layer = carrier.problem.source
    assert isinstance(layer, Pointwise)
    layer = dataclasses.replace(layer, loads_norm=True, input_activation=unit.norm.activation)
    problem = carrier.problem.replace(source=layer)
    if reason := deciding.refusal(carrier, problem):
        unit.notes.append(f"the layer after it does not apply it: {reason}")
        return
    x, rows, way = unit.operands["x"], carrier.operands["x"], unit.tail + path
    carrier.operands["x"] = Operand(x.sources, lambda *a: rows.make(way.follow(x.make(*a))))
    vectors = carrying.gain(unit), unit.operands["mean"], unit.operands["bias"]
    carrier.operands |= zip(INPUT_NORM, vectors, strict=True)
    carrier.problem = problem
    context.settle(carrier)
    unit.is_carried = True
    unit.carriers.append(carrier)
    unit.absorbed.append(NAME)
    unit.notes.append("in a gradient, XLA applies it")


def _reader(context: Context, unit: Unit, path: Path) -> Unit | None:
    """The frozen unit whose merged layer alone reads y, and sums over its channels."""
    node = context.graph.only_reader(path.end)
    carrier = context.owners.get(node) if node else None
    if not (node and carrier and carrier.norm.frozen):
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
