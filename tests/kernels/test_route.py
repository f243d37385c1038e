"""Which backend a program lowered for CUDA holds, and that `explain` says the same. No GPU runs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from jax_cudnn_bn import _api
from jax_cudnn_bn._kernels import table
from jax_cudnn_bn._ops.call import Call, Norm, Surroundings
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn.linen import BatchNorm
from tests.support import harness

pytestmark = pytest.mark.extension

X = jax.ShapeDtypeStruct((8, 6, 5, 16), jnp.bfloat16)
CUDA, CUDNN = harness.fused("cuda"), harness.fused("cudnn")
PADDING, BY_CHANNEL = np.ones((8, 1, 1, 1), bool), np.ones(16, bool)


def lowered(norm, x=X):
    def both_passes(x):
        y, pullback = jax.vjp(norm, x, np.ones(16, np.float32))
        return y, pullback(y)

    return harness.lowered_for_cuda(both_passes, x)


def call(training=True, **options):
    if training:
        return lambda x, scale=None: bn.batch_norm_training(x, scale, **options)[0]
    return lambda x, scale: bn.batch_norm_inference(x, scale, None, scale, scale, **options)


@pytest.mark.parametrize(
    ("options", "settings", "launches"),
    [
        ({}, {}, CUDA),
        ({"activation": "silu", "mask": PADDING}, {}, CUDA),
        ({"mask": BY_CHANNEL}, {}, {}),
        ({"dtype": jnp.float32}, {}, CUDA),
        ({"dtype": jnp.float16}, {}, {"cuda_moments": 1}),
        ({"dtype": jnp.float32, "mask": PADDING}, {}, {"cuda_moments": 1}),
        ({"activation": jax.nn.mish}, {}, CUDA),
        ({"activation": jnp.tanh}, {}, {"cuda_moments": 1}),
        ({"dtype": jnp.float32}, {"implementation": "cuda"}, CUDA),
        ({"training": False}, {}, {}),
        (
            {"training": False},
            {"implementation": "cuda"},
            {"cuda_normalise": 1, "cuda_gradient_sums": 1},
        ),
        ({"training": False}, {"implementation": "cudnn"}, {"cudnn_inference": 1}),
        ({"implementation": "cudnn", "activation": "relu"}, {"implementation": "xla"}, CUDNN),
        ({"mode": "spatial"}, {}, CUDNN),
        ({"mode": "persistent", "mask": PADDING}, {}, CUDA),
        ({"mode": "persistent"}, {"implementation": "cuda"}, CUDA),
        ({"mode": "persistent"}, {"implementation": "xla"}, {}),
        ({}, {"workspace_limit": 0}, {}),
        ({}, {"workspace_limit": 2**24}, CUDA),
        ({}, {"forward_mode": True}, CUDA),
    ],
    ids=lambda value: ",".join(value) or "none",
)
def test_the_program_holds_what_explain_says(options, settings, launches):
    with bn.config.override(**settings):
        assert harness.launches(lowered(call(**options))) == launches
    plan = bn.explain(X, platform="cuda", **settings | options)
    said = {f"{choice.backend}_{pass_}" for pass_, choice in plan.passes.items()}
    said = {name.replace("cudnn_normalise", "cudnn_inference") for name in said}
    assert {name for name in said if not name.startswith("xla")} == set(launches)
    for choice in plan.passes.values():
        assert {choice.backend, *choice.reasons} == {"cuda", "cudnn", "xla"}


def test_float64_goes_to_xla():
    x = jax.ShapeDtypeStruct((8, 16), np.float64)
    with jax.enable_x64(True):
        assert harness.launches(lowered(call(), x)) == {}
        assert "not float64" in str(bn.explain(x, platform="cuda"))


def test_a_layer_with_no_activation_takes_only_the_moments_kernel():
    layer = BatchNorm(False, dtype=X.dtype)
    text = lowered(lambda x, _: layer.init_with_output(jax.random.key(0), x)[0])
    assert harness.launches(text) == {"cuda_moments": 1}
    plan = bn.explain(X, platform="cuda", layer=True)
    assert [name for name, choice in plan.passes.items() if choice.backend != "xla"] == ["moments"]
    assert bn.explain(X, platform="cuda", layer=True, activation="relu").backends == {"cuda"}


@pytest.mark.parametrize(("rows", "launches"), [(1024, {}), (1025, {"cuda_moments": 1})])
def test_on_a_small_dense_batch_it_takes_none(rows, launches):
    x, layer = jax.ShapeDtypeStruct((rows, 16), X.dtype), BatchNorm(False, dtype=X.dtype)
    text = lowered(lambda x, _: layer.init_with_output(jax.random.key(0), x)[0], x)
    assert harness.launches(text) == launches
    assert ("cuda" in bn.explain(x, platform="cuda", layer=True).backends) == bool(launches)


@pytest.mark.parametrize(
    ("keyword", "hint"), [("activaton", "Did you mean 'activation'"), ("surroundings", "neither")]
)
def test_explain_refuses_a_keyword_that_no_call_takes(keyword, hint):
    with pytest.raises(TypeError, match=f"explain got the keyword '{keyword}'.*{hint}"):
        bn.explain(X, **{keyword: None})


@pytest.mark.parametrize("implementation", ["cuda", "cudnn"])
def test_attributes_describe_the_problem(implementation):
    text = lowered(call(implementation=implementation, epsilon=0.25, activation="relu"))
    calls = [line for line in text.splitlines() if "custom_call @jax_cudnn_bn" in line]
    assert len(calls) == 2
    for line in calls:
        assert re.search(r"epsilon = 2\.50*e-01", line)
        assert '"relu"' in line
        assert ('mode = "persistent"' in line) == (implementation == "cudnn")


@pytest.mark.parametrize(
    ("kernel_layout", "convolutions", "axis", "dims"),
    [
        ("auto", "none", 1, "1x8x6x80"),
        ("auto", "likely", 1, "1x640x6x1"),
        ("NHWC", "none", 1, "1x640x6x1"),
        ("NCHW", "seen", -1, "1x8x16x30"),
    ],
)
def test_kernel_layout_orders_the_kernels_axes(kernel_layout, convolutions, axis, dims):
    def measure(x):
        return _api.measure(
            {"x": x}, axis=axis, surroundings=Surroundings(convolutions=convolutions)
        )

    with bn.config.override(kernel_layout=kernel_layout):
        assert f"(tensor<{dims}xbf16>) -> (" in harness.lowered_for_cuda(measure, X)


def test_nothing_but_reshapes_surrounds_the_kernels():
    def both_passes(x, scale, bias, residual, dy):
        def norm(x, scale, bias, residual):
            return bn.batch_norm_training(x, scale, bias, residual=residual, activation="relu")

        y, pullback, batch = jax.vjp(norm, x, scale, bias, residual, has_aux=True)
        return y, batch, pullback(dy)

    vector = np.ones(16, np.float32)
    text = harness.lowered_for_cuda(both_passes, X, vector, vector, X, X)
    assert set(re.findall(r"stablehlo\.(\w+)", text)) == {
        "custom_call",
        "reshape",
        "optimization_barrier",
    }


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ({"implementation": "cuda", "mask": BY_CHANNEL}, {}, "masks"),
        ({"implementation": "cudnn", "mask": PADDING}, {}, "mask"),
        ({"implementation": "cuda"}, {"workspace_limit": 16}, "over workspace_limit=16"),
    ],
)
def test_a_named_implementation_explains_its_refusal(options, settings, reason):
    with bn.config.override(**settings), pytest.raises(bn.UnsupportedError, match=reason) as raised:
        lowered(call(**options))
    assert "implementation='auto'" in str(raised.value)
    assert bn.explain(X, platform="cuda", **options, **settings).error == str(raised.value)


@pytest.mark.parametrize("implementation", ["cuda", "cudnn"])
def test_the_platform_is_the_lowerings_not_the_default_devices(implementation):
    traced = jax.jit(call(implementation=implementation)).trace(X)
    with pytest.raises(bn.UnsupportedError, match="not on tpu"):
        traced.lower(lowering_platforms=("tpu",))
    assert (
        harness.launches(jax.jit(call()).trace(X).lower(lowering_platforms=("tpu",)).as_text())
        == {}
    )


def test_cudnn_cannot_synchronise_devices_so_auto_takes_the_kernels():
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, P("data")))
    assert harness.launches(lowered(call(mode="persistent"), x)) == harness.SPLIT
    with pytest.raises(bn.UnsupportedError, match="cannot stop between"):
        lowered(call(implementation="cudnn"), x)
    explain = functools.partial(bn.explain, platform="cuda", mode="persistent")
    for plan in (explain(x), explain(X, axis_name="data")):
        assert {f"{choice.backend}_{name}" for name, choice in plan.passes.items()} == {
            *harness.SPLIT
        }


def test_explain_prints_each_pass_and_defaults_to_this_machine():
    text = str(bn.explain(X, platform="cuda", residual=True, activation="relu", mode="persistent"))
    assert "forward: cudnn\n    not cuda: cudnn comes first" in text
    assert "persistent mode (fusion: add_relu)" in text
    assert "run in plain JAX" in text
    assert bn.explain(X).backends == {"cuda" if harness.has_gpu() else "xla"}
    with pytest.raises(ValueError, match="platform must be"):
        bn.explain(X, platform="cdua")


@pytest.mark.parametrize("rows", [1, 100, 10_000, 1_000_000])
def test_scratch_memory_shrinks_with_x(rows):
    x = jax.ShapeDtypeStruct((rows, 256), "float32")
    problem = Problem.of(Call(Norm((1,), x.dtype)), {"x": x})
    scratch = table.BACKENDS["cuda"].workspace_bytes("forward", problem)
    assert 0 < scratch <= x.size * x.dtype.itemsize // (4 if rows < 10_000 else 32)
