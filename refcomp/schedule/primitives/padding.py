"""Primitives that add padding to a computation, or take it out of one."""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.analysis.dataflow import StoreBlock, faulty
from refcomp.lowering import edit
from refcomp.schedule.primitive import Edit, Refusal, condition, primitive
from refcomp.schedule.primitives import motion, regions
from refcomp.schedule.primitives.layouts import own_nest, plain_bindings
from refcomp.schedule.primitives.reductions import block_inside, copy_before
from refcomp.spec.access import reads_memory, under, update_of
from refcomp.spec.affine import simplify
from refcomp.spec.expr import TRUE, ZERO, Const, Expr, Layout, Load, Op, Var, all_of, const, op, substitute, variables
from refcomp.spec.ir import Axis, Block, Body, For, Func, Store, nest
from refcomp.spec.names import Namer
from refcomp.spec.node import Node, find, rewrite


def _operands(found: StoreBlock) -> list[Load]:
    """The elements that a block reads, in order, and last the one that it writes."""
    target = found.store.buffer[found.store.indices]
    return [*(load for load in dict.fromkeys(find(found.block, Load)) if load != target), target]


def _other_indices(found: StoreBlock, load: Load) -> list[Expr]:
    """The indices that are neither constants nor axes of the block."""
    return [at for at in load.indices if not isinstance(at, Const) and at not in found.block.bindings]


@condition(
    "an einsum", "Apply reindex first to a buffer that is read at one place, or else split, which guards the tail."
)
def einsum_indices(found: StoreBlock, grown: Sequence[Axis]) -> str | None:
    """The block has no guard and no conditional load, and each index that uses a padded axis is that axis alone."""
    padded = {axis.var for axis in grown}
    for load in _operands(found):
        # An input is copied whole along any other axis, such as that of a window. The result could not be copied back.
        is_input = load.buffer != found.store.buffer and not any(map(reads_memory, load.indices))
        others = _other_indices(found, load)
        if variables(load) & padded and others and (variables(others) & padded or not is_input):
            return f"{load} is not indexed by plain axes."
    choices = [node for node in find(found.block, Op) if node.name == "if_then_else" and reads_memory(node)]
    if choices or found.block.guard != TRUE:
        return f'Block "{found.block.name}" has a guard or a conditional load.'
    return None


def _vanishes(term: Expr, var: Var) -> bool:
    """Whether a term is 0 when every load that an axis indexes is."""
    match term:
        case Load(_, indices):
            return var in indices
        case Op("cast" | "neg" | "abs", (value,)):
            return _vanishes(value, var)
        case Op("mul", factors):
            # An unpadded floating-point factor could be infinite, and infinity times 0 is not 0.
            others = [factor for factor in factors if not _vanishes(factor, var)]
            finite = (not x.dtype.is_float or (isinstance(x, Const) and abs(x.value) < 1e300) for x in others)
            return len(others) < len(factors) and all(finite)
        case Op("add" | "sub", terms):
            return all(_vanishes(each, var) for each in terms)
    return False


@condition("padding that adds nothing", "Pad only the spatial axes, and split the reduce loop, which guards its tail.")
def harmless_padding(found: StoreBlock, grown: Sequence[Axis]) -> str | None:
    """A padded axis indexes the result, or belongs to a sum whose term is 0 where its operands are."""
    update = update_of(found.store)
    for axis in grown:
        adds_zero = axis in found.reduce and update and update.op == "add" and _vanishes(update.term, axis.var)
        if axis.var not in found.store.indices and not adds_zero:
            place = f"{axis.var.name}={axis.extent}"
            return f"At {place}, with zeros for its operands, {found.store} can change the result."
    return None


