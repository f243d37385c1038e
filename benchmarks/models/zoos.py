"""ResNet-50 as Haiku and Keras ship it, under their usual mixed-precision policies.

They have no shallow variant.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax

import jax_cudnn_bn as bn
from benchmarks.models.model import CLASSES, DTYPE, WITH_FUSE, Model, Variant


def haiku_resnet50(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    import haiku as hk
    import jmp

    def forward(images: jax.Array, training: bool) -> jax.Array:
        half, full = jmp.get_policy("p=f32,c=bf16,o=f32"), jmp.get_policy("p=f32,c=f32,o=bf16")
        with (
            hk.mixed_precision.push_policy(hk.nets.ResNet50, half),
            hk.mixed_precision.push_policy(hk.BatchNorm, full),
        ):
            return hk.nets.ResNet50(CLASSES)(images, training)

    net = hk.without_apply_rng(hk.transform_with_state(forward))
    init = functools.partial(net.init, training=True)
    shapes = jax.eval_shape(init, jax.random.key(0), jax.ShapeDtypeStruct((1, 32, 32, 3), DTYPE))
    apply = bn.fuse(net.apply, disable=disable) if variant in WITH_FUSE else net.apply
    return Model(*shapes, apply, takes_our_layer=False)


def keras_resnet50(variant: Variant, shallow: bool, disable: Sequence[str] = ()) -> Model:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    import jax_cudnn_bn.keras

    keras.config.set_dtype_policy("mixed_bfloat16")
    with keras.StatelessScope(initialize_variables=False):
        net = keras.applications.ResNet50(weights=None, classifier_activation=None)
    net.input_spec = keras.layers.InputSpec(ndim=4)  # Images of any side.
    if variant in WITH_FUSE:
        jax_cudnn_bn.keras.fuse(net, disable=disable)

    def apply(params: Any, stats: Any, images: jax.Array, training: bool) -> tuple[jax.Array, Any]:
        values = ([next(iter(named.values())) for named in some] for some in (params, stats))
        return net.stateless_call(*values, images, training=training)

    def shapes(variables: Any) -> list[dict[str, jax.ShapeDtypeStruct]]:
        return [{v.path: jax.ShapeDtypeStruct(v.shape, v.dtype)} for v in variables]

    variables = net.trainable_variables, net.non_trainable_variables
    return Model(*map(shapes, variables), apply, takes_our_layer=False)
