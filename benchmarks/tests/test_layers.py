"""The layer benchmarks' own logic: the suites, the value check, the timer's sums, the report."""

import pytest

from benchmarks import sweep, timing
from benchmarks.ops import cases, report, run, steps
from benchmarks.timing import Event

pytestmark = pytest.mark.slow

CASE = cases.Case((4, 3, 3, 8), residual=True)


def test_the_suites_hold_what_they_claim():
    assert sum(case.layers for case in cases.RESNET50) == 53
    assert len({case.name for case in cases.WIDE}) >= 40


def test_the_timer_takes_the_median_call_and_counts_overlap_once():
    calls = [[(0, 4), (3, 6)], [(10, 11), (15, 16)], [(20, 29), (30, 39)]]
    events = [Event(1e3 * start, 1e3 * end, "kernel") for call in calls for start, end in call]
    assert timing.summarise(events, 3) == timing.Timing(6, [("kernel", 4), ("kernel", 3)])
    with pytest.raises(RuntimeError, match="no GPU work"):
        timing.summarise([], 3)


@pytest.mark.filterwarnings("ignore:fuse (found no|left every)")
def test_the_sweep_runs_every_kind_and_fails_on_a_loss(monkeypatch, capsys):
    layers = [sweep.Layer.draw(seed, [kind], 2**10) for seed, kind in enumerate(sweep.KINDS)]
    assert all(outcome.error < sweep.TOLERANCE for outcome in sweep.measure(layers))
    monkeypatch.setattr(sweep, "measure", lambda _: [sweep.Outcome("slow", 1, 0.97, 1, 0)])
    with pytest.raises(SystemExit, match="0 are wrong and 1 lose"):
        sweep.main(["--layers", "1"])
    assert "loses" in capsys.readouterr().out


def test_right_contenders_are_timed_and_a_wrong_one_is_reported(kernels, monkeypatch):
    def wrong(case, batch):
        results, running = steps.STEPS["flax"](case, batch)
        gradients = results.gradients._replace(x=results.gradients.x * 1.1)
        return results._replace(gradients=gradients), running

    monkeypatch.setitem(steps.STEPS, "wrong", wrong)
    contenders = ["flax", "cuda", "split", "wrong"]
    (outcomes,) = run.measure([CASE], contenders)
    row = {"name": CASE.name, "layers": 2, "floor_microseconds": 1.0}
    row["contenders"] = {name: outcome for (_, name), outcome in outcomes.items()}
    timed = [name for name in contenders if report.total_milliseconds([row], name)]
    assert timed == ["flax", "cuda", "split"], row
    assert "wrong result" in report.markdown("suite", [row], contenders)
