"""Compares a pretrained ResNet-50's errors with `fuse` and without, against float64.

Its frozen norms are folded. In float16, and before a float32 residual, they are merged with their
1×1 layers instead.

The model, the photographs and their credits are those of `examples/finetune_resnet.py`.

    python -m benchmarks.folding_accuracy
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import jax_cudnn_bn as bn
from benchmarks.accuracy import error
from benchmarks.ops.report import table
from examples import finetune_resnet as example

# Of the layers, the norms and the variables. Stored in float16, Flax's gradients are not finite.
TYPES = {
    "bfloat16": ("bfloat16", "bfloat16", "float32"),
    "stored in bfloat16": ("bfloat16", "bfloat16", "bfloat16"),
    "default dtype": ("bfloat16", None, "float32"),
    "float16": ("float16", "float16", "float32"),
    "float32": ("float32", "float32", "float32"),
}
MERGED = ("default dtype", "float16")


def results(apply: Callable[..., Any], variables: Any, images: np.ndarray) -> dict[str, np.ndarray]:
    """The logits, and the gradients of each kind of variable."""

    def loss(variables: Any, images: jax.Array) -> jax.Array:
        logits = apply(variables, images).astype(images.dtype)
        return -jnp.trace(jax.nn.log_softmax(logits))

    found = {"logits": [jax.jit(apply)(variables, images)]}
    gradients = jax.jit(jax.grad(loss))(variables, images)
    for (*_, kind), gradient in traverse_util.flatten_dict(gradients).items():
        found.setdefault(f"d{kind}", []).append(gradient)
    return {name: np.concatenate([np.float64(a).ravel() for a in found[name]]) for name in found}


def main() -> None:
    parser = argparse.ArgumentParser(description="Check folding on a trained model.")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    arguments = parser.parse_args()
    images, _ = example.crops(np.random.default_rng(0), arguments.batch, arguments.side)
    rows, worst = [], 0.0
    for label in arguments.types:
        dtype, norm_dtype, stored = TYPES[label]
        variables = jax.tree.map(functools.partial(jnp.array, dtype=stored), example.pretrained())
        with jax.enable_x64(True):
            wide = jax.tree.map(np.float64, (variables, images))
            exact = results(example.ResNet(dtype=jnp.float64).apply, *wide)
        apply = example.ResNet(dtype=dtype, norm_dtype=norm_dtype).apply
        with bn.config.override(fuse="always"):
            _, *later = bn.fuse(apply).report(variables, images).calls
            if label not in MERGED and not all("fold" in call.before for call in later):
                raise SystemExit("A norm after the first is not folded.")
            if label in MERGED and not any("linear" in call.before for call in later):
                print(f"Left out, since layers are merged only where the kernels run: {label}")
                continue
            both = [results(function, variables, images) for function in (apply, bn.fuse(apply))]
        pairs = [[error(found[name], exact[name]) for found in both] for name in exact]
        rows.append([label, *(f"{stock:.1e} / {folded:.1e}" for stock, folded in pairs)])
        worst = np.max([worst, *(folded / stock for stock, folded in pairs)])
    print(table(["Flax / fused", *exact], rows))
    if not worst <= 2:
        raise SystemExit(f"An error is {worst:.1f} times Flax's.")


if __name__ == "__main__":
    main()
