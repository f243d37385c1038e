"""A drop-in replacement for `flax.nnx.BatchNorm`, and `fuse` for functions that mutate modules."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_cudnn_bn import _fuse, _layers
from jax_cudnn_bn._problem import Activation, Mode

__all__ = ["BatchNorm", "fuse"]

P = ParamSpec("P")
R = TypeVar("R")

_CONTEXT = "jax_cudnn_bn.nnx.fuse"


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm` on this package's kernels, with the same arguments and variables.

    `use_fast_variance` has no effect: the variance is always computed in a stable way.

    Args:
      activation: `"relu"`, `"relu6"` or `"silu"`, applied last.
      implementation: the backend. None takes the setting of that name.
      mode: cuDNN's algorithm. None takes the setting of that name.
      unbiased: whether the running variance gets Bessel's correction, as in PyTorch.
    """

    def __init__(
        self,
        num_features: int,
        *,
        activation: Activation | None = None,
        implementation: str | None = None,
        mode: Mode | None = None,
        unbiased: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(num_features, **options)
        self.activation = activation
        self.implementation = implementation
        self.mode = mode
        self.unbiased = unbiased

    # Shows Flax's arguments in place of `**options`, without repeating them here.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            *inspect.signature(nnx.BatchNorm.__init__).parameters.values(),
            *list(inspect.signature(__init__).parameters.values())[2:-1],
        ]
    )

    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """Returns `activation(normalised x + residual)`.

        Args:
          x: the input.
          use_running_average: whether to use the stored statistics instead of the batch's.
            Overrides the attribute.
          mask: broadcasts to x. False positions are left out of the batch's statistics.
          residual: an array of x's shape.
        """
        norm = _layers.Norm.of(self, self.axis, self.epsilon, self.mode)
        frozen = self.use_running_average if use_running_average is None else use_running_average
        # Without a choice of statistics, Flax raises the error that explains its options.
        if frozen is None or norm.needs_original(x, self.dtype, self.param_dtype, self.mean[...]):
            return norm.finish(super().__call__(x, frozen, mask=mask), residual)

        stored = (self.mean, self.var, self.scale, self.bias)
        values = (None if variable is None else variable[...] for variable in stored)
        x, mean, var, scale, bias = self.promote_dtype((x, *values), dtype=self.dtype)
        dtype = _layers.result_type(x, scale, bias, residual) if self.dtype is None else self.dtype
        if frozen:
            return norm.inference(x, scale, bias, mean, var, residual, dtype)

        y, batch = norm.training(
            x, scale, bias, residual, dtype, mask, self.axis_name, self.axis_index_groups
        )
        batch_dtype = _layers.result_type(x if self.dtype is None else self.dtype, jnp.float32)
        self.mean[...], self.var[...] = jax.lax.stop_gradient(
            norm.blend(self.mean[...], self.var[...], batch, self.momentum, batch_dtype)
        )
        return y


def fuse(fn: Callable[P, R]) -> _fuse.Fused[P, R]:
    """`jax_cudnn_bn.fuse` for a function that mutates NNX modules.

    Args:
      fn: a module, a method of one, or a function that gets its modules as arguments. Changes to
        them reach the caller, as under `nnx.jit`.
    """
    if not callable(fn):
        raise TypeError(f"fuse needs a function, but got fn={fn!r}. Pass it without calling it.")
    pure = _fuse.fuse(_call_on_copies)
    # A method's module must be passed like any other argument.
    callee = (fn.__func__, fn.__self__) if inspect.ismethod(fn) else (fn,)

    def fused(*args: Any, **kwargs: Any) -> Any:
        if _holds_refs((callee, args, kwargs)):
            # A `jax.Ref` is updated in place under any trace, and a copy would lose the update.
            return _fuse.fuse(fn)(*args, **kwargs)
        with nnx.update_context(_CONTEXT):
            inputs = nnx.to_tree(((*callee, *args), kwargs), ctxtag=_CONTEXT)
            _, result = nnx.from_tree(pure(inputs), ctxtag=_CONTEXT, is_inner=False)
        return result

    def report(*args: Any, **kwargs: Any) -> _fuse.FusionReport:
        return pure.report(nnx.to_tree(((*callee, *args), kwargs)), context=None)

    return _fuse.with_report(fn, fused, report)


def _call_on_copies(inputs: Any, context: str | None = _CONTEXT) -> Any:
    """Rebuilds the modules inside the trace. Returns those that changed, and the result."""
    (fn, *args), kwargs = nnx.from_tree(
        inputs, ctxtag=context, is_inner=None if context is None else True
    )
    modules = _modules_in((fn, args, kwargs))
    before = list(map(_snapshot, modules))
    result = fn(*args, **kwargs)
    # The others may belong to an outer trace, where even writing the same values is an error.
    changed = [module for module, old in zip(modules, before, strict=True) if _differs(module, old)]
    return nnx.to_tree((changed, result), ctxtag=context)


def _modules_in(tree: Any) -> list[Any]:
    return list(filter(_is_stateful, jax.tree.leaves(tree, is_leaf=_is_stateful)))


def _holds_refs(tree: Any) -> bool:
    nodes = (node for _, node in nnx.iter_graph(_modules_in(tree), graph=True))
    return any(isinstance(node, nnx.Variable) and node.ref for node in nodes)


def _snapshot(module: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(nnx.split(module, graph=True))


def _differs(module: Any, snapshot: tuple[list[Any], Any]) -> bool:
    (values, structure), (old_values, old_structure) = _snapshot(module), snapshot
    return structure != old_structure or any(map(operator.is_not, values, old_values))


def _is_stateful(value: Any) -> bool:
    return isinstance(value, nnx.Variable) or nnx.graph.is_graph_node(value)
