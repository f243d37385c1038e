"""`fuse` gives a narrowing 1×1 or dense layer the work of the norms beside it."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import identity, relu, relu6

import jax_cudnn_bn as bn
from tests.support import harness, products, schemes
from tests.support.comparison import (
    BF16,
    assert_same,
    compare,
    compare_fused,
    with_gradients,
)
from tests.support.layer_cases import normal, strict_promotion
from tests.support.transformations import TRANSFORMATIONS

pytestmark = pytest.mark.usefixtures("all_backends", "any_layer_pays")

BOTH = {"cuda_projection_forward": 1, "cuda_projection_backward": 1}
X = normal(0, (8, 5, 6, 24), BF16)
PARAMETERS = products.weights(1, 24, 16), products.vectors([2], 24), products.vectors([3], 16)


def dense(x, weights):
    return x @ weights.astype(x.dtype)


def unit(x, parameters, axis_name=None, kind="training", layer=dense, last=relu):
    weights, before, after = parameters
    if kind != "training":
        x = jnp.concatenate([x[..., :8], jnp.sin(x[..., 8:])], -1)
    h = x if kind == "absent" else relu6(products.norm(x, before, kind, axis_name))
    return last(
        products.norm(
            layer(h, weights), after, "frozen" if kind == "frozen" else "training", axis_name
        )
    )


def projections(launches):
    return {name: count for name, count in launches.items() if "projection" in name}


def described(function, *args, **options):
    report = bn.report(jax.jit(bn.fuse(function, **options)), *args, platform="cuda")
    return [(call.before, call.absorbed) for call in report.calls]


each_kind = pytest.mark.parametrize("kind", ["training", "frozen", "absent"])


def _channels_first(x, weights):
    weights = weights.T[..., None, None].astype(x.dtype)
    return lax.conv(x.transpose(0, 3, 1, 2), weights, (1, 1), "VALID").transpose(0, 2, 3, 1)


LAYERS = {
    "dense": dense,
    "convolution": lambda x, weights: products.convolve(x, weights[None, None]),
    "channels first": _channels_first,
    "weights first": lambda x, weights: jnp.einsum("ck,nhwk->nhwc", weights.T.astype(x.dtype), x),
    "flat": lambda x, weights: dense(x.reshape(-1, 24), weights).reshape(*x.shape[:-1], -1),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_every_way_to_write_the_layer(layer):
    function = functools.partial(unit, layer=LAYERS[layer])
    assert described(function, X, PARAMETERS) == [((), ("relu6", "projection")), ((), ("relu",))]
    assert projections(compare_fused(function, X, PARAMETERS).launches) == BOTH


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("frozen", [(("pieces",), ("relu6", "projection")), (("projection",), ("relu",))]),
        ("absent", [(("pieces", "projection"), ("relu",))]),
    ],
)
def test_a_concatenation_before_it_is_never_written(kind, expected):
    function = functools.partial(unit, kind=kind)
    assert described(function, X, PARAMETERS) == expected
    assert "[8,5,6,24] = concatenate" not in str(jax.make_jaxpr(bn.fuse(function))(X, PARAMETERS))
    assert projections(compare_fused(function, X, PARAMETERS).launches) == BOTH
    for name in "projection", "pieces":
        assert not projections(harness.run(bn.fuse(function, disable=name), X, PARAMETERS).launches)


def _between_depthwise_layers(x, parameters, axis_name=None):
    def depthwise(x):
        taps = products.weights(4, 3, 3, 1, x.shape[-1])
        return products.convolve(x, taps, feature_group_count=x.shape[-1])

    return depthwise(unit(depthwise(x), parameters, axis_name, last=identity))


@pytest.mark.parametrize("scheme", ["Auto", "shard_map shared", "vmap shared", "examples shared"])
def test_between_depthwise_layers_no_norm_has_a_pass(host_kernels, scheme):
    runs = [
        schemes.run(scheme, _between_depthwise_layers, X.astype("f4"), PARAMETERS, *wrap)
        for wrap in ([bn.fuse], [])
    ]
    if scheme != "examples shared":
        assert runs[0].launches == BOTH | {
            "cuda_depthwise_forward": 2,
            "cuda_depthwise_backward": 2,
        }
    products.assert_as_in_tf32(*runs)


def test_it_measures_a_piece_for_all_the_norms_that_share_it():
    def block(x, parameters):
        weights, before, _ = parameters
        for _ in range(3):
            wide = {name: jnp.resize(vector, x.shape[-1]) for name, vector in before.items()}
            new = dense(relu(products.norm(x, wide)), jnp.resize(weights, (x.shape[-1], 16)))
            x = jnp.concatenate([x, new], -1)
        return new

    launches = compare_fused(block, X, PARAMETERS).launches
    assert launches == dict.fromkeys(BOTH, 3) | {"cuda_moments": 1}


def test_a_model_of_flax_with_a_bias_and_running_statistics():
    def layers(x):
        return [nn.BatchNorm(False, dtype=x.dtype), nn.silu, nn.Dense(16, dtype=x.dtype)]

    def function(variables, x):
        return nn.Sequential(layers(x) + layers(x)).apply(variables, x, mutable="batch_stats")

    variables = nn.Sequential(layers(X) + layers(X)).init(jax.random.key(0), X)
    assert compare_fused(function, variables, X).launches["cuda_projection_backward"] == 2


@each_kind
@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme_is_right_and_data_parallel_ones_stay_on_the_kernels(
    host_kernels, scheme, kind
):
    model, x = functools.partial(unit, kind=kind, last=identity), X.astype("f4")
    outcome = schemes.run(scheme, model, x, PARAMETERS, bn.fuse)
    if scheme in (*schemes.DATA_PARALLEL, "vmap shared"):
        assert projections(outcome.launches) == BOTH
    assert all(size < x.size // harness.HOST_DEVICES // 2 for _, size in outcome.collectives)
    products.assert_as_in_tf32(outcome, schemes.run(scheme, model, x, PARAMETERS))


@pytest.mark.parametrize("spec", [(None, None, "part"), (None, None, None, "part")])
def test_other_shardings_are_right(host_kernels, spec):
    x, kind = normal(0, (2, 3, 8, 24), BF16), jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((harness.HOST_DEVICES,), ("part",), (kind,), devices=host_kernels)
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec))), PARAMETERS
    compare(with_gradients(bn.fuse(unit)), with_gradients(unit), x, PARAMETERS, placed=placed)


@each_kind
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(name, kind):
    compare_fused(
        functools.partial(unit, kind=kind), X[:2], PARAMETERS, transform=TRANSFORMATIONS[name]
    )


@each_kind
def test_it_can_be_fused_twice_and_exported_as_plain_jax(kind):
    once = bn.fuse(functools.partial(unit, kind=kind))
    assert projections(compare_fused(once, X, PARAMETERS).launches) == BOTH
    exported = jax.export.export(jax.jit(with_gradients(once)))(X, PARAMETERS)
    assert not harness.launches(exported.mlir_module())


def _own(x, weights):
    return dense(relu(bn.batch_norm_training(x)[0]), weights)


def test_an_export_of_our_own_norm_keeps_the_kernels():
    step, args = jax.jit(with_gradients(bn.fuse(_own))), (X, PARAMETERS[0])
    exported = jax.export.export(step, disabled_checks=bn.export_safety_checks())(*args)
    assert projections(harness.launches(exported.mlir_module())) == BOTH
    assert_same(exported.call(*args), step(*args))


def test_strict_promotion():
    with strict_promotion():
        launches = harness.run(with_gradients(bn.fuse(_own)), X, PARAMETERS[0]).launches
    assert projections(launches) == BOTH


@pytest.mark.parametrize(
    ("shape", "channels", "dtype", "settings", "reason"),
    [
        ((1 << 20, 24), 12, BF16, {}, "not multiples of 8"),
        ((1 << 20, 512), 256, BF16, {"fuse": "always"}, "up to 2048 channels to 128"),
        ((1 << 20, 512), 128, BF16, {}, "the norm's own kernel and XLA's product are faster"),
        ((1 << 16, 64), 16, BF16, {}, "the norm's own kernel and XLA's product are faster"),
        ((1 << 13, 2048), 16, BF16, {}, "too few to pay"),
        ((1 << 20, 64), 16, "f4", {}, "TF32, which its precision forbids"),
        ((1 << 20, 64), 16, BF16, {"mode": "persistent"}, "on cuDNN"),
        ((1 << 20, 64), 16, BF16, {}, None),
    ],
)
def test_the_report_says_why_a_layer_stays(shape, channels, dtype, settings, reason):
    def function(x, weights):
        return jnp.dot(relu(bn.batch_norm_training(x)[0]), weights, precision="highest")

    types = (jax.ShapeDtypeStruct(own, dtype) for own in (shape, (shape[-1], channels)))
    with bn.config.override(**{"fuse": "auto"} | settings):
        (call,) = bn.report(bn.fuse(function), *types, platform="cuda").calls
    assert call.absorbed == ("relu", *["projection"] * (not reason))
    assert not reason or any("layer after it stays" in n and reason in n for n in call.notes)


@pytest.mark.parametrize(
    "layer",
    [
        lambda h, weights: dense(h, weights) + h[..., :16],
        lambda h, weights: products.convolve(h, weights[None, None], 2),
        lambda h, weights: dense(h, jnp.tile(weights, 2)),
        lambda h, weights: dense(h, weights * h.mean().astype("f4")),
        lambda h, weights: dense(h.swapaxes(0, 3), weights[:8, :8]),
        lambda h, weights: jnp.einsum("nhwc,nhwk->ck", h, X[..., :8].astype(h.dtype)),
    ],
    ids=[
        "h is read twice",
        "strided",
        "widening",
        "weights from h",
        "across examples",
        "no matrix",
    ],
)
def test_near_misses_are_left(layer):
    def function(x, parameters):
        return layer(relu(products.norm(x, parameters[1])), parameters[0])

    assert not projections(compare_fused(function, X, PARAMETERS).launches)
