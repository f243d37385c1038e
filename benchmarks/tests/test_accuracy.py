"""The script behind the manual's table of errors."""

import json

import pytest

from benchmarks import accuracy

pytestmark = pytest.mark.slow


def test_it_shows_flaxs_cancellation_and_that_we_have_none(tmp_path, capsys):
    accuracy.main(["--json", str(tmp_path / "errors.json")])
    rows = json.loads((tmp_path / "errors.json").read_text())
    errors = {(row["input"], row["result"]): row["errors"] for row in rows}["mean 1e4", "y"]
    assert errors["xla"] < 5e-4 < errors["Flax"]
    assert "| mean 1e4 | y |" in capsys.readouterr().out
