"""Compiles a sharded step for four GPUs, of which one is real, and prints what it holds as JSON."""

import json

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import harness
from tests.support.reference import operands, ours, step


def contents(axis_type):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",), axis_types=(axis_type,))
    types = [
        jax.ShapeDtypeStruct(
            a.shape, a.dtype, sharding=NamedSharding(mesh, P(*["data"][: a.ndim - 1]))
        )
        for a in operands((32, 8, 8, 16))
    ]
    with jax.set_mesh(mesh):
        text = jax.jit(step(ours)).lower(*types).compile().as_text()
    return {
        "devices": mesh.size,
        "launches": harness.launches(text),
        "collectives": harness.collectives(text),
    }


if __name__ == "__main__":
    jax.config.update("jax_mock_gpu_topology", "4x1x1")
    jax.config.update("jax_cuda_visible_devices", "0")
    print(json.dumps([contents(kind) for kind in (AxisType.Auto, AxisType.Explicit)]))
