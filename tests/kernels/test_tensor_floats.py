"""The linear kernels in float32, against the unfused layers in TF32 and in float64."""

import functools

import jax
import numpy as np
import pytest
from jax.nn import identity, relu, silu

import jax_cudnn_bn as bn
from tests.support import emulator, harness, products
from tests.support.kernel_cases import HARD_PRODUCTS
from tests.support.layer_cases import normal

pytestmark = pytest.mark.usefixtures("all_backends", "any_layer_pays")


def unit(tensors, parameters, activation=relu, readers=1, **options):
    x, *residual = tensors
    z = products.norm(products.convolve(x, parameters[0], **options), parameters[1])
    y = activation(sum(residual, z))
    return y if readers == 1 else y * np.float32(0.5) + jax.numpy.flip(y, 1)


def draw(rows, inputs, channels, has_residual, seed):
    x = np.maximum(0.3 + 2 * normal(seed, (1, rows, inputs)), 0)
    parameters = (
        products.weights((seed, 1), 1, inputs, channels),
        products.vectors((seed, 2), channels),
    )
    return [x, *[normal((seed, 3), (1, rows, channels))] * has_residual], parameters


def check(rows, inputs, channels, has_residual=False, prepare=lambda *args: args, **options):
    def prepared(seed):
        return prepare(*draw(rows, inputs, channels, has_residual, seed))

    assert products.check(functools.partial(unit, **options), prepared, "float32") == harness.LINEAR


WIDTHS = [(8, 8), (16, 96), (24, 144), (40, 120), (64, 256), (72, 264), (128, 200), (104, 8)]
EPILOGUES = [
    {"activation": identity},
    {},
    {"has_residual": True, "readers": 2},
    {"has_residual": True, "activation": silu},
    {"has_residual": True, "activation": identity},
]


@pytest.mark.parametrize(("inputs", "channels"), WIDTHS)
@pytest.mark.parametrize("turn", range(2))
def test_any_widths_and_rows(inputs, channels, turn):
    turn = 2 * turn + WIDTHS.index((inputs, channels))
    rows = 67 + 29 * (turn % 4) + (40_000 if harness.has_gpu() and turn % 2 else 0)
    check(rows, inputs, channels, **EPILOGUES[turn % 5])


@pytest.mark.accuracy
@pytest.mark.parametrize("kind", HARD_PRODUCTS)
@pytest.mark.parametrize("epilogue", [EPILOGUES[0], EPILOGUES[2]], ids=["bare", "block"])
def test_hard_inputs(kind, epilogue):
    def prepare(tensors, parameters):
        rng = np.random.default_rng(1)
        x, weights = HARD_PRODUCTS[kind](rng, tensors[0][0], parameters[0][0])
        return [x[None], *tensors[1:]], (np.float32(weights[None]), parameters[1])

    check(50_000 if harness.has_gpu() else 600, 24, 40, prepare=prepare, **epilogue)


def test_many_tiles_and_slices(host_kernels):
    with emulator.device(multiprocessors=2) as launches:
        check(400, 128, 136, **EPILOGUES[2])
        assert {"slices", "ring"} <= set().union(*launches())


@pytest.mark.parametrize("precision", ["default", "high", "highest", "F32_F32_F32"])
def test_only_a_precision_that_allows_tf32_is_merged(precision):
    def dense(x, weights):
        return bn.batch_norm_training(x @ weights)[0]

    with jax.default_matmul_precision(precision):
        outcome = harness.run(bn.fuse(dense), normal(0, (64, 8)), normal(1, (8, 16)))
    assert ("cuda_linear_normalise" in outcome.launches) == (precision in ("default", "high"))
