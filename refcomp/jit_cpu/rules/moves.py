"""Short sequences of steps that several rules take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refcomp.jit_cpu.rules.costs import count
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.library.patterns import Stage, most
from refcomp.spec.access import ranges_of
from refcomp.spec.affine import Simplifier
from refcomp.spec.backend import Options
from refcomp.spec.expr import Const, Op, Var, substitute
from refcomp.spec.ir import For
from refcomp.spec.node import map_children

THREADED_CYCLES = 20_000
"""Less work than this is done sooner by one thread."""
TASKS = 24
"""A parallel loop with this many iterations is shared out evenly enough."""


def current(sch: Schedule, block: Any) -> tuple[Stage, dict[Var, Any]]:
    """A block as it stands now, as a stage of all the loops around it; and the handle of each of those."""
    found, handles = sch.get(block), sch.get_loops(block)
    loops = tuple(map(sch.get, handles))
    store = map_children(substitute(found.body[0], found.bindings), Simplifier(ranges_of(loops)).simplify)
    return Stage(found, loops, store), {loop.var: handle for loop, handle in zip(loops, handles, strict=True)}


def contract(sch: Schedule, block: Any, stage: Stage, target: CpuTarget, options: Options) -> None:
    """Accumulate a sum of products with `fma`, where that is allowed and quick."""
    match stage.store.value:
        case Op("add", terms, dtype) if dtype.is_float and target.has_fma and not options.strict:
            if any(isinstance(term, Op) and term.name == "mul" for term in terms):
                sch.contract(block)


def local_sums(sch: Schedule, block: Any, after: Stage | None) -> Any:
    """Make a block sum into a local buffer. Returns the block that reads that out: its epilogue, or else a copy."""
    if after is None:
        return sch.cache_write(block, 0, "local")
    sch.set_scope(block, 0, "local")
    return sch.get_block(after.name)


def contiguous_tail(stage: Stage, loops: Sequence[For], enough: int) -> list[For]:
    """The last of some adjacent loops that every access walks as it would one loop, until they are `enough` long."""
    tail = list(loops[-1:])
    for loop in reversed(loops[:-1]):
        if count(*tail) >= enough or not all(isinstance(each.extent, Const) for each in tail):
            break
        inner = next((each for each in reversed(tail) if most(each) != 1), None)
        if inner and most(loop) != 1:
            steps = [(stage.stride(at, loop), stage.stride(at, inner)) for at in stage.accesses]
            if stage.computes_with & {loop.var, inner.var} or any(b is None or a != b * count(*tail) for a, b in steps):
                break
        tail.insert(0, loop)
    return tail


def fused(sch: Schedule, loops: Sequence[Any]) -> Any:
    """One loop in the place of some adjacent ones."""
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def use_threads(sch: Schedule, loops: Sequence[Any], cycles: float) -> None:
    """Share out among threads the outermost of some nested, independent loops, or as few of them as are enough."""
    chosen: list[Any] = []
    for loop in loops if cycles >= THREADED_CYCLES else ():
        tasks, fusable = count(*map(sch.get, chosen)), isinstance(sch.get(loop).extent, Const)
        if tasks >= (TASKS if fusable else 4):
            break
        chosen = [*chosen, loop] if fusable and tasks > 1 else [loop]
    if count(*map(sch.get, chosen)) > 1:
        sch.parallel(fused(sch, chosen))
