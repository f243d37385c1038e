"""Launch planning, on the CPU: each element is covered once, within the device's limits."""

import ctypes
import itertools
import math
import random

import jax
import pytest

from jax_cudnn_bn._kernels import pointwise
from jax_cudnn_bn._kernels.norm import obstacle_to_merging
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.pointwise import Pointwise
from jax_cudnn_bn._ops.problem import Problem
from tests.support.emulator.build import LINEAR_PLANNER, PLANNER, ROOT, compiled
from tests.support.kernel_cases import norm_of

# Multiprocessors and shared memory per block.
DEVICES = {
    "A100": (108, 163 << 10),
    "Ada": (128, 99 << 10),
    "H100": (132, 227 << 10),
    "B200": (148, 227 << 10),
    "small": (7, 48 << 10),
}
SIZES = (1, 1, 2, 3, 7, 8, 16, 24, 35, 49, 64, 100, 144, 196, 256, 333, 1001, 1024, 3136)


@pytest.fixture(scope="module")
def find_fault():
    sources = (ROOT / "tests/support/native/planner.cc", *PLANNER)
    function = ctypes.CDLL(str(compiled(sources))).FindFault
    function.restype = ctypes.c_char_p

    def call(rng, shape, device, merged=1):
        aligned = rng.random() < 0.9
        last = shape[3] if shape[3] > 1 else shape[2]
        return function(
            (ctypes.c_int64 * 4)(*shape),
            rng.choice((2, 4)),
            rng.randrange(2),
            rng.randrange(3) if merged == 1 else 0,
            rng.random() < 0.3,
            aligned and last % 8 == 0 and rng.random() < 0.3,
            aligned,
            ctypes.c_int64(rng.choice((1 << 20, 1 << 20, 1 << 14, 0))),
            *DEVICES[device],
            rng.random() < 0.9,
            merged,
            rng.randrange(1 << 20),
        )

    return call


@pytest.mark.parametrize("device", DEVICES)
def test_random_shapes_are_covered_once(find_fault, device):
    rng = random.Random(device)
    checked = 0
    while checked < 300:
        inner = rng.choice((1, rng.choice(SIZES)))
        shape = (rng.choice((1, 1, 2, 5)), rng.randrange(1, 10 ** rng.randint(1, 4)))
        shape += (rng.choice(SIZES), inner)
        if math.prod(shape) <= 200_000:
            assert find_fault(rng, shape, device) is None, shape
            checked += 1


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "small"])
def test_every_group_that_the_kernels_accept_has_a_plan(find_fault, device):
    rng = random.Random(device)
    for merged in range(2, 300):
        shape = rng.choice((1, 3)), rng.randrange(1, 60), merged * rng.choice((1, 3, 8, 32)), 1
        call = Call(norm_of((2,), "float32", None, False, 0, "")).with_norm(merged_channels=merged)
        problem = Problem.of(call, {"x": jax.ShapeDtypeStruct(shape, "float32")})
        if not obstacle_to_merging(problem):
            assert find_fault(rng, shape, device, merged) is None, (shape, merged)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 140, 32, 10**6),
        (1, 2**27 + 1, 64, 1),
        (1, 2**31 + 8, 3, 1),
        (1, 1, 2, 2**32 + 1),
        (70_000, 300, 256, 1),
        (1, 3, 2**28, 1),
    ],
)
def test_indices_stay_right_past_32_bits(find_fault, shape):
    rng = random.Random(str(shape))
    for _ in range(2):
        assert find_fault(rng, shape, "H100") is None


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "small"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_width_that_the_linear_kernels_accept_has_a_plan(device, dtype):
    sources = (ROOT / "tests/support/native/linear_planner.cc", *LINEAR_PLANNER)
    has_plans = ctypes.CDLL(str(compiled(sources))).HasPlans
    has_plans.restype = ctypes.c_bool
    norm, rng = norm_of((1,), dtype, None, False, 0, ""), random.Random(device)
    kernels, size = pointwise.PointwiseKernels(), norm.dtype.itemsize
    for inputs in range(8, pointwise.MOST_ROW_BYTES // size + 1, 8):
        for channels in (8, 24, 160, 192, 224, 256, 264, 8 * rng.randrange(1, 512), 1 << 16):
            rows = rng.choice((1, 1000, 2**33))
            call = Call(norm, source=Pointwise(inputs, channels, norm.dtype))
            problem = Problem.of(call, {"x": jax.ShapeDtypeStruct((rows, inputs), dtype)})
            workspaces = (ctypes.c_int64 * 2)(
                *(kernels.workspace_bytes(p, problem) for p in ("moments", "gradient_sums"))
            )
            for planes, gated in itertools.product(range(1, 5), (False, True)):
                direct = pointwise._fits_one_block(problem, planes, not gated)
                sizes = ctypes.c_int64(rows), inputs, channels, size, planes, gated, direct
                assert has_plans(*sizes, *DEVICES[device], workspaces), sizes
