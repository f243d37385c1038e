"""The Linen layer against Flax's own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn.linen import BatchNorm
from tests.support import harness
from tests.support.comparison import assert_same, with_gradients
from tests.support.layer_cases import (
    assert_extends,
    normal,
    perturbed,
    strict_promotion,
)

X = normal(0, (6, 3, 5, 8))
KEY = jax.random.key(0)


def variables_for(x, **options):
    return perturbed(jax.eval_shape(nn.BatchNorm(True, **options).init, KEY, x))


def stepper(layer, **call_options):
    return lambda variables, x: layer.apply(variables, x, mutable="batch_stats", **call_options)


def test_arguments_extend_the_originals():
    def positional(cls):
        return [(f.name, f.default) for f in cls.__dataclass_fields__.values() if not f.kw_only]

    assert positional(BatchNorm) == positional(nn.BatchNorm)
    assert_extends(BatchNorm.__call__, nn.BatchNorm.__call__)


def test_initialisation_gives_the_same_names_and_random_values():
    class Net(nn.Module):
        norm: type

        @nn.compact
        def __call__(self, x):
            random = nn.initializers.normal()
            return self.norm(False, scale_init=random, bias_init=random, axis_name="unbound")(x)

    ours, original = (jax.jit(Net(cls).init)(KEY, X) for cls in (BatchNorm, nn.BatchNorm))
    jax.tree.map(np.testing.assert_array_equal, ours, original)


@pytest.mark.parametrize("frozen", [False, True])
def test_matches_the_original_on_each_backend(backend, frozen):
    variables = variables_for(X)
    actual = harness.run_on(backend, with_gradients(stepper(BatchNorm(frozen))), variables, X)
    assert_same(actual, jax.jit(with_gradients(stepper(nn.BatchNorm(frozen))))(variables, X))


@pytest.mark.parametrize(
    "options",
    [
        {"axis": 1, "momentum": 0.5, "epsilon": 0.1},
        {"axis": (3, -3, 1), "use_fast_variance": False},
        {"use_scale": False},
        {"use_scale": False, "use_bias": False, "axis_index_groups": [[0]]},
    ],
    ids=str,
)
def test_options_under_strict_promotion(options):
    variables = variables_for(X, **options)
    mask = normal(1, (6, 1, 5, 1)) > 0
    ours, original = (
        jax.jit(with_gradients(stepper(cls(False, **options), mask=mask)))
        for cls in (BatchNorm, nn.BatchNorm)
    )
    with strict_promotion():
        actual = ours(variables, X)
    assert_same(actual, original(variables, X))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float32", "float64", "int32", "complex64"])
def test_types_promote_like_the_originals(x_dtype, frozen):
    x = jax.ShapeDtypeStruct(X.shape, jnp.dtype(x_dtype))
    choices = [
        {},
        {"dtype": jnp.bfloat16},
        {"dtype": jnp.float64},
        {"param_dtype": jnp.float16},
        {"use_scale": False, "use_bias": False},
        {"param_dtype": jnp.bfloat16, "force_float32_reductions": False},
    ]
    for options in choices:
        if x_dtype == "complex64" and "dtype" in options:
            continue

        def types(cls, options=options):
            layer = cls(frozen, **options)
            return jax.eval_shape(lambda x: stepper(layer)(layer.init(KEY, x), x), x)

        with jax.enable_x64():
            assert types(BatchNorm) == types(nn.BatchNorm), options


def test_integer_and_complex_inputs_give_the_originals_values():
    for x in (5 * X).astype(np.int32), (X + 1j * X[::-1]).astype(np.complex64):
        ours, original = (stepper(cls(False)) for cls in (BatchNorm, nn.BatchNorm))
        variables = variables_for(x)
        assert_same(jax.jit(ours)(variables, x), jax.jit(original)(variables, x))


def test_what_complex_input_cannot_have_is_refused():
    x = X.astype(np.complex64)
    with pytest.raises(bn.UnsupportedError, match="complex64"):
        BatchNorm(False, implementation="cuda").init(KEY, x)
    with pytest.raises(ValueError, match=r"unbiased=True.*complex64"):
        BatchNorm(False, unbiased=True).init(KEY, x)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("activation", ["relu", "relu6", "silu"])
def test_residual_and_activation(activation, frozen):
    def ours(variables, x, residual):
        return stepper(BatchNorm(frozen, activation=activation), residual=residual)(variables, x)

    def original(variables, x, residual):
        y, state = stepper(nn.BatchNorm(frozen))(variables, x)
        return getattr(jax.nn, activation)(y + residual), state

    arguments = variables_for(X), X, 2 * normal(1, X.shape)
    assert_same(*(jax.jit(with_gradients(f))(*arguments) for f in (ours, original)))


@pytest.mark.parametrize(("unbiased", "expected"), [(False, 1.85), (True, 2.166667)])
def test_running_variance(unbiased, expected):
    x = np.array([[1], [2], [4], [9]], np.float32)
    layer = BatchNorm(False, momentum=0.9, unbiased=unbiased)
    _, state = jax.jit(lambda: stepper(layer)(layer.init(KEY, x), x))()
    np.testing.assert_allclose(state["batch_stats"]["var"], expected, rtol=1e-6)


def test_a_large_mean_does_not_cancel():
    x, layer = np.array([[9999], [10001]], np.float32), BatchNorm(False)
    y, _ = jax.jit(lambda: stepper(layer)(layer.init(KEY, x), x))()
    np.testing.assert_allclose(y[:, 0], [-0.999995, 0.999995], rtol=1e-6)


def test_no_data_leaves_the_running_statistics_alone():
    variables = variables_for(X)
    for x, mask in (X[:0], None), (X, np.array(False)):
        _, state = jax.jit(stepper(BatchNorm(False), mask=mask))(variables, x)
        assert_same(state, variables["batch_stats"], 0)


def test_statistics_span_a_named_axis_of_single_examples():
    x, variables = X[:, 0, 0], variables_for(X)
    mapped = jax.vmap(stepper(BatchNorm(False, axis_name="i")), (None, 0), (0, None), "i")
    assert_same(jax.jit(mapped)(variables, x), jax.jit(stepper(nn.BatchNorm(False)))(variables, x))


def test_the_mode_is_given_exactly_once():
    with pytest.raises(ValueError, match="use_running_average"):
        BatchNorm().init(KEY, X)
    with pytest.raises(ValueError, match="use_running_average"):
        BatchNorm(True).init(KEY, X, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "gleu"}, "activation.*gleu"),
        ({"implementation": "cudn"}, "implementation.*cudn"),
        ({"mode": "fast"}, "mode.*fast"),
        ({"axis": 4}, "axis=4"),
    ],
)
def test_bad_options_are_named(options, message):
    for frozen in False, True:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(BatchNorm(frozen, **options).init, KEY, X)


def test_the_layout_setting_is_ignored():
    with bn.config.override(layout="NCHW"):
        variables = jax.eval_shape(BatchNorm(False).init, KEY, X)
    assert variables["params"]["scale"].shape == (8,)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"cuda_moments": 1}),
        ({"activation": "relu"}, harness.FUSED),
        ({"implementation": "cuda"}, harness.FUSED),
        ({"activation": "relu", "implementation": "xla"}, {}),
    ],
    ids=str,
)
def test_a_bare_layer_leaves_all_but_the_moments_to_xla(host_kernels, options, expected):
    x = jax.ShapeDtypeStruct((64, 28, 28, 64), jnp.float32)
    step = with_gradients(lambda *args: stepper(BatchNorm(False, **options))(*args)[0])
    assert harness.launches(jax.jit(step).lower(variables_for(x), x).as_text()) == expected


@pytest.mark.parametrize("frozen", [False, True])
def test_a_traced_epsilon(frozen):
    def stepped(cls):
        def step(epsilon, variables, x):
            return stepper(cls(frozen, epsilon=epsilon), mask=X[..., :1] > -1)(variables, x)

        return jax.jit(with_gradients(step))(np.float32(0.3), variables_for(X), X)

    assert_same(stepped(BatchNorm), stepped(nn.BatchNorm), 1e-4)


@pytest.mark.parametrize("frozen", [False, True])
def test_statistics_stored_with_axes_of_size_one(frozen):
    variables = variables_for(X)
    y, state = stepper(nn.BatchNorm(frozen))(variables, X)
    stored, state = jax.tree.map(lambda a: a[None, None, None], (variables["batch_stats"], state))
    actual = stepper(BatchNorm(frozen))(variables | {"batch_stats": stored}, X)
    assert_same(actual, (y, state))
