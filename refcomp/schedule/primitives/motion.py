"""The legality of code motion. Every primitive that moves, inlines or copies a block asks these conditions.

A pure block gives each element a value that depends on its inputs alone. So it may run anywhere, and any number of
times, if those inputs are the same there, and each element is finished before it is read.
"""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.analysis import dataflow
from refcomp.analysis.dependence import rounds
from refcomp.analysis.faults import describe
from refcomp.analysis.reducers import in_any_order
from refcomp.schedule.primitive import condition
from refcomp.spec.access import Access
from refcomp.spec.ir import Block, Func


@condition("a pure block", "Take this step before those that decompose, partition or blockize, or cache_write first.")
def pure_block(found: dataflow.StoreBlock) -> str | None:
    """The block alone writes its buffer, and gives each element a value that depends only on its axes and inputs.

    If it has an init, then that runs first, and each term is added once.
    """
    return found.impurity


@condition("a block of stores", "Take this step before blockize and tensorize, or give each store its own block.")
def plain_outputs(func: Func, block: Block) -> str | None:
    """The block's body is stores and named values. It touches one element of each output, at the same indices."""
    found = dataflow.StoreBlock.outputs(func, block)
    return None if found else f'The body of block "{block.name}" does more than store one element of each output.'


def outputs(func: Func, block: Block) -> list[dataflow.StoreBlock]:
    """Each output of the block as it stands in `func`."""
    plain_outputs(func, block)
    return dataflow.StoreBlock.outputs(func, block)


def pure_outputs(func: Func, block: Block) -> list[dataflow.StoreBlock]:
    """Each output of the block as it stands in `func`, which must be pure."""
    for each in (found := outputs(func, block)):
        pure_block(each)
    return found


@condition("a block of one store", "Take this step before blockize and tensorize, or give each store its own block.")
def one_store(func: Func, block: Block) -> str | None:
    """The block's body is a single store."""
    return None if dataflow.StoreBlock.of(func, block) else f'The body of block "{block.name}" is not a single store.'


def store_block(func: Func, block: Block) -> dataflow.StoreBlock:
    """The block as it stands in `func`, which must be one store."""
    one_store(func, block)
    found = dataflow.StoreBlock.of(func, block)
    assert found
    return found


def pure(func: Func, block: Block) -> dataflow.StoreBlock:
    """The block as it stands in `func`, which must be pure."""
    pure_block(found := store_block(func, block))
    return found


@condition("unchanged inputs", "Choose a loop on the same side of that write, or copy the input with cache_read.")
def unchanged_inputs(sides: Sequence[dataflow.Reads], depth: int) -> str | None:
    """No write to an input comes between the old place of a read and its new place, unless it repeats a value."""
    return dataflow.changed_input(sides, depth)


@condition("values that are ready when read", "Choose an outer loop, or move the other readers under this one first.")
def ready_values(producer: dataflow.StoreBlock, reads: Sequence[Access], depth: int) -> str | None:
    """Every element that is read was written before, and its reduction has finished."""
    return dataflow.unfinished(producer, reads) or dataflow.unwritten(producer.func, reads, depth)


@condition(
    "the same results", "Choose a loop whose iterations together use every element, or reverse_compute_at the consumer."
)
def same_results(old: dataflow.StoreBlock, new: dataflow.StoreBlock) -> str | None:
    """A block that writes a parameter writes the same elements of it as before."""
    for first, second, change in ((new, old, "would no longer"), (old, new, "did not before")):
        if point := dataflow.unmatched(second.write, first.write, 0):
            return f"{describe(second.write, point)}, which it {change}."
    return None


@condition("safe accesses", "Choose another loop, or split so that the tiles divide the extent.")
def safe_accesses(func: Func, found: Sequence[Access]) -> str | None:
    """What a step adds to the program is in bounds, and reads no scratch that is unwritten."""
    return dataflow.faulty(func, found)


@condition("terms in the same order", "Move the block before reordering its reduce loops or its axes.")
def ordered_terms(old: dataflow.StoreBlock, new: dataflow.StoreBlock) -> str | None:
    """The terms of a reduction keep their order, unless it is a sum, a product, a minimum, a maximum or the like."""
    if not old.reduce or in_any_order(old.block) or (old.in_order and new.in_order):
        return None
    return f"The new loops would change the order of the terms in {old.store}."


PURE = (one_store, pure_block)
MOVE = (pure_block, unchanged_inputs, ready_values, same_results, safe_accesses)


def scope_depth(producer: dataflow.StoreBlock, others: Sequence[Access] = ()) -> int:
    """How many loops stand around the producer, its readers and `others`, with its buffer private to them."""
    if producer.store.buffer in producer.func.params:
        return 0
    depth = min(dataflow.common_depth([producer.write, *producer.readers, *others]), producer.depth)
    while depth and dataflow.unwritten(producer.func, producer.readers, depth):
        depth -= 1
    return depth


def check_move(old: dataflow.StoreBlock, after: Func, block: Block, moved: Sequence[Access] | None = None) -> bool:
    """Refuse unless `block` in `after` does the work of the pure block `old`. Returns whether that rounds.

    `moved` are the reads that go with it, if not all of them.
    """
    moved = old.inputs if moved is None else moved
    new = next(each for each in pure_outputs(after, block) if each.store.buffer == old.store.buffer)
    # Nothing passes between iterations of these outer loops, so each question is asked within one.
    depth = min(scope_depth(old, [new.write]), new.depth)
    is_output = old.store.buffer in after.params
    ready_values(new, new.readers, depth)
    # The old place is proved too. A reader that saw a stale or unwritten value there would now see another.
    ready_values(old, old.readers, depth)
    if is_output:
        same_results(old, new)
    buffers = {access.buffer for access in moved}
    inputs = [access for access in new.inputs if access.buffer in buffers]
    unchanged_inputs([(old.func, moved), (after, inputs)], depth)
    # The new loops may cover points that the old ones did not, such as a halo. Those must not fault.
    if not is_output and dataflow.unmatched(new.write, old.write, depth):
        safe_accesses(after, [*new.inputs, new.write])
    ordered_terms(old, new)
    return bool(old.reduce) and rounds(old.write) and not (old.in_order and new.in_order)
