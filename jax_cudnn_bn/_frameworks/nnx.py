"""NNX modules change in place, so a fused call runs on copies and then updates the originals."""

import functools
import inspect
import operator
from typing import Any, ParamSpec, TypeVar

import jax
from flax import nnx

from jax_cudnn_bn._frameworks import methods, subclass
from jax_cudnn_bn._fuse import fused

P = ParamSpec("P")
R = TypeVar("R")

_CONTEXT = "jax_cudnn_bn.nnx.fuse"


def fuse(model: Any, disabled: frozenset[str]) -> Any:
    if subclass.is_a(model, nnx.Module):
        return subclass.fuse(model, disabled, describe)
    return Fused(model, disabled) if _modules_in(_with_own_arguments(model, (), {})) else None


def describe(base: Any, disabled: frozenset[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    members = {
        name: methods.fused(method, disabled, _call_fused, name == "__call__")
        for name, method in methods.of(base, nnx.Module).items()
    }
    return members, {"pytree": base._pytree__is_pytree}


@jax.tree_util.register_pytree_with_keys_class
class Fused(fused.Fused[P, R]):
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return _call_fused(self.__wrapped__, args, kwargs, self.disabled, True)


def _call_fused(
    fn: Any, args: Any, kwargs: Any, disabled: frozenset[str], expects_norms: bool
) -> Any:
    inputs = _with_own_arguments(fn, args, kwargs)
    # A `jax.Ref` is updated in place under any trace, and a copy would lose the update.
    if fused.is_idle() or _holds_refs(inputs):
        return fused.call_fused(fn, args, kwargs, disabled, expects_norms)
    with nnx.update_context(_CONTEXT):
        tree = nnx.to_tree(inputs, ctxtag=_CONTEXT)
        outputs = fused.call_fused(_call_on_copies, (tree,), {}, disabled, expects_norms)
        _, result = nnx.from_tree(outputs, ctxtag=_CONTEXT, is_inner=False)
    return result


def _with_own_arguments(fn: Any, args: Any, kwargs: Any) -> Any:
    """A partial's modules, and a method's, must be passed like any others."""
    while isinstance(fn, functools.partial):
        fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
    callee = (fn.__func__, fn.__self__) if inspect.ismethod(fn) else (fn,)
    return (*callee, *args), kwargs


def _call_on_copies(inputs: Any) -> Any:
    """Rebuilds the modules inside the trace. Returns those that changed, and the result."""
    (fn, *args), kwargs = nnx.from_tree(inputs, ctxtag=_CONTEXT, is_inner=True)
    modules = _modules_in((fn, args, kwargs))
    before = list(map(_snapshot, modules))
    result = fn(*args, **kwargs)
    # The others may belong to an outer trace, where even writing the same values is an error.
    changed = [module for module, old in zip(modules, before, strict=True) if _differs(module, old)]
    return nnx.to_tree((changed, result), ctxtag=_CONTEXT)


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
