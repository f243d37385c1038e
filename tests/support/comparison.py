"""Every way in which the tests compare results: with the float64 oracle, or with plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.layer_cases import normal

BF16 = jnp.bfloat16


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


def distance(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected)


def assert_matches(actual, oracle, tolerance, sizes=None):
    """Each named array is within `tolerance(name)` of the oracle's, in the L2 norm.

    `sizes` holds what an error is relative to, for results whose terms cancel.
    """
    assert actual
    for name, array in actual.items():
        size = (sizes or {}).get(name, np.linalg.norm(oracle[name]))
        assert distance(array, oracle[name]) <= tolerance(name) * size, name


def assert_close(actual, expected, tolerance=2e-5):
    """Each leaf is within `tolerance` of the largest magnitude in its expected counterpart."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for index, (got, wanted) in enumerate(pairs):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert got.shape == wanted.shape, f"leaf {index}"
        limit = tolerance * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(got, wanted, 0, limit, equal_nan=False, err_msg=f"leaf {index}")


def assert_same(actual, expected, tolerance=2e-5):
    """Values are close, and types are equal."""
    actual, expected = (jax.tree.leaves(jax.device_get(tree)) for tree in (actual, expected))
    assert [leaf.dtype for leaf in actual] == [leaf.dtype for leaf in expected]
    for part in np.real, np.imag:
        assert_close(*([part(x) for x in xs] for xs in (actual, expected)), tolerance)


def assert_as_accurate(fused, unfused, exact):
    """Within twice the unfused error, or one rounding, of the result in float32."""
    leaves = (jax.tree.leaves(jax.device_get(tree)) for tree in (fused, unfused, exact))
    for index, (got, plain, wanted) in enumerate(zip(*leaves, strict=True)):
        assert (got.shape, got.dtype) == (plain.shape, plain.dtype)
        allowed = 2 * distance(plain, wanted) + 2**-8 * np.linalg.norm(wanted)
        assert distance(got, wanted) <= allowed, f"leaf {index}"


def assert_within_twice_the_error(draw, rounding):
    """`draw(seed)` gives our results, the unfused ones, and those in float64.

    Where terms cancel or a value lies on a kink, one rounding decides the error of a whole array.
    So errors are added up over draws, as long as any is above twice the other, plus `rounding`.
    """
    squares = 0
    for seed in range(16):
        *both, exact = map(jax.tree.leaves_with_path, jax.device_get(draw(seed)))
        errors = [
            [distance(a, b) for (_, a), (_, b) in zip(each, exact, strict=True)] for each in both
        ]
        squares += np.square([*errors, [np.linalg.norm(leaf) for _, leaf in exact]])
        ours, theirs, sizes = np.sqrt(squares)
        if (is_within := ours <= 2 * theirs + rounding * sizes).all():
            return
    i = np.argmin(is_within)
    raise AssertionError(f"{jax.tree_util.keystr(exact[i][0])}: {ours[i]}, against {theirs[i]}")


def widened(tree):
    return jax.tree.map(lambda a: a.astype(np.float32) if a.dtype == BF16 else a, tree)


def compare(ours, original, *args, tolerance=2e-5, placed=None, **jit_options):
    """The run of `ours`, once it agrees with the original. It alone gets the `placed` arguments.

    With bfloat16 among the arguments, the original's own error sets the tolerance.
    """
    outcome = harness.run(ours, *(placed or args), **jit_options)
    original = jax.jit(original)
    if any(leaf.dtype == BF16 for leaf in jax.tree.leaves(args)):
        with jax.default_matmul_precision("highest"):
            exact = original(*widened(args))
        assert_as_accurate(outcome.result, original(*args), exact)
    else:
        assert_same(outcome.result, original(*args), tolerance)
    return outcome


def compare_fused(function, *args, transform=with_gradients, tolerance=2e-5):
    """The same for a function under `fuse` and without."""
    return compare(transform(bn.fuse(function)), transform(function), *args, tolerance=tolerance)
