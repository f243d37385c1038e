"""What is left of a program once XLA's GPU compiler has optimised it. No GPU runs."""

import jax
import jax.numpy as jnp
import pytest
from jax.flatten_util import ravel_pytree
from jax.nn import relu

import jax_cudnn_bn as bn
from tests.support import harness, reference
from tests.support.gpu_compiler import Program

pytestmark = pytest.mark.extension

X = jax.ShapeDtypeStruct((32, 16, 16, 64), jnp.bfloat16)
VECTOR = jax.ShapeDtypeStruct((64,), jnp.float32)
each_native_backend = pytest.mark.parametrize("implementation", ["cuda", "cudnn"])


def norm(x, *parameters, **options):
    return bn.batch_norm_training(x, *parameters, **options)[0]


def step(function):
    """The last argument is the cotangent."""

    def both_passes(*args):
        y, pullback = jax.vjp(function, *args[:-1])
        y, dy = jax.lax.optimization_barrier((y, args[-1]))
        return y, pullback(dy)

    return both_passes


@each_native_backend
def test_a_fused_block_is_two_calls_and_nothing_else(implementation):
    def block(x, scale, bias, shortcut):
        return relu(norm(x, scale, bias, implementation=implementation) + shortcut)

    program = Program(step(bn.fuse(block)), X, VECTOR, VECTOR, X, X)
    assert program.launches == harness.fused(implementation)
    assert program.others(X.size // 8) == {}


def test_channels_first_data_is_not_copied():
    x = jax.ShapeDtypeStruct((32, 64, 16, 16), jnp.bfloat16)
    program = Program(step(bn.fuse(lambda x: relu(norm(x, axis=1)))), x, x)
    assert (program.launches, program.others(x.size)) == (harness.FUSED, {})


def test_transposes_around_the_kernels_cancel_against_the_models():
    def block(x):
        return relu(norm(x.transpose(0, 3, 1, 2), axis=1)).transpose(0, 2, 3, 1)

    with bn.config.override(kernel_layout="NHWC"):
        program = Program(step(bn.fuse(block)), X, X)
    assert (program.launches, program.others(X.size)) == (harness.FUSED, {})


def test_an_unused_backward_pass_and_a_repeated_call_are_removed():
    program = Program(lambda x, dy: step(norm)(x, dy)[0] + norm(x), X, X)
    assert program.launches == {"cuda_forward": 1}


@each_native_backend
def test_no_call_gets_slices_of_a_donated_array(implementation):
    def function(b):
        y = norm(b[:1024], implementation=implementation)
        return jax.lax.dynamic_update_slice(b, y, (512, 0))

    program = Program(function, jax.ShapeDtypeStruct((1536, 64), "f4"), donate_argnums=0)
    assert program.launches and program.has_bare_calls


@each_native_backend
def test_no_call_gets_slices_of_flattened_parameters(implementation):
    flat, unravel = ravel_pytree((jnp.ones(3), jnp.ones(64), jnp.ones(64)))
    program = Program(lambda x, p: norm(x, *unravel(p)[1:], implementation=implementation), X, flat)
    assert program.launches and program.has_bare_calls


def test_no_call_gets_a_slice_of_a_mask():
    x, mask = jax.ShapeDtypeStruct((256, 64), "f4"), jax.ShapeDtypeStruct((258, 1), bool)
    program = Program(lambda x, mask: norm(x, mask=mask[1:257]), x, mask)
    assert program.launches and program.has_bare_calls


def test_xla_merges_the_cudnn_forward_call_that_backward_repeats():
    x, vector = jax.ShapeDtypeStruct((8, 14, 14, 64), "f4"), jax.ShapeDtypeStruct((64,), "f4")
    with bn.config.override(implementation="cudnn"):
        program = Program(reference.step(reference.ours), x, vector, vector, x, x)
    assert program.launches == harness.fused("cudnn")
