"""Batch norm and all its first derivatives in float64 NumPy, sharing no code with the package."""

import numpy as np
import scipy.special


def _activate(z, activation):
    """The value and the slope. `activation` is a name, or a name and a parameter."""
    name, *given = activation if isinstance(activation, tuple) else (activation,)
    (parameter,) = given or [{"leaky_relu": 0.01}.get(name, 1)]
    sigmoid = 0.5 + 0.5 * np.tanh(z / 2)
    match name:
        case None:
            return z, np.ones_like(z)
        case "relu":
            return np.maximum(z, 0), z > 0
        case "relu6":
            return np.clip(z, 0, 6), (z > 0) & (z < 6)
        case "leaky_relu":
            slope = np.where(z >= 0, 1, parameter)
            return z * slope, slope
        case "silu":
            return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))
        case "elu":
            below = np.minimum(z, 0)
            value, slope = parameter * np.expm1(below), parameter * np.exp(below)
            return np.where(z > 0, z, value), np.where(z > 0, 1, slope)
        case "hard_swish":
            gate, gate_slope = np.clip(z + 3, 0, 6) / 6, (abs(z) < 3) / 6
        case "gelu":
            tanh = np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))
            gate = (1 + tanh) / 2
            gate_slope = (1 - tanh**2) * (1 + 3 * 0.044715 * z**2) / np.sqrt(2 * np.pi)
        case "exact_gelu":
            gate, gate_slope = scipy.special.ndtr(z), np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
        case "mish":
            gate = np.tanh(np.logaddexp(z, 0))
            gate_slope = (1 - gate**2) * sigmoid
    return z * gate, gate + z * gate_slope


def name_of(activation):
    """One of the package's records, as the oracle takes it."""
    if activation is None or activation.parameter is None:
        return activation and activation.name
    return activation.name, activation.parameter


def distance_to_kink(z, activation):
    """How far each value is from a point where the slope jumps."""
    name = activation[0] if isinstance(activation, tuple) else activation
    kinks = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0], "elu": [0], "hard_swish": [-3, 3]}
    return np.min([abs(z - kink) for kink in kinks.get(name, [np.inf])], axis=0)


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
    factor = np.asarray(arrays.get("factor", 1), np.float64) * arrays.get("keep", True)
    z = factor * (scale * x_hat + bias) + residual
    y, slope = _activate(z, activation)
    dy = np.asarray(cotangents.get("y", np.zeros_like(x)), np.float64)
    dresidual = dy * slope
    dz = factor * dresidual
    dscale, dbias = total(dz * x_hat), total(dz)
    dmean = per_channel(cotangents, "mean", 0) - dbias * scale / root
    dvar = per_channel(cotangents, "var", 0) - dscale * scale / (2 * root**2)
    terms = [dz * scale / root]
    if not frozen:
        terms += [counted * dmean / n, counted * dvar * 2 * (x - mean) / n]

    full = {"z": z, "y": y, "dx": readable * sum(terms), "dresidual": dresidual}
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


def linear_norm(arrays, cotangents=None, **options):
    """`batch_norm` of `x @ weights`, for rows of inputs. Returns the values alone."""
    x, weights = (np.asarray(arrays[name], np.float64) for name in ("x", "weights"))
    values, _ = batch_norm(arrays | {"x": x @ weights}, cotangents, **options)
    return values | {"dx": values["dx"] @ weights.T, "dweights": x.T @ values["dx"]}


def activated_norm(arrays, cotangents, activation, **options):
    """`batch_norm` of `activation(x + input_bias)`, for rows of channels. Only the values."""
    z, slope = _activate(np.asarray(arrays["x"], np.float64) + arrays["input_bias"], activation)
    values, _ = batch_norm(arrays | {"x": z}, cotangents, **options)
    return values | {"dx": values["dx"] * slope, "dinput_bias": (values["dx"] * slope).sum(0)}


def pooled_norm(arrays, dy, plane, **options):
    """`batch_norm` of images, and a max pool with a `Window` for each of the `plane`'s axes."""
    values, _ = batch_norm(arrays, **options)
    edges = [(0, 0), *(window.padding for window in plane), (0, 0)]
    # By z, since in y the activation's flat parts would tie. Their slope is 0 either way.
    z, y = (np.pad(values[name], edges, constant_values=-np.inf) for name in "zy")
    pooled, spread = np.empty(dy.shape), np.zeros(z.shape)
    images, channels = np.ogrid[: dy.shape[0], : dy.shape[3]]
    for index in np.ndindex(dy.shape[1:3]):
        top, left = (i * window.stride for i, window in zip(index, plane, strict=True))
        patch = z[:, top : top + plane[0].size, left : left + plane[1].size]
        row, column = np.divmod(patch.reshape(len(z), -1, z.shape[3]).argmax(1), plane[1].size)
        pooled[:, *index] = y[images, top + row, left + column, channels]
        spread[images, top + row, left + column, channels] += dy[:, *index].astype(np.float64)
    inside = (slice(window.padding[0], window.padding[0] + window.length) for window in plane)
    return batch_norm(arrays, {"y": spread[:, *inside]}, **options)[0] | {"y": pooled}


def group_norm(arrays, dy, num_groups, **options):
    """Of x + offset, with channels last. The parameters and the offset are per example."""
    shape = arrays["x"].shape
    rows = shape[0], -1, shape[-1]
    x = np.asarray(arrays["x"], np.float64).reshape(rows)
    scale, bias, offset = (
        np.asarray(arrays.get(name, np.zeros_like(x[:, 0])), np.float64)[:, None]
        for name in ("scale", "bias", "offset")
    )

    def grouped(array):
        return np.broadcast_to(array, x.shape).reshape(*x.shape[:2], num_groups, -1)

    given = {"x": grouped(x + offset)}
    if "mask" in arrays:
        given["mask"] = grouped(arrays["mask"].reshape(shape[0], -1, 1))
    options = {"axes": (0, 2)} | options
    activation = options.pop("activation", None)
    x_hat = batch_norm(given, **options)[0]["y"].reshape(x.shape)
    z = x_hat * scale + bias + np.reshape(arrays.get("residual", 0 * x), rows).astype(np.float64)
    y, slope = _activate(z, activation)
    dz = np.asarray(dy, np.float64).reshape(rows) * slope
    dx = batch_norm(given, {"y": grouped(dz * scale)}, **options)[0]["dx"].reshape(x.shape)
    full = {"z": z, "y": y, "dx": dx, "dresidual": dz}
    sums = {"dscale": dz * x_hat, "dbias": dz, "doffset": dx}
    return {n: a.reshape(shape) for n, a in full.items()} | {n: a.sum(1) for n, a in sums.items()}
