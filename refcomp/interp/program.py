"""Runs a func on arrays, starting again whenever a guess about it proves wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from refcomp.interp.expressions import Frame, Scope, Step
from refcomp.interp.machine import Machine, Place
from refcomp.interp.memory import Memory
from refcomp.interp.observe import Event, Listener, Observer
from refcomp.interp.plan import Lessons, Plan, Retry
from refcomp.interp.reference import Storage, Sum
from refcomp.interp.statements import with_buffers
from refcomp.interp.values import Floats
from refcomp.spec.errors import Error
from refcomp.spec.expr import Var
from refcomp.spec.ir import Func

IEEE = Floats()


class Program:
    """A func at fixed sizes, ready to run many times. A loop named in `only` runs just those iterations, ascending."""

    def __init__(
        self,
        func: Func,
        sizes: Mapping[str, int],
        only: Mapping[str, Sequence[int]] | None = None,
        lessons: Lessons | None = None,
        observer: Observer | None = None,
    ) -> None:
        for var in func.sizes:
            if var.name not in sizes:
                raise Error(f"{func.name} needs a value for its size {var.name}")
            if not var.least <= sizes[var.name] <= (var.bound or 0):
                raise Error(f"the size {var.name} is {sizes[var.name]}, outside its range {var.least} to {var.bound}")
        self.func, self.sizes = func, {var: int(sizes[var.name]) for var in func.sizes}
        self.only, self.lessons, self.observer = only or {}, lessons or Lessons(), observer
        self.plan = Plan(func, self.sizes, self.lessons, self.only, callable(observer))
        self._code: tuple[Frame, Step] | None = None

    def _compile(self) -> tuple[Frame, Step]:
        frame = Frame(self.plan)
        shapes = {param: self.plan.shape(param) for param in self.func.params}
        buffers = {param: Storage(frame.slot(), 0, shape, shape) for param, shape in shapes.items()}
        scope = Scope(frame, {var: Sum((), size) for var, size in self.sizes.items()}, Place(buffers=buffers))
        return frame, with_buffers(self.func.scratch, None, self.func.body, scope)

    def run(self, arrays: Sequence[np.ndarray], floats: Floats = IEEE, trip_limit: int | None = None) -> None:
        """Run in place on contiguous arrays, one for each parameter. `trip_limit` bounds each while loop."""
        outputs = [array for param, array in zip(self.func.params, arrays, strict=True) if param in self.func.outputs]
        saved = [array.copy() for array in outputs]
        while True:
            frame, code = self._code = self._code or self._compile()
            slots: list[Any] = [0] * frame.size
            for at, (param, array) in enumerate(zip(self.func.params, arrays, strict=True), 1):
                slots[at] = Memory(param, array.reshape(-1), array.shape)
            for constant, slot in frame.constants.items():
                slots[slot] = floats.constant(constant)
            machine = Machine(frame.plan, slots, floats)
            machine.observer, machine.trip_limit = self.observer, trip_limit
            if isinstance(self.observer, Listener):
                self.observer.start()
            try:
                with np.errstate(all="ignore"):
                    return code(machine)
            except MemoryError:
                raise Error(f"there is not enough memory to interpret {self.func.name}") from None
            except Retry:
                self.plan = Plan(self.func, self.sizes, self.lessons, self.only, callable(self.observer))
                self._code = None
                for array, old in zip(outputs, saved, strict=True):
                    array[...] = old


def run(
    func: Func,
    arrays: Sequence[np.ndarray],
    sizes: Mapping[str, int] | None = None,
    observer: Callable[[Event], None] | None = None,
) -> None:
    """Run `func` in place on one array for each parameter, or raise a Trap. A size that is an extent may be left out.

    With an `observer`, loops run one iteration at a time and it hears of every block, load and store. A race is then
    raised after the last event.
    """
    if len(arrays) != len(func.params):
        raise Error(f"{func.name} takes {len(func.params)} arrays, but got {len(arrays)}")
    found = {}
    for param, array in zip(func.params, arrays, strict=True):
        if not isinstance(array, np.ndarray) or array.dtype != param.dtype.numpy:
            raise Error(f"{param.name} must be a {param.dtype} array, not {getattr(array, 'dtype', type(array))}")
        if param in func.outputs and not array.flags.writeable:
            raise Error(f"{param.name} is an output, but its array is read-only")
        found |= {var.name: size for var, size in zip(param.shape, array.shape, strict=False) if isinstance(var, Var)}
    program = Program(func, {**found, **(sizes or {})})
    for param, array in zip(func.params, arrays, strict=True):
        if array.shape != program.plan.shape(param):
            raise Error(f"{param.name} must have shape {program.plan.shape(param)}, not {array.shape}")
    dense = [np.asarray(array, order="C") for array in arrays]
    if observer is None:
        program.run(dense)
    else:
        before = [array.copy() for array in dense]
        Program(func, {**found, **(sizes or {})}, observer=observer).run(dense)
        program.run(before)
    for param, array, result in zip(func.params, arrays, dense, strict=True):
        if result is not array and param in func.outputs:
            array[...] = result
