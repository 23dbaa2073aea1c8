"""Cuts a reduction into partial results and merges them again: the edit behind `rfactor`, and behind some binds."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from refcomp.analysis.dataflow import StoreBlock
from refcomp.analysis.reducers import Reducer, assignments, reducers, replaced
from refcomp.analysis.solver import prove
from refcomp.lowering import edit
from refcomp.schedule.primitive import Edit, Refusal, condition
from refcomp.schedule.primitives import motion
from refcomp.spec.affine import ranges_of
from refcomp.spec.dtypes import INDEX
from refcomp.spec.empty_reductions import ends_terms
from refcomp.spec.expr import (
    ONE,
    TRUE,
    ZERO,
    Buffer,
    Const,
    Expr,
    Load,
    Var,
    all_of,
    all_zero,
    conjuncts,
    const,
    only_sizes,
    op,
    substitute,
    variables,
)
from refcomp.spec.ir import Axis, Block, Body, For, Func, If, Let, LoopKind, Store, nest, statements_of
from refcomp.spec.names import Namer, unique_names


def without_limits(func: Func, block: Block, summed: Collection[Var]) -> Expr:
    """A block's guard, but for the parts that only say where its terms end."""
    ranges = ranges_of(edit.loops_around(func, block))
    return all_of(part for part in conjuncts(block.guard) if not ends_terms(part, summed, ranges))


@condition("an update that can be regrouped", "Keep the terms in order, and run the spatial loops in parallel instead.")
def regroupable_update(block: Block) -> str | None:
    """The block accumulates by +, *, min, max, &, | or ^, or has an init and several outputs that merge.

    Those are several such updates, a selection such as argmax, an online softmax, or Welford's variance with its count.
    """
    return None if reducers(block) else f'The update of block "{block.name}" is not known to be associative.'


def _reduce_loops(found: StoreBlock, loop: For) -> list[For]:
    """The loops that move a reduce axis. `loop` counts too if it runs once and moves nothing."""
    summed = variables([axis.value for axis in found.block.reduce_axes])
    idle = summed and loop.extent == ONE and loop.var not in variables(found.block.axes)
    return [each for each in found.write.loops if each.var in summed or (idle and each.var == loop.var)]


@condition(
    "loops that are either spatial or reducing", "Apply rfactor before fusing the two kinds, and before compute_at."
)
def separate_loops(found: StoreBlock, loop: For) -> str | None:
    """The loop, and every other that moves a reduce axis, holds only the block and moves none of its other axes.

    The init runs when they are all 0, and at no other time.
    """
    block, loops = found.block, _reduce_loops(found, loop)
    summed, own = {each.var for each in loops}, {each.var for each in edit.own_loops(found.func, block)}
    spatial = variables([axis.value for axis in block.other_axes])
    spatial |= variables([each.extent for each in found.write.loops if each.var not in summed])
    if loop.var not in summed or not summed <= own or summed & spatial:
        return f'{loop.var.name} or another loop of block "{block.name}" is not its own reduce loop alone.'
    mixed = [part for part in conjuncts(block.guard) if variables(part) & summed] + [each.extent for each in loops]
    mixed += [axis.value for axis in block.reduce_axes]
    for part in mixed:
        if not only_sizes(part, besides=summed) or not only_sizes(loop.extent):
            return f"{part} ties the reduction to another loop."
    # The partial results start where the loops are all 0, so the old init must have run just there.
    start = {var: ZERO for var in summed}
    tests = [all_zero(values) for values in ([axis.value for axis in block.reduce_axes], summed)]
    first = substitute(all_of([tests[0], block.guard, *(each.extent > 0 for each in loops)]), start)
    around, given = found.write.loops, found.write.conditions
    if not prove(first, around, given) or not prove(tests[1], around, [*given, tests[0]]):
        return f'The first term of block "{block.name}" is not the one where its reduce loops are all 0.'
    return None


CONDITIONS = (motion.plain_outputs, regroupable_update, separate_loops, motion.pure_block)


def _stores(values: Mapping[Load, Expr]) -> Body:
    return tuple(Store(target.buffer, target.indices, value) for target, value in values.items())


