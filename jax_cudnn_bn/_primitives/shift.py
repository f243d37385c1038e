"""A per-channel shift of x, such as the bias of the layer before a training norm.

It moves the mean and nothing else. Only where replicas share their statistics, and may each have
a shift of their own, does it remain an operand.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._backends import xla
from jax_cudnn_bn._primitives import norm, placement
from jax_cudnn_bn._primitives.norm import Operation
from jax_cudnn_bn._running import collectives
from jax_cudnn_bn._spec.call import Call
from jax_cudnn_bn._spec.operands import SUMS, Arrays, only
from jax_cudnn_bn._spec.problem import Problem


def outside(operation: Operation, arrays: Arrays, call: Call, shift: jax.Array) -> Arrays:
    """The results for x plus a shift that all replicas share."""
    shift = placement.like(shift, arrays["bias"])
    # Zero, unless the shift is not finite and so spoils its channel.
    spoilt = lax.stop_gradient(shift - shift)
    results = operation(arrays | {"bias": arrays["bias"] + spoilt}, call)
    return results | {"mean": results["mean"] + shift, "var": results["var"] + spoilt}


def own_moments(arrays: Arrays, call: Call) -> Arrays:
    """Those of this replica alone. XLA merges the call with the one that forward makes."""
    local = call.bare(arrays["x"].dtype).local()
    if call.settings.implementation == "cudnn":
        local = local.with_settings(implementation="xla")
    operation = norm.linear_moments if "weights" in arrays else norm.moments
    return only(operation(only(arrays, "x", "weights"), local), "mean", "count")


def gradient(arrays: Arrays, own: Arrays, call: Call) -> jax.Array:
    """The sum of this replica's dx, from per-channel values alone."""
    scaled = jnp.stack([arrays[name] * arrays["scale"] for name in SUMS])
    dscale, dbias = jnp.unstack(collectives.replica_sum(scaled, call.norm.replicas))
    rstd = xla.inverse_deviation(Problem.of(call, arrays), arrays["var"])
    offset = (own["mean"] + arrays["shift"] - arrays["mean"]) * rstd
    return rstd * (scaled[1] - own["count"] / arrays["count"] * (dbias + offset * dscale))
