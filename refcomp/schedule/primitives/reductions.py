"""Primitives that reshape a reduction."""

from __future__ import annotations

from collections.abc import Collection

from refcomp.analysis.dataflow import StoreBlock, any_precedes
from refcomp.analysis.dependence import Conflict, rounds
from refcomp.analysis.solver import prove
from refcomp.lowering import edit
from refcomp.schedule.primitive import Edit, Refusal, condition, primitive
from refcomp.schedule.primitives import motion
from refcomp.schedule.primitives.loops import rename_blocks
from refcomp.spec.access import Update, accesses, reads_memory, under, update_of
from refcomp.spec.affine import ranges_of
from refcomp.spec.empty_reductions import empty_cases, ends_terms
from refcomp.spec.expr import (
    TRUE,
    ZERO,
    Expr,
    Layout,
    Load,
    Op,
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
from refcomp.spec.ir import Axis, Block, Body, For, Func, Store, nest, statements
from refcomp.spec.names import Namer, unique_names
from refcomp.spec.node import Node, rewrite


@condition("a block within the loop", "Choose one of the block's own loops, from get_loops.")
def block_inside(func: Func, block: Block, loop: For) -> str | None:
    """The block stands within the loop with only loops between them, and where it runs does not depend on data."""
    path = edit.path_to(func, block)[:-1]
    below = next((path[at:] for at, outer in enumerate(path) if isinstance(outer, For) and outer.var == loop.var), [])
    if not below or not all(isinstance(outer, For) for outer in below):
        return f'Block "{block.name}" does not stand directly within {loop.var.name}.'
    if any(map(reads_memory, [block.guard, *block.bindings.values()])):
        return f'Where block "{block.name}" runs depends on data.'
    return None


def copy_before(func: Func, block: Block, loop: For, copy: Block, suffix: str, summed: Collection[Var] = ()) -> Body:
    """A variant of a block, in its own copy of the loops from `loop` in.

    A loop that its axes do not use is left out if it runs once, or if the guard picks its first iteration. The
    variant then runs only where that loop does, unless the loop is among `summed`.
    """
    around = edit.loops_around(func, block)
    outer = edit.loops_around(func, loop)
    loops, used = around[len(outer) :], variables(copy.axes) | variables(copy.body)
    unused = [x for x in loops if x.var not in used and prove(op("eq", x.var, 0), around, conjuncts(copy.guard))]
    start = {each.var: ZERO for each in unused}
    kept = [each.but(extent=substitute(each.extent, start), annotations=()) for each in loops if each.var not in start]
    copies, renamed = Namer(func).copies(kept, suffix)
    conditions = [copy.guard, *(each.extent > 0 for each in unused if each.var not in summed)]
    guard = edit.open_parts(substitute(substitute(tuple(conditions), start), renamed), [*outer, *copies])
    return nest(copies, (substitute(copy, renamed).but(guard=guard),))


@condition("an init that can run first", "Choose a loop further in, within which each element is reduced once.")
def early_init(func: Func, block: Block, loop: For) -> Conflict | None:
    """Within the loop, nothing touches an element before an init that writes it, or writes what an init then reads."""
    inside, depth = under(accesses(func), loop), len(edit.loops_around(func, loop))
    own = {id(stmt) for stmt in statements(block.init)}
    init = [access for access in inside if id(access.stmt) in own and block in access.blocks]
    return any_precedes([access for access in inside if access not in init], init, depth)


def _may_be_empty(func: Func, block: Block) -> frozenset[Var]:
    """The reduce loops of a block whose init runs even if they give it no term. Empty if they always give one."""
    return next((case.summed for case in empty_cases(func) if case.block.name == block.name), frozenset())


def _without_limits(func: Func, block: Block, summed: Collection[Var]) -> Expr:
    """A block's guard, but for the parts that only say where its terms end."""
    ranges = ranges_of(edit.loops_around(func, block))
    return all_of(part for part in conjuncts(block.guard) if not ends_terms(part, summed, ranges))


def _with_init_before(func: Func, block: Block, loop: For, init: Body, update: Body) -> Func:
    """Replace a loop by an init and an update. If a reduce loop around them may be empty, it gets the init too."""
    after = edit.replace(func, loop, init + update)
    outer = [each for each in edit.loops_around(func, loop) if each.var in _may_be_empty(func, block)]
    # A stand-in block with the same init shows where the rule for empty reductions would have run it.
    axes = tuple(Axis(Var(f".{each.var.name}"), "reduce", each.extent, each.var) for each in outer)
    stand_in = Block("", axes, (), init=substitute(init, {each.var: ZERO for each in outer}))
    for case in empty_cases(edit.replace(func, loop, stand_in)):
        if case.block is stand_in:
            name = Namer(after).block(f"{block.name}_empty")
            ahead = rename_blocks(case.body, {each.name: name for each in edit.blocks_in(case.body)})
            after = edit.replace(after, case.before, (*ahead, edit.loop_named(after, case.before.var.name)))
    return unique_names(after)


def hoisted_init(func: Func, block: Block, loop: For) -> Body:
    """A block's init as a nest of its own, to stand before a loop."""
    early_init(func, block, loop)
    first = all_zero(axis.value for axis in block.reduce_axes)
    body = substitute(block.init, {axis.var: ZERO for axis in block.reduce_axes})
    # With no terms, the init must still run, so limits on the terms do not guard it.
    summed = _may_be_empty(func, block)
    guard = all_of([_without_limits(func, block, summed), first])
    init = Block(Namer(func).block(f"{block.name}_init"), block.other_axes, body, guard)
    return copy_before(func, block, loop, init, "_init", summed)


@primitive(needs=[block_inside, early_init])
def decompose_reduction(func: Func, block: Block, loop: For) -> Edit:
    """Move a block's init to just before a loop. "C" becomes "C_update", and the block returned is "C_init"."""
    if not block.init:
        raise Refusal(f'Block "{block.name}" has no init.', "Give a reduction that is not decomposed yet.")
    block_inside(func, block, loop)
    init, name = hoisted_init(func, block, loop), Namer(func).block(f"{block.name}_update")
    update = edit.replace(func.but(body=(loop,)), block, block.but(name=name, init=())).body
    after = _with_init_before(func, block, loop, init, update)
    return Edit(after, edit.blocks_in(init)[0], renamed={block.name: name})


@condition("an update that can be regrouped", "Write the update as x = x + term, or with *, min, max, &, | or ^.")
def regroupable_update(found: StoreBlock) -> str | None:
    """The block accumulates a term into one element, by an operation that is associative and commutative."""
    return None if update_of(found.store) else f"In {found.store}, the order of the terms matters."


def _reduce_loops(found: StoreBlock) -> list[For]:
    summed = variables([axis.value for axis in found.block.reduce_axes])
    return [loop for loop in found.write.loops if loop.var in summed]


@condition(
    "loops that are either spatial or reducing", "Apply rfactor before fusing the two kinds, and before compute_at."
)
def separate_loops(found: StoreBlock, loop: For) -> str | None:
    """The loop, and every other that moves a reduce axis, holds only the block and moves none of its other axes.

    The init runs when they are all 0, and at no other time.
    """
    block, loops = found.block, _reduce_loops(found)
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


@primitive(needs=[motion.one_store, regroupable_update, separate_loops, motion.pure_block], exact=False)
def rfactor(func: Func, loop: For, factor_axis: int) -> Edit:
    """Give each iteration of a reduce loop its own partial result, and combine those afterwards.

    They go in a new buffer, with the loop as axis `factor_axis`. The block returned, "C_rf", computes them from the
    operation's identity, and "C" combines them from the old init. It rounds for a floating-point sum or product.
    """
    block = next(iter(edit.children_of(loop)), Block("", (), ()))
    found, namer = motion.store_block(func, block), Namer(func)
    regroupable_update(found)
    update = update_of(found.store)
    assert update
    separate_loops(found, loop)
    store, rank = found.store, len(found.store.indices)
    if not -rank - 1 <= factor_axis <= rank:
        raise Refusal(f"factor_axis is {factor_axis}.", f"Give one from {-rank - 1} to {rank}.")
    start = block.init or (store.but(value=const(0, store.buffer.dtype)),)  # a bare accumulation must be as regular
    alone = Func(func.name, func.params, nest(found.write.loops, (block.but(init=start),)))
    motion.pure(alone, block)
    # for k0, k1: C += A[k0, k1]  becomes
    # for k0, k1: C_rf[k1] += A[k0, k1];  for k1: C += C_rf[k1]
    at = factor_axis % (rank + 1)
    shape = (*store.buffer.shape[:at], loop.extent, *store.buffer.shape[at:])
    buffer = store.buffer.but(name=namer.name(f"{store.buffer.name}_rf"), shape=shape, layout=Layout())
    namer.not_axes |= {axis.var.name for axis in block.other_axes}
    lane = Axis(namer.axis(f"v{loop.var.name}"), "spatial", loop.extent, loop.var)
    partial = buffer[(*store.indices[:at], lane.var, *store.indices[at:])]
    loops, summed = edit.own_loops(func, block), _reduce_loops(found)
    others = {each.var: ZERO for each in summed}
    guard = substitute(_without_limits(func, block, others), others)  # with no terms, the partials are the identity
    guard = edit.open_parts([guard], [each for each in found.write.loops if each.var not in others])
    partials = _partials(found, update, namer, lane, partial).but(guard=guard)
    copies, renamed = namer.copies(loops)
    total = store.but(value=op(update.op, store.buffer[store.indices], partial))
    combine = block.but(axes=(lane.but(kind="reduce"), *block.other_axes), body=(total,), guard=guard)
    combine = combine.but(init=substitute(block.init, {axis.var: ZERO for axis in block.reduce_axes}))
    kept = [each for each in loops if each.var == loop.var or each.var not in others]
    after = edit.replace(func, loops[0], nest(copies, (substitute(partials, renamed),)) + nest(kept, (combine,)))
    return Edit(after.but(scratch=(*func.scratch, buffer)), partials, rounds=rounds(found.write))


def _partials(found: StoreBlock, update: Update, namer: Namer, lane: Axis, partial: Load) -> Block:
    """The block that computes partial results. Where the guard would skip a term, the term is the identity."""
    block, store = found.block, found.store
    loops = [loop for loop in _reduce_loops(found) if loop.var != lane.value]
    terms = [Axis(namer.axis(f"v{loop.var.name}"), "reduce", loop.extent, loop.var) for loop in loops]
    names: dict[Var, Expr] = {axis.value: axis.var for axis in (lane, *terms) if isinstance(axis.value, Var)}
    test = all_of(part for part in conjuncts(block.guard) if not variables(part).isdisjoint(names))
    nothing = update.identity
    term = update.term if test == TRUE else op("if_then_else", test, update.term, nothing)
    value = op(update.op, partial, term) if terms else term
    # Keep the update as it was written, so that an fma stays one.
    if terms and test == TRUE:
        value = edit.redirect(store.value, store.buffer, partial.buffer, lambda _: partial.indices)
    value = substitute(substitute(value, {axis.var: axis.value for axis in block.reduce_axes}), names)
    init = (Store(partial.buffer, partial.indices, nothing),) if terms else ()
    body = (Store(partial.buffer, partial.indices, value),)
    return Block(namer.block(f"{block.name}_rf"), (lane, *block.other_axes, *terms), body, init=init)


@primitive(exact=False)
def contract(func: Func, block: Block) -> Edit:
    """Turn each floating-point `a * b + c` in a block into one `fma`, which rounds once."""

    def change(node: Node) -> Node | None:
        if isinstance(node, Op) and node.name == "add" and node.dtype.is_float:
            for addend, product in (node.args, node.args[::-1]):
                if isinstance(product, Op) and product.name == "mul":
                    return op("fma", *product.args, addend)
        return None

    new = rewrite(block, change)
    return Edit(edit.replace(func, block, new), rounds=new is not block)
