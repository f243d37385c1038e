"""A per-channel offset of x, such as the bias of the layer before a training norm.

It moves the mean and nothing else. Only where replicas or channels share their statistics, and may
each have an offset of their own, does it remain an operand.
"""

from collections.abc import Callable

import jax
from jax import lax

from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import Arrays, only, without
from jax_cudnn_bn._primitives import placement, stages
from jax_cudnn_bn._running import steps


def outside(run: Callable[[Arrays, Call], Arrays], arrays: Arrays, call: Call) -> Arrays:
    """The results of a training norm, for an offset that all replicas share."""
    offset = placement.like(arrays["offset"], arrays["bias"])
    # Zero, unless the offset is not finite and so spoils its channel.
    spoilt = lax.stop_gradient(offset - offset)
    results = run(without(arrays, "offset") | {"bias": arrays["bias"] + spoilt}, call)
    return results | {"mean": results["mean"] + offset, "var": results["var"] + spoilt}


def own_moments(arrays: Arrays, call: Call) -> Arrays:
    """The mean of x + offset in each channel of this replica alone, and the count."""
    if call.saved.has_own_mean:
        return {"mean": arrays["own_mean"], "count": own_count(arrays, call)}
    local = call.bare(arrays["x"].dtype).local()
    if call.settings.implementation == "cudnn":
        local = local.with_settings(implementation="xla")
    # XLA merges the call with the one that forward makes.
    own = stages.bind("moments", local, only(arrays, "x", *local.parameters))
    return {"mean": own["mean"] + arrays["offset"], "count": own["count"]}


def own_count(arrays: Arrays, call: Call) -> jax.Array:
    """That of one among merged channels, which have an offset only without replicas."""
    return arrays["count"] / call.norm.merged_channels


def gradient(arrays: Arrays, own: Arrays, call: Call) -> jax.Array:
    """The sum of this replica's dx in each channel, from per-channel values alone."""
    totals = steps.scaled_totals(arrays, call.norm.replicas, call.norm.merged_channels)
    rstd = norm.inverse_deviation(call, arrays["var"])
    through_stats = totals["dbias"] + (own["mean"] - arrays["mean"]) * rstd * totals["dscale"]
    share = own["count"] / arrays["count"]
    return rstd * (arrays["dbias"] * arrays["scale"] - share * through_stats)
