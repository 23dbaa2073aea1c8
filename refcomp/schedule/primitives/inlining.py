"""Primitives that put one block's expression into another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from refcomp.analysis.dataflow import StoreBlock, box_loops, changed_input
from refcomp.analysis.faults import describe
from refcomp.analysis.reducers import assignments
from refcomp.analysis.solver import counterexample, prove
from refcomp.lowering import edit
from refcomp.schedule.primitive import Edit, condition, primitive
from refcomp.schedule.primitives import motion, regions
from refcomp.spec.access import Access, accesses, in_bounds, update_of
from refcomp.spec.expr import ZERO, Buffer, Expr, Load, Op, Var, all_equal, all_of, in_range, substitute
from refcomp.spec.ir import Block, Call, Func, Store, loaded, written
from refcomp.spec.node import Tree, find, rewrite


def _replace_loads(tree: Tree, buffer: Buffer, value_at: Callable[[Sequence[Expr]], Expr]) -> Tree:
    return rewrite(tree, lambda x: value_at(x.indices) if isinstance(x, Load) and x.buffer == buffer else None)


def _axes_at(found: StoreBlock, indices: Sequence[Expr]) -> dict[Var, Expr]:
    """The values of the axes at which a block writes an element."""
    stored = found.store.indices
    plain = {axis.var: indices[stored.index(axis.var)] for axis in found.spatial if axis.var in stored}
    guess = {} if len(plain) == len(found.spatial) else regions.solved(found.spatial, stored, indices)
    return {axis.var: plain.get(axis.var, guess.get(axis, ZERO)) for axis in found.spatial}


def _as_one_store(func: Func, block: Block) -> tuple[Func, Block]:
    """A block with its named values and branches written out, and an init that always runs, if one store is left."""
    if block.reduce_axes or [type(stmt) for stmt in block.init + block.body] == [Store]:
        return func, block
    stores = tuple(
        Store(x.buffer, x.indices, value) for x, value in (assignments(block.init + block.body) or {}).items()
    )
    new = block.but(init=(), body=stores) if len(stores) == 1 else block
    return edit.replace(func, block, new), new


@condition("a block that is one expression", "Try compute_at, which keeps the buffer but shrinks it.")
def one_expression(found: StoreBlock) -> str | None:
    """The block has no init, writes scratch that no instruction reads, and its axes follow from the element."""
    name, buffer = f'Block "{found.block.name}"', found.store.buffer
    if found.block.init:
        return f"{name} is a reduction into {buffer[found.store.indices]}."
    if buffer in found.func.params:
        return f"{name} writes the parameter {buffer.name}."
    for read in found.readers:
        if isinstance(read.stmt, Call):
            return f"{read.stmt.instruction.name} reads {buffer.name} from memory."
    again = _axes_at(found, found.store.indices)
    if not prove(all_equal(again, again.values()), box_loops(found.spatial)):
        return f"The axes cannot be worked out from the indices of {buffer[found.store.indices]}."
    return None


@condition("reads that are in bounds", "Keep the block, so that the fault is caught when the program runs.")
def bounded_reads(found: StoreBlock) -> str | None:
    """Each read of the buffer is in bounds, or else the expression makes the same fault in one of its own loads."""
    # In `B[i] = A[i]` with equal shapes, a read of B[n] becomes one of A[n], which traps as well. Such an axis needs no
    # proof.
    own = [access for access in accesses(found.store) if not access.writes and not access.conditions]
    limits = {pair for access in own for pair in zip(access.indices, access.buffer.shape, strict=True)}
    shape = found.store.buffer.shape
    axes = [at for at, pair in enumerate(zip(found.store.indices, shape, strict=True)) if pair not in limits]
    part = found.store.buffer.but(shape=tuple(shape[at] for at in axes))
    for read in found.readers:
        inside = in_bounds(part, [read.indices[at] for at in axes])
        if point := counterexample(inside, read.loops, read.static_conditions):
            return f"{describe(read, point)}, which is out of bounds."
    return None


def check_copy(found: StoreBlock) -> None:
    """Refuse unless each read of a pure block's buffer gets the value that its expression has at that read."""
    depth = motion.scope_depth(found)
    motion.ready_values(found, found.readers, depth)
    loads = find(found.store.value, Load)
    # The expression's loads as they would be at each reader. No write may come between those and the present ones.
    there: list[Access] = []
    for read in found.readers:
        axes = _axes_at(found, read.indices)
        there += [replace(read, buffer=load.buffer, indices=substitute(load.indices, axes)) for load in loads]
    motion.unchanged_inputs([(found.func, found.inputs + there)], depth)


@primitive(needs=[*motion.PURE, one_expression, bounded_reads, motion.ready_values, motion.unchanged_inputs])
def compute_inline(func: Func, block: Block) -> Func:
    """Put a block's expression in the place of each read of its result, and drop the block."""
    func, block = _as_one_store(func, block)
    found = motion.pure(func, block)
    one_expression(found)
    bounded_reads(found)
    check_copy(found)
    buffer, value = found.store.buffer, found.store.value
    after = _replace_loads(edit.replace(func, block, ()), buffer, lambda at: substitute(value, _axes_at(found, at)))
    return edit.without_alloc(after, buffer)


