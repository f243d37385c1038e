"""Judges a fused bfloat16 function by the error of the unfused one."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_bn as bn
from tests import harness
from tests.layer_cases import with_gradients

BF16 = jnp.bfloat16


def assert_as_accurate(fused, unfused, exact):
    """Within twice the unfused error, or one rounding, of the result in float32."""
    leaves = (jax.tree.leaves(jax.device_get(tree)) for tree in (fused, unfused, exact))
    for index, (got, plain, wanted) in enumerate(zip(*leaves, strict=True)):
        assert (got.shape, got.dtype) == (plain.shape, plain.dtype)
        error, allowed = (np.linalg.norm(a.astype(np.float64) - wanted) for a in (got, plain))
        assert error <= 2 * allowed + 2**-8 * np.linalg.norm(wanted), f"leaf {index}"


def widened(tree):
    return jax.tree.map(lambda a: a.astype(np.float32) if a.dtype == BF16 else a, tree)


def check(function, *args, transform=with_gradients):
    """Returns the launches of the fused program."""
    outcome = harness.run(transform(bn.fuse(function)), *args)
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(transform(function))(*widened(args))
    assert_as_accurate(outcome.result, jax.jit(transform(function))(*args), exact)
    return outcome.launches
