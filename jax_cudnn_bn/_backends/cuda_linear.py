"""The kernels for a linear layer with its norm. `cc/ffi/linear_handlers.h` lists the buffers.

They run the four split passes, on channels-last data. Between the last two travel `products`, and
`direct`: the part of dx that does not go through the statistics.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._backends import cuda, xla
from jax_cudnn_bn._backends.custom_call import custom_call
from jax_cudnn_bn._spec import operands
from jax_cudnn_bn._spec.call import Pass
from jax_cudnn_bn._spec.operands import STATS, SUMS, Arrays, only
from jax_cudnn_bn._spec.problem import Problem

PRIVATE = ("products", "direct")

# What fits the shared memory of every supported card: at all, and with all channels in one block.
MOST_INPUTS = 256
_MOST_FOR_ONE_BLOCK = {"inputs": 64, "channels": 256, "elements": 160 * 256}
# Each block leaves partial sums in the workspace. A smaller one would only mean fewer blocks.
_BLOCKS = 320
_MOST_WORKSPACE_BYTES = 20 << 20


def refusal(problem: Problem) -> str | None:
    inputs, channels = _widths(problem)
    if problem.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the linear kernels take float16 and bfloat16, not {problem.dtype}"
    if not all(isinstance(width, int) and width % 8 == 0 for width in (inputs, channels)):
        return f"its widths, {inputs} and {channels}, are not multiples of 8"
    if inputs > MOST_INPUTS:
        return f"it has more than {MOST_INPUTS} inputs"
    if problem.mask_shape is not None:
        return "the linear kernels take no mask"
    # The products round the cotangent to x's type, which must have its range.
    if problem.has_mixed_types and problem.dtype != jnp.bfloat16:
        return "beside float16, the linear kernels take no other type"
    if problem.has_mixed_types and not cuda.takes_mixed_types(problem):
        return "beside bfloat16, the linear kernels take only float32"
    return None


def workspace_bytes(pass_: Pass, problem: Problem) -> int:
    inputs, channels = _widths(problem)
    if pass_ == "input_gradient":
        return 4 * inputs * (inputs + 1)
    part = {"moments": 16 * channels, "gradient_sums": 4 * _product_count(problem)}.get(pass_, 0)
    return max(part, min(_BLOCKS * part, _MOST_WORKSPACE_BYTES))


def fits_one_block(problem: Problem, planes: int, repeats_product: bool) -> bool:
    """Whether the pass over dy can also multiply by the transposed weights.

    It then holds them once or twice, and 32 rows of each tensor that it reads. `planes` counts
    those, and the float32 ones twice.
    """
    inputs, channels = _widths(problem)
    rows = -(-inputs // 32) * 32 * (1 + repeats_product) + 32 * planes
    sizes = {"inputs": inputs, "channels": channels, "elements": rows * -(-channels // 32) * 32}
    return all(sizes[name] <= most for name, most in _MOST_FOR_ONE_BLOCK.items())


def run(pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    if pass_ == "moments":
        return _call(pass_, problem, only(arrays, "x", "weights"), STATS)
    if pass_ == "input_gradient":
        given = only(arrays, "x", "weights", "direct", "scale", *STATS, *SUMS, "products")
        return _call(pass_, problem, given, ("dx", "dweights"), aliases={2: 0})
    arrays = cuda.with_branch_words(problem, arrays)
    primals = "x", "weights", "branch", "scale", "bias", "mean", "var"
    if pass_ == "gradient_sums":
        return _gradient_sums(problem, arrays, primals)
    names = ("y",) + ("copy",) * cuda.has_narrow_copy(problem)
    names += ("gate",) * (problem.saved.gate_axis is not None)
    return _call(pass_, problem, only(arrays, *primals, "residual"), names)


def _gradient_sums(problem: Problem, arrays: Arrays, primals: tuple[str, ...]) -> Arrays:
    norm = problem.norm
    if "residual" in arrays:
        arrays = cuda.with_one_cotangent(arrays)
    changes_dy = norm.activation is not None or "dcopy" in arrays
    stores_dz = norm.has_residual and changes_dy
    # The gain can be folded into the weights, if their type has the range for it.
    is_stored = (stores_dz or not changes_dy) and not problem.has_mixed_types
    folds_gain = is_stored and problem.branch_shape is None and problem.dtype == jnp.bfloat16
    planes = sum(a.dtype.itemsize // 2 for a in only(arrays, "dy", "dcopy", "residual").values())
    fits = fits_one_block(problem, planes, norm.activation is not None and "gate" not in arrays)
    extra = ("direct",) if fits else () if folds_gain else ("scaled",)

    given = only(arrays, *primals, "dy", "dcopy", "gate", "residual")
    names = ("dresidual",) * stores_dz + extra + (*SUMS, "products")
    results = _call("gradient_sums", problem, given, names)
    dz, weights = results.get("dresidual", arrays["dy"]), arrays["weights"]
    if "scaled" in results:
        results["direct"] = _times_transposed(results.pop("scaled"), weights)
    elif "direct" not in results:
        gain = arrays["scale"] * xla.inverse_deviation(problem, arrays["var"])
        results["direct"] = _times_transposed(
            dz, (weights.astype(gain.dtype) * gain[None]).astype(dz.dtype)
        )
    return results | {"dresidual": dz} if norm.has_residual else results


def _times_transposed(rows: jax.Array, weights: jax.Array) -> jax.Array:
    return jax.lax.dot_general(rows, weights, (((rows.ndim - 1,), (1,)), ((), ())))


def _widths(problem: Problem) -> tuple[Any, Any]:
    return problem.inputs, problem.stats_shape[0]


def _product_count(problem: Problem) -> int:
    inputs, channels = _widths(problem)
    return (channels + inputs + 2) * inputs + 2 * channels


def _type_of(name: str, problem: Problem) -> jax.ShapeDtypeStruct:
    if name == "products":
        return jax.ShapeDtypeStruct((_product_count(problem),), np.float32)
    if name == "scaled":
        return jax.ShapeDtypeStruct(problem.shape, problem.dtype)
    return operands.type_of("dx" if name == "direct" else name, problem)


def _kernel_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    is_flat = name in ("gate", "branch") or len(shape) == 1
    return (math.prod(shape),) if is_flat else (math.prod(shape[:-1]), shape[-1])


def _call(
    pass_: Pass,
    problem: Problem,
    given: Arrays,
    names: tuple[str, ...],
    aliases: dict[int, int] | None = None,
) -> Arrays:
    types = {name: _type_of(name, problem) for name in names}
    buffers = [jax.ShapeDtypeStruct(_kernel_shape(n, t.shape), t.dtype) for n, t in types.items()]
    if scratch := workspace_bytes(pass_, problem):
        buffers.append(jax.ShapeDtypeStruct((scratch,), np.uint8))
    results = custom_call(
        f"cuda_linear_{pass_}_v1",
        (array.reshape(_kernel_shape(name, array.shape)) for name, array in given.items()),
        buffers,
        aliases,
        **cuda.attributes(problem, (*given, *names)),
    )
    return {name: a.reshape(types[name].shape) for name, a in zip(names, results, strict=False)}
