"""The stem's kernels, against the unfused layers in float64."""

import functools

import jax
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import emulator, harness, products
from tests.support.layer_cases import normal

BOTH = {"cuda_stem_forward": 1, "cuda_stem_backward": 1}
TYPES = ("bfloat16", "float16", "float32")

pytestmark = pytest.mark.usefixtures("all_backends", "any_layer_pays")


def stem(x, parameters, kind="training", **options):
    return products.norm(products.convolve(x, parameters[0], **options), parameters[1], kind)


def draw(image, window, seed):
    weights = products.weights((seed, 1), *window[:-1], image[-1], window[-1])
    return normal(seed, image), (weights, products.vectors((seed, 2), window[-1]))


def check(image, window, dtype, prepare=lambda x, parameters: (x, parameters), **options):
    function = functools.partial(stem, **options)
    launches = products.check(function, lambda seed: prepare(*draw(image, window, seed)), dtype)
    assert BOTH.items() <= launches.items()


# The image, the window with the channels, and the rest.
GEOMETRIES = {
    "7 at stride 2": ((2, 18, 20, 3), (7, 7, 64), {"strides": 2, "padding": [(3, 3)] * 2}),
    "3 at stride 2": ((3, 10, 34, 3), (3, 3, 32), {"strides": 2}),
    "3": ((2, 7, 9, 3), (3, 3, 16), {}),
    "patches": ((2, 17, 21, 3), (4, 4, 96), {"strides": 4, "padding": "VALID"}),
    "the most channels": ((2, 9, 12, 4), (4, 8, 128), {"strides": 8}),
    "the most taps": ((2, 9, 12, 4), (8, 8, 64), {"padding": [(7, 0), (2, 7)]}),
    "grey": ((2, 11, 14, 1), (3, 5, 8), {"strides": (2, 3)}),
    "a stride beyond the window": ((2, 17, 40, 2), (2, 1, 40), {"strides": (3, 8)}),
    "line": ((5, 45, 2), (9, 24), {"strides": 2}),
    "line along the columns": ((2, 3, 13, 3), (1, 4, 72), {}),
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", GEOMETRIES)
def test_every_geometry(name, dtype):
    image, window, options = GEOMETRIES[name]
    kind = ("training", "frozen")[(list(GEOMETRIES).index(name) + TYPES.index(dtype)) % 2]
    check(image, window, dtype, kind=kind, **options)


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", TYPES)
def test_edge_filters_on_pixels_far_from_zero(dtype):
    def prepare(x, parameters):
        weights, vectors = parameters
        return np.round(200 + 4 * x), (weights - weights.mean((0, 1, 2)), vectors)

    check((4, 14, 14, 3), (3, 3, 16), dtype, prepare, kind="frozen", padding="VALID")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("window", "stride", "dtype"),
    [(7, 2, "bfloat16"), (3, 1, "float32"), (3, 2, "bfloat16"), (7, 2, "float16")],
)
def test_a_bad_pixel_spoils_only_what_reads_it(value, window, stride, dtype):
    x, (weights, vectors) = draw((19, 19, 19, 3), (window, window, 16), 0)
    x[range(19), range(19), range(19), 1] = value  # One in each column.
    weights[..., 0] = 2**-24  # The least float16.
    function = functools.partial(stem, kind="frozen", strides=stride, padding="VALID")
    for images in x, x[-1:]:  # The last pixel meets only the last tap.
        args = images.astype(dtype), (weights, vectors)
        outcome = harness.run(products.step(bn.fuse(function), dtype), *args)
        assert outcome.launches == BOTH
        with jax.default_device(jax.devices("cpu")[0]):
            y, (_, (dweights, _)) = jax.jit(products.step(function, dtype))(*args)
        np.testing.assert_allclose(np.float32(outcome.result[0]), np.float32(y), 2**-6, 2**-3)
        np.testing.assert_array_equal(np.isfinite(outcome.result[1][1][0]), np.isfinite(dweights))


def test_the_largest_stems_fit_the_smallest_card(host_kernels):
    check((1, 17, 200, 4), (8, 8, 128), "bfloat16", strides=8)
    check((1, 17, 200, 4), (8, 8, 64), "float32", strides=8)


def test_every_way_to_cut_an_image_into_tiles(host_kernels):
    with emulator.device(multiprocessors=1, shared_bytes=12 << 10) as launches:
        check((2, 9, 150, 3), (3, 3, 8), "float16", kind="frozen")
        assert all(words == {"stem", "turns", "across", "down"} for words in launches())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("image", "window"), [((8, 224, 224, 3), (7, 7, 64)), ((2, 641, 639, 3), (3, 3, 32))]
)
def test_images_of_real_size(image, window, dtype):
    check(image, window, dtype, strides=2)


@pytest.mark.gpu
def test_it_runs_in_a_cuda_graph(tmp_path):
    x, parameters = draw((8, 56, 56, 3), (7, 7, 64), 0)
    fused = bn.fuse(lambda parameters, x: stem(x, parameters))
    step = jax.grad(lambda *args: (fused(*args) ** 3).sum())
    products.assert_repeats_in_a_cuda_graph(step, (parameters, x), tmp_path)


def _forward(x=(1, 4, 4, 3), weights=(3, 3, 3, 8), y=(1, 4, 4, 8), window=(1, 1, 1, 1)):
    call = jax.ffi.ffi_call("jax_cudnn_bn_cuda_stem_forward_v1", jax.ShapeDtypeStruct(y, "f4"))
    return np.asarray(call(np.ones(x, "f4"), np.ones(weights, "f4"), window=np.int32(window)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": (1, 4, 4, 5)}, "up to 4 inputs"),
        ({"weights": (9, 9, 3, 8)}, "64 taps"),
        ({"weights": (3, 3, 2, 8)}, "weights must be"),
        ({"weights": (3, 3, 3, 12)}, "multiple of 8"),
        ({"y": (2, 4, 4, 8)}, "y must be"),
        ({"y": (1, 6, 4, 8)}, "every window must reach x"),
        ({"window": (1, 1)}, "4 values"),
        ({"window": (0, 1, 1, 1)}, "a stride of 0"),
    ],
)
def test_a_malformed_call_is_an_error(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        _forward(**changes)
    assert _forward()[0, 1, 1, 0] == 27
