"""Checks that the fused layers train like Flax's own, on the demo's digits.

Each seed fixes the initial weights and the order of the images for both variants. They pass if, in
every epoch's loss and in the final accuracy, the two runs of one seed differ on average by no more
than the original's runs differ between seeds.

    python -m benchmarks.equal_training --json equal_training.json
    python -m benchmarks.equal_training --model bottleneck
"""

import argparse
import collections
import concurrent.futures
import functools
import json
import pathlib
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_bn as bn
from benchmarks.models import linen_diffusion
from benchmarks.models.linen_resnet import Bottleneck
from examples import train_digits as digits


class Blocks(digits.ResNet):
    """A stem, and then the blocks of a larger family."""

    def blocks(self, x: jax.Array, norm: Callable[..., nn.Module]) -> jax.Array:
        raise NotImplementedError

    def conv(self, x: jax.Array, width: int, side: int, **options: Any) -> jax.Array:
        return nn.Conv(width, (side, side), dtype=self.dtype, **options)(x)

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        norm = functools.partial(
            self.batch_norm, use_running_average=not training, momentum=0.9, dtype=self.dtype
        )
        for _ in range(2):
            x = nn.relu(norm()(self.conv(x, 64, 3)))
        return nn.Dense(10)(self.blocks(x, norm).mean((1, 2)))


class Bottlenecks(Blocks):
    """ResNet-50's."""

    def blocks(self, x: jax.Array, norm: Callable[..., nn.Module]) -> jax.Array:
        for width, stride in (64, 1), (64, 1), (128, 2):
            x = Bottleneck(width, stride, norm, self.dtype)(x)
        return x


class InvertedResiduals(Blocks):
    """MobileNetV2's."""

    def blocks(self, x: jax.Array, norm: Callable[..., nn.Module]) -> jax.Array:
        for side in 3, 5:
            y = nn.relu6(norm()(self.conv(x, 128, 1)))
            y = nn.relu6(norm()(self.conv(y, 128, side, feature_group_count=128)))
            x += norm()(self.conv(y, 64, 1))
        return x


class DenseLayers(Blocks):
    def blocks(self, x: jax.Array, norm: Callable[..., nn.Module]) -> jax.Array:
        for _ in range(4):
            y = nn.relu(norm()(self.conv(nn.relu(norm()(x)), 64, 1)))
            x = jnp.concatenate([x, self.conv(y, 16, 3)], -1)
        return nn.relu(norm()(x))


class GroupNorms(Blocks):
    """A diffusion model's."""

    def blocks(self, x: jax.Array, norm: Callable[..., nn.Module]) -> jax.Array:
        return linen_diffusion.Block(96, self.dtype)(linen_diffusion.Block(64, self.dtype)(x))


MODELS = {
    "demo": digits.ResNet,
    "bottleneck": Bottlenecks,
    "mobile": InvertedResiduals,
    "dense": DenseLayers,
    "group": GroupNorms,
}


def custom_calls(lowered: jax.stages.Lowered) -> dict[str, int]:
    return dict(collections.Counter(re.findall(r"@jax_cudnn_bn_(\w+)_v\d", lowered.as_text())))


def compare(seeds: int, epochs: int, dtype: str, model: str = "demo") -> dict[str, Any]:
    original = MODELS[model](nn.BatchNorm, jnp.dtype(dtype))
    swapped = MODELS[model](dtype=jnp.dtype(dtype))
    trainers = {
        "original": digits.Trainer(original, original.apply, epochs),
        "fused": digits.Trainer(swapped, bn.fuse(swapped.apply), epochs),
    }
    train, held_out = digits.load()
    sample = digits.Digits(*(array[: digits.BATCH_SIZE] for array in train))
    init = jax.jit(trainers["original"].init).lower(jax.random.key(0))
    programs = {"init": init}
    for name, trainer in trainers.items():
        programs[f"{name} step"] = jax.jit(trainer.step).lower(init.out_info, sample)
        programs[f"{name} accuracy"] = jax.jit(trainer.accuracy).lower(init.out_info, held_out)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = dict(
            zip(programs, pool.map(jax.stages.Lowered.compile, programs.values()), strict=True)
        )

    results: dict[str, Any] = {name: {"loss": [], "mistakes": []} for name in trainers}
    for seed in range(seeds):
        start = compiled["init"](jax.random.key(seed))
        for name, result in results.items():
            state, rng, curve = start, np.random.default_rng(seed), []
            for _ in range(epochs):
                state, loss = digits.run_epoch(compiled[f"{name} step"], state, train.batches(rng))
                curve.append(loss)
            accuracy = float(compiled[f"{name} accuracy"](state, held_out))
            result["loss"].append(curve)
            # In whole images, so that rounding decides no tie.
            result["mistakes"].append(round((1 - accuracy) * len(held_out.labels)))
            print(f"seed {seed} {name:8} loss {loss:.5f} accuracy {accuracy:.2%}", flush=True)
    results["fused"]["custom_calls"] = custom_calls(programs["fused step"])
    return results


def summarise(results: dict[str, Any]) -> tuple[str, bool]:
    """A Markdown table, and whether the variants match."""
    original, fused = (
        np.column_stack([results[name]["loss"], results[name]["mistakes"]])
        for name in ("original", "fused")
    )
    gaps = np.abs(original - fused).mean(0)
    first, second = np.triu_indices(len(original), 1)
    spreads = np.abs(original[first] - original[second]).mean(0)
    labels = [f"Loss, epoch {epoch}" for epoch in range(1, len(gaps))] + ["Held-out mistakes"]
    lines = [
        "| Mean over seeds | Original | Fused | Gap within a seed | Gap between seeds |",
        "|---|---|---|---|---|",
    ]
    for label, *values in zip(labels, original.mean(0), fused.mean(0), gaps, spreads, strict=True):
        lines.append(f"| {label} | " + " | ".join(f"{value:.5f}" for value in values) + " |")
    return "\n".join(lines), bool(np.all(gaps <= spreads))


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare training on Flax's layer and on ours.")
    parser.add_argument("--model", choices=MODELS, default="demo")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=12)
    default_dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default=default_dtype)
    parser.add_argument("--json", type=pathlib.Path, help="where to write every curve")
    arguments = parser.parse_args()
    if arguments.seeds < 2 or arguments.epochs < 1:
        parser.error("a spread needs at least two seeds and one epoch")

    with bn.config.override(fuse="always"):  # These images are too small for most rewrites to pay.
        results = compare(arguments.seeds, arguments.epochs, arguments.dtype, arguments.model)
    table, equal = summarise(results)
    device = jax.devices()[0].device_kind
    print(f"\n{device}, {arguments.dtype}, custom calls: {results['fused']['custom_calls']}")
    print(table)
    if arguments.json:
        record = {"device": device, "dtype": arguments.dtype, "equal": equal, **results}
        arguments.json.write_text(json.dumps(record, indent=1))
    if not equal:
        raise SystemExit("The variants differ by more than the spread between seeds.")
    print("The variants match within the spread between seeds.")


if __name__ == "__main__":
    main()
