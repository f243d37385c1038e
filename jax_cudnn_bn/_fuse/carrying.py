"""What the patterns share by which a layer carries the norms beside it."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax.extend.core import Var

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Measurement, Operand, Result, Unit, bind
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.call import Call, Norm, Surroundings
from jax_cudnn_bn._ops.layer import Layer
from jax_cudnn_bn._ops.maximum import Maximum
from jax_cudnn_bn._ops.operands import STATS
from jax_cudnn_bn._ops.pool import MaxPool
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives import stages

# With the values that change nothing.
VECTORS = {"scale": 1, "bias": 0, "mean": 0, "var": 1}


def without_norm(context: Context, layer: Node, x: Var, channel_axis: int) -> Unit:
    """A norm that changes nothing, on a layer's input."""
    absent = Norm((channel_axis,), type_of(x).dtype, 0, frozen=True, is_stock=True, is_absent=True)
    call = Call(absent, context.scope.settings, Surroundings(convolutions="seen"))
    problem = Problem.of(call, {"x": type_of(x)})
    full = functools.partial(jnp.full, problem.stats_shape, dtype=problem.stats_dtype)
    operands = {name: Operand((), functools.partial(full, n)) for name, n in VECTORS.items()}
    operands, run = {"x": Operand((x,))} | operands, functools.partial(bind, stages.inference)
    return Unit(layer.eqn, stages.inference, problem, operands, None, Path.at(x), {}, run)


def take_layer(unit: Unit, layer: Layer, tail: Path, nodes: Iterable[Node], name: str) -> None:
    unit.tail, unit.reason = tail, None
    unit.taken += nodes
    unit.problem = unit.problem.replace(layer=layer).with_settings(forward_mode=True)
    unit.absorbed.append(name)


def is_plain(unit: Unit) -> bool:
    """Whether it is a norm and at most an activation, in one type."""
    problem = unit.problem
    has_more = problem.layers or problem.has_offset or not problem.is_plain
    return not has_more and type_of(unit.y).dtype == problem.dtype


def can_be_finished(context: Context, unit: Unit) -> bool:
    return bool(unit.head and context.graph.only_reader(unit.head.start)) and is_plain(unit)


def waits(context: Context, operands: Sequence[Operand], unit: Unit) -> bool:
    """Whether one of the operands needs a result of the unit."""
    sources = [source for operand in operands for source in operand.sources]
    return context.draft.needs(sources, [unit.y, *unit.results])


def link_to(context: Context, unit: Unit) -> Path | None:
    """From the result of a layer that could carry the unit, to its x."""
    if unit.head is None or unit.problem.source or "offset" in unit.operands:
        return None
    if isinstance(unit.problem.layer, MaxPool | Maximum):  # They take no given statistics.
        return None
    if unit.norm.is_per_example:  # The layer would measure the whole batch's channels.
        return None
    return matching.upstream(context.graph, unit.head.start) + unit.head


def moments(carrier: Unit, measured: Problem) -> dict[str, Operand] | None:
    """Has the carrier find the statistics of its result for a call, if they can span the same."""
    replicas, problem = measured.norm.replicas, carrier.problem
    is_bound = carrier.is_training or problem.measures
    if measured.mask_shape or (is_bound and carrier.norm.replicas != replicas):
        return None
    if not problem.measures:
        carrier.problem = problem.replace(measures=True).with_norm(replicas=replicas)
        new = carrier.statistics(*measured.stats_shape)
        carrier.results |= {value: Result(f"y_{name}") for name, value in new.items()}
    values = {result.name: value for value, result in carrier.results.items()}
    return {name: Operand((values[f"y_{name}"],)) for name in STATS}


def handed_on(measurement: Measurement, given: dict[str, Operand]) -> Node:
    """Defines its results as statistics that another call has found."""
    return dataclasses.replace(measurement, operands=given, run=lambda a, _: a).definition()


def measure(carrier: Unit, unit: Unit, name: str) -> None:
    """The unit's statistics come from the carrier, and it is left to apply them."""
    is_measured = unit.is_training or unit.measurement
    given = is_measured and moments(carrier, (unit.measurement or unit).problem)
    if not given:
        return
    if unit.measurement:
        unit.beside.append(handed_on(unit.measurement, given))
        unit.measurement = None
    else:
        unit.take_statistics(given)
    unit.before.insert(0, name)


def gain(unit: Unit) -> Operand:
    """A frozen norm's scale over its deviation."""
    inverse_deviation = functools.partial(norm.inverse_deviation, unit.problem)
    scale, var = unit.operands["scale"], unit.operands["var"]
    return scale.combined(lambda scale, var: scale * inverse_deviation(var), var)


def finish(carrier: Unit, unit: Unit, link: Path, name: str) -> None:
    """The carrier applies the unit's frozen norm, and defines its y."""
    own, theirs, layer = carrier.operands, unit.operands, carrier.problem.layer
    centre = (
        theirs["mean"].combined(jnp.subtract, own["shift"]) if "shift" in own else theirs["mean"]
    )
    own |= {"gain": gain(unit), "centre": centre, "shift": theirs["bias"]}
    layer = dataclasses.replace(
        layer, finishes=True, is_centred=True, activation=unit.norm.activation
    )  # type: ignore[type-var]
    carrier.problem = carrier.problem.replace(layer=layer)
    carrier.tail += link + unit.tail
    unit.is_carried, unit.reason = True, None
    unit.before.insert(0, name)
