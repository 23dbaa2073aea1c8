"""What a program reads and writes, derived from its statements, and the box that accesses touch (bounds inference)."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from math import gcd
from types import MappingProxyType
from typing import NamedTuple, TypeGuard

from refcomp.spec.affine import Linear, Simplifier, quotient_or_remainder, ranges_of, simplifier
from refcomp.spec.dtypes import INDEX
from refcomp.spec.empty_reductions import EmptyCase, empty_cases
from refcomp.spec.expr import (
    TRUE,
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    Var,
    all_of,
    conjuncts,
    const,
    in_range,
    only_sizes,
    op,
    substitute,
    variables,
)
from refcomp.spec.ir import Alloc, Arrive, Assert, Block, Body, Call, For, Func, If, Let, Loops, Stmt, Store, While
from refcomp.spec.node import Node, derived, rewrite, walk


class Lifetime(NamedTuple):
    """An allocation: how many loops stand around it, and the `order` of the first access within it."""

    depth: int
    start: int
    conditions: int = 0
    """How many conditions stand around it. They held for every access that it has seen."""


_WHOLE_CALL = Lifetime(0, 0)


@dataclass(frozen=True, eq=False)
class Access:
    """One load or store. Block axes are replaced by their values, so that only loops, sizes and data remain.

    It happens for each point of `loops` at which all `conditions` hold. Within one iteration of the loops that two
    accesses share, the one with the lower `order` comes first. `data` holds the `Let` variables that came from memory.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    writes: bool
    loops: Loops
    conditions: tuple[Expr, ...]
    stmt: Stmt
    blocks: tuple[Block, ...]
    order: int
    in_init: bool = False
    in_while: bool = False
    data: frozenset[Var] = frozenset()
    lifetimes: Mapping[Buffer, Lifetime] = field(default_factory=dict)
    """Those of the buffers that are allocated around the access."""

    @property
    def lifetime(self) -> Lifetime:
        """Which allocation of its buffer the access touches. One buffer may have several, one after another."""
        return self.lifetimes.get(self.buffer, _WHOLE_CALL)

    @property
    def block(self) -> Block | None:
        """The innermost block around the access."""
        return self.blocks[-1] if self.blocks else None

    @cached_property
    def simplifier(self) -> Simplifier:
        """A simplifier that knows the ranges of the access's loops."""
        return simplifier(ranges_of(self.loops))

    @property
    def static_conditions(self) -> list[Expr]:
        """The conditions that a proof may assume."""
        return [condition for condition in self.conditions if self.is_static(condition)]

    @property
    def is_certain(self) -> bool:
        """Whether loops and sizes alone decide which element it touches, and when."""
        return all(map(self.is_static, self.indices + self.conditions))

    def is_static(self, expr: Expr) -> bool:
        """Whether `expr` depends on loops and sizes alone."""
        return not reads_memory(expr) and self.data.isdisjoint(variables(expr))


def reads_memory(expr: Expr) -> bool:
    """Whether an expression holds a load."""
    state = expr.__dict__
    if "_reads" not in state:
        state["_reads"] = isinstance(expr, Load) or (isinstance(expr, Op) and any(map(reads_memory, expr.args)))
    return state["_reads"]


