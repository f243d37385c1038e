"""Our kernels for a norm with the depthwise layer after it.

`cc/ffi/depthwise_handlers.h` lists the buffers. They run on channels-last data.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._kernels.custom_call import call_by_name
from jax_cudnn_bn._kernels.family import SPLIT_STAGES, Site
from jax_cudnn_bn._kernels.norm import NormKernels, corrected
from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.call import SPLIT, Stage
from jax_cudnn_bn._ops.convolution import Window
from jax_cudnn_bn._ops.depthwise import Depthwise
from jax_cudnn_bn._ops.operands import SUMS, Y_STATS, Arrays, only
from jax_cudnn_bn._ops.problem import Problem

_SQUARES = (3, 5, 7)
_LONGEST_LINE = 32
_MOST_DILATION = 1 << 10
_MOST_CHANNELS = 1 << 20
_MOST_PIXELS = 1 << 30
_MOST_ROW_ELEMENTS = 1 << 28
# Each block leaves sums for a slice of the channels. Less room would only mean fewer blocks.
_BLOCKS, _SLICE = 640, 64
_ELEMENTS_PER_BLOCK = 2048
# Keeps scratch under 1% of the memory of a function that is little more than this layer.
_FOOTPRINT_PER_SCRATCH = 40
# Speed comes first: a block takes about 2 µs for each image, however small.
_MOST_IMAGES_PER_BLOCK = 8


class DepthwiseKernels(cuda.CudaFamily):
    layer = Depthwise
    stages = SPLIT_STAGES

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        shape, layer = problem.shape, _layer(problem)
        if problem.settings.kernel_layout == "NCHW":
            return "the depthwise kernels run channels last, and kernel_layout is 'NCHW'"
        if not all(isinstance(size, int) for size in shape):
            return "the depthwise kernels take no symbolic size"
        if shape[-1] % cuda.LANES or shape[-1] > _MOST_CHANNELS:
            return f"it has {shape[-1]} channels, and the depthwise kernels take multiples of 8"
        if not problem.is_plain:
            return "the depthwise kernels apply no mask, scale, residual or cast as they load"
        if stage in SPLIT["backward"] and layer.activation and not layer.activation.only_selects:
            return f"the result of {layer.activation.name} does not tell its slope"
        return _unfit_geometry(problem) or NormKernels().refusal(stage, problem, site)

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        windows, (images, *_, channels) = _planar(problem)
        taps = math.prod(w.size for w in windows)
        floats = {"normalise": 4 * problem.measures, "gradient_sums": taps + 3}.get(stage, 0)
        size, part = math.prod(problem.shape), 4 * floats * channels
        wanted = 4 * floats * min(_BLOCKS, size // _ELEMENTS_PER_BLOCK) * min(channels, _SLICE)
        if footprint := problem.surroundings.footprint:
            room = footprint * size * problem.dtype.itemsize // _FOOTPRINT_PER_SCRATCH
            wanted = min(wanted, max(room, part * -(-images // _MOST_IMAGES_PER_BLOCK)))
        return max(part, wanted)

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        if stage == "input_gradient":
            return corrected(problem, arrays)
        norm = ("scale", "bias", "mean", "var") * _normalises(problem)
        given = only(arrays, "x", "taps", *norm, "gain", "shift")
        if "centre" in arrays:
            given["shift"] -= arrays["centre"] * arrays["gain"]
        if stage == "normalise":
            return self._call(stage, problem, given, ("y", *Y_STATS * problem.measures))
        return self._gradients(problem, given, arrays)

    def _gradients(self, problem: Problem, given: Arrays, arrays: Arrays) -> Arrays:
        finishes = _layer(problem).finishes
        given = given | only(arrays, "dy", "y", "y_mean", "dy_sum", "dy_squares")
        names = ("dx", "dtaps", *SUMS * _normalises(problem), *["dshift"] * finishes)
        results = dict.fromkeys(SUMS, jnp.zeros_like(arrays["scale"]))
        results |= self._call("gradient_sums", problem, given, names)
        if finishes:
            # XLA would drop a cast down and up.
            rounded = lax.reduce_precision(arrays["taps"], 8, jnp.finfo(problem.dtype).nmant)
            results["dgain"] = (results["dtaps"] * rounded).reshape(-1, problem.shape[-1]).sum(0)
            results["dtaps"] *= arrays["gain"]
        if "centre" in arrays:
            results["dgain"] -= arrays["centre"] * results["dshift"]
            results["dcentre"] = -arrays["gain"] * results["dshift"]
        return results

    def _call(self, stage: Stage, problem: Problem, given: Arrays, names: Any) -> Arrays:
        layer, (windows, x_shape) = _layer(problem), _planar(problem)
        counts = (w.count(length) for w, length in zip(windows, x_shape[1:3], strict=True))
        y_shape = (x_shape[0], *counts, x_shape[3])

        def buffer_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            if not operands.has_rank_of_x(name):
                return (math.prod(shape),)
            return x_shape if name in ("x", "dx") else y_shape

        groups = {"norm": "scale" in given, "finish": layer.finishes, "moments": problem.measures}
        finish = cuda.attributes(problem.bare(problem.dtype), (), layer.activation)
        attributes = cuda.attributes(problem) | {
            "optional": " ".join(name for name, is_present in groups.items() if is_present),
            "finish": finish["activation"],
            "finish_parameter": finish["parameter"],
            "window": np.int32(
                [(w.size, w.stride, w.dilation, w.padding[0]) for w in windows]
            ).ravel(),  # type: ignore[arg-type]
        }
        target = f"cuda_depthwise_{'forward' if stage == 'normalise' else 'backward'}_v1"
        types, scratch = cuda.types_of(problem, names), self.workspace_bytes(stage, problem)
        return call_by_name(target, given, types, buffer_shape, scratch, **attributes)


def _layer(problem: Problem) -> Depthwise:
    assert isinstance(problem.layer, Depthwise)
    return problem.layer


def _normalises(problem: Problem) -> bool:
    return not problem.norm.is_absent or problem.norm.activation is not None


def _planar(problem: Problem) -> tuple[list[Window], tuple[int, ...]]:
    """The windows of the kernels' rows and columns, and x as images of those.

    Lines are the rows of one image. Axes that follow a line's are interleaved with it.
    """
    windows, (*shape, channels) = _layer(problem).windows, problem.shape
    first, *others = (axis for axis, window in enumerate(windows) if window)
    (own, *more), batch = filter(None, windows), math.prod(shape[:first])
    if others:
        return [own, *more], (batch, shape[first], shape[others[-1]], channels)
    apart = math.prod(shape[first + 1 :])
    low, high = (edge * apart for edge in own.padding)
    line = Window(own.size, own.stride, own.dilation * apart, (low, high))
    return [Window(), line], (1, batch, shape[first] * apart, channels)


def _unfit_geometry(problem: Problem) -> str | None:
    windows, (images, *lengths, channels) = _planar(problem)
    sizes, strides = [w.size for w in windows], [w.stride for w in windows]
    is_line = windows[0] == Window() and sizes[1] <= _LONGEST_LINE
    is_square = len(windows) == 2 and sizes[0] == sizes[1] in _SQUARES and strides[0] == strides[1]
    is_planar = images * math.prod(lengths) * channels == math.prod(problem.shape)
    if not (is_line or is_square) or not is_planar:
        return (
            "the depthwise kernels take squares of 3, 5 or 7 with one stride, and lines of up to "
            f"{_LONGEST_LINE}"
        )
    if any(w.stride > 2 or w.dilation > (_MOST_DILATION if w.stride == 1 else 1) for w in windows):
        return f"the depthwise kernels take a stride of 2, or a dilation of up to {_MOST_DILATION}"
    if not all(0 <= edge < w.span for w in windows for edge in w.padding):
        return "its padding is negative, or as wide as its window"
    rows, columns = (max(n, w.count(n)) for n, w in zip(lengths, windows, strict=True))
    longest = max(columns, windows[1].dilation) * channels
    if images * rows * columns > _MOST_PIXELS or longest > _MOST_ROW_ELEMENTS:
        return "the depthwise kernels take 2**30 pixels, and 2**28 values in a row"
    return None
