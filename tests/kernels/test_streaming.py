"""The kernels for a norm with given statistics, against their formula in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_bn import config
from jax_cudnn_bn._ops.activations import BY_NAME, KNOWN
from jax_cudnn_bn._ops.call import Call, Norm
from jax_cudnn_bn._ops.concatenation import Concatenation
from jax_cudnn_bn._ops.identity import Identity
from jax_cudnn_bn._primitives import stages
from tests.support import emulator, harness
from tests.support.comparison import BF16, assert_within_twice_the_error, with_gradients
from tests.support.depthwise_cases import STREAMED
from tests.support.layer_cases import normal

pytestmark = pytest.mark.usefixtures("all_backends")

VECTORS = "scale", "bias", "mean", "var"


def check(shape, dtype, activation="silu", measures=True, mean=0):
    """x is (groups, rows, channels)."""

    def arrays_of(seed):
        arrays = {name: normal((seed, i), shape[::2]) for i, name in enumerate(VECTORS, 1)}
        x = (normal(seed, shape) + mean).astype(dtype)
        return arrays | {"x": x, "mean": arrays["mean"] + mean, "var": 1 + arrays["var"] ** 2}

    def function(implementation):
        def normalise(arrays):
            norm = Norm((2,), arrays["x"].dtype, group_rank=1, activation=BY_NAME.get(activation))
            settings = config.Settings(implementation=implementation)
            found = stages.inference(
                arrays, Call(norm, settings, layer=Identity(), measures=measures)
            )
            return {name: array for name, array in found.items() if name != "y_count"}

        def step(arrays):
            results, pullback = jax.vjp(normalise, arrays)
            cotangents = {n: normal(6, a.shape, dtype).astype(a.dtype) for n, a in results.items()}
            return results, pullback(cotangents)

        return jax.jit(step)

    ours, plain = function("cuda"), function("xla")
    unmeasured = {"cuda_normalise": 1, "cuda_streaming_backward": 1}
    assert harness.launches(ours.lower(arrays_of(0)).as_text()) == (
        STREAMED if measures else unmeasured
    )

    def draw(seed):
        arrays = arrays_of(seed)
        with jax.enable_x64(True):
            exact = jax.device_get(plain(jax.tree.map(np.float64, arrays)))
        return ours(arrays), plain(arrays), exact

    assert_within_twice_the_error(
        draw, float(jnp.finfo(dtype).eps) * (4 if dtype == np.float32 else 1)
    )


@pytest.mark.parametrize("measures", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1, 8), np.float32),
        ((3, 49, 24), BF16),
        ((2, 9, 1032), np.float16),
        ((1, 301, 264), np.float32),
    ],
)
def test_every_shape_and_type(shape, dtype, measures):
    check(shape, np.dtype(dtype), measures=measures)


@pytest.mark.parametrize("activation", [None, *(known.name for known in KNOWN)])
def test_every_activation(activation):
    check((2, 50, 8), np.dtype(np.float32), activation)


@pytest.mark.accuracy
def test_a_large_mean():
    check((2, 500, 16), np.dtype(np.float32), mean=1e4)


def check_pieces(shape, widths, dtype, activation="relu"):
    """`shape` is (groups, rows). The result equals that for the pieces in one buffer."""
    source = Concatenation(widths)
    pieces = [normal(i, (*shape, width), dtype) for i, width in enumerate(widths)]
    vectors = {name: normal(i, (shape[0], sum(widths))) for i, name in enumerate(VECTORS, 90)}
    vectors["var"] **= 2
    norm = Norm((2,), np.dtype(dtype), group_rank=1, activation=BY_NAME.get(activation))
    call = Call(norm, config.Settings(implementation="cuda"))

    def apart(pieces, vectors):
        named = dict(zip(("x", *source.parameters), pieces, strict=True))
        return stages.inference(named | vectors, call.replace(source=source))

    def joined(pieces, vectors):
        x = jnp.concatenate(pieces, -1)
        return stages.inference({"x": x} | vectors, call.replace(layer=Identity()))

    ours, whole = (harness.run(with_gradients(f), pieces, vectors) for f in (apart, joined))
    assert ours.launches == {"cuda_pieces_forward": 1, "cuda_pieces_backward": 1}
    jax.tree.map(np.testing.assert_array_equal, ours.result, whole.result)


@pytest.mark.parametrize(
    ("shape", "widths", "dtype", "activation"),
    [
        ((1, 1), (8,), np.float32, None),
        ((3, 49), (24, 8, 40), BF16, "relu"),
        ((2, 170), (520, 16, 8), np.float32, "silu"),
        ((1, 9), (8, 16) * 32, np.float16, "leaky_relu"),
        pytest.param((1, 100_352), (128, *[32] * 12), BF16, "relu", marks=pytest.mark.gpu),
    ],
)
def test_pieces_are_read_where_they_lie(shape, widths, dtype, activation):
    check_pieces(shape, widths, dtype, activation)


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([(1, 4, 8, 1), (1, 5, 8, 1)], "a piece of x must be"),
        ([(1, 4, 8, 1), (1, 4, 4, 1), (1, 4, 4, 1)], "multiple of 8"),
        ([(1, 4, 8, 1), (4, 8)], "must have rank 4"),
        ([(1, 4, 8, 1)] * 3, "scale must be"),
        ([(1, 4, 8, 1)] * 65, "1 to 64 pieces"),
    ],
)
def test_malformed_pieces_are_an_error(pieces, message):
    operands = *(np.ones(shape, "f4") for shape in pieces), *[np.ones(16, "f4")] * 4
    call = jax.ffi.ffi_call("jax_cudnn_bn_cuda_pieces_forward_v1", np.ones((1, 4, 16, 1), "f4"))
    numbers = dict.fromkeys(["epsilon", "parameter"], np.float32(0))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(*operands, **numbers, activation="none", optional=""))


def test_blocks_share_rows_and_channels(host_kernels):
    with emulator.device(multiprocessors=8) as launches:
        check((2, 170, 520), np.dtype(np.float32))
        used = launches()
    assert used and all({"slices", "parts"} <= words for words in used)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 100_352, 144), (64, 196, 672)])
def test_tensors_of_real_size(shape):
    check(shape, np.dtype(BF16))


@pytest.mark.parametrize(
    ("shape", "workspace", "message"),
    [
        ((1, 4, 12, 1), 96, "multiple of 8"),
        ((1, 4, 8, 2), 64, "must be last"),
        ((1, 4, 8, 1), 16, "workspace"),
    ],
)
def test_a_malformed_call_is_an_error(shape, workspace, message):
    x, vector, zero = np.ones(shape, "f4"), np.ones(shape[2], "f4"), np.float32(0)
    types = [x, vector, np.ones(workspace, "u1")]
    call = jax.ffi.ffi_call("jax_cudnn_bn_cuda_streaming_forward_v1", types)
    attributes = {"epsilon": zero, "parameter": zero, "activation": "none", "optional": ""}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(x, *[vector] * 4, **attributes))
