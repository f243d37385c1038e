"""One training step of one layer, for each contender that is written in JAX."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_cudnn_bn as bn
from benchmarks.ops.cases import Case
from benchmarks.ops.data import ACTIVATIONS, EPSILON, MOMENTUM, Batch, Primals, Results
from jax_cudnn_bn import _arguments
from jax_cudnn_bn._kernels import route, table
from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.activations import BY_NAME
from jax_cudnn_bn._ops.problem import Problem

Running = tuple[jax.Array, jax.Array]
Layer = Callable[[Case, Primals, Running, jax.Array | None], tuple[jax.Array, Running]]
Step = Callable[[Case, Batch], tuple[Results, Running]]


def flax_layer(
    case: Case, primals: Primals, running: Running, mask: jax.Array | None
) -> tuple[jax.Array, Running]:
    layer = nn.BatchNorm(False, momentum=MOMENTUM, epsilon=EPSILON, dtype=case.dtype, **_axes(case))
    variables = {
        "params": {"scale": primals.scale, "bias": primals.bias},
        "batch_stats": {"mean": running[0], "var": running[1]},
    }
    z, state = layer.apply(variables, primals.x, mask=mask, mutable=["batch_stats"])
    y = ACTIVATIONS[case.activation](z if primals.residual is None else z + primals.residual)
    return y, (state["batch_stats"]["mean"], state["batch_stats"]["var"])


def our_layer(
    case: Case, primals: Primals, running: Running, mask: jax.Array | None, *, implementation: str
) -> tuple[jax.Array, Running]:
    y, moments = bn.batch_norm_training(
        primals.x,
        primals.scale,
        primals.bias,
        epsilon=EPSILON,
        residual=primals.residual,
        activation=case.activation,
        mask=mask,
        implementation=implementation,
        **_axes(case),
    )
    return y, bn.update_running_stats(*running, moments, momentum=MOMENTUM)


def forward(layer: Layer, case: Case, batch: Batch) -> tuple[jax.Array, Callable, Running]:
    """Returns y, the pullback and the new running statistics."""
    apply: Callable = functools.partial(layer, case)
    if case.vmap == "ensemble":
        apply = jax.vmap(apply)
    elif case.vmap == "named":
        in_axes = (Primals(x=0, scale=None, bias=None, residual=0), None, None)
        apply = jax.vmap(apply, in_axes, out_axes=(0, None), axis_name="batch")
    return jax.vjp(lambda p: apply(p, batch.running, batch.mask), batch.primals, has_aux=True)


def _step(layer: Layer, case: Case, batch: Batch) -> tuple[Results, Running]:
    y, pullback, running = forward(layer, case, batch)
    # In a model dy comes much later than y, so XLA must not merge the two passes.
    y, dy = jax.lax.optimization_barrier((y, batch.dy))
    return Results(y, *pullback(dy)), running


def _split_step(case: Case, batch: Batch) -> tuple[Results, Running]:
    """The four kernels that synchronised statistics use, without the collectives between them."""
    if case.vmap or case.masked:
        raise NotImplementedError("the split kernels are timed on plain layers only")
    options = {"axis": case.axis, "epsilon": EPSILON, "activation": BY_NAME.get(case.activation)}
    given, call = _arguments.prepare(batch.primals._asdict(), **options)
    problem = route.for_backward("forward", Problem.of(call, given))
    cuda = table.BACKENDS["cuda"]
    stats = cuda.run("moments", problem.bare(problem.dtype), given)
    results = stats | cuda.run("normalise", problem, given | stats)
    running = bn.update_running_stats(*batch.running, bn.Moments(**stats), momentum=MOMENTUM)

    y, dy = jax.lax.optimization_barrier((results["y"], batch.dy))
    saved = operands.for_backward(problem, given, results) | {"dy": dy}
    sums = cuda.run("gradient_sums", problem, saved)
    # One array, as for the collective.
    dscale, dbias = jnp.stack([sums["dscale"], sums["dbias"]]) * given["scale"]
    scaled = sums | {"dscale": dscale, "dbias": dbias}
    dx = cuda.run("input_gradient", problem, saved | scaled)["dx"]
    return Results(y, Primals(dx, sums["dscale"], sums["dbias"], sums.get("dresidual"))), running


def _axes(case: Case) -> dict:
    if case.vmap == "named":
        return {"axis": case.axis - 1, "axis_name": "batch"}
    return {"axis": case.axis}


LAYERS: dict[str, Layer] = {"flax": flax_layer} | {
    name: functools.partial(our_layer, implementation=name)
    for name in ("auto", "cuda", "cudnn", "xla")
}
STEPS: dict[str, Step] = {
    **{name: functools.partial(_step, layer) for name, layer in LAYERS.items()},
    "split": _split_step,
}
