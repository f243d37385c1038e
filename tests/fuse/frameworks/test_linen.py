"""A fused Linen module is still that module, alone or as a part of another."""

import copy
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import assert_same
from tests.support.fuse_cases import X, count_fused

KEY = jax.random.key(0)


class Autoencoder(nn.Module):
    width: int = 8

    def setup(self):
        self.dense, self.norm = nn.Dense(self.width, use_bias=False), nn.BatchNorm(False)
        self.head, self.gain = nn.Dense(8), 2 * self.param("gain", nn.initializers.ones, ())

    def encode(self, x):
        return nn.relu(self.norm(self.dense(x))) * self.gain

    def __call__(self, x):
        return self.head(self.encode(x))

    @nn.nowrap
    def describe(self):
        return f"{self.width} wide"


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.Dropout(0.2, deterministic=False)(nn.BatchNorm(False)(nn.Dense(8, False)(x)))
        self.sow("intermediates", "y", y)
        return nn.relu(x + y)


VARIABLES = Autoencoder().init(KEY, X)


def test_it_has_the_same_attributes_and_variables():
    fused = bn.fuse(Autoencoder(16, name="net"))
    assert isinstance(fused, Autoencoder)
    assert (fused.width, fused.name, fused.describe()) == (16, "net", "16 wide")
    ours, theirs = (m.init(KEY, X) for m in (fused, Autoencoder(16)))
    assert serialization.to_bytes(ours) == serialization.to_bytes(theirs)
    assert fused == bn.fuse(fused) != bn.fuse(fused, disable="add")
    assert hash(fused) == hash(bn.fuse(fused))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.apply(VARIABLES, x, mutable=True),
        lambda m, x: m.apply(VARIABLES, x, mutable=True, method="encode"),
        lambda m, x: m.apply(VARIABLES, x, mutable=True, method=m.encode),
        lambda m, x: m.apply(VARIABLES, x, mutable=True, method=Autoencoder.encode),
        lambda m, x: m.apply(VARIABLES, x, mutable=True, method=lambda m, x: m.norm(x)),
        lambda m, x: nn.apply(lambda m: (m.encode(x), m.encode(x))[0], m, True)(VARIABLES),
        lambda m, x: m.bind(VARIABLES, mutable=True).encode(x),
    ],
    ids=["call", "name", "method", "original's method", "function", "nn.apply", "bind"],
)
def test_every_way_into_it_is_fused(call):
    assert count_fused(lambda x: call(bn.fuse(Autoencoder()), x), X)
    assert_same(call(bn.fuse(Autoencoder()), X), call(Autoencoder(), X))


def test_it_trains_on_the_kernels_with_a_train_state(kernels):
    def step(state):
        def loss(params):
            y, _ = state.apply_fn(VARIABLES | {"params": params}, X, mutable=True)
            return jnp.mean(y**2)

        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    options = {"params": VARIABLES["params"], "tx": optax.sgd(0.1)}
    models = bn.fuse(Autoencoder()), Autoencoder()
    with jax.default_matmul_precision("highest"):
        ours, theirs = (
            harness.run(step, TrainState.create(apply_fn=m.apply, **options)) for m in models
        )
    assert ours.backends == {"cuda"}
    assert_same(ours.result, theirs.result, 1e-4)


@pytest.mark.parametrize(
    "clone",
    [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.clone(width=8)],
)
def test_a_copy_is_fused(clone):
    twin = clone(bn.fuse(Autoencoder(), disable="activation"))
    assert [call.absorbed for call in twin.report(VARIABLES, X, mutable=True).calls] == [()]
    assert count_fused(lambda x: twin.apply(VARIABLES, x, mutable=True), X) == 1


@pytest.mark.parametrize("style", ["compact", "setup", "field", "class", "remat"])
def test_a_fused_part_of_a_larger_model(style):
    def results(wrap):
        class Net(nn.Module):
            field: nn.Module

            def setup(self):
                self.own = wrap(Block())

            @nn.compact
            def __call__(self, x):
                part = {
                    "compact": lambda: wrap(Block()),
                    "setup": lambda: self.own,
                    "field": lambda: self.field,
                    "class": lambda: wrap(Block)(),
                    "remat": lambda: nn.remat(wrap(Block))(),
                }[style]()
                return nn.Dense(2)(part(part(x)))

        model = Net(wrap(Block()))
        variables = model.init(KEY, X)

        def loss(params):
            y, updates = model.apply(variables | {"params": params}, X, rngs=KEY, mutable=True)
            return jnp.sum(y**2), updates

        outcome = variables, jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
        return count_fused(loss, variables["params"]), jax.tree.structure(outcome), outcome

    with jax.default_matmul_precision("highest"):
        ours, theirs = results(bn.fuse), results(lambda part: part)
    assert ours[:2] == (2, theirs[1])
    assert_same(ours[2], theirs[2], 1e-4)
