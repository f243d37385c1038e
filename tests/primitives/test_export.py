"""`jax.export`: symbolic sizes, several platforms and shardings."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import assert_close, compare
from tests.support.reference import operands, ours, plain, step

ROWS = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5, 16"), np.float32)
VECTOR = jax.ShapeDtypeStruct((16,), np.float32)
SYMBOLIC = (ROWS, VECTOR, VECTOR, ROWS, ROWS)


def round_trip(function, *types, **options):
    export = jax.export.export(
        jax.jit(function), disabled_checks=bn.export_safety_checks(), **options
    )
    return jax.export.deserialize(export(*types).serialize())


@pytest.mark.extension
def test_a_symbolic_batch(backend):
    exported = round_trip(step(ours), *SYMBOLIC)
    for rows in (1, 7):
        outcome = compare(exported.call, step(plain), *operands((rows, 5, 16)))
        assert outcome.launches == harness.fused(backend)


def test_every_size_symbolic(split_backend):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, channels"), np.float32)
    vector = jax.ShapeDtypeStruct(x.shape[1:], np.float32)
    exported = round_trip(step(ours), x, vector, vector, x, x)
    assert harness.launches(exported.mlir_module()) == harness.fused(split_backend)
    for channels in (8, 11):
        args = operands((5, channels))
        assert_close(exported.call(*args), jax.jit(step(plain))(*args))


@pytest.mark.extension
def test_a_named_map_over_a_symbolic_batch_with_a_mask(split_backend):
    def per_example(x, scale, bias, residual, dy):
        norm = functools.partial(ours, axis_name="i", mask=x[:, :1] > 0)
        return step(norm)(x, scale, bias, residual, dy)

    mapped = jax.vmap(per_example, (0, None, None, 0, 0), axis_name="i")
    exported = round_trip(mapped, *SYMBOLIC)
    assert bool(harness.launches(exported.mlir_module())) == (split_backend == "cuda")
    args = operands((3, 5, 16))
    assert_close(exported.call(*args), jax.jit(mapped)(*args))


@pytest.mark.extension
def test_one_export_serves_several_platforms_and_returns_moments():
    exported = round_trip(bn.batch_norm_training, ROWS, platforms=("cpu", "cuda", "tpu"))
    assert harness.launches(exported.mlir_module()) == {"cuda_forward": 1}
    x = operands((3, 5, 16))[0]
    assert_close(exported.call(x)[1].var, x.var((0, 1)))


@pytest.mark.extension
def test_the_kernels_need_the_safety_check_list():
    with pytest.raises(ValueError, match="jax_cudnn_bn_cuda_forward_v2"):
        jax.export.export(jax.jit(bn.batch_norm_training), platforms=("cuda",))(ROWS)


@pytest.mark.extension
@pytest.mark.parametrize(
    ("axis_type", "launches"),
    [(AxisType.Explicit, harness.SPLIT), (AxisType.Auto, {})],
    ids=["Explicit", "Auto"],
)
def test_a_sharded_export(host_kernels, axis_type, launches):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=host_kernels)
    args = operands((8, 5, 16))
    placed = [
        jax.device_put(a, NamedSharding(mesh, P("data") if a.ndim > 1 else P())) for a in args
    ]
    with jax.set_mesh(mesh):
        exported = round_trip(step(ours), *placed, platforms=("cpu",))
        actual = exported.call(*placed)
    assert harness.launches(exported.mlir_module()) == launches
    assert_close(actual, jax.jit(step(plain))(*args))
