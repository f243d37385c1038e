"""Compares the linear kernels' errors with Flax's, on what a trained ResNet-50 feeds its layers.

Each unit is the end of a block in training: a norm, the widening layer that applies it as it loads,
and the norm after that.

The weights are `timm/resnet50.a1_in1k` (Wightman, Touvron and Jégou, Apache 2.0). The images are
crops of scikit-learn's two sample photographs (by danielbuechele and vultilion, CC BY 2.0). The
cotangents come from a random classifier behind the third stage. Errors are against float64.

    python -m benchmarks.pretrained model.safetensors
"""

import argparse
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from safetensors.flax import load_file
from sklearn.datasets import load_sample_images

import jax_cudnn_bn as bn
from benchmarks.accuracy import error
from benchmarks.ops.report import table

Arrays = dict[str, Any]

DEPTHS = (3, 4, 6)  # Too many inputs for the kernels: the fourth stage, and in float32 the third.
# The layer's type, and that of the norms' outputs and the residual.
TYPES = {
    "bfloat16": ("bfloat16", "bfloat16"),
    "float16": ("float16", "float16"),
    "float32": ("float32", "float32"),
    "default dtype": ("bfloat16", "float32"),
}
RESULTS = ("y", "mean", "var", "dx", "dweights", "dscale", "dbias", "first dscale", "first dbias")


def photographs(batch: int, side: int) -> np.ndarray:
    rng, photos = np.random.default_rng(0), load_sample_images().images
    crops = []
    for index in range(batch):
        photo = photos[index % len(photos)]
        top, left = (rng.integers(size - side) for size in photo.shape[:2])
        crops.append(photo[top : top + side, left : left + side])
    return ((np.stack(crops) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype("f4")


def network(weights: Arrays, images: jax.Array, nudges: Arrays) -> tuple[jax.Array, Any]:
    """The loss, and the operands of each block's unit. `nudges` are added to its result."""

    def convolve(x: jax.Array, conv: str, stride: int) -> jax.Array:
        kernel = weights[f"{conv}.weight"]
        padding, axes = [(kernel.shape[-1] // 2,) * 2] * 2, ("NHWC", "OIHW", "NHWC")
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=axes)

    def normalise(z: jax.Array, norm: str) -> jax.Array:
        scale, bias = weights[f"{norm}.weight"], weights[f"{norm}.bias"]
        return jax.nn.standardize(z, (0, 1, 2)) * scale + bias

    def layer(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        return normalise(convolve(x, conv, stride), norm)

    x = nn.max_pool(nn.relu(layer(images, "conv1", "bn1", 2)), (3, 3), (2, 2), [(1, 1)] * 2)
    units = {}
    for stage, depth in enumerate(DEPTHS, 1):
        for block in range(depth):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            y = nn.relu(layer(x, f"{name}.conv1", f"{name}.bn1"))
            z = convolve(y, f"{name}.conv2", stride)
            y = nn.relu(normalise(z, f"{name}.bn2"))
            if not block:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            units[name] = {
                "x": z,
                "weights": weights[f"{name}.conv3.weight"][:, :, 0, 0].T,
                "scale": [weights[f"{name}.{norm}.weight"] for norm in ("bn2", "bn3")],
                "bias": [weights[f"{name}.{norm}.bias"] for norm in ("bn2", "bn3")],
                "residual": x,
            }
            x = nn.relu(layer(y, f"{name}.conv3", f"{name}.bn3") + x) + nudges.get(name, 0)
    logits = x.mean((1, 2)) @ jax.random.normal(jax.random.key(0), (x.shape[-1], len(x))) / 32
    return -jnp.trace(nn.log_softmax(logits)), units


@jax.jit
def units_of(weights: Arrays, images: jax.Array) -> tuple[Arrays, dict[str, Arrays]]:
    """Each unit's cotangent, and its operands."""
    _, units = jax.eval_shape(network, weights, images, {})
    nudges = {name: jnp.zeros(unit["residual"].shape) for name, unit in units.items()}
    return jax.grad(network, 2, has_aux=True)(weights, images, nudges)


def unit(operands: Arrays) -> tuple[jax.Array, Arrays]:
    def norm(x: jax.Array, index: int) -> tuple[jax.Array, Arrays]:
        params = {name: operands[name][index] for name in ("scale", "bias")}
        statistics = dict.fromkeys(("mean", "var"), jnp.zeros_like(params["scale"]))
        layer = nn.BatchNorm(False, momentum=0.0, dtype=operands["residual"].dtype)
        y, updated = layer.apply({"params": params, "batch_stats": statistics}, x, mutable=True)
        return y, updated["batch_stats"]

    x, weights = operands["x"], operands["weights"]
    y, statistics = norm(nn.relu(norm(x, 0)[0]).astype(x.dtype) @ weights, 1)
    return nn.relu(y + operands["residual"]), statistics


FUSED = bn.fuse(unit)


@functools.partial(jax.jit, static_argnums=0)
def step(function: Callable[..., Any], operands: Arrays, dy: jax.Array) -> Arrays:
    y, pullback, statistics = jax.vjp(function, operands, has_aux=True)
    (gradients,) = pullback(dy)
    found = {"y": y, **statistics, "dx": gradients["x"], "dweights": gradients["weights"]}
    for name in "scale", "bias":
        found[f"first d{name}"], found[f"d{name}"] = gradients[name]
    return found


def errors(operands: Arrays, dy: jax.Array, dtype: str, outer: str) -> dict[str, list[float]]:
    """For each result, Flax's error and ours. Empty unless the kernels apply both norms."""
    types = {"x": dtype, "weights": dtype, "residual": outer}
    operands = operands | {name: operands[name].astype(types[name]) for name in types}
    dy = (dy / dy.std()).astype(outer)  # Float16 needs a scaled loss.
    # That version applies a norm as it loads.
    if "cuda_linear_gradient_sums_v2" not in step.lower(FUSED, operands, dy).as_text():
        return {}
    both = [step(function, operands, dy) for function in (unit, FUSED)]
    with jax.enable_x64(True):
        exact = step(unit, *jax.tree.map(lambda a: a.astype(jnp.float64), (operands, dy)))
        exact = jax.device_get(exact)
    return {name: [error(found[name], exact[name]) for found in both] for name in RESULTS}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Check the linear kernels on a trained model.")
    parser.add_argument("weights", type=pathlib.Path, help="the model's safetensors file")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    arguments = parser.parse_args(argv)
    weights = {name: a.astype(jnp.float32) for name, a in load_file(arguments.weights).items()}
    cotangents, units = units_of(weights, photographs(arguments.batch, arguments.side))
    rows, failures = [], []
    for label in arguments.types:
        with bn.config.override(fuse="always"):
            found = {n: errors(units[n], cotangents[n], *TYPES[label]) for n in units}
        if not (measured := [pairs for pairs in found.values() if pairs]):
            raise SystemExit(f"In {label}, the linear kernels do not run.")
        largest = jax.tree.map(lambda *each: np.max(each), *measured)
        cells = (f"{stock:.1e} / {fused:.1e}" for stock, fused in map(largest.get, RESULTS))
        rows.append([label, str(len(measured)), *cells])
        failures += [
            f"{label}, {block}, {name}: {fused:.1e} against {stock:.1e}"
            for block, pairs in found.items()
            for name, (stock, fused) in pairs.items()
            if not fused <= 2 * stock
        ]
    print(table(["Largest error, Flax / fused", "Blocks", *RESULTS], rows))
    if failures:
        raise SystemExit("\n".join(["These have more than twice Flax's error:", *failures]))


if __name__ == "__main__":
    main()
