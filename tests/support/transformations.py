"""Less common ways to differentiate or map a function of x and its parameters."""

import jax
import jax.numpy as jnp

import jax_cudnn_bn as bn
from tests.support.comparison import with_gradients


def _penalty(function):
    gradient = jax.grad(lambda *args: jnp.sum(jnp.sin(function(*args).astype("f4"))))
    return with_gradients(gradient)


def _ensemble(function):
    def mapped(x, parameters):
        members = jax.tree.map(lambda a: jnp.stack([a, -a]), parameters)
        return jax.vmap(function, (None, 0))(x, members)

    return with_gradients(mapped)


def _forward_mode(function):
    def tangent(*args):
        with bn.config.override(forward_mode=True):
            return jax.jvp(function, args, jax.tree.map(jnp.cos, args))

    return tangent


TRANSFORMATIONS = {
    "second order": _penalty,
    "ensemble": _ensemble,
    "forward mode": _forward_mode,
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f)),
    "jacrev": lambda f: jax.jacrev(lambda *args: f(*args)[0, 0, :3], (0, 1)),
}
