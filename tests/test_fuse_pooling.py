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
from tests import harness
from tests.fuse_cases import absorbed
from tests.layer_cases import assert_same, normal, strict_promotion, with_gradients

X = normal(0, (4, 7, 8, 4))
# The sign of a scale decides which element wins. At zero all tie, and the first wins.
SCALE = np.array([2.5, -1.5, 0.0, 0.7], np.float32)
BIAS = np.array([2.0, 0.3, 0.5, -0.4], np.float32)
ARGUMENTS = X, SCALE, BIAS
EDGES = (0, 0), (1, 0), (0, 1), (0, 0)


def stem(x, scale, bias, activation=relu, pool=((3, 3), (2, 2), "SAME"), **options):
    y, batch = bn.batch_norm_training(x, scale, bias, **options)
    return nn.max_pool(activation(y), *pool), batch.mean, batch.var


def check(function, expected, *args, transform=with_gradients):
    args = args or ARGUMENTS
    assert absorbed(function, *args) == [expected]
    with strict_promotion():
        actual = jax.jit(transform(bn.fuse(function)))(*args)
    assert_same(actual, jax.jit(transform(function))(*args), 1e-4)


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
def test_window_shapes(pool):
    check(functools.partial(stem, pool=pool), "relu + max pool")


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


def test_a_nan_stays_in_its_channel():
    x = X.copy()
    x[0, 0, 0, 1] = np.nan
    y = np.asarray(jax.jit(bn.fuse(stem))(x, SCALE, BIAS)[0])
    assert np.isnan(y[..., 1]).all() and np.isfinite(y[..., [0, 2, 3]]).all()


def example(x, scale, bias):
    y, _ = bn.batch_norm_training(x, scale, bias, axis=0, axis_name="batch")
    return eqx.nn.MaxPool2d(3, 2, 1)(relu(y))


def test_channels_first_under_a_named_vmap():
    mapped = functools.partial(jax.vmap, in_axes=(0, None, None), axis_name="batch")
    args = X.transpose(0, 3, 1, 2), SCALE, BIAS
    check(mapped(example), "relu + max pool", *args)
    for wrap in lambda f: with_gradients(mapped(f)), lambda f: mapped(with_gradients(f)):
        assert_same(*(jax.jit(wrap(f))(*args) for f in (bn.fuse(example), example)), 1e-4)


def test_an_ensemble():
    members = [np.stack([array, -array[::-1]]) for array in ARGUMENTS]
    check(jax.vmap(stem), "relu + max pool", *members)


def test_second_derivatives():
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


def test_backward_has_no_scatter_and_the_moments_kernel_runs():
    text = harness.lowered_for_cuda(with_gradients(bn.fuse(stem)), *ARGUMENTS)
    assert "scatter" not in text
    assert harness.launches(text) == {"cuda_moments": 1}


def test_backward_keeps_no_tensor_but_x():
    _, pullback = jax.vjp(lambda *args: bn.fuse(stem)(*args)[0], *ARGUMENTS)
    kept = [leaf.shape for leaf in jax.tree.leaves(pullback) if leaf.size > SCALE.size]
    assert kept and set(kept) == {X.shape}
