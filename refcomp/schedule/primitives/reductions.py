"""Primitives that reshape a reduction."""

from __future__ import annotations

from collections.abc import Collection

from refcomp.analysis.dataflow import any_precedes
from refcomp.analysis.dependence import Conflict
from refcomp.analysis.solver import prove
from refcomp.lowering import edit
from refcomp.schedule.primitive import Edit, Refusal, condition, primitive
from refcomp.schedule.primitives import partials
from refcomp.schedule.primitives.loops import rename_blocks
from refcomp.spec.access import accesses, reads_memory, under
from refcomp.spec.empty_reductions import empty_cases
from refcomp.spec.expr import (
    ZERO,
    Op,
    Var,
    all_of,
    all_zero,
    conjuncts,
    op,
    substitute,
    variables,
)
from refcomp.spec.ir import Axis, Block, Body, For, Func, nest, statements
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
    guard = all_of([partials.without_limits(func, block, summed), first])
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


@primitive(needs=partials.CONDITIONS, exact=False)
def rfactor(func: Func, loop: For, factor_axis: int) -> Edit:
    """Give each iteration of a reduce loop its own partial result, and combine those afterwards.

    They go in a new buffer for each output, with the loop as axis `factor_axis`. The block returned, "C_rf", computes
    them, and "C" combines them from the old init. Where the order of the terms decides an argmax's ties, one more
    buffer keeps their positions. It rounds for a sum, a product or a selection of floats.
    """
    return partials.in_parts(func, loop, factor_axis)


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