def in_bounds(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """The condition that `indices` name an element of `buffer`."""
    return all_of(in_range(index, size) for index, size in zip(indices, buffer.shape, strict=True))


def inline_call(call: Call) -> Body:
    """An instruction's body, acting on the call's tiles. Its own names get a dot, which no other name has."""
    tiles = {param: tile for tile, param, _ in call.operands}
    clipped = [param for _, param, needs in call.operands if needs.clipped]

    def change(node: Node) -> Node | None:
        if isinstance(node, Var):
            return node.but(name=f".{node.name}")
        if isinstance(node, Load | Store) and node.buffer in tiles:
            tile = tiles[node.buffer]
            # A tile lies in its buffer's last axes, so the leading indices stay as they are.
            lead = len(tile.indices) - len(node.indices)
            moved = (origin + place for origin, place in zip(tile.indices[lead:], node.indices, strict=True))
            new = node.but(buffer=tile.buffer, indices=(*tile.indices[:lead], *moved))
            if node.buffer not in clipped:
                return new
            # Outside its buffer, a clipped tile reads as zero and is not written.
            matrix = tile.buffer.but(shape=tile.buffer.shape[lead:])
            inside = in_bounds(matrix, new.indices[lead:])
            if isinstance(new, Store):
                return If(inside, (new,))
            return op("if_then_else", inside, new, const(0, new.dtype))
        if hasattr(node, "var"):
            return node.but(var=change(node.var))
        return None

    return rewrite(call.instruction.body.body, change)


class _Scope(NamedTuple):
    """What an `Access` will say of its surroundings. `values` gives each name in terms of loops and sizes."""

    values: Mapping[Var, Expr]
    loops: Loops = ()
    conditions: tuple[Expr, ...] = ()
    blocks: tuple[Block, ...] = ()
    in_init: bool = False
    in_while: bool = False
    data: frozenset[Var] = frozenset()
    lifetimes: Mapping[Buffer, Lifetime] = MappingProxyType({})
    call: Call | None = None

    def given(self, condition: Expr) -> _Scope:
        if condition is TRUE:
            return self
        return self._replace(conditions=(*self.conditions, *conjuncts(substitute(condition, self.values))))

    def within(self, loop: For) -> _Scope:
        extent = substitute(loop.extent, self.values)
        return self._replace(loops=(*self.loops, loop if extent is loop.extent else loop.but(extent=extent)))

    def binding(self, values: Mapping[Var, Expr]) -> _Scope:
        values = {var: substitute(value, self.values) for var, value in values.items()}
        # A load is not substituted, since its element may change between the definition and a use.
        static = {var: value for var, value in values.items() if not reads_memory(value)}
        return self._replace(values={**self.values, **static}, data=self.data | (values.keys() - static.keys()))


class _Collector:
    def __init__(self, cases: Sequence[EmptyCase]) -> None:
        self.found: list[Access] = []
        self.cases = cases

    def record(self, node: Load | Store, stmt: Stmt, at: _Scope) -> None:
        indices, writes = substitute(node.indices, at.values), isinstance(node, Store)
        where = at.loops, at.conditions, at.call or stmt, at.blocks, len(self.found)
        self.found.append(Access(node.buffer, indices, writes, *where, at.in_init, at.in_while, at.data, at.lifetimes))

    def expr(self, expr: Expr, stmt: Stmt, at: _Scope) -> None:
        if not reads_memory(expr):
            return
        if isinstance(expr, Op) and expr.name == "if_then_else":  # unlike `select`, it reads only one side
            condition, yes, no = expr.args
            self.expr(condition, stmt, at)
            self.expr(yes, stmt, at.given(condition))
            self.expr(no, stmt, at.given(op("not", condition)))
            return
        for child in expr.args if isinstance(expr, Op) else expr.indices if isinstance(expr, Load) else ():
            self.expr(child, stmt, at)
        if isinstance(expr, Load):
            self.record(expr, stmt, at)

    def body(self, body: Iterable[Stmt], at: _Scope) -> None:
        for stmt in body:
            match stmt:
                case Store(_, indices, value):
                    for expr in (value, *indices):
                        self.expr(expr, stmt, at)
                    self.record(stmt, stmt, at)
                case For():
                    for case in self.cases:
                        if case.before is stmt:
                            self.empty_case(case, at)
                    self.body(stmt.body, at.within(stmt))
                case Block():
                    self.block(stmt, at)
                case If(condition, yes, no):
                    self.expr(condition, stmt, at)
                    self.body(yes, at.given(condition))
                    self.body(no, at.given(op("not", condition)))
                case While(condition, repeated):
                    self.expr(condition, stmt, at._replace(in_while=True))
                    self.body(repeated, at.given(condition)._replace(in_while=True))
                case Assert(condition):
                    self.expr(condition, stmt, at)
                case Let(var, value, within):
                    self.expr(value, stmt, at)
                    self.body(within, at.binding({var: value}))
                case Alloc(buffer, within):
                    lifetime = Lifetime(len(at.loops), len(self.found), len(at.conditions))
                    self.body(within, at._replace(lifetimes={**at.lifetimes, buffer: lifetime}))
                case Arrive(_, within):
                    self.body(within, at)
                case Call():
                    for place in (place for tile in stmt.tiles for place in tile.indices):
                        self.expr(place, stmt, at)
                    self.body(inline_call(stmt), at._replace(call=stmt))

    def block(self, block: Block, at: _Scope) -> None:
        at = at._replace(blocks=(*at.blocks, block))
        self.expr(block.guard, block, at)
        at = at.given(block.guard)
        for axis in block.axes:
            self.expr(axis.value, block, at)
        at = at.binding(block.bindings)
        if block.init:
            first = at.given(block.starts)
            self.body(block.init, first._replace(in_init=True))
        self.body(block.body, at)

    def empty_case(self, case: EmptyCase, at: _Scope) -> None:
        at = reduce(_Scope.within, case.loops, at._replace(blocks=at.blocks + case.blocks, in_init=True))
        self.expr(case.guard, case.block, at := at.given(case.empty))
        self.body(case.block.init, at.given(case.guard).binding(case.values))


def accesses(tree: Func | Stmt | Iterable[Stmt], loops: Sequence[For] = ()) -> list[Access]:
    """Every access in a tree that stands within `loops`, in program order. An instruction's are those of its body."""
    return list(_accesses_of_func(tree)) if isinstance(tree, Func) and not loops else _collect(tree, loops)


def _collect(tree: Func | Stmt | Iterable[Stmt], loops: Sequence[For] = ()) -> list[Access]:
    body = tree.body if isinstance(tree, Func) else (tree,) if isinstance(tree, Stmt) else tuple(tree)
    collector = _Collector(empty_cases(tree if isinstance(tree, Func) else body))
    collector.body(body, _Scope({}, tuple(loops)))
    return collector.found


_accesses_of_func: Callable[[Func], list[Access]] = derived(_collect)


def uses(func: Func, buffer: Buffer) -> list[Access]:
    """A func's accesses to one buffer, in program order."""
    return [access for access in accesses(func) if access.buffer == buffer]


def under(found: Iterable[Access], loop: For) -> list[Access]:
    """The accesses within a loop."""
    return [access for access in found if any(outer.var is loop.var for outer in access.loops)]


def inner_vars(found: Iterable[Access], depth: int) -> set[Var]:
    """The variables of the loops around some accesses, but for the `depth` outermost."""
    return {loop.var for access in found for loop in access.loops[depth:]}


@dataclass(frozen=True)
class Update:
    """A store of the form `x = op(x, term)`, where `op` is add, mul, min, max, and, or or xor."""

    op: str
    term: Expr

    @property
    def identity(self) -> Const:
        """The term that changes nothing."""
        dtype = self.term.dtype
        ones = -1 if dtype.is_signed else dtype.highest
        # -0.0, because 0.0 + -0.0 would lose a sign.
        values = {"add": -0.0, "mul": 1, "min": dtype.highest, "max": dtype.lowest, "and": ones, "or": 0, "xor": 0}
        return const(values[self.op], dtype)

    @property
    def rounds(self) -> bool:
        """Whether the order of the terms can change the bits."""
        return self.term.dtype.is_float and self.op in ("add", "mul")


def update_of(store: Stmt) -> Update | None:
    """How `store` accumulates into its element, if it does and nothing else in it reads that buffer."""
    if not isinstance(store, Store):
        return None
    own = Load(store.buffer, store.indices)
    match store.value:
        case Op("fma", (left, right, last)) if last == own:
            update = Update("add", left * right)
        case Op("add" | "mul" | "min" | "max" | "and" | "or" | "xor" as name, (left, right)) if own in (left, right):
            update = Update(name, right if left == own else left)
        case _:
            return None
    again = any(isinstance(node, Load) and node.buffer == store.buffer for node in walk((update.term, *store.indices)))
    return None if again else update


Window = tuple[tuple[Expr, Expr], ...]
"""An origin and an extent for each axis of a buffer."""


def sweep(access: Access, expr: Expr, inner: Collection[Var]) -> tuple[Linear, Linear] | None:
    """`(origin, width)` such that `expr` stays within `origin` to `origin + width` as the `inner` loops run.

    The origin depends on the other loops and the width on sizes alone. None if there is no such pair.
    """
    rules = access.simplifier
    form = rules.linear(expr)
    origin, width = Linear({}, form.offset), Linear({})
    for atom, factor in form.terms.items():
        low, high = rules.interval(atom)
        start, reach = Linear({}, low), Linear({}, high - low)
        loop = next((loop for loop in access.loops if loop.var == atom), None)
        if not access.is_static(atom):
            pass  # only its interval is known
        elif variables(atom).isdisjoint(inner):
            start, reach = Linear({atom: 1}), Linear({})
        elif loop and only_sizes(loop.extent):
            reach = rules.linear(loop.extent).plus(-1)
        elif (parts := quotient_or_remainder(atom, "floordiv")) and (top := sweep(access, parts[0], inner)):
            # (origin + t) // d - origin // d <= (origin % d + t) // d, and origin % d is at most `furthest`:
            # for (8 * i + t) // 4 with t <= 7, that is 0, so the width is 1.
            step = gcd(parts[1], *top[0].terms.values())
            furthest = parts[1] - step + top[0].offset % step
            start, reach = rules.floordiv(top[0], parts[1]), rules.floordiv(top[1].plus(furthest), parts[1])
        origin = origin.plus(start if factor > 0 else start.plus(reach), factor)
        width = width.plus(reach, abs(factor))
    return (origin, width) if rules.fits(form) else None


def window(found: Sequence[Access], inner: Collection[Var]) -> Window:
    """A box that holds every in-bounds element which some accesses to one buffer touch as the `inner` loops run.

    Origins depend on the other loops, and the box may stick out of the buffer. Extents depend on sizes alone.
    """
    rules = found[0].simplifier
    box = []
    for axis, size in enumerate(found[0].buffer.shape):
        swept = [sweep(access, access.indices[axis], inner) for access in found]
        whole = rules.linear(size)
        hull = _hull(rules, [pair for pair in swept if pair]) if all(swept) else None
        # The whole axis will do where the hull is unknown, or is no smaller.
        if hull is None or rules.span(hull[1].plus(whole, -1))[0] >= 0 or rules.span(hull[1])[1] > rules.span(whole)[1]:
            hull = Linear({}), whole
        box.append((hull[0].expr(), hull[1].expr()))
    return tuple(box)


def _hull(rules: Simplifier, swept: list[tuple[Linear, Linear]]) -> tuple[Linear, Linear]:
    """The origin and extent of a range that holds all the given ones."""
    origin, width = swept[0]
    below = min(rules.span(start.plus(origin, -1))[0] for start, _ in swept)
    above = max(rules.span(start.plus(reach).plus(origin, -1).plus(width, -1))[1] for start, reach in swept)
    return origin.plus(below), width.plus(above - below + 1)


def is_limit(test: Expr) -> TypeGuard[Op]:
    """Whether a test is `a < b` of indices that read no memory."""
    return isinstance(test, Op) and test.name == "lt" and test.args[0].dtype is INDEX and not reads_memory(test)
