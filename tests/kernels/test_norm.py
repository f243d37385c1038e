"""The `cuda` backend's six passes, called directly, on every kernel variant and tiling."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_bn._kernels.norm import NormKernels
from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.problem import Problem
from tests.support import emulator, oracle
from tests.support.comparison import assert_matches
from tests.support.kernel_cases import ACTIVATIONS, TOLERANCE, draw_branch, norm_of

KERNELS = NormKernels()
# (groups, outer, channels, inner)
SHAPES = {
    "channels last": (1, 700, 40, 1),
    "rows that leave threads idle": (1, 200, 144, 1),
    "many rounds": (3, 150, 200, 1),
    "long walk": (1, 9000, 8, 1),
    "rows folded into packets": (2, 1000, 3, 1),
    "odd rows": (2, 333, 35, 1),
    "short planes": (1, 30, 24, 49),
    "long planes": (2, 3, 5, 1304),
    "odd planes": (1, 3, 3, 1001),
    "one channel": (1, 4096, 1, 1),
    "one row": (1, 1, 8, 1),
}
# activation, residual, masked, cotangents
EPILOGUES = [
    (None, False, False, 1),
    ("relu", False, True, 2),
    ("relu6", False, False, 1),
    ("silu", False, True, 1),
    (None, True, False, 2),
    ("relu", True, False, 2),
    ("relu6", True, True, 1),
    ("silu", True, False, 2),
]
# Every shape meets every epilogue, and the types take turns.
CASES = [
    (shape, list(TOLERANCE)[(row + column) % 3], *epilogue)
    for row, shape in enumerate(SHAPES)
    for column, epilogue in enumerate(EPILOGUES)
]


@pytest.fixture(autouse=True, scope="module")
def kernels():
    emulator.register()


def expected(problem, arrays):
    """The oracle's values, group by group."""
    norm, arrays = problem.norm, dict(arrays)
    dy = sum(arrays.pop(name).astype(np.float64) for name in operands.COTANGENTS if name in arrays)
    options = {"axes": (1,), "epsilon": norm.epsilon, "activation": oracle.name_of(norm.activation)}
    groups = [
        oracle.batch_norm({name: a[i] for name, a in arrays.items()}, {"y": dy[i]}, **options)[0]
        for i in range(problem.shape[0])
    ]
    return {name: np.stack([group[name] for group in groups]) for name in groups[0]}


def fused(problem, arrays):
    results = KERNELS.run("forward", problem, arrays)
    return results | KERNELS.run(
        "backward", problem, operands.for_backward(problem, arrays, results)
    )


def split(problem, arrays):
    results = KERNELS.run("moments", problem.bare(problem.dtype), arrays)
    results |= KERNELS.run("normalise", problem, arrays | results)
    saved = operands.for_backward(problem, arrays, results)
    sums = KERNELS.run("gradient_sums", problem, saved)
    scaled = {name: sums[name] * arrays["scale"] for name in operands.SUMS}
    return results | sums | KERNELS.run("input_gradient", problem, saved | sums | scaled)


def draw(shape, dtype, activation, residual, masked, cotangents, branch=False, wide=""):
    """`wide` names those of y, copy and residual that are float32."""
    rng = np.random.default_rng(0)
    groups, _, channels, inner = shape
    shape = shape if inner > 1 else shape[:3]  # Channels-last input has its gate along them.
    call = Call(norm_of((2,), dtype, activation, residual, cotangents, wide)).with_norm(
        group_rank=1
    )
    call = call.with_saved(gate_axis=len(shape) - 1 if call.norm.may_have_gate else None)
    x = 3 * rng.normal(size=shape) + 5 * rng.normal(size=(groups, 1, channels, 1)[: len(shape)])
    arrays = {"x": x.astype(dtype)}
    if masked:
        arrays["mask"] = rng.random((*shape[:2], 1, *shape[3:])) < 0.7
        arrays["x"][~arrays["mask"] & (rng.random(shape) < 0.1)] = np.nan
    arrays["scale"], arrays["bias"] = (2 * rng.normal(size=(2, groups, channels))).astype("f4")
    if branch:
        arrays |= draw_branch(rng, (*shape[:2], 1))
    problem = Problem.of(call, arrays)
    for name in ["residual"] * residual + [*operands.COTANGENTS[:cotangents]]:
        arrays[name] = rng.normal(size=shape).astype(operands.type_of(name, problem).dtype)
    # Next to a kink, rounding decides the slope.
    is_near = oracle.distance_to_kink(expected(problem, arrays)["z"], activation) < 1e-4
    for name in operands.COTANGENTS[:cotangents]:
        arrays[name][is_near] = 0
    return problem, arrays


