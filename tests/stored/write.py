"""Stores what a user might store. Run it on a new release only, under the oldest supported JAX:

KERAS_BACKEND=jax python -m tests.stored.write tests/stored/v3

A new custom call also needs a function in `programs.py`, and a line in `exports`.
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
import jax_cudnn_bn.keras
import jax_cudnn_bn.nnx
from tests.stored import models, programs
from tests.stored.models import BIAS, SCALE, X
from tests.support import emulator, mock_cudnn
from tests.support.reference import ours


def layers(folder):
    """Each has taken one training step on X."""
    variables = models.linen_layer().init(jax.random.key(0), X, False)
    variables["params"] = {"scale": SCALE, "bias": BIAS}
    variables |= models.linen_layer().apply(variables, X, False, mutable="batch_stats")[1]
    (folder / "linen.msgpack").write_bytes(flax.serialization.to_bytes(variables))

    module = models.nnx_layer()
    module.scale[...], module.bias[...] = SCALE, BIAS
    module(X)
    leaves = nnx.to_pure_dict(nnx.state(module))
    (folder / "nnx.msgpack").write_bytes(flax.serialization.to_bytes(leaves))

    layer, state = models.equinox_layer()
    parameters = jax.device_put((SCALE, BIAS))
    layer = eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, parameters)
    _, state = models.call_equinox(layer, state)
    eqx.tree_serialise_leaves(folder / "equinox.eqx", (layer, state))
    return {"linen": models.linen_layer(), "nnx": module, "equinox": (layer, state)}


def fused_models(folder):
    """Each leaves "bias" alone, and those with a state have taken one training step on X."""
    import orbax.checkpoint as ocp

    module = jax_cudnn_bn.nnx.fuse(models.NnxBlock(), disable="bias")
    module.norm.scale[...], module.norm.bias[...] = SCALE, BIAS
    module(X)

    block, state = eqx.nn.make_with_state(models.EquinoxBlock)()
    parameters = jax.device_put((SCALE, BIAS))
    block = eqx.tree_at(lambda block: (block.norm.weight, block.norm.bias), block, parameters)
    block = bn.fuse(block, disable="bias")
    _, state = models.call_equinox(block, state)
    eqx.tree_serialise_leaves(folder / "fused_equinox.eqx", (block, state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / "fused_equinox.orbax", eqx.filter(block, eqx.is_array))

    net = jax_cudnn_bn.keras.fuse(models.keras_block(), disable="bias")
    net.set_weights([SCALE, BIAS, 0.5 * X.mean(0), 0.5 + 0.5 * X.var(0)])
    net.save(folder / "fused.keras")
    return {
        "fused_function": bn.fuse(models.plain_block, disable="bias"),
        "fused_linen": bn.fuse(models.LinenBlock().apply, disable="bias"),
        "fused_nnx": module,
        "fused_nnx_function": jax_cudnn_bn.nnx.fuse(models.call_nnx, disable="bias"),
        "fused_equinox": (block, state),
        "fused_keras": net,
    }


def exports():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5, 16"), np.float32)
    vector = jax.ShapeDtypeStruct((16,), np.float32)
    symbolic, fixed = (x, vector, vector, x, x), jax.ShapeDtypeStruct((6, 5, 16), np.float32)
    yield "six_kernels", "cuda", programs.six_kernels(ours), symbolic
    yield "with_gelu", "cuda", programs.with_gelu, symbolic
    yield (
        "cudnn",
        "cudnn",
        programs.training_and_inference(ours),
        (fixed, vector, vector, fixed, fixed),
    )


def write(folder):
    folder.mkdir(exist_ok=True)
    objects = layers(folder) | fused_models(folder)
    objects["moments"] = bn.moments(X)
    objects["settings"] = bn.config.current(mode="spatial", workspace_limit=4096)
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))

    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps file paths out.
    options = {"platforms": ("cpu", "cuda"), "disabled_checks": bn.export_safety_checks()}
    with emulator.cuda_on_cpu(), mock_cudnn.cudnn_on_cpu():
        for name, implementation, function, arguments in exports():
            with bn.config.override(implementation=implementation):
                exported = jax.export.export(jax.jit(function), **options)(*arguments)
            (folder / f"{name}.export").write_bytes(exported.serialize())


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
