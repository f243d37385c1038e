"""In inference, one kernel prepares the weights of several convolutions, and changes no result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from jax_cudnn_bn._fuse.convolutions import weights as pattern
from jax_cudnn_bn._kernels import weights as kernel
from jax_cudnn_bn._ops.weights import formula
from tests.support import harness
from tests.support.comparison import BF16, with_gradients
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

X = normal(0, (8, 6, 6, 8), BF16)
SHARED = {"cuda_weights": 1}
OTHERS = ("linear", "projection", "next layer")

pytestmark = pytest.mark.usefixtures("all_backends", "any_layer_pays")


def layers(count=3, layout="HWIO", stored="float32", width=8):
    shape = [{"H": 3, "W": 3}.get(axis, width) for axis in layout]
    return [
        (
            (normal((i, 0), shape) / 8).astype(stored),
            *(normal((i, j), width) for j in (1, 2, 3)),
            1 + normal((i, 4), width) ** 2,
        )
        for i in range(count)
    ]


def network(
    x, parameters, layout="HWIO", read=lambda weights, x: weights, then=jax.nn.relu, **options
):
    """In bfloat16, all layers but the first are folded."""
    for weights, *vectors in parameters:
        weights, layouts = read(weights, x).astype(x.dtype), ("NHWC", layout, "NHWC")
        z = lax.conv_general_dilated(
            x, weights, (1, 1), [(1, 1)] * 2, dimension_numbers=layouts, **options
        )
        x = then(bn.batch_norm_inference(z, *vectors))
    return x


def both(function):
    return bn.fuse(function, disable=OTHERS), bn.fuse(function, disable=(*OTHERS, "weights"))


def check(transform, *args, function=network):
    """The run with the pattern, once it has the bits and the collectives of the run without."""
    # XLA may otherwise skip a rounding that the kernel makes.
    exactly = {"xla_allow_excess_precision": False}
    ours, plain = (
        harness.run(transform(f), *args, compiler_options=exactly) for f in both(function)
    )
    assert "cuda_weights" not in plain.launches
    found, wanted = (jax.tree.map(np.float32, run.result) for run in (ours, plain))
    jax.tree.map(np.testing.assert_array_equal, found, wanted)
    assert sorted(ours.collectives) == sorted(plain.collectives)
    return ours


def as_it_is(function):
    return function


def launches(function, *args):
    return harness.launches(jax.jit(function).lower(*args).as_text()).get("cuda_weights", 0)


@pytest.mark.parametrize(
    ("layout", "dtype", "stored"),
    [
        ("HWIO", "bfloat16", "float32"),
        ("OIHW", "bfloat16", "bfloat16"),
        ("OHWI", "bfloat16", "float32"),
        ("HWIO", "float16", "float16"),
    ],
)
def test_folded_layers_and_others_share_a_launch(layout, dtype, stored):
    function = functools.partial(network, layout=layout)
    args = X.astype(dtype), layers(3, layout, stored)
    assert check(as_it_is, *args, function=function).launches == SHARED
    calls = bn.report(jax.jit(both(function)[0]), *args, platform="cuda").calls
    assert all(pattern.NOTE in call.notes for call in calls)
    assert ["fold" in call.before for call in calls] == [False, *[dtype == "bfloat16"] * 2]


NEAR_MISSES = {
    "float32": (X.astype("float32"), layers(), {}),
    "another layout": (X, layers(layout="HWOI"), {"layout": "HWOI"}),
    "ready as they lie": (X, layers(1, "OHWI", BF16), {"layout": "OHWI"}),
    "odd channels": (X[..., :6], layers(width=6), {}),
    "computed weights": (X, layers(), {"read": lambda weights, x: jnp.tanh(weights)}),
    "weights from x": (X, layers(), {"read": lambda weights, x: weights * x.max()}),
    "transposed": (X, layers(1), {"lhs_dilation": (2, 2)}),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    x, parameters, options = NEAR_MISSES[name]
    assert not launches(both(functools.partial(network, **options))[0], x, parameters)


def test_a_norm_whose_vectors_wait_for_a_layer_keeps_its_weights():
    def conditioned(x, parameters):
        *first, (weights, scale, *others) = parameters
        x = network(x, first)
        return network(x, [(weights, scale + x.astype("f4").mean((0, 1, 2)), *others)])

    assert check(as_it_is, X, layers(), function=conditioned).launches == SHARED
    calls = bn.report(jax.jit(both(conditioned)[0]), X, layers()).calls
    assert [pattern.NOTE in call.notes for call in calls] == [True, True, False]


def test_constants_exports_and_other_backends_get_no_kernel():
    fused, parameters = both(network)[0], layers()
    assert launches(fused, X, parameters) == 1
    assert not launches(lambda x: fused(x, jax.tree.map(np.asarray, parameters)), X)
    assert not harness.launches(jax.export.export(jax.jit(fused))(X, parameters).mlir_module())
    with bn.config.override(implementation="xla"):
        assert not launches(fused, X, parameters)


def test_the_report_names_no_kernel_on_a_platform_that_lacks_it():
    first, *_ = bn.report(jax.jit(both(network)[0]), X, layers(), platform="tpu").calls
    (note,) = (note for note in first.notes if "prepares the weights" in note)
    assert note.startswith("XLA prepares") and note.endswith("not on tpu")


@pytest.mark.parametrize(
    ("batch", "count", "expected"), [(4096, 3, 0), (4096, 4, 1), (4096, 36, 3), (1, 8, 0)]
)
def test_a_launch_takes_4_to_16_layers_whose_weights_are_small_beside_x(batch, count, expected):
    x, parameters = jax.ShapeDtypeStruct((batch, 16, 16, 64), "float16"), layers(count, width=64)
    with bn.config.override(fuse="auto"):
        assert launches(both(network)[0], x, parameters) == expected


@pytest.mark.extension
@pytest.mark.parametrize("layout", ["HWIO", "OIHW"])
def test_xla_neither_copies_nor_transposes_the_weights(layout):
    x, parameters = jax.ShapeDtypeStruct((512, 32, 32, 64), BF16), layers(4, layout, width=64)
    ours, plain = (
        Program(fused, x, parameters) for fused in both(functools.partial(network, layout=layout))
    )
    assert ours.launches == SHARED
    size = parameters[0][0].size
    assert ours.others(size) == ours.others(size + 1)
    assert plain.others(size) != plain.others(size + 1)


@pytest.mark.extension
def test_where_the_formula_runs_xla_launches_no_more_than_without_the_pattern(monkeypatch):
    monkeypatch.setattr(kernel, "run", formula)
    x, parameters = jax.ShapeDtypeStruct((512, 32, 32, 64), BF16), layers(5, width=64)
    ours, plain = (Program(fused, x, parameters) for fused in both(network))
    assert ours.others(1) == plain.others(1)


def _of_x(function):
    return lambda x, parameters: with_gradients(lambda x: function(x, parameters))(x)


def _of_last_bias(function):
    def step(x, parameters):
        *first, (weights, scale, bias, *statistics) = parameters
        return with_gradients(lambda b: function(x, [*first, (weights, scale, b, *statistics)]))(
            bias
        )

    return step


def _ensemble(function):
    def mapped(x, parameters):
        members = jax.tree.map(lambda a: jnp.stack([a, a[::-1]]), parameters)
        return jax.vmap(function, (None, 0))(x, members)

    return mapped


def _one_scale_mapped(function):
    def mapped(x, parameters):
        *first, (weights, scale, *others) = parameters
        scales = jnp.stack([scale, -scale])
        return jax.vmap(lambda s: function(x, [*first, (weights, s, *others)]))(scales)

    return mapped


# With whether the kernel still runs.
WAYS = {
    "gradients": (with_gradients, False),
    "gradient of x": (_of_x, True),
    "gradient of one bias": (_of_last_bias, False),
    "gradient of x's gradient": (lambda f: with_gradients(lambda *a: _of_x(f)(*a)[1]), False),
    "ensemble": (_ensemble, False),
    "forward mode": (TRANSFORMATIONS["forward mode"], False),
    "one scale mapped": (_one_scale_mapped, False),
    "examples mapped": (lambda f: lambda x, p: jax.vmap(f, (0, None))(x[:, None], p), True),
    "checkify": (lambda f: lambda *args: checkify.checkify(f)(*args)[1], True),
}


@pytest.mark.parametrize("name", WAYS)
def test_transformations(name):
    transform, has_kernel = WAYS[name]
    assert ("cuda_weights" in check(transform, X, layers(2)).launches) == has_kernel


def test_taylor_series():
    """`jet` fails on any `custom_jvp`, which a ReLU and a layer folded in bfloat16 have."""

    def expanded(function):
        return lambda x, first, last: jet.jet(
            lambda *last: function(x, [first, last]), last, [[a, -a] for a in first]
        )

    linear = functools.partial(network, then=as_it_is)
    assert not check(expanded, X.astype("float16"), *layers(2), function=linear).launches


def on_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))


def _mapped_over_devices(function, **options):
    return jax.shard_map(function, in_specs=(P("a"), P()), out_specs=P("a"), **options)


@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize("are_placed", [False, True])
@pytest.mark.parametrize(
    ("kind", "transform"),
    [
        (AxisType.Auto, as_it_is),
        (AxisType.Explicit, as_it_is),
        (AxisType.Explicit, _mapped_over_devices),
        (AxisType.Auto, functools.partial(_mapped_over_devices, check_vma=False)),
    ],
    ids=["Auto", "Explicit", "shard_map", "unchecked"],
)
def test_the_kernel_runs_under_data_parallelism(kind, transform, are_placed):
    with jax.set_mesh(on_mesh(kind)):
        parameters = jax.device_put(layers(2), P()) if are_placed else layers(2)
        outcome = check(transform, jax.device_put(X, P("a")), parameters)
    assert (outcome.launches, outcome.collectives) == (SHARED, [])


@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize("spec", [P(None, None, None, "b"), P(None, None, "a")], ids=str)
def test_sharded_weights_stay_in_place(spec):
    with jax.set_mesh(on_mesh(AxisType.Auto)):
        parameters = [(jax.device_put(weights, spec), *others) for weights, *others in layers(2)]
        args = jax.device_put(X, P("a")), parameters
        assert not check(as_it_is, *args).launches
        calls = bn.report(jax.jit(both(network)[0]), *args).calls
    caveat = f"{pattern.NOTE}, unless one of their weights is sharded"
    assert [caveat in call.notes for call in calls] == [True, True]
