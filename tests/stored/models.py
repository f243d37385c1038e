"""The models behind the stored pickles and checkpoints, which find their classes here."""

import equinox as eqx
import flax.linen as nn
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


def linen_layer():
    return jax_cudnn_bn.linen.BatchNorm(**OPTIONS)


def nnx_layer():
    return jax_cudnn_bn.nnx.BatchNorm(8, rngs=nnx.Rngs(0), **OPTIONS)


def equinox_layer():
    make = eqx.nn.make_with_state(jax_cudnn_bn.equinox.BatchNorm)
    return make(8, "batch", mode="batch", **OPTIONS)


def call_equinox(layer, state):
    return jax.vmap(layer, (0, None), (0, None), "batch")(X, state)


def plain_block(x):
    return jax.nn.relu(bn.batch_norm_training(x, SCALE, BIAS)[0])


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.BatchNorm(False, momentum=0.5)(x))


class NnxBlock(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return nnx.relu(self.norm(x))


def call_nnx(block, x):
    return block(x)


class EquinoxBlock(eqx.Module):
    norm: eqx.nn.BatchNorm

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(8, "batch", momentum=0.5, mode="batch")

    def __call__(self, x, state):
        y, state = self.norm(x, state)
        return jax.nn.relu(y), state


def keras_block():
    import keras

    norm = keras.layers.BatchNormalization(momentum=0.5, epsilon=1e-5)
    return keras.Sequential([keras.Input((8,)), norm, keras.layers.ReLU()])
