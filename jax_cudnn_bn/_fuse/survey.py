"""Reports on a whole step, in which fused functions lie under any transformations.

JAX may trace a function and throw the result away, so a record of the calls would not do. Each
call leaves a mark in the names of its equations, and only the marks in the final program count.
"""

import collections
import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.sharding import NamedSharding

from jax_cudnn_bn import _compat, config
from jax_cudnn_bn._fuse import remedies, rewriting, stock
from jax_cudnn_bn._fuse.findings import Finding
from jax_cudnn_bn._fuse.graph import Graph, Node
from jax_cudnn_bn._fuse.report import FusionReport
from jax_cudnn_bn._fuse.scope import Scope
from jax_cudnn_bn._fuse.steps import Step
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import stages
from jax_cudnn_bn._running import preview

_MARK = re.compile(r"fuse#(\d+)/?")


class _Log:
    def __init__(self) -> None:
        self.calls: list[list[Finding]] = []


# It is part of jit's cache key, so every function is traced anew for a report.
_log = jax.make_user_context(None)


def report(
    step: Callable[..., Any], /, *args: Any, platform: str | None = None, **kwargs: Any
) -> FusionReport:
    """What will become of each norm in `step(*args, **kwargs)`. Computes and changes nothing.

    Args:
      step: any function that calls fused models, such as a jitted training step.
      *args, **kwargs: its arguments. A `jax.ShapeDtypeStruct` may stand for any array.
      platform: where it will run, such as "cuda", which needs no GPU here. By default, on JAX's
        default device.
    """
    return of_step(Step(step, args, kwargs), platform)


def of_step(step: Step, platform: str | None = None) -> FusionReport:
    target = preview.target_for(platform)
    if failure := _compat.failure():
        warnings.warn(f"fuse can look for no norm, because {failure}", RuntimeWarning, 3)
        return FusionReport((), target.platform)
    axes: list[str] = []
    with _log(_Log()):
        while True:
            try:
                findings = _survey(step, axes)
                break
            except NameError as error:
                name = re.search(r"unbound axis name: ([^\s]*[^\s.])", str(error))
                if not name or name[1] in axes:
                    raise
                axes.append(name[1])
    sharding = _mesh_of(array for _, array in step.arrays)
    calls = tuple(finding.routed(target, sharding) for finding in findings)
    return FusionReport(calls, target.platform, tuple(axes))


def is_under_way() -> bool:
    return _log.value is not None


def marked(jaxpr: Any, findings: Iterable[Finding]) -> contextlib.AbstractContextManager[Any]:
    """The context in which to evaluate a fused function, which has this jaxpr and findings."""
    if not is_under_way():
        return contextlib.nullcontext()
    _log.value.calls.append(_collected(jaxpr, findings, is_fused=True))
    return jax.named_scope(f"fuse#{len(_log.value.calls) - 1}")


def _survey(step: Step, axes: list[str]) -> list[Finding]:
    arrays = dict(enumerate(array for _, array in step.arrays))
    found: list[Finding] = []

    def call(inputs: dict[int, Any]) -> list[Any]:
        return [array for _, array in step(*(arrays | inputs).values())]

    types = {i: array for i, array in arrays.items() if isinstance(array, jax.ShapeDtypeStruct)}
    bound = [(name, 1) for name in axes]
    jaxpr = jax.make_jaxpr(call, axis_env=bound)(types).jaxpr
    jax.make_jaxpr(lambda: found.extend(_collected(jaxpr, (), is_fused=False)), axis_env=bound)()
    return found


def _collected(jaxpr: Any, own: Iterable[Finding], is_fused: bool) -> list[Finding]:
    """A function's own findings, those of the fused ones inside it, and the norms that all miss."""
    others = list(_others(jaxpr, is_fused))
    inner: dict[tuple[int, str], collections.deque[Finding]] = {}
    for index in {other for other in others if isinstance(other, int)}:
        for finding in _log.value.calls[index]:
            if "fold" not in finding.entry.before:
                inner.setdefault((index, finding.entry.source), collections.deque()).append(finding)

    found, seen = [], set()
    for finding in own:
        mark = _MARK.search(finding.entry.name)
        # A jitted function is traced once for all its calls, and so its norms come round again.
        if mark and (earlier := inner.get((int(mark[1]), finding.entry.source))):
            seen.add(id(earlier[0]))
            finding = finding.after(earlier[0])
            earlier.rotate(-1)
        name = _MARK.sub("", finding.entry.name).rstrip("/")
        found.append(
            dataclasses.replace(finding, entry=dataclasses.replace(finding.entry, name=name))
        )
    for other in others:
        for finding in _log.value.calls[other] if isinstance(other, int) else [other]:
            found += [finding] * (id(finding) not in seen)
    return found


def _others(jaxpr: Any, is_fused: bool, is_differentiated: bool = False) -> Iterator[int | Finding]:
    """The mark of each fused call, and each norm beyond the reach of any."""
    scope = Scope.current(frozenset())
    graph = rewriting.as_graph(jaxpr, (), scope)
    marks = set[int]()
    for node in graph.nodes:
        eqn, names = node.eqn, str(node.eqn.source_info.name_stack)
        under_grad = is_differentiated or _compat.is_differentiated(eqn)
        if _compat.is_transposed(eqn):
            continue
        if mark := _MARK.search(names):
            yield from {int(mark[1])} - marks
            marks.add(int(mark[1]))
        elif (under_grad or not is_fused) and (norm := _norm_at(graph, node, scope, is_fused)):
            yield norm
        else:
            for body in _compat.bodies(eqn):
                inner = _others(_compat.closed(body).jaxpr, is_fused, under_grad)
                yield from _compat.in_scope_of(eqn, lambda inner=inner: list(inner))  # type: ignore[misc]


def _norm_at(graph: Graph, node: Node, scope: Scope, is_fused: bool) -> Finding | None:
    reason = remedies.DIFFERENTIATED if is_fused else remedies.OUTSIDE
    reason = remedies.OFF if config.current().fuse == "off" else reason
    primitive = node.eqn.primitive
    if isinstance(primitive, stages.StagePrimitive) and primitive.stage in ("forward", "normalise"):
        unit = dataclasses.replace(Unit.of(node.eqn), reason=reason)
        return None if unit.norm.is_absent else Finding.of(unit)
    found = stock.norm_at(graph, node, scope)
    return Finding.left(node.eqn, *found, reason) if found else None


def _mesh_of(arrays: Iterable[Any]) -> Any:
    """A sharding that names the mesh of the arguments, since types leave an Auto mesh out."""
    for array in arrays:
        sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
            return NamedSharding(sharding.mesh.abstract_mesh, jax.P())
    return None
