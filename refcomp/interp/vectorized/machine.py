"""The state of a running program: its variables, its lanes, and the logs of their accesses."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, TypeVar

import numpy as np

from refcomp.interp.traps import trap_at
from refcomp.interp.vectorized.memory import Affine, Floats, Lane, Mask, Memory, Place, Site, Value, first_lane, pick
from refcomp.interp.vectorized.plan import Misspeculation, Plan
from refcomp.interp.vectorized.races import AccessLog, Conflict, Level, find_conflict
from refcomp.spec.affine import wrap
from refcomp.spec.arithmetic import apply, settled
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Buffer

T = TypeVar("T")
MEMO_ELEMENTS = 1 << 22
MAX_CUTS = 4
"""A loop that has been cut at more iterations than this runs serially instead."""
_ON_SCALARS: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "xor")},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max},
}
_BY_POSITIVE = {"floordiv": operator.floordiv, "floormod": operator.mod}


class Machine:
    """One run. `slots` holds the values of variables and the memories of buffers."""

    def __init__(self, plan: Plan, slots: list[Value], floats: Floats, trip_limit: int | None) -> None:
        self.plan, self.slots, self.floats, self.trip_limit = plan, slots, floats, trip_limit
        self.mask: Mask = None
        self.level = self.trials = Level(None, "", (), slots[0], 1, np.size(slots[0]))
        self.logs: list[AccessLog] = []
        """One for each level of `level.chain`."""
        self.memo: dict[Hashable, tuple[Value, object]] = {}
        """Index arithmetic already done. Keys name arrays by `id`, so an entry keeps its operands alive.

        Within an inner serial loop the lanes' indices repeat on every trip, and only a scalar offset moves.
        """
        self._memo_size = 0

    def remember(self, key: Hashable, result: T, operands: object = None, size: int = 0) -> T:
        """Put `result` in the memo, which is emptied when it grows large."""
        self._memo_size += size + 128
        if self._memo_size > MEMO_ELEMENTS:
            self.memo.clear()
            self._memo_size = 0
        self.memo[key] = result, operands
        return result

    def value_of(self, index: Affine) -> Value:
        """An index in each lane."""
        slots, total, arrays = self.slots, index.offset, []
        for slot, factor in index.terms:
            if type(value := slots[slot]) is np.ndarray:
                arrays.append((id(value), factor))
            else:
                total += value * factor
        total = wrap(total)
        if not arrays:
            return total
        if found := self.memo.get(key := (total, *arrays)):
            return found[0]
        result = index.split(slots)[0] + total
        return self.remember(key, result, [slots[slot] for slot, _ in index.terms], result.size)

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
            # If every active lane stays, keep the very same mask: memo keys and barriers go by its identity.
            if count == (kept.size if mask is None else np.count_nonzero(mask) * (kept.size // mask.size)):
                kept = mask
            elif not count:
                kept = False
            self.remember(key, kept, (condition, mask), np.size(kept))
        if kept is False:
            return False
        self.mask = kept
        return True

    def fault(self, failing: Value) -> Lane | None:
        """The lane to trap in, if some active one is `failing`."""
        return self.confirm(failing) if Site(0, self.mask).anywhere(failing) else None

    def record(self, memory: Memory, entry: tuple[Site, int, bool], level: Level, place: Place, reduces: bool) -> None:
        """Enter an access in the log of each loop whose lanes share `memory`."""
        buffer, depth = memory.buffer, memory.depth
        for log, who in zip(self.logs[depth:], level.chain[depth:], strict=False):
            if buffer in log.written:
                if reduces and log.everyone and buffer in log.reduced:
                    log.terms[memory][(*entry, who)] = place
                    who = log.everyone
                log.entries[memory][(*entry, who)] = place

    def verify(self, log: AccessLog) -> None:
        """Look for a dependence between lanes. In a serial loop it is a wrong guess, and in a concurrent one a race."""
        for memory, entries in log.entries.items():
            if log.checked.get(memory) == len(entries):
                continue
            # Conflicts do not change when all accesses move by one offset, so the trips of an outer loop share a check.
            start = next(iter(entries))[1]
            key = (memory.depth, *[(site, offset - start, writes, who) for site, offset, writes, who in entries])
            if key in self.memo:
                continue
            if (conflict := find_conflict(memory, entries)) is None:
                self.remember(key, None, None, 16 * len(entries))
            elif memory not in log.terms or (conflict := find_conflict(memory, entries, log.contested(memory))):
                self._explain(log, memory.buffer, conflict)

    def _explain(self, log: AccessLog, buffer: Buffer, conflict: Conflict) -> NoReturn:
        """Blame a conflict on a guess and start again or, if no guess is left to blame, trap."""
        level, feedback = conflict.level, self.plan.feedback
        if not level.loops[0].concurrent or self.plan.stops:
            feedback.serial.add(level.key)
        elif log.specialized and level.threads and buffer.scope == "global":
            feedback.exchanged.add(buffer)  # an mbarrier, which the log does not see, may order the two
        elif buffer in self.plan.reducible[level.key] and (level.key, buffer) not in self.plan.reductions:
            feedback.reductions.add((level.key, buffer))
        else:
            for outer in self.logs[: self.logs.index(log)]:  # a wrong guess further out may be the cause
                self.verify(outer)
            iteration = [(one.key, pick(one.index, conflict.lane)) for one in level.chain[:-1] if not one.threads]
            raise trap_at("race", conflict.words, str(conflict.place), iteration)
        raise Misspeculation

    def synchronize(self, log: AccessLog) -> None:
        """Every thread has met at a barrier, so what they did is verified, and can race with nothing later."""
        self.verify(log)
        log.entries.clear()
        log.checked.clear()

    def verify_all(self) -> None:
        """Verify what the running loops have done so far."""
        for log in self.logs:
            self.verify(log)

    def confirm(self, failing: Value, alone: bool = False) -> Lane:
        """The first lane that is `failing`, once it is sure that the serial loops would fail there too.

        Earlier iterations have not finished while they run as lanes, so the program starts again with them apart.
        For the lane to be `alone`, later ones must not have begun either.
        """
        self.verify_all()
        lane, feedback = first_lane(failing, self.mask), self.plan.feedback
        loops = [one for one in self.level.chain if one.size > 1 and not one.threads]
        # A lane that is first in every chunk has no unfinished iteration before it. Otherwise, cut the chunk there.
        early = [one for one in loops if alone or pick(one.index, lane) != pick(one.index, ())]
        for level in early:
            cuts = feedback.cuts.setdefault(level.key, set())
            cuts |= {pick(level.index, lane), pick(level.index, lane) + alone}
            if len(cuts) > MAX_CUTS:
                feedback.serial.add(level.key)
        if early:
            raise Misspeculation
        return lane

    def trap(self, kind: str, message: str, place: Place, lane: Lane) -> NoReturn:
        """Raise a trap in a confirmed lane."""
        loops = [(loop.var.name, slot) for loop, slot in place.loops if not loop.in_instruction]
        raise trap_at(kind, message, str(place), [(name, pick(self.slots[slot], lane)) for name, slot in loops])
