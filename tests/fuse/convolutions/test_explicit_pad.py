"""A pad between a norm and a convolution becomes the convolution's own."""

import jax
import keras
import numpy as np
import pytest
from jax import lax

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import compare_fused
from tests.support.fuse_cases import equations, norm
from tests.support.layer_cases import normal

X, WEIGHTS = normal(0, (4, 8, 8, 8)), normal(1, (3, 3, 8, 8))
NOTE = "the pad after it has moved into the next convolution"
EVEN = (1, 1, 0)

pytestmark = pytest.mark.usefixtures("exact_products")


def block(edge=EVEN, stride=1, value=0.0, batch=(0, 0, 0), shares=False):
    def function(x, weights):
        y = lax.pad(jax.nn.relu(norm(x)), np.float32(value), [batch, edge, edge, (0, 0, 0)])
        layouts = "NHWC", "HWIO", "NHWC"
        z = lax.conv_general_dilated(y, weights, (stride,) * 2, "VALID", None, None, layouts)
        return (z, y) if shares else z

    return function


@pytest.mark.parametrize(("edge", "stride"), [(EVEN, 1), (EVEN, 2), ((0, 1, 0), 2)], ids=str)
def test_the_norm_then_runs_as_one_kernel(kernels, monkeypatch, edge, stride):
    harness.take_cuda_branches(monkeypatch)
    function = block(edge, stride)
    assert NOTE in bn.fuse(function).report(X, WEIGHTS).calls[0].notes
    found = equations(jax.make_jaxpr(bn.fuse(function))(X, WEIGHTS))
    assert "pad" not in {eqn.primitive.name for eqn in found}
    assert compare_fused(function, X, WEIGHTS).launches == harness.FUSED


def test_it_can_be_turned_off(kernels):
    function = bn.fuse(block(), disable="explicit pad")
    assert NOTE not in function.report(X, WEIGHTS).calls[0].notes
    found = equations(jax.make_jaxpr(function)(X, WEIGHTS))
    assert "pad" in {eqn.primitive.name for eqn in found}


@pytest.mark.parametrize(
    "options",
    [{"value": 0.5}, {"edge": (1, 1, 1)}, {"edge": (-1, 1, 0)}, {"batch": EVEN}, {"shares": True}],
    ids=str,
)
def test_any_other_pad_stays(kernels, options):
    assert NOTE not in bn.fuse(block(**options)).report(X, WEIGHTS).calls[0].notes
    compare_fused(block(**options), X, WEIGHTS)


@pytest.mark.slow
def test_keras_resnet50v2():
    with keras.StatelessScope(initialize_variables=False):
        model = keras.applications.ResNet50V2(weights=None)
    variables = model.trainable_variables, model.non_trainable_variables
    types = [[jax.ShapeDtypeStruct(v.shape, v.dtype) for v in some] for some in variables]
    x = jax.ShapeDtypeStruct((64, 224, 224, 3), "float32")
    calls = bn.report(
        bn.fuse(model).stateless_call, *types, x, training=True, platform="cuda"
    ).calls
    # The last is followed by a mean, which XLA fuses with it.
    assert [call.runs_on_kernels for call in calls] == [True] * 48 + [False]
