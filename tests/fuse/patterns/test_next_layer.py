"""A merged layer applies the norm before it as it loads, in training and with frozen statistics."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import jax_cudnn_bn as bn
from jax_cudnn_bn._kernels import pointwise
from tests.support import harness, schemes
from tests.support.comparison import (
    BF16,
    assert_as_accurate,
    assert_close,
    compare,
    widened,
    with_gradients,
)
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

X = normal(0, (8, 5, 16), BF16)
VECTORS = "scale", "bias", "mean", "log_var"
PARAMETERS = {
    "weights": normal(1, (16, 24)) / 7,
    **{name: normal(seed, 24) for seed, name in enumerate(VECTORS, 2)},
}
LAUNCHES = {
    "frozen": harness.FROZEN_LINEAR,
    "training": harness.LINEAR | {"cuda_moments": 1, "cuda_backward": 1},
}
PASSES = {
    "frozen": {("normalise", "cuda"), ("gradient_sums", "xla")},
    "training": {("moments", "cuda"), ("normalise", "cuda"), ("backward", "cuda")},
}
small_layers = pytest.mark.usefixtures("any_layer_pays", "all_backends")
each_phase = pytest.mark.parametrize("phase", LAUNCHES)


def norm(phase, x, parameters, axis_name):
    scale, bias, mean, log_var = (parameters[name][: x.shape[-1]] for name in VECTORS)
    if phase == "frozen":
        return bn.batch_norm_inference(x, scale, bias, mean, jnp.exp(log_var))
    return bn.batch_norm_training(x, scale, bias, axis_name=axis_name)[0]


def bottleneck(phase, activation=nn.relu, tail=lambda h, y: y):
    def function(x, parameters, axis_name=None):
        h = activation(norm(phase, x, parameters, axis_name))
        z = h @ parameters["weights"].astype(x.dtype)
        return tail(h, nn.silu(norm(phase, z, parameters, axis_name)))

    return function


def unfolded(function):
    return bn.fuse(function, disable=("fold", "projection"))


def step(function):
    def run(x, parameters, dy):
        y, pullback = jax.vjp(function, x, parameters)
        y, dy = jax.lax.optimization_barrier((y, dy))
        return y, pullback(dy)

    return run


def large(inputs=64):
    vectors = dict.fromkeys(VECTORS, jax.ShapeDtypeStruct((1024,), "float32"))
    weights = jax.ShapeDtypeStruct((inputs, 4 * inputs), "float32")
    x, dy = (jax.ShapeDtypeStruct((100_000, width), "float16") for width in weights.shape)
    return x, vectors | {"weights": weights}, dy


@small_layers
@pytest.mark.parametrize(
    ("phase", "scheme"),
    [(p, s) for p in LAUNCHES for s in schemes.ALL if p == "training" or "shared" not in s],
)
def test_every_scheme_is_right(host_kernels, phase, scheme):
    x, function = normal(0, (8, 40, 16), BF16), bottleneck(phase)
    unfused, exact = (schemes.run(scheme, function, x, PARAMETERS) for x in (x, widened(x)))
    outcome = schemes.run(scheme, function, x, PARAMETERS, unfolded)
    assert_as_accurate(outcome.result, unfused.result, exact.result)
    assert scheme not in schemes.DATA_PARALLEL or "cuda_linear_gradient_sums" in outcome.launches


@small_layers
@each_phase
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(phase, name):
    transform, function = TRANSFORMATIONS[name], bottleneck(phase)
    compare(transform(unfolded(function)), transform(function), X, PARAMETERS)


@small_layers
@each_phase
def test_taylor_series(phase):
    def expanded(function):
        function = functools.partial(function, parameters=PARAMETERS)
        return jax.jit(lambda x: jet.jet(function, (x,), ([x[::-1], x * x],)))(widened(X))

    # The layer merges only at the default precision, at which a GPU gives the original TF32 too.
    function = bottleneck(phase, lambda y: y)
    assert "next layer" in unfolded(function).report(widened(X), PARAMETERS).calls[0].absorbed
    assert_close(expanded(unfolded(function)), expanded(function), 3 * np.finfo(np.float16).eps)


@pytest.mark.extension
@each_phase
def test_the_norms_output_is_never_written(phase):
    function, (x, parameters, dy) = unfolded(bottleneck(phase)), large()
    first, _ = bn.report(function, x, parameters, platform="cuda").calls
    assert first.absorbed == ("relu", "next layer") and {*first.passes} == PASSES[phase]
    assert Program(function, x, parameters).others(x.size) == {}
    program = Program(step(function), x, parameters, dy)
    assert program.launches == LAUNCHES[phase]
    # For a frozen norm, XLA finds the ReLU's slope and then dx.
    assert program.others(x.size) == ({"fusion": 2} if phase == "frozen" else {})


@pytest.mark.extension
def test_a_layer_that_xla_repeats_repeats_the_norm_too():
    function, (x, parameters, dy) = bottleneck("training"), large(256)
    first, _ = bn.report(unfolded(function), x, parameters, platform="cuda").calls
    assert first.absorbed == ("relu", "next layer")
    assert "after it runs apart, and again backward" in " ".join(first.notes)
    ours, stored = (
        Program(step(bn.fuse(function, disable=names)), x, parameters, dy)
        for names in ((), "next layer")
    )
    assert ours.launches["cuda_moments"] == 1
    assert ours.others(x.size)["fusion"] == stored.others(x.size)["fusion"] + 2


def test_and_is_as_accurate(kernels, monkeypatch):
    monkeypatch.setattr(pointwise, "_LEAST_REPEATED_BYTES", 0)
    parameters = {"weights": normal(1, (16, 64)) / 7}
    parameters |= {name: normal(seed, 64) for seed, name in enumerate(VECTORS, 2)}
    function = bottleneck("training")
    with bn.config.override(implementation="auto"):
        first, _ = bn.report(unfolded(function), X, parameters, platform="cuda").calls
        assert "next layer" in first.absorbed and "runs apart" in " ".join(first.notes)
        compare(with_gradients(unfolded(function)), with_gradients(function), X, parameters)


@pytest.mark.parametrize(
    ("phase", "inputs", "note"), [("frozen", 256, "128 inputs"), ("training", 32, "its memory")]
)
def test_where_it_would_not_pay_the_layer_stays_on_the_kernels(phase, inputs, note):
    function = unfolded(bottleneck(phase))
    first, second = bn.report(function, *large(inputs)[:2], platform="cuda").calls
    assert "next layer" not in first.absorbed and note in " ".join(first.notes)
    assert "linear" in second.before and ("normalise", "cuda") in second.passes


@each_phase
@pytest.mark.parametrize(
    ("options", "inputs", "note"),
    [
        ({"activation": nn.silu}, 64, "not apply silu"),
        ({"tail": lambda h, y: (h, y)}, 64, ""),
    ],
    ids=["silu", "read elsewhere"],
)
def test_near_misses_store_it(phase, options, inputs, note):
    function = unfolded(bottleneck(phase, **options))
    first, _ = bn.report(function, *large(inputs)[:2], platform="cuda").calls
    assert "next layer" not in first.absorbed and note in " ".join(first.notes)
