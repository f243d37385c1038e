"""cuDNN's custom calls, made by hand: wrong ones are errors, and the scratch bounds hold."""

import contextlib
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_bn._kernels.cudnn_request import training_request
from jax_cudnn_bn._ops.activations import BY_NAME
from jax_cudnn_bn._ops.call import Call, Norm
from jax_cudnn_bn._ops.problem import Problem
from tests.support import harness, mock_cudnn

X = (40, 8, 1)


@pytest.fixture(autouse=True, scope="module")
def cudnn():
    with contextlib.nullcontext() if harness.has_gpu() else mock_cudnn.cudnn_on_cpu():
        yield


def call(target, operands, results, aliases=None, **attributes):
    """Each buffer is a shape and a type, or None to leave it out."""
    types = [jax.ShapeDtypeStruct(*result) for result in results.values() if result]
    function = jax.ffi.ffi_call(
        f"jax_cudnn_bn_cudnn_{target}_v1", types, input_output_aliases=aliases
    )
    arrays = [jax.device_put(np.zeros(*operand)) for operand in operands.values() if operand]
    return jax.block_until_ready(function(*arrays, **attributes))


def training(target, shape=X, dtype="float32", aliased=True, **changes):
    full, channel = (shape, dtype), (shape[1:2], "float32")
    running, scratch = ((2, shape[1]), "float32"), ((2**17,), "uint8")
    if target == "forward":
        operands = {
            "x": full,
            "scale": channel,
            "bias": channel,
            "zeros": running,
            "residual": None,
        }
        results = {"y": full, "mean": channel, "running": running, "saved": scratch}
    else:
        operands = {"x": full, "dy": full, "scale": channel, "bias": channel, "mean": channel}
        operands |= {"saved": scratch, "y": None}
        results = {"dx": full, "dscale": channel, "dbias": channel}
    results |= {"workspace": scratch, "dresidual": None}
    attributes = {"epsilon": np.float64(1e-5), "mode": "persistent", "fusion": "none"}
    for part in (operands, results, attributes):
        part.update({name: changes[name] for name in part.keys() & changes.keys()})
    aliases = {3: 2} if aliased and target == "forward" else None
    return call(target, operands, results, aliases, **attributes)


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("forward", {"scale": ((1,), "float32")}, r"scale must be F32\[8\], but is F32\[1\]"),
        ("forward", {"bias": ((8,), "float16")}, r"bias must be F32\[8\], but is F16\[8\]"),
        ("forward", {"y": ((39, 8, 1), "float32")}, r"y must be F32\[40,8,1\]"),
        ("forward", {"shape": (40, 8)}, "x must have rank 3"),
        ("forward", {"dtype": "int32"}, "x must be F16, BF16, F32 or F64, but is S32"),
        ("forward", {"saved": ((4,), "uint8")}, "saved must hold 32 bytes, but holds 4"),
        ("forward", {"workspace": ((1,), "uint8")}, r"needs a workspace of \d+ .* given 1 and"),
        ("forward", {"aliased": False}, "running must alias its result"),
        ("forward", {"epsilon": np.float64(-1)}, "epsilon must be finite and not negative"),
        ("forward", {"epsilon": "small"}, "Wrong attribute type"),
        ("forward", {"mode": "fast"}, "mode must be .*, but is 'fast'"),
        ("forward", {"fusion": "gelu"}, "fusion must be .*, but is 'gelu'"),
        ("forward", {"fusion": "add_relu"}, "residual is missing"),
        ("forward", {"residual": (X, "float32")}, "residual is not for this fusion"),
        ("forward", {"shape": (4, 8, 5), "mode": "per_activation"}, "last size to be 1"),
        ("forward", {"mode": "spatial", "fusion": "relu"}, r"cudnn\w+ failed with CUDNN_STATUS_"),
        ("backward", {"dy": ((4, 8, 1), "float32")}, r"dy must be F32\[40,8,1\]"),
        ("backward", {"dscale": ((4,), "float32")}, r"dscale must be F32\[8\]"),
        ("backward", {"fusion": "relu"}, "y is missing"),
        ("backward", {"fusion": "add_relu", "y": (X, "float32")}, "dresidual is missing"),
    ],
)
def test_a_malformed_call_is_an_error_and_the_next_call_works(target, changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        training(target, **changes)
    np.testing.assert_array_equal(training(target)[0], np.zeros(X))


def test_inference_refuses_short_statistics():
    full, channel = (X, "float32"), ((8,), "float32")
    operands = {"x": full, "scale": channel, "bias": channel, "mean": channel}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"var must be F32\[8\]"):
        call("inference", operands | {"var": ((1,), "float32")}, {"y": full}, epsilon=np.float64(0))


@pytest.mark.parametrize(
    "shape", [(2, 4), (100, 3), (513, 68), (9, 70_000), (6272, 512), (400_000, 35), (900_000, 2)]
)
def test_the_scratch_bounds_cover_what_cudnn_asks_for(shape):
    """Offers no workspace, and reads the true sizes from the error."""
    fusions = [(None, False), ("relu", False), ("relu", True)]
    for dtype, (activation, residual) in itertools.product([jnp.bfloat16, jnp.float32], fusions):
        norm = Norm((1,), np.dtype(dtype), activation=BY_NAME.get(activation))
        problem = Problem.of(Call(norm), {"x": jax.ShapeDtypeStruct(shape, dtype)})
        problem = problem.with_norm(residual_dtype=dtype if residual else None)
        plan = training_request(problem)
        full = (plan.shape, dtype)
        changes = {"fusion": plan.fusion, "workspace": ((0,), "uint8")}
        changes["saved"] = ((plan.saved_bytes(problem.stats_dtype),), "uint8")
        changes |= {"y": full} if plan.fusion != "none" else {}
        changes |= {"residual": full, "dresidual": full} if plan.fusion == "add_relu" else {}
        for target in ("forward", "backward"):
            own = changes | ({"dresidual": None} if target == "forward" else {})
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="needs a") as error:
                training(target, plan.shape, dtype, **own)
            sizes = re.search(r"of (\d+) bytes .* of (\d+), .* and (\d+)", str(error.value))
            workspace, reserve, reserve_given = map(int, sizes.groups())
            print(shape, problem.dtype, plan.fusion, target, workspace, reserve)
            assert workspace <= plan.workspace_bytes
            assert reserve <= reserve_given
