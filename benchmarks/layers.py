"""Times a layer with its norm, forward plus backward, with and without `fuse`'s pattern for it.

These are the measurements behind the rules for when each pays, which are lifted here.

    python -m benchmarks.layers linear projection stem fold
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_cudnn_bn as bn
from benchmarks import published, timing
from benchmarks.ops.report import table


@dataclasses.dataclass(frozen=True)
class Layer:
    side: int
    inputs: int
    channels: int
    activation: str | None = "relu"
    residual: bool = False
    window: int = 1
    stride: int = 1
    dtype: str = "bfloat16"
    batch: int = 128
    kind: str = "convolution"
    phase: str = "training"
    follows_norm: bool = False

    def __str__(self) -> str:
        return (
            f"{self.batch}×{self.side}×{self.side}, {self.inputs} to {self.channels}, "
            f"{self.window}×{self.window}/{self.stride}, {self.dtype}"
            f"{' add' * self.residual} {self.activation or ''}"
            + f", {self.kind}" * (self.kind != "convolution")
            + f", {self.phase}" * (self.phase != "training")
        )


LINEAR = [
    *(Layer(56 >> stage, 64 << stage, 256 << stage, residual=True) for stage in range(3)),
    *(Layer(*sizes, "relu6") for sizes in [(112, 16, 96), (56, 24, 144), (28, 32, 192)]),
    *(Layer(*sizes, "relu6") for sizes in [(14, 64, 384), (14, 96, 576), (7, 160, 960)]),
    *(Layer(*sizes, "silu") for sizes in [(28, 40, 240), (14, 80, 200), (14, 112, 672)]),
    *(Layer(56, 64, channels) for channels in (32, 64, 128)),
    *(Layer(28, 128, channels) for channels in (128, 256)),
    Layer(112, 32, 16),
    Layer(56, 256, 512, stride=2),
    Layer(56, 64, 128, stride=2),
    *(Layer(28, 32, 192, batch=batch) for batch in (8, 32)),
]
FLOAT32_LINEAR = [
    dataclasses.replace(LINEAR[i], dtype="float32") for i in (0, 1, 3, 5, 6, 7, 14, 20)
]
PROJECTIONS = [
    Layer(*sizes, dtype=dtype, batch=batch, follows_norm=True)
    for *sizes, dtype, batch in [
        (112, 32, 16, "bfloat16", 128),
        (56, 144, 24, "bfloat16", 128),
        (56, 144, 24, "float32", 128),
        (56, 256, 64, "bfloat16", 128),
        (56, 64, 64, "float32", 128),
        (28, 128, 128, "bfloat16", 128),
        (28, 512, 128, "bfloat16", 128),
        (14, 576, 96, "bfloat16", 128),
        (14, 576, 96, "bfloat16", 32),
        (28, 192, 32, "bfloat16", 16),
        (7, 1024, 128, "bfloat16", 32),
    ]
]
FROZEN_LINEAR = [
    dataclasses.replace(layer, dtype="float16", phase=phase)
    for layer in (*LINEAR[:4], *LINEAR[12:15])
    for phase in ("inference", "finetuning")
]
STEMS = [
    *(Layer(224, 3, 64, window=window, stride=2) for window in (3, 5, 7)),
    *(Layer(224, 3, channels, window=3, stride=2) for channels in (16, 32)),
    *(Layer(224, inputs, 64, window=7, stride=2) for inputs in (1, 4)),
    Layer(224, 3, 96, window=4, stride=4),
    Layer(224, 3, 64, window=7, stride=2, dtype="float32"),
    Layer(224, 3, 64, window=7, stride=2, batch=8),
    *(Layer(224, 3, channels, window=3, batch=32) for channels in (32, 64)),
]
FOLDED = [
    Layer(56, 64, 256, residual=True),
    Layer(56, 64, 64, window=3),
    Layer(7, 512, 512, window=3),
    Layer(56, 64, 64, window=3, batch=4),
    Layer(56, 64, 64, window=3, dtype="float32"),
    Layer(56, 144, 24, None),
    Layer(56, 24, 144, "relu6"),
    Layer(56, 24, 144, "silu"),
    Layer(28, 256, 256, window=3, kind="grouped"),
    Layer(28, 128, 64, window=4, stride=2, kind="transposed"),
    Layer(14, 512, 2048, kind="dense"),
]
SUITES = {
    "linear": LINEAR + FLOAT32_LINEAR + FROZEN_LINEAR,
    "projection": PROJECTIONS,
    "stem": STEMS,
    "fold": [dataclasses.replace(f, phase=p) for f in FOLDED for p in ("inference", "finetuning")],
}


def groups(layer: Layer) -> int:
    return 4 if layer.kind == "grouped" else 1


def product(layer: Layer, x: jax.Array, weights: jax.Array) -> jax.Array:
    geometry = (layer.stride,) * 2, "SAME"
    if layer.kind == "dense":
        return x @ weights.reshape(weights.shape[2:])
    if layer.kind == "transposed":
        return lax.conv_transpose(x, weights, *geometry)
    layouts = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, weights, *geometry, None, None, layouts, groups(layer))


def operands(layer: Layer) -> dict[str, jax.Array]:
    side = (
        layer.side * layer.stride if layer.kind == "transposed" else -(-layer.side // layer.stride)
    )
    inputs = layer.inputs // groups(layer)
    result = (layer.batch, side, side, layer.channels)
    shapes = {
        "x": (layer.batch, layer.side, layer.side, layer.inputs),
        "weights": (layer.window, layer.window, inputs, layer.channels),
        "scale": (layer.channels,),
        "dy": result,
    } | ({"residual": result} if layer.residual else {})
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(shapes))
    return {
        name: jax.random.uniform(key, shape, jnp.float32, -1, 1).astype(
            "float32" if name in ("weights", "scale") else layer.dtype
        )
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def step(layer: Layer, disable: tuple[str, ...], arrays: dict[str, jax.Array]) -> Any:
    def unit(moving: dict[str, jax.Array]) -> jax.Array:
        given = arrays | moving
        x = (
            bn.batch_norm_training(given["x"], activation="relu")[0]
            if layer.follows_norm
            else given["x"]
        )
        z, scale = product(layer, x, given["weights"].astype(layer.dtype)), given["scale"]
        options = {"residual": given.get("residual"), "activation": layer.activation}
        if layer.phase == "training":
            return bn.batch_norm_training(z, scale, **options)[0]
        return bn.batch_norm_inference(z, scale, -scale, scale / 2, 1 + scale**2, **options)

    if layer.phase == "inference":
        return bn.fuse(unit, disable=disable)({})
    # An image needs no gradient.
    fixed = ("dy", "x") if layer.inputs <= 4 else ("dy",)
    moving = {name: array for name, array in arrays.items() if name not in fixed}
    y, pullback = jax.vjp(bn.fuse(unit, disable=disable), moving)
    y, dy = lax.optimization_barrier((y, arrays["dy"]))
    return y, pullback(dy)


def measure(pattern: str, layers: list[Layer]) -> list[list[str]]:
    programs: dict[Any, Callable[[], Any]] = {}
    with bn.config.override(fuse="always"):
        for layer in layers:
            make = jax.jit(functools.partial(operands, layer)).lower()
            programs[layer, "data"] = make.compile
            for disable in (), (pattern,):
                lowered = jax.jit(functools.partial(step, layer, disable)).lower(make.out_info)
                programs[layer, disable] = lowered.compile
    compiled: dict[Any, Any] = timing.in_parallel(programs)
    jobs = {}
    for layer in layers:
        arrays = compiled[layer, "data"]()
        for disable in (), (pattern,):
            run = compiled[layer, disable]
            jobs[layer, disable] = timing.Job(lambda _, run=run, arrays=arrays: run(arrays))
    times = timing.device_times(jobs, repeats=5)
    rows = []
    for layer in layers:
        apart, together = (times[layer, disable].microseconds for disable in ((pattern,), ()))
        rows.append([str(layer), f"{apart:.1f}", f"{together:.1f}", f"{apart / together:.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description="Time layers with and without their pattern.")
    parser.add_argument("patterns", nargs="+", choices=SUITES)
    published.add_options(parser, "--dry-run", "tiny shapes; needs no GPU")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        layers = SUITES[pattern]
        if arguments.dry_run:
            layers = [dataclasses.replace(layer, batch=2, side=8) for layer in layers[:2]]
        rows = measure(pattern, layers)
        print(table(["Layer, µs", "Without", "With", "Speed"], rows), flush=True)
        published.PATTERNS.update(
            (
                {"pattern": pattern, "layer": layer, "without_us": apart, "speed": speed}
                for layer, apart, _, speed in rows
            ),
            arguments.publish,
        )


if __name__ == "__main__":
    main()
