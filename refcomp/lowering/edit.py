"""Finding and replacing statements in a func."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from refcomp.analysis.solver import prove
from refcomp.spec import ir
from refcomp.spec.access import accesses, reads_memory, update_of
from refcomp.spec.affine import Simplifier, ranges_of
from refcomp.spec.empty_reductions import ends_terms
from refcomp.spec.expr import TRUE, Buffer, Const, Expr, Load, all_of, conjuncts, variables
from refcomp.spec.ir import Alloc, Block, Body, For, Func, If, Stmt, Store, Tile
from refcomp.spec.node import N, Node, Tree, rewrite
from refcomp.support.errors import ScheduleError


def path_to(func: Func, target: Stmt) -> list[Stmt]:
    """The statements from the top of the func down to a loop or block, inclusive."""
    path = ir.path_to(func, lambda stmt: _same(stmt, target))
    assert path
    return path


def _same(one: Stmt, other: Stmt) -> bool:
    """Loops and blocks are known by their names, and other statements by identity."""
    if isinstance(one, For) and isinstance(other, For):
        return one.var == other.var
    return one.name == other.name if isinstance(one, Block) and isinstance(other, Block) else one is other


def loop_named(func: Func, name: str) -> For:
    """The loop whose variable has this name."""
    for loop in ir.statements_of(func, For):
        if loop.var.name == name:
            return loop
    raise ScheduleError(f"the loop {name} no longer exists; an earlier step replaced it, so call get_loops again")


def blocks_in(tree: Node | Iterable[Stmt]) -> list[Block]:
    """The blocks of a tree, in program order."""
    return ir.statements_of(tree, Block)


def block_named(func: Func, name: str) -> Block:
    """The block with this name."""
    blocks = blocks_in(func)
    for block in blocks:
        if block.name == name:
            return block
    known = ", ".join(repr(block.name) for block in blocks[:12]) + (", ..." if len(blocks) > 12 else "")
    raise ScheduleError(f"there is no block {name!r}; the blocks are {known or 'none'}")


def loops_around(func: Func, stmt: Stmt) -> list[For]:
    """The loops around a statement, outermost first."""
    return [outer for outer in path_to(func, stmt)[:-1] if isinstance(outer, For)]


def own_loops(func: Func, stmt: Stmt) -> list[For]:
    """The loops directly around a statement that hold nothing else."""
    found: list[For] = []
    for outer in reversed(path_to(func, stmt)[:-1]):
        if not isinstance(outer, For) or len(outer.body) != 1:
            break
        found.insert(0, outer)
    return found


def _part_holding(parent: Node, child: Stmt) -> tuple[str, Body, int]:
    """The name of the body that holds a child, that body, and the child's place in it."""
    parts = ((part, getattr(parent, part, ())) for part in ("init", "body", "orelse"))
    return next((part, body, at) for part, body in parts for at, stmt in enumerate(body) if stmt is child)


def replace(func: Func, old: Stmt, new: Stmt | Body, count: int = 1) -> Func:
    """Put `new` in the place of `count` statements from `old` on. A statement that this leaves empty goes too."""

    def within(parent: N, path: Sequence[Stmt]) -> N:
        part, body, at = _part_holding(parent, path[0])
        if len(path) == 1:
            return parent.but(**{part: body[:at] + (new if isinstance(new, tuple) else (new,)) + body[at + count :]})
        child = within(path[0], path[1:])
        return parent.but(**{part: body[:at] + ((child,) if ir.inner(child) else ()) + body[at + 1 :]})

    return within(func, path_to(func, old))


def side_by_side(func: Func, targets: Sequence[Stmt]) -> tuple[Body, list[list[Stmt]]]:
    """The innermost body that holds some loops or blocks, and the path from it to each.

    The body is empty if they stand in two branches of an `if`, or in a block's init and its body.
    """
    paths = [path_to(func, target) for target in targets]
    depth = sum(len(set(map(id, level))) == 1 for level in zip(*(path[:-1] for path in paths), strict=False))
    parent, paths = paths[0][depth - 1] if depth else func, [path[depth:] for path in paths]
    parts = dict(_part_holding(parent, path[0])[:2] for path in paths)
    return parts.popitem()[1] if len(parts) == 1 else (), paths


def touched(block: Block, writes: bool) -> list[Buffer]:
    """The buffers that a block writes, or reads, in the order that TVM numbers them.

    That is their order of appearance, but a block's own results are its first reads, or with an init not among them.
    """
    found = list(dict.fromkeys(access.buffer for access in accesses(block) if access.writes == writes))
    if writes:
        return found
    own = ir.written(block)
    started = ir.written(block.init) if block.reduce_axes else set()
    leading = [buffer for buffer in found if buffer in own and any(map(update_of, ir.statements(block)))]
    return [buffer for buffer in dict.fromkeys(leading + found) if buffer not in started]


def _flows(func: Func, block: Block, forward: bool) -> list[Block]:
    """The blocks of the same scope that come after `block` and read its results, or before it and write its inputs."""
    scope = next((outer for outer in path_to(func, block)[-2::-1] if isinstance(outer, Block)), func)
    peers = children_of(scope)
    at = [peer.name for peer in peers].index(block.name)
    own = set(touched(block, forward))
    return [peer for peer in (peers[at + 1 :] if forward else peers[:at]) if own & set(touched(peer, not forward))]


