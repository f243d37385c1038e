"""A per-channel offset of x, such as the bias of the layer before a training norm.

It moves the mean and nothing else. Only where replicas share their statistics, and may each have
an offset of their own, does it remain an operand.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import SUMS, Arrays, only, without
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives import placement, stages
from jax_cudnn_bn._running import collectives


def outside(run: Callable[[Arrays, Call], Arrays], arrays: Arrays, call: Call) -> Arrays:
    """The results of a training norm, for an offset that all replicas share."""
    offset = placement.like(arrays["offset"], arrays["bias"])
    # Zero, unless the offset is not finite and so spoils its channel.
    spoilt = lax.stop_gradient(offset - offset)
    results = run(without(arrays, "offset") | {"bias": arrays["bias"] + spoilt}, call)
    return results | {"mean": results["mean"] + offset, "var": results["var"] + spoilt}


def own_moments(arrays: Arrays, call: Call) -> Arrays:
    """Those of this replica alone. XLA merges the call with the one that forward makes."""
    local = call.bare(arrays["x"].dtype).local()
    if call.settings.implementation == "cudnn":
        local = local.with_settings(implementation="xla")
    given = only(arrays, "x", *local.parameters)
    return only(stages.bind("moments", local, given), "mean", "count")


def gradient(arrays: Arrays, own: Arrays, call: Call) -> jax.Array:
    """The sum of this replica's dx, from per-channel values alone."""
    scaled = jnp.stack([arrays[name] * arrays["scale"] for name in SUMS])
    dscale, dbias = jnp.unstack(collectives.replica_sum(scaled, call.norm.replicas))
    rstd = norm.inverse_deviation(Problem.of(call, arrays), arrays["var"])
    gap = (own["mean"] + arrays["offset"] - arrays["mean"]) * rstd
    return rstd * (scaled[1] - own["count"] / arrays["count"] * (dbias + gap * dscale))
