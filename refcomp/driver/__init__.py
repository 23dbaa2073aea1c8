"""`build` and `lower`: from a program and a target's name to something that runs."""

from __future__ import annotations

import os
from functools import partial

from refcomp.driver.checked import variant_of
from refcomp.driver.compiler import Compiler
from refcomp.driver.pipeline import lower_graph
from refcomp.graph.specialize import Entry
from refcomp.runtime.entries import FuncEntry, GraphEntry
from refcomp.runtime.kernel import Kernel, building
from refcomp.runtime.variant import Lowered, Variant
from refcomp.spec.backend import Scheduled
from refcomp.spec.graph import Graph, trace
from refcomp.spec.ir import Func
from refcomp.spec.text import Module, as_program
from refcomp.support.errors import Error, ScheduleError
from refcomp.support.findings import Findings, collect, note
from refcomp.support.locks import lazy_import
from refcomp.support.signatures import check_arguments


@building()
@check_arguments
def build(
    x: object,
    target: str = "cpu",
    threads: int | None = None,
    strict: bool = False,
    check: bool = False,
    work_dir: str | os.PathLike[str] | None = None,
    fast_math: bool = False,
) -> Kernel:
    """Compile a func, a Schedule or a graph, and return it as a callable.

    `strict` allows only steps that keep the bits, and `fast_math` also those that mix unrelated values or narrow the
    range. `check` replays every step and pass in the interpreter, and matches every call against it. `work_dir` is a
    folder that `tune` has written.
    """
    compiler = Compiler.create(target, threads, strict, check, work_dir, fast_math)
    match x := as_program(x) if isinstance(x, Module) else x:
        case Graph() | Entry():
            return _build_graph(compiler, x)
        case Func():
            return compiler.until_built(
                lambda each: collect(partial(each.lower, x)), lambda made: compile_func(compiler, made[0], x, made[1])
            )
    lowered, replays = collect(partial(compiler.lower, func := _scheduled(x, compiler), scheduled=True))
    return compile_func(compiler, lowered, func, replays)


@building()
@check_arguments
def lower(
    x: object,
    target: str = "cpu",
    strict: bool = False,
    check: bool = False,
    work_dir: str | os.PathLike[str] | None = None,
    fast_math: bool = False,
) -> Func | Graph:
    """The program that `build` would generate code from. It takes the same arguments as `x`, and runs on "interp"."""
    compiler = Compiler.create(target, None, strict, check, work_dir, fast_math)
    match x := as_program(x) if isinstance(x, Module) else x:
        case Graph():
            with compiler.with_workers(x.funcs):
                lowered = lower_graph(x, compiler).program
            assert isinstance(lowered, Graph)
            return lowered.like(*trace(lowered))
        case Entry():
            raise Error("this model's graph depends on its inputs; build it, call it, and read the kernel's `program`")
        case Func():
            return compiler.lower(x).func
    return compiler.lower(_scheduled(x, compiler), scheduled=True).func


@building()
def compile_func(compiler: Compiler, lowered: Scheduled, written: Func | None = None, replays: Findings = ()) -> Kernel:
    """The kernel of a func that needs no more passes, and that was made from `written`."""
    func = lowered.func
    note(*replays)
    own = Lowered(func, {func.name: lowered.outcomes}, {func.name: written or func}, {func.name: replays})
    variant = variant_of(compiler, own)
    rebuild = partial(compile_func, compiler, Scheduled(func, lowered.report), written, replays)
    return Kernel(FuncEntry(func), compiler, lambda _: variant, rebuild)


@building()
def compile_graph(compiler: Compiler, graph: Func | Graph) -> Variant:
    """The code for a graph, at all the sizes that it declares."""
    assert isinstance(graph, Graph)
    with compiler.with_workers(graph.funcs):
        return compiler.until_built(partial(lower_graph, graph), partial(variant_of, compiler))


def _build_graph(compiler: Compiler, x: Graph | Entry) -> Kernel:
    entry = x if isinstance(x, Entry) else x.model if isinstance(x.model, Entry) else GraphEntry(x)
    return Kernel(entry, compiler, partial(compile_graph, compiler), partial(_build_graph, compiler, x))


def _scheduled(x: object, compiler: Compiler) -> Func:
    """The func of a Schedule, which is the last thing that a user's program may be."""
    if isinstance(x, Module):
        raise Error(f"this module has several functions; pick one of {', '.join(x)}, as in module[{next(iter(x))!r}]")
    with lazy_import():  # slow, and a user who has a Schedule has paid for it
        from refcomp.schedule import Schedule
    if not isinstance(x, Schedule):
        raise Error(
            f"expected a func, a Schedule or a graph, got {type(x).__name__}; "
            "refcomp.parse reads text and refcomp.load reads a file"
        )
    if compiler.strict and not x.exact:
        raise ScheduleError("strict=True allows only exact steps, and this schedule has one that rounds", "strict")
    return x.func
