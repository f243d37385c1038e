"""What `fuse` absorbs, what it leaves, and what it passes through."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import relu, relu6, silu

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import assert_same, with_gradients
from tests.support.fuse_cases import BIAS, SCALE, R, X, absorbed, check, norm, traced_calls
from tests.support.layer_cases import normal, strict_promotion

BF16 = jnp.bfloat16
WEIGHTS = normal(4, (8, 8))


def project(y):
    return jnp.matmul(y, WEIGHTS, precision="highest")


def frozen(x):
    return bn.batch_norm_inference(x, SCALE, BIAS, BIAS, 1 + SCALE**2)


def late_residual(x, r):
    y, batch = bn.batch_norm_training(x, SCALE, BIAS)
    running = bn.update_running_stats(BIAS, SCALE, batch)
    return relu(y + jnp.sin(r)), running


def spelt_out_silu(x, r):
    y = norm(x)
    return jax.nn.sigmoid(y) * y


ABSORBED = {
    "relu": (lambda x, r: relu(norm(x)), ["relu"]),
    "relu6": (lambda x, r: relu6(norm(x) + r), ["add + relu6"]),
    "silu": (lambda x, r: silu(r + norm(x)), ["add + silu"]),
    "spelt-out silu": (spelt_out_silu, ["silu"]),
    "add alone": (lambda x, r: norm(x) + r, ["add"]),
    "own input": (lambda x, r: relu(norm(x) + x), ["add + relu"]),
    "mask": (lambda x, r: relu(norm(x, mask=R[..., :1] > 0) + r), ["add + relu"]),
    "late residual": (late_residual, ["add + relu"]),
    "projection": (lambda x, r: relu(norm(x) + norm(r)), ["", "add + relu"]),
    "three branches": (
        lambda x, r: relu(norm(x) + norm(r) + norm(x * r)),
        ["", "add", "add + relu"],
    ),
    "second add": (lambda x, r: relu(norm(x) + r + x), ["add"]),
    "add after activation": (lambda x, r: relu(norm(x)) + r, ["relu"]),
    "reshape": (lambda x, r: relu(norm(x).reshape(4, 24) + r.reshape(4, 24)), ["add + relu"]),
    "transposes and unit axes": (
        lambda x, r: relu((norm(x).transpose(1, 2, 0)[None] + r.reshape(1, 3, 8, 4))[0].T),
        ["add + relu"],
    ),
}


@pytest.mark.parametrize(("function", "expected"), ABSORBED.values(), ids=ABSORBED)
def test_absorbs(function, expected):
    check(function, expected)


@pytest.mark.parametrize(
    ("function", "x_dtype", "expected", "y_dtype"),
    [
        (lambda x, r: relu(norm(x).astype("f4")), BF16, "relu", BF16),
        (lambda x, r: silu(norm(x).astype("f4") + r), BF16, "add + silu", "f4"),
        (lambda x, r: silu(norm(x, dtype="f4").astype(BF16) + x), BF16, "add + silu", BF16),
        (lambda x, r: silu(norm(x).astype(BF16) + r.astype(BF16)), "f4", "add + silu", "f4"),
        (lambda x, r: relu(norm(x).astype(BF16).astype("f4")), "f4", "", "f4"),
    ],
    ids=["widened", "wide residual", "back to x's type", "narrowed", "rounded"],
)
def test_casts(function, x_dtype, expected, y_dtype):
    x = X.astype(x_dtype)
    check(function, [expected], x, R, tolerance=2e-2)
    (call,) = traced_calls(bn.fuse(function), x, R)
    assert call.norm.dtype == np.dtype(y_dtype)


def lookalike(name, value, slope):
    """A function that passes for one of `jax.nn`'s, with another derivative."""
    function = jax.custom_jvp(value)
    function.defjvps(lambda dx, _, x: slope * dx)
    function.__name__ = name
    return function


@jax.custom_vjp
def reversed_relu(x):
    return relu(x)


reversed_relu.defvjp(lambda x: (relu(x), None), lambda _, dy: (-dy,))


def used_twice(x, r):
    y = norm(x)
    return relu(y), y


def shared_sigmoid(x, r):
    y = norm(x)
    gate = jax.nn.sigmoid(y)
    return y * gate, gate


def residual_from_statistics(x, r):
    y, batch = bn.batch_norm_training(x)
    return relu(y + r * batch.var)


LEFT = {
    "used twice": (used_twice, "used 2 times"),
    "added to itself": (lambda x, r: (lambda y: y + y)(norm(x)), "used 2 times"),
    "shared sigmoid": (shared_sigmoid, "silu follows, and a part of it is read elsewhere"),
    "returned": (lambda x, r: norm(x), "leaves the function"),
    "tanh": (lambda x, r: jnp.tanh(norm(x)), "tanh follows"),
    "unknown activation": (lambda x, r: jax.nn.celu(norm(x)), "celu follows, which the kernels"),
    "maximum": (lambda x, r: jnp.maximum(norm(x), 0), "gradient at zero"),
    "broadcast": (lambda x, r: relu(norm(x) + r[:1]), "broadcasts"),
    "constant": (lambda x, r: relu(norm(x) + 1), "broadcasts"),
    "cycle": (residual_from_statistics, "depends on this call"),
    "stop_gradient": (lambda x, r: relu(jax.lax.stop_gradient(norm(x))), "stop_gradient"),
    "custom_jvp": (lambda x, r: lookalike("relu", relu.fun, 0.5)(norm(x)), "custom derivative"),
    "custom_vjp": (lambda x, r: reversed_relu(norm(x)), "follows"),
}


