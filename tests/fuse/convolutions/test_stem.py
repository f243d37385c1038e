"""`fuse` runs the convolution of an image on our kernels, or else rearranges it for cuDNN."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_bn as bn
from tests.support import harness, products, schemes
from tests.support.comparison import BF16, compare_fused, with_gradients
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

pytestmark = pytest.mark.usefixtures("all_backends", "any_layer_pays")

BOTH = {"cuda_stem_forward": 1, "cuda_stem_backward": 1}
X = normal(0, (8, 10, 12, 3), BF16)
PARAMETERS = products.weights(1, 5, 5, 3, 16), products.vectors([2], 16)
convolve = functools.partial(products.convolve, strides=2)


def unit(x, parameters, axis_name=None, kind="training", layer=convolve):
    return nn.silu(products.norm(layer(x, parameters[0]), parameters[1], kind, axis_name))


def stems(launches):
    return {name: count for name, count in launches.items() if "stem" in name}


def _channels_first(x, weights):
    weights = weights.transpose(3, 2, 1, 0).astype(x.dtype)
    return lax.conv(x.transpose(0, 3, 2, 1), weights, (2, 1), "SAME").transpose(0, 3, 2, 1)


def _padded(x, weights, value=0):
    return convolve(
        jnp.pad(x, [(0, 0), (2, 1), (0, 3), (0, 0)], constant_values=value),
        weights,
        padding="VALID",
    )


LAYERS = {
    "channels last": convolve,
    "channels first": _channels_first,
    "behind a pad": _padded,
    "behind a pad of ones": functools.partial(_padded, value=1),
    "with a bias": lambda x, weights: convolve(x, weights) + weights[0, 0, 0].astype(x.dtype),
}
each_kind = pytest.mark.parametrize("kind", ["training", "frozen"])


@each_kind
@pytest.mark.parametrize("layer", LAYERS)
def test_every_way_to_write_it(layer, kind):
    function = functools.partial(unit, kind=kind, layer=LAYERS[layer])
    (call,) = bn.fuse(function).report(X, PARAMETERS).calls
    assert call.before[0] == "stem" and ("normalise", "cuda") in call.passes
    assert stems(compare_fused(function, X, PARAMETERS).launches) == BOTH
    is_padded = " pad[" in str(jax.make_jaxpr(bn.fuse(function))(X, PARAMETERS))
    assert is_padded == (layer == "behind a pad of ones")


@each_kind
@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme_is_right_and_data_parallel_ones_stay_on_the_kernels(
    host_kernels, scheme, kind
):
    model, x = functools.partial(unit, kind=kind), X.astype("f4")
    outcome = schemes.run(scheme, model, x, PARAMETERS, bn.fuse)
    if scheme in (*schemes.DATA_PARALLEL, "vmap shared"):
        assert stems(outcome.launches) == BOTH
    assert all(kind == "all-reduce" for kind, _ in outcome.collectives)
    # JAX cannot differentiate a strided convolution on Explicit axes.
    original = schemes.run(scheme.replace("Explicit", "Auto"), model, x, PARAMETERS)
    products.assert_as_in_tf32(outcome, original)


@each_kind
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(name, kind):
    compare_fused(
        functools.partial(unit, kind=kind), X[:2], PARAMETERS, transform=TRANSFORMATIONS[name]
    )


def test_naming_cudnn_or_the_rewrite_turns_the_kernels_off():
    with bn.config.override(mode="persistent"):
        launches = harness.run(with_gradients(bn.fuse(unit)), X, PARAMETERS).launches
    assert launches == harness.fused("cudnn")
    assert not stems(harness.run(bn.fuse(unit, disable="stem"), X, PARAMETERS).launches)


@pytest.mark.parametrize(
    ("weights", "options", "dtype", "reason"),
    [
        ((3, 3, 3, 12), {}, BF16, "a multiple of 8"),
        ((3, 3, 3, 136), {}, BF16, "up to 128"),
        ((9, 9, 3, 8), {}, BF16, "up to 64 taps"),
        ((3, 3, 3, 8), {"strides": 9}, BF16, "strides of up to 8"),
        ((3, 3, 3, 8), {"padding": [(3, 3)] * 2}, BF16, "as wide as its window"),
        ((7, 7, 3, 96), {}, "f4", "do not fit the shared memory"),
        ((3, 3, 3, 8), {"precision": "highest"}, "f4", "TF32, which its precision forbids"),
    ],
)
def test_the_report_says_why_a_frozen_one_stays(weights, options, dtype, reason):
    function = functools.partial(
        unit, kind="frozen", layer=functools.partial(products.convolve, **options)
    )
    args = X.astype(dtype), (normal(1, weights), products.vectors([2], weights[-1]))
    (call,) = bn.report(bn.fuse(function), *args, platform="cuda").calls
    assert "stem" not in call.before
    assert any("convolution before it stays" in note and reason in note for note in call.notes)


def test_in_training_one_that_the_kernels_refuse_is_rearranged_for_nvidia_gpus_alone():
    args = normal(0, (4, 16, 16, 3), BF16), (normal(1, (9, 9, 3, 16)), PARAMETERS[1])
    compare_fused(unit, *args)
    traced = jax.jit(with_gradients(bn.fuse(unit))).trace(*args)
    for platform in "cuda", "cpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert bool(re.search("convolution.*64x5x2x64xbf16", text)) == (platform == "cuda")
    with jax.default_device(jax.devices("cpu")[0]):
        (call,) = bn.fuse(unit).report(*args).calls
    assert call.before == () and "only on NVIDIA GPUs" in call.notes[0]


@pytest.mark.parametrize(
    ("channels", "tail", "copies"),
    [
        (36, lambda y: y, 2),
        (136, lambda y: y, 1),
        (132, lambda y: y, 0),
        (36, lambda y: nn.max_pool(y, (2, 2), (2, 2)), 1),
    ],
    ids=["large beside the result", "small", "XLA would pad its result", "before a pool"],
)
def test_backward_rearranges_the_image_again_where_keeping_it_would_show(channels, tail, copies):
    def loss(weights, x):
        return tail(nn.relu(bn.batch_norm_training(convolve(x, weights))[0])).astype("f4").sum()

    args = normal(1, (3, 3, 3, channels), BF16), normal(0, (5, 16, 16, 3), BF16)
    text = harness.lowered_for_cuda(jax.grad(bn.fuse(loss)), *args)
    assert len(re.findall(r"transpose .*dims = \[0, 1, 3, 2, 4, 5\] : \(tensor<5x", text)) == copies


@pytest.mark.parametrize("statistics", ["frozen", "masked"])
@pytest.mark.parametrize("channels", [16, 12], ids=["on the kernels", "refused"])
def test_a_bad_pixel_spoils_only_the_outputs_that_read_it(monkeypatch, statistics, channels):
    x, weights = normal(0, (17, 16, 16, 3), BF16), normal(1, (7, 7, 3, channels))
    # One in each column. The last image is clean, for the mask.
    x[range(16), range(16), range(16), 1], ones = np.nan, np.ones(channels, np.float32)

    def function(x, weights):
        if statistics == "frozen":
            return bn.batch_norm_inference(convolve(x, weights), ones, ones, ones, ones)
        mask = np.arange(17).reshape(17, 1, 1, 1) == 16
        return bn.batch_norm_training(convolve(x, weights), mask=mask)[0]

    harness.take_cuda_branches(monkeypatch)
    outcome = harness.run(bn.fuse(function), x, weights)
    assert bool(stems(outcome.launches)) == (channels == 16)
    plain = np.float32(jax.jit(function)(x, weights))
    np.testing.assert_allclose(np.float32(outcome.result), plain, 2**-6, 2**-3)
