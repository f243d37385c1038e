"""Haiku's transformed functions, and Hugging Face's Flax models."""

import copy
import importlib

import haiku as hk
import jax
import pytest

import jax_cudnn_bn as bn
from tests.support.comparison import assert_same
from tests.support.fuse_cases import X, count_fused
from tests.support.layer_cases import normal

KEY = jax.random.key(0)


def forward(x):
    return jax.nn.relu(hk.BatchNorm(True, True, 0.9)(x, is_training=True))


@pytest.mark.parametrize("order", ["before", "after"])
def test_haiku(order):
    plain, fused = hk.without_apply_rng(net := hk.transform_with_state(forward)), bn.fuse(net)
    assert isinstance(fused, hk.TransformedWithState) and fused.init is net.init
    fused = hk.without_apply_rng(fused) if order == "before" else bn.fuse(plain)
    variables = fused.init(KEY, X)
    assert count_fused(fused.apply, *variables, X) == 1
    assert_same(fused.apply(*variables, X), plain.apply(*variables, X))


def test_haiku_with_several_functions():
    def functions():
        norm = hk.BatchNorm(True, True, 0.9)
        both = {"train": lambda x: norm(x, True), "twice": lambda x: norm(norm(x, True), True)}
        return both["train"], both

    net = bn.fuse(hk.multi_transform_with_state(functions))
    args = *net.init(KEY, X), KEY, X
    assert [count_fused(apply, *args) for apply in net.apply.values()] == [1, 2]


@pytest.mark.slow
def test_hugging_face(tmp_path):
    pytest.importorskip("transformers.modeling_flax_utils", reason="Transformers 5 has no Flax")
    transformers = importlib.import_module("transformers")
    kind, x = transformers.FlaxResNetModel, normal(0, (4, 3, 16, 16))
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    model = kind(transformers.ResNetConfig(**sizes), input_shape=(1, 16, 16, 3))
    fused = bn.fuse(model)
    assert type(fused) is kind and fused.config is model.config and fused.params is model.params

    def train(model):
        return lambda x: model(x, train=True, return_dict=False)

    assert [count_fused(train(m), x) for m in (fused, copy.deepcopy(fused), model)] == [
        4,
        4,
        0,
    ]  # With the stem.
    assert len(fused.report(x, train=True).fused) == 3
    fused.save_pretrained(tmp_path)
    loaded = kind.from_pretrained(tmp_path, input_shape=(1, 16, 16, 3))
    with jax.default_matmul_precision("highest"):
        assert_same(jax.jit(train(fused))(x), jax.jit(train(loaded))(x), 1e-4)
        assert_same(fused(x).pooler_output, model(x).pooler_output, 1e-4)
