"""The mean and the gate of a squeeze-and-excite block cost no write of the wide tensor."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu6, sigmoid, silu

import jax_cudnn_bn as bn
from tests.support import harness, schemes
from tests.support.comparison import BF16, assert_same, compare_fused, with_gradients
from tests.support.depthwise_cases import BOTH, STREAMED, Block
from tests.support.gpu_compiler import Program
from tests.support.layer_cases import normal
from tests.support.transformations import TRANSFORMATIONS

X = normal(0, (8, 5, 6, 8))
PARAMETERS = normal(1, (3, 3, 1, 8)) / 3, normal(2, 8), normal(3, (8, 8)), normal(4, (8, 16))
LAYOUTS = "NHWC", "HWIO", "NHWC"

pytestmark = pytest.mark.usefixtures("all_backends", "exact_products")


@pytest.fixture
def as_on_a_gpu(any_layer_pays, monkeypatch):
    harness.take_cuda_branches(monkeypatch)


def convolution(h, weights):
    return lax.conv_general_dilated(h, weights[None, None], (1, 1), "SAME", None, None, LAYOUTS)


def channels_first(h, weights):
    z = lax.conv(h.transpose(0, 3, 1, 2), weights.T[..., None, None], (1, 1), "SAME")
    return z.transpose(0, 2, 3, 1)


def block(x, parameters, axis_name=None, last=convolution, over=(1, 2), is_frozen=False):
    taps, scale, excite, project = (p if p.ndim == 1 else p.astype(x.dtype) for p in parameters)

    def norm(x, scale):
        if is_frozen:
            return bn.batch_norm_inference(x, scale, scale, -scale, 1 + scale**2)
        return bn.batch_norm_training(x, scale, axis_name=axis_name)[0]

    z = lax.conv_general_dilated(x, taps, (1, 1), "SAME", None, None, LAYOUTS, 8)
    h = silu(norm(z, scale))
    gate = sigmoid(h.mean(over, keepdims=True) @ excite)
    return norm(last(h * gate, project), jnp.tile(scale, 2))


def described(function, *args):
    first, second = bn.report(bn.fuse(function), *args, platform="cuda").calls
    return "squeeze" in first.absorbed, "excitation" in second.before


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("last", [convolution, channels_first, jnp.matmul])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_results_and_gradients_stay_the_same(as_on_a_gpu, is_frozen, last, dtype):
    function = functools.partial(block, last=last, is_frozen=is_frozen)
    args = X.astype(dtype), PARAMETERS
    assert described(function, *args) == (not is_frozen, True)
    launches = compare_fused(function, *args, tolerance=1e-4).launches
    assert ("cuda_streaming_forward" in launches) != is_frozen


@pytest.mark.parametrize("scheme", schemes.ALL)
def test_every_scheme_is_right_and_data_parallel_ones_stay_on_the_kernels(
    host_kernels, as_on_a_gpu, scheme
):
    outcome = schemes.run(scheme, block, X, PARAMETERS, bn.fuse)
    if scheme in (*schemes.DATA_PARALLEL, "vmap shared"):
        assert outcome.launches.keys() >= {*BOTH, *STREAMED}
    assert all(size < X.size // harness.HOST_DEVICES // 2 for _, size in outcome.collectives)
    # JAX cannot differentiate a depthwise convolution on Explicit axes.
    expected = schemes.run(scheme.replace("Explicit", "Auto"), block, X, PARAMETERS)
    assert_same(outcome.result, expected.result, 1e-4)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_other_transformations(as_on_a_gpu, name):
    compare_fused(block, X[:3], PARAMETERS, transform=TRANSFORMATIONS[name], tolerance=2e-4)


def test_one_example_at_a_time(as_on_a_gpu):
    def example(x, parameters):
        def last(h, weights):
            return convolution(h[None], weights)[0]

        taps, scale, excite, project = parameters
        z = lax.conv_general_dilated(x[None], taps, (1, 1), "SAME", None, None, LAYOUTS, 8)[0]
        h = silu(bn.batch_norm_training(z, scale, axis_name="batch")[0])
        z = last(sigmoid(h.mean((0, 1)) @ excite) * h, project)
        return bn.batch_norm_training(z, axis_name="batch")[0]

    def spread(function):
        return with_gradients(jax.vmap(function, (0, None), axis_name="batch"))

    outcome = compare_fused(example, X, PARAMETERS, transform=spread, tolerance=1e-4)
    assert outcome.launches.keys() >= {*BOTH, *STREAMED}


@pytest.mark.parametrize(
    ("options", "dtype", "expected"),
    [
        ({"over": (0, 1, 2)}, np.float32, (True, True)),
        ({"over": (2,)}, np.float32, (True, True)),
        ({"over": (1,)}, np.float32, (False, True)),
        ({"last": lambda h, weights: h @ weights + h[..., :1]}, np.float32, (True, False)),
        ({"last": lambda h, weights: jnp.sin(h) @ weights}, np.float32, (True, False)),
        ({}, np.float16, (True, False)),
    ],
)
def test_other_arrangements(as_on_a_gpu, options, dtype, expected):
    function, x = functools.partial(block, **options), X.astype(dtype)
    assert described(function, x, PARAMETERS) == expected
    compare_fused(function, x, PARAMETERS, tolerance=1e-4 if dtype == np.float32 else 2**-6)


@pytest.mark.parametrize(
    ("shape", "pays"), [((128, 64, 64), True), ((2, 64, 64), False), ((2**15, 4, 4), False)]
)
def test_the_gate_moves_only_where_the_weights_stay_small(shape, pays):
    x = jax.ShapeDtypeStruct((*shape, 8), np.float32)
    assert described(block, x, PARAMETERS) == (True, pays)


class Bottleneck(nn.Module):
    kind: str
    squeezes: bool

    @nn.compact
    def __call__(self, x):
        layer = functools.partial(nn.Conv, kernel_size=(1, 1), use_bias=False, dtype=BF16)
        norm = functools.partial(nn.BatchNorm, self.kind == "frozen", dtype=BF16)
        h = Block(self.kind, self.kind, second=relu6, dtype=BF16)(layer(144)(x))
        if self.squeezes:
            h *= sigmoid(layer(144)(h.mean((1, 2), keepdims=True)))
        return norm()(layer(24)(h))


@pytest.mark.extension
@pytest.mark.parametrize(
    ("kind", "squeezes", "writes"),
    [
        ("training", False, (0, 0)),
        ("training", True, (0, 1)),
        ("frozen", False, (1, 2)),
        ("frozen", True, (1, 3)),  # Here XLA adds the mean's cotangent in a pass of its own.
    ],
)
def test_beside_our_kernels_little_writes_a_bottlenecks_wide_tensors(kind, writes, squeezes):
    model, x = Bottleneck(kind, squeezes), jax.ShapeDtypeStruct((32, 56, 56, 24), BF16)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    apply = bn.fuse(lambda *args: model.apply(*args, mutable=True)[0])

    def step(variables, x, dy):
        y, pullback = jax.vjp(apply, variables, x)
        return y, pullback(dy)

    with jax.default_matmul_precision(None):
        programs = Program(apply, variables, x), Program(step, variables, x, x)
    assert not any('target="__cudnn$conv' in each.text for each in programs if kind == "training")
    assert tuple(sum(each.others(6 * x.size).values()) for each in programs) == writes
