"""What `jax.export` needs to know about the kernels."""

import jax

from jax_cudnn_bn._kernels import extension


def export_safety_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that let `jax.export` keep this package's custom calls."""
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, extension.target_names()))
