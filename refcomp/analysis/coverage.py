"""Whether every element that is read was written first, and so whether a buffer is private to a loop."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.analysis.order import ascending, primed, primed_loops, shared_loops
from refcomp.analysis.radix import invert
from refcomp.analysis.solver import Point, Region, prove, satisfy
from refcomp.spec.access import Access, ranges_of, uses
from refcomp.spec.affine import simplifier
from refcomp.spec.expr import ZERO, Buffer, Expr, Var, all_of, in_range, op, substitute, variables
from refcomp.spec.ir import For, Func, allocated


def _solvable(loops: Sequence[For], given: Sequence[Expr], region: Region, values: dict[Var, Expr]) -> bool:
    """Whether `values` give a point of `region` at every point of `loops`."""
    inside = [in_range(loop.var, loop.extent) for loop in region[0]]
    return prove(substitute(all_of([*inside, *region[1]]), values), loops, given)


def missed(
    targets: Sequence[Expr], domain: Region, indices: Sequence[Expr], source: Region, outer: Sequence[For] = ()
) -> Point | None:
    """A point of `domain` whose `targets` are the `indices` of no point of `source`. Both stand within `outer`."""
    own, renamed = primed_loops(source[0])
    moved = substitute(tuple(indices), renamed)
    same = [op("eq", index, target) for index, target in zip(moved, targets, strict=True)]
    region = own, [*substitute(tuple(source[1]), renamed), *same]
    guess = invert(moved, targets, [loop.var for loop in own], simplifier(ranges_of([*outer, *own])))
    loops = [*outer, *domain[0]]
    return None if _solvable(loops, domain[1], region, guess) else satisfy(loops, domain[1], unless=[region])


def unwritten_read(read: Access, writes: Sequence[Access], depth: int = 0) -> Point | None:
    """A run of `read` whose element none of `writes` wrote earlier in the same iteration of the `depth` outer loops.

    None if there is provably no such run. Reads that are out of bounds do not count, nor do writes that came before
    the buffer was allocated.
    """
    depth = max(depth, read.lifetime.depth)
    loops, targets = list(read.loops), list(read.indices)
    given = read.static_conditions
    for axis, size in enumerate(read.buffer.shape):
        if not read.is_static(targets[axis]):
            loops.append(For(Var(f".any{axis}"), size, ()))
            targets[axis] = loops[-1].var
        given += [targets[axis] >= 0, targets[axis] < size]
    regions = []
    for write in writes:
        shared = shared_loops(write, read)
        if write.lifetime != read.lifetime or len(shared) < depth or not write.is_certain:
            continue
        own, renamed = primed_loops(write.loops, [loop.var for loop in shared[:depth]])
        same = [op("eq", substitute(index, renamed), at) for index, at in zip(write.indices, targets, strict=True)]
        region = own, [*substitute(write.conditions, renamed), *same]
        if write.order < read.order:
            for guess in _guesses(write, shared, depth, targets):
                if _solvable(loops, given, region, {primed(var): guess[var] for var in renamed}):
                    return None
        earlier = ascending([(renamed[loop.var], loop.var) for loop in shared[depth:]], write.order < read.order)
        regions.append((own, [*region[1], earlier]))
    return satisfy(loops, given, unless=regions)


def _guesses(write: Access, shared: Sequence[For], depth: int, targets: Sequence[Expr]) -> list[dict[Var, Expr]]:
    """Runs of `write` that may have written `targets`: in this iteration, or, as an init does, in the first one."""
    private = [loop.var for loop in write.loops[len(shared) :]]
    now = {loop.var: loop.var for loop in shared} | invert(write.indices, targets, private, write.simplifier)
    tested = variables(write.conditions) - variables(write.indices)
    first = {loop.var: ZERO for loop in shared[depth:] if loop.var in tested}
    return [now | first, now] if first else [now]


def is_private(func: Func, buffer: Buffer, loop: For) -> bool:
    """Whether `buffer` is scratch, used only within `loop`, and each iteration reads only what it wrote itself."""
    if buffer in allocated(loop):
        return True
    if buffer in func.params or func.lowered:  # no pass will move a lowered func's scratch into the loop
        return False
    found = uses(func, buffer)
    depths = [[outer.var for outer in access.loops] for access in found]
    if not found or not all(loop.var in around for around in depths):
        return False
    return written_first(found, depths[0].index(loop.var) + 1)


def written_first(found: Sequence[Access], depth: int = 0) -> bool:
    """Whether each read among some accesses to one buffer follows a write in the same iteration of `depth` loops."""
    writes = [access for access in found if access.writes]
    return not any(unwritten_read(access, writes, depth) for access in found if not access.writes)
