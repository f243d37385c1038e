"""What the tests of the norm kernels and of the linear kernels share."""

import dataclasses

import numpy as np

from jax_cudnn_bn._ops import activations
from jax_cudnn_bn._ops.call import Norm

TOLERANCE = {"float32": 3e-6, "float16": 1e-3, "bfloat16": 8e-3}
# As the oracle takes them.
ACTIVATIONS = [
    "relu",
    "relu6",
    ("leaky_relu", 0.2),
    ("leaky_relu", -0.5),
    "silu",
    ("elu", 1.5),
    "hard_swish",
    "gelu",
    "exact_gelu",
    "mish",
]


def tolerance_of(results):
    """For each of the named arrays, by its type."""
    return lambda name: TOLERANCE[results[name].dtype.name]


def record_of(activation):
    if isinstance(activation, tuple):
        return dataclasses.replace(activations.BY_NAME[activation[0]], parameter=activation[1])
    return activations.BY_NAME.get(activation)


def norm_of(channel_axes, dtype, activation, residual, cotangents, wide):
    """`wide` names those of y, copy and residual that are float32."""

    def type_of(name, is_present=True):
        return np.dtype("float32" if name in wide.split() else dtype) if is_present else None

    return Norm(
        channel_axes,
        type_of("y"),
        epsilon=1e-3,
        activation=record_of(activation),
        residual_dtype=type_of("residual", residual),
        copy_dtype=type_of("copy", cotangents == 2),
    )


def draw_branch(rng, shape):
    factor = rng.choice(np.array([1.25, 0.5, -2, 0, -0.0], np.float32), shape)
    return {"factor": factor, "keep": rng.random(shape) < 0.8}
