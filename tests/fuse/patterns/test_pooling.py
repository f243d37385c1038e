"""Batch norm, ReLU and max pool as one pattern."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import relu, relu6, silu
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from jax_cudnn_bn._ops.operands import only
from tests.support import harness, schemes
from tests.support.comparison import assert_same, compare_fused, with_gradients
from tests.support.fuse_cases import absorbed
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal, strict_promotion
from tests.support.transformations import TRANSFORMATIONS

X = normal(0, (4, 7, 8, 8))
# The sign of a scale decides which element wins. At zero all tie, and the first wins.
SCALE = np.array([2.5, -1.5, 0.0, 0.7] * 2, np.float32)
BIAS = np.array([2.0, 0.3, 0.5, -0.4] * 2, np.float32)
ARGUMENTS = X, SCALE, BIAS
EDGES = (0, 0), (1, 0), (0, 1), (0, 0)


def stem(x, scale, bias, activation=relu, pool=((3, 3), (2, 2), "SAME"), **options):
    y, batch = bn.batch_norm_training(x, scale, bias, **options)
    return nn.max_pool(activation(y), *pool), batch.mean, batch.var


@pytest.fixture(params=["formula", "kernels"])
def launches(request):
    """The custom calls of a pool that suits the kernels, with and without them."""
    if request.param == "kernels":
        request.getfixturevalue("all_backends")
        yield harness.POOLED
    else:
        with bn.config.override(implementation="xla"):
            yield {}


def check(function, expected, *args, transform=with_gradients):
    args = args or ARGUMENTS
    assert absorbed(function, *args) == [expected]
    with strict_promotion():
        return compare_fused(function, *args, transform=transform, tolerance=1e-4).launches


@pytest.mark.parametrize(
    "pool",
    [
        ((3, 3), (2, 2), "SAME"),
        ((3, 3), (2, 2), ((1, 1), (2, 2))),
        ((2, 2), (2, 2), "VALID"),
        ((3, 2), (1, 3), "VALID"),
        ((4,), (3,), "SAME"),
    ],
    ids=str,
)
def test_window_shapes(launches, pool):
    function = functools.partial(stem, pool=pool)
    (call,) = bn.fuse(function).report(*ARGUMENTS).calls
    assert call.runs_on_kernels == bool(launches and pool[1] == (2, 2))
    expected = launches if call.runs_on_kernels else only(launches, "cuda_moments")
    assert check(function, "relu + max pool") == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"activation": relu6}, "relu6 + max pool"),
        ({"activation": lambda y: y}, "max pool"),
        ({"activation": silu}, "silu"),
        ({"activation": lambda y: relu(y + X)}, "add + relu"),
        ({"activation": lambda y: relu(y).swapaxes(2, 3)}, "relu"),
        ({"mask": X[..., :1] > 0}, "relu"),
        ({"activation": lambda y: jnp.pad(relu(y), EDGES)}, "relu + max pool"),
        ({"activation": lambda y: jnp.pad(y, EDGES)}, ""),
    ],
    ids=["relu6", "bare", "not monotone", "residual", "across channels", "mask", "pad", "bare pad"],
)
def test_pools_first_only_where_that_is_the_same(options, expected):
    check(functools.partial(stem, **options), expected)


@pytest.mark.parametrize("setting", [{"implementation": "cudnn"}, {"mode": "spatial"}], ids=str)
def test_settings_that_need_the_whole_call(setting):
    with bn.config.override(**setting):
        assert absorbed(lambda *args: stem(*args), *ARGUMENTS) == ["relu"]


def test_a_nan_stays_in_its_channel(launches):
    x = X.copy()
    x[0, 0, 0, 1] = np.nan
    y = np.asarray(jax.jit(bn.fuse(stem))(x, SCALE, BIAS)[0])
    assert np.isnan(y[..., 1]).all() and np.isfinite(np.delete(y, 1, -1)).all()


def example(x, scale, bias):
    y, _ = bn.batch_norm_training(x, scale, bias, axis=0, axis_name="batch")
    return eqx.nn.MaxPool2d(3, 2, 1)(relu(y))


def test_channels_first_under_a_named_vmap(launches):
    mapped = functools.partial(jax.vmap, in_axes=(0, None, None), axis_name="batch")
    args = X.transpose(0, 3, 1, 2), SCALE, BIAS
    with bn.config.override(kernel_layout="NHWC"):
        assert check(mapped(example), "relu + max pool", *args) == launches
    for wrap in lambda f: with_gradients(mapped(f)), lambda f: mapped(with_gradients(f)):
        assert_same(*(jax.jit(wrap(f))(*args) for f in (bn.fuse(example), example)), 1e-4)


def test_an_ensemble(launches):
    members = [np.stack([array, -array[::-1]]) for array in ARGUMENTS]
    check(jax.vmap(stem), "relu + max pool", *members)


def test_second_derivatives(launches):
    def hessian_vector_product(function):
        gradient = jax.grad(lambda *args: jnp.sum(function(*args)[0] ** 2), (0, 1, 2))
        return with_gradients(gradient)

    expected = jax.jit(hessian_vector_product(lambda *args: stem(*args)))(*ARGUMENTS)
    assert_same(jax.jit(hessian_vector_product(bn.fuse(stem)))(*ARGUMENTS), expected, 2e-4)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(host_kernels, check_vma):
    sharded = jax.shard_map(
        functools.partial(stem, axis_name="data"),
        mesh=jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=host_kernels),
        in_specs=(P("data"), P(), P()),
        out_specs=(P("data"), P(), P()),
        check_vma=check_vma,
    )
    check(sharded, "relu + max pool")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(host_kernels, axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=host_kernels)
    gradient = functools.partial(jax.grad, argnums=(0, 1, 2))

    def loss(*args):
        return jnp.sum(stem(*args)[0] ** 2)

    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("data")))
        assert absorbed(loss, x, SCALE, BIAS) == ["relu + max pool"]
        outcome = harness.run(gradient(bn.fuse(loss)), x, SCALE, BIAS)
    assert all(size < X.size / 4 for _, size in outcome.collectives)
    assert_same(outcome.result, jax.jit(gradient(loss))(*ARGUMENTS), 1e-4)


def pooled(x, parameters, axis_name=None):
    y, mean, var = stem(x, *parameters, axis_name=axis_name)
    return y + (mean * var)[None, None, None]


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme_is_right_and_data_parallel_ones_stay_on_the_kernels(host_kernels, scheme):
    outcome = schemes.run(scheme, pooled, X, (SCALE, BIAS), bn.fuse)
    if scheme == "Auto":
        assert outcome.launches == {"cuda_moments": 1}
    elif scheme in (*schemes.DATA_PARALLEL, "vmap shared"):
        assert outcome.launches == harness.POOLED
    assert all(size < X[0].size for _, size in outcome.collectives)
    assert_same(outcome.result, schemes.run(scheme, pooled, X, (SCALE, BIAS)).result, 1e-4)


def test_sharded_rows_are_not_gathered(host_kernels):
    x = normal(0, (2, 64, 8, 8))
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=host_kernels)
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, P(None, "rows"))
        (call,) = bn.fuse(stem).report(placed, SCALE, BIAS).calls
        outcome = harness.run(with_gradients(bn.fuse(stem)), placed, SCALE, BIAS)
    assert "across the pool's windows" in call.notes[0]
    assert all(size < x.size / 4 for _, size in outcome.collectives)
    assert_same(outcome.result, jax.jit(with_gradients(stem))(x, SCALE, BIAS), 1e-4)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(launches, name):
    check(pooled, "relu + max pool", X, (SCALE, BIAS), transform=TRANSFORMATIONS[name])


def test_examples_may_share_their_statistics_but_not_their_scales(launches):
    shared = functools.partial(stem, axis_name="batch")
    members = [np.stack([array, -array[::-1]]) for array in ARGUMENTS]
    fused, plain = (
        with_gradients(jax.vmap(f, axis_name="batch")) for f in (bn.fuse(shared), shared)
    )
    assert_same(jax.jit(fused)(*members), jax.jit(plain)(*members), 1e-4)


def test_a_second_fuse_takes_in_nothing_behind_the_pool(launches):
    def function(*args):
        y = jax.jit(bn.fuse(functools.partial(stem, activation=lambda y: y)))(*args)[0]
        return silu(y + X[:, :4, :4])

    assert check(function, "max pool") == launches


def test_the_formula_has_no_scatter():
    three_wide = functools.partial(stem, pool=((3, 3), (3, 3), "SAME"))
    assert "scatter" not in harness.lowered_for_cuda(
        with_gradients(bn.fuse(three_wide)), *ARGUMENTS
    )


@pytest.mark.extension
def test_only_the_kernels_write_tensors():
    x, dy = (jax.ShapeDtypeStruct((32, side, side, 64), jnp.bfloat16) for side in (112, 56))

    def step(x, dy):
        y, pullback = jax.vjp(bn.fuse(lambda x: stem(x, None, None)[0]), x)
        return y, pullback(dy)

    program = Program(step, x, dy)
    assert (program.launches, program.others(dy.size)) == (harness.POOLED, {})


def test_backward_keeps_no_tensor_but_x():
    _, pullback = jax.vjp(lambda *args: bn.fuse(stem)(*args)[0], *ARGUMENTS)
    kept = [leaf.shape for leaf in jax.tree.leaves(pullback) if leaf.size > SCALE.size]
    assert kept and set(kept) == {X.shape}
