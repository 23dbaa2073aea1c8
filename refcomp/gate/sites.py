"""A func's statements with their names resolved, in forms that can be compared between two funcs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count

from refcomp.spec.access import reads_memory
from refcomp.spec.expr import Buffer, Const, Expr, Load, Op, Var, substitute
from refcomp.spec.ir import Block, Body, Call, For, Func, Let, Loops, Stmt, Store, inner, statements
from refcomp.spec.names import rebind
from refcomp.spec.node import Node, children


@dataclass(frozen=True, eq=False)
class Site:
    """A statement, the loops around it, and what the block axes and `Let` names in scope stand for."""

    stmt: Stmt
    loops: Loops
    values: Mapping[Var, Expr]
    within: tuple[Site, ...]

    @property
    def exprs(self) -> list[Expr]:
        """The statement's own expressions, as written. A store's are its value, and its element as a load."""
        if isinstance(self.stmt, Store):
            return [self.stmt.value, Load(self.stmt.buffer, self.stmt.indices)]
        return list(_own(self.stmt))

    @cached_property
    def resolved(self) -> tuple[Expr, ...]:
        """The same in terms of loops, sizes and loads."""
        return substitute(tuple(self.exprs), self.values)

    @cached_property
    def outline(self) -> Hashable:
        """What the statement, and those within it, do with data, wherever that lies. Most schedule steps keep this."""
        own = self.resolved[:1] if isinstance(self.stmt, Store) else filter(reads_memory, self.resolved)
        return tuple(map(outline, own)), frozenset(site.outline for site in self.within)


def _own(node: Node) -> Iterator[Expr]:
    for child in children(node):
        if isinstance(child, Expr):
            yield child
        elif not isinstance(child, Stmt):
            yield from _own(child)


def _nested(body: Body, loops: Loops, values: Mapping[Var, Expr]) -> Iterator[Site]:
    for stmt in body:
        names = stmt.bindings if isinstance(stmt, Block) else {stmt.var: stmt.value} if isinstance(stmt, Let) else {}
        bound = {**values, **{var: substitute(value, values) for var, value in names.items()}}
        around = (*loops, stmt.but(extent=substitute(stmt.extent, values))) if isinstance(stmt, For) else loops
        below = stmt.instruction.body.body if isinstance(stmt, Call) else inner(stmt)
        yield Site(stmt, loops, values, tuple(_nested(below, around, bound)))


@lru_cache(maxsize=16)
def sites(func: Func) -> tuple[Site, ...]:
    """Every statement of a func, and of the instructions that it calls."""
    found = list(_nested(func.body, (), {}))
    for site in found:  # the list grows as it is walked, breadth first
        found += site.within
    return tuple(found)


def parts(exprs: Iterable[Expr]) -> list[Expr]:
    """Every distinct subexpression. A resolved expression shares its parts, so a plain walk could take for ever."""
    found = list(dict.fromkeys(exprs))
    seen = set(found)
    for expr in found:
        below = expr.args if isinstance(expr, Op) else expr.indices if isinstance(expr, Load) else ()
        found += [part for part in dict.fromkeys(below) if part not in seen]
        seen.update(below)
    return found


@lru_cache(maxsize=1 << 14)
def outline(expr: Expr, constants: bool = True) -> Expr:
    """A resolved expression with all loads alike, and all index arithmetic. Without `constants`, so are those."""
    if isinstance(expr, Const):
        return expr if constants else Var("constant", expr.dtype)
    if isinstance(expr, Op) and (reads_memory(expr) or expr.dtype.is_float):
        return expr.but(args=tuple(outline(arg, constants) for arg in expr.args))
    return Var("data" if isinstance(expr, Load) else "index", expr.dtype)


def anonymous(func: Func) -> Func:
    """The func with its buffers and variables numbered in order. Sizes keep their names, which callers use."""
    defined: list[Buffer | Var] = [*func.params, *func.scratch]
    for stmt in statements(func):
        defined += stmt.bindings if isinstance(stmt, Block) else [vars(stmt)[x] for x in _DEFINING if x in vars(stmt)]
    taken = {var.name for var in func.sizes}
    unused = (f"x{at}" for at in count() if f"x{at}" not in taken)
    names = {old: old.but(name=next(unused)) for old in dict.fromkeys(defined)}
    params, scratch = (tuple(names[buffer] for buffer in buffers) for buffers in (func.params, func.scratch))
    renamed = func.but(name="main", params=params, scratch=scratch, body=rebind(func.body, names))
    return renamed.with_annotations({"outputs": tuple(names[param].name for param in func.outputs)})


_DEFINING = ("var", "buffer")
