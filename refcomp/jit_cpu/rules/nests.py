"""Vectors and threads for the nests that are no stages, such as scans, scatters and sorts."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.analysis.dependence import carried_dependence
from refcomp.jit_cpu.rules.costs import trips
from refcomp.jit_cpu.rules.threads import THREADED_CYCLES, use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Schedule, require
from refcomp.schedule.library.patterns import serial_nests
from refcomp.spec.affine import simplify
from refcomp.spec.expr import Load, variables
from refcomp.spec.ir import For, Func, Stmt, Store, inner, statements_of
from refcomp.spec.node import walk


def _cycles(stmt: Stmt) -> int:
    """At least how long a statement takes in scalar code."""
    body = sum(map(_cycles, inner(stmt)))
    return body * trips(stmt) if isinstance(stmt, For) else body + 1


def _runs_along_memory(loop: For) -> bool:
    """Whether an innermost loop moves every store, and every load that it moves at all, along the last axis."""
    moved = [x for x in walk(loop) if isinstance(x, Store) or (isinstance(x, Load) and loop.var in variables(x))]
    ends = [simplify(x.indices[-1] - loop.var, {}) if x.indices else loop.var for x in moved]
    along = loop.var not in variables([*ends, *(at for x in moved for at in x.indices[:-1])])
    return along and not statements_of(loop.body, For)


def _outermost_independent(func: Func, stmt: Stmt) -> Iterator[For]:
    if isinstance(stmt, For) and _cycles(stmt) >= THREADED_CYCLES:
        if trips(stmt) > 1 and not carried_dependence(func, stmt):
            yield stmt
        else:
            for part in stmt.body:
                yield from _outermost_independent(func, part)


def independent_loops(sch: Schedule, target: CpuTarget) -> str:
    """Makes vectors of the innermost loops that carry no dependence, and gives threads the outermost."""
    func, nests = sch.func, serial_nests(sch.func)
    loops = [loop for nest in nests for loop in statements_of((nest,), For) if target.has_vectors and trips(loop) > 3]
    vectors = [loop for loop in loops if _runs_along_memory(loop) and not carried_dependence(func, loop)]
    shared = [loop for nest in nests for loop in _outermost_independent(func, nest) if loop not in vectors]
    for loop in vectors:
        sch.vectorize(sch.get_loop(loop.var.name))
    for loop in shared:
        use_threads(sch, [sch.get_loop(loop.var.name)], _cycles(loop))
    done = {"vectors along": vectors, "threads share": shared}
    phrases = [f"{words} {', '.join(loop.var.name for loop in found)}" for words, found in done.items() if found]
    return "; ".join(require(phrases, "it found none"))
