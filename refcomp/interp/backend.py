"""The interpreter as a back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from refcomp.interp.program import run
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Backend, Cache, Executable, Pass, Plan, Target
from refcomp.support.fenv import default_floats


@dataclass(frozen=True)
class Interpreted(Executable):
    """A plan whose steps are interpreted in turn. Scratch buffers are the interpreter's own, whatever their slots."""

    plan: Plan
    constants: Sequence[np.ndarray]

    @property
    def source(self) -> str:
        """The text of the funcs."""
        return "\n\n".join(map(str, dict.fromkeys(step.func for step in self.plan.calls)))

    @default_floats()
    def __call__(self, arguments: Sequence[np.ndarray], sizes: Mapping[str, int]) -> None:
        arena = np.zeros(self.plan.arena_bytes, np.uint8)
        for step in self.plan.calls:
            arrays = []
            for param, slot in zip(step.func.params, step.slots, strict=False):
                shape = shape_at(param, sizes)
                if slot.space == "arena":
                    memory = arena[slot.at :]
                else:
                    memory = (arguments if slot.space == "argument" else self.constants)[slot.at].reshape(-1)
                raw = memory.view(np.uint8)[: prod(shape) * param.dtype.bytes]
                arrays.append(raw.view(param.dtype.numpy).reshape(shape))
            run(step.func, arrays, sizes)


class InterpBackend(Backend):
    """It runs a func at any stage as it stands, so it has no rules and no passes."""

    interprets = True

    def target(self, spelling: str) -> Target | None:
        return Target("interp") if spelling == "interp" else None

    def passes(self, target: Target) -> Sequence[Pass]:
        return ()

    def compile(
        self, plan: Plan, constants: Sequence[np.ndarray], target: Target, threads: int | None, cache: Cache
    ) -> Interpreted:
        return Interpreted(plan, constants)


BACKEND = InterpBackend()
