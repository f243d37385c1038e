"""`fuse` finds group and instance norms, merges what lies around them, and changes nothing."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jax_cudnn_bn as bn
from tests.support import group_norms, harness, schemes
from tests.support.comparison import (
    assert_close,
    assert_within_twice_the_error,
    compare,
    compare_fused,
    with_gradients,
)
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

pytestmark = pytest.mark.filterwarnings("ignore:fuse (found no|left every)")

X = normal(0, (4, 6, 4, 16)) + normal(1, (4, 1, 1, 16))
SCALE, BIAS = normal(2, 16), normal(3, 16)
LINEN = group_norms.GROUP["linen"]
LAYOUTS = "NHWC", "HWIO", "NHWC"
KINDS = {"group": group_norms.GROUP, "instance": group_norms.INSTANCE}
LAUNCHES = {"group": harness.GROUP, "instance": harness.FUSED}


@pytest.fixture(autouse=True)
def any_size_pays():
    with bn.config.override(fuse="always"):
        yield


def calls(function, *args, **options):
    return bn.report(jax.jit(bn.fuse(function, **options)), *args, platform="cuda").calls


def activated(norm):
    return lambda *args: jax.nn.silu(norm(*args))


def convolved(x):
    """XLA holds its result channels last, so that a kernel needs no transposes."""
    weights = (normal(6, (3, 3, 16, 16)) / 12).astype(x.dtype)
    return lax.conv_general_dilated(
        x, weights, (1, 1), "SAME", None, None, LAYOUTS, 1, 1, "highest"
    )


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in KINDS for name in KINDS[kind]])
def test_each_spelling_is_one_kernel_each_way(all_backends, kind, name):
    function = activated(lambda x, *vectors: KINDS[kind][name](convolved(x), *vectors))
    (call,) = calls(function, X, SCALE, BIAS)
    assert (call.kind, call.absorbed) == (kind, ("silu",))
    assert compare_fused(function, X, SCALE, BIAS).launches == LAUNCHES[kind]


@pytest.mark.parametrize("name", group_norms.ALTERED)
def test_near_misses_keep_their_meaning(all_backends, name):
    compare_fused(activated(group_norms.ALTERED[name]), X, SCALE, BIAS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.LayerNorm().apply({"params": {"scale": SCALE, "bias": BIAS}}, x),
        lambda x: nn.RMSNorm().apply({"params": {"scale": SCALE}}, x),
        lambda x: jax.nn.standardize(x) * (1 + X[:, :1, :1]) + X[:, 1:2, :1],
        lambda x: jax.nn.standardize(x, (1, 2, 3)),
        lambda x: jax.nn.standardize(x, (1, 2, 3)) * X[0] + X[1],
        lambda x: jax.nn.standardize(x, 1) * SCALE[:6, None, None],
        lambda x: jax.nn.standardize(x[0], 1) * SCALE[:4, None],
        lambda x: jax.nn.standardize(x.reshape(4, 6, 4, 2, 8)).reshape(x.shape) * SCALE,
        lambda x: lax.conv(X[:, :, :, :4], jax.nn.standardize(x, (1, 2, 3)), (1, 1), "SAME"),
    ],
)
def test_layer_norms_and_standardised_weights_stay_with_xla(function):
    assert not calls(activated(function), X)


def test_it_can_be_disabled():
    for kind in KINDS.values():
        assert not calls(activated(kind["linen"]), X, SCALE, BIAS, disable="group norm")


def _nnx(kind):
    rngs = nnx.Rngs(0)
    layer = nnx.GroupNorm(16, 4, rngs=rngs) if kind == "group" else nnx.InstanceNorm(16, rngs=rngs)
    definition, state = nnx.split(layer)
    return lambda state, x: nnx.merge(definition, state)(x), state


def _equinox(kind):
    def apply(layer, x):
        return jax.vmap(layer)(x.transpose(0, 3, 1, 2))

    return apply, eqx.nn.GroupNorm(4 if kind == "group" else 16, 16)


def _haiku(kind):
    def layer(x):
        return (hk.GroupNorm(4) if kind == "group" else hk.InstanceNorm(True, True))(x)

    model = hk.without_apply_rng(hk.transform(layer))
    return model.apply, model.init(jax.random.key(0), X)


def _keras(kind, axis=-1):
    layer = keras.layers.GroupNormalization(4 if kind == "group" else -1, axis)
    layer.build(np.moveaxis(X, -1, axis).shape)

    def apply(weights, x):
        return layer.stateless_call(weights, [], jnp.moveaxis(x, -1, axis))[0]

    return apply, [weight.value for weight in layer.weights]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("framework", [_nnx, _equinox, _haiku, _keras, lambda k: _keras(k, 1)])
def test_the_frameworks_layers(all_backends, framework, kind, dtype):
    apply, parameters = framework(kind)
    parameters = jax.tree.map(lambda a: a + normal(4, a.shape), parameters)
    arguments = parameters, X.astype(dtype)
    function = activated(lambda parameters, x: apply(parameters, convolved(x)))
    assert [call.kind for call in calls(function, *arguments)] == [kind]
    assert compare_fused(function, *arguments).launches == LAUNCHES[kind]


@pytest.mark.parametrize("rank", [1, 2])
def test_equinox_with_vmap_outside(all_backends, exact_products, rank):
    def outside(function):
        return with_gradients(jax.vmap(function))

    layer = eqx.nn.Conv(rank, 16, 16, 3, key=jax.random.key(0))
    function = activated(eqx.nn.Sequential([layer, eqx.nn.GroupNorm(4, 16)]))
    x = X.transpose(0, 3, 1, 2)
    outcome = compare_fused(function, x if rank == 2 else x[..., 0], transform=outside)
    assert outcome.launches == harness.GROUP


PARAMETERS = {
    "scale": SCALE,
    "bias": BIAS,
    "shift": normal(4, 16),
    "embedding": normal(5, (16, 48)) / 4,
}


def block(x, p, axis_name=None, norm=LINEN):
    """As in a diffusion model, where a time step's embedding goes in before the norm and after."""
    p = p | {name: p[name].astype(x.dtype) for name in ("shift", "embedding")}
    added, gain, shift = jnp.split(jnp.tanh(x[:, :1, :1]) @ p["embedding"], 3, -1)
    y = norm(jnp.sin(x) + p["shift"] + added, p["scale"], p["bias"])
    return jax.nn.silu(y * (1 + gain) + shift + x) * p["shift"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_diffusion_block_is_one_call(all_backends, exact_products, kind):
    def function(x, p):
        return block(x, p, norm=KINDS[kind]["linen"])

    (call,) = calls(function, X, PARAMETERS)
    assert (call.before, call.absorbed) == (("bias",), ("add", "silu"))
    assert compare_fused(function, X, PARAMETERS).launches == LAUNCHES[kind]


def test_the_bias_before_it_counts_where_the_kernel_gets_only_the_bare_norm(kernels):
    def function(x, shift):
        return jax.nn.relu(LINEN(jnp.sin(x) + shift, SCALE[:6], BIAS[:6]) * x[..., :1])

    arguments = X[..., :6], 3 * BIAS[:6]
    (call,) = calls(function, *arguments)
    assert (call.before, call.absorbed) == (("bias",), ("scale", "relu"))
    assert compare_fused(function, *arguments).launches == harness.GROUP


@pytest.mark.extension
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_autotuning_passes_over_cudnn(all_backends):
    with bn.config.override(autotune=True):
        compare_fused(activated(LINEN), X, SCALE, BIAS)


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_its_error_is_within_twice_the_original(all_backends, exact_products, dtype):
    def function(x, p):
        return block(x, p, norm=group_norms.GROUP["linen, two passes"])

    def run(function):
        step = jax.jit(lambda x, p, dy: (y := jax.vjp(function, x, p))[1](dy) + y[:1])
        return lambda *args: jax.device_get(step(*args))

    ours, theirs = run(bn.fuse(function)), run(function)

    def draw(seed):
        arguments = normal(seed, X.shape, dtype), PARAMETERS, normal(seed + 99, X.shape, dtype)
        with jax.enable_x64():
            exact = theirs(*jax.tree.map(np.float64, arguments))
        return ours(*arguments), theirs(*arguments), exact

    assert_within_twice_the_error(draw, float(jnp.finfo(dtype).eps))


def test_the_variance_stays_accurate_at_a_large_mean(all_backends):
    x, function = X + np.float32(3000), activated(LINEN)
    with jax.enable_x64():
        exact = jax.device_get(function(*map(np.float64, (x, SCALE, BIAS))))
    assert_close(harness.run_on("cuda", bn.fuse(function), x, SCALE, BIAS), exact, 2e-4)
    assert not np.allclose(function(x, SCALE, BIAS), exact, atol=1e-2)


@pytest.mark.parametrize("scheme", [s for s in schemes.ALL if "shared" not in s])
def test_every_device_and_example_keeps_its_one_kernel(host_kernels, exact_products, scheme):
    x = np.concatenate([X, -X])
    ours, plain = (schemes.run(scheme, block, x, PARAMETERS, wrap) for wrap in (bn.fuse, jax.jit))
    assert_close(ours.result, plain.result, 1e-4)
    assert ours.launches == harness.GROUP
    assert len(ours.collectives) <= len(plain.collectives)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(all_backends, exact_products, name):
    transform = TRANSFORMATIONS[name]
    compare(transform(bn.fuse(block)), transform(block), X, PARAMETERS, tolerance=1e-4)


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (activated(group_norms.GROUP["channels first"]), (4, 40, 16), "only with channels last"),
        (activated(group_norms.GROUP["channels first"]), X.shape, "only with channels last"),
        (activated(LINEN), (2, 3, 3, 66), "33 channels does not fit"),
        (lambda *args: jnp.tanh(LINEN(*args)), X.shape, "XLA can fuse the norm"),
        (activated(group_norms.ALTERED["masked"]), X.shape, "with a mask"),
        (activated(group_norms.ALTERED["ddof"]), X.shape, "biased variance"),
    ],
)
def test_what_one_kernel_cannot_take_stays_as_written(all_backends, function, shape, reason):
    arguments = normal(0, shape), normal(1, shape[-1]), normal(2, shape[-1])
    (call,) = calls(function, *arguments)
    assert (call.kind, call.passes) == ("group", ())
    assert reason in call.reason
    assert "batch_norm" not in str(jax.make_jaxpr(bn.fuse(function))(*arguments))


