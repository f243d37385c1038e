"""A Keras model is fused in place, and stays so inside another and in its copies."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras import layers

import jax_cudnn_bn as bn
from tests.support.comparison import assert_same
from tests.support.fuse_cases import X, count_fused
from tests.support.layer_cases import normal

Y = normal(1, (4, 3, 2))

pytestmark = pytest.mark.usefixtures("exact_products")


def backbone():
    keras.utils.set_random_seed(0)
    dense = layers.Dense(8, use_bias=False, activity_regularizer=keras.regularizers.L2(0.1))
    return keras.Sequential(
        [keras.Input((3, 8)), dense, layers.BatchNormalization(), layers.ReLU()]
    )


def fused_norms(model, method=None):
    def call(x):
        with keras.StatelessScope():
            return (method or model)(x, training=True)

    return count_fused(call, X)


def fitted(model):
    model.compile(keras.optimizers.SGD(0.1), "mse")
    history = model.fit(X, Y, epochs=2, shuffle=False, verbose=0).history
    return np.float32(history["loss"]), model.get_weights(), model.predict(X, verbose=0)


def functional(part):
    inputs = keras.Input((3, 8))
    return keras.Model(inputs, layers.Dense(2)(part(inputs)))


class Subclassed(keras.Model):
    def __init__(self, part):
        super().__init__()
        self.part, self.norm, self.head = part, layers.BatchNormalization(), layers.Dense(2)

    def encode(self, x, training=False):
        return keras.ops.relu(self.norm(x, training=training))

    def call(self, x, training=False):
        return self.head(self.part(x, training=training) + x)

    def largest(self, x):
        return float(self.encode(x, training=True).max())


@pytest.mark.parametrize(
    "outer", [functional, Subclassed, lambda part: keras.Sequential([part, layers.Dense(2)])]
)
def test_a_fused_backbone_trains_inside_another_model_with_its_own_losses(outer):
    model = outer(bn.fuse(backbone()))
    ours = fitted(model)
    assert fused_norms(model) == 1
    assert_same(ours, fitted(outer(backbone())), 1e-4)


def test_fusing_a_model_fuses_its_own_methods_and_the_models_in_it():
    model, plain = bn.fuse(Subclassed(backbone())), Subclassed(backbone())
    for each in model, plain:
        each.encode(X), each(X)
    assert type(model) is Subclassed
    assert [fused_norms(model, f) for f in (model, model.encode, model.part)] == [1, 1, 1]
    with pytest.warns(UserWarning, match="needs its arrays' values"):
        assert model.largest(X) == pytest.approx(plain.largest(X), 1e-5)
    assert_same(model.norm.get_weights(), plain.norm.get_weights())


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_fused_and_has_its_own_weights(clone):
    model = bn.fuse(backbone())
    twin = clone(model)
    assert fused_norms(twin) == 1
    assert_same(twin(X, training=True), backbone()(X, training=True))
    assert_same(model.get_weights(), backbone().get_weights())


def test_saved_files_are_the_originals(tmp_path):
    bn.fuse(backbone()).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert "no fused model" in bn.report(loaded, X, training=True).calls[0].reason
    assert_same(bn.fuse(loaded)(X), backbone()(X))


def test_a_frozen_backbone():
    def results(wrap):
        part = wrap(backbone())
        part.trainable = False
        return fitted(functional(part))

    with bn.config.override(fuse="always"):
        assert_same(results(bn.fuse), results(lambda part: part), 1e-4)


def test_the_report_changes_no_weight():
    model = bn.fuse(backbone())
    assert model.report(X, training=True).calls[0].absorbed == ("relu",)
    assert_same(model.get_weights(), backbone().get_weights())
