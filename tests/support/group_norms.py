"""Group and instance norms as people write them, and code that only looks like one.

Each takes a batch with its channels last, in an even number, a scale and a bias.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

EPSILON = 1e-2
GROUPS = 2


def linen(layer, **keywords):
    def norm(x, scale, bias, _=None):
        own = layer.clone(dtype=x.dtype, epsilon=EPSILON)
        given = {name: make(x) for name, make in keywords.items()}
        return own.apply({"params": {"scale": scale, "bias": bias}}, x, **given)

    return norm


def _view(x, *shape):
    """Each example in another shape. JAX cannot infer an Explicit sharding for all of these."""
    batch = jax.typeof(x).sharding.spec[0]
    return x.reshape(len(x), *shape, out_sharding=batch and jax.P(batch))


def _standardised(z, axes, ddof=0):
    z = z.astype(jnp.float32)
    mean, var = z.mean(axes, keepdims=True), z.var(axes, keepdims=True, ddof=ddof)
    return (z - mean) * lax.rsqrt(var + EPSILON)


def _through(shape, axes, **options):
    """Normalises in another shape, and applies the parameters in x's own."""

    def norm(x, scale, bias, _=None):
        y = _standardised(_view(x, *shape(*x.shape[1:])), axes, **options)
        return (_view(y, *x.shape[1:]) * scale + bias).astype(x.dtype)

    return norm


def _channels_first(view):
    def norm(x, scale, bias, _=None):
        x = jnp.moveaxis(x, -1, 1)
        grouped = _view(x, *view(x))
        y = _view(_standardised(grouped, tuple(range(2, grouped.ndim))), *x.shape[1:])
        scale, bias = (jnp.expand_dims(v, range(1, x.ndim - 1)) for v in (scale, bias))
        return jnp.moveaxis((y * scale + bias).astype(x.dtype), 1, -1)

    return norm


def _one_row_for_each_group(x, scale, bias, _=None):
    x = jnp.moveaxis(x, -1, 1)
    sharding = jax.typeof(x).sharding.spec[0]
    rows = x.reshape(len(x) * GROUPS, -1, out_sharding=sharding and jax.P(sharding))
    y = _standardised(rows, 1).reshape(x.shape, out_sharding=sharding and jax.P(sharding))
    return (jnp.moveaxis(y, 1, -1) * scale + bias).astype(x.dtype)


