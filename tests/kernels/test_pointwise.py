"""The primitive for a linear layer with its norm, on its kernels, against float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.pointwise import INPUT_NORM, Pointwise
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives.stages import inference, training
from jax_cudnn_bn.config import Settings
from tests.support import emulator, harness, oracle
from tests.support.comparison import distance
from tests.support.kernel_cases import ACTIVATIONS, HARD_PRODUCTS, draw_branch, norm_of

pytestmark = pytest.mark.usefixtures("any_layer_pays", "kernels")

COMPARED = ("y", "mean", "var", "dx", "dweights", "dscale", "dbias", "dresidual")


def draw(rows, inputs, channels, dtype, activation=None, cotangents=0, branch=False, wide=""):
    """`cotangents` is their number behind a residual, and 0 without one."""
    rng = np.random.default_rng(0)
    norm = norm_of((1,), dtype, activation, cotangents > 0, cotangents, wide)
    call = Call(norm, Settings(fuse="always"), source=Pointwise(inputs, channels, np.dtype(dtype)))
    arrays = {
        "x": np.maximum(rng.normal(0.3, 2, (rows, inputs)), 0).astype(dtype),
        "weights": rng.normal(0, inputs**-0.5, (inputs, channels)).astype(dtype),
        "scale": (rng.normal(0, 2, channels) * (rng.random(channels) > 0.1)).astype("f4"),
        "bias": rng.normal(0.5, 1, channels).astype("f4"),
    }
    arrays |= draw_branch(rng, (rows, 1)) if branch else {}
    problem = Problem.of(call, arrays)
    for name in ("residual",) * (cotangents > 0) + operands.COTANGENTS[: max(cotangents, 1)]:
        arrays[name] = rng.normal(size=problem.shape).astype(operands.type_of(name, problem).dtype)
    return call, arrays


def step(call, arrays):
    def outputs(moving):
        primitive = inference if call.norm.frozen else training
        results = primitive(operands.without(arrays, *operands.COTANGENTS) | moving, call)
        return operands.only(results, *operands.OUTPUTS), results

    moving = operands.only(arrays, "x", "weights", "scale", "bias", "residual")
    found, pullback, results = jax.vjp(outputs, moving, has_aux=True)
    (gradients,) = pullback({name: arrays[f"d{name}"] for name in found})
    return results | {f"d{name}": gradient for name, gradient in gradients.items()}


def exact(call, arrays):
    dy = sum(a.astype(np.float64) for a in operands.only(arrays, *operands.COTANGENTS).values())
    options = {"epsilon": call.norm.epsilon, "activation": oracle.name_of(call.norm.activation)}
    return oracle.linear_norm(arrays, {"y": dy}, **options)


def errors(call, arrays, launches):
    # Some versions of XLA would skip the rounding of the layer's result, which the model has.
    options = {"xla_allow_excess_precision": False}
    outcome = harness.run(functools.partial(step, call), arrays, compiler_options=options)
    assert outcome.launches == launches
    wanted, got = exact(call, arrays), jax.device_get(outcome.result)
    if "copy" in got:
        np.testing.assert_array_equal(got["copy"], got["y"].astype(got["copy"].dtype))
    assert call.norm.frozen or (got["count"] == len(arrays["x"])).all()
    return {
        name: distance(got[name], wanted[name]) / np.linalg.norm(wanted[name])
        for name in COMPARED
        if name in got
    }


def frozen(call, arrays):
    """With stored statistics that are near the batch's. Its launches come third."""
    z = arrays["x"].astype(np.float64) @ arrays["weights"].astype(np.float64)
    stored = {"mean": z.mean(0) + z.std(0) / 3, "var": 1.3 * z.var(0)}
    arrays = arrays | {name: np.float32(vector) for name, vector in stored.items()}
    return call.with_norm(frozen=True), arrays, harness.FROZEN_LINEAR


def in_training(call, arrays):
    return call, arrays, harness.LINEAR


each_mode = pytest.mark.parametrize("mode", [in_training, frozen])


def check(*shape_and_type, mode=in_training, **epilogue):
    call, arrays, launches = mode(*draw(*shape_and_type, **epilogue))
    # Next to a kink, rounding decides the slope.
    z = exact(call, arrays)["z"]
    for dy in operands.only(arrays, *operands.COTANGENTS).values():
        dy[oracle.distance_to_kink(z, epilogue.get("activation")) < 1e-4] = 0
    rounding = float(jnp.finfo(arrays["x"].dtype).eps)
    for name, error in errors(call, arrays, launches).items():
        assert error < (1e-5 if name in operands.STATS else rounding), name


