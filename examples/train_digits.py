"""Trains a small Flax ResNet on handwritten digits.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits", collected by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).

    python examples/train_digits.py
    python examples/train_digits.py --implementation cudnn --require-kernels
"""

import argparse
import collections
import dataclasses
import functools
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jax_cudnn_bn as bn
from jax_cudnn_bn.linen import BatchNorm

BATCH_SIZE = 64
STEPS_PER_EPOCH = 22  # The full batches among 1,437 training images.


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray

    def batches(self, rng: np.random.Generator) -> "Digits":
        """One shuffled epoch, with a leading axis of steps."""
        order = rng.choice(len(self.labels), (STEPS_PER_EPOCH, BATCH_SIZE), replace=False)
        return Digits(self.images[order], self.labels[order])


def load() -> tuple[Digits, Digits]:
    """The training images and a held-out fifth."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    train, held_out = train_test_split(
        np.arange(len(images)), test_size=0.2, stratify=digits.target, random_state=0
    )
    labels = digits.target.astype(np.int32)
    return Digits(images[train], labels[train]), Digits(images[held_out], labels[held_out])


class ResNet(nn.Module):
    """An ordinary Linen model: the adds and ReLUs stand outside the batch norms."""

    batch_norm: Callable[..., nn.Module] = BatchNorm
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
        norm = functools.partial(
            self.batch_norm, use_running_average=not training, momentum=0.9, dtype=self.dtype
        )
        x = nn.relu(norm()(conv(32, (3, 3))(x)))
        for width, stride in (32, 1), (64, 2):
            y = nn.relu(norm()(conv(width, (3, 3), stride)(x)))
            y = norm()(conv(width, (3, 3))(y))
            if x.shape != y.shape:
                x = norm()(conv(width, (1, 1), stride)(x))
            x = nn.relu(x + y)
        return nn.Dense(10)(x.mean((1, 2)))


class State(NamedTuple):
    params: Any
    batch_stats: Any
    optimizer: Any


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Pure functions to be jitted. `apply` is `model.apply`, or a wrapper of it."""

    model: ResNet
    apply: Callable[..., Any]
    epochs: int

    @property
    def optimizer(self) -> optax.GradientTransformation:
        schedule = optax.cosine_decay_schedule(0.05, self.epochs * STEPS_PER_EPOCH)
        return optax.sgd(schedule, momentum=0.9)

    def init(self, key: jax.Array) -> State:
        variables = self.model.init(key, jnp.zeros((1, 8, 8, 1)), training=False)
        params = variables["params"]
        return State(params, variables["batch_stats"], self.optimizer.init(params))

    def step(self, state: State, batch: Digits) -> tuple[State, jax.Array]:
        def loss_fn(params: Any) -> tuple[jax.Array, Any]:
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, updated = self.apply(
                variables, batch.images, training=True, mutable="batch_stats"
            )
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
            return losses.mean(), updated["batch_stats"]

        (loss, batch_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        updates, optimizer = self.optimizer.update(grads, state.optimizer)
        return State(optax.apply_updates(state.params, updates), batch_stats, optimizer), loss

    def accuracy(self, state: State, data: Digits) -> jax.Array:
        variables = {"params": state.params, "batch_stats": state.batch_stats}
        logits = self.apply(variables, data.images, training=False)
        return jnp.mean(logits.argmax(-1) == data.labels)


def run_epoch(step: Callable[..., Any], state: State, batches: Digits) -> tuple[State, float]:
    """Returns the new state and the mean loss."""
    losses = []
    for images, labels in zip(*batches, strict=True):
        state, loss = step(state, Digits(images, labels))
        losses.append(loss)
    return state, float(np.mean(jax.device_get(losses)))


def kernel_calls(compiled: jax.stages.Compiled) -> collections.Counter[str]:
    """How many custom calls of each backend a compiled program holds."""
    pattern = r'custom_call_target="jax_cudnn_bn_([a-z]+)_'
    return collections.Counter(re.findall(pattern, compiled.as_text() or ""))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small ResNet on handwritten digits.")
    parser.add_argument("--implementation", choices=["auto", "cuda", "cudnn", "xla"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--epochs", type=positive, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--min-accuracy", type=float, default=0.97, help="fail below this")
    parser.add_argument(
        "--require-kernels",
        action="store_true",
        help="fail unless the compiled step holds this package's custom calls",
    )
    return parser.parse_args()


def compare_with_flax(train: Digits, dtype: str, enlargement: int = 8) -> None:
    """Times the same network on Flax's own layer, with `fuse` and without.

    The digits are enlarged, since at 8×8 a GPU would spend its time on launching kernels.
    """
    model = bn.fuse(ResNet(nn.BatchNorm, jnp.dtype(dtype)))
    trainer = Trainer(model, model.apply, epochs=1)
    images = train.images[: 2 * BATCH_SIZE].repeat(enlargement, 1).repeat(enlargement, 2)
    step, state = jax.jit(trainer.step, donate_argnums=0), jax.jit(trainer.init)(jax.random.key(0))
    print(f"\nA training step on {len(images)} images of {images.shape[1]}×{images.shape[2]}.")
    print(bn.compare(step, state, Digits(images, train.labels[: len(images)])))


def main(arguments: argparse.Namespace) -> None:
    train, held_out = load()
    model = bn.fuse(ResNet(dtype=jnp.dtype(arguments.dtype)))
    trainer = Trainer(model, model.apply, arguments.epochs)
    state = jax.jit(trainer.init)(jax.random.key(arguments.seed))

    sample = Digits(train.images[:BATCH_SIZE], train.labels[:BATCH_SIZE])
    print(bn.report(trainer.step, state, sample))
    step = jax.jit(trainer.step, donate_argnums=0).lower(state, sample).compile()
    calls = kernel_calls(step)
    backends = ", ".join(f"{name} ({count} custom calls)" for name, count in calls.items())
    print(f"device: {jax.devices()[0].device_kind}; batch norm backend: {backends or 'xla'}")
    if arguments.require_kernels and not calls:
        raise SystemExit("The compiled step holds no custom call of jax_cudnn_bn.")

    evaluate = jax.jit(trainer.accuracy)
    rng = np.random.default_rng(arguments.seed)
    start = time.perf_counter()
    for epoch in range(1, arguments.epochs + 1):
        state, loss = run_epoch(step, state, train.batches(rng))
        accuracy = float(evaluate(state, held_out))
        print(
            f"epoch {epoch:2}/{arguments.epochs}  loss {loss:.4f}  "
            f"held-out accuracy {accuracy:.1%}  {time.perf_counter() - start:.1f} s",
            flush=True,
        )
    if accuracy < arguments.min_accuracy:
        raise SystemExit(f"Accuracy {accuracy:.1%} is below {arguments.min_accuracy:.0%}.")
    if calls:
        compare_with_flax(train, arguments.dtype)
    else:
        print("Where the kernels run, on an NVIDIA GPU, the demo goes on to measure their gain.")


if __name__ == "__main__":
    options = parse_arguments()
    if options.implementation:
        bn.config.update(implementation=options.implementation)
    try:
        main(options)
    except bn.UnsupportedError as error:
        raise SystemExit(str(error)) from None
