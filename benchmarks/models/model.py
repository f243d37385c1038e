"""What the benchmark needs of a model, whichever framework defines it."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# The framework's norm or ours, each without and with `fuse`.
Variant = Literal["original", "stock", "swapped", "fused"]
Phase = Literal["training", "finetuning", "inference"]
WITH_OUR_LAYER, WITH_FUSE = ("swapped", "fused"), ("stock", "fused")

CLASSES = 1000
DTYPE = jnp.bfloat16
SIDE = 224


@dataclasses.dataclass(frozen=True)
class Model:
    """A classifier, of images, their pixels or sequences, as a pure function.

    Attributes:
      params, stats: pytrees of shapes. Their leaves are in the same order in every variant.
      apply: `(params, stats, inputs, training) -> (logits, stats)`.
      example_shape: the shape of one input, given the side of an image.
      dtype: the inputs' type.
      batch_divisor: for a model that is trained on smaller batches than the others.
      fan_in: a weight's number of inputs, given its shape.
      phases: those that differ from each other, and that it is used in.
      checked_steps: how many of the first steps' results must agree between the variants.
      takes_our_layer: whether its norms can be swapped for this package's.
    """

    params: Any
    stats: Any
    apply: Callable[[Any, Any, jax.Array, bool], tuple[jax.Array, Any]]
    example_shape: Callable[[int], tuple[int, ...]] = lambda side: (side, side, 3)
    dtype: DTypeLike = DTYPE
    batch_divisor: int = 1
    fan_in: Callable[[tuple[int, ...]], int] = lambda shape: math.prod(shape[:-1])
    phases: tuple[Phase, ...] = get_args(Phase)
    checked_steps: int = 5
    takes_our_layer: bool = True

    def input_type(self, batch: int, side: int) -> jax.ShapeDtypeStruct:
        batch = -(-batch // self.batch_divisor)
        return jax.ShapeDtypeStruct((batch, *self.example_shape(side)), self.dtype)

    def initial_leaves(self, tree: Any, rng: np.random.Generator) -> list[np.ndarray]:
        """Initial values made on the host, which spares compiling each framework's initialisers."""
        leaves = []
        for path, leaf in jax.tree.leaves_with_path(tree):
            if math.prod(leaf.shape[:-1]) > 1:
                deviation = math.sqrt(2 / self.fan_in(leaf.shape))
                value = rng.standard_normal(leaf.shape, np.float32) * deviation
            else:
                value = np.full(leaf.shape, _constant(jax.tree_util.keystr(path)))
            leaves.append(value.astype(leaf.dtype))
        return leaves


def _constant(path: str) -> float:
    if any(word in path for word in ("scale", "weight", "gamma")):
        # Quiet residual branches keep rounding errors from growing with depth, so that the
        # variants' losses can be compared. Zero would hide those branches from the comparison.
        return 0.25 if re.search("last_norm|batchnorm_2|_3_bn", path) else 1.0
    is_variance = ("var" in path and "counter" not in path) or path.endswith(
        "[1]"
    )  # Equinox keeps a (mean, variance) pair.
    return float(is_variance)
