"""Compares two funcs by running both: on floats, over a finite field, and with error bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod

import numpy as np

from refcomp.gate import inputs
from refcomp.gate.inputs import BORDERLINE, FIELD, Limits
from refcomp.gate.numbers import Enclosure, Field, separated
from refcomp.gate.sampling import Slice, Wanted, choose_sample
from refcomp.gate.verdict import Verdict, Witness
from refcomp.interp.program import IEEE, Program
from refcomp.spec.dtypes import DType
from refcomp.spec.errors import Error, Trap
from refcomp.spec.ir import Func

STEP_WORK = 1000
"""One step of a loop that cannot run as lanes takes about as long as this many stores in lanes."""
TRIP_LIMIT = 1 << 16
REMEMBERED_ELEMENTS = 1 << 18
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


@dataclass(frozen=True)
class Outcome:
    """The parameters after a run, or its trap. It is `shaky` if the field hashed something or a bound is void."""

    arrays: Sequence[np.ndarray]
    trap: Trap | None = None
    shaky: bool = False


class Subject:
    """A func at fixed sizes, or a slice of it, with the outcomes of its runs."""

    def __init__(self, program: Program, wanted: Wanted | None, constants: Mapping[int, np.ndarray]) -> None:
        self.slice, self.constants = Slice(program, wanted), constants
        self.func, self.shapes = program.func, [program.plan.shape(param) for param in program.func.params]
        self.outcomes: dict[tuple[str, str, Limits], Outcome] = {}

    def inputs(self, kind: str, limits: Limits) -> list[np.ndarray]:
        """The contents of the parameters before a run."""
        return [
            self.constants[at] if at in self.constants else inputs.draw(shape, param.dtype, kind, limit, at)
            for at, (param, shape, limit) in enumerate(zip(self.func.params, self.shapes, limits, strict=True))
        ]

    def run_together(self, kinds: Sequence[str], limits: Limits) -> None:
        """Find the outcomes on floats in one run, if the func is so small that this is quicker and nothing traps."""
        cost = self.slice.program.plan.cost
        kinds = [kind for kind in kinds if ("ieee", kind, limits) not in self.outcomes]
        if len(kinds) > 1 and cost.work < cost.steps * STEP_WORK and sum(map(prod, self.shapes)) < REMEMBERED_ELEMENTS:
            stacked = [np.array(each) for each in zip(*(self.inputs(kind, limits) for kind in kinds), strict=True)]
            with suppress(Trap):
                results = self.slice.run(stacked, IEEE, TRIP_LIMIT, len(kinds))
                for at, kind in enumerate(kinds):
                    self.outcomes["ieee", kind, limits] = Outcome([array[at, ...] for array in results])

    def outcome(self, system: str, kind: str, limits: Limits) -> Outcome:
        """The result with floats that are "ieee", "field", "bounded" or "wide"."""
        if (key := (system, kind, limits)) not in self.outcomes:
            arrays = self.inputs(kind, limits)
            floats = IEEE if system == "ieee" else Field() if system == "field" else Enclosure(system == "wide")
            if isinstance(floats, Field | Enclosure):
                for at, param in enumerate(self.func.params):
                    if param.dtype.is_float and (kind != FIELD or at in self.constants):
                        arrays[at] = floats.lift(arrays[at])
            try:
                arrays = self.slice.run(arrays, floats, TRIP_LIMIT)
                outcome = Outcome(arrays, None, getattr(floats, "opaque", False) or getattr(floats, "unsure", False))
            except Trap as trap:
                outcome = Outcome((), trap.with_traceback(None))
            if sum(array.size for array in arrays) > REMEMBERED_ELEMENTS:
                return outcome
            self.outcomes[key] = outcome
        return self.outcomes[key]


@lru_cache(maxsize=16)
def _whole(func: Func, sizes: tuple[tuple[str, int], ...]) -> Subject:
    """One step's `after` is the next one's `before`, so its outcomes are kept."""
    return Subject(Program(func, dict(sizes)), None, {})


def different_bits(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Where two arrays of one dtype differ. Any NaN equals any NaN."""
    differs = np.asarray(left.view(f"u{left.itemsize}") != right.view(f"u{left.itemsize}"))
    if left.dtype.kind not in "biu" and differs.any():
        with np.errstate(invalid="ignore"):
            differs &= ~(np.isnan(left) & np.isnan(right))
    return differs


