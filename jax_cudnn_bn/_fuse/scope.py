"""What `fuse` knows about a jaxpr beyond its equations."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable
from typing import Any

import jax

from jax_cudnn_bn import _compat, config
from jax_cudnn_bn._fuse.graph import Atom, type_of
from jax_cudnn_bn._ops.call import Convolutions


@dataclasses.dataclass(frozen=True)
class Scope:
    """Attributes:
    disabled: the names of the patterns to leave alone.
    examples: how many the vmaps around `fuse` will add to each tensor, on one device.
    xla_fuses_convolutions: whether XLA merges their padding and what follows them by itself.
    convolved: the sizes of all that convolutions read and write in the fused function.
    footprint: the elements that all its convolutions and products read and write.
    rounded: the positions of the inputs that `convolutions.rounding` has found to be so.
    """

    settings: config.Settings
    disabled: frozenset[str]
    examples: Any
    xla_fuses_convolutions: bool
    convolved: frozenset[Any] = frozenset()
    footprint: int = 0
    rounded: frozenset[int] = frozenset()

    @classmethod
    def current(cls, disabled: frozenset[str]) -> "Scope":
        examples = math.prod(_compat.enclosing_vmaps().values())
        return cls(config.current(), disabled, examples, _xla_fuses_convolutions())

    @property
    def ignores_sizes(self) -> bool:
        return self.settings.fuse == "always"

    def convolutions_beside(self, tensor: Atom) -> Convolutions:
        """Sizes tell across any views, elementwise work and loops."""
        if not self.convolved:
            return "none"
        return "seen" if type_of(tensor).size in self.convolved else "likely"

    def is_large(self, tensor: Atom, dtype: Any, least_bytes: int) -> bool:
        """Whether it meets a size rule, if held in that type. A symbolic size does not."""
        size = self.size_of(tensor)
        is_enough = isinstance(size, int) and size * dtype.itemsize >= least_bytes
        return is_enough or self.ignores_sizes

    def size_of(self, tensor: Atom) -> Any:
        """How many of its elements one device really gets."""
        return self.examples * math.prod(own_shape(type_of(tensor).shape, type_of(tensor).sharding))


def own_shape(shape: Iterable[Any], sharding: Any) -> tuple[Any, ...]:
    """On one device, as far as the type tells."""
    names = (entry if isinstance(entry, tuple) else (entry,) for entry in sharding.spec)
    devices = (math.prod(sharding.mesh.shape.get(name, 1) for name in some) for some in names)
    return tuple(size // count for size, count in zip(shape, devices, strict=True))


def _xla_fuses_convolutions() -> bool:
    flag = r"--xla_gpu_experimental_enable_conv_fusion(?:=(\w+))?"
    values = re.findall(flag, os.environ.get("XLA_FLAGS", ""))
    return (
        values[-1].lower() not in ("false", "0") if values else jax.__version_info__ >= (0, 12, 2)
    )
