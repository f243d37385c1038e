"""Norms that share a concatenation's pieces read them in place, and measure each once."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_bn as bn
from tests.support import harness, schemes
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

pytestmark = pytest.mark.usefixtures("all_backends", "exact_products")

WIDTHS = (16, 8, 24)
X = normal(0, (8, 5, 4, WIDTHS[0])) + normal(1, WIDTHS[0])


def parameters_for(widths):
    inputs = np.cumsum(widths)
    return [
        {
            "scale": normal((n, 1), n),
            "bias": normal((n, 2), n),
            "weights": normal((n, 3), (1, 1, n, width)) / np.sqrt(n, dtype="f4"),
        }
        for n, width in zip(inputs, (*widths[1:], 8), strict=True)
    ]


PARAMETERS = parameters_for(WIDTHS)


def layer(x, p, axis_name=None, frozen=False, activation=nn.relu, dtype=None, **options):
    """The new features, and the norm's running statistics."""
    stats = lax.stop_gradient({"mean": jnp.sin(p["bias"]), "var": 1 + p["scale"] ** 2})
    variables = {"params": {"scale": p["scale"], "bias": p["bias"]}, "batch_stats": stats}
    norm = nn.BatchNorm(frozen, momentum=0.5, axis_name=axis_name, dtype=dtype or x.dtype)
    y, updated = norm.apply(variables, x, **options, mutable="batch_stats")
    y, weights = activation(y).astype(x.dtype), p["weights"].astype(x.dtype)
    if jax.typeof(y).sharding.mesh.explicit_axes:  # JAX would not know a convolution's sharding.
        return y @ weights[0, 0], updated
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(y, weights, (1, 1), "SAME", None, None, layouts), updated


def block(x, parameters, axis_name=None, join=lambda x, xs: [x, xs[-1]], **options):
    features, total = [x], 0
    for index, p in enumerate(parameters):
        x = jnp.concatenate(join(x, features), -1) if index else x
        new, updated = layer(x, p, axis_name, **options)
        features.append(new)
        total += sum(statistic.mean() for statistic in jax.tree.leaves(updated))
    return new + total.astype(new.dtype)


def launches(norms, pieces):
    found = {"cuda_pieces_forward": 2 * norms, "cuda_pieces_backward": norms}
    return found | ({"cuda_moments": pieces} if pieces else {})


def calls(function, *args, **options):
    return bn.report(jax.jit(bn.fuse(function, **options)), *args, platform="cuda").calls


JOINS = {
    "chained": lambda x, features: [x, features[-1]],
    "listed": lambda x, features: features,
    "newest first": lambda x, features: [features[-1], x],
    "in pairs": lambda x, features: [features[0], jnp.concatenate(features[1:], -1)],
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("join", JOINS)
def test_no_concatenation_is_written_however_it_is_nested(join, frozen):
    function = functools.partial(block, join=JOINS[join], frozen=frozen)
    # The first norm reads no concatenation, and has only its moments to share.
    taken = [call.before == ("pieces",) for call in calls(function, X, PARAMETERS)]
    assert taken == [not frozen, True, True]
    outcome = compare_fused(function, X, PARAMETERS, tolerance=1e-4)
    wanted = launches(2, 0) if frozen else launches(3, 3)
    # On a CPU, JAX 0.10 merges the repeated calls with the first ones.
    once = wanted | {"cuda_pieces_forward": wanted["cuda_pieces_backward"]}
    assert outcome.launches in (wanted, once)
    written = [
        "[8,5,4,48] = concatenate" in str(jax.make_jaxpr(f)(X, PARAMETERS))
        for f in (function, bn.fuse(function))
    ]
    assert written == [True, False]


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("bfloat16", {}),
        ("bfloat16", {"dtype": "float32"}),
        ("float16", {}),
        ("float16", {"frozen": True}),
    ],
    ids=str,
)
def test_its_error_is_within_twice_the_original(dtype, options):
    def step_of(wrap, **options):
        function = wrap(functools.partial(block, activation=nn.silu, **options))
        return jax.jit(lambda x, p, dy: (y := jax.vjp(function, x, p))[1](dy) + y[:1])

    ours, theirs = step_of(bn.fuse, **options), step_of(lambda f: f, **options)
    wide = step_of(lambda f: f, frozen=options.get("frozen", False))

    def arguments(seed):
        x = (normal(seed, X.shape) + 8).astype(dtype)
        return x, PARAMETERS, (normal(seed + 99, (*X.shape[:-1], 8)) + 1).astype(dtype)

    def draw(seed):
        with jax.enable_x64():
            exact = jax.device_get(wide(*jax.tree.map(np.float64, arguments(seed))))
        return ours(*arguments(seed)), theirs(*arguments(seed)), exact

    assert "cuda_pieces_backward" in ours.lower(*arguments(0)).as_text()
    assert_within_twice_the_error(draw, float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_under_every_scheme(host_kernels, scheme):
    ours, plain = (schemes.run(scheme, block, X, PARAMETERS, wrap) for wrap in (bn.fuse, jax.jit))
    assert_close(ours.result, plain.result, 2e-4)
    assert ours.launches["cuda_pieces_backward"] == len(WIDTHS)
    assert all(kind == "all-reduce" for kind, _ in ours.collectives)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_other_transformations(name, frozen):
    function = functools.partial(block, frozen=frozen, activation=nn.silu)
    both = map(TRANSFORMATIONS[name], (bn.fuse(function), function))
    compare(*both, X, PARAMETERS, tolerance=2e-4)


def test_channels_first_under_a_named_vmap():
    def example(x):
        for _ in range(3):
            y, batch = bn.batch_norm_training(x, axis=0, axis_name="batch", activation="relu")
            x = jnp.concatenate([x, y[-8:] * batch.var[:8, None, None] / batch.count[0]])
        return y

    def outside(function):
        return with_gradients(jax.vmap(function, axis_name="batch"))

    with bn.config.override(kernel_layout="NHWC"):
        outcome = compare_fused(example, X.transpose(0, 3, 1, 2), transform=outside, tolerance=1e-4)
    assert outcome.launches["cuda_pieces_backward"] == 3


def test_a_chain_longer_than_the_kernels_take_is_written_now_and_then():
    def chain(x):
        for _ in range(70):
            y = nn.relu(bn.batch_norm_training(x)[0])
            x = jnp.concatenate([x, y[:, -8:]], -1)
        return y

    found = calls(chain, jax.ShapeDtypeStruct((4, 8), "float32"))
    assert sum("pieces" in call.before for call in found) >= 68


@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ((16, 4, 12), {}),
        (WIDTHS, {"activation": jnp.tanh}),
        (WIDTHS, {"mask": X[..., :1] > 0}),
        (WIDTHS, {"activation": lambda y: nn.relu(y + jnp.ones_like(y).cumsum(0))}),
    ],
)
def test_what_the_kernels_cannot_take_is_concatenated(widths, options):
    function, parameters = functools.partial(block, **options), parameters_for(widths)
    assert ["pieces" in call.before for call in calls(function, X, parameters)][1:] == [False] * 2
    compare_fused(function, X, parameters, tolerance=1e-4)


