"""Contenders outside JAX. They read JAX's buffers through PyTorch tensors, without a copy."""

import itertools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import jax
import torch

from benchmarks.ops import cudnn_graph
from benchmarks.ops.cases import Case
from benchmarks.ops.data import EPSILON, MOMENTUM, Batch, Primals, Results
from benchmarks.timing import Job

_PLANS_TRIED = 3
_ACTIVATIONS: dict[str | None, Callable] = {
    None: lambda z: z,
    "relu": torch.relu_,
    "relu6": torch.nn.functional.relu6,
    "silu": torch.nn.functional.silu,
}


def torch_jobs(case: Case, batches: Sequence[Batch]) -> list[Job]:
    """PyTorch's eager layer, with the memory format that x has."""
    if case.vmap or case.masked:
        raise NotImplementedError("PyTorch's layer has no mask or mapped form")
    tensors = [_to_torch(batch) for batch in batches]
    for batch in tensors:
        for leaf in jax.tree.leaves(batch.primals):
            leaf.requires_grad_()

    def launch(repeat: int) -> Results:
        primals, running, _, dy = tensors[repeat % len(tensors)]
        x = primals.x.movedim(case.axis, 1)
        z = torch.nn.functional.batch_norm(
            x, *running, primals.scale, primals.bias, True, 1 - MOMENTUM, EPSILON
        )
        if primals.residual is not None:
            z += primals.residual.movedim(case.axis, 1)
        y = _ACTIVATIONS[case.activation](z).movedim(1, case.axis)
        leaves, structure = jax.tree.flatten(primals)
        return Results(y, structure.unflatten(torch.autograd.grad(y, leaves, dy)))

    return [Job(launch, synchronise)]


class GraphPlans:
    """cuDNN's graph API. Plans start building at once, in the background."""

    def __init__(self, cases: Sequence[Case]) -> None:
        pool = ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn"))
        self._pool = pool
        self._plans: dict[tuple[Case, str], list[Future]] = {
            (case, direction): [
                pool.submit(cudnn_graph.build_plan, case, direction, rank)
                for rank in range(_PLANS_TRIED)
            ]
            for case in filter(_has_pattern, cases)
            for direction in ("forward", "backward")
        }

    def finish(self) -> None:
        """Waits until the workers have left the GPU."""
        self._pool.shutdown()

    def jobs(self, case: Case, batches: Sequence[Batch]) -> list[Job]:
        """One job for each pair of a forward and a backward plan."""
        if not _has_pattern(case):
            raise NotImplementedError("only plain, ReLU and add-ReLU NHWC graphs are built")
        tensors = [_to_torch(batch) for batch in batches]
        buffers = _graph_buffers(tensors[0].primals)
        dresidual = buffers["dresidual"] if case.residual else None
        gradients = Primals(buffers["dx"], buffers["dscale"], buffers["dbias"], dresidual)

        def job(passes: Sequence[Callable]) -> Job:
            def launch(repeat: int) -> Results:
                primals, running, _, dy = tensors[repeat % len(tensors)]
                inputs = {"running_mean": running[0], "running_var": running[1], "dy": dy}
                for run in passes:
                    run(buffers | primals._asdict() | inputs)
                return Results(buffers["y"], gradients)

            return Job(launch, synchronise)

        pairs = itertools.product(self._load(case, "forward"), self._load(case, "backward"))
        return [job(pair) for pair in pairs]

    def _load(self, case: Case, direction: str) -> list[Callable]:
        futures = self._plans[case, direction]
        built = [future for future in futures if not future.exception()] or futures[:1]
        return [_runner(*future.result()) for future in built]


def to_jax(results: Results) -> Results:
    """Copies the results, then spoils the originals, so that no later plan can inherit them."""

    def take(tensor: torch.Tensor) -> jax.Array:
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        synchronise()
        return jax.dlpack.from_dlpack(copy)

    copies = jax.tree.map(take, results)
    for tensor in (results.y, results.gradients.x):
        tensor.detach().fill_(float("nan"))
    return copies


def _to_torch(batch: Batch) -> Any:
    tensors = jax.tree.map(torch.from_dlpack, jax.block_until_ready(batch))
    # These are updated in place.
    return tensors._replace(running=tuple(tensor.clone() for tensor in tensors.running))


def synchronise(_: Any = None) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _has_pattern(case: Case) -> bool:
    is_nhwc = len(case.shape) == 4 and not (case.channels_first or case.vmap or case.masked)
    return is_nhwc and (case.activation == "relu" or not (case.activation or case.residual))


def _graph_buffers(primals: Any) -> dict[str, torch.Tensor]:
    per_channel = ("mean", "inverse_deviation", "new_mean", "new_var", "dscale", "dbias")
    return {
        **{name: torch.zeros_like(primals.x) for name in ("zeros", "y", "dx", "dresidual")},
        **{name: torch.zeros_like(primals.scale) for name in per_channel},
        "gate": torch.zeros_like(primals.x, dtype=torch.bool),
        "epsilon": torch.tensor([EPSILON]),
        "momentum": torch.tensor([1 - MOMENTUM]),
    }


def _runner(serialised: list[int], names: list[str]) -> Callable[[dict], None]:
    cudnn = cudnn_graph.import_frontend()
    handle = cudnn_graph.shared_handle()
    graph = cudnn.pygraph(handle=handle)
    graph.deserialize(handle, serialised)
    workspace = torch.empty(max(1, graph.get_workspace_size()), dtype=torch.uint8, device="cuda")

    def run(buffers: dict) -> None:
        pointers = {cudnn_graph.UIDS[name]: buffers[name].data_ptr() for name in names}
        graph.execute(pointers, workspace.data_ptr(), handle)

    return run
