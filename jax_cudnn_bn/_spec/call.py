"""The static description of a call: what to compute, beside what, and what backward is given."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from jax_cudnn_bn._spec.activations import Activation
from jax_cudnn_bn._spec.windows import Windows
from jax_cudnn_bn.config import Settings

Pass = Literal["forward", "backward", "moments", "normalise", "gradient_sums", "input_gradient"]

# A fused pass reduces x to per-channel values and then applies them. A split pass does either.
SPLIT: dict[Pass, tuple[Pass, Pass]] = {
    "forward": ("moments", "normalise"),
    "backward": ("gradient_sums", "input_gradient"),
}


class Replicas(NamedTuple):
    """The members of some named axes, all together or in groups."""

    names: tuple[Hashable, ...] = ()
    groups: tuple[tuple[int, ...], ...] | None = None

    def without(self, name: Hashable) -> "Replicas":
        """What is left once a vmap has reduced over its own axis."""
        if self.groups is not None:
            raise NotImplementedError(
                f"axis_index_groups={self.groups} cannot split the vmap axis {name!r}. Reshape "
                "the batch into groups and nest two vmaps, naming only the inner one."
            )
        return Replicas(tuple(other for other in self.names if other != name))

    def on(self, mesh: Any) -> "Replicas":
        """Only the axes along which devices of the mesh must communicate."""
        if self.groups is not None:
            return self if max(map(len, self.groups)) > 1 else Replicas()
        return Replicas(tuple(name for name in self.names if mesh.shape.get(name, 1) > 1))


@dataclasses.dataclass(frozen=True)
class Norm:
    """What to compute.

    Attributes:
      channel_axes: ascending.
      dtype: y's type.
      group_rank: how many leading axes of x index independent problems, as vmap adds them.
      residual_dtype: x's type or the statistics'; None without a residual.
      copy_dtype: the type in which y is returned a second time, if it is. Backward then gets
        both cotangents unsummed.
      replicas: the mapped axes that the statistics span and that no vmap has consumed yet.
      frozen: whether the statistics owe nothing to x.
      is_stock: whether `fuse` found it in other code, which must go on working wherever it did.
      input_activation: with one, the norm is that of `input_activation(x + input_bias)`.
      pool: a max pool that comes last. It needs an activation that keeps the order of its inputs,
        and excludes a mask, a branch and a residual.
    """

    channel_axes: tuple[int, ...]
    dtype: np.dtype
    epsilon: float = 1e-5
    group_rank: int = 0
    activation: Activation | None = None
    residual_dtype: np.dtype | None = None
    copy_dtype: np.dtype | None = None
    replicas: Replicas = dataclasses.field(default_factory=Replicas)
    frozen: bool = False
    is_stock: bool = False
    input_activation: Activation | None = None
    pool: Windows | None = None

    @property
    def has_residual(self) -> bool:
        return self.residual_dtype is not None

    @property
    def may_have_gate(self) -> bool:
        """Behind a residual x no longer tells the activation's slope, but one bit may."""
        return self.has_residual and bool(self.activation and self.activation.is_open)


@dataclasses.dataclass(frozen=True)
class Neighbours:
    """What surrounds a call. It changes the speed, never the result.

    Attributes:
      reader: what reads y. XLA can fuse the formula into a lone "sum" or "pad", and perhaps into
        an "unknown" reader. Any other takes y from "memory".
      convolutions: whether they are probably convolutions, which XLA runs channels last.
    """

    reader: Literal["memory", "unknown", "sum", "pad"] = "memory"
    convolutions: bool = False


@dataclasses.dataclass(frozen=True)
class Saved:
    """What forward leaves for backward, beyond the operands and the statistics.

    Attributes:
      is_wanted: whether a backward pass will follow, or this is one.
      gate_axis: the axis along which the gate's bits are packed, if there is a gate.
      reserve_bytes: the size of the state that a backend has asked for. It then also gets y.
    """

    is_wanted: bool = False
    gate_axis: int | None = None
    reserve_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything about a call but its arrays."""

    norm: Norm
    settings: Settings = dataclasses.field(default_factory=Settings)
    neighbours: Neighbours = dataclasses.field(default_factory=Neighbours)
    saved: Saved = dataclasses.field(default_factory=Saved)

    @property
    def keeps_residual(self) -> bool:
        """Whether backward needs the residual to find the activation's slope."""
        is_activated = self.norm.has_residual and self.norm.activation is not None
        return is_activated and self.saved.gate_axis is None

    def with_norm(self, **changes: Any) -> Self:
        return dataclasses.replace(self, norm=dataclasses.replace(self.norm, **changes))

    def with_settings(self, **changes: Any) -> Self:
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def with_neighbours(self, **changes: Any) -> Self:
        return dataclasses.replace(self, neighbours=dataclasses.replace(self.neighbours, **changes))

    def with_saved(self, **changes: Any) -> Self:
        return dataclasses.replace(self, saved=dataclasses.replace(self.saved, **changes))

    def local(self) -> Self:
        """With statistics that span no mapped axis."""
        return self.with_norm(replicas=Replicas())

    def with_axis_at(self, position: int) -> Self:
        """For an x with one more axis, in front of the channels."""
        pool, gate_axis = self.norm.pool, self.saved.gate_axis
        return self.with_norm(
            channel_axes=tuple(axis + 1 for axis in self.norm.channel_axes),
            pool=pool and (*pool[:position], None, *pool[position:]),
        ).with_saved(gate_axis=None if gate_axis is None else gate_axis + (gate_axis >= position))

    def bare(self, dtype: np.dtype) -> Self:
        """Without all that follows the normalisation, which returns `dtype`."""
        bare = self.with_norm(dtype=dtype, activation=None, residual_dtype=None, copy_dtype=None)
        return bare.with_norm(pool=None).with_saved(gate_axis=None, reserve_bytes=0)
