"""The order in which operators add floats: blocked summation, in which a term's place follows from its index alone.

An operator writes a sum as one chain, which is how fusion reads it. A chain of n terms loses up to n roundings, and in
float32 stops growing at 2^24, so `ordered` turns it into short chains whose results are summed in turn. No block's
size depends on the length. Zeros at the end therefore only add +0 to some partial sums, and a padded row, a wider
vector or another thread count all give the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from refcomp.spec.access import update_of
from refcomp.spec.affine import greatest, simplify
from refcomp.spec.backend import Chains
from refcomp.spec.expr import ONE, ZERO, Const, Expr, Load, Op, Var, const, op, substitute, variables
from refcomp.spec.ir import Block, Body, Loops, Stmt, Store, map_inner
from refcomp.spec.nests import Nest
from refcomp.spec.node import find, rewrite
from refcomp.spec.scalar import Local, as_shape
from refcomp.spec.tensor import Handle, Stage, Tensor, block_nest, define

LANES = 16
"""Along the last axis of a sum, term `i` goes to the partial sum `i % LANES`: one, two or four vector registers."""
CHAIN = 64
"""How many terms, or partial sums, go into one partial sum."""
DOT_HEAD, DOT_HEADS, DOT_BLOCK = 5 << 10, 4, 1 << 10
"""A dot product starts with a few long chains, so that most layers are one, in a register tile. Short ones follow."""
KEEP_ORDER = "keep_order"
"""A block's annotation: the default rules add its terms as they are written."""


