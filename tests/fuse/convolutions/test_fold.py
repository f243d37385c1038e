"""A frozen norm folds into its layer, and is ordinary JAX wherever it does not."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet

import jax_cudnn_bn as bn
import jax_cudnn_bn.linen
from tests.support import harness, schemes
from tests.support.comparison import assert_close, assert_same, compare, with_gradients
from tests.support.fuse_cases import equations, traced_calls
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal, perturbed, strict_promotion

X = normal(0, (8, 6, 6, 8))
BF16 = jnp.bfloat16
NORMS = {"stock": nn.BatchNorm, "ours": bn.linen.BatchNorm}

pytestmark = pytest.mark.usefixtures("exact_products")


class Unit(nn.Module):
    layer: functools.partial = functools.partial(nn.Conv, 8, (3, 3))
    norm: type = nn.BatchNorm
    tail: object = lambda y, x: nn.relu(y)
    dtype: type = jnp.float32
    head: object = lambda x: x

    @nn.compact
    def __call__(self, x):
        x = self.head(x).astype(self.dtype)
        z = self.layer(dtype=self.dtype, name="layer")(x)
        return self.tail(self.norm(True, dtype=self.dtype, name="norm")(z), x)


def computed(x):
    """Like a norm, which would not be reported, and which leaves x's mean as it is."""
    return x * lax.rsqrt(1.01 + jnp.cos(x) / 100)


def variables_of(model, x=X):
    """With a zero scale and a negative one."""
    variables = jax.tree.map(np.array, model.init(jax.random.key(0), x))
    variables["batch_stats"] = jax.tree.map(np.array, perturbed(variables["batch_stats"]))
    count = len(variables["params"]["norm"]["scale"])
    scale = normal(1, count) * (np.arange(count) > 0)
    variables["params"]["norm"] = {"scale": scale, "bias": normal(2, count)}
    variables["params"]["layer"]["bias"] = normal(3, count)
    return variables


def check(model, expected, x=X):
    variables, fused = variables_of(model, x), bn.fuse(model.apply)
    (call,) = fused.report(variables, x).calls
    assert " + ".join([*call.before, *call.absorbed]) == expected
    assert not traced_calls(fused, variables, x)
    with jax.enable_checks(), strict_promotion():
        actual = jax.jit(with_gradients(fused))(variables, x)
    assert_same(actual, jax.jit(with_gradients(model.apply))(variables, x), 1e-4)


def test_a_pool_beside_a_skip_connection_keeps_only_its_choices(any_layer_pays, monkeypatch):
    model = Unit(tail=lambda y, _: (y := nn.leaky_relu(y), nn.max_pool(y, (2, 2), (2, 2))))
    for wrap, scatters in (bn.fuse, False), (lambda f: f, True):
        text = harness.lowered_for_cuda(with_gradients(wrap(model.apply)), variables_of(model), X)
        assert ("scatter" in text) == scatters
    harness.take_cuda_branches(monkeypatch)
    check(model, "fold + bias + leaky_relu")


LAYERS = {
    "convolution": functools.partial(nn.Conv, 8, (3, 3)),
    "strided": functools.partial(nn.Conv, 8, (1, 1), 2),
    "groups": functools.partial(nn.Conv, 8, (3, 3), feature_group_count=2),
    "depthwise, left to XLA": functools.partial(nn.Conv, 8, (2, 2), feature_group_count=8),
    "transposed": functools.partial(nn.ConvTranspose, 8, (3, 3), (2, 2), transpose_kernel=True),
    "dense": functools.partial(nn.Dense, 8),
    "two inputs": functools.partial(nn.DenseGeneral, 8, (-2, -1)),
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("layer", LAYERS)
def test_any_layer_takes_the_norm(any_layer_pays, layer, norm):
    check(Unit(LAYERS[layer], NORMS[norm]), "fold + bias + relu")


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        (lambda y, x: y, ""),
        (lambda y, x: nn.relu(x + y), " + add + relu"),
        (lambda y, x: nn.relu6(y * 4), " + relu6"),
        (lambda y, x: nn.silu(y), " + silu"),
        (lambda y, x: nn.max_pool(nn.relu(y), (3, 3), (2, 2), "SAME"), " + relu + max pool"),
        (lambda y, x: nn.max_pool(nn.silu(y), (2, 2), (2, 2)), " + silu"),
    ],
)
def test_what_follows_comes_along(any_layer_pays, tail, expected):
    check(Unit(tail=tail), f"fold + bias{expected}")


