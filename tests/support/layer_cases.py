"""Inputs and checks that the tests of the three frameworks' layers share."""

import contextlib
import inspect

import jax
import numpy as np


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


def assert_extends(ours, original):
    """The original's parameters come first, with the same names, kinds and defaults."""
    ours, original = (inspect.signature(f).parameters.values() for f in (ours, original))
    described = [(p.name, p.kind, p.default) for p in original]
    assert [(p.name, p.kind, p.default) for p in ours][: len(described)] == described


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