@dataclass(frozen=True)
class _Range:
    var: Var
    extent: Expr

    @property
    def most(self) -> int:
        return greatest(self.extent, {})

    def blocks(self, size: int) -> _Range:
        """A range over its pieces of `size`, of which the last may be short."""
        count = ONE if self.most <= size else simplify((self.extent + (size - 1)) // size, {})
        return _Range(Local(f"{self.var.name}_block"), count)

    def within(self, term: Expr, place: Expr, size: int) -> Expr:
        """The term at a place in one of those pieces, or +0 past the end."""
        term = substitute(term, {self.var: (place := simplify(place, {}))})
        whole = isinstance(self.extent, Const) and self.extent.value % size == 0
        return term if whole else op("if_then_else", place < self.extent, term, const(0, term.dtype))


def _used(*ranges: _Range) -> list[_Range]:
    return [each for each in ranges if each.extent != ONE]


def _index(each: _Range) -> Expr:
    return ZERO if each.extent == ONE else each.var


class _Sum:
    """Makes the stages of one reduction. Each partial sum starts from +0."""

    def __init__(self, name: str, stage: Stage, spatial: Sequence[_Range], summed: Sequence[_Range], store: Store):
        self.name, self.stage, self.spatial, self.result = name, stage, list(spatial), stage.outputs[0]
        # A last axis of one element still counts: padded, it would take the lanes from the axis before it.
        self.summed = [*_used(*summed[:-1]), *summed[-1:]] if self.result.in_lanes else _used(*summed)
        self.store = substitute(store, {each.var: ZERO for each in summed if each.extent == ONE})
        self.stages: list[Stage] = []
        # Where partial sums lie does not change them. Their last axis is the one that runs along memory in the terms.
        moving = [[at for at in load.indices if variables(at)] for load in find(self.store.value, Load)]
        along = variables([places[-1] for places in moving if places]) - {each.var for each in spatial}
        last = [at for at, each in enumerate(spatial) if each.extent != ONE][-1:]
        self.cut = len(spatial) if along & {each.var for each in summed} or not last else last[0]

    def _nest(self, y: Tensor, loops: Sequence[_Range], summed: Sequence[_Range], add: Callable[[Expr], Expr]) -> Body:
        own = tuple(each.var for each in loops if each not in summed)
        ranges = [(each.var, "reduce" if each in summed else "spatial", each.extent) for each in loops]
        init = (Store(y.buffer, own, const(0, y.dtype)),)
        update = (Store(y.buffer, own, add(Load(y.buffer, own))),)
        return block_nest(self.name if y is self.result else y.name, ranges, update, init)

    def _partial(self, name: str, axes: Sequence[_Range], loops: Sequence[_Range], add: Callable[[Expr], Expr]) -> Expr:
        """An element of a new stage with these `axes`. Those of its `loops` that are not among them are summed."""
        y = Tensor(as_shape(each.extent for each in axes), self.result.dtype, name)
        define([y], self._nest(y, loops, [each for each in loops if each not in axes], add))
        self.stages.append(y.op)
        return Load(y.buffer, tuple(each.var for each in axes))

    def _pieces(self, name: str, term: Expr, blocks: _Range, along: _Range, inner: Sequence[_Range]) -> Expr:
        """The sums along one range, for each block and each place in the `inner` ranges."""
        before, after = [*self.spatial[: self.cut], *_used(blocks)], self.spatial[self.cut :]
        axes = [*before, *inner, *after]
        loops = [*axes, along] if after else [*before, along, *inner]
        return self._partial(f"{self.name}_{name}", axes, loops, lambda total: total + term)

    def _shortened(self, term: Expr, along: _Range, inner: Sequence[_Range]) -> tuple[Expr, _Range]:
        """The same sum with at most `CHAIN` terms, each a tree of such chains."""
        while along.most > CHAIN:
            blocks, step = along.blocks(CHAIN), _Range(Local(along.var.name), Const(CHAIN))
            term = along.within(term, blocks.var * CHAIN + step.var, CHAIN)
            term, along = self._pieces("blocks", term, blocks, step, inner), blocks
        return term, along

    def _without(self, term: Expr, along: _Range, inner: Sequence[_Range]) -> Expr:
        """The sum along one range, for each place in the `inner` ones."""
        term, along = self._shortened(term, along, inner)
        return self._pieces("outer", term, _Range(along.var, ONE), along, inner)

    def _without_outer(self, term: Expr, ranges: Sequence[_Range]) -> Expr:
        """The sum along all ranges but the last, one at a time from the outermost."""
        for at, along in enumerate(ranges[:-1]):
            term = self._without(term, along, ranges[at + 1 :])
        return term

    def _finished(self, term: Expr, along: _Range) -> list[Stage]:
        body = self._nest(self.result, [*self.spatial, along], [along], lambda total: total + term)
        read = dict.fromkeys(load.buffer.tensor for load in find(term, Load) if isinstance(load.buffer, Handle))
        return [*self.stages, Stage(tuple(read), self.stage.outputs, body)]

    def blocked(self, term: Expr) -> list[Stage]:
        """A plain sum. The outer axes go first, one at a time, so zeros at the end of any axis change nothing."""
        term, along = self._without_outer(term, self.summed), self.summed[-1]
        if along.most <= LANES:  # each lane would hold one term
            return self._finished(term, along)
        # Term (block * CHAIN + step) * LANES + lane: the steps are summed first, then the blocks, and last the lanes.
        blocks, lanes = along.blocks(LANES * CHAIN), _Range(Local("lane"), Const(LANES))
        steps = along.blocks(LANES).extent
        if blocks.extent != ONE:  # a range of sizes may hold rows that are far shorter than a block
            steps = simplify(op("min", steps, CHAIN), {})
        step = _Range(Local(along.var.name), steps)
        place = (_index(blocks) * CHAIN + step.var) * LANES + lanes.var
        term = along.within(term, place, LANES if blocks.extent == ONE else LANES * CHAIN)
        term = self._pieces("lanes", term, blocks, step, [lanes])
        return self._finished(term if blocks.extent == ONE else self._without(term, blocks, [lanes]), lanes)

    def dot(self) -> list[Stage]:
        """A long dot product, cut along the outermost axis within which there are at most `DOT_HEAD` terms.

        Each head, the whole blocks and the last, short one are stages of their own, so each is a plain contraction.
        """
        sizes = [math.prod(each.most for each in self.summed[at + 1 :]) for at in range(len(self.summed))]
        at = next(at for at, size in enumerate(sizes) if size <= DOT_HEAD)
        outer, along, inner = self.summed[:at], self.summed[at], self.summed[at + 1 :]
        head, size = DOT_HEAD // sizes[at], max(DOT_BLOCK // sizes[at], 1)
        own, zero = Load(self.store.buffer, self.store.indices), const(0, self.result.dtype)

        def chain(name: str, start: Expr, length: Expr, *blocks: _Range) -> Expr:
            step, axes = _Range(Local(along.var.name), simplify(length, {})), [*outer, *blocks, *self.spatial]
            if ZERO in (step.extent, *(each.extent for each in blocks)):
                return zero
            value = substitute(self.store.value, {along.var: simplify(start + step.var, {})})

            def add(total: Expr) -> Expr:
                return rewrite(value, lambda node: total if node == own else None)

            return self._partial(f"{self.name}_{name}", axes, [*axes, step, *inner], add)

        # Along that axis: | head | head | head | head | whole | whole | ... | rest |. Any of them may be empty.
        end = DOT_HEADS * head
        starts, rest = range(0, min(along.most, end), head), op("max", along.extent - end, 0)
        heads = [chain("head", Const(at), op("max", op("min", along.extent - at, head), 0)) for at in starts]
        count, piece = simplify(rest // size, {}), Local("piece")
        blocks = _Range(Local("block"), count)
        whole = chain("whole", blocks.var * size + end, Const(size), blocks)
        term = chain("rest", count * size + end, rest % size)
        if whole is not zero:
            middle = substitute(whole, {blocks.var: piece - len(heads)})
            term = op("if_then_else", piece < count + len(heads), middle, term)
        for at, first in reversed(list(enumerate(heads))):
            term = op("if_then_else", piece <= at, first, term)
        ranges = [*outer, _Range(piece, simplify(count + (len(heads) + 1), {}))]
        return self._finished(*self._shortened(self._without_outer(term, ranges), ranges[-1], []))


def _as_sum(stage: Stage, name: str) -> _Sum | None:
    """The stage as a sum of floats from +0, if it is one."""
    match Nest.of(stage.body[0]) if len(stage.body) == 1 else None:
        case Nest(Block(init=(Store(value=Const(0)),)), _, store) as nest if update := update_of(store):
            if update.op == "add" and update.rounds and store.indices == tuple(loop.var for loop in nest.spatial):
                spatial, summed = ([_Range(x.var, x.extent) for x in loops] for loops in (nest.spatial, nest.reduce))
                return _Sum(name, stage, spatial, summed, store)
    return None


def _keeping_order(stage: Stage) -> Stage:
    """A stage whose sum tells the rules to keep its order. A chain of `fma` says that already."""

    def annotated(stmt: Stmt, around: Loops) -> Stmt:
        if not isinstance(stmt, Block):
            return map_inner(stmt, annotated)
        chained = any(isinstance(x, Store) and isinstance(x.value, Op) and x.value.name == "fma" for x in stmt.body)
        return stmt if chained else stmt.with_annotations({KEEP_ORDER: True})

    return replace(stage, body=map_inner(stage.body, annotated))


def ordered(stage: Stage, chains: Chains | None = None, name: str = "sum") -> list[Stage]:
    """The stages that say in which order an operator's stage adds. The last, `name`, gives its results."""
    if (found := _as_sum(stage, name)) is None:
        return [stage]
    terms, update = math.prod(each.most for each in found.summed), update_of(found.store)
    assert update
    stages, longest = [stage], chains or Chains()
    if found.result.in_lanes:
        if terms > longest.sum and (terms > LANES or (terms and len(found.summed) > 1)):
            stages = found.blocked(update.term)
    elif terms > max(DOT_HEAD, longest.dot):
        stages = found.dot()
    return list(map(_keeping_order, stages)) if chains is None else stages
