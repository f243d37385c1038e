"""A maximum over whole axes moves ahead of the norm, so that y is never stored."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import cpu_compiler, harness, schemes
from tests.support.comparison import (
    BF16,
    assert_as_accurate,
    assert_close,
    assert_same,
    with_gradients,
)
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

pytestmark = pytest.mark.usefixtures("all_backends")

X = normal(0, (8, 4, 16, 8))
# A cloud that is padded with copies of its points has ties.
X[:, :, 10:] = X[:, :, :6]
PARAMETERS = {"scale": normal(1, 8) * (np.arange(8) > 1), "bias": normal(2, 8) + 0.5}


def cloud(x, parameters, axis_name=None, activation=nn.relu, pool=lambda y: y.max(2)):
    stats = {"mean": jnp.zeros(x.shape[-1]), "var": jnp.ones(x.shape[-1])}
    norm = nn.BatchNorm(False, axis_name=axis_name, dtype=x.dtype)
    y, _ = norm.apply({"params": parameters, "batch_stats": stats}, x, mutable="batch_stats")
    return pool(activation(y))


def on_the_host(run):
    with jax.default_device(jax.devices("cpu")[0]), cpu_compiler.one_operation_at_a_time():
        return jax.device_get(run())


def check(function, transform=with_gradients, tolerance=2e-5):
    outcome = harness.run(transform(bn.fuse(function)), X, PARAMETERS)
    wanted = on_the_host(lambda: harness.run(transform(function), X, PARAMETERS).result)
    assert_same(outcome.result, wanted, tolerance)
    return outcome


def absorbed(function, **options):
    (call,) = bn.fuse(function, **options).report(jnp.asarray(X), PARAMETERS).calls
    return call.absorbed


@pytest.mark.parametrize(
    ("activation", "pool"),
    [
        (nn.relu, lambda y: y.max(2)),
        (lambda y: y, lambda y: y.max((1, 2), keepdims=True)),
        (nn.leaky_relu, lambda y: y.transpose(3, 2, 0, 1).max(1)),
        (nn.relu6, lambda y: y.max((0, 1, 2))),
    ],
)
def test_tied_points_share_the_gradient_at_any_sign_of_the_scale(activation, pool):
    function = functools.partial(cloud, activation=activation, pool=pool)
    assert absorbed(function)[-1] == "maximum"
    assert "maximum" not in absorbed(function, disable="maximum")
    assert check(function).launches == {"cuda_moments": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"activation": nn.silu},
        {"activation": functools.partial(nn.leaky_relu, negative_slope=-0.5)},
        {"pool": lambda y: y.max(3)},
        {"pool": lambda y: y.min(2)},
        {"pool": lambda y: y.max(1)},
        {"pool": lambda y: y.reshape(8, 2, 32, 8).max(2)},
        {"pool": lambda y: y.max(2, keepdims=True) + y},
    ],
)
def test_near_misses(options):
    function = functools.partial(cloud, **options)
    assert "maximum" not in absorbed(function)
    check(function)


def test_bfloat16():
    def plain(x):
        return on_the_host(lambda: harness.run(with_gradients(cloud), x, PARAMETERS).result)

    x = X.astype(BF16)
    outcome = harness.run(with_gradients(bn.fuse(cloud)), x, PARAMETERS)
    assert outcome.launches == {"cuda_moments": 1}
    assert_as_accurate(outcome.result, plain(x), plain(x.astype(np.float32)))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_channel(bad):
    x, function = X.copy(), functools.partial(cloud, activation=lambda y: y)
    x[1, 2, 3, 4] = bad
    found, wanted = (jax.jit(f)(x, PARAMETERS) for f in (bn.fuse(function), function))
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(wanted))


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_under_every_scheme(host_kernels, scheme):
    ours = schemes.run(scheme, cloud, X, PARAMETERS, bn.fuse)
    wanted = on_the_host(lambda: schemes.run(scheme, cloud, X, PARAMETERS).result)
    assert_close(ours.result, wanted, 1e-4)
    # For gradients of each example, the maximum runs apart.
    assert ours.launches == (harness.SPLIT if scheme == "examples shared" else {"cuda_moments": 1})
    assert all(kind == "all-reduce" for kind, _ in ours.collectives)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_other_transformations(name):
    check(cloud, transform=TRANSFORMATIONS[name], tolerance=1e-4)


@pytest.mark.extension
def test_on_a_gpu_only_the_gradient_has_the_size_of_a_large_x():
    """For a small one, XLA also chooses to store which elements win."""
    x = jax.ShapeDtypeStruct((64, 1, 2048, 256), "float32")
    step = jax.value_and_grad(lambda *args: bn.fuse(cloud)(*args).sum(), (0, 1))
    assert Program(step, x, dict.fromkeys(PARAMETERS, normal(0, 256))).others(x.size) == {
        "fusion": 1
    }
