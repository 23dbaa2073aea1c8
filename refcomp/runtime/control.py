"""Control flow on the host, for a back end whose plans must be straight lines, such as a GPU's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from refcomp.graph.memory import relocated
from refcomp.spec.backend import Array, Backend, BindSize, Branch, Executable, Loop, Plan, Sizes, Slot, Step, Steps
from refcomp.support.cancellation import CHECKPOINT
from refcomp.support.errors import Trap


@dataclass(frozen=True, eq=False)
class _Block:
    """Calls that run without a decision between them. Its arguments are the memory that `slots` have in the whole."""

    executable: Executable
    slots: Sequence[Slot]


def _runs(steps: Steps) -> Iterator[Steps | Branch | Loop | BindSize]:
    """Each run of calls, and the steps between them."""
    for calls, group in groupby(steps, lambda step: isinstance(step, Step)):
        run = tuple(group)
        yield from [run] if calls else (step for step in run if not isinstance(step, Step))


class HostControl(Executable):
    """A plan as one executable for each basic block. They share an arena, from which the host reads each decision."""

    def __init__(
        self, plan: Plan, constants: Sequence[np.ndarray], backend: Backend, compile: Callable[[Plan], Executable]
    ) -> None:
        self._plan, self._constants, self._backend, self._compile = plan, constants, backend, compile
        self._blocks: dict[int, _Block] = {}
        """By the identity of its first step, in the order of the text."""
        self._add(plan.steps)

    def _add(self, steps: Steps) -> None:
        for run in _runs(steps):
            if isinstance(run, Branch | Loop):
                for side in [run.body] if isinstance(run, Loop) else [run.then, run.otherwise]:
                    self._add(side)
            elif isinstance(run, tuple):
                self._blocks[id(run[0])] = self._block(run)

    def _block(self, run: Steps) -> _Block:
        used = (slot for step in Plan(run).calls for slot in step.slots if slot.space != "constant")
        places = {slot: Slot("argument", at) for at, slot in enumerate(dict.fromkeys(used))}
        return _Block(self._compile(Plan(relocated(run, lambda slot: places.get(slot, slot)))), list(places))

    @property
    def source(self) -> str:
        return "\n\n".join(dict.fromkeys(block.executable.source for block in self._blocks.values()))

    def _walk(
        self, arguments: Sequence[Array], given: Sizes, run: Callable[[_Block, list[Array], Sizes], object]
    ) -> Sizes:
        arena, sizes = self._backend.empty((self._plan.arena_bytes,), np.dtype(np.uint8)), dict(given)

        def memory(slot: Slot) -> Array:
            return arena[slot.at :] if slot.space == "arena" else arguments[slot.at]

        def read(slot: Slot, dtype: type[np.generic]) -> int:
            if slot.space == "constant":
                return int(self._constants[slot.at].item())
            element = memory(slot).reshape(-1).view(np.uint8)[: np.dtype(dtype).itemsize]
            return int(self._backend.to_numpy(element).view(dtype)[0])

        def follow(steps: Steps) -> None:
            for step in steps:
                match step:
                    case Step() if block := self._blocks.get(id(step)):
                        run(block, list(map(memory, block.slots)), sizes)
                    case Branch(slot, then, otherwise):
                        follow(then if read(slot, np.uint8) else otherwise)
                    case Loop(slot, body):
                        while read(slot, np.uint8):
                            CHECKPOINT.get()()
                            follow(body)
                    case BindSize(slot, size):
                        sizes[size.name] = value = read(slot, np.int64)
                        if not size.least <= value <= (size.bound or 0):
                            raise Trap.size(size.name, value, size.least, size.bound)

        follow(self._plan.steps)
        return sizes

    def __call__(self, arguments: Sequence[Array], sizes: Sizes) -> Sizes:
        return self._walk(arguments, sizes, lambda block, arrays, sizes: block.executable(arrays, sizes))

    def step_seconds(self, arguments: Sequence[Array], sizes: Sizes) -> list[float] | None:
        firsts = [at for at, step in enumerate(self._plan.calls) if id(step) in self._blocks]
        seconds, starts = [0.0] * len(self._plan.calls), dict(zip(self._blocks.values(), firsts, strict=True))

        def timed(block: _Block, arrays: list[Array], sizes: Sizes) -> None:
            copies = [array.copy() for array in arrays]  # timing may repeat a step, and some update in place
            for at, time in enumerate(block.executable.step_seconds(copies, sizes) or (), starts[block]):
                seconds[at] += time
            block.executable(arrays, sizes)

        self._walk(arguments, sizes, timed)
        return seconds if any(seconds) else None
