"""Tells an observer, such as a debugger, about each step of a program that runs one iteration at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from refcomp.interp.machine import Machine, Place
from refcomp.interp.memory import copy_size
from refcomp.interp.values import Lane, Value, pick
from refcomp.spec.errors import Error
from refcomp.spec.expr import Buffer
from refcomp.spec.ir import Stmt


@dataclass(frozen=True)
class Event:
    """The entry to a block, a load, or a store that has just happened: `kind` is "block", "load" or "store".

    The loops of an instruction's body have a dot before their names.
    While the observer runs, `contents(name)` copies a buffer as this thread sees it, with unwritten elements masked.
    """

    kind: str
    stmt: Stmt | None
    block: str | None
    loops: dict[str, int]
    contents: Callable[[str], np.ma.MaskedArray]
    buffer: Buffer | None = None
    indices: tuple[int, ...] = ()
    value: Any = None


class Listener(ABC):
    """An observer that takes all lanes of a load or store at once, so that the program keeps its speed."""

    @abstractmethod
    def start(self) -> None:
        """Forget everything: the program starts, or starts again."""

    @abstractmethod
    def hear(self, machine: Machine, place: Place, stores: bool, access: tuple[Buffer, Sequence[Value], Value]) -> None:
        """An access, as its buffer, indices and value."""


Observer = Callable[[Event], None] | Listener


def report(
    machine: Machine, kind: str, place: Place, buffer: Buffer | None, indices: Sequence[Value], value: Value
) -> None:
    """Call the observer once for each active thread."""
    assert machine.observer is not None
    if isinstance(machine.observer, Listener):
        assert buffer is not None
        return machine.observer.hear(machine, place, kind == "store", (buffer, indices, value))
    loops = {loop.var.name: machine.slots[slot] for loop, slot in place.loops}
    mask = True if machine.mask is None else machine.mask
    shape = np.broadcast_shapes(*map(np.shape, (*loops.values(), *indices, mask)))
    for lane in (backwards[::-1] for backwards in np.ndindex(shape[::-1])):
        if pick(mask, lane):
            at = {name: pick(count, lane) for name, count in loops.items()}
            access = buffer, tuple(pick(index, lane) for index in indices), pick(value, lane)
            machine.observer(
                Event(kind, place.stmt, place.block, at, partial(_contents, machine, place, lane), *access)
            )


def _contents(machine: Machine, place: Place, lane: Lane, name: str) -> np.ma.MaskedArray:
    for buffer, storage in place.buffers.items():
        if buffer.name == name:
            memory = machine.slots[storage.memory]
            start = pick(machine.slots[storage.copy], lane) * copy_size(memory.extents)
            part = slice(start, start + prod(memory.extents))
            hidden = False if memory.written is None else ~memory.written[part]
            return np.ma.masked_array(memory.data[part], hidden, copy=True).reshape(memory.extents)
    raise Error(f"there is no buffer {name} here; there are {', '.join(buffer.name for buffer in place.buffers)}")
