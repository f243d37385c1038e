"""A Keras model is fused in place. Its class stays, because saved files name it."""

import functools
import types
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from jax_cudnn_bn._frameworks import methods, subclass
from jax_cudnn_bn._fuse import fused


def fuse(model: Any, disabled: frozenset[str]) -> Any:
    if not isinstance(model, keras.layers.Layer):
        return None
    check_backend()
    # A `train_step` of the user's may call the models inside this one by themselves.
    for layer in model._flatten_layers():
        if layer is model or isinstance(layer, keras.Model):
            _patch(layer, disabled, layer is model)
    return model


def check_backend() -> None:
    if (backend := keras.backend.backend()) != "jax":
        raise ValueError(f"Keras runs on {backend!r}. Set KERAS_BACKEND=jax before importing it.")


def restore(load: Any, arguments: Any, disabled: frozenset[str]) -> Any:
    """Pickles name this function."""
    return fuse(load(*arguments), disabled)


def _patch(model: Any, disabled: frozenset[str], expects_norms: bool) -> None:
    kind, attributes = type(model), vars(model)
    for name, method in methods.of(kind, keras.Model).items():
        if name != "__call__" and not _is_of_keras(method):
            own = methods.fused(method, disabled, _call_fused, False, lambda m, *_: m.variables)
            attributes[name] = types.MethodType(own, model)

    @functools.wraps(kind.call)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _call_fused(kind.call, args, kwargs, disabled, expects_norms)

    def reduce(model: Any, protocol: int) -> Any:
        return restore, (*model.__reduce__(), disabled)

    attributes["call"] = types.MethodType(call, model)
    attributes["__reduce_ex__"] = types.MethodType(reduce, model)
    if not hasattr(model, "report"):
        attributes["report"] = types.MethodType(subclass.report, model)
    if isinstance(model, keras.Model):
        model.train_function = model.test_function = model.predict_function = None


def _is_of_keras(method: Any) -> bool:
    return getattr(method, "__module__", "").startswith("keras.")


def _call_fused(
    fn: Any, args: Any, kwargs: Any, disabled: frozenset[str], expects_norms: bool
) -> Any:
    """Keras knows a tensor's mask, and the layer that added a loss, by the tensor's identity."""
    if fused.is_idle() or in_symbolic_scope():
        return fn(*args, **kwargs)
    scope, owners = get_stateless_scope(), list[tuple[Any, int]]()

    def call(*args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
        outputs = fn(*args, **kwargs)
        for layer in args[0]._flatten_layers() if scope and scope.losses else ():
            for index, loss in enumerate(scope.losses):
                if id(loss) in layer._loss_ids:
                    layer._loss_ids.remove(id(loss))
                    owners.append((layer, index))
        return outputs, list(map(get_keras_mask, keras.tree.flatten(outputs)))

    outputs, masks = fused.call_fused(call, args, kwargs, disabled, expects_norms)
    for layer, index in owners:
        layer._loss_ids.add(id(scope.losses[index]))
    for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
        if mask is not None:
            set_keras_mask(output, mask)
    return outputs
