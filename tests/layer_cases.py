"""Inputs and comparisons that the tests of the three frameworks' layers share."""

import contextlib
import inspect

import jax
import numpy as np

from tests import harness


def normal(seed, shape, dtype=np.float32):
    """Neither centred nor of unit variance, which would hide mistakes."""
    return (1.7 * np.random.default_rng(seed).standard_normal(shape) + 0.4).astype(dtype)


def perturbed(tree):
    """The tree with positive random values in place of its floating-point leaves."""
    rng = np.random.default_rng(0)

    def replace(leaf):
        if not jax.dtypes.issubdtype(getattr(leaf, "dtype", np.int32), np.inexact):
            return leaf
        return jax.numpy.asarray(rng.uniform(0.5, 2, leaf.shape), leaf.dtype)

    return jax.tree.map(replace, tree)


def with_gradients(function):
    """Extends a function's result by its arguments' gradients, for random cotangents."""

    def extended(*args):
        result, pullback = jax.vjp(function, *args)
        cotangents = jax.tree.map(_cotangent, result)
        gradients = jax.tree.leaves(pullback(cotangents))
        return result, [leaf for leaf in gradients if leaf.dtype != jax.dtypes.float0]

    return extended


def _cotangent(value):
    if not jax.dtypes.issubdtype(value.dtype, np.inexact):
        return np.zeros(value.shape, jax.dtypes.float0)
    return normal(value.size, value.shape, value.dtype)


def assert_same(actual, expected, tolerance=2e-5):
    """Values are close, and types are equal."""
    actual, expected = (jax.tree.leaves(jax.device_get(tree)) for tree in (actual, expected))
    assert [leaf.dtype for leaf in actual] == [leaf.dtype for leaf in expected]
    for part in np.real, np.imag:
        harness.assert_close(*([part(x) for x in xs] for xs in (actual, expected)), tolerance)


def assert_extends(ours, original):
    """The original's parameters come first, with the same names, kinds and defaults."""
    ours, original = (inspect.signature(f).parameters.values() for f in (ours, original))
    described = [(p.name, p.kind, p.default) for p in original]
    assert [(p.name, p.kind, p.default) for p in ours][: len(described)] == described


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
