"""How `compare` and the benchmarks measure a compiled step."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax

Key = TypeVar("Key", bound=Hashable)

ROUNDS, STEPS = 5, 10


def in_turns(
    runs: Mapping[Key, Callable[[], Any]], rounds: int = ROUNDS, steps: int = STEPS
) -> dict[Key, list[float]]:
    """The seconds of wall time for a step, in each round. Turns even out a drifting clock."""
    times: dict[Key, list[float]] = {key: [] for key in runs}
    for _ in range(rounds):
        for key, run in runs.items():
            jax.block_until_ready(run())
            start = time.perf_counter()
            for _ in range(steps):
                result = run()
            jax.block_until_ready(result)
            times[key].append((time.perf_counter() - start) / steps)
    return times


def peak_bytes(compiled: Any) -> int:
    """On one device: the arguments, the results and the scratch memory, less what is donated."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes
