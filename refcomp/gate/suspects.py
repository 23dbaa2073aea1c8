"""Runs two large funcs whole, to find the few output elements that are worth interpreting."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refcomp.gate.aimed import Aim
from refcomp.gate.differences import Differences, furthest_apart, gross
from refcomp.gate.evidence import Evidence
from refcomp.gate.inputs import Draw
from refcomp.gate.search import LEAST_DRAWS, SEARCH_WORK, Search, aimed_draws
from refcomp.support import progress

COMPILED_WORK = 1 << 35
"""How many stores the whole runs of a func may make in compiled code."""


def find_suspects(evidence: Evidence, kinds: Sequence[str]) -> tuple[Differences, list[Draw]]:
    """Each output's ends and the elements that came out furthest apart; and the draws on which any did.

    If the furthest are only rounding, then so are the rest. On whole numbers, which sum exactly, nothing rounds at all.
    """
    terms, subjects, coverage = evidence.terms, evidence.wholes, evidence.coverage
    runners = [terms.compile(func) if terms.compile else None for func in evidence.funcs]
    affordable = min(
        COMPILED_WORK // (one.slice.program.plan.cost.work + 1) if runner else terms.refusal // one.work
        for one, runner in zip(subjects, runners, strict=True)
    )
    aimed = aimed_draws(evidence, {}) if coverage.has_edges else Aim(subjects[0], evidence.ladder[0]).exact()
    signed, *others = (subjects[0].draw(kind, evidence.ladder[0]) for kind in kinds)
    draws = [signed, *aimed[:LEAST_DRAWS], *others, *aimed[LEAST_DRAWS:]]
    needed = min(len(draws), LEAST_DRAWS if coverage.new_marks else 2)
    if affordable < needed:
        evidence.gaps.append("the programs are too large to run whole, and a sample shows no difference")
    if terms.trusts_first:
        affordable = min(affordable, needed + 2)
    if not all(runners):
        affordable = min(affordable, max(needed, SEARCH_WORK // evidence.work))
    wanted, leads = {at: np.zeros(evidence.shapes[at], bool) for at in evidence.outputs}, []
    for mask in wanted.values():
        mask.flat[[0, -1] if mask.size else []] = True
    eager = True
    for draw in progress.counted("running whole on input", draws[:affordable]):
        for limits in evidence.ladder if draw.key else evidence.ladder[:1]:
            draw = subjects[0].draw(draw.kind, limits) if draw.key else draw
            pair = [one.run_whole(runner, draw) for one, runner in zip(subjects, runners, strict=True)]
            if not all(one.trap for one in pair):
                break
        if not evidence.has_results(draw, pair):
            continue
        evidence.ran.append(draw.kind)
        evidence.notes.append(f"both ran whole{' as compiled code' * all(runners)}")
        places = {at: furthest_apart(*(one.arrays[at] for one in pair)) for at in evidence.outputs}
        evidence.same_bits &= not any(places.values())
        if any(places.values()) and (evidence.exact or draw.kind != "special"):
            leads.append(draw)
            for at, found in places.items():
                wanted[at].flat[found] = True
            apart = (gross(*(one.arrays[at] for one in pair)) for at in evidence.outputs)
            if eager and (evidence.exact or any(apart)):  # this is likely a witness, and the other draws can be spared
                eager = False
                evidence.restrict(wanted)
                if evidence.work <= terms.refusal:
                    Search(evidence).attempt(draw, lead=True)
    if affordable and not evidence.ran:
        evidence.gaps.append("both programs trap on every input when they run whole")
    return wanted, leads
