"""A Hugging Face Flax model holds its parameters beside a Linen module, which does all the work."""

import copy
import functools
from typing import Any

from transformers.modeling_flax_utils import FlaxPreTrainedModel

from jax_cudnn_bn._frameworks import linen, subclass


def fuse(model: Any, disabled: frozenset[str]) -> Any:
    if not isinstance(model, FlaxPreTrainedModel):
        return None
    fused: Any = copy.copy(model)
    fused._module = linen.fuse(model.module, disabled)
    fused.report = functools.partial(subclass.report, fused)
    return fused
