"""A depthwise layer between two norms, written with Flax's layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tests.support.layer_cases import normal

BOTH = {"cuda_depthwise_forward": 1, "cuda_depthwise_backward": 1}
STREAMED = {"cuda_streaming_forward": 1, "cuda_streaming_backward": 1}


class Block(nn.Module):
    """`before` and `after` are "training", "frozen" or None."""

    before: str | None = "training"
    after: str | None = "training"
    window: tuple = (3, 3)
    strides: object = 1
    dilation: object = 1
    padding: object = "SAME"
    use_bias: bool = False
    first: object = nn.relu6
    second: object = nn.relu6
    dtype: type = jnp.float32
    axis_name: str | None = None
    tail: object = lambda y, h: y
    use_fast_variance: bool = True

    @nn.compact
    def __call__(self, x, mask=None):
        def norm(kind, name, x, **options):
            layer = nn.BatchNorm(
                kind == "frozen",
                dtype=self.dtype,
                axis_name=self.axis_name,
                use_fast_variance=self.use_fast_variance,
                name=name,
            )
            return layer(x, **options)

        channels = x.shape[-1]
        h = self.first(norm(self.before, "before", x)) if self.before else x
        y = nn.Conv(
            channels,
            self.window,
            self.strides,
            self.padding,
            kernel_dilation=self.dilation,
            feature_group_count=channels,
            use_bias=self.use_bias,
            dtype=self.dtype,
            name="layer",
        )(h)
        y = self.second(norm(self.after, "after", y, mask=mask)) if self.after else y
        return self.tail(y, h)


def variables_of(model, x, seed=0):
    """Random, with scales of both signs."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    pairs, tree = jax.tree.flatten_with_path(shapes)
    values = (normal((seed, i), leaf.shape) for i, (_, leaf) in enumerate(pairs, 1))
    return tree.unflatten(
        np.float32(0.5 + value**2 if path[-1].key == "var" else value / 2)
        for (path, _), value in zip(pairs, values, strict=True)
    )


def applied(model):
    return lambda variables, *args: model.apply(variables, *args, mutable="batch_stats")


def depthwise_calls(launches):
    return {name: count for name, count in launches.items() if "depthwise" in name}
