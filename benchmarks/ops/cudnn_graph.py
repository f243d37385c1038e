"""Builds plans with cuDNN's graph API. Each takes seconds, so worker processes share the job."""

import contextlib
import ctypes
import functools
import importlib.util
import pathlib
from typing import Any, Literal

from benchmarks.ops.cases import Case

Direction = Literal["forward", "backward"]

# A built plan knows its tensors by number.
_NAMES = (
    "x scale bias residual running_mean running_var epsilon momentum zeros y gate mean "
    "inverse_deviation new_mean new_var dy dx dscale dbias dresidual"
)
UIDS = {name: uid for uid, name in enumerate(_NAMES.split(), start=1)}


@functools.cache
def import_frontend() -> Any:
    """The frontend opens CUDA's libraries by bare name, which misses those installed by pip."""
    spec = importlib.util.find_spec("nvidia.cu13")
    for folder in (spec.submodule_search_locations or []) if spec else []:
        for name in ("libcudart.so.13", "libnvrtc.so.13"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(pathlib.Path(folder, "lib", name)))
    return importlib.import_module("cudnn")


@functools.cache
def shared_handle() -> int:
    """It works on the default stream, as PyTorch does."""
    return import_frontend().create_handle()


def build_plan(case: Case, direction: Direction, rank: int) -> tuple[list[int], list[str]]:
    """Returns the plan that cuDNN's heuristics rank there, serialised, and its tensors' names."""
    cudnn = import_frontend()
    builder = _Builder(cudnn, case)
    builder.forward() if direction == "forward" else builder.backward()
    graph = builder.graph
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    graph.build_plan_at_index(rank)
    return graph.serialize(), builder.names


class _Builder:
    """The fused patterns that cuDNN documents: add and ReLU, with a bit mask for backward."""

    def __init__(self, cudnn: Any, case: Case) -> None:
        types = cudnn.data_type
        self.case, self.names = case, list[str]()
        self.single, self.bit = types.FLOAT, types.BOOLEAN
        self.io = {"bfloat16": types.BFLOAT16, "float16": types.HALF}.get(case.dtype, types.FLOAT)
        self.graph = cudnn.pygraph(
            io_data_type=self.io,
            intermediate_data_type=self.single,
            compute_data_type=self.single,
            handle=shared_handle(),
        )

    def forward(self) -> None:
        y, *statistics = self.graph.batchnorm(
            self._like_x("x"),
            *map(self._per_channel, ("scale", "bias", "running_mean", "running_var")),
            *map(self._scalar, ("epsilon", "momentum")),
        )
        names = ("mean", "inverse_deviation", "new_mean", "new_var")
        for name, tensor in zip(names, statistics, strict=True):
            self._output(name, tensor, self.single)
        if self.case.residual:
            y = self.graph.add(y, self._like_x("residual"))
        if self.case.activation:
            y = self.graph.relu(y)
            self._output("gate", self.graph.cmp_gt(y, self._like_x("zeros")), self.bit)
        self._output("y", y, self.io)

    def backward(self) -> None:
        dz = self._like_x("dy")
        if self.case.activation:
            dz = self.graph.scale(dz, self._like_x("gate", self.bit))
            dz.set_data_type(self.io)
        if self.case.residual:
            self._output("dresidual", dz, self.io)
        dx, dscale, dbias = self.graph.batchnorm_backward(
            dz, self._like_x("x"), *map(self._per_channel, ("scale", "mean", "inverse_deviation"))
        )
        self._output("dx", dx, self.io)
        self._output("dscale", dscale, self.single)
        self._output("dbias", dbias, self.single)

    def _like_x(self, name: str, data_type: Any = None) -> Any:
        n, h, w, c = self.case.shape
        return self._input(name, [n, c, h, w], [h * w * c, 1, w * c, c], data_type or self.io)

    def _per_channel(self, name: str) -> Any:
        c = self.case.shape[-1]
        return self._input(name, [1, c, 1, 1], [c, 1, c, c], self.single)

    def _scalar(self, name: str) -> Any:
        return self._input(name, [1] * 4, [1] * 4, self.single, is_pass_by_value=True)

    def _input(self, name: str, shape: list, strides: list, data_type: Any, **options: Any) -> Any:
        self.names.append(name)
        return self.graph.tensor(shape, strides, data_type, name=name, uid=UIDS[name], **options)

    def _output(self, name: str, tensor: Any, data_type: Any) -> None:
        self.names.append(name)
        tensor.set_output(True).set_data_type(data_type).set_uid(UIDS[name])