@pytest.mark.parametrize(("function", "reason"), LEFT.values(), ids=LEFT)
def test_leaves(function, reason):
    check(function, [""])
    (call,) = bn.fuse(function).report(X, R).left
    assert reason in call.reason


def test_inference_that_is_not_folded_becomes_the_formula():
    def function(x, r):
        return relu(frozen(x) + r)

    (call,) = bn.fuse(function).report(X, R).left
    assert "it is inference" in call.reason and not traced_calls(bn.fuse(function), X, R)
    assert_same(*(with_gradients(f)(X, R) for f in (bn.fuse(function), function)))


def test_inference_on_a_named_kernel_absorbs_its_tail(kernels):
    check(lambda x, r: relu(frozen(x) + r), ["add + relu"])


def test_a_call_keeps_its_own_residual_and_activation():
    def function(x, r):
        return silu(norm(x, activation="relu")), relu(norm(x, residual=r)), norm(x, residual=r) + x

    assert absorbed(function, X, R) == ["", "relu", ""]
    assert_same(*(jax.jit(with_gradients(f))(X, R) for f in (bn.fuse(function), function)))


def two_blocks(x, r):
    y = relu(norm(x) + r)
    return relu(norm(project(y)) + y)


def test_a_block_with_two_readers_gets_both_cotangents(backend):
    fused = bn.fuse(two_blocks)
    assert [call.norm.copy_dtype for call in traced_calls(fused, X, R)] == [X.dtype, None]
    outcome = harness.run(with_gradients(fused), X, R)
    assert outcome.launches == dict.fromkeys(harness.fused(backend), 2)
    with bn.config.override(implementation="xla"):
        assert_same(outcome.result, jax.jit(with_gradients(two_blocks))(X, R), 1e-4)


def test_fusing_twice_changes_nothing():
    def function(x, r):
        y = norm(x) + r
        return relu(y), project(y)

    once = bn.fuse(function)
    assert str(jax.make_jaxpr(bn.fuse(once))(X, R)) == str(jax.make_jaxpr(once)(X, R))


def test_arguments_and_results_of_any_type_pass_through():
    @dataclasses.dataclass
    class Unhashable:
        axis: int

    def function(data, options, repeats, *, training, shape):
        assert training is True
        y = data["x"]
        for _ in range(repeats):
            y = relu(norm(y, axis=options.axis))
        return {"y": y.reshape(shape), "rest": (options, "text", None, 3, jnp.array(False))}

    options = Unhashable(-1)
    results = [
        f({"x": X}, options, 2, training=True, shape=np.array([4, 24]))
        for f in (bn.fuse(function), function)
    ]
    assert_same(results[0]["y"], results[1]["y"])
    assert results[0]["rest"][:4] == (options, "text", None, 3)
    assert isinstance(results[0]["rest"][4], jax.Array)
    assert bn.fuse(function).__name__ == "function"


def test_side_effects_keep_their_order():
    seen = []

    def function(x, r):
        y, batch = bn.batch_norm_training(x)
        jax.debug.callback(lambda _: seen.append("first"), batch.mean, ordered=True)
        jax.debug.callback(lambda: seen.append("second"), ordered=True)
        return relu(y + 2 * r)

    assert absorbed(function, X, R) == ["add + relu"]
    jax.jit(bn.fuse(function))(X, R)
    jax.effects_barrier()
    assert seen == ["first", "second"]


def test_a_read_is_not_moved_ahead_of_a_write():
    def function(x, r):
        cell = jax.new_ref(r)
        y, batch = bn.batch_norm_training(x)
        cell[...] = r * batch.var
        return y + cell[...]

    assert absorbed(function, X, R) == [""]
    assert_same(jax.jit(bn.fuse(function))(X, R), jax.jit(function)(X, R))


def test_strict_promotion():
    with strict_promotion():
        check(lambda x, r: relu6(norm(x) + r), ["add + relu6"])


def test_the_report_names_each_call(kernels):
    def function(x, r):
        with jax.named_scope("first"):
            y = jax.jit(norm)(x) + r
        return jnp.tanh(norm(jnp.cos(y)))

    report = bn.fuse(function).report(X, R)
    assert (len(report.fused), len(report.left)) == (1, 1)
    assert str(report).startswith("2 of 2 batch norms run on kernels")
    (first, passes), (second, _) = (str(call).splitlines() for call in report.calls)
    assert passes == "  forward on cuda, backward on cuda"
    assert first == "first [4, 3, 8]: merged add; then cos follows"
    assert "fuse_cases.py" in second and second.endswith("left: tanh follows")


def test_fuse_needs_a_function():
    with pytest.raises(TypeError, match="fn=3"):
        bn.fuse(3)


def test_fusing_after_differentiation_warns():
    with pytest.warns(UserWarning, match=r"jax\.grad\(fuse\(fn\)\)"):
        jax.eval_shape(bn.fuse(jax.grad(lambda x: relu(norm(x)).sum())), X)
