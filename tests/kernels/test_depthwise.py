"""The depthwise kernels, against the unfused layers in float64."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import emulator, harness, products
from tests.support.comparison import assert_within_twice_the_error
from tests.support.depthwise_cases import BOTH, Block, applied, depthwise_calls, variables_of
from tests.support.layer_cases import normal

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
pytestmark = pytest.mark.usefixtures("all_backends")


def _step(apply, dtype):
    """Every type gets the same cotangent."""

    def step(variables, x):
        y, pullback, stats = jax.vjp(apply, variables, x, has_aux=True)
        dy = (normal(y.size, y.shape) / 16).astype(dtype).astype(y.dtype)
        return {"y": y, "stats": stats, "gradients": pullback(dy)}

    return step


@pytest.fixture(autouse=True)
def smallest_card():
    with emulator.limits(shared_bytes=99 << 10):
        yield


def check(model, shape, prepare=lambda variables, x: x, part=lambda results: results):
    """`prepare` may change the variables, and returns x."""
    dtype, types = model.dtype, jax.ShapeDtypeStruct(shape, model.dtype)
    types = variables_of(model, types), types
    fused = jax.jit(_step(bn.fuse(applied(model)), dtype)).lower(*types).compile()
    assert depthwise_calls(harness.launches(fused.as_text())) == BOTH
    with jax.default_matmul_precision("highest"):
        # XLA's CPU compiler would not round the layer's result, as cuDNN must.
        rounded = {"xla_allow_excess_precision": False}
        unfused = jax.jit(_step(applied(model), dtype)).lower(*types).compile(rounded)
    wide = jax.jit(_step(applied(model.clone(dtype=np.float64, use_fast_variance=False)), dtype))

    def draw(seed):
        variables = variables_of(model, types[1], seed)
        args = variables, prepare(variables, normal(seed, shape)).astype(dtype)
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            exact = jax.device_get(wide(*jax.tree.map(np.float64, args)))
        return list(map(part, (fused(*args), unfused(*args), exact)))

    assert_within_twice_the_error(draw, float(jnp.finfo(dtype).eps) * (4 if dtype == F32 else 1))


GEOMETRIES = {
    "3": ((2, 9, 19, 8), {}),
    "3 at stride 2, even": ((2, 10, 18, 24), {"strides": 2}),
    "3 at stride 2, odd": ((2, 9, 17, 16), {"strides": 2}),
    "3 at stride 2, with pixels left over": ((2, 8, 10, 8), {"strides": 2, "padding": "VALID"}),
    "3 dilated": ((2, 11, 21, 8), {"dilation": (2, 3)}),
    "3 dilated beyond the image": ((3, 3, 4, 8), {"dilation": 5}),
    "3 with the most padding": ((2, 5, 7, 8), {"padding": 2}),
    "3 on one pixel": ((12, 1, 1, 40), {"before": None}),
    "5": ((2, 7, 7, 72), {"window": (5, 5)}),
    "5 at stride 2": (
        (2, 11, 20, 8),
        {"window": (5, 5), "strides": 2, "padding": ((4, 0), (1, 3))},
    ),
    "7": ((2, 8, 9, 8), {"window": (7, 7)}),
    "7 at stride 2": ((2, 12, 17, 8), {"window": (7, 7), "strides": 2}),
    "line of 31": ((3, 50, 16), {"window": (31,)}),
    "causal line of 32": ((3, 41, 8), {"window": (32,), "padding": "CAUSAL"}),
    "causal line of 2, dilated": ((3, 37, 8), {"window": (2,), "padding": "CAUSAL", "dilation": 4}),
    "line of 9 at stride 2": ((5, 36, 8), {"window": (9,), "strides": 2}),
    "line along the rows": ((2, 9, 3, 8), {"window": (5, 1)}),
    "line along the columns": ((2, 3, 12, 8), {"window": (1, 4)}),
}


@pytest.mark.parametrize("kind", ["training", "frozen"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_every_geometry(name, kind):
    (shape, options), index = GEOMETRIES[name], list(GEOMETRIES).index(name)
    # Float32 shows a single wrong element. Only half types apply a frozen norm under a gradient.
    dtype = F32 if kind == "training" else (BF16, F16)[index % 2]
    check(Block(**{"before": kind, "after": kind, "dtype": dtype} | options), shape)


@pytest.mark.parametrize(
    ("before", "after", "use_bias", "dtype"),
    [
        ("training", "training", True, BF16),
        ("training", "frozen", True, F16),
        ("training", None, True, F32),
        ("frozen", "training", False, F16),
        ("frozen", "frozen", True, F32),
        ("frozen", None, False, BF16),
        (None, "training", True, F32),
        (None, "frozen", False, BF16),
    ],
)
def test_either_norm_may_be_frozen_or_absent(before, after, use_bias, dtype):
    check(Block(before, after, use_bias=use_bias, dtype=dtype), (3, 6, 10, 16))


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "elu", "silu", "hard_swish", "gelu", "mish", "identity"]
)
def test_every_activation_on_load_and_on_store(name):
    function, x = getattr(jax.nn, name), normal(0, (2, 5, 9, 8))
    model = Block("frozen", "frozen", first=function, second=function)
    check(model, x.shape)
    variables = variables_of(model, x)
    outcome = harness.run(bn.fuse(model.apply), variables, x)
    assert outcome.launches == {"cuda_depthwise_forward": 1}
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(outcome.result, model.apply(variables, x), 2e-5, 2e-6)


def _hard(case, variables, x):
    taps = variables["params"]["layer"]["kernel"]
    if case in ("large mean", "edge filters"):
        x = np.round(200 + 4 * x)
    if case == "edge filters":
        taps[0], taps[1] = taps[0].astype(BF16), 0
        taps[2] = -taps[0]
    if case == "outlier first":
        x[0, 0, 0] = 3e3
    if case == "tiny values":
        x *= 1e-3
    z = np.asarray(Block(None, None, padding="VALID").apply({"params": variables["params"]}, x))
    variables["batch_stats"]["after"] = {"mean": z.mean((0, 1, 2)), "var": z.var((0, 1, 2))}
    return x


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("case", ["large mean", "edge filters", "outlier first", "tiny values"])
@pytest.mark.parametrize("kind", ["training", "frozen"])
def test_hard_inputs(case, kind, dtype):
    model = Block(None, kind, padding="VALID", second=lambda y: y, dtype=dtype)
    check(model, (4, 14, 14, 8), functools.partial(_hard, case))


@pytest.mark.accuracy
def test_at_a_large_mean_the_moments_are_as_good_as_from_two_passes():
    def forward_and_dx(results):
        return results["y"], results["stats"], results["gradients"][1]

    model = Block(None, padding="VALID", second=lambda y: y, use_fast_variance=False)
    check(model, (4, 14, 14, 8), functools.partial(_hard, "large mean"), forward_and_dx)


def test_a_constant_channel_has_no_variance():
    model = Block(None, padding="VALID", second=lambda y: y)
    x = np.full((3, 9, 12, 8), 1234.567, np.float32)
    variables = variables_of(model, x)
    outcome = harness.run(bn.fuse(applied(model)), variables, x)
    assert "cuda_depthwise_forward" in outcome.launches
    bias = variables["params"]["after"]["bias"]
    np.testing.assert_array_equal(outcome.result[0], np.broadcast_to(bias, (3, 7, 10, 8)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["3", "5 at stride 2", "line of 9 at stride 2"])
def test_a_bad_pixel_spoils_only_its_own_windows(name, value):
    shape, options = GEOMETRIES[name]
    model, x = (
        Block("frozen", "frozen", first=nn.silu, second=lambda y: y, **options),
        normal(0, shape),
    )
    variables = variables_of(model, x)
    x[(1, *[4] * (x.ndim - 2), 3)] = value
    outcome = harness.run(bn.fuse(model.apply), variables, x)
    assert outcome.launches == {"cuda_depthwise_forward": 1}
    with jax.default_device(jax.devices("cpu")[0]):
        spoilt = ~np.isfinite(model.apply(variables, x))
    assert 0 < spoilt.sum() <= 9
    np.testing.assert_array_equal(~np.isfinite(outcome.result), spoilt)


def test_a_bad_pixel_that_no_window_reads_spoils_no_gradient():
    model, x = Block(None, strides=2, padding="VALID"), normal(0, (2, 8, 10, 8))
    x[0, -1, 2] = x[1, 2, -1] = np.nan
    outcome = harness.run(_step(bn.fuse(applied(model)), F32), variables_of(model, x), x)
    assert depthwise_calls(outcome.launches) == BOTH
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outcome.result))


def test_the_same_input_gives_the_same_bits():
    model, x = Block(dtype=BF16), normal(0, (8, 14, 14, 48), BF16)
    step = jax.jit(_step(bn.fuse(applied(model)), BF16))
    first, second = (jax.device_get(step(variables_of(model, x), x)) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("kind", ["training", "frozen"])
def test_every_way_to_cut_a_layer_into_tiles(host_kernels, kind):
    used = set()
    for shape, processors, kib in [((2, 40, 70, 8), 1, 20), ((20, 4, 8, 136), 60, 99)]:
        with emulator.device(multiprocessors=processors, shared_bytes=kib << 10) as launches:
            check(Block(kind, kind, dtype=F16, use_bias=True), shape)
            used = used.union(*(words for words in launches() if "depthwise" in words))
    assert used >= {"slices", "bands", "columns", "turns", "many_parts", "stages=1", "stages=2"}


@pytest.mark.default_sizes
@pytest.mark.parametrize("shape", [(8, 24, 24, 64), (64, 3, 3, 512)])
def test_a_lone_layer_with_little_scratch(shape):
    check(Block(dtype=BF16), shape)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((16, 56, 56, 144), {"dtype": BF16}),
        ((8, 113, 111, 96), {"strides": 2, "dtype": F16, "before": "frozen", "after": "frozen"}),
        ((32, 14, 14, 672), {"window": (5, 5), "first": nn.silu, "second": nn.silu}),
        ((8, 500, 512), {"window": (31,), "before": None, "use_bias": True, "dtype": BF16}),
    ],
)
def test_layers_of_real_size(shape, options):
    check(Block(**options), shape)


def _forward(x=(1, 4, 4, 8), y=(1, 4, 4, 8), taps=72, window=(3, 1, 1, 1) * 2, **attributes):
    zero, target = np.float32(0), "jax_cudnn_bn_cuda_depthwise_forward_v1"
    given = dict.fromkeys(["epsilon", "parameter", "finish_parameter"], zero)
    given |= {"activation": "none", "finish": "none", "optional": "", "window": np.int32(window)}
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(y, F32))
    return np.asarray(call(np.ones(x, F32), np.ones(taps, F32), **given | attributes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": (1, 4, 4, 12), "y": (1, 4, 4, 12)}, "multiple of 8"),
        ({"taps": 64}, "taps"),
        ({"y": (2, 4, 4, 8)}, "y must be"),
        ({"y": (1, 6, 4, 8)}, "every window must reach x"),
        ({"window": (3, 1, 1, 1)}, "8 values"),
        ({"window": (3, 3, 1, 1) * 2}, "at a stride of 3"),
        ({"window": (2, 1, 1, 1) * 2, "taps": 32}, "a square of 3, 5 or 7"),
        ({"activation": "relu"}, "needs the norm"),
        ({"optional": "norm"}, "scale"),
    ],
)
def test_a_malformed_call_is_an_error(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        _forward(**changes)
    assert _forward()[0, 1, 1, 0] == 9


@pytest.mark.gpu
def test_it_runs_in_a_cuda_graph(tmp_path):
    model, x = Block(dtype=BF16), normal(0, (8, 28, 28, 48), BF16)
    step = _step(bn.fuse(applied(model)), BF16)
    products.assert_repeats_in_a_cuda_graph(step, (variables_of(model, x), x), tmp_path)
