"""`fuse`: moves the adds and activations that follow batch norms into their calls.

`inline` opens nested calls, `tail` finds what a call can absorb, and `rewrite` applies each
pattern to a jaxpr and to those inside it. The result is evaluated in the caller's trace, so it is
differentiated, batched and partitioned like any other code.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp

from jax_cudnn_bn._fuse import calls
from jax_cudnn_bn._fuse.report import FusedCall, FusionReport
from jax_cudnn_bn._fuse.rewrite import rewrite

__all__ = ["Fused", "FusedCall", "FusionReport", "fuse", "with_report"]

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class Fused(Protocol[P, R_co]):
    """A function returned by `fuse`."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def report(self, *args: P.args, **kwargs: P.kwargs) -> FusionReport:
        """What a call with these arguments would fuse and leave. Computes nothing."""


def fuse(fn: Callable[P, R_co]) -> Fused[P, R_co]:
    """Returns `fn` with residual adds and activations moved into its batch norms.

    `fn` is traced at each call, so put `jax.jit` and `jax.grad` outside. Its arguments reach it
    unchanged, whatever their types.

    Args:
      fn: a pure function. For one that mutates NNX modules, use `jax_cudnn_bn.nnx.fuse`.

    Returns:
      A function with the same results up to rounding, and a `report` method.
    """
    if not callable(fn):
        raise TypeError(f"fuse needs a function, but got fn={fn!r}. Pass it without calling it.")

    def fused(*args: Any, **kwargs: Any) -> Any:
        traced, assemble = _trace(fn, args, kwargs)
        if calls.is_differentiated(traced.jaxpr):
            warnings.warn(
                "fuse got a function that is already differentiated, and has no effect on it. "
                "Fuse the model, and differentiate that: jax.grad(fuse(fn)).",
                stacklevel=2,
            )
        jaxpr, _ = rewrite(traced.jaxpr)
        return assemble(jax.core.eval_jaxpr(jaxpr, traced.consts))

    def report(*args: Any, **kwargs: Any) -> FusionReport:
        traced, _ = _trace(fn, args, kwargs)
        return FusionReport(rewrite(traced.jaxpr)[1])

    return with_report(fn, fused, report)


def with_report(
    fn: Callable[P, R_co], fused: Callable[..., Any], report: Callable[..., FusionReport]
) -> Fused[P, R_co]:
    # `fn` may be a module, whose attributes must not be copied.
    functools.update_wrapper(fused, fn, updated=())
    fused.report = report  # type: ignore[attr-defined]
    return cast(Fused[P, R_co], fused)


def _trace(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Callable[[list[Any]], Any]]:
    """Returns the jaxpr of a call, and a function that builds its result from the jaxpr's.

    The arguments are closed over, so JAX itself tells traced values from static ones.
    """
    tree: Any = None
    static: list[Any] = []
    computed = object()

    def call() -> list[Any]:
        nonlocal tree
        leaves, tree = jax.tree.flatten(fn(*args, **kwargs))
        static.extend(computed if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves)
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    def assemble(values: list[Any]) -> Any:
        # A jaxpr returns its constants as Python or NumPy values.
        rest = map(jnp.asarray, values)
        return tree.unflatten(next(rest) if leaf is computed else leaf for leaf in static)

    try:
        return jax.make_jaxpr(call)(), assemble
    except Exception as error:
        # Matched by name, because Flax is optional.
        if type(error).__name__ != "TraceContextError":
            raise
        raise TypeError(
            "fuse needs a pure function, but this one mutates an NNX module. Use "
            "jax_cudnn_bn.nnx.fuse, and pass the module to the function as an argument."
        ) from error
