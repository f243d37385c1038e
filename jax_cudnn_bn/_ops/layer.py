"""The record of a layer that a call can hold, before its norm or behind it.

A record is all that batching, sharding, differentiation and lowering know about the layer. Its
result keeps the axes of its input, though their sizes may change.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax

if TYPE_CHECKING:
    from jax_cudnn_bn._ops.activations import Activation
    from jax_cudnn_bn._ops.problem import Problem

Shape = tuple[Any, ...]
# For each axis of an array: its size, and the axis of the normalised tensor that it runs along.
Axes = list[tuple[Any, int | None]]


def with_channels(shape: Shape, channel_axes: tuple[int, ...], channels: Any) -> Shape:
    return tuple(channels if axis in channel_axes else size for axis, size in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Layer(abc.ABC):
    """Subclasses add the layer's static geometry as fields.

    Attributes:
      noun: what reports call it, if they mention it.
      mixes_channels: whether a channel of its result needs all of its input's.
      is_channels_last: whether its kernels need that layout.
      takes_groups: whether its parameters have the leading axes that `vmap` adds.
      is_pulled_back_early: for a source, whether `gradient_sums` takes the direct term of dx back
        through it, as it does through every layer behind the norm, and for a frozen norm.
      outlasts_source: whether the call's source runs apart first, if no family takes both.
      is_repeated: whether backward computes it again, even where XLA could keep forward's result.
    """

    noun: ClassVar[str] = "layer"
    mixes_channels: ClassVar[bool] = False
    is_channels_last: ClassVar[bool] = False
    takes_groups: ClassVar[bool] = True
    is_pulled_back_early: ClassVar[bool] = False
    outlasts_source: ClassVar[bool] = False
    is_repeated: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of its operands beside x. Each has a gradient."""
        return ()

    @property
    def keeps_result(self) -> bool:
        """Whether backward reads its result."""
        return False

    def without_last_norm(self, dtype: Any) -> "tuple[Layer, Activation | None] | None":
        """If backward needs its result from before a frozen norm that it ends in: the two parts.

        That norm's parameters are `gain`, `centre` and `shift`.
        """
        return None

    @abc.abstractmethod
    def __call__(self, problem: "Problem", x: jax.Array, arrays: dict[str, jax.Array]) -> jax.Array:
        """Its formula, in x's type."""

    def result_shape(self, shape: Shape, channel_axes: tuple[int, ...]) -> Shape:
        return shape

    def parameter_type(self, name: str, problem: "Problem") -> tuple[Axes, Any]:
        """By default, one value for each channel."""
        return problem.per_channel, problem.stats_dtype

    def whole_axes(self, channel_axes: tuple[int, ...]) -> tuple[int, ...]:
        """Those that no device may have only a part of."""
        return channel_axes if self.mixes_channels else ()

    def moved(self, order: Sequence[int | None]) -> Self:
        """For an x whose axis i is the present one's `order[i]`, or is new."""
        return self
