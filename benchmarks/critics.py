"""Times CrossQ's critics: two small MLPs under `vmap`, with many training steps in one `scan`.

Each layer is dense, ReLU, norm, in float32. `python -m benchmarks.critics`
"""

import argparse
import functools
import statistics
import typing
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jax_cudnn_bn as bn
from benchmarks.models.linen import norm_of
from benchmarks.models.model import WITH_FUSE, Variant
from benchmarks.ops.report import table
from jax_cudnn_bn import _timing

CRITICS, FEATURES, HIDDEN_LAYERS = 2, 64, 2
ROUNDS = 7
# Over longer runs, rounding errors grow until two right programs differ.
CHECKED_STEPS, TOLERANCE = 5, 0.01
OPTIMISER = optax.adam(1e-4)


class Critic(nn.Module):
    width: int
    batch_norm: type[nn.BatchNorm]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = functools.partial(self.batch_norm, use_running_average=False)
        x = norm()(x)
        for _ in range(HIDDEN_LAYERS):
            x = norm()(nn.relu(nn.Dense(self.width)(x)))
        return nn.Dense(1)(x)[:, 0]


def train(variant: Variant, width: int, variables: Any, batches: jax.Array) -> Any:
    """The final state, and each step's loss."""
    apply = functools.partial(Critic(width, norm_of(variant)).apply, mutable="batch_stats")
    critics = jax.vmap(bn.fuse(apply) if variant in WITH_FUSE else apply, (0, None))

    def loss(params: Any, stats: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        values, updated = critics({"params": params, "batch_stats": stats}, x)
        return jnp.mean((values - jnp.sin(x[:, 0])) ** 2), updated["batch_stats"]

    def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        params, stats, moments = state
        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params, stats, x)
        updates, moments = OPTIMISER.update(grads, moments)
        return (optax.apply_updates(params, updates), stats, moments), value

    params = variables["params"]
    return lax.scan(step, (params, variables["batch_stats"], OPTIMISER.init(params)), batches)


def measure(batch: int, width: int, steps: int) -> dict[str, float]:
    """Each variant's median microseconds per step. They take turns."""
    batches = jax.random.normal(jax.random.key(0), (steps, batch, FEATURES))
    keys = jax.random.split(jax.random.key(1), CRITICS)
    variables = jax.jit(jax.vmap(Critic(width, nn.BatchNorm).init, (0, None)))(keys, batches[0])
    runs = {
        name: jax.jit(functools.partial(train, name, width)) for name in typing.get_args(Variant)
    }
    losses = {name: run(variables, batches)[1][:CHECKED_STEPS] for name, run in runs.items()}
    for name, found in losses.items():
        np.testing.assert_allclose(found, losses["original"], TOLERANCE, err_msg=name)

    calls = {name: functools.partial(run, variables, batches) for name, run in runs.items()}
    times = _timing.in_turns(calls, ROUNDS, steps=1)
    return {name: statistics.median(rounds) * 1e6 / steps for name, rounds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.critics", description=__doc__)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=100)
    times = measure(**vars(parser.parse_args()))
    rows = ([name, f"{us:.1f}", f"{times['original'] / us:.3f}"] for name, us in times.items())
    print(table([jax.devices()[0].device_kind, "µs a step", "Speed"], rows))


if __name__ == "__main__":
    main()
