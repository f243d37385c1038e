"""Inputs made on the device, on which rounding cannot pass for a wrong result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.depthwise.cases import Layer


class Primals(NamedTuple):
    """`weights` is the window by the channels. Each norm has a scale and a bias."""

    x: jax.Array
    weights: jax.Array
    norms: tuple[dict[str, jax.Array], ...] = ()


class Batch(NamedTuple):
    primals: Primals
    dy: jax.Array


def make_batch(layer: Layer, seed: jax.Array) -> Batch:
    keys = iter(jax.random.split(jax.random.key(seed, impl="rbg"), 7))

    def uniform(shape: tuple[int, ...], low: float, high: float) -> jax.Array:
        return jax.random.uniform(next(keys), shape, jnp.float32, low, high)

    # Next to a kink, rounding decides whether the gradient passes. The gap around x's mean and the
    # norm's small parameters keep every value away from 0, and below 3.
    spread = uniform(layer.x_shape, -0.75, 0.75)
    x = 0.5 + spread + jnp.where(spread < 0, -0.25, 0.25)
    channels = (layer.channels,)
    norms = tuple(
        {"scale": uniform(channels, 0.5, 1.5), "bias": uniform(channels, -0.1, 0.1)}
        for _ in range(2)
    )
    weights = uniform((*layer.windows, layer.channels), -1, 1)
    # With noise alone, the parameters' gradients would be sums that cancel down to their errors.
    centres = (slice(None), *(slice(None, None, layer.stride) for _ in layer.sides))
    dy = x[centres] + uniform(layer.y_shape, -1, 1)
    return Batch(Primals(x.astype(layer.dtype), weights, norms), dy.astype(layer.dtype))
