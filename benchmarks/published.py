"""The CSV files in `results/`, which hold the project's current measurements."""

import argparse
import csv
import dataclasses
import pathlib
from collections.abc import Iterable, Mapping

import jax

FOLDER = pathlib.Path(__file__).with_name("results")

Row = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Table:
    """One file. A row is known by its device and its `keys`, and names the commit it measures."""

    name: str
    keys: tuple[str, ...]
    values: tuple[str, ...]

    def read(self) -> list[Row]:
        if not (FOLDER / self.name).exists():
            return []
        with (FOLDER / self.name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def update(self, rows: Iterable[Mapping[str, object]], commit: str | None) -> None:
        """Replaces whole rows, because only the times of one run can be compared."""
        if commit is None:
            return
        stamp = {"device": jax.devices()[0].device_kind, "commit": commit}
        current = {
            tuple(str(row[key]) for key in ("device", *self.keys)): row
            for row in [*self.read(), *({**row, **stamp} for row in rows)]
        }
        with (FOLDER / self.name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, [*stamp, *self.keys, *self.values], lineterminator="\n")
            writer.writeheader()
            writer.writerows(current.values())


CONTENDERS = ("flax", "auto", "cuda", "split", "cudnn", "xla", "graph", "torch")

MODELS = Table(
    "models.csv",
    ("model", "phase", "batch"),
    ("original_ms", "fused_ms", "original_mib", "memory_ratio"),
)
NORMS = Table(
    "norms.csv", ("suite", "layer"), ("count", *(f"{name}_us" for name in (*CONTENDERS, "floor")))
)
PATTERNS = Table("patterns.csv", ("pattern", "layer"), ("without_us", "speed"))
DEPTHWISE = Table(
    "depthwise.csv",
    ("layer", "direction"),
    tuple(f"{name}_us" for name in ("fused", "kernels", "unfused", "xla", "torch", "copy")),
)
ACCURACY = Table("accuracy.csv", ("input", "result"), ("cuda", "xla", "cudnn", "Flax"))


def add_options(parser: argparse.ArgumentParser, toy_option: str = "", toy_help: str = "") -> None:
    """Adds `--publish`, and any option for a toy run, which must not be published."""
    either = parser.add_mutually_exclusive_group()
    if toy_option:
        either.add_argument(toy_option, action="store_true", help=toy_help)
    either.add_argument(
        "--publish", metavar="COMMIT", help="write to benchmarks/results, as measuring this commit"
    )