def _at_once(namer: Namer, values: Mapping[Load, Expr]) -> Body:
    """Statements that work out every value before they store any."""
    if len(values) == 1:
        return _stores(values)
    names = {target: Var(namer.name(f"v_{target.buffer.name}"), target.dtype) for target in values}
    return reduce(lambda body, x: (Let(names[x], values[x], body),), reversed(names), _stores(names))


@dataclass(frozen=True)
class _Factored:
    """A reduction as two blocks, which stand in the old loops. `parts` has the partial result of each output."""

    partials: Block
    total: Block
    groups: Sequence[Reducer]
    parts: Mapping[Load, Load]
    scratch: tuple[Buffer, ...]
    summed: frozenset[Var]

    def merged(self, one: Mapping[Load, Expr], other: Mapping[Load, Expr]) -> dict[Load, Expr]:
        """Each output's value when two results are merged."""
        sides = [[tuple(side[x] for x in group.state) for side in (one, other)] for group in self.groups]
        values = [value for group, pair in zip(self.groups, sides, strict=True) for value in group.merge(*pair)]
        return dict(zip(self.parts, values, strict=True))


def _checked(func: Func, loop: For, namer: Namer) -> tuple[StoreBlock, Sequence[Reducer]]:
    """The reduction under a loop, if its terms can be taken in parts."""
    block = next(iter(edit.children_of(loop)), Block("", (), ()))
    groups = reducers(block)
    if groups and statements_of(block, If) and (values := assignments(block.body)):  # so that each run stores
        func = edit.replace(func, block, block.but(body=_at_once(namer, values)))
    found = motion.outputs(func, block)[0]
    regroupable_update(block)
    separate_loops(found, loop)
    start = block.init or (found.store.but(value=const(0, found.store.buffer.dtype)),)  # a bare one must be as regular
    motion.pure_outputs(Func(func.name, func.params, nest(found.write.loops, (found.block.but(init=start),))), block)
    return found, groups


def _factored(func: Func, loop: For, factor_axis: int, namer: Namer, scope: str = "") -> _Factored:
    """`for k0, k1: C += A[k0, k1]` becomes `for k0, k1: C_rf[k1] += A[k0, k1]` and `for k1: C += C_rf[k1]`."""
    found, groups = _checked(func, loop, Namer(func))
    block, indices, summed = found.block, found.store.indices, _reduce_loops(found, loop)
    if not -len(indices) - 1 <= factor_axis <= len(indices):
        raise Refusal(f"factor_axis is {factor_axis}.", f"Give one from {-len(indices) - 1} to {len(indices)}.")
    at, now = factor_axis % (len(indices) + 1), reduce(lambda n, each: n * each.extent + each.var, summed, ZERO)
    positions = {
        group: Buffer(namer.name(f"{buffer.name}_position"), buffer.shape, INDEX, scope or buffer.scope)[indices]
        for group in groups
        if group.tie is not None and (buffer := group.state[0].buffer)
    }
    groups = [x.with_position(positions[x], edit.simplified(now, summed)) if x in positions else x for x in groups]
    buffers = {}
    for own in (own for group in groups for own in group.state):
        old, name = own.buffer, namer.name(f"{own.buffer.name}_rf")
        buffers[own] = Buffer(name, (*old.shape[:at], loop.extent, *old.shape[at:]), old.dtype, scope or old.scope)
    namer.not_axes |= {axis.var.name for axis in block.other_axes}
    lane = Axis(namer.axis(f"v{loop.var.name}"), "spatial", loop.extent, loop.var)
    parts = {own: buffer[(*indices[:at], lane.var, *indices[at:])] for own, buffer in buffers.items()}
    first = {each.var: ZERO for each in summed}
    guard = substitute(without_limits(func, block, first), first)  # with no terms, the partials are as they start
    guard = edit.open_parts([guard], [each for each in found.write.loops if each.var not in first])
    partials = _partials(block, [x for x in summed if x.var != loop.var], groups, namer, lane, parts).but(guard=guard)
    init = substitute(block.init, {axis.var: ZERO for axis in block.reduce_axes})
    init += _stores(dict.fromkeys(positions.values(), const(-1)))
    total = block.but(axes=(lane.but(kind="reduce"), *block.other_axes), guard=guard, init=init)
    scratch = *func.scratch, *buffers.values(), *(held.buffer for held in positions.values())
    result = _Factored(partials, total, groups, parts, scratch, frozenset(first))
    body = _at_once(namer, result.merged({own: own for own in parts}, parts))
    return replace(result, total=total.but(body=body))