def check(shape, dtype, *epilogue, **more):
    problem, arrays = draw(shape, jnp.dtype(dtype), *epilogue, **more)
    want = expected(problem, arrays)
    # With one row dx is zero, and only the fused kernel cancels its terms exactly.
    uncancelled = np.abs(arrays["scale"]).max() / problem.norm.epsilon**0.5
    for passes, dx_floor in ((fused, 0), (split, uncancelled * (shape == SHAPES["one row"]))):
        got = jax.block_until_ready(jax.jit(passes, static_argnums=0)(problem, arrays))
        if "copy" in got:
            np.testing.assert_array_equal(got["copy"], got["y"].astype(dtype))
        got = operands.only(got, "y", *operands.STATS, *operands.result_names("backward", problem))
        sizes = {"dx": np.linalg.norm(want["dx"]) + dx_floor}
        assert_matches(
            got, want, lambda key: TOLERANCE["float32" if key in operands.STATS else dtype], sizes
        )


@pytest.mark.parametrize(("name", "dtype", "activation", "residual", "masked", "count"), CASES)
def test_fused_and_split_passes_match_float64(name, dtype, activation, residual, masked, count):
    check(SHAPES[name], dtype, activation, residual, masked, count)


# Rows with room for the stash, then each other access.
GENERAL = [
    ((1, 30_001, 8, 1), False, 227, "rows"),
    ((1, 20, 3, 1024), False, 32, "packets"),
    ((1, 30_001, 8, 1), True, 227, "masked_rows"),
    ((1, 20, 3, 1024), True, 32, "partial"),
    ((1, 2001, 5, 1), False, 20, "elements"),
]


@pytest.mark.parametrize(("shape", "masked", "shared_kib", "access"), GENERAL, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS[2:], ids=str)
def test_every_activation_on_every_access(activation, shape, masked, shared_kib, access):
    turn = ACTIVATIONS.index(activation) + len(access)
    epilogue = list(TOLERANCE)[turn % 3], activation, turn % 2 == 0, masked, 1 + (turn % 4 == 0)
    limits = {"shared_bytes": shared_kib << 10, "bytes_per_microsecond": 30_000}
    with emulator.device(multiprocessors=2, **limits) as launches:
        check(shape, *epilogue)
        assert access in launches()[0]
    if jax.default_backend() != "cpu":
        check(shape, *epilogue)


def check_in_place(shape, dtype, residual, masked):
    problem, arrays = draw(shape, jnp.dtype(dtype), "relu", residual, masked, 1)
    for passes in fused, split:
        apart, *in_place = jax.device_get(
            [
                jax.jit(passes, static_argnums=0)(problem.with_surroundings(spare=spare), arrays)
                for spare in (None, "x", "dy")
            ]
        )
        for results in in_place:
            jax.tree.map(np.testing.assert_array_equal, results, apart)


