"""Times seeded random layers of Flax's with `fuse` and without, and lists those that lose.

python -m benchmarks.sweep --layers 100
python -m benchmarks.sweep --kinds group instance --first-seed 100
"""

import argparse
import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cudnn_bn as bn
from benchmarks import timing
from benchmarks.ops.report import table
from jax_cudnn_bn import _timing

_ALONE = ("batch", "frozen", "group", "instance")
KINDS = (*_ALONE, "pointwise", "depthwise", "dense block", "maximum", "stem")
LEAST_SPEED, MOST_MEMORY = 0.98, 1.01
# Relative, and well above bfloat16's rounding.
TOLERANCE = 0.03
_ACTIVATIONS = {"none": lambda y: y, "relu": nn.relu, "silu": nn.silu, "tanh": nn.tanh}
_WIDTHS = (3, 16, 24, 35, 48, 64, 96, 128, 144, 256, 320, 512, 960, 2048)
_LAYERS_AT_ONCE = 16


class Layer(nn.Module):
    """A norm with what surrounds it. `shape` has the channels last, as x has only if `is_last`."""

    kind: str
    shape: tuple[int, ...]
    dtype: str
    is_last: bool
    activation: str
    residual: bool
    groups: int

    @classmethod
    def draw(cls, seed: int, kinds: Sequence[str], most_elements: int) -> "Layer":
        rng = random.Random(seed)
        kind, channels = rng.choice(kinds), rng.choice(_WIDTHS)
        channels = min(channels, 64) if kind == "stem" else channels
        batch, rank = rng.choice((1, 2, 8, 24, 64, 256)), rng.choice((1, 2, 2))
        elements = most_elements / 2 ** rng.uniform(0, 12)
        side = max(round((elements / batch / channels) ** (1 / rank)), 2)
        return cls(
            kind,
            (batch, *[side] * rank, channels),
            dtype=rng.choice(("bfloat16", "float16", "float32")),
            is_last=kind not in _ALONE or rng.random() < 0.7,
            activation=rng.choice(("relu", "relu", *_ACTIVATIONS)),
            residual=kind in _ALONE and rng.random() < 0.3,
            groups=math.gcd(channels, rng.choice((1, 8, 32, 32))),
        )

    @property
    def label(self) -> str:
        words = [f"{self.groups} groups" if self.kind == "group" else self.kind, self.dtype]
        words += ["channels first"] * (not self.is_last) + ["residual"] * self.residual
        return ", ".join(["×".join(map(str, self.shape)), *words, self.activation])

    @nn.compact
    def __call__(self, x: jax.Array, residual: jax.Array) -> jax.Array:
        axis, channels = -1 if self.is_last else 1, self.shape[-1]
        activation, window = _ACTIVATIONS[self.activation], (3,) * (x.ndim - 2)

        def norm(x: jax.Array) -> jax.Array:
            return nn.BatchNorm(self.kind == "frozen", axis, dtype=self.dtype)(x)

        def product(x: jax.Array, width: int) -> jax.Array:
            return nn.Dense(width, use_bias=False, dtype=self.dtype)(x)

        match self.kind:
            case "pointwise":
                return activation(norm(product(x, 2 * channels)))
            case "depthwise":
                layer = nn.Conv(channels, window, feature_group_count=channels, dtype=self.dtype)
                return activation(norm(layer(activation(norm(x)))))
            case "stem":
                layer = nn.Conv(channels, window, 2, use_bias=False, dtype=self.dtype)
                return activation(norm(layer(lax.stop_gradient(x[..., :3]))))
            case "dense block":
                for _ in range(3):
                    x = jnp.concatenate([x, new := product(activation(norm(x)), 32)], -1)
                return new
            case "maximum":
                return activation(norm(x)).max(tuple(range(1, x.ndim - 1)))
            case "group" | "instance":
                y = _group_norm(self, x, self.groups if self.kind == "group" else channels)
            case _:
                y = norm(x)
        return activation(y + residual if self.residual else y)


def _group_norm(layer: Layer, x: jax.Array, groups: int) -> jax.Array:
    """Flax's takes only channels last. This one is written as in PyTorch's ports."""
    if layer.is_last:
        return nn.GroupNorm(groups, dtype=layer.dtype)(x)
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    scale, bias = (layer.param(name, nn.initializers.ones, shape) for name in ("scale", "bias"))
    y = jax.nn.standardize(x.astype(jnp.float32).reshape(len(x), groups, -1), -1)
    return (y.reshape(x.shape) * scale + bias).astype(x.dtype)


