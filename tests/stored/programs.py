"""The functions behind the stored exports. Together they hold every released custom call."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

import jax_cudnn_bn as bn
from tests.support.layer_cases import normal
from tests.support.reference import ours, step


def six_kernels(norm):
    """The fused pair, and through a named map whose examples differ in scale, the split four."""

    def function(x, scale, bias, residual, dy):
        mapped = jax.vmap(step(lambda *args: norm(*args, axis_name="i")), axis_name="i")
        args = x, scale, bias, residual, dy
        return step(norm)(*args), mapped(*(jnp.stack([a, 2 * a]) for a in args))

    return function


def with_gelu(x, scale, bias, residual, dy):
    """The first version of the calls lacks this activation."""

    def norm(x, scale, bias, _, **options):
        return ours(x, scale, bias, None, activation="gelu", **options)

    return six_kernels(norm)(x, scale, bias, residual, dy)


def training_and_inference(norm):
    def function(x, scale, bias, residual, dy):
        frozen = bn.batch_norm_inference(x, scale, bias, bias, scale**2)
        return step(norm)(x, scale, bias, residual, dy), frozen

    return function


def in_place(rows, flat, dy):
    """Reads slices of arrays and writes to other slices of them, which XLA may let overlap."""
    y, pullback = jax.vjp(
        lambda *args: bn.batch_norm_training(*args, residual=dy[:64], activation="relu")[0],
        rows[:64],
        flat[:16],
        flat[16:32],
    )
    _, dscale, _ = pullback(dy[64:])
    return lax.dynamic_update_slice(rows, y, (32, 0)), flat.at[:16].set(dscale)


def shifted_in_place(rows, flat, dy):
    y, _ = bn.batch_norm_training(rows[:64], flat[3:19], flat[16:32])
    return lax.dynamic_update_slice(rows, y, (32, 0)), flat


def slices():
    return normal(0, (96, 16)), normal(1, 32), normal(2, (128, 16))


def pool_and_activated(x, scale, shift):
    """A norm with an activation before it, and one with a max pool after it."""
    h, _ = bn.batch_norm_training(nn.elu(x + shift), scale)
    y, _ = bn.batch_norm_training(h + h**2, scale, shift)
    return nn.max_pool(nn.relu(y), (3, 3), (2, 2), "SAME")


def pool_arguments():
    return normal(0, (3, 7, 8, 16)), normal(1, 16), normal(2, 16)


def linear(x, weights, scale, stream):
    """A linear layer's norm, and one with a dropped branch and a float32 residual."""
    h = jax.nn.elu(bn.batch_norm_training(x @ weights, scale)[0], 0.5)
    y, _ = bn.batch_norm_training(h, scale, dtype=jnp.float32)
    return jax.nn.gelu(stream + jnp.where(jnp.arange(6)[:, None, None] % 3 > 0, y / 0.8, 0))


def linear_arguments():
    x, weights = normal(0, (6, 20, 16), jnp.bfloat16), normal(1, (16, 40), jnp.bfloat16)
    return x, weights, normal(2, 40), normal(3, (6, 20, 40))
