"""`fuse` for a Keras 3 model on the JAX backend."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from jax_cudnn_bn import _fuse

__all__ = ["fuse", "report"]

M = TypeVar("M", bound=keras.Model)


def fuse(model: M, *, disable: str | Iterable[str] = ()) -> M:
    """Makes `fit`, `evaluate` and `predict` run the model through `jax_cudnn_bn.fuse`.

    The model's layers, weights and saved files stay as they are, so fuse it again after loading.

    Args:
      model: it is changed in place.
      disable: the names of patterns to leave alone.

    Returns:
      The same model.
    """
    fused = _fused(model, disable)

    def stateless_call(*args: Any, **kwargs: Any) -> Any:
        results, masks = fused(*args, **kwargs)
        for output, mask in zip(keras.tree.flatten(results[0]), masks, strict=True):
            if mask is not None:
                set_keras_mask(output, mask)
        return results

    model.stateless_call = stateless_call
    model.train_function = model.test_function = model.predict_function = None
    return model


def report(
    model: keras.Model, x: Any, *, training: bool = True, disable: str | Iterable[str] = ()
) -> _fuse.FusionReport:
    """What the fused model would run for a batch like x. Computes nothing."""
    variables = model.trainable_variables, model.non_trainable_variables
    values = ([variable.value for variable in some] for some in variables)
    return _fused(model, disable).report(*values, x, training=training)


def _fused(model: keras.Model, disable: str | Iterable[str]) -> _fuse.Fused[..., Any]:
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a keras.Model; got {type(model).__name__}.")
    if (backend := keras.backend.backend()) != "jax":
        raise ValueError(f"Keras runs on {backend!r}. Set KERAS_BACKEND=jax before importing it.")
    # The class's method, so that fusing twice is the same as fusing once.
    return _fuse.fuse(
        functools.partial(_with_masks, type(model).stateless_call, model), disable=disable
    )


def _with_masks(call: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
    """Keras attaches a mask to the output itself, where the loss looks for it."""
    results = call(*args, **kwargs)
    return results, list(map(get_keras_mask, keras.tree.flatten(results[0])))
