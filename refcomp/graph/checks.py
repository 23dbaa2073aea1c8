"""Holds the changes that graph passes make against the gate."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from refcomp.spec.graph import Graph, freeze
from refcomp.spec.ir import Func
from refcomp.spec.limits import bounded
from refcomp.spec.tensor import Tensor
from refcomp.support import findings
from refcomp.support.locks import compiling, lazy_import


def _run(name: str, *arguments: object) -> findings.Findings:
    with lazy_import():  # it is slow, and only a checked build needs it
        from refcomp import gate
    with compiling(), bounded():
        return findings.collect(lambda: getattr(gate, name)(*arguments))[1]


replay_once = lru_cache(maxsize=256)(_run)


@dataclass(frozen=True)
class _Replay:
    """A call of one of the gate's functions, which a worker can make. One that holds weights is not `kept`."""

    name: str
    arguments: tuple[object, ...]
    kept: bool = True

    def __call__(self) -> findings.Findings:
        return (replay_once if self.kept else _run)(self.name, *self.arguments)


def replay(before: Func | Graph, after: Func | Graph, what: str, exact: bool = True) -> None:
    """Raise a CompilerBug if `what` changed the bits or, unless `exact`, the value."""
    findings.submit(_Replay("replay", (before, after, exact, what), kept=False))


def replay_change(before: Func | Graph, after: Func | Graph, what: str, exact: bool = True) -> None:
    """`replay`, but once for a change that a model repeats in every layer. The programs should hold no weights."""
    if before != after:
        findings.submit(_Replay("replay", (before, after, exact, what)))


def replay_steps(start: Func, steps: Iterable[tuple[str, Func, bool]]) -> None:
    """`replay_change` for a chain of steps: each one's name, its result and whether it is exact."""
    findings.submit(_Replay("replay_steps", (start, tuple(steps))))


def subgraphs(name: str, inputs: Iterable[Tensor], before: Tensor, after: Tensor) -> tuple[Graph, Graph]:
    """The graphs that compute two tensors from the same `inputs`, which may lie anywhere in a larger graph."""
    given = list(dict.fromkeys(inputs))
    names = [f"x{at}" for at in range(len(given))]
    return freeze(name, given, [before], names, ["y"]), freeze(name, given, [after], names, ["y"])
