"""Times tracing and lowering a training step, with `fuse` and without. Needs no GPU.

python -m benchmarks.rewriting 50 500
"""

import argparse
import time

import flax.linen as nn
import jax

import jax_cudnn_bn as bn
from benchmarks.ops.report import table


class ResNet(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth // 2):
            y = nn.relu(nn.BatchNorm(False)(nn.Conv(16, (3, 3), use_bias=False)(x)))
            x = nn.relu(x + nn.BatchNorm(False)(nn.Conv(16, (3, 3), use_bias=False)(y)))
        return x


class LayerNorms(nn.Module):
    """One batch norm, among layer norms that `fuse` must tell from it."""

    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.BatchNorm(False)(x))
        for _ in range(self.depth):
            x = x + nn.Dense(16)(nn.LayerNorm()(x))
        return x


def seconds(model: nn.Module, is_fused: bool) -> tuple[float, float]:
    """Of this thread: to trace the model, and to trace and lower its gradient."""
    x = jax.ShapeDtypeStruct((8, 8, 8, 16), "float32")
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    apply = bn.fuse(model.apply) if is_fused else model.apply

    def loss(variables: dict, x: jax.Array) -> tuple[jax.Array, dict]:
        y, updates = apply(variables, x, mutable="batch_stats")
        return y.sum(), updates

    start = time.thread_time()
    jax.jit(loss).trace(variables, x)
    traced = time.thread_time()
    jax.jit(jax.grad(loss, has_aux=True)).trace(variables, x).lower(lowering_platforms=("cuda",))
    return traced - start, time.thread_time() - traced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("depths", nargs="*", type=int, default=[50, 192, 500])
    depths, rows = parser.parse_args().depths, []
    for kind in ResNet, LayerNorms:
        for is_fused in False, True:  # Warms up.
            seconds(kind(2), is_fused)
        for depth in depths:
            pairs = zip(seconds(kind(depth), False), seconds(kind(depth), True), strict=True)
            rows.append([kind.__name__, str(depth), *(f"{a:.2f} / {b:.2f}" for a, b in pairs)])
    print(table(["Seconds, without / with fuse", "Norms", "Tracing", "Lowering a step"], rows))


if __name__ == "__main__":
    main()
