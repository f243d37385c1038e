"""Branch scales, casts and biases: what real models put around a norm."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.nn import relu, silu

import jax_cudnn_bn as bn
import jax_cudnn_bn.linen
import jax_cudnn_bn.nnx
from tests.support import harness, schemes
from tests.support.comparison import assert_same, with_gradients
from tests.support.fuse_cases import BIAS, SCALE, R, X, check, norm
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal

KEEP = np.array([True, False, True, True])[:, None, None]
MASK = normal(5, (4, 3, 1)) > 0

BRANCHES = {
    "stochastic depth": (lambda x, r: r + jnp.where(KEEP, norm(x) / 0.8, 0), "scale + add"),
    "dropout of examples": (
        lambda x, r: relu(
            r + nn.Dropout(0.5, (1, 2), False).apply({}, norm(x), rng=jax.random.key(1))
        ),
        "scale + add + relu",
    ),
    "conformer": (lambda x, r: silu(norm(x, mask=MASK) * MASK), "scale + silu"),
    "learnt": (lambda x, r: relu(norm(x) * r[..., :1] + r), "scale + add + relu"),
    "constant": (lambda x, r: 0.17 * norm(x) + r, "scale + add"),
    "in a checkpoint": (lambda x, r: r + jax.checkpoint(norm)(x) * KEEP, "scale + add"),
}


@pytest.mark.parametrize(("function", "expected"), BRANCHES.values(), ids=BRANCHES)
def test_a_branch_runs_in_the_kernels(kernels, function, expected):
    check(function, [expected], tolerance=1e-4)
    assert set(harness.run(with_gradients(bn.fuse(function)), X, R).launches) == {*harness.FUSED}


@pytest.mark.parametrize("shape", [(4, 3, 8), (4, 3, 5)], ids=["whole packets", "odd"])
def test_a_select_hides_a_nan_and_a_factor_does_not(backend, shape):
    x, shortcut = normal(0, shape), normal(1, shape)
    x[0, 0, 0] = np.nan

    def function(x):
        first, second = (bn.batch_norm_training(x + i)[0] for i in range(2))
        return shortcut + jnp.where(KEEP, first, 0), shortcut + second * KEEP

    assert [call.absorbed for call in bn.fuse(function).report(x).calls] == [("scale", "add")] * 2
    actual = harness.run_on(backend, bn.fuse(function), x)
    np.testing.assert_allclose(actual, jax.jit(function)(x), 1e-5, 1e-5)


def test_a_factor_for_each_channel_is_left():
    (call,) = bn.fuse(lambda x: relu(norm(x) * SCALE)).report(X).left
    assert "differs between channels" in call.reason


class Block(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x):
        dense = functools.partial(nn.Dense, 8, use_bias=False, dtype=jnp.bfloat16)
        y = nn.gelu(self.norm(False)(dense()(x)))
        return nn.gelu(x + self.norm(False)(dense()(y)))


def test_a_float32_stream_between_bfloat16_layers(kernels):
    def apply(cls, wrap=lambda f: f):
        model = nn.Sequential([Block(cls), Block(cls), nn.Dense(8, dtype=jnp.bfloat16)])
        return wrap(functools.partial(model.apply, mutable="batch_stats"))

    x = normal(0, (64, 8))
    variables = nn.Sequential([Block(nn.BatchNorm), Block(nn.BatchNorm), nn.Dense(8)]).init(
        jax.random.key(0), x
    )
    fused = apply(jax_cudnn_bn.linen.BatchNorm, bn.fuse)
    report = fused.report(variables, x)
    assert [call.absorbed for call in report.calls] == [
        ("gelu", "cast"),
        ("add", "gelu", "cast"),
    ] * 2
    outcome = harness.run(with_gradients(fused), variables, x)
    assert outcome.launches == dict.fromkeys(harness.FUSED, 4)
    assert_same(outcome.result, jax.jit(with_gradients(apply(nn.BatchNorm)))(variables, x), 0.03)


@pytest.mark.extension
def test_no_cast_is_left_beside_the_kernels():
    def block(x, shortcut):
        y = relu(norm(x.astype(jnp.float32)) + shortcut)
        return y, y.astype(x.dtype)

    def step(x, shortcut, cotangents):
        results, pullback = jax.vjp(bn.fuse(block), x, shortcut)
        return results, pullback(cotangents)

    x, shortcut = (jax.ShapeDtypeStruct((4096, 8), dtype) for dtype in ("bfloat16", "float32"))
    program = Program(step, x, shortcut, (shortcut, x))
    assert (program.launches, program.others(x.size)) == (harness.FUSED, {})


def test_nnx_widens_its_input_and_the_kernels_take_that_in():
    layer = jax_cudnn_bn.nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    function = jax_cudnn_bn.nnx.fuse(lambda layer, x: relu(layer(x)).astype(x.dtype))
    (call,) = function.report(layer, jnp.asarray(X, jnp.bfloat16)).calls
    assert (call.before, call.absorbed) == (("cast",), ("relu", "cast"))


def biased(x, shift, **options):
    y, batch = bn.batch_norm_training(jnp.add(x, shift), SCALE, BIAS, **options)
    return relu(y), batch.mean + 0 * x, batch.var + 0 * x


@pytest.mark.extension
def test_a_bias_needs_no_pass_over_x_or_dx():
    def step(x, shift, dy):
        y, pullback = jax.vjp(bn.fuse(lambda *args: biased(*args)[0]), x, shift)
        return y, pullback(dy)

    x = jax.ShapeDtypeStruct((4096, 8), np.float32)
    program = Program(step, x, BIAS, x)
    assert (program.launches, program.others(x.size)) == (harness.FUSED, {})
    assert "reduce(" not in program.text


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bias_that_is_not_finite_spoils_its_channel(poison):
    shift = np.where(np.arange(8) == 2, poison, BIAS).astype(np.float32)
    assert bn.fuse(biased).report(X, shift).calls[0].before == ("bias",)
    y, _, var = jax.jit(bn.fuse(biased))(X, shift)
    assert (np.isnan(y).all((0, 1)) == np.isnan(var).all((0, 1))).all()
    assert np.isnan(y).any((0, 1)).tolist() == [index == 2 for index in range(8)]


def test_a_bias_before_a_masked_norm_stays():
    (call,) = bn.fuse(functools.partial(biased, mask=MASK)).report(X, BIAS).calls
    assert call.before == () and "bias before it stays" in call.notes[0]


def shifted_unit(x, shift, axis_name):
    y, batch = bn.batch_norm_training(x + shift, SCALE, BIAS, axis_name=axis_name)
    return jax.nn.gelu(x + jnp.where(x[:, :1, :1] > 0, y / 0.8, 0)) + jnp.sin(batch.mean)


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_a_bias_and_a_branch_under_every_scheme(host_kernels, scheme):
    x = normal(0, (8, 3, 8))
    outcome = schemes.run(scheme, shifted_unit, x, BIAS, bn.fuse)
    assert outcome.backends == {"cuda"}
    assert all(size < x.size for _, size in outcome.collectives)
    assert_same(outcome.result, schemes.run(scheme, shifted_unit, x, BIAS).result, 2e-4)
