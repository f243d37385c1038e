"""Runs a sharded step on the emulated kernels, and prints what happened as JSON.

Arguments: epsilon, and for one of two processes the coordinator's port and this process's index.
"""

import json
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import emulator, harness
from tests.support.reference import operands, ours, step

ARGS = operands((8, 3, 16))


def outcome_of(axis_type, epsilon):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",), axis_types=(axis_type,))
    shardings = [NamedSharding(mesh, P("data") if array.ndim > 1 else P()) for array in ARGS]
    placed = [
        jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
        for array, sharding in zip(ARGS, shardings, strict=True)
    ]
    function = step(lambda *args: ours(*args, epsilon=epsilon))
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
    with jax.set_mesh(mesh):
        outcome = harness.run(function, *placed, out_shardings=NamedSharding(mesh, P()))
    values = [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(outcome.result)]
    return {"values": values, "launches": outcome.launches, "cached": any(hits)}


def main(epsilon, port=None, index=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            2,
            int(index),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    with emulator.cuda_on_cpu():
        kinds = (AxisType.Auto, AxisType.Explicit)
        print(json.dumps([outcome_of(kind, float(epsilon)) for kind in kinds]))


if __name__ == "__main__":
    main(*sys.argv[1:])
