"""Calls a native handler on buffers of its own."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax


def custom_call(
    target: str,
    operands: Iterable[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> list[jax.Array]:
    """The results of `jax_cudnn_bn_<target>`. `aliases` maps operands' positions to results'.

    XLA would hand a handler slices of larger buffers, which may be misaligned or overlap each
    other. A barrier on each array prevents that. One barrier on a tuple would not.
    """
    call = jax.ffi.ffi_call(f"jax_cudnn_bn_{target}", results, input_output_aliases=aliases)
    arrays = call(*map(lax.optimization_barrier, operands), **attributes)
    return list(map(lax.optimization_barrier, arrays))
