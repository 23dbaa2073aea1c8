"""Primitives that change how a buffer is stored, or how a block numbers its runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from refcomp.analysis.dataflow import StoreBlock, box_loops
from refcomp.analysis.dependence import conflict
from refcomp.analysis.faults import overrun
from refcomp.analysis.order import apart
from refcomp.analysis.solver import counterexample, prove
from refcomp.lowering import edit
from refcomp.schedule.arguments import IndexMap
from refcomp.schedule.primitive import Edit, Refusal, condition, primitive
from refcomp.schedule.primitives import motion, regions
from refcomp.schedule.primitives.loops import ordered_dependences, plain_loops, resorting_rounds
from refcomp.schedule.primitives.operands import Operand, Which, operand, pick, scope_named, scratch_only
from refcomp.spec.access import Access, accesses, sweep, uses
from refcomp.spec.affine import quotient_or_remainder
from refcomp.spec.dtypes import INDEX, DType
from refcomp.spec.expr import (
    ONE,
    SWIZZLES,
    ZERO,
    Buffer,
    Const,
    Expr,
    Layout,
    Load,
    Op,
    all_equal,
    all_of,
    all_zero,
    cast,
    conjuncts,
    const,
    in_range,
    op,
    substitute,
    variables,
)
from refcomp.spec.ir import Axis, Block, Call, For, Func, Store, written
from refcomp.spec.names import Namer
from refcomp.spec.node import Node, rewrite


def _probe(indices: Sequence[Expr], loops: Sequence[For]) -> Access:
    """A made-up store at some indices. A map is one-to-one if two runs of that never meet."""
    store = Store(Buffer("the new element ", (ONE,) * len(indices), INDEX), tuple(indices), ZERO)
    return accesses(store, loops)[0]


def mapped_shape(indices: Sequence[Expr], loops: Sequence[For]) -> tuple[Expr, ...]:
    """The shape of a buffer that holds `indices` as some loops run. A remainder gets the whole of its divisor."""
    probe, shape = _probe(indices, loops), []
    for index in indices:
        reach = sweep(probe, index, {loop.var for loop in loops})
        if reach is None or probe.simplifier.span(reach[0])[0] < 0:
            raise Refusal(f"The index {index} can be negative or too large.", "Add an offset, or use smaller factors.")
        # `i % 4` gets 4 places even where i < 3, so that a tile is always whole.
        remainder = quotient_or_remainder(index, "floormod")
        extent = Const(remainder[1]) if remainder else reach[0].plus(reach[1]).plus(1).expr()
        shape.append(ZERO if isinstance(extent, Const) and extent.value < 0 else extent)
    return tuple(shape)


@condition("a map that is one-to-one", "Keep both the quotient and the remainder of each index that you divide.")
def injective_map(indices: Sequence[Expr], loops: Sequence[For]) -> object:
    """The map sends no two points to one."""
    probe = _probe(indices, loops)
    return conflict(probe, probe, (), apart(loop.var for loop in loops))


@condition(
    "plain accesses that are in bounds", "Take this step before tensorize, and on a buffer that is not gathered from."
)
def plain_accesses(func: Func, buffer: Buffer) -> str | None:
    """No instruction uses the buffer, and each access is in bounds, so that the new layout cannot hide a fault."""
    for access in uses(func, buffer):
        if isinstance(access.stmt, Call):
            return f"{access.stmt.instruction.name} uses a tile of {buffer.name}."
        if fault := overrun(access):
            return fault
    return None


@condition("a map that can be undone", "Use a map made of splits, fuses and permutations.")
def invertible_map(axes: Sequence[Axis], index_map: IndexMap) -> str | None:
    """The old indices can be worked out from the new ones."""
    own = [axis.var for axis in axes]
    again = _undo(axes, index_map, index_map(own))[0]
    point = counterexample(all_equal(own, again), box_loops(axes))
    return f"{point.describe(own)} cannot be recovered from its image." if point else None


def _undo(axes: Sequence[Axis], index_map: IndexMap, image: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """The values of `axes` that a map sends to `image`, and the condition that there are such values."""
    guess = regions.solved(axes, index_map([axis.var for axis in axes]), image)
    values = [guess.get(axis, ZERO) for axis in axes]
    inside = [in_range(value, axis.extent) for axis, value in zip(axes, values, strict=True)]
    return values, all_of([*inside, all_equal(index_map(values), image)])


@primitive(needs=[plain_accesses, injective_map, invertible_map])
def transform_layout(
    func: Func,
    block: Block,
    buffer: Operand,
    index_map: IndexMap,
    pad_value: float | IndexMap | None = None,
    *,
    assume_injective_transform: bool = False,
) -> Edit:
    """Store each element of a buffer at `index_map` of its indices. Nothing is assumed, whatever the flag says.

    A parameter takes the new shape, so the caller passes and gets it in the new layout. With a `pad_value`, which may
    be a function of the new indices, a new block first fills the places that no element has, unless in an input.
    """
    old, namer = operand(block, buffer)[0], Namer(func)
    plain_accesses(func, old)
    axes = regions.axes_over(namer, old.shape)
    indices = index_map([axis.var for axis in axes])
    injective_map(indices, box_loops(axes))
    new = old.but(shape=mapped_shape(indices, box_loops(axes)), layout=Layout())
    after = edit.rebuffer(func, old, new, index_map).but(params=tuple(new if x == old else x for x in func.params))
    if pad_value is not None:
        after = _padded(after, namer, new, axes, index_map, pad_value)
    if old not in func.params:
        return Edit(after)
    # For the replay: the new func between copies from and to the old layout.
    own = Buffer(namer.name(f"{old.name}_given"), old.shape, old.dtype)[tuple(axis.var for axis in axes)]
    copies = Store(new, indices, own), Store(own.buffer, own.indices, new[indices])
    pack, unpack = (regions.everywhere(namer, Block(namer.block("copy"), axes, (copy,))) for copy in copies)
    body = pack + after.body + (unpack if old in func.outputs else ())
    params = tuple(own.buffer if x == old else x for x in func.params)
    return Edit(after, replayed=after.but(params=params, scratch=(*after.scratch, new), body=body))


def _padded(
    func: Func, namer: Namer, buffer: Buffer, axes: Sequence[Axis], index_map: IndexMap, value: float | IndexMap
) -> Func:
    """A func that first fills the places of a buffer that `index_map` sends no point of `axes` to."""
    places = regions.axes_over(namer, buffer.shape)
    image = tuple(axis.var for axis in places)
    values = value(image) if isinstance(value, IndexMap) else (const(value, buffer.dtype),)
    if len(values) != 1:
        raise Refusal(f"pad_value gives {len(values)} values.", "Give a function that returns one.")
    if buffer in func.params and buffer not in written(func):
        return func
    invertible_map(axes, index_map)
    if prove(used := _undo(axes, index_map, image)[1], box_loops(places)):  # the map is onto
        return func
    store = Store(buffer, image, cast(values[0], buffer.dtype))
    fill = Block(namer.block(f"{buffer.name}_padding"), places, (store,), op("not", used))
    first = edit.places(func, [], [access.stmt for access in uses(func, buffer)])[0]
    return edit.insert(func, [], first, regions.everywhere(namer, fill))


@condition("a loop for each axis", "Take this step before those that split, fuse or move the block's loops.")
def plain_bindings(found: StoreBlock) -> str | None:
    """Each axis is one of the block's own loops, whole, and the guard can be said of the axes."""
    block, loops = found.block, own_nest(found)
    extents: dict[Expr, Expr] = {loop.var: loop.extent for loop in loops}
    for axis in block.axes:
        if extents.pop(axis.value, ONE if axis.value == ZERO else None) != axis.extent:
            return f"The axis {axis.var.name} is {axis.value}, not a loop of extent {axis.extent}."
    if extents or substitute(regions.guard_in_axes(block), block.bindings) != block.guard:
        return f'A loop or the guard of block "{block.name}" is not tied to its axes.'
    return found.stray_axis


