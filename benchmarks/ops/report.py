"""Turns one suite's results, as stored in JSON, into Markdown and rows to publish."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]


def microseconds(row: Row, contender: str) -> float | None:
    if contender == "floor":
        return row["floor_microseconds"]
    return row["contenders"].get(contender, {}).get("microseconds")


def total_milliseconds(rows: Sequence[Row], contender: str) -> float | None:
    """The time of all the network's layers, if the contender ran every one."""
    times = [(microseconds(row, contender), row["layers"]) for row in rows]
    if not all(time for time, _ in times):
        return None
    return sum(time * layers for time, layers in times) / 1e3


def to_publish(suite: str, rows: Iterable[Row]) -> list[Row]:
    """A contender that failed has no time."""
    return [
        {"suite": suite, "layer": row["name"], "count": row["layers"]}
        | {
            f"{name}_us": f"{time:.1f}"
            for name in (*row["contenders"], "floor")
            if (time := microseconds(row, name)) is not None
        }
        for row in rows
    ]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown(suite: str, rows: Sequence[Row], contenders: Sequence[str]) -> str:
    parts = [f"## {suite}", _times(rows, contenders)]
    if "flax" in contenders:
        parts.append(_summary(rows, contenders))
    if suite == "scaling":
        parts.append(_scaling(rows, contenders))
    failures = [
        f"- {name} on {row['name']}: {outcome['failure']}"
        for row in rows
        for name, outcome in row["contenders"].items()
        if "failure" in outcome
    ]
    return "\n\n".join([*parts, "\n".join(failures)])


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _cell(value: float | None, style: str) -> str:
    return "–" if value is None else format(value, style)


def _times(rows: Sequence[Row], contenders: Sequence[str]) -> str:
    ours = next((name for name in contenders if name != "flax"), "flax")
    columns = [*contenders, "floor"]
    header = ["Layer, µs", "Count", *columns, f"flax / {ours}", f"floor / {ours}"]
    body = (
        [
            row["name"],
            str(row["layers"]),
            *(_cell(microseconds(row, name), ".1f") for name in columns),
            _cell(_ratio(microseconds(row, "flax"), microseconds(row, ours)), ".2f"),
            _cell(_ratio(microseconds(row, "floor"), microseconds(row, ours)), ".0%"),
        ]
        for row in rows
    )
    return table(header, body)


def _summary(rows: Sequence[Row], contenders: Sequence[str]) -> str:
    def line(name: str) -> list[str]:
        ratios = [_ratio(microseconds(row, "flax"), microseconds(row, name)) for row in rows]
        speeds = [ratio for ratio in ratios if ratio]
        total = total_milliseconds(rows, name)
        return [
            name,
            f"{len(speeds)} of {len(rows)}",
            _cell(total, ".3f"),
            _cell(_ratio(total_milliseconds(rows, "flax"), total), ".3f"),
            _cell(statistics.geometric_mean(speeds) if speeds else None, ".3f"),
            _cell(min(speeds, default=None), ".3f"),
        ]

    header = ["Contender", "Shapes", "Total, ms", "Speed against Flax", "Geometric mean", "Worst"]
    return table(header, map(line, [*contenders, "floor"]))


def _scaling(rows: Sequence[Row], contenders: Sequence[str]) -> str:
    body = (
        [small["name"]]
        + [_cell(_ratio(microseconds(big, c), microseconds(small, c)), ".2f") for c in contenders]
        for small, big in zip(rows[::2], rows[1::2], strict=False)
    )
    return table(["Time at ten times the batch, relative to", *contenders], body)
