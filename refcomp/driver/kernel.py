"""A compiled func, as the callable that `build` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import compress
from math import prod
from typing import Any

import numpy as np

from refcomp.driver.compiler import Compiler
from refcomp.driver.shortcut import Shortcut
from refcomp.runtime.arguments import adopt, allocate, folds, overlap, solve_sizes, view
from refcomp.spec.access import accesses
from refcomp.spec.addresses import extent_at, footprint
from refcomp.spec.backend import ARENA_ALIGNMENT, Plan, Scheduled, Slot, Step, report_text
from refcomp.spec.expr import Buffer, Const, Layout, Var
from refcomp.spec.identifiers import identifier
from refcomp.spec.ir import For, Func, Let, nest
from refcomp.support.errors import Error
from refcomp.support.locks import compiling, lazy_import

ARENA_LIMIT = 256 << 20
"""A scratch buffer that may be larger than this many bytes is allocated at each call, at the size it then has."""

_WORTH_A_PROOF = 16 << 10  # a smaller output is zeroed without asking whether it needs to be

Shape = tuple[int, ...]
_LEFT_OUT: Any = object()


class Kernel:
    """Call it with the func's parameters, by position or name. It returns the outputs: an array, or a tuple of them.

    Outputs that are left out start as zeros. A size that no shape decides is passed by name.
    """

    def __init__(self, compiler: Compiler, lowered: Scheduled, original: Func | None = None) -> None:
        self.program: Func = lowered.func
        self.outcomes = {lowered.func.name: lowered.outcomes}
        self.report: str = report_text(self.outcomes)
        self.verdicts: tuple[Any, ...] = ()
        """With `check`, how the last call was matched."""
        self.compiler, self.original, self._rules = compiler, original or lowered.func, lowered.report
        self._outputs = [at for at, param in enumerate(self.program.params) if param in self.program.outputs]
        self._inputs = [at for at in range(len(self.program.params)) if at not in self._outputs]
        plan, self._large = _plan(self.program)
        self.executable = compiler.compile(plan)
        self._device_found = False
        self._shortcut = Shortcut(compiler)
        self._overwrites = cache(partial(overwrites, self.original))
        self._shapes = lru_cache(maxsize=256, typed=True)(partial(_solve, compiler, self.program, self._large))

    @property
    def source(self) -> str:
        """The generated code."""
        return self.executable.source

    @property
    def instructions(self) -> int | None:
        """On an emulated target, how many instructions the last call executed."""
        return getattr(self.executable, "instructions", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.compiler, Scheduled(self.program, self._rules), self.original)

    def __repr__(self) -> str:
        params = ", ".join(param.name for param in self.program.params)
        return f"<kernel {self.program.name}({params}) for {self.compiler.target.name}>"

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if not named and (results := self._shortcut.call(args)) is not None:
            return results[0] if len(results) == 1 else results or None
        if not self._device_found:
            self.compiler.require_device()
            self._device_found = True
        with self.compiler.backend.calling((*args, *named.values())):
            return self._call(args, named)

    def _call(self, args: Sequence[Any], named: dict[str, Any]) -> Any:
        backend, params = self.compiler.backend, self.program.params
        plain = not named and not self._large
        values, given, sizes, shapes = self._read(args, named)
        arrays = self._adopt(given, shapes)
        arrays = self.padded(arrays, sizes) if self._large else arrays
        if self.compiler.check:
            before = [backend.to_numpy(array).copy() for array in arrays[: len(params)]]
            self._trap_unwritten(before, sizes)
            self.executable(arrays, sizes)
            after = [backend.to_numpy(array) for array in arrays[: len(params)]]
            self.verdicts = self.compiler.match(self.program, before, after, sizes)
        else:
            self.executable(arrays, sizes)
        if plain:
            passed = [(at, value) for at, value in enumerate(values) if value is not _LEFT_OUT]
            outputs = [(at, arrays[at]) for at in self._outputs]
            self._shortcut.learn(self.executable, sizes, passed, outputs, self._needs_zeros)
        return self._results(values, given, arrays)

    def _trap_unwritten(self, arguments: Sequence[np.ndarray], sizes: Mapping[str, int]) -> None:
        """Hold the func as it was written to these arguments, unless its weights have been packed since."""
        with lazy_import():
            from refcomp.gate import trap_unwritten
        written, lowered = ([(x.shape, x.dtype) for x in func.params] for func in (self.original, self.program))
        if self.compiler.target.name != "interp":
            least = {var.name: var.least for var in self.original.sizes}
            trap_unwritten(self.original, arguments if written == lowered else None, least | dict(sizes))

    def _needs_zeros(self, at: int, output: Any) -> bool:
        return output.nbytes < _WORTH_A_PROOF or not self._overwrites(at)

    def _results(self, values: Sequence[Any], given: Sequence[Any], arrays: Sequence[Any]) -> Any:
        backend, results = self.compiler.backend, []
        for at in self._outputs:
            array, home = arrays[at], given[at]
            if home is None:
                on_host = all(other is None or type(other) is np.ndarray for other in given)
                results.append(backend.to_numpy(array) if on_host else backend.result(array, values))
                continue
            if array is not home:
                home[...] = backend.to_numpy(array) if type(home) is np.ndarray else array
            results.append(values[at])
        return results[0] if len(results) == 1 else tuple(results) or None

    def arguments(self, /, *args: Any, **named: Any) -> tuple[list[Any], dict[str, int]]:
        """Copies of the arrays that a call would run on, and its sizes."""
        _, given, sizes, shapes = self._read(args, named)
        arrays = zip(self._adopt(given, shapes), given, strict=True)
        return [np.zeros_like(array) if passed is None else array.copy() for array, passed in arrays], sizes

    def padded(self, arrays: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
        """The executable's arguments: an array for each parameter, and then new ones for the large scratch buffers."""
        shapes = self._shapes(*[array.shape for array in arrays], **sizes)[1][len(arrays) :]
        large = zip(self._large, shapes, strict=True)
        return [*arrays, *(allocate(self.compiler.backend, x.name, shape, x.dtype) for x, shape in large)]

    def _read(self, args: Sequence[Any], named: dict[str, Any]) -> tuple[Sequence[Any], list[Any], Any, list[Shape]]:
        """Each parameter's value and its array or None, the sizes, and the shapes of the plan's arguments."""
        params = self.program.params
        values = self._bind(args, named) if named or len(args) != len(params) else args
        backend = self.compiler.backend
        given = [
            None if value is _LEFT_OUT else view(param.name, value, param.dtype, backend, at in self._outputs)
            for at, (param, value) in enumerate(zip(params, values, strict=True))
        ]
        return values, given, *self._shapes(*[None if array is None else array.shape for array in given], **named)

    def _bind(self, args: Sequence[Any], named: dict[str, Any]) -> list[Any]:
        """A value for each parameter. It takes them out of `named`, and leaves the sizes there."""
        func = self.program
        for name in list(named):
            named[identifier(name)] = named.pop(name)
        values = [named.pop(param.name, _LEFT_OUT) for param in func.params]
        free = [at for at, value in enumerate(values) if value is _LEFT_OUT]
        for at in reversed(self._outputs):
            if len(free) > len(args) and at in free:
                free.remove(at)
        for name, value in named.items():
            if all(name != var.name for var in func.sizes):
                raise Error(f"{func.name} has no parameter {name}; it takes {self._signature()}")
            if not isinstance(value, int | np.integer):
                raise Error(f"the size {name} must be an integer, not {type(value).__name__}")
        if len(free) != len(args):
            count = len(args) + sum(value is not _LEFT_OUT for value in values)
            raise Error(f"{func.name} takes {self._signature()}, but got {count} argument{'s' * (count != 1)}")
        for at in self._inputs:
            if at not in free and at < max(free, default=0):
                raise Error(f"{func.name} got {func.params[at].name} twice")
        for at, value in zip(free, args, strict=True):
            values[at] = value
        return values

    def _signature(self) -> str:
        outputs = ", ".join(param.name for param in self.program.outputs)
        params = ", ".join(param.name for param in self.program.params)
        return f"({params})" + (f", of which {outputs} may be left out" if outputs else "")

    def _adopt(self, given: Sequence[Any], shapes: Sequence[Shape]) -> list[Any]:
        """Arrays that the executable can take, of which no output shares memory with another."""
        backend, params = self.compiler.backend, self.program.params
        arrays: list[Any] = [
            None if x is None else adopt(backend, param.name, x) for param, x in zip(params, given, strict=True)
        ]
        for at in self._outputs:
            name, output = params[at].name, given[at]
            if output is None:
                arrays[at] = allocate(backend, name, shapes[at], params[at].dtype)
                if self._needs_zeros(at, arrays[at]):
                    arrays[at].fill(0)
                continue
            if type(output) is np.ndarray and not output.flags.writeable:
                raise Error(f"{name} is an output, but its array is read-only")
            if arrays[at] is not output and folds(output):
                raise Error(f"{name} is an output, but its array is broadcast or overlaps itself")
            for other in self._outputs:
                if other > at and overlap(output, given[other]):
                    raise Error(f"the outputs {name} and {params[other].name} share memory")
            for other in self._inputs:
                if overlap(arrays[at], arrays[other]):
                    arrays[other] = arrays[other].copy()
        return arrays


