"""The kernels get channels-first data in the order in which XLA holds it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import compare_fused
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal

CHANNELS = 32


def stock(x):
    return jax.nn.standardize(x, (0, *range(2, x.ndim)))


def ours(x):
    return bn.batch_norm_training(x, axis=1)[0]


def groups(x):
    return jax.vmap(eqx.nn.GroupNorm(4, CHANNELS))(x)


def between_convolutions(norm):
    def model(x, weights):
        def convolved(x):
            return lax.conv(x, weights, (1,) * (x.ndim - 2), "SAME")

        return convolved(jax.nn.silu(norm(convolved(x))))

    return model


def operands(*spatial):
    return normal(0, (8, CHANNELS, *spatial)), normal(1, (CHANNELS, CHANNELS, *[3] * len(spatial)))


def tensors_written_by_xla(function, *args):
    step = jax.grad(lambda *args: (function(*args) ** 2).sum(), range(len(args)))
    program = Program(step, *args)
    assert sum(program.launches.values()) == 2
    return program.others(args[0].size).get("fusion", 0)


@pytest.mark.parametrize("norm", [stock, ours, groups])
def test_results_stay_the_same_between_convolutions(
    all_backends, exact_products, any_layer_pays, norm
):
    outcome = compare_fused(between_convolutions(norm), *operands(10), tolerance=1e-4)
    assert outcome.launches == (harness.GROUP if norm is groups else harness.FUSED)


@pytest.mark.extension
@pytest.mark.parametrize("norm", [stock, ours, groups])
@pytest.mark.parametrize("spatial", [(1024,), (32, 32)])
def test_between_convolutions_only_the_models_ends_are_transposed(norm, spatial):
    # x on its way in, its gradient on its way out, and the loss's cotangent.
    assert tensors_written_by_xla(bn.fuse(between_convolutions(norm)), *operands(*spatial)) <= 3


@pytest.mark.extension
def test_without_convolutions_nothing_is_transposed():
    function, x = bn.fuse(lambda x: jax.nn.silu(stock(x))), jnp.asarray(operands(32, 32)[0])
    assert tensors_written_by_xla(function, x) == 1  # The loss's cotangent.
    with bn.config.override(kernel_layout="NHWC"):
        assert tensors_written_by_xla(function, x) > 1
