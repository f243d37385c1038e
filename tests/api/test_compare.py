"""What `compare` measures, and what it leaves as it was. No test depends on a time."""

import functools
import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_cudnn_bn as bn
from jax_cudnn_bn import _timing
from tests.support.fuse_cases import BIAS, SCALE, X
from tests.support.stock_norms import STANDARD


@bn.fuse
def block(parameters, x):
    return jax.nn.relu(STANDARD["linen"](x, parameters["scale"], parameters["bias"]))


def step(state, x, rate=0.1):
    loss, grads = jax.value_and_grad(lambda p: block(p, x).var())(state["parameters"])
    parameters = jax.tree.map(lambda p, g: p - rate * g, state["parameters"], grads)
    return loss, {"parameters": parameters, "key": jax.random.split(state["key"])[0]}


def new_state():
    return {"parameters": jax.device_put({"scale": SCALE, "bias": BIAS}), "key": jax.random.key(0)}


def test_donated_arguments_survive_and_count_once():
    def with_average(state, x, rate):
        return step(state, x, rate), 0.9 * state["average"]

    # It dwarfs the temporaries, which XLA may keep in a result that is not donated.
    state, x = new_state() | {"average": jnp.ones(2**23)}, jnp.asarray(X)
    kept, donated = (
        bn.compare(jax.jit(with_average, donate_argnums=numbers), state, x, rate=0.2)
        for numbers in ((), 0)
    )
    np.testing.assert_array_equal(state["parameters"]["scale"], SCALE)
    saved = np.subtract(kept.peak_bytes, donated.peak_bytes)
    np.testing.assert_allclose(saved, state["average"].nbytes, rtol=0.01)
    assert donated.memory == donated.peak_bytes.fused / donated.peak_bytes.original
    assert donated.difference < 1e-5 and min(donated.compile_seconds) > 0
    assert all(word in str(donated) for word in ("speed", "memory", "compiling", donated.path))


def test_speed_is_the_originals_median_over_the_fused_one(monkeypatch):
    durations = [30, 10, 30, 10, 90, 10, 30, 50, 30, 10]  # In turns.
    readings = itertools.chain.from_iterable((0, each) for each in durations)
    monkeypatch.setattr(_timing, "time", type("Clock", (), {"perf_counter": readings.__next__}))
    found = bn.compare(step, new_state(), X)
    assert (found.seconds, found.speed) == ((3, 1), 3)


@pytest.mark.parametrize(("change", "difference"), [(0.5, 0.5), (math.nan, math.inf)])
def test_it_finds_the_largest_difference_with_its_path(change, difference):
    def differing(x):
        moved = x + (0 if bn.config.current().fuse == "off" else change)
        return {"same": (x, x * math.nan, x / 0), "moved": [x + 1, moved], "static": "text"}

    found = bn.compare(differing, np.float32([1, -3]))
    assert (found.difference, found.path, found.magnitude) == (difference, "result['moved'][1]", 3)


def test_the_original_is_the_unfused_program():
    """At a large mean, Flax's variance is far off."""
    parameters = new_state()["parameters"]
    assert bn.compare(block, parameters, X + 3e3).difference > 0.1
    with bn.config.override(fuse="off"):
        assert bn.compare(block, parameters, X + 3e3).difference > 0.1


def test_nnx_state_is_measured_and_left_unchanged():
    @functools.partial(nnx.jit, donate_argnums=(0, 1))
    def train(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).sum())(model))

    model = bn.fuse(nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    found = bn.compare(train, model, optimizer, X)
    assert found.path.startswith("args[0]") and found.difference < 1e-4
    assert optimizer.step[...] == 0 and not model.mean[...].any()


def test_equinox_state_stays_valid():
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")

    def apply(model, state, x):
        return jax.vmap(model, (0, None), (0, None), "batch")(x, state)

    for function in apply, eqx.filter_jit(apply, donate="all"):
        assert bn.compare(function, bn.fuse(model), state, X[:, 0]).difference < 1e-4
    apply(model, state, X[:, 0])


@pytest.mark.parametrize("kind", ["pmap", "sharded"])
def test_several_devices(kind):
    devices, state = jax.devices("cpu"), new_state()
    del state["key"]

    def update(state, x):
        return jax.tree.map(lambda p: p + block(state["parameters"], x).mean(), state)

    with jax.default_device(devices[0]):
        if kind == "pmap":
            state = jax.tree.map(lambda p: np.stack([p] * 4), state)
            function, x = jax.pmap(update, donate_argnums=0, devices=devices), X
        else:
            mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=devices)
            state = jax.device_get(state)
            function, x = (
                jax.jit(update, donate_argnums=0),
                jax.device_put(X, jax.NamedSharding(mesh, jax.P("d"))),
            )
        assert bn.compare(function, state, x).difference < 1e-4


def test_bad_steps():
    with pytest.warns(UserWarning, match="same program"):
        bn.compare(jnp.sin, X)
    with pytest.raises(TypeError, match=r"args\[0\] is ShapeDtypeStruct"):
        bn.compare(jnp.sin, jax.ShapeDtypeStruct((3,), "f4"))
    with pytest.raises(ValueError, match="returns no array"):
        bn.compare(lambda x: None, X)
