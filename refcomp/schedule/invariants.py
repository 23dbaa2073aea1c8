"""The conditions that the program must meet after every step."""

from __future__ import annotations

from collections import Counter

from refcomp.analysis.dependence import Conflict, race
from refcomp.lowering import erase_blocks, place_allocations
from refcomp.schedule.primitive import condition
from refcomp.spec.access import accesses
from refcomp.spec.affine import Simplifier
from refcomp.spec.expr import Buffer
from refcomp.spec.fragments import alignments, group_of
from refcomp.spec.ir import Call, For, Func, Stmt, group_calls, statements, statements_of
from refcomp.spec.validity import validate
from refcomp.support.errors import InvalidProgram


@condition("a valid result", "Choose other arguments, or take this step earlier.")
def valid_result(before: Func, after: Func) -> str | None:
    """The result obeys the validity rules and the limits on size."""
    try:
        validate(after)
    except InvalidProgram as error:
        return f"The result would be invalid: {str(error).splitlines()[0]}."
    return None


def _nests(func: Func) -> dict[tuple[Stmt, frozenset[Buffer]], list[For]]:
    """The concurrent loops of each top-level nest, by all that decides their races: it, and what others use too."""
    loops = [[loop for loop in statements_of(nest, For) if loop.concurrent] for nest in func.body]
    if not any(loops):
        return {}
    home = {id(stmt): at for at, nest in enumerate(func.body) for stmt in statements(nest)}
    uses = {(home[id(access.stmt)], access.buffer) for access in accesses(func)}
    users = Counter(buffer for _, buffer in uses)
    shared = [frozenset(x for at, x in uses if at == nest and users[x] > 1) for nest in range(len(loops))]
    return dict(zip(zip(func.body, shared, strict=True), loops, strict=True))


@condition(
    "independent iterations", "Keep that loop serial; for a reduction, rfactor makes independent partial results."
)
def independent_iterations(before: Func, after: Func) -> Conflict | None:
    """No iteration of a parallel, vector or bound loop writes an element that another reads or writes.

    Scratch that is private to an iteration does not count, and a loop bound to `threadIdx` may carry a reduction.
    """
    # Any step can break a loop that was made concurrent earlier. But a nest that it left alone needs no new proof.
    nests = _nests(after)
    proved = _nests(before) if nests else {}
    races = (race(after, loop) for key, loops in nests.items() if key not in proved for loop in loops)
    return next(filter(None, races), None)


@condition("whole warps", "Bind that loop to threadIdx.y or threadIdx.z, which count warps.")
def whole_warps(before: Func, after: Func) -> str | None:
    """No loop bound to `threadIdx.x` stands around an instruction that a whole warp issues together."""
    for loop in statements_of(after, For):
        if loop.thread == "threadIdx.x" and (calls := group_calls(loop)):
            name, issuer, var = calls[0].instruction.name, calls[0].instruction.issuer, loop.var.name
            return f"{var}=0 and {var}=1 would be lanes of one {issuer}, which issues {name} once for all its lanes."
    return None


@condition("aligned operands", "Copy the operand with cache_read or cache_write, and pad its rows with storage_align.")
def aligned_operands(before: Func, after: Func) -> str | None:
    """Once scratch is shrunk, each instruction's operands have the alignment that it needs, and so do their rows."""
    if not (uses := _operand_uses(after)) or uses == _operand_uses(before):  # placing allocations is slow
        return None
    operands = {buffer for buffer, _ in uses}
    sites = {id(access.stmt): access for access in accesses(place_allocations(erase_blocks(after), only=operands))}
    for site in sites.values():
        if isinstance(site.stmt, Call) and (reason := _misaligned(site.stmt, site.simplifier)):
            return reason
    return None


def _operand_uses(func: Func) -> list[tuple[Buffer, object]]:
    """All that decides where the operands which need an alignment end up: every access to their buffers."""
    operands = [operand for call in statements_of(func, Call) for operand in call.operands]
    buffers = {tile.buffer for tile, _, needs in operands if max(needs.align, needs.row_align) > 1}
    found: list[tuple[Buffer, object]] = []
    for access in accesses(func) if buffers else ():
        if access.buffer in buffers and group_of(access.buffer) == 1:
            spans = [(loop.var, loop.extent) for loop in access.loops]
            found.append((access.buffer, (access.indices, access.conditions, isinstance(access.stmt, Call), spans)))
    return found


def _misaligned(call: Call, rules: Simplifier) -> str | None:
    for tile, param, needs in call.operands:
        for what, value, multiple in alignments(tile, param, needs) if group_of(tile.buffer) == 1 else ():
            count = rules.linear(value)
            if rules.alignment(count) % multiple:
                wanted = f"{call.instruction.name} needs a multiple of {multiple}"
                return f"The tile of {tile.buffer.name} {what} {count.expr()}, but {wanted}."
    return None


INVARIANTS = (valid_result, whole_warps, independent_iterations, aligned_operands)
