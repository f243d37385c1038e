"""A fused NNX module is still that module, with every method fused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jax_cudnn_bn as bn
from tests.support.comparison import assert_same
from tests.support.fuse_cases import X, count_fused


class Autoencoder(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.norm, self.head = nnx.BatchNorm(8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)

    def encode(self, x):
        return nnx.relu(self.norm(x))

    def __call__(self, x):
        return self.head(self.encode(x))

    @nnx.jit
    def compiled(self, x):
        return nnx.relu(self.norm(x))

    def largest(self, x):
        return float(self.encode(x).max())

    def width(self):
        return int(self.head.bias.size + self.head.bias[0])

    @staticmethod
    def noise(x):
        return np.float32(x) + 1


class Encoder(nnx.Module, pytree=False):
    """It cannot be called, and is no pytree."""

    def __init__(self):
        self.norms = [nnx.BatchNorm(8, rngs=nnx.Rngs(0))]

    def encode(self, x):
        return nnx.relu(self.norms[0](x))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (Autoencoder, "__call__"),
        (Autoencoder, "encode"),
        (Autoencoder, "compiled"),
        (Encoder, "encode"),
    ],
)
def test_every_method_is_fused_and_updates_the_state(kind, method):
    fused, plain = bn.fuse(kind()), kind()
    assert isinstance(fused, kind) and callable(fused) == callable(plain)
    assert count_fused(lambda x: getattr(nnx.clone(fused), method)(x), X) == 1
    assert bn.report(getattr(fused, method), X).calls[0].absorbed == ("relu",)
    assert_same(*((getattr(m, method)(X), nnx.state(m)) for m in (fused, plain)))


def test_a_method_by_itself():
    model, plain = Autoencoder(), Autoencoder()
    encode = bn.fuse(model.encode)
    assert len(encode.report(X).calls) == 1
    assert_same((encode(X), nnx.state(model)), (plain.encode(X), nnx.state(plain)))


def test_methods_that_need_values_still_work():
    fused, plain = bn.fuse(Autoencoder()), Autoencoder()
    assert fused.width() == 8
    assert_same(fused.noise(X), X + 1)
    with pytest.warns(UserWarning, match="Autoencoder.largest needs its arrays' values"):
        assert fused.largest(X) == pytest.approx(plain.largest(X), 1e-5)
    assert_same(nnx.state(fused), nnx.state(plain))


def test_checkpoints_load_both_ways(tmp_path):
    for name, saved, loaded in [
        ("fused", bn.fuse(Autoencoder(1)), Autoencoder()),
        ("plain", Autoencoder(1), bn.fuse(Autoencoder())),
    ]:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, nnx.state(saved))
            checkpointer.wait_until_finished()
            nnx.update(loaded, checkpointer.restore(tmp_path / name, nnx.state(loaded)))
        assert_same(loaded(X), saved(X))


def test_fine_tuning_a_new_head_on_a_fused_part():
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(X) ** 2))(model))

    def results(wrap):
        backbone = wrap(Autoencoder())
        backbone.head = nnx.Linear(8, 2, rngs=nnx.Rngs(1))
        model = nnx.Sequential(backbone, jnp.tanh)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        calls = bn.report(step, model, optimizer).calls
        assert optimizer.step[...] == 0 and not backbone.norm.mean[...].any()
        step(model, optimizer)
        return [call.absorbed for call in calls], nnx.state(model)

    with jax.default_matmul_precision("highest"):
        ours, theirs = results(bn.fuse), results(lambda part: part)
    assert (ours[0], theirs[0]) == ([("relu",)], [()])
    assert jax.tree.structure(ours[1]) == jax.tree.structure(theirs[1])
    assert_same(ours[1], theirs[1], 1e-4)
