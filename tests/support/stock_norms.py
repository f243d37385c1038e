"""Batch norms as people write them by hand, and code that only looks like one.

Each takes x with its channels last, a scale, a bias, and perhaps a mapped axis to span.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

EPSILON = 1e-3


def _axes(x):
    return tuple(range(x.ndim - 1))


def _mean(x, axis_name=None, **options):
    mean = x.mean(_axes(x), **options)
    return mean if axis_name is None else lax.pmean(mean, axis_name)


def _moments(x, axis_name=None):
    mean = _mean(x, axis_name)
    return mean, _mean((x - mean) ** 2, axis_name)


def _apply(x, scale, bias, mean, var):
    return (x - mean) * lax.rsqrt(var + EPSILON) * scale + bias


def _linen(mask=None, **options):
    def norm(x, scale, bias, axis_name=None):
        stats = {"mean": jnp.zeros(len(scale)), "var": jnp.ones(len(scale))}
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": stats}
        layer = nn.BatchNorm(False, epsilon=EPSILON, axis_name=axis_name, dtype=x.dtype, **options)
        return layer.apply(variables, x, mask=mask and mask(x), mutable="batch_stats")[0]

    return norm


def _by_hand(formula, moments=_moments):
    """In float32, as most people take care to."""

    def norm(x, scale, bias, axis_name=None):
        wide = x.astype(jnp.float32)
        return formula(wide, scale, bias, *moments(wide, axis_name)).astype(x.dtype)

    return norm


def _from_squares(x, axis_name):
    mean = _mean(x, axis_name, keepdims=True)
    return mean, _mean(x * x, axis_name, keepdims=True) - mean * mean


def _from_sums(x, _):
    share = x.shape[-1] / x.size
    mean = x.sum(_axes(x)) * share
    return mean, share * jnp.sum(jnp.square(mean - x), _axes(x))


def _of_rows(x, _):
    rows = x.reshape(-1, x.shape[-1])
    return rows.mean(0), rows.var(0)


def _in_two_stages(x, _):
    mean = x.mean(1).mean(_axes(x)[:-1])
    return mean, jnp.square(x - mean).mean(0).mean(_axes(x)[:-1])


def _folded(x, scale, bias, mean, var):
    gain = scale / jnp.sqrt(var + EPSILON)
    return gain * x + (bias - gain * mean)


def _channels_first(x, scale, bias, _=None):
    x, axes = jnp.moveaxis(x, -1, 1), (0, *range(2, x.ndim))
    y = jax.nn.standardize(x.astype(jnp.float32), axes, epsilon=EPSILON)
    y = y * jnp.expand_dims(scale, axes) + jnp.expand_dims(bias, axes)
    return jnp.moveaxis(y.astype(x.dtype), 1, -1)


# `fuse` makes each of these one training call.
STANDARD = {
    "linen": _linen(),
    "linen, two passes": _linen(use_fast_variance=False),
    "rsqrt": _by_hand(_apply),
    "squares": _by_hand(_apply, _from_squares),
    "sums": _by_hand(_apply, _from_sums),
    "rows": _by_hand(_apply, _of_rows),
    "two stages": _by_hand(_apply, _in_two_stages),
    "folded": _by_hand(_folded),
    "scale first": _by_hand(lambda x, g, b, m, v: b + g * (x - m) / jnp.sqrt(EPSILON + v)),
    "reciprocal": _by_hand(lambda x, g, b, m, v: (1 / jnp.sqrt(v + EPSILON)) * g * (x - m) + b),
    "power": _by_hand(lambda x, g, b, m, v: (x - m) / (v + EPSILON) ** 0.5 * (1 + (g - 1)) + b),
    "negated": _by_hand(lambda x, g, b, m, v: b - (m - x) * (v + EPSILON) ** -0.5 * g),
    "bias first": _by_hand(lambda x, g, b, m, v: (_apply(x, 1, b, m, v)) * g / 2),
    "channels first": _channels_first,
}


def _renormalised(x, scale, bias, mean, var):
    deviation = jnp.sqrt(var + EPSILON)
    r, d = lax.stop_gradient((jnp.clip(deviation / 1.5, 0.8, 1.2), jnp.clip(mean / 1.5, -0.2, 0.2)))
    return (x - mean) * (r * scale / deviation) + (d * scale + bias)


def renormalised_after_warm_up(x, scale, bias, mean, var, steps=9):
    """The correction goes into the statistics, and a count of steps switches it on."""
    r = jnp.clip(lax.stop_gradient(jnp.sqrt(var + EPSILON) / 1.5), 0.8, 1.2)
    d = jnp.clip(lax.stop_gradient(mean / 1.5), -0.2, 0.2)
    on = jnp.greater_equal(steps, 5).astype(jnp.float32)
    corrected = mean - d * jnp.sqrt(var + EPSILON) / r, var / r**2
    blended = (on * new + (1 - on) * old for new, old in zip(corrected, (mean, var), strict=True))
    return _apply(x, scale, bias, *blended)


def weighted_moments(x, weights, axis_name=None):
    def total(values):
        return lax.psum(values.sum(_axes(x)), axis_name or ())

    count = jnp.maximum(total(jnp.ones_like(x) * weights), 1.0)
    mean = total(x * weights) / count
    return mean, total((x - mean) * (x - mean) * weights) / count


def _weighted(weights):
    return _by_hand(_apply, lambda x, axis_name: weighted_moments(x, weights(x), axis_name))


def _shared_by_two(x, scale, bias, axis_name=None):
    members = jnp.stack([scale, jnp.cos(scale)])
    return jax.vmap(lambda scale: _linen()(x, scale, bias, axis_name))(members).sum(0)


def _changed(change):
    return _by_hand(_apply, lambda x, axis_name: change(*_moments(x, axis_name)))


def _of_mirrored_products(x, _):
    """Each element meets its mirror image, which is no square."""
    centred = x - x.mean(_axes(x))
    mirrored = centred.swapaxes(-2, -3) if x.shape[-2] == x.shape[-3] else centred[:, ::-1]
    products = centred.reshape(-1, x.shape[-1]) * mirrored.reshape(-1, x.shape[-1])
    return x.mean(_axes(x)), products.mean(0)


def _with_small_term(x, scale, bias, mean, var):
    return _apply(x, scale, bias, mean, var) + 0.1 * jnp.log(var + 1e-7)


def _flattened_channel(norm):
    def flattened(x, *rest):
        return norm(x * jnp.where(jnp.arange(x.shape[-1]) == 2, 1e-5, 1).astype(x.dtype), *rest)

    return flattened


def _some_positions(x):
    return sum(lax.broadcasted_iota(int, x.shape, axis) for axis in _axes(x))[..., :1] % 3 > 0


# These mean something else, which they must go on meaning.
ALTERED = {
    "stopped mean": _changed(lambda mean, var: (lax.stop_gradient(mean), var)),
    "stopped variance": _changed(lambda mean, var: (mean, lax.stop_gradient(var))),
    "blended": _changed(lambda mean, var: (0.9 * mean + 0.1, 0.9 * var + 0.1)),
    "twice the mean": _changed(lambda mean, var: (2 * mean, var)),
    "floor on the variance": _changed(lambda mean, var: (mean, jnp.maximum(var, 2.9))),
    "reversed channels": _changed(lambda mean, var: (mean[::-1], var)),
    "renormalised": _by_hand(_renormalised),
    "renormalised after a warm-up": _by_hand(renormalised_after_warm_up),
    "times a mask": _weighted(_some_positions),
    "times one less a padding": _weighted(lambda x: 1.0 - (~_some_positions(x)).astype(x.dtype)),
    "times weights": _weighted(lambda x: 0.25 + 1.5 * _some_positions(x)),
    "weighted by itself": _weighted(jax.nn.sigmoid),
    "shared by two": _shared_by_two,
    "masked": _linen(_some_positions),
    "masked, two passes": _linen(_some_positions, use_fast_variance=False),
    "masked by floats, two passes": _linen(
        lambda x: 2.0 * _some_positions(x), use_fast_variance=False
    ),
    "small term": _flattened_channel(_by_hand(_with_small_term)),
    "mirrored": _by_hand(
        lambda x, g, b, m, v: (x - m) * lax.rsqrt(v + 30) * g + b, _of_mirrored_products
    ),
    "ddof": _by_hand(_apply, lambda x, _: (x.mean(_axes(x)), x.var(_axes(x), ddof=1))),
    "another tensor": _by_hand(_apply, lambda x, name: _moments(jnp.sin(x) + x, name)),
    "stopped input": _by_hand(_apply, lambda x, name: _moments(lax.stop_gradient(x), name)),
    "half the batch": _by_hand(_apply, lambda x, name: _moments(x[:, ::2], name)),
    "local variance": _by_hand(_apply, lambda x, name: (_mean(x, name), _moments(x)[1] + 1)),
    "uncentred": _by_hand(_apply, lambda x, name: (_mean(x, name), _mean(x * x, name))),
    "epsilon outside": _by_hand(lambda x, g, b, m, v: (x - m) / (jnp.sqrt(v) + 0.1) * g + b),
    "unscaled mean": _by_hand(lambda x, g, b, m, v: (g * x - m) * lax.rsqrt(v + EPSILON) + b),
    "times the root": _by_hand(lambda x, g, b, m, v: (x - m) * jnp.sqrt(v + EPSILON) * g + b),
    "shared centring": _by_hand(lambda x, g, b, m, v: _apply(c := x - m, g, b, 0, v) + jnp.sin(c)),
    "shared result": _by_hand(lambda x, g, b, m, v: (h := _apply(x, 1, 0, m, v)) * g + jnp.sin(h)),
}


def _other(layer):
    def norm(x, scale, bias, _=None):
        parameters = {"scale": scale} | ({"bias": bias} if hasattr(layer, "use_bias") else {})
        return layer.apply({"params": parameters}, x).astype(x.dtype)

    return norm


def _bare(axes):
    return lambda x, *_: jax.nn.standardize(x.astype(jnp.float32), axes, epsilon=0.1).astype(
        x.dtype
    )


OTHER_NORMS = {
    "layer": _other(nn.LayerNorm()),
    "rms": _other(nn.RMSNorm()),
    "bare layer": _bare(-1),
    "bare layer over whole examples": lambda x, *_: _bare(tuple(range(1, x.ndim)))(x),
}
