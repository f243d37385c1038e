"""Backward writes dx over a tensor that is spare, and never makes XLA copy one for that."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import emulator, harness
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal

X, WEIGHTS = normal(0, (8, 50, 16)), normal(1, (16, 16))
# Their positions among the kernel's operands.
OPERANDS = {"x": "0", "dy": "5"}


def norm(x, **options):
    return nn.silu(bn.batch_norm_training(x, **options)[0])


CASES = {
    "after a layer": (lambda x, w: norm(x @ w), "x"),
    "before a layer": (lambda x, w: norm(x) @ w, "dy"),
    "between layers": (lambda x, w: norm(x @ w) @ w, "dy"),
    "before a maximum": (lambda x, w: norm(x).max(1), "dy"),
    "with a residual": (lambda x, w: bn.batch_norm_training(x @ w, residual=x)[0] @ w, "x"),
    "alone": (lambda x, w: norm(x), None),
    "x is needed again": (lambda x, w: (norm(z := x @ w), jnp.sin(z)), None),
    "dy is handed on": (lambda x, w: norm(x) + x @ w, None),
}


def step(function, *disable):
    fused = bn.fuse(function, disable=("linear", "projection", *disable))

    def run(x, weights, dy):
        y, pullback = jax.vjp(fused, x, weights)
        return y, pullback(dy)

    return run


def arguments(function):
    return (
        X,
        WEIGHTS,
        jax.tree.map(lambda y: normal(2, y.shape), jax.eval_shape(function, X, WEIGHTS)),
    )


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", CASES)
def test_the_results_keep_every_bit(name):
    function, spare = CASES[name]
    ours, apart = (
        harness.run(step(function, *d), *arguments(function)) for d in ([], ["in place"])
    )
    assert ours.launches == apart.launches == harness.FUSED
    jax.tree.map(np.testing.assert_array_equal, ours.result, apart.result)
    pattern = r"output_to_operand_aliasing=\{\{0\}: \((\d+)"
    assert re.findall(pattern, ours.text) == ([OPERANDS[spare]] if spare else [])
    assert not re.findall(pattern, apart.text)


def activated_norm(x):
    return bn.batch_norm_training(nn.relu(x))[0]


def group_norm(x):
    return bn.group_norm(x, None, None, num_groups=4, activation="silu")


OTHER_KERNELS = {
    "activated, dy": (lambda x, w: activated_norm(x @ w) @ w, harness.ACTIVATED),
    "activated, x": (lambda x, w: activated_norm(x @ w), harness.ACTIVATED),
    "group, dy": (lambda x, w: group_norm(x) @ w, harness.GROUP),
    "group, x": (lambda x, w: group_norm(x @ w), harness.GROUP),
}


def assert_keeps_every_bit(name, shape):
    function, launches = OTHER_KERNELS[name]
    given = normal(0, shape), WEIGHTS, normal(2, shape)
    ours, apart = (harness.run(step(function, *d), *given) for d in ([], ["in place"]))
    assert ours.launches == apart.launches == launches
    assert [run.text.count("output_to_operand_aliasing={{0}") for run in (ours, apart)] == [1, 0]
    jax.tree.map(np.testing.assert_array_equal, ours.result, apart.result)


@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize("name", OTHER_KERNELS)
def test_so_do_those_of_other_kernels_that_read_x_twice(name):
    with emulator.device(multiprocessors=2, shared_bytes=40 << 10, bytes_per_microsecond=30_000):
        assert_keeps_every_bit(name, (2, 6000, 16))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", OTHER_KERNELS)
def test_so_do_they_on_a_tensor_larger_than_the_chip(name):
    assert_keeps_every_bit(name, (8, 160_000, 16))


@pytest.mark.extension
@pytest.mark.usefixtures("all_backends")
@pytest.mark.parametrize("name", CASES)
def test_xla_adds_no_copy(name):
    function, _ = CASES[name]
    with bn.config.override(implementation="cuda"):
        ours, apart = (
            Program(step(function, *d), *arguments(function)) for d in ([], ["in place"])
        )
    assert ours.launches == harness.FUSED
    assert ours.others(X.size) == apart.others(X.size)
