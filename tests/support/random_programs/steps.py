"""The steps that random programs are made of: what `fuse` takes, and near misses that it must not.

A step maps a state to a new one. `h` is the tensor under way, `skip` the block's input, `side` a
list of further results, and `p` the parameters.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cudnn_bn as bn
from tests.support import doublings, group_norms
from tests.support.stock_norms import ALTERED, OTHER_NORMS, STANDARD

CHANNELS = 8


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("h", "skip", "side", "p"),
    meta_fields=("axis_name",),
)
@dataclasses.dataclass(frozen=True)
class State:
    h: jax.Array
    skip: jax.Array
    side: tuple
    p: dict
    axis_name: Any

    def to(self, h, *side):
        return dataclasses.replace(self, h=h, side=(*self.side, *side))

    @property
    def dtype(self):
        """The type that the program computes in."""
        return self.p["unit"].dtype


def parameters(rng):
    scale = rng.normal(0, 1.5, CHANNELS)
    bias = rng.normal(0.3, 1, CHANNELS)
    # These put a whole channel exactly on a kink.
    scale[:2], bias[:2] = 0, rng.choice([0, 0, 3, -3, 6], 2)
    others = {"shift": rng.normal(0, 1, CHANNELS), "weights": rng.normal(size=(CHANNELS, CHANNELS))}
    others["filters"] = rng.normal(0, 0.12, (3, 3, CHANNELS, CHANNELS))
    return {"scale": scale, "bias": bias, "rate": 0.3, **others}


def on_h(function):
    return lambda s: s.to(function(s.h))


def _norm(s, x, **options):
    return bn.batch_norm_training(x, s.p["scale"], s.p["bias"], axis_name=s.axis_name, **options)


def _positions(s):
    """A mask that owes nothing to rounding."""
    return s.p["data"][..., :1] > -0.3


def _norm_with_statistics(s):
    y, batch = _norm(s, s.h)
    return s.to(y, batch.mean + jnp.zeros_like(s.skip), batch.var + jnp.zeros_like(s.skip))


def _two_with_running_statistics(s):
    first, batch = _norm(s, s.h)
    second, other = _norm(s, jnp.sin(first))
    running = s.p["shift"], s.p["scale"] ** 2
    blended = [bn.update_running_stats(*running, b, momentum=0.5) for b in (batch, other)]
    return s.to(second, *(v + jnp.zeros_like(s.skip) for pair in blended for v in pair))


def _channels_first(s):
    y, _ = _norm(s, s.h.transpose(0, 3, 1, 2), axis=1)
    return s.to(y.transpose(0, 2, 3, 1))


def _frozen(s):
    mean, var = s.p["shift"], 1 + s.p["scale"] ** 2
    return s.to(bn.batch_norm_inference(s.h, s.p["scale"], s.p["bias"], mean, var))


def _by_other_moments(s):
    """They differ between the examples of a map, and between replicas."""
    other = bn.moments(s.skip)
    return s.to(bn.batch_norm_inference(s.h, s.p["scale"], s.p["bias"], other.mean, other.var + 1))


NORMS = [
    lambda s: s.to(_norm(s, s.h)[0]),
    lambda s: s.to(_norm(s, s.h)[0]),
    lambda s: s.to(_norm(s, s.h, dtype=jnp.float32)[0]),
    lambda s: s.to(_norm(s, s.h.astype(jnp.float32))[0]),
    lambda s: s.to(_norm(s, s.h, mask=_positions(s))[0]),
    lambda s: s.to(_norm(s, s.h, residual=s.skip)[0]),
    lambda s: s.to(_norm(s, s.h, activation="relu")[0]),
    _norm_with_statistics,
    _two_with_running_statistics,
    _channels_first,
    _frozen,
    _frozen,
]


def _stock(norm):
    return lambda s: s.to(norm(s.h, s.p["scale"], s.p["bias"], s.axis_name))


def _frozen_by_hand(x, scale, bias, _):
    gain = scale * lax.rsqrt((1 + scale**2) + 0.1)
    return (x * gain + (bias - jnp.sin(bias) * gain)).astype(x.dtype)


STOCK_NORMS = list(
    map(
        _stock,
        [*STANDARD.values(), *[_frozen_by_hand] * 4] * 2
        + [*ALTERED.values(), *OTHER_NORMS.values()],
    )
)
_WITH_GIVEN_STATISTICS = [
    _stock(ALTERED[name])
    for name in ("renormalised after a warm-up", "stopped mean", "masked", "times weights")
]


def _own_group_norm(s):
    options = {"num_groups": 4, "axis_name": s.axis_name}
    return s.to(bn.group_norm(s.h, s.p["scale"], s.p["bias"], **options))


GROUP_NORMS = [
    *map(_stock, [*group_norms.GROUP.values(), *group_norms.INSTANCE.values()] * 2),
    *[_own_group_norm] * 4,
    *map(_stock, group_norms.ALTERED.values()),
]


def _embedding(s, row=0):
    """A vector for each example."""
    return (s.p["data"][:, row, :1, None] * s.p["shift"]).astype(s.h.dtype)


MODULATIONS = [
    lambda s: s.to(s.h * (1 + _embedding(s)) + _embedding(s, 1)),
    lambda s: s.to(_embedding(s) * s.h),
    lambda s: s.to(s.h - _embedding(s)),
    # Near misses.
    lambda s: s.to(s.h * (1 + s.h.mean((1, 2), keepdims=True))),
    lambda s: s.to(s.h * (1 + s.skip[:, :1])),
    lambda s: s.to(s.h * _embedding(s) + s.h),
]


def _second_branch(s):
    return dataclasses.replace(s, skip=_norm(s, jnp.sin(s.skip))[0])


def _residual_from_statistics(s):
    y, batch = _norm(s, s.h)
    return s.to(y + s.skip * batch.var.astype(y.dtype))


def _flat(h):
    return h.reshape(h.shape[0], -1, h.shape[-1])


ADDS = [
    [lambda s: s.to(s.h + s.skip)],
    [lambda s: s.to(jnp.cos(s.skip) + s.h)],
    [lambda s: s.to(s.h + s.skip.astype(jnp.float32))],
    [_second_branch, lambda s: s.to(s.h + s.skip)],
    [lambda s: s.to((_flat(s.h) + _flat(s.skip)).reshape(s.h.shape))],
    [lambda s: s.to((s.h.swapaxes(1, 2) + s.skip).swapaxes(1, 2))],
    # Near misses.
    [lambda s: s.to(s.h + s.skip[:, :1])],
    [lambda s: s.to(s.h - s.skip)],
    [lambda s: s.to(s.h + s.h)],
    [lambda s: s.to(s.h + s.skip + s.skip)],
    [_residual_from_statistics],
]


@jax.custom_jvp
def _straight_through(x):
    return jnp.maximum(x, 0)


_straight_through.defjvps(lambda dx, *_: dx)


def _shared_sigmoid(s):
    gate = jax.nn.sigmoid(s.h)
    return s.to(s.h * gate, gate)


ACTIVATIONS = [
    *map(on_h, [jax.nn.relu, jax.nn.relu, jax.nn.relu6, jax.nn.silu]),
    on_h(lambda h: jax.nn.sigmoid(h) * h),
    *map(on_h, [jax.nn.leaky_relu, jax.nn.elu, jax.nn.hard_swish, jax.nn.gelu, jax.nn.mish]),
    on_h(lambda h: jax.nn.leaky_relu(h, 0.2)),
    on_h(lambda h: jax.nn.leaky_relu(h, -0.7)),
    on_h(lambda h: jax.nn.elu(h, -1.3)),
    *(on_h(functools.partial(jax.nn.leaky_relu, negative_slope=s)) for s in (0.0, 1.0, 2.5)),
    on_h(lambda h: jax.nn.elu(h, 0.0)),
    on_h(lambda h: jax.nn.gelu(h, approximate=False)),
    on_h(lambda h: h * (jax.nn.relu6(h + 3.0) * (1.0 / 6.0))),
    # Near misses.
    *map(on_h, [jnp.tanh, _straight_through, jax.nn.selu, jax.nn.hard_sigmoid]),
    on_h(lambda h: jnp.where(h > 0, h, 0.2 * h)),
    on_h(lambda h: jnp.maximum(h, 0.2 * h)),
    on_h(lambda h: h * jnp.clip(h + 3, 0, 6) / 6),
    on_h(lambda h: h * jax.nn.relu6(h + 3) / 5),
    lambda s: s.to(jax.nn.leaky_relu(s.h, s.p["rate"].astype(s.h.dtype))),
    on_h(lambda h: jnp.maximum(h, 0)),
    on_h(lambda h: h * jax.nn.sigmoid(1.702 * h)),
    on_h(lambda h: h * lax.stop_gradient(jax.nn.sigmoid(h))),
    _shared_sigmoid,
]


def _pooled(h, window=(3, 3), strides=(2, 2)):
    return nn.max_pool(h, window, strides, "SAME")


def _padded_then_pooled(h, value):
    padded = jnp.pad(h, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=value)
    return nn.max_pool(padded, (3, 3), (2, 2))


def _padded_then_convolved(s, edges, stride=1, value=0, shares=False):
    padded = lax.pad(s.h, jnp.asarray(value, s.h.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    return s.to(s.skip, _convolved(s, padded, 3, stride, [(0, 0), (1, 1)]), *[padded] * shares)


_AFTER_PADS = [
    functools.partial(_padded_then_convolved, edges=[(1, 1, 0), (2, 2, 0)]),
    functools.partial(_padded_then_convolved, edges=[(0, 1, 0), (0, 1, 0)], stride=2),
    functools.partial(_padded_then_convolved, edges=[(2, 0, 0), (0, 0, 0)]),
    # Near misses.
    functools.partial(_padded_then_convolved, edges=[(1, 1, 0)] * 2, value=0.5),
    functools.partial(_padded_then_convolved, edges=[(1, 1, 1)] * 2),
    functools.partial(_padded_then_convolved, edges=[(-1, 1, 0), (1, -1, 0)]),
    functools.partial(_padded_then_convolved, edges=[(1, 1, 0)] * 2, shares=True),
]

EXTREMES = [
    lambda s: s.to(s.skip, s.h.max((1, 2))),
    lambda s: s.to(s.skip, s.h.swapaxes(1, 3).max(3, keepdims=True)),
    # Near misses.
    lambda s: s.to(s.skip, s.h.max((2, 3))),
    lambda s: s.to(s.skip, s.h.min(1)),
]


def _upsampled(s):
    return s.to(s.skip, _convolved(s, s.h, 2, 1, [(1, 1)] * 2, lhs_dilation=(2, 2)))


def _doubled_then_convolved(s, double=doublings.NEAREST["repeat"], side=3, shares=False, **options):
    large = double(s.h)
    return s.to(s.skip, _convolved(s, large, side, **options), *[large] * shares)


_AFTER_DOUBLINGS = [
    *(functools.partial(_doubled_then_convolved, double=f) for f in doublings.NEAREST.values()),
    # Near misses.
    *(functools.partial(_doubled_then_convolved, double=f) for f in doublings.OTHERS.values()),
    functools.partial(_doubled_then_convolved, shares=True),
    functools.partial(_doubled_then_convolved, side=2),
    functools.partial(_doubled_then_convolved, stride=2),
    functools.partial(_doubled_then_convolved, padding=[(2, 0), (1, 1)]),
    functools.partial(_doubled_then_convolved, feature_group_count=2),
]

PLACES = [
    lambda s: s.to(s.skip, jnp.concatenate([s.skip.astype(s.h.dtype), s.h], -1)),
    lambda s: s.to(s.skip, jnp.concatenate([s.h + s.skip, s.skip], 1)),
    lambda s: s.to(s.skip, *jnp.split(s.h, [3], -1)),
    # Near misses.
    lambda s: s.to(s.skip, s.h[..., :5], s.h[..., 3:]),
    lambda s: s.to(s.h, jnp.concatenate([s.h, s.h], -1)),
]

READERS = [
    lambda s: s.to(s.skip, _padded_then_pooled(s.h, 0)),
    lambda s: s.to(s.skip, _pooled(s.h)),
    lambda s: s.to(s.skip, _pooled(s.h.swapaxes(1, 2), (2, 3), (2, 1))),
    *EXTREMES[:2],
    lambda s: s.to(s.skip, s.h.mean((1, 2))),
    lambda s: s.to(s.skip, jnp.pad(s.h, [(0, 0), (0, 1), (0, 1), (0, 0)])),
    lambda s: s.to(s.skip, _convolved(s, s.h, 3, 2)),
    lambda s: s.to(s.skip, _convolved(s, s.h.swapaxes(1, 2), 5, 2, feature_group_count=CHANNELS)),
    _upsampled,
    lambda s: s.to(s.skip, _convolved(s, s.h, 3, 2, [(1, 1)] * 2, feature_group_count=CHANNELS)),
    lambda s: s.to(s.h, _pooled(s.h)),
    lambda s: s.to(s.h, jnp.sin(s.h)),
    lambda s: s.to(s.h, s.h),
    lambda s: s.to(s.h, s.h.astype(s.dtype), jnp.sin(s.h.astype(s.dtype))),
    lambda s: s.to(s.h.astype(s.dtype)),
    *PLACES,
    # Near misses.
    *EXTREMES[2:],
    lambda s: s.to(s.skip, _pooled(s.h.swapaxes(2, 3))),
    lambda s: s.to(s.skip, _convolved(s, s.h, 3, 1, [(2, 2)] * 2, lhs_dilation=(2, 2))),
    lambda s: s.to(s.skip, _convolved(s, s.h, 2, 1, [(0, 1)] * 2, lhs_dilation=(2, 2))),
    lambda s: s.to(s.skip, _padded_then_pooled(s.h, 0.7)),
    lambda s: s.to(s.skip, -_pooled(-s.h)),
    lambda s: s.to(s.skip, _convolved(s, s.h, 3, 2, [(1, 0), (-1, 2)])),
    lambda s: s.to(s.skip, _convolved(s, s.h, 3, 4, [(0, 1), (0, 1)], lhs_dilation=(2, 2))),
]

BETWEEN = [
    lambda s: s.to(s.h, s.h),
    lambda s: s.to(s.h.astype(s.dtype)),
    on_h(lambda h: h.astype(jnp.float32)),
    on_h(lambda h: h[None].squeeze(0)),
    on_h(lambda h: h.swapaxes(1, 2)),
]


def _examples(s):
    return _positions(s)[:, :1, :1]


def _scale_by_statistics(s):
    y, batch = _norm(s, s.h)
    return s.to(y * batch.var.mean().astype(y.dtype))


BRANCHES = [
    lambda s: s.to(jnp.where(_examples(s), s.h / 0.8, 0)),
    lambda s: s.to(jnp.where(_positions(s), 0, s.h) / 0.8),
    lambda s: s.to(s.h * _positions(s)),
    lambda s: s.to(s.h / 0.8 * _examples(s).astype(s.h.dtype)),
    lambda s: s.to(s.p["rate"].astype(s.h.dtype) * s.h),
    lambda s: s.to(s.h * s.skip[..., :1].astype(s.h.dtype)),
    lambda s: s.to((s.h.swapaxes(1, 2) * _positions(s)[:, :1]).swapaxes(1, 2)),
    # Near misses.
    lambda s: s.to(jnp.where(_examples(s), s.h, 1)),
    lambda s: s.to(jnp.where(s.p["data"] > 0, s.h / 0.8, 0)),
    lambda s: s.to(s.h * s.p["shift"].astype(s.h.dtype)),
    lambda s: s.to(jnp.where(_examples(s), s.h, 0) * s.p["rate"].astype(s.h.dtype)),
    _scale_by_statistics,
]


def _weights(s, *window, inputs=CHANNELS):
    size = (*window, inputs, CHANNELS)
    fixed = np.random.default_rng(len(window)).normal(0, np.prod(size[:-1]) ** -0.5, size)
    return (fixed.astype(np.float32) + 0.1 * s.p["weights"][:inputs]).astype(s.h.dtype)


def _convolved(s, x, side, stride=1, padding="SAME", **options):
    weights = _weights(s, side, side, inputs=x.shape[-1] // options.get("feature_group_count", 1))
    layouts = ("NHWC", "HWIO", "NHWC")
    strides = stride, stride
    return lax.conv_general_dilated(
        x, weights, strides, padding, dimension_numbers=layouts, **options
    )


def _doubled(h):
    return jnp.concatenate([twice := jnp.concatenate([h, -h], 1), jnp.sin(twice)], 2)


def _channels_first_layer(s):
    z = lax.conv(
        s.h.transpose(0, 3, 1, 2), _weights(s, 1, 1).transpose(3, 2, 0, 1), (1, 1), "VALID"
    )
    return s.to(z.transpose(0, 2, 3, 1))


def _concatenated(s, axis=3, inner_axis=3, shares=True):
    """As in a DenseNet, unless nothing `shares` the older pieces."""
    old, new = jnp.split(s.h, [s.h.shape[axis] - 1], axis)
    first, second = jnp.split(old, [1], inner_axis)
    older = jnp.concatenate([jnp.cos(first), second], inner_axis)
    side = [jnp.sin(second), jnp.sin(older)] if shares else []
    return s.to(jnp.concatenate([older, jnp.sin(new)], axis), *side)


LAYERS = [
    lambda s: s.to(s.h @ _weights(s)),
    lambda s: s.to(jnp.einsum("ck,nhwk->nhwc", _weights(s), s.h)),
    lambda s: s.to((s.h.reshape(-1, CHANNELS) @ _weights(s)).reshape(s.h.shape)),
    lambda s: s.to(_convolved(s, s.h, 1)),
    lambda s: s.to(_convolved(s, _doubled(s.h), 1, 2)),
    _channels_first_layer,
    lambda s: s.to(_convolved(s, _doubled(s.h)[..., :3], 7, 2)),
    lambda s: s.to(_convolved(s, _doubled(s.h)[..., :1], 3, 2, [(1, 1), (0, 1)])),
    lambda s: s.to(_convolved(s, s.h[..., :3], 3)),
    _concatenated,
    functools.partial(_concatenated, axis=1, inner_axis=1),
    functools.partial(_concatenated, inner_axis=2),
    # Near misses.
    functools.partial(_concatenated, shares=False),
    lambda s: s.to(_convolved(s, s.h, 3)),
    lambda s: s.to(_convolved(s, s.h, 1, feature_group_count=2)),
    lambda s: s.to(_convolved(s, s.h[:, 2:], 1, padding=[(1, 1), (0, 0)])),
    lambda s: s.to(_convolved(s, _doubled(s.h)[..., :3], 3, 2, rhs_dilation=(2, 2))),
    lambda s: s.to(jnp.einsum("nhwc,wv->nhvc", s.h, _weights(s)[:6, :6])),
    lambda s: s.to(z := s.h @ _weights(s), z),
]


def _depthwise(s, window=(3, 3), strides=(1, 1), padding="SAME", h=None, **options):
    h = s.h if h is None else h
    taps, layouts = _weights(s.to(h), *window, inputs=1), ("NHWC", "HWIO", "NHWC")
    options = {"dimension_numbers": layouts, "feature_group_count": CHANNELS} | options
    return s.to(lax.conv_general_dilated(h, taps, strides, padding, **options))


def _depthwise_after_pad(s, edges=((1, 1, 0), (2, 0, 0)), value=0):
    padded = lax.pad(s.h, jnp.asarray(value, s.h.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    return _depthwise(s, padding="VALID", h=padded)


def _depthwise_with_channels_first(s):
    layouts = "NCHW", "HWIO", "NCWH"
    z = _depthwise(s, h=s.h.transpose(0, 3, 1, 2), dimension_numbers=layouts).h
    return s.to(z.transpose(0, 2, 3, 1))


def _depthwise_across_channels(s):
    """Its channels are not the norms'."""
    h = jnp.concatenate([s.h, s.h[:, :, :2]], 2).swapaxes(2, 3)
    return s.to(_depthwise(s, h=h).h.swapaxes(2, 3)[:, :, :6])


