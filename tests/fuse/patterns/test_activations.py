"""Every activation that the kernels know, through `fuse` and through `activation=`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn.linen import BatchNorm
from tests.support import harness
from tests.support.comparison import assert_same, with_gradients
from tests.support.fuse_cases import R, X, absorbed, norm, traced_calls
from tests.support.layer_cases import normal

SPELLINGS = {
    "leaky": ("leaky_relu", jax.nn.leaky_relu),
    "leaky 0.2": ("leaky_relu", functools.partial(jax.nn.leaky_relu, negative_slope=0.2)),
    "leaky below zero": ("leaky_relu", lambda y: jax.nn.leaky_relu(y, -0.5)),
    "leaky by hand": ("leaky_relu", lambda y: jnp.where(y >= 0, y, y * 0.25)),
    "elu": ("elu", jax.nn.elu),
    "elu 0.3": ("elu", lambda y: jax.nn.elu(y, alpha=0.3)),
    "hard swish": ("hard_swish", jax.nn.hard_swish),
    "hard swish in Keras": ("hard_swish", lambda y: y * (jax.nn.relu6(y + 3.0) * (1.0 / 6.0))),
    "gelu": ("gelu", jax.nn.gelu),
    "exact gelu": ("exact_gelu", functools.partial(jax.nn.gelu, approximate=False)),
    "mish": ("mish", jax.nn.mish),
    "mish in Keras": ("mish", lambda y: y * jnp.tanh(jax.nn.softplus(y))),
}
each_spelling = pytest.mark.parametrize(("name", "function"), SPELLINGS.values(), ids=SPELLINGS)


@each_spelling
def test_it_is_found_in_every_type_and_under_vmap(name, function):
    for dtype in "float16", "bfloat16", "float32":
        x = X.astype(dtype)
        assert absorbed(lambda x: function(norm(x)), x) == [name]
        assert absorbed(jax.vmap(lambda x: function(x + norm(x))), x) == [f"add + {name}"]
    assert traced_calls(lambda x: norm(x, activation=function), X)[0].norm.activation.name == name


@each_spelling
@pytest.mark.accuracy
@pytest.mark.parametrize("residual", [False, True])
def test_values_and_slopes_at_kinks_and_extremes(backend, name, function, residual):
    points = [0, 3, -3, 6, 1e-6, -1e-6, -0.07, -0.09, 0.5, -2, 9, -9, 30, -30, 100, np.nan]
    bias = np.array(points, np.float32)
    x, shortcut = normal(0, (2, len(points))), np.zeros((2, len(points)), np.float32)

    def ours(bias):
        y, _ = bn.batch_norm_training(x, 0 * x[0], bias)
        return function(y + shortcut if residual else y)[0]

    def value_and_slope(f):
        return lambda bias: (f(bias), jax.grad(lambda bias: f(bias).sum())(bias))

    actual = harness.run_on(backend, value_and_slope(bn.fuse(ours)), bias)
    expected = jax.jit(value_and_slope(function))(bias)
    np.testing.assert_allclose(actual[0], expected[0], 5e-6, 1e-7)
    np.testing.assert_allclose(actual[1], expected[1], 5e-6, 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: jnp.where(y > 0, y, 0.2 * y),
        lambda y: jax.nn.leaky_relu(y, jnp.linspace(0, 1, 8)),
        lambda y: y * jnp.clip(y + 3, 0, 6) / 6,
        lambda y: y * jax.nn.relu6(y + 3.01) / 6,
        lambda y: y * jax.nn.sigmoid(1.702 * y),
        lambda y: y * jnp.tanh(jax.lax.stop_gradient(jax.nn.softplus(y))),
        jax.nn.celu,
        jax.nn.softmax,
    ],
)
def test_a_near_miss_stays_after_the_call(function):
    assert absorbed(lambda x: function(norm(x)), X) == [""]
    given = jax.jit(with_gradients(lambda x: norm(x, activation=function)))(X)
    assert_same(given, jax.jit(with_gradients(lambda x: function(norm(x))))(X))


def test_a_parameter_that_is_learnt_keeps_its_gradient():
    def function(x, slope):
        return jax.nn.leaky_relu(norm(x), slope)

    def given(x, slope):
        return norm(x, activation=lambda y: jax.nn.leaky_relu(y, slope))

    expected = jax.jit(with_gradients(function))(X, np.float32(0.3))
    for other in bn.fuse(function), given:
        assert_same(jax.jit(with_gradients(other))(X, np.float32(0.3)), expected)


@pytest.mark.parametrize("activation", ["gelu", "hard_silu", "swish", "mish", jax.nn.elu, jnp.tanh])
def test_a_layer_takes_names_and_functions(activation):
    function = getattr(jax.nn, activation) if isinstance(activation, str) else activation
    variables = nn.BatchNorm(True).init(jax.random.key(0), X)
    actual, _ = BatchNorm(False, activation=activation).apply(
        variables, X, residual=R, mutable=True
    )
    assert_same(actual, function(nn.BatchNorm(False).apply(variables, X, mutable=True)[0] + R))


@pytest.mark.parametrize(
    ("function", "pools_first"),
    [
        (jax.nn.leaky_relu, True),
        (jax.nn.elu, True),
        (lambda y: jax.nn.leaky_relu(y, -0.5), False),
        (lambda y: jax.nn.elu(y, -1.0), False),
        *((f, False) for f in (jax.nn.hard_swish, jax.nn.gelu, jax.nn.mish)),
    ],
)
def test_only_a_monotone_one_is_pooled_first(function, pools_first):
    def stem(x):
        return nn.max_pool(function(norm(x)), (2, 2), (2, 2))

    x = normal(0, (2, 4, 4, 8))
    assert absorbed(stem, x)[0].endswith("max pool") == pools_first
    assert_same(*(jax.jit(with_gradients(f))(x) for f in (bn.fuse(stem), stem)), 1e-4)
