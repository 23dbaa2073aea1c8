"""Where instructions' operands lie: which thread holds which element of a fragment, and where a tile may start."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.spec.addresses import address, strides
from refcomp.spec.expr import Buffer, Const, Expr
from refcomp.spec.ir import WARP, WARPGROUP, Needs, Tile

HOLDERS = {"lanes": WARP, "mma": WARP, "wgmma": WARPGROUP}
"""The fragment scopes whose layout is known, each with the threads that share a buffer. Plain code may use these."""


def group_of(buffer: Buffer) -> int:
    """How many threads share one copy of a buffer in registers."""
    return WARP if buffer.scope.startswith("wmma.") else HOLDERS.get(buffer.scope, 1)


def _run(buffer: Buffer) -> int:
    """How many neighbours along a row one thread holds. Four threads share a row."""
    return 1 if buffer.shape[-1] == Const(4) else max(2, 4 // buffer.dtype.bytes)


def holder(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """The thread of its group that holds an element. In a matrix, each warp has 16 rows, and a thread two of them."""
    if buffer.scope == "lanes":
        return indices[-1] % 32
    # PTX's layout for mma and wgmma: rows r and r + 8 go to the lanes 4r to 4r + 3, a run of columns each.
    row, column = indices[-2:]
    return row % (HOLDERS[buffer.scope] // 2) // 16 * 32 + row % 8 * 4 + column // _run(buffer) % 4


def registers(buffer: Buffer, indices: Sequence[Expr]) -> tuple[Buffer, tuple[Expr, ...]]:
    """One thread's part of a fragment, in the order that instructions take, and an element's place in that."""
    if buffer.scope == "lanes":
        shape, place = [(buffer.shape[-1] + 31) // 32], [indices[-1] // 32]
    else:
        (row, column), height, run = indices[-2:], HOLDERS[buffer.scope] // 2, _run(buffer)
        rows, columns = buffer.shape[-2:]
        shape = [(rows + height - 1) // height, (columns + 4 * run - 1) // (4 * run), Const(2), Const(run)]
        place = [row // height, column // (4 * run), row // 8 % 2, column % run]
    lead = len(indices) - (1 if buffer.scope == "lanes" else 2)
    own = Buffer(buffer.name, (*buffer.shape[:lead], *shape), buffer.dtype, "local")
    return own, (*indices[:lead], *place)


def held(buffer: Buffer, thread: Expr, place: Sequence[Expr]) -> tuple[Expr, ...]:
    """The element that a thread has at a place in its `registers`."""
    if buffer.scope == "lanes":
        return *place[:-1], place[-1] * 32 + thread
    *lead, tile, piece, half, neighbour = place
    row = tile * (HOLDERS[buffer.scope] // 2) + thread // 32 * 16 + half * 8 + thread // 4 % 8
    return *lead, row, (piece * 4 + thread % 4) * _run(buffer) + neighbour


def alignments(tile: Tile, param: Buffer, needs: Needs) -> list[tuple[str, Expr, int]]:
    """What must be a multiple of what for an instruction to take a tile, each with the words that go before it."""
    buffer, size = tile.buffer, tile.buffer.dtype.bytes
    if buffer.scope == "lanes":
        found = [("starts at lane", tile.indices[-1], 32)]
    elif group := group_of(buffer) // 2:
        width = 4 * _run(buffer) if buffer.scope in HOLDERS else 16
        found = [("starts at row", tile.indices[-2], group), ("starts at column", tile.indices[-1], width)]
    elif buffer.layout.panel:
        found = [("starts in its row at byte", tile.indices[-1] * size, needs.align)]
        if needs.swizzled:
            found += [("starts at row", tile.indices[-2], 8), ("has a height of", buffer.shape[-2], 8)]
    else:
        found = [("starts at byte", address(buffer, tile.indices, swizzled=False) * size, needs.align)]
        if len(param.shape) > 1:
            found.insert(0, ("has rows whose distance in bytes is", strides(buffer)[-2] * size, needs.row_align))
    return [each for each in found if each[2] > 1]
