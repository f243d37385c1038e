"""What `fuse` did with each batch norm."""

import dataclasses
import textwrap


@dataclasses.dataclass(frozen=True)
class FusedCall:
    """One batch norm in a traced function.

    Attributes:
      name: the enclosing named scopes, such as a Linen module's path. May be empty.
      source: where the batch norm was called.
      shape: its input's shape.
      absorbed: what moved into the call from after the norm, in order.
      reason: why no more moved. None when the call ends in an activation or a pool.
      before: what moved into it, or was rewritten, from before the norm.
      passes: each pass of the call and of its gradient, with the backend that will run it.
      notes: what became of the layers around the norm, and why a pass is not on our kernels.
    """

    name: str
    source: str
    shape: tuple[int, ...]
    absorbed: tuple[str, ...]
    reason: str | None
    before: tuple[str, ...] = ()
    passes: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def runs_on_kernels(self) -> bool:
        """Whether a kernel runs every pass, rather than XLA."""
        return bool(self.passes) and all(backend != "xla" for _, backend in self.passes)

    def within(self, scope: str) -> "FusedCall":
        return dataclasses.replace(self, name="/".join(filter(None, [scope, self.name])))

    def __str__(self) -> str:
        taken = [*self.before, "norm", *self.absorbed] if self.before else self.absorbed
        outcome = f"fused {' + '.join(taken)}" if taken else "left"
        reason = self.reason or (None if taken else "it has its activation already")
        if reason:
            outcome += f"; then {reason}" if taken else f": {reason}"
        lines = [f"{self.name or self.source} {list(self.shape)}: {outcome}"]
        if self.passes:
            lines.append(", ".join(f"{stage} on {backend}" for stage, backend in self.passes))
        return "\n  ".join([*lines, *self.notes])


@dataclasses.dataclass(frozen=True)
class FusionReport:
    """Every batch norm that `fuse` found, in the order of the program."""

    calls: tuple[FusedCall, ...]

    @property
    def fused(self) -> tuple[FusedCall, ...]:
        """Those that took in anything that followed them."""
        return tuple(call for call in self.calls if call.absorbed)

    @property
    def left(self) -> tuple[FusedCall, ...]:
        return tuple(call for call in self.calls if not call.absorbed)

    def __str__(self) -> str:
        on_kernels = sum(call.runs_on_kernels for call in self.calls)
        header = f"{on_kernels} of {len(self.calls)} batch norms run on fused kernels"
        if folded := sum("fold" in call.before for call in self.calls):
            header += f", and {folded} are folded into their layers"
        return "\n".join([header, *(textwrap.indent(str(call), "  ") for call in self.calls)])
