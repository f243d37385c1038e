"""The kernel that prepares weights gives the bits of its formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_bn._ops.weights import SHIFT, Part, formula
from jax_cudnn_bn._primitives.weights import prepared
from tests.support import harness, products
from tests.support.layer_cases import normal

pytestmark = pytest.mark.usefixtures("kernels")

ORDERS = {"HWIO": (3, 0, 1, 2), "OIHW": (0, 2, 3, 1), "OHWI": (0, 1, 2, 3)}
# Outputs, rows, columns and inputs.
SMALL = [(8, 1, 1, 8), (24, 3, 3, 8), (8, 1, 7, 40), (136, 2, 1, 48)]


def draw(sizes, order, dtype):
    """Each shape as float32 and as `dtype`, with a gain and without, and two shifts."""
    parts, operands = [], []
    for seed, size in enumerate(sizes):
        shape = tuple(np.array(size)[np.argsort(order)])
        for stored in "float32", dtype:
            parts += [Part(order, True), Part(order)]
            weights = normal((seed, 0), shape, stored)
            operands += [weights, normal((seed, 1), size[0]), -weights]
    return (*parts, SHIFT, SHIFT), [*operands, normal(0, 8), normal(1, 2056)]


def check(parts, operands, dtype):
    ours = harness.run(functools.partial(prepared, parts, jnp.dtype(dtype)), *operands)
    assert ours.launches == {"cuda_weights": 1}
    expected = jax.jit(functools.partial(formula, parts, dtype))(*operands)
    for found, wanted in zip(ours.result, expected, strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_array_equal(np.float32(found), np.float32(wanted), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("layout", ORDERS)
def test_every_layout_and_type(layout, dtype):
    check(*draw(SMALL, ORDERS[layout], dtype), dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_overflow_and_values_that_are_not_finite(dtype):
    weights, gain = np.array(normal(0, (1, 1, 8, 8))), np.array(normal(1, 8))
    weights[0, 0, :4, 3] = np.nan, np.inf, 3.4e38, 1e-7
    gain[:4] = 0, np.inf, np.nan, 1
    check((Part(ORDERS["HWIO"], True),), [weights, gain], dtype)


def test_no_vectors_at_all():
    check((Part(ORDERS["HWIO"]),) * 2, [normal(seed, (3, 3, 8, 8)) for seed in (0, 1)], "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ORDERS)
def test_weights_of_real_size(layout):
    check(*draw([(512, 3, 3, 512), (2048, 1, 1, 1024)], ORDERS[layout], "bfloat16"), "bfloat16")


@pytest.mark.gpu
def test_it_runs_in_a_cuda_graph(tmp_path):
    parts, operands = draw(SMALL, ORDERS["HWIO"], "bfloat16")
    function = functools.partial(prepared, parts, jnp.dtype("bfloat16"))
    products.assert_repeats_in_a_cuda_graph(function, operands, tmp_path)


def _call(vectors=24, weights=((16, 8),), results=((8, 16), (16,)), scaled=(1,), dtype="bfloat16"):
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in results]
    operands = np.full(vectors, 2, "f4"), *(np.ones(shape, "f4") for shape in weights)
    call = jax.ffi.ffi_call("jax_cudnn_bn_cuda_weights_v1", types)
    return jax.device_get(call(*operands, scaled=np.int32(scaled)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vectors": 16}, "too short"),
        ({"vectors": 32}, "8 values too many"),
        ({"scaled": (1, 0)}, "a value for each"),
        ({"dtype": "float32"}, "F16 or BF16"),
        ({"weights": ((128,),)}, "rank 3"),
        ({"weights": ((12, 8),)}, "inputs must be a multiple of 8"),
        ({"results": ((16, 8), (16,))}, "result must be"),
        ({"results": ((8, 16), (12,))}, "outputs must be a multiple of 8"),
        ({"results": ((8, 16), *[(8,)] * 32)}, "up to 32"),
    ],
)
def test_a_malformed_call_is_an_error(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        _call(**changes)
    assert all((result == 2).all() for result in _call())
