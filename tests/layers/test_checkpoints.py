"""A model's checkpoints load whichever of the two batch norms wrote them."""

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jax_cudnn_bn.equinox
import jax_cudnn_bn.linen
import jax_cudnn_bn.nnx
from tests.support.comparison import assert_same
from tests.support.layer_cases import normal, perturbed

X = normal(0, (6, 8))


def through_orbax(saved, template, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, template)


def through_flax(saved, template, path):
    path.write_bytes(flax.serialization.to_bytes(saved))
    return flax.serialization.from_bytes(template, path.read_bytes())


@pytest.fixture(params=[1, -1], ids=["to ours", "from ours"])
def direction(request):
    return request.param


class Net(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x):
        return self.norm(True)(self.norm(True, use_bias=False)(x))


@pytest.mark.parametrize("transfer", [through_orbax, through_flax])
def test_linen(transfer, direction, tmp_path):
    writer, reader = [Net(nn.BatchNorm), Net(jax_cudnn_bn.linen.BatchNorm)][::direction]
    saved = perturbed(writer.init(jax.random.key(0), X))
    loaded = transfer(saved, reader.init(jax.random.key(0), X), tmp_path / "checkpoint")
    assert_same(reader.apply(loaded, X), writer.apply(saved, X))


@pytest.mark.parametrize("transfer", [through_orbax, through_flax])
def test_nnx(transfer, direction, tmp_path):
    writer, reader = (
        cls(8, use_running_average=True, rngs=nnx.Rngs(0))
        for cls in [nnx.BatchNorm, jax_cudnn_bn.nnx.BatchNorm][::direction]
    )
    nnx.update(writer, perturbed(nnx.state(writer)))
    saved, template = (nnx.to_pure_dict(nnx.state(layer)) for layer in (writer, reader))
    nnx.update(reader, transfer(saved, template, tmp_path / "checkpoint"))
    assert_same(reader(X), writer(X))


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox(mode, direction, tmp_path):
    def call(layer, state):
        return jax.vmap(layer, (0, None), (0, None), "batch")(X, state)

    (writer, state), template = (
        eqx.nn.make_with_state(cls)(8, "batch", mode=mode)
        for cls in [eqx.nn.BatchNorm, jax_cudnn_bn.equinox.BatchNorm][::direction]
    )
    writer = perturbed(writer)
    _, state = call(writer, state)
    eqx.tree_serialise_leaves(tmp_path / "checkpoint", (writer, state))
    reader, loaded = eqx.tree_deserialise_leaves(tmp_path / "checkpoint", template)
    np.testing.assert_array_equal(reader.weight, writer.weight)
    assert_same(
        *(call(eqx.nn.inference_mode(m), s) for m, s in [(reader, loaded), (writer, state)])
    )
    assert_same(call(reader, loaded), call(writer, state))
