"""`build` and `lower`: from a program and a target's name to something that runs."""

from __future__ import annotations

from functools import partial
from typing import Any

from refcomp.driver.compiler import Compiler, building
from refcomp.driver.kernel import Kernel
from refcomp.spec.backend import Scheduled
from refcomp.spec.ir import Func
from refcomp.spec.text import Module, as_program
from refcomp.support.errors import Error, ScheduleError
from refcomp.support.locks import lazy_import
from refcomp.support.signatures import check_arguments


@building()
@check_arguments
def build(
    x: Any,
    target: str = "cpu",
    threads: int | None = None,
    strict: bool = False,
    check: bool = False,
    work_dir: Any = None,
    fast_math: bool = False,
) -> Any:
    """Compile a func, a Schedule or a graph, and return it as a callable.

    `strict` allows only steps that keep the bits, and `fast_math` also those that mix unrelated values or narrow the
    range. `check` replays every step and pass in the interpreter, and matches every call against it. `work_dir` is a
    folder that `tune` has written.
    """
    compiler = Compiler.create(target, threads, strict, check, work_dir, fast_math)
    if _is_graph(x := as_program(x) if isinstance(x, Module) else x):
        with lazy_import():
            from refcomp.driver.graphs import build_graph
        return build_graph(x, compiler)
    if isinstance(x, Func):
        return compiler.until_built(partial(_lower_func, x), lambda lowered: Kernel(compiler, lowered, x))
    return Kernel(compiler, _lower_func(x, compiler), x.func)


@building()
@check_arguments
def lower(
    x: Any,
    target: str = "cpu",
    strict: bool = False,
    check: bool = False,
    work_dir: Any = None,
    fast_math: bool = False,
) -> Any:
    """The program that `build` would generate code from. It takes the same arguments as `x`, and runs on "interp"."""
    compiler = Compiler.create(target, None, strict, check, work_dir, fast_math)
    if _is_graph(x := as_program(x) if isinstance(x, Module) else x):
        with lazy_import():
            from refcomp.driver.graphs import lower_graph
        return lower_graph(x, compiler)
    return _lower_func(x, compiler).func


def _is_graph(x: Any) -> bool:
    if isinstance(x, Func):
        return False
    with lazy_import():
        from refcomp.spec.graph import Program
    return isinstance(x, Program)


def _lower_func(x: Any, compiler: Compiler) -> Scheduled:
    if isinstance(x, Func):
        return compiler.lower(x)
    if isinstance(x, Module):
        raise Error(f"this module has several functions; pick one of {', '.join(x)}, as in module[{next(iter(x))!r}]")
    with lazy_import():
        from refcomp.schedule import Schedule
    if not isinstance(x, Schedule):
        raise Error(
            f"expected a func, a Schedule or a graph, got {type(x).__name__}; "
            "refcomp.parse reads text and refcomp.load reads a file"
        )
    if compiler.strict and not x.exact:
        raise ScheduleError("strict=True allows only exact steps, and this schedule has one that rounds", "strict")
    return compiler.lower(x.func, scheduled=True)
