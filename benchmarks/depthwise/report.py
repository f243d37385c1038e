"""Turns the outcomes into tables, failures and rows to publish."""

from collections.abc import Mapping

from benchmarks.depthwise.cases import Layer
from benchmarks.depthwise.run import Entry, Outcome
from benchmarks.ops.report import table
from benchmarks.timing import Timing

Outcomes = Mapping[Entry, Outcome]

MOST_GROWTH = 12
_DIRECTIONS = "forward", "backward"
_HEADINGS = {
    "fused": "Fused",
    "kernels": "Its depthwise kernels",
    "unfused": "Unfused",
    "xla": "XLA's convolution",
    "torch": "PyTorch's",
    "copy": "Copy",
}


def microseconds(outcomes: Outcomes, layer: Layer, direction: str) -> dict[str, float]:
    """Backward is what a step adds to the forward pass, so XLA still chooses what to save."""
    times = {}
    for name in _HEADINGS:
        outcome = outcomes.get((layer, "fused" if name == "kernels" else name))
        if outcome and outcome.forward and outcome.step:
            forward, step = (_part(name, timed) for timed in (outcome.forward, outcome.step))
            if step:
                times[name] = forward if direction == "forward" else step - forward
    return times


def growth(outcomes: Outcomes) -> dict[Layer, float]:
    """How many times as long a fused step takes at ten times the batch."""
    steps = {layer: o.step for (layer, name), o in outcomes.items() if name == "fused" and o.step}
    return {
        layer: steps[layer.tenfold()].microseconds / step.microseconds
        for layer, step in steps.items()
        if layer.tenfold() in steps
    }


def failures(outcomes: Outcomes) -> list[str]:
    return [
        *(f"{name} on {layer}: {o.failure}" for (layer, name), o in outcomes.items() if o.failure),
        *(
            f"fused on {layer}: ten times the batch takes over {MOST_GROWTH} times as long"
            for layer, ratio in growth(outcomes).items()
            if ratio > MOST_GROWTH
        ),
    ]


def markdown(outcomes: Outcomes) -> str:
    def row(layer: Layer, direction: str) -> list[str]:
        times = microseconds(outcomes, layer, direction)
        return [str(layer), *(f"{times[name]:.1f}" if name in times else "–" for name in _HEADINGS)]

    parts = [
        table(
            [f"{direction.capitalize()}, µs", *_HEADINGS.values()],
            (row(layer, direction) for layer in _layers(outcomes)),
        )
        for direction in _DIRECTIONS
    ]
    if ratios := growth(outcomes):
        rows = ([str(layer), f"{ratio:.2f}"] for layer, ratio in ratios.items())
        parts.append(table(["A fused step at ten times the batch", "Times as long"], rows))
    for name, heading in _HEADINGS.items():
        errors = [o.error for (_, n), o in outcomes.items() if n == name and o.error is not None]
        parts += [f"{heading}: largest error {max(errors):.1e}"] if errors else []
    return "\n\n".join(parts)


def kernels(outcomes: Outcomes) -> str:
    """Each fused step's kernels, in the order that they ran."""
    lines = []
    for (layer, name), outcome in outcomes.items():
        if name == "fused" and outcome.step:
            lines += [str(layer), *(f"{us:9.1f} µs {each}" for each, us in outcome.step.kernels)]
    return "\n".join(lines)


def to_publish(outcomes: Outcomes) -> list[dict[str, object]]:
    """A contender that failed has no time."""
    right = {entry: outcome for entry, outcome in outcomes.items() if not outcome.failure}
    return [
        {"layer": str(layer), "direction": direction}
        | {f"{name}_us": f"{us:.1f}" for name, us in microseconds(right, layer, direction).items()}
        for layer in _layers(right)
        for direction in _DIRECTIONS
    ]


def _layers(outcomes: Outcomes) -> list[Layer]:
    return list(dict.fromkeys(layer for layer, _ in outcomes))


def _part(name: str, timed: Timing) -> float:
    if name == "kernels":
        return sum(us for kernel, us in timed.kernels if "Depthwise" in kernel)
    return timed.microseconds
