"""Trains the digits ResNet with its batch split over all devices, in two ways.

Under `jit`, sharded input is enough: statistics span the whole batch. Under `shard_map` each device
sees only its part, and `axis_name` joins them. Without an accelerator, four CPU devices stand in.

    python examples/data_parallel.py
"""

import argparse
import functools
import math
from typing import Any

import jax
import numpy as np
import train_digits as digits
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn
from jax_cudnn_bn.linen import BatchNorm


def with_jit(epochs: int) -> digits.Trainer:
    model = bn.fuse(digits.ResNet())
    return digits.Trainer(model, model.apply, epochs)


def with_shard_map(epochs: int) -> digits.Trainer:
    model = bn.fuse(digits.ResNet(functools.partial(BatchNorm, axis_name="data")))

    def apply(variables: Any, images: jax.Array, **options: Any) -> Any:
        # The logits are split like the images. The new statistics are the same on every device.
        return jax.shard_map(
            functools.partial(model.apply, **options),
            in_specs=(P(), P("data")),
            out_specs=(P("data"), P()),
        )(variables, images)

    return digits.Trainer(model, apply, epochs)


def main(epochs: int) -> None:
    devices = jax.devices()[: math.gcd(jax.device_count(), digits.BATCH_SIZE)]
    mesh = jax.make_mesh((len(devices),), ("data",), (AxisType.Auto,), devices=devices)
    replicated, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    print(f"{len(devices)} x {devices[0].device_kind}")

    train, held_out = digits.load()
    plain = with_jit(epochs)
    evaluate = jax.jit(plain.accuracy)
    with jax.set_mesh(mesh):
        start = jax.jit(plain.init, out_shardings=replicated)(jax.random.key(0))
        for name, trainer in ("jit", plain), ("shard_map", with_shard_map(epochs)):
            step = jax.jit(trainer.step, in_shardings=(replicated, split), out_shardings=replicated)
            state, rng = start, np.random.default_rng(0)
            for _ in range(epochs):
                state, loss = digits.run_epoch(step, state, train.batches(rng))
            print(f"{name}: loss {loss:.4f}, held-out accuracy {evaluate(state, held_out):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train with the batch split over all devices.")
    parser.add_argument("--epochs", type=digits.positive, default=6)
    jax.config.update("jax_num_cpu_devices", 4)
    main(parser.parse_args().epochs)
