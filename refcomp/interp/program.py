"""Runs a func on the vectorized engine with its GPU extension, starting again whenever a guess proves wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from math import inf, prod

import numpy as np

from refcomp.interp.gpu.statements import Gpu
from refcomp.interp.gpu.threads import GpuMachine
from refcomp.interp.vectorized.expressions import Extension, Frame, Scope, Step
from refcomp.interp.vectorized.memory import Affine, Floats, Memory, Place, Storage, Value
from refcomp.interp.vectorized.plan import Feedback, Misspeculation, Only, Plan
from refcomp.interp.vectorized.statements import with_buffers
from refcomp.spec.affine import simplify
from refcomp.spec.arithmetic import settled
from refcomp.spec.empty_reductions import empty_cases, spelled_out
from refcomp.spec.expr import FALSE, Var
from refcomp.spec.ir import Func
from refcomp.support.errors import Error

IEEE = Floats()
STEP_LIMIT = ContextVar("step_limit", default=inf)
"""The most steps of Python that a run may be expected to take. A loop may turn out to be serial only as it runs."""


class TooSlow(Exception):
    """A run would pass the `STEP_LIMIT`."""


class Program:
    """A func at fixed sizes, ready to run many times."""

    def __init__(self, func: Func, sizes: Mapping[str, int], observer: Extension | None = None) -> None:
        for var in func.sizes:
            if var.name not in sizes:
                raise Error(f"{func.name} needs a value for its size {var.name}")
            if not var.least <= sizes[var.name] <= (var.bound or 0):
                raise Error(f"the size {var.name} is {sizes[var.name]}, outside its range {var.least} to {var.bound}")
        self.sizes = {var: int(sizes[var.name]) for var in func.sizes}
        known = {var: (size, size) for var, size in self.sizes.items()}
        # An empty reduction's init is written out as a statement, but only where these sizes can make it empty.
        self.func = spelled_out(func, [case for case in empty_cases(func) if simplify(case.empty, known) != FALSE])
        self.feedback, self.observer = Feedback(), observer
        self.restrict({})

    def restrict(self, only: Only) -> None:
        """From now on, run just these iterations. The guesses are made afresh, from the feedback so far."""
        self.plan = Plan(self.func, self.sizes, self.feedback, only, bool(self.observer and self.observer.stops))
        self._code: tuple[Frame, Scope, Step] | None = None

    def _compile(self) -> tuple[Frame, Scope, Step]:
        frame = Frame(self.plan, [Gpu(self.func), *([self.observer] if self.observer else [])])
        shapes = {param: self.plan.shape(param) for param in self.func.params}
        buffers = {param: Storage(frame.slot(), 0, shape, shape, prod(shape)) for param, shape in shapes.items()}
        scope = Scope(frame, {var: Affine((), size) for var, size in self.sizes.items()}, Place(buffers))
        return frame, scope, with_buffers(self.func.scratch, None, self.func.body, scope)

    def run(
        self, arrays: Sequence[np.ndarray], floats: Floats = IEEE, trip_limit: int | None = None, trials: int = 1
    ) -> None:
        """Run in place on contiguous arrays, one for each parameter. `trip_limit` bounds each while loop.

        Several `trials`, along a first axis of each array, run side by side in little more time than one.
        """
        outputs = [array for param, array in zip(self.func.params, arrays, strict=True) if param in self.func.outputs]
        saved = [array.copy() for array in outputs]
        while True:
            if self.plan.cost.steps > STEP_LIMIT.get():
                raise TooSlow
            frame, scope, code = self._code = self._code or self._compile()
            slots: list[Value] = [np.arange(trials) if trials > 1 else 0] * frame.size
            for (param, storage), array in zip(scope.place.buffers.items(), arrays, strict=True):
                slots[storage.memory] = Memory(param, array.reshape(-1), storage)
            for constant, slot in frame.constants.items():
                slots[slot] = settled(floats.lift(np.array(constant.value, constant.dtype.numpy)))
            for extension in frame.extensions:
                extension.start()
            try:
                with np.errstate(all="ignore"):
                    return code(GpuMachine(frame.plan, slots, floats, trip_limit))
            except MemoryError:
                raise Error(f"there is not enough memory to interpret {self.func.name}") from None
            except Misspeculation:
                self.restrict(self.plan.only)
                for array, old in zip(outputs, saved, strict=True):
                    array[...] = old


def run(func: Func, arrays: Sequence[np.ndarray], sizes: Mapping[str, int] | None = None) -> None:
    """Run in place on one array for each parameter, or raise a Trap. A size that is an extent may be left out."""
    if len(arrays) != len(func.params):
        raise Error(f"{func.name} takes {len(func.params)} arrays, but got {len(arrays)}")
    found: dict[str, int] = {}
    for param, array in zip(func.params, arrays, strict=True):
        if not isinstance(array, np.ndarray) or array.dtype != param.dtype.numpy:
            raise Error(f"{param.name} must be a {param.dtype} array, not {getattr(array, 'dtype', type(array))}")
        found |= {var.name: size for var, size in zip(param.shape, array.shape, strict=False) if isinstance(var, Var)}
    program = Program(func, {**found, **(sizes or {})})
    for param, array in zip(func.params, arrays, strict=True):
        if array.shape != program.plan.shape(param):
            raise Error(f"{param.name} must have shape {program.plan.shape(param)}, not {array.shape}")
    program.run(dense := [np.asarray(array, order="C") for array in arrays])
    for param, array, result in zip(func.params, arrays, dense, strict=True):
        if result is not array and param in func.outputs:
            array[...] = result
