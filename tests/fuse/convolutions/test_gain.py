"""A folded norm's scale and variance get gradients as accurate as the unfused ones."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_bn as bn
from tests.support import harness, schemes
from tests.support.comparison import BF16, assert_as_accurate, distance, with_gradients
from tests.support.layer_cases import normal, strict_promotion

pytestmark = pytest.mark.usefixtures("exact_products")


CHANNELS = 24


def _convolution(stride=1, padding="VALID", layouts=("NHWC", "HWIO", "NHWC"), groups=1):
    def layer(x, weights):
        x = lax.transpose(x, ["NHWC".index(axis) for axis in layouts[0]])
        weights = lax.transpose(weights, ["HWIO".index(axis) for axis in layouts[1]])
        x = jnp.concatenate([x] * groups, layouts[0].index("C"))
        z = lax.conv_general_dilated(
            x, weights, (stride,) * 2, padding, None, None, layouts, groups
        )
        return lax.transpose(z, [layouts[2].index(axis) for axis in "NHWC"])

    return layer


# Each layer's window, and whether the weights' gradient can be had unrounded.
LAYERS = {
    "1×1": (_convolution(), 1, True),
    "strided 1×1": (_convolution(2, layouts=("CWNH", "OWIH", "HCNW")), 1, True),
    "dense": (lambda x, weights: x @ weights[0, 0], 1, True),
    "weights first": (lambda x, w: jnp.moveaxis(jnp.tensordot(w[0, 0], x, (0, 3)), 0, 3), 1, True),
    "two inputs": (
        lambda x, w: jnp.tensordot(
            x.reshape(*x.shape[:3], 2, 4), w.reshape(2, 4, -1), ((4, 3), (1, 0))
        ),
        1,
        True,
    ),
    "padded 1×1": (_convolution(padding=((1, 1), (0, 2))), 1, False),
    "grouped 1×1": (_convolution(groups=2), 1, False),
    "3×3": (_convolution(padding="SAME"), 3, False),
    "strided 5×5": (_convolution(2), 5, False),
}
TAILS = {
    "bare": lambda y, _: y,
    "relu": lambda y, _: nn.relu(y),
    "silu": lambda y, _: nn.silu(y),
    "residual": lambda y, residual: nn.relu(y + residual),
    "pool": lambda y, _: nn.max_pool(nn.relu(y), (2, 2), (2, 2)),
}


def _edge_filters(layer, tail="bare", dtype=BF16):
    """A model, with x far from centred, weights that cancel, and scales down to zero."""
    product, window, _ = LAYERS[layer]

    def model(x, parameters, axis_name=None, dtype=dtype):
        # Exact, so that no rounding of x adds to the unfused error.
        x = (x * lax.rsqrt(jnp.ones_like(x))).astype(dtype)
        z = product(x, parameters["weights"].astype(dtype))
        variables = {
            "params": {name: parameters[name] for name in ("scale", "bias")},
            "batch_stats": {name: parameters[name] for name in ("mean", "var")},
        }
        y = nn.BatchNorm(True, dtype=dtype).apply(
            variables, z.astype(variables["params"]["bias"].dtype)
        )
        return TAILS[tail](y, x[:, : y.shape[1], : y.shape[2], :1].repeat(CHANNELS, 3) / 64)

    x = np.round(200 + 2.4 * normal(0, (8, 24, 24, 8))).astype(np.float32)
    half = np.float32(normal(1, (window, window, 4, CHANNELS), BF16))
    weights = np.concatenate([half, -half], 2)
    z = np.asarray(product(x, weights))
    parameters = {
        "weights": weights,
        "scale": normal(2, CHANNELS) * np.resize(np.float32([0, 1e-4, 1, 1]), CHANNELS),
        "bias": 1 + normal(3, CHANNELS) ** 2,
        "mean": z.mean((0, 1, 2)),
        "var": z.var((0, 1, 2)),
    }
    return model, *jax.device_put((x, parameters))


def _assert_gain_is_as_accurate(
    model, x, parameters, transform=lambda f: f, names=("scale", "var")
):
    def gradients(function, x, parameters):
        own = {name: parameters[name] for name in names}
        y, pullback = jax.vjp(lambda own: transform(function)(x, parameters | own), own)
        return pullback(normal(9, y.shape, BF16).astype(y.dtype))[0]

    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, (x, parameters))
        exact = jax.device_get(gradients(functools.partial(model, dtype=np.float64), *wide))
    # Both are rounded where they say. XLA's CPU compiler would leave some results in float32.
    with jax.disable_jit():
        stock = gradients(model, x, parameters)
    options = {"xla_allow_excess_precision": False}
    fused = jax.jit(functools.partial(gradients, bn.fuse(model)), compiler_options=options)
    for name, found in fused(x, parameters).items():
        ours, theirs = distance(found, exact[name]), distance(stock[name], exact[name])
        assert ours <= 2 * theirs + 1e-6 * np.linalg.norm(exact[name]), name


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("layer", "tail"),
    [
        *((layer, "bare") for layer in LAYERS),
        *((layer, tail) for layer in ("1×1", "3×3") for tail in TAILS if tail != "bare"),
    ],
)
def test_the_gain_has_its_gradient_behind_weights_that_cancel(any_layer_pays, layer, tail):
    model, x, parameters = _edge_filters(layer, tail)
    assert "fold" in bn.fuse(model).report(x, parameters).calls[0].before
    _assert_gain_is_as_accurate(model, x, parameters, names=tuple(parameters))


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", [BF16, jnp.float32])
@pytest.mark.parametrize("name", ["scale", "var"])
@pytest.mark.parametrize("layer", ["1×1", "3×3"])
def test_either_half_of_the_gain_is_enough(any_layer_pays, layer, name, dtype):
    _assert_gain_is_as_accurate(*_edge_filters(layer, dtype=dtype), names=(name,))


def _scanned(function):
    return lambda x, p: lax.map(lambda x: function(x, p), x.reshape(2, -1, *x.shape[1:]))


def _by_example(function):
    return lambda x, p: jax.vmap(function, (1, None))(x[None], p)


def _as_ensemble(function):
    return lambda x, p: jax.vmap(function, (None, -1))(
        x, jax.tree.map(lambda v: jnp.stack([v, v], -1), p)
    )


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "transform", [jax.jit, jax.checkpoint, _scanned, _by_example, _as_ensemble]
)
@pytest.mark.parametrize("layer", ["strided 1×1", "3×3"])
def test_the_gain_has_its_gradient_through_a_transformation(any_layer_pays, layer, transform):
    _assert_gain_is_as_accurate(*_edge_filters(layer), transform)


def _centred(layer, tail):
    model, x, parameters = _edge_filters(layer, tail)
    return model, (x[:, :6, :6] - 200) / 4, parameters | {"var": parameters["var"] / 4**2}


@pytest.mark.parametrize("scheme", [s for s in schemes.ALL if "shared" not in s])
@pytest.mark.parametrize("layer", ["strided 1×1", "weights first", "3×3"])
def test_bfloat16_under_every_scheme(any_layer_pays, host_kernels, layer, scheme):
    unit, x, parameters = _centred(layer, "silu")

    def model(x, parameters, axis_name, dtype=BF16):
        # JAX differentiates a convolution on an Explicit mesh only if the weights are on it too.
        return unit(x, parameters | {"weights": jnp.sin(parameters["weights"])}, dtype=dtype)

    x, parameters = jax.device_get((x, parameters))
    with jax.enable_checks():
        outcome = schemes.run(scheme, model, x, parameters, bn.fuse)
    exact = schemes.run(scheme, functools.partial(model, dtype=np.float32), x, parameters)
    assert_as_accurate(
        outcome.result, schemes.run(scheme, model, x, parameters).result, exact.result
    )


@pytest.mark.parametrize("layer", ["strided 1×1", "two inputs", "3×3"])
def test_forward_mode_and_second_derivatives(any_layer_pays, layer):
    model, *args = _centred(layer, "silu")
    tangents = jax.tree.map(lambda array: normal(5, array.shape), args)

    def derivatives(function):
        def loss(args):
            return function(*args).astype(np.float32).sum()

        def along(args):
            return jax.jvp(loss, (args,), (tangents,))[1]

        def all_three(args):
            pushed = jax.jvp(function, args, tangents)
            return pushed, jax.jvp(jax.grad(loss), (args,), (tangents,))[1], jax.grad(along)(args)

        return jax.jit(all_three)(args)

    with jax.enable_checks(), strict_promotion():
        fused = derivatives(bn.fuse(model))
    exact = derivatives(functools.partial(model, dtype=np.float32))
    assert_as_accurate(fused, derivatives(model), exact)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_result_is_kept_only_if_the_gain_needs_it(any_layer_pays, layer):
    model, x, parameters = _edge_filters(layer)

    def kept(name):
        y, pullback = jax.vjp(
            lambda own: bn.fuse(model)(x, parameters | {name: own}), parameters[name]
        )
        return any(leaf.shape == y.shape for leaf in jax.tree.leaves(pullback))

    assert not kept("weights") and kept("scale") != LAYERS[layer][2]


def test_a_vmap_makes_no_gradient_for_each_example(any_layer_pays):
    model, x, parameters = _edge_filters("dense")
    gradient = with_gradients(_by_example(bn.fuse(model)))
    assert f"3x8x{CHANNELS}x" not in harness.lowered_for_cuda(gradient, x[:3, :5, :5], parameters)
