"""The other forms of a stem that our kernels refuse, and of some convolutions that read y."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax.nn import silu

import jax_cudnn_bn as bn
from jax_cudnn_bn._fuse.convolutions.padding import evenly_padded
from jax_cudnn_bn._fuse.convolutions.stem import by_space_to_depth
from jax_cudnn_bn._fuse.convolutions.upsampling import by_depth_to_space
from jax_cudnn_bn._fuse.nvidia import Operation
from tests.support import harness
from tests.support.comparison import (
    BF16,
    compare,
    compare_fused,
    with_gradients,
)
from tests.support.gpu_compiler import CONVOLUTION_FUSION, Program
from tests.support.layer_cases import normal


def assert_same_convolution(rewrite, x, weights, *args, **options):
    def original(x, weights):
        return lax.conv_general_dilated(x, weights, *args, precision="highest", **options)

    (eqn,) = jax.make_jaxpr(original)(x, weights).eqns
    form = functools.partial(rewrite, Operation(eqn.primitive, tuple(eqn.params.items())))
    compare(with_gradients(form), with_gradients(original), x, weights)


@pytest.mark.parametrize(
    ("layouts", "image", "window", "strides", "padding"),
    [
        (("NHWC", "HWIO", "NHWC"), (2, 8, 8, 3), (3, 3, 3, 8), (1, 1), "SAME"),
        (("NHWC", "HWIO", "NHWC"), (2, 16, 16, 3), (7, 7, 3, 8), (2, 2), [(3, 3), (3, 3)]),
        (("NCHW", "OIHW", "NCHW"), (2, 4, 9, 14), (8, 4, 2, 6), (1, 3), [(0, 1), (-1, 4)]),
        (("NCHW", "OIHW", "NCHW"), (2, 1, 11, 14), (8, 1, 3, 5), (2, 3), "SAME"),
        (("CHWN", "IHWO", "HNCW"), (4, 12, 9, 2), (4, 3, 4, 8), (4, 1), [(-1, 0), (0, 2)]),
        (("NWC", "WIO", "NWC"), (2, 12, 2), (3, 2, 8), (2,), "VALID"),
    ],
)
@pytest.mark.parametrize("form", ["patches", "whole rows"])
def test_each_stem_is_the_same_convolution(layouts, image, window, strides, padding, form):
    x, weights = normal(0, image), normal(1, window)
    if padding == "VALID":
        x[:, -1] = np.nan  # No window reaches it.

    def rewrite(convolution, x, weights):
        width = jax.eval_shape(convolution, x, weights).shape[layouts[2].index("W")]
        return by_space_to_depth(convolution, width if form == "whole rows" else 1, x, weights)

    assert_same_convolution(rewrite, x, weights, strides, padding, dimension_numbers=layouts)


@pytest.mark.parametrize(
    ("side", "window", "strides", "padding", "options"),
    [
        (12, 3, (2, 2), "SAME", {}),
        (12, 5, (2, 3), "SAME", {"feature_group_count": 2}),
        (11, 2, (3, 1), [(0, 4), (1, 1)], {"rhs_dilation": (2, 1)}),
    ],
)
def test_even_padding_is_the_same_convolution(side, window, strides, padding, options):
    inputs = 4 // options.get("feature_group_count", 1)
    x, weights = normal(0, (2, 4, side, side)), normal(1, (6, inputs, window, window))
    assert_same_convolution(evenly_padded, x, weights, strides, padding, **options)


@pytest.mark.parametrize(
    ("layouts", "image", "window", "strides"),
    [
        (("NHWC", "HWIO", "NHWC"), (2, 5, 4, 3), (2, 2, 3, 8), (2, 2)),
        (("CHWN", "OIHW", "HNCW"), (3, 5, 4, 2), (8, 3, 1, 3), (1, 3)),
        (("NCW", "IOW", "NWC"), (2, 3, 5), (3, 8, 4), (4,)),
    ],
)
def test_depth_to_space_is_the_same_convolution(layouts, image, window, strides):
    geometry = (1,) * len(strides), [(n - 1, n - 1) for n in strides], strides
    args = normal(0, image), normal(1, window)
    assert_same_convolution(by_depth_to_space, *args, *geometry, dimension_numbers=layouts)


@pytest.mark.parametrize(("window", "is_rewritten"), [(2, True), (3, False)])
def test_upsampling_without_overlap_becomes_a_product(window, is_rewritten):
    def upsample(x, weights):
        return lax.conv_transpose(silu(bn.batch_norm_training(x)[0]), weights, (2, 2), "SAME")

    args = normal(0, (4, 6, 6, 16), BF16), normal(1, (window, window, 16, 8), BF16)
    compare_fused(upsample, *args)
    assert ("convolution" in harness.lowered_for_cuda(bn.fuse(upsample), *args)) != is_rewritten


def downsample(x, weights, residual=None, strides=(2, 2)):
    y, _ = bn.batch_norm_training(x, residual=residual)
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(silu(y), weights, strides, "SAME", dimension_numbers=layouts)


@pytest.mark.extension
def test_y_is_not_copied_for_a_convolution_that_pads_unevenly(monkeypatch):
    x, weights = normal(0, (4, 16, 16, 16), BF16), normal(1, (3, 3, 16, 16), BF16)
    compare_fused(downsample, x, weights)

    def compiled(*disable):
        return Program(with_gradients(bn.fuse(downsample, disable=disable)), x, weights)

    padded = "bf16[4,17,17,16]"
    assert padded in compiled("padding").text
    assert padded not in compiled().text and compiled().launches == harness.FUSED
    monkeypatch.setenv("XLA_FLAGS", f"--{CONVOLUTION_FUSION}")
    assert "padded evenly" not in str(bn.fuse(downsample).report(x, weights).calls[0])


@pytest.mark.extension
@pytest.mark.usefixtures("any_layer_pays")
@pytest.mark.parametrize("disable", [(), ("fold",)], ids=["folded", "merged"])
def test_nor_is_it_in_inference_whose_gradient_stays_as_it_is(disable):
    def frozen(z):
        return silu(bn.batch_norm_inference(z, *[normal(2, 16) ** 2 + 0.5] * 4))

    def block(x, weights):
        h, layouts = frozen(x @ weights[0, 0]), ("NHWC", "HWIO", "NHWC")
        return frozen(lax.conv_general_dilated(h, weights, (2, 2), "SAME", None, None, layouts))

    args = normal(0, (4, 16, 16, 16), BF16), normal(1, (3, 3, 16, 16), BF16) / 8
    fused = bn.fuse(block, disable=disable)
    for transform in jax.jit, with_gradients:
        compare(transform(fused), transform(block), *args)
    padded = "[4,17,17,16]"
    assert padded in Program(bn.fuse(block, disable=(*disable, "padding")), *args).text
    assert padded not in Program(fused, *args).text
    assert padded in Program(with_gradients(fused), *args).text


@pytest.mark.parametrize(
    ("channels", "window", "options", "is_rewritten"),
    [
        (16, 3, {}, True),
        (32, 3, {}, False),
        (16, 2, {}, False),
        (16, 2, {"strides": (1, 1)}, False),
        (16, 3, {"residual": np.ones((4, 16, 16, 16), "f4")}, False),
    ],
)
def test_padding_stays_where_nothing_is_saved_or_a_nan_could_spread(
    channels, window, options, is_rewritten
):
    function = bn.fuse(functools.partial(downsample, **options))
    (call,) = function.report(
        normal(0, (4, 16, 16, 16)), normal(1, (window, window, 16, channels))
    ).calls
    assert any("padded evenly" in note for note in call.notes) == is_rewritten
