"""Array dataflow: whether every element that is read was written first, and so whether a buffer can be privatised."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.analysis.order import ascending, primed, primed_loops, shared_loops
from refcomp.analysis.radix import invert
from refcomp.analysis.solver import Domain, Point, prove, satisfy
from refcomp.spec.access import Access, uses
from refcomp.spec.affine import ranges_of, simplifier
from refcomp.spec.expr import ZERO, Buffer, Expr, Var, all_equal, all_of, in_range, only_sizes, substitute, variables
from refcomp.spec.ir import For, Func, allocated


def _solvable(outer: Domain, inner: Domain, values: dict[Var, Expr]) -> bool:
    """Whether `values` give a point of `inner` at every point of `outer`.

    "For all reads there is a write" is a question that isl can take very long over. With a guess at that write (a
    Skolem function), it is only a test for emptiness.
    """
    # Most guesses are "the same iteration", and a loop's own variable is within its extent.
    own = {(loop.var, loop.extent) for loop in outer.loops if only_sizes(loop.extent)}
    inside = [in_range(x.var, x.extent) for x in inner.loops if (values.get(x.var), x.extent) not in own]
    return prove(substitute(all_of([*inside, *inner.conditions]), values), *outer)


def missed(
    targets: Sequence[Expr], domain: Domain, indices: Sequence[Expr], source: Domain, outer: Sequence[For] = ()
) -> Point | None:
    """A point of `domain` whose `targets` are the `indices` of no point of `source`. Both stand within `outer`."""
    own, renamed = primed_loops(source.loops)
    moved = substitute(tuple(indices), renamed)
    hits = Domain(own, [*substitute(tuple(source.conditions), renamed), all_equal(moved, targets)])
    guess = invert(moved, targets, [loop.var for loop in own], simplifier(ranges_of([*outer, *own])))
    domain = Domain([*outer, *domain.loops], domain.conditions)
    return None if _solvable(domain, hits, guess) else satisfy(*domain, unless=[hits])


def unwritten_read(read: Access, writes: Sequence[Access], depth: int = 0) -> Point | None:
    """A run of `read` whose element none of `writes` wrote earlier in the same iteration of the `depth` outer loops.

    None if there is provably no such run. Reads that are out of bounds do not count, nor do writes that came before
    the buffer was allocated.
    """
    depth = max(depth, read.lifetime.depth)
    loops, targets, given = list(read.loops), list(read.indices), read.static_conditions
    for axis, size in enumerate(read.buffer.shape):
        if not read.is_static(targets[axis]):  # an index that comes from data may be anything
            loops.append(For(Var(f".any{axis}"), size, ()))
            targets[axis] = loops[-1].var
        given += [targets[axis] >= 0, targets[axis] < size]
    sources = []
    for write in writes:
        shared = shared_loops(write, read)
        # A write counts only if it surely happens: leaving one out can only make a read look unwritten.
        if write.lifetime != read.lifetime or len(shared) < depth:
            continue
        conditions = write.conditions[read.lifetime.conditions :]  # where the others fail, there is no buffer to read
        if not all(map(write.is_static, write.indices + conditions)):
            continue
        own, renamed = primed_loops(write.loops, [loop.var for loop in shared[:depth]])
        hits = [*substitute(conditions, renamed), all_equal(substitute(write.indices, renamed), targets)]
        if write.order < read.order:
            for guess in _guesses(write, shared, depth, targets):
                if _solvable(Domain(loops, given), Domain(own, hits), {primed(var): guess[var] for var in renamed}):
                    return None
        earlier = ascending([(renamed[loop.var], loop.var) for loop in shared[depth:]], write.order < read.order)
        sources.append(Domain(own, [*hits, earlier]))
    # No one write covers the read, but several together may, as a tile and its border do.
    return satisfy(loops, given, unless=sources)


def _guesses(write: Access, shared: Sequence[For], depth: int, targets: Sequence[Expr]) -> list[dict[Var, Expr]]:
    """Runs of `write` that may have written `targets`: in this iteration, or, as an init does, in the first one."""
    private = [loop.var for loop in write.loops[len(shared) :]]
    now = {loop.var: loop.var for loop in shared} | invert(write.indices, targets, private, write.simplifier)
    # A loop that the write tests, but does not index by, is taken to be a reduce loop.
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
