"""Primitives that make a tile of a loop nest, and hand it to an instruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from refcomp.analysis.solver import prove
from refcomp.lowering import edit
from refcomp.lowering.blocks import without_blocks
from refcomp.lowering.simplify import simplify_body
from refcomp.schedule.invariants import aligned_operands, whole_warps
from refcomp.schedule.matching import Mismatch, match_instruction
from refcomp.schedule.primitive import Edit, Refusal, condition, first_accepted, primitive
from refcomp.schedule.primitives.reductions import block_inside, early_init, hoisted_init
from refcomp.spec.affine import Linear, Simplifier, ranges_of
from refcomp.spec.expr import Const, Expr, Var, all_of, conjuncts, op, substitute, variables
from refcomp.spec.ir import Axis, Block, Body, Call, Commit, For, Func, Instruction, Wait, nest
from refcomp.spec.names import Namer


def _wrap(func: Func, loop: For) -> tuple[Func, Block]:
    name = "_".join(block.name for block in edit.children_of(loop)) or loop.var.name
    block = Block(Namer(func).block(f"{name}_o"), (), (loop,))
    return edit.replace(func, loop, block), block


def _outer_axes(
    namer: Namer, block: Block, outer: Sequence[For], inner: Sequence[For]
) -> tuple[list[Axis], dict[Var, Expr]]:
    """An axis for the outer loops' part of each of a block's axes, and the old axes' new values."""
    rules, moving = Simplifier(ranges_of([*outer, *inner]), keep_units=True), {each.var for each in inner}
    axes, values = [], {}
    for axis in block.axes:
        form = rules.linear(axis.value)
        # `16 * i0 + i1`, with i1 < 16 inside, gives an outer axis of i0. The old axis is then `16 * outer + i1`.
        within = Linear({atom: factor for atom, factor in form.terms.items() if variables(atom) & moving})
        start, tile = form.plus(within, -1), max(rules.span(within)[1] + 1, 1)
        scaled, rest = start.divide(tile)
        tile, scaled = (tile, scaled) if rest == Linear({}) else (1, start)
        var = namer.var(f"{axis.var.name}_o")
        count = min(rules.span(scaled)[1] + 1, rules.interval(axis.extent)[1])
        axes.append(Axis(var, axis.kind, Const(max(count, 1)), scaled.expr()))
        values[axis.var] = within.plus(Linear({var: tile})).expr()
    return axes, values


def _blockized(func: Func, loop: For) -> tuple[Func, Block]:
    """A loop within a new block. If it holds one block, the new one takes its outer axes, guard and init."""
    blocks = edit.children_of(loop)
    if len(blocks) != 1 or loop not in edit.own_loops(func, blocks[0]):
        return _wrap(func, loop)
    block, outer, namer = blocks[0], edit.loops_around(func, loop), Namer(func)
    block_inside(func, block, loop)
    around = edit.loops_around(func, block)
    inner = around[len(outer) :]
    axes, values = _outer_axes(namer, block, outer, inner)
    guard = [part for part in conjuncts(block.guard) if variables(part).isdisjoint(each.var for each in inner)]
    first = [op("eq", axis.value, 0) for axis in axes if axis.kind == "reduce"]
    starts = [block.guard, *(op("eq", axis.value, 0) for axis in block.reduce_axes)]
    tile = block.but(axes=tuple(axis.but(value=values[axis.var]) for axis in block.axes))
    init: Body = ()
    # If only the first tile can start a sum, the init becomes a nest of its own, which an instruction can match.
    if block.init and first and prove(all_of(first), around, starts):
        init, tile = _assuming([*guard, *first], hoisted_init(func, block, loop), outer), tile.but(init=())
    body = _assuming(guard, nest(inner, (tile,)), outer)
    new = Block(namer.block(f"{block.name}_o"), tuple(axes), body, all_of(guard), init)
    return edit.replace(func, loop, new), new


def _assuming(facts: Sequence[Expr], body: Body, loops: Sequence[For]) -> Body:
    """A perfect nest around a block, without the parts of its guard that follow from some facts."""
    (stmt,) = body
    if isinstance(stmt, For):
        return (stmt.but(body=_assuming(facts, stmt.body, [*loops, stmt])),)
    assert isinstance(stmt, Block)
    return (stmt.but(guard=all_of(part for part in conjuncts(stmt.guard) if not prove(part, loops, facts))),)


