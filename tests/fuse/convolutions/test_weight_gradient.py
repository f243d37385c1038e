"""An optimiser updates a convolution's weights in place, and gets the same gradient."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet
from jax.interpreters import mlir
from jax.sharding import AxisType

import jax_cudnn_bn as bn
from jax_cudnn_bn._primitives import row_major
from tests.support import harness, schemes
from tests.support.comparison import BF16, compare, widened, with_gradients
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

X, WEIGHTS = normal(0, (8, 6, 6, 32), BF16), normal(1, (3, 3, 32, 32)) / 17
MARK = "LayoutConstraint"


def convolve(x, weights):
    return jax.lax.conv_general_dilated(
        x, weights.astype(x.dtype), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def block(x, weights, axis_name=None):
    return nn.silu(bn.batch_norm_training(convolve(x, weights), axis_name=axis_name)[0])


def unmarked(function):
    return bn.fuse(function, disable="weight gradient")


def lowered(function, x=X, platform="cuda"):
    with bn.config.override(implementation="xla"):
        return jax.jit(function).trace(x, WEIGHTS).lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def constrained_on_every_device():
    rules = mlir.register_lowering.__globals__["_platform_specific_lowerings"]["cpu"]
    mlir.register_lowering(row_major._row_major, row_major._lower_for_nvidia, "cpu")
    yield
    del rules[row_major._row_major]


@pytest.mark.extension
def test_the_update_copies_neither_weights_nor_velocity():
    def copies(fused):
        def step(state, x):
            weights, velocity = state
            gradient = jax.grad(lambda w: jnp.sin(fused(x, w).astype("f4")).sum())(weights)
            velocity = 0.9 * velocity + gradient
            return weights - velocity, velocity

        program = Program(step, (WEIGHTS, WEIGHTS), X, donate_argnums=0)
        return program.others(WEIGHTS.size).get("copy", 0)

    assert (copies(bn.fuse(block)), copies(unmarked(block))) == (0, 2)


# JAX differentiates a convolution on an Explicit mesh only if the weights are on it too.
@pytest.mark.usefixtures("host_kernels", "constrained_on_every_device")
@pytest.mark.parametrize("scheme", [s for s in schemes.ALL if s != "Explicit"])
def test_every_scheme_keeps_its_bits_and_collectives(scheme):
    ours, plain = (schemes.run(scheme, block, X, WEIGHTS, wrap) for wrap in (bn.fuse, unmarked))
    jax.tree.map(np.testing.assert_array_equal, ours.result, plain.result)
    assert sorted(ours.collectives) == sorted(plain.collectives)


@pytest.mark.usefixtures("host_kernels", "constrained_on_every_device")
@pytest.mark.parametrize(
    ("kind", "outputs"), [(AxisType.Auto, "b"), (AxisType.Explicit, None)], ids=["Auto", "Explicit"]
)
def test_so_do_weights_on_the_mesh(kind, outputs):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        given = jax.device_put((X, WEIGHTS), (jax.P("a"), jax.P(None, None, None, outputs)))
        ours, plain = (harness.run(with_gradients(f(block)), *given) for f in (bn.fuse, unmarked))
    jax.tree.map(np.testing.assert_array_equal, ours.result, plain.result)
    assert sorted(ours.collectives) == sorted(plain.collectives)


@pytest.mark.usefixtures("constrained_on_every_device")
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(name):
    transform = TRANSFORMATIONS[name]
    compare(transform(bn.fuse(block)), transform(block), X, WEIGHTS)


def test_taylor_series():
    def expanded(function):
        return jax.jit(lambda w: jet.jet(lambda w: function(X, w), (w,), ([w[::-1]],)))(WEIGHTS)

    jax.tree.map(np.testing.assert_array_equal, *map(expanded, (bn.fuse(block), unmarked(block))))


def test_only_a_half_precision_gradient_on_nvidia_gpus_is_constrained():
    step = with_gradients(bn.fuse(block))
    assert lowered(step).count(MARK) == 1
    assert MARK not in lowered(bn.fuse(block))
    assert MARK not in lowered(step, widened(X))
    assert MARK not in lowered(step, platform="cpu")
    assert MARK not in lowered(with_gradients(bn.fuse(lambda x, w: block(x, jnp.tanh(w)))))


def test_an_export_needs_no_further_check_disabled():
    with bn.config.override(implementation="xla"):
        step = jax.jit(with_gradients(bn.fuse(block)))
        assert MARK not in jax.export.export(step, platforms=["cuda"])(X, WEIGHTS).mlir_module()