@pytest.mark.parametrize("path", ["folded", "frozen", "training"])
@pytest.mark.parametrize("parameter", [0.0, -0.0, 1.0, -1.0, 6.0, 1e-30])
@pytest.mark.parametrize("activation", [nn.leaky_relu, nn.elu])
def test_an_activation_at_the_edges_of_its_parameter(
    all_backends, any_layer_pays, activation, parameter, path
):
    def tail(y, _):
        y = activation(y, parameter)
        return y if parameter <= 0 else nn.max_pool(y, (2, 2), (2, 2))

    model = Unit(functools.partial(nn.Conv, 8, (3, 3), use_bias=False), tail=tail)
    model = model.clone(norm=lambda _, **options: nn.BatchNorm(path != "training", **options))
    apply = functools.partial(model.apply, mutable="batch_stats")
    fused = bn.fuse(apply, disable=["fold"] * (path == "frozen"))
    compare(with_gradients(fused), with_gradients(apply), variables_of(model), X, tolerance=1e-4)


def _channels_first(x, parameters, axis_name=None):
    # JAX differentiates a convolution on an Explicit mesh only if the weights are on it too.
    z = lax.conv(x, jnp.sin(parameters["weights"]), (1, 1), "SAME")
    vectors = (parameters[name] for name in ("scale", "bias", "mean", "var"))
    return jax.nn.relu(bn.batch_norm_inference(z, *vectors, axis=1) + x)


@pytest.mark.parametrize("scheme", [s for s in schemes.ALL if "shared" not in s])
def test_channels_first_under_every_scheme(any_layer_pays, host_kernels, scheme):
    vectors = {name: normal(n, 6) for n, name in enumerate(("scale", "bias", "mean"))}
    parameters = vectors | {"weights": normal(4, (6, 6, 3, 3)), "var": 1 + normal(5, 6) ** 2}
    assert "fold" in bn.fuse(_channels_first).report(X, parameters).calls[0].before
    outcome = schemes.run(scheme, _channels_first, X, parameters, bn.fuse)
    assert all(size <= parameters["weights"].size for _, size in outcome.collectives)
    assert_close(outcome.result, schemes.run(scheme, _channels_first, X, parameters).result)


def _hard(case, variables):
    """Changes the variables, and returns x."""
    stats, kernel = variables["batch_stats"]["norm"], variables["params"]["layer"]["kernel"]
    x = normal(0, (8, 12, 12, 8))
    variables["params"]["layer"]["bias"] *= 0
    if case == "large mean":
        x += 30
    if case == "cancelling weights":
        x += 30
        kernel -= kernel.mean(2, keepdims=True)
    if case == "pixels behind edge filters":
        x = np.round(200 + 2.4 * x).astype(np.float32)
        kernel[...] = kernel.astype(BF16)
        kernel[:, :, 4:] = -kernel[:, :, :4]
    if case == "a few small and large weights":
        kernel[..., ::5] *= 1e-4
        kernel[:, :, 0, 1::5] *= 1e2
    if case == "variance near zero":
        x *= 1e-3
    if case == "weights that overflow":
        x, kernel[...] = x * 1e-2, kernel * 3e3
    if case == "weights that underflow":
        x, kernel[...] = x * 3e3, kernel * 1e-2
    z = np.asarray(nn.Conv(64, (1, 1)).apply({"params": variables["params"]["layer"]}, x))
    stats["mean"], stats["var"] = z.mean((0, 1, 2)), z.var((0, 1, 2))
    if case == "weights that overflow":
        stats["var"] = np.full(64, 1e-3, np.float32)
    if case == "weights that underflow":
        stats["var"] = np.full(64, 1e9, np.float32)
        variables["params"]["norm"]["bias"] *= 0
    return x


