"""Higher and forward derivatives, control flow, eager calls, and what backward keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn import _arguments
from jax_cudnn_bn._ops.activations import BY_NAME
from jax_cudnn_bn._primitives.stages import training
from tests.support import harness
from tests.support.comparison import assert_close, compare
from tests.support.gpu_compiler import Program
from tests.support.reference import loss_of, operands, ours, plain, step

ARGS = operands((5, 3, 8))
FORWARD_MODE_ERROR = r"can't apply forward-mode autodiff \(jvp\) to a custom_vjp function"


def on(backend, transform, args=ARGS, **options):
    assert compare(transform(ours), transform(plain), *args, **options).backends == {backend}


def penalty(norm):
    return lambda *args: jnp.sum(step(norm)(*args)[0][0] ** 2)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_gradient_penalty(backend, activation):
    def transform(norm):
        return jax.grad(penalty(functools.partial(norm, activation=activation)), (0, 1, 2, 3, 4))

    on(backend, transform)


def test_gradient_penalty_inside_a_named_map(split_backend):
    def transform(norm):
        inner = jax.grad(penalty(functools.partial(norm, axis_name="i")), (0, 1))
        return jax.vmap(inner, (0, None, None, 0, 0), axis_name="i")

    on(split_backend, transform)


def test_gradient_penalty_around_a_named_map(split_backend):
    def transform(norm):
        inner = penalty(functools.partial(norm, axis_name="i"))
        mapped = jax.vmap(inner, (0, None, None, 0, 0), axis_name="i")
        return jax.grad(lambda *args: mapped(*args).sum(), (0, 1))

    on(split_backend, transform)


def test_hessian(backend):
    def transform(norm):
        return jax.hessian(lambda *a: loss_of(jax.jit(norm))(*a)[0] ** 2, (0, 1))

    on(backend, transform, operands((4, 3)))


def test_third_derivative():
    def transform(norm):
        second = jax.grad(penalty(functools.partial(norm, activation="silu")))
        return jax.grad(lambda *args: jnp.sum(second(*args) ** 2))

    with bn.config.override(implementation="xla"):
        on("xla", transform, tolerance=1e-4)


def test_second_derivative_of_inference(backend):
    def by_us(x, v, r):
        return bn.batch_norm_inference(x, v, v, v / 2, 1 + v * v, residual=r, activation="relu")

    def by_hand(x, v, r):
        return jax.nn.relu((x - v / 2) * jax.lax.rsqrt(1 + v * v + 1e-5) * v + v + r)

    def transform(norm):
        return jax.hessian(lambda *args: jnp.sum(norm(*args) ** 2), 1)

    args = ARGS[0], ARGS[1], ARGS[3]
    actual = harness.run_on(backend, transform(by_us), *args)
    assert_close(actual, jax.jit(transform(by_hand))(*args))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda *a: jax.jvp(f, a, a[::-1][:1] + a[1:]),
        lambda f: jax.jacfwd(f, 1),
        lambda f: lambda *a: jax.linearize(f, *a)[1](*map(jnp.cos, a)),
        lambda f: lambda *a: step(f)(*a, a[0]),
    ],
    ids=["jvp", "jacfwd", "linearize", "grad"],
)
def test_forward_mode(backend, transform):
    with bn.config.override(forward_mode=True):
        outcome = harness.run(lambda *a: (ours(*a), transform(ours)(*a)), *ARGS[:4])
    assert outcome.backends == {backend}
    assert_close(outcome.result[1], jax.jit(transform(plain))(*ARGS[:4]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "transform",
    [lambda *a: jax.jvp(ours, a, a), jax.jacfwd(ours), lambda *a: jax.linearize(ours, *a)[1](*a)],
    ids=["jvp", "jacfwd", "linearize"],
)
def test_without_forward_mode_jvp_raises_the_documented_error(wrap, transform):
    with pytest.raises(TypeError, match=f"{FORWARD_MODE_ERROR}.*forward_mode=True"):
        wrap(transform)(*ARGS[:4])


def test_under_forward_mode_gradients_still_run_on_the_kernels(backend):
    with bn.config.override(forward_mode=True):
        assert harness.run(step(ours), *ARGS).launches == harness.fused(backend)


def test_moments_have_forward_derivatives_in_any_mode(split_backend):
    x, dx = ARGS[0], ARGS[4]
    tangent = harness.run_on(split_backend, lambda x: jax.jvp(bn.moments, (x,), (dx,)), x)[1]
    expected = jax.jvp(lambda x: (x.mean((0, 1)), x.var((0, 1)), jnp.ones(8)), (x,), (dx,))[1]
    assert_close(tangent, expected)


def scanned(norm):
    def function(x, scale, bias, residual):
        def layer(x, _):
            y, mean, var = norm(x, scale, bias, residual)
            return y, (mean, var)

        y, stats = jax.lax.scan(layer, x, length=2)
        return y, *stats

    return function


def branched(norm):
    return lambda *a: jax.lax.cond(a[0].sum() > 0, norm, lambda x, s, b, r: (x, s, b), *a)


@pytest.mark.parametrize("wrap", [scanned, branched, jax.checkpoint])
def test_control_flow(backend, wrap):
    on(backend, lambda norm: step(wrap(norm)))


@pytest.mark.parametrize("wrap", [scanned, jax.checkpoint])
def test_control_flow_inside_a_named_map(backend, wrap):
    def transform(norm):
        inner = step(wrap(functools.partial(norm, axis_name="i")))
        return jax.vmap(inner, (0, None, None, 0, 0), axis_name="i")

    on(backend, transform)


def test_eager_calls(backend):
    expected = jax.jit(step(plain))(*ARGS)
    assert_close(step(ours)(*ARGS), expected)
    with jax.disable_jit(), jax.debug_nans():
        assert_close(ours(*ARGS[:4]), expected[1])


def test_donated_buffers(backend):
    args = [jnp.array(array) for array in ARGS]
    outcome = harness.run(step(ours), *args, donate_argnums=(0, 3, 4))
    assert args[0].is_deleted()
    assert outcome.launches == harness.fused(backend)
    assert_close(outcome.result, jax.jit(step(plain))(*ARGS))


def test_the_passes_can_be_compiled_apart(backend):
    def pullback_of(norm):
        return lambda *args: jax.vjp(lambda *args: norm(*args)[0], *args)[1]

    pullback = harness.run(pullback_of(ours), *ARGS[:4]).result
    with bn.config.override(implementation="xla"):  # The pullback keeps its forward's settings.
        actual = harness.run_on(backend, lambda pullback, dy: pullback(dy), pullback, ARGS[4])
    assert_close(actual, pullback_of(plain)(*ARGS[:4])(ARGS[4]))


@pytest.mark.parametrize("with_residual", [False, True])
def test_two_uses_of_y_reach_backward_as_two_cotangents(backend, with_residual):
    def twice(x, scale, bias, residual):
        given = {"x": x, "scale": scale, "bias": bias, "residual": residual}
        given["residual"] = residual if with_residual else None
        arrays, call = _arguments.prepare(given, activation=BY_NAME["relu"])
        results = training(arrays, call.with_norm(copy_dtype=x.dtype))
        return results["y"] + jnp.sin(results["copy"]), results["mean"], results["var"]

    def once(x, scale, bias, residual):
        y, *stats = plain(x, scale, bias, residual * with_residual)
        return y + jnp.sin(y), *stats

    assert_close(harness.run_on(backend, step(twice), *ARGS), jax.jit(step(once))(*ARGS))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
@pytest.mark.parametrize(
    ("activation", "with_residual", "bits_beyond_x"),
    [(None, True, 0), ("relu", False, 0), ("silu", False, 0), ("relu6", True, 1)],
)
def test_backward_keeps_x_and_at_most_a_bit(activation, with_residual, bits_beyond_x, wrap):
    x = jax.ShapeDtypeStruct((32, 7, 7, 24), jnp.bfloat16)

    def norm(x, residual):
        residual = residual if with_residual else None
        return bn.batch_norm_training(x, activation=activation, residual=residual)

    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(wrap(norm), *args)[1])(x, x).jaxpr
    kept = [var.aval for var in {id(var): var for var in jaxpr.outvars}.values()]
    large = [aval.size * aval.dtype.itemsize for aval in kept if aval.size > 24]
    assert 8 * sum(large) == (16 + bits_beyond_x) * np.prod(x.shape)


@pytest.mark.extension
def test_where_bits_would_not_fill_bytes_backward_gets_the_residual_and_xla_packs_none():
    x = jax.ShapeDtypeStruct((64, 28, 28, 35), jnp.float32)

    def step(x, residual, dy):
        y, pullback = jax.vjp(
            lambda x, r: bn.batch_norm_training(x, residual=r, activation="relu")[0], x, residual
        )
        return y, pullback(dy)

    program = Program(step, x, x, x)
    assert (program.launches, program.others(x.size // 8)) == (harness.FUSED, {})
