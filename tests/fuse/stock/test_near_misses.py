"""Arithmetic that is almost a statistic keeps its own meaning."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.comparison import compare_fused
from tests.support.layer_cases import normal

pytestmark = pytest.mark.filterwarnings("ignore:fuse (found no|left every)")

MASK = normal(1, (6, 5, 1)) > 0


def with_flat_channels(deviation):
    x = normal(0, (6, 5, 8))
    x[..., :2] *= deviation
    return x


@pytest.mark.parametrize("deviation", [0, 1e-4])
@pytest.mark.parametrize("epsilon", [1e-7, 1e-12])
def test_a_masked_norm_keeps_a_small_epsilon(deviation, epsilon):
    x, layer = with_flat_channels(deviation), nn.BatchNorm(False, epsilon=epsilon)
    variables = layer.init(jax.random.key(0), x)
    compare_fused(lambda x: layer.apply(variables, x, mask=MASK, mutable="batch_stats"), x)


@pytest.mark.parametrize("deviation", [0, 1e-4])
@pytest.mark.parametrize("term", [1e-7, 1e-30])
def test_a_flow_layer_keeps_the_term_in_its_logarithm(deviation, term):
    def flow(x):
        mean, var = x.mean((0, 1)), x.var((0, 1))
        return (x - mean) / jnp.sqrt(var + 1e-5), jnp.log(var + term), mean + term

    outcome = compare_fused(flow, with_flat_channels(deviation), transform=lambda f: f)
    assert np.all(outcome.result[2] != 0)


@pytest.mark.parametrize(
    "product",
    [
        lambda u: (u * u.swapaxes(0, 1)).mean((0, 1)),
        lambda u: (u * u.swapaxes(0, 1)).reshape(-1, 8).mean(0),
        lambda u: (u.reshape(-1, 8) * u.swapaxes(0, 1).reshape(-1, 8)).mean(0),
        lambda u: (u.reshape(4, 9, 8) * u.reshape(9, 4, 8).swapaxes(0, 1)).mean((0, 1)),
        lambda u: (u * u[::-1]).mean((0, 1)),
    ],
)
def test_a_product_of_two_elements_is_no_square(product):
    def function(x):
        u = x - x.mean((0, 1))
        return u * jax.lax.rsqrt(product(u) + 10)

    compare_fused(function, normal(0, (6, 6, 8)))