DEPTHWISE = [
    _depthwise,
    functools.partial(_depthwise, window=(5, 5)),
    functools.partial(_depthwise, window=(1, 4), padding=[(0, 0), (3, 0)]),
    functools.partial(_depthwise, window=(3, 1), rhs_dilation=(2, 1)),
    lambda s: s.to(_doubled(_depthwise(s, strides=(2, 2)).h)),
    lambda s: _depthwise(s, (7, 7), (2, 2), h=_doubled(s.h)),
    lambda s: _depthwise(s, h=s.h.swapaxes(1, 2)),
    _depthwise_after_pad,
    _depthwise_with_channels_first,
    # Near misses.
    functools.partial(_depthwise, window=(3, 5)),
    functools.partial(_depthwise, padding=[(-1, 3), (1, 1)]),
    functools.partial(_depthwise_after_pad, value=0.5),
    functools.partial(_depthwise_after_pad, edges=[(-1, 3, 0), (-1, -2, 1)]),
    lambda s: _depthwise(s, h=s.h[..., :4], feature_group_count=4),
    lambda s: _depthwise(s, h=s.h.astype(jnp.float32)),
    lambda s: s.to(z := _depthwise(s).h, z),
    lambda s: s.to(_depthwise(s).h, s.h),
    _depthwise_across_channels,
]


