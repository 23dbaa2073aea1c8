"""What the rules for tensor cores share: how operands reach their tiles, split sums, and the holders of fragments."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.jit_cuda.rules.loops import access_width
from refcomp.jit_cuda.rules.threads import thread_per_sum
from refcomp.jit_cuda.rules.tiles import worth_tiling
from refcomp.jit_cuda.target import Gpu
from refcomp.jit_cuda.vectors import WIDEST, run_length
from refcomp.schedule.library import Cursor, Handle, Im2col, Options, Schedule, Stage, most, require, steps, volume
from refcomp.schedule.library.contractions import ROW, TERM, Contraction
from refcomp.schedule.library.patterns import is_fixed, stage_named
from refcomp.spec.affine import Simplifier
from refcomp.spec.expr import Const, Expr, Load, Op, Var, substitute, variables


def tile_axes(found: Contraction, load: Load, axis: int) -> tuple[int, int]:
    """The axes of an operand's tile. Tensor cores take the terms last ("K-major"), or for 16-bit types, either way."""
    transposed = load.dtype.bytes == 2 and found.is_contiguous(load, axis) and not found.is_contiguous(load, TERM)
    return (TERM, axis) if transposed else (axis, TERM)


def fetch_tiles(gemm: Im2col, copy: Handle, options: Options, least_bytes: int = WIDEST) -> tuple[Handle, int]:
    """The block that fills an operand's shared tiles, and how many elements it can move at a time.

    What cannot be read in pieces of `least_bytes` is first packed in global memory.
    """
    sch, dtype = gemm.sch, steps.result_of(gemm.sch, copy).dtype
    stage = stage_named(sch.func, sch.get(copy).name)
    width = piece_length(stage) if stage else 0
    # Weights are packed at build time, for free, so they always get the plain matrix that TMA needs.
    if stage and stage.loads[0].buffer.name in options.constants and (width < access_width(dtype) or _reshapes(stage)):
        width = 0
    if width * dtype.bytes < least_bytes:
        copy, width = sch.cache_read(gemm.block, steps.result_of(sch, copy).name, "shared"), access_width(dtype)
    sch.set_scope(copy, 0, "shared")
    return copy, width


def piece_length(copy: Stage) -> int:
    """The most elements at a time that a stage moves, aligned, or leaves constant. It is 0 for one that computes."""
    value, along, lane = copy.store.value, copy.store.indices[-1], Var("lane.")
    while not isinstance(value, Load):
        match value:
            case Op("if_then_else", (_, inside, Const())):
                value = inside
            case _:
                return 0
    width = access_width(value.dtype)
    while width > 1:
        ranges = {loop.var: (0, most(loop)) for loop in copy.loops} | {lane: (0, width - 1)}
        indices = substitute(value.indices, {var: var * width + lane for var in variables(along)})
        if run_length(value.buffer, indices, lane, width, Simplifier(ranges)) == width:
            break
        width //= 2
    return width


def _reshapes(copy: Stage) -> bool:
    """Whether the matrix that a copy fills is other than the last two axes of its source."""
    source, matrix = copy.loads[0].indices, variables(copy.store.indices[-2:])
    return not all(isinstance(index, Var) for index in source[-2:]) or bool(variables(source[:-2]) & matrix)


def sum_parts(found: Contraction, depth: int) -> list[int]:
    """Into how many parts each sum may be cut, along its first loop, so that a part is whole steps of `depth` terms."""
    first, *rest = found.axes[TERM]
    cuts = [n for n in range(2, 33) if most(first) % n == 0 and most(first) // n * volume(rest) % depth == 0]
    return [1, *cuts * is_fixed(first)]


def split_sums(sch: Schedule, found: Contraction, parts: int, gpu: Gpu, options: Options) -> Contraction:
    """Split-K: a contraction for the partial sums, which a launch of its own then adds up in order."""
    if parts == 1:
        return found
    stage = found.stage
    part, _ = sch.split(Cursor(sch, sch.get_block(stage.name))[found.axes[TERM][0]], [parts, None])
    partial = sch.get(block := sch.rfactor(part, 0))
    # With one axis for a convolution's pixels, the parts are plain matrices, which lowering can prove to be written.
    rows, loops = found.axes[ROW], [None, *(stage.indexing(stage.store) or ())]
    if len(rows) > 1 and rows[0] in loops and loops[(first := loops.index(rows[0])) : first + len(rows)] == rows:

        def place(*at: Expr) -> list[Expr]:
            pixel = steps.position(rows, {loop.var: index for loop, index in zip(rows, at[first:], strict=False)})
            return [*at[:first], pixel, *at[first + len(rows) :]]

        sch.transform_layout(block, ("write", 0), place)
    found = worth_tiling(require(stage_named(sch.func, partial.name), "its parts are not a plain nest"))
    thread_per_sum(sch, stage_named(sch.func, stage.name) or stage, gpu, options)
    return found


def bind_fragment(sch: Schedule, loops: Sequence[Handle], run: int = 2, scope: str = "wgmma") -> Handle:
    """Give each element of a fragment to the thread that holds it, a `run` of neighbours at a time.

    The loops run over 64 rows of a warpgroup's, or over any rows of a warp's. Returns a thread's outermost loop.
    """
    # Of a warp's 16 rows, its lane 4 * r + c has rows r and r + 8, and columns 2 * c and 2 * c + 1 of every 8.
    *warp, half, row = sch.split(loops[0], [4, 2, 8] if scope == "wgmma" else [None, 8])
    piece, holder, pair = sch.split(loops[1], [None, 4, run])
    sch.reorder(*warp, row, holder, piece, half, pair)
    sch.bind(sch.fuse(*warp, row, holder), "threadIdx.x")
    steps.unroll(sch, [piece, half])
    sch.vectorize(pair)
    return piece
