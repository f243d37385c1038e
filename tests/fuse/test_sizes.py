"""`fuse` decides on the problem that one device really gets."""

import functools
import math
import re

import equinox as eqx
import flax.linen as nn
import jax
import pytest

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import BF16

pytestmark = pytest.mark.extension


class Net(eqx.Module):
    layers: list

    def __init__(self):
        conv = functools.partial(eqx.nn.Conv2d, use_bias=False, key=jax.random.key(0))
        norm = functools.partial(eqx.nn.BatchNorm, axis_name="batch", mode="batch")
        self.layers = [(conv(3, 32, 7, 2, 3), norm(32)), (conv(32, 192, 1), norm(192))]

    def __call__(self, x, state):
        for conv, norm in self.layers:
            y, state = norm(
                eqx.tree_at(lambda c: c.weight, conv, conv.weight.astype(BF16))(x), state
            )
            x = jax.nn.relu(y.astype(BF16))
        return x, state


def kernels_of(order, batch, inference):
    """Our calls, and the types that the convolutions read and write."""
    net, state = eqx.nn.make_with_state(Net)()
    mapped = functools.partial(jax.vmap, in_axes=(0, None), out_axes=(0, None), axis_name="batch")

    def loss(net, x, state):
        net = eqx.nn.inference_mode(net, inference)
        apply = mapped(bn.fuse(net)) if order == "outside" else bn.fuse(mapped(net))
        return jax.numpy.sin(apply(x, state)[0]).sum()

    x = jax.ShapeDtypeStruct((batch, 3, 56, 56), BF16)
    text = harness.lowered_for_cuda(lambda x, state: eqx.filter_grad(loss)(net, x, state), x, state)
    return harness.launches(text), sorted(re.findall(r"stablehlo.convolution.* : (.*)", text))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("batch", [2, 128])
def test_vmap_outside_gives_the_same_kernels_as_inside(batch, inference):
    launches, _ = outside = kernels_of("outside", batch, inference)
    assert outside == kernels_of("inside", batch, inference)
    assert ("cuda_linear_moments" in launches) == (batch == 128 and not inference)


@pytest.mark.parametrize(("rows", "is_merged"), [(50_000, False), (200_000, True)])
@pytest.mark.parametrize("kind", ["Explicit", "Auto", "shard_map"])
def test_a_layer_is_merged_only_if_each_shard_is_large_enough(host_kernels, kind, rows, is_merged):
    axis_type = jax.sharding.AxisType.Auto if kind == "Auto" else jax.sharding.AxisType.Explicit
    function = bn.fuse(lambda x, weights: jax.nn.relu(bn.batch_norm_training(x @ weights)[0]))
    if kind == "shard_map":
        function = jax.shard_map(function, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (axis_type,), devices=host_kernels)):
        x = jax.ShapeDtypeStruct((rows, 32), BF16, sharding=jax.P("d"))
        weights = jax.ShapeDtypeStruct((32, 192), BF16, sharding=jax.P())
        text = jax.jit(function).lower(x, weights).compile().as_text()
    assert ("cuda_linear_moments" in harness.launches(text)) == is_merged


def linen_calls(shape, *layers):
    model, x = nn.Sequential(layers), jax.ShapeDtypeStruct(shape, "float32")
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    apply = bn.fuse(functools.partial(model.apply, mutable="batch_stats"))
    return bn.report(apply, variables, x, platform="cuda").calls


@pytest.mark.default_sizes
@pytest.mark.filterwarnings("ignore:fuse left every")
@pytest.mark.parametrize(
    ("shape", "axis", "after", "reason"),
    [
        ((64, 9, 9, 16), -1, nn.relu, "too small"),
        ((64, 32, 32, 16), -1, nn.relu, None),
        ((64, 16), -1, nn.Sequential([nn.relu, nn.Dense(4)]), "as are all the norms"),
        ((1024, 256), -1, nn.Sequential([nn.relu, nn.Dense(4)]), None),
        ((64, 32, 32, 16), -1, nn.tanh, "too small"),
        ((12, 48, 4001), 1, nn.relu, "too small"),
        ((24, 48, 4001), 1, nn.relu, None),
        ((24, 48, 4001), 1, nn.tanh, "channels first"),
    ],
)
def test_a_norm_alone_runs_as_written_where_a_kernel_would_lose(shape, axis, after, reason):
    (call,) = linen_calls(shape, nn.BatchNorm(False, axis), after)
    assert bool(call.passes) == (reason is None)
    assert reason is None or reason in call.reason


@pytest.mark.default_sizes
@pytest.mark.parametrize(
    ("shape", "is_taken"),
    [((12, 20, 20, 3), False), ((24, 20, 20, 3), True), ((256, 9, 9, 3), False)],
)
def test_a_small_stem_stays_with_cudnn(shape, is_taken):
    layers = nn.Conv(128, (3, 3), 2), nn.BatchNorm(False), nn.relu
    call, _ = linen_calls(shape, *layers, nn.Dense(256), nn.BatchNorm(False), nn.relu)
    assert ("stem" in call.before) == is_taken and call.passes


@pytest.mark.default_sizes
@pytest.mark.parametrize(
    ("rows", "width", "is_taken"),
    [
        (256, 512, False),
        (256, 1024, True),
        (256, 1025, False),
        (128, 4096, False),
        (64, 65_537, True),
    ],
)
def test_a_tiny_norm_is_taken_only_beside_a_large_one(rows, width, is_taken):
    layers = (part for n in (16, width) for part in (nn.Dense(n), nn.BatchNorm(False), nn.relu))
    assert [bool(call.passes) for call in linen_calls((rows, 8), *layers)] == [is_taken] * 2


@pytest.mark.default_sizes
@pytest.mark.parametrize(("batch", "is_taken"), [(48, False), (64, True)])
def test_a_group_norm_alone_must_be_larger(batch, is_taken):
    (call,) = linen_calls((batch, 38, 38, 48), nn.GroupNorm(8), nn.silu)
    assert bool(call.passes) == is_taken


def depthwise_scratch(shape, others):
    """Backward's, in a function with so many dense layers of the same size after the norm."""
    channels = shape[-1]
    layers = [nn.Conv(channels, (3, 3), feature_group_count=channels), nn.BatchNorm(False)]
    model = nn.Sequential(layers + [nn.Dense(channels) for _ in range(others)])
    x = jax.ShapeDtypeStruct(shape, "float32")
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    apply = bn.fuse(functools.partial(model.apply, mutable="batch_stats"))
    step = jax.grad(lambda *args: jax.numpy.sin(apply(*args)[0]).sum())
    text = harness.lowered_for_cuda(step, variables, x)
    (scratch,) = re.findall(r"depthwise_backward.*tensor<(\d+)xui8>\)$", text, re.MULTILINE)
    return int(scratch)


@pytest.mark.default_sizes
@pytest.mark.parametrize("shape", [(8, 37, 37, 48), (24, 26, 26, 128)])
def test_scratch_is_small_beside_the_function_and_ample_in_a_model(shape):
    alone, within, larger = (depthwise_scratch(shape, others) for others in (0, 20, 40))
    assert alone < 0.01 * 6 * 4 * math.prod(shape) < within == larger


@pytest.mark.default_sizes
def test_many_tiny_images_keep_scratch_for_enough_blocks():
    sums = 4 * (9 + 3) * 512
    assert depthwise_scratch((64, 3, 3, 512), 0) == 8 * sums
