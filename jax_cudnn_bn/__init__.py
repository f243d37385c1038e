"""Fast, accurate batch normalisation for JAX."""

from jax_cudnn_bn import _extension, config  # noqa: F401
from jax_cudnn_bn._api import (
    Moments,
    batch_norm_inference,
    batch_norm_training,
    moments,
    update_running_stats,
)
from jax_cudnn_bn._select import UnsupportedError

__all__ = [
    "Moments",
    "UnsupportedError",
    "batch_norm_inference",
    "batch_norm_training",
    "config",
    "moments",
    "update_running_stats",
]
