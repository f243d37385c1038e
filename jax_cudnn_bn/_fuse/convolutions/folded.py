"""A layer and the frozen norm after it, computed as one.

Folding would sum the gradients of the scale and variance from that of the weights. Those terms can
all but cancel, so it stays folded only where they are more precise than the layer's operands.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse.patterns import max_pool
from jax_cudnn_bn._fuse.unit import Run
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import Arrays, without
from jax_cudnn_bn._ops.pool import Windows
from jax_cudnn_bn._ops.problem import Problem, in_precision_of

VECTORS = ("scale", "bias", "mean", "var")
# What another call may have made from those and the weights. It serves while none of them moves.
READY = ("folded", "shift")


@dataclasses.dataclass(frozen=True, eq=False)
class Folded:
    """`product` gets x and the unrounded weights, so that they are rounded only once.

    `path` leads from its result to the norm, and `windows` are those of a max pool after that.
    """

    problem: Problem
    product: Callable[[jax.Array, jax.Array], jax.Array]
    path: Path
    weight_axis: int
    windows: Windows | None
    wants_epilogue: bool

    def scaling_weights(self, arrays: Arrays, call: Call) -> Arrays:
        gain, is_ready = gain_of(self.problem, arrays), "folded" in arrays
        z = self._layer(arrays["x"], arrays["folded"] if is_ready else self._scaled(arrays, gain))
        z = max_pool.extremes(self.windows, z, None) if self.windows else z
        # XLA hands a sum to cuDNN's own epilogue, but not a difference.
        if self.wants_epilogue:
            z += self._spread(arrays["shift"] if is_ready else shift_of(arrays, gain), z)
        else:
            z -= self._spread(arrays["mean"] * gain - arrays["bias"], z)
        return _finished(z, arrays, call)

    def scaling_result(self, arrays: Arrays, call: Call) -> Arrays:
        """The gain's gradient then comes from the layer's result, which has to be kept."""
        gain, z = gain_of(self.problem, arrays), self._layer(arrays["x"], arrays["weights"])
        if self.windows:
            direction = self.problem.spread(jnp.sign(lax.stop_gradient(gain)))
            z = max_pool.extremes(self.windows, z, direction.astype(z.dtype))

        # The mean's gradient goes by the bias's, which spares it a sum over z of its own.
        centre = lax.stop_gradient(arrays["mean"])
        bias, y = arrays["bias"] - (arrays["mean"] - centre) * gain, z.astype(gain.dtype)
        y = (y - self._spread(centre, y)) * self._spread(gain, y) + self._spread(bias, y)
        return _finished(y.astype(z.dtype), arrays, call)

    def _scaled(self, arrays: Arrays, gain: jax.Array) -> jax.Array:
        others = [axis for axis in range(arrays["weights"].ndim) if axis != self.weight_axis]
        return arrays["weights"] * lax.expand_dims(gain, others)

    def _layer(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        return self.path.follow(self.product(x, weights))

    def _spread(self, vector: jax.Array, z: jax.Array) -> jax.Array:
        """Rounded after it is repeated, so that its gradient is summed before it is rounded."""
        sharding, axes = jax.typeof(z).sharding, self.problem.stats_axes
        placed = sharding if sharding.mesh.explicit_axes else None
        return lax.broadcast_in_dim(vector, z.shape, axes, out_sharding=placed).astype(z.dtype)


def gain_of(problem: Problem, arrays: Arrays) -> jax.Array:
    return arrays["scale"] * norm.inverse_deviation(problem, arrays["var"])


def shift_of(arrays: Arrays, gain: jax.Array) -> jax.Array:
    return arrays["bias"] - arrays["mean"] * gain


def _finished(z: jax.Array, arrays: Arrays, call: Call) -> Arrays:
    z = z + arrays["residual"] if "residual" in arrays else z
    if function := call.norm.activation:
        z = _selected(function, z) if function.only_selects else function(z)
    return {"y": z, "copy": z}


def rounding_weights(layer: Any, side: int, x: jax.Array, weights: jax.Array) -> jax.Array:
    weights = _compat.varying_like(weights.astype(x.dtype), x)
    return layer(x, weights) if side else layer(weights, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 3))
def either(usual: Run, careful: Run, arrays: Arrays, call: Call) -> Arrays:
    """Runs `careful` in place of `usual` if the scale or the variance is differentiated."""
    return usual(arrays, call)


@functools.partial(either.defjvp, symbolic_zeros=True)
def _either_jvp(usual: Run, careful: Run, call: Call, operands: Any, tangents: Any) -> Any:
    (arrays,), (given,) = operands, tangents
    moving = {name: t for name, t in given.items() if not isinstance(t, SymbolicZero)}
    if not moving.keys().isdisjoint(READY):
        arrays, moving = without(arrays, *READY), without(moving, *READY)
    moved = {name: arrays[name] for name in moving}
    run = careful if "scale" in moving or "var" in moving else usual
    with in_precision_of(*(array.dtype for array in arrays.values())):
        return jax.jvp(lambda moved: run(arrays | moved, call), (moved,), (moving,))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _selected(function: Activation, z: jax.Array) -> jax.Array:
    """Its slope comes from its result. z then has one use, and cuDNN never writes it."""
    return function(z)


@_selected.defjvp
def _selected_jvp(function: Activation, z: tuple, dz: tuple) -> tuple[jax.Array, jax.Array]:
    assert function.is_open
    y = _selected(function, *z)
    # Without the barrier, XLA would simplify the comparison to one of z.
    return y, jnp.where(function.is_open(lax.optimization_barrier(y)), dz[0], 0)