@compiling()
def overwrites(func: Func, at: int) -> bool:
    """Whether a parameter's contents before the call provably affect nothing."""
    with lazy_import():
        from refcomp.analysis.coverage import written_first
    output = func.params[at]
    indices = tuple(Var(f"result.{axis}") for axis in range(len(output.shape)))
    loops = [For(var, extent, ()) for var, extent in zip(indices, output.shape, strict=True)]
    found = accesses(func.body + nest(loops, (Let(Var("result.", output.dtype), output[indices], ()),)))
    return written_first([access for access in found if access.buffer == output])


def _plan(func: Func) -> tuple[Plan, list[Buffer]]:
    """The one-step plan, and the scratch buffers that it takes as further arguments."""
    slots = [Slot("argument", at) for at in range(len(func.params))]
    large: list[Buffer] = []
    used = 0
    for buffer in func.scratch:
        if (size := footprint(buffer)) > ARENA_LIMIT:
            slots.append(Slot("argument", len(func.params) + len(large)))
            large.append(buffer)
        else:
            slots.append(Slot("arena", used))
            used += -(-size // ARENA_ALIGNMENT) * ARENA_ALIGNMENT
    return Plan((Step(func, tuple(slots)),), used), large


def _solve(
    compiler: Compiler, func: Func, large: Sequence[Buffer], /, *shapes: Any, **named: int
) -> tuple[dict[str, int], list[Shape]]:
    """The sizes, and the shapes of all the plan's arguments, given the shapes that a caller passed or None."""
    buffers = [param for param, shape in zip(func.params, shapes, strict=True) if shape is not None]
    sizes = solve_sizes(buffers, [shape for shape in shapes if shape is not None], func.sizes, named)
    solved = []
    for buffer in (*func.params, *large):
        shape = tuple(extent_at(extent, sizes) for extent in buffer.shape)
        if min(shape, default=0) < 0:
            raise Error(f"at the sizes {sizes}, {buffer.name} would have the shape {shape}")
        if buffer.layout != Layout():
            shape = (footprint(buffer.but(shape=tuple(map(Const, shape)))) // buffer.dtype.bytes,)
        solved.append(shape)
    new = [*(shape is None for shape in shapes), *[True] * len(large)]
    made = compress(zip((*func.params, *large), solved, strict=True), new)
    compiler.require_memory(f"a call of {func.name}", sum(prod(shape) * x.dtype.bytes for x, shape in made))
    return sizes, solved
