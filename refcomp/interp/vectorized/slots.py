"""How compiled code finds things in a machine's slots: indices, buffers, and the loops around a statement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refcomp.interp.traps import located
from refcomp.interp.vectorized.values import Value
from refcomp.spec.affine import wrap
from refcomp.spec.expr import Buffer
from refcomp.spec.ir import For, Stmt

Terms = tuple[tuple[int, int], ...]


class Affine(NamedTuple):
    """An index: `offset` plus some slots, each times a factor."""

    terms: Terms = ()
    offset: int = 0

    def plus(self, other: Affine, factor: int = 1) -> Affine:
        """`self + other * factor`."""
        terms = dict(self.terms)
        for slot, own in other.terms:
            terms[slot] = wrap(terms.get(slot, 0) + own * factor)
        return Affine(tuple(term for term in terms.items() if term[1]), wrap(self.offset + other.offset * factor))

    def split(self, slots: Sequence[Value]) -> tuple[Value, Terms]:
        """The sum of the terms that vary across lanes, and the other terms."""
        varying: Value = 0
        for slot, factor in self.terms:
            if type(slots[slot]) is np.ndarray:
                term = slots[slot] if factor == 1 else slots[slot] * factor
                varying = term if type(varying) is int else varying + term
        return varying, tuple(term for term in self.terms if type(slots[term[0]]) is not np.ndarray)


class Storage(NamedTuple):
    """How a buffer is held: the slots of its memory and of each lane's copy number, and the box that is kept."""

    memory: int
    copy: int
    shape: tuple[int, ...]
    extents: tuple[int, ...]
    stride: int
    """How far apart the copies lie."""
    origins: tuple[Affine, ...] = ()


class Place(NamedTuple):
    """A statement, its block, and the slots of the loops and buffers around it."""

    buffers: dict[Buffer, Storage]
    stmt: Stmt | None = None
    block: str | None = None
    loops: tuple[tuple[For, int], ...] = ()

    def __str__(self) -> str:
        return located(self.block, self.stmt)
