"""Every backend against the float64 oracle: values and all gradients."""

import jax
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import harness, oracle
from tests.support.cases import Case

NHWC, NCHW = (6, 5, 4, 16), (6, 16, 5, 8)
CASES = [
    Case(NHWC),
    Case(NHWC, dtype="bfloat16", activation="relu"),
    Case(NHWC, dtype="float16", activation="relu", residual="float16"),
    Case(NHWC, activation="relu6", residual="float32"),
    Case(NHWC, dtype="bfloat16", activation="silu", residual="bfloat16"),
    Case(NHWC, residual="float32", param_dtype=None),
    Case(NHWC, activation="relu", mode="spatial"),
    Case(NHWC, activation="relu", residual="float32", kernel_layout="NCHW"),
    Case(NHWC, dtype="float64", param_dtype="float64", activation="relu", residual="float64"),
    Case(NCHW, (1,), activation="silu"),
    Case(NCHW, (1,), dtype="float16", activation="relu6"),
    Case(NCHW, (1,), dtype="bfloat16", activation="relu", residual="bfloat16"),
    Case(NCHW, (1,), activation="relu", residual="float32", kernel_layout="NHWC"),
    Case((33, 35), activation="relu", residual="float32"),
    Case((33, 6), mode="spatial", epsilon=0.5),
    Case((7, 9, 1)),
    Case((3, 50), (0,)),
    Case((2, 3, 4, 5, 3), (2,), activation="relu"),
    Case((9, 3, 4), (1, 2)),
    Case((4, 5, 3, 6), (0, -2), activation="relu", residual="float32"),
    Case((40, 200, 3)),
    Case(NHWC, dtype="bfloat16", param_dtype="bfloat16"),
    Case(NHWC, dtype="bfloat16", out_dtype="float32", activation="relu", residual="float32"),
    Case(NHWC, out_dtype="bfloat16", residual="float16"),
    Case(NHWC, activation="relu", residual="float32", groups=3),
    Case(NHWC, mask=(6, 5, 1, 1), activation="relu", residual="float32"),
    Case(NCHW, (1,), dtype="bfloat16", mask=(8,), activation="silu", groups=2),
    Case(NHWC, mask=NHWC),
    Case(NHWC, training=False),
    Case(NHWC, training=False, dtype="bfloat16", activation="relu", residual="bfloat16"),
    Case(NCHW, (1,), training=False, dtype="float16", activation="silu", residual="float16"),
    Case((33, 35), training=False, activation="relu6", param_dtype=None, groups=2),
    Case((33, 6), training=False, dtype="float64"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_backend_matches_the_oracle_or_refuses(backend, case):
    if case.runs_on(backend):
        case.check(backend)
    else:
        with pytest.raises(bn.UnsupportedError, match=r"mask|float64"):
            case.check(backend)


def test_strict_promotion_is_respected(backend):
    case = Case(NHWC, dtype="bfloat16", out_dtype="float32", activation="silu", residual="float16")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        case.check(backend)


def test_moments_match_the_oracle(split_backend):
    case = Case(NCHW, (1,), mask=(6, 1, 5, 1))
    arrays, cotangents = case.draw()
    actual = harness.run_on(
        split_backend, lambda a: vars(bn.moments(a["x"], layout="NCHW", mask=a["mask"])), arrays
    )
    case.verify(actual, arrays, cotangents)


@pytest.mark.parametrize("training", [True, False])
def test_the_oracles_gradients_match_its_own_differences(training):
    mask = (4, 1, 1) if training else None
    case = Case((4, 3, 2), (1,), "float64", "float64", None, "silu", "float64", mask, 0.1, training)
    arrays, cotangents = case.draw()
    gradients, _ = case.expect(arrays, cotangents)

    def loss(name, change):
        values, _ = case.expect(arrays | {name: arrays[name] + change}, None)
        return sum((values[result] * weight).sum() for result, weight in cotangents.items())

    for name in arrays.keys() - {"mask"}:
        direction = np.random.default_rng(1).normal(size=arrays[name].shape)
        difference = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
        assert difference == pytest.approx((gradients[f"d{name}"] * direction).sum(), rel=1e-6)


def test_a_slightly_wrong_result_fails_verification():
    case = Case(NHWC)
    arrays, cotangents = case.draw()
    wrong, _ = oracle.batch_norm(arrays, cotangents, epsilon=1e-3)
    with pytest.raises(AssertionError, match="y is off"):
        case.verify({"y": wrong["y"].astype(np.float32)}, arrays, cotangents)
