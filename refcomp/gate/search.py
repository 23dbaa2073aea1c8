"""Directed search for an input on which two funcs differ, and for the elements of large funcs that show it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from refcomp.gate.coverage import States, Watch, changed
from refcomp.gate.inputs import SCALED, Draw
from refcomp.gate.slicing import Elements, Sample, Slice
from refcomp.gate.subjects import Subject
from refcomp.gate.tester import Tester
from refcomp.gate.verdict import Element, Pair, furthest_apart
from refcomp.interp.program import Program
from refcomp.spec.expr import Op
from refcomp.support import progress

SEARCH_WORK, COMPILED_WORK = 1 << 27, 1 << 35
"""About how many stores a search may make in each func: in the interpreter, and in compiled code."""
BOUNDS_COST = 16
"""A run with error bounds takes as long as this many without."""
LEAST_DRAWS, MOST_BISECTIONS, HALVINGS = 12, 4, 32


class Search:
    """Tries directed draws, within a budget."""

    def __init__(self, tester: Tester) -> None:
        self.tester, self.coverage = tester, tester.coverage
        self.runs = max(min(LEAST_DRAWS, tester.policy.ceiling // tester.work + 1), SEARCH_WORK // tester.work)
        self._bounds_left = self.runs // BOUNDS_COST + 2

    def draws(self, focus: Element | None = None) -> list[Draw]:
        """The directed draws, the likeliest first. Spikes are meant for all the outputs, and then for one element."""
        tester, boundaries, spikes = self.tester, self.coverage.boundaries, list[Draw]()
        generator, everything = tester.generator(), tester.outputs
        if self.coverage.has_boundaries and everything and not tester.policy.trusts_first:
            one: Elements = {focus.param: np.array([focus.place])} if focus else {min(everything): slice(1)}
            for wanted in everything, one:
                ours, theirs = (Slice(each.program.plan, wanted).footprint(writes=False) for each in tester.wholes)
                spikes += generator.spikes({at: np.flatnonzero(ours[at] != theirs[at]) for at in ours}, boundaries)
        draws = generator.directed(boundaries)
        return [*draws[:4], *spikes[:6], *draws[4:LEAST_DRAWS], *spikes[6:], *draws[LEAST_DRAWS:]]

    def attempt(self, draws: Sequence[Draw], promising: bool = False) -> None:
        """Run both funcs on each of some draws, and judge the results."""
        for draw in draws:
            self._judge(self.tester.run(draw), promising)

    def _judge(self, pair: Pair, promising: bool) -> None:
        """Bits that differ get error bounds, while the budget lasts.

        A `promising` draw always gets them: rounding may have absorbed the difference that it makes.
        """
        tester, coverage, kind = self.tester, self.coverage, pair.draw.kind
        if not tester.check_bits(pair) or tester.exact or not (promising or pair.differs.any()):
            return
        alarming = (gross := pair.is_gross) and (coverage.doubted or coverage.new_signatures)
        if alarming and coverage.new_jumps and kind not in SCALED:  # at extreme scales, overflow explains a gross one
            tester.gaps.append(f"the results differ on {kind} inputs, but rounding may have swayed a choice")
        if promising or self._bounds_left > (-2 if gross else 0):
            self._bounds_left -= 1
            tester.check_bounds(pair)
        elif alarming:
            tester.gaps.append(f"the results differ on {kind} inputs, and error bounds would take too long")

    @progress.doing("searching for a difference")
    def run(self, ordinary: Sequence[Draw], focus: Element | None) -> None:
        """Coverage-guided testing: try the draws while watching each decision, then bisect to its boundary."""
        tester, coverage = self.tester, self.coverage
        self._watches = [Watch(found) for found in coverage.decisions]
        self._watched = [
            Subject(Program(func, tester.sizes, watch), tester.subjects[0].sample)
            for func, watch in zip(tester.funcs, self._watches, strict=True)
        ]
        first: dict[tuple[int, Op], tuple[Draw, np.ndarray]] = {}
        brackets: dict[tuple[int, Op], tuple[Draw, Draw, int]] = {}  # two draws between which an instance changes
        for draw in [*ordinary[:2], *self.draws(focus)[: self.runs]]:
            reached, pair = coverage.reached(), tester.run(draw, subjects=self._watched)
            both = [self._states(side) for side in (0, 1)]
            if not draw.ordinary:  # those have been judged
                self._judge(pair, promising=coverage.reached() > reached)
            coverage.record_divergence(*both)
            for side, states in enumerate(both):
                for op, state in states.items():
                    earlier, start = first.setdefault((side, op), (draw, state))
                    if (side, op) not in brackets and len(places := changed(start, state)):
                        brackets[side, op] = earlier, draw, places[-1]  # in a running maximum, the last one counts
        most = min(MOST_BISECTIONS, self.runs // HALVINGS + (tester.work <= tester.policy.budget))
        for side in 0, 1:
            jumps = dict.fromkeys(decision.op for decision in coverage.novel_first(side) if decision.jumps)
            for op in [op for op in jumps if (side, op) in brackets][:most]:
                self._bisect(side, op, *brackets[side, op])

    def _states(self, side: int) -> States:
        """Which way one func's decisions went in its last run, which now counts as covered."""
        self.coverage.record(side, states := self._watches[side].states())
        return states

    def _bisect(self, side: int, op: Op, low: Draw, high: Draw, instance: int) -> None:
        """Try the inputs on either side of one func's boundary. If the other's lies elsewhere, one of them shows it."""

        def state(draw: Draw) -> np.ndarray:
            self._watched[side].outcome(draw)
            return self._states(side).get(op, np.empty(0))

        generator, start, below, above = self.tester.generator(), state(low), 0.0, 1.0
        for _ in range(HALVINGS):
            found = state(generator.between(low, high, middle := (below + above) / 2))
            stays = instance < len(found) == len(start) and found[instance] == start[instance]
            below, above = (middle, above) if stays else (below, middle)
        self.attempt([generator.between(low, high, share) for share in (below, above)])


