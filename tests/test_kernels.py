"""The `cuda` backend's six passes, called directly, on every kernel variant and tiling."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_bn._backends import cuda
from jax_cudnn_bn._backends.interface import Inputs
from jax_cudnn_bn._problem import Problem
from tests import emulator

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
TOLERANCE = {"float32": 3e-6, "float16": 1e-3, "bfloat16": 8e-3}
# Every shape meets every epilogue, and the types take turns.
CASES = [
    (shape, list(TOLERANCE)[(row + column) % 3], *epilogue)
    for row, shape in enumerate(SHAPES)
    for column, epilogue in enumerate(EPILOGUES)
]


@pytest.fixture(autouse=True, scope="module")
def kernels():
    if jax.default_backend() == "cpu":
        emulator.register()


def expected(problem, inputs, dys):
    x, scale, bias = (np.asarray(a, np.float64) for a in inputs[:3])
    scale, bias = scale[:, None, :, None], bias[:, None, :, None]
    counted = np.broadcast_to(True if inputs.mask is None else inputs.mask, x.shape)
    readable = np.isfinite(x)
    x = np.where(readable, x, 0)
    total = lambda a: a.sum((1, 3), keepdims=True)  # noqa: E731
    size = total(counted)
    mean = total(x * counted) / size.clip(1)
    var = total((x - mean) ** 2 * counted) / size.clip(1)
    root = np.sqrt(var + problem.epsilon)
    x_hat = (x - mean) / root
    z = scale * x_hat + bias + (inputs.residual.astype(np.float64) if problem.residual else 0)
    sigmoid = 0.5 + 0.5 * np.tanh(z / 2)
    y, slope = {
        None: (z, 1),
        "relu": (z.clip(0), z > 0),
        "relu6": (z.clip(0, 6), (z > 0) & (z < 6)),
        "silu": (z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))),
    }[problem.activation]
    dz = slope * sum(dy.astype(np.float64) for dy in dys)
    dscale, dbias = total(dz * x_hat), total(dz)
    dx = readable * scale / root * (dz - counted * (dbias + x_hat * dscale) / size.clip(1))
    want = {
        "y": y,
        "mean": mean,
        "var": var,
        "size": size,
        "dx": dx,
        "dscale": dscale,
        "dbias": dbias,
    }
    return want | ({"dresidual": dz} if problem.residual else {}), z


def fused(problem, inputs, dys):
    y, stats, saved = cuda.forward(problem, inputs)
    dx, sums = cuda.backward(problem, for_backward(problem, inputs), stats, saved, dys)
    return dict(y=y, dx=dx, **stats._asdict(), **sums._asdict())


def split(problem, inputs, dys):
    stats = cuda.moments(problem, inputs.x, inputs.mask)
    y, saved = cuda.normalise(problem, inputs, stats.mean, stats.var)
    inputs = for_backward(problem, inputs)
    sums = cuda.gradient_sums(problem, inputs, stats.mean, stats.var, saved, dys)
    scaled = sums._replace(dscale=sums.dscale * inputs.scale, dbias=sums.dbias * inputs.scale)
    dx = cuda.input_gradient(problem, inputs, stats, scaled, dys)
    return dict(y=y, dx=dx, **stats._asdict(), **sums._asdict())


def for_backward(problem, inputs):
    return inputs if problem.activation == "silu" else inputs._replace(residual=None)


def draw(shape, dtype, activation, residual, masked, cotangents):
    rng = np.random.default_rng(0)
    groups, outer, channels, inner = shape
    tensor = lambda: rng.normal(size=shape).astype(dtype)  # noqa: E731
    x = (3 * rng.normal(size=shape) + 5 * rng.normal(size=(groups, 1, channels, 1))).astype(dtype)
    mask = rng.random((groups, outer, 1, inner)) < 0.7 if masked else None
    if masked:
        x[~mask & (rng.random(shape) < 0.1)] = np.nan
    scale, bias = (2 * rng.normal(size=(2, groups, channels))).astype(np.float32)
    problem = Problem(shape, x.dtype, (2,), 1, 1e-3, activation, residual)
    gated = residual and activation in ("relu", "relu6")
    problem = dataclasses.replace(
        problem, mask_shape=mask.shape if masked else None, gate_axis=3 if gated else None
    )
    inputs = Inputs(x, scale, bias, tensor() if residual else None, mask)
    dys = [tensor() for _ in range(cotangents)]
    # Next to a kink, rounding decides the slope.
    z = expected(problem, inputs, dys)[1]
    for dy in dys:
        dy[(abs(z) < 1e-4) | (abs(z - 6) < 1e-4)] = 0
    return problem, inputs, tuple(dys)


def without_unit_inner(problem, inputs, dys):
    """Channels-last input has its gate along the channels."""
    drop = lambda a: a[..., 0] if a.ndim == 4 else a  # noqa: E731
    problem = dataclasses.replace(
        problem,
        shape=problem.shape[:3],
        mask_shape=problem.mask_shape and problem.mask_shape[:3],
        gate_axis=problem.gate_axis and 2,
    )
    return problem, *jax.tree.map(drop, (inputs, dys))


def check(shape, dtype, *epilogue):
    case = draw(shape, jnp.dtype(dtype), *epilogue)
    want = expected(*case)[0]
    problem, inputs, dys = without_unit_inner(*case) if shape[3] == 1 else case
    # With one row dx is zero, and only the fused kernel cancels its terms exactly.
    uncancelled = np.abs(inputs.scale).max() / problem.epsilon**0.5 * (shape == SHAPES["one row"])
    for passes, dx_floor in ((fused, 0), (split, uncancelled)):
        got = jax.block_until_ready(jax.jit(passes, static_argnums=0)(problem, inputs, dys))
        for key, value in want.items():
            tolerance = TOLERANCE["float32" if key in ("mean", "var", "size") else dtype]
            error = np.linalg.norm(np.asarray(got[key], np.float64).reshape(value.shape) - value)
            assert error <= tolerance * (np.linalg.norm(value) + dx_floor * (key == "dx")), key


@pytest.mark.parametrize(("name", "dtype", "activation", "residual", "masked", "count"), CASES)
def test_fused_and_split_passes_match_float64(name, dtype, activation, residual, masked, count):
    check(SHAPES[name], dtype, activation, residual, masked, count)


@pytest.mark.parametrize(
    ("shape", "dtype", "masked", "shared_kib", "mechanisms"),
    [
        ((1, 60_001, 8, 1), "bfloat16", False, 227, {"rows", "team", "stash", "spill"}),
        ((3, 20_000, 8, 1), "float32", False, 227, {"rows", "team", "rounds", "stash"}),
        ((1, 40, 1, 2048), "float16", False, 20, {"packets", "team", "spill"}),
        ((1, 9000, 8, 1), "bfloat16", True, 20, {"partial", "team", "spill"}),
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


@pytest.mark.parametrize("activation", [None, "relu", "relu6", "silu"])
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
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_tensor_larger_than_the_chip(dtype):
    check((1, 100_003, 192, 1), dtype, "relu", True, False, 2)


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
    problem, inputs, dys = draw((1, 40_000, 64, 1), jnp.dtype("float32"), "relu", False, False, 1)
    lowered = jax.jit(lambda inputs: fused(problem, inputs, dys)).lower(inputs)
    graphed = lowered.compile({"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)})
    direct = lowered.compile({"xla_gpu_enable_command_buffer": ""})
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    before, _, inside = thunks.read_text().partition("kCommandBuffer")
    assert "kCustomCall" not in before
    assert len(re.findall(r"^\s+\d+: kCustomCall", inside, re.MULTILINE)) == 2

    # Earlier results stay alive, so that each replay gets other addresses.
    batches = [jax.device_put(inputs._replace(x=inputs.x * step)) for step in range(1, 6)]
    replays = [graphed(batch) for batch in batches]
    for batch, replay in zip(batches, replays, strict=True):
        jax.tree.map(np.testing.assert_array_equal, replay, direct(batch))
