"""A norm with frozen statistics, in ordinary JAX."""

import jax

from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem, in_precision_of

# `fuse` sets it while it traces, so as to see such norms whole. It is part of jit's cache key.
keeps_primitive = jax.make_user_context(False)


def formula(arrays: Arrays, call: Call) -> Arrays:
    with in_precision_of():
        y = norm.run("normalise", Problem.of(call, arrays), arrays)["y"]
    dtypes = {"y": call.norm.dtype, "copy": call.norm.copy_dtype}
    return {name: y.astype(dtype) for name, dtype in dtypes.items() if dtype is not None}