def screen(tester: Tester) -> tuple[Sample, list[Draw]]:
    """Run two large funcs whole, compiled if they can be, to find the few elements that are worth interpreting.

    Returns each output's ends and the elements that came out furthest apart, and the draws on which any differed.
    If the furthest are only rounding, then so are the rest. On whole numbers, which sum exactly, nothing rounds at all.
    """
    policy, generator, suspects = tester.policy, tester.generator(), list[Draw]()
    kernels = [policy.compile(func) if policy.compile else None for func in tester.funcs]
    subjects = [Subject(one.program, None, x) if x else one for one, x in zip(tester.wholes, kernels, strict=True)]
    directed = Search(tester).draws() if tester.coverage.has_boundaries else generator.exact()
    signed, *others = map(generator.random, tester.kinds)
    draws = [signed, *directed[:LEAST_DRAWS], *others, *directed[LEAST_DRAWS:]]
    draws = draws[: _affordable(tester, subjects, len(draws))]
    counts = {at: prod(subjects[0].shapes[at]) for at in tester.outputs}
    sample = {at: np.unique([0, count - 1])[:count] for at, count in counts.items()}
    eager = True
    for draw in progress.counted("running whole on input", draws):
        pair = tester.run_ordinary(draw.kind, subjects) if draw.ordinary else tester.run(draw, subjects=subjects)
        if not tester.has_results(pair):
            continue
        tester.ran.append(draw.kind)
        tester.remarks.append(f"both ran whole{' as compiled code' * all(kernels)}")
        tester.same_bits &= not pair.differs.any()
        if pair.differs.any() and (tester.exact or draw.kind != "special"):
            suspects.append(pair.draw)
            sample = {at: np.unique([*sample[at], *furthest_apart(*pair.values[at])]).astype(np.intp) for at in sample}
            if eager and (tester.exact or pair.is_gross):  # this is likely a witness, and the other draws can be spared
                eager = False
                tester.restrict(sample)
                if tester.work <= policy.ceiling:
                    Search(tester).attempt([pair.draw], promising=True)
    if draws and not tester.ran:
        tester.gaps.append("both programs trap on every input when they run whole")
    return sample, suspects


def _affordable(tester: Tester, subjects: Sequence[Subject], draws: int) -> int:
    """How many whole runs to make. Too few of them cannot show that the funcs are equal."""
    count = min(
        COMPILED_WORK // (one.program.plan.cost.work + 1) if one.kernel else tester.policy.ceiling // one.work
        for one in subjects
    )
    needed = min(draws, LEAST_DRAWS if tester.coverage.new_signatures else 2)
    if count < needed:
        tester.gaps.append("the programs are too large to run whole, and a sample shows no difference")
    if tester.policy.trusts_first:
        count = min(count, needed + 2)
    return count if all(one.kernel for one in subjects) else min(count, max(needed, SEARCH_WORK // tester.work))
