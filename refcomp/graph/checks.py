"""Holds the changes that graph passes make against the gate."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from refcomp.spec.graph import Graph, freeze
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Tensor
from refcomp.support.locks import lazy_import


def replay(before: Func | Graph, after: Func | Graph, what: str, exact: bool = True) -> bool:
    """Raise a CompilerBug if `what` changed the bits or, unless `exact`, the value. Returns whether that is decided."""
    with lazy_import():  # it is slow, and only a checked build needs it
        from refcomp import gate
    return bool(gate.replay(before, after, exact, what))


replay_once = lru_cache(maxsize=256)(replay)


def replay_change(before: Func | Graph, after: Func | Graph, what: str, exact: bool = True) -> None:
    """`replay`, but once for a change that a model repeats in every layer. The programs should hold no weights."""
    if before != after and not replay_once(before, after, what, exact):
        replay_once.cache_clear()  # so that the next build, too, is warned that it is undecided


def subgraphs(name: str, inputs: Iterable[Tensor], before: Tensor, after: Tensor) -> tuple[Graph, Graph]:
    """The graphs that compute two tensors from the same `inputs`, which may lie anywhere in a larger graph."""
    given = list(dict.fromkeys(inputs))
    names = [f"x{at}" for at in range(len(given))]
    return freeze(name, given, [before], names, ["y"]), freeze(name, given, [after], names, ["y"])
