"""How a call's arrays are split over a mesh, and what one device does with its share."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_cudnn_bn import _autotune, _gate, _passes
from jax_cudnn_bn._backends.interface import Pass
from jax_cudnn_bn._collectives import Replicas
from jax_cudnn_bn._options import Arrays, Options, axes_in_x, without
from jax_cudnn_bn._passes import Site
from jax_cudnn_bn._problem import Problem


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
            for name in entry if isinstance(entry, tuple) else (entry,):
                # XLA pads uneven shards, and a kernel would count the padding.
                if name is None or (isinstance(size, int) and size % mesh.shape[name]):
                    break
                kept, size = (*kept, name), size // mesh.shape[name]
            mesh_axes.append(kept)
            whole_gate |= axis == problem.gate_axis and size % _gate.BITS_PER_BYTE != 0
        return cls(problem, mesh, tuple(mesh_axes), whole_gate)

    def spec(self, name: str) -> PartitionSpec:
        unsplit = (None, self.problem.gate_axis if name == "gate" and self.whole_gate else None)
        axes = axes_in_x(name, self.problem)
        return PartitionSpec(*(None if a in unsplit else self.mesh_axes[a] or None for a in axes))

    def replicas(self, *axes: int) -> Replicas:
        names = (name for axis in axes for name in self.mesh_axes[axis])
        return Replicas(tuple(name for name in names if self.mesh.shape[name] > 1))

    def run(
        self, pass_: Pass, arrays: Arrays, options: Options, site: Site, tune_on: Any = None
    ) -> Arrays:
        """Runs the pass on this device's shard."""
        site = dataclasses.replace(site, shards=self.replicas(*self.problem.reduced_axes))
        unused: Arrays = {}
        free_axes = set(self.mesh.axis_names) - set(self.mesh.manual_axes)
        if options.reserve_bytes and any(self.mesh.shape[name] > 1 for name in free_axes):
            # The two passes may be sharded differently, and so not see the same problem.
            unused = {"reserve": _passes.unused_reserve(options)}
            arrays, options = without(arrays, "reserve"), options.replace(reserve_bytes=0)
        options = _autotune.tuned(pass_, options.problem(arrays), options, site, tune_on)

        axis = self.problem.gate_axis
        if axis is None or not self.whole_gate or not self.replicas(axis).names:
            results = _passes.run(pass_, arrays, options, site)
        else:
            results = self._run_with_whole_gate(pass_, arrays, options, site, axis)
        return results | unused if pass_ == "forward" else results

    def _run_with_whole_gate(
        self, pass_: Pass, arrays: Arrays, options: Options, site: Site, axis: int
    ) -> Arrays:
        peers = self.replicas(axis)
        whole_size, size = self.problem.shape[axis], arrays["x"].shape[axis]
        start = lax.axis_index(peers.names) * size
        if "gate" in arrays:
            whole = _gate.unpack(arrays["gate"], axis, whole_size)
            own = lax.dynamic_slice_in_dim(whole, start, size, axis)
            arrays = arrays | {"gate": _gate.pack(own, axis)}
        results = _passes.run(pass_, arrays, options, site)
        if "gate" in results:
            own = _gate.unpack(results["gate"], axis, size)
            whole = jnp.zeros((*own.shape[:axis], whole_size, *own.shape[axis + 1 :]), bool)
            whole = lax.dynamic_update_slice_in_dim(whole, own, start, axis)
            results["gate"] = peers.psum(_gate.pack(whole, axis))  # No two peers set one bit.
        return results
