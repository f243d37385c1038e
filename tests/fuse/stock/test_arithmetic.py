"""`fuse` finds batch norms by their arithmetic, and leaves their meaning alone."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from tests.support import harness, schemes
from tests.support.comparison import assert_close, assert_same, compare_fused, with_gradients
from tests.support.fuse_cases import BIAS, SCALE, equations, traced_calls
from tests.support.layer_cases import normal, strict_promotion
from tests.support.stock_norms import ALTERED, OTHER_NORMS, STANDARD

X = normal(0, (8, 6, 4, 8))
ARGS = jnp.asarray(X), SCALE, BIAS
LINEN = STANDARD["linen"]
pytestmark = pytest.mark.filterwarnings("ignore:fuse (found no|left every)")


def then_relu(norm):
    return lambda *args, **kwargs: jax.nn.relu(norm(*args, **kwargs))


assert_unchanged = jax.enable_checks()(compare_fused)


def primitives(function, *args):
    return {eqn.primitive.name for eqn in equations(jax.make_jaxpr(function)(*args))}


@pytest.mark.parametrize("name", STANDARD)
def test_any_spelling_becomes_one_call(host_kernels, name):
    function = then_relu(STANDARD[name])
    assert assert_unchanged(function, *ARGS).launches == harness.FUSED
    assert [call.absorbed for call in bn.fuse(function).report(*ARGS).calls] == [("relu",)]
    assert not {"reduce_sum", "rsqrt", "sqrt", "pow"} & primitives(bn.fuse(function), *ARGS)


@pytest.mark.parametrize("name", ALTERED)
def test_another_formula_keeps_its_meaning(host_kernels, name):
    assert_unchanged(then_relu(ALTERED[name]), *ARGS)


@pytest.mark.parametrize(
    "name", ["stopped mean", "blended", "renormalised", "masked", "masked by floats, two passes"]
)
def test_other_functions_of_the_moments_run_on_the_split_kernels(host_kernels, name):
    function = bn.fuse(then_relu(ALTERED[name]))
    expected = {"cuda_moments": 1, "cuda_normalise": 1, "cuda_gradient_sums": 1}
    assert harness.run(with_gradients(function), *ARGS).launches == expected
    assert "reduce_sum" not in primitives(function, *ARGS)


@pytest.mark.parametrize("name", ["ddof", "uncentred"])
def test_a_batch_norm_that_stays_is_reported(name):
    function = bn.fuse(ALTERED[name])
    (call,) = function.report(*ARGS).calls
    assert "biased variance" in call.reason and not call.runs_on_kernels
    with pytest.warns(UserWarning, match="left every norm alone"):
        function(*ARGS)


def _layer_norm_of_columns(x, scale, _):
    return jax.nn.standardize(x, 0) * scale[:, None, None, None]


def _standardised_weights(x, *_):
    weights = jax.nn.standardize(x[:3, :3], (0, 1, 2))
    return lax.conv_general_dilated(
        x[..., :4], weights, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


@pytest.mark.parametrize("batch", [8, 1])
@pytest.mark.parametrize("name", OTHER_NORMS)
def test_other_norms_are_left_alone_and_out_of_the_report(name, batch):
    function, args = OTHER_NORMS[name], (X[:batch], SCALE, BIAS)
    assert bn.fuse(function).report(*args).calls == ()
    assert len({harness.lowered_for_cuda(f, *args) for f in (function, bn.fuse(function))}) == 1


@pytest.mark.parametrize("function", [_layer_norm_of_columns, _standardised_weights])
def test_a_sum_over_the_leading_axis_is_not_always_a_batch_norm(function):
    assert bn.fuse(function).report(*ARGS).calls == ()


def test_a_transformer_compiles_to_the_same_program():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
            return x + nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.RMSNorm()(x))))

    model, x = nn.Sequential([Block(), nn.remat(Block)(), nn.jit(Block)()]), X[:, :, 0]
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    fused, unsearched = bn.fuse(model.apply), bn.fuse(model.apply, disable="stock")
    for pair in (fused, model.apply), map(with_gradients, (fused, unsearched)):
        assert len({harness.lowered_for_cuda(apply, variables, x) for apply in pair}) == 1


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((16, 8), -1),
        ((1, 5, 8), -1),
        ((4, 8, 5), 1),
        ((4, 3, 2, 5, 8), -1),
        ((6, 5, 1), -1),
        ((6, 4, 3, 8), (1, 3)),
        ((8, 6, 4), 0),
        ((1, 8), -1),
    ],
    ids=str,
)
@pytest.mark.parametrize("frozen", [False, True])
def test_any_layout_and_rank(shape, axis, frozen):
    layer, x = nn.BatchNorm(frozen, axis=axis, epsilon=0.1), normal(0, shape)
    variables = jax.tree.map(lambda v: v + 0.3, layer.init(jax.random.key(0), x))
    apply = functools.partial(layer.apply, mutable="batch_stats")
    is_elementwise = frozen and x.size == variables["params"]["scale"].size
    assert len(bn.fuse(apply).report(variables, x).calls) == (0 if is_elementwise else 1)
    assert_unchanged(apply, variables, x)


def test_an_ensemble_is_found_by_its_running_averages(host_kernels):
    layer = nn.BatchNorm(False)
    variables = jax.vmap(layer.init)(jax.random.split(jax.random.key(0), 8), X)

    @jax.vmap
    def apply(variables, x):
        y, updates = layer.apply(variables, x, mutable="batch_stats")
        return jax.nn.relu(y), lax.stop_gradient(updates)

    assert assert_unchanged(apply, variables, X).launches == harness.FUSED


@pytest.mark.parametrize("scheme", schemes.ALL)
@pytest.mark.parametrize("name", ["linen", "rsqrt", "masked", "stopped variance"])
def test_every_way_of_spreading_the_batch(host_kernels, name, scheme):
    def model(x, parameters, axis_name):
        return jax.nn.relu((STANDARD | ALTERED)[name](x, *parameters, axis_name))

    outcome = schemes.run(scheme, model, X, (SCALE, BIAS), bn.fuse)
    assert_close(outcome.result, schemes.run(scheme, model, X, (SCALE, BIAS)).result)
    # Flax averages masked replicas without weighting them, which is left to its own code.
    stays = name == "masked" and "shared" in scheme
    assert outcome.backends == {"xla" if stays else "cuda"}


def test_groups_of_replicas(host_kernels):
    layer = nn.BatchNorm(False, axis_name="part", axis_index_groups=[[0, 1], [2, 3]])
    variables = layer.init(jax.random.key(0), X)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("part",))

    def local(x):
        return jax.nn.relu(layer.apply(variables, x, mutable="batch_stats")[0])

    specs = {"mesh": mesh, "in_specs": P("part"), "out_specs": P("part"), "check_vma": False}
    x = jax.device_put(X, jax.NamedSharding(mesh, P("part")))
    assert assert_unchanged(jax.shard_map(local, **specs), x).launches == harness.SPLIT


@pytest.mark.parametrize("scale_spec", [P(), P("copy")], ids=["shared scale", "own scale"])
def test_an_axis_along_which_x_is_only_repeated(host_kernels, scale_spec):
    def local(x, scale):
        mean = lax.pmean(lax.pmean(x.mean((0, 1, 2)), "part"), "copy")
        var = lax.pmean(lax.pmean(jnp.square(x - mean).mean((0, 1, 2)), "copy"), "part")
        return jax.nn.relu((x - mean) * lax.rsqrt(var + 0.1) * scale[0]), var

    mesh = jax.sharding.Mesh(np.reshape(host_kernels, (2, 2)), ("part", "copy"))
    specs = {"in_specs": (P("part"), scale_spec), "out_specs": (P("part", *scale_spec), P())}
    function = jax.shard_map(local, mesh=mesh, **specs)
    assert "cuda_moments" in assert_unchanged(function, X, normal(1, (2, 8))).launches


def test_sharded_channels(host_kernels):
    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "channels"), devices=host_kernels)):
        x = jax.device_put(X, P("rows", None, None, "channels"))

        def function(*args):
            return jnp.sin(then_relu(STANDARD["rsqrt"])(*args)).sum()

        assert assert_unchanged(function, x, *jax.device_put((SCALE, BIAS), P())).backends == {
            "cuda"
        }


def test_a_mask_passes_on_the_same_nans():
    layer, mask = nn.BatchNorm(False), (X > -1) & (np.arange(8) != 2)
    variables = layer.init(jax.random.key(0), X)
    apply = functools.partial(layer.apply, variables, mask=mask, mutable="batch_stats")
    x = np.where(X < -3, np.nan, X)
    assert len(traced_calls(bn.fuse(apply), x)) == 2
    for got, wanted in zip(*map(jax.tree.leaves, (bn.fuse(apply)(x), apply(x))), strict=True):
        assert 0 < np.isnan(wanted).mean() < 0.5
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)


def test_the_variance_becomes_stable():
    x = X + np.float32(1e4)
    exact = (x - x.mean((0, 1, 2), np.float64)) / np.sqrt(x.var((0, 1, 2), np.float64) + 1e-3)
    ones, zeros = np.ones(8, np.float32), np.zeros(8, np.float32)
    assert np.abs(LINEN(x, ones, zeros) - exact).max() > 0.1
    assert np.abs(bn.fuse(LINEN)(x, ones, zeros) - exact).max() < 2e-3


def test_double_precision_and_strict_promotion():
    with jax.enable_x64(True):
        args = jax.tree.map(np.float64, ARGS)
        function = jax.jit(with_gradients(LINEN))
        assert len(traced_calls(bn.fuse(LINEN), *args)) == 1
        assert_same(with_gradients(bn.fuse(LINEN))(*args), function(*args), 1e-12)
    with strict_promotion():
        assert_unchanged(LINEN, *ARGS)


def stem(x, scale, bias):
    return nn.max_pool(jax.nn.relu(LINEN(x, scale, bias)), (3, 3), (2, 2), "SAME")


def block(x, scale, bias):
    return jax.nn.silu(LINEN(x, scale, bias) + jnp.sin(x))


def _of_scale(function):
    return lambda scale: jnp.sin(function(X, scale, BIAS)).sum()


TRANSFORMS = {
    "jvp": lambda f: jax.jvp(f, ARGS, (X[::-1], BIAS, SCALE)),
    "jitted jvp": lambda f: jax.jit(lambda *a: jax.jvp(jax.jit(f), a, a[:1] + a[:0:-1]))(*ARGS),
    "linearize": lambda f: jax.linearize(f, *ARGS)[1](X[::-1], BIAS, SCALE),
    "jacfwd": lambda f: jax.jit(jax.jacfwd(f, 1))(*ARGS),
    "hessian": lambda f: jax.jit(jax.hessian(_of_scale(f)))(SCALE),
    "forward twice": lambda f: jax.jit(jax.jacfwd(jax.jacfwd(_of_scale(f))))(SCALE),
    "gradient of jvp": lambda f: jax.jit(jax.jacrev(jax.jacfwd(_of_scale(f))))(SCALE),
    "checkify": lambda f: checkify.checkify(f, checkify.float_checks)(*ARGS)[1],
}


@pytest.mark.parametrize("function", [block, stem])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_need_no_setting(host_kernels, name, function):
    assert_same(TRANSFORMS[name](bn.fuse(function)), TRANSFORMS[name](function), 1e-4)


@pytest.mark.parametrize("scheme", ["vmap", "shard_map"])
def test_forward_mode_across_a_named_axis(host_kernels, scheme):
    def pushed(wrap):
        function = wrap(then_relu(functools.partial(LINEN, axis_name="part")))

        def local(x):
            return jax.jvp(function, (x, SCALE, BIAS), (jnp.cos(x), BIAS, SCALE))

        if scheme == "vmap":
            return jax.jit(jax.vmap(local, axis_name="part"))(X)
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("part",))
        return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("part"), out_specs=P("part")))(X)

    assert_same(pushed(bn.fuse), pushed(lambda function: function))


def test_taylor_series():
    function, series = STANDARD["scale first"], [(np.cos(a), np.sin(a), a) for a in ARGS]
    assert_same(jet.jet(bn.fuse(function), ARGS, series), jet.jet(function, ARGS, series), 1e-4)


@pytest.mark.parametrize("batch", ["8", "n"])
def test_an_export_needs_no_new_option(all_backends, batch):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 6, 4, 8"), np.float32)
    exported = jax.export.export(jax.jit(bn.fuse(block)))(x, SCALE, BIAS)
    assert_same(exported.call(*ARGS), block(*ARGS))


@pytest.mark.parametrize("setting", [{"implementation": "cudnn"}, {"mode": "spatial"}], ids=str)
def test_the_settings_put_a_stock_model_on_cudnn(all_backends, setting):
    with bn.config.override(**setting):
        assert assert_unchanged(stem, *ARGS).launches == harness.fused("cudnn")


def test_what_a_named_backend_cannot_run_falls_back_with_a_warning(all_backends):
    warns = pytest.warns(RuntimeWarning, match="'cudnn' cannot run the .* It runs on")
    with bn.config.override(implementation="cudnn"), warns:
        assert_unchanged(ALTERED["masked"], *ARGS)


def test_it_can_be_turned_off():
    assert bn.fuse(block, disable="stock").report(*ARGS).calls == ()


def test_a_differentiated_function_is_left_with_a_warning():
    with pytest.warns(UserWarning, match="already differentiated"):
        assert not traced_calls(bn.fuse(jax.grad(_of_scale(block))), SCALE)
