"""Checkpoints and pickles from each release open whole, and still compute what they did."""

import functools
import pathlib
import pickle

import equinox as eqx
import flax.serialization
import jax
import keras
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jax_cudnn_bn as bn
from tests.stored import models
from tests.stored.models import BIAS, SCALE, X
from tests.support.comparison import assert_close

SECOND = pathlib.Path(models.__file__).parent / "v2"
MEAN, VAR = 0.5 * X.mean(0), 0.5 + 0.5 * X.var(0, ddof=1)


def normalised(mean, var):
    return np.maximum((X - mean) / np.sqrt(var + 1e-5) * SCALE + BIAS, 0)


TRAINING = normalised(X.mean(0), X.var(0))


@pytest.fixture(params=["v1", "v2"])
def folder(request):
    return pathlib.Path(models.__file__).parent / request.param


@pytest.fixture
def load(folder):
    return lambda name: pickle.loads((folder / f"{name}.pickle").read_bytes())


def test_linen(folder, load):
    layer = load("linen")
    assert layer == models.linen_layer()
    template = layer.init(jax.random.key(0), X, False)
    variables = flax.serialization.from_bytes(template, (folder / "linen.msgpack").read_bytes())
    assert_close(layer.apply(variables, X, True), normalised(MEAN, VAR))
    assert_close(bn.fuse(layer.apply)(variables, X, False, mutable=True)[0], TRAINING)


def test_nnx(folder, load):
    restored = models.nnx_layer()
    template = nnx.to_pure_dict(nnx.state(restored))
    stored = (folder / "nnx.msgpack").read_bytes()
    nnx.update(restored, jax.device_put(flax.serialization.from_bytes(template, stored)))
    for layer in restored, load("nnx"):
        assert_close(layer(X, use_running_average=True), normalised(MEAN, VAR))
        assert_close(layer(X), TRAINING)
        assert_close(layer.var[...], 0.5 * VAR + 0.5 * X.var(0, ddof=1))


def test_equinox(folder, load):
    restored = eqx.tree_deserialise_leaves(folder / "equinox.eqx", models.equinox_layer())
    for layer, state in restored, load("equinox"):
        frozen, _ = models.call_equinox(eqx.nn.inference_mode(layer), state)
        assert_close(frozen, normalised(MEAN / 0.5, VAR / 0.5))
        assert_close(models.call_equinox(layer, state)[0], TRAINING)


def test_moments(load):
    moments = load("moments")
    assert isinstance(moments, bn.Moments)
    assert_close(moments, [X.mean(0), X.var(0), np.full(8, 6)])


def test_settings(load):
    assert load("settings") == bn.config.Settings(mode="spatial", workspace_limit=4096)


def fused(name):
    return pickle.loads((SECOND / f"fused_{name}.pickle").read_bytes())


def assert_fused(function, *args):
    assert "batch_norm_training" in str(jax.make_jaxpr(function)(*args))


def test_fused_functions():
    function, apply = fused("function"), fused("linen")
    assert function.disabled == apply.disabled == {"bias"}
    assert_close(function(X), TRAINING)
    variables = models.LinenBlock().init(jax.random.key(0), X)
    variables["params"]["BatchNorm_0"] = {"scale": SCALE, "bias": BIAS}
    assert_close(apply(variables, X, mutable=True)[0], TRAINING)
    assert_fused(lambda x: apply(variables, x, mutable=True), X)


def test_fused_nnx():
    module = fused("nnx")
    assert isinstance(module, models.NnxBlock)
    assert_close(module.norm.mean[...], MEAN)
    assert_close([module(X), fused("nnx_function")(module, X)], [TRAINING] * 2)
    assert_close(module.norm.mean[...], 1.75 * MEAN)
    assert_fused(lambda x: nnx.clone(module)(x), X)


def test_fused_equinox():
    block, state = eqx.nn.make_with_state(models.EquinoxBlock)()
    restored = eqx.tree_deserialise_leaves(SECOND / "fused_equinox.eqx", (bn.fuse(block), state))
    with ocp.StandardCheckpointer() as checkpointer:
        template = eqx.filter(bn.fuse(block), eqx.is_array)
        # The changelog's upgrade step.
        stored = checkpointer.restore(SECOND / "fused_equinox.orbax", {"__wrapped__": template})
    from_orbax = eqx.combine(stored["__wrapped__"], bn.fuse(block)), restored[1]
    for block, state in restored, from_orbax, fused("equinox"):
        assert_close(models.call_equinox(block, state)[0], TRAINING)
        assert_fused(functools.partial(models.call_equinox, block), jax.tree.map(np.array, state))


def test_fused_keras():
    for model in keras.saving.load_model(SECOND / "fused.keras"), fused("keras"):
        assert_close(model.predict(X, verbose=0), normalised(MEAN, 0.5 + 0.5 * X.var(0)))
