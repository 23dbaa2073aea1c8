"""The plan of a comparison. At each choice of sizes it tries, in this order:

1. random inputs on real floats, whose bits decide an exact step;
2. a finite field and then error bounds, which tell rounding from a change of meaning;
3. a directed search, where those leave a doubt or the funcs branch differently.

A func that is too large to interpret is first sliced to a sample of its outputs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from refcomp.gate.coverage import Coverage
from refcomp.gate.inputs import FIELD, KINDS, ORDERED_KINDS, Draw, elements, has_while
from refcomp.gate.numbers import Field
from refcomp.gate.search import Search, screen
from refcomp.gate.sites import anonymous
from refcomp.gate.sizes import Sizes, critical_sizes, usual_sizes
from refcomp.gate.slicing import choose_sample
from refcomp.gate.tester import Decided, Policy, Tester, never_ends
from refcomp.gate.verdict import Pair, Verdict
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.errors import Error

WHOLE_TILES = 64
SMOKE_TEST = 1 << 21
"""The budget for finding out whether a func that is compared with itself runs at all."""
GF = "GF(2^31 - 1)"


@progress.doing("comparing")
def compare(first: Func, second: Func, policy: Policy) -> Verdict:
    """The funcs are equal only if they are at every choice of sizes that had something to compare, and one did."""
    sizes = list({var.name: var for var in (*second.sizes, *first.sizes)}.values())
    thorough, coverage = not policy.trusts_first, Coverage((first, second))
    choices = usual_sizes(sizes, first.params, (WHOLE_TILES,) * thorough)
    if thorough and anonymous(first) == anonymous(second):
        return _identical(first, choices, policy)
    critical, too_large = critical_sizes((first, second), sizes) if sizes and thorough else ([], [])
    verdicts: dict[str, Verdict] = {}
    vacuous: dict[str, Verdict] = {}
    for shown, choice in _by_name(choices + critical).items():
        if not all(var.least <= choice[var.name] <= (var.bound or 0) for var in second.sizes):
            raise Error(f"the programs' sizes have different ranges: only the first accepts {shown}")
        _check_signatures(tester := Tester(coverage, choice, policy))
        if (verdict := _decide(tester)).witness:
            return verdict
        (vacuous if tester.vacuous else verdicts)[shown] = verdict
    if not (verdicts := verdicts or {shown: verdict for shown, verdict in vacuous.items() if not verdict}):
        return Verdict("tested", "the outputs are empty", exact=True)
    sampled = any(verdict.sampled for verdict in verdicts.values())
    if undecided := {shown: verdict for shown, verdict in verdicts.items() if not verdict}:
        return Verdict("undecided", _summary(undecided), sampled=sampled)
    for shown in _by_name(too_large):
        return Verdict("undecided", f"the programs may diverge at {shown}, which is too large to try")
    if thorough and (gap := coverage.gap()):
        return Verdict("undecided", gap, sampled=sampled)
    return Verdict("tested", _summary(verdicts), all(verdict.exact for verdict in verdicts.values()), None, sampled)


def _identical(func: Func, choices: Sequence[Sizes], policy: Policy) -> Verdict:
    """A func equals itself, unless it seems to have no meaning: it traps, or never ends, on every input."""
    light = replace(policy, exact=True, trusts_first=True, budget=SMOKE_TEST, ceiling=SMOKE_TEST << 4)
    for choice in _by_name(choices[1:]).values():  # at the least sizes a fault may not run
        verdict = _decide(tester := Tester(Coverage((func, func)), choice, light))
        if tester.ran or not tester.trapped:
            return Verdict("proved", "the programs are the same, but for names", exact=True)
    return verdict


def _check_signatures(tester: Tester) -> None:
    first, second = tester.wholes
    if len(first.shapes) != len(second.shapes):
        raise Error(f"the programs are not alike: they take {len(first.shapes)} and {len(second.shapes)} parameters")
    for at, param in enumerate(first.func.params):
        left, right = (f"{one.func.params[at].dtype} of shape {one.shapes[at]}" for one in (first, second))
        if left != right:
            raise Error(f"the programs are not alike: {param.name} is {left} in the first, and {right} in the second")


@np.errstate(all="ignore")
def _decide(tester: Tester) -> Verdict:
    """The verdict at one choice of sizes."""
    try:
        verdict = _test(tester)
    except Decided as decided:
        verdict = decided.verdict
    return verdict if verdict.witness or tester.subtle is None else tester.subtle


def _test(tester: Tester) -> Verdict:
    suspects, coverage = _sample(tester), tester.coverage
    pairs = _on_random_inputs(tester)
    doubtful = np.array(False) if tester.exact else _over_the_reals(tester, pairs)
    doubted, search = bool(doubtful.any()), Search(tester)
    search.attempt(suspects[: search.runs])
    if suspects[search.runs :] and (doubted or coverage.new_signatures):
        tester.gaps.append("whole runs differ on more inputs than there is time to interpret")
    # A proved step gets only a glance, and only if it added or removed a kind of decision.
    if tester.policy.trusts_first:
        if tester.subjects is tester.wholes and coverage.new_signatures:
            search.attempt(search.draws()[:4])
    elif doubted or coverage.on_integers or coverage.novel or coverage.changed_constant:
        ordinary = [pair.draw for pair in pairs if pair.draw.kind != "special"]
        search.run(ordinary, pairs[0].first(doubtful) if doubted else None)
    if (unsettled := tester.unsettled(doubtful)).any():
        name = tester.funcs[0].params[pairs[0].first(unsettled).param].name
        tester.give_up(f"the finite field cannot tell, and the error bounds on {name} have outgrown its values")
    if tester.gaps:
        tester.give_up(tester.gaps[0])
    tester.vacuous = bool(tester.outputs) and all(0 in tester.wholes[0].shapes[at] for at in tester.outputs)
    return tester.verdict("tested", _grounds(tester, doubted))


def _sample(tester: Tester) -> list[Draw]:
    """Slice large funcs to a sample of their outputs. Returns the directed draws on which whole runs differed."""
    policy, plans = tester.policy, [subject.program.plan for subject in tester.wholes]
    if any(elements([*plan.func.params, *plan.placements], plan.sizes) > policy.ceiling // 4 for plan in plans):
        tester.give_up("the buffers are too large to interpret")
    if tester.work <= policy.budget:
        return []
    if policy.trusts_first and not (policy.compile and all(map(policy.compile, tester.funcs))):
        sample, suspects = choose_sample(plans[1], policy.budget), list[Draw]()
        if tester.outputs.keys() - sample.keys():
            sample = choose_sample(plans[0], policy.budget) | sample
    else:
        sample, suspects = screen(tester)
    screened = replace(tester.verdict("tested", _same_bits(tester)), sampled=False)
    tester.restrict(sample)
    if tester.work > policy.ceiling:
        if tester.ran and not (suspects or tester.gaps):  # whole runs agreed, though the finite field cannot run
            tester.coverage.doubted = True
            raise Decided(screened)
        tester.give_up("even a sample is too much work to interpret")
    if tester.work > policy.budget or policy.trusts_first:  # only the most telling kinds, as many as the budget allows
        kinds = [kind for kind in ("signed", "rising", "special") if kind in tester.kinds]
        kinds = kinds[: max(1, 4 * policy.budget // tester.work)]
        tester.kinds = tuple(dict.fromkeys([*kinds, *(draw.kind for draw in suspects if draw.ordinary)]))
    return [draw for draw in suspects if not draw.ordinary]


def _on_random_inputs(tester: Tester) -> list[Pair]:
    """The runs that had results, of one on each ordinary kind of input."""
    pairs, trusts_first = list[Pair](), tester.policy.trusts_first
    if not has_while(tester.funcs[0]):
        for subject in tester.subjects:
            subject.prefetch([tester.generator().random(kind) for kind in tester.kinds])
    for kind in progress.counted("comparing on input", tester.kinds):
        if tester.check_bits(pair := tester.run_ordinary(kind)):
            pairs.append(pair)
        elif trap := pair.traps[0] or pair.traps[1]:
            tester.trapped[kind] = trap
            if trap.kind == "limit" and not pairs:
                tester.give_up(never_ends(pair))
    who = "the first program traps" if trusts_first else "both programs trap"
    if not pairs:
        if not trusts_first:  # an assertion may let few inputs through, and not the same ones in both
            Search(tester).run([], None)
        tester.vacuous = not tester.ran
        tester.give_up(f"{who} on every {'ordinary ' * bool(tester.ran)}input: {trap}")
    if tester.trapped:
        tester.remarks.append(f"{who} on {_listed(tester.trapped)} inputs")
    return pairs


def _over_the_reals(tester: Tester, pairs: Sequence[Pair]) -> np.ndarray:
    """Compare in the finite field and by error bounds. Returns the elements that the field does not vouch for."""
    progress.rename("comparing over the reals")
    residues = tester.run(tester.generator(pairs[0].draw.limits).random(FIELD), Field)
    # Residues take other branches than floats, so they may trap where no real input does.
    doubtful = np.ones_like(pairs[0].differs) if any(residues.traps) else residues.differs
    tester.coverage.doubted |= bool(doubtful.any())
    for pair in pairs:
        # Bounds are slow, so only draws whose bits differed get them, and the first if the field left a doubt.
        if pair.draw.kind != "special" and (pair.differs.any() or (pair is pairs[0] and doubtful.any())):
            tester.check_bounds(pair)
    # With only sums, products and quotients, residues that differ prove that the values do.
    if residues.differs.any() and not residues.inconclusive:
        plainest = next((pair for pair in pairs if pair.differs.any()), pairs[0])
        tester.refute(f"the results differ over {GF}", residues, plainest)
    return doubtful


# The words of a verdict


def _grounds(tester: Tester, doubted: bool) -> str:
    if tester.same_bits:
        found = _same_bits(tester)
    elif tester.bounded:
        found = f"inside the error bounds on {_kinds(tester.bounded)} inputs"
    else:
        found = "the same values on finite inputs" * doubted
    if doubted:
        return f"{found}; the finite field cannot tell"
    return found if tester.exact else ", and ".join(filter(None, (f"the same results over {GF}", found)))


def _same_bits(tester: Tester) -> str:
    return f"the same bits on {_kinds(tester.ran)} inputs"


def _kinds(kinds: Sequence[str]) -> str:
    ordinary = [kind for kind in kinds if kind in KINDS + ORDERED_KINDS]
    return _listed(ordinary + ["directed"] * (len(ordinary) < len(kinds)))


def _summary(verdicts: Mapping[str, Verdict]) -> str:
    groups: dict[str, list[str]] = {}
    for shown, verdict in verdicts.items():
        groups.setdefault(verdict.how, []).append(shown)
    return "; ".join(how if sizes == ["()"] else f"at {_listed(sizes)}, {how}" for how, sizes in groups.items())


def _by_name(choices: Iterable[Sizes]) -> dict[str, dict[str, int]]:
    """Each distinct choice of sizes, under its text, such as "(n=5, m=7)"."""
    named = ({var.name: size for var, size in choice.items()} for choice in choices)
    return {f"({', '.join(f'{name}={size}' for name, size in choice.items())})": choice for choice in named}


def _listed(words: Iterable[str]) -> str:
    *others, last = dict.fromkeys(words) or [""]
    return " and ".join(filter(None, (", ".join(others), last)))
