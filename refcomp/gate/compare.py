"""Compares two funcs by running both: on floats, over a finite field, and with error bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from refcomp.gate import inputs
from refcomp.gate.inputs import BORDERLINE, FIELD, Limits
from refcomp.gate.numbers import Enclosure, Field, separated
from refcomp.gate.sampling import Wanted, choose_sample
from refcomp.gate.subjects import STEP_WORK, Arrays, Outcome, Subject, sampled, whole
from refcomp.gate.verdict import Verdict, Witness
from refcomp.interp.values import Floats
from refcomp.spec import progress
from refcomp.spec.errors import Error
from refcomp.spec.ir import Func

GF = "GF(2^31 - 1)"
Differences = dict[int, np.ndarray]


@dataclass(frozen=True)
class Terms:
    """What a comparison asks for, and what it may spend."""

    exact: bool
    """Whether a difference in bits is a difference."""
    trusts_first: bool
    """Whether the second program may do anything where the first traps."""
    budget: int
    """A program that makes more stores than this is sampled."""
    refusal: int
    """The most work that even a sample may take, and four times the most elements that the buffers may hold."""
    constants: Mapping[int, np.ndarray] = field(default_factory=dict)


Pair = Sequence[Outcome]


def different_bits(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Where two arrays of one dtype differ. Any NaN equals any NaN."""
    differs = np.asarray(left.view(f"u{left.itemsize}") != right.view(f"u{left.itemsize}"))
    if left.dtype.kind not in "biu" and differs.any():
        with np.errstate(invalid="ignore"):
            differs &= ~(np.isnan(left) & np.isnan(right))
    return differs


def witness_of(
    func: Func, given: Arrays, sizes: Mapping[str, int], kind: str, found: Differences, *results: Arrays
) -> Witness:
    """The first of some differences between `results`, which came from the arguments `given`."""
    witness = Witness({param.name: array for param, array in zip(func.params, given, strict=True)}, sizes, kind)
    for at, differs in found.items():
        index = tuple(int(place) for place in np.unravel_index(differs.argmax(), differs.shape))
        values = tuple(arrays[at][index] for arrays in results)
        return replace(witness, buffer=func.params[at].name, index=index, values=values, count=int(differs.sum()))
    return witness


def coverage(wanted: Wanted) -> str:
    """How much a sample holds, in words."""
    taken, total = sum(int(mask.sum()) for mask in wanted.values()), sum(mask.size for mask in wanted.values())
    return f"sampled: {taken} of {total} output elements"


