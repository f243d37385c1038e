"""Our kernels for a norm alone. `cc/ffi/cuda_handlers.h` lists each call's buffers."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._kernels import cards, cuda
from jax_cudnn_bn._kernels.custom_call import call_by_name
from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._ops import gate, norm, operands
from jax_cudnn_bn._ops.call import SPLIT, Stage
from jax_cudnn_bn._ops.operands import STATS, SUMS, Arrays, only, without
from jax_cudnn_bn._ops.problem import Problem

UNKNOWN_READER = "XLA can fuse the norm with an activation that may follow; a kernel cannot"
_PRIMALS = ("x", "mask", "branch", "scale", "bias")

# Up to 256 blocks each have two 16-byte boxes per channel. Past the cap, the planner takes
# fewer channels at a time.
_WORKSPACE_BYTES_PER_CHANNEL = 256 * 2 * 16
_WORKSPACE_CHANNEL_CAP = 128
# A small x gets less, so that scratch stays under 1% of x, y and their cotangents. But the planner
# would lose speed with less than a kilobyte for each multiprocessor, or else a quarter of x.
_X_BYTES_PER_WORKSPACE_BYTE = 32
_AMPLE_WORKSPACE_BYTES = 160 << 10
# As in the planner's `FitsInSlice`.
_MOST_CHANNELS_OF_BLOCK = 128


class NormKernels(cuda.CudaFamily):
    takes_group_norm = True

    def refusal(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        mask = problem.mask_shape
        if problem.dtype not in (*cuda.HALF, jnp.float32):
            return f"it takes float16, bfloat16 and float32, not {problem.dtype}"
        if mask and any(mask[axis] != 1 for axis in problem.norm.channel_axes):
            return f"it takes masks that are the same for every channel, not shape {mask}"
        return None

    def objection(self, stage: Stage, problem: Problem, site: Site) -> str | None:
        reader = problem.surroundings.reader
        if stage == "moments":
            if reader == "unknown" and norm.is_small_dense_batch(problem):
                return "on so small a batch, XLA's sums beside its other work are faster"
            return None
        if problem.norm.frozen:
            return "with frozen statistics, XLA fuses the norm into its neighbours"
        if reader == "unknown":
            return UNKNOWN_READER
        # Backward has no counterpart of a pad, and only a slice to gain from the other copies.
        if reader == "sum" or (reader != "memory" and stage in ("forward", "normalise")):
            return f"XLA can fuse the norm with the {reader} that follows; a kernel cannot"
        if problem.has_mixed_types and not self.takes_mixed_types(problem):
            return "x, y and the residual differ in type, and a kernel would need casts around it"
        if not self.fuses(stage, problem):
            return "the kernels scale a branch only with channels last, in a multiple of 8"
        return None

    def fuses(self, stage: Stage, problem: Problem) -> bool:
        return problem.branch_shape is None or cuda.has_whole_rows(problem)

    def workspace_bytes(self, stage: Stage, problem: Problem) -> int:
        if stage in ("normalise", "input_gradient"):
            return 0
        channels = problem.dims.channels
        known = isinstance(channels, int) and channels < _WORKSPACE_CHANNEL_CAP
        most = _WORKSPACE_BYTES_PER_CHANNEL * (channels if known else _WORKSPACE_CHANNEL_CAP)
        if not isinstance(size := math.prod(problem.shape) * problem.dtype.itemsize, int):
            return most
        ample = min(-(-size // 4), _AMPLE_WORKSPACE_BYTES)
        return min(most, max(size // _X_BYTES_PER_WORKSPACE_BYTE, ample))

    def run(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        if "mask" in arrays:
            arrays = arrays | {"mask": jnp.broadcast_to(arrays["mask"], problem.positions_shape)}
        if stage == "moments":
            return self._call(stage, problem, only(arrays, "x", "mask"), STATS)
        arrays = cuda.with_branch_words(problem, arrays)
        if stage in ("forward", "normalise"):
            return self._output(stage, problem, arrays)
        if stage == "input_gradient":
            return self._input_gradient(problem, arrays)
        return self._gradients(stage, problem, arrays)

    def _output(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        given: tuple[str, ...] = ("mean", "var") if stage == "normalise" else ()
        names = cuda.outputs(problem, _takes_gate(problem)) + (() if given else STATS)
        if _merges(stage, problem) and "offset" in arrays:
            given, names = ("offset",), ("own_mean", *names)
        results = self._call(stage, problem, only(arrays, *_PRIMALS, "residual", *given), names)
        return (
            results if "gate" in results else results | norm.packed_gate(problem, arrays | results)
        )

    def _gradients(self, stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
        has_residual = problem.norm.has_residual
        # There is room for one more tensor, and cotangents are added only where the sum is stored.
        if "residual" in arrays or not has_residual:
            arrays = cuda.with_one_cotangent(arrays)
        if "gate" in arrays and not _takes_gate(problem):
            dz = norm.pull_back(problem, arrays).astype(problem.norm.residual_dtype)
            arrays = without(arrays, "gate", "dcopy") | {"dy": dz}
            problem = problem.with_norm(activation=None)
        stores_dz = has_residual and (problem.norm.activation is not None or "dcopy" in arrays)

        applies = stage == "backward"
        given = (*_PRIMALS, "mean", "var", "dy", *["count"] * applies, "dcopy", "gate", "residual")
        names = ("dx",) * applies + ("dresidual",) * stores_dz + SUMS
        results = self._call(stage, problem, only(arrays, *given), names)
        return {"dresidual": arrays["dy"]} | results if has_residual else results

    def _input_gradient(self, problem: Problem, arrays: Arrays) -> Arrays:
        if problem.norm.has_residual:
            problem = problem.with_norm(activation=None)
            arrays = arrays | {"dy": arrays["dresidual"]}
        else:
            arrays = cuda.with_one_cotangent(arrays)
        given = only(arrays, *_PRIMALS, "mean", "var", "dy", "count", *SUMS)
        return self._call("input_gradient", problem, given, ("dx",))

    def _target(self, stage: Stage, problem: Problem, buffers: Any) -> tuple[str, dict[str, Any]]:
        """The custom call's name and attributes."""
        attributes = cuda.attributes(problem, buffers)
        if not _merges(stage, problem):
            return f"cuda_{stage}_v2", attributes
        merged = np.int64(problem.norm.merged_channels)
        return f"cuda_group_{stage}_v1", attributes | {"merged_channels": merged}

    def _call(self, stage: Stage, problem: Problem, given: Arrays, names: Any) -> Arrays:
        dims = problem.dims

        def buffer_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            if name == "mask":
                return dims.groups, dims.outer, dims.inner
            # Flat: a reshape between two casts of a parameter keeps XLA from cancelling them.
            is_flat = name == "gate" or not operands.has_rank_of_x(name)
            return (math.prod(shape),) if is_flat else tuple(dims)

        target, attributes = self._target(stage, problem, (*given, *names))
        # Under MPS, CUDA forbids cooperative launches in a graph's conditional nodes.
        target += "_uncaptured" * cards.any_under_mps()
        types, scratch = cuda.types_of(problem, names), self.workspace_bytes(stage, problem)
        aliases = _in_place(problem, given, list(types))
        return call_by_name(
            target, given, types, buffer_shape, scratch, aliases=aliases, **attributes
        )


