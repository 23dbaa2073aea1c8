"""Finds the first schedule step or lowering pass at which a result changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refcomp.gate import beyond_rounding
from refcomp.gate.verdict import different_bits
from refcomp.interp import run
from refcomp.interp.traps import element
from refcomp.spec.ir import Func
from refcomp.support.errors import Error, Trap

Outcome = list[np.ndarray] | Trap
Runner = Callable[[Func, Sequence[np.ndarray], Mapping[str, int]], None]


@dataclass(frozen=True)
class Stage:
    """A func after one step or pass. Unless that is `exact` it may round differently. `runner` runs it in place."""

    title: str
    func: Func
    exact: bool = True
    runner: Runner = run


@dataclass(frozen=True)
class Change:
    """The first stage whose result is not that of the one before. `position` counts from the program as written."""

    position: int
    stage: Stage
    difference: str
    gross: bool = False
    """Whether a step that may round changed the result by more than rounding can."""

    def __str__(self) -> str:
        verdict = "This step may round differently." if not self.stage.exact else "This step should have kept the bits."
        verdict = "This step may round, but not by so much." if self.gross else verdict
        return f"the result first changes at step {self.position}, {self.stage.title}\n  {self.difference}\n  {verdict}"


def _outcome(stage: Stage, arrays: Sequence[np.ndarray], sizes: Mapping[str, int]) -> Outcome:
    results = [array.copy() for array in arrays]
    try:
        stage.runner(stage.func, results, sizes)
    except Trap as trap:
        return trap
    return results


def _difference(func: Func, before: Outcome, after: Outcome) -> str | None:
    if isinstance(before, Trap):
        return None if isinstance(after, Trap) else f"it no longer traps with: {before}"
    if isinstance(after, Trap):
        return f"it traps: {after}"
    for param, old, new in zip(func.params, before, after, strict=True):
        differs = np.argwhere(different_bits(old, new))
        if len(differs):
            at = tuple(differs[0])
            return f"{element(param.name, at)} was {old[at]!s} and is {new[at]!s}; {len(differs)} of {old.size} differ"
    return None


def first_change(
    stages: Iterable[Stage], arrays: Sequence[np.ndarray], sizes: Mapping[str, int], rounding: bool = True
) -> Change | None:
    """Run the stages in order, since a later one can undo a change. Without `rounding`, only faults count.

    If every stage traps there was no result to compare, and the trap is raised.
    """
    previous: tuple[Stage, Outcome] | None = None
    for position, stage in enumerate(stages):
        if previous and (stage.func, stage.runner) == (previous[0].func, previous[0].runner):
            continue  # a query, or a pass with nothing to do
        if previous and [p.shape for p in stage.func.params] != [p.shape for p in previous[0].func.params]:
            raise Error(f"no result changes before step {position}, {stage.title}, which changes the signature")
        outcome = _outcome(stage, arrays, sizes)
        if previous and (difference := _difference(stage.func, previous[1], outcome)):
            # A step that may round is at fault too, if it moves a result beyond the error bounds.
            rounds = not (stage.exact or isinstance(outcome, Trap) or isinstance(previous[1], Trap))
            gross = rounds and beyond_rounding(previous[0].func, stage.func, arrays, sizes)
            if rounding or gross or not rounds:
                return Change(position, stage, difference, gross)
        previous = stage, outcome
    if previous and isinstance(previous[1], Trap):
        raise previous[1]
    return None
