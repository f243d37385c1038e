"""`fuse` around and inside JAX's transformations."""

import cProfile
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu, relu6, silu
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from jax_cudnn_bn.linen import BatchNorm
from tests.support import harness
from tests.support.comparison import assert_same, with_gradients
from tests.support.fuse_cases import R, X, absorbed, check, norm, traced_calls
from tests.support.layer_cases import normal


def block(x, r, **options):
    return relu(norm(x, **options) + r)


def scanned(body):
    return lambda x, r: lax.scan(lambda carry, _: (body(carry, r), None), x, length=2)[0]


@jax.custom_jvp
def doubled_tangent(x, r):
    return block(x, r)


doubled_tangent.defjvp(lambda args, dargs: (block(*args), 2 * dargs[0]))
shared_norm = jax.jit(norm)


def downsampling(x, r):
    y, shortcut = jax.checkpoint(lambda x: (norm(x), norm(jnp.sin(x))))(x)
    return relu(y + shortcut)


NESTED = {
    "jit around all": (jax.jit(block), ["add + relu"]),
    "a jit for each step": (
        lambda x, r: jax.jit(lambda z: 2 * silu(z))(jax.jit(jnp.add)(r, jax.jit(shared_norm)(x))),
        ["add + silu"],
    ),
    "one jit used twice": (
        lambda x, r: relu6(shared_norm(relu(shared_norm(x)))),
        ["relu", "relu6"],
    ),
    "jit in a scan": (scanned(lambda x, r: relu(shared_norm(x) + r)), ["add + relu"]),
    "remat": (jax.checkpoint(block), ["add + relu"]),
    "remat of the norm": (lambda x, r: relu(jax.checkpoint(norm)(x) + 2 * r), ["add + relu"]),
    "remat of the add": (
        lambda x, r: relu(jax.checkpoint(lambda x, r: norm(x) + r)(x, r)),
        ["add + relu"],
    ),
    "remat of the activation": (lambda x, r: jax.checkpoint(relu)(norm(x)), ["relu"]),
    "remat of both branches": (downsampling, ["", "add + relu"]),
    "remats within remats": (
        lambda x, r: relu(jax.checkpoint(jax.checkpoint(jax.jit(jax.checkpoint(norm))))(x) + r),
        ["add + relu"],
    ),
    "remat of something else": (lambda x, r: relu(jax.checkpoint(lambda x: -norm(x))(x)), [""]),
    "scan of a remat": (scanned(jax.checkpoint(block)), ["add + relu"]),
    "cond": (
        lambda x, r: lax.cond(x.sum() > 0, block, lambda x, r: silu(norm(x)), x, r),
        ["silu", "add + relu"],
    ),
    "custom_jvp": (doubled_tangent, ["add + relu"]),
    "vmap": (jax.vmap(block), ["add + relu"]),
    "vmap on another axis": (jax.vmap(lambda x, r: relu6(r + norm(x)), 1), ["add + relu6"]),
    "named vmap": (
        jax.vmap(functools.partial(block, axis_name="i"), 1, axis_name="i"),
        ["add + relu"],
    ),
}


@pytest.mark.parametrize(("function", "expected"), NESTED.values(), ids=NESTED)
def test_fuses_through(function, expected):
    check(function, expected)


@pytest.mark.parametrize("name", [name for name in NESTED if "remat" in name])
def test_fuses_through_the_new_checkpoint(name):
    # JAX reads the flag when it wraps a function, so these are wrapped again.
    functions = {
        "remat": lambda x, r: jax.checkpoint(block)(x, r),
        "scan of a remat": lambda x, r: scanned(jax.checkpoint(block))(x, r),
    }
    function, expected = NESTED[name]
    previous = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        check(functions.get(name, lambda x, r: function(x, r)), expected)
    finally:
        jax.config.update("jax_remat3", previous)


@pytest.mark.parametrize("nesting", ["jit", "checkpoint", "stock", "layer norms"])
def test_the_work_of_rewriting_grows_linearly(nesting):
    def work(size):
        def function(x):
            if nesting == "checkpoint":
                wrapped = functools.reduce(lambda f, _: jax.checkpoint(f), range(size), norm)
                return relu(wrapped(x) + x)
            if nesting == "stock":
                stock = functools.partial(jax.nn.standardize, axis=(0, 1))
                return functools.reduce(lambda y, _: relu(stock(y) + y), range(size), x)
            if nesting == "layer norms":
                return functools.reduce(
                    lambda y, _: y + jnp.sin(jax.nn.standardize(y)), range(size), block(x, x)
                )
            return functools.reduce(lambda y, _: jax.jit(block)(y, y), range(size), x)

        with cProfile.Profile() as profile:
            assert set(absorbed(function, X)) == {"add + relu"}
        return sum(e.callcount for e in profile.getstats() if "/_fuse/" in str(e.code))

    assert 0 < work(16) <= 4.5 * work(4)


