"""`load_compiled`: a kernel from the file that `Kernel.save` wrote."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

from refcomp.driver.backends import find_target
from refcomp.driver.settings import thread_count
from refcomp.frontend.ports import Ports
from refcomp.graph.specialize import Continuation, Entry, Generic, Inputs
from refcomp.runtime.device import Device
from refcomp.runtime.entries import FuncEntry, GraphEntry
from refcomp.runtime.kernel import Case, Dispatch, Kernel, building
from refcomp.runtime.kernel_file import KernelFile
from refcomp.runtime.saved import Code, Part, Ranges, Saved, SavedVariant, WithCode
from refcomp.runtime.variant import Variant
from refcomp.spec.backend import Executable, Sizes
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Func
from refcomp.support.errors import Error, InvalidProgram, TargetError

_REMEDY = "A saved kernel compiles nothing: before saving, call it on such inputs, or name their sizes"
_MOST_LISTED = 8


class _Variant(Variant):
    def __init__(self, device: Device, saved: SavedVariant) -> None:
        super().__init__(device, saved.lowered)
        self.parts.update(saved.parts)

    def part_for(self, sizes: Sizes) -> Executable:
        """The smallest part that has room for these sizes."""
        wanted = [sizes[var.name] for var in self.program.sizes]
        if not (roomy := [part for part in self.parts if all(map(int.__le__, wanted, part))]):
            raise Error(f"no code was saved for sizes as large as {dict(sizes)}. {_REMEDY}")
        return self.part(*min(roomy, key=math.prod))


def _described(program: Func | Graph) -> str:
    inputs = program.params if isinstance(program, Func) else program.inputs
    shapes = [f"{x.name} ({', '.join(map(str, x.shape))})" for x in inputs[:_MOST_LISTED]]
    return ", ".join([*shapes, *(f"{var.name} from {var.least} to {var.bound}" for var in program.sizes)])


def _compile_nothing(program: Func | Graph) -> NoReturn:
    raise AssertionError("a loaded kernel makes no specialisation")


class _Loaded(Kernel):
    """A graph or a model with the cases that were saved, which it can neither add to nor drop."""

    def __init__(self, entry: Entry, device: Device, start: Part, rebuild: Callable[[], Kernel]) -> None:
        entry.eager = False
        super().__init__(entry, device, _compile_nothing, rebuild)
        variant = cache(partial(_Variant, device))
        pending: list[tuple[Generic, Generic]] = [(entry, start)]
        for generic, part in pending:
            assert isinstance(part, Part)
            cases = deque(Case(made, variant(saved) if saved else None) for made, saved in part.cases)
            self._dispatch[generic] = Dispatch(cases)
            for case in cases:
                self._last = self._last or case.variant
                if isinstance(after := case.specialization.results, Continuation):
                    pending += [(each, each) for each in (after.rest, after.loop and after.loop.body) if each]

    def _select(self, generic: Generic, inputs: Inputs) -> tuple[Case, Sizes]:
        """If no case was saved for a cache in place, one for separate buffers serves, on a copy."""
        return self._dispatch[generic].find(inputs) or super()._select(generic, Inputs(inputs.feeds, inputs.host))

    def _specialize(self, generic: Generic, inputs: Inputs) -> NoReturn:
        if generic is not self.entry:
            raise Error(f"no code was saved for the path or the shapes that these inputs' values lead to. {_REMEDY}")
        given = ", ".join(str(array.shape) for array in inputs.arrays[:_MOST_LISTED])
        saved = sorted({_described(case.specialization.program) for case in self._dispatch[generic].cases})
        listed = "".join(f"\n  {each}" for each in saved[:_MOST_LISTED]) + "\n  ..." * (len(saved) > _MOST_LISTED)
        raise Error(f"no code was saved for these inputs, of shapes {given}. {_REMEDY}. It has code for:{listed}")

    def _outgrow(self, generic: Generic, case: Case) -> NoReturn:
        raise Error(f"these inputs give a loop more rows than the saved code has room for. {_REMEDY}")

    def _ahead(self, sizes: Ranges | None) -> Iterable[Case]:
        if sizes is not None:
            raise Error("a loaded kernel compiles nothing, so it cannot be saved with other sizes")
        return ()


@building()
def load_compiled(path: str | os.PathLike[str], threads: int | None = None) -> Kernel:
    """The kernel in a file that `kernel.save` wrote. It holds machine code, so open only a file that you would run."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidProgram(f"load_compiled takes a path, not {type(path).__name__}")
    target, saved = read_saved(path)
    if not isinstance(saved, Saved):
        raise InvalidProgram(f"{str(path)!r} is a library, which refcomp.tvm.runtime.load_module reads")
    return kernel_of(saved, target, path, threads, partial(load_compiled, os.path.abspath(path), threads))


def read_saved(path: str | os.PathLike[str]) -> tuple[str, object]:
    """The target that a file was saved for, and what it holds."""
    file = KernelFile(Path(path))
    find_target(file.header.target)  # which imports the class of the saved target
    return file.header.target, file.contents()


@building()
def kernel_of(
    saved: Saved, target: str, path: str | os.PathLike[str], threads: int | None, rebuild: Callable[[], Kernel]
) -> Kernel:
    """A kernel from the file at `path`."""
    backend, _ = find_target(target)
    if reason := backend.incompatible(saved.target):
        raise TargetError(f"{str(path)!r} is for another processor: {reason}")

    def lacking(key: str, make: Callable[[], bytes]) -> NoReturn:
        raise TargetError(f"{str(path)!r} is for another release of LLVM or NVRTC than this one; save it again")

    device = WithCode(backend, saved.target, thread_count(threads), code=Code(lacking, saved.code))
    if isinstance(interface := saved.interface, Func):
        only = saved.start.cases[0][1]
        assert only is not None
        variant = _Variant(device, only)
        kernel = Kernel(FuncEntry(interface), device, lambda _: variant, rebuild)
        kernel.compiled = 0
    else:
        assert isinstance(interface, Graph | Ports)
        entry = GraphEntry(interface) if isinstance(interface, Graph) else interface
        kernel = _Loaded(entry, device, saved.start, rebuild)
    return kernel