def producers(func: Func, block: Block) -> list[Block]:
    """The earlier blocks of its scope that write what a block reads."""
    return _flows(func, block, forward=False)


def consumers(func: Func, block: Block) -> list[Block]:
    """The later blocks of its scope that read what a block writes."""
    return _flows(func, block, forward=True)


def children_of(node: Node) -> list[Block]:
    """The outermost blocks within a func or statement."""
    return [block for stmt in ir.inner(node) for block in ([stmt] if isinstance(stmt, Block) else children_of(stmt))]


def without_alloc(func: Func, buffer: Buffer) -> Func:
    """A func that no longer declares a scratch buffer."""
    if buffer in func.scratch:
        return func.but(scratch=tuple(each for each in func.scratch if each != buffer))
    return unallocated(func, buffer)


def unallocated(tree: Tree, buffer: Buffer) -> Tree:
    """A tree with the bodies of a buffer's allocations in their places."""
    return rewrite(tree, lambda node: node.body if isinstance(node, Alloc) and node.buffer == buffer else None)


def simplified(expr: Expr, loops: Sequence[For]) -> Expr:
    """An expression that stands within `loops`, simplified. A loop of one iteration stays in it."""
    return Simplifier(ranges_of(loops), keep_units=True).simplify(expr)


def tidy(tree: Tree, loops: Sequence[For]) -> Tree:
    """Simplify the guards and axes of the outermost blocks in a tree that stands within `loops`."""
    if not isinstance(tree, Block):
        return ir.map_inner(tree, lambda stmt, around: tidy(stmt, around), tuple(loops))
    ranges = ranges_of(loops)
    rules = Simplifier(ranges, keep_units=True)
    axes = tuple(axis.but(value=rules.simplify(axis.value)) for axis in tree.axes)
    # A limit on a reduction's terms must stay one, even if it is always false: the init still runs.
    summed = variables([axis.value for axis in tree.reduce_axes]) if tree.init else frozenset()
    limits = [part for part in conjuncts(tree.guard) if ends_terms(part, summed, ranges)]
    kept = [part for part in limits if (new := rules.simplify(part)) != TRUE and variables(new).isdisjoint(summed)]
    rest = rules.simplify(all_of(part for part in conjuncts(tree.guard) if part not in kept))
    return tree.but(axes=axes, guard=all_of([rest, *kept]))


def restrict(body: Body, condition: Expr) -> Body:
    """`body`, run only where `condition` holds. The condition goes into the guards of its blocks."""

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block) and not reads_memory(stmt.guard):
            return stmt.but(guard=all_of([stmt.guard, condition]))
        return stmt.but(body=restrict(stmt.body, condition)) if isinstance(stmt, For) else If(condition, (stmt,))

    return body if condition == TRUE else tuple(map(visit, body))


def redirect(tree: Tree, old: Buffer, new: Buffer, move: Callable[[tuple[Expr, ...]], Sequence[Expr]] = tuple) -> Tree:
    """Make every access to `old` go to `new`, at the indices that `move` gives."""

    def change(node: Node) -> Node | None:
        if isinstance(node, Load | Store | Tile) and node.buffer == old:
            return node.but(buffer=new, indices=tuple(move(node.indices)))
        return node.but(buffer=new) if isinstance(node, Alloc) and node.buffer == old else None

    return rewrite(tree, change)


def rebuffer(func: Func, old: Buffer, new: Buffer, move: Callable[[tuple[Expr, ...]], Sequence[Expr]] = tuple) -> Func:
    """Replace a scratch buffer throughout a func."""
    return redirect(func, old, new, move).but(scratch=tuple(new if each == old else each for each in func.scratch))


def _home(func: Func, old: For | Block) -> For | Block:
    return loop_named(func, old.var.name) if isinstance(old, For) else block_named(func, old.name)


def insert(func: Func, around: Sequence[For | Block], place: int, new: Body) -> Func:
    """Put statements at a place in the body of the last of `around`, or of the func if there is none."""
    if not around:
        return func.but(body=func.body[:place] + new + func.body[place:])
    home = _home(func, around[-1])
    return replace(func, home, home.but(body=home.body[:place] + new + home.body[place:]))


def places(func: Func, around: Sequence[For | Block], wanted: Iterable[Stmt]) -> list[int]:
    """Which statements in the body that `insert` would change hold one of `wanted`."""
    body = (_home(func, around[-1]) if around else func).body
    known = {id(stmt) for stmt in wanted}
    return [at for at, stmt in enumerate(body) if any(id(each) in known for each in ir.statements(stmt))]


def open_parts(conditions: Iterable[Expr], loops: Sequence[For]) -> Expr:
    """Those of some conditions that may fail within `loops`, simplified."""
    rules = Simplifier(ranges_of(loops))
    parts = conjuncts(rules.simplify(all_of(conditions)))
    steady = all(isinstance(loop.extent, Const) for loop in loops)  # then intervals have said what can be said
    return all_of(part for part in parts if steady or not prove(part, loops))
