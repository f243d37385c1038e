"""What is peculiar to the `cudnn` backend. Without a GPU, its handlers run on a stand-in."""

import concurrent.futures
import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import harness, mock_cudnn, oracle
from tests.support.cases import Case
from tests.support.comparison import assert_close

NHWC, NCHW = (6, 5, 4, 16), (6, 16, 5, 4)
ADD_RELU = {"activation": "relu", "residual": "float32"}
# The call, then cuDNN's mode, the fusion, and the shape that cuDNN is handed.
PLANS = [
    (Case(NHWC), "persistent", "none", "120x16x1"),
    (Case(NHWC, dtype="bfloat16", activation="relu"), "persistent", "relu", "120x16x1"),
    (Case(NHWC, **ADD_RELU), "persistent", "add_relu", "120x16x1"),
    (Case((50, 35), activation="relu"), "persistent", "relu", "50x35x1"),
    (Case((50, 35), **ADD_RELU), "persistent", "none", "50x35x1"),
    (Case((50, 6), groups=2, **ADD_RELU), "persistent", "add_relu", "50x12x1"),
    (Case(NHWC, activation="silu"), "persistent", "none", "120x16x1"),
    (Case(NHWC, mode="spatial", activation="relu"), "spatial", "none", "1x16x120"),
    (Case(NHWC, mode="spatial", groups=3), "spatial", "none", "1x48x120"),
    (Case(NHWC, dtype="float64"), "spatial", "none", "1x16x120"),
    (Case((6, 5, 1)), "spatial", "none", "1x1x30"),
    (Case(NCHW, (1,), **ADD_RELU), "spatial", "none", "6x16x20"),
    (Case(NCHW, (1,), groups=2), "spatial", "none", "6x32x20"),
    (Case(NCHW, (1,), "float16", mode="persistent"), "persistent", "none", "6x16x20"),
    (Case((65536, 2, 2), (1,), activation="relu", groups=2), "persistent", "relu", "131072x4x1"),
    (Case((65536, 2, 2), (1,), "float64"), "spatial", "none", "1x2x131072"),
    (Case((33, 6), mode="spatial"), "per_activation", "none", "33x6x1"),
    (Case((9, 3, 4), (1, 2), "float16", mode="spatial"), "per_activation", "none", "9x12x1"),
    (Case((5000, 2), mode="spatial"), "spatial", "none", "1x2x5000"),
]


@pytest.fixture(autouse=True, scope="module")
def cudnn():
    stand_in = contextlib.nullcontext() if harness.has_gpu() else mock_cudnn.cudnn_on_cpu()
    with stand_in, bn.config.override(implementation="cudnn"):
        yield


@pytest.mark.parametrize(("case", "mode", "fusion", "shape"), PLANS, ids=str)
def test_both_passes_use_the_planned_mode_and_are_right(case, mode, fusion, shape):
    operands = case.draw()
    step = case.step
    if case.groups:
        operands = jax.tree.map(lambda leaf: np.stack([leaf] * case.groups), operands)
        step = functools.partial(step, call=jax.vmap(case.results))
    with jax.enable_x64(case.dtype == "float64"), bn.config.override(mode=case.mode):
        text = harness.lowered_for_cuda(step, *operands)
    calls = re.findall(r"@jax_cudnn_bn_cudnn_.*", text)
    assert len(calls) == 2
    for call in calls:
        assert f'fusion = "{fusion}", mode = "{mode}"' in call
        assert f": (tensor<{shape}x" in call
    case.check("cudnn")


def test_a_backward_stage_that_is_batched_alone():
    case = Case((5, 4), **ADD_RELU)
    arrays, _ = case.draw()
    jacobian = jax.jacrev(lambda arrays: case.results(arrays)["y"][0])
    with bn.config.override(implementation="xla"):
        expected = harness.run_on("xla", jacobian, arrays)
    assert_close(harness.run_on("cudnn", jacobian, arrays), expected)


@pytest.mark.parametrize("epilogue", [{}, {"activation": "relu"}, ADD_RELU], ids=str)
def test_a_pullback_made_under_vmap_serves_one_example(epilogue):
    case = Case((6, 5, 8), **epilogue)
    draws = [case.draw(group) for group in range(3)]
    arrays, cotangents = draws[1]

    def gradients(stacked):
        _, pullbacks = jax.vmap(lambda own: jax.vjp(lambda a: case.results(a)["y"], own))(stacked)
        (found,) = jax.tree.map(lambda leaf: leaf[1], pullbacks)(cotangents["y"])
        return {f"d{name}": gradient for name, gradient in found.items()}

    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(given for given, _ in draws))
    case.verify(harness.run_on("cudnn", gradients, stacked), arrays, {"y": cotangents["y"]})


