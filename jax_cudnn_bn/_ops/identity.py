"""A layer that changes nothing, for a norm whose statistics are given.

As with any layer, backward then finds the direct term of dx in the pass that sums, and the call
can measure y.
"""

import dataclasses

import jax

from jax_cudnn_bn._ops.layer import Layer
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True)
class Identity(Layer):
    noun = ""
    is_channels_last = True

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        return x
