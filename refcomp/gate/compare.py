"""Compares two funcs at each choice of sizes, and makes one verdict of those trials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from refcomp.gate.decisions import Coverage
from refcomp.gate.evidence import Evidence, Terms, listed
from refcomp.gate.sites import anonymous
from refcomp.gate.sizes import Sizes, turning_sizes, usual_sizes
from refcomp.gate.trial import Trial
from refcomp.gate.verdict import Verdict
from refcomp.spec.expr import Var
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.errors import Error

WHOLE_TILES = 64
REHEARSAL = 1 << 21
"""The budget for finding out whether a func that is compared with itself runs at all."""


@progress.doing("comparing")
def compare(first: Func, second: Func, terms: Terms) -> Verdict:
    """The funcs are equal only if every trial that had something to compare says so, and one did."""
    sizes = list({var.name: var for var in (*second.sizes, *first.sizes)}.values())
    thorough = not terms.trusts_first
    choices = usual_sizes(sizes, first.params, (WHOLE_TILES,) * thorough)
    if thorough and anonymous(first) == anonymous(second):
        return _identical(first, choices, terms)
    coverage = Coverage((first, second))
    turns, missed = turning_sizes((first, second), sizes) if sizes and thorough else ([], [])
    trials: dict[str, tuple[Verdict, bool]] = {}
    for choice in map(_named, choices + turns):
        if _shown(choice) in trials:
            continue
        if not all(var.least <= choice[var.name] <= (var.bound or 0) for var in second.sizes):
            raise Error(f"the programs' sizes have different ranges: only the first accepts {_shown(choice)}")
        _check_signatures(evidence := Evidence((first, second), choice, terms, coverage))
        if (verdict := (trial := Trial(evidence)).decide()).witness:
            return verdict
        trials[_shown(choice)] = verdict, trial.vacuous
    telling = {at: verdict for at, (verdict, vacuous) in trials.items() if not vacuous}
    if not telling and all(verdict for verdict, _ in trials.values()):
        return Verdict("tested", "the outputs are empty", exact=True)
    telling = telling or {at: verdict for at, (verdict, _) in trials.items() if not verdict}
    sampled = any(verdict.sampled for verdict in telling.values())
    if undecided := {at: verdict for at, verdict in telling.items() if not verdict}:
        return Verdict("undecided", _summary(undecided), sampled=sampled)
    if missed:
        return Verdict("undecided", f"the programs may part at {_shown(_named(missed[0]))}, which is too large to try")
    if thorough and (gap := coverage.gap()):
        return Verdict("undecided", gap, sampled=sampled)
    return Verdict("tested", _summary(telling), all(verdict.exact for verdict in telling.values()), None, sampled)


def _identical(func: Func, choices: Sequence[Sizes], terms: Terms) -> Verdict:
    """A func equals itself, unless it seems to have no meaning: it traps, or never ends, on every input."""
    light = replace(terms, exact=True, trusts_first=True, budget=REHEARSAL, refusal=REHEARSAL << 4)
    for choice in {_shown(x): x for x in map(_named, choices[1:])}.values():  # at the least sizes a fault may not run
        trial = Trial(Evidence((func, func), choice, light, Coverage((func, func))))
        verdict = trial.decide()
        if trial.evidence.ran or not trial.trapped:
            return Verdict("proved", "the programs are the same, but for names", exact=True)
    return verdict


def _summary(verdicts: Mapping[str, Verdict]) -> str:
    groups: dict[str, list[str]] = {}
    for choice, verdict in verdicts.items():
        groups.setdefault(verdict.how, []).append(choice)
    return "; ".join(how if choices == ["()"] else f"at {listed(choices)}, {how}" for how, choices in groups.items())


def _named(choice: Mapping[Var, int]) -> dict[str, int]:
    return {var.name: size for var, size in choice.items()}


def _shown(choice: Mapping[str, int]) -> str:
    return "(" + ", ".join(f"{name}={size}" for name, size in choice.items()) + ")"


def _check_signatures(evidence: Evidence) -> None:
    first, second = evidence.wholes
    if len(first.shapes) != len(second.shapes):
        raise Error(f"the programs are not alike: they take {len(first.shapes)} and {len(second.shapes)} parameters")
    for at, param in enumerate(first.func.params):
        left, right = (f"{one.func.params[at].dtype} of shape {one.shapes[at]}" for one in (first, second))
        if left != right:
            raise Error(f"the programs are not alike: {param.name} is {left} in the first, and {right} in the second")
