"""A norm whose output is only concatenated or split writes it into its place."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jax_cudnn_bn as bn
from tests.support import harness, schemes
from tests.support.comparison import assert_close, compare_fused
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

X, PARAMETERS = normal(0, (8, 5, 16)), (normal(1, 16), normal(2, 16))
PLACED = {"cuda_moments": 1, "cuda_backward": 1}
small_layers = pytest.mark.usefixtures("any_layer_pays", "all_backends")


def joined(*pieces):
    return jnp.concatenate(pieces, -1)


def followed_by(tail):
    def function(x, parameters, axis_name=None):
        return tail(nn.silu(bn.batch_norm_training(x, *parameters, axis_name=axis_name)[0]), x)

    return function


TAILS = {
    "concatenated": lambda y, x: joined(x, y),
    "nested": lambda y, x: joined(joined(y, x), x),
    "with a shortcut": lambda y, x: joined(x, x + y),
    "split": lambda y, x: jnp.multiply(*jnp.split(y, 2, -1)),
    "sliced": lambda y, x: y[..., :8] * y[..., 8:],
}
NEAR_MISSES = {
    "read elsewhere": lambda y, x: (joined(x, y), y),
    "a shortcut that goes on": lambda y, x: (joined(x, total := x + y), total),
    "overlapping slices": lambda y, x: y[..., :12] * y[..., 4:],
    "a slice and the whole": lambda y, x: (y[..., :8], y),
}


@small_layers
@pytest.mark.parametrize("name", TAILS | NEAR_MISSES)
def test_xla_normalises_as_it_copies(name):
    function = followed_by((TAILS | NEAR_MISSES)[name])
    (call,) = bn.fuse(function).report(X, PARAMETERS).calls
    assert (("normalise", "xla") in call.passes) == (name in TAILS)
    launches = compare_fused(function, X, PARAMETERS).launches
    assert launches == (PLACED if name in TAILS else harness.FUSED)
    assert bn.fuse(function, disable="placement").report(X, PARAMETERS).calls[0].runs_on_kernels


@small_layers
def test_a_piece_that_a_norm_reads_is_written_by_the_kernel():
    function = followed_by(lambda y, x: bn.batch_norm_training(joined(x, y))[0])
    assert bn.fuse(function).report(X, PARAMETERS).calls[0].runs_on_kernels


def test_a_small_norm_keeps_its_one_launch(all_backends):
    assert compare_fused(followed_by(TAILS["split"]), X, PARAMETERS).launches == harness.FUSED


@small_layers
@pytest.mark.parametrize("scheme", schemes.ALL)
def test_under_every_scheme(host_kernels, scheme):
    function = followed_by(TAILS["with a shortcut"])
    outcome = schemes.run(scheme, function, X, PARAMETERS, bn.fuse)
    assert_close(outcome.result, schemes.run(scheme, function, X, PARAMETERS).result, 1e-4)
    assert "cuda_moments" in outcome.launches and "cuda_normalise" not in outcome.launches


@small_layers
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_other_transformations(name):
    function = followed_by(TAILS["concatenated"])
    compare_fused(function, X, PARAMETERS, transform=TRANSFORMATIONS[name], tolerance=1e-4)


@pytest.mark.extension
@pytest.mark.parametrize("name", ["concatenated", "with a shortcut", "split"])
def test_on_a_gpu_y_is_never_stored(name):
    x, fused = jax.ShapeDtypeStruct((64, 8192, 16), "bfloat16"), bn.fuse(followed_by(TAILS[name]))
    program = Program(fused, x, PARAMETERS)
    assert (program.launches, program.others(x.size // 2)) == ({"cuda_moments": 1}, {"fusion": 1})
