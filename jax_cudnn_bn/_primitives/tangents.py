"""Linear maps of tangents that are defined by what reverse mode does with them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cudnn_bn import _compat

# From what forward saved and the results' cotangents, to the inputs' cotangents.
Pullback = Callable[[Any, Any], Any]


def by_pullback(
    pullback: Pullback, saved: Any, tangents: Any, results: Any, axis_names: Sequence[Hashable] = ()
) -> Any:
    """The tangents of `results`. Reverse mode runs `pullback`, and forward mode its transpose.

    `axis_names` are the mapped axes that `pullback` sums over.
    """
    flattened: Any = map(jax.tree.flatten, (saved, tangents, results))
    (kept, saved_tree), (moving, tangent_tree), (leaves, result_tree) = flattened

    def flat(kept: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        found = pullback(saved_tree.unflatten(kept), result_tree.unflatten(cotangents))
        return tangent_tree.flatten_up_to(found)

    return result_tree.unflatten(
        _tangent.bind(
            *kept,
            *moving,
            pullback=flat,
            kept=len(kept),
            results=tuple(jax.typeof(leaf).to_tangent_aval() for leaf in leaves),
            axis_names=tuple(axis_names),
        )
    )


def _push(*values: Any, pullback: Pullback, kept: int, results: Sequence[Any], **_: Any) -> Any:
    with _compat.in_precision_of_types(*results, *map(jax.typeof, values)):
        zeros = [ad.instantiate_zeros(ad.Zero(aval)) for aval in results]
        _, transposed = jax.vjp(functools.partial(pullback, values[:kept]), zeros)
        return transposed(list(values[kept:]))[0]


def _pull(cotangents: Any, *values: Any, pullback: Pullback, kept: int, **_: Any) -> list[Any]:
    found = pullback(values[:kept], list(map(ad.instantiate_zeros, cotangents)))
    return [None] * kept + _for_unknowns(values[kept:], found)


def _for_unknowns(values: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    pairs = zip(values, cotangents, strict=True)
    return [cotangent if ad.is_undefined_primal(value) else None for value, cotangent in pairs]


def _differentiate(values: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def push(moved: dict[int, Any]) -> Any:
        return _push(*(moved.get(i, value) for i, value in enumerate(values)), **params)

    return jax.jvp(push, ({i: values[i] for i in moving},), (moving,))


def _batch(axis: Any, values: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    """Every example gets tangents of its own, so that the pullback can simply be mapped."""
    kept, results = params["kept"], params["results"]
    if all(dim is None for dim in dims) and axis.name not in params["axis_names"]:
        return _tangent.bind(*values, **params), [None] * len(results)
    moving = [
        batching.bdim_at_front(value, dim, axis.size, axis.explicit_mesh_axis)
        for value, dim in zip(values[kept:], dims[kept:], strict=True)
    ]
    mapped = jax.vmap(
        params["pullback"],
        (tuple(dims[:kept]), 0),
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )
    params |= {"pullback": mapped, "results": tuple(_compat.batched(a, axis) for a in results)}
    return _tangent.bind(*values[:kept], *moving, **params), [0] * len(results)


_tangent = Primitive("batch_norm_tangent")
_tangent.multiple_results = True
_tangent.def_impl(_push)
_tangent.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_tangent, mlir.lower_fun(_push))
ad.primitive_transposes[_tangent] = _pull
ad.primitive_jvps[_tangent] = _differentiate
batching.fancy_primitive_batchers[_tangent] = _batch


def for_reverse_mode(tangents: Any) -> Any:
    """The same, on their way into a `custom_vjp`. Forward mode fails here, with the remedy."""
    leaves, tree = jax.tree.flatten(tangents)
    return jax.tree.unflatten(tree, _reverse_only.bind(*leaves) if leaves else [])


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "can't apply forward-mode autodiff (jvp) to a custom_vjp function, which jax_cudnn_bn's "
        "functions and layers are by default. Call jax_cudnn_bn.config.update(forward_mode=True)."
    )


_reverse_only = Primitive("batch_norm_reverse_only")
_reverse_only.multiple_results = True
_reverse_only.def_impl(_refuse)
_reverse_only.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_reverse_only, _refuse)
ad.primitive_transposes[_reverse_only] = lambda found, *values: _for_unknowns(values, found)
ad.primitive_jvps[_reverse_only] = _refuse
batching.primitive_batchers[_reverse_only] = _refuse