def _partials(
    block: Block, loops: Sequence[For], groups: Sequence[Reducer], namer: Namer, lane: Axis, parts: Mapping[Load, Load]
) -> Block:
    """The block that computes partial results over the other reduce `loops`. It tests the old guard for each term."""
    terms = [Axis(namer.axis(f"v{loop.var.name}"), "reduce", loop.extent, loop.var) for loop in loops]
    names: dict[Var, Expr] = {axis.value: axis.var for axis in (lane, *terms) if isinstance(axis.value, Var)}
    test = all_of(part for part in conjuncts(block.guard) if not variables(part).isdisjoint(names))
    zeros = {axis.var: ZERO for axis in block.reduce_axes}
    starts = {own: substitute(x, zeros) for group in groups for own, x in zip(group.state, group.start, strict=True)}
    old: Mapping[Load, Expr] = parts if terms else starts
    values = {}
    for group in groups:
        for own, value in zip(group.state, group.update, strict=True):
            if group.plain and (test != TRUE or not terms):  # otherwise it stays as written, so that an fma stays one
                term = group.plain.term if test == TRUE else op("if_then_else", test, group.plain.term, starts[own])
                value = op(group.plain.op, own, term) if terms else term
            for each in () if group.plain else (group.test, test):
                value = value if each == TRUE else op("if_then_else", each, value, own)
            value = substitute(replaced(value, old), {axis.var: axis.value for axis in block.reduce_axes})
            values[parts[own]] = substitute(value, names)
    init = _stores({parts[own]: start for own, start in starts.items()}) if terms else ()
    # As in TVM, the new reduce axes stand where the old ones began, which decides the order of compute_at's loops.
    at = block.axes.index(block.reduce_axes[0])
    axes = lane, *block.other_axes[:at], *terms, *block.other_axes[at:]
    return Block(namer.block(f"{block.name}_rf"), axes, _at_once(namer, values), init=init)


def in_parts(func: Func, loop: For, factor_axis: int) -> Edit:
    """A nest that computes partial results along `loop`, and then one that merges them."""
    done = _factored(func, loop, factor_axis, namer := Namer(func))
    copies, renamed = namer.copies(loops := edit.own_loops(func, done.total))
    kept = [each for each in loops if each.var == loop.var or each.var not in done.summed]
    body = nest(copies, (substitute(done.partials, renamed),)) + nest(kept, (done.total,))
    after = edit.replace(func, loops[0], body).but(scratch=done.scratch)
    return Edit(after, done.partials, rounds=any(group.rounds for group in done.groups))


def across_threads(func: Func, loop: For, thread: str) -> Edit:
    """Bind a reduce loop: each thread keeps a partial result, and the threads merge those as a tree."""
    done = _factored(func, loop, -1, namer := Namer(func), "local")
    loops, (lane, *axes) = edit.own_loops(func, done.total), done.total.axes
    loops = loops[next(at for at, each in enumerate(loops) if each.var in done.summed) :]
    bound, spatial = loop.but(kind=LoopKind.BOUND, thread=thread), [x for x in loops if x.var not in done.summed]
    body, left = nest([bound if x.var == loop.var else x for x in loops], (done.partials,)), loop.extent
    while isinstance(left, Const) and left.value > 1:  # each round merges lane i + half into lane i
        half = (left + 1) // 2
        far = {own: substitute(part, {lane.var: lane.var + half}) for own, part in done.parts.items()}
        values = {done.parts[own]: value for own, value in done.merged(done.parts, far).items()}
        name, near = namer.block(f"{done.total.name}_merge"), lane.but(kind="spatial", extent=left - half)
        merge = Block(name, (near, *axes), _at_once(namer, values), done.total.guard)
        body, left = body + nest([*spatial, bound.but(extent=left - half, annotations=())], (merge,)), half
    body += nest([*spatial, For(loop.var, left, ())], (done.total.but(axes=(lane.but(extent=left), *axes)),))
    after = unique_names(edit.replace(func, loops[0], body).but(scratch=done.scratch))
    return Edit(after, rounds=any(group.rounds for group in done.groups))
