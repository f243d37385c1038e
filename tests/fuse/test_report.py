"""`report` on whole steps, and its summary."""

import functools
import pathlib

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import lax
from jax.nn import relu

import jax_cudnn_bn as bn
from jax_cudnn_bn._fuse import remedies
from jax_cudnn_bn._kernels import extension
from tests.support import harness
from tests.support.fuse_cases import X, norm
from tests.support.stock_norms import STANDARD

KEY, IMAGES = jax.random.key(0), jax.ShapeDtypeStruct((128, 56, 56, 64), jnp.bfloat16)


class Net(nn.Module):
    axis_name: str | None = None
    blocks: int = 1
    activation: object = staticmethod(relu)

    @nn.compact
    def __call__(self, x):
        conv = functools.partial(nn.Conv, use_bias=False, dtype=x.dtype)
        norm = functools.partial(nn.BatchNorm, False, axis_name=self.axis_name, dtype=x.dtype)
        for _ in range(self.blocks):
            x = conv(64, (3, 3))(relu(norm()(conv(256, (1, 1))(x))))
            x = conv(64, (3, 3))(self.activation(norm()(x)))
        return x


def state_of(model):
    def create():
        variables = model.init(KEY, jnp.zeros((1, 4, 4, 64)))
        apply = functools.partial(apply_with, model, variables.keys())
        return TrainState.create(apply_fn=apply, params=variables, tx=optax.adam(1e-3))

    return jax.eval_shape(create)


def apply_with(model, _, variables, x):
    return model.apply(variables, x, mutable="batch_stats")[0]


def train_step(state, x, axis_name=None):
    grads = jax.grad(lambda params: state.apply_fn(params, x).astype("f4").var())(state.params)
    return state.apply_gradients(grads=lax.pmean(grads, axis_name or ()))


def taken(report):
    return [(*call.before, *call.absorbed) for call in report.calls]


BOTH = [("linear", "relu"), ("relu",)]


def scanned(state, x):
    return lax.scan(lambda state, _: (train_step(state, x), None), state, length=3)[0]


def with_discarded_trace(state, x):
    jax.eval_shape(train_step, state, x)
    return train_step(state, x)


def sharded(state, x):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    step = functools.partial(train_step, axis_name="d")
    return jax.shard_map(step, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())(
        state, x
    )


@pytest.mark.parametrize(
    "step", [train_step, jax.jit(train_step, donate_argnums=0), scanned, with_discarded_trace]
)
def test_a_training_step_from_shapes_alone(step):
    state = state_of(bn.fuse(Net()))
    for _ in range(2):  # The second time, `jit` has seen it.
        report = bn.report(step, state, IMAGES, platform="cuda")
        assert isinstance(report, bn.FusionReport) and taken(report) == BOTH
    assert [call.name for call in report.calls] == ["Net/BatchNorm_0", "Net/BatchNorm_1"]
    assert all(call.runs_on_kernels for call in report.calls)


@pytest.mark.extension
def test_it_names_the_stages_that_the_program_has():
    state = state_of(bn.fuse(Net()))
    first, second = bn.report(train_step, state, IMAGES, platform="cuda").calls
    names = [f"cuda_linear_{s}" for s, _ in first.passes] + [f"cuda_{s}" for s, _ in second.passes]
    launches = harness.launches(harness.lowered_for_cuda(train_step, state, IMAGES))
    assert launches == dict.fromkeys(names, 1)


@pytest.mark.parametrize("kind", ["pmap", "shard_map", "unbound"])
def test_named_axes(kind):
    state, x = state_of(bn.fuse(Net("d"))), IMAGES
    step = sharded if kind == "shard_map" else functools.partial(train_step, axis_name="d")
    if kind == "pmap":
        step = jax.pmap(step, "d", in_axes=(None, 0), devices=jax.devices("cpu"))
        x = x.update(shape=(4, *x.shape))
    report = bn.report(step, state, x, platform="cuda")
    assert taken(report) == BOTH and report.unbound_axes == ("d",) * (kind == "unbound")
    assert (len(report.calls[1].passes) == 4) == (kind != "unbound")


