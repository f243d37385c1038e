"""Fast, accurate batch normalisation for JAX."""

from jax_cudnn_bn import _jax_version, _rehearsal, config  # noqa: F401 (the first checks JAX)
from jax_cudnn_bn._api import (
    Moments,
    batch_norm_inference,
    batch_norm_training,
    group_norm,
    moments,
    update_running_stats,
)
from jax_cudnn_bn._compare import Comparison, compare
from jax_cudnn_bn._explain import Plan, explain
from jax_cudnn_bn._export import export_safety_checks
from jax_cudnn_bn._frameworks import fuse
from jax_cudnn_bn._fuse import FusedCall, FusionReport
from jax_cudnn_bn._fuse.survey import report
from jax_cudnn_bn._kernels.route import UnsupportedError
from jax_cudnn_bn._version import __version__

__all__ = [
    "Comparison",
    "FusedCall",
    "FusionReport",
    "Moments",
    "Plan",
    "UnsupportedError",
    "__version__",
    "batch_norm_inference",
    "batch_norm_training",
    "compare",
    "config",
    "explain",
    "export_safety_checks",
    "fuse",
    "group_norm",
    "moments",
    "report",
    "update_running_stats",
]

_rehearsal.check_jax()