def _parameters_in_groups(x, scale, bias, _=None):
    z = _view(x, -1, GROUPS, x.shape[-1] // GROUPS).astype(jnp.float32)
    mean = z.mean((1, 3), keepdims=True)
    gain = lax.rsqrt(z.var((1, 3), keepdims=True) + EPSILON) * scale.reshape(GROUPS, -1)
    y = z * gain + (bias.reshape(GROUPS, -1) - mean * gain)
    return _view(y, *x.shape[1:]).astype(x.dtype)


def _spread_by(spread):
    """Takes each group's statistics, and `spread`s them over the channels."""

    def norm(x, scale, bias, _=None):
        z = _view(x, -1, GROUPS, x.shape[-1] // GROUPS).astype(jnp.float32)
        stats = (spread(s, z.shape[-1]) for s in (z.mean((1, 3)), z.var((1, 3))))
        mean, var = (jnp.expand_dims(s, range(1, x.ndim - 1)) for s in stats)
        return ((x - mean) / jnp.sqrt(var + EPSILON) * scale + bias).astype(x.dtype)

    return norm


def _in_two_stages(x, scale, bias, _=None):
    z = _view(x, -1, GROUPS, x.shape[-1] // GROUPS).astype(jnp.float32)
    mean, squares = (v.mean(1, keepdims=True).mean(3, keepdims=True) for v in (z, z * z))
    y = (z - mean) * lax.rsqrt(squares - mean * mean + EPSILON)
    return (_view(y, *x.shape[1:]) * scale + bias).astype(x.dtype)


def _bare(x, *_):
    grouped = x.reshape(*x.shape[:-1], GROUPS, -1)
    return _standardised(grouped, (*range(1, x.ndim - 1), x.ndim)).reshape(x.shape).astype(x.dtype)


def _one_example_at_a_time(x, scale, bias, _=None):
    def norm(example):
        rows = example.reshape(-1, len(scale))
        y = _standardised(rows.reshape(len(rows), GROUPS, -1), (0, 2)).reshape(rows.shape)
        return (y.reshape(example.shape) * scale + bias).astype(x.dtype)

    return jax.vmap(norm)(x)


def _with_statistics_returned(x, scale, bias, _=None):
    z = _view(x, -1, GROUPS, x.shape[-1] // GROUPS).astype(jnp.float32)
    mean, var = z.mean((1, 3), keepdims=True), z.var((1, 3), keepdims=True)
    y = _view((z - mean) * lax.rsqrt(var + EPSILON), *x.shape[1:]) * scale + bias
    return (jnp.tanh(y) + jnp.sum(mean * var) / mean.size).astype(x.dtype)


GROUP = {
    "linen": linen(nn.GroupNorm(GROUPS)),
    "linen, two passes": linen(nn.GroupNorm(GROUPS, use_fast_variance=False)),
    "linen, one group": linen(nn.GroupNorm(1)),
    "reshaped": _through(lambda *s: (*s[:-1], GROUPS, -1), (1, 2, 4)),
    "pixels flattened": _through(lambda *s: (-1, GROUPS, s[-1] // GROUPS), (1, 3)),
    "channels first": _channels_first(lambda x: (GROUPS, -1, *x.shape[2:])),
    "channels first, flattened": _channels_first(lambda x: (GROUPS, -1)),
    "channels first, one group": _channels_first(lambda x: (1, -1)),
    "a row for each group": _one_row_for_each_group,
    "parameters in groups": _parameters_in_groups,
    "repeated": _spread_by(lambda s, n: jnp.repeat(s, n, -1)),
    "two stages": _in_two_stages,
    "bare": _bare,
    "vmap": _one_example_at_a_time,
}
INSTANCE = {
    "linen": linen(nn.InstanceNorm()),
    "linen, a group for each channel": linen(nn.GroupNorm(None, group_size=1)),
    "by hand": _through(lambda *s: s, (1, 2)),
    "channels first": _channels_first(lambda x: x.shape[1:]),
    "bare": lambda x, *_: _standardised(x, (1, 2)).astype(x.dtype),
}


def _of_other_groups(x, scale, bias, _=None):
    """The statistics are those of every other channel."""
    z = _view(x, -1, x.shape[-1] // GROUPS, GROUPS).astype(jnp.float32)
    mean, var = (s[:, None, :, None] for s in (z.mean((1, 2)), z.var((1, 2))))
    y = (_view(z, -1, GROUPS, z.shape[2]) - mean) * lax.rsqrt(var + EPSILON)
    return (_view(y, *x.shape[1:]) * scale + bias).astype(x.dtype)


def _shuffled(x, scale, bias, _=None):
    y = _standardised(_view(x, -1, GROUPS, x.shape[-1] // GROUPS), (1, 3))
    return (_view(y.swapaxes(2, 3), *x.shape[1:]) * scale + bias).astype(x.dtype)


# These mean something else, which they must go on meaning.
ALTERED = {
    "interleaved groups": _through(lambda *s: (-1, s[-1] // GROUPS, GROUPS), (1, 2)),
    "groups of rows": _through(lambda *s: (GROUPS, -1), (2,)),
    "groups of each pixel": _through(lambda *s: (-1, GROUPS, s[-1] // GROUPS), (3,)),
    "groups of each row": _through(lambda *s: (*s[:-1], GROUPS, -1), (2, 4)),
    "groups of each column": _through(lambda *s: (*s[:-1], GROUPS, -1), (1, 4)),
    "groups of the batch": _through(lambda *s: (*s[:-1], GROUPS, -1), (0, 1, 2, 4)),
    "ddof": _through(lambda *s: (*s[:-1], GROUPS, -1), (1, 2, 4), ddof=1),
    "tiled": _spread_by(lambda s, n: jnp.tile(s, n)),
    "reversed groups": _spread_by(lambda s, n: jnp.repeat(s[:, ::-1], n, -1)),
    "reversed examples": _spread_by(lambda s, n: jnp.repeat(s[::-1], n, -1)),
    "stopped": _spread_by(lambda s, n: jnp.repeat(lax.stop_gradient(s), n, -1)),
    "other groups": _of_other_groups,
    "shuffled": _shuffled,
    "statistics returned": _with_statistics_returned,
    "masked": linen(nn.GroupNorm(GROUPS), mask=lambda x: jnp.indices(x.shape)[2] > 1),
}
