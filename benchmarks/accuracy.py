"""Prints each implementation's error against float64 on inputs that are hard for batch norm.

python -m benchmarks.accuracy [--json PATH] [--publish COMMIT]
"""

import argparse
import functools
import json
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_bn as bn
from benchmarks import published, timing
from benchmarks.ops.report import table

SHAPE = (32, 16, 16, 16)
Norm = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def flax_norm(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    layer = nn.BatchNorm(use_running_average=False, momentum=0.0, use_bias=False, dtype=x.dtype)
    state = {"params": {"scale": scale}, "batch_stats": {"mean": 0 * scale, "var": 0 * scale}}
    y, updated = layer.apply(state, x, mutable="batch_stats")
    return y, updated["batch_stats"]["var"]


def our_norm(name: str, x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    y, batch = bn.batch_norm_training(x, scale, implementation=name)
    return y, batch.var


def inputs() -> Iterator[tuple[str, np.ndarray, tuple[str, ...]]]:
    """A description, x, and the results whose errors are reported."""
    noise = np.random.default_rng(0).normal(size=SHAPE)
    yield "mean 0", noise.astype(np.float32), ("y", "dx", "dscale")
    for label, mean in [("1e2", 1e2), ("1e3", 1e3)]:
        yield f"mean {label}", (noise + mean).astype(np.float32), ("y",)
    yield "mean 1e4", (noise + 1e4).astype(np.float32), ("y", "var", "dx")
    yield "deviation 1e-4", (noise * 1e-4).astype(np.float32), ("y",)
    for label, place in [("first", (0, 0, 0)), ("last", (-1, -1, -1))]:
        x = noise.astype(np.float32)
        x[place] = 1e6
        yield f"{label} value 1e6", x, ("var",)
    for label, value in [("1000.1", 1000.1), ("1e30", 1e30)]:
        yield f"constant {label}", np.full(SHAPE, value, np.float32), ("y",)
    for dtype in (jnp.bfloat16, jnp.float16):
        yield f"{np.dtype(dtype)}, mean 10", (noise + 10).astype(dtype), ("y", "dx")


@functools.partial(jax.jit, static_argnums=0)
def step(norm: Norm, x: jax.Array, dy: jax.Array) -> dict[str, jax.Array]:
    y, pullback, var = jax.vjp(norm, x, jnp.ones(SHAPE[-1], jnp.float32), has_aux=True)
    return dict(zip(("y", "var", "dx", "dscale"), (y, var, *pullback(dy)), strict=True))


def in_float64(x: np.ndarray, dy: np.ndarray) -> dict[str, np.ndarray]:
    x, dy = x.astype(np.float64), dy.astype(np.float64)
    mean = functools.partial(np.mean, axis=(0, 1, 2))
    centred = x - x[0, 0, 0]  # Exact for a constant channel.
    centred -= mean(centred)
    var = mean(centred**2)
    y = centred / np.sqrt(var + 1e-5)
    dx = (dy - mean(dy) - y * mean(dy * y)) / np.sqrt(var + 1e-5)
    return {"y": y, "var": var, "dx": dx, "dscale": (dy * y).sum((0, 1, 2))}


def error(actual: Any, expected: np.ndarray) -> float:
    """Relative, in the L2 norm; where the right result is zero, the largest magnitude."""
    gap = np.asarray(actual, np.float64) - expected
    size = np.linalg.norm(expected)
    return float(np.linalg.norm(gap) / size if size else abs(gap).max())


def contenders() -> dict[str, Norm]:
    x = jax.ShapeDtypeStruct(SHAPE, np.float32)
    names = [n for n in ("cuda", "xla", "cudnn") if not bn.explain(x, implementation=n).error]
    return {name: functools.partial(our_norm, name) for name in names} | {"Flax": flax_norm}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, help="also write the figures to this file")
    published.add_options(parser)
    options = parser.parse_args(argv)
    norms, rows = contenders(), []
    for label, x, names in inputs():
        dy = np.random.default_rng(1).normal(size=SHAPE).astype(x.dtype)
        expected = in_float64(x, dy)
        results = {key: step(norm, x, dy) for key, norm in norms.items()}
        for name in names:
            errors = {key: error(result[name], expected[name]) for key, result in results.items()}
            rows.append({"input": label, "result": name, "errors": errors})

    print(timing.machine())
    cells = [
        [r["input"], r["result"], *(f"{e:.1e}" if e else "0" for e in r["errors"].values())]
        for r in rows
    ]
    print(table(["Input", "Error of", *norms], cells))
    columns = (*published.ACCURACY.keys, *norms)
    published.ACCURACY.update([dict(zip(columns, c, strict=True)) for c in cells], options.publish)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
