"""Layers whose products our kernels take, between Flax's norms, and their check against float64."""

import functools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cudnn_bn as bn
from tests.support import harness
from tests.support.comparison import assert_matches, assert_within_twice_the_error
from tests.support.layer_cases import normal

_convolve = lax.conv_general_dilated
_rounded = functools.partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=10)


def convolve(x, weights, strides=1, padding="SAME", **options):
    spatial = "DHW"[5 - x.ndim :]
    layouts = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    strides = np.broadcast_to(strides, len(spatial)).tolist()
    weights = weights.astype(x.dtype)
    return lax.conv_general_dilated(
        x, weights, strides, padding, dimension_numbers=layouts, **options
    )


def norm(x, vectors, kind="training", axis_name=None):
    """`kind` may also be "frozen" or None."""
    if kind is None:
        return x
    stored = lax.stop_gradient({"mean": vectors["bias"] / 2, "var": 0.5 + vectors["scale"] ** 2})
    layer = nn.BatchNorm(
        kind == "frozen",
        momentum=0.5,
        dtype=x.dtype,
        axis_name=axis_name,
        use_fast_variance=x.dtype != np.float64,
    )
    return layer.apply({"params": vectors, "batch_stats": stored}, x, mutable="batch_stats")[0]


def vectors(seed, channels):
    return {"scale": normal((*seed, 0), channels), "bias": normal((*seed, 1), channels) / 2}


def weights(seed, *shape):
    return normal(seed, shape) / np.float32(np.sqrt(np.prod(shape[:-1])))


def _in_tensor_floats(x, weights, *args, **options):
    """A convolution and its gradients, as the tensor cores compute them in float32."""
    exact = functools.partial(
        _convolve,
        **dict(zip(("window_strides", "padding"), args, strict=True)) | options,
        precision="highest",
    )

    @jax.custom_vjp
    def convolution(x, weights):
        return exact(_rounded(x), _rounded(weights))

    convolution.defvjp(
        lambda x, weights: jax.vjp(exact, _rounded(x), _rounded(weights)),
        lambda pullback, dy: pullback(_rounded(dy)),
    )
    return convolution(x, weights)


def step(function, dtype):
    """Every type gets the same cotangent."""

    def step(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback((normal(y.size, y.shape) / 16).astype(dtype).astype(y.dtype))

    return step


def check(function, draw, dtype, transform=step):
    """The launches of a fused function, once it is as accurate as the original on a GPU.

    `draw(seed)` gives x, which may be several arrays, and the parameters.
    """

    def typed(seed):
        x, parameters = draw(seed)
        return jax.tree.map(lambda x: x.astype(dtype), x), parameters

    fused = jax.jit(transform(bn.fuse(function), dtype)).lower(*typed(0)).compile()
    with mock.patch.object(
        lax, "conv_general_dilated", _in_tensor_floats if dtype == "float32" else _convolve
    ):
        unfused = jax.jit(transform(lambda *args: function(*args), dtype)).lower(*typed(0))
    # XLA's CPU compiler would not round the layer's result, as cuDNN must.
    unfused, wide = (
        unfused.compile({"xla_allow_excess_precision": False}),
        jax.jit(transform(function, dtype)),
    )

    def results(seed):
        args = typed(seed)
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            exact = jax.device_get(wide(*jax.tree.map(np.float64, args)))
        return fused(*args), unfused(*args), exact

    assert_within_twice_the_error(
        results, float(jnp.finfo(dtype).eps) * (4 if dtype == "float32" else 1)
    )
    return harness.launches(fused.as_text())


def assert_as_in_tf32(fused, original):
    """For models with no kink after the layer, across which TF32 would move some values."""
    actual, expected = (dict(enumerate(jax.tree.leaves(run.result))) for run in (fused, original))
    assert_matches(actual, expected, lambda _: 2**-9)


def forward_only(function, _):
    return function


def assert_repeats_in_a_cuda_graph(function, args, folder):
    """All our calls lie in one graph, and give the same bits as outside it."""
    args = jax.device_put(args)
    lowered = jax.jit(function).lower(*args)
    graphed = lowered.compile({"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(folder)})
    (thunks,) = folder.glob("*thunk_sequence_after_thunk_passes.txt")
    before, _, inside = thunks.read_text().partition("kCommandBuffer")
    assert "kCustomCall" not in before and "kCustomCall" in inside
    first = jax.device_get(lowered.compile({"xla_gpu_enable_command_buffer": ""})(*args))
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, graphed(*args), first)
