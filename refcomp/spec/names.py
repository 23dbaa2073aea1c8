"""The names within a func: which are in use, and new ones that are not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from refcomp.spec.expr import Expr, Var, substitute
from refcomp.spec.identifiers import claim, fresh, identifier
from refcomp.spec.ir import Alloc, Block, Body, For, Func, Let, Loops, Stmt, inner, map_inner, statements, statements_of
from refcomp.spec.node import N, Node, map_children, rewrite

_LONGEST = 200
"""A new name is cut to this, since each split and fuse would double it."""


def names(func: Func) -> set[str]:
    """The names of a func's buffers and variables."""
    found = {buffer.name for buffer in func.params + func.scratch} | {size.name for size in func.sizes}
    for stmt in statements(func):
        if isinstance(stmt, For | Let):
            found.add(stmt.var.name)
        elif isinstance(stmt, Block):
            found.update(axis.var.name for axis in stmt.axes)
        elif isinstance(stmt, Alloc):
            found.add(stmt.buffer.name)
    return found


def rebind(body: Body, names: Mapping[N, Node]) -> Body:
    """Replace buffers and variables wherever they are used or defined."""

    new = dict[Node, Node](names.items())

    def change(node: Node) -> Node | None:
        if isinstance(node, Var):
            return new.get(node)
        for name in ("buffer", "var"):
            if (old := node.__dict__.get(name)) in new:
                return node.but(**{name: new[old]})
        return None

    return rewrite(body, change)


def unique_buffers(func: Func) -> Func:
    """Give each allocation a buffer of its own, so that each can get its own shape and scope."""
    taken, seen = names(func), set(func.scratch)

    def visit(stmt: Stmt, around: Loops) -> Stmt:
        if isinstance(stmt, Alloc):
            if stmt.buffer in seen:
                own = stmt.buffer.but(name=claim(stmt.buffer.name, taken))
                stmt = Alloc(own, rebind(stmt.body, {stmt.buffer: own}))
            seen.add(stmt.buffer)
        return map_inner(stmt, visit)

    return map_inner(func, visit)


def unique_names(func: Func) -> Func:
    """Rename loops and blocks so that a name picks out one of them. The first to use a name keeps it."""
    taken = names(func)
    block_names = {stmt.name for stmt in statements_of(func, Block)}
    loops: set[str] = set()
    blocks: set[str] = set()

    def visit(node: Node) -> Node:
        if isinstance(node, For):
            if node.var.name in loops:
                var = Var(claim(node.var.name, taken))
                node = node.but(var=var, body=substitute(node.body, {node.var: var}))
            loops.add(node.var.name)
        elif isinstance(node, Block):
            name = fresh(node.name, block_names | blocks) if node.name in blocks else node.name
            blocks.add(name)
            node = node if name == node.name else node.but(name=name)
        return map_children(node, visit) if inner(node) else node

    return map_children(func, visit)


class Namer:
    """Hands out names that a func does not use yet."""

    def __init__(self, func: Func) -> None:
        blocks = statements_of(func, Block)
        self.taken = names(func)
        self.blocks = {block.name for block in blocks}
        axes = {axis.var.name for block in blocks for axis in block.axes}
        self.not_axes = self.taken - axes

    def name(self, wish: str) -> str:
        """A name for a buffer or variable."""
        name = claim(identifier(wish[:_LONGEST]), self.taken)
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
        return claim(wish, self.blocks)

    def copies(self, loops: Sequence[For], suffix: str = "") -> tuple[list[For], dict[Var, Expr]]:
        """Loops like `loops` with new variables, and the renaming."""
        renamed = {loop.var: self.var(loop.var.name + suffix) for loop in loops}
        copied = [loop.but(var=renamed[loop.var], extent=substitute(loop.extent, renamed), body=()) for loop in loops]
        return copied, dict(renamed)
