"""Checkpoints and pickles from each release open whole, and still compute what they did."""

import pathlib
import pickle

import equinox as eqx
import flax.serialization
import jax
import numpy as np
import pytest
from flax import nnx

import jax_cudnn_bn as bn
from tests import harness
from tests.stored import write
from tests.stored.write import BIAS, SCALE, X

MEAN, VAR = 0.5 * X.mean(0), 0.5 + 0.5 * X.var(0, ddof=1)


def normalised(mean, var):
    return np.maximum((X - mean) / np.sqrt(var + 1e-5) * SCALE + BIAS, 0)


TRAINING = normalised(X.mean(0), X.var(0))


@pytest.fixture(params=["v1"])
def folder(request):
    return pathlib.Path(write.__file__).parent / request.param


@pytest.fixture
def load(folder):
    return lambda name: pickle.loads((folder / f"{name}.pickle").read_bytes())


def test_linen(folder, load):
    layer = load("linen")
    assert layer == write.linen_layer()
    template = layer.init(jax.random.key(0), X, False)
    variables = flax.serialization.from_bytes(template, (folder / "linen.msgpack").read_bytes())
    harness.assert_close(layer.apply(variables, X, True), normalised(MEAN, VAR))
    harness.assert_close(bn.fuse(layer.apply)(variables, X, False, mutable=True)[0], TRAINING)


def test_nnx(folder, load):
    restored = write.nnx_layer()
    template = nnx.to_pure_dict(nnx.state(restored))
    stored = (folder / "nnx.msgpack").read_bytes()
    nnx.update(restored, jax.device_put(flax.serialization.from_bytes(template, stored)))
    for layer in restored, load("nnx"):
        harness.assert_close(layer(X, use_running_average=True), normalised(MEAN, VAR))
        harness.assert_close(layer(X), TRAINING)
        harness.assert_close(layer.var[...], 0.5 * VAR + 0.5 * X.var(0, ddof=1))


def test_equinox(folder, load):
    restored = eqx.tree_deserialise_leaves(folder / "equinox.eqx", write.equinox_layer())
    for layer, state in restored, load("equinox"):
        frozen, _ = write.call_equinox(eqx.nn.inference_mode(layer), state)
        harness.assert_close(frozen, normalised(MEAN / 0.5, VAR / 0.5))
        harness.assert_close(write.call_equinox(layer, state)[0], TRAINING)


def test_moments(load):
    moments = load("moments")
    assert isinstance(moments, bn.Moments)
    harness.assert_close(moments, [X.mean(0), X.var(0), np.full(8, 6)])


def test_plan(load):
    plan = load("plan")
    assert isinstance(plan, bn.Plan) and plan.backends == {"xla"}
    assert "moments: xla\n    not cuda: it runs on NVIDIA GPUs, not on cpu" in str(plan)


def test_settings(load):
    assert load("settings") == bn.config.Settings(mode="spatial", workspace_limit=4096)


def test_report(load):
    report = load("report")
    assert isinstance(report, bn.FusionReport)
    assert [call.absorbed for call in report.fused] == [("add", "relu")]
    assert [(call.shape, call.reason) for call in report.left] == [((6, 8), "tanh follows")]
    assert "fused add + relu" in str(report) and "model.py" in str(report)