@pytest.mark.parametrize(
    ("shape", "masked", "shared_kib", "access"),
    [*GENERAL, ((2, 100, 7, 1), False, 20, None)],
    ids=str,
)
def test_dx_may_overwrite_x_or_dy(shape, masked, shared_kib, access):
    case = shape, "float32" if access == "packets" else "bfloat16", masked, masked
    limits = {"shared_bytes": shared_kib << 10, "bytes_per_microsecond": 30_000}
    with emulator.device(multiprocessors=2, **limits) as launches:
        check_in_place(*case)
        assert access is None or access in launches()[1]
    if jax.default_backend() != "cpu":
        check_in_place(*case)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 400_001, 64, 1), (1, 500_001, 35, 1), (1, 99, 64, 3001)])
def test_dx_may_overwrite_what_does_not_fit_on_the_chip(shape):
    rng, dtype = np.random.default_rng(0), jnp.dtype("bfloat16")
    x, dy = rng.standard_normal((2, *shape), np.float32).astype(dtype)
    arrays = {"x": x, "dy": dy} | dict.fromkeys(("scale", "bias"), np.ones((1, shape[2]), "f4"))
    call = Call(norm_of((2,), dtype, "relu", False, 1, "")).with_norm(group_rank=1)
    apart, *in_place = (
        jax.jit(fused, static_argnums=0)(
            Problem.of(call.with_surroundings(spare=spare), arrays), arrays
        )
        for spare in (None, "x", "dy")
    )
    assert all(jnp.array_equal(results["dx"], apart["dx"]) for results in in_place)


@pytest.mark.parametrize("shape", [(1, 40_001, 8, 1), (2, 300, 72, 1)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "epilogue", "more"),
    [
        ("bfloat16", (None, True, False, 1), {"branch": True}),
        ("float32", ("relu", True, False, 2), {"branch": True}),
        ("float16", ("silu", False, True, 1), {"branch": True}),
        ("float32", ("gelu", True, True, 1), {"branch": True}),
        ("bfloat16", ("relu", False, False, 1), {"branch": True, "wide": "y"}),
        ("bfloat16", ("relu", True, False, 2), {"wide": "y residual"}),
        ("float16", ("relu6", True, False, 2), {"wide": "residual"}),
        ("bfloat16", (None, True, False, 2), {"wide": "y copy residual"}),
        ("float16", ("mish", True, False, 2), {"wide": "y residual"}),
        ("bfloat16", ("silu", True, False, 1), {"wide": "y"}),
        ("float16", (None, False, False, 1), {"wide": "y"}),
    ],
    ids=str,
)
def test_branches_and_wide_tensors(shape, dtype, epilogue, more):
    with emulator.device(multiprocessors=2, shared_bytes=99 << 10):
        check(shape, dtype, *epilogue, **more)
    if jax.default_backend() != "cpu":
        check(shape, dtype, *epilogue, **more)


@pytest.mark.parametrize(
    ("shape", "dtype", "masked", "shared_kib", "mechanisms"),
    [
        ((1, 60_001, 8, 1), "bfloat16", False, 227, {"rows", "team", "stash", "spill"}),
        ((3, 20_000, 8, 1), "float32", False, 227, {"rows", "team", "rounds", "stash"}),
        ((1, 40, 1, 2048), "float16", False, 20, {"packets", "team", "spill"}),
        ((1, 60_001, 8, 1), "bfloat16", True, 227, {"masked_rows", "team", "stash", "spill"}),
        ((1, 40, 1, 2048), "bfloat16", True, 20, {"partial", "team", "spill"}),
        ((1, 16, 2, 1001), "float32", False, 20, {"partial", "spill"}),
        ((1, 9001, 5, 1), "float16", False, 20, {"elements", "team", "spill"}),
    ],
)
def test_each_way_of_keeping_data_between_phases(shape, dtype, masked, shared_kib, mechanisms):
    limits = {"shared_bytes": shared_kib << 10, "bytes_per_microsecond": 30_000}
    with emulator.device(multiprocessors=2, **limits) as launches:
        check(shape, dtype, "relu", True, masked, 2)
        forward, backward, *_ = launches()
    assert mechanisms <= forward & backward