@pytest.mark.extension
def test_on_a_gpu_one_launch_repeats_the_parameters_of_several_norms():
    def model(x, vectors):
        for scale, bias in vectors:
            x = jax.nn.silu(LINEN(x, scale, bias))
        return x

    arguments = X, [(SCALE, BIAS)] * 5
    assert Program(bn.fuse(model), *arguments).others(1) == {"fusion": 1}
    assert Program(bn.fuse(model, disable="vectors"), *arguments).others(1) == {"fusion": 10}


def test_the_report_names_every_kind():
    def function(x):
        for norm in LINEN, group_norms.INSTANCE["linen"]:
            x = jax.nn.relu(norm(x, SCALE, BIAS))
        return bn.batch_norm_training(x)[0]

    text = str(bn.report(jax.jit(bn.fuse(function)), X, platform="cuda"))
    assert text.startswith("3 of 3 batch, group and instance norms run on kernels")
    assert "group norm + relu, on cuda" in text
    unfused = bn.report(jax.jit(jax.grad(lambda x: function(x).sum())), X, platform="cuda")
    assert [call.kind for call in unfused.calls] == ["group", "instance", "batch"]


@pytest.mark.extension
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_on_a_gpu_nothing_moves_between_it_and_its_convolutions(layout):
    def model(x, weights, p):
        def convolved(x):
            return lax.conv_general_dilated(
                x, weights, (1, 1), "SAME", dimension_numbers=(layout, "HWIO", layout)
            )

        if layout == "NHWC":
            return convolved(jax.nn.silu(LINEN(convolved(x) + p[0].astype(x.dtype), *p)))
        y = jax.vmap(eqx.nn.GroupNorm(32, 128, dtype=x.dtype))(convolved(x))
        return convolved(jax.nn.silu(y))

    shape = (8, 32, 32, 128) if layout == "NHWC" else (8, 128, 32, 32)
    x, weights = (jax.ShapeDtypeStruct(s, "bfloat16") for s in (shape, (3, 3, 128, 128)))
    step = jax.grad(lambda *args: bn.fuse(model)(*args)[0, 0, 0, 0].astype("f4"), (1, 2))
    program = Program(step, x, weights, [jax.ShapeDtypeStruct((128,), "f4")] * 2)
    assert program.launches == harness.GROUP
    # The cotangent, and with channels first x's own way in.
    assert program.others(x.size).get("fusion", 0) <= 1 + (layout == "NCHW")


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ((4, 16, 16, 64), "too small"),
        ((512, 4, 4, 256), "16 positions"),
        ((24, 29, 29, 36), "too small"),
        ((64, 8, 8, 64), None),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_norm_that_would_lose_stays_with_xla(kind, shape, reason):
    types = [jax.ShapeDtypeStruct(own, "f4") for own in (shape, shape[-1:], shape[-1:])]
    with bn.config.override(fuse="auto"):
        (call,) = calls(activated(KINDS[kind]["linen"]), *types)
    assert call.runs_on_kernels == (reason is None)
    assert reason is None or reason in call.reason
