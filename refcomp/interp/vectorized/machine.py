"""The state of a running program: its variables, its lanes, and the ledgers that check them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from refcomp.interp.gpu.clocks import Issued
from refcomp.interp.vectorized.memory import Memory, Site, Storage
from refcomp.interp.vectorized.plan import Plan, Retry
from refcomp.interp.vectorized.races import Ledger, Level, find_conflict
from refcomp.interp.vectorized.values import Floats, Lane, Mask, Value, first_lane, pick
from refcomp.spec.arithmetic import apply, settled
from refcomp.spec.dtypes import DType
from refcomp.spec.errors import Trap
from refcomp.spec.expr import Buffer
from refcomp.spec.ir import For, Stmt

MEMO_ELEMENTS = 1 << 22
MAX_CUTS = 4
_ON_SCALARS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "xor")},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max},
}
_BY_POSITIVE = {"floordiv": operator.floordiv, "floormod": operator.mod}


class Place(NamedTuple):
    """A statement, its block, and the slots of the loops and buffers around it."""

    buffers: dict[Buffer, Storage]
    stmt: Stmt | None = None
    block: str | None = None
    loops: tuple[tuple[For, int], ...] = ()

    def __str__(self) -> str:
        if self.block is not None:
            return f"in block {self.block}"
        line = str(self.stmt).splitlines()[0]
        return f"in `{line if len(line) < 100 else line[:96] + ' ...'}`"


class Machine:
    """One run. `slots` holds the values of variables and the memories of buffers."""

    def __init__(self, plan: Plan, slots: list[Any], floats: Floats, trip_limit: int | None) -> None:
        self.plan, self.slots, self.floats, self.trip_limit = plan, slots, floats, trip_limit
        self.mask: Mask = None
        self.level = self.trials = Level(None, "", (), slots[0], 1, np.size(slots[0]))
        self.ledgers: list[Ledger] = []
        """One for each level of `level.chain`."""
        self.memo: dict[Hashable, Any] = {}
        """Index arithmetic already done. Keys name arrays by `id`, so an entry keeps its operands alive."""
        self._memo_size = 0
        self.block_mask: Mask = None
        self.committed: dict[str, Value] = {}
        """How many groups each thread has closed, by queue."""
        self.team: Any = None
        """The warps that this machine runs, where those of a block run apart."""
        self.flights: list[Any] = []
        self.issuing: list[Issued] | None = None
        """The accesses of the asynchronous instruction that is being issued."""

    def remember(self, key: Hashable, result: Any, operands: Any = None, size: int = 0) -> Any:
        """Put `result` in the memo, which is emptied when it grows large."""
        self._memo_size += size + 128
        if self._memo_size > MEMO_ELEMENTS:
            self.memo.clear()
            self._memo_size = 0
        self.memo[key] = result, operands
        return result

    def index_op(self, name: str, dtype: DType, args: Sequence[Value]) -> Value:
        """An operation on indices and bools. Equal operands give the very same array, which later steps recognise."""
        if np.ndarray not in map(type, args):
            if name in _ON_SCALARS:
                return _ON_SCALARS[name](*args)
            if name in _BY_POSITIVE and args[1] > 0:
                return _BY_POSITIVE[name](*args)
            return settled(apply(name, [np.asarray(arg) for arg in args], dtype))
        key = (name, *[id(arg) if type(arg) is np.ndarray else (arg,) for arg in args])
        if found := self.memo.get(key):
            return found[0]
        result = apply(name, [np.asarray(arg) for arg in args], dtype)
        return self.remember(key, result, args, result.size)

    def narrow(self, condition: Value, holds: bool = True) -> bool:
        """Keep active only the lanes in which `condition` is `holds`. If there are none, change nothing and say so."""
        if type(condition) is not np.ndarray:
            return bool(condition) == holds
        mask = self.mask
        key = ("narrow", id(condition), id(mask), holds)
        if found := self.memo.get(key):
            kept = found[0]
        else:
            kept = condition if holds else ~condition
            kept = kept if mask is None else kept & mask
            count = np.count_nonzero(kept)
            if count == (kept.size if mask is None else np.count_nonzero(mask) * (kept.size // mask.size)):
                kept = mask
            elif not count:
                kept = False
            self.remember(key, kept, (condition, mask), np.size(kept))
        if kept is False:
            return False
        self.mask = kept
        return True

    def anywhere(self, found: Value) -> bool:
        """Whether `found` holds in some active lane."""
        return Site(0, self.mask).anywhere(found)

    def log(self, memory: Memory, entry: tuple[Site, int, bool], level: Level, place: Place, reduces: bool) -> None:
        """Enter an access in the ledger of each loop whose lanes share `memory`."""
        buffer, depth = memory.buffer, memory.depth
        for ledger, who in zip(self.ledgers[depth:], level.chain[depth:], strict=False):
            if buffer in ledger.watched:
                if reduces and ledger.everyone and buffer in ledger.reduced:
                    ledger.terms.setdefault(memory, {})[(*entry, who)] = place
                    who = ledger.everyone
                if (entries := ledger.entries.get(memory)) is None:
                    entries = ledger.entries[memory] = {}
                entries[(*entry, who)] = place

    def verify(self, ledger: Ledger) -> None:
        """Trap on a race among the ledger's accesses, or start again if the lanes were only a guess."""
        for memory, entries in ledger.entries.items():
            if ledger.checked.get(memory) == len(entries):
                continue
            start = next(iter(entries))[1]
            key = (memory.depth, *[(site, offset - start, writes, who) for site, offset, writes, who in entries])
            if key in self.memo:
                continue
            if (conflict := find_conflict(memory, entries)) is None:
                self.remember(key, None, None, 16 * len(entries))
                continue
            if memory in ledger.terms and not (conflict := find_conflict(memory, entries, ledger.contested(memory))):
                continue
            (level, clash, lane, place), feedback = conflict, self.plan.feedback
            if not level.loops[0].concurrent or self.plan.stops:
                feedback.serial.add(level.key)
                raise Retry
            if ledger.apart and level.threads and memory.buffer.scope == "global":
                feedback.exchanged.add(memory.buffer)
                raise Retry
            reduction = level.key, memory.buffer
            if memory.buffer in self.plan.reducible[level.key] and reduction not in self.plan.reductions:
                feedback.reductions.add(reduction)
                raise Retry
            for outer in self.ledgers[: self.ledgers.index(ledger)]:
                self.verify(outer)
            around = level.chain[:-1]
            values = ", ".join(f"{one.key}={pick(one.index, lane)}" for one in around if not one.threads)
            raise Trap(f"{clash}\n  {place}" + (f", at {values}" if values else ""), "race")

    def settle(self, ledger: Ledger) -> None:
        """Every thread has met at a barrier, so what they did is verified, and can race with nothing later."""
        self.verify(ledger)
        ledger.entries.clear()
        ledger.checked.clear()

    def verify_all(self) -> None:
        """Verify what the running loops have done so far."""
        for ledger in self.ledgers:
            self.verify(ledger)

    def confirm(self, failing: Value, alone: bool = False) -> Lane:
        """The first lane that is `failing`, once it is sure that the serial loops would fail there too.

        Earlier iterations have not finished while they run as lanes, so the program starts again with them apart.
        For the lane to be `alone`, later ones must not have begun either.
        """
        self.verify_all()
        lane, feedback = first_lane(failing, self.mask), self.plan.feedback
        loops = [one for one in self.level.chain if one.size > 1 and not one.threads]
        early = [one for one in loops if alone or pick(one.index, lane) != pick(one.index, ())]
        for level in early:
            cuts = feedback.cuts.setdefault(level.key, set())
            cuts |= {pick(level.index, lane), pick(level.index, lane) + alone}
            if len(cuts) > MAX_CUTS:
                feedback.serial.add(level.key)
        if early:
            raise Retry
        return lane

    def trap(self, kind: str, message: str, place: Place, lane: Lane) -> NoReturn:
        """Raise a trap in a confirmed lane."""
        loops = [(loop.var.name, slot) for loop, slot in place.loops if not loop.in_instruction]
        values = ", ".join(f"{name}={pick(self.slots[slot], lane)}" for name, slot in loops)
        raise Trap(f"{message}\n  {place}" + (f", at {values}" if values else ""), kind)
