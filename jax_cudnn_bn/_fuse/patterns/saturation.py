"""Before a maximum that stays outside the call, a ReLU6 that has rounded to 6 passes no gradient.

The kernels take the slope before rounding. Such an element would tie with all that are saturated,
and get a share of a gradient that neither the original nor exact arithmetic has.
"""

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_cudnn_bn._fuse import views
from jax_cudnn_bn._fuse.graph import Graph
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import Arrays, only

_MAXIMA = ("reduce_max", "reduce_window_max")


def close(context: Context, unit: Unit) -> None:
    has_own_slope = "relu6" in unit.absorbed and not (unit.problem.layer or unit.is_carried)
    if not (
        has_own_slope and unit.norm.dtype in cuda.HALF and _meets_maximum(context.graph, unit.y)
    ):
        return
    run = unit.run

    def closed(arrays: Arrays, call: Call) -> Arrays:
        results = run(arrays, call)
        outputs = only(results, "y", "copy").items()
        return results | {name: jnp.where(y == 6, lax.stop_gradient(y), y) for name, y in outputs}

    unit.run = closed


def _meets_maximum(graph: Graph, value: Var) -> bool:
    return any(
        node.name in _MAXIMA
        or ((views.is_view(node) or node.name == "pad") and _meets_maximum(graph, node.result))
        for node in graph.readers(value)
    )
