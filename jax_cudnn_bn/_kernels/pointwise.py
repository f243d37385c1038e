"""Our kernels for a pointwise layer with its norm. `cc/ffi/linear_handlers.h` lists the buffers.

They run the four split stages, on channels-last data. Between the last two travel `products`, and
`direct`: the part of dx that does not go through the statistics. A frozen norm needs no last stage.
`benchmarks/layers.py` measures where they pay.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.custom_call import call_by_name
from jax_cudnn_bn._kernels.family import SPLIT_STAGES, Site
from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.operands import STATS, SUMS, Arrays, only
from jax_cudnn_bn._ops.pointwise import INPUT_NORM, Pointwise
from jax_cudnn_bn._ops.problem import Problem

# What fits the shared memory of every supported card: at all, and with all channels in one block.
MOST_ROW_BYTES = 512
_MOST_FOR_ONE_BLOCK = {"inputs": 64, "channels": 256, "elements": 160 * 256}
# Each block leaves partial sums in the workspace. A smaller one would only mean fewer blocks.
_BLOCKS = 320
_MOST_WORKSPACE_BYTES = 20 << 20

# With more inputs, the kernels' repeated products cost more than the trips that they save.
_MOST_PAYING_INPUTS = 128
# Without a gradient they save two trips of the result, whatever the widths.
_LEAST_INFERRED_ELEMENTS = 1 << 22
_INPUT_ACTIVATIONS = ("relu", "relu6")
# In training four passes apply the norm before the layer, and two of them to at least this many.
_LEAST_LOADED_INPUTS = 64
# A product that widens this much takes no longer to repeat than its result takes to write.
_LEAST_REPEATED_WIDENING = 4
_LEAST_REPEATED_BYTES = 24 << 20


class PointwiseKernels(cuda.CudaFamily):
    source = Pointwise
    stages = SPLIT_STAGES
    private = ("products", "direct")

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        inputs, channels = _widths(problem)
        if problem.settings.kernel_layout == "NCHW":
            return "the linear kernels run channels last, and kernel_layout is 'NCHW'"
        if reason := cuda.obstacle_to_multiplying(problem.dtype, _layer(problem).precision):
            return reason
        if not all(isinstance(n, int) and n % cuda.LANES == 0 for n in (inputs, channels)):
            return f"its widths, {inputs} and {channels}, are not multiples of 8"
        if inputs > (most := MOST_ROW_BYTES // problem.dtype.itemsize):
            return f"it has more than {most} inputs"
        if (first := _layer(problem).input_activation) and first.name not in _INPUT_ACTIVATIONS:
            return f"the linear kernels do not apply {first.name} as they load"
        if problem.mask_shape is not None:
            return "the linear kernels take no mask"
        # The products round the cotangent to x's type, which must have its range.
        if problem.has_mixed_types and problem.dtype != jnp.bfloat16:
            return f"beside {problem.dtype}, the linear kernels take no other type"
        if problem.has_mixed_types and not self.takes_mixed_types(problem):
            return "beside bfloat16, the linear kernels take only float32"
        return None

    def objection(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        """They save trips of the result through memory, for more of the input, and launches.

        Where one block cannot hold all channels, backward saves fewer, and needs one more launch.
        """
        (inputs, channels), rows = _widths(problem), problem.rows
        if problem.settings.fuse == "always":
            return None
        is_inference = problem.norm.frozen and stage == "normalise" and not problem.saved.is_wanted
        # Every 128 channels repeat the norm on the load side.
        if inputs > _MOST_PAYING_INPUTS and (_layer(problem).loads_norm or not is_inference):
            return f"the linear kernels are slower with more than {_MOST_PAYING_INPUTS} inputs"
        if _layer(problem).loads_norm and not problem.norm.frozen and inputs < _LEAST_LOADED_INPUTS:
            return f"with {inputs} inputs, that would cost more time than its memory is worth"
        is_one = _fits_one_block(problem, planes=1, repeats_product=True)
        saved, least = (channels - inputs, 2**22) if is_one else (channels - 2 * inputs, 2**24)
        saved, least = (channels, _LEAST_INFERRED_ELEMENTS) if is_inference else (saved, least)
        if saved <= 0:
            return f"it takes {inputs} channels to {channels}, which widens too little to pay"
        if isinstance(rows, int) and rows * saved < least:
            return f"it has {rows} rows, which at these widths are too few to pay"
        if problem.surroundings.reader == "sum":
            return "only a sum reads y, which XLA then never writes"
        return None

    def stand_in(self, problem: Problem) -> Problem:
        """Backward repeats a cheap product, so that its large result is not kept."""
        (inputs, channels), rows, source = _widths(problem), problem.rows, problem.source
        assert source
        repeats = (
            not problem.norm.frozen
            and problem.surroundings.reader != "sum"
            and channels >= _LEAST_REPEATED_WIDENING * inputs
            and (
                not isinstance(rows, int)
                or problem.dtype.itemsize * rows * channels >= _LEAST_REPEATED_BYTES
            )
        )
        return problem.replace(source=dataclasses.replace(source, is_repeated=repeats))

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        inputs, channels = _widths(problem)
        if stage == "input_gradient":
            return 4 * inputs * (inputs + 1)
        part = {"moments": 16 * channels, "gradient_sums": 4 * _products(problem).size}.get(
            stage, 0
        )
        return max(part, min(_BLOCKS * part, _MOST_WORKSPACE_BYTES))

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        arrays = arrays | {"weights": arrays["weights"].astype(problem.dtype)}
        inputs = "x", "weights", *INPUT_NORM
        if stage == "moments":
            return self._call(stage, problem, only(arrays, *inputs), cuda.types_of(problem, STATS))
        if stage == "input_gradient":
            given = only(arrays, *inputs, "direct", "scale", *STATS, *SUMS, "products")
            types = cuda.types_of(problem, ("dx", "dweights"))
            wanted = types["dweights"]
            types["dweights"] = (
                wanted.update(dtype=np.float32) if _layer(problem).loads_norm else wanted
            )
            results = self._call(stage, problem, given, types, {list(given).index("direct"): 0})
            results["dweights"] = results["dweights"].astype(wanted.dtype)
            return results | _constant_input_norm(arrays)
        arrays = cuda.with_branch_words(problem, arrays)
        primals = *inputs, "branch", "scale", "bias", "mean", "var"
        if stage == "gradient_sums":
            return self._gradient_sums(problem, arrays, primals)
        types = cuda.types_of(problem, cuda.outputs(problem, problem.saved.gate_axis is not None))
        given = only(arrays, *primals, "residual")
        aliases = {len(given) - 1: 0} if _overwrites_residual(problem) else None
        return self._call(stage, problem, given, types, aliases)

    def _gradient_sums(self, problem: Problem, arrays: Arrays, primals: tuple[str, ...]) -> Arrays:
        activation, has_residual = problem.norm.activation, problem.norm.has_residual
        if "residual" in arrays:
            arrays = cuda.with_one_cotangent(arrays)
        changes_dy = activation is not None or "dcopy" in arrays
        stores_dz = has_residual and changes_dy
        # The gain can be folded into the weights, if their type has the range for it.
        is_stored = (stores_dz or not changes_dy) and not problem.has_mixed_types
        folds_gain = is_stored and problem.branch_shape is None and problem.dtype != jnp.float16
        read = only(arrays, "dy", "dcopy", "residual").values()
        planes = sum(array.dtype.itemsize // 2 for array in read)

        types = cuda.types_of(problem, ["dresidual"] * stores_dz)
        if _fits_one_block(problem, planes, activation is not None and "gate" not in arrays):
            types["direct"] = arrays["x"]
        elif not folds_gain:
            types["scaled"] = jax.ShapeDtypeStruct(problem.shape, problem.dtype)
        types |= cuda.types_of(problem, SUMS) | {"products": _products(problem)}
        given = only(arrays, *primals, "dy", "dcopy", "gate", "residual")
        results = self._call("gradient_sums", problem, given, types)

        dz, weights = results.get("dresidual", arrays["dy"]), arrays["weights"]
        if "scaled" in results:
            results["direct"] = _times_transposed(results.pop("scaled"), weights)
        elif "direct" not in results:
            scaled = _times_gain(problem, arrays, weights).astype(dz.dtype)
            results["direct"] = _times_transposed(dz, scaled)
        if problem.sums_find_direct_term:
            results["dx"] = results.pop("direct")
            products = _x_times_cotangent(problem, results.pop("products"))
            results["dweights"] = _times_gain(problem, arrays, products)
            results |= _constant_input_norm(arrays)
        return results | {"dresidual": dz} if has_residual else results

    def _call(
        self,
        stage: Stage,
        problem: Problem,
        given: Arrays,
        types: Any,
        aliases: dict[int, int] | None = None,
    ) -> Arrays:
        layer, attributes = _layer(problem), cuda.attributes(problem, (*given, *types))
        if layer.loads_norm:
            first = layer.input_activation
            attributes["input_activation"] = first.name if first else "none"
        version = _version(problem, types)
        target, scratch = f"cuda_linear_{stage}_v{version}", self.workspace_bytes(stage, problem)
        return call_by_name(
            target, given, types, _buffer_shape, scratch, aliases=aliases, **attributes
        )


def _version(problem: Problem, types: Any) -> int:
    if "dweights" not in types:
        return 2 if _layer(problem).loads_norm else 1
    return 3 if _layer(problem).loads_norm else 1 if types["dweights"].dtype == problem.dtype else 2


def _constant_input_norm(arrays: Arrays) -> Arrays:
    return {f"d{name}": jnp.zeros_like(array) for name, array in only(arrays, *INPUT_NORM).items()}


def _fits_one_block(problem: Problem, planes: int, repeats_product: bool) -> bool:
    """Whether the kernel that reads dy can also multiply by the transposed weights.

    That needs half precision. It then holds them once or twice, and 32 rows of each tensor that it
    reads. `planes` counts those, and the float32 ones twice.
    """
    inputs, channels = _widths(problem)
    rows = -(-inputs // 32) * 32 * (1 + repeats_product) + 32 * planes
    sizes = {"inputs": inputs, "channels": channels, "elements": rows * -(-channels // 32) * 32}
    return problem.dtype in cuda.HALF and all(
        sizes[name] <= most for name, most in _MOST_FOR_ONE_BLOCK.items()
    )


def _overwrites_residual(problem: Problem) -> bool:
    """Layers read a float32 stream's narrow copy, so nothing needs the stream again.

    With frozen statistics XLA would store little of it, and two blocks' worth would be more.
    """
    is_stream = problem.norm.residual_dtype == problem.norm.dtype != problem.dtype
    is_kept = problem.saved.is_wanted and problem.keeps_residual
    return problem.norm.frozen and problem.norm.has_residual and is_stream and not is_kept


def _times_gain(problem: Problem, arrays: Arrays, matrix: jax.Array) -> jax.Array:
    gain = arrays["scale"] * norm.inverse_deviation(problem, arrays["var"])
    return matrix.astype(gain.dtype) * gain[None]


def _times_transposed(rows: jax.Array, weights: jax.Array) -> jax.Array:
    return jax.lax.dot_general(rows, weights, (((rows.ndim - 1,), (1,)), ((), ())))


def _layer(problem: Problem) -> Pointwise:
    assert isinstance(problem.source, Pointwise)
    return problem.source


def _widths(problem: Problem) -> tuple[Any, Any]:
    return _layer(problem).inputs, _layer(problem).channels


def ends_of_products(problem: Problem) -> np.ndarray:
    """Of the parts of `Products` in `cc/cuda/linear/linear_norm.h`."""
    inputs, channels = _widths(problem)
    return np.cumsum([channels * inputs, (inputs + 1) * inputs, channels, inputs, channels])


def _products(problem: Problem) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((int(ends_of_products(problem)[-1]),), np.float32)


def _x_times_cotangent(problem: Problem, products: jax.Array) -> jax.Array:
    """P of that header, whose `Products` hold it for a shifted x."""
    inputs, channels = _widths(problem)
    shifted, _, cotangent_sums, shift, _ = jnp.split(products, ends_of_products(problem)[:-1])
    return shifted.reshape(channels, inputs).T + jnp.outer(shift, cotangent_sums)


def _buffer_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    is_flat = name in ("gate", "branch") or len(shape) == 1
    return (math.prod(shape),) if is_flat else (math.prod(shape[:-1]), shape[-1])
