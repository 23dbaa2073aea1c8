"""What a program reads and writes, derived from its statements: accesses, windows and addresses."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd

from refcomp.spec.affine import Interval, Linear, Simplifier, interval, quotient_or_remainder, simplifier
from refcomp.spec.expr import (
    ONE,
    ZERO,
    Buffer,
    Const,
    Expr,
    Layout,
    Load,
    Op,
    Var,
    all_of,
    conjuncts,
    const,
    only_sizes,
    op,
    substitute,
    variables,
)
from refcomp.spec.ir import Alloc, Arrive, Assert, Block, Body, Call, For, Func, If, Let, Stmt, Store, While
from refcomp.spec.node import Node, children, rewrite, walk

Window = tuple[tuple[Expr, Expr], ...]
"""An origin and an extent for each axis of a buffer."""


@dataclass(frozen=True, eq=False)
class Access:
    """One load or store. Block axes are replaced by their values, so that only loops, sizes and data remain.

    It happens for each point of `loops` at which all `conditions` hold. Within one iteration of the loops that two
    accesses share, the one with the lower `order` comes first. `data` holds the `Let` variables that came from memory.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    writes: bool
    loops: tuple[For, ...]
    conditions: tuple[Expr, ...]
    stmt: Stmt
    blocks: tuple[Block, ...]
    order: int
    in_init: bool = False
    in_while: bool = False
    data: frozenset[Var] = frozenset()

    @property
    def block(self) -> Block | None:
        """The innermost block around the access."""
        return self.blocks[-1] if self.blocks else None

    @cached_property
    def simplifier(self) -> Simplifier:
        """A simplifier that knows the ranges of the access's loops."""
        return simplifier(ranges_of(self.loops))

    def is_static(self, expr: Expr) -> bool:
        """Whether `expr` depends on loops and sizes alone."""
        return not reads_memory(expr) and self.data.isdisjoint(variables(expr))


def reads_memory(expr: Expr) -> bool:
    """Whether an expression holds a load."""
    state = expr.__dict__
    if "_reads" not in state:
        state["_reads"] = isinstance(expr, Load) or (isinstance(expr, Op) and any(map(reads_memory, expr.args)))
    return state["_reads"]


def ranges_of(loops: Iterable[For]) -> dict[Var, Interval]:
    """The range of each loop's variable, given loops from the outermost in."""
    ranges: dict[Var, Interval] = {}
    for loop in loops:
        count = loop.extent.value if isinstance(loop.extent, Const) else interval(loop.extent, ranges)[1]
        ranges[loop.var] = 0, max(count - 1, 0)
    return ranges