@pytest.mark.parametrize(
    ("shape", "blocks", "relays"), [((5, 9000, 8, 1), 3, False), ((5, 2400, 35, 1), 24, True)]
)
def test_teams_reuse_their_mail_round_after_round(shape, blocks, relays):
    with emulator.device(multiprocessors=blocks) as launches:
        check(shape, "bfloat16", "relu", False, False, 1)
        for launch in launches()[:2]:
            assert {"team", "many_rounds"} <= launch
            assert ("relay" in launch) == relays


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS], ids=str)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 128, 7, 1), "float32"), ((1, 16, 5, 16), "bfloat16"), ((3, 5, 3, 7), "float16")],
)
def test_tiny_problems_get_a_warp_for_each_channel(shape, dtype, activation):
    check(shape, dtype, activation, False, False, 1)
    with emulator.device() as launches:
        check(shape, dtype, activation, False, False, 1)
        assert launches()[:2] == [{"tiny"}, {"tiny"}]


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_tensor_larger_than_the_chip(dtype, masked):
    check((1, 100_003, 192, 1), dtype, "relu", True, masked, 2)


def test_a_mask_that_leaves_one_row_of_many_gives_no_gradient():
    problem, arrays = draw((1, 60_001, 8, 1), jnp.dtype("bfloat16"), "silu", False, True, 1)
    arrays["mask"] = np.arange(60_001).reshape(1, -1, 1) == 15_000
    arrays["x"][0, 15_000], arrays["dy"] = 1.5, arrays["dy"] * arrays["mask"]
    limits = {"shared_bytes": 99 << 10, "bytes_per_microsecond": 30_000}
    with emulator.device(multiprocessors=2, **limits) as launches:
        assert not np.any(jax.jit(fused, static_argnums=0)(problem, arrays)["dx"])
        assert {"masked_rows", "spill"} <= launches()[1]


def check_groups(shape, merged, dtype):
    """With an offset that differs within each group."""
    problem, arrays = draw(shape, jnp.dtype(dtype), "silu", False, False, 1)
    arrays["offset"] = 4 * np.random.default_rng(1).normal(size=arrays["bias"].shape).astype("f4")
    problem = problem.with_norm(merged_channels=merged)
    want = oracle.group_norm(
        arrays, arrays["dy"], shape[2] // merged, activation="silu", epsilon=problem.norm.epsilon
    )
    want["own_mean"] = arrays["x"].astype(np.float64).mean(1)
    # In a group of two values, the terms of dx cancel.
    sizes = {"dx": np.linalg.norm(want["dresidual"])} if shape[1] * merged == 2 else {}
    got = jax.device_get(jax.jit(fused, static_argnums=0)(problem, arrays))
    assert_matches(operands.only(got, *want), want, lambda _: TOLERANCE[dtype], sizes)


@pytest.mark.parametrize(
    ("shape", "merged", "dtype", "blocks", "shared_kib", "mechanisms"),
    [
        ((1, 30_001, 24, 1), 3, "bfloat16", 2, 227, {"rows", "team", "stash", "spill"}),
        ((5, 2400, 35, 1), 7, "float16", 24, 20, {"team", "many_rounds", "relay"}),
        ((3, 700, 360, 1), 30, "float32", 4, 99, {"rows", "rounds"}),
        ((2, 90, 280, 1), 10, "float16", 4, 99, {"rows"}),
        ((2, 33, 512, 1), 128, "bfloat16", 4, 99, {"rows"}),
        ((7, 1, 6, 1), 2, "float32", 4, 99, {"elements"}),
    ],
)
def test_one_kernel_merges_the_channels_of_a_group(
    shape, merged, dtype, blocks, shared_kib, mechanisms
):
    limits = {"shared_bytes": shared_kib << 10, "bytes_per_microsecond": 30_000}
    with emulator.device(multiprocessors=blocks, **limits) as launches:
        check_groups(shape, merged, dtype)
        forward, backward = launches()
    assert mechanisms <= forward & backward
    if jax.default_backend() != "cpu":
        check_groups(shape, merged, dtype)