def test_inside_auto_axes(host_kernels):
    def function(x, r):
        return jax.sharding.auto_axes(block, out_sharding=P("data"))(x, r)

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=host_kernels)):
        args = jax.device_put((X, R), P("data"))
        assert absorbed(function, *args) == ["add + relu"]
        actual = jax.jit(jax.grad(lambda *a: jnp.sum(bn.fuse(function)(*a) ** 2)))(*args)
    assert_same(actual, jax.grad(lambda *a: jnp.sum(block(*a) ** 2))(X, R), 1e-4)


def test_a_while_loop():
    def function(x, r):
        return lax.while_loop(lambda y: y.max() < 9, lambda y: block(y, 8 + r), x)

    assert absorbed(function, X, R) == ["add + relu"]
    assert_same(jax.jit(bn.fuse(function))(X, R), jax.jit(function)(X, R))


def test_a_jitted_function_stays_compiled():
    fused = bn.fuse(jax.jit(block))
    first, second = (jax.make_jaxpr(fused)(X, R).eqns for _ in range(2))
    assert [eqn.primitive.name for eqn in first] == ["jit"]
    assert first[0].params["jaxpr"].eqns[0].params is second[0].params["jaxpr"].eqns[0].params


def two_blocks(x, r, **options):
    y = block(x, r, **options)
    return block(jnp.sin(y), y, **options)


def penalty(function):
    gradient = jax.grad(lambda x, r: jnp.sum(function(x, r) ** 2))
    return jax.grad(lambda x, r: jnp.sum(gradient(x, r) ** 2), (0, 1))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: with_gradients(jax.vmap(f)),
        lambda f: with_gradients(jax.vmap(functools.partial(f, axis_name="i"), axis_name="i")),
        lambda f: jax.vmap(with_gradients(functools.partial(f, axis_name="i")), axis_name="i"),
        lambda f: with_gradients(scanned(jax.checkpoint(f))),
        penalty,
    ],
    ids=["vmap", "named vmap", "grad in named vmap", "scan and remat", "second order"],
)
def test_composes_on_the_kernels(kernels, transform):
    actual = harness.run_on("cuda", transform(bn.fuse(two_blocks)), X, R)
    with bn.config.override(implementation="xla"):
        assert_same(actual, jax.jit(transform(two_blocks))(X, R), 2e-4)


def test_forward_mode():
    with bn.config.override(forward_mode=True):
        results = [
            harness.run(functools.partial(jax.jvp, f), (X, R), (R, X)).result
            for f in (bn.fuse(two_blocks), two_blocks)
        ]
    assert_same(*results)


def test_export_with_a_symbolic_batch():
    def function(x, r):
        return relu(norm(x).reshape(-1, 24) + r.reshape(-1, 24))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3, 8"), np.float32)
    with bn.config.override(implementation="xla"):
        exported = jax.export.export(jax.jit(bn.fuse(function)))(spec, spec)
    assert_same(exported.call(X, R), jax.jit(function)(X, R))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("fuse_outside", [True, False])
def test_shard_map(host_kernels, fuse_outside, check_vma):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=host_kernels)
    sharded = jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=check_vma)
    local = functools.partial(two_blocks, axis_name="data", implementation="cuda")
    fused = bn.fuse(sharded(local)) if fuse_outside else sharded(bn.fuse(local))
    assert [call.norm.activation.name for call in traced_calls(fused, X, R)] == ["relu"] * 2
    outcome = harness.run(with_gradients(fused), X, R)
    assert outcome.launches == dict.fromkeys(harness.SPLIT, 2)
    assert_same(outcome.result, jax.jit(with_gradients(two_blocks))(X, R), 1e-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_input(host_kernels, axis_type):
    def function(x, r):
        y = norm(x, implementation="cuda").reshape(4, -1)
        return jnp.sum(relu(y + r.reshape(4, -1)) ** 2)

    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=host_kernels)
    x, r = normal(0, (2, 4, 32, 8))
    arguments = jax.device_put((x, r), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        assert absorbed(function, *arguments) == ["add + relu"]
        outcome = harness.run(jax.grad(bn.fuse(function), (0, 1)), *arguments)
    assert outcome.launches == harness.SPLIT
    assert outcome.collectives and all(size < x.size / 4 for _, size in outcome.collectives)
    assert_same(outcome.result, jax.jit(jax.grad(function, (0, 1)))(x, r), 1e-4)


def test_a_jit_keeps_its_shardings(host_kernels):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=host_kernels)
    sharding = NamedSharding(mesh, P("data"))
    pinned = jax.jit(block, out_shardings=sharding)
    fused = bn.fuse(lambda x, r: pinned(2 * x, r))
    assert len(fused.report(X, R).fused) == 1
    assert jax.jit(fused)(X, R).sharding.is_equivalent_to(sharding, X.ndim)


