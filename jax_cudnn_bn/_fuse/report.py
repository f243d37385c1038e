"""What `fuse` did with each batch norm."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class FusedCall:
    """One batch norm in a traced function.

    Attributes:
      name: the enclosing named scopes, such as a Linen module's path. May be empty.
      source: where the batch norm was called.
      shape: its input's shape.
      absorbed: what moved into the call: any of `"add"`, an activation and `"max pool"`.
      reason: why no more moved. None when the call ends in an activation or a pool.
    """

    name: str
    source: str
    shape: tuple[int, ...]
    absorbed: tuple[str, ...]
    reason: str | None

    def within(self, scope: str) -> "FusedCall":
        return dataclasses.replace(self, name="/".join(filter(None, [scope, self.name])))

    def __str__(self) -> str:
        outcome = f"fused {' + '.join(self.absorbed)}" if self.absorbed else "left"
        reason = self.reason or (None if self.absorbed else "it has its activation already")
        if reason:
            outcome += f"; then {reason}" if self.absorbed else f": {reason}"
        return f"{self.name or self.source} {list(self.shape)}: {outcome}"


@dataclasses.dataclass(frozen=True)
class FusionReport:
    """Every batch norm that `fuse` found, in the order of the program."""

    calls: tuple[FusedCall, ...]

    @property
    def fused(self) -> tuple[FusedCall, ...]:
        return tuple(call for call in self.calls if call.absorbed)

    @property
    def left(self) -> tuple[FusedCall, ...]:
        return tuple(call for call in self.calls if not call.absorbed)

    def __str__(self) -> str:
        header = f"{len(self.fused)} of {len(self.calls)} batch norms fused"
        return "\n".join([header, *(f"  {call}" for call in self.calls)])
