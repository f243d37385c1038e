"""How a call's arrays are split over a mesh, and what one device does with its share."""

import dataclasses
import math
import operator
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._ops import gate, operands
from jax_cudnn_bn._ops.call import Replicas, Stage
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._running import collectives, steps, tuning


@dataclasses.dataclass(frozen=True)
class Shards:
    """How x is split over a mesh, and with it every other array.

    Attributes:
      problem: the whole one.
      mesh_axes: for each axis of x, the mesh axes that split it.
      whole_gate: the gate stays unsplit along its packed axis, as shards may end inside a byte.
    """

    problem: Problem
    mesh: Any
    mesh_axes: tuple[tuple[Hashable, ...], ...]
    whole_gate: bool

    @classmethod
    def of(cls, problem: Problem, mesh: Any, spec: Any, whole_gate: bool = False) -> "Shards":
        entries = [*spec, *[None] * (len(problem.shape) - len(spec))]
        mesh_axes = []
        for axis, (size, entry) in enumerate(zip(problem.shape, entries, strict=True)):
            kept: tuple[Hashable, ...] = ()
            entry = None if axis in problem.whole_axes else entry
            if (axis,) == problem.norm.channel_axes[-1:]:  # A shard holds whole groups.
                size //= problem.norm.merged_channels
            for name in entry if isinstance(entry, tuple) else (entry,):
                # XLA pads uneven shards, and a kernel would count the padding.
                if name is None or (isinstance(size, int) and size % mesh.shape[name]):
                    break
                kept, size = (*kept, name), size // mesh.shape[name]
            mesh_axes.append(kept)
            if axis == problem.saved.gate_axis:
                own = problem.shape[axis] // math.prod(mesh.shape[name] for name in kept)
                whole_gate |= own % gate.BITS_PER_BYTE != 0
        return cls(problem, mesh, tuple(mesh_axes), whole_gate)

    def spec(self, name: str) -> PartitionSpec:
        unsplit = (
            None,
            self.problem.saved.gate_axis if name == "gate" and self.whole_gate else None,
        )
        axes = operands.axes_of(name, self.problem)
        return PartitionSpec(*(None if a in unsplit else self.mesh_axes[a] or None for a in axes))

    def replicas(self, *axes: int) -> Replicas:
        names = (name for axis in axes for name in self.mesh_axes[axis])
        return Replicas(tuple(name for name in names if self.mesh.shape[name] > 1))

    def own_problem(self) -> Problem:
        """That of one device, as far as routing can tell it from the whole one."""
        devices = (math.prod(self.mesh.shape[name] for name in names) for names in self.mesh_axes)
        return self.problem.replace(
            x_shape=tuple(map(operator.floordiv, self.problem.x_shape, devices))
        )

    def site(self, site: Site) -> Site:
        return dataclasses.replace(site, shards=self.replicas(*self.problem.reduced_axes))

    def run(self, stage: Stage, site: Site, arrays: Arrays, tune_on: Any = None) -> Arrays:
        """Runs the stage on this device's shard."""
        site = self.site(site)
        own = Problem.of(self.problem, arrays, partitioned=self.problem.partitioned)
        own = tuning.tuned(stage, own, site, tune_on)

        axis = own.saved.gate_axis
        if axis is None or not self.whole_gate or not self.replicas(axis).names:
            return steps.run(stage, own, site, arrays)
        return self._run_with_whole_gate(stage, own, site, arrays, axis)

    def _run_with_whole_gate(
        self, stage: Stage, problem: Problem, site: Site, arrays: Arrays, axis: int
    ) -> Arrays:
        peers = self.replicas(axis)
        whole_size, size = self.problem.shape[axis], problem.shape[axis]
        start = lax.axis_index(peers.names) * size
        if "gate" in arrays:
            whole = gate.unpack(arrays["gate"], axis, whole_size)
            own = lax.dynamic_slice_in_dim(whole, start, size, axis)
            arrays = arrays | {"gate": gate.pack(own, axis)}
        results = steps.run(stage, problem, site, arrays)
        if "gate" in results:
            own = gate.unpack(results["gate"], axis, size)
            whole = jnp.zeros((*own.shape[:axis], whole_size, *own.shape[axis + 1 :]), bool)
            whole = lax.dynamic_update_slice_in_dim(whole, own, start, axis)
            # No two peers set one bit.
            results["gate"] = collectives.psum(gate.pack(whole, axis), peers)
        return results
