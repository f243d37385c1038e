"""Compares each case with the original, and lays the results out as tables."""

import collections
import re
from collections.abc import Sequence

import numpy as np

from benchmarks.models.case import Case

# Relative errors allowed in bfloat16, where the variants round at different points.
TOLERANCE = {"training": 0.01, "finetuning": 0.01, "inference": 0.05}


def compare(case: Case, original: Case) -> None:
    """Records the error of the losses or logits."""
    if case.checked is not None and original.checked is not None:
        error = np.linalg.norm(case.checked - original.checked) / np.linalg.norm(original.checked)
        case.record["relative_error"] = float(error)
        case.record["matches"] = bool(error <= TOLERANCE[case.phase])


def to_publish(group: Sequence[Case], batch: int) -> list[dict[str, object]]:
    """A row for the second case beside the first, unless either failed or they disagree."""
    if len(group) < 2 or any(case.failed for case in group[:2]):
        return []
    original, fused = (case.record for case in group[:2])
    row = {
        "model": group[0].model_name,
        "phase": group[0].phase,
        "batch": batch,
        "original_ms": f"{original['step_ms']:.2f}",
        "fused_ms": f"{fused['step_ms']:.2f}",
        "original_mib": round(original["peak_bytes"] / 2**20),
        "memory_ratio": f"{fused['peak_bytes'] / original['peak_bytes']:.2f}",
    }
    return [row] if fused["matches"] else []


def table(groups: Sequence[Sequence[Case]]) -> str:
    """A Markdown table. The first case of each group is its baseline."""
    lines = [
        "| Model | Step | Variant | ms | Speed | Peak MiB | Compile s | Custom calls | Error |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for group in groups:
        for case in group:
            cells = [case.model_name, case.phase, case.variant, *_cells(case, group[0])]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _cells(case: Case, baseline: Case) -> list[str]:
    record = case.record
    if "step_ms" not in record:
        return ["failed"] + [""] * 5

    def with_ratio(key: str, text: str) -> str:
        if case is baseline or key not in baseline.record:
            return text
        return f"{text} ({record[key] / baseline.record[key]:.2f}x)"

    speed = baseline.record.get("step_ms", np.nan) / record["step_ms"]
    error = f"{record['relative_error']:.0e}" if "relative_error" in record else ""
    return [
        f"{record['step_ms']:.2f}",
        f"{speed:.3f}",
        with_ratio("peak_bytes", f"{record['peak_bytes'] / 2**20:.0f}"),
        with_ratio("compile_s", f"{record['compile_s']:.1f}") if "compile_s" in record else "",
        str(record["custom_calls"]),
        error + ("" if record.get("matches", True) else " WRONG"),
    ]


def kernel_breakdown(kernels: Sequence[tuple[str, float]], rows: int = 25) -> str:
    """The time of one step's kernels, summed over those that share a name."""
    times = collections.defaultdict(list)
    for name, microseconds in kernels:
        # XLA numbers its fusions, and C++ names end in their parameter lists.
        short = name.replace("(anonymous namespace)::", "").removeprefix("void ").split("(")[0]
        times[re.sub(r"([_.]+\d+)+$", "", short)[:100]].append(microseconds)
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))
    ranked[rows:] = [("others", [time for _, rest in ranked[rows:] for time in rest])]
    ranked.append(("total", [time for _, time in kernels]))
    return "\n".join(f"{sum(each) / 1e3:8.3f} ms {len(each):5} x {name}" for name, each in ranked)
