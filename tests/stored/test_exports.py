"""Programs that each release exported run on today's kernels, and compute what they did."""

import pathlib

import jax
import jax.numpy as jnp
import pytest

import jax_cudnn_bn as bn
from tests.stored import programs
from tests.support import harness
from tests.support.comparison import assert_close, compare, with_gradients
from tests.support.reference import operands, plain

ARGS = operands((6, 5, 16))
SIX = harness.FUSED | harness.SPLIT
CUDNN = harness.fused("cudnn") | {"cudnn_inference": 1}


def stored(name):
    path = pathlib.Path(programs.__file__).parent / f"{name}.export"
    return jax.export.deserialize(bytearray(path.read_bytes()))


def on_xla(function):
    return bn.config.override(implementation="xla")(lambda *args: function(*args))


@pytest.mark.parametrize(
    ("name", "function", "args", "launches"),
    [
        ("v1/six_kernels", programs.six_kernels(plain), ARGS, SIX),
        ("v2/six_kernels", programs.six_kernels(plain), ARGS, SIX),
        ("v2/with_gelu", programs.with_gelu, ARGS, SIX),
        pytest.param(
            *("v2/cudnn", programs.training_and_inference(plain), ARGS, CUDNN),
            marks=pytest.mark.extension,
        ),
        (
            "v2/linear",
            with_gradients(programs.linear),
            programs.linear_arguments(),
            harness.LINEAR | harness.FUSED,
        ),
        (
            "v2/pool_and_activated",
            with_gradients(programs.pool_and_activated),
            programs.pool_arguments(),
            harness.ACTIVATED | harness.POOLED,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_still_runs(all_backends, any_layer_pays, name, function, args, launches):
    tolerance = 1e-4 if "pool" in name else 2e-5
    outcome = compare(stored(name).call, on_xla(function), *args, tolerance=tolerance)
    assert outcome.launches == launches


@pytest.mark.extension
@pytest.mark.parametrize("backend_name", ["cuda", "cudnn"])
@pytest.mark.parametrize("name", ["in_place", "shifted_in_place"])
def test_the_first_release_may_hand_over_slices(all_backends, name, backend_name):
    """It has no barriers, so on a GPU its calls get buffers that overlap or are misaligned."""
    exported = stored(f"v1/{name}_{backend_name}")
    outcome = harness.run(exported.call, *map(jnp.array, programs.slices()), donate_argnums=(0, 1))
    assert outcome.backends == {backend_name}
    assert_close(
        outcome.result, on_xla(getattr(programs, name))(*map(jnp.array, programs.slices()))
    )