@condition("one producer", "Try reverse_compute_at, or compute_inline on the producers.")
def one_producer(consumer: StoreBlock, producers: Sequence[Block]) -> str | None:
    """The block has no init, and is the only reader of one earlier block's scratch, always at the same indices."""
    name = f'Block "{consumer.block.name}"'
    if consumer.block.init or len(producers) != 1:
        return f"{name} {'is a reduction' if consumer.block.init else f'has {len(producers)} producers'}."
    reads = [access for access in accesses(consumer.func) if not access.writes]
    for buffer in written(producers[0]):
        places = {load.indices for load in find(consumer.store, Load) if load.buffer == buffer}
        others = [x for x in reads if x.buffer == buffer and x.block not in (consumer.block, producers[0])]
        if len(places) != 1 or others or buffer in consumer.func.params:
            return f"{buffer.name} is a parameter, or is read by other blocks or at several places."
    return None


def _beside(consumer: StoreBlock, producer: StoreBlock) -> tuple[dict[Var, Expr], Expr]:
    """The consumer's axes where it reads what the producer writes, and the guard on them, in the producer's axes."""
    load = next(load for load in find(consumer.store, Load) if load.buffer == producer.store.buffer)
    guess = regions.solved(consumer.block.axes, load.indices, producer.store.indices)
    values = {axis.var: guess.get(axis, ZERO) for axis in consumer.block.axes}
    loops = box_loops(producer.block.axes)
    values = {var: edit.simplified(value, loops) for var, value in values.items()}
    limits = [in_range(axis.var, axis.extent) for axis in consumer.block.axes]
    same = all_equal(substitute(load.indices, values), producer.store.indices)
    own = substitute((*limits, regions.guard_in_axes(consumer.block)), values)
    return values, edit.open_parts([*own, same], loops)


@primitive(needs=[motion.one_store, *motion.MOVE, one_producer, one_expression])
def reverse_compute_inline(func: Func, block: Block) -> Func:
    """Make a block's only producer compute the block's result in place of its own, and drop the block."""
    func, block = _as_one_store(func, block)
    consumer, producers = motion.pure(func, block), edit.producers(func, block)
    made = [each for each in producers if not written(each) & set(func.params)] or producers
    one_producer(consumer, made)
    func, host = _as_one_store(func, made[0])
    consumer, producer = motion.pure(func, block), motion.pure(func, host)
    one_expression(producer)
    values, guard = _beside(consumer, producer)
    guard = all_of([host.guard, substitute(guard, host.bindings)])
    axes = tuple(axis.but(value=substitute(values[axis.var], host.bindings)) for axis in block.axes)
    # It is proved as two steps: the consumer moves to just after the producer, which is then inlined into it.
    moved = edit.replace(edit.replace(func, block, ()), host, (host, block.but(axes=axes, guard=guard)))
    motion.check_move(consumer, moved, block)
    check_copy(motion.store_block(moved, host))
    body = _replace_loads(substitute(block.body, values), producer.store.buffer, lambda _: producer.store.value)
    merged = edit.tidy(host.but(body=body, guard=guard), edit.loops_around(func, host))
    return edit.without_alloc(edit.replace(edit.replace(func, block, ()), host, merged), producer.store.buffer)


@condition("an epilogue that adds to a sum", "Try reverse_compute_at, which runs any epilogue on the finished sum.")
def added_term(reduction: StoreBlock, epilogue: StoreBlock) -> str | None:
    """The first block is a sum with an init, and the second copies that sum or adds something else to it."""
    update, others = update_of(reduction.store), _added(epilogue.store, reduction.store.buffer)
    if not reduction.block.init or update is None or update.op != "add":
        return f'Block "{reduction.block.name}" is not a sum with an init.'
    if others is None or reduction.store.buffer in loaded(others):
        return f"{epilogue.store.value} is not the sum plus another term, so it would act on partial sums."
    return changed_input([(reduction.func, reduction.inputs)], 0)


def _added(store: Store, buffer: Buffer) -> list[Expr] | None:
    """What a store adds to an element of `buffer`, or None if it does anything else."""
    terms = list(store.value.args) if isinstance(store.value, Op) and store.value.name == "add" else [store.value]
    own = [at for at, term in enumerate(terms) if isinstance(term, Load) and term.buffer == buffer]
    return terms[: own[0]] + terms[own[0] + 1 :] if own else None


@primitive(needs=[motion.one_store, *motion.MOVE, one_producer, added_term], exact=False)
def fuse_reduction_epilogue(func: Func, reduction_block: Block, epilogue_block: Block) -> Edit:
    """Where an epilogue adds a term to a sum, start the sum from that term and write it to the epilogue's buffer."""
    reduction, epilogue = motion.pure(func, reduction_block), motion.pure(func, epilogue_block)
    added_term(reduction, epilogue)
    one_producer(epilogue, [reduction_block])
    motion.ready_values(reduction, reduction.readers, 0)
    values, guard = _beside(epilogue, reduction)
    partial, target = reduction.store.buffer, substitute(epilogue.store, values)
    (start,) = reduction_block.init
    assert isinstance(start, Store)
    added = _added(target, partial) or []
    init = start.but(value=sum(added, start=start.value))
    guard = all_of([reduction_block.guard, substitute(guard, reduction_block.bindings)])
    fused = reduction_block.but(init=(init,), guard=guard)
    fused = edit.redirect(fused, partial, target.buffer, lambda _: target.indices)
    after = edit.without_alloc(edit.replace(edit.replace(func, epilogue_block, ()), reduction_block, fused), partial)
    motion.check_move(epilogue, after, fused, [access for access in epilogue.inputs if access.buffer != partial])
    return Edit(after, rounds=partial.dtype.is_float and bool(added))
