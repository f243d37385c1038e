"""A maximum takes the layer before its norm with it, whose result is then never stored."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

import jax_cudnn_bn as bn
from tests.support import cpu_compiler, harness, products, schemes
from tests.support.clouds import LAUNCHES, draw, pointnet
from tests.support.comparison import BF16, compare_fused, with_gradients
from tests.support.gpu_compiler import Program
from tests.support.transformations import TRANSFORMATIONS

# Exact in TF32, so that rounding does not choose other winners.
X, PARAMETERS = jax.tree.map(lambda a: a.astype(BF16).astype(np.float32), draw((8, 20, 8), 16, 0))


@pytest.fixture
def small_clouds(all_backends, any_layer_pays):
    with cpu_compiler.one_operation_at_a_time():
        yield


def call_in(function, shape, channels, dtype="float32", **options):
    x, parameters = jax.ShapeDtypeStruct(shape, dtype), draw((1, 1, shape[-1]), channels, 0)[1]
    (call,) = bn.report(bn.fuse(function, **options), x, parameters, platform="cuda").calls
    return call


@pytest.mark.parametrize("kind", LAUNCHES)
def test_it_has_two_names(kind):
    call = functools.partial(call_in, functools.partial(pointnet, kind=kind), (64, 2048, 128), 1024)
    assert (call().before, call().absorbed) == (("linear",), ("relu", "maximum"))
    assert {backend for _, backend in call().passes} == {"cuda"}
    assert "linear" not in call(disable="linear").before
    assert "maximum" not in call(disable="maximum").absorbed


@pytest.mark.parametrize("kind", LAUNCHES)
@pytest.mark.parametrize(
    ("shape", "channels", "options", "reason"),
    [
        ((64, 2048, 128), 1024, {"precision": "highest"}, "its precision forbids"),
        ((64, 2048, 136), 1024, {}, "more than 128 inputs"),
        ((64, 2048, 12), 1024, {}, "not multiples of 8"),
        ((64, 2048, 2, 128), 1024, {}, "do not lie next to each other"),
        ((4096, 32, 128), 1024, {}, "over 32 points"),
        ((64, 2048, 128), 128, {}, "widens too little"),
        ((2, 512, 128), 1024, {}, "too few to pay"),
    ],
)
def test_the_report_says_why_the_layer_stays(shape, channels, options, reason, kind):
    call = call_in(functools.partial(pointnet, kind=kind, **options), shape, channels)
    assert "linear" not in call.before and reason in " ".join(call.notes)
    assert ("maximum" in call.absorbed) == (kind == "training")


@pytest.mark.usefixtures("small_clouds")
@pytest.mark.parametrize("kind", LAUNCHES)
def test_a_dense_layer_with_a_bias_before_a_float32_norm(kind):
    def model(x, parameters):
        weights, vectors = parameters
        z = x @ weights.astype(x.dtype) + vectors["bias"].astype(x.dtype)
        stored = {"mean": np.full(16, 0.5, "f4"), "var": np.full(16, 2, "f4")}
        variables = {"params": vectors, "batch_stats": stored}
        y, _ = nn.BatchNorm(kind == "frozen").apply(variables, z, mutable="batch_stats")
        return nn.relu(y).max(1)

    assert compare_fused(model, X.astype(BF16), PARAMETERS).launches == LAUNCHES[kind]


@pytest.mark.usefixtures("small_clouds")
def test_a_frozen_norm_before_the_layer_stays():
    def model(x, parameters):
        h = products.norm(x, products.vectors((0, 1), x.shape[-1]), "frozen", None)
        return pointnet(nn.relu(h), parameters, kind="frozen")

    launches = compare_fused(model, X.astype(BF16), PARAMETERS, transform=jax.jit).launches
    assert launches == {"cuda_maximum_peaks": 1}


@pytest.mark.usefixtures("small_clouds", "host_kernels")
@pytest.mark.parametrize(
    ("scheme", "kind"),
    [(scheme, "training") for scheme in schemes.ALL]
    + [(scheme, "frozen") for scheme in ("Auto", "examples local")],
)
def test_under_every_scheme(scheme, kind):
    model = functools.partial(pointnet, kind=kind)
    ours = schemes.run(scheme, model, X, PARAMETERS, bn.fuse)
    products.assert_as_in_tf32(ours, schemes.run(scheme, model, X, PARAMETERS))
    assert ours.launches == LAUNCHES[kind] or scheme not in schemes.DATA_PARALLEL
    assert all(name == "all-reduce" for name, _ in ours.collectives)


@pytest.mark.usefixtures("small_clouds", "host_kernels")
@pytest.mark.parametrize("kind", LAUNCHES)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_other_transformations(name, kind):
    model, x = functools.partial(pointnet, kind=kind, axes=2), X.reshape(2, 4, 20, 8)
    runs = (harness.run(TRANSFORMATIONS[name](f), x, PARAMETERS) for f in (bn.fuse(model), model))
    products.assert_as_in_tf32(*runs)


@pytest.mark.extension
@pytest.mark.parametrize("kind", LAUNCHES)
def test_on_a_gpu_nothing_has_the_size_of_the_layers_result(kind):
    x, parameters = jax.ShapeDtypeStruct((64, 2048, 128), "f4"), draw((1, 1, 128), 1024, 0)[1]
    step = with_gradients(bn.fuse(functools.partial(pointnet, kind=kind)))
    program = Program(step, x, parameters)
    assert harness.launches(program.text) == LAUNCHES[kind]
    assert not program.others(x.size)
