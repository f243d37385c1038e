"""What the tests of the norm kernels and of the linear kernels share."""

import dataclasses
import functools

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


def _nearly_equal(rng, x, weights, spread):
    """The weights cancel what the inputs have in common, so that their covariance cancels too."""
    return x[:, :1] * (1 + spread * rng.normal(size=x.shape)), weights - weights.mean(0)


def _constant_and_dead(rng, x, weights):
    x[:, :3], weights[3:, 0], weights[:, 1] = [0, 1.5, 100], 0, 0
    return x, weights


def _outlier(rng, x, weights):
    x[0] = 3000
    return x, weights


# Each changes a layer's x and weights.
HARD_PRODUCTS = {
    "large mean": lambda rng, x, weights: (x + 30, weights),
    "large mean that cancels": lambda rng, x, weights: (x + 100, weights - weights.mean(0)),
    "low rank": lambda rng, x, weights: (x[:, :2] @ rng.normal(size=(2, x.shape[1])), weights),
    "equal within 2%": functools.partial(_nearly_equal, spread=0.02),
    "equal within 0.3%": functools.partial(_nearly_equal, spread=0.003),
    "constant and dead": _constant_and_dead,
    "outlier": _outlier,
    "tiny": lambda rng, x, weights: (x * 1e-3, weights),
}
