"""A subclass that works on the framework's layer works on ours, whatever names it uses."""

from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_cudnn_bn.equinox
import jax_cudnn_bn.linen
import jax_cudnn_bn.nnx
from tests.support.comparison import assert_same
from tests.support.layer_cases import normal

X = normal(0, (6, 8))


def linen_fields(base):
    class Layer(base):
        activation: Callable = jnp.tanh
        mode: str = "train"
        unbiased: bool = True

        @nn.compact
        def __call__(self, x):
            return self.unbiased + self.activation(super().__call__(x, self.mode != "train"))

    return Layer(activation=jnp.sin)


def linen_method(base):
    class Layer(base):
        def activation(self, y):
            return jnp.tanh(y)

        def __call__(self, x):
            return self.activation(super().__call__(x, False))

    class Grandchild(Layer):
        pass

    return Grandchild()


def linen_submodule(base):
    class Layer(base):
        def setup(self):
            self.activation = nn.PReLU(negative_slope_init=0.5)

        def __call__(self, x):
            return self.activation(super().__call__(x, False))

    return Layer()


@pytest.mark.parametrize("make", [linen_fields, linen_method, linen_submodule])
def test_linen(make):
    ours, original = make(jax_cudnn_bn.linen.BatchNorm), make(nn.BatchNorm)
    variables = original.init(jax.random.key(0), X)
    assert_same(*(layer.apply(variables, X, mutable=True) for layer in (ours, original)))


@pytest.mark.parametrize("is_set_first", [False, True])
def test_nnx(is_set_first):
    def results(base):
        class Layer(base):
            def __init__(self):
                if is_set_first:
                    self.activation, self.mode = jnp.tanh, "train"
                super().__init__(8, rngs=nnx.Rngs(0))
                if not is_set_first:
                    self.activation, self.mode = nnx.PReLU(0.5), "train"

            def __call__(self, x):
                return self.activation(super().__call__(x, self.mode != "train"))

        layer = Layer()
        return layer(X), nnx.state(layer)

    assert_same(results(jax_cudnn_bn.nnx.BatchNorm), results(nnx.BatchNorm))


def equinox_field(base):
    class Layer(base):
        activation: Callable
        implementation: str = eqx.field(static=True, default="mine")

        def __init__(self):
            self.activation = eqx.nn.PReLU(0.5)
            super().__init__(8, "batch", mode="batch")

        def __call__(self, x, state):
            y, state = super().__call__(x, state)
            return self.activation(y) * len(self.implementation), state

    return Layer


def equinox_method(base):
    class Layer(base):
        def __init__(self):
            eqx.nn.BatchNorm.__init__(self, 8, "batch", mode="batch")

        def activation(self, y):
            return jnp.tanh(y)

        def __call__(self, x, state):
            y, state = super().__call__(x, state)
            return self.activation(y), state

    return Layer


@pytest.mark.parametrize("make", [equinox_field, equinox_method])
def test_equinox(make):
    def results(base):
        layer, state = eqx.nn.make_with_state(make(base))()
        mapped = jax.vmap(layer, (0, None), (0, None), "batch")
        return mapped(X, state), eqx.filter(layer, eqx.is_array)

    assert_same(results(jax_cudnn_bn.equinox.BatchNorm), results(eqx.nn.BatchNorm))


def test_a_subclass_may_still_change_a_default():
    class Layer(jax_cudnn_bn.linen.BatchNorm):
        activation: str = "relu"

        def __call__(self, x):
            return super().__call__(x, False)

    assert Layer().init_with_output(jax.random.key(0), X)[0].min() == 0


def test_one_name_cannot_serve_both():
    class Layer(jax_cudnn_bn.nnx.BatchNorm):
        def __init__(self):
            super().__init__(8, activation="relu", rngs=nnx.Rngs(0))
            self.activation = jnp.tanh

        def __call__(self, x):
            return self.activation(super().__call__(x))

    with pytest.raises(ValueError, match="Rename the attribute"):
        Layer()
