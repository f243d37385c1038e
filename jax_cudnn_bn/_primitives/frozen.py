"""A norm with frozen statistics in ordinary JAX: as its formula, or folded into its layer."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._backends import xla
from jax_cudnn_bn._primitives import pooling
from jax_cudnn_bn._routing import fold_rule, route
from jax_cudnn_bn._spec.activations import Activation
from jax_cudnn_bn._spec.call import Call
from jax_cudnn_bn._spec.operands import Arrays, without
from jax_cudnn_bn._spec.problem import Problem
from jax_cudnn_bn._spec.windows import Windows

# `fuse` sets it while it traces, so as to see such norms whole. It is part of jit's cache key.
keeps_primitive = jax.make_user_context(False)


def is_left_to_xla(problem: Problem) -> bool:
    return problem.norm.frozen and not route.may_take_a_kernel(problem)


def formula(arrays: Arrays, call: Call) -> Arrays:
    y = xla.run("normalise", Problem.of(call, arrays), arrays)["y"]
    dtypes = {"y": call.norm.dtype, "copy": call.norm.copy_dtype}
    return {name: y.astype(dtype) for name, dtype in dtypes.items() if dtype is not None}


@dataclasses.dataclass(frozen=True)
class Folded:
    """A layer, its norm and what follows, as `activation(layer(x, weights * gain) + shift)`.

    Attributes:
      problem: the norm's.
      layer: takes x and the weights, in x's type.
      weight_axis: the axis of the weights that makes the channels.
      windows: those of a max pool that follows.
    """

    problem: Problem
    layer: Callable[[jax.Array, jax.Array], jax.Array]
    weight_axis: int
    windows: Windows | None

    def __call__(self, arrays: Arrays) -> jax.Array:
        """The weights come unrounded, so that folding rounds them no more than the model does."""
        if self.problem.dtype == jnp.float16:
            return _where_in_range(self, arrays)
        return self.folded(arrays)

    def parameters(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        gain = arrays["scale"] * xla.inverse_deviation(self.problem, arrays["var"])
        weights = arrays["weights"]
        others = [axis for axis in range(weights.ndim) if axis != self.weight_axis]
        return weights * lax.expand_dims(gain, others), arrays["bias"] - arrays["mean"] * gain

    def folded(self, arrays: Arrays) -> jax.Array:
        weights, shift = self.parameters(arrays)
        z = self.layer(arrays["x"], weights.astype(self.problem.dtype))
        activation = self.problem.norm.activation
        if self.windows:  # The scale's sign is in z already.
            z = pooling.max_pool(self.windows, z)
        elif not fold_rule.wants_epilogue(z.size, z.dtype, activation.name if activation else None):
            z = lax.optimization_barrier(z)
        # Rounded after it is repeated, so that its gradient is summed before it is rounded.
        sharding = jax.typeof(z).sharding
        placed = {"out_sharding": sharding if sharding.mesh.explicit_axes else None}
        z += lax.broadcast_in_dim(shift, z.shape, self.problem.stats_axes, **placed).astype(z.dtype)
        z = z + arrays["residual"] if "residual" in arrays else z
        if activation is None:
            return z
        return _selected(activation, z) if activation.only_selects else activation(z)

    def apart(self, arrays: Arrays) -> jax.Array:
        z = self.layer(arrays["x"], arrays["weights"].astype(self.problem.dtype))
        y = formula(without(arrays, "weights") | {"x": z}, self.problem.call)["y"]
        return pooling.max_pool(self.windows, y) if self.windows else y


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _selected(activation: Activation, z: jax.Array) -> jax.Array:
    """Its slope comes from its result. z then has one use, and cuDNN never writes it."""
    return activation(z)


@_selected.defjvp
def _selected_jvp(activation: Activation, z: tuple, dz: tuple) -> tuple[jax.Array, jax.Array]:
    assert activation.is_open
    y = _selected(activation, *z)
    # Without the barrier, XLA would simplify the comparison to one of z.
    return y, jnp.where(activation.is_open(lax.optimization_barrier(y)), dz[0], 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _where_in_range(unit: Folded, arrays: Arrays) -> jax.Array:
    """Folded values can overflow float16, or fall among its subnormal numbers."""
    weights, shift = unit.parameters(arrays)
    limits, others = (
        jnp.finfo(jnp.float16),
        [a for a in range(weights.ndim) if a != unit.weight_axis],
    )
    largest, power = jnp.abs(weights).max(others), jnp.square(weights).mean(others)
    is_normal = (largest == 0) | (power >= float(limits.smallest_normal) ** 2)
    fits = is_normal & (jnp.maximum(largest, jnp.abs(shift)) <= float(limits.max) / 2)
    return lax.cond(fits.all(), unit.folded, unit.apart, arrays)


@_where_in_range.defjvp
def _where_in_range_jvp(
    unit: Folded, arrays: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    """So can their gradients, and nothing tells that beforehand."""
    return jax.jvp(unit.apart, arrays, tangents)