def decoder(x, shows_input=False):
    joined = jnp.concatenate([x, jnp.sin(x[..., :8])], -1)
    return layer(joined, PARAMETERS[1])[0], joined if shows_input else x**2


def test_a_norm_that_shares_nothing_reads_in_place_what_the_chip_would_not_hold():
    assert compare_fused(decoder, X, tolerance=1e-4).launches == harness.FUSED
    large = jax.ShapeDtypeStruct((128, 56, 56, WIDTHS[0]), "float32")
    assert calls(decoder, large)[0].before == ("pieces",)
    assert calls(functools.partial(decoder, shows_input=True), large)[0].before == ()
    with bn.config.override(fuse="always"):
        outcome = compare_fused(decoder, X, tolerance=1e-4)
    assert outcome.launches == launches(1, 2) | {"cuda_pieces_forward": 1}


def test_the_next_layer_may_be_a_product_beside_a_depthwise_one(monkeypatch):
    def function(x, parameters):
        taps, layouts = normal(7, (3, 3, 1, 8)), ("NHWC", "HWIO", "NHWC")
        y = block(x, parameters)
        return lax.conv_general_dilated(y, taps, (1, 1), "SAME", None, None, layouts, 8)

    harness.take_cuda_branches(monkeypatch)
    with bn.config.override(fuse="always"):
        outcome = compare_fused(function, X, PARAMETERS, tolerance=1e-4)
    assert outcome.launches["cuda_pieces_backward"] == len(WIDTHS)


def test_backward_keeps_each_piece_once_and_no_result():
    def kept_channels(**options):
        _, pullback = jax.vjp(bn.fuse(block, **options), jnp.asarray(X), PARAMETERS)
        kept = {id(leaf): leaf.shape for leaf in jax.tree.leaves(pullback)}
        return sum(shape[-1] for shape in kept.values() if shape[:-1] == X.shape[:-1])

    assert kept_channels() == sum(WIDTHS)
    assert kept_channels(disable="concatenation") == sum(WIDTHS) + sum(np.cumsum(WIDTHS))
    assert not any(call.before for call in calls(block, X, PARAMETERS, disable="pieces"))


@pytest.mark.extension
@pytest.mark.parametrize("disable", [(), "projection"])
def test_on_a_gpu_one_pass_adds_up_all_of_a_pieces_gradient(disable):
    widths, fused = (64, 32, 32, 32, 32, 32), bn.fuse(block, disable=disable)
    x = jax.ShapeDtypeStruct((32, 28, 28, widths[0]), "bfloat16")
    step = jax.value_and_grad(lambda *args: fused(*args)[0, 0, 0, 0].astype("f4"), (0, 1))
    program = Program(step, x, parameters_for(widths))
    # The first layer is too small to carry its norm, and to measure the second piece.
    carried = launches(1, 2) | {"cuda_projection_forward": 5, "cuda_projection_backward": 5}
    assert program.launches == (launches(len(widths), len(widths)) if disable else carried)
    # The last piece has one reader, and if a projection has measured it, nothing to add to that.
    assert program.others(x.size // 2)["fusion"] == len(widths) - (not disable)
