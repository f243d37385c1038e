"""Our kernels for a stem, on channels-last data. `cc/ffi/stem_handlers.h` lists the buffers."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.custom_call import call_by_name
from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.convolution import Window
from jax_cudnn_bn._ops.operands import SUMS, Arrays, only
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._ops.stem import Stem

MOST_INPUTS = 4
_MOST_CHANNELS = 128
_MOST_TAPS = 64
_MOST_STRIDE = 8
_MOST_PIXELS = 1 << 30
# Each block leaves its part of the taps' gradient. Less room would only mean fewer blocks.
_BLOCKS = 320
_PIXELS_PER_BLOCK = 256


class StemKernels(cuda.CudaFamily):
    layer = Stem
    stages = ("normalise", "gradient_sums")

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        layer, (*positions, inputs) = _layer(problem), problem.shape
        windows = list(filter(None, layer.windows))
        if not all(isinstance(size, int) for size in problem.shape):
            return "the stem's kernels take no symbolic size"
        if not problem.norm.is_absent or problem.measures:
            return "the stem's kernels apply no norm, and measure for none"
        if inputs > MOST_INPUTS or layer.channels % cuda.LANES or layer.channels > _MOST_CHANNELS:
            return (
                f"the stem's kernels take up to {MOST_INPUTS} channels to a multiple of 8, "
                f"up to {_MOST_CHANNELS}"
            )
        is_planar = len(windows) in (1, 2) and all(layer.windows[-1 - len(windows) : -1])
        if not is_planar or (taps := math.prod(w.size for w in windows)) > _MOST_TAPS:
            return f"the stem's kernels take lines and planes of up to {_MOST_TAPS} taps"
        if (
            problem.dtype == jnp.float32
            and 2 * taps > _MOST_TAPS
            and 2 * layer.channels > _MOST_CHANNELS
        ):
            return "its float32 weights do not fit the shared memory of every card"
        if any(w.stride > _MOST_STRIDE or w.dilation > 1 for w in windows):
            return f"the stem's kernels take strides of up to {_MOST_STRIDE}, and no dilation"
        if not all(0 <= edge < w.size for w in windows for edge in w.padding):
            return "its padding is negative, or as wide as its window"
        if math.prod(map(max, positions, problem.y_shape)) > _MOST_PIXELS:
            return "the stem's kernels take 2**30 pixels"
        return cuda.obstacle_to_multiplying(problem.dtype, layer.precision)

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        blocks = min(_BLOCKS, -(-math.prod(problem.y_shape[:-1]) // _PIXELS_PER_BLOCK))
        return 4 * blocks * operands.type_of("taps", problem).size * (stage == "gradient_sums")

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        if stage == "normalise":
            return self._call(stage, problem, only(arrays, "x", "taps"), "y")
        # Few programs need the image's gradient, and XLA drops it from the others.
        _, pullback = jax.vjp(lambda x: _layer(problem)(problem, x, arrays), arrays["x"])
        results = dict.fromkeys(SUMS, jnp.zeros_like(arrays["scale"]))
        results["dx"] = pullback(arrays["dy"])[0]
        return results | self._call(stage, problem, only(arrays, "x", "dy"), "dtaps")

    def _call(self, stage: Stage, problem: Problem, given: Arrays, name: str) -> Arrays:
        """Lines are the rows of one image."""
        windows = list(filter(None, _layer(problem).windows))

        def buffer_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            if len(windows) == 2:
                return (math.prod(shape[:-3]), *shape[-3:])
            is_tensor = operands.has_rank_of_x(name)
            return (1, math.prod(shape[:-2]), *shape[-2:]) if is_tensor else (1, *shape)

        window = np.array([(w.stride, w.padding[0]) for w in [Window(), *windows][-2:]], np.int32)
        target = f"cuda_stem_{'forward' if stage == 'normalise' else 'backward'}_v1"
        types, scratch = cuda.types_of(problem, [name]), self.workspace_bytes(stage, problem)
        return call_by_name(target, given, types, buffer_shape, scratch, window=window.ravel())


def _layer(problem: Problem) -> Stem:
    assert isinstance(problem.layer, Stem)
    return problem.layer