class Trial:
    """The comparison of two funcs at one choice of sizes."""

    def __init__(self, funcs: Sequence[Func], sizes: Mapping[str, int], terms: Terms) -> None:
        self.funcs, self.sizes, self.terms = funcs, sizes, terms
        self.subjects = [whole(func, tuple(sizes.items())) for func in funcs]
        self.outputs = sorted({at for func in funcs for at, param in enumerate(func.params) if param in func.outputs})
        self.exact = terms.exact or not any(map(inputs.has_floats, funcs))
        self.wanted: Wanted | None = None
        self.notes: list[str] = []
        self.limits: dict[str, Limits] = {}
        self.borders = () if terms.trusts_first else inputs.borders(funcs)
        self.ladder = list(inputs.limit_ladder(funcs[0], self.subjects[0].slice.program.sizes))

    def decide(self) -> Verdict:
        """Sample if need be, and compare."""
        plans = [subject.slice.program.plan for subject in self.subjects]
        if any(inputs.elements([*x.func.params, *x.homes], x.sizes) > self.terms.refusal // 4 for x in plans):
            return self._verdict(False, "the buffers are too large to interpret")
        if self._work() > self.terms.budget:
            self.wanted = dict(choose_sample(plans[1], self.terms.budget))
            if not self.wanted.keys() >= set(self.outputs):
                self.wanted = {**choose_sample(plans[0], self.terms.budget), **self.wanted}
            self.notes.append(coverage(self.wanted))
        if self.terms.constants:
            self.subjects = [Subject(one.slice.program, self.wanted, self.terms.constants) for one in self.subjects]
        elif self.wanted is not None:
            masks = tuple((at, mask.tobytes()) for at, mask in self.wanted.items())
            self.subjects = [sampled(one, masks) for one in self.subjects]
        if self._work() > self.terms.refusal:
            return self._verdict(False, "even a sample is too much work to interpret")
        kinds = inputs.KINDS + (inputs.ORDERED_KINDS if inputs.picks_by_order(self.funcs[0]) else ())
        kinds += (BORDERLINE,) if self.borders else ()
        if self.wanted is not None:
            kinds = tuple(kind for kind in ("signed", "rising", "special") if kind in kinds)
            kinds = kinds[: max(1, 4 * self.terms.budget // self._work())]
        if not inputs.has_while(self.funcs[0]):
            for subject in self.subjects:
                subject.run_together([kind for kind in kinds if kind != BORDERLINE], self.ladder[0])
        with np.errstate(all="ignore"):
            return self._compare(kinds)

    def _work(self) -> int:
        costs = [subject.slice.program.plan.cost for subject in self.subjects]
        return max(cost.work + cost.steps * STEP_WORK for cost in costs) or 1

    def _verdict(self, equal: bool, how: str, witness: Witness | None = None, exact: bool = False) -> Verdict:
        return Verdict(equal, exact, "; ".join([how, *self.notes]), witness, self.wanted is not None)

    def _pair(self, system: type[Floats], kind: str) -> Pair:
        return [subject.outcome(system, kind, self.limits[kind]) for subject in self.subjects]

    def _witness(self, kind: str, differences: Differences, pair: Pair) -> Witness:
        given = self.subjects[0].inputs(kind, self.limits[kind])
        return witness_of(self.funcs[0], given, self.sizes, kind, differences, *(one.arrays for one in pair))

    def _differences(self, pair: Pair, bounded: bool = False) -> Differences:
        found = {}
        for at in self.outputs:
            test = separated if bounded and self.funcs[0].params[at].dtype.is_float else different_bits
            left, right = (outcome.arrays[at] for outcome in pair)
            if self.wanted is None:
                differs = np.asarray(test(left, right))
            else:
                differs = self.wanted[at].copy()
                differs[self.wanted[at]] = test(left[self.wanted[at]], right[self.wanted[at]])
            if differs.any():
                found[at] = differs
        return found

    def _on_floats(self, kind: str) -> Pair:
        """Both outcomes, on the widest range of integers that the programs accept."""
        for limits in self.ladder:
            self.limits[kind] = tuple(limit or self.borders for limit in limits) if kind == BORDERLINE else limits
            pair = self._pair(Floats, kind)
            if not pair[0].trap or not (pair[1].trap or self.terms.trusts_first):
                break
            if pair[0].trap.kind == "limit":  # too slow to try again for the next kind
                self.ladder = [other for other in self.ladder if other != limits] or [limits]
        return pair

    def _compare(self, kinds: Sequence[str]) -> Verdict:
        ran: dict[str, Pair] = {}
        rounded: dict[str, Differences] = {}
        for kind in progress.counted("comparing on input", kinds):
            pair = self._on_floats(kind)
            if pair[0].trap and (pair[1].trap or self.terms.trusts_first):
                if pair[0].trap.kind == "limit" and not ran:
                    return self._verdict(False, f"the first program may never end: {pair[0].trap}")
                continue
            if pair[0].trap or pair[1].trap:
                return self._trapped(kind, pair)
            ran[kind] = pair
            if differences := self._differences(pair):
                if self.exact:
                    return self._verdict(False, "the bits differ", self._witness(kind, differences, pair))
                rounded[kind] = differences
        if not ran:
            if self.terms.trusts_first:
                return self._verdict(False, f"the first program traps on every input: {pair[0].trap}")
            return self._trapped(kinds[-1], pair)
        if len(ran) < len(kinds):
            self.notes.append(f"the first program traps on {_listed([k for k in kinds if k not in ran])} inputs")
        same = self._verdict(True, f"the same bits on {_listed(list(ran))} inputs", exact=True)
        return same if self.exact else self._over_reals(ran, rounded, same)

    def _trapped(self, kind: str, pair: Pair) -> Verdict:
        trap = f"the first program traps: {pair[0].trap}" if pair[0].trap else f"the second traps: {pair[1].trap}"
        return self._verdict(False, "a trap is a difference", replace(self._witness(kind, {}, pair), trap=trap))

    def _over_reals(self, ran: Mapping[str, Pair], rounded: Mapping[str, Differences], same: Verdict) -> Verdict:
        """Decide by error bounds and in the field. Where hashing may explain a difference there, bounds alone do."""
        self.limits[FIELD] = self.limits[next(iter(ran))]
        progress.rename("comparing over the reals")
        residues = self._pair(Field, FIELD)
        failed = any(one.trap for one in residues)
        differences = {} if failed else self._differences(residues)
        agrees = not failed and not differences
        if not rounded and (not differences or _telling(ran, differences)):
            return replace(same, how=f"the same results over {GF}, and {same.how}") if agrees else same
        bounded, doubtful = [], dict(differences)
        for kind in ran:
            if kind == "special" or (agrees and kind not in rounded):
                continue
            pair = self._pair(Enclosure, kind)
            if any(one.trap or one.shaky for one in pair):
                continue
            if apart := self._differences(pair, bounded=True):
                return self._apart("further apart than the error bounds allow", kind, apart, pair, ran[kind])
            bounded.append(kind)
            for at in doubtful:
                doubtful[at] = doubtful[at] & ~(np.isfinite(pair[0].arrays[at]) & np.isfinite(pair[1].arrays[at]))
        inside = f"inside the error bounds on {_listed(bounded)} inputs"
        if agrees:
            return self._verdict(True, f"the same results over {GF}" + (f", and {inside}" if bounded else ""))
        if bounded and not any(map(np.any, doubtful.values())) and any(one.trap or one.shaky for one in residues):
            return self._verdict(True, f"{inside}; the finite field cannot tell")
        if failed:
            return self._verdict(False, "the bits differ, and neither the finite field nor an error bound applies")
        kind = next(iter(rounded), next(iter(ran)))
        return self._apart(f"the results differ over {GF}", kind, differences, residues, ran[kind])

    def _apart(self, how: str, kind: str, differences: Differences, pair: Pair, floats: Pair) -> Verdict:
        """The witness is on `floats`, which a user can run, if those show it. Otherwise it is `pair` itself."""
        visible = self._differences(floats)
        if both := {at: x & visible[at] for at, x in differences.items() if (x & visible.get(at, False)).any()}:
            return self._verdict(False, how, self._witness(kind, both, floats))
        reals = [Outcome([array.real for array in one.arrays]) for one in pair]
        witness = self._witness(FIELD if GF in how else kind, differences, reals)
        return self._verdict(False, f"{how}, by less than the floats' own precision", witness)


def _telling(ran: Mapping[str, Pair], differences: Differences) -> bool:
    """Whether equal bits at these elements mean something: that they are not all overflows, NaNs or zeros."""
    found = (pair[0].arrays[at][differs] for pair in ran.values() for at, differs in differences.items())
    return any((np.isfinite(values) & (values != 0)).any() for values in found)


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


@progress.doing("comparing")
def compare(first: Func, second: Func, terms: Terms) -> Verdict:
    """The verdict over several choices of the sizes. It is undecided only if every choice is."""
    sizes = {var.name: var for var in (*second.sizes, *first.sizes)}
    verdicts = {}
    more = inputs.turning_sizes((first, second)) if sizes and not terms.trusts_first else ()
    for choice in inputs.size_choices(list(sizes.values()), first.params, more):
        if not all(var.least <= choice[var.name] <= (var.bound or 0) for var in second.sizes):
            raise Error(f"the programs' sizes have different ranges: only the first accepts {_sizes(choice)}")
        trial = Trial((first, second), choice, terms)
        _check_signatures(trial)
        if (verdict := trial.decide()).witness or not sizes:
            return verdict
        if verdict.equal and not any(0 not in trial.subjects[0].shapes[at] for at in trial.outputs):
            verdict = Verdict(False, False, "the outputs are empty")
        verdicts[_sizes(choice)] = verdict
    groups: dict[str, list[str]] = {}
    for choice_text, verdict in verdicts.items():
        groups.setdefault(verdict.how, []).append(choice_text)
    decided = [verdict for verdict in verdicts.values() if verdict.equal]
    how = "; ".join(f"at {_listed(choices)}, {how}" for how, choices in groups.items())
    exact = bool(decided) and all(verdict.exact for verdict in decided)
    return Verdict(bool(decided), exact, how, None, any(verdict.sampled for verdict in decided))


def _sizes(choice: Mapping[str, int]) -> str:
    return "(" + ", ".join(f"{name}={size}" for name, size in choice.items()) + ")"


def _check_signatures(trial: Trial) -> None:
    first, second = trial.subjects
    if len(first.shapes) != len(second.shapes):
        raise Error(f"the programs are not alike: they take {len(first.shapes)} and {len(second.shapes)} parameters")
    for at, param in enumerate(first.func.params):
        left, right = (f"{one.func.params[at].dtype} of shape {one.shapes[at]}" for one in trial.subjects)
        if left != right:
            raise Error(f"the programs are not alike: {param.name} is {left} in the first, and {right} in the second")