def _excited(s, over=(1, 2), combine=jnp.multiply, shares=False):
    gate = jax.nn.sigmoid(s.h.mean(over, keepdims=True) @ _weights(s))
    return s.to(h := combine(s.h, gate), *[h] * shares)


EXCITATIONS = [
    _excited,
    _excited,
    functools.partial(_excited, combine=lambda h, gate: jnp.broadcast_to(gate, h.shape) * h),
    functools.partial(_excited, over=(0, 1, 2)),
    functools.partial(_excited, over=2),
    lambda s: s.to(s.h * jax.nn.sigmoid(s.h.mean(3, keepdims=True))),
    # Near misses.
    functools.partial(_excited, over=1),
    functools.partial(_excited, combine=jnp.add),
    functools.partial(_excited, shares=True),
    lambda s: s.to(s.h * jax.nn.sigmoid(jnp.sin(s.h).mean((1, 2), keepdims=True))),
]

BIASES = [
    lambda s: s.to(s.h + s.p["shift"].astype(s.h.dtype)),
    lambda s: s.to(s.p["shift"].reshape(1, 1, 1, -1) + s.h),
    # It differs between replicas.
    lambda s: s.to(s.h + s.skip.mean((0, 1, 2)).astype(s.h.dtype)),
    # Near misses.
    lambda s: s.to(s.h + s.skip[:, :1, :1].astype(s.h.dtype)),
    lambda s: s.to(s.h + s.p["shift"][:6, None].astype(s.h.dtype)),
    lambda s: s.to(z := s.h + s.p["shift"].astype(s.h.dtype), z),
]


