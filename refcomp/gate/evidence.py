"""Runs two funcs on one input after another, and keeps account of what each run has shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from refcomp.gate import inputs
from refcomp.gate.decisions import Coverage
from refcomp.gate.differences import Differences, different_bits, gross, witness_of
from refcomp.gate.inputs import Draw
from refcomp.gate.numbers import Enclosure, SharpEnclosure, separated, tight
from refcomp.gate.sampling import Wanted, extent_of
from refcomp.gate.subjects import Compile, Outcome, Subject, sampled, whole
from refcomp.gate.verdict import Status, Verdict, Witness
from refcomp.interp.vectorized.values import Floats
from refcomp.spec.ir import Func

Pair = Sequence[Outcome]


@dataclass(frozen=True)
class Terms:
    """What a comparison asks for, and what it may spend."""

    exact: bool
    """Whether a difference in bits is a difference."""
    trusts_first: bool
    """Whether the second program was derived from the first by a proved step. It may then do anything where the first
    traps, and gets only a short search for a difference."""
    budget: int
    """A program that makes more stores than this is sampled."""
    refusal: int
    """The most work that even a sample may take, and four times the most elements that the buffers may hold."""
    constants: Mapping[int, np.ndarray] = field(default_factory=dict)
    compile: Compile | None = None
    folded: bool = False
    """Whether one is a lowered graph, whose work on constants was done when it was built, and so was rounded."""


class Settled(Exception):
    """Ends a trial as soon as its verdict is known."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Evidence:
    """What is known about two funcs at one choice of sizes. A run that shows a difference raises `Settled`."""

    def __init__(self, funcs: Sequence[Func], sizes: Mapping[str, int], terms: Terms, coverage: Coverage) -> None:
        self.funcs, self.sizes, self.terms, self.coverage = funcs, sizes, terms, coverage
        self.wholes = [whole(func, tuple(sizes.items())) for func in funcs]
        if terms.constants:
            self.wholes = [Subject(one.slice.program, None, terms.constants) for one in self.wholes]
        self.subjects, self.shapes = self.wholes, self.wholes[0].shapes
        self._last: tuple[Draw, Pair] | None = None
        self.outputs = sorted({at for func in funcs for at, param in enumerate(func.params) if param in func.outputs})
        self.exact = terms.exact or not any(map(inputs.has_floats, funcs))
        self.ladder = list(inputs.limit_ladder(funcs[0], self.wholes[0].slice.program.sizes))
        self.wanted: Wanted | None = None
        self.notes: list[str] = []
        self.gaps: list[str] = []
        """Reasons not to call the funcs equal, short of a witness."""
        self.ran: list[str] = []
        """The kinds of input on which the bits were compared. `bounded` has those on which error bounds were."""
        self.bounded: list[str] = []
        self.same_bits = True
        self.faint: Verdict | None = None
        """A difference that the floats did not show. It stands unless a plainer witness turns up."""
        self._rounded: Differences = {}
        self._finite: Differences = {}
        self._tight: Differences = {}

    @property
    def work(self) -> int:
        """About how long a run of the slower func takes, in stores."""
        return max(subject.work for subject in self.subjects)

    def everything(self) -> Differences:
        """All the elements of all the outputs."""
        return {at: np.ones(self.shapes[at], bool) for at in self.outputs}

    def restrict(self, wanted: Wanted) -> None:
        """From now on, compute and compare just some elements."""
        self.wanted, self.coverage.sampled = wanted, True
        masks = tuple((at, mask.tobytes()) for at, mask in wanted.items())
        self.subjects = [sampled(one, masks) for one in self.wholes]

    def verdict(self, status: Status, how: str, witness: Witness | None = None) -> Verdict:
        """A verdict with the notes so far."""
        exact = status == "tested" and self.same_bits
        notes = [*dict.fromkeys(self.notes), *([] if self.wanted is None else [extent_of(self.wanted)])]
        return Verdict(status, "; ".join([how, *notes]), exact, witness, self.wanted is not None)

    def give_up(self, how: str) -> NoReturn:
        """End the trial as undecided."""
        raise Settled(self.verdict("undecided", how))

    def _different(self, how: str, draw: Draw, differences: Differences, pair: Pair, trap: str = "") -> Verdict:
        results = [[array.real if array.dtype.kind == "c" else array for array in one.arrays] for one in pair]
        witness = witness_of(self.funcs[0], draw.make(), self.sizes, draw.kind, differences, *results)
        return self.verdict("different", how, replace(witness, trap=trap))

    def apart(self, how: str, draw: Draw, differences: Differences, pair: Pair, plain: Draw) -> None:
        """End the trial if the floats of `plain`, which a user can run, show a difference that `pair` has proved."""
        floats = self._last[1] if self._last and self._last[0] is plain else self.pair(Floats, plain)
        visible = self.differences(floats)
        if self.terms.folded and not (visible and self.is_gross(floats)):
            self.gaps += ["they differ by what rounding in the lowered one's folded constants could cause"] * bool(
                visible
            )
            return
        if both := {at: x & visible[at] for at, x in differences.items() if (x & visible.get(at, False)).any()}:
            raise Settled(self._different(how, plain, both, floats))
        how = f"{how}, by less than the floats' own precision"
        if self.faint is None:
            self.faint = self._different(how, draw, differences, pair)

    def pair(self, system: type[Floats], draw: Draw) -> Pair:
        """Both outcomes."""
        return [subject.outcome(system, draw) for subject in self.subjects]

    def _where(self, test: Callable[[np.ndarray, np.ndarray], np.ndarray], pair: Pair, at: int) -> np.ndarray:
        """The elements of an output that were computed and pass a test."""
        left, right = (outcome.arrays[at] for outcome in pair)
        if self.wanted is None:
            return np.asarray(test(left, right))
        found = self.wanted[at].copy()
        found[self.wanted[at]] = test(left[self.wanted[at]], right[self.wanted[at]])
        return found

    def _is_float(self, at: int) -> bool:
        return self.funcs[0].params[at].dtype.is_float

    def differences(self, pair: Pair, bounded: bool = False) -> Differences:
        """Where the bits differ or, for `bounded` floats, the enclosures are apart."""
        tests = {at: separated if bounded and self._is_float(at) else different_bits for at in self.outputs}
        return {at: differs for at, test in tests.items() if (differs := self._where(test, pair, at)).any()}

    def has_results(self, draw: Draw, pair: Pair) -> bool:
        """Whether neither func trapped. An input on which both do shows nothing."""
        first, second = (one.trap for one in pair)
        if first and (second or self.terms.trusts_first):
            return False
        if trap := first or second:
            if trap.kind == "limit":
                self.gaps.append(f"the {'first' if first else 'second'} program may never end: {trap}")
                return False
            who = "the first program" if first else "the second"
            raise Settled(self._different("a trap in only one is a difference", draw, {}, (), f"{who} traps: {trap}"))
        return True

    def on_floats(self, draw: Draw, pair: Pair) -> Differences | None:
        """Enter the outcomes of a draw. Returns where the bits differ, or None if there is nothing to compare."""
        if not self.has_results(draw, pair):
            return None
        self.ran.append(draw.kind)
        self._last = draw, pair
        differences = self.differences(pair)
        if differences and self.exact:
            raise Settled(self._different("the bits differ", draw, differences, pair))
        if differences and draw.kind != "special" and self.coverage.only_ties and self.is_gross(pair):
            raise Settled(self._different("they round alike, and take ties differently", draw, differences, pair))
        self.same_bits &= not differences
        if not self.exact and draw.kind != "special":
            _merge(self._rounded, {at: self._where(np.not_equal, pair, at) & x for at, x in differences.items()})
            if any(self._where(_one_is_lost, pair, at).any() for at in differences):
                self.notes.append("on some finite inputs only one gives an infinity or NaN")
            _merge(self._finite, {at: self._where(lambda x, _: x == x, pair, at) for at in self.outputs})
        return differences

    def bound(self, draw: Draw) -> None:
        """Run a draw with error bounds. Results further apart than those are different."""
        pair = self.pair(Enclosure if draw.key else SharpEnclosure, draw)
        if any(one.trap for one in pair):
            return
        apart = self.differences(pair, bounded=True)
        if any(one.shaky for one in pair):
            if apart and self.coverage.doubted and self.is_gross(pair):
                self.gaps.append(f"the results differ on {draw.kind} inputs, but rounding may have swayed a choice")
            return
        if apart:
            self.apart("further apart than the error bounds allow", draw, apart, pair, draw)
        self.bounded.append(draw.kind)
        if draw.key:  # on aimed draws, zeros and saturated values have tight bounds whatever the programs do
            tests = {at: tight if self._is_float(at) else np.equal for at in self.outputs}
            _merge(self._tight, {at: self._where(test, pair, at) for at, test in tests.items()})

    def is_gross(self, pair: Pair) -> bool:
        """Whether some output differs by more than ordinary rounding would make it."""
        for at in self.outputs:
            left, right = (one.arrays[at][... if self.wanted is None else self.wanted[at]] for one in pair)
            if gross(left.real, right.real) if self._is_float(at) else (left != right).any():
                return True
        return False

    def unsettled(self, doubtful: Differences) -> str | None:
        """An output in which some doubtful element has neither always kept its value, nor had tight error bounds."""
        for at, unsure in doubtful.items():
            kept = self._finite.get(at, False) & ~self._rounded.get(at, np.False_)
            if (unsure & ~kept & ~self._tight.get(at, np.False_)).any():
                return self.funcs[0].params[at].name
        return None


def _one_is_lost(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.isfinite(left) != np.isfinite(right)


def _merge(into: Differences, more: Differences) -> None:
    into.update({at: into.get(at, False) | mask for at, mask in more.items()})


def listed(words: Iterable[str]) -> str:
    """Some words in a sentence, each once."""
    *others, last = dict.fromkeys(words) or [""]
    return " and ".join(filter(None, (", ".join(others), last)))
