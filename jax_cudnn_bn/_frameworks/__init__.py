"""`fuse` for each framework's models. A framework is imported only if the user has done so."""

import importlib
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from jax_cudnn_bn._fuse import Fused, pattern_names

M = TypeVar("M")

# Each framework's module, and ours, whose `fuse` returns None for what is not that framework's.
_FRAMEWORKS = {
    "flax.linen": "linen",
    "flax.nnx": "nnx",
    "equinox": "equinox",
    "keras": "keras",
    "haiku": "haiku",
    "transformers.modeling_flax_utils": "transformers",
}


def fuse(fn: M, *, disable: str | Iterable[str] = ()) -> M:
    """Returns a model or function with its batch norms, and what surrounds them, on our kernels.

    Calls are traced each time, so put `jax.jit` and `jax.grad` outside. Arguments arrive unchanged,
    whatever their types.

    Args:
      fn: a Linen, NNX, Equinox, Keras or Hugging Face Flax model, a transformed Haiku function, or
        any function.
      disable: the names of patterns to leave alone, such as "add" or "activation".

    Returns:
      The same kind of thing, with the same attributes and parameters, and the same results up to
      rounding. A Keras model is changed in place.
    """
    disabled = pattern_names(disable)
    for theirs, ours in _FRAMEWORKS.items():
        if theirs in sys.modules:
            fused = importlib.import_module(f"{__name__}.{ours}").fuse(fn, disabled)
            if fused is not None:
                return fused
    function: Any = fn
    return Fused(function, disabled)  # type: ignore[return-value]
