"""Looks for an input on which two funcs differ, where ordinary inputs and the finite field have not settled it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refcomp.gate.aimed import SCALED, Aim
from refcomp.gate.decisions import States, Watch
from refcomp.gate.differences import Differences
from refcomp.gate.evidence import Evidence, Pair
from refcomp.gate.inputs import Draw
from refcomp.gate.subjects import Outcome, Subject
from refcomp.interp.program import Program
from refcomp.interp.vectorized.values import Floats
from refcomp.spec.expr import Op
from refcomp.support import progress

SEARCH_WORK = 1 << 27
"""About how many stores a search may interpret in each func."""
BOUNDS_COST = 16
"""A run with error bounds takes as long as this many without."""
LEAST_DRAWS, MOST_BISECTIONS, HALVINGS = 12, 4, 32


def aimed_draws(evidence: Evidence, doubtful: Differences) -> list[Draw]:
    """The draws that are worth trying where data decides something, the likeliest first."""
    aim, everything = Aim(evidence.wholes[0], evidence.ladder[0]), evidence.everything()
    edges, spikes = evidence.coverage.edges, []
    draws = aim.draws(edges)
    if evidence.coverage.has_edges and everything and not evidence.terms.trusts_first:
        at, unsure = next(iter((doubtful or everything).items()))
        one = np.zeros(unsure.shape, bool)
        one.flat[np.flatnonzero(unsure)[:1]] = True
        spikes = [draw for wanted in (everything, {at: one}) for draw in aim.spikes(evidence.wholes[1], wanted, edges)]
    return [*draws[:4], *spikes[:6], *draws[4:LEAST_DRAWS], *spikes[6:], *draws[LEAST_DRAWS:]]


class Brackets:
    """For each decision, two draws between which it changes, and which of its instances does."""

    def __init__(self) -> None:
        self._first: dict[Op, tuple[Draw, np.ndarray]] = {}
        self.ends: dict[Op, tuple[Draw, Draw, int]] = {}

    def note(self, draw: Draw, states: States) -> None:
        """Enter a run. The last instance is taken, since in a running maximum that is the one that counts."""
        for op, state in states.items():
            earlier, start = self._first.setdefault(op, (draw, state))
            comparable = op not in self.ends and len(start) == len(state)
            if comparable and len(places := np.flatnonzero(np.abs(start - state) > 0)):
                self.ends[op] = earlier, draw, int(places[-1])


class Search:
    """Tries aimed draws, within a budget."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.coverage = evidence, evidence.coverage
        self.runs = max(min(LEAST_DRAWS, evidence.terms.refusal // evidence.work + 1), SEARCH_WORK // evidence.work)
        self._bounds_left = self.runs // BOUNDS_COST + 2
        self._watches: list[tuple[Watch, Subject]] = []

    def attempt(self, draw: Draw, pair: Pair | None = None, lead: bool = False) -> None:
        """Compare on a draw. Error bounds are for bits that differ, while the budget lasts.

        A `lead` always gets them: rounding may have absorbed the difference that it makes.
        """
        evidence = self.evidence
        pair = pair or evidence.pair(Floats, draw)
        differences = evidence.on_floats(draw, pair)
        if differences is None or evidence.exact or not (differences or lead):
            return
        large, coverage = evidence.is_gross(pair), self.coverage
        if large and coverage.new_jumps and (coverage.doubted or coverage.new_marks) and draw.kind not in SCALED:
            evidence.gaps.append(f"the results differ on {draw.kind} inputs, but rounding may have swayed a choice")
        if self._bounds_left > 0 or lead or (large and self._bounds_left > -2):
            self._bounds_left -= 1
            evidence.bound(draw)
        elif large and (coverage.doubted or coverage.new_marks):
            evidence.gaps.append(f"the results differ on {draw.kind} inputs, and error bounds would take too long")

    def glance(self) -> None:
        """Try only the likeliest draws."""
        for draw in aimed_draws(self.evidence, {})[:4]:
            self.attempt(draw)

    @progress.doing("searching for a difference")
    def run(self, doubtful: Differences, ordinary: Sequence[Draw]) -> None:
        """Try aimed draws while watching the decisions, and then close in on the edges of those."""
        evidence, brackets = self.evidence, (Brackets(), Brackets())
        for func, found in zip(evidence.funcs, self.coverage.found, strict=True):
            program = Program(func, evidence.sizes, watch := Watch(found))
            self._watches.append((watch, Subject(program, evidence.wanted, evidence.terms.constants)))
        for draw in [*ordinary[:2], *aimed_draws(evidence, doubtful)[: self.runs]]:
            reached = self.coverage.reached()
            pair, states = zip(*(self._watched(at, draw) for at in (0, 1)), strict=True)
            if not draw.key:
                self.attempt(draw, pair, lead=self.coverage.reached() > reached)
            self.coverage.note_both(*states)
            for bracket, own in zip(brackets, states, strict=True):
                bracket.note(draw, own)
        for at, bracket in enumerate(brackets):
            ops = dict.fromkeys(x.op for x in (*self.coverage.novel[at], *self.coverage.found[at]))
            jumps = [op for op in ops if op in bracket.ends and op.name not in ("min", "max")]
            most = min(MOST_BISECTIONS, self.runs // HALVINGS + (evidence.work <= evidence.terms.budget))
            for op in jumps[:most]:
                self._bisect(at, op, *bracket.ends[op])

    def _watched(self, at: int, draw: Draw) -> tuple[Outcome, States]:
        watch, subject = self._watches[at]
        outcome, states = subject.outcome(Floats, Draw(draw.kind, draw.make)), watch.states()
        self.coverage.note(at, states)
        return outcome, states

    def _bisect(self, at: int, op: Op, low: Draw, high: Draw, place: int) -> None:
        """Try the two inputs on either side of one func's edge. If the other's edge lies elsewhere, one shows it."""
        aim = Aim(self.evidence.wholes[0], self.evidence.ladder[0])
        start, below, above = self._watched(at, low)[1].get(op, np.empty(0)), 0.0, 1.0
        for _ in range(HALVINGS):
            middle = (below + above) / 2
            state = self._watched(at, aim.between(low, high, middle))[1].get(op, start[:0])
            stays = place < len(state) == len(start) and state[place] == start[place]
            below, above = (middle, above) if stays else (below, middle)
        for share in below, above:
            self.attempt(aim.between(low, high, share))
