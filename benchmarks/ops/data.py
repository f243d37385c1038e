"""Inputs made on the device, and the check of a contender's results against the formula."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.ops.cases import Case
from benchmarks.timing import BEYOND_CACHE_BYTES, REPEATS

EPSILON = 1e-5
MOMENTUM = 0.9
# The largest error, as a share of the array's largest value.
TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-3}
ACTIVATIONS = {
    None: lambda z: z,
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    **{
        name: getattr(jax.nn, name)
        for name in ("relu", "relu6", "silu", "leaky_relu", "elu", "hard_swish", "gelu", "mish")
    },
}


class Primals(NamedTuple):
    x: jax.Array
    scale: jax.Array
    bias: jax.Array
    residual: jax.Array | None


class Batch(NamedTuple):
    primals: Primals
    running: tuple[jax.Array, jax.Array]
    mask: jax.Array | None
    dy: jax.Array


class Results(NamedTuple):
    y: jax.Array
    gradients: Primals


def rotation(moved_bytes: int) -> int:
    """How many batches it takes for none to be in the cache when its turn comes."""
    return min(REPEATS, 1 + math.ceil(BEYOND_CACHE_BYTES / moved_bytes))


def make_batch(case: Case, seed: jax.Array) -> Batch:
    shape, channels = case.leading + case.shape, (*case.leading, case.shape[case.axis])
    keys = iter(jax.random.split(jax.random.key(seed, impl="rbg"), 6))

    def uniform(shape: tuple[int, ...], low: float, high: float, dtype: str) -> jax.Array:
        return jax.random.uniform(next(keys), shape, jnp.float32, low, high).astype(dtype)

    primals = Primals(
        x=uniform(shape, -3, 4, case.dtype),
        scale=uniform(channels, 0.5, 4, "float32"),
        bias=uniform(channels, -1, 1, "float32"),
        residual=uniform(shape, -2, 2, case.dtype) if case.residual else None,
    )
    mask = None
    if case.masked:
        lengths = uniform((shape[0], 1, 1), shape[1] / 2, shape[1], "int32")
        mask = jnp.arange(shape[1])[:, None] < lengths
    # Next to a kink, rounding decides whether the gradient passes. None is sent there, so that
    # the check can be tight.
    z = _pre_activation(case, primals, mask)
    near_kink = (jnp.abs(z) < 0.05) | (jnp.abs(z - 6) < 0.1)
    if case.activation == "hard_swish":
        near_kink = jnp.abs(jnp.abs(z) - 3) < 0.05
    dy = jnp.where(near_kink, 0, uniform(shape, -1, 1, case.dtype))
    return Batch(primals, (jnp.zeros(channels), jnp.ones(channels)), mask, dy)


@functools.cache
def abstract_batch(case: Case) -> Batch:
    return jax.eval_shape(functools.partial(make_batch, case), jax.ShapeDtypeStruct((), jnp.uint32))


def largest_error(case: Case, batch: Batch, results: Results) -> jax.Array:
    """The worst of y and every gradient, against the two-pass formula in float32."""
    primals, dy = jax.tree.map(lambda a: a.astype(jnp.float32), (batch.primals, batch.dy))
    activation = ACTIVATIONS[case.activation]
    y, pullback = jax.vjp(lambda p: activation(_pre_activation(case, p, batch.mask)), primals)
    return worst_difference(Results(y, *pullback(dy)), results)


def worst_difference(expected: Any, actual: Any) -> jax.Array:
    """Between two pytrees, as a share of each expected array's largest value."""

    def error(expected: jax.Array, actual: jax.Array) -> jax.Array:
        difference = jnp.abs(actual.astype(jnp.float32) - expected)
        return jnp.nan_to_num(difference, nan=jnp.inf).max() / jnp.abs(expected).max()

    return jnp.stack(jax.tree.leaves(jax.tree.map(error, expected, actual))).max()


def _pre_activation(case: Case, primals: Primals, mask: jax.Array | None) -> jax.Array:
    axes = tuple(len(case.leading) + a for a in range(len(case.shape)) if a != case.axis)
    x = primals.x.astype(jnp.float32)
    centred = x - x.mean(axes, keepdims=True, where=mask)
    var = jnp.square(centred).mean(axes, keepdims=True, where=mask)
    scale, bias = (jnp.expand_dims(array, axes) for array in (primals.scale, primals.bias))
    z = centred * jax.lax.rsqrt(var + EPSILON) * scale + bias
    return z if primals.residual is None else z + primals.residual.astype(z.dtype)