def witness_of(
    func: Func,
    given: Sequence[np.ndarray],
    sizes: Mapping[str, int],
    kind: str,
    differences: Differences,
    *results: Sequence[np.ndarray],
) -> Witness:
    """The first of some differences between `results`, which came from the arguments `given`."""
    witness = Witness({param.name: array for param, array in zip(func.params, given, strict=True)}, sizes, kind)
    for at, differs in differences.items():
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
        self.subjects = [_whole(func, tuple(sizes.items())) for func in funcs]
        self.outputs = sorted({at for func in funcs for at, param in enumerate(func.params) if param in func.outputs})
        self.wanted: Wanted | None = None
        self.notes: list[str] = []
        self.limits: dict[str, Limits] = {}
        self.borders = () if terms.trusts_first else inputs.borders(funcs)
        self.ladder = list(inputs.limit_ladder(funcs[0], self.subjects[0].slice.program.sizes))

    def decide(self) -> Verdict:
        """Sample if need be, and compare."""
        plans = [subject.slice.program.plan for subject in self.subjects]
        buffers = [(*plan.func.params, *plan.homes) for plan in plans]
        if (
            max(inputs.elements(some, dict(plan.sizes)) for some, plan in zip(buffers, plans, strict=True))
            > self.terms.refusal // 4
        ):
            return self._verdict(False, "the buffers are too large to interpret")
        if self._work() > self.terms.budget:
            self.wanted = dict(choose_sample(plans[1], self.terms.budget))
            if not self.wanted.keys() >= set(self.outputs):
                self.wanted = {**choose_sample(plans[0], self.terms.budget), **self.wanted}
            self.notes.append(coverage(self.wanted))
        if self.wanted is not None or self.terms.constants:
            self.subjects = [Subject(one.slice.program, self.wanted, self.terms.constants) for one in self.subjects]
        if self._work() > self.terms.refusal:
            return self._verdict(False, "even a sample is too much work to interpret")
        kinds = inputs.KINDS + (inputs.ORDERED_KINDS if inputs.picks_by_order(self.funcs[0]) else ())
        kinds += (BORDERLINE,) if self.borders else ()
        if self.wanted is not None:
            kinds = tuple(kind for kind in ("signed", "rising", "special") if kind in kinds)
            kinds = kinds[: max(1, 4 * self.terms.budget // self._work())]
        for subject in self.subjects:
            subject.run_together([kind for kind in kinds if kind != BORDERLINE], self.ladder[0])
        with np.errstate(all="ignore"):
            return self._compare(kinds)

    def _work(self) -> int:
        costs = [subject.slice.program.plan.cost for subject in self.subjects]
        return max(cost.work + cost.steps * STEP_WORK for cost in costs) or 1

    def _verdict(self, equal: bool, how: str, witness: Witness | None = None, exact: bool = False) -> Verdict:
        return Verdict(equal, exact, "; ".join([how, *self.notes]), witness, self.wanted is not None)

    def _pair(self, system: str, kind: str) -> list[Outcome]:
        return [subject.outcome(system, kind, self.limits[kind]) for subject in self.subjects]

    def _witness(self, kind: str, differences: Differences, pair: Sequence[Outcome]) -> Witness:
        given = self.subjects[0].inputs(kind, self.limits[kind])
        return witness_of(self.funcs[0], given, self.sizes, kind, differences, *(one.arrays for one in pair))

    def _differences(self, pair: Sequence[Outcome], bounded: bool = False) -> Differences:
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

    def _on_floats(self, kind: str) -> list[Outcome]:
        """Both outcomes, on the widest range of integers that the programs accept."""
        for limits in self.ladder:
            self.limits[kind] = tuple(limit or self.borders for limit in limits) if kind == BORDERLINE else limits
            pair = self._pair("ieee", kind)
            if not pair[0].trap or not (pair[1].trap or self.terms.trusts_first):
                break
        return pair

    def _compare(self, kinds: Sequence[str]) -> Verdict:
        ran: dict[str, list[Outcome]] = {}
        rounded: dict[str, Differences] = {}
        for kind in kinds:
            pair = self._on_floats(kind)
            if pair[0].trap and (pair[1].trap or self.terms.trusts_first):
                continue
            if pair[0].trap or pair[1].trap:
                return self._trapped(kind, pair)
            ran[kind] = pair
            if differences := self._differences(pair):
                if self.terms.exact or not self._has_floats():
                    return self._verdict(False, "the bits differ", self._witness(kind, differences, pair))
                rounded[kind] = differences
                if kind != "special" and (verdict := self._beyond_bound("bounded", kind, pair)) is not None:
                    return verdict
        if not ran:
            if self.terms.trusts_first or (pair[0].trap and pair[0].trap.kind == "limit"):
                return self._verdict(False, f"the first program traps on every input: {pair[0].trap}")
            return self._trapped(kinds[-1], pair)
        if len(ran) < len(kinds):
            self.notes.append(f"the first program traps on {_listed([k for k in kinds if k not in ran])} inputs")
        same = self._verdict(True, f"the same bits on {_listed(list(ran))} inputs", exact=True)
        return same if self.terms.exact or not self._has_floats() else self._over_reals(ran, rounded, same)

    def _has_floats(self) -> bool:
        return any(map(inputs.has_floats, self.funcs))

    def _trapped(self, kind: str, pair: Sequence[Outcome]) -> Verdict:
        trap = f"the first program traps: {pair[0].trap}" if pair[0].trap else f"the second traps: {pair[1].trap}"
        return self._verdict(False, "a trap is a difference", replace(self._witness(kind, {}, pair), trap=trap))

    def _beyond_bound(self, system: str, kind: str, floats: Sequence[Outcome]) -> Verdict | None:
        """A verdict if the results are further apart than rounding explains."""
        pair = self._pair(system, kind)
        if any(one.trap or one.shaky for one in pair):
            if system == "bounded":
                self.notes.append(f"no bound holds on {kind} inputs, where rounding may sway a choice or overflow")
        elif differences := self._differences(pair, True):
            shown = [Outcome([array.real for array in one.arrays]) for one in pair] if system == "wide" else floats
            how = "further apart than the error bounds allow" + ", with all floats as float64" * (system == "wide")
            return self._verdict(False, how, self._witness(kind, differences, shown))
        return None

    def _over_reals(
        self, ran: Mapping[str, list[Outcome]], rounded: Mapping[str, Differences], same: Verdict
    ) -> Verdict:
        """Decide in the field. Where hashing may be to blame for a difference there, tight bounds decide instead."""
        ordinary = [kind for kind in ran if kind != "special"]
        self.limits[FIELD] = self.limits[next(iter(ran))]
        pair = self._pair("field", FIELD)
        failed = any(one.trap for one in pair)
        differences = {} if failed else self._differences(pair)
        if not failed and not differences:
            if not rounded:
                return replace(same, how=f"equal over GF(2^31 - 1), and {same.how}")
            return self._verdict(
                True, f"equal over GF(2^31 - 1), and inside the error bounds on {_listed(ordinary)} inputs"
            )
        if not rounded and (failed or _telling(ran, differences)):
            return same
        bounded = {at: np.zeros_like(differs) for at, differs in differences.items()}
        trusted = False
        for kind in ordinary:
            if (verdict := self._beyond_bound("wide", kind, ran[kind])) is not None:
                return verdict
            wide = self._pair("wide", kind)
            if not any(one.trap or one.shaky for one in wide):
                trusted = True
                for at in bounded:
                    bounded[at] |= np.isfinite(wide[0].arrays[at]) & np.isfinite(wide[1].arrays[at])
        covered = trusted and all((bounded[at] | ~differs).all() for at, differs in differences.items())
        if covered and (failed or any(one.shaky for one in pair)):
            how = f"inside the error bounds, with all floats as float64, on {_listed(ordinary)} inputs"
            return self._verdict(True, f"{how}; the finite field cannot tell")
        if failed:
            return self._verdict(False, "the bits differ, and neither the finite field nor an error bound applies")
        for kind, found in rounded.items():  # a witness on floats is one that the user can run
            if both := {at: x & found[at] for at, x in differences.items() if (x & found.get(at, False)).any()}:
                return self._verdict(False, "the residues modulo 2^31 - 1 differ", self._witness(kind, both, ran[kind]))
        return self._verdict(False, "the residues modulo 2^31 - 1 differ", self._witness(FIELD, differences, pair))


def _telling(ran: Mapping[str, list[Outcome]], differences: Differences) -> bool:
    """Whether equal bits at these elements mean something: that they are not all overflows, NaNs or zeros."""
    found = (pair[0].arrays[at][differs] for pair in ran.values() for at, differs in differences.items())
    return any((np.isfinite(values) & (values != 0)).any() for values in found)


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def compare(first: Func, second: Func, terms: Terms) -> Verdict:
    """The verdict over several choices of the sizes. It is undecided only if every choice is."""
    sizes = {var.name: var for var in (*second.sizes, *first.sizes)}
    verdicts = {}
    for choice in inputs.size_choices(list(sizes.values()), first.params):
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
    first = trial.subjects[0]
    types: list[list[tuple[tuple[int, ...], DType]]] = [
        [(shape, param.dtype) for shape, param in zip(one.shapes, one.func.params, strict=True)]
        for one in trial.subjects
    ]
    if len(types[0]) != len(types[1]):
        raise Error(f"the programs cannot be compared: they take {len(types[0])} and {len(types[1])} parameters")
    for param, left, right in zip(first.func.params, *types, strict=True):
        if left != right:
            raise Error(
                f"the programs cannot be compared: {param.name} is {left[1]} of shape {left[0]} in the first,"
                f" and {right[1]} of shape {right[0]} in the second"
            )