class Residual(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x, activation=nn.relu):
        y = nn.Conv(8, (3, 3), use_bias=False)(activation(self.norm(False)(x)))
        return nn.relu(self.norm(False)(y) + self.norm(False)(x))


def test_a_linen_model(backend):
    x = normal(0, (4, 5, 5, 8))
    variables = jax.jit(Residual(nn.BatchNorm).init)(jax.random.key(0), x)
    ours, original = (
        with_gradients(functools.partial(apply, mutable="batch_stats"))
        for apply in (bn.fuse(Residual(BatchNorm).apply), Residual(nn.BatchNorm).apply)
    )
    with jax.default_matmul_precision("highest"):
        outcome = harness.run(ours, variables, x)
        assert_same(outcome.result, jax.jit(original)(variables, x), 1e-4)
    assert outcome.backends == {backend}


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (nn.relu, {"cuda_forward": 3, "cuda_backward": 3}),
        (lambda y: y, {"cuda_forward": 3, "cuda_backward": 3}),
        (nn.celu, {"cuda_forward": 2, "cuda_backward": 2, "cuda_moments": 1}),
    ],
    ids=["relu", "none", "celu"],
)
def test_auto_leaves_to_xla_only_what_it_can_fuse(host_kernels, activation, expected):
    model, x = Residual(BatchNorm), jax.ShapeDtypeStruct((64, 28, 28, 8), np.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def loss(variables, x):
        return jnp.sum(bn.fuse(model.apply)(variables, x, activation, mutable=True)[0] ** 2)

    lowered = jax.jit(jax.grad(loss, (0, 1))).lower(variables, x)
    assert harness.launches(lowered.as_text()) == expected


def halve(y, padding, channels=16):
    """Where it keeps y's 8 channels, `fuse` would rather pad it evenly."""
    weights = normal(4, (3, 3, 8, channels))
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(y, weights, (2, 2), padding, dimension_numbers=layouts)


PADDED = {"cuda_moments": 1, "cuda_backward": 1}


@pytest.mark.parametrize(
    ("residual", "reader", "expected"),
    [
        (False, lambda y: halve(y, "SAME"), PADDED),
        (False, lambda y: halve(y, "SAME", 8), harness.FUSED),
        (False, lambda y: jnp.pad(y, 1), PADDED),
        (False, lambda y: halve(y, ((1, 1), (1, 1))), harness.FUSED),
        (False, lambda y: (halve(y, "SAME"), y), harness.FUSED),
        (True, lambda y: halve(y, "SAME"), harness.FUSED),
        (False, lambda y: y.mean((1, 2)), {"cuda_moments": 1}),
        (True, lambda y: y.mean((1, 2)), {"cuda_moments": 1}),
        (False, lambda y: (y.mean((1, 2)), y), harness.FUSED),
    ],
    ids=["uneven", "evened", "pad", "even", "kept", "add uneven", "mean", "add mean", "mean kept"],
)
def test_xla_normalises_where_it_pads_or_sums_the_result(host_kernels, residual, reader, expected):
    def function(x, shortcut):
        y, _ = bn.batch_norm_training(x)
        return reader(jax.nn.relu(y + shortcut if residual else y))

    args = normal(0, (2, 6, 6, 8)), normal(1, (2, 6, 6, 8))
    outcome = harness.run(with_gradients(bn.fuse(function)), *args)
    assert outcome.launches == expected
    assert_same(outcome.result, jax.jit(with_gradients(function))(*args), 1e-4)


@pytest.mark.parametrize("activation", [relu, silu])
@pytest.mark.parametrize("transform", ["hessian", "vmap", "shard_map", "sharded"])
def test_a_block_before_a_mean_composes(host_kernels, transform, activation):
    def pooled(x, shortcut, **options):
        return activation(norm(x, **options) + shortcut).mean(1)

    def gradient(function):
        return jax.grad(lambda *args: jnp.sum(function(*args) ** 2), (0, 1))

    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=host_kernels)

    def run(prepare):
        if transform == "hessian":
            return jax.jit(with_gradients(gradient(prepare(pooled))))(X, R)
        if transform == "vmap":
            return jax.jit(jax.vmap(gradient(prepare(pooled))))(np.stack([X, R]), np.stack([R, X]))
        if transform == "sharded":
            args = jax.device_put((X, R), NamedSharding(mesh, P("data")))
            return jax.jit(gradient(prepare(pooled)))(*args)
        local = prepare(functools.partial(pooled, axis_name="data"))
        mapped = jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
        return jax.jit(with_gradients(gradient(mapped)))(X, R)

    assert [call.surroundings.reader for call in traced_calls(bn.fuse(pooled), X, R)] == ["sum"]
    assert_same(run(bn.fuse), run(lambda function: function), 2e-4)
