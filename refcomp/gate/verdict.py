"""What a comparison found: where the results of two runs differ, the witness that shows it, and the verdict."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from refcomp.gate.inputs import Draw
from refcomp.gate.numbers import separated
from refcomp.gate.slicing import Elements
from refcomp.interp.traps import element
from refcomp.spec.dtypes import as_dtype
from refcomp.spec.ir import Func
from refcomp.support.errors import Trap

Status = Literal["proved", "tested", "different", "undecided"]


@dataclass(frozen=True)
class Witness:
    """Arguments on which two programs differ, and either the first element that differs or the trap.

    `inputs` holds every parameter's contents before the call. `values` holds the element in each program.
    """

    inputs: Mapping[str, np.ndarray] = field(repr=False)
    sizes: Mapping[str, int]
    kind: str
    """How the inputs were drawn."""
    buffer: str = ""
    index: tuple[int, ...] = ()
    values: tuple[np.generic, ...] = ()
    count: int = 0
    """How many of the elements of `buffer` that were compared differ."""
    trap: str = ""

    def __str__(self) -> str:
        given = f"on {self.kind} inputs" + "".join(f", {name}={size}" for name, size in self.sizes.items())
        if self.trap:
            return f"{given}, {self.trap}"
        others = f", and {self.count - 1} more of its elements differ" if self.count > 1 else ""
        return f"{given}, {element(self.buffer, self.index)} is {self.values[0]!s} against {self.values[1]!s}{others}"


@dataclass(frozen=True)
class Verdict:
    """Truthy if two programs were proved or tested equal. It has a `witness` if they are different."""

    status: Status
    how: str
    exact: bool = False
    """Whether the bits agreed on every input."""
    witness: Witness | None = None
    sampled: bool = False
    """Whether the interpreter ran only some iterations."""
    kernel: str = ""
    replayed: str = ""
    """After a checked call: the kernel's name, and the weakest `extent` among the replays of its rules and passes."""

    @property
    def equal(self) -> bool:
        """Whether the status is "proved" or "tested"."""
        return self.status in ("proved", "tested")

    @property
    def extent(self) -> str:
        """The status, with "tested" told apart into "whole" and "sampled"."""
        return ("sampled" if self.sampled else "whole") if self.status == "tested" else self.status

    def __bool__(self) -> bool:
        return self.equal

    def __str__(self) -> str:
        if self.witness:
            return f"different: {self.witness}\n  ({self.how})"
        return f"equal: {self.status}; {self.how}" if self.equal else f"undecided: {self.how}"


@dataclass(frozen=True)
class Outcome:
    """The parameters after a run, or its trap. `inconclusive` is as its number system says."""

    arrays: Sequence[np.ndarray] = ()
    trap: Trap | None = None
    inconclusive: bool = False


class Element(NamedTuple):
    """A parameter's position, a flat index in it, and its share of the mask that the element was the first of."""

    param: int
    place: int
    mask: np.ndarray


class Pair:
    """Two outcomes on one draw, cut down to the `elements` that are compared.

    A set of those elements is one flat mask, with the parameters end to end, so sets combine by `&` and `|`.
    """

    def __init__(self, draw: Draw, outcomes: Sequence[Outcome], elements: Elements) -> None:
        self.draw, self.elements = draw, elements
        self.traps = [one.trap for one in outcomes]
        self.inconclusive = any(one.inconclusive for one in outcomes)
        self.values = {
            at: [one.arrays[at].ravel()[places] for one in outcomes]
            for at, places in elements.items()
            if not any(self.traps)
        }

    def where(self, test: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """The elements whose two values pass a test."""
        return np.concatenate([np.zeros(0, bool), *(test(*both) for both in self.values.values())])

    @cached_property
    def differs(self) -> np.ndarray:
        """The elements whose bits differ or, for values with error bounds, whose intervals are disjoint."""
        return self.where(lambda x, y: separated(x, y) if np.iscomplexobj(x) else different_bits(x, y))

    @property
    def is_gross(self) -> bool:
        """Whether some element differs by more than ordinary rounding would make it."""
        return any(_gross(left.real, right.real) for left, right in self.values.values())

    def first(self, mask: np.ndarray) -> Element:
        """The first element of a set that is not empty."""
        ends = np.cumsum([len(left) for left, _ in self.values.values()])
        at, own = next((at, own) for at, own in zip(self.values, np.split(mask, ends), strict=False) if own.any())
        places = self.elements[at]
        return Element(at, int(own.argmax() if isinstance(places, slice) else places[own.argmax()]), own)

    def witness(self, func: Func, sizes: dict[str, int], fault: np.ndarray | str) -> Witness:
        """The draw's inputs, with the first element of a mask or with the words for a trap."""
        given = self.draw.make()
        witness = Witness(dict(zip((param.name for param in func.params), given, strict=True)), sizes, self.draw.kind)
        if isinstance(fault, str):
            return replace(witness, trap=fault)
        at, place, own = self.first(fault)
        index = tuple(map(int, np.unravel_index(place, given[at].shape)))
        values = tuple(side.real[own.argmax()] for side in self.values[at])
        return replace(witness, buffer=func.params[at].name, index=index, values=values, count=int(own.sum()))


def different_bits(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Where two arrays of one dtype differ. Any NaN equals any NaN."""
    differs = np.asarray(left.view(f"u{left.itemsize}") != right.view(f"u{left.itemsize}"))
    if left.dtype.kind not in "biu" and differs.any():
        with np.errstate(invalid="ignore"):
            differs &= ~(np.isnan(left) & np.isnan(right))
    return differs


@np.errstate(all="ignore")
def furthest_apart(left: np.ndarray, right: np.ndarray) -> list[int]:
    """The flat indices of the largest absolute and relative differences. A NaN counts as the largest."""
    if not len(places := np.flatnonzero(different_bits(left, right))):
        return []
    ours, theirs = (array.ravel()[places].astype(np.float64) for array in (left, right))
    gaps = np.abs(ours - theirs)
    finite = np.where(np.isfinite(gaps), gaps, 0)  # an overflow may be only rounding, and must not hide the rest
    relative = np.nan_to_num(finite / (np.abs(ours) + np.abs(theirs)))
    return list(dict.fromkeys(int(places[each.argmax()]) for each in (gaps, finite, relative)))


def _gross(left: np.ndarray, right: np.ndarray) -> bool:
    if not as_dtype(left.dtype).is_float:
        return bool((left != right).any())
    # A thousandth of the largest value. In a 16-bit float that is a single rounding, so there it is eight ulps.
    share = max(1e-3, 8 * float(ml_dtypes.finfo(left.dtype).eps))
    ours, theirs = left.astype(np.float64), right.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    return bool((np.abs(ours - theirs)[finite] > np.abs(ours[finite]).max(initial=0) * share).any())
