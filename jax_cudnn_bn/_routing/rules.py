"""Which backend runs one step, and why the others do not."""

import dataclasses
import warnings

from jax_cudnn_bn._backends import BACKENDS, NATIVE, xla
from jax_cudnn_bn._backends.interface import Target
from jax_cudnn_bn._routing.layout import Handover
from jax_cudnn_bn._spec.call import Pass
from jax_cudnn_bn._spec.problem import Problem


class UnsupportedError(NotImplementedError):
    """A named implementation cannot run this input."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """The backend that runs a pass, and for each of the others the reason why it does not."""

    backend: str
    reasons: dict[str, str]


def choose(pass_: Pass, problem: Problem, target: Target | None) -> Choice:
    """For a fused pass, `xla` means that its two split passes run, each on its own choice."""
    if any(size == 0 for size in problem.shape):
        return Choice("xla", dict.fromkeys(NATIVE, "x is empty, so there is nothing to launch"))
    if problem.settings.implementation == "auto":
        return _choose_by_rule(pass_, problem, target)
    return _choose_named(pass_, problem, target)


def refusal(name: str, pass_: Pass, problem: Problem, target: Target | None) -> str | None:
    """Why a native backend cannot run the pass under these settings, or None."""
    backend, seen = BACKENDS[name], Handover.of(problem, name).problem
    if reason := (target and backend.absence(target)) or backend.refusal(pass_, seen, target):
        return reason
    return site_refusal(problem, backend.workspace_bytes(pass_, seen))


def site_refusal(problem: Problem, needed: int) -> str | None:
    """Why no kernel that needs so many bytes of scratch memory may run, or None."""
    if problem.partitioned:
        return (
            "XLA shards this call by itself (a mesh with Auto axes inside shard_map, beside "
            "Explicit axes, or in an export), and would gather x for a kernel"
        )
    limit = problem.settings.workspace_limit
    if limit is not None:
        if not isinstance(needed, int):
            return f"its scratch memory depends on a symbolic size, and workspace_limit is {limit}"
        if needed > limit:
            return f"it needs {needed} bytes of scratch memory, over workspace_limit={limit}"
    return None


def _why_xla_is_faster(pass_: Pass, problem: Problem) -> str | None:
    """The `auto` rule: our kernels run every pass that they accept, except for these."""
    reader = problem.neighbours.reader
    if pass_ == "moments":
        is_small = reader == "unknown" and xla.is_small_dense_batch(problem)
        return (
            "on so small a batch, XLA's sums beside its other work are faster" if is_small else None
        )
    if problem.norm.frozen:
        return "with frozen statistics, XLA fuses the norm into its neighbours"
    if reader == "unknown":
        return "XLA can fuse the norm with an activation that may follow; a kernel cannot"
    # Backward has no counterpart of a pad to fuse with.
    if reader == "sum" or (reader == "pad" and pass_ in ("forward", "normalise")):
        return f"XLA can fuse the norm with the {reader} that follows; a kernel cannot"
    handover = Handover.of(problem, "cuda")
    if handover.casts:
        return "x, y and the residual differ in type, and a kernel would need casts around it"
    if not BACKENDS["cuda"].fuses(pass_, handover.problem):
        return "the kernels scale a branch only with channels last, in a multiple of 8"
    return None


def _choose_named(pass_: Pass, problem: Problem, target: Target | None) -> Choice:
    name = problem.settings.implementation
    others = {other: f"implementation is {name!r}" for other in BACKENDS if other != name}
    reason = None if name == "xla" else refusal(name, pass_, problem, target)
    if reason is None:
        return Choice(name, others)
    if pass_ == "gradient_sums" and problem.norm.frozen:
        del others["xla"]
        return Choice("xla", others | {name: reason})
    message = (
        f"implementation={name!r} cannot run the {pass_} pass for x of shape {problem.shape} and "
        f"type {problem.dtype} on {target and target.platform}: {reason.rstrip('.')}."
    )
    if not problem.norm.is_stock:
        raise UnsupportedError(
            f"{message} Use implementation='auto' to let another backend run it."
        )
    choice = _choose_by_rule(pass_, problem, target)
    if target is not None:
        warnings.warn(f"{message} It runs on {choice.backend}.", RuntimeWarning, stacklevel=1)
    return Choice(choice.backend, choice.reasons | {name: reason})


def _choose_by_rule(pass_: Pass, problem: Problem, target: Target | None) -> Choice:
    reasons = {}
    candidates = {"cuda": _why_xla_is_faster(pass_, problem)}
    if problem.settings.mode == "auto":
        reasons["cudnn"] = "auto takes cuDNN only when a mode is named, or when autotune picks it"
    elif pass_ == "normalise" and not problem.norm.frozen:
        reasons["cudnn"] = "auto takes cuDNN in training only for the fused passes"
    else:
        candidates = {"cudnn": None, **candidates}
    for name, objection in candidates.items():
        reason = refusal(name, pass_, problem, target) or objection
        if reason is None:
            slower = {other: f"{name} comes first" for other in BACKENDS if other != name}
            return Choice(name, slower | reasons)
        reasons[name] = reason
    return Choice("xla", reasons)
