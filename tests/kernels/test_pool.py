"""The kernels for a norm with its max pool, called directly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.call import Call, Norm
from jax_cudnn_bn._ops.pool import MaxPool, Window
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._running import steps
from tests.support import emulator, harness, oracle
from tests.support.comparison import assert_matches
from tests.support.kernel_cases import TOLERANCE, record_of, tolerance_of

pytestmark = pytest.mark.usefixtures("all_backends")

ACTIVATIONS = [None, "relu", "relu6", ("leaky_relu", 0.2), ("elu", 1.5)]
# x's shape, and for its rows and its columns a window's size and padding.
GEOMETRIES = {
    "ResNet": ((3, 12, 12, 16), (3, (1, 1)), (3, (1, 1))),
    "same, odd": ((2, 9, 10, 24), (3, (1, 1)), (3, (0, 1))),
    "elements left over": ((5, 7, 8, 8), (2, (0, 0)), (3, (0, 0))),
    "most padding": ((2, 5, 6, 40), (3, (2, 2)), (2, (1, 1))),
    "one row": ((9, 1, 4, 8), (3, (1, 1)), (2, (0, 0))),
    "many turns": ((7, 30, 31, 72), (3, (0, 1)), (3, (1, 0))),
    "most channels": ((2, 4, 5, 1024), (2, (0, 0)), (2, (0, 1))),
}


def check(shape, rows, columns, dtype, activation, wide=False):
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    plane = [
        Window(length, size, 2, padding)
        for length, (size, padding) in zip(shape[1:3], (rows, columns), strict=True)
    ]
    y_dtype = np.dtype("f4") if wide else dtype
    norm = Norm((3,), y_dtype, 1e-3, activation=record_of(activation))
    scale, bias = (2 * rng.normal(size=(2, shape[3]))).astype("f4")
    scale[1], bias[1] = 0, 0.5
    # So coarse that many windows hold a tie.
    x = np.round(4 * rng.normal(size=shape)) / 2 + 3 * rng.normal(size=shape[3])
    arrays = {"x": x.astype(dtype), "scale": scale, "bias": bias}
    problem = Problem.of(Call(norm, layer=MaxPool((None, *plane, None))), arrays)
    dy = rng.normal(size=operands.type_of("y", problem).shape).astype(y_dtype)

    def passes(arrays, dy):
        results = steps.run("forward", problem, Site(), arrays)
        return results | steps.run("backward", problem, Site(), arrays | results | {"dy": dy})

    outcome = harness.run(passes, arrays, dy)
    assert outcome.launches == harness.POOLED
    want = oracle.pooled_norm(arrays, dy, plane, activation=activation, epsilon=1e-3)
    assert_matches(outcome.result, want, tolerance_of(outcome.result))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("name", GEOMETRIES)
def test_they_match_float64(name, activation):
    turn = list(GEOMETRIES).index(name) + ACTIVATIONS.index(activation)
    check(*GEOMETRIES[name], list(TOLERANCE)[turn % 3], activation, wide=turn % 4 == 1)


@pytest.mark.gpu
def test_a_tensor_with_many_turns_for_every_block():
    check((16, 112, 112, 64), (3, (1, 1)), (3, (1, 1)), "bfloat16", "relu")


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "window", "activation", "message"),
    [
        ((1, 4, 4, 8), (1, 2, 2, 8), (4, 2, 0, 0), "relu", "size 2 or 3"),
        ((1, 4, 4, 8), (1, 2, 2, 8), (2, 2, 2, 0), "relu", "less padding"),
        ((1, 4, 4, 8), (1, 2, 2, 8), (2, 2), "relu", "4 values"),
        ((1, 4, 4, 8), (1, 3, 2, 8), (2, 2, 0, 0), "relu", "hold an element"),
        ((1, 4, 4, 8), (2, 2, 2, 8), (2, 2, 0, 0), "relu", "y must"),
        ((1, 4, 4, 4), (1, 2, 2, 4), (2, 2, 0, 0), "relu", "multiple of 8"),
        ((1, 4, 4, 8), (1, 2, 2, 8), (2, 2, 0, 0), "silu", "keep the order"),
    ],
)
def test_a_malformed_call_is_an_error(x_shape, y_shape, window, activation, message):
    emulator.register()
    y = jax.ShapeDtypeStruct(y_shape, np.float32)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.ffi.ffi_call("jax_cudnn_bn_cuda_pool_normalise_v1", y)(
            np.ones(x_shape, "f4"),
            *[np.ones(x_shape[3], "f4")] * 4,
            **dict.fromkeys(("epsilon", "parameter"), np.float32(0)),
            activation=activation,
            optional="",
            window=np.array(window, np.int32),
        ).block_until_ready()