@pytest.mark.parametrize(("dtype", "stored"), [(BF16, "f4"), (BF16, BF16), (jnp.float16, "f4")])
@pytest.mark.parametrize(
    "case",
    [
        *("ordinary", "large mean", "cancelling weights", "variance near zero"),
        *("weights that overflow", "weights that underflow"),
        *("pixels behind edge filters", "a few small and large weights"),
    ],
)
@pytest.mark.parametrize("head", [computed, lambda x: x], ids=["computed", "given"])
def test_it_is_within_twice_the_unfused_error(any_layer_pays, case, dtype, stored, head):
    unit = functools.partial(Unit, functools.partial(nn.Conv, 64, (1, 1)), tail=lambda y, x: y)
    unit = functools.partial(unit, head=head)
    variables = variables_of(unit())
    x, model = _hard(case, variables), unit(dtype=dtype)
    variables["params"] = jax.tree.map(lambda array: array.astype(stored), variables["params"])
    variables = jax.device_put(variables)  # NumPy would round the weights before `fuse` sees them.
    (call,) = bn.fuse(model.apply).report(variables, x).calls
    assert ("fold" in call.before) == (dtype == BF16 and head is computed)

    def results(apply, *args):
        y, pullback = jax.vjp(apply, *args)
        dy = (1e-3 * normal(9, y.shape)).astype(dtype).astype(y.dtype)
        return jax.device_get([apply(*args), *jax.tree.leaves(pullback(dy))])

    with jax.enable_x64(True):
        exact = results(unit(dtype=np.float64).apply, *jax.tree.map(np.float64, (variables, x)))
    stock, fused = (results(apply, variables, x) for apply in (model.apply, bn.fuse(model.apply)))
    assert np.isfinite(np.float32(fused[0])).all()
    for index, (wanted, *found) in enumerate(zip(exact, stock, fused, strict=True)):
        theirs, ours = (np.linalg.norm(np.float64(array) - wanted) for array in found)
        assert ours <= 2 * theirs + 1e-6 * np.linalg.norm(wanted), index


def _large(model, batch=64):
    x = jax.ShapeDtypeStruct((batch, 56, 56, 64), BF16)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    return variables, x


def wide(**options):
    layer = functools.partial(nn.Conv, 64, (3, 3), use_bias=False)
    return Unit(**{"layer": layer, "dtype": BF16, "head": computed} | options)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (wide(head=lambda x: x), {}, "no norm comes before"),
        (wide(dtype=jnp.float16), {}, "in float16"),
        (wide(), {"batch": 1}, "too small"),
        (wide(tail=lambda y, x: nn.tanh(y)), {}, "a function follows"),
        (wide(layer=lambda **_: jnp.sin), {}, "no convolution or dense layer"),
    ],
)
def test_a_norm_that_stays_keeps_its_code_and_says_why(model, options, reason):
    args, fused = _large(model, **options), bn.fuse(model.apply)
    (call,) = fused.report(*args).calls
    assert reason in call.reason and not call.before
    assert harness.lowered_for_cuda(fused, *args) == harness.lowered_for_cuda(model.apply, *args)


