"""A drop-in replacement for `flax.nnx.BatchNorm`, and `fuse` for functions that mutate modules."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_cudnn_bn import _fuse, _layers, _subclasses
from jax_cudnn_bn._ops.activations import ActivationLike
from jax_cudnn_bn.config import Mode

__all__ = ["BatchNorm", "fuse"]

P = ParamSpec("P")
R = TypeVar("R")

_CONTEXT = "jax_cudnn_bn.nnx.fuse"


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm` on this package's kernels, with the same arguments and variables.

    `use_fast_variance` has no effect: the variance is always computed in a stable way.

    Args:
      activation: a name such as `"relu"`, or an elementwise function. It is applied last.
      implementation: the backend. None takes the setting of that name.
      mode: cuDNN's algorithm. None takes the setting of that name.
      unbiased: whether the running variance gets Bessel's correction, as in PyTorch.
    """

    def __init__(
        self,
        num_features: int,
        *,
        activation: ActivationLike = None,
        implementation: str | None = None,
        mode: Mode | None = None,
        unbiased: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(num_features, **options)
        backend = {"implementation": implementation, "mode": mode}
        _subclasses.store(self, BatchNorm, activation=activation, **backend, unbiased=unbiased)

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
        norm = _layers.Layer.of(self, BatchNorm, self.axis, self.epsilon)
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


def fuse(fn: Callable[P, R], *, disable: str | Iterable[str] = ()) -> _fuse.Fused[P, R]:
    """`jax_cudnn_bn.fuse` for a function that mutates NNX modules.

    Args:
      fn: a module, a method of one, or a function that gets its modules as arguments. Changes to
        them reach the caller, as under `nnx.jit`.
      disable: the names of patterns to leave alone.

    Returns:
      For a module, one of a subclass that shares all its attributes, and so has the same state.
    """
    if not (isinstance(fn, nnx.Module) and callable(fn)):
        return _Fused(fn, disable)
    is_pytree = not jax.tree_util.treedef_is_leaf(jax.tree.structure(fn))
    module = _empty_module(type(fn), _fuse.pattern_names(disable), is_pytree)
    object.__setattr__(module, "__dict__", vars(fn))
    return module


@jax.tree_util.register_pytree_with_keys_class
class _Fused(_fuse.Fused[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        inputs = self._inputs(args, kwargs)
        if _holds_refs(inputs):
            # A `jax.Ref` is updated in place under any trace, and a copy would lose the update.
            return super().__call__(*args, **kwargs)
        pure = _fuse.Fused(_call_on_copies, self.disabled)
        with nnx.update_context(_CONTEXT):
            outputs = pure(nnx.to_tree(inputs, ctxtag=_CONTEXT))
            _, result = nnx.from_tree(outputs, ctxtag=_CONTEXT, is_inner=False)
        return result

    def report(self, *args: P.args, **kwargs: P.kwargs) -> _fuse.FusionReport:
        pure = _fuse.Fused(_call_on_copies, self.disabled)
        return pure.report(nnx.to_tree(self._inputs(args, kwargs)), context=None)

    def _inputs(self, args: Any, kwargs: Any) -> Any:
        fn: Any = self.__wrapped__
        while isinstance(fn, functools.partial):
            fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
        # A method's module must be passed like any other argument.
        callee = (fn.__func__, fn.__self__) if inspect.ismethod(fn) else (fn,)
        return (*callee, *args), kwargs


def _empty_module(base: Any, disabled: frozenset[str], is_pytree: bool) -> Any:
    return object.__new__(_fused_class(base, disabled, is_pytree))


@functools.cache
def _fused_class(base: Any, disabled: frozenset[str], is_pytree: bool) -> type:
    fused = _Fused(base.__call__, disabled)

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _empty_module, (base, disabled, is_pytree), module.__getstate__()

    methods = {"__call__": fused, "__reduce_ex__": reduce, "__module__": __name__}
    if not hasattr(base, "report"):
        methods["report"] = lambda module, *args, **kwargs: fused.report(module, *args, **kwargs)
    options = {} if is_pytree else {"pytree": False}
    return type(base)(f"Fused{base.__name__}", (base,), methods, **options)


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
