"""What all families of this project's own kernels share: their load side and their attributes."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn._kernels import cards
from jax_cudnn_bn._kernels.family import Family, Target
from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.operands import Arrays, without
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn.config import Settings

LANES = 8
HALF = (jnp.float16, jnp.bfloat16)

# The buffers that a call may lack, with the handlers' names for them.
_OPTIONAL = {"dcopy": "second_dy", "dresidual": "dz"} | {
    name: name
    for name in ("mask", "branch", "copy", "gate", "residual", "offset", "direct", "scaled")
}


class CudaFamily(Family):
    backend = "cuda"

    def exclusion(self, stage: Stage, problem: Problem) -> str | None:
        """Without its layers, the norm can go to the backend that was named."""
        return other_choice(problem.settings) if problem.layers else None

    def absence(self, target: Target) -> str | None:
        return cards.absence(target)

    def takes_mixed_types(self, problem: Problem) -> bool:
        """float32 beside a half-precision x, in whole packets."""
        norm, dims = problem.norm, problem.dims
        others = {norm.dtype, norm.residual_dtype, norm.copy_dtype} - {None, problem.dtype}
        return (
            others == {np.dtype(np.float32)}
            and problem.dtype in HALF
            and problem.mask_shape is None
            and (dims.channels if dims.inner == 1 else dims.inner) % LANES == 0
        )


def other_choice(settings: Settings) -> str | None:
    """How the settings ask for another backend, if they do."""
    name = settings.implementation
    if name == "auto":
        return None if settings.mode == "auto" else "a named mode puts the norm on cuDNN"
    return None if name == "cuda" else f"implementation is {name!r}"


def has_whole_rows(problem: Problem) -> bool:
    """Whether the channels come last, in a multiple of 8."""
    return problem.dims.inner == 1 and problem.dims.channels % LANES == 0


def obstacle_to_multiplying(dtype: np.dtype, precision: lax.Precision) -> str | None:
    """The tensor cores multiply half precision exactly, and add in float32."""
    if dtype not in (*HALF, jnp.float32):
        return f"the kernels take float16, bfloat16 and float32, not {dtype}"
    if dtype == jnp.float32 and precision == lax.Precision.HIGHEST:
        return "the kernels multiply float32 as TF32, which its precision forbids"
    return None


def with_branch_words(problem: Problem, arrays: Arrays) -> Arrays:
    """Adds each row's factor as bits. Those of minus zero stand for a row that is not kept."""
    if problem.branch_shape is None:
        return arrays
    dropped = np.uint32(1 << 31)
    bits = lax.bitcast_convert_type(arrays["factor"], np.uint32)
    words = jnp.where(arrays["keep"], jnp.where(bits == dropped, np.uint32(0), bits), dropped)
    return arrays | {"branch": jnp.broadcast_to(words, problem.positions_shape)}


def with_one_cotangent(arrays: Arrays) -> Arrays:
    if "dcopy" not in arrays:
        return arrays
    dtype = max(arrays["dy"].dtype, arrays["dcopy"].dtype, key=lambda dtype: dtype.itemsize)
    total = arrays["dy"].astype(dtype) + arrays["dcopy"].astype(dtype)
    return without(arrays, "dcopy") | {"dy": total}


def outputs(problem: Problem, has_gate: bool) -> tuple[str, ...]:
    """A copy in y's own type needs no buffer."""
    is_narrowed = problem.norm.dtype != problem.dtype and problem.norm.copy_dtype == problem.dtype
    return ("y",) + ("copy",) * is_narrowed + ("gate",) * has_gate


def types_of(problem: Problem, names: Iterable[str]) -> dict[str, Any]:
    return {name: operands.type_of(name, problem) for name in names}


def attributes(
    problem: Problem, buffers: Iterable[str] = (), activation: Activation | None = None
) -> dict[str, Any]:
    activation = activation or problem.norm.activation
    return {
        "epsilon": np.float32(problem.norm.epsilon),
        "activation": activation.name if activation else "none",
        "parameter": np.float32((activation and activation.parameter) or 0),
        "optional": " ".join(_OPTIONAL[name] for name in buffers if name in _OPTIONAL),
    }
