"""An activation just before a norm moves into the call, with the bias before that."""

import jax.numpy as jnp

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Atom
from jax_cudnn_bn._fuse.patterns import activation, bias
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._primitives import norm, placement
from jax_cudnn_bn._routing import route
from jax_cudnn_bn._routing.rules import UnsupportedError
from jax_cudnn_bn._spec.operands import Arrays
from jax_cudnn_bn._spec.problem import Problem


def absorb(unit: Unit) -> None:
    graph, problem = unit.graph, unit.problem
    if unit.operation is not norm.training or problem.is_shifted:
        return
    source = matching.private_source(graph, unit.operands["x"])
    found = source and activation.find_before(graph, source[0].start)
    if not source or not found or not found.activation:
        return
    problem = problem.with_norm(input_activation=found.activation)
    if reason := _refusal(problem):
        unit.notes.append(f"the activation before it stays: {reason}")
        return
    # The activation keeps the shape, so the reshapes after it hold for its input too.
    path, z = source[0], found.path.end
    added = bias.find(graph, Path(z, path.nodes), problem)
    operands: dict[str, Atom] = {"x": z}
    nodes = [*found.nodes, *path.nodes]
    if added:
        operands = {"x": added.value, "input_bias": added.spread.source}
        nodes.insert(0, added.node)

    def build(arrays: Arrays) -> Arrays:
        arrays["x"] = path.follow(arrays["x"])
        arrays["input_bias"] = (
            added.vector(problem, arrays["input_bias"])
            if added
            else jnp.zeros(problem.stats_shape, problem.stats_dtype)
        )
        return norm.activated_training(placement.placed_like_x(arrays, problem.call), problem.call)

    unit.replace(nodes, build, operands)
    unit.before[:0] = ["bias"] * bool(added) + [found.activation.name]


def _refusal(problem: Problem) -> str | None:
    if problem.norm.replicas.names:
        return "the kernels take it only without an axis_name"
    try:
        return route.route("forward", problem, route.Site())[0].layer_refusal
    except UnsupportedError as error:  # Lowering raises it, and names the platform.
        return str(error)
