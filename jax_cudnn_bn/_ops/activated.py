"""An activation before the norm, with the bias before that."""

import dataclasses

import jax

from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.layer import Layer
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True)
class Activated(Layer):
    """`activation(x + input_bias)`."""

    noun = "activation"
    parameters = ("input_bias",)

    activation: Activation

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        z = x.astype(problem.stats_dtype) + problem.spread(arrays["input_bias"])
        return self.activation(z).astype(x.dtype)
