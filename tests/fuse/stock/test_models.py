"""Unedited models of five libraries train the same under `fuse`, with every norm found."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import nnx

import jax_cudnn_bn as bn
import jax_cudnn_bn.keras
import jax_cudnn_bn.linen
import jax_cudnn_bn.nnx
from tests.support import harness
from tests.support.comparison import assert_close
from tests.support.fuse_cases import traced_calls
from tests.support.layer_cases import normal

X, IMAGES = normal(0, (4, 8, 8, 3)), normal(0, (6, 33, 33, 3))

pytestmark = pytest.mark.usefixtures("exact_products")


def trainer(apply, rate=0.05):
    """Returns the outputs, gradients and state of the third step. `apply` returns y and a state."""

    def loss(parameters, state, x):
        y, state = apply(parameters, state, x)
        return jnp.mean(jnp.sin(y + jnp.arange(len(y))[:, None])), (y, state)

    step = jax.jit(
        jax.grad(loss, has_aux=True), compiler_options={"xla_backend_optimization_level": 0}
    )

    def train(parameters, state, x):
        for _ in range(3):
            gradients, (y, state) = jax.device_get(step(*jax.device_get((parameters, state)), x))
            parameters = jax.tree.map(lambda p, g: np.asarray(p) - rate * g, parameters, gradients)
        return [np.concatenate([*map(np.ravel, jax.tree.leaves(t))]) for t in (y, gradients, state)]

    return train


def check(apply, parameters, state, x, norms):
    calls = bn.fuse(apply).report(parameters, state, x).calls
    assert len(calls) == norms and all(call.passes or "fold" in call.before for call in calls)
    assert_close(*(trainer(f)(parameters, state, x) for f in (bn.fuse(apply), apply)), 2e-4)
    return calls


def check_deep(apply, parameters, state, x, norms):
    """Among a million activations rounding flips a few ReLUs, which shows in the gradients."""
    calls = bn.fuse(apply).report(parameters, state, x).calls
    assert len(calls) == norms and all(call.passes for call in calls)
    assert sum(bool(call.absorbed) for call in calls) > 0.8 * norms
    plain, fused = (trainer(f, 1e-4)(parameters, state, x) for f in (apply, bn.fuse(apply)))
    for wanted, got, limit in zip(plain, fused, (1e-4, 1e-2, 1e-5), strict=True):
        assert np.linalg.norm(got - wanted) < limit * np.linalg.norm(wanted)
    return calls


class Linen(nn.Module):
    norm: type = nn.BatchNorm
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x, train=True):
        conv = functools.partial(nn.Conv, 8, dtype=self.dtype)
        norm = functools.partial(self.norm, not train, momentum=0.9, dtype=self.dtype)
        x = nn.max_pool(nn.relu(norm()(conv((3, 3))(x))), (3, 3), (2, 2), "SAME")
        y = nn.relu(norm()(conv((3, 3))(x)))
        return nn.relu(norm(use_bias=False)(conv((1, 1))(y)) + x).reshape(len(x), -1)


def linen_apply(model, train=True):
    def apply(parameters, state, x):
        return model.apply({"params": parameters, **state}, x, train, mutable=["batch_stats"])

    return apply


@pytest.mark.parametrize("train", [True, False])
def test_linen(all_backends, any_layer_pays, train):
    state = Linen().init(jax.random.key(0), X)
    calls = check(linen_apply(Linen(), train), state.pop("params"), state, X, norms=3)
    if train:
        assert [c.absorbed for c in calls] == [("relu", "max pool"), ("relu",), ("add", "relu")]
        assert [call.name for call in calls] == [f"Linen/BatchNorm_{n}" for n in range(3)]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_stock_linen_gets_the_same_calls_as_our_layer(dtype):

    state = Linen().init(jax.random.key(0), X)
    args = state.pop("params"), state, X
    stock, own = (
        traced_calls(bn.fuse(linen_apply(Linen(norm, dtype))), *args)
        for norm in (nn.BatchNorm, bn.linen.BatchNorm)
    )
    # Both have the same call for the stem, which holds no norm.
    assert [
        c if c.norm.is_absent else c.with_norm(is_stock=False, epsilon=1e-5) for c in stock
    ] == [c.with_settings(forward_mode=True) for c in own]


@pytest.mark.parametrize("fast", [True, False])
def test_nnx(kernels, fast):
    def make():
        rngs = nnx.Rngs(0)
        norm = nnx.BatchNorm(8, use_fast_variance=fast, momentum=0.9, rngs=rngs)
        layers = nnx.Conv(3, 8, (3, 3), rngs=rngs), norm, nnx.relu
        return nnx.Sequential(*layers, lambda x: x.reshape(len(x), -1))

    graph, parameters, state = nnx.split(make(), nnx.Param, ...)

    def apply(parameters, state, x):
        model = nnx.merge(graph, parameters, state, copy=True)
        return model(x), nnx.state(model, nnx.BatchStat)

    check(apply, parameters, state, X, norms=1)
    plain, fused = make(), bn.nnx.fuse(make())
    assert harness.run(lambda x: bn.nnx.fuse(make())(x), X).launches == {"cuda_forward": 1}
    assert_close((fused(X), nnx.state(fused)), (plain(X), nnx.state(plain)))


class Equinox(eqx.Module):
    layers: list

    def __init__(self, mode):
        key, norm = jax.random.key(0), functools.partial(eqx.nn.BatchNorm, 8, "batch", mode=mode)
        self.layers = [
            eqx.nn.Conv2d(3, 8, 3, key=key),
            norm(),
            eqx.nn.Linear(288, 8, key=key),
            norm(),
        ]

    def __call__(self, x, state):
        conv, first, dense, second = self.layers
        x, state = first(conv(x), state)
        x, state = second(dense(jax.nn.relu(x).ravel()), state)
        return jax.nn.silu(x), state


@pytest.mark.parametrize("inside", [True, False], ids=["fuse inside vmap", "fuse outside vmap"])
@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox(kernels, mode, inside):
    model, state = eqx.nn.make_with_state(Equinox)(mode)
    parameters, static = eqx.partition(model, eqx.is_inexact_array)
    x = normal(0, (12, 3, 8, 8))

    def apply(wrap, parameters, state, x):
        model = wrap(eqx.combine(parameters, static))
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

    plain = functools.partial(apply, lambda model: model)
    fused = functools.partial(apply, bn.fuse) if inside else bn.fuse(plain)
    expected = {"cuda_forward": 2} if mode == "batch" else {"cuda_moments": 2, "cuda_normalise": 2}
    assert harness.run(fused, parameters, state, x).launches == expected
    assert_close(*(trainer(f)(parameters, state, x) for f in (fused, plain)), 2e-4)


@pytest.mark.slow
def test_haiku_resnet50():
    model = hk.transform_with_state(lambda x: hk.nets.ResNet50(10)(x, is_training=True))
    model = hk.without_apply_rng(model)
    check_deep(
        model.apply, *_filled(jax.eval_shape(model.init, jax.random.key(0), IMAGES)), IMAGES, 53
    )


def _filled(types):
    """Stands in for initialisers, each of which would be compiled."""
    rng = np.random.default_rng(0)

    def fill(leaf):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return np.zeros(leaf.shape, leaf.dtype)
        fan_in = np.prod(leaf.shape[:-1])
        is_weight = fan_in > 1
        values = (
            rng.normal(0, fan_in**-0.5, leaf.shape)
            if is_weight
            else rng.uniform(0.3, 1, leaf.shape)
        )
        return values.astype(leaf.dtype)

    return jax.tree.map(fill, types)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "norms"), [("ResNet50", 53), ("EfficientNetB0", 49), ("MobileNetV3Large", 46)]
)
def test_keras_applications(name, norms):
    with keras.StatelessScope(initialize_variables=False):
        options = {"input_shape": IMAGES.shape[1:], "classes": 10, "classifier_activation": None}
        model = getattr(keras.applications, name)(weights=None, **options)
    variables = model.trainable_variables, model.non_trainable_variables
    types = [[jax.ShapeDtypeStruct(v.shape, v.dtype) for v in some] for some in variables]
    apply = functools.partial(model.stateless_call, training=True)
    calls = check_deep(apply, *_filled(types), 50 * IMAGES, norms)
    assert ("max pool" in calls[0].absorbed) == (name == "ResNet50")


def keras_model():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    return keras.Sequential([keras.Input(X.shape[1:]), *stack, layers.Dense(2)])


def test_keras_fit(kernels, tmp_path):
    def run(model):
        model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=True)
        data = X, normal(1, (4, 2))
        losses = model.fit(*data, 4, epochs=3, shuffle=False, verbose=0).history["loss"]
        outputs = model.predict(X, verbose=0)
        return (
            np.array(losses),
            model.evaluate(*data, verbose=0),
            outputs,
            model.layers[1].get_weights(),
        )

    model = bn.keras.fuse(keras_model())
    assert_close(run(model), run(keras_model()), 1e-4)
    assert bn.keras.report(model, X).calls[0].absorbed == ("relu",)
    values = [
        [v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)
    ]
    loss = jax.grad(lambda p: model.stateless_call(p, values[1], X, training=True)[0].sum())
    assert harness.run(loss, values[0]).launches == harness.FUSED
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.predict(X, verbose=0), model.predict(X, verbose=0))


def test_keras_masks_still_reach_the_loss():
    def loss(wrap):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Masking(), keras.layers.Dense(8), keras.layers.BatchNormalization()]
        model = wrap(keras.Sequential([keras.Input((8, 3)), *layers]))
        model.compile("sgd", "mse")
        return model.evaluate(
            X[:, 0] * (np.arange(8) < 5)[:, None], normal(1, (4, 8, 8)), verbose=0
        )

    assert loss(bn.keras.fuse) == pytest.approx(loss(lambda model: model), 1e-5)


def test_keras_fuse_needs_a_model():
    with pytest.raises(TypeError, match=r"keras\.Model"):
        bn.keras.fuse(len)


def test_the_report_tells_unnamed_norms_apart_by_the_lines_that_call_them():
    def forward(first, second, x):
        y = nnx.relu(first(x))
        return nnx.relu(second(y))

    norms = [nnx.BatchNorm(3, rngs=nnx.Rngs(0)) for _ in range(2)]
    report = jax_cudnn_bn.nnx.fuse(forward).report(*norms, X)
    lines = [f"{__file__}:{forward.__code__.co_firstlineno + offset}:" for offset in (1, 2)]
    for call, line in zip(report.calls, lines, strict=True):
        assert str(call).startswith(line)
