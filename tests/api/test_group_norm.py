"""`bn.group_norm` against the float64 oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from tests.support import harness, oracle
from tests.support.comparison import assert_matches, compare, with_gradients
from tests.support.kernel_cases import TOLERANCE
from tests.support.layer_cases import normal

X = normal(0, (4, 8, 6, 24)) + normal(1, 24)
SCALE, BIAS = normal(2, 24), normal(3, 24)


def check(shape, num_groups, dtype="float32", layout="NHWC", extras=(), activation="silu"):
    """The launches of one call and its gradient. `shape` has the channels last."""
    per_example = (shape[0], shape[-1])
    arrays = {
        "x": (normal(0, shape) + 2 * normal(1, shape[-1])).astype(dtype),
        "scale": normal(2, per_example),
        "bias": normal(3, per_example),
    }
    if "residual" in extras:
        arrays["residual"] = normal(4, shape, dtype)
    fixed = {"mask": normal(5, (*shape[:-1], 1)) > -0.5} if "mask" in extras else {}
    dy, axis = normal(6, shape, dtype), -1 if layout == "NHWC" else 1

    def call(arrays):
        moved = {
            n: jnp.moveaxis(a, -1, axis) if n not in ("scale", "bias") else a
            for n, a in (arrays | fixed).items()
        }
        y = bn.group_norm(**moved, num_groups=num_groups, layout=layout, activation=activation)
        return jnp.moveaxis(y, axis, -1)

    def step(arrays):
        y, pullback = jax.vjp(call, arrays)
        return {"y": y} | {f"d{name}": array for name, array in pullback(dy)[0].items()}

    outcome = harness.run(step, arrays)
    wanted = oracle.group_norm(arrays | fixed, dy, num_groups, activation=activation)
    assert_matches(jax.device_get(outcome.result), wanted, lambda _: TOLERANCE[dtype])
    return outcome.launches


@pytest.mark.parametrize(
    ("shape", "num_groups", "dtype", "extras"),
    [
        ((3, 7, 5, 96), 32, "bfloat16", ()),
        ((2, 50, 320), 32, "float16", ("residual",)),
        ((2, 9, 60), 2, "float32", ("mask",)),
        ((5, 11, 15), 5, "bfloat16", ("residual", "mask")),
        ((1, 40, 40, 16), 1, "float32", ()),
        ((6, 32), 4, "float32", ()),
    ],
)
def test_channels_last_take_one_kernel_each_way(split_backend, shape, num_groups, dtype, extras):
    launches = check(shape, num_groups, dtype, extras=extras)
    assert launches == (harness.GROUP if split_backend == "cuda" else {})


@pytest.mark.parametrize(
    ("shape", "num_groups", "layout"), [((3, 7, 8, 12), 4, "NCHW"), ((2, 9, 528), 2, "NHWC")]
)
def test_other_groups_are_merged_between_two(split_backend, shape, num_groups, layout):
    launches = check(shape, num_groups, layout=layout, extras=("residual",), activation="relu")
    assert launches == (harness.SPLIT if split_backend == "cuda" else {})


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_instance_norm_runs_on_every_backend(backend, layout):
    assert check((3, 7, 8, 12), 12, layout=layout) == harness.fused(backend)


def plain(x, scale, bias):
    grouped = jax.nn.standardize(x.reshape(*x.shape[:-1], 6, 4), (1, 2, 4), algorithm="stable")
    return grouped.reshape(x.shape) * scale + bias


def test_a_single_example_under_vmap(split_backend):
    def ours(x, scale, bias):
        def one(example):
            return bn.group_norm(example.T, scale, bias, num_groups=6, axis=0).T

        return jax.vmap(one)(x)

    outcome = compare(*map(with_gradients, (ours, plain)), X, SCALE, BIAS)
    assert outcome.backends == {split_backend}


def test_an_example_may_be_spread_over_a_named_axis(split_backend):
    def ours(x, scale, bias):
        def part(rows):
            return bn.group_norm(rows, scale, bias, num_groups=6, axis_name="rows")

        return jax.vmap(part, 1, 1, axis_name="rows")(x)

    outcome = compare(*map(with_gradients, (ours, plain)), X, SCALE, BIAS)
    assert outcome.backends == {split_backend}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("spec", "launches"),
    [
        (P(("a", "b")), harness.GROUP),
        (P("a", None, None, "b"), harness.GROUP),
        (P(None, None, None, ("a", "b")), harness.GROUP),  # Four shards would cut the groups.
        (P("a", "b"), harness.SPLIT),
    ],
)
def test_any_axis_may_be_sharded(host_kernels, axis_type, spec, launches):
    def ours(x, scale, bias):
        return jnp.sin(bn.group_norm(x, scale, bias, num_groups=6)).sum()

    wanted = jax.grad(lambda *args: jnp.sin(plain(*args)).sum(), (0, 1, 2))(X, SCALE, BIAS)
    wanted = dict(enumerate(jax.device_get(wanted)))
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=host_kernels)):
        outcome = harness.run(jax.grad(ours, (0, 1, 2)), jax.device_put(X, spec), SCALE, BIAS)
    assert_matches(dict(enumerate(jax.device_get(outcome.result))), wanted, lambda _: 1e-5)
    assert outcome.launches == launches


def test_a_nan_spoils_its_own_group_alone(split_backend):
    x = X.copy()
    x[1, 2, 3, 5] = np.nan
    y = harness.run_on(split_backend, lambda x: bn.group_norm(x, num_groups=6), x)
    assert np.isnan(y[1, ..., 4:8]).all()
    assert np.isnan(y).sum() == y[1, ..., 4:8].size


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0)])
def test_empty_input(shape):
    gradient = jax.grad(lambda x: bn.group_norm(x, num_groups=2).sum())
    assert gradient(jnp.zeros(shape)).shape == shape


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_groups": 5}, ValueError, "must divide the 24 channels on axis 3"),
        ({"num_groups": 0}, ValueError, "must divide"),
        ({"num_groups": 2.0}, TypeError, "must be an integer"),
        ({"num_groups": None}, TypeError, "must be an integer"),
        ({"num_groups": 2, "axis": (2, 3)}, ValueError, "one channel axis"),
        ({"num_groups": 2, "scale": SCALE[:2]}, ValueError, r"\(24,\).*\(4, 24\) for each example"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        bn.group_norm(X, **options)


@pytest.mark.extension
def test_explain():
    def plan(**options):
        return bn.explain(X, platform="cuda", num_groups=2, **options)

    assert {stage: c.backend for stage, c in plan().passes.items()} == {
        "forward": "cuda",
        "backward": "cuda",
    }
    assert "only with channels last" in str(plan(layout="NCHW"))
    assert "take no group norm" in plan(implementation="cudnn").error