def own_nest(found: StoreBlock) -> list[For]:
    """The block's own loops, from the outermost that moves an axis."""
    loops, used = edit.own_loops(found.func, found.block), variables(found.block.axes)
    return loops[next((at for at, loop in enumerate(loops) if loop.var in used), len(loops)) :]


@condition("reduce axes that stay apart", "Map spatial axes to spatial ones, and reduce axes to reduce ones from 0.")
def separate_axes(block: Block, image: Sequence[Expr]) -> str | None:
    """Each new axis is made of spatial axes or of reduce axes, and the init runs at the same points as before."""
    summed = {axis.var for axis in block.reduce_axes}
    new = [index for index in image if variables(index) & summed]
    if mixed := [index for index in new if not variables(index) <= summed]:
        return f"{mixed[0]} mixes the two kinds."
    tests = [all_zero(values) for values in (summed, new)]
    if block.init and not all(prove(claim, box_loops(block.axes), [given]) for claim, given in (tests, tests[::-1])):
        return f"The init would run where {tests[1]}."
    return None


@primitive(
    needs=[motion.one_store, plain_bindings, plain_loops, invertible_map, separate_axes, ordered_dependences],
    exact=False,
)
def transform_block_layout(func: Func, block: Block, index_map: IndexMap) -> Edit:
    """Give a block new axes, `index_map` of the old ones, with a loop for each. It rounds as `reorder` does."""
    found, namer = motion.store_block(func, block), Namer(func)
    plain_bindings(found)
    plain_loops(loops := own_nest(found))
    invertible_map(block.axes, index_map)
    image = index_map([axis.var for axis in block.axes])
    separate_axes(block, image)
    # The new loops visit the points in the order of their images, which is a reordering of the old nest.
    keys = substitute(image, block.bindings)
    if loops:
        ordered_dependences(func, loops, keys)
    summed = {axis.var for axis in block.reduce_axes}
    axes = regions.axes_over(namer, mapped_shape(image, box_loops(block.axes)))
    axes = tuple(x.but(kind="reduce") if variables(at) & summed else x for x, at in zip(axes, image, strict=True))
    undone, used = _undo(block.axes, index_map, [axis.var for axis in axes])
    box = box_loops(axes)
    values = {axis.var: edit.simplified(value, box) for axis, value in zip(block.axes, undone, strict=True)}
    open_tests = [part for part in conjuncts(edit.open_parts([used], box)) if not prove(part, box)]
    guard = all_of([*open_tests, substitute(regions.guard_in_axes(block), values)])
    new = block.but(axes=axes, guard=guard, body=substitute(block.body, values), init=substitute(block.init, values))
    top = [*loops, block][0]
    body = regions.everywhere(namer, _with_simple_indices(new), edit.loops_around(func, top))
    return Edit(edit.replace(func, top, body), rounds=bool(loops) and resorting_rounds(func, loops, keys))


