"""The rule for attention: a block of queries at a time goes through both products, and the stages between them.

    pack the keys and the values
    for each head, and each block of queries:
        scores = queries @ keys, with the scale and the mask      # register tiles
        weights = softmax(scores)                                  # a row at a time
        result = weights @ values                                  # register tiles

Only a block's rows of scores are ever stored, so memory is linear in the tokens (Rabe and Staats, 2021). The rows are
whole, which spares the rescaling of an online softmax: every sum keeps its order, and so its bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile

from refcomp.analysis.dependence import carried_dependence
from refcomp.jit_cpu.annotations import PREFETCH, UNROLL_BY
from refcomp.jit_cpu.rules.costs import Tiling, trips
from refcomp.jit_cpu.rules.rows import schedule_rows
from refcomp.jit_cpu.rules.threads import use_threads
from refcomp.jit_cpu.rules.tiles import BlockedGemm
from refcomp.jit_cpu.target import CACHE_LINE, CpuTarget
from refcomp.schedule.library import Handle, Options, Schedule, Stage, most, require, stages
from refcomp.schedule.library.contractions import as_contraction
from refcomp.schedule.library.patterns import stage_named
from refcomp.schedule.library.rows import RowGroup, row_group
from refcomp.spec.affine import greatest
from refcomp.spec.expr import Buffer, Expr, Op, variables
from refcomp.spec.ir import For, Func, Store, allocated, loaded, statements_of, written
from refcomp.spec.node import find

QUERIES = (48, 24, 96)
"""The rows of a block. Each is a multiple of the usual heights of a tile."""


class _RowBlocks(BlockedGemm):
    """A product whose outermost loops are the batch and the block of rows. `rows` has the places of those loops."""

    def __init__(
        self, sch: Schedule, stage: Stage, target: CpuTarget, options: Options, rows: Sequence[int], size: int
    ) -> None:
        self.places, self.size = rows, size
        super().__init__(sch, stage, target, options)

    def tilings(self) -> list[Tiling]:
        outer = [self.stage.loops[at] for at in self.places]
        fitting = [x for x in super().tilings() if x.across not in outer and x.down in (outer[-1], None)]
        return require([x for x in fitting if self.size % x.height == 0], "no tile lies within a block of rows")

    def block_for_caches(self) -> list[Handle]:
        tiling, loops = self.tiling, self.stage.loops
        *self.batch, row = outer = [loops[at] for at in self.places]
        others = self.handles(x for x in self.stage.spatial if x not in outer and x.var != tiling.across.var)
        tiles, down = self.split(row, self.size // tiling.height, tiling.height)
        (across,) = self.split(tiling.across, tiling.width)
        self.panels, self.panel_width, self.rows = self[tiling.across], tiling.width, [tiles]
        self.slabs, self.terms, self.packing_loops = [], self.handles(self.stage.reduce), []
        # A panel stays in the nearest cache that holds it, while the block's rows pass.
        self.arrange([down, across], [*self.handles(outer), *others, self.panels, tiles], self.terms)
        return self.handles(outer)


def _row_loops(func: Func, first: Stage) -> dict[str, list[int]]:
    """For `first` and each stage that works on its rows, the places of its loops over the batch and the rows."""
    axes: dict[Buffer, list[int | None]] = {}  # where a result has each of those loops, or None if that runs once
    found: dict[str, list[int]] = {}
    for stage in stages(func):
        loops: dict[Expr, For] = {loop.var: loop for loop in stage.spatial}
        load = next((load for load in stage.loads if load.buffer in axes), None)
        if stage.name == first.name:
            rows = list(stage.spatial[:-1])
        elif load is None:
            continue
        else:
            units = (loop for loop in stage.spatial if most(loop) == 1)
            taken = (next(units, None) if at is None else loops.get(load.indices[at]) for at in axes[load.buffer])
            rows = [require(loop, f"{stage.name} reads other rows than its own") for loop in taken]
        indices = stage.store.indices
        require(all(most(x) == 1 or x.var in indices for x in rows), f"{stage.name} does not keep its rows apart")
        axes[stage.store.buffer] = [None if most(x) == 1 else indices.index(x.var) for x in rows]
        found[stage.name] = list(map(stage.loops.index, rows))
    return found


def attention(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """Each part is scheduled as it would be alone, within a loop over blocks of rows. Those loops are merged."""
    products = [each.name for each in stages(sch.func) if as_contraction(each)]
    require(len(products) > 1 and stage.name == products[0], "it is not the first of two products")
    size = options.knob("queries", QUERIES)
    require(len(stage.spatial) > 1 and trips(stage.spatial[-2]) > size, "it has few rows")
    rows = _row_loops(sch.func, stage)
    require(products[1] in rows, "the next product does not read its rows")
    names = list(rows)
    # A long sum over the keys is several products, and a sum of those.
    between, after = names[1 : names.index(products[1])], names[names.index(products[1]) :]
    require(any(each.reduce for each in stages(sch.func) if each.name in between), "no softmax follows it")
    blocks, tiles = [], []
    for name in [stage.name, *after]:
        if (product := stage_named(sch.func, name)) and product.reduce:
            gemm = _RowBlocks(sch, product, target, options.for_rule(name, "attention"), rows[name], size)
            blocks.append(gemm.build()[-1])
            tiles.append(gemm.describe(gemm.tiling))
    for name in between:
        if first := stage_named(sch.func, name):
            group = row_group(sch.func, first)
            require(group.depth >= len(rows[name]), f"{name} starts no work on whole rows")
            group = RowGroup(group.stages, len(rows[name]))
            each_row = schedule_rows(sch, group, 1, target, options.for_rule(name, "attention"))[-1]
            blocks.append(sch.split(each_row, [None, size])[0])
    sch.merge(*blocks)
    use_threads(sch, sch.get_loops(stage.name)[: len(rows[stage.name])], trips(*stage.loops) / 4)
    return f"{size} queries at a time, in {' and then '.join(tiles[:2])}"


def _is_product(loop: For) -> bool:
    """Whether a loop is a micro-kernel: one inner loop of `fma`s, which add to the same sums at each of its terms."""
    stores, inner = statements_of(loop, Store), statements_of(loop.body, For)
    adds = all(
        isinstance(x.value, Op) and x.value.name == "fma" and x.value.args[2] == x.buffer[x.indices] for x in stores
    )
    return len(inner) == 1 and adds and loop.var not in variables([at for x in stores for at in x.indices])


def _has(outer: For, loop: For) -> bool:
    return loop.var in [x.var for x in statements_of(outer, For)]


def online_products(func: Func) -> list[For]:
    """The loops over the terms of both products, if a func is one nest with an online softmax between them."""
    found = [loop for loop in statements_of(func, For) if _is_product(loop)] if len(func.body) == 1 else []
    tiles = {x.buffer for loop in found for x in statements_of(loop, Store)}
    return (
        found if len(found) == 2 and tiles <= allocated(func) and any(x.name == "exp" for x in find(func, Op)) else []
    )


def _prefetch_tiles(sch: Schedule, func: Func, products: Sequence[For]) -> None:
    """Fetch the next tile's keys and values evenly through the work on this one: a step reads its cache from memory.

    Where several queries share the tile, they leave time enough, and the loop that transposes it fetches alone.
    """
    loops, params = statements_of(func, For), set(func.params)
    panel = loaded(products[0]) - params - written(products[0])
    copy = require(
        [x for x in loops if panel & written(x) and loaded(x) & params and not _has(x, products[0])],
        "it copies no tile",
    )[-1]
    caches = sorted((loaded(copy) | loaded(products[1])) & params, key=func.params.index)
    tile = most(products[1]) * greatest(caches[-1].shape[-1], {}) * caches[-1].dtype.bytes
    own = [x for x in loops if not (_has(x, copy) and _has(x, products[0]))]
    counts = {loop: trips(*(x for x in own if _has(x, loop))) for loop in (copy, *products)}
    if tile / sum(counts.values()) < CACHE_LINE / 6:
        counts = {copy: counts[copy]}
    for loop in counts:
        step = math.ceil(tile / sum(counts.values()))
        sch.annotate(sch.get_loop(loop.var.name), PREFETCH, (*(x.name for x in caches), step, tile))


def online_attention(sch: Schedule, target: CpuTarget, options: Options) -> str:
    """Attention over a cache, whose tiles the graph has written out. Each innermost loop that can be is a vector."""
    func = sch.func
    loops, products = statements_of(func, For), online_products(func)
    innermost = [x for x in loops if not statements_of(x.body, For) and most(x) > 1 and target.has_vectors]
    for loop in (loop for loop in innermost if not carried_dependence(func, loop)):
        sch.vectorize(sch.get_loop(loop.var.name))
    sch.annotate(sch.get_loop(products[0].var.name), UNROLL_BY, options.knob("unroll", [2, 1, 4]))
    if target.has_caches and options.knob("prefetch", [True, False]):
        _prefetch_tiles(sch, func, products)
    around = [loop for loop in loops if _has(loop, products[0])]
    tasks = takewhile(lambda loop: not carried_dependence(func, loop), around)
    use_threads(sch, [sch.get_loop(loop.var.name) for loop in tasks], trips(*around))
    return "a tile of the cache at a time"