def in_bounds(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """The condition that `indices` name an element of `buffer`."""
    return all_of(all_of([index >= 0, index < size]) for index, size in zip(indices, buffer.shape, strict=True))


def inline_call(call: Call) -> Body:
    """An instruction's body, acting on the call's tiles. Its own names get a dot, which no other name has."""
    body = call.instruction.body
    tiles = dict(zip(body.params, call.tiles, strict=True))
    clipped = [param for param, needs in zip(body.params, call.instruction.needs, strict=True) if needs.clipped]

    def change(node: Node) -> Node | None:
        if isinstance(node, Var):
            return node.but(name=f".{node.name}")
        if isinstance(node, Load | Store) and node.buffer in tiles:
            tile = tiles[node.buffer]
            lead = len(tile.indices) - len(node.indices)
            moved = (origin + place for origin, place in zip(tile.indices[lead:], node.indices, strict=True))
            new = node.but(buffer=tile.buffer, indices=(*tile.indices[:lead], *moved))
            if node.buffer not in clipped:
                return new
            matrix = tile.buffer.but(shape=tile.buffer.shape[lead:])
            inside = in_bounds(matrix, new.indices[lead:])
            return (
                If(inside, (new,)) if isinstance(new, Store) else op("if_then_else", inside, new, const(0, new.dtype))
            )
        if hasattr(node, "var"):
            return node.but(var=change(node.var))
        return None

    return rewrite(body.body, change)


@dataclass(frozen=True)
class _Scope:
    values: Mapping[Var, Expr]
    loops: tuple[For, ...] = ()
    conditions: tuple[Expr, ...] = ()
    blocks: tuple[Block, ...] = ()
    in_init: bool = False
    in_while: bool = False
    data: frozenset[Var] = frozenset()
    call: Call | None = None

    def given(self, condition: Expr) -> _Scope:
        return replace(self, conditions=(*self.conditions, *conjuncts(substitute(condition, self.values))))

    def binding(self, values: Mapping[Var, Expr]) -> _Scope:
        values = {var: substitute(value, self.values) for var, value in values.items()}
        static = {var: value for var, value in values.items() if not reads_memory(value)}
        return replace(self, values={**self.values, **static}, data=self.data | (values.keys() - static.keys()))


class _Collector:
    def __init__(self) -> None:
        self.found: list[Access] = []

    def record(self, node: Load | Store, stmt: Stmt, at: _Scope) -> None:
        indices, writes = substitute(node.indices, at.values), isinstance(node, Store)
        place = at.loops, at.conditions, at.call or stmt, at.blocks, len(self.found)
        self.found.append(Access(node.buffer, indices, writes, *place, at.in_init, at.in_while, at.data))

    def expr(self, expr: Expr, stmt: Stmt, at: _Scope) -> None:
        if not reads_memory(expr):
            return
        if isinstance(expr, Op) and expr.name == "if_then_else":
            condition, yes, no = expr.args
            self.expr(condition, stmt, at)
            self.expr(yes, stmt, at.given(condition))
            self.expr(no, stmt, at.given(op("not", condition)))
            return
        for child in children(expr):
            self.expr(child, stmt, at)  # type: ignore[arg-type]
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
                    extent = substitute(stmt.extent, at.values)
                    loop = stmt if extent is stmt.extent else stmt.but(extent=extent)
                    self.body(stmt.body, replace(at, loops=(*at.loops, loop)))
                case Block():
                    self.block(stmt, at)
                case If(condition, yes, no):
                    self.expr(condition, stmt, at)
                    self.body(yes, at.given(condition))
                    self.body(no, at.given(op("not", condition)))
                case While(condition, repeated):
                    self.expr(condition, stmt, replace(at, in_while=True))
                    self.body(repeated, replace(at.given(condition), in_while=True))
                case Assert(condition):
                    self.expr(condition, stmt, at)
                case Let(var, value, within):
                    self.expr(value, stmt, at)
                    self.body(within, at.binding({var: value}))
                case Alloc(_, within) | Arrive(_, within):
                    self.body(within, at)
                case Call():
                    for place in (place for tile in stmt.tiles for place in tile.indices):
                        self.expr(place, stmt, at)
                    self.body(inline_call(stmt), replace(at, call=stmt))

    def block(self, block: Block, at: _Scope) -> None:
        at = replace(at, blocks=(*at.blocks, block))
        self.expr(block.guard, block, at)
        at = at.given(block.guard)
        for axis in block.axes:
            self.expr(axis.value, block, at)
        at = first = at.binding(block.bindings)
        if block.init:
            for axis in block.reduce_axes:
                first = first.given(op("eq", axis.var, 0))
            self.body(block.init, replace(first, in_init=True))
        self.body(block.body, at)


def accesses(tree: Func | Stmt | Iterable[Stmt], loops: Sequence[For] = ()) -> list[Access]:
    """Every access in a tree that stands within `loops`, in program order. An instruction's are those of its body."""
    cached = isinstance(tree, Func) and not loops
    if cached and "_accesses" in tree.__dict__:
        return list(tree.__dict__["_accesses"])
    collector = _Collector()
    body = tree.body if isinstance(tree, Func) else (tree,) if isinstance(tree, Stmt) else tree
    collector.body(body, _Scope({}, tuple(loops)))
    if cached:
        tree.__dict__["_accesses"] = tuple(collector.found)
    return collector.found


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
            pass
        elif variables(atom).isdisjoint(inner):
            start, reach = Linear({atom: 1}), Linear({})
        elif loop and only_sizes(loop.extent):
            reach = rules.linear(loop.extent).plus(-1)
        elif (parts := quotient_or_remainder(atom, "floordiv")) and (top := sweep(access, parts[0], inner)):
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


@dataclass(frozen=True)
class Update:
    """A store of the form `x = op(x, term)`, where `op` is add, mul, min, max, and, or or xor."""

    op: str
    term: Expr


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


def strides(buffer: Buffer) -> tuple[Expr, ...]:
    """How many elements apart neighbours along each axis are, before any swizzle. The buffer has no panels."""
    aligns = {axis: (factor, offset) for axis, factor, offset in buffer.layout.aligns}
    rules = Simplifier({})
    found: list[Expr] = []
    stride: Expr = ONE
    for axis in reversed(range(len(buffer.shape))):
        if axis in aligns:
            factor, offset = aligns[axis]
            stride = stride + (offset - stride) % factor
        found.append(rules.simplify(stride))
        stride = found[-1] * buffer.shape[axis]
    return tuple(found[::-1])


def in_panels(buffer: Buffer) -> Buffer:
    """A buffer as it is stored. If its layout has panels, they get an axis before the last two."""
    if not (width := buffer.layout.panel):
        return buffer
    *lead, rows, columns = buffer.shape
    shape = (*lead, (columns + width - 1) // width, rows, Const(width))
    return buffer.but(shape=shape, layout=Layout(swizzle=buffer.layout.swizzle))


def address(buffer: Buffer, indices: Sequence[Expr], swizzled: bool = True) -> Expr:
    """The offset of an element from the start of its buffer, in elements and unsimplified."""
    if width := buffer.layout.panel:
        buffer, indices = in_panels(buffer), (*indices[:-2], indices[-1] // width, indices[-2], indices[-1] % width)
    offset = sum((place * stride for place, stride in zip(indices, strides(buffer), strict=True)), start=ZERO)
    if buffer.layout.swizzle and swizzled:
        bits, low, high = buffer.layout.swizzle
        return op("xor", offset, offset // (1 << high) % (1 << bits) * (1 << low))
    return offset


def footprint(buffer: Buffer) -> int:
    """The bytes that a buffer takes, with padding, when every size parameter is at its bound."""
    buffer = in_panels(buffer)
    aligns = {axis: (factor, offset) for axis, factor, offset in buffer.layout.aligns}
    count = 1
    for axis in reversed(range(len(buffer.shape))):
        if axis in aligns:
            count += (aligns[axis][1] - count) % aligns[axis][0]
        count *= max(interval(buffer.shape[axis], {})[1], 0)
    if buffer.layout.swizzle:
        bits, low, _ = buffer.layout.swizzle
        count += -count % (1 << low + bits)
    return count * buffer.dtype.bytes
