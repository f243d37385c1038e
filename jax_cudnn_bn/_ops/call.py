"""The static description of a call. Every call has this form, and any part but the norm may lack:

    on load    z = source(x)                  cheap to repeat, and so never stored
               h = activation(branch(scale (z - mean) / sqrt(var + epsilon) + bias) + residual)
    compute    y = layer(h)
    on store   y's moments, for the next norm

The mean and variance are z's own, or are given. Ordinary differentiation chains such calls through
their moments, so no kernel knows its neighbour. A layer with no norm before it takes one that
changes nothing.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.layer import Layer
from jax_cudnn_bn.config import Settings

Stage = Literal["forward", "backward", "moments", "normalise", "gradient_sums", "input_gradient"]
Convolutions = Literal["none", "likely", "seen"]
Kind = Literal["batch", "group", "instance"]

# A fused stage reduces x to per-channel values and then applies them. A split stage does either.
SPLIT: dict[Stage, tuple[Stage, Stage]] = {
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
    """The norm and its epilogue.

    Attributes:
      channel_axes: those of the parameters, ascending.
      merged_channels: how many neighbours along the last of them share their statistics.
      dtype: y's type.
      group_rank: how many leading axes of x index independent problems: those that vmap adds, or
        the examples of a group or instance norm.
      residual_dtype: x's type or the statistics'; None without a residual.
      copy_dtype: the type in which y is returned a second time, if it is. Backward then gets
        both cotangents unsummed.
      replicas: the mapped axes that the statistics span and that no vmap has consumed yet.
      frozen: whether the statistics owe nothing to x.
      is_per_example: whether it is a group or an instance norm, with no axis for a batch to reduce.
      is_stock: whether `fuse` found it in other code, which must go on working wherever it did.
      is_absent: whether its operands are constants that change nothing.
    """

    channel_axes: tuple[int, ...]
    dtype: np.dtype
    epsilon: float = 1e-5
    group_rank: int = 0
    merged_channels: int = 1
    activation: Activation | None = None
    residual_dtype: np.dtype | None = None
    copy_dtype: np.dtype | None = None
    replicas: Replicas = dataclasses.field(default_factory=Replicas)
    frozen: bool = False
    is_per_example: bool = False
    is_stock: bool = False
    is_absent: bool = False

    @property
    def kind(self) -> Kind:
        if not self.is_per_example:
            return "batch"
        return "group" if self.merged_channels > 1 else "instance"

    @property
    def has_residual(self) -> bool:
        return self.residual_dtype is not None

    @property
    def may_have_gate(self) -> bool:
        """Behind a residual x no longer tells the activation's slope, but one bit may."""
        return self.has_residual and bool(self.activation and self.activation.is_open)


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What surrounds a call. It changes the speed, never the result.

    Attributes:
      reader: what reads y. XLA can fuse the formula into a lone sum or copy, and perhaps into an
        "unknown" reader. A "layer" applies the norm itself. Any other takes y from "memory".
      convolutions: whether there are any, since XLA runs them channels last. They are "seen", or
        only "likely" if x is an image.
      spare: the tensor, if any, that nothing needs after backward, which may write dx over it.
      footprint: what the function's layers read and write, in multiples of x, if that is known.
    """

    reader: Literal["memory", "unknown", "sum", "pad", "split", "concatenation", "layer"] = "memory"
    convolutions: Convolutions = "none"
    spare: Literal["x", "dy"] | None = None
    footprint: int | None = None


@dataclasses.dataclass(frozen=True)
class Saved:
    """What forward leaves for backward, beyond the operands and the statistics.

    Attributes:
      is_wanted: whether a backward stage will follow, or this is one.
      gate_axis: the axis along which the gate's bits are packed, if there is a gate.
      has_own_mean: whether it leaves each channel's mean from before the channels were merged.
    """

    is_wanted: bool = False
    gate_axis: int | None = None
    has_own_mean: bool = False


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything about a call but its arrays.

    Attributes:
      measures: whether it returns y's moments, which span the norm's replicas. It needs a layer.
    """

    norm: Norm
    settings: Settings = dataclasses.field(default_factory=Settings)
    surroundings: Surroundings = dataclasses.field(default_factory=Surroundings)
    saved: Saved = dataclasses.field(default_factory=Saved)
    source: Layer | None = None
    layer: Layer | None = None
    measures: bool = False

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The last is the outermost, which is the first to run apart."""
        both = (self.layer, self.source) if self.is_source_outermost else (self.source, self.layer)
        return tuple(layer for layer in both if layer)

    @property
    def is_source_outermost(self) -> bool:
        return bool(self.source and (not self.layer or self.layer.outlasts_source))

    @property
    def parameters(self) -> tuple[str, ...]:
        """Those of the layers."""
        return tuple(name for layer in self.layers for name in layer.parameters)

    @property
    def sums_find_direct_term(self) -> bool:
        """Whether `gradient_sums` also has the inputs' gradients, but for the statistics."""
        is_early = self.source and (self.source.is_pulled_back_early or self.norm.frozen)
        return bool(self.layer or is_early)

    @property
    def keeps_residual(self) -> bool:
        """Whether backward needs the residual to find the activation's slope."""
        is_activated = self.norm.has_residual and self.norm.activation is not None
        return is_activated and self.saved.gate_axis is None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_norm(self, **changes: Any) -> Self:
        return self.replace(norm=dataclasses.replace(self.norm, **changes))

    def with_settings(self, **changes: Any) -> Self:
        return self.replace(settings=dataclasses.replace(self.settings, **changes))

    def with_surroundings(self, **changes: Any) -> Self:
        return self.replace(surroundings=dataclasses.replace(self.surroundings, **changes))

    def with_saved(self, **changes: Any) -> Self:
        return self.replace(saved=dataclasses.replace(self.saved, **changes))

    def local(self) -> Self:
        """With statistics that span no mapped axis."""
        return self.with_norm(replicas=Replicas())

    def moved(self, order: Sequence[int | None]) -> Self:
        """For an x whose axis i is the present one's `order[i]`, or is new."""
        gate_axis = self.saved.gate_axis
        return (
            self.with_norm(channel_axes=tuple(map(order.index, self.norm.channel_axes)))
            .with_saved(gate_axis=None if gate_axis is None else order.index(gate_axis))
            .replace(source=self.source and self.source.moved(order))
            .replace(layer=self.layer and self.layer.moved(order))
        )

    def without_layer(self) -> Self:
        return self.replace(layer=None, measures=False)

    def bare(self, dtype: np.dtype) -> Self:
        """Without all that follows the normalisation, which returns `dtype`."""
        bare = self.with_norm(dtype=dtype, activation=None, residual_dtype=None, copy_dtype=None)
        return bare.without_layer().with_saved(gate_axis=None, has_own_mean=False)

    def measuring(self) -> "Call":
        """The call that finds y's moments on its own."""
        norm = dataclasses.replace(self.bare(self.norm.dtype).norm, frozen=False)
        return Call(norm, self.settings, Surroundings(convolutions=self.surroundings.convolutions))


def with_new_axis(rank: int, position: int) -> tuple[int | None, ...]:
    """The order that `Call.moved` takes."""
    return (*range(position), None, *range(position, rank))