def _dense_layer(s, x, norm, activation):
    wide = {
        name: jnp.tile(s.p[name], x.shape[-1] // CHANNELS) for name in ("scale", "bias", "shift")
    }
    s = activation(norm(dataclasses.replace(s, h=x, skip=x, p=s.p | wide)))
    weights = jnp.tile(_weights(s), (x.shape[-1] // CHANNELS, 1))
    return (s.h @ weights).astype(x.dtype), s.side


def _dense_block(s, norms, activation, join):
    x, features = s.h, [s.h]
    for index, norm in enumerate(norms):
        x, *side = join(x, features) if index else [x]
        new, more = _dense_layer(s.to(x, *side), x, norm, activation)
        s = dataclasses.replace(s, side=more)
        features.append(new)
    return s.to(new)


def _channels(*pieces):
    return jnp.concatenate(pieces, -1)


# From the last concatenation and all features, to the next and any further results.
JOINS = [
    lambda x, features: [_channels(x, features[-1])],
    lambda x, features: [_channels(*features)],
    lambda x, features: [_channels(features[-1], x)],
    lambda x, features: [_channels(x, features[-1], features[-1])],
    lambda x, features: [_channels(x, features[-1]).swapaxes(1, 2)],
    lambda x, features: [joined := _channels(x, features[-1]), joined],
    lambda x, features: [_channels(jnp.sin(x), features[-1])],
    lambda x, features: [_channels(x, _channels(*jnp.split(features[-1], [3], -1)[::-1]))],
    # Near misses.
    lambda x, features: [_channels(x, *jnp.split(features[-1], 2, -1))],
    lambda x, features: [jnp.concatenate([features[0][:, 3:], features[-1][:, :3]], 1)],
    lambda x, features: [_channels(x, features[-1])[..., ::-1]],
    lambda x, features: [_channels(x, features[-1]) * 2],
]


def _projected(s, joined=lambda s: s.h, shares=False):
    h = joined(s)
    weights = jnp.tile(_weights(s), (h.shape[-1] // CHANNELS, 1))
    return s.to(h @ weights.astype(h.dtype), *[h] * shares)


PROJECTIONS = [
    *LAYERS[:4],
    _channels_first_layer,
    functools.partial(_projected, joined=lambda s: _channels(s.h, s.skip.astype(s.h.dtype))),
    functools.partial(_projected, joined=lambda s: _channels(s.h, _channels(jnp.sin(s.h), s.h))),
    # Near misses.
    functools.partial(_projected, shares=True),
    functools.partial(_projected, joined=lambda s: _channels(s.h, jnp.sin(s.h)), shares=True),
    functools.partial(_projected, joined=lambda s: jnp.concatenate([s.h[:, 2:], s.h[:, :2]], 1)),
    lambda s: s.to(s.h @ (_weights(s) * s.h.max())),
    lambda s: s.to(jnp.einsum("nhwc,nm->mhwc", s.h, _weights(s)[: len(s.h), : len(s.h)])),
    *LAYERS[-5:],
]


def _filtered(s, layout="HWIO", change=lambda weights: weights, **options):
    """The weights are a parameter as it is stored."""
    weights, layouts = change(s.p["filters"].astype(s.h.dtype)), ("NHWC", layout, "NHWC")
    return s.to(
        lax.conv_general_dilated(s.h, weights, (1, 1), "SAME", dimension_numbers=layouts, **options)
    )


_BETWEEN_FROZEN = [
    *[_filtered] * 6,
    functools.partial(_filtered, rhs_dilation=(2, 1)),
    lambda s: s.to(z := _filtered(s).h, z),
    # Near misses, for the kernel that prepares weights.
    functools.partial(_filtered, layout="HWOI"),
    functools.partial(_filtered, layout="WHIO"),
    functools.partial(_filtered, change=jnp.sin),
    functools.partial(_filtered, change=lambda weights: weights[::-1]),
    *LAYERS[:6],
    *LAYERS[13:15],
    *LAYERS[-2:],
    lambda s: s.to(_convolved(s, _doubled(s.h), 3, 2)),
]


def _start_block(s):
    return dataclasses.replace(s, h=(s.h + 0.5 * s.p["data"]).astype(s.dtype), skip=s.h)


def _maybe(rng, chance, options):
    return [rng.choice(options)] if rng.random() < chance else []


def _widened(s, shares=False):
    """A layer too wide for a projection, and its norm. A few of their channels go on."""
    copies = 17
    weights = jnp.concatenate([jnp.roll(_weights(s), shift, 0) for shift in range(copies)], 1)
    scale, bias = (jnp.tile(s.p[name], copies) for name in ("scale", "bias"))
    z = s.h @ weights.astype(s.h.dtype)
    y, _ = bn.batch_norm_training(z, scale, bias, axis_name=s.axis_name, activation="silu")
    return s.to(jnp.sin(y[..., ::copies]), *[s.h] * shares)


def _norm_with_activation(rng):
    kinds = [STOCK_NORMS, NORMS, NORMS[:1], STOCK_NORMS[:1], [_frozen]]
    return [*_maybe(rng, 0.85, rng.choice(kinds)), *_maybe(rng, 0.7, ACTIVATIONS)]


def block(rng):
    """The steps of one norm, with what precedes and follows it."""
    maybe = functools.partial(_maybe, rng)
    if rng.random() < 0.15:  # The patterns for y's readers need a norm with little else.
        norm = rng.choice([NORMS[0], STOCK_NORMS[0], _frozen])
        plain = [*maybe(0.5, LAYERS), norm, *maybe(0.8, ACTIVATIONS[:3])]
        return [_start_block, *plain, rng.choice(READERS[:12] + _AFTER_PADS)]
    if rng.random() < 0.06:  # A maximum takes the layer before the norm with it.
        norm = rng.choice([NORMS[0], STOCK_NORMS[0], _frozen])
        layer = [rng.choice(LAYERS[:6] * 3 + LAYERS), *maybe(0.4, BIASES)]
        reader = rng.choice(EXTREMES[:1] * 6 + EXTREMES)
        return [_start_block, *layer, norm, *maybe(0.8, ACTIVATIONS[:8]), reader]
    if rng.random() < 0.08:  # Some need it to train, too.
        plain = [rng.choice([NORMS[0], STOCK_NORMS[0]]), rng.choice(ACTIVATIONS[:8])]
        return [_start_block, *maybe(0.3, LAYERS), *plain, rng.choice([*PLACES, _upsampled])]
    if rng.random() < 0.15:  # So does an activation before the norm.
        norm = rng.choice(
            rng.choice([STOCK_NORMS, STOCK_NORMS, _WITH_GIVEN_STATISTICS, NORMS, NORMS])
        )
        before = [*maybe(0.5, LAYERS), *maybe(0.7, BIASES), rng.choice(ACTIVATIONS)]
        return [_start_block, *before, *maybe(0.3, BETWEEN), norm, *maybe(0.8, LAYERS)]
    if rng.random() < 0.25:  # And a depthwise layer between two.
        norm = functools.partial(_norm_with_activation, rng)
        layer = [*maybe(0.1, BETWEEN), rng.choice(DEPTHWISE), *maybe(0.3, BIASES)]
        steps = [_start_block, *maybe(0.3, LAYERS), *norm(), *layer, *norm()]
        if rng.random() < 0.4:
            steps += [rng.choice(EXCITATIONS), rng.choice(LAYERS[:6]), *norm()]
        return [*steps, *maybe(0.3, READERS)]
    if rng.random() < 0.15:  # A chain of norms, and layers that may carry them.
        steps = [_start_block, *maybe(0.3, DEPTHWISE)]
        for _ in range(rng.randint(1, 2)):
            steps += [*_norm_with_activation(rng), rng.choice(PROJECTIONS), *maybe(0.2, BIASES)]
        return [*steps, *_norm_with_activation(rng), *maybe(0.5, DEPTHWISE + READERS)]
    if rng.random() < 0.12:  # Norms that share their input's pieces.
        kinds = rng.choice([NORMS, STOCK_NORMS, NORMS[:1], STOCK_NORMS[:1], [_frozen]])
        dense = functools.partial(
            _dense_block,
            norms=rng.choices(kinds, k=3),
            activation=rng.choice(ACTIVATIONS[:8] * 4 + ACTIVATIONS),
            join=rng.choice(JOINS),
        )
        return [_start_block, *maybe(0.3, LAYERS), dense, *maybe(0.5, NORMS)]
    if rng.random() < 0.1:  # Frozen norms of one width, each behind a layer.
        steps = [_start_block]
        for norm in rng.choices(
            [_frozen, _frozen, _stock(_frozen_by_hand), _by_other_moments], k=3
        ):
            steps += [rng.choice(_BETWEEN_FROZEN), *maybe(0.3, BIASES), norm]
            steps += [step for steps in maybe(0.4, ADDS) for step in steps]
            steps += maybe(0.8, ACTIVATIONS[:16])
        return [*steps, *maybe(0.3, READERS)]
    if rng.random() < 0.12:  # A decoder's step up.
        return [_start_block, *_norm_with_activation(rng), rng.choice(_AFTER_DOUBLINGS)]
    if rng.random() < 0.12:  # The end of a bottleneck.
        first = [rng.choice(rng.choice([NORMS, STOCK_NORMS, NORMS[:1], STOCK_NORMS[:1]]))]
        first += maybe(0.8, [on_h(jax.nn.relu), on_h(jax.nn.relu6)] * 20 + ACTIVATIONS)
        last = functools.partial(_widened, shares=rng.random() < 0.15)
        return [_start_block, *maybe(0.3, LAYERS), *first, *maybe(0.1, BETWEEN), last]
    if rng.random() < 0.2:  # A group or instance norm, as in a diffusion model.
        before = [*maybe(0.4, LAYERS + DEPTHWISE), *maybe(0.1, ACTIVATIONS), *maybe(0.6, BIASES)]
        before += maybe(0.5, [lambda s: s.to(s.h + _embedding(s, 2))])
        after = [*maybe(0.4, MODULATIONS), *maybe(0.1, BETWEEN), *maybe(0.2, BRANCHES)]
        after += [step for steps in maybe(0.3, ADDS) for step in steps]
        after += [*maybe(0.9, ACTIVATIONS[:16] * 3 + ACTIVATIONS), *maybe(0.4, READERS + DEPTHWISE)]
        return [_start_block, *before, rng.choice(GROUP_NORMS), *after]
    return [
        _start_block,
        *maybe(0.5, LAYERS),
        *maybe(0.3, BIASES),
        *maybe(0.05, ACTIVATIONS),
        rng.choice(STOCK_NORMS if rng.random() < 0.4 else NORMS),
        *maybe(0.15, BETWEEN),
        *maybe(0.3, BRANCHES),
        *(step for steps in maybe(0.5, ADDS) for step in steps),
        *maybe(0.15, BETWEEN),
        *maybe(0.8, ACTIVATIONS),
        *maybe(0.4, READERS),
    ]
