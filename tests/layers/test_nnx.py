"""The NNX layer against Flax's own, and `fuse` for functions that mutate modules."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_cudnn_bn as bn
from jax_cudnn_bn.nnx import BatchNorm, fuse
from tests.support import harness
from tests.support.comparison import assert_close, assert_same, with_gradients
from tests.support.layer_cases import (
    assert_extends,
    normal,
    perturbed,
    strict_promotion,
)

X = normal(0, (6, 8, 5, 8))


def make(cls, **options):
    layer = cls(8, rngs=nnx.Rngs(0), **options)
    nnx.update(layer, perturbed(nnx.state(layer)))
    return layer


def stepper(module, call=lambda module, x: module(x)):
    """A pure function of the parameters and x, and those parameters."""
    graph, params, rest = nnx.split(module, nnx.Param, ...)

    def step(params, x):
        copy = nnx.merge(graph, params, jax.tree.map(jnp.asarray, rest), copy=True)
        return call(copy, x), nnx.state(copy, nnx.BatchStat)

    return step, params


def outcome(module, x=X, *call):
    """y, the gradients, and the new statistics."""
    step, params = stepper(module, *call)
    return with_gradients(lambda *args: step(*args)[0])(params, x), step(params, x)[1]


class Block(nnx.Module):
    def __init__(self, cls=BatchNorm):
        self.norm = make(cls, momentum=0.5)
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def __call__(self, x, *, dropout=False):
        y = nnx.relu(self.norm(x) + x)
        return self.dropout(y) if dropout else y


def test_arguments_extend_the_originals():
    assert_extends(BatchNorm.__init__, nnx.BatchNorm.__init__)
    assert_extends(BatchNorm.__call__, nnx.BatchNorm.__call__)


@pytest.mark.parametrize("frozen", [False, True])
def test_matches_the_original_on_each_backend(backend, frozen):
    ours, original = (make(cls, use_running_average=frozen) for cls in (BatchNorm, nnx.BatchNorm))
    actual = harness.run_on(backend, lambda x: outcome(ours, x), X)
    assert_same(actual, jax.jit(lambda x: outcome(original, x))(X))


@pytest.mark.parametrize(
    "options",
    [
        {"axis": 1, "momentum": 0.5, "epsilon": 0.1},
        {"use_scale": False, "use_bias": False},
        {"promote_dtype": lambda args, dtype: (2 * args[0], *args[1:])},
    ],
    ids=lambda options: ",".join(options),
)
def test_options_under_strict_promotion(options):
    def masked(cls):
        layer, mask = make(cls, **options), normal(1, (6, 1, 5, 1)) > 0
        return jax.jit(lambda x: outcome(layer, x, lambda layer, x: layer(x, mask=mask)))

    ours, original = masked(BatchNorm), masked(nnx.BatchNorm)
    with strict_promotion():
        actual = ours(X)
    assert_same(actual, original(X))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float32", "int32"])
def test_types_promote_like_the_originals(x_dtype, frozen):
    x = jax.ShapeDtypeStruct(X.shape, jnp.dtype(x_dtype))
    for options in {}, {"dtype": jnp.bfloat16}, {"param_dtype": jnp.float16}, {"use_scale": False}:
        ours, original = (
            jax.eval_shape(*stepper(make(cls, use_running_average=frozen, **options)), x)
            for cls in (BatchNorm, nnx.BatchNorm)
        )
        assert ours == original, options


def test_input_is_rounded_to_dtype_first():
    ours, original = (make(cls, dtype=jnp.bfloat16)(X + 100) for cls in (BatchNorm, nnx.BatchNorm))
    assert_same(ours, original, 1e-2)


def test_complex_input_falls_back():
    x = (X + 1j * X[::-1]).astype(np.complex64)
    ours, original = (make(cls, use_running_average=True) for cls in (BatchNorm, nnx.BatchNorm))
    assert_same(ours(x, residual=x), original(x) + x)


def test_train_eval_view_and_the_call_switch_the_statistics():
    layer = make(BatchNorm)

    def updates(layer, *args):
        before = np.array(layer.mean[...])
        layer(X, *args)
        return not np.array_equal(before, layer.mean[...])

    assert updates(layer) and not updates(layer, True)
    layer.eval()
    assert not updates(layer) and updates(layer, False)
    assert updates(nnx.view(layer, use_running_average=False))
    layer.train()
    assert updates(layer)
    with pytest.raises(ValueError, match="use_running_average"):
        make(BatchNorm, use_running_average=None)(X)


def test_residual_activation_and_unbiased_variance():
    ours = make(BatchNorm, activation="silu", unbiased=True, momentum=0.0)
    assert_same(ours(X, residual=X), nnx.silu(make(nnx.BatchNorm)(X) + X))
    assert_close(ours.var[...], X.var((0, 1, 2), ddof=1))


@pytest.mark.parametrize(
    "call",
    [
        lambda block, x: fuse(block)(x),
        lambda block, x: fuse(block.__call__)(x=x),
        lambda block, x: fuse(lambda x, *, blocks: blocks["a"](x))(x, blocks={"a": block}),
        lambda block, x: nnx.jit(fuse(nnx.remat(lambda block, x: block(x))))(block, x),
    ],
    ids=["module", "method", "keyword", "jit and remat"],
)
def test_fuse_keeps_updates_and_gradients(call):
    ours, original = Block(), Block(nnx.BatchNorm)
    actual = jax.jit(lambda x: outcome(ours, x, call))(X)
    assert_same(actual, jax.jit(lambda x: outcome(original, x))(X))


def test_fuse_reaches_the_kernels_under_nnx_grad(host_kernels):
    def loss(block, x):
        return jnp.sum(block(x) ** 2)

    x = jax.ShapeDtypeStruct((64, 28, 28, 8), jnp.float32)
    text = nnx.jit(nnx.grad(fuse(loss))).lower(Block(), x).as_text()
    assert harness.launches(text) == harness.FUSED


def test_fuse_takes_a_partial_of_a_method():
    def call(module, x):
        return fuse(functools.partial(functools.partial(module.__call__), x=x))()

    assert_same(outcome(Block(), X, call), outcome(Block()))


def test_fuse_keeps_random_streams_and_new_attributes():
    def call(block, x):
        block.seen = nnx.Intermediate(x.max())
        return block(x, dropout=True)

    ours, original = Block(), Block(nnx.BatchNorm)
    fused, plain = nnx.jit(fuse(call)), nnx.jit(call)
    for _ in range(2):
        assert_same(fused(ours, X), plain(original, X))
    assert ours.seen[...] == original.seen[...]


def test_fuse_takes_an_unchanged_module_from_outside_the_jit():
    block = Block()
    block.eval()
    assert_same(jax.jit(fuse(block))(X), jax.jit(lambda x: block(x))(X))


def test_fuse_keeps_updates_of_variables_that_are_refs():
    with nnx.var_defaults(ref=True):
        layer = BatchNorm(8, momentum=0.0, rngs=nnx.Rngs(0))
    fuse(layer)(X)
    assert_close(layer.mean[...], X.mean((0, 1, 2)))


def test_the_report_changes_no_state():
    block = Block()
    before = jax.tree.map(np.array, nnx.state(block, nnx.BatchStat))
    (call,) = fuse(block).report(X).calls
    assert call.absorbed == ("add", "relu")
    jax.tree.map(np.testing.assert_array_equal, nnx.state(block, nnx.BatchStat), before)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, nnx.clone, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_of_a_fused_module_has_its_own_state(clone):
    layer = BatchNorm(8, momentum=0.0, rngs=nnx.Rngs(0))
    twin = clone(fuse(layer))
    twin(X)
    assert not layer.mean[...].any()
    assert_close(twin.mean[...], X.mean((0, 1, 2)))
    assert len(twin.report(X).calls) == 1


def test_a_fused_module_trains_and_evaluates_like_the_module():
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(X) ** 2))(model))

    outcomes = []
    for model in fuse(Block()), Block():
        step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))
        model.eval()
        outcomes.append((model(X), nnx.state(model, nnx.Not(nnx.RngState))))
    assert jax.tree.structure(outcomes[0]) == jax.tree.structure(outcomes[1])
    assert_same(*outcomes, 1e-4)


def test_a_fused_module_follows_the_original():
    layer = BatchNorm(8, rngs=nnx.Rngs(0))
    fused = fuse(layer)
    layer.eval()
    assert isinstance(fused, BatchNorm)
    assert_same(fused(X), X, 1e-4)


def test_a_lost_update_is_refused():
    block = Block()
    for attempt in (
        lambda: bn.fuse(lambda block, x: block(x))(block, X),
        lambda: fuse(lambda x: block(x))(X),
    ):
        with pytest.raises(TypeError, match=r"jax_cudnn_bn\.nnx\.fuse.*as an argument"):
            attempt()
    block.eval()
    assert_same(bn.fuse(block)(X), block(X))