def corrected(problem: Problem, arrays: Arrays) -> Arrays:
    """`input_gradient` behind a layer, whose `gradient_sums` has left the direct term as dx."""
    passing = {"dy": arrays["dx"], "scale": jnp.sqrt(arrays["var"] + problem.norm.epsilon)}
    bare = problem.bare(problem.dtype).with_surroundings(spare="dy")
    return NormKernels().run("input_gradient", bare, arrays | passing)


def obstacle_to_merging(problem: Problem) -> str | None:
    """Why no fused stage can merge a group norm's channels."""
    merged = problem.norm.merged_channels
    if problem.dims.inner != 1:
        return "one kernel takes a whole group norm only with channels last"
    if math.lcm(merged, cuda.LANES) > _MOST_CHANNELS_OF_BLOCK:
        return f"a group of {merged} channels does not fit the blocks of one kernel"
    return None


def _in_place(problem: Problem, given: Arrays, names: list[str]) -> dict[int, int] | None:
    spare = problem.surroundings.spare
    if "dx" not in names or spare is None or given[spare].dtype != problem.dtype:
        return None
    return {list(given).index(spare): names.index("dx")}


def _merges(stage: Stage, problem: Problem) -> bool:
    return stage in SPLIT and problem.norm.merged_channels > 1


def _takes_gate(problem: Problem) -> bool:
    """Whether the gate's bits lie in x's own order, with no padding."""
    is_last = problem.saved.gate_axis == len(problem.shape) - 1
    return is_last and problem.shape[-1] % gate.BITS_PER_BYTE == 0
