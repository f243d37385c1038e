"""Times a depthwise layer between two norms, forward and backward apart, and checks each result.

Contenders: Flax's norm, activation, layer and norm, `fused` and `unfused`; `xla`, the convolution
alone; and `copy`, which only moves the convolution's bytes. The run fails on a wrong result, or if
a fused step takes over 12 times as long at ten times the batch.
"""

import argparse
import os
import time

from benchmarks import published, timing
from benchmarks.depthwise import report, run
from benchmarks.depthwise.cases import LAYERS

_CONTENDERS = ["fused", "unfused", "xla", "copy"]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.depthwise", description=__doc__)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=_CONTENDERS, default=_CONTENDERS)
    add("--only", nargs="+", default=[""], help="layers whose name holds one of these texts")
    add("--torch", action="store_true", help="also time PyTorch's convolution")
    add("--kernels", action="store_true", help="print each fused step's kernels")
    published.add_options(parser, "--dry-run", "tiny shapes; needs no GPU")
    arguments = parser.parse_args()
    arguments.layers = [x for x in LAYERS if any(text in str(x) for text in arguments.only)]
    if not arguments.layers:
        parser.error(f"--only matches none of: {'; '.join(map(str, LAYERS))}")
    return arguments


def main() -> None:
    arguments = _parse()
    if arguments.torch:  # Leaves room for it.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")
    layers = [layer.shrunk() if arguments.dry_run else layer for layer in arguments.layers]
    entries = [(layer, name) for layer in layers for name in arguments.contenders]
    if "fused" in arguments.contenders:
        entries += [(layer.tenfold(), "fused") for layer in layers if layer.checks_scaling]
    peers = [(layer, "torch") for layer in layers if arguments.torch]

    print(timing.machine(), flush=True)
    start = time.monotonic()
    bench = run.Bench(entries + peers)
    print(f"Compiled after {time.monotonic() - start:.0f} s", flush=True)
    outcomes: dict[run.Entry, run.Outcome] = {}
    # PyTorch comes last, so that a crash in it loses nothing else.
    for some in filter(None, (entries, peers)):
        outcomes |= bench.measure(some)
        print(
            f"\nAfter {time.monotonic() - start:.0f} s:\n\n{report.markdown(outcomes)}", flush=True
        )
        published.DEPTHWISE.update(report.to_publish(outcomes), arguments.publish)
    if arguments.kernels:
        print(f"\n{report.kernels(outcomes)}")
    if failures := report.failures(outcomes):
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
