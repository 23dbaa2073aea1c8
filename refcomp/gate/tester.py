"""Differential testing: runs two funcs on one input after another, and keeps the verdict so far.

This is the test oracle. `compare` and `search` choose the inputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from refcomp.gate.coverage import Coverage
from refcomp.gate.inputs import KINDS, ORDERED_KINDS, Draw, Generator, Limits, has_floats, limit_ladder, picks_by_order
from refcomp.gate.numbers import Enclosure, SharpEnclosure, tight
from refcomp.gate.slicing import Sample
from refcomp.gate.subjects import Compile, Subject, sliced, whole
from refcomp.gate.verdict import Pair, Status, Verdict, Witness
from refcomp.interp.vectorized.memory import Floats
from refcomp.support.errors import Trap


@dataclass(frozen=True)
class Policy:
    """What a comparison asks for, and what it may spend."""

    exact: bool
    """Whether a difference in bits is a difference."""
    trusts_first: bool
    """Whether the second program was derived from the first by a proved step. It may then do anything where the first
    traps, and gets only a short search for a difference."""
    budget: int
    """A program that makes more stores than this is sampled."""
    ceiling: int
    """The most work that even a sample may take, and four times the most elements that the buffers may hold."""
    constants: Mapping[int, np.ndarray] = field(default_factory=dict)
    compile: Compile | None = None
    folded: bool = False
    """Whether one is a lowered graph, whose work on constants was done when it was built, and so was rounded."""


class Decided(Exception):
    """Ends a test as soon as its verdict is known."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Tester:
    """The test of two funcs at one choice of sizes. A run that shows a difference raises `Decided`."""

    def __init__(self, coverage: Coverage, sizes: dict[str, int], policy: Policy) -> None:
        self.coverage, self.funcs, self.sizes, self.policy = coverage, coverage.funcs, sizes, policy
        shared = [whole(func, *sizes.items()) for func in self.funcs]
        # The outcomes that a shared subject keeps do not say which constants they had.
        self.wholes = self.subjects = [Subject(one.program) for one in shared] if policy.constants else shared
        outputs = {at for func in self.funcs for at, param in enumerate(func.params) if param in func.outputs}
        self.outputs = dict.fromkeys(sorted(outputs), slice(None))
        self.exact = policy.exact or not any(map(has_floats, self.funcs))
        self.kinds = KINDS + ORDERED_KINDS * any(map(picks_by_order, self.funcs))
        self.ladder = list(limit_ladder(self.funcs[0], shared[0].program.sizes))
        self.remarks: list[str] = []
        self.gaps: list[str] = []
        """Reasons not to call the funcs equal, short of a witness."""
        self.ran: list[str] = []
        """The kinds of input on which the bits were compared. `bounded` has those on which error bounds were."""
        self.bounded: list[str] = []
        self.trapped: dict[str, Trap] = {}
        self.same_bits = True
        self.vacuous = False
        """Whether no call is valid at these sizes, or none has a result."""
        self.subtle: Verdict | None = None
        """A difference that is too small for the floats to show. It stands unless a plainer witness turns up."""
        # The elements that have ever had a value that is no NaN, two unequal values, and tight error bounds.
        self._defined = self._unequal = self._tight = np.array(False)

    @property
    def work(self) -> int:
        """About how long a run of the slower func takes, in stores."""
        return max(subject.work for subject in self.subjects)

    def generator(self, limits: Limits | None = None) -> Generator:
        """The source of inputs. By default its integers have the widest range that is still worth trying."""
        return Generator(self.funcs[0], self.wholes[0].shapes, self.policy.constants, limits or self.ladder[0])

    def restrict(self, sample: Sample) -> None:
        """From now on, compute and compare just some elements."""
        self.coverage.sampled = True
        self.subjects = [sliced(one, *((at, sample[at].tobytes()) for at in self.outputs)) for one in self.wholes]
        self._defined = self._unequal = self._tight = np.array(False)

    # Running

    def run(self, draw: Draw, system: type[Floats] = Floats, subjects: Sequence[Subject] = ()) -> Pair:
        """Both funcs' results on a draw."""
        subjects = subjects or self.subjects
        return Pair(draw, [one.outcome(draw, system) for one in subjects], subjects[0].sample or self.outputs)

    def run_ordinary(self, kind: str, subjects: Sequence[Subject] = ()) -> Pair:
        """Their results on one kind of input, with the widest range of integers that they accept."""
        for limits in self.ladder:
            if not (trap := self._rejection(pair := self.run(self.generator(limits).random(kind), Floats, subjects))):
                break
            if trap.kind == "limit":  # too slow to try again for the next kind
                self.ladder = [other for other in self.ladder if other != limits] or [limits]
        return pair

    def _rejection(self, pair: Pair) -> Trap | None:
        """The trap that makes an input invalid, so that it shows nothing."""
        return pair.traps[0] if pair.traps[1] or self.policy.trusts_first else None

    # Judging

    def has_results(self, pair: Pair) -> bool:
        """Whether neither func trapped. A trap in only one is a difference, unless that one may just be slow."""
        first, second = pair.traps
        if (trap := first or second) and not self._rejection(pair):
            if trap.kind != "limit":
                who = "the first program" if first else "the second"
                raise Decided(self._different("a trap in only one is a difference", pair, f"{who} traps: {trap}"))
            self.gaps.append(never_ends(pair))
        return not trap

    def check_bits(self, pair: Pair) -> bool:
        """Judge a run on real floats. Returns whether there were results to compare."""
        if not self.has_results(pair):
            return False
        self.ran.append(pair.draw.kind)
        finite_inputs = pair.draw.kind != "special"
        if pair.differs.any():
            if self.exact:
                raise Decided(self._different("the bits differ", pair, pair.differs))
            if finite_inputs and self.coverage.only_ties and pair.is_gross:
                raise Decided(self._different("they round alike, and take ties differently", pair, pair.differs))
            self.same_bits = False
            if finite_inputs:
                self._unequal = self._unequal | pair.differs & pair.where(np.not_equal)  # -0.0 is 0.0 over the reals
                if pair.where(lambda x, y: np.isfinite(x) != np.isfinite(y)).any():
                    self.remarks.append("on some finite inputs only one gives an infinity or NaN")
        if finite_inputs and not self.exact:
            self._defined = self._defined | pair.where(lambda x, _: x == x)
        return True

    def check_bounds(self, floats: Pair) -> None:
        """Run the draw of `floats` again with error bounds. Results further apart than those are different."""
        draw = floats.draw
        pair = self.run(draw, Enclosure if draw.ordinary else SharpEnclosure)  # directed draws are full of exact ties
        if any(pair.traps):
            return
        if pair.inconclusive:
            if self.coverage.doubted and pair.differs.any() and pair.is_gross:
                self.gaps.append(f"the results differ on {draw.kind} inputs, but rounding may have swayed a choice")
            return
        if pair.differs.any():
            self.refute("further apart than the error bounds allow", pair, floats)
        self.bounded.append(draw.kind)
        if draw.ordinary:  # on directed draws, zeros and saturated values have tight bounds whatever the programs do
            self._tight = self._tight | pair.where(lambda x, y: tight(x, y) if np.iscomplexobj(x) else x == y)

    def refute(self, how: str, proof: Pair, floats: Pair) -> None:
        """`proof` shows a difference over the reals. The witness comes from `floats` if it can: a user can run that."""
        if self.policy.folded and not (floats.differs.any() and floats.is_gross):
            if floats.differs.any():
                self.gaps.append("they differ by what rounding in the lowered one's folded constants could cause")
        elif not any(floats.traps) and (both := proof.differs & floats.differs).any():
            raise Decided(self._different(how, floats, both))
        elif self.subtle is None:
            self.subtle = self._different(f"{how}, by less than the floats' own precision", proof, proof.differs)

    def unsettled(self, doubtful: np.ndarray) -> np.ndarray:
        """Those of some elements that have neither always kept their values, nor had tight error bounds."""
        return doubtful & ~(self._defined & ~self._unequal) & ~self._tight

    # The verdict

    def verdict(self, status: Status, how: str, witness: Witness | None = None) -> Verdict:
        """A verdict with the remarks so far."""
        sampled = self.subjects[0].extent
        how = "; ".join([how, *dict.fromkeys(self.remarks), *sampled])
        return Verdict(status, how, status == "tested" and self.same_bits, witness, bool(sampled))

    def give_up(self, how: str) -> NoReturn:
        """End the test as undecided."""
        raise Decided(self.verdict("undecided", how))

    def _different(self, how: str, pair: Pair, fault: np.ndarray | str) -> Verdict:
        return self.verdict("different", how, pair.witness(self.funcs[0], self.sizes, fault))


def never_ends(pair: Pair) -> str:
    """The words for a run that reached the limit on a `while` loop's trips."""
    return f"the {'first' if pair.traps[0] else 'second'} program may never end: {pair.traps[0] or pair.traps[1]}"
