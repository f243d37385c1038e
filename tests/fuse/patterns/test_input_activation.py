"""An activation just before a norm: its kernels, and how `fuse` takes it in."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import gelu, relu

import jax_cudnn_bn as bn
from jax_cudnn_bn._kernels.activated import ActivatedKernels
from jax_cudnn_bn._kernels.family import SPLIT_STAGES
from jax_cudnn_bn._ops.activated import Activated
from jax_cudnn_bn._ops.call import Call, Norm
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn.linen import BatchNorm
from tests.support import emulator, harness, oracle, schemes
from tests.support.comparison import (
    BF16,
    assert_matches,
    assert_same,
    compare_fused,
    with_gradients,
)
from tests.support.gpu_compiler import Program
from tests.support.harness import ACTIVATED, SPLIT_ACTIVATED
from tests.support.kernel_cases import ACTIVATIONS, TOLERANCE, record_of, tolerance_of
from tests.support.layer_cases import normal
from tests.support.stock_norms import renormalised_after_warm_up
from tests.support.transformations import TRANSFORMATIONS


def check_kernels(shape, dtype, activation, is_split=False):
    """`shape` is (groups, rows, channels)."""
    emulator.register()
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    x, dy = (3 * rng.normal(size=(2, *shape))).astype(dtype)
    input_bias, scale, bias = rng.normal(size=(3, shape[0], shape[2])).astype("f4")
    input_bias[:, 0] = -50  # A dead channel.
    z = x.astype(np.float64) + input_bias[:, None]
    x[oracle.distance_to_kink(z, activation) < 1e-4] += 0.5  # There, rounding decides the slope.
    arrays = {"x": x, "dy": dy, "input_bias": input_bias, "scale": scale, "bias": bias}
    norm = Norm((2,), dtype, 1e-3, group_rank=1)
    problem = Problem.of(Call(norm, source=Activated(record_of(activation))), arrays)

    def passes(arrays):
        results = {}
        for stage in SPLIT_STAGES if is_split else ("forward", "backward"):
            given = arrays | results
            if stage == "input_gradient":
                given |= {name: given[name] * given["scale"] for name in ("dscale", "dbias")}
            results |= ActivatedKernels().run(stage, problem, given)
        return results

    outcome = harness.run(passes, arrays)
    assert outcome.launches == (SPLIT_ACTIVATED if is_split else ACTIVATED)
    for group in range(shape[0]):
        own = {name: array[group] for name, array in arrays.items()}
        want = oracle.activated_norm(own, {"y": own["dy"]}, activation, epsilon=1e-3)
        # A sum errs by the size of its terms, which cancel.
        sizes = {"dinput_bias": np.linalg.norm(np.abs(want["dx"]).sum(0))}
        got = {name: array[group] for name, array in outcome.result.items()}
        # Split, the bias's gradient is the sum of dx as it is stored.
        like = got | {"dinput_bias": got["dx"]} if is_split else got
        assert_matches(got, want, tolerance_of(like), sizes)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("shape", [(1, 700, 40), (3, 150, 200), (1, 5, 8)], ids=str)
@pytest.mark.parametrize("is_split", [False, True], ids=["fused", "split"])
def test_the_kernels_match_float64(shape, activation, is_split):
    turn = ACTIVATIONS.index(activation) + shape[1]
    check_kernels(shape, list(TOLERANCE)[turn % 3], activation, is_split)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize(
    ("shape", "dtype", "blocks", "shared_kib", "mechanisms"),
    [
        ((1, 60_001, 8), "bfloat16", 2, 227, {"team", "stash", "spill"}),
        ((5, 9000, 8), "float32", 3, 32, {"team", "many_rounds"}),
        ((5, 6000, 56), "float16", 48, 32, {"relay", "many_rounds"}),
    ],
)
def test_each_way_of_sharing_the_work(shape, dtype, blocks, shared_kib, mechanisms, activation):
    with emulator.device(multiprocessors=blocks, shared_bytes=shared_kib << 10) as launches:
        check_kernels(shape, dtype, activation)
        forward, backward = launches()
        check_kernels(shape, dtype, activation, is_split=True)
    assert mechanisms <= forward & backward


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "activation"), [("bfloat16", "relu"), ("float32", "silu")])
@pytest.mark.parametrize("is_split", [False, True], ids=["fused", "split"])
def test_a_tensor_larger_than_the_chip(dtype, activation, is_split):
    check_kernels((1, 100_003, 192), dtype, activation, is_split)


X = normal(0, (8, 40, 16))
PARAMETERS = normal(1, 16), normal(2, 16), normal(3, 16)


def unit(x, parameters, axis_name=None, activation=gelu):
    shift, scale, bias = parameters
    z = activation(x + shift.astype(x.dtype))
    y, batch = bn.batch_norm_training(z, scale, bias, axis_name=axis_name)
    return y * (1 + batch.mean * batch.var).astype(y.dtype)


@pytest.mark.parametrize("norm", [nn.BatchNorm, BatchNorm], ids=["stock", "ours"])
@pytest.mark.parametrize(
    ("layer", "activation", "before"),
    [
        (functools.partial(nn.Dense, 24), relu, ("bias", "relu")),
        (functools.partial(nn.Dense, 24, use_bias=False), nn.hard_swish, ("hard_swish",)),
        (functools.partial(nn.Conv, 24, (3, 3)), nn.elu, ("bias", "elu")),
    ],
    ids=["dense", "no bias", "convolution"],
)
def test_linen_layers(kernels, layer, activation, before, norm):
    def model(dtype):
        layers = layer(dtype=dtype), activation, norm(False, dtype=dtype), nn.Dense(8, dtype=dtype)
        return nn.Sequential(layers)

    def function(variables, x):
        return model(x.dtype).apply(variables, x, mutable="batch_stats")

    x = normal(0, (4, 5, 7, 16), BF16)
    variables = jax.jit(model(BF16).init)(jax.random.key(0), x)
    assert bn.fuse(function).report(variables, x).calls[0].before == before
    assert compare_fused(function, variables, x).launches == ACTIVATED


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme_is_right_and_local_statistics_stay_on_the_kernels(host_kernels, scheme):
    outcome = schemes.run(scheme, unit, X, PARAMETERS, bn.fuse)
    assert (outcome.launches == ACTIVATED) == scheme.endswith("local")
    assert all(size < X[0].size for _, size in outcome.collectives)
    assert_same(outcome.result, schemes.run(scheme, unit, X, PARAMETERS).result, 2e-5)


@pytest.mark.accuracy
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(kernels, name):
    transform = TRANSFORMATIONS[name]
    outcome = harness.run(transform(bn.fuse(unit)), X, PARAMETERS)
    assert "cuda_activated_forward" in outcome.launches
    assert_same(outcome.result, jax.jit(transform(unit))(X, PARAMETERS), 2e-5)


def test_a_map_over_the_bias_alone_gives_each_member_its_statistics(kernels):
    def members(wrap, shifts):
        return jax.vmap(lambda shift: wrap(unit)(X, (shift, *PARAMETERS[1:])))(shifts)

    shifts = normal(4, (3, 16))
    outcome = harness.run(with_gradients(functools.partial(members, bn.fuse)), shifts)
    assert outcome.launches == ACTIVATED
    assert_same(outcome.result, with_gradients(functools.partial(members, lambda f: f))(shifts))


def renormalised(x, parameters, axis_name=None, steps=9):
    shift, scale, bias = parameters
    z = relu(x + shift.astype(x.dtype)).astype(jnp.float32)
    moments = z.mean((0, 1)), z.var((0, 1))
    y = renormalised_after_warm_up(z, scale, bias, *moments, steps).astype(x.dtype)
    return y @ normal(4, (16, 16), x.dtype)


RENORMALISED = {name: 1 for name in SPLIT_ACTIVATED if "input_gradient" not in name}


@pytest.mark.parametrize("steps", [0, 9], ids=["warming up", "warm"])
@pytest.mark.parametrize("dtype", ["float32", BF16])
def test_before_batch_renormalisation(kernels, steps, dtype):
    args = X.astype(dtype), PARAMETERS, None, np.int32(steps)
    (call,) = bn.report(jax.jit(bn.fuse(renormalised)), *args).calls
    assert call.before == ("bias", "relu") and call.runs_on_kernels
    with jax.default_matmul_precision("highest"):
        assert compare_fused(renormalised, *args).launches == RENORMALISED


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_renormalisation_under_every_scheme(host_kernels, scheme):
    outcome = schemes.run(scheme, renormalised, X, PARAMETERS, bn.fuse)
    assert outcome.launches == RENORMALISED
    assert all(size < X[0].size for _, size in outcome.collectives)
    assert_same(outcome.result, schemes.run(scheme, renormalised, X, PARAMETERS).result, 2e-5)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_renormalisation_under_other_transformations(kernels, name):
    with jax.default_matmul_precision("highest"):
        compare_fused(renormalised, X, PARAMETERS, transform=TRANSFORMATIONS[name], tolerance=1e-4)


def test_a_second_fuse_adds_nothing_that_the_kernels_cannot_take(kernels):
    def function(x, wrap):
        return relu(wrap(lambda x: bn.batch_norm_training(relu(x))[0])(x + PARAMETERS[0]))

    # Without the `jit` between them, the outer would do the work of both.
    twice = bn.fuse(functools.partial(function, wrap=lambda f: jax.jit(bn.fuse(f))))
    outcome = harness.run(with_gradients(twice), X)
    assert outcome.launches == ACTIVATED
    assert_same(outcome.result, with_gradients(lambda x: function(x, lambda f: f))(X))


def test_without_the_kernels_it_runs_apart_and_the_report_says_so():
    with jax.default_device(jax.devices("cpu")[0]):
        (call,) = bn.fuse(unit).report(X, PARAMETERS).calls
        assert compare_fused(unit, X.astype(BF16), PARAMETERS).launches == {}
    assert call.before == () and call.notes[0].startswith("the activation before it runs apart")


@pytest.mark.parametrize(
    ("x", "options", "reason"),
    [
        (X[..., :12], {}, "multiple of 8"),
        (X, {"axis": 1}, "channels last"),
        (X, {"activation": "relu"}, "nothing after the norm"),
        (X, {"mask": X[..., :1] > 0}, "without a mask"),
        (X, {"implementation": "xla"}, "implementation is 'xla'"),
    ],
)
def test_the_report_says_why_it_stays(kernels, x, options, reason):
    (call,) = bn.fuse(lambda x: bn.batch_norm_training(relu(x), **options)[0]).report(x).calls
    assert call.before == ()
    assert call.notes[0].startswith("the activation before it stays") and reason in call.notes[0]


@pytest.mark.extension
def test_the_activations_result_is_neither_written_nor_kept():
    x = jax.ShapeDtypeStruct((512, 2048), "f4")
    vector = jax.ShapeDtypeStruct((2048,), "f4")

    def step(x, shift, dy):
        y, pullback = jax.vjp(
            bn.fuse(lambda x, b: bn.batch_norm_training(relu(x + b))[0]), x, shift
        )
        assert [leaf.size for leaf in jax.tree.leaves(pullback)].count(x.size) == 1
        return y, pullback(dy)

    program = Program(step, x, vector, x)
    assert (program.launches, program.others(x.size)) == (ACTIVATED, {})
