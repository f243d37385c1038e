"""What `fuse` did with each norm, and a summary of that."""

import collections
import dataclasses
import textwrap
from collections.abc import Iterator, Sequence

from jax_cudnn_bn._fuse import remedies
from jax_cudnn_bn._ops.call import Kind

_WIDTH = 100
# For each of the summary's two parts.
_MOST_LINES = 20


@dataclasses.dataclass(frozen=True)
class FusedCall:
    """One norm in a traced function.

    Attributes:
      name: the enclosing named scopes, such as a Linen module's path. May be empty.
      source: where the norm was called.
      shape: its input's shape.
      absorbed: what moved into the call from after the norm, in order.
      reason: why no more moved. None when the call ends in an activation or a pool.
      before: what moved into it, or was rewritten, from before the norm.
      passes: each pass of the call and of its gradient, with the backend that will run it.
      notes: what became of the layers around the norm, and why a pass is not on our kernels.
      kind: "batch", "group" or "instance".
    """

    name: str
    source: str
    shape: tuple[int, ...]
    absorbed: tuple[str, ...]
    reason: str | None
    before: tuple[str, ...] = ()
    passes: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()
    kind: Kind = "batch"

    @property
    def runs_on_kernels(self) -> bool:
        """Whether a kernel runs every pass, rather than XLA."""
        return bool(self.passes) and all(backend != "xla" for _, backend in self.passes)

    @property
    def remedy(self) -> str | None:
        """What would let `fuse` do more, if anything would."""
        return remedies.for_reasons(self.reason or "", *self.notes)

    def within(self, scope: str) -> "FusedCall":
        return dataclasses.replace(self, name="/".join(filter(None, [scope, self.name])))

    def __str__(self) -> str:
        taken = _work(self) if self.before else self.absorbed
        outcome = f"merged {' + '.join(taken)}" if taken else "left"
        reason = self.reason or (None if taken else "it has its activation already")
        if reason:
            outcome += f"; then {reason}" if taken else f": {reason}"
        kind = f", {self.kind} norm" * (self.kind != "batch")
        lines = [f"{self.name or self.source} {list(self.shape)}{kind}: {outcome}"]
        if self.passes:
            lines.append(", ".join(f"{stage} on {backend}" for stage, backend in self.passes))
        return "\n  ".join([*lines, *self.notes])


@dataclasses.dataclass(frozen=True)
class FusionReport:
    """It prints as a summary, with like norms in groups.

    Attributes:
      calls: every norm that was found, in the order of the program.
      platform: the one that the report is for.
      unbound_axes: the names that the function uses and does not bind. Each counts as of size 1.
    """

    calls: tuple[FusedCall, ...]
    platform: str
    unbound_axes: tuple[str, ...] = ()

    @property
    def fused(self) -> tuple[FusedCall, ...]:
        """Those that took in anything that followed them."""
        return tuple(call for call in self.calls if call.absorbed)

    @property
    def left(self) -> tuple[FusedCall, ...]:
        return tuple(call for call in self.calls if not call.absorbed)

    def __str__(self) -> str:
        on_kernels = sum(call.runs_on_kernels for call in self.calls)
        *kinds, last = sorted({call.kind for call in self.calls}) or ["batch"]
        named = " and ".join(filter(None, [", ".join(kinds), last]))
        lines = [f"{on_kernels} of {len(self.calls)} {named} norms run on kernels"]
        if folded := sum("fold" in call.before for call in self.calls):
            lines[0] += f", and {folded} folded into their layers"
        for name in self.unbound_axes:
            lines.append(f"The axis {name!r} counts as of size 1. For real sizes, include its map.")
        lines += _part("Left", [c for c in self.calls if not _is_taken(c)], explains=True)
        lines += _part("Taken", [c for c in self.calls if _is_taken(c)], explains=False)
        return "\n".join(lines)


def _work(call: FusedCall) -> tuple[str, ...]:
    return *call.before, "norm" if call.kind == "batch" else f"{call.kind} norm", *call.absorbed


def _is_taken(call: FusedCall) -> bool:
    return (call.runs_on_kernels or "fold" in call.before) and not call.remedy


def _part(title: str, calls: Sequence[FusedCall], explains: bool) -> list[str]:
    groups = collections.defaultdict(list)
    for call in calls:
        work = " + ".join(_work(call))
        groups[f"{work}, {_place(call)}", *(_explanation(call) if explains else ())].append(call)
    lines, shown = list[str](), 0
    ordered = sorted(groups.items(), key=lambda pair: (not pair[1][0].remedy, -len(pair[1])))
    for (kind, *details), like in ordered:
        if len(lines) >= _MOST_LINES:
            lines.append(f"  and {len(calls) - shown} more, which `.calls` lists")
            break
        name = like[0].name or like[0].source
        example = f"{'' if len(like) == 1 else 'such as '}{name} {list(like[0].shape)}"
        lines.append(f"  {len(like)} × {kind}: {example}")
        for text in details:
            lines += textwrap.wrap(text, _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 8)
        shown += len(like)
    return [f"{title}:", *lines] if lines else []


def _place(call: FusedCall) -> str:
    backends = " and ".join(dict.fromkeys(backend for _, backend in call.passes))
    return f"on {backends}" if backends else "on xla"


def _explanation(call: FusedCall) -> Iterator[str]:
    yield from filter(None, [call.reason, *call.notes])
    if call.remedy:
        yield f"Remedy: {call.remedy}."