# Group norms that must fill the GPU in opposite ways, and a norm that is fast without us.
CORNERS = [
    Layer("group", (1, 512, 512, 128), "bfloat16", True, "silu", False, 32),
    Layer("group", (256, 8, 8, 512), "bfloat16", True, "silu", False, 32),
    Layer("batch", (24, 4001, 48), "float16", False, "none", False, 1),
]


class Outcome(NamedTuple):
    """`speed` and `memory` are relative to the layer without `fuse`."""

    label: str
    original_us: float
    speed: float
    memory: float
    error: float

    @property
    def loses(self) -> bool:
        return not (self.speed >= LEAST_SPEED and self.memory <= MOST_MEMORY)


def operands(layer: Layer) -> dict[str, Any]:
    def noise(key: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jax.random.normal(jax.random.key(key, impl="rbg"), shape, dtype)

    x, residual = (noise(key, layer.shape, layer.dtype) for key in range(2))
    x, residual = (jnp.moveaxis(array, -1, -1 if layer.is_last else 1) for array in (x, residual))
    y, variables = layer.init_with_output(jax.random.key(0), x, residual)
    # Small, so that the weights' gradients stay within float16's range.
    dy = noise(2, y.shape, y.dtype) / 64
    return {"x": x, "residual": residual, "dy": dy, "variables": variables}


def step(layer: Layer, given: dict[str, Any]) -> Any:
    def forward(params: Any, x: jax.Array, residual: jax.Array) -> Any:
        variables = given["variables"] | {"params": params}
        return layer.apply(variables, x, residual, mutable="batch_stats")

    moving = given["variables"]["params"], given["x"], given["residual"]
    y, pullback, statistics = jax.vjp(forward, *moving, has_aux=True)
    y, dy = lax.optimization_barrier((y, given["dy"]))
    dparams, dx, dresidual = pullback(dy)
    return y, dx, dparams, statistics, [dresidual] * layer.residual


@jax.jit
def _error(found: jax.Array, wanted: jax.Array) -> jax.Array:
    found, wanted = found.astype(jnp.float32), wanted.astype(jnp.float32)
    return jnp.linalg.norm(found - wanted) / jnp.linalg.norm(wanted)


def measure(layers: Sequence[Layer]) -> list[Outcome]:
    programs: dict[Any, Callable[[], Any]] = {}
    for index, layer in enumerate(layers):
        make = jax.jit(functools.partial(operands, layer)).lower()
        programs[index, "data"] = make.compile
        for name, model in ("original", layer), ("fused", bn.fuse(layer)):
            lowered = jax.jit(functools.partial(step, model)).lower(make.out_info)
            programs[index, name] = lowered.compile
    compiled: dict[Any, Any] = timing.in_parallel(programs)
    for failure in (each for each in compiled.values() if isinstance(each, Exception)):
        raise failure
    jobs, errors = {}, []
    for index in range(len(layers)):
        given = compiled[index, "data"]()
        for name in "original", "fused":
            run = functools.partial(compiled[index, name], given)
            jobs[index, name] = timing.Job(lambda _, run=run: run())
        errors.append(_error(*(jobs[index, name].launch(0)[0] for name in ("fused", "original"))))
    times = {key: each.microseconds for key, each in timing.device_times(jobs, 5).items()}
    peaks = {key: _timing.peak_bytes(compiled[key]) for key in jobs}
    return [
        Outcome(
            layer.label,
            times[index, "original"],
            times[index, "original"] / times[index, "fused"],
            peaks[index, "fused"] / peaks[index, "original"],
            float(errors[index]),
        )
        for index, layer in enumerate(layers)
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Look for layers on which fuse loses.")
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--most-elements", type=int, default=2**26, help="in a layer's input")
    parser.add_argument("--corners", action="store_true", help="start with three fixed layers")
    arguments = parser.parse_args(argv)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.layers)
    layers = [Layer.draw(seed, arguments.kinds, arguments.most_elements) for seed in seeds]
    layers[:0] = CORNERS * arguments.corners
    found = []
    for start in range(0, len(layers), _LAYERS_AT_ONCE):
        found += (some := measure(layers[start : start + _LAYERS_AT_ONCE]))
        rows = [
            [o.label, *(f"{value:.2f}" for value in o[1:4]), f"{o.error:.0e}", "loses" * o.loses]
            for o in some
        ]
        print(table(["Layer", "Flax, µs", "Speed", "Memory", "Error of y", ""], rows), flush=True)
    wrong = [outcome for outcome in found if not outcome.error <= TOLERANCE]
    losing = [outcome for outcome in found if outcome.loses]
    print(f"Geometric mean speed: {np.exp(np.mean(np.log([o.speed for o in found]))):.2f}")
    if wrong or losing:
        raise SystemExit(f"Of {len(found)} layers, {len(wrong)} are wrong and {len(losing)} lose.")


if __name__ == "__main__":
    main()
