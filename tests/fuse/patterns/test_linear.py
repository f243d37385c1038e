"""`fuse` takes in the linear layer before a norm."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.nn import relu, silu

import jax_cudnn_bn as bn
import jax_cudnn_bn.equinox
from jax_cudnn_bn._kernels import pointwise
from jax_cudnn_bn.linen import BatchNorm
from tests.support import harness, schemes
from tests.support.comparison import (
    BF16,
    assert_as_accurate,
    assert_same,
    compare_fused,
    widened,
    with_gradients,
)
from tests.support.fuse_cases import step_that_keeps_no_more_than_x
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal, perturbed
from tests.support.transformations import TRANSFORMATIONS

X, WEIGHTS = normal(0, (8, 5, 16), BF16), (normal(1, (16, 24)) / 7).astype(BF16)
PARAMETERS = WEIGHTS, normal(2, 24), normal(3, 24), normal(4, 24, BF16)
small_layers = pytest.mark.usefixtures("any_layer_pays")


def unit(x, parameters, axis_name=None, **layer_options):
    weights, scale, bias, shift = parameters
    z = jnp.dot(x, weights, **layer_options) + shift
    y, batch = bn.batch_norm_training(z, scale, bias, axis_name=axis_name)
    return silu(y) + (batch.mean * batch.var).astype(y.dtype)


@small_layers
@pytest.mark.parametrize(
    ("layer", "before"),
    [
        (functools.partial(nn.Conv, 24, (1, 1), use_bias=False), ("linear",)),
        (functools.partial(nn.Conv, 24, (1, 1), (2, 3)), ("linear", "bias")),
        (functools.partial(nn.Dense, 24), ("linear", "bias")),
        (functools.partial(nn.Dense, 24, precision="highest"), ("linear", "bias")),
    ],
    ids=["1x1", "strided", "dense", "highest"],
)
def test_linen_layers(kernels, layer, before):
    def model(dtype):
        return nn.Sequential([layer(dtype=dtype), BatchNorm(False, dtype=dtype), nn.gelu])

    def function(variables, x):
        return model(x.dtype).apply(variables, x, mutable="batch_stats")

    x = normal(0, (4, 5, 7, 16), BF16)
    variables = jax.jit(model(BF16).init)(jax.random.key(0), x)
    assert bn.fuse(function).report(variables, x).calls[0].before == before
    assert compare_fused(function, variables, x).launches == harness.LINEAR


@small_layers
@pytest.mark.parametrize("fuses_inside", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_equinox_layers_under_a_named_vmap(kernels, dense, fuses_inside):
    key = jax.random.key(0)
    layer = eqx.nn.Linear(16, 24, key=key) if dense else eqx.nn.Conv2d(16, 24, 1, 2, key=key)
    norm, state = eqx.nn.make_with_state(jax_cudnn_bn.equinox.BatchNorm)(24, "batch", mode="batch")
    x = normal(0, (40, 16) if dense else (4, 16, 6, 5), BF16)
    arrays, static = eqx.partition((x, layer, perturbed(norm)), eqx.is_array)
    arrays = jax.tree.map(lambda a: a.astype(BF16), arrays)

    def example(x, layer, norm):
        return silu(norm(layer(x), jax.tree.map(jnp.copy, state))[0])

    def step(wrap, arrays):
        spread = functools.partial(jax.vmap, in_axes=(0, None, None), axis_name="batch")
        function = spread(wrap(example)) if fuses_inside else wrap(spread(example))
        return harness.run(with_gradients(lambda a: function(*eqx.combine(a, static))), arrays)

    outcome = step(bn.fuse, arrays)
    assert outcome.launches == harness.LINEAR
    with jax.default_matmul_precision("highest"):
        exact = step(lambda f: f, widened(arrays)).result
    assert_as_accurate(outcome.result, step(lambda f: f, arrays).result, exact)


@small_layers
@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme_is_right_and_data_parallel_ones_stay_on_the_kernels(host_kernels, scheme):
    x = normal(0, (8, 40, 16), BF16)
    outcome = schemes.run(scheme, unit, x, PARAMETERS, bn.fuse)
    if scheme in (*schemes.DATA_PARALLEL, "vmap shared"):
        assert set(outcome.launches) == set(harness.LINEAR)
    assert all(size <= WEIGHTS.size for _, size in outcome.collectives)
    unfused, exact = (
        schemes.run(scheme, unit, *args).result
        for args in [(x, PARAMETERS), widened((x, PARAMETERS))]
    )
    assert_as_accurate(outcome.result, unfused, exact)


@small_layers
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(kernels, name):
    assert compare_fused(unit, X, PARAMETERS, transform=TRANSFORMATIONS[name]).launches


@small_layers
def test_an_export_with_a_symbolic_batch(kernels):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 16"), BF16)
    gradient = jax.jit(
        jax.grad(lambda *args: jnp.sum(bn.fuse(unit)(*args).astype("f4") ** 2), (0, 1))
    )
    exported = jax.export.export(gradient, disabled_checks=bn.export_safety_checks())(
        rows, PARAMETERS
    )
    assert harness.launches(exported.mlir_module()) == harness.LINEAR
    assert_same(exported.call(X, PARAMETERS), gradient(X, PARAMETERS), 0.01)


@small_layers
def test_without_the_kernels_the_layer_runs_apart_and_the_report_says_so():
    with jax.default_device(jax.devices("cpu")[0]):
        (call,) = bn.fuse(unit).report(X, PARAMETERS).calls
        assert compare_fused(unit, X, PARAMETERS).launches == {}
    assert call.before == ("bias",)
    assert call.notes[0] == "the layer before it runs apart: it runs on NVIDIA GPUs, not on cpu"


def large(inputs=64, channels=256, rows=100_000, dtype=BF16):
    shapes = (rows, inputs), (inputs, channels)
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def layer_and_norm(x, weights, **options):
    return relu(bn.batch_norm_training(jnp.dot(x, weights, **options))[0])


def read_twice(x, weights):
    z = x @ weights
    return bn.batch_norm_training(z)[0], z


@pytest.mark.parametrize(
    ("function", "args", "settings", "reason"),
    [
        (layer_and_norm, large(64, 64), {}, "too little to pay"),
        (layer_and_norm, large(256, 512), {}, "slower with more than 128 inputs"),
        (layer_and_norm, large(rows=100), {}, "too few to pay"),
        (layer_and_norm, large(12), {}, "not multiples of 8"),
        (layer_and_norm, large(512, 2048), {}, "more than 256 inputs"),
        (functools.partial(layer_and_norm, precision="highest"), large(dtype="f4"), {}, "TF32"),
        (layer_and_norm, large(256, 1024, dtype="f4"), {}, "more than 128 inputs"),
        (layer_and_norm, large(), {"implementation": "cudnn"}, "implementation is 'cudnn'"),
        (layer_and_norm, large(), {"mode": "persistent"}, "on cuDNN"),
        (read_twice, large(), {}, "read elsewhere"),
        (functools.partial(layer_and_norm, precision="BF16_BF16_BF16"), large(), {}, "algorithm"),
        (
            functools.partial(layer_and_norm, preferred_element_type="f4"),
            large(),
            {},
            "differ in type",
        ),
    ],
)
def test_the_report_says_why_a_layer_stays(function, args, settings, reason):
    with bn.config.override(**settings):
        (call,) = bn.fuse(function).report(*args).calls
    assert call.before == ()
    assert call.notes[0].startswith("the layer before it stays") and reason in call.notes[0]


@pytest.mark.extension
def test_the_layers_result_is_neither_written_nor_kept():
    x, weights = large()
    dy = jax.ShapeDtypeStruct((x.shape[0], 256), BF16)
    program = Program(step_that_keeps_no_more_than_x(layer_and_norm), x, weights, dy)
    assert (program.launches, program.others(weights.size)) == (harness.LINEAR, {})


@pytest.mark.extension
def test_where_the_kernels_are_slower_backward_repeats_a_widening_layer(kernels):
    x, dy = (jax.ShapeDtypeStruct((101, 14, 14, width), BF16) for width in (256, 1024))
    weights = large(256, 1024)[1]
    (call,) = bn.fuse(layer_and_norm).report(x, weights).calls
    assert call.before == () and "again backward to save memory" in call.notes[0]
    program = Program(step_that_keeps_no_more_than_x(layer_and_norm), x, weights, dy)
    assert (program.launches, program.others(dy.size)) == (harness.FUSED, {"custom-call": 2})


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_a_repeated_layer_is_right_under_every_scheme(host_kernels, monkeypatch, scheme):
    monkeypatch.setattr(pointwise, "_LEAST_REPEATED_WIDENING", 0)
    monkeypatch.setattr(pointwise, "_LEAST_REPEATED_BYTES", 0)
    x = normal(0, (8, 40, 16), BF16)
    assert "again backward" in bn.fuse(unit).report(x, PARAMETERS).calls[0].notes[0]
    outcome = schemes.run(scheme, unit, x, PARAMETERS, bn.fuse)
    assert all(size <= WEIGHTS.size for _, size in outcome.collectives)
    unfused, exact = (
        schemes.run(scheme, unit, *args).result
        for args in [(x, PARAMETERS), widened((x, PARAMETERS))]
    )
    assert_as_accurate(outcome.result, unfused, exact)