WIDTHS = [(8, 8), (16, 96), (24, 144), (40, 120), (64, 256), (72, 264), (128, 200), (256, 136)]
WIDTHS += [(200, 8)]  # So few channels that some blocks have none.
EPILOGUES = [
    {},
    {"activation": "relu6"},
    {"activation": "relu", "cotangents": 2},
    {"activation": "silu", "cotangents": 2},
    {"activation": "relu", "cotangents": 1, "branch": True},
    {"cotangents": 1},
]


@pytest.mark.parametrize(("inputs", "channels"), WIDTHS)
@pytest.mark.parametrize("turn", range(3))
def test_any_widths_and_rows(inputs, channels, turn):
    turn += WIDTHS.index((inputs, channels))
    rows = 67 + 29 * (turn % 4) + (40_000 if harness.has_gpu() and turn % 2 else 0)
    check(rows, inputs, channels, ["bfloat16", "float16"][turn // 2 % 2], **EPILOGUES[turn % 6])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("epilogue", EPILOGUES, ids=str)
def test_frozen_statistics(epilogue, dtype):
    widths = WIDTHS[1 + EPILOGUES.index(epilogue) + (dtype == "float16")]
    check(40_067 if harness.has_gpu() else 67, *widths, dtype, mode=frozen, **epilogue)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_activation(activation):
    turn = ACTIVATIONS.index(activation)
    check(150, 16, 40, "float16", activation=activation, cotangents=turn % 2)
    check(
        150,
        16,
        40,
        "bfloat16",
        activation=activation,
        cotangents=1 - turn % 2,
        branch=turn % 3 == 0,
    )


@pytest.mark.parametrize("inputs", [24, 72])
@pytest.mark.parametrize(
    "epilogue",
    [
        {"wide": "y"},
        {"wide": "y residual", "activation": "relu", "cotangents": 2},
        {"wide": "residual", "activation": "relu", "cotangents": 2},
        {"wide": "y copy residual", "cotangents": 2},
        {"wide": "y residual", "activation": "gelu", "cotangents": 2},
    ],
    ids=str,
)
@each_mode
def test_float32_beside_bfloat16(inputs, epilogue, mode):
    check(100, inputs, 72, "bfloat16", mode=mode, **epilogue)


@pytest.mark.parametrize(
    ("shape", "limits", "mechanisms"),
    [
        ((3000, 16, 32), {"multiprocessors": 1, "shared_bytes": 60 << 10}, {"ring", "queue"}),
        (
            (300, 64, 256),
            {"multiprocessors": 1, "shared_bytes": 80 << 10},
            {"stages=2", "many_strips"},
        ),
        (
            (200, 256, 264),
            {"multiprocessors": 2, "shared_bytes": 99 << 10},
            {"slices", "ring", "sheets"},
        ),
    ],
)
def test_each_way_of_dividing_the_work(shape, limits, mechanisms):
    with emulator.cuda_on_cpu(), emulator.device(**limits) as launches:
        check(*shape, "bfloat16", activation="relu", cotangents=2)
        assert mechanisms <= set().union(*launches())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "epilogue", [{}, {"activation": "relu", "cotangents": 1}], ids=["bare", "block"]
)
@pytest.mark.parametrize("kind", HARD_PRODUCTS)
@each_mode
def test_hard_inputs_are_within_twice_the_error_of_the_layers_apart(kind, epilogue, dtype, mode):
    rows, inputs, channels = (100_000, 128, 264) if harness.has_gpu() else (600, 24, 40)
    inputs, channels = (inputs, channels) if epilogue else (24, 40)
    call, arrays = draw(rows, inputs, channels, dtype, **epilogue)
    x, weights = (arrays[name].astype(np.float64) for name in ("x", "weights"))
    x, weights = HARD_PRODUCTS[kind](np.random.default_rng(1), x, weights)
    arrays |= {"x": x.astype(dtype), "weights": weights.astype(dtype)}
    call, arrays, launches = mode(call, arrays)
    apart = errors(call.with_settings(implementation="xla"), arrays, {})
    for name, error in errors(call, arrays, launches).items():
        assert error <= max(2 * apart[name], 1e-5), name


@each_mode
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("inputs", "first"), [(24, None), (72, "relu"), (128, "relu6")])
def test_a_norm_on_the_load_side_gives_the_bits_of_a_stored_one(inputs, first, dtype, mode):
    rows, rng = 40_067 if harness.has_gpu() else 150, np.random.default_rng(1)
    call, arrays, launches = mode(*draw(rows, inputs, 136, dtype, activation="relu", cotangents=1))
    gain, centre, shift = np.float32(rng.normal([[0], [50], [1]], 2, (3, inputs)))
    shift[0] = 100  # So that the sums shift this input.
    x = rng.normal(centre, 2, (rows, inputs)).astype(dtype)
    h = np.float32((x.astype(np.float32) - centre).astype(np.float64) * gain + shift)
    h = h.clip(0 if first else None, {"relu6": 6}.get(first)).astype(dtype)
    activation = norm_of((1,), dtype, first, False, 0, "").activation
    layer = dataclasses.replace(call.source, loads_norm=True, input_activation=activation)
    given = arrays | {"x": x} | dict(zip(INPUT_NORM, (gain, centre, shift), strict=True))
    loaded = harness.run(functools.partial(step, call.replace(source=layer)), given)
    stored = harness.run(functools.partial(step, call), arrays | {"x": h})
    assert loaded.launches == stored.launches == launches
    jax.tree.map(np.testing.assert_array_equal, loaded.result, stored.result)


