"""Finding and replacing statements in a func."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from refcomp.spec.access import ranges_of, reads_memory
from refcomp.spec.affine import Simplifier
from refcomp.spec.errors import ScheduleError
from refcomp.spec.expr import TRUE, Buffer, Expr, Load, Var, all_of, substitute
from refcomp.spec.ir import Block, Body, For, Func, If, Stmt, Store, Tile, fresh, identifier, inner, names, statements
from refcomp.spec.node import Node, Tree, map_children, rewrite


def _path(node: Node, wanted: Callable[[Stmt], bool]) -> list[Stmt] | None:
    for stmt in inner(node):
        if wanted(stmt):
            return [stmt]
        if below := _path(stmt, wanted):
            return [stmt, *below]
    return None


def path_to(func: Func, target: Stmt) -> list[Stmt]:
    """The statements from the top of the func down to a loop or block, inclusive."""
    path = _path(func, lambda stmt: _same(stmt, target))
    assert path is not None
    return path


def _same(one: Stmt, other: Stmt) -> bool:
    """Loops and blocks are known by their names, and other statements by identity."""
    if isinstance(one, For) and isinstance(other, For):
        return one.var == other.var
    return one.name == other.name if isinstance(one, Block) and isinstance(other, Block) else one is other


def loop_named(func: Func, name: str) -> For:
    """The loop whose variable has this name."""
    for stmt in statements(func):
        if isinstance(stmt, For) and stmt.var.name == name:
            return stmt
    raise ScheduleError(f"the loop {name} no longer exists; an earlier step replaced it, so call get_loops again")


def blocks_in(tree: Node | Iterable[Stmt]) -> list[Block]:
    """The blocks of a tree, in program order."""
    return [stmt for stmt in statements(tree) if isinstance(stmt, Block)]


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


def replace(func: Func, old: Stmt, new: Stmt | Body) -> Func:
    """Put `new` in the place of `old`. A loop that this leaves empty goes too."""
    path = path_to(func, old)
    for parent, child in zip(path[-2::-1], path[::-1], strict=False):
        changed = map_children(parent, lambda node, child=child, new=new: new if node is child else node)  # type: ignore[misc]
        new = () if isinstance(changed, For) and not changed.body else changed
    return map_children(func, lambda node: new if node is path[0] else node)


def tidy(tree: Tree, loops: Sequence[For]) -> Tree:
    """Simplify the guards and axes of the outermost blocks in a tree that stands within `loops`."""

    def visit(node: Node, around: tuple[For, ...]) -> Node:
        if isinstance(node, Block):
            rules = Simplifier(ranges_of(around), keep_units=True)
            axes = tuple(axis.but(value=rules.simplify(axis.value)) for axis in node.axes)
            return node.but(axes=axes, guard=rules.simplify(node.guard))
        within = (*around, node) if isinstance(node, For) else around
        return map_children(node, lambda child: visit(child, within)) if inner(node) else node

    start = tuple(loops)
    return map_children(tree, lambda node: visit(node, start)) if isinstance(tree, tuple) else visit(tree, start)  # type: ignore[return-value]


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
        return None

    return rewrite(tree, change)


class Namer:
    """Hands out names that a func does not use yet."""

    def __init__(self, func: Func) -> None:
        self.taken = names(func)
        self.blocks = {block.name for block in blocks_in(func)}
        axes = {axis.var.name for block in blocks_in(func) for axis in block.axes}
        self.not_axes = self.taken - axes

    def name(self, wish: str) -> str:
        """A name for a buffer or variable."""
        name = fresh(identifier(wish), self.taken)
        self.taken.add(name)
        self.not_axes.add(name)
        return name

    def var(self, wish: str) -> Var:
        """A new variable."""
        return Var(self.name(wish))

    def axis(self, wish: str) -> Var:
        """A variable for an axis of a new block that stands in no other. Other blocks may use the name too."""
        name = fresh(identifier(wish), self.not_axes)
        self.taken.add(name)
        return Var(name)

    def block(self, wish: str) -> str:
        """A name for a block."""
        name = fresh(wish, self.blocks)
        self.blocks.add(name)
        return name

    def copies(self, loops: Sequence[For], suffix: str = "") -> tuple[list[For], dict[Var, Expr]]:
        """Loops like `loops` with new variables, and the renaming."""
        renamed = {loop.var: self.var(loop.var.name + suffix) for loop in loops}
        copied = [loop.but(var=renamed[loop.var], extent=substitute(loop.extent, renamed), body=()) for loop in loops]
        return copied, dict(renamed)