@primitive(needs=[*motion.PURE, plain_bindings, einsum_indices, harmless_padding, motion.safe_accesses], exact=False)
def pad_einsum(func: Func, block: Block, padding: list[int]) -> Edit:
    """Round the extent of each of a block's axes up to a multiple, through zero-padded copies such as "A_pad".

    Padding a floating-point sum counts as rounding, since adding 0 turns -0.0 into 0.0.
    """
    if len(padding) != len(block.axes) or not all(1 <= factor < 2**31 for factor in padding):
        raise Refusal(f"The padding is {padding}.", f"Give a positive multiple for each of the {len(block.axes)} axes.")
    found, namer = motion.pure(func, block), Namer(func)
    plain_bindings(found)
    factors = dict(zip(block.axes, padding, strict=True))
    grown = [axis for axis in block.axes if simplify(axis.extent % factors[axis], {}) != ZERO]
    axes = {axis.var: _rounded_up(axis, factors[axis]) if axis in grown else axis for axis in block.axes}
    einsum_indices(found, grown)
    harmless_padding(found, grown)
    loops = own_nest(found)
    top = [*loops, block][0]
    if any(axis.value == ZERO for axis in grown):
        raise Refusal("An axis to pad has no loop.", "Give it one first, with transform_block_layout.")
    around, staged = edit.loops_around(func, top), {}
    before: Body = ()
    after: Body = ()
    for load in _operands(found):
        if any(axis.var in load.indices for axis in grown):
            staged[load], copy = _padded_copy(found, namer, load, axes)
            copying = regions.everywhere(namer, copy, around)
            before, after = (before, copying) if load.buffer == found.store.buffer else (before + copying, after)

    def change(node: Node) -> Node | None:
        target = staged.get(node.buffer[node.indices]) if isinstance(node, Load | Store) else None
        return None if target is None else node.but(buffer=target.buffer)

    new = rewrite(block, change).but(axes=tuple(axes.values()))
    extents = {axis.value: axis.extent for axis in axes.values()}
    body = nest([loop.but(extent=extents[loop.var]) for loop in loops], (new,))
    result = edit.replace(func, top, before + body + after)
    result = result.but(scratch=(*func.scratch, *(load.buffer for load in staged.values())))
    # Where an extent is 0 the block reads nothing, so its copies must not fault there either.
    runs = edit.open_parts([axis.extent > 0 for axis in block.axes], around)
    for copy in edit.blocks_in(before + after) if runs != TRUE else ():
        if faulty(result, motion.store_block(result, copy).inputs):  # at sizes where the block does not run
            result = edit.replace(result, copy, edit.restrict((copy,), runs))
    # A copy that is whole along an axis may read more than the block did.
    for copy in edit.blocks_in(before) if any(_other_indices(found, load) for load in staged) else ():
        motion.safe_accesses(result, motion.store_block(result, edit.block_named(result, copy.name)).inputs)
    return Edit(result, rounds=found.store.buffer.dtype.is_float and any(axis in found.reduce for axis in grown))


def _rounded_up(axis: Axis, factor: int) -> Axis:
    return axis.but(extent=simplify((axis.extent + (factor - 1)) // factor * factor, {}))


def _padded_copy(found: StoreBlock, namer: Namer, load: Load, padded: dict[Var, Axis]) -> tuple[Load, Block]:
    """The element that stands in for an operand, and the block that copies it in, or for the result out."""
    own = {axis.var: axis for axis in found.block.axes}
    sides = list(zip(load.indices, load.buffer.shape, strict=True))
    used = [var for var in dict.fromkeys(load.indices) if isinstance(var, Var) and var in own]
    shape = tuple(padded[at].extent if isinstance(at, Var) and at in own else size for at, size in sides)
    buffer = load.buffer.but(name=namer.name(f"{load.buffer.name}_pad"), shape=shape, layout=Layout())
    is_result = load.buffer == found.store.buffer
    # The copy has an axis for each of the block's that is an index, and one for the place of each other index.
    keys = [at if at in used or isinstance(at, Const) else place for place, at in enumerate(load.indices)]
    extents = {
        key: (own if is_result else padded)[key].extent if isinstance(key, Var) else size
        for key, (_, size) in zip(keys, sides, strict=True)
        if not isinstance(key, Const)
    }
    axes = regions.axes_over(namer, list(extents.values()))
    names = {key: axis.var for key, axis in zip(extents, axes, strict=True)}
    place = tuple(key if isinstance(key, Const) else names[key] for key in keys)
    outside, inside = load.buffer[place], buffer[place]
    real = all_of(names[var] < own[var].extent for var in used if own[var] != padded[var])
    store = Store(load.buffer, outside.indices, inside)
    if not is_result:
        store = Store(buffer, inside.indices, op("if_then_else", real, outside, const(0, load.dtype)))
    return buffer[load.indices], Block(namer.block(f"{load.buffer.name}_pad"), axes, (store,))


@condition("a block that pads with a constant", "Write the block as T.if_then_else(inside, value, constant).")
def padding_pattern(found: StoreBlock) -> str | None:
    """The block stores `if_then_else(test, value, constant)`, with no init and a test of its axes alone."""
    match found.store.value:
        case Op("if_then_else", (test, _, Const())) if not reads_memory(test) and not found.block.init:
            return None
    return f"The block stores {found.store.value}."


@primitive(needs=[*motion.PURE, padding_pattern, block_inside, motion.ready_values])
def decompose_padding(func: Func, block: Block, loop: For) -> Edit:
    """Fill a padded block's result with its constant just before a loop, and guard the block to write only the rest.

    The block returned does the filling.
    """
    found = motion.pure(func, block)
    padding_pattern(found)
    block_inside(func, block, loop)
    # The fill writes early, so no reader within the loop may count on what an element held before.
    motion.ready_values(found, under(found.readers, loop), len(edit.loops_around(func, loop)))
    assert isinstance(found.store.value, Op)
    test, value, constant = found.store.value.args
    name = Namer(func).block(f"{block.name}_pad_const")
    filling = block.but(name=name, body=(found.store.but(value=constant),), annotations=())
    fill = copy_before(func, block, loop, filling, "")
    guard = edit.open_parts([block.guard, substitute(test, block.bindings)], found.write.loops)
    rest = edit.replace(func.but(body=(loop,)), block, block.but(guard=guard, body=(found.store.but(value=value),)))
    return Edit(edit.replace(func, loop, fill + rest.body), edit.blocks_in(fill)[0])
