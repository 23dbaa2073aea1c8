"""The debugger. Each function takes a func or a Schedule, and arguments as its kernel would. They are never changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refcomp import view
from refcomp.driver.arguments import solve_sizes
from refcomp.driver.compiler import Compiler
from refcomp.driver.kernel import Kernel
from refcomp.interp import debugger
from refcomp.interp.backend import InterpBackend
from refcomp.schedule.bisect import Change, Stage, first_change
from refcomp.spec.backend import Scheduled, Target
from refcomp.spec.errors import Error
from refcomp.spec.ir import Func
from refcomp.spec.validity import validate

__all__ = ["bisect", "diffs", "html", "stop", "watch"]


def _func(x: Any) -> Func:
    func = getattr(x, "func", x)
    if not isinstance(func, Func):
        raise Error(f"the debugger takes a func or a Schedule, not {type(x).__name__}")
    validate(func)
    return func


@dataclass
class _Recorder(InterpBackend):
    """A back end that runs nothing, and keeps the checked arguments of each call."""

    calls: list[tuple[Sequence[np.ndarray], Mapping[str, int]]] = field(default_factory=list)

    def compile(self, *_: Any) -> Any:
        return lambda arguments, sizes: self.calls.append((arguments, sizes))


def _arguments(func: Func, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[np.ndarray], Mapping[str, int]]:
    recorder = _Recorder()
    Kernel(Compiler(recorder, Target("interp")), Scheduled(func))(*args, **named)
    ((arrays, sizes),) = recorder.calls
    return [array.copy() for array in arrays[: len(func.params)]], sizes


def watch(x: Any, element: str, /, *args: Any, **named: Any) -> debugger.Watch:
    """Every store to an element such as "C[3, 5]", with its loops, its thread and the values that it read."""
    func = _func(x)
    return debugger.watch(func, *_arguments(func, args, named), element)


def stop(
    x: Any, /, *args: Any, block: str | None = None, when: str | None = None, hit: int = 1, **named: Any
) -> debugger.Stop | None:
    """The program's state on entry to `block`, or else after a store, the `hit`th time that the condition `when` holds."""
    func = _func(x)
    return debugger.stop(func, *_arguments(func, args, named), block, when, hit)


def _stages(x: Any, compiler: Compiler | None) -> Iterator[Stage]:
    func = _func(x)
    yield Stage("as written", func if x is func else x.trace.start)
    if x is not func:
        yield from (Stage(str(step), step.func, step.exact) for step in x.trace)
    if compiler is None or func.lowered:
        return
    if x is func and (scheduled := compiler.schedule(func).func) != func:
        yield Stage("default rules", func := scheduled, compiler.strict)
    for each in compiler.backend.passes(compiler.target):
        if each.exact or not compiler.strict:
            yield Stage(f"pass {each.name}", func := each.run(func), each.exact)


def _steps(x: Any, target: str | None, strict: bool) -> view.Steps:
    compiler = Compiler.create(target, strict=strict) if target else None
    return [(stage.title, stage.func) for stage in _stages(x, compiler)]


def diffs(x: Any, target: str | None = None, strict: bool = False) -> list[Any]:
    """A coloured diff, as a rich Text, for each step. With a `target`, its default rules and passes follow."""
    return list(view.coloured(_steps(x, target, strict)))


def html(x: Any, target: str | None = None, strict: bool = False, sizes: Mapping[str, int] | None = None) -> str:
    """One self-contained page: the same steps, their diffs, and which iteration or thread touches which element."""
    known = {size.name: size for size in _func(x).sizes}
    if unknown := [name for name in sizes or {} if name not in known]:
        raise Error(f"there is no size {unknown[0]}; this program's sizes are {', '.join(known) or 'none'}")
    return view.page(_steps(x, target, strict), solve_sizes([], [], [known[name] for name in sizes or {}], sizes))


def bisect(
    x: Any, /, *args: Any, target: str = "cpu", strict: bool = False, rounding: bool = True, **named: Any
) -> Change | None:
    """The first step or pass that changes a bit of the result. Last comes the generated code, if it can run here.

    With `rounding=False`, a step that is allowed to round is passed over, so that only a fault is found.
    """
    compiler = Compiler.create(target, strict=strict)
    stages = list(_stages(x, compiler))

    def compiled(func: Func, arrays: Sequence[np.ndarray], sizes: Mapping[str, int]) -> None:
        unshadowed = {name: size for name, size in sizes.items() if all(name != param.name for param in func.params)}
        Kernel(compiler, Scheduled(func))(*arrays, **unshadowed)

    if compiler.backend.unavailable(compiler.target) is None:
        stages.append(Stage(f"the code generated for {target}", stages[-1].func, runner=compiled))
    return first_change(stages, *_arguments(stages[0].func, args, named), rounding)
