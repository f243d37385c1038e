"""`fuse` keeps no tensor for backward that XLA would have recomputed."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import assert_same, with_gradients
from tests.support.layer_cases import normal

X = jnp.asarray(normal(0, (4, 6, 6, 24)))
GROWTH, DEPTH = 8, 3


def activated(x):
    """A stock norm, as `fuse` meets it in an unedited model."""
    return nn.relu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5))


def new_features(x):
    return activated(x) @ normal(x.shape[-1], (x.shape[-1], GROWTH))


def chained(x):
    for _ in range(DEPTH):
        x = jnp.concatenate([x, new_features(x)], -1)
    return new_features(x)


def listed(x):
    features = [x]
    for _ in range(DEPTH + 1):
        features.append(new_features(jnp.concatenate(features, -1)))
    return features[-1]


def notes(function, phrase, **options):
    calls = bn.fuse(function, **options).report(X).calls
    return [phrase in " ".join(call.notes) for call in calls]


def kept_channels(function):
    _, pullback = jax.vjp(function, X)
    kept = {id(leaf): leaf.shape for leaf in jax.tree.leaves(pullback)}
    return sum(shape[-1] for shape in kept.values() if shape[:-1] == X.shape[:-1])


@pytest.mark.parametrize("block", [chained, listed])
def test_a_dense_block_keeps_each_feature_once(block, backend):
    """Where its pieces are not read in place."""
    fused = bn.fuse(block, disable="pieces")
    assert notes(block, "concatenation", disable="pieces") == [False] + [True] * DEPTH
    outcome = harness.run(with_gradients(fused), X)
    # cuDNN makes its reserve again from each x that is made again.
    again = {"cudnn_forward": 2 * DEPTH + 1} if backend == "cudnn" else {}
    assert outcome.launches == dict.fromkeys(harness.fused(backend), DEPTH + 1) | again
    assert_same(outcome.result, jax.jit(with_gradients(block))(X), 1e-4)
    each_x, each_piece = 24 + 32 + 40 + 48, 24 + DEPTH * GROWTH
    assert kept_channels(fused) == each_piece
    assert kept_channels(bn.fuse(block, disable=("pieces", "concatenation"))) == each_x


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (x[::-1],)),
        lambda f: jax.grad(lambda x: jnp.vdot(jax.grad(lambda x: (f(x) ** 2).sum())(x), X[::-1])),
        lambda f: with_gradients(jax.checkpoint(f)),
        lambda f: with_gradients(lambda x: jax.vmap(f)(jnp.stack([x, x**2]))),
    ],
    ids=["jvp", "second derivative", "checkpoint", "vmap"],
)
def test_a_dense_block_under_transformations(transform, host_kernels):
    fused = bn.fuse(chained, disable="pieces")
    assert_same(jax.jit(transform(fused))(X), jax.jit(transform(chained))(X), 2e-4)


def test_a_dense_block_of_single_examples_under_a_named_vmap():
    def block(x):
        for _ in range(DEPTH):
            y, _ = bn.batch_norm_training(x, axis=0, axis_name="batch", activation="relu")
            x = jnp.concatenate([x, y[:GROWTH]])
        return x

    mapped = jax.vmap(block, axis_name="batch")
    batch = X.transpose(0, 3, 1, 2)
    assert notes(lambda x: mapped(x.transpose(0, 3, 1, 2)), "concatenation") == [False, True, True]
    expected = jax.jit(with_gradients(mapped))(batch)
    for fused in (bn.fuse(mapped), jax.vmap(bn.fuse(block), axis_name="batch")):
        assert_same(jax.jit(with_gradients(fused))(batch), expected, 1e-4)


def test_a_concatenation_of_private_pieces_is_kept():
    def inception(x):
        return activated(jnp.concatenate([jnp.sin(x), x, jnp.cos(x)], -1)), x**2

    assert notes(inception, "concatenation") == [False]


def test_a_long_chain_of_concatenations_stays_linear():
    def operands(depth):
        def chain(x):
            for _ in range(depth):
                x = jnp.concatenate([x, bn.batch_norm_training(x)[0][..., :1]], -1)
            return x

        return max(len(eqn.invars) for eqn in jax.make_jaxpr(bn.fuse(chain))(X).eqns)

    assert operands(10) < operands(70) == operands(80)


def skip_and_pool(x, window=(2, 2)):
    y = activated(x)
    return jnp.concatenate([y, x], -1), nn.max_pool(y, window, (2, 2), "SAME")


@pytest.mark.parametrize("window", [(2, 2), (3, 3)])
def test_a_pool_beside_a_skip_connection_keeps_only_its_choices(window, monkeypatch):
    function = functools.partial(skip_and_pool, window=window)
    assert notes(function, "keeps only its choices") == [True]
    assert notes(function, "keeps only its choices", disable="max pool") == [False]
    assert "scatter" in harness.lowered_for_cuda(with_gradients(function), X)
    assert "scatter" not in harness.lowered_for_cuda(with_gradients(bn.fuse(function)), X)

    harness.take_cuda_branches(monkeypatch)
    # Rounding makes ties, which the first element of a window must win.
    for x in (X, X.round()):
        assert_same(*(jax.jit(with_gradients(f))(x) for f in (bn.fuse(function), function)), 1e-4)
