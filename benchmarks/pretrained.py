"""Compares the linear kernels' errors with Flax's, on what a trained ResNet-50 feeds its layers.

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
from jax_cudnn_bn.linen import BatchNorm

Arrays = dict[str, jax.Array]

DEPTHS = (3, 4, 6)  # The fourth stage has too many inputs for the kernels.
RESULTS = ("y", "mean", "var", "dx", "dweights", "dscale", "dbias")
STATISTICS_TOLERANCE = 1e-3


def photographs(batch: int, side: int) -> np.ndarray:
    rng, photos = np.random.default_rng(0), load_sample_images().images
    crops = []
    for index in range(batch):
        photo = photos[index % len(photos)]
        top, left = (rng.integers(size - side) for size in photo.shape[:2])
        crops.append(photo[top : top + side, left : left + side])
    return ((np.stack(crops) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype("f4")


def network(weights: Arrays, images: jax.Array, nudges: Arrays) -> tuple[jax.Array, Any]:
    """The loss, and the operands of each block's last layer. `nudges` are added to its result."""

    def layer(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        kernel = weights[f"{conv}.weight"]
        padding, layouts = [(kernel.shape[-1] // 2,) * 2] * 2, ("NHWC", "OIHW", "NHWC")
        z = lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layouts)
        return (
            jax.nn.standardize(z, (0, 1, 2)) * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]
        )

    x = nn.max_pool(nn.relu(layer(images, "conv1", "bn1", 2)), (3, 3), (2, 2), [(1, 1)] * 2)
    units = {}
    for stage, depth in enumerate(DEPTHS, 1):
        for block in range(depth):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            y = nn.relu(layer(x, f"{name}.conv1", f"{name}.bn1"))
            y = nn.relu(layer(y, f"{name}.conv2", f"{name}.bn2", stride))
            if not block:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            units[name] = {
                "x": y.astype(jnp.bfloat16),
                "weights": weights[f"{name}.conv3.weight"][:, :, 0, 0].T.astype(jnp.bfloat16),
                "scale": weights[f"{name}.bn3.weight"],
                "bias": weights[f"{name}.bn3.bias"],
                "residual": x.astype(jnp.bfloat16),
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


def unit(layer: type[nn.BatchNorm], operands: Arrays) -> tuple[jax.Array, Arrays]:
    scale, dtype = operands["scale"], operands["x"].dtype
    variables = {
        "params": {"scale": scale, "bias": operands["bias"]},
        "batch_stats": {"mean": 0 * scale, "var": 0 * scale},
    }
    norm = layer(use_running_average=False, momentum=0.0, dtype=dtype)
    y, updated = norm.apply(variables, operands["x"] @ operands["weights"], mutable="batch_stats")
    return nn.relu(y + operands["residual"]), updated["batch_stats"]


STOCK = functools.partial(unit, nn.BatchNorm)
FUSED = bn.fuse(functools.partial(unit, BatchNorm))


@functools.partial(jax.jit, static_argnums=0)
def step(function: Callable[..., Any], operands: Arrays, dy: jax.Array) -> Arrays:
    y, pullback, statistics = jax.vjp(function, operands, has_aux=True)
    (gradients,) = pullback(dy.astype(y.dtype))
    return {"y": y, **statistics} | {f"d{name}": value for name, value in gradients.items()}


def errors(operands: Arrays, dy: jax.Array) -> dict[str, tuple[float, float]]:
    """For each result, Flax's error and ours."""
    if "cuda_linear" not in step.lower(FUSED, operands, dy).as_text():
        raise SystemExit(f"The linear kernels do not run:\n{FUSED.report(operands)}")
    stock, fused = (step(function, operands, dy) for function in (STOCK, FUSED))
    with jax.enable_x64(True):
        exact = step(STOCK, *jax.tree.map(lambda a: a.astype(jnp.float64), (operands, dy)))
        exact = jax.device_get(exact)
    return {n: (error(stock[n], exact[n]), error(fused[n], exact[n])) for n in RESULTS}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Check the linear kernels on a trained model.")
    parser.add_argument("weights", type=pathlib.Path, help="the model's safetensors file")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--side", type=int, default=224)
    arguments = parser.parse_args(argv)
    weights = {name: a.astype(jnp.float32) for name, a in load_file(arguments.weights).items()}
    cotangents, units = units_of(weights, photographs(arguments.batch, arguments.side))
    with bn.config.override(fuse="always"):
        found = {n: errors(units[n], cotangents[n].astype(jnp.bfloat16)) for n in units}
    rows = [[n, *(f"{a:.1e} / {b:.1e}" for a, b in pairs.values())] for n, pairs in found.items()]
    print(table(["Flax / fused", *RESULTS], rows))
    for block, pairs in found.items():
        for name, (stock, fused) in pairs.items():
            if not fused <= max(2 * stock, STATISTICS_TOLERANCE * (name in ("mean", "var"))):
                raise SystemExit(f"In {block}, {name} has more than twice Flax's error.")


if __name__ == "__main__":
    main()
