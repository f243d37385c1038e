"""Writes `stored_export.bin`. Run it under the oldest supported JAX, and only to add a new file:

the stored program stands for those that users have exported, which must go on running.
"""

import pathlib

import jax
import numpy as np

import jax_cudnn_bn as bn
from tests import emulator
from tests.reference import ours, step

PATH = pathlib.Path(__file__).with_suffix(".bin")


def all_six_kernels(norm):
    """The fused pair, and through a named map whose examples differ in scale, the split four."""

    def function(x, scale, bias, residual, dy):
        mapped = jax.vmap(step(lambda *args: norm(*args, axis_name="i")), axis_name="i")
        args = x, scale, bias, residual, dy
        return step(norm)(*args), mapped(*(jax.numpy.stack([a, 2 * a]) for a in args))

    return function


def main():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5, 16"), np.float32)
    vector = jax.ShapeDtypeStruct((16,), np.float32)
    options = {"platforms": ("cpu", "cuda"), "disabled_checks": bn.export_safety_checks()}
    with emulator.cuda_on_cpu(), bn.config.override(implementation="cuda"):
        jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps file paths out.
        export = jax.export.export(jax.jit(all_six_kernels(ours)), **options)
        PATH.write_bytes(export(x, vector, vector, x, x).serialize())


if __name__ == "__main__":
    main()
