"""A user's step, in any framework, as a pure function of its arrays."""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Step:
    """It runs on copies, so Equinox's state stays valid, and NNX's and Keras's unchanged.

    Attributes:
      arrays: those among the arguments, or their types, by path. All else is static.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not callable(fn):
            raise TypeError(f"step must be a function; got {fn!r}. Pass it without calling it.")
        self._nnx: Any = sys.modules.get("flax.nnx")
        call = {"step": jax.tree.map(self._opened, fn), "args": tuple(args), "kwargs": kwargs}
        self._tree: Any
        pairs, self._tree = jax.tree.flatten_with_path(
            self._nnx.to_tree(call) if self._nnx else call
        )
        self._leaves = [leaf for _, leaf in pairs]
        self._places = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, _ARRAYS)]
        self.arrays = [(_name(*pairs[i][0]), self._leaves[i]) for i in self._places]

    def __call__(self, *arrays: Any) -> list[tuple[str, Any]]:
        """The arrays of the result, and those that NNX has written into the arguments, by path."""
        given = dict(zip(self._places, arrays, strict=True))
        call = self._tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(self._leaves))
        call = self._nnx.from_tree(call) if self._nnx else call
        parts = jax.tree.leaves_with_path(call, self._is_module)
        modules = [(_name(*path), part) for path, part in parts if self._is_module(part)]
        keras = sys.modules.get("keras")
        with keras.StatelessScope() if keras else contextlib.nullcontext():
            result = call["step"](*call["args"], **call["kwargs"])
        unchanged = set(map(id, arrays))
        written = (pair for module in modules for pair in self._arrays_in(*module))
        return [
            *self._arrays_in("result", result),
            *(p for p in written if id(p[1]) not in unchanged),
        ]

    def _arrays_in(self, name: str, tree: Any) -> list[tuple[str, Any]]:
        def state(part: Any) -> Any:
            is_whole = self._is_module(part) and not isinstance(part, self._nnx.Variable)
            return self._nnx.state(part, graph=True) if is_whole else part

        pairs = jax.tree.leaves_with_path(jax.tree.map(state, tree, is_leaf=self._is_module))
        return [(name + jax.tree_util.keystr(p), a) for p, a in pairs if isinstance(a, jax.Array)]

    def _is_module(self, value: Any) -> bool:
        return bool(self._nnx) and isinstance(value, self._nnx.Pytree | self._nnx.Variable)

    def _opened(self, fn: Any) -> Any:
        """As a pytree of the modules that it holds."""
        if inspect.ismethod(fn) and self._is_module(fn.__self__):
            return Partial(fn.__func__, fn.__self__)
        if isinstance(fn, functools.partial):
            return Partial(
                operator.call, jax.tree.map(self._opened, fn.func), *fn.args, **fn.keywords
            )
        return fn


def _name(root: Any, *path: Any) -> str:
    return root.key + jax.tree_util.keystr(path)
