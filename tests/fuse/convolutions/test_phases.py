"""A 3×3 convolution of a doubled image runs on the image itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_bn as bn
from jax_cudnn_bn._fuse.convolutions import phases
from tests.support import doublings
from tests.support.comparison import BF16, compare_fused, with_gradients
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

LAST = ("NHWC", "HWIO", "NHWC")


@pytest.fixture(autouse=True)
def rewritten_on_every_device(monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, cuda, default: cuda(*args))


def norm(x, bias=0.0):
    return bn.batch_norm_training(x, None, jnp.full(x.shape[-1], bias), implementation="xla")[0]


def step_up(x, weights, double=doublings.NEAREST["repeat"], before=norm, layouts=LAST):
    large = double(before(x)).transpose(["NHWC".index(name) for name in layouts[0]])
    weights = weights.transpose(["HWIO".index(name) for name in layouts[1]])
    return lax.conv_general_dilated(large, weights, (1, 1), "SAME", dimension_numbers=layouts)


def arguments(dtype="float32"):
    return normal(0, (2, 5, 4, 8), dtype), normal(1, (3, 3, 8, 6), dtype)


def notes(function, *args, **options):
    return " ".join(n for c in bn.fuse(function, **options).report(*args).calls for n in c.notes)


@pytest.mark.parametrize("name", [*doublings.NEAREST, *doublings.OTHERS])
def test_only_a_nearest_doubling_is_taken(any_layer_pays, exact_products, name):
    function = functools.partial(step_up, double=(doublings.NEAREST | doublings.OTHERS)[name])
    assert (phases.NOTE in notes(function, *arguments())) == (name in doublings.NEAREST)
    compare_fused(function, *arguments())


@pytest.mark.parametrize("layouts", [("NCHW", "OIHW", "NCHW"), ("CWHN", "IHWO", "HNCW")])
def test_any_layout(any_layer_pays, exact_products, layouts):
    function = functools.partial(step_up, layouts=layouts)
    assert phases.NOTE in notes(function, *arguments())
    compare_fused(function, *arguments())


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(any_layer_pays, exact_products, name):
    compare_fused(step_up, *arguments(), transform=TRANSFORMATIONS[name], tolerance=1e-4)


def test_taps_that_cancel_on_a_large_mean_stay_accurate(any_layer_pays):
    x, weights = normal(0, (2, 8, 8, 32), BF16), normal(1, (3, 3, 32, 32))
    weights = (weights - weights.mean((0, 1))).astype(BF16)

    def function(x, weights):
        return step_up(x, weights, before=functools.partial(norm, bias=50.0))[:, 1:-1, 1:-1]

    assert phases.NOTE in notes(function, x, weights)
    compare_fused(function, x, weights)


def test_a_nan_spoils_the_same_results(any_layer_pays):
    x, weights = arguments()
    spoilt = np.zeros(x.shape, "f4")
    spoilt[0, 0, 0, 1] = spoilt[1, 2, 3, 0] = np.nan
    function = functools.partial(step_up, before=lambda x: norm(x) + spoilt)
    assert phases.NOTE in notes(function, x, weights)
    fused, original = (
        jax.jit(with_gradients(f))(x, weights) for f in (bn.fuse(function), function)
    )
    jax.tree.map(np.testing.assert_array_equal, *jax.tree.map(np.isnan, (fused, original)))


def on_exact_input(x, weights):
    return norm(step_up(x, weights, before=lambda x: x))


@pytest.mark.parametrize(
    ("function", "shape", "channels", "dtype", "reason"),
    [
        (step_up, (8, 32, 32, 256), 256, "bfloat16", phases.NOTE),
        (step_up, (8, 32, 32, 256), 256, "float16", "could overflow"),
        (on_exact_input, (8, 32, 32, 256), 256, "bfloat16", "no norm comes before"),
        (step_up, (8, 32, 32, 128), 256, "bfloat16", "adds channels"),
        (step_up, (1, 32, 32, 256), 256, "bfloat16", "too small"),
        (step_up, (512, 4, 4, 256), 256, "bfloat16", "too small"),
    ],
)
def test_the_report_says_why_it_stays(function, shape, channels, dtype, reason):
    args = [jax.ShapeDtypeStruct(s, dtype) for s in (shape, (3, 3, shape[-1], channels))]
    assert reason in notes(function, *args)
    assert "doubled" not in notes(function, *args, disable="upsampling")


@pytest.mark.extension
def test_on_a_gpu_the_doubled_image_is_not_written():
    args = [jax.ShapeDtypeStruct(s, BF16) for s in ((8, 32, 32, 512), (3, 3, 512, 256))]
    doubled = "bf16[8,64,64,512]"
    assert doubled in Program(step_up, *args).text
    assert doubled not in Program(bn.fuse(step_up), *args).text
