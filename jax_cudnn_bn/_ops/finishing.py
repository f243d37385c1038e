"""A layer that can apply a bias or a frozen norm, and an activation, as it stores."""

import dataclasses
from typing import Any, Self

import jax

from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.layer import Layer
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finishing(Layer):
    """If it `finishes`, a result y becomes `activation(gain (y - centre) + shift)`.

    Those vectors are float32, and are never rounded into the weights.

    Attributes:
      is_centred: whether it has a centre, as it does if the finish is a norm and not just a bias.
    """

    finishes: bool = False
    activation: Activation | None = None
    is_centred: bool = False

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*("gain", "shift") * self.finishes, *["centre"] * self.is_centred)

    @property
    def keeps_result(self) -> bool:
        return self.activation is not None

    def without_last_norm(self, dtype: Any) -> tuple[Self, Activation | None] | None:
        bare = dataclasses.replace(self, finishes=False, activation=None, is_centred=False)
        return (bare, self.activation) if self.is_centred else None

    def _finished(self, problem: Problem, y: jax.Array, arrays: Arrays) -> jax.Array:
        if not self.finishes:
            return y
        z = y.astype(problem.stats_dtype)
        z = z - problem.spread(arrays["centre"]) if self.is_centred else z
        z = (z * problem.spread(arrays["gain"]) + problem.spread(arrays["shift"])).astype(y.dtype)
        return self.activation(z) if self.activation else z