@pytest.mark.extension
@pytest.mark.parametrize(("window", "learnt"), [(3, ("layer",)), (1, ("layer", "norm"))])
def test_a_folded_unit_is_one_call_of_cudnn_and_keeps_only_its_result(window, learnt):
    layer = functools.partial(nn.Conv, 64, (window, window), use_bias=False)
    model = wide(layer=layer, tail=lambda y, x: nn.relu(y + x))
    (variables, x), fused = _large(model), bn.fuse(model.apply)
    assert "1 folded into their layers" in str(fused.report(variables, x))

    def gradient(variables, x):
        def loss(own):
            y = fused(variables | {"params": variables["params"] | own}, x)
            return jnp.sin(y).sum().astype(jnp.float32)

        return jax.grad(loss)({name: variables["params"][name] for name in learnt})

    with jax.default_matmul_precision(None):
        # One pass makes x.
        assert sum(Program(fused, variables, x).others(x.size).values()) == 2
        assert '"activation_mode":"kRelu"' in Program(gradient, variables, x).text


class Stack(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x):
        for _ in range(self.depth):
            x = nn.relu(nn.BatchNorm(True)(nn.Conv(64, (3, 3), use_bias=False)(x)))
        return x


@pytest.mark.extension
def test_norms_of_one_width_are_folded_by_the_same_kernels():
    def launches(depth, **options):
        model, x = Stack(depth), jax.ShapeDtypeStruct((64, 56, 56, 64), "float32")
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        return Program(bn.fuse(model.apply, **options), variables, x).others(1)["fusion"]

    assert launches(6) == launches(2) <= launches(6, disable="vectors") - 10


def test_a_norm_owes_nothing_to_the_one_that_it_is_folded_with(any_layer_pays):
    variables = variables_of(Unit())

    def both(first_var):
        stats = {"norm": variables["batch_stats"]["norm"] | {"var": first_var}}
        return [Unit().apply(v, X) for v in (variables | {"batch_stats": stats}, variables)]

    variances = np.float32([[np.nan], [np.inf], [1]]).repeat(8, 1)
    variables = jax.device_put(variables)
    assert all("fold" in call.before for call in bn.fuse(both).report(variances[0]).calls)
    for var in variances:
        assert_same(bn.fuse(both)(var)[1], both(var)[1])
    mapped = (jax.vmap(jax.jit(f), out_axes=[0, None]) for f in (bn.fuse(both), both))
    assert_same(*(with_gradients(function)(variances[2:]) for function in mapped))


@pytest.mark.extension
def test_with_constant_weights_folding_costs_nothing_on_a_gpu():
    model, x = Stack(2), jax.ShapeDtypeStruct((128, 96, 96, 8), "float32")
    fused, variables = bn.fuse(model.apply), model.init(jax.random.key(0), X)
    variables = jax.tree.map(jnp.exp, variables)
    assert "fold" in fused.report(variables, x).calls[0].before
    assert Program(fused, variables, x).others(1).get("fusion", 0) >= 2
    assert "rsqrt" not in Program(functools.partial(fused, variables), x).text.replace("/rsqrt", "")


def test_a_named_backend_still_runs_its_kernel(any_layer_pays, backend):
    model = Unit()
    outcome = harness.run(bn.fuse(model.apply), variables_of(model), X)
    assert outcome.backends == {backend}
    assert_same(outcome.result, model.apply(variables_of(model), X))


@pytest.mark.parametrize("wrap", [lambda f: f, bn.fuse], ids=["bare", "fused"])
def test_a_frozen_layer_is_ordinary_jax(wrap):
    variables = variables_of(Unit())
    own = {name: {**variables[name]["norm"]} for name in variables}
    flax, ours = (functools.partial(norm(True).apply, own) for norm in NORMS.values())
    ours = wrap(ours)
    names = {eqn.primitive.name for eqn in equations(jax.make_jaxpr(ours)(X))}
    assert not any(word in name for name in names for word in ("batch_norm", "custom"))
    for transform in (
        lambda f: jax.jvp(f, (X,), (X[::-1],)),
        lambda f: jet.jet(f, (X,), ((X, X[::-1]),)),
        lambda f: jax.linear_transpose(f, X)(X),
    ):
        assert_same(transform(ours), transform(flax))
    own["batch_stats"]["var"] = -own["batch_stats"]["var"]
    assert "nan" in checkify.checkify(ours, checkify.float_checks)(X)[0].get()
