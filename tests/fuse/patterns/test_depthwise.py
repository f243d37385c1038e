"""`fuse` gives a depthwise layer the work of the norms beside it."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.nn import relu6, silu

import jax_cudnn_bn as bn
from tests.support import emulator, harness, schemes
from tests.support.comparison import BF16, assert_same, compare, compare_fused, with_gradients
from tests.support.depthwise_cases import BOTH, Block, applied, depthwise_calls, variables_of
from tests.support.layer_cases import normal, perturbed, strict_promotion
from tests.support.transformations import TRANSFORMATIONS

KEY, X = jax.random.key(0), normal(0, (8, 5, 6, 8))
PARAMETERS = normal(1, (3, 3, 1, 8)) / 3, normal(2, 8), normal(3, 8)
LAYOUTS = "NHWC", "HWIO", "NHWC"

pytestmark = pytest.mark.usefixtures("all_backends", "exact_products")


def layer(x, taps, strides=(1, 1), padding="SAME", **options):
    options |= {"dimension_numbers": LAYOUTS, "feature_group_count": x.shape[-1]}
    return lax.conv_general_dilated(x, taps.astype(x.dtype), strides, padding, **options)


def unit(x, parameters, axis_name=None, is_frozen=False):
    taps, scale, bias = parameters

    def norm(x):
        if is_frozen:
            return bn.batch_norm_inference(x, scale, bias, bias / 2, 1 + scale**2)
        return bn.batch_norm_training(x, scale, bias, axis_name=axis_name)[0]

    return silu(norm(layer(relu6(norm(x)), taps)))


def described(function, *args):
    return [(call.before, call.absorbed) for call in bn.fuse(function).report(*args).calls]


def assert_carries_both(step, model, *args):
    """`step(model, *args)` is differentiated in all its arguments but the model."""
    plain = with_gradients(functools.partial(step, model))
    expected = jax.jit(plain)(*args)
    fused = functools.partial(step, bn.fuse(model))
    outcome = harness.run(with_gradients(fused), *args)
    assert depthwise_calls(outcome.launches) == BOTH
    first, second = bn.report(fused, *args).calls
    assert first.absorbed[-1] == second.before[0] == "depthwise"
    assert_same(outcome.result, expected, 2e-4)


either_mode = pytest.mark.parametrize("trains", [True, False], ids=["training", "frozen"])


@either_mode
def test_linen(trains):
    kind = "training" if trains else "frozen"
    model = Block(kind, kind, strides=2)
    assert_carries_both(lambda m, *args: applied(m)(*args), model, variables_of(model, X), X)


@either_mode
def test_nnx(trains):
    rngs = nnx.Rngs(0)
    norm = functools.partial(nnx.BatchNorm, 8, use_running_average=not trains, rngs=rngs)
    convolution = nnx.Conv(8, 8, (5, 5), feature_group_count=8, use_bias=False, rngs=rngs)
    model = nnx.Sequential(norm(), silu, convolution, norm(), silu)

    def step(model, parameters, x):
        model = nnx.clone(model)
        nnx.update(model, parameters)
        return model(x)

    assert_carries_both(step, model, perturbed(nnx.state(model, nnx.Param)), X)


@pytest.mark.parametrize("fuses_inside", [False, True])
@either_mode
def test_equinox_with_channels_first(trains, fuses_inside):
    def make():
        norm = functools.partial(eqx.nn.BatchNorm, 8, "batch", mode="batch", inference=not trains)
        convolution = eqx.nn.Conv2d(8, 8, 3, padding=1, groups=8, use_bias=False, key=KEY)
        return eqx.nn.Sequential([norm(), eqx.nn.Lambda(relu6), convolution, norm()])

    net, state = eqx.nn.make_with_state(make)()
    state = jax.tree.map(jnp.ones_like, state)
    arrays, static = eqx.partition(net, eqx.is_inexact_array)

    def example(arrays, x):
        return eqx.combine(arrays, static)(x, jax.tree.map(jnp.copy, state))[0]

    spread = functools.partial(jax.vmap, in_axes=(None, 0), axis_name="batch")
    args = perturbed(arrays), X.transpose(0, 3, 1, 2)
    if fuses_inside:
        assert_carries_both(lambda f, *args: spread(f)(*args), example, *args)
    else:
        assert_carries_both(lambda f, *args: f(*args), spread(example), *args)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@either_mode
def test_haiku(trains, layout):
    def forward(x, trains):
        def norm(x):
            return hk.BatchNorm(True, True, 0.9, data_format=layout)(x, trains)

        convolution = hk.DepthwiseConv2D(1, 3, 2, with_bias=False, data_format=layout)
        return relu6(norm(convolution(relu6(norm(x)))))

    net, x = hk.transform_with_state(forward), X if layout == "NHWC" else X.transpose(0, 3, 1, 2)
    parameters, state = perturbed(net.init(KEY, x, True))
    assert_carries_both(lambda m, p, x: m.apply(p, state, None, x, trains)[0], net, parameters, x)


@either_mode
def test_keras_behind_an_explicit_pad(trains):
    layers = keras.layers
    model = keras.Sequential(
        [
            *(keras.Input(X.shape[1:]), layers.BatchNormalization(), layers.ReLU(6.0)),
            layers.ZeroPadding2D(((0, 1), (1, 1))),
            layers.DepthwiseConv2D(3, 2, use_bias=False),
            *(layers.BatchNormalization(), layers.ReLU(6.0)),
        ]
    )
    learnt, fixed = (
        [v.value for v in variables]
        for variables in (model.trainable_variables, model.non_trainable_variables)
    )

    def step(model, learnt, x):
        return model.stateless_call(learnt, fixed, x, training=trains)[0]

    assert_carries_both(step, model, perturbed(learnt), X)


@pytest.mark.parametrize("padding", ["SAME", "CAUSAL"])
def test_a_conformer_with_a_padding_mask(padding):
    x, mask = normal(0, (3, 40, 8)), np.arange(40)[:, None] < np.reshape([40, 9, 25], (3, 1, 1))
    model = Block(None, window=(31,), padding=padding, second=silu)

    def function(variables, x):
        return applied(model)(variables, x * mask, mask)

    outcome = compare_fused(function, variables_of(model, x), x, tolerance=1e-4)
    assert depthwise_calls(outcome.launches) == BOTH


def test_a_separable_convolution_has_no_norm_after_it():
    def xception(x, parameters, weights):
        h = jax.nn.relu(bn.batch_norm_training(x, *parameters[1:])[0])
        return bn.batch_norm_training(layer(h, parameters[0]) @ weights)[0]

    args = X, PARAMETERS, normal(4, (8, 8))
    assert described(xception, *args) == [((), ("relu", "depthwise")), ((), ())]
    assert depthwise_calls(compare_fused(xception, *args, tolerance=1e-4).launches) == BOTH


@pytest.mark.parametrize("layouts", [LAYOUTS, ("NCHW", "OIHW", "NHWC")])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_pointwise_convolutions_beside_it_become_products(monkeypatch, is_frozen, layouts):
    def function(x, parameters, weights):
        h = unit(x, parameters, is_frozen=is_frozen).transpose(list(map("NHWC".index, layouts[0])))
        weights = weights.transpose(list(map("HWIO".index, layouts[1])))
        return lax.conv_general_dilated(h, weights, (1, 1), "SAME", None, None, layouts)

    args = X, PARAMETERS, normal(4, (1, 1, 8, 16))
    for disable, stays in [((), False), ("product", True)]:
        fused = bn.fuse(function, disable=disable)
        assert (
            "1x1x8x16" in _convolutions(fused, *args) or "16x8x1x1" in _convolutions(fused, *args)
        ) == stays
    harness.take_cuda_branches(monkeypatch)
    compare_fused(function, *args, tolerance=1e-4)


def _convolutions(function, *args):
    lines = harness.lowered_for_cuda(function, *args).splitlines()
    return "".join(line for line in lines if "stablehlo.convolution" in line)


def test_a_chain_of_layers_shares_its_norms():
    def chain(x, parameters):
        for _ in range(3):
            x = silu(bn.batch_norm_training(layer(x, parameters[0]), *parameters[1:])[0])
        return x

    launches = compare_fused(chain, X, PARAMETERS, tolerance=1e-4).launches
    assert depthwise_calls(launches) == dict.fromkeys(BOTH, 3)
    assert "cuda_moments" not in launches and launches["cuda_normalise"] == 1


@pytest.mark.parametrize("kind", ["training", "frozen"])
def test_an_input_that_is_read_elsewhere_is_written(kind):
    model = Block(kind, kind, tail=lambda y, h: y * h)
    args = variables_of(model, X), X
    assert described(applied(model), *args)[0][1] in [("relu6",), ()]
    assert depthwise_calls(compare_fused(applied(model), *args, tolerance=1e-4).launches) == BOTH


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme_is_right_and_data_parallel_ones_stay_on_the_kernels(
    host_kernels, scheme, is_frozen
):
    model = functools.partial(unit, is_frozen=is_frozen)
    outcome = schemes.run(scheme, model, X, PARAMETERS, bn.fuse)
    if scheme in (*schemes.DATA_PARALLEL, "vmap shared"):
        assert depthwise_calls(outcome.launches) == BOTH
    assert all(size < X.size // harness.HOST_DEVICES // 2 for _, size in outcome.collectives)
    # JAX cannot differentiate a depthwise convolution on Explicit axes.
    expected = schemes.run(scheme.replace("Explicit", "Auto"), model, X, PARAMETERS)
    assert_same(outcome.result, expected.result, 1e-4)


@pytest.mark.parametrize("spec", [(None, "part"), (None, None, None, "part")])
def test_other_shardings_are_right(host_kernels, spec):
    x, kind = normal(0, (2, 8, 6, 8)), jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((harness.HOST_DEVICES,), ("part",), (kind,), devices=host_kernels)
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec))), PARAMETERS
    functions = with_gradients(bn.fuse(unit)), with_gradients(unit)
    compare(*functions, x, PARAMETERS, placed=placed, tolerance=1e-4)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(name, is_frozen):
    model = functools.partial(unit, is_frozen=is_frozen)
    compare_fused(model, X[:2], PARAMETERS, transform=TRANSFORMATIONS[name], tolerance=2e-4)


@pytest.mark.parametrize("kind", ["training", "frozen"])
def test_stock_layers_keep_forward_mode_and_strict_promotion(kind):
    model = Block(kind, kind, dtype=BF16)
    args = variables_of(model, X), X.astype(BF16)

    def function(variables, x):
        return applied(model.clone(dtype=x.dtype))(variables, x)[0]

    compare_fused(function, *args, transform=lambda f: lambda *args: jax.jvp(f, args, args))
    with strict_promotion():
        ours = bn.fuse(functools.partial(unit, is_frozen=kind == "frozen"))
        assert depthwise_calls(harness.run(with_gradients(ours), args[1], PARAMETERS).launches)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_fusing_twice_changes_nothing(is_frozen):
    once = bn.fuse(functools.partial(unit, is_frozen=is_frozen))
    outcome = compare_fused(once, X, PARAMETERS)
    assert outcome.launches == harness.run(with_gradients(once), X, PARAMETERS).launches
    assert len(bn.fuse(once).report(X, PARAMETERS).calls) == 2


def test_an_export_keeps_the_kernels():
    step = jax.jit(with_gradients(bn.fuse(unit)))
    exported = jax.export.export(step, disabled_checks=bn.export_safety_checks())(X, PARAMETERS)
    assert depthwise_calls(harness.launches(exported.mlir_module())) == BOTH
    assert_same(exported.call(X, PARAMETERS), step(X, PARAMETERS))


def test_it_can_be_turned_off():
    step = with_gradients(bn.fuse(unit, disable="depthwise"))
    assert harness.run(step, X, PARAMETERS).launches == dict.fromkeys(harness.FUSED, 2)


@pytest.mark.parametrize(
    ("channels", "taps", "options", "settings", "reason"),
    [
        (12, (3, 3, 1, 12), {}, {}, "multiples of 8"),
        (8, (4, 4, 1, 8), {}, {}, "squares of 3, 5 or 7"),
        (8, (1, 33, 1, 8), {}, {}, "lines of up to 32"),
        (8, (3, 3, 1, 8), {"strides": (3, 3)}, {}, "a stride of 2"),
        (8, (3, 3, 1, 8), {"padding": [(3, 3)] * 2}, {}, "as wide as its window"),
        (8, (3, 3, 1, 8), {"padding": [(1, 1)] * 2, "lhs_dilation": (2, 2)}, {}, "transposed"),
        (8, (3, 3, 1, 16), {}, {}, "several channels of each"),
        (8, (3, 3, 1, 8), {}, {"implementation": "xla"}, "implementation is 'xla'"),
        (8, (3, 3, 1, 8), {}, {"mode": "persistent"}, "on cuDNN"),
    ],
)
def test_the_report_says_why_a_layer_stays(channels, taps, options, settings, reason):
    def function(x, taps):
        return layer(relu6(bn.batch_norm_training(x)[0]), taps, **options)

    args = normal(0, (2, 6, 6, channels)), normal(1, taps)
    with bn.config.override(**settings):
        (call,) = bn.fuse(function).report(*args).calls
        # With or without `fuse`, XLA makes a call that cuDNN rejects of the transposed layer's
        # gradient.
        with emulator.cuda_on_cpu(), jax.default_device(jax.devices("cpu")[0]):
            assert not depthwise_calls(compare_fused(function, *args).launches)
    assert call.absorbed == ("relu6",)
    assert any("depthwise layer near it stays" in n and reason in n for n in call.notes)


def test_a_function_that_the_kernels_lack_fuses_with_the_norm_after_the_layer():
    def function(x, parameters):
        return jnp.tanh(jax.nn.standardize(layer(x, parameters[0]), (0, 1, 2)))

    assert compare_fused(function, X, PARAMETERS, tolerance=2e-4).launches == BOTH