def test_equinox_state_inside_a_donating_step():
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")

    @eqx.filter_jit(donate="all")
    @eqx.filter_grad(has_aux=True)
    def step(model, state, x):
        y, state = jax.vmap(model, (0, None), (0, None), "batch")(x, state)
        return y.var(), state

    x = jnp.asarray(X[:, 0])
    report = bn.report(step, bn.fuse(model), state, x)
    assert len(report.calls) == 1 and report.calls[0].passes and not report.unbound_axes
    step(model, state, x)


@pytest.mark.skipif(harness.has_gpu(), reason="a GPU at hand is asked itself")
def test_another_machines_gpu_needs_no_extension_here(monkeypatch):
    monkeypatch.setattr(extension._state, "failure", "it was not built")
    report = bn.report(train_step, state_of(bn.fuse(Net())), IMAGES, platform="cuda")
    assert [call.runs_on_kernels for call in report.calls] == [True, True]


def stock(x):
    return relu(STANDARD["linen"](x, jnp.ones(8), jnp.zeros(8)))


@pytest.mark.parametrize("block", [stock, lambda x: relu(norm(x))], ids=["stock", "ours"])
def test_norms_that_fuse_never_gets_are_listed_with_the_remedy(block):
    def gradient(wrap, x):
        layer_norm = functools.partial(jax.nn.standardize, axis=-1)
        return jax.grad(lambda x: layer_norm(jax.checkpoint(block)(wrap(block)(x))).var())(x)

    def reasons(step):
        return [call.reason for call in bn.report(step, X).calls]

    partly = functools.partial(gradient, bn.fuse)
    assert reasons(partly) == [None, remedies.OUTSIDE]
    assert "Remedy: write model = bn.fuse(model)" in str(bn.report(partly, X))
    assert (
        reasons(bn.fuse(functools.partial(gradient, lambda f: f))) == [remedies.DIFFERENTIATED] * 2
    )
    with bn.config.override(fuse="off"):
        assert reasons(partly) == [remedies.OFF] * 2


@pytest.mark.parametrize("between", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_fused_part_of_a_fused_model_is_listed_once_for_each_call(between):
    part = between(bn.fuse(lambda x: norm(x) + x))
    report = bn.fuse(lambda x: relu(part(relu(part(x))))).report(X)
    assert [call.absorbed for call in report.calls] == [("add", "relu")] * 2
    assert "fuse#" not in "".join(call.name for call in report.calls)


def test_the_summary_groups_like_norms_and_starts_with_what_was_left():
    model = bn.fuse(Net(blocks=6, activation=lambda y: jnp.maximum(y, 0)))
    lines = str(bn.report(train_step, state_of(model), IMAGES, platform="cuda")).splitlines()
    assert lines[:2] == ["6 of 12 batch norms run on kernels", "Left:"]
    assert lines[2].startswith("  6 × norm, on cuda and xla: such as Net/BatchNorm_1 ")
    assert lines[-3:-1] == ["      Remedy: write jax.nn.relu or relu6.", "Taken:"]
    assert lines[-1].startswith("  6 × linear + norm + relu, on cuda")


def test_the_summary_fits_a_screen_however_the_norms_differ():
    calls = tuple(bn.FusedCall("", "here", (1,), (), f"reason {n}") for n in range(100))
    lines = str(bn.FusionReport(calls, "cuda")).splitlines()
    assert len(lines) < 25 and lines[-1] == "  and 90 more, which `.calls` lists"


def test_every_remedy_is_for_a_reason_that_exists():
    paths = pathlib.Path(bn.__file__).parent.rglob("*.py")
    text = "".join(path.read_text() for path in paths if path.name != "remedies.py")
    own = remedies.OUTSIDE, remedies.DIFFERENTIATED, remedies.OFF
    assert [part for part in remedies._REMEDIES if part not in text and part not in own] == []


def test_bad_arguments():
    with pytest.raises(ValueError, match="platform must be"):
        bn.report(stock, X, platform="nvidia")
    with pytest.raises(TypeError, match="without calling it"):
        bn.report(np.zeros(3))
    with pytest.raises(NameError, match="missing"):
        bn.report(lambda: missing)  # noqa: F821
