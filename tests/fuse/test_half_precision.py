"""Float16 gradients that are finite without `fuse` are finite with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import with_gradients
from tests.support.layer_cases import normal

SHAPE = (7, 61, 59, 64) if harness.has_gpu() else (3, 13, 11, 16)


def stock(z):
    layer = nn.BatchNorm(False, dtype=z.dtype, use_scale=False, use_bias=False)
    stats = dict.fromkeys(("mean", "var"), jnp.zeros(z.shape[-1]))
    return layer.apply({"batch_stats": stats}, z, mutable="batch_stats")[0]


def assert_as_finite(function, *args, boost=1):
    def boosted(*args):
        return boost * function(*args)

    outcome = harness.run(with_gradients(bn.fuse(boosted)), *args)
    plain = jax.jit(with_gradients(boosted))(*args)
    for ours, theirs in zip(*map(jax.tree.leaves, (outcome.result, plain)), strict=True):
        assert np.isfinite(ours)[np.isfinite(theirs)].all()
    return outcome


@pytest.mark.parametrize("size", [0, 1e-3])
@pytest.mark.parametrize("kind", ["dense", "convolution"])
def test_a_merged_layer_with_dead_filters(kernels, any_layer_pays, size, kind):
    x = np.maximum(normal(0, SHAPE), 0).astype(np.float16)
    weights = normal(1, (SHAPE[-1], 4 * SHAPE[-1])) / 8
    weights[:, ::5] *= size

    def function(x, weights):
        weights, layouts = weights.astype(x.dtype), ("NHWC", "HWIO", "NHWC")
        if kind == "dense":
            return stock(x @ weights)
        geometry = (1, 1), "VALID", None, None, layouts
        return stock(jax.lax.conv_general_dilated(x, weights[None, None], *geometry))

    outcome = assert_as_finite(function, x, weights, boost=1 if harness.has_gpu() else 8)
    assert outcome.launches == harness.LINEAR
    dweights = outcome.result[1][1]
    assert np.isfinite(dweights).all() and (size or np.abs(dweights).max() > 65504)


@pytest.mark.parametrize("mean", [200, -200])
@pytest.mark.parametrize("after", [lambda y: y, nn.relu], ids=["bare", "relu"])
def test_silu_before_the_norm_at_a_large_mean(all_backends, mean, after):
    x = (mean + normal(0, SHAPE)).astype(np.float16)
    assert_as_finite(lambda x: after(stock(nn.silu(x))), x)