def test_constant_rows_give_the_bias_and_no_variance():
    call, arrays = draw(101, 24, 40, "bfloat16")
    arrays["x"][:] = 1000 * arrays["x"][0]
    results = harness.run_on("cuda", functools.partial(step, call), arrays)
    assert not results["var"].any()
    np.testing.assert_array_equal(
        results["y"], np.tile(arrays["bias"].astype("bfloat16"), (101, 1))
    )


@pytest.mark.parametrize(("name", "spoilt"), [("x", slice(None)), ("weights", 3), ("scale", 3)])
def test_a_nan_goes_where_it_would_with_the_layers_apart(name, spoilt):
    call, arrays = draw(70, 16, 40, "bfloat16", activation="silu")
    arrays[name][3 if name == "scale" else (5, 3)] = np.nan
    formula = call.with_settings(implementation="xla")
    expected = harness.run_on("xla", functools.partial(step, formula), arrays)
    actual = harness.run_on("cuda", functools.partial(step, call), arrays)
    assert np.isnan(actual["y"][:, spoilt]).all()
    for key in expected:
        np.testing.assert_array_equal(np.isnan(actual[key]), np.isnan(expected[key]), key)


def test_float16_gradients_of_any_size():
    for size in 1e-3, 1e3:
        call, arrays = draw(200, 16, 40, "float16")
        arrays["dy"] = (size * (arrays["dy"] + exact(call, arrays)["y"] / 4)).astype("float16")
        assert errors(call, arrays, harness.LINEAR)["dx"] < 1e-3


@pytest.mark.gpu
def test_every_run_gives_the_same_bits_in_a_cuda_graph_too(tmp_path):
    call, arrays = draw(50_000, 64, 256, "bfloat16", activation="relu", cotangents=2)
    lowered = jax.jit(functools.partial(step, call)).lower(arrays)
    graphed = lowered.compile({"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)})
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    before, _, inside = thunks.read_text().partition("kCommandBuffer")
    assert "kCustomCall" not in before
    assert sum("kCustomCall" in line for line in inside.splitlines()) == 4
    arrays = jax.device_put(arrays)
    first = lowered.compile({"xla_gpu_enable_command_buffer": ""})(arrays)
    for results in [graphed(arrays) for _ in range(20)]:
        assert all(jnp.array_equal(results[name], first[name]) for name in first)


@pytest.mark.parametrize(
    ("x", "weights", "message"),
    [
        ((4, 12), (12, 8), "multiples of 8"),
        ((4, 8), (16, 8), "weights must be"),
        ((0, 8), (8, 8), "must not be empty"),
        ((4, 1024), (1024, 8), "does not fit"),
    ],
)
def test_a_malformed_call_is_an_error(x, weights, message):
    types = [jax.ShapeDtypeStruct((8,), "f4")] * 3 + [jax.ShapeDtypeStruct((16,), "u1")]
    call = jax.ffi.ffi_call("jax_cudnn_bn_cuda_linear_moments_v1", types)
    zero = np.float32(0)
    attributes = {"epsilon": zero, "parameter": zero, "activation": "none", "optional": ""}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(np.ones(x, "f2"), np.ones(weights, "f2"), **attributes))
