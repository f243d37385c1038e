"""Times single layers, forward plus backward, and checks every timed result.

Contenders: flax; our auto, cuda, cudnn and xla; split (our four split kernels); torch; and graph
(cuDNN's graph API). The last two need PyTorch, and graph also needs nvidia-cudnn-frontend.
"""

import argparse
import json
import os
import pathlib
import sys
import time

from benchmarks import published, timing
from benchmarks.ops import report, run
from benchmarks.ops.cases import SUITES

_ALL = list(published.CONTENDERS)
_DEFAULT_CONTENDERS = {"resnet50": _ALL}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.ops", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument(
        "--contenders", nargs="+", choices=_ALL, help="default: all for resnet50, else flax auto"
    )
    parser.add_argument("--only", nargs="+", help="layers whose name holds one of these texts")
    parser.add_argument("--json", type=pathlib.Path, help="where to write every result")
    published.add_options(parser, "--dry-run", "tiny shapes; needs no GPU")
    return parser.parse_args()


def main() -> int:
    arguments = _parse()
    # Leaves room for PyTorch and for the processes that build cuDNN's plans.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")

    bandwidth = timing.copy_bandwidth(2**10 if arguments.dry_run else 2**30)
    results: dict = {"machine": timing.machine(), "copy_bytes_per_second": bandwidth, "suites": {}}
    print(f"{results['machine']}; copy at {bandwidth / 1e12:.2f} TB/s", flush=True)
    failed = False
    for suite in arguments.suites:
        start = time.monotonic()
        contenders = arguments.contenders or _DEFAULT_CONTENDERS.get(suite, ["flax", "auto"])
        cases = [c for c in SUITES[suite] if any(text in c.name for text in arguments.only or [""])]
        rows = {
            case: {
                "name": case.name,
                "layers": case.layers,
                "floor_microseconds": case.floor_bytes / bandwidth * 1e6,
                "contenders": {},
            }
            for case in ([case.shrunk() for case in cases] if arguments.dry_run else cases)
        }
        results["suites"][suite] = list(rows.values())
        for outcomes in run.measure(list(rows), contenders):
            for (case, name), outcome in outcomes.items():
                rows[case]["contenders"][name] = outcome
                failed |= "failure" in outcome
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
            print(f"{suite}: {len(outcomes)} results after {time.monotonic() - start:.0f} s")
        print(report.markdown(suite, list(rows.values()), contenders), flush=True)
        published.NORMS.update(report.to_publish(suite, rows.values()), arguments.publish)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
