"""The kernels for a layer, its norm and a maximum, against the unfused layers in float64."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import cpu_compiler, emulator, harness, products
from tests.support.clouds import LAUNCHES, draw, pointnet

TYPES = ("bfloat16", "float16", "float32")

pytestmark = pytest.mark.usefixtures("all_backends", "any_layer_pays")


def check(shape, channels, dtype, prepare=lambda x, parameters: (x, parameters), **options):
    function = functools.partial(pointnet, **options)
    with cpu_compiler.one_operation_at_a_time():
        launches = products.check(
            function, lambda seed: prepare(*draw(shape, channels, seed)), dtype
        )
    assert launches == LAUNCHES[options.get("kind", "training")]


# x, the channels, and the rest.
GEOMETRIES = {
    "less than a tile": ((6, 5, 8), 16, {}),
    "whole tiles": ((3, 64, 64), 32, {"activation": nn.leaky_relu}),
    "ragged": ((3, 71, 72), 40, {"activation": lambda y: y}),
    "the most inputs": ((2, 33, 128), 24, {"activation": nn.elu}),
    "two axes of each": ((2, 2, 5, 7, 24), 8, {"axes": (2, 3)}),
}


@pytest.mark.parametrize(
    ("name", "dtype", "kind"),
    [
        ("less than a tile", "float16", "training"),
        ("less than a tile", "float32", "frozen"),
        ("whole tiles", "float32", "training"),
        ("whole tiles", "bfloat16", "frozen"),
        ("ragged", "bfloat16", "training"),
        ("ragged", "float16", "frozen"),
        ("the most inputs", "float32", "training"),
        ("two axes of each", "bfloat16", "training"),
    ],
)
def test_every_geometry(name, dtype, kind):
    shape, channels, options = GEOMETRIES[name]
    check(shape, channels, dtype, kind=kind, **options)


def test_every_way_to_divide_the_work(host_kernels):
    with emulator.device(multiprocessors=3) as launches:
        check((2, 130, 8), 264, "bfloat16")
        assert {"maximum", "slices", "parts", "turns"} in launches()
    with emulator.device(multiprocessors=1) as launches:
        check((270, 2, 8), 8, "float32")
        assert {"maximum", "parts", "turns"} in launches()


def test_a_cloud_that_is_one_point_throughout():
    def prepare(x, parameters):
        x[0] = x[0, 0]
        return x, parameters

    check((3, 70, 16), 16, "float32", prepare)


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", TYPES[1:])
def test_points_far_from_zero(dtype):
    check((3, 50, 16), 16, dtype, lambda x, parameters: (np.round(100 + 4 * x), parameters))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("kind", LAUNCHES)
def test_a_bad_point_spoils_what_it_does_unfused(kind, value):
    x, parameters = draw((3, 40, 8), 16, 0)
    x[1, 7, 2] = x[2, 39, 0] = value
    function = functools.partial(pointnet, kind=kind, activation=lambda y: y)
    found = harness.run_on("cuda", bn.fuse(function), x, parameters)
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(function(x, parameters)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("shape", "channels"), [((8, 1024, 128), 512), ((1, 50001, 40), 200)])
def test_clouds_of_real_size(shape, channels, dtype):
    check(shape, channels, dtype)


@pytest.mark.gpu
def test_it_runs_in_a_cuda_graph(tmp_path):
    step = jax.grad(lambda *args: (bn.fuse(pointnet)(*args) ** 3).sum(), (0, 1))
    products.assert_repeats_in_a_cuda_graph(step, draw((8, 1000, 64), 256, 0), tmp_path)


def _moments(x=(2, 33, 8, 1), weights=(16, 8), scale=16, peaks=(2, 2, 16), workspace=64):
    types = [jax.ShapeDtypeStruct(shape, "f4") for shape in (peaks, *[(16,)] * 3, (workspace,))]
    call = jax.ffi.ffi_call("jax_cudnn_bn_cuda_maximum_moments_v1", types)
    return np.asarray(call(*(np.ones(shape, "f4") for shape in (x, weights, scale)))[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": (2, 33, 8, 2)}, "its inputs last"),
        ({"x": (2, 33, 136, 1)}, "up to 128"),
        ({"weights": (12, 8)}, "multiples of 8"),
        ({"weights": (16, 16)}, "weights must be"),
        ({"scale": 8}, "scale must be"),
        ({"peaks": (2, 1, 16)}, "peaks must be"),
        ({"workspace": 60}, "workspace is too small"),
    ],
)
def test_a_malformed_call_is_an_error(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        _moments(**changes)
    assert (_moments() == 8).all()
