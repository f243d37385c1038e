"""Times how long `fuse` takes to trace and rewrite deep models of Flax's own norm. Needs no GPU.

python -m benchmarks.rewriting 10 100 1000
"""

import argparse
import time
from typing import Any

import flax.linen as nn
import jax

import jax_cudnn_bn as bn
from benchmarks.ops.report import table


class Deep(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x = nn.relu(x + nn.BatchNorm(False)(nn.Conv(16, (1, 1))(x)))
        return x


def seconds_to_trace(apply: Any, variables: Any, x: Any) -> float:
    start = time.perf_counter()
    jax.make_jaxpr(lambda variables, x: apply(variables, x, mutable="batch_stats"))(variables, x)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("depths", nargs="*", type=int, default=[10, 100, 1000])
    x, rows = jax.ShapeDtypeStruct((8, 8, 8, 16), "float32"), []
    for depth in [1, *parser.parse_args().depths]:  # The first warms up.
        model = Deep(depth)
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        plain, fused = (
            seconds_to_trace(f, variables, x) for f in (model.apply, bn.fuse(model.apply))
        )
        rows.append([str(depth), f"{plain:.2f}", f"{fused:.2f}", f"{1e3 * fused / depth:.1f}"])
    print(table(["Norms", "Trace, s", "Under fuse, s", "For each norm, ms"], rows[1:]))


if __name__ == "__main__":
    main()
