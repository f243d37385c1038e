"""`shard_map` and pmap with `axis_name`, on host devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import assert_close
from tests.support.reference import operands, ours, over_rows, plain, step

ARGS = operands((8, 6, 16))
PAIRS = [[0, 2], [1, 3]]
each_check_vma = pytest.mark.parametrize("check_vma", [True, False])


@pytest.fixture
def mesh(host_kernels):
    return jax.make_mesh((4, 1), ("data", "one"), (AxisType.Auto,) * 2, devices=host_kernels)


def synchronised(axis_name="data", **options):
    return functools.partial(ours, axis_name=axis_name, **options)


def gradients_of_y(norm):
    return jax.grad(lambda *args: jnp.sum(norm(*args[:4])[0] * args[4]), (0, 1, 2))


@each_check_vma
@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_statistics_span_the_devices(mesh, check_vma, implementation):
    norm = synchronised(implementation=implementation)
    outcome = harness.run(step(over_rows(norm, mesh, check_vma)), *ARGS)
    assert_close(outcome.result, jax.jit(step(plain))(*ARGS))
    assert outcome.launches == (harness.SPLIT if implementation == "cuda" else {})


@each_check_vma
@pytest.mark.parametrize(
    ("axis_name", "launches", "all_reduces"),
    [("data", harness.SPLIT, 2), (("one", "data"), harness.SPLIT, 2), ("one", harness.FUSED, 0)],
    ids=["four devices", "two names", "one device"],
)
def test_one_collective_each_way_or_none(mesh, check_vma, axis_name, launches, all_reduces):
    def input_gradient(x, dy):
        norm = functools.partial(bn.batch_norm_training, axis_name=axis_name)
        y, pullback = jax.vjp(lambda x: norm(x)[0], x)
        return y, pullback(dy)

    rows = P(("data", "one"))
    mapped = jax.shard_map(
        input_gradient, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=check_vma
    )
    outcome = harness.run(mapped, ARGS[0], ARGS[4])
    assert outcome.launches == launches
    assert [kind for kind, _ in outcome.collectives] == ["all-reduce"] * all_reduces
    assert all(size <= 3 * 4 * 16 for _, size in outcome.collectives)


@each_check_vma
def test_gradient_inside_matches_jaxs_own_collectives(mesh, check_vma):
    """Each device has its own scale, one of them zero, and its own share of valid rows."""
    args = operands((3, 16), lead=(4,))
    args[1][2] = 0
    mask = np.arange(3)[None, :, None] < np.array([3, 0, 1, 2])[:, None, None]

    def transform(norm):
        def device(*shards):
            mask, *args = (shard[0] for shard in shards)
            results = step(functools.partial(norm, axis_name="data", mask=mask))(*args)
            return jax.tree.map(lambda array: array[None], results)

        specs = {"in_specs": P("data"), "out_specs": P("data")}
        return jax.shard_map(device, mesh=mesh, check_vma=check_vma, **specs)

    outcome = harness.run(transform(ours), mask, *args)
    assert_close(outcome.result, jax.jit(transform(plain))(mask, *args))
    assert outcome.launches == harness.SPLIT


@each_check_vma
def test_index_groups(mesh, check_vma):
    def device(*args):
        y, mean, var = synchronised(axis_index_groups=PAIRS)(*args)
        return y, mean[None], var[None]

    def by_pairs(x, scale, bias, residual):
        x, residual = (array.reshape(2, 2, 2, 6, 16) for array in (x, residual))
        y, *stats = jax.vmap(plain, (1, None, None, 1), (1, 0, 0))(x, scale, bias, residual)
        return y.reshape(8, 6, 16), *(jnp.tile(array, (2, 1)) for array in stats)

    specs = {"in_specs": (P("data"), P(), P(), P("data")), "out_specs": P("data")}
    outcome = harness.run(
        step(jax.shard_map(device, mesh=mesh, check_vma=check_vma, **specs)), *ARGS
    )
    assert_close(outcome.result, jax.jit(step(by_pairs))(*ARGS))
    assert outcome.launches == harness.SPLIT


@pytest.mark.parametrize("groups", [None, PAIRS], ids=["all", "pairs"])
def test_pmap(host_kernels, groups):
    args = operands((3, 16), lead=(4,))
    norm = synchronised(axis_index_groups=groups, implementation="cuda")
    actual = jax.pmap(step(norm), "data", devices=host_kernels)(*args)
    by_hand = jax.jit(jax.vmap(step(functools.partial(plain, axis_name="i")), axis_name="i"))
    for members in groups or [[0, 1, 2, 3]]:
        own = jax.tree.map(lambda array, members=members: np.asarray(array)[members], actual)
        assert_close(own, by_hand(*(array[members] for array in args)))


@each_check_vma
@pytest.mark.parametrize("grad_inside", [False, True])
def test_a_vmap_name_beside_a_mesh_name(mesh, check_vma, grad_inside):
    norm = synchronised(("data", "example"))
    expected = jax.jit(gradients_of_y(plain))(*ARGS)
    if grad_inside:
        inner = jax.vmap(gradients_of_y(norm), (0, None, None, 0, 0), axis_name="example")
        specs = {"in_specs": (P("data"), P(), P(), P("data"), P("data")), "out_specs": P("data")}
        function = jax.shard_map(lambda *a: inner(*a)[0], mesh=mesh, check_vma=check_vma, **specs)
        expected = expected[0]
    else:
        inner = jax.vmap(norm, (0, None, None, 0), (0, None, None), axis_name="example")
        function = gradients_of_y(over_rows(inner, mesh, check_vma))
    outcome = harness.run(function, *ARGS)
    assert_close(outcome.result, expected)
    assert outcome.launches == harness.SPLIT


@each_check_vma
def test_gradient_penalty(mesh, check_vma):
    def penalty(norm):
        return jax.grad(lambda *args: jnp.sum(step(norm)(*args)[0][0] ** 2), (0, 1))

    actual = harness.run_on("cuda", penalty(over_rows(synchronised(), mesh, check_vma)), *ARGS)
    assert_close(actual, jax.jit(penalty(plain))(*ARGS))


def test_eager_shard_map(mesh):
    actual = step(over_rows(synchronised(), mesh, check_vma=True))(*ARGS)
    assert_close(actual, jax.jit(step(plain))(*ARGS))


@each_check_vma
@pytest.mark.parametrize(
    ("axis_type", "backend_name"), [(AxisType.Auto, "xla"), (AxisType.Explicit, "cuda")]
)
def test_partly_manual_mesh(host_kernels, check_vma, axis_type, backend_name):
    mesh = jax.make_mesh((2, 2), ("data", "space"), (axis_type,) * 2, devices=host_kernels)
    specs = [P("data", "space") if array.ndim > 1 else P() for array in ARGS]
    placed = jax.device_put(list(ARGS), [NamedSharding(mesh, spec) for spec in specs])
    norm = over_rows(synchronised(), mesh, check_vma, axis_names={"data"})
    with jax.set_mesh(mesh):
        actual = harness.run_on(backend_name, step(norm), *placed)
    assert_close(actual, jax.jit(step(plain))(*ARGS))


def test_merged_statistics_are_weighted_by_count_and_stable(mesh):
    x = np.array([1, 3, np.nan, np.inf, 5, 7, 9, 11], np.float32)[:, None] + np.float32([0, 1e4])
    x = np.concatenate([x, np.full((8, 1), 3e37, np.float32)], axis=1)
    norm = functools.partial(bn.moments, axis_name="data")
    mapped = jax.shard_map(
        lambda x, mask: norm(x, mask=mask), mesh=mesh, in_specs=P("data"), out_specs=P()
    )
    batch = harness.run_on("cuda", mapped, x, np.isfinite(x[:, :1]))
    np.testing.assert_array_equal(batch.count, 6)
    np.testing.assert_allclose(batch.mean, [6, 10006, 3e37], rtol=1e-7)
    np.testing.assert_allclose(batch.var, [35 / 3, 35 / 3, 0], rtol=1e-6)