def _with_simple_indices(block: Block) -> Block:
    simple = partial(edit.simplified, loops=box_loops(block.axes))
    return rewrite(block, lambda x: x.but(indices=tuple(map(simple, x.indices))) if isinstance(x, Load | Store) else x)


@primitive()
def reorder_block_iter_var(func: Func, block: Block, new_order: list[int]) -> Func:
    """List a block's axes in another order. Its loops stay as they are."""
    if sorted(new_order) != list(range(len(block.axes))):
        raise Refusal(f"The order is {new_order}.", f"Give each number below {len(block.axes)} once.")
    return edit.replace(func, block, block.but(axes=tuple(block.axes[at] for at in new_order)))


def _scratch_result(func: Func, block: Block, which: Which) -> Buffer:
    scratch_only(func, buffer := pick(block, which, writes=True))
    return buffer


@primitive(needs=[scratch_only])
def storage_align(func: Func, block: Block, buffer_index: Which, axis: int, factor: int, offset: int) -> Func:
    """Pad the stride of an axis of a block's result until it is `offset` modulo `factor`, in elements."""
    old = _scratch_result(func, block, buffer_index)
    if not -len(old.shape) <= axis < len(old.shape) or factor < 1:
        raise Refusal(f"axis is {axis} and factor is {factor}.", f"Give an axis of {old.name}, and a positive factor.")
    aligns = {each[0]: each for each in (*old.layout.aligns, (axis % len(old.shape), factor, offset % factor))}
    return edit.rebuffer(func, old, old.but(layout=replace(old.layout, aligns=tuple(sorted(aligns.values())))))


@primitive(needs=[scratch_only])
def swizzle(func: Func, block: Block, buffer_index: Which, row_bytes: int = 128) -> Func:
    """Store a block's result in panels `row_bytes` wide, with each row's pieces shuffled against bank conflicts.

    wgmma and TMA need 128. ldmatrix also takes 64 and 32.
    """
    old = _scratch_result(func, block, buffer_index)
    if row_bytes not in SWIZZLES:
        raise Refusal(f"row_bytes is {row_bytes}.", "Give 128, 64 or 32.")
    return edit.rebuffer(func, old, old.but(layout=Layout.swizzled(old.dtype, row_bytes)))


@primitive(needs=[scratch_only])
def set_scope(func: Func, block: Block, buffer_index: Which, storage_scope: str) -> Func:
    """Ask for a block's result to live in another scope."""
    old = _scratch_result(func, block, buffer_index)
    return edit.rebuffer(func, old, old.but(scope=scope_named(storage_scope)))


@condition("a dtype that holds every value", "Give a wider integer dtype, and a signed one for a signed buffer.")
def lossless_dtype(buffer: Buffer, dtype: DType) -> str | None:
    """Both dtypes are integers, and the new one holds every value of the old."""
    if dtype.holds(old := buffer.dtype):
        return None
    return f"{buffer.name} is {old}, and not every {old} is an integer that fits in {dtype}."


@primitive(needs=[scratch_only, plain_accesses, lossless_dtype])
def widen(func: Func, block: Block, buffer_index: Which, dtype: str) -> Func:
    """Keep a block's integer result in a wider dtype, such as an instruction may ask for. The values stay the same."""
    old = _scratch_result(func, block, buffer_index)
    plain_accesses(func, old)
    if dtype not in (dtypes := {str(each): each for each in DType}):
        raise Refusal(f"There is no dtype {dtype!r}.", 'Give a name such as "int16".')
    lossless_dtype(old, dtypes[dtype])
    new = old.but(dtype=dtypes[dtype])

    def change(node: Node) -> Node | None:
        match node:
            case Load(buffer, indices) if buffer == old:
                return cast(new[indices], old.dtype)
            # A load that was narrowed back only to be cast again can skip the narrowing, so that an instruction
            # matches.
            case Op("cast", (Op("cast", (Load(buffer) as load,), narrow),), wanted) if buffer == new:
                return cast(load, wanted) if narrow is old.dtype else None
            case Store(buffer, indices, value) if buffer == old:
                return Store(new, indices, cast(value, new.dtype))
        return None

    return edit.rebuffer(rewrite(func, change), old, new)
