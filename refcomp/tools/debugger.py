"""The debugger. Each function takes a func or a Schedule, and arguments as its kernel would, but never changes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape

import numpy as np
from rich.text import Text

from refcomp.driver import build, compile_func
from refcomp.driver.compiler import Compiler
from refcomp.graph.sizes import solve_sizes
from refcomp.interp import debugger
from refcomp.schedule import Schedule
from refcomp.spec.backend import Scheduled
from refcomp.spec.ir import Func
from refcomp.spec.validity import validate
from refcomp.support import progress
from refcomp.support.errors import Error
from refcomp.support.fenv import default_floats
from refcomp.support.signatures import check_arguments
from refcomp.tools import view
from refcomp.tools.bisect import Change, Stage, first_change


def _func(x: Func | Schedule) -> Func:
    if not isinstance(func := getattr(x, "func", x), Func):
        raise Error(f"the debugger takes a func or a Schedule, not a {type(x).__name__}; a model's kernels are funcs")
    validate(func)
    return func


@progress.doing("watching")
@default_floats()
def watch(x: Func | Schedule, element: str, /, *args: object, **named: object) -> debugger.Watch:
    """Every store to an element such as "C[3, 5]", with its loops, its thread and the values that it read."""
    func = _func(x)
    arrays, sizes = build(func, "interp").arguments(*args, **named)
    return debugger.watch(func, arrays, sizes, element)


@progress.doing("running to the stop")
@default_floats()
@check_arguments
def stop(
    x: Func | Schedule,
    /,
    *args: object,
    block: str | None = None,
    when: str | None = None,
    hit: int = 1,
    **named: object,
) -> debugger.Stop | None:
    """The state on entry to `block`, or else after a store, the `hit`th time that the condition `when` holds."""
    func = _func(x)
    arrays, sizes = build(func, "interp").arguments(*args, **named)
    return debugger.stop(func, arrays, sizes, block, when, hit)


def _stages(x: Func | Schedule, target: str | None, strict: bool, fast_math: bool) -> Iterator[Stage]:
    func, trace = _func(x), getattr(x, "trace", None)
    compiler = Compiler.create(target or "interp", strict=strict, fast_math=fast_math)
    yield Stage("as written", func if trace is None else trace.start)
    if trace is None and not compiler.backend.interprets:
        scheduled = compiler.apply_rules(func)
        if (trace := scheduled.trace) is None and scheduled.func != func:
            yield Stage("default rules", scheduled.func, strict)
        func = scheduled.func
    yield from (Stage(str(step), step.func, step.exact) for step in trace or ())
    for each in () if compiler.backend.interprets else compiler.passes(func):
        yield Stage(f"pass {each.name}", func := each.run(func), each.exact)


def _stages_until_failure(x: Func | Schedule, target: str | None, strict: bool, fast_math: bool) -> list[Stage]:
    """The stages. If compiling fails, a last one says why, since those before it help to explain that."""
    stages: list[Stage] = []
    try:
        for stage in _stages(x, target, strict, fast_math):
            stages.append(stage)
    except Error as error:
        if not stages:
            raise
        stages.append(Stage(f"{type(error).__name__}: {error}", stages[-1].func))
    return stages


@progress.doing("taking the steps")
@default_floats()
@check_arguments
def diffs(x: Func | Schedule, target: str | None = None, strict: bool = False, fast_math: bool = False) -> list[Text]:
    """A coloured diff, as a rich Text, for each step. With a `target`, its default rules and passes follow."""
    return list(view.coloured(_stages_until_failure(x, target, strict, fast_math)))


@progress.doing("drawing the steps")
@default_floats()
@check_arguments
def html(
    x: Func | Schedule,
    target: str | None = None,
    strict: bool = False,
    sizes: Mapping[str, int] | None = None,
    fast_math: bool = False,
) -> str:
    """One self-contained page: the same steps, their diffs, and which iteration or thread touches which element."""
    known = {size.name: size for size in _func(x).sizes}
    sizes = sizes or {}
    if unknown := [name for name in sizes if name not in known]:
        raise Error(f"there is no size {unknown[0]}; this program's sizes are {', '.join(known) or 'none'}")
    given = solve_sizes([], [], [known[name] for name in sizes], sizes)
    return view.page(_stages_until_failure(x, target, strict, fast_math), given)


@check_arguments
def notebook(x: Func | Schedule, target: str | None = None, strict: bool = False, fast_math: bool = False) -> str:
    """The page in a frame of its own. A notebook shows this for a Schedule."""
    style, page = "width: 100%; height: 760px; border: 0", escape(html(x, target, strict, fast_math=fast_math))
    return f'<iframe sandbox="allow-scripts" title="steps" style="{style}" srcdoc="{page}"></iframe>'


@progress.doing("bisecting")
@default_floats()
@check_arguments
def bisect(
    x: Func | Schedule,
    /,
    *args: object,
    target: str = "cpu",
    strict: bool = False,
    fast_math: bool = False,
    rounding: bool = True,
    **named: object,
) -> Change | None:
    """The first step or pass that changes a bit of the result. Last comes the generated code, if it can run here.

    With `rounding=False`, a step that is allowed to round is passed over, so that only a fault is found.
    """
    compiler = Compiler.create(target, strict=strict, fast_math=fast_math)
    stages = list(_stages(x, target, strict, fast_math))

    def compiled(func: Func, arrays: Sequence[np.ndarray], sizes: Mapping[str, int]) -> None:
        unshadowed = {name: size for name, size in sizes.items() if all(name != param.name for param in func.params)}
        compile_func(compiler, Scheduled(func))(*arrays, **unshadowed)

    if compiler.backend.unavailable(compiler.target) is None:
        stages.append(Stage(f"the code generated for {target}", stages[-1].func, runner=compiled))
    arrays, sizes = build(stages[0].func, "interp").arguments(*args, **named)
    return first_change(stages, arrays, sizes, rounding)
