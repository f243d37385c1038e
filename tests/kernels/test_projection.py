"""The projection kernels, against the unfused layers in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import relu, relu6

import jax_cudnn_bn as bn
from tests.support import emulator, harness, products
from tests.support.layer_cases import normal

BOTH = {"cuda_projection_forward": 1, "cuda_projection_backward": 1}
TYPES = ("bfloat16", "float16", "float32")

pytestmark = pytest.mark.usefixtures("all_backends", "any_layer_pays")


def unit(pieces, parameters, before="training", after="training", first=relu6, second=relu):
    """The layer measures for a training norm after it, since a second layer carries that one."""
    x = jnp.concatenate(pieces, -1)
    h = first(products.norm(x, parameters[0], before)) if before else x
    y = products.convolve(h, parameters[1])
    y = second(products.norm(y, parameters[2], after)) if after else y
    return products.convolve(y, parameters[3]) if after == "training" else y


def draw(rows, widths, channels, seed):
    pieces = [normal((seed, i), (1, rows, width)) + i / 4 for i, width in enumerate(widths)]
    before, after = products.vectors((seed, 1), sum(widths)), products.vectors((seed, 2), channels)
    first, last = (
        products.weights((seed, 3), 1, sum(widths), channels),
        products.weights((seed, 4), 1, channels, 8),
    )
    return pieces, (before, first, after, last)


def check(rows, widths, channels, dtype, prepare=lambda *args: args, **options):
    function = functools.partial(unit, **options)
    launches = products.check(function, lambda s: prepare(*draw(rows, widths, channels, s)), dtype)
    layers = 1 + (options.get("after", "training") == "training")
    assert dict.fromkeys(BOTH, layers).items() <= launches.items()
    return launches


WIDTHS = [([8], 8), ([96], 24), ([144], 40), ([72], 64), ([264], 96), ([128], 128), ([520], 104)]
WIDTHS += [([64, 32, 32], 128), ([8, 24, 8, 56], 16)]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("widths", "channels"), WIDTHS, ids=str)
def test_any_widths_and_rows(widths, channels, dtype):
    turn = WIDTHS.index((widths, channels)) + TYPES.index(dtype)
    rows = 67 + 43 * (turn % 4) + (40_000 if harness.has_gpu() and turn % 2 else 0)
    launches = check(rows, widths, channels, dtype)
    # Only the first norm needs a pass for its moments.
    assert launches["cuda_moments"] == len(widths) and "cuda_forward" not in launches


@pytest.mark.parametrize(
    ("before", "after", "dtype"),
    [
        ("training", None, "bfloat16"),
        ("frozen", "training", "float16"),
        ("frozen", "frozen", "bfloat16"),
        ("frozen", None, "float32"),
        (None, "training", "float32"),
        (None, "frozen", "float16"),
    ],
)
def test_either_norm_may_be_frozen_or_absent(before, after, dtype):
    check(150, [16, 24], 24, dtype, before=before, after=after)


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "elu", "silu", "hard_swish", "gelu", "mish", "identity"]
)
def test_every_activation_on_load(name):
    check(70, [40], 16, TYPES[len(name) % 3], first=getattr(jax.nn, name), after=None)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("second", [relu, relu6, jax.nn.identity])
def test_inference_is_one_kernel(second, dtype):
    function = functools.partial(unit, before="frozen", after="frozen", second=second)

    def scaled(seed):
        pieces, (before, weights, *others) = draw(150, [32, 8], 40, seed)
        return pieces, (before, 4 * weights, *others)

    launches = products.check(function, scaled, dtype, products.forward_only)
    assert launches == {"cuda_projection_forward": 1}


def _hard(case, pieces, parameters):
    weights = parameters[1]
    if case == "large mean":
        pieces = [np.round(200 + 4 * x) for x in pieces]
    if case == "large mean of y":
        parameters[0]["bias"] += 5
        weights = abs(weights)
    if case == "outlier first":
        pieces[0][0, 0] = 3e3
    if case == "tiny values":
        pieces = [x * 1e-3 for x in pieces]
    if case == "constant and dead":
        pieces[0][..., :3], weights[:, 3:, 0], weights[..., 1] = [0, 1.5, 100], 0, 0
    return pieces, (parameters[0], weights, *parameters[2:])


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "case", ["large mean", "large mean of y", "outlier first", "tiny values", "constant and dead"]
)
def test_hard_inputs(case, dtype):
    check(600, [24], 16, dtype, functools.partial(_hard, case), second=jax.nn.identity)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_spoils_only_its_own_row_and_input(value):
    function = functools.partial(unit, before="frozen", after=None, first=jax.nn.silu)
    args = draw(70, [16, 24], 16, 0)
    args[0][1][0, 69, 23] = value
    outcome = harness.run(products.step(bn.fuse(function), "float32"), *args)
    assert outcome.launches == BOTH
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(products.step(function, "float32"))(*args)
    finite = functools.partial(jax.tree.map, np.isfinite)
    assert not np.isfinite(expected[0]).all()
    jax.tree.map(np.testing.assert_array_equal, finite(outcome.result), finite(expected))


def test_every_way_of_dividing_the_work(host_kernels):
    used = set()
    for rows, inputs, channels, kib in [(1700, 16, 8, 99), (100, 520, 128, 99)]:
        with emulator.device(multiprocessors=1, shared_bytes=kib << 10) as launches:
            check(rows, [inputs], channels, "float16")
            used = used.union(*(words for words in launches() if "projection" in words))
    assert used >= {"turns", "slices", "row_warps", "ring"}


def test_the_widest_layer_fits_the_smallest_card(host_kernels):
    check(9, [2048], 128, "float32")


@pytest.mark.gpu
def test_it_runs_in_a_cuda_graph(tmp_path):
    step = products.step(bn.fuse(unit), "float32")
    products.assert_repeats_in_a_cuda_graph(step, draw(50_000, [64, 32], 48, 0), tmp_path)


def _forward(xs=((1, 4, 16, 1),), weights=(8, 16), y=(1, 4, 8, 1), **attributes):
    given = {"epsilon": np.float32(0), "parameter": np.float32(0), "pieces": np.int32(len(xs))}
    given |= {"activation": "none", "finish": "none", "optional": ""}
    target = "jax_cudnn_bn_cuda_projection_forward_v1"
    arrays = (np.ones(shape, "f4") for shape in (*xs, weights, *[16] * 4))
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(y, "f4"))
    return np.asarray(call(*arrays, **given | attributes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"xs": [(1, 4, 12, 1)]}, "multiple of 8"),
        ({"xs": [(1, 4, 8, 1), (1, 5, 8, 1)]}, "a piece of x must be"),
        ({"xs": [(2, 4, 16, 1)]}, "one group"),
        ({"pieces": np.int32(0)}, "1 to 64 pieces"),
        ({"weights": (136, 16)}, "up to 128"),
        ({"weights": (8, 24)}, "weights must be"),
        ({"y": (1, 5, 8, 1)}, "y must be"),
        ({"finish": "relu"}, "only a finish"),
        ({"optional": "moments"}, "y_mean"),
    ],
)
def test_a_malformed_call_is_an_error(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        _forward(**changes)
    assert (_forward() == 16).all()
