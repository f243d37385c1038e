"""Whatever works under one of JAX's strict modes or upgrade flags works there under `fuse`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import BF16, assert_same, compare_fused, with_gradients
from tests.support.fuse_cases import absorbed, norm
from tests.support.layer_cases import normal, strict_promotion

X = normal(0, (4, 8, 8, 3))
MASK = normal(1, (4, 8, 8, 1)) > 0
UPGRADES = [f"jax_{name}3" for name in ("remat", "custom_jvp", "custom_vjp", "scan")]


class Net(nn.Module):
    frozen: bool = False
    masked: bool = False

    @nn.compact
    def __call__(self, x):
        convolution = functools.partial(nn.Conv, dtype=x.dtype)
        layer = functools.partial(nn.BatchNorm, self.frozen, dtype=x.dtype)
        h = nn.relu(layer()(convolution(8, (3, 3))(x), mask=MASK if self.masked else None))
        h = nn.silu(layer()(convolution(16, (1, 1))(h)))
        h = nn.relu(h + layer()(nn.elu(convolution(16, (3, 3))(h))))
        return nn.max_pool(nn.relu(layer()(h)), (3, 3), (2, 2), "SAME")


def applied(dtype=np.float32, **options):
    """A function of x, and its argument."""
    net = Net(**options)
    variables = jax.jit(net.init)(jax.random.key(0), X)
    return lambda x: net.apply(variables, x, mutable="batch_stats"), X.astype(dtype)


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"masked": True}], ids=str)
def test_bfloat16_under_strict_promotion(all_backends, any_layer_pays, options):
    function, x = applied(BF16, **options)
    wanted = harness.lowered_for_cuda(with_gradients(bn.fuse(function)), x)
    with strict_promotion():
        # Flax's own layer needs the standard rules.
        lenient = bn.fuse(jax.numpy_dtype_promotion("standard")(lambda x: function(x)))
        assert harness.lowered_for_cuda(with_gradients(lenient), x) == wanted
        compare_fused(lambda x: nn.relu(x + norm(x)), normal(0, (4, 3, 8), BF16))


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_mask_under_debug_nans(outer):
    layer = nn.BatchNorm(False)
    variables = layer.init(jax.random.key(0), X)

    def function(x):
        return nn.relu(layer.apply(variables, x, mask=MASK, mutable="batch_stats")[0])

    with jax.debug_nans(True):
        assert_same(*(outer(with_gradients(f))(X) for f in (bn.fuse(function), function)), 1e-4)


@pytest.fixture(params=[name for name in UPGRADES if name in jax.config.values])
def upgraded(request):
    before = jax.config.values[request.param]
    jax.config.update(request.param, True)
    jax.clear_caches()
    yield
    jax.config.update(request.param, before)
    jax.clear_caches()


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"masked": True}], ids=str)
def test_a_model_under_an_upgrade_flag(upgraded, all_backends, any_layer_pays, options):
    function, x = applied(**options)
    with jax.default_matmul_precision("highest"):
        assert absorbed(function, x)[:2] == ["relu", "silu"]
        compare_fused(function, x, tolerance=1e-4)


class Others(nn.Module):
    """A group norm, a dense block and a maximum."""

    @nn.compact
    def __call__(self, x):
        x = nn.silu(nn.GroupNorm(2)(nn.Dense(8)(x)))
        for _ in range(2):
            x = jnp.concatenate([x, nn.Dense(8, False)(nn.relu(nn.BatchNorm(False)(x)))], -1)
        return nn.BatchNorm(False)(jnp.sin(x))


def test_other_patterns_under_an_upgrade_flag(
    upgraded, all_backends, exact_products, any_layer_pays
):
    variables = jax.jit(Others().init)(jax.random.key(0), X)

    def function(x):
        return Others().apply(variables, x, mutable="batch_stats")[0].max((1, 2))

    assert absorbed(function, jnp.asarray(X)) == ["silu", "relu", "relu", "maximum"]
    outcome = harness.run(with_gradients(bn.fuse(function)), X)
    # Outside `jit`, y is stored, and so has an element that equals its maximum.
    assert_same(outcome.result, with_gradients(function)(jnp.asarray(X)), 1e-4)
    assert {"cuda_group_backward", "cuda_pieces_backward"} <= set(outcome.launches)


def test_checkpoints_and_loops_under_an_upgrade_flag(upgraded, split_backend):
    def block(x, _):
        y, batch = bn.batch_norm_training(x, mask=MASK)
        return nn.relu(x + y) * jnp.cos(batch.var), batch.mean

    def function(x):
        return jax.lax.scan(jax.checkpoint(block), x, length=2)

    assert absorbed(function, X) == ["add + relu"]
    # JAX cannot yet differentiate its newer loop.
    transform = (lambda f: f) if jax.config.values.get("jax_scan3") else with_gradients
    outcome = compare_fused(function, X, transform=transform, tolerance=1e-4)
    assert outcome.backends == {split_backend}
