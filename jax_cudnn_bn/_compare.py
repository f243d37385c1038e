"""Measures a step with its fusions and without."""

import collections
import dataclasses
import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn import _compat, _timing, config
from jax_cudnn_bn._fuse.steps import Step

T = TypeVar("T")


class Pair(NamedTuple, Generic[T]):
    original: T
    fused: T


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Attributes:
    seconds: a step's wall time, as the median of 5 alternating rounds of 10 steps.
    peak_bytes: the compiled program's peak memory, on one device.
    compile_seconds: the time to trace, lower and compile.
    difference: the largest absolute one between the two outputs, after one step.
    path: that of the output which has it.
    magnitude: the largest in that output of the original's.
    """

    device: str
    seconds: Pair[float]
    peak_bytes: Pair[int]
    compile_seconds: Pair[float]
    difference: float
    path: str
    magnitude: float

    @property
    def speed(self) -> float:
        """The original's time divided by the fused step's, so below 1 is a loss."""
        return self.seconds.original / self.seconds.fused

    @property
    def memory(self) -> float:
        """The fused step's peak divided by the original's, so above 1 is a loss."""
        return self.peak_bytes.fused / self.peak_bytes.original

    def __str__(self) -> str:
        def change(pair: Pair[Any], unit: float) -> str:
            return f"{pair.original / unit:.4g} to {pair.fused / unit:.4g}"

        return (
            f"With fuse, on {self.device}:\n"
            f"  speed       {self.speed:.2f} (a step goes from {change(self.seconds, 1e-3)} ms)\n"
            f"  memory      {self.memory:.2f} (from {change(self.peak_bytes, 2**20)} MiB)\n"
            f"  compiling   from {change(self.compile_seconds, 1)} s\n"
            f"  difference  {self.difference:.2g}, in {self.path} (up to {self.magnitude:.2g})"
        )


def compare(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Compiles `step(*args, **kwargs)` with its fusions and without, and times the two in turns.

    Args:
      step: any function that calls fused models, such as a jitted training step. It runs 56 times
        in each form, on copies of what it donates or changes.
      *args, **kwargs: its arguments. Those that are no arrays are static.
    """
    pure = Step(step, args, kwargs)
    for path, array in pure.arrays:
        if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(
                f"compare runs the step, and needs real arrays; {path} is {array!r}. "
                "For shapes alone, use jax_cudnn_bn.report."
            )
    arrays = [
        jnp.asarray(array) if isinstance(array, np.ndarray) else array for _, array in pure.arrays
    ]
    setting = "always" if config.current().fuse == "always" else "auto"
    both = Pair(_Program(pure, arrays, "off"), _Program(pure, arrays, setting))
    if both.original.text == both.fused.text:
        warnings.warn(
            "The step is the same program with its fusions and without. If it calls a fused "
            "model, jax_cudnn_bn.report says why.",
            stacklevel=2,
        )
    outputs = zip(both.fused.paths, *(list(map(_on_host, p())) for p in both), strict=True)
    found = [(_difference(a, b), path, a) for path, a, b in outputs]
    difference, path, original = max(found, key=lambda entry: entry[0])
    times = _timing.in_turns(dict(enumerate(both)))
    return Comparison(
        both.fused.device,
        Pair(*map(statistics.median, times.values())),
        Pair(*(_timing.peak_bytes(program.compiled) for program in both)),
        Pair(*(program.compile_seconds for program in both)),
        difference,
        path,
        float(np.abs(original).max(initial=0)),
    )


class _Program:
    """A compiled step. As in training, each call donates the state that the last one returned."""

    def __init__(self, step: Step, arrays: Sequence[jax.Array], setting: str) -> None:
        self.paths: Sequence[str] = ()

        @jax.jit
        def flat(*arrays: jax.Array) -> list[jax.Array]:
            if not (outputs := step(*arrays)):
                raise ValueError("The step returns no array, so XLA would have nothing to run.")
            self.paths = [path for path, _ in outputs]
            return [array for _, array in outputs]

        start = time.perf_counter()
        with config.override(fuse=setting):
            jaxpr = flat.trace(*arrays).jaxpr.jaxpr
            self._successors = _successors(jaxpr, [path for path, _ in step.arrays], self.paths)
            donating = jax.jit(flat.__wrapped__, donate_argnums=tuple(self._successors))  # type: ignore[attr-defined]
            lowered = donating.lower(*arrays)
            self.compiled = lowered.compile()
        self.compile_seconds, self.text = time.perf_counter() - start, lowered.as_text()
        # Or every call would move them.
        self._shardings = self.compiled.input_shardings[0]
        self._arrays = [
            jax.device_put(array.copy() if index in self._successors else array, sharding)
            for index, (array, sharding) in enumerate(zip(arrays, self._shardings, strict=True))
        ]
        self.device = next(iter(self.compiled.output_shardings[0].device_set)).device_kind
        self._must_move = [
            index
            for index, output in self._successors.items()
            if self.compiled.output_shardings[output] != self._arrays[index].sharding
        ]

    def __call__(self) -> list[jax.Array]:
        outputs = self.compiled(*self._arrays)
        for index, output in self._successors.items():
            self._arrays[index] = outputs[output]
        for index in self._must_move:
            self._arrays[index] = jax.device_put(self._arrays[index], self._shardings[index])
        return outputs


def _successors(jaxpr: Any, inputs: Sequence[str], outputs: Sequence[str]) -> dict[int, int]:
    """For each donated input, the output of its type whose path ends most like its own."""
    donated = {id(atom) for eqn in jaxpr.eqns for atom in _compat.donated_operands(eqn)}
    free = collections.defaultdict(list)
    for index, atom in enumerate(jaxpr.outvars):
        free[atom.aval.shape, atom.aval.dtype].append(index)
    found = {}
    for index, value in enumerate(jaxpr.invars):
        if id(value) in donated and (like := free[value.aval.shape, value.aval.dtype]):
            ends = [_common_end(inputs[index], outputs[i]) for i in like]
            found[index] = like.pop(ends.index(max(ends)))
    return found


def _common_end(first: str, second: str) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((length for length, (a, b) in enumerate(pairs) if a != b), len(first))


def _on_host(array: jax.Array) -> np.ndarray:
    """A copy, which outlives the donation of the array."""
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.array(jax.random.key_data(array) if is_key else array)


def _difference(original: np.ndarray, fused: np.ndarray) -> float:
    """Infinite where only one of the two is NaN."""
    a, b = (
        array.astype(complex if np.iscomplexobj(array) else float) for array in (original, fused)
    )
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return float(
        np.nan_to_num(np.abs(a[differs] - b[differs]), nan=math.inf, posinf=math.inf).max(initial=0)
    )
