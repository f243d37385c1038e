"""Calls a native handler on buffers of its own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from jax_cudnn_bn._ops.operands import Arrays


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


def call_by_name(
    target: str,
    given: Arrays,
    types: Mapping[str, Any],
    buffer_shape: Callable[[str, tuple[int, ...]], tuple[int, ...]],
    workspace_bytes: int = 0,
    **options: Any,
) -> Arrays:
    """The same, with each array reshaped to its buffer and back. Scratch is the last result."""
    buffers = [jax.ShapeDtypeStruct(buffer_shape(n, t.shape), t.dtype) for n, t in types.items()]
    buffers += [jax.ShapeDtypeStruct((workspace_bytes,), "uint8")] * bool(workspace_bytes)
    operands = (array.reshape(buffer_shape(name, array.shape)) for name, array in given.items())
    results = zip(types, custom_call(target, operands, buffers, **options), strict=False)
    return {name: array.reshape(types[name].shape) for name, array in results}
