"""The activations that the kernels know. Each has a functor of its name in `cc/`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import numpy as np

from jax_cudnn_bn._ops import expressions
from jax_cudnn_bn._ops.expressions import Expression

Function = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Activation:
    """An elementwise function. The formula's slope and `fuse`'s pattern derive from `function`.

    Attributes:
      function: takes z, and then the parameter if there is one.
      parameter: in `KNOWN`, the default.
      is_monotone: given the parameter, whether a larger z never gives a smaller result.
      is_open: where the slope is 1, if everywhere else it is the parameter, or 0 without one.
      slope: the derivative, if the one that JAX derives loses digits.
    """

    name: str
    function: Function = field(compare=False, repr=False)
    parameter: float | None = None
    is_monotone: Callable[[Any], bool] = field(default=lambda _: False, compare=False, repr=False)
    is_open: Function | None = field(default=None, compare=False, repr=False)
    slope: Function | None = field(default=None, compare=False, repr=False)

    def __call__(self, z: jax.Array) -> jax.Array:
        return self.function(z) if self.parameter is None else self.function(z, self.parameter)

    @property
    def only_selects(self) -> bool:
        """Whether it clips z, from below at 0, so that its result tells its slope as z does."""
        return self.is_open is not None and self.parameter is None

    @property
    def keeps_order(self) -> bool:
        return self.is_monotone(self.parameter)


def _gelu_slope(z: jax.Array) -> jax.Array:
    """In terms of sigmoids, because `1 - tanh**2` cancels, and z's powers magnify what is left."""
    gain, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    logit = gain * z * (1 + cubic * z * z)
    return jax.nn.sigmoid(logit) * (1 + jax.nn.sigmoid(-logit) * gain * z * (1 + 3 * cubic * z * z))


KNOWN = (
    Activation("relu", jax.nn.relu, is_monotone=lambda _: True, is_open=lambda z: z > 0),
    Activation(
        "relu6", jax.nn.relu6, is_monotone=lambda _: True, is_open=lambda z: (z > 0) & (z < 6)
    ),
    Activation(
        "leaky_relu", jax.nn.leaky_relu, 0.01, lambda slope: slope > 0, is_open=lambda z: z >= 0
    ),
    Activation("silu", jax.nn.silu),
    Activation("elu", jax.nn.elu, 1.0, is_monotone=lambda alpha: alpha > 0),
    Activation("hard_swish", jax.nn.hard_swish),
    Activation("gelu", jax.nn.gelu, slope=_gelu_slope),
    Activation("exact_gelu", functools.partial(jax.nn.gelu, approximate=False)),
    Activation("mish", jax.nn.mish),
)
BY_NAME = {activation.name: activation for activation in KNOWN}
BY_NAME |= {"swish": BY_NAME["silu"], "hard_silu": BY_NAME["hard_swish"]}

# As users give one: by name, or as any elementwise function.
ActivationLike = str | Function | None


def of_function(function: Function) -> Activation | None:
    """The known activation that a function computes, if any."""
    try:
        expression = expressions.of_function(function, np.float32)
    except Exception:  # It may need x's own shape, and is then applied after the norm.
        return None
    return recognise(expression, np.float32)


def recognise(expression: Expression, dtype: Any) -> Activation | None:
    """The known activation that has this value and derivative. A name would prove nothing."""
    # Their own constants are given to the precision of float32.
    dtype = np.dtype(np.float32 if dtype == np.float64 else dtype)
    for known in KNOWN:
        given = dict.fromkeys([*expressions.constants_in(expression), 1.0])
        for parameter in [None] if known.parameter is None else [*filter(math.isfinite, given)]:
            candidate = dataclasses.replace(known, parameter=parameter)
            if expressions.same(_expression_of(candidate, dtype), expression, dtype):
                return candidate
    return None


@functools.lru_cache(maxsize=1024)
def _expression_of(activation: Activation, dtype: np.dtype) -> Expression:
    return expressions.of_function(lambda z: activation(z), dtype)
