"""Batch norm and all its first derivatives in float64 NumPy, sharing no code with the package."""

import numpy as np


def _activate(z, activation):
    """The value and the slope."""
    sigmoid = 0.5 + 0.5 * np.tanh(z / 2)
    return {
        None: (z, np.ones_like(z)),
        "relu": (np.maximum(z, 0), z > 0),
        "relu6": (np.clip(z, 0, 6), (z > 0) & (z < 6)),
        "silu": (z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))),
    }[activation]


def name_of(activation):
    return activation and activation.name


def distance_to_kink(z, activation):
    """How far each value is from a point where the slope jumps."""
    kinks = {"relu": [0], "relu6": [0, 6]}.get(activation, [np.inf])
    return np.min([abs(z - kink) for kink in kinks], axis=0)


def batch_norm(arrays, cotangents=None, *, axes=(-1,), epsilon=1e-5, activation=None):
    """Results and gradients by name, and for each the size of the terms that add up to it.

    The statistics are frozen if `arrays` holds a mean. `cotangents` may hold those of y, mean and
    var. Rounding errors are proportional to the sizes, not to results that may have cancelled.
    """
    x = np.asarray(arrays["x"], np.float64)
    reduced = tuple(a for a in range(x.ndim) if a not in [axis % x.ndim for axis in axes])
    cotangents = cotangents or {}

    def total(array):
        # NumPy adds along a strided axis one by one, which is too coarse to judge float64 by.
        return array.sum(reduced, keepdims=True, dtype=np.longdouble).astype(np.float64)

    def peak(array):
        return np.abs(array).max(reduced, keepdims=True, initial=0)

    def per_channel(source, name, default):
        if source.get(name) is None:
            return default + np.zeros_like(total(x))
        return np.expand_dims(np.asarray(source[name], np.float64), reduced)

    scale, bias = per_channel(arrays, "scale", 1), per_channel(arrays, "bias", 0)
    counted = np.broadcast_to(arrays.get("mask", True), x.shape)
    readable = counted | np.isfinite(x)
    x = np.where(readable, x, 0)
    count = total(counted)
    n = np.maximum(count, 1)
    frozen = "mean" in arrays
    mean = per_channel(arrays, "mean", 0) if frozen else total(x * counted) / n
    var = per_channel(arrays, "var", 1) if frozen else total((x - mean) ** 2 * counted) / n

    root = np.sqrt(var + epsilon)
    x_hat = (x - mean) / root
    residual = np.asarray(arrays.get("residual", np.zeros_like(x)), np.float64)
    z = scale * x_hat + bias + residual
    y, slope = _activate(z, activation)
    dy = np.asarray(cotangents.get("y", np.zeros_like(x)), np.float64)
    dz = dy * slope
    dscale, dbias = total(dz * x_hat), total(dz)
    dmean = per_channel(cotangents, "mean", 0) - dbias * scale / root
    dvar = per_channel(cotangents, "var", 0) - dscale * scale / (2 * root**2)
    terms = [dz * scale / root]
    if not frozen:
        terms += [counted * dmean / n, counted * dvar * 2 * (x - mean) / n]

    full = {"z": z, "y": y, "dx": readable * sum(terms), "dresidual": dz}
    channel = {"mean": mean, "var": var, "count": count, "dscale": dscale, "dbias": dbias}
    channel |= {"dmean": dmean, "dvar": dvar}
    spread = np.sqrt(total(dy**2 * (1 + x_hat**2))) + abs(dscale) + abs(dbias)
    sizes = {
        "y": abs(scale) * (1 + peak(x_hat)) + abs(bias) + peak(residual),
        "dx": sum(map(peak, terms)) + abs(scale) / root * (peak(dy) + (not frozen) * spread / n),
        "dresidual": peak(dy),
        "mean": root,
        "var": var + epsilon,
        "count": 0 * count,
        "dscale": spread,
        "dbias": spread,
        "dmean": spread * abs(scale) / root,
        "dvar": spread * abs(scale) / root**2,
        # How much rounding the mean costs every result.
        "condition": 1 + abs(mean) / root,
    }
    return full | {name: array.squeeze(reduced) for name, array in channel.items()}, sizes
