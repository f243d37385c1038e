"""The forward pass and the whole step of each contender that is written in JAX."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

import jax_cudnn_bn as bn
from benchmarks.depthwise.cases import Layer
from benchmarks.depthwise.data import Batch, Primals
from benchmarks.ops.data import ACTIVATIONS, worst_difference

Step = tuple[jax.Array, Primals]


def convolution(layer: Layer, primals: Primals) -> jax.Array:
    rank, weights = len(layer.sides), primals.weights.astype(primals.x.dtype)
    axes = "HW"[:rank]
    return lax.conv_general_dilated(
        primals.x,
        jnp.expand_dims(weights, -2),
        (layer.stride,) * rank,
        [(layer.window // 2,) * 2] * rank,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=layer.channels,
    )


def block(layer: Layer, primals: Primals) -> jax.Array:
    """Flax's norm, the activation, the layer, and Flax's norm."""

    def norm(x: jax.Array, params: dict[str, jax.Array]) -> jax.Array:
        running = {"mean": jnp.zeros(layer.channels), "var": jnp.ones(layer.channels)}
        variables = {"params": params, "batch_stats": running}
        return nn.BatchNorm(False, dtype=x.dtype).apply(variables, x, mutable="batch_stats")[0]

    before, after = primals.norms
    activated = ACTIVATIONS[layer.activation](norm(primals.x, before))
    return norm(convolution(layer, primals._replace(x=activated)), after)


def fused(layer: Layer, primals: Primals) -> jax.Array:
    return bn.fuse(functools.partial(block, layer))(primals)


FUNCTIONS: dict[str, Callable[[Layer, Primals], jax.Array]] = {
    "fused": fused,
    "unfused": block,
    "xla": convolution,
}
# Which of those, in float32, each contender must agree with.
REFERENCES = {"fused": "unfused", "unfused": "unfused", "xla": "xla", "torch": "xla"}


def forward(name: str, layer: Layer, batch: Batch) -> jax.Array:
    """The copy moves as many bytes as reading x and writing y."""
    if name == "copy":
        return -batch.primals.x.ravel()[: (batch.primals.x.size + math.prod(layer.y_shape)) // 2]
    return FUNCTIONS[name](layer, batch.primals)


def step(name: str, layer: Layer, batch: Batch) -> Step:
    """Backward, the copy moves as many bytes as reading x and dy and writing dx."""
    if name == "copy":
        y, (primals, dy) = lax.optimization_barrier((forward(name, layer, batch), batch))
        return y, Primals(-primals.x, -dy.ravel()[: dy.size // 2])
    primals = batch.primals._replace(norms=()) if name == "xla" else batch.primals
    y, pullback = jax.vjp(functools.partial(FUNCTIONS[name], layer), primals)
    # In a model dy comes much later than y, so XLA must not merge the two passes.
    y, dy = lax.optimization_barrier((y, batch.dy))
    return y, *pullback(dy)


def largest_error(name: str, layer: Layer, batch: Batch, y: jax.Array, results: Step) -> jax.Array:
    """The worst of a forward pass's and a step's results, against `name`'s in float32."""
    with jax.default_matmul_precision("highest"):
        expected = step(name, layer, jax.tree.map(lambda array: array.astype(jnp.float32), batch))

    def joined(y: jax.Array, gradients: Primals) -> tuple[object, ...]:
        # The second norm undoes the first one's scale, whose gradient is thus too small to judge.
        norms = [jnp.stack([norm["scale"], norm["bias"]]) for norm in gradients.norms]
        return y, gradients.x, gradients.weights, norms

    return worst_difference((expected[0], joined(*expected)), (y, joined(*results)))
