"""A transformed Haiku function is a pair, of which `apply` is fused."""

from typing import Any

import haiku as hk
import jax

from jax_cudnn_bn._fuse import Fused

_PAIRS = (
    hk.Transformed,
    hk.TransformedWithState,
    hk.MultiTransformed,
    hk.MultiTransformedWithState,
)


def fuse(model: Any, disabled: frozenset[str]) -> Any:
    if not isinstance(model, _PAIRS):
        return None

    def fused(apply: Any) -> Any:
        return Fused(apply.__wrapped__ if isinstance(apply, Fused) else apply, disabled)

    return model._replace(apply=jax.tree.map(fused, model.apply, is_leaf=callable))
