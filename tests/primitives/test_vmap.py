"""vmap, plain and named, with the gradient inside or outside."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import assert_close, compare
from tests.support.reference import operands, ours, plain, step

SHAPE = (5, 3, 8)
PER_EXAMPLE = (0, None, None, 0)


def mapped_operands(in_axes, lead=(4,)):
    pairs = zip(operands(SHAPE, lead=lead), (*in_axes, 0), strict=True)
    return [a[(0,) * len(lead)] if axis is None else np.moveaxis(a, 0, axis) for a, axis in pairs]


def launches_under(transform, args):
    return compare(transform(ours), transform(plain), *args).launches


def named(norm, axis_name="batch"):
    return functools.partial(norm, axis_name=axis_name)


@pytest.mark.parametrize("grad_inside", [False, True])
@pytest.mark.parametrize(
    "in_axes",
    [(0, 0, 0, 0), (2, None, None, 3), (None, 1, 0, None), (None, None, None, 0)],
    ids=str,
)
def test_a_plain_map_is_one_launch_each_way(backend, in_axes, grad_inside):
    def transform(norm):
        if grad_inside:
            return jax.vmap(step(norm), (*in_axes, 0))
        return step(jax.vmap(norm, in_axes))

    assert launches_under(transform, mapped_operands(in_axes)) == harness.fused(backend)


def test_statistics_stay_unmapped_when_only_parameters_are_mapped(backend):
    in_axes = (None, 0, 0, None)
    args = mapped_operands(in_axes)
    launches_under(lambda norm: step(jax.vmap(norm, in_axes, out_axes=(0, None, None))), args)


def test_nested_maps(backend):
    args = operands(SHAPE, lead=(2, 3))
    assert launches_under(lambda f: jax.vmap(step(jax.vmap(f))), args) == harness.fused(backend)


def test_jacrev_maps_the_backward_pass_alone(backend):
    args = operands((3, 8))[:4]
    launches = launches_under(lambda f: jax.jacrev(lambda *a: f(*a)[0], (0, 1)), args)
    # cuDNN needs a reserve for the mapped problem.
    assert launches == harness.fused(backend) | ({"cudnn_forward": 2} if backend == "cudnn" else {})


def test_a_named_map_with_the_gradient_outside_runs_the_fused_kernels(backend):
    def transform(norm):
        return step(jax.vmap(named(norm), PER_EXAMPLE, (0, None, None), axis_name="batch"))

    assert launches_under(transform, mapped_operands(PER_EXAMPLE)) == harness.fused(backend)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_a_named_map_with_the_gradient_inside_gives_per_example_gradients(backend, wrap):
    def transform(norm):
        return jax.vmap(step(wrap(named(norm))), (*PER_EXAMPLE, 0), axis_name="batch")

    launches = launches_under(transform, mapped_operands(PER_EXAMPLE))
    assert launches == (
        {"cuda_forward": 1, "cuda_gradient_sums": 1, "cuda_input_gradient": 1}
        if backend == "cuda"
        else harness.fused(backend)
    )


@pytest.mark.parametrize("grad_inside", [False, True])
def test_examples_that_share_statistics_may_differ_in_scale(split_backend, grad_inside):
    x, scale, *rest = operands(SHAPE, lead=(4,))
    scale[1] = 0

    def transform(norm):
        if grad_inside:
            return jax.vmap(step(named(norm)), axis_name="batch")
        return step(jax.vmap(named(norm), axis_name="batch"))

    launches = launches_under(transform, (x, scale, *rest))
    assert set(launches) <= set(harness.SPLIT)
    assert ("cuda_gradient_sums" in launches) == (split_backend == "cuda")


@pytest.mark.parametrize("grad_depth", [0, 1, 2])
@pytest.mark.parametrize("axis_name", ["inner", "outer", ("outer", "inner")], ids=str)
def test_two_maps_of_which_one_or_both_are_named(backend, axis_name, grad_depth):
    def transform(norm):
        function = named(norm, axis_name)
        for depth, name in enumerate(["inner", "outer"]):
            function = step(function) if depth == grad_depth else function
            in_axes = (*PER_EXAMPLE, 0) if depth >= grad_depth else PER_EXAMPLE
            function = jax.vmap(function, in_axes, axis_name=name)
        return step(function) if grad_depth == 2 else function

    args = mapped_operands(PER_EXAMPLE, lead=(2, 3))
    launches = launches_under(transform, args)
    assert len(launches) >= 2 * (backend != "xla")
    assert all(name.startswith(backend) and count == 1 for name, count in launches.items())


def test_a_named_map_over_an_unmapped_input_counts_it_once_per_example(backend):
    x = operands(SHAPE)[0]
    norm = jax.vmap(lambda x: bn.batch_norm_training(x, axis_name="i")[1], None, None, "i", 3)
    batch = harness.run_on(backend, norm, x)
    assert_close((batch.var, batch.count), (x.var((0, 1)), np.full(8, 45)))


@pytest.mark.parametrize("mask_axis", [0, None])
def test_masks_under_a_named_map(split_backend, mask_axis):
    mask = np.random.default_rng(0).random((4, 5, 1, 1)) < 0.6
    mask[2] = False

    def transform(norm):
        def example(mask, *args):
            return step(functools.partial(norm, mask=mask, axis_name="batch"))(*args)

        return jax.vmap(example, (mask_axis, *PER_EXAMPLE, 0), axis_name="batch")

    launches = launches_under(
        transform, [mask if mask_axis == 0 else mask[0], *mapped_operands(PER_EXAMPLE)]
    )
    assert bool(launches) == (split_backend == "cuda")


def test_vectors_of_channels_under_a_named_map(backend):
    def transform(norm):
        return step(jax.vmap(named(norm), PER_EXAMPLE, axis_name="batch"))

    assert launches_under(transform, operands((12, 8))) == harness.fused(backend)


@pytest.mark.parametrize("in_axes", [(0, None), (0, 0), (None, 0)], ids=str)
def test_inference_under_a_map(backend, in_axes):
    x, scale = mapped_operands((*in_axes, None, None))[:2]

    def by_us(x, v):
        return bn.batch_norm_inference(x, v, v, v / 2, 1 + v * v, activation="silu")

    def by_hand(x, v):
        return jax.nn.silu((x - v / 2) * jax.lax.rsqrt(1 + v * v + 1e-5) * v + v)

    def transform(norm):
        return jax.vmap(jax.value_and_grad(lambda *a: jnp.sin(norm(*a)).sum(), (0, 1)), in_axes)

    actual = harness.run_on(backend, transform(by_us), x, scale)
    assert_close(actual, jax.jit(transform(by_hand))(x, scale))


def test_index_groups_cannot_split_a_map():
    norm = functools.partial(ours, axis_name="i", axis_index_groups=[[0, 1], [2, 3]])
    with pytest.raises(NotImplementedError, match="nest two vmaps"):
        jax.eval_shape(jax.vmap(norm, axis_name="i"), *operands(SHAPE, lead=(4,))[:4])
