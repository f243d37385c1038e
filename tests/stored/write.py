"""Stores what a user might store. Run it on a new release only, under the oldest supported JAX:

python -m tests.stored.write tests/stored/v2
"""

import pathlib
import pickle
import sys

import equinox as eqx
import flax.serialization
import jax
import numpy as np
from flax import nnx

import jax_cudnn_bn as bn
import jax_cudnn_bn.equinox
import jax_cudnn_bn.linen
import jax_cudnn_bn.nnx

X = (np.arange(48, dtype=np.float32).reshape(6, 8) % 7) ** 2
SCALE = np.linspace(-1, 2, 8, dtype=np.float32)
BIAS = np.linspace(0.5, -0.5, 8, dtype=np.float32)
OPTIONS = {"momentum": 0.5, "activation": "relu", "unbiased": True}
_BLOCK = """lambda x: jax.numpy.tanh(
    bn.batch_norm_training(jax.nn.relu(x + bn.batch_norm_training(x)[0]))[0]
)"""


def linen_layer():
    return jax_cudnn_bn.linen.BatchNorm(**OPTIONS)


def nnx_layer():
    return jax_cudnn_bn.nnx.BatchNorm(8, rngs=nnx.Rngs(0), **OPTIONS)


def equinox_layer():
    make = eqx.nn.make_with_state(jax_cudnn_bn.equinox.BatchNorm)
    return make(8, "batch", mode="batch", **OPTIONS)


def call_equinox(layer, state):
    return jax.vmap(layer, (0, None), (0, None), "batch")(X, state)


def write(folder):
    """Each layer has taken one training step on X."""
    folder.mkdir()
    variables = linen_layer().init(jax.random.key(0), X, False)
    variables["params"] = {"scale": SCALE, "bias": BIAS}
    variables |= linen_layer().apply(variables, X, False, mutable="batch_stats")[1]
    (folder / "linen.msgpack").write_bytes(flax.serialization.to_bytes(variables))

    module = nnx_layer()
    module.scale[...], module.bias[...] = SCALE, BIAS
    module(X)
    leaves = nnx.to_pure_dict(nnx.state(module))
    (folder / "nnx.msgpack").write_bytes(flax.serialization.to_bytes(leaves))

    layer, state = equinox_layer()
    parameters = jax.device_put((SCALE, BIAS))
    layer = eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, parameters)
    _, state = call_equinox(layer, state)
    eqx.tree_serialise_leaves(folder / "equinox.eqx", (layer, state))

    objects = {
        "linen": linen_layer(),
        "nnx": module,
        "equinox": (layer, state),
        "moments": bn.moments(X),
        "plan": bn.explain(X, platform="cpu", activation="relu"),
        "settings": bn.config.current(mode="spatial", workspace_limit=4096),
        # Compiled under a bare name, which keeps this machine's paths out of the report.
        "report": bn.fuse(eval(compile(_BLOCK, "model.py", "eval"))).report(X),
    }
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
