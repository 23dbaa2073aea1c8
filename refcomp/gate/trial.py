"""Compares two funcs at one choice of sizes: on ordinary inputs, over a finite field, with error bounds, by search."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from refcomp.gate import inputs
from refcomp.gate.differences import Differences
from refcomp.gate.evidence import Evidence, Settled, listed
from refcomp.gate.inputs import FIELD, Draw
from refcomp.gate.numbers import Field
from refcomp.gate.sampling import choose_sample
from refcomp.gate.search import Search
from refcomp.gate.suspects import find_suspects
from refcomp.gate.verdict import Verdict
from refcomp.interp.vectorized.values import Floats
from refcomp.support import progress
from refcomp.support.errors import Trap

GF = "GF(2^31 - 1)"


class Trial:
    """One comparison. It is `vacuous` if no call is valid at these sizes, or none has a result."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.terms = evidence, evidence.terms
        self.kinds = inputs.KINDS + (inputs.ORDERED_KINDS if any(map(inputs.picks_by_order, evidence.funcs)) else ())
        self.limits = evidence.ladder[0]
        self.trapped: dict[str, Trap] = {}
        self.vacuous = False

    def decide(self) -> Verdict:
        """Sample if need be, and compare."""
        try:
            with np.errstate(all="ignore"):
                verdict = self._compare(self._sample())
        except Settled as settled:
            verdict = settled.verdict
        return verdict if verdict.witness or self.evidence.faint is None else self.evidence.faint

    def _sample(self) -> list[Draw]:
        """Cut large funcs down to what some outputs need. Returns the draws on which whole runs differed."""
        evidence, budget, leads = self.evidence, self.terms.budget, list[Draw]()
        plans = [subject.slice.program.plan for subject in evidence.wholes]
        if any(inputs.elements([*x.func.params, *x.placements], x.sizes) > self.terms.refusal // 4 for x in plans):
            evidence.give_up("the buffers are too large to interpret")
        if evidence.work <= budget:
            return leads
        if self.terms.trusts_first and not (self.terms.compile and all(map(self.terms.compile, evidence.funcs))):
            wanted = dict(choose_sample(plans[1], budget))
            if not wanted.keys() >= set(evidence.outputs):
                wanted = {**choose_sample(plans[0], budget), **wanted}
        else:
            wanted, leads = find_suspects(evidence, self.kinds)
        unsampled = evidence.verdict("tested", self._same_bits())
        evidence.restrict(wanted)
        if evidence.work > self.terms.refusal:
            if evidence.ran and not (leads or evidence.gaps):
                evidence.coverage.doubted = True
                raise Settled(replace(unsampled, sampled=False))
            evidence.give_up("even a sample is too much work to interpret")
        if evidence.work > budget or self.terms.trusts_first:
            kinds = tuple(kind for kind in ("signed", "rising", "special") if kind in self.kinds)
            kinds = kinds[: max(1, 4 * budget // evidence.work)]
            self.kinds = tuple(dict.fromkeys([*kinds, *(draw.kind for draw in leads if draw.key)]))
        return [draw for draw in leads if not draw.key]

    def _compare(self, leads: Sequence[Draw]) -> Verdict:
        evidence, coverage = self.evidence, self.evidence.coverage
        ran = list(self._ordinary())
        doubtful = {} if evidence.exact else self._over_reals(ran)
        search = Search(evidence)
        for draw in leads[: search.runs]:
            search.attempt(draw)
        if leads[search.runs :] and (doubtful or coverage.new_marks):
            evidence.gaps.append("whole runs differ on more inputs than there is time to interpret")
        if self.terms.trusts_first:
            if evidence.wanted is None and coverage.new_marks:
                search.glance()
        elif doubtful or coverage.on_integers or any(coverage.novel) or coverage.changed_constant:
            search.run(doubtful, [draw for draw, _ in ran if draw.kind != "special"])
        if name := evidence.unsettled(doubtful):
            evidence.give_up(f"the finite field cannot tell, and the error bounds on {name} have outgrown its values")
        if evidence.gaps:
            evidence.give_up(evidence.gaps[0])
        self.vacuous = bool(evidence.outputs) and all(0 in evidence.shapes[at] for at in evidence.outputs)
        return evidence.verdict("tested", self._grounds(bool(doubtful)))

    def _same_bits(self) -> str:
        return f"the same bits on {_kinds(self.evidence.ran)} inputs"

    def _grounds(self, doubted: bool) -> str:
        evidence = self.evidence
        if evidence.same_bits:
            found = self._same_bits()
        elif evidence.bounded:
            found = f"inside the error bounds on {_kinds(evidence.bounded)} inputs"
        else:
            found = "the same values on finite inputs" * doubted
        if doubted:
            return f"{found}; the finite field cannot tell"
        return found if evidence.exact else ", and ".join(filter(None, (f"the same results over {GF}", found)))

    def _ordinary(self) -> Iterator[tuple[Draw, Differences]]:
        """Run each usual kind of input, on the widest range of integers that the programs accept."""
        evidence, compared = self.evidence, False
        if not inputs.has_while(evidence.funcs[0]):
            for subject in evidence.subjects:
                subject.run_together([subject.draw(kind, evidence.ladder[0]) for kind in self.kinds])
        for kind in progress.counted("comparing on input", self.kinds):
            for limits in evidence.ladder:
                pair = evidence.pair(Floats, draw := evidence.wholes[0].draw(kind, limits))
                if not (trap := pair[0].trap) or not (pair[1].trap or self.terms.trusts_first):
                    break
                if trap.kind == "limit":  # too slow to try again for the next kind
                    evidence.ladder = [other for other in evidence.ladder if other != limits] or [limits]
            if (differences := evidence.on_floats(draw, pair)) is not None:
                self.limits, compared = self.limits if compared else limits, True
                yield draw, differences
            elif trap := pair[0].trap or pair[1].trap:
                self.trapped[kind] = trap
                if trap.kind == "limit" and not compared:
                    evidence.give_up(f"the {'first' if pair[0].trap else 'second'} program may never end: {trap}")
        who = "the first program traps" if self.terms.trusts_first else "both programs trap"
        if not compared:
            if not self.terms.trusts_first:  # an assertion may let few inputs through, and not the same ones in both
                Search(evidence).run({}, [])
            self.vacuous = not evidence.ran
            evidence.give_up(f"{who} on every {'ordinary ' * bool(evidence.ran)}input: {trap}")
        if self.trapped:
            evidence.notes.append(f"{who} on {listed(self.trapped)} inputs")

    def _over_reals(self, ran: Sequence[tuple[Draw, Differences]]) -> Differences:
        """Compare in the field and by error bounds. Returns the elements that the field does not vouch for."""
        evidence = self.evidence
        progress.rename("comparing over the reals")
        residues = evidence.pair(Field, drawn := evidence.wholes[0].draw(FIELD, self.limits))
        failed = any(one.trap for one in residues)
        doubtful = dict(evidence.wanted or evidence.everything()) if failed else evidence.differences(residues)
        evidence.coverage.doubted |= bool(doubtful)
        for at, (draw, differences) in enumerate(ran):
            if draw.kind != "special" and (differences or (doubtful and not at)):
                evidence.bound(draw)
        if doubtful and not failed and not any(one.shaky for one in residues):
            plain = next((draw for draw, differences in ran if differences), ran[0][0])
            evidence.apart(f"the results differ over {GF}", drawn, doubtful, residues, plain)
        return doubtful


def _kinds(kinds: Sequence[str]) -> str:
    ordinary = (*inputs.KINDS, *inputs.ORDERED_KINDS)
    return listed(sorted((kind if kind in ordinary else "aimed" for kind in kinds), key="aimed".__eq__))
