"""What a function leaves in closures and in objects is there afterwards, as without `fuse`."""

import dataclasses
import functools
import types

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax.nn import relu

import jax_cudnn_bn as bn
import jax_cudnn_bn.keras
from tests.support.comparison import assert_same, with_gradients
from tests.support.fuse_cases import X, norm


def reversed_by_vjp(y, weight):
    reverse = jax.custom_vjp(lambda y: y)
    reverse.defvjp(lambda y: (y, None), lambda _, dy: (-weight * dy,))
    return reverse(y)


def reversed_by_jvp(y, weight):
    reverse = jax.custom_jvp(lambda y: y)
    reverse.defjvp(lambda ys, dys: (ys[0], -weight * dys[0]))
    return reverse(y)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("reverse", [reversed_by_vjp, reversed_by_jvp])
def test_a_rule_closes_over_a_computed_value(reverse, outer):
    def loss(x, step):
        weight = 2 / (1 + jnp.exp(-step / 10)) - 1
        return jnp.sin(reverse(relu(norm(x)), weight)).sum()

    assert_same(*(outer(jax.grad(f))(X, jnp.float32(7)) for f in (bn.fuse(loss), loss)), 1e-4)


@dataclasses.dataclass
class Output:
    y: jax.Array


@pytest.mark.parametrize(
    ("box", "unbox"),
    [
        (Output, lambda found: found.y),
        (lambda y: types.SimpleNamespace(ys=[(y,)]), lambda found: found.ys[0][0]),
        (lambda y: lambda: y, lambda found: found()),
        (lambda y: functools.partial(jnp.add, y), lambda found: found(0)),
    ],
)
def test_a_result_that_is_no_pytree(box, unbox):
    def results(wrap):
        return jax.jit(with_gradients(lambda x: unbox(wrap(lambda: box(relu(norm(x))))())))(X)

    assert_same(results(bn.fuse), results(lambda f: f))


@pytest.mark.parametrize("style", ["method", "closure"])
def test_inside_a_linen_module(style):
    def results(wrap):
        class Block(nn.Module):
            @nn.compact
            @(wrap if style == "method" else lambda f: f)
            def __call__(self, x):
                inner = wrap if style == "closure" else lambda f: f
                return inner(lambda: relu(nn.BatchNorm(False, name="norm")(nn.Dense(8)(x))))()

        variables = Block().init(jax.random.key(0), X)
        return variables, jax.jit(functools.partial(Block().apply, mutable=True))(variables, X)

    assert_same(results(bn.fuse), results(lambda f: f), 1e-4)


def test_inside_a_haiku_transform():
    def results(wrap):
        def forward(x):
            block = hk.Sequential([hk.Linear(8), lambda x: hk.BatchNorm(True, True, 0.9)(x, True)])
            return hk.dropout(hk.next_rng_key(), 0.5, wrap(lambda x: relu(block(x)))(x))

        net, key = hk.transform_with_state(forward), jax.random.key(0)
        parameters, state = net.init(key, X)
        step = with_gradients(lambda parameters: net.apply(parameters, state, key, X)[0])
        return state, net.apply(parameters, state, key, X), jax.jit(step)(parameters)[0]

    assert_same(results(bn.fuse), results(lambda f: f), 1e-4)


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm = keras.layers.BatchNormalization()

    def call(self, x, training=False):
        self.code = keras.ops.relu(self.norm(x, training=training))
        return 2 * self.code

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return keras.ops.mean((y_pred - y) ** 2) + keras.ops.mean(self.code)


def test_a_keras_model_called_inside_keeps_its_weights():
    def results(wrap):
        model = Autoencoder()
        model(X)
        return wrap(lambda x: model(x, training=True))(X), model.get_weights()

    assert_same(results(bn.fuse), results(lambda f: f))


def test_a_keras_loss_reads_what_call_has_kept():
    def results(wrap):
        model = wrap(Autoencoder())
        model.compile(keras.optimizers.SGD(0.1))
        history = model.fit(X, X, epochs=2, shuffle=False, verbose=0).history
        return np.float32(history["loss"]), model.get_weights()

    assert_same(results(jax_cudnn_bn.keras.fuse), results(lambda model: model), 1e-4)
