"""One step of one variant of a model: how it is compiled, checked and timed."""

import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_cudnn_bn as bn
from benchmarks.models.model import CLASSES, Model, Phase
from jax_cudnn_bn import _timing
from jax_cudnn_bn._kernels.family import Site

LEARNING_RATE = 0.01
FINETUNING_RATE = 1e-6  # Nothing holds the random weights' activations in check.

_START = time.perf_counter()


@dataclasses.dataclass(frozen=True)
class Data:
    """Initial leaves on the host and one batch on the device, shared by a model's variants."""

    params: list[np.ndarray]
    stats: list[np.ndarray]
    inputs: jax.Array
    labels: jax.Array
    checked_steps: int

    @classmethod
    def make(cls, model: Model, batch: int, side: int) -> "Data":
        rng = np.random.default_rng(0)
        wanted = model.input_type(batch, side)
        inputs = rng.standard_normal(wanted.shape, np.float32).astype(wanted.dtype)
        return cls(
            model.initial_leaves(model.params, rng),
            model.initial_leaves(model.stats, rng),
            jax.device_put(inputs),
            jax.device_put(rng.integers(CLASSES, size=len(inputs), dtype=np.int32)),
            model.checked_steps,
        )


@dataclasses.dataclass
class Case:
    """A step maps `(state, inputs, labels)` to a new state and a result, and donates the state.

    `record` gathers the measurements, or the error that ended them.
    """

    model_name: str
    variant: str
    phase: Phase
    build: Callable[[], Model]
    settings: dict[str, Any]
    data: Data
    record: dict[str, Any] = dataclasses.field(default_factory=dict)
    lowered: Any = None
    compiled: Any = None
    state: Any = None
    checked: np.ndarray | None = None

    def __str__(self) -> str:
        return f"{self.model_name} {self.phase} {self.variant}"

    @property
    def failed(self) -> bool:
        return "error" in self.record

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """Records an error, so that one variant's failure spares the others."""
        try:
            yield
        except Exception as error:
            self.record["error"] = f"{type(error).__name__}: {error}"
            print(f"{self} failed:\n{traceback.format_exc(limit=-6)}", flush=True)

    def announce(self, event: str) -> None:
        # One write, so that the lines of several threads do not mix.
        print(f"[{time.perf_counter() - _START:4.0f} s] {self}: {event}\n", end="", flush=True)

    @functools.cached_property
    def model(self) -> Model:
        return self.build()

    def lower(self) -> None:
        step = functools.partial(_train, self.model, self.phase == "training")
        if self.phase == "inference":
            step = functools.partial(_infer, self.model)
        settings = dict(self.settings)
        # The kernels that shared statistics take, without the collectives between them.
        split = mock.patch.object(Site, "is_alone", False) if settings.pop("split", False) else None
        with bn.config.override(**settings), split or contextlib.nullcontext():
            self.lowered = jax.jit(step, donate_argnums=0).lower(
                self._initial_state(), self.data.inputs, self.data.labels
            )

    def compile(self) -> None:
        self.announce("compiling")
        self.compiled = self.lowered.compile()
        self.announce("compiled")
        self.record["peak_bytes"] = _timing.peak_bytes(self.compiled)
        self.record["custom_calls"] = self.compiled.as_text().count(
            'custom_call_target="jax_cudnn_bn_'
        )

    def time_compilation(self) -> None:
        """Traces and compiles again. XLA's autotuning results survive; JAX's caches do not."""
        jax.clear_caches()
        start = time.perf_counter()
        self.lower()
        lowered = time.perf_counter()
        self.lowered.compile()
        self.record["trace_s"] = lowered - start
        self.record["compile_s"] = time.perf_counter() - start
        self.announce(f"compiled alone in {self.record['compile_s']:.1f} s")

    def warm_up(self) -> None:
        """Runs the first steps, and keeps their losses or logits for comparison."""
        self.state = jax.device_put(self._initial_state())
        results = [self.step() for _ in range(self.data.checked_steps)]
        self.checked = np.asarray(jax.device_get(results), np.float64)
        if self.phase != "inference":
            self.record["losses"] = self.checked.tolist()

    def step(self) -> jax.Array:
        self.state, result = self.compiled(self.state, self.data.inputs, self.data.labels)
        return result

    def record_times(self, seconds: list[float]) -> None:
        self.record["rounds_ms"] = [1e3 * each for each in seconds]
        self.record["step_ms"] = float(np.median(self.record["rounds_ms"]))

    def _initial_state(self) -> tuple[list[np.ndarray], ...]:
        if self.phase == "inference":
            return self.data.params, self.data.stats
        return self.data.params, self.data.stats, [np.zeros_like(leaf) for leaf in self.data.params]


def _apply(
    model: Model, params: list[jax.Array], stats: list[jax.Array], inputs: jax.Array, training: bool
) -> tuple[jax.Array, list[jax.Array]]:
    logits, updated = model.apply(
        jax.tree.structure(model.params).unflatten(params),
        jax.tree.structure(model.stats).unflatten(stats),
        inputs,
        training,
    )
    return logits.astype(jnp.float32), jax.tree.leaves(updated)


def _train(
    model: Model, training: bool, state: Any, inputs: jax.Array, labels: jax.Array
) -> tuple[Any, jax.Array]:
    """One step of SGD with momentum. Fine-tuning keeps the statistics frozen."""
    params, stats, velocity = state
    rate = LEARNING_RATE if training else FINETUNING_RATE

    def loss_fn(params: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        logits, updated = _apply(model, params, stats, inputs, training)
        # Every pixel of an image has the image's label.
        own = jnp.broadcast_to((labels % logits.shape[-1]), logits.shape[-2::-1]).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, own).mean(), updated

    (loss, stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
    velocity = jax.tree.map(lambda old, grad: 0.9 * old + grad, velocity, grads)
    params = jax.tree.map(lambda old, speed: old - rate * speed, params, velocity)
    return (params, stats, velocity), loss


def _infer(model: Model, state: Any, inputs: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
    params, stats = state
    return state, _apply(model, params, stats, inputs, training=False)[0]