@condition("blocks that stand side by side", "Give blocks whose nests follow one another in one body.")
def adjacent_blocks(func: Func, blocks: Sequence[Block]) -> str | None:
    """The blocks are all that some consecutive statements of one body hold."""
    held = _span(func, blocks)
    others = [each.name for each in edit.children_of(Block("", (), held)) if each not in blocks]
    return f'Block "{others[0]}" stands among them.' if others else None


def _span(func: Func, blocks: Sequence[Block]) -> Body:
    """The statements from the first to the last of some blocks, in the innermost body that holds them all."""
    body, paths = edit.side_by_side(func, blocks)
    held = [at for at, stmt in enumerate(body) if any(path[0] is stmt for path in paths)]
    return body[min(held) : max(held) + 1] if held else ()


@primitive(needs=[block_inside, early_init, adjacent_blocks])
def blockize(func: Func, target: For | list[Block], preserve_unit_iters: bool = True) -> Edit:
    """Put a loop, or the nests of some blocks, within a new block such as "C_o". A reduction's init moves to that."""
    if isinstance(target, For):
        return Edit(*_blockized(func, target))
    if not target or not (held := _span(func, target)):
        raise Refusal("No one body holds these blocks.", adjacent_blocks.remedy)
    adjacent_blocks(func, target)
    block = Block(Namer(func).block("outer_" + "_".join(each.name for each in target)), (), held)
    return Edit(edit.replace(func, held[0], block, len(held)), block)


def _call(func: Func, block: Block, instruction: Instruction) -> Body | Mismatch:
    """The statements that do a block's body by an instruction."""
    loops = tuple(edit.loops_around(func, block))
    # The guards around the block are known to hold, which may settle the guards within it.
    facts, body = [block.guard], substitute(block.body, block.bindings)
    for outer in reversed(edit.path_to(func, block)[:-1]):
        if isinstance(outer, Block):
            body, facts = substitute(body, outer.bindings), [outer.guard, *substitute(tuple(facts), outer.bindings)]
    body = simplify_body(without_blocks(body), loops, tuple(facts))
    tiles = match_instruction(instruction, body, loops)
    if isinstance(tiles, Mismatch):
        return tiles
    return (Call(instruction, tiles), *((Commit(), Wait(0)) if instruction.queue == "copy" else ()))


@condition(
    "loops that match the instruction", "Split, reorder and cache until the loops read like the instruction's body."
)
def matching_body(call: Body | Mismatch) -> Mismatch | None:
    """The loops are those of the instruction's body, on tiles of buffers that have its dtypes and scopes.

    No guard cuts a tile short, and the buffer that is written is no other operand.
    """
    return call if isinstance(call, Mismatch) else None


def _tensorized(func: Func, block: Block, instruction: Instruction) -> Edit:
    matching_body(call := _call(func, block, instruction))
    renamed = {inner.name: block.name for inner in edit.blocks_in(block.body)[-1:]}
    rounds = bool(instruction.tensor_core) and instruction.body.outputs[0].dtype.is_float
    return Edit(edit.replace(func, block, block.but(body=call)), rounds=rounds, renamed=renamed)


@primitive(needs=[matching_body, whole_warps, aligned_operands], exact=False, made_of=[blockize])
def tensorize(
    func: Func, block_or_loop: Block | For, tensor_intrin: Instruction, preserve_unit_iters: bool = True
) -> Edit:
    """Replace a loop, or a block's body, by an instruction that does the same. Only a tensor core's sum rounds."""
    if isinstance(block_or_loop, Block):
        return _tensorized(func, block_or_loop, tensor_intrin)

    def attempt(enclose: Callable[[Func, For], tuple[Func, Block]]) -> Edit:
        return _tensorized(*enclose(func, block_or_loop), tensor_intrin)

    # `_wrap` leaves the init within the loop, for an instruction that has one.
    return first_accepted(partial(attempt, enclose) for enclose in (_blockized, _wrap))
