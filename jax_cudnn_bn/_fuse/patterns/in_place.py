"""Backward writes dx over a tensor that nothing will read again, as XLA's own passes do.

A wrong guess costs only time: XLA then gives the kernel a copy.
"""

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Unit

NAME = "in place"
# Each computes its operand's cotangent anew, where an add would hand on its own.
_READERS = (*matching.LAYERS, "reduce_max")


def describe(context: Context, unit: Unit) -> None:
    """dy comes first, since it is spare even where another program runs the forward pass."""
    if not unit.is_training or unit.problem.layer:
        return
    if _has_own_cotangent(context, unit):
        _spare(unit, "dy")
    elif _has_own_input(context, unit):
        _spare(unit, "x")


def _spare(unit: Unit, name: str) -> None:
    unit.problem = unit.problem.with_surroundings(spare=name)


def _has_own_cotangent(context: Context, unit: Unit) -> bool:
    reader = context.graph.only_reader(matching.after(context.graph, unit).end)
    return bool(reader and reader.name in _READERS) and not unit.norm.has_residual


def _has_own_input(context: Context, unit: Unit) -> bool:
    """A layer on our kernels keeps its result for its own gradient, unless it is a stem."""
    found = matching.layer_before(context.graph, unit.head)
    return bool(found and (context.is_free(found[1]) or "stem" in unit.before))
