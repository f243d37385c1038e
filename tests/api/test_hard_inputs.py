"""Kinds of input that have broken batch norm in other libraries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import harness, oracle
from tests.support.cases import Case
from tests.support.comparison import assert_close
from tests.support.harness import run_on

each_layout = pytest.mark.parametrize("axis", [-1, 1], ids=["NHWC", "NCHW"])


def column(*values):
    return np.array(values, np.float32)[:, None]


def normal(shape, mean=0.0, deviation=1.0):
    return np.random.default_rng(0).normal(mean, deviation, shape).astype(np.float32)


def train(x, dy, bias=None, **options):
    """y, the statistics, the running statistics at momentum 0.9, dx, dscale and dbias."""
    ones = jnp.ones(x.shape[options.get("axis", -1)], jnp.float32)
    norm = functools.partial(bn.batch_norm_training, **options)
    y, pullback, batch = jax.vjp(norm, x, ones, 0 * ones if bias is None else bias, has_aux=True)
    running = bn.update_running_stats(0 * ones, ones, batch, momentum=0.9)
    return y, batch, running, *pullback(dy)


def test_a_large_batch_in_inference(backend):
    one = np.ones(1, np.float32)
    y = run_on(
        backend,
        bn.batch_norm_inference,
        np.ones((65536, 1, 1, 1), np.float32),
        None,
        None,
        0 * one,
        one,
    )
    np.testing.assert_allclose(y, 0.999995, rtol=2e-7)


@each_layout
def test_a_large_batch_in_training(backend, axis):
    Case((880802 if harness.has_gpu() else 70001, 2, 2, 2), (axis,)).check(backend)


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    """x repeats a small array, so the oracle can say what every element should be."""
    repeats = 100 * 100 * 50

    def errors(arrays, dy, expected):
        def spread(array):
            tiled = jnp.tile(array, 50)[:, :, None, None]
            return jnp.broadcast_to(tiled, (*array.shape[:2], 100, 100, 100))

        x, dy = jax.lax.optimization_barrier((spread(arrays["x"]), spread(dy)))
        y, batch, _, dx, dscale, _ = train(x, dy, axis=1)
        gaps = [abs(y - spread(expected["y"])).max(), abs(dx - spread(expected["dx"])).max()]
        return gaps, batch.var, dscale

    # Largest first: JAX's allocator keeps its regions, and an 80 GB card has no room for both.
    for name, rows in [("cuda", 140), ("xla", 140), ("cuda", 70), ("xla", 70)]:
        arrays, cotangents = Case((rows, 32, 2), (1,), "float16", None).draw()
        expected, _ = oracle.batch_norm(arrays, {"y": cotangents["y"]}, axes=(1,))
        rounded = {key: expected[key].astype(np.float16) for key in ("y", "dx")}
        with bn.config.override(implementation=name):
            gaps, var, dscale = run_on(name, errors, arrays, cotangents["y"], rounded)
        assert max(gaps) <= 2**-7  # One rounding step of a float16 below 16.
        assert_close((var, dscale), (expected["var"], repeats * expected["dscale"]), 1e-4)


def test_more_groups_times_channels_than_a_grid_axis_holds(backend):
    Case((4, 256), groups=300).check(backend)


@pytest.mark.parametrize("shape", [(0, 4, 4, 2), (3, 0, 2), (5, 0)], ids=str)
def test_an_empty_batch(backend, shape):
    x = np.zeros(shape, np.float32)
    function = functools.partial(train, activation="relu", residual=x)
    y, batch, (mean, var), dx, dscale, dbias = jax.jit(function)(x, x)
    assert y.shape == dx.shape == shape
    for zeros in (batch.count, batch.mean, batch.var, mean, var - 1, dscale, dbias):
        np.testing.assert_array_equal(zeros, np.zeros(shape[-1]))


def test_an_empty_map(backend):
    x = np.zeros((0, 3, 2), np.float32)
    y, batch, *_ = jax.jit(jax.vmap(train))(x, x)
    assert (y.shape, batch.var.shape) == ((0, 3, 2), (0, 2))


def test_one_value_per_channel(backend):
    x = np.float32([[3, -2]])
    y, batch, running, dx, *_ = run_on(backend, train, x, x)
    np.testing.assert_array_equal((y, dx), 0)
    np.testing.assert_allclose(running, [[0.3, -0.2], [0.9, 0.9]], rtol=1e-6)
    unbiased = bn.update_running_stats(x[0], x[0], batch, momentum=0.9, unbiased=True)[1]
    np.testing.assert_allclose(unbiased, 0.9 * x[0], rtol=1e-6)


@pytest.mark.parametrize("channels", [1, 3, 6, 35])
def test_odd_sizes_in_a_view_that_starts_one_element_in(backend, channels):
    case = Case((8, 5, channels), dtype="float16", activation="relu", residual="float16")
    arrays, cotangents = case.draw()

    def from_a_view(buffer):
        return case.step(arrays | {"x": buffer[1:].reshape(case.shape)}, cotangents)

    actual = run_on(backend, from_a_view, np.insert(arrays["x"].ravel(), 0, np.nan))
    case.verify(actual, arrays, cotangents)


@each_layout
def test_small_values_keep_their_precision(backend, axis):
    shape = (32, 64, 56, 56) if harness.has_gpu() else (8, 4, 24, 24)
    x = np.moveaxis(normal(shape, deviation=1e-4), 1, axis)
    dy = np.random.default_rng(1).normal(0, 1e-7, x.shape).astype(np.float32)
    y, *_, dscale, _ = run_on(backend, functools.partial(train, axis=axis), x, dy)
    expected, _ = oracle.batch_norm({"x": x}, {"y": dy}, axes=(axis,))
    for actual, wanted in [(y, expected["y"]), (dscale, expected["dscale"])]:
        assert np.linalg.norm(actual - wanted) < 1e-6 * np.linalg.norm(wanted)


@pytest.mark.parametrize("training", [True, False])
def test_every_run_gives_the_same_bits(backend, training):
    shape, runs = ((64, 28, 28, 32), 50) if harness.has_gpu() else ((8, 9, 9, 32), 3)
    case = Case(shape, activation="relu", training=training)
    operands = jax.device_put(case.draw())
    step = jax.jit(case.step)
    assert harness.Run(None, step.lower(*operands).as_text()).backends == {backend}
    bits = {b"".join(a.tobytes() for a in step(*operands).values()) for _ in range(runs)}
    assert len(bits) == 1


def test_cancellation(backend):
    y, batch = run_on(backend, bn.batch_norm_training, column(9999, 10001))
    np.testing.assert_allclose(batch.var, 1, rtol=1e-6)
    np.testing.assert_allclose(y, column(-0.999995, 0.999995), rtol=1e-6)


@each_layout
@pytest.mark.parametrize("mean", [1e2, 1e4])
def test_a_large_mean(split_backend, axis, mean):
    x = normal((32, 16, 16, 16), mean)
    y, _ = run_on(split_backend, functools.partial(bn.batch_norm_training, axis=axis), x)
    assert abs(y - oracle.batch_norm({"x": x}, axes=(axis,))[0]["y"]).max() <= 5e-4


@each_layout
def test_an_outlier_anywhere(split_backend, axis):
    x = normal((8, 32 * 24 * 24), mean=100)
    places = [0, 1, 31, 1023, 1024, 9000, x.shape[1] - 2, x.shape[1] - 1]
    x[range(8), places] = [1e6, -1e4, 1e3, 1e9, -1e6, 1e12, 1e5, 1e7]
    x = np.moveaxis(x.reshape(8, 32, 24, 24), 0, axis)
    batch = run_on(split_backend, functools.partial(bn.moments, axis=axis), x)
    np.testing.assert_allclose(batch.var, oracle.batch_norm({"x": x}, axes=(axis,))[0]["var"], 1e-4)


@pytest.mark.parametrize("rows", [1, 2, 512, 1024])
def test_outliers_among_the_rows_of_a_dense_layer(split_backend, rows):
    x = normal((rows, 8), mean=1e4)
    first, middle, last = 0, rows // 2, -1
    x[[first, middle, last], [0, 1, 2]] = 1e9, -1e7, 1e6
    x[[first, middle], 3], x[[first, last], 4], x[[first, middle, last], 5] = 1e9, -1e8, 3e7
    x[:, 6], x[:: max(rows // 8, 1), 7] = -3e38, 7e8
    batch = run_on(split_backend, bn.moments, x)
    np.testing.assert_allclose(batch.var, oracle.batch_norm({"x": x})[0]["var"], 1e-4)


@each_layout
def test_short_channels_with_a_large_mean_an_outlier_and_a_nan(split_backend, axis):
    x = normal((4, 100), mean=1e4)
    x[[1, 2, 3], [0, 99, 50]] = 1e9, -1e7, np.nan
    x = np.moveaxis(x.reshape(4, 20, 5), 0, axis)
    y, batch = run_on(split_backend, functools.partial(bn.batch_norm_training, axis=axis), x)
    expected = oracle.batch_norm({"x": x}, axes=(axis,))[0]
    np.testing.assert_allclose(y, expected["y"], rtol=0, atol=5e-4, equal_nan=True)
    np.testing.assert_allclose(batch.var, expected["var"], 1e-4, equal_nan=True)


@each_layout
@pytest.mark.parametrize("rows", [7, 700])
def test_a_constant_channel(split_backend, axis, rows):
    values = np.float32([3, 1000.1, -1e10 / 3, 1e30, -3e38, 1e-30])
    x = np.moveaxis(np.broadcast_to(values, (rows, 11, 6)), -1, axis)
    bias = np.arange(6, dtype=np.float32)
    function = functools.partial(train, bias=bias, axis=axis)
    y, batch, _, dx, *_ = run_on(split_backend, function, x, normal(x.shape))
    np.testing.assert_array_equal((batch.mean, batch.var), (values, 0 * bias))
    np.testing.assert_array_equal(np.moveaxis(y, axis, -1), np.broadcast_to(bias, (rows, 11, 6)))
    assert np.isfinite(dx).all()


@each_layout
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_nan_stays_in_its_channel(backend, axis, poison):
    clean = normal((6, 8, 5, 8))
    x = clean.copy()
    x[2, 3, 1, 3] = poison
    step = jax.vmap(functools.partial(train, axis=axis, activation="relu"), (0, None))
    y, batch, _, dx, dscale, _ = run_on(backend, step, np.stack([clean, x]), clean[::-1])
    assert np.isnan(y[1].take(3, axis)).all()
    assert not np.isfinite(batch.var[1, 3])
    for result, at in [(y, axis), (dx, axis), (batch.var, 0), (dscale, 0)]:
        assert_close(np.delete(result[1], 3, at), np.delete(result[0], 3, at), 1e-6)


@pytest.mark.parametrize("activation", ["relu", "relu6", "silu"])
def test_activations_match_jax_at_their_kinks_and_on_nan(backend, activation):
    z = np.float32([[-np.inf, -200, -1, 0, 3, 6, 200, np.nan]])
    zero = np.zeros(8, np.float32)

    def ours(z):
        options = {"residual": z, "activation": activation, "epsilon": 0}
        return bn.batch_norm_inference(zero[None], None, None, zero, zero + 1, **options)

    def with_slope(function):
        return lambda z: (function(z), jax.grad(lambda z: function(z).sum())(z))

    expected = jax.jit(with_slope(getattr(jax.nn, activation)))(z)
    np.testing.assert_allclose(run_on(backend, with_slope(ours), z), expected, 1e-6, 1e-30)


def test_half_precision_sums(backend):
    signs = np.arange(16 * 224 * 224).reshape(16, 224, 224, 1) % 2 * 2 - 1
    x = np.broadcast_to(300 * signs, (16, 224, 224, 3)).astype(np.float16)
    _, batch, *_, dbias = run_on(backend, train, x, np.ones_like(x))
    np.testing.assert_allclose(batch.var, 90000, rtol=1e-5)
    np.testing.assert_allclose(dbias, 802816, rtol=1e-6)


@pytest.mark.parametrize("epsilon", [0, 1e-12])
def test_epsilon_is_used_as_given(backend, epsilon):
    norm = functools.partial(bn.batch_norm_training, epsilon=epsilon)
    y, _ = run_on(backend, norm, column(-1e-6, 1e-6))
    np.testing.assert_allclose(y, column(-1, 1) * 1e-6 / np.sqrt(1e-12 + epsilon), rtol=1e-6)


def test_frozen_backward(backend):
    def loss(x, scale, bias):
        stats = np.float32([0]), np.float32([4])
        return bn.batch_norm_inference(x, scale, bias, *stats, epsilon=0).sum()

    gradient = jax.value_and_grad(loss, (0, 1, 2))
    _, (dx, *sums) = run_on(backend, gradient, column(1, 3), np.float32([3]), np.float32([0]))
    assert_close((dx, *sums), (column(1.5, 1.5), np.array([2]), np.array([2])), 1e-6)


def test_derivatives_and_running_statistics_of_a_known_channel(backend):
    def derive(x):
        var, dvar = jax.value_and_grad(lambda x: bn.batch_norm_training(x)[1].var[0])(x)
        hessian = jax.hessian(lambda x: bn.batch_norm_training(x)[0][0, 0])(x)
        update = functools.partial(bn.update_running_stats, x[0] * 0, x[0], momentum=0.9)
        batch = bn.batch_norm_training(x)[1]
        return (
            var,
            dvar[:, 0],
            hessian[0, 0, :, 0],
            update(batch)[1],
            update(batch, unbiased=True)[1],
        )

    hessian_row = [0.039432, -0.012133, -0.012807, -0.014492]
    expected = 9.5, [-1.5, -1, 0, 2.5], hessian_row, [1.85], [2.166667]
    assert_close(run_on(backend, derive, column(1, 2, 4, 9)), [*map(np.array, expected)])


def test_recomputation_updates_the_running_mean_once(backend):
    @jax.checkpoint
    def loss(x, mean):
        y, batch = bn.batch_norm_training(x)
        return jnp.sum(y**3), bn.update_running_stats(mean, mean, batch, momentum=0.9)[0]

    _, mean = run_on(backend, jax.grad(loss, has_aux=True), column(1, 2, 4, 9), np.float32([0]))
    np.testing.assert_allclose(mean, 0.4, rtol=1e-6)


@pytest.mark.parametrize("padding", [np.nan, -np.inf])
def test_a_nan_in_the_padding(split_backend, padding):
    x, mask = column(1, 3, padding, 5), column(1, 1, 0, 1) > 0
    function = functools.partial(train, mask=mask)
    y, batch, _, *gradients = run_on(split_backend, function, x, column(1, -2, 0, 4))
    assert_close(batch, [np.array([3]), np.array([8 / 3]), np.array([3])], 1e-6)
    assert_close(y, column(-2, 0, -3, 2) / np.sqrt(8 / 3 + 1e-5), 1e-6)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_a_fully_masked_batch_leaves_the_state_alone(split_backend):
    x = normal((5, 3))
    function = functools.partial(train, mask=np.zeros((5, 1), bool))
    y, batch, running, dx, *_ = run_on(split_backend, function, x, x)
    np.testing.assert_array_equal((batch.count, *running), [[0] * 3, [0] * 3, [1] * 3])
    assert np.isfinite((y, dx)).all()


@pytest.mark.parametrize("channels", [15, 16])
def test_a_sum_that_rounds_to_six_keeps_its_gradient(backend, channels):
    x = normal((16, channels)).astype(jnp.bfloat16)
    scale, bias = np.zeros(channels, np.float32), np.full(channels, 4.99, np.float32)

    def total(residual):
        y, _ = bn.batch_norm_training(x, scale, bias, residual=residual, activation="relu6")
        return y.astype(np.float32).sum()

    assert (run_on(backend, jax.grad(total), np.ones_like(x)) == 1).all()


@pytest.mark.parametrize("outer", [lambda f: f, jax.vmap], ids=["alone", "mapped"])
def test_double_precision_enabled_only_inside_a_jitted_function(outer):
    x, dy = normal((2, 2, 16, 4), mean=[[[[3]]], [[[0]]]])

    def function(x):
        with jax.enable_x64(True):
            y, _ = bn.batch_norm_training(x.astype(np.float64) + 1e9)
            return jax.nn.relu(y).astype(np.float32)

    def expected(x):
        return jax.nn.relu(bn.batch_norm_training(x)[0])

    def step(f):
        return jax.jit(lambda x: (lambda y, back: (y, back(dy)))(*jax.vjp(outer(f), x)))(x)

    assert_close(step(function), step(expected))


@pytest.mark.parametrize("training", [True, False])
def test_a_slice_of_a_donated_array_written_back_into_it(backend, training):
    rows = 2**20 if harness.has_gpu() else 64
    b = normal((3 * rows // 2, 64), 2, 3)
    ones = np.ones(64, np.float32)

    def function(b):
        x = b[:rows]
        if training:
            y, _ = bn.batch_norm_training(x)
        else:
            y = bn.batch_norm_inference(x, None, None, 2 * ones, 9 * ones)
        return jax.lax.dynamic_update_slice(b, y, (rows // 2, 0))

    x = b[:rows].astype(np.float64)
    mean, deviation = (x.mean(0), x.std(0)) if training else (2, 3)
    outcome = harness.run(function, jnp.array(b), donate_argnums=0)
    assert outcome.backends == {backend}
    assert_close(outcome.result, np.concatenate([b[: rows // 2], (x - mean) / deviation]))


def test_operands_that_are_misaligned_slices(backend):
    def step(rows, flat, mask, **options):
        x, residual = rows[1 : 1 + 64 * 256].reshape(64, 256), rows[-64 * 256 :].reshape(64, 256)
        mask = None if backend == "cudnn" else mask[1:65, None]
        options |= {"residual": residual, "activation": "relu", "mask": mask}
        y, _ = bn.batch_norm_training(x, flat[3:259], flat[259:515], **options)
        return jnp.sum(y**2)

    args = normal(64 * 256 + 6), normal(515), normal(66) > -1
    expected = jax.jit(jax.grad(functools.partial(step, implementation="xla"), (0, 1)))(*args)
    assert_close(run_on(backend, jax.grad(step, (0, 1)), *args), expected, 1e-4)


def test_the_formulas_gelu_slope_keeps_its_digits_where_tanh_saturates():
    z = np.linspace(-8, 8, 2**14, dtype=np.float32).reshape(-1, 8)
    x = np.random.default_rng(0).normal(size=z.shape).astype(np.float32)

    def total(z):
        options = {"residual": z, "activation": "gelu", "implementation": "xla"}
        return bn.batch_norm_training(x, np.zeros(8), **options)[0].sum()

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.grad(lambda z: jax.nn.gelu(z).sum())(z.astype(np.float64))
    error = np.abs(harness.run_on("xla", jax.grad(total), z) - np.asarray(expected))
    assert error.max() <= 4 * np.finfo(np.float32).eps
