"""Norms whose mask multiplies, as speech models write them, and one that an ensemble shares."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import schemes
from tests.support.comparison import BF16, assert_same, compare_fused
from tests.support.layer_cases import normal
from tests.support.stock_norms import weighted_moments

X, PARAMETERS = 2 + normal(0, (8, 40, 16)), (normal(1, 16), normal(2, 16))
PADDING = np.float32(np.arange(40) >= np.arange(3, 40, 5)[:, None])
GIVEN = {"cuda_normalise": 1, "cuda_gradient_sums": 1}


def block(x, parameters, axis_name=None, padding=None):
    padding = jnp.where(x[..., 0] > 2.5, 1.0, 0.0) if padding is None else padding
    keep, (scale, bias), wide = 1.0 - padding[..., None], parameters, x.astype(jnp.float32)
    mean, var = weighted_moments(wide, keep, axis_name)
    y = ((wide - mean) * ((1 + scale) / jnp.sqrt(var + 1e-3)) + bias) * keep
    return jax.nn.silu(y).astype(x.dtype)


@pytest.mark.parametrize(
    ("x", "padding"),
    [
        (X, PADDING),
        (X.astype(BF16), PADDING),
        (X, np.abs(normal(3, PADDING.shape)) / 2),
        (X, np.ones_like(PADDING)),
        (X, 1 - 1e-3 * (1 - PADDING)),
    ],
    ids=["padded", "bfloat16", "any weights", "all padding", "count below its clamp"],
)
def test_it_is_taken_with_what_follows(kernels, x, padding):
    (call,) = bn.report(bn.fuse(block), x, PARAMETERS, None, padding).calls
    assert call.absorbed[:2] == ("scale", "silu") and call.runs_on_kernels
    assert "XLA computes its weighted statistics" in call.notes
    assert compare_fused(block, x, PARAMETERS, None, padding).launches == GIVEN


def test_a_nan_in_the_padding_spreads_as_it_did(kernels):
    x = X.copy()
    x[0, -1, 3] = np.nan
    fused, plain = (
        np.isnan(jax.jit(f)(x, PARAMETERS, None, PADDING)) for f in (bn.fuse(block), block)
    )
    assert plain[..., 3].all() and np.array_equal(fused, plain)


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme_stays_on_the_kernels(host_kernels, scheme):
    outcome = schemes.run(scheme, block, X, PARAMETERS, bn.fuse)
    assert outcome.launches == GIVEN
    assert_same(outcome.result, schemes.run(scheme, block, X, PARAMETERS).result)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_norm_on_an_input_that_critics_share_is_reported(frozen):
    class Critic(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(frozen)(nn.relu(nn.Dense(8)(nn.BatchNorm(frozen, name="first")(x))))

    axes = {"params": 0, "batch_stats": 0}
    model = nn.vmap(Critic, axes, {"params": True}, in_axes=None, axis_size=2)()
    variables = model.init(jax.random.key(0), X[0])
    calls = bn.fuse(model).report(variables, X[0], mutable=True).calls
    (first,) = (call for call in calls if call.name.endswith("first"))
    assert len(calls) == 2 and "share its input" in first.reason
    assert_same(*(m.apply(variables, X[0], mutable=True) for m in (bn.fuse(model), model)))
