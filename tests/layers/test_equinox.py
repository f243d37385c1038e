"""The Equinox layer against Equinox's own."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn.equinox import BatchNorm
from tests.support import harness
from tests.support.comparison import assert_close, assert_same, with_gradients
from tests.support.layer_cases import (
    assert_extends,
    normal,
    perturbed,
    strict_promotion,
)

X = normal(0, (6, 8, 3, 5))
MODES = ["batch", "ema"]


def over(function, name="batch"):
    return jax.vmap(function, in_axes=(0, None), out_axes=(0, None), axis_name=name)


def history(cls, x=X, wrap=over, axis_name="batch", **options):
    """A function, and its arguments, that trains twice and then infers."""
    layer, state = eqx.nn.make_with_state(cls)(8, axis_name, momentum=0.7, **options)
    arrays, static = eqx.partition(perturbed(layer), eqx.is_array)

    def run(arrays, x):
        layer = eqx.combine(arrays, static)
        first, after = wrap(layer)(x, jax.tree.map(lambda leaf: leaf, state))
        second, after = wrap(layer)(x * x, after)
        third, after = wrap(eqx.nn.inference_mode(layer))(x, after)
        return first, second, third, jax.tree.leaves(after)

    return run, arrays, x


def outcome(*args, **options):
    run, *arguments = history(*args, **options)
    return jax.jit(with_gradients(run))(*arguments)


def test_arguments_extend_the_originals():
    assert_extends(BatchNorm.__init__, eqx.nn.BatchNorm.__init__)
    assert_extends(BatchNorm.__call__, eqx.nn.BatchNorm.__call__)
    with pytest.warns(UserWarning, match="defaults to 'ema'"):
        assert BatchNorm(8, "batch").mode == "ema"


def test_batch_mode_matches_the_original_on_each_backend(backend):
    run, *arguments = history(BatchNorm, mode="batch")
    actual = harness.run_on(backend, with_gradients(run), *arguments)
    assert_same(actual, outcome(eqx.nn.BatchNorm, mode="batch"))


def test_ema_mode_matches_the_original_on_each_backend(split_backend):
    run, *arguments = history(BatchNorm, mode="ema")
    actual = harness.run_on(split_backend, with_gradients(run), *arguments)
    assert_same(actual, outcome(eqx.nn.BatchNorm, mode="ema"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [
        {"x": X[:, :, 0, 0], "channelwise_affine": False, "eps": 0.1},
        {
            "x": X.reshape(2, 3, 8, 15),
            "axis_name": ["a", "b"],
            "wrap": lambda f: over(over(f, "a"), "b"),
        },
    ],
    ids=["vectors", "two names"],
)
def test_options_under_strict_promotion(mode, options):
    with strict_promotion():
        actual = outcome(BatchNorm, mode=mode, **options)
    assert_same(actual, outcome(eqx.nn.BatchNorm, mode=mode, **options))


@pytest.mark.parametrize("mode", MODES)
def test_unnamed_maps_stay_independent(mode):
    def ensemble(cls):
        run, arrays, _ = history(cls, mode=mode)
        return jax.jit(jax.vmap(run, (None, 0)))(arrays, np.stack([X, 3 - X[::-1] / 2]))

    assert_same(ensemble(BatchNorm), ensemble(eqx.nn.BatchNorm))


@pytest.mark.parametrize("mode", MODES)
def test_only_training_needs_the_axis(mode):
    layer, state = eqx.nn.make_with_state(BatchNorm)(8, "batch", mode=mode)
    assert layer(X[0], state, inference=True)[0].shape == X[0].shape
    with pytest.raises(NameError, match="batch"):
        layer(X[0], state)


@pytest.mark.parametrize(
    ("mode", "x_dtype", "options"),
    [
        ("batch", "bfloat16", {}),
        ("batch", "bfloat16", {"channelwise_affine": False}),
        ("batch", "bfloat16", {"dtype": jnp.bfloat16}),
        ("batch", "int32", {}),
        ("ema", "bfloat16", {"dtype": jnp.bfloat16}),
    ],
    ids=str,
)
def test_types_promote_like_the_originals(mode, x_dtype, options):
    ours, original = (
        jax.eval_shape(*history(cls, X.astype(jnp.dtype(x_dtype)), mode=mode, **options))
        for cls in (BatchNorm, eqx.nn.BatchNorm)
    )
    assert ours == original


def test_ema_mode_takes_half_precision_input_with_float32_state():
    x = X.astype(jnp.bfloat16)
    run, *arguments = history(BatchNorm, x, mode="ema")
    expected, *widened = history(eqx.nn.BatchNorm, x.astype(np.float32), mode="ema")
    assert_same(jax.jit(run)(*arguments)[0], jax.jit(expected)(*widened)[0])


def test_complex_input_falls_back():
    x = (X + 1j * X[::-1]).astype(np.complex64)
    cases = (history(c, x, mode="batch", dtype=x.dtype) for c in (BatchNorm, eqx.nn.BatchNorm))
    assert_same(*(jax.jit(run)(*arguments) for run, *arguments in cases))


@pytest.mark.parametrize("mode", MODES)
def test_residual_and_activation_equal_what_fuse_finds(mode):
    def by_arguments(layer):
        return over(lambda x, state: layer(x, state, residual=x))

    def block(layer):
        def call(x, state):
            y, state = layer(x, state)
            return jax.nn.relu(x + y), state

        return call

    expected = outcome(eqx.nn.BatchNorm, wrap=lambda layer: over(block(layer)), mode=mode)
    assert_same(outcome(BatchNorm, wrap=by_arguments, mode=mode, activation="relu"), expected)
    for wrap in lambda f: bn.fuse(over(block(f))), lambda f: over(bn.fuse(block(f))):
        assert_same(outcome(BatchNorm, wrap=wrap, mode=mode), expected)
    layer, state = eqx.nn.make_with_state(BatchNorm)(8, "batch", mode=mode)
    (call,) = bn.fuse(over(block(layer))).report(X, state).calls
    assert call.absorbed == ("add", "relu")


@pytest.mark.parametrize("mode", MODES)
def test_unbiased_running_variance(mode):
    layer = BatchNorm(8, "batch", momentum=0.0, mode=mode, unbiased=True)
    _, state = jax.jit(over(layer))(X, eqx.nn.State(layer))
    _, var = state.get(layer.ema_state_index or layer.batch_state_index)
    assert_close(var, X.var((0, 2, 3), ddof=1))


def test_a_sequential_model_reaches_the_fused_kernels(host_kernels):
    def make():
        layers = [BatchNorm(8, "batch", mode="batch"), eqx.nn.Lambda(jax.nn.relu)]
        return eqx.nn.Sequential(layers)

    model, state = eqx.nn.make_with_state(make)()

    @eqx.filter_grad
    @bn.fuse
    def gradient(model_and_x, state):
        model, x = model_and_x
        return jnp.sum(over(model)(x, state)[0] ** 2)

    lowered = eqx.filter_jit(gradient).lower((model, jnp.zeros((64, 8, 28, 28))), state)
    assert harness.launches(lowered.as_text()) == harness.FUSED
