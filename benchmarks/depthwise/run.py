"""Compiles, checks and times the contenders."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import timing
from benchmarks.depthwise import data, steps
from benchmarks.depthwise.cases import Layer
from benchmarks.ops.data import TOLERANCES, rotation
from benchmarks.timing import Job, Timing

Entry = tuple[Layer, str]

# XLA's own check of each candidate would take most of the run, and the results are checked here.
_TUNED = {"xla_gpu_autotune_level": 2}
# Fused convolutions must be tuned.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_experimental_enable_conv_fusion": False}


@dataclasses.dataclass
class Outcome:
    """A contender that gives wrong results has both its times and a failure."""

    forward: Timing | None = None
    step: Timing | None = None
    error: float | None = None
    failure: str = ""


class Bench:
    def __init__(self, entries: Sequence[Entry]) -> None:
        layers = list(dict.fromkeys(layer for layer, _ in entries))
        first = {(layer, "", "data") for layer in layers}
        rest = set()
        for layer, name in entries:
            if name in steps.REFERENCES:
                first.add((layer, steps.REFERENCES[name], "check"))
            if name != "torch":
                rest |= {(layer, name, "forward"), (layer, name, "step")}
        # These tune the convolutions for all, so that a step runs the same one as its forward pass.
        first |= {key for key in rest if key[1:] in [("xla", "step"), ("fused", "step")]}
        self._programs: dict[tuple[Layer, str, str], Any] = {}
        for keys in first, rest - first:
            self._programs |= timing.in_parallel({k: functools.partial(_compile, *k) for k in keys})
        self._batches = {
            layer: [
                self._program(layer, "", "data")(np.uint32(seed))
                for seed in range(rotation(layer.input_bytes))
            ]
            for layer in layers
        }

    def measure(self, entries: Iterable[Entry]) -> dict[Entry, Outcome]:
        outcomes = {entry: Outcome() for entry in entries}
        jobs = {}
        for entry, outcome in outcomes.items():
            try:
                jobs[entry, "forward"], jobs[entry, "step"] = self._checked_jobs(*entry, outcome)
            except Exception as failure:
                outcome.failure = f"{type(failure).__name__}: {failure}"[:400]
        for (entry, part), timed in timing.device_times(jobs).items():
            setattr(outcomes[entry], part, timed)
        return outcomes

    def _checked_jobs(self, layer: Layer, name: str, outcome: Outcome) -> Sequence[Job]:
        batches = self._batches[layer]
        if name == "torch":
            from benchmarks.depthwise import torch_peer  # Only it needs PyTorch.

            jobs: Sequence[Job] = torch_peer.jobs(layer, batches)
            results = torch_peer.to_jax(layer, *(job.launch(0) for job in jobs))
        else:
            programs = [self._program(layer, name, part) for part in ("forward", "step")]
            jobs = [Job(lambda i, run=run: run(batches[i % len(batches)])) for run in programs]
            results = jax.block_until_ready([job.launch(0) for job in jobs])
        if name in steps.REFERENCES:
            check = self._program(layer, steps.REFERENCES[name], "check")
            outcome.error = float(check(batches[0], *results))
            # cuDNN may multiply float32 as TF32, which has the precision of float16.
            may_be_tf32 = layer.dtype == "float32" and name != "fused"
            tolerance = TOLERANCES["float16" if may_be_tf32 else layer.dtype]
            if not outcome.error <= tolerance:
                outcome.failure = (
                    f"wrong result: an error of {outcome.error:.1e}, above {tolerance}"
                )
        return jobs

    def _program(self, *key: Any) -> Callable:
        program = self._programs[key]
        if isinstance(program, Exception):
            raise program
        return program


def _compile(layer: Layer, name: str, part: str) -> jax.stages.Compiled:
    if part == "data":
        return _maker(layer).lower().compile(_UNTUNED)
    batch = _maker(layer).out_info
    if part == "check":
        gradients = batch.primals._replace(norms=()) if name == "xla" else batch.primals
        check = jax.jit(functools.partial(steps.largest_error, name, layer))
        return check.lower(batch, batch.dy, (batch.dy, gradients)).compile(_UNTUNED)
    function = steps.forward if part == "forward" else steps.step
    return jax.jit(functools.partial(function, name, layer)).lower(batch).compile(_TUNED)


@functools.cache
def _maker(layer: Layer) -> jax.stages.Traced:
    return jax.jit(functools.partial(data.make_batch, layer)).trace(np.uint32(0))
