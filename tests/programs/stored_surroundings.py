"""Writes `stored_surroundings.bin`, under the same terms as `stored_export.py`."""

import pathlib
from unittest import mock

import jax
import jax.numpy as jnp

import jax_cudnn_bn as bn
from jax_cudnn_bn._routing import linear_rule
from tests import emulator
from tests.layer_cases import normal, with_gradients

PATH = pathlib.Path(__file__).with_suffix(".bin")


def arguments():
    x, weights = normal(0, (6, 20, 16), jnp.bfloat16), normal(1, (16, 40), jnp.bfloat16)
    return x, weights, normal(2, 40), normal(3, (6, 20, 40))


def two_units(x, weights, scale, stream):
    """A linear layer's, and one with a dropped branch and a float32 residual."""
    h = jax.nn.elu(bn.batch_norm_training(x @ weights, scale)[0], 0.5)
    y, _ = bn.batch_norm_training(h, scale, dtype=jnp.float32)
    return jax.nn.gelu(stream + jnp.where(jnp.arange(6)[:, None, None] % 3 > 0, y / 0.8, 0))


def main():
    options = {"platforms": ("cpu", "cuda"), "disabled_checks": bn.export_safety_checks()}
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps file paths out.
    with (
        emulator.cuda_on_cpu(),
        bn.config.override(implementation="cuda"),
        mock.patch.object(linear_rule, "_why_it_does_not_pay", return_value=None),
    ):
        export = jax.export.export(jax.jit(with_gradients(bn.fuse(two_units))), **options)
        PATH.write_bytes(export(*arguments()).serialize())


if __name__ == "__main__":
    main()
