"""A fused Equinox module is still that module, with the same paths."""

import copy
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import jax_cudnn_bn as bn
from tests.support.comparison import assert_same
from tests.support.fuse_cases import count_fused
from tests.support.layer_cases import normal

X, KEY = normal(0, (12, 8)), jax.random.key(0)


class Block(eqx.nn.StatefulLayer):
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __init__(self, key=KEY):
        self.norm, self.head = (
            eqx.nn.BatchNorm(8, "batch", mode="batch"),
            eqx.nn.Linear(8, 8, key=key),
        )

    def encode(self, x, state):
        y, state = self.norm(x, state)
        return jax.nn.relu(y), state

    def __call__(self, x, state, *, key=None):
        y, state = self.encode(x, state)
        return self.head(y), state

    def largest(self, x, state):
        y, state = batched(self, x, state)
        return float(y.max()), state


make = eqx.nn.make_with_state(Block)


def batched(model, x, state):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)


def assert_fused_like(fused, plain, state):
    assert count_fused(functools.partial(batched, fused), X, state) == 1
    assert_same(*(eqx.filter_jit(batched)(model, X, state) for model in (fused, plain)))


@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), bn.fuse]
)
def test_it_and_its_copies_keep_their_paths_and_methods(clone):
    model, state = make()
    fused = clone(bn.fuse(model))
    assert isinstance(fused, Block)
    paths = ([path for path, _ in jax.tree.leaves_with_path(m)] for m in (fused, model))
    assert next(paths) == next(paths)
    assert_fused_like(fused, model, state)
    assert_fused_like(fused.encode, model.encode, state)


def test_a_new_head_trains_with_optax():
    def trained(wrap):
        model, state = make()
        model = eqx.tree_at(lambda m: m.head, wrap(model), eqx.nn.Linear(8, 2, key=KEY))
        optimizer = optax.sgd(0.1, 0.9)
        loss = eqx.filter_grad(lambda model: jnp.mean(batched(model, X, state)[0] ** 2))
        updates, _ = optimizer.update(loss(model), optimizer.init(eqx.filter(model, eqx.is_array)))
        return eqx.apply_updates(model, updates)

    with jax.default_matmul_precision("highest"):
        assert_fused_like(trained(bn.fuse), trained(lambda m: m), make()[1])


def test_checkpoints_load_both_ways(tmp_path):
    (saved, state), (blank, _) = make(jax.random.key(1)), make()
    for name, source, like in ("fused", bn.fuse(saved), blank), ("plain", saved, bn.fuse(blank)):
        arrays, rest = eqx.partition(like, eqx.is_array)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, eqx.filter(source, eqx.is_array))
            checkpointer.wait_until_finished()
            loaded = eqx.combine(checkpointer.restore(tmp_path / name, arrays), rest)
        assert type(loaded) is type(like)
        assert_fused_like(bn.fuse(loaded), saved, state)


def test_a_fused_block_in_a_sequential_gets_its_state():
    def sequential(wrap):
        return eqx.nn.Sequential([wrap(Block()), eqx.nn.Lambda(jnp.tanh)])

    (fused, state), (plain, _) = map(eqx.nn.make_with_state(sequential), (bn.fuse, lambda b: b))
    assert_fused_like(fused, plain, state)
    assert_fused_like(bn.fuse(plain), plain, state)


def test_a_transformed_model_is_fused_as_a_function():
    model, state = make()
    assert_fused_like(bn.fuse(eqx.filter_jit(model)), model, state)
    assert_fused_like(bn.fuse(model.encode), model.encode, state)


def test_a_method_that_needs_values_gets_a_valid_state():
    with pytest.warns(UserWarning, match="needs its arrays' values"):
        ours = bn.fuse(make()[0]).largest(X, make()[1])
    assert_same(
        jax.tree.map(jnp.asarray, ours),
        jax.tree.map(jnp.asarray, Block.largest(*make()[:1], X, make()[1])),
    )


def test_the_report_on_one_example_leaves_the_state_valid():
    model, state = make()
    report = bn.fuse(model).report(X[0], state)
    assert report.calls[0].absorbed == ("relu",) and report.unbound_axes == ("batch",)
    assert "'batch' counts as of size 1" in str(report)
    assert_fused_like(bn.fuse(model), model, state)
