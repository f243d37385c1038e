"""Writes `stored_pool.bin`, under the same terms as `stored_export.py`."""

import pathlib

import flax.linen as nn
import jax

import jax_cudnn_bn as bn
from tests import emulator
from tests.layer_cases import normal, with_gradients

PATH = pathlib.Path(__file__).with_suffix(".bin")


def arguments():
    return normal(0, (3, 7, 8, 16)), normal(1, 16), normal(2, 16)


def two_units(x, scale, shift):
    """One with an activation before it, and one with a max pool after it."""
    h, _ = bn.batch_norm_training(nn.elu(x + shift), scale)
    y, _ = bn.batch_norm_training(h + h**2, scale, shift)
    return nn.max_pool(nn.relu(y), (3, 3), (2, 2), "SAME")


def main():
    options = {"platforms": ("cpu", "cuda"), "disabled_checks": bn.export_safety_checks()}
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps file paths out.
    with emulator.cuda_on_cpu():
        export = jax.export.export(jax.jit(with_gradients(bn.fuse(two_units))), **options)
        PATH.write_bytes(export(*arguments()).serialize())


if __name__ == "__main__":
    main()
