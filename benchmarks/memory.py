"""Reports what a layer keeps for its backward pass, and the scratch memory that it needs.

Run `python -m benchmarks.memory`. It compiles for the default device and runs nothing.
"""

import argparse
import dataclasses
import functools
import json
import math
import pathlib

import jax

from benchmarks import timing
from benchmarks.ops import data, report, steps
from benchmarks.ops.cases import Case

_CASES = [
    dataclasses.replace(case, shape=(batch, *case.shape[1:]))
    for case in (
        Case((1, 56, 56, 64), activation=None),
        Case((1, 56, 56, 64)),
        Case((1, 56, 56, 64), activation="silu"),
        Case((1, 56, 56, 256), residual=True),
        Case((1, 256, 56, 56), residual=True, channels_first=True),
    )
    for batch in (128, 1280)
]


def _size(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def measure(case: Case, contender: str) -> dict[str, float]:
    batch = data.abstract_batch(case)
    forward = functools.partial(steps.forward, steps.LAYERS[contender], case)
    y, pullback, _ = jax.eval_shape(forward, batch)
    passes = (jax.jit(forward).lower(batch), jax.jit(lambda f, dy: f(dy)).lower(pullback, y))
    scratch = max(lowered.compile().memory_analysis().temp_size_in_bytes for lowered in passes)
    kept_bits = 8 * (_size(pullback) - case.tensor_bytes) / math.prod(case.shape)
    return {"bits_per_element_beyond_x": kept_bits, "scratch_megabytes": scratch / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=steps.LAYERS, default=["auto"])
    parser.add_argument("--json", type=pathlib.Path, help="where to write the results")
    arguments = parser.parse_args()
    outcomes = timing.in_parallel(
        {
            f"{contender}: {case.name}": functools.partial(measure, case, contender)
            for contender in arguments.contenders
            for case in _CASES
        }
    )
    results, rows = {}, []
    for name, outcome in outcomes.items():
        if isinstance(outcome, Exception):
            rows.append([name, f"failed: {outcome}", ""])
        else:
            results[name] = outcome
            rows.append([name, *(f"{value:.3f}" for value in outcome.values())])
    print(report.table(["Layer", "Kept beyond x, bits per element", "Scratch, MB"], rows))
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": timing.machine(), **results}, indent=1))


if __name__ == "__main__":
    main()
