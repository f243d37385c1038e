"""`fuse` lets XLA update the running statistics of many norms in one launch."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import jax_cudnn_bn as bn
from jax_cudnn_bn.linen import BatchNorm
from tests.support import schemes
from tests.support.comparison import assert_same
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal

DEPTH = 6
X = normal(0, (8, 40, 16))
either_layer = pytest.mark.parametrize("norm", [nn.BatchNorm, BatchNorm], ids=["stock", "ours"])


def stack(norm):
    """The `apply` of some norms and activations, and its variables."""
    model = nn.Sequential([layer for _ in range(DEPTH) for layer in (norm(False), nn.silu)])
    variables = jax.jit(model.init)(jax.random.key(0), X)
    return functools.partial(model.apply, mutable="batch_stats"), variables


@pytest.mark.extension
@either_layer
def test_one_launch_updates_them_all_in_place(norm):
    apply, variables = stack(norm)

    def other_launches(**options):
        def step(stats, params, x):
            return bn.fuse(apply, **options)({"params": params, "batch_stats": stats}, x)

        program = Program(step, variables["batch_stats"], variables["params"], X, donate_argnums=0)
        return sum(program.others(1).values())

    assert other_launches() <= 2  # The other makes the ones.
    assert other_launches(disable="updates") >= DEPTH


@either_layer
def test_the_statistics_are_the_same_to_the_bit(kernels, norm):
    apply, variables = stack(norm)
    x = X.copy()
    x[0, 0, 3] = np.nan
    merged, apart = (bn.fuse(apply, disable=names)(variables, x) for names in ((), "updates"))
    jax.tree.map(np.testing.assert_array_equal, merged, apart)


def with_statistics(x, scale, axis_name=None):
    for _ in range(2):
        y, batch = bn.batch_norm_training(x, scale, axis_name=axis_name)
        x = jnp.sin(y) + batch.mean * batch.var
    return x


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme_is_right(host_kernels, scheme):
    scale = normal(1, 16)
    assert "optimization_barrier" in str(jax.make_jaxpr(bn.fuse(with_statistics))(X, scale))
    fused, plain = (schemes.run(scheme, with_statistics, X, scale, *f) for f in ([bn.fuse], []))
    assert_same(fused.result, plain.result, 2e-5)
    assert len(fused.collectives) <= len(plain.collectives)


def test_taylor_series():
    def function(x):
        for _ in range(2):
            mean = x.mean(0)
            var = (x * x).mean(0) - mean * mean
            x = jnp.sin((x - mean) * jax.lax.rsqrt(var + 0.1)) + mean * var
        return x

    assert "optimization_barrier" in str(jax.make_jaxpr(bn.fuse(function))(X[0]))
    curve = (X[0],), ((X[1], X[2]),)
    assert_same(jet.jet(bn.fuse(function), *curve), jet.jet(function, *curve), 1e-4)
