"""On a GPU, the xla backend takes a small dense batch's two gradient sums in one reduction."""

import functools
import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import harness
from tests.support.comparison import assert_close
from tests.support.reference import operands, ours, over_rows, plain, step

ARGS = operands((24, 16))
ON_XLA = functools.partial(ours, implementation="xla")


def joint_reductions(hlo):
    return len(re.findall(r"= \(f32\S+, f32\S+\) reduce\(", hlo))


def mesh_of(axis_type):
    devices = jax.devices("cpu")[:4]
    return jax.make_mesh((4,), ("data",), (axis_type,), devices=devices)


@pytest.fixture
def check(monkeypatch):
    """Runs the GPU's branch on any device, and compares it with plain JAX."""
    harness.take_cuda_branches(monkeypatch)
    jax.clear_caches()

    def check(transform, args=ARGS):
        lowered = jax.jit(step(transform(ON_XLA))).lower(*args)
        assert joint_reductions(lowered.as_text("hlo")) == 1
        assert_close(lowered.compile()(*args), jax.jit(step(transform(plain)))(*args))

    yield check
    jax.clear_caches()


@pytest.mark.parametrize(
    ("shape", "platform", "expected"),
    [
        ((1024, 16), "cuda", 1),
        ((1025, 16), "cuda", 0),
        ((4, 6, 16), "cuda", 0),
        ((8, 16), "cpu", 0),
    ],
)
def test_only_a_small_dense_batch_on_a_gpu_has_it(shape, platform, expected):
    traced = jax.jit(step(ON_XLA)).trace(*operands(shape))
    assert joint_reductions(traced.lower(lowering_platforms=(platform,)).as_text("hlo")) == expected


@pytest.mark.parametrize("rows", [3, 24, 1024])
def test_the_gradients(check, rows):
    check(lambda norm: norm, operands((rows, 16)))


def test_an_ensemble(check):
    check(jax.vmap, operands((24, 16), lead=(3,)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_statistics_that_span_devices(check, check_vma):
    mesh = mesh_of(AxisType.Auto)
    check(lambda norm: over_rows(functools.partial(norm, axis_name="data"), mesh, check_vma))


def test_explicitly_sharded_rows(check):
    mesh = mesh_of(AxisType.Explicit)
    shardings = [NamedSharding(mesh, P("data") if a.ndim > 1 else P()) for a in ARGS]
    with jax.set_mesh(mesh):
        check(lambda norm: norm, jax.device_put(list(ARGS), shardings))
