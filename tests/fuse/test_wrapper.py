"""What `fuse` returns can stand wherever the function stood."""

import copy
import logging
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import lax
from jax.experimental import checkify
from jax.experimental.ode import odeint
from jax.nn import relu

import jax_cudnn_bn as bn
from jax_cudnn_bn.linen import BatchNorm
from tests.support.comparison import assert_same, with_gradients
from tests.support.fuse_cases import BIAS, SCALE, R, X, absorbed, norm
from tests.support.layer_cases import normal


def block(x, r):
    return relu(norm(x) + r)


@bn.fuse
def decorated(x, r):
    return block(x, r)


class Scaled(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return relu(norm(x) + self.weight * x)

    @bn.fuse
    def fused(self, x):
        return self(x)


@pytest.mark.parametrize("wrap", [bn.fuse, lambda model: model.fused], ids=["module", "method"])
def test_a_fused_equinox_model_trains(wrap):
    model = Scaled(jnp.float32(0.5))
    gradient = eqx.filter_jit(eqx.filter_grad(lambda model: jnp.sum(model(X) ** 2)))
    updated = (eqx.apply_updates(m, gradient(m)) for m in (wrap(model), model))
    assert_same(*(m(X) for m in updated), 1e-4)


def test_a_fused_equinox_model_can_be_jitted_and_switched_to_inference():
    model = eqx.nn.Sequential([eqx.nn.Lambda(Scaled(jnp.float32(0.5))), eqx.nn.Dropout(0.5)])
    fused, model = eqx.nn.inference_mode((bn.fuse(model), model))
    assert_same(jax.jit(fused)(X), model(X))


def test_two_fusions_of_one_function_are_equal():
    model, sgd = BatchNorm(False), optax.sgd(0.1)
    states = [
        TrainState.create(apply_fn=bn.fuse(model.apply), params={"x": X}, tx=sgd) for _ in "ab"
    ]
    assert_same(jax.tree.map(jnp.add, *states).params, 2 * X)
    assert len({bn.fuse(block), bn.fuse(block)}) == 1
    assert bn.fuse(block) not in (bn.fuse(norm), bn.fuse(block, disable="add"), block)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_it_can_be_pickled_and_copied(clone):
    model = BatchNorm(False, activation="relu")
    variables = model.init(jax.random.key(0), X)
    results = (f(variables, X, mutable=True) for f in (clone(bn.fuse(model.apply)), model.apply))
    assert_same(*results)
    assert clone(decorated) is decorated
    assert clone(bn.fuse(block, disable="add")) == bn.fuse(block, disable=["add"])


def test_patterns_can_be_turned_off():
    def taken(**options):
        return bn.fuse(block, **options).report(X, R).calls[0].absorbed

    assert (taken(), taken(disable="activation")) == (("add", "relu"), ("add",))
    assert taken(disable=["add"]) == ()
    with pytest.raises(ValueError, match=r"got 'activations'\. Did you mean 'activation'"):
        taken(disable="activations")


def test_the_report_takes_types_in_place_of_arrays():
    def function(inputs, *, training):
        assert training is True
        return block(2 * inputs["x"].reshape(X.shape), inputs["r"])

    inputs = {"x": jax.ShapeDtypeStruct((X.size,), X.dtype), "r": R}
    assert bn.fuse(function).report(inputs, training=True).calls[0].absorbed == ("add", "relu")


def test_it_warns_when_it_finds_no_norm():
    model = nn.LayerNorm()
    variables = model.init(jax.random.key(0), X)
    with pytest.warns(UserWarning, match="found no batch, group or instance norm"):
        assert_same(bn.fuse(model.apply)(variables, X), model.apply(variables, X))


@jax.custom_vjp
def scaled_by_last(y, factors):
    return y * factors.at[-1].get()


scaled_by_last.defvjp(
    lambda y, factors: (scaled_by_last(y, factors), factors),
    lambda factors, dy: (dy * factors.at[-1].get(), None),
)


@pytest.mark.parametrize(
    "follow",
    [
        lambda y: scaled_by_last(y, jnp.array([0.0, 0.1])),
        lambda y: odeint(lambda y, t: -y, y, jnp.array([0.0, 0.1]))[-1],
    ],
    ids=["custom_vjp", "odeint"],
)
def test_a_derivative_rule_gets_constants_as_jax_arrays(follow):
    def loss(x):
        return jnp.sum(follow(relu(norm(x))) ** 2)

    assert_same(jax.jit(jax.grad(bn.fuse(loss)))(X), jax.jit(jax.grad(loss))(X), 1e-4)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_constants_reach_a_rule_and_a_checkpoint_inside_shard_map(axis_type):
    table = normal(4, (64, 8))  # JAX makes an argument of a constant this large.

    def local(x):
        x = scaled_by_last(x, jnp.array([0.0, 0.1]))
        return relu(norm(jax.checkpoint(lambda x: x * jnp.sin(x[0, 0] + table).sum(0))(x)))

    def results(function):
        sharded = jax.shard_map(function, in_specs=jax.P("d"), out_specs=jax.P("d"))
        gradient = jax.jit(jax.grad(lambda x: jnp.sin(sharded(x)).sum()))
        return gradient(jax.device_put(X, jax.P("d")))

    with jax.set_mesh(jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu"))):
        assert_same(results(bn.fuse(local)), results(local), 1e-4)


def test_a_derivative_rule_that_raises_does_so_only_when_it_is_needed():
    @jax.custom_jvp
    def clipped(y):
        return jnp.maximum(y, 0)

    @clipped.defjvp
    def refuse(*_):
        raise RuntimeError("not differentiable")

    fused = bn.fuse(lambda x: clipped(norm(x)))
    assert_same(fused(X), relu(norm(X)))
    with pytest.raises(RuntimeError, match="not differentiable"):
        jax.grad(lambda x: fused(x).sum())(X)


IMAGES = normal(0, (2, 7, 8, 8))
LAYOUTS = "NHWC", "HWIO", "NHWC"
DEPTHWISE = {"dimension_numbers": LAYOUTS, "feature_group_count": 8}


def stem(x):
    return nn.max_pool(relu(norm(x)), (3, 3), (2, 2), "SAME")


def test_with_jit_disabled():
    with jax.disable_jit():
        assert absorbed(stem, IMAGES) == ["relu + max pool"]
        actual = with_gradients(bn.fuse(stem))(IMAGES)
    assert_same(actual, jax.jit(with_gradients(stem))(IMAGES), 1e-4)


@pytest.mark.parametrize("transform", [lambda f: f, with_gradients], ids=["values", "gradients"])
def test_checkify_finds_no_false_nan(transform):
    error, actual = jax.jit(checkify.checkify(transform(bn.fuse(stem)), checkify.float_checks))(
        IMAGES
    )
    assert error.get() is None
    assert_same(actual, jax.jit(transform(stem))(IMAGES), 1e-4)


@pytest.mark.parametrize("transform", [lambda f: f, with_gradients], ids=["values", "gradients"])
def test_a_second_call_outside_jit_compiles_nothing(any_layer_pays, transform, caplog):
    weights = normal(2, (3, 3, 3, 8))

    def model(x):
        z = lax.conv_general_dilated(x[..., :3], weights, (1, 1), "SAME", None, None, LAYOUTS)
        z = lax.conv_general_dilated(block(z, x), weights[:, :, :1], (1, 1), "SAME", **DEPTHWISE)
        return stem(bn.batch_norm_inference(z, SCALE, BIAS, BIAS, SCALE**2))

    function = transform(bn.fuse(model))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        function(normal(0, (3, 5, 5, 8)))
        assert "Compiling" in caplog.text
        caplog.clear()
        function(normal(1, (3, 5, 5, 8)))
    assert "Compiling" not in caplog.text


def test_a_deep_elementwise_function_is_traced_in_time():
    @jax.custom_jvp
    def root(y):
        z = y
        for _ in range(40):  # As a tree, its expression would have over 3**40 parts.
            z = z - (z * z * z + z - y) / (3 * z * z + 1)
        return z

    root.defjvp(lambda ys, dys: (z := root(*ys), dys[0] / (3 * z * z + 1)))
    assert absorbed(lambda x: root(norm(x)), X) == [""]


def test_double_precision_enabled_only_inside_the_function():
    def function(x):
        with jax.enable_x64(True):
            y, _ = bn.batch_norm_training(x.astype(np.float64) + 1e9)
            return relu(y).astype(np.float32)

    assert absorbed(function, X) == ["relu"]
    expected = with_gradients(lambda x: relu(bn.batch_norm_training(x)[0]))(X)
    assert_same(jax.jit(with_gradients(bn.fuse(function)))(X), expected)