@pytest.mark.parametrize(("shape", "axis"), [((70_000, 3, 2), 1), ((2**21 + 5, 3), -1)])
def test_inference_covers_more_rows_than_one_launch_takes(shape, axis):
    case = Case(shape, (axis,), training=False)
    arrays, cotangents = case.draw()
    case.verify(harness.run_on("cudnn", case.results, arrays), arrays, cotangents)


@pytest.mark.parametrize("mode", ["persistent", "spatial"])
def test_a_variance_far_below_epsilon_keeps_its_digits(mode):
    x = np.random.default_rng(0).normal(0, 1e-7, NHWC).astype(np.float32)
    _, batch = harness.run_on("cudnn", lambda x: bn.batch_norm_training(x, mode=mode), x)
    np.testing.assert_allclose(batch.var, x.astype(np.float64).var((0, 1, 2)), rtol=1e-5)


@pytest.mark.parametrize("mode", ["persistent", "spatial"])
@pytest.mark.parametrize("residual", [False, True])
def test_a_nan_survives_the_relu_and_stays_in_its_channel(mode, residual):
    x = np.random.default_rng(0).normal(size=NHWC).astype(np.float32)
    x[1, 2, 3, 4] = np.nan

    def layer(x):
        shortcut = jnp.ones_like(x) if residual else None
        return bn.batch_norm_training(x, activation="relu", residual=shortcut, mode=mode)

    y, batch = harness.run_on("cudnn", layer, x)
    spoilt = np.arange(16) == 4
    np.testing.assert_array_equal(np.isnan(batch.var), spoilt)
    np.testing.assert_array_equal(np.isnan(y), np.broadcast_to(spoilt, NHWC))


def test_threads_share_handles_safely():
    case = Case((64, 8, 8, 32), **ADD_RELU)
    draws = [case.draw(thread) for thread in range(8)]
    step = jax.jit(case.step).lower(*draws[0]).compile()
    assert harness.launches(step.as_text()) == harness.fused("cudnn")

    def repeat(draw):
        return jax.device_get([step(*draw) for _ in range(5)])

    with concurrent.futures.ThreadPoolExecutor(len(draws)) as pool:
        for draw, results in zip(draws, pool.map(repeat, draws), strict=True):
            for result in results:
                case.verify(result, *draw)


def test_too_many_elements_are_refused_by_name_and_go_elsewhere_under_auto():
    x = jax.ShapeDtypeStruct((2**21, 1024), jnp.float16)
    assert "2^31 - 1 elements" in bn.explain(x, platform="cuda").error
    plan = bn.explain(x, platform="cuda", implementation="auto", mode="persistent")
    assert plan.backends == {"cuda"}


def _relative_errors(layout, mode):
    """Of y for small x, and of the scale gradient for small dy."""
    rng = np.random.default_rng(0)
    axis = 1 if layout == "NCHW" else -1
    x, dy = np.moveaxis(rng.standard_normal((2, 32, 64, 56, 56), np.float32), 2, axis % 4 + 1)
    scale = np.ones(64, np.float32)

    def step(x, dy):
        def layer(scale):
            return bn.batch_norm_training(x, scale, layout=layout, mode=mode)[0]

        y, pullback = jax.vjp(layer, scale)
        return {"y": y, "dscale": pullback(dy)[0]}

    errors = []
    for name, operands in {"y": (x * 1e-4, dy), "dscale": (x, dy * 1e-7)}.items():
        exact = oracle.batch_norm({"x": operands[0]}, {"y": operands[1]}, axes=(axis,))[0][name]
        actual = harness.run_on("cudnn", step, *operands)[name]
        errors.append(np.linalg.norm(actual - exact) / np.linalg.norm(exact))
    print(f"{layout} {mode}: relative errors of y and dscale {errors[0]:.0e}, {errors[1]:.0e}")
    return errors


@pytest.mark.gpu
def test_channels_first_persistent_mode_loses_accuracy_on_small_values():
    assert min(_relative_errors("NCHW", "persistent")) > 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_default_mode_loses_none(layout):
    assert max(_relative_errors(layout, "auto")) < 1e-6