@pytest.mark.parametrize(
    ("shape", "merged", "message"),
    [
        ((1, 4, 8, 1), 3, "8 channels in groups of 3"),
        ((1, 4, 8, 1), 0, "groups of 0"),
        ((1, 4, 66, 1), 33, "groups of 33"),
        ((1, 4, 8, 2), 2, "needs channels last"),
    ],
)
def test_groups_that_the_kernel_cannot_hold_are_an_error(shape, merged, message):
    x, vector = np.ones(shape, np.float32), np.ones(shape[2], np.float32)
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, *[vector] * 4)]
    call = jax.ffi.ffi_call("jax_cudnn_bn_cuda_group_forward_v1", types)
    numbers = dict.fromkeys(["epsilon", "parameter"], np.float32(0))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        options = {"activation": "none", "optional": "", "merged_channels": np.int64(merged)}
        np.asarray(call(x, vector, vector, **numbers, **options)[0])


X = np.ones((1, 4, 8, 1), np.float32)
PER_CHANNEL = np.ones(8, np.float32)
NORMALISE = {
    "operands": (X, *[PER_CHANNEL] * 4),
    "results": (X,),
    "epsilon": np.float32(0),
    "activation": "none",
    "optional": "",
}


def normalise(operands, results, **attributes):
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in results]
    call = jax.ffi.ffi_call("jax_cudnn_bn_cuda_normalise_v1", types)
    return np.asarray(call(*operands, **attributes)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"operands": (X, PER_CHANNEL[:1], *[PER_CHANNEL] * 3)}, "scale"),
        ({"operands": (X, *[PER_CHANNEL] * 3)}, "operand var is missing"),
        ({"operands": (X, *[PER_CHANNEL] * 5)}, "expected 5 operands"),
        ({"operands": (X[0], *[PER_CHANNEL] * 4)}, "x must"),
        ({"operands": (X.astype(np.int32), *[PER_CHANNEL] * 4)}, "x must be float16"),
        ({"results": (X[:, :2],)}, "y must"),
        ({"results": (X, np.zeros(3, np.uint8)), "optional": "gate"}, "gate must"),
        ({"results": (X, np.zeros(4, np.uint8)), "optional": "gate"}, "gate needs the activation"),
        ({"activation": "gelu"}, "got gelu"),
        ({"optional": "dropout"}, "dropout"),
        ({"epsilon": np.float32(-1)}, "epsilon must not be negative"),
    ],
)
def test_a_malformed_call_is_an_error_and_the_next_call_works(change, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        normalise(**NORMALISE | change)
    np.testing.assert_array_equal(normalise(**NORMALISE), X)


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_kernels_on_new_buffers(tmp_path):
    # Large enough for teams of blocks, and so for cooperative launches.
    problem, arrays = draw((1, 40_000, 64, 1), jnp.dtype("float32"), "relu", False, False, 1)
    lowered = jax.jit(lambda arrays: fused(problem, arrays)).lower(arrays)
    graphed = lowered.compile({"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)})
    direct = lowered.compile({"xla_gpu_enable_command_buffer": ""})
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    before, _, inside = thunks.read_text().partition("kCommandBuffer")
    assert "kCustomCall" not in before
    assert len(re.findall(r"^\s+\d+: kCustomCall", inside, re.MULTILINE)) == 2

    # Earlier results stay alive, so that each replay gets other addresses.
    batches = [jax.device_put(arrays | {"x": arrays["x"] * step}) for step in range(1, 6)]
    replays = [graphed(batch) for batch in batches]
    for batch, replay in zip(batches, replays, strict=True):
        jax.tree.map(np.testing.assert_array_equal, replay, direct(batch))
