"""`jit` over sharded arrays, on host devices, through the partitioning code that a GPU uses."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import assert_close, compare
from tests.support.reference import loss_of, operands, ours, plain, step

CHANNELS = 32
ARGS = operands((8, 12, 10, CHANNELS))
PER_CHANNEL_LIMIT = 3 * harness.HOST_DEVICES * CHANNELS
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
each_axis_type = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=lambda t: t.name)


@pytest.fixture
def mesh_of(host_kernels):
    def make(*axis_types):
        return jax.make_mesh((2, 2), ("a", "b"), (axis_types * 2)[:2], devices=host_kernels)

    return make


def place(mesh, spec, args=ARGS):
    return [jax.device_put(a, NamedSharding(mesh, spec if a.ndim > 1 else P())) for a in args]


def pulled_back(norm):
    """Unlike a loss, this adds no collective of its own."""

    def function(x, scale, bias, residual, dy):
        y, pullback, stats = jax.vjp(
            lambda *a: (lambda y, *stats: (y, stats))(*norm(*a)),
            *(x, scale, bias, residual),
            has_aux=True,
        )
        return y, pullback(dy), stats

    return function


def sharded(transform, placed, args=ARGS, **jit_options):
    return compare(transform(ours), transform(plain), *args, placed=placed, **jit_options)


def assert_only_per_channel_traffic(outcome):
    assert all(size <= PER_CHANNEL_LIMIT for _, size in outcome.collectives), outcome.collectives


@each_axis_type
@pytest.mark.parametrize("spec", [P(("a", "b")), P("a"), P(None, "a", "b")], ids=str)
def test_sharded_rows_cost_one_small_all_reduce_each_way(mesh_of, axis_type, spec):
    placed = place(mesh_of(axis_type), spec)
    outcome = sharded(pulled_back, placed)
    assert outcome.launches == harness.SPLIT
    assert [kind for kind, _ in outcome.collectives] == ["all-reduce"] * 2
    assert_only_per_channel_traffic(outcome)
    y, (dx, *_), _ = outcome.result
    assert all(array.sharding.is_equivalent_to(placed[0].sharding, 4) for array in (y, dx))


@each_axis_type
@pytest.mark.parametrize("spec", [P(), P(None, None, None, ("a", "b"))], ids=str)
def test_whole_channels_stay_on_the_fused_kernels(mesh_of, axis_type, spec):
    placed = place(mesh_of(axis_type), spec)
    outcome = sharded(pulled_back, placed)
    assert outcome.launches == harness.FUSED
    assert_only_per_channel_traffic(outcome)
    assert outcome.result[0].sharding.is_equivalent_to(placed[0].sharding, 4)


@each_axis_type
@pytest.mark.parametrize("implementation", ["cuda", "xla"])
@pytest.mark.parametrize("channels", [CHANNELS, 8], ids=["whole bytes", "split bytes"])
def test_rows_and_channels_sharded_at_once(mesh_of, axis_type, implementation, channels):
    args, mesh = operands((8, 3, 5, channels)), mesh_of(axis_type)
    with bn.config.override(implementation=implementation), jax.set_mesh(mesh):
        outcome = harness.run(step(ours), *place(mesh, P("a", None, None, "b"), args))
    assert_close(outcome.result, jax.jit(step(plain))(*args))
    assert outcome.backends == {implementation}
    gathered = [size for kind, size in outcome.collectives if kind != "all-reduce"]
    assert max(gathered, default=0) <= args[0].size // 8


def test_shardings_that_come_from_jit_alone(mesh_of):
    shardings = [array.sharding for array in place(mesh_of(AUTO), P("b", "a"))]
    outcome = sharded(pulled_back, ARGS, in_shardings=shardings)
    assert outcome.launches == harness.SPLIT
    assert_only_per_channel_traffic(outcome)


def test_uneven_shards_do_not_count_their_padding(mesh_of):
    mesh = mesh_of(AUTO)

    def transform(norm):
        def seven_rows(x, scale, bias, residual, dy):
            x, residual, dy = x[:7], residual[:7], dy[:7]
            if norm is ours:
                x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("a", "b")))
            return step(norm)(x, scale, bias, residual, dy)

        return seven_rows

    outcome = sharded(transform, place(mesh, P("a", "b")))
    assert outcome.backends == {"cuda"}


@each_axis_type
def test_masks_are_sharded_with_x(mesh_of, axis_type):
    mask = np.random.default_rng(0).random((8, 1, 10, 1)) < 0.7
    mask[:4] = False
    placed = place(mesh_of(axis_type), P("a", "b"))
    outcome = sharded(lambda norm: pulled_back(functools.partial(norm, mask=mask)), placed)
    assert outcome.launches == harness.SPLIT
    assert_only_per_channel_traffic(outcome)


@each_axis_type
def test_inference(mesh_of, axis_type):
    def gradients(x, scale, bias, residual, dy):
        def norm(residual, *args):
            return bn.batch_norm_inference(*args, residual=residual, **options)

        y, pullback = jax.vjp(norm, residual, x, scale, bias, 2 * bias, 1 + scale**2)
        return y, pullback(dy)

    options = {"activation": "relu", "implementation": "cuda"}
    outcome = harness.run(gradients, *place(mesh_of(axis_type), P("a", "b")))
    assert outcome.launches == {"cuda_normalise": 1, "cuda_gradient_sums": 1}
    assert_only_per_channel_traffic(outcome)
    options["implementation"] = "xla"
    assert_close(outcome.result, jax.jit(gradients)(*ARGS))


@each_axis_type
def test_an_ensemble_sharded_by_member_needs_no_collective(mesh_of, axis_type):
    args = operands((6, 8), lead=(4,))
    placed = place(mesh_of(axis_type), P(("a", "b")), args)
    outcome = sharded(lambda norm: jax.vmap(step(norm)), placed, args)
    assert (outcome.launches, outcome.collectives) == (harness.FUSED, [])


@each_axis_type
@pytest.mark.parametrize("grad_inside", [False, True])
def test_a_named_map_over_a_sharded_axis(mesh_of, axis_type, grad_inside):
    def function(*args):
        norm = functools.partial(ours, axis_name="i")
        if not grad_inside:
            return pulled_back(jax.vmap(norm, (0, None, None, 0), (0, None, None), "i"))(*args)
        mapped = jax.vmap(pulled_back(norm), (0, None, None, 0, 0), (0, 0, None), "i")
        y, (dx, dscale, dbias, dresidual), stats = mapped(*args)
        return y, (dx, dscale.sum(0), dbias.sum(0), dresidual), stats

    outcome = harness.run(function, *place(mesh_of(axis_type), P("a")))
    assert_close(outcome.result, jax.jit(pulled_back(plain))(*ARGS))
    assert outcome.launches == harness.SPLIT
    assert_only_per_channel_traffic(outcome)


@each_axis_type
def test_gradient_penalty(mesh_of, axis_type):
    def transform(norm):
        first = jax.grad(lambda *args: loss_of(norm)(*args)[0])
        return jax.grad(lambda *args: (first(*args) ** 2).sum(), (0, 1))

    mesh = mesh_of(axis_type)
    with jax.set_mesh(mesh):
        outcome = harness.run(transform(ours), *place(mesh, P("a", None, None, "b")))
    assert_close(outcome.result, jax.jit(transform(plain))(*ARGS))
    assert outcome.backends == {"cuda"}


@each_axis_type
def test_eager_calls(mesh_of, axis_type):
    placed = place(mesh_of(axis_type), P("a", "b"))
    result = pulled_back(ours)(*placed)
    assert_close(result, jax.jit(pulled_back(plain))(*ARGS))
    assert result[0].sharding.is_equivalent_to(placed[0].sharding, 4)
    assert_close(ours(placed[0], *ARGS[1:4])[0], result[0])


def test_a_mesh_of_both_kinds_takes_the_formula(mesh_of):
    placed = place(mesh_of(EXPLICIT, AUTO), P("a", "b"))
    outcome = sharded(pulled_back, placed)
    assert outcome.backends == {"xla"}
    assert_only_per_channel_traffic(outcome)
    with bn.config.override(implementation="cuda"), pytest.raises(bn.UnsupportedError):
        harness.run(pulled_back(ours), *placed)


@pytest.mark.extension
@each_axis_type
def test_cudnn_takes_whole_channels_but_no_sharded_rows(mesh_of, all_backends, axis_type):
    mesh = mesh_of(axis_type)
    with bn.config.override(implementation="cudnn"), pytest.raises(bn.UnsupportedError):
        harness.run(pulled_back(ours), *place(mesh, P("a")))
    with bn.config.override(mode="persistent"):
        outcome = sharded(pulled_back, place(mesh, P(None, None, None, "a")))
    # The stand-in for cuDNN, which host devices need, cannot be loaded beside the real one.
    assert outcome.launches == harness.fused("cuda" if harness.has_gpu() else "cudnn")


@each_axis_type
def test_a_refusal_keeps_its_type(mesh_of, axis_type):
    norm = functools.partial(ours, implementation="cuda", mask=np.ones(CHANNELS, bool))
    with pytest.raises(bn.UnsupportedError, match="mask"):
        harness.run(norm, *place(mesh_of(axis_type), P("a"))[:4])


@pytest.mark.extension
@each_axis_type
def test_lowering_against_an_abstract_mesh(axis_type):
    mesh = jax.sharding.AbstractMesh((8,), ("a",), (axis_type,))
    x = jax.ShapeDtypeStruct((16, 8), np.float32, sharding=NamedSharding(mesh, P("a")))
    launches = harness.launches(harness.lowered_for_cuda(bn.batch_norm_training, x))
    assert set(launches) == ({"cuda_moments", "cuda_normalise"} if axis_type == EXPLICIT else set())


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("running", [P(), P("a")], ids=str)
@pytest.mark.parametrize("spec", [P("a"), P(None, "a")], ids=str)
def test_running_statistics_keep_their_own_sharding(mesh_of, spec, running, eager):
    def update(x, mean, var):
        return bn.update_running_stats(mean, var, bn.moments(x), momentum=0.5)

    x, mean, var = ARGS[0][:, 0, 0], ARGS[1], ARGS[2]
    with jax.set_mesh(mesh_of(EXPLICIT)):
        args = jax.device_put((x, mean, var), (spec, running, running))
        updated = (update if eager else jax.jit(update))(*args)
    assert [jax.typeof(array) for array in updated] == [jax.typeof(args[1])] * 2
    assert_close(updated, [(mean + x.mean(0)) / 2, (var + x.var(0)) / 2])
