"""Matches statements against an instruction's body, and finds the tiles that its parameters stand for."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from refcomp.analysis.faults import out_of_bounds
from refcomp.analysis.solver import prove
from refcomp.lowering.blocks import without_blocks
from refcomp.lowering.simplify import simplify_body
from refcomp.spec.access import accesses, in_bounds, reads_memory
from refcomp.spec.affine import Simplifier, greatest, ranges_of
from refcomp.spec.expr import ONE, ZERO, Buffer, Expr, Layout, Load, Op, Var, const, substitute, variables
from refcomp.spec.ir import Body, For, If, Instruction, Store, Tile
from refcomp.spec.node import Node, rewrite

COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor", "fma")


class Mismatch(Exception):
    """Where some statements differ from an instruction's body."""


def _differ(ours: Node, theirs: Node) -> Mismatch:
    lines = [str(node).splitlines()[0].removesuffix(":") for node in (ours, theirs)]
    return Mismatch(f"`{lines[0]}` stands where the instruction has `{lines[1]}`.")


class _Matcher:
    """Unification: it walks both bodies together, binding the instruction's loops to ours and its buffers to tiles."""

    def __init__(self, outer: Sequence[For]) -> None:
        self.loops, self.depth = list(outer), len(outer)
        self.names: dict[Var, Expr] = {}
        self.tiles: dict[Buffer, Tile] = {}

    def body(self, ours: Body, theirs: Body) -> None:
        if len(ours) != len(theirs):
            raise Mismatch(f"There are {len(ours)} statements where the instruction has {len(theirs)}.")
        for one, other in zip(ours, theirs, strict=True):
            match one, other:
                case For(), For() if one.extent == substitute(other.extent, self.names):
                    self.loops.append(one)
                    self.names[other.var] = one.var
                    self.body(one.body, other.body)
                case If(), If():
                    self.expr(one.condition, other.condition)
                    self.body(one.body, other.body)
                    self.body(one.orelse, other.orelse)
                case Store(), Store():
                    self.element(one, other)
                    self.expr(one.value, other.value)
                case _:
                    raise _differ(one, other)

    def expr(self, ours: Expr, theirs: Expr) -> None:
        if ours.dtype is not theirs.dtype:
            raise Mismatch(f"{ours} is {ours.dtype}, where the instruction has {theirs.dtype}.")
        if isinstance(ours, Load) and isinstance(theirs, Load):
            return self.element(ours, theirs)
        if not reads_memory(theirs) and not reads_memory(ours):
            rules = Simplifier(ranges_of(self.loops))
            if rules.simplify(ours) == rules.simplify(substitute(theirs, self.names)):
                return None
        if not (isinstance(ours, Op) and isinstance(theirs, Op) and ours.name == theirs.name):
            raise _differ(ours, theirs)
        # If the operands do not match in this order, undo their bindings and try the other.
        tiles = dict(self.tiles)
        try:
            self.operands(ours.args, theirs.args)
        except Mismatch as first:
            if ours.name not in COMMUTATIVE:
                raise
            self.tiles = tiles
            try:
                self.operands((ours.args[1], ours.args[0], *ours.args[2:]), theirs.args)
            except Mismatch:
                raise first from None

    def operands(self, ours: Sequence[Expr], theirs: Sequence[Expr]) -> None:
        for one, other in zip(ours, theirs, strict=True):
            self.expr(one, other)

    def element(self, ours: Load | Store, theirs: Load | Store) -> None:
        """The tile's origin is what is left of our indices without theirs. It must not move within the instruction."""
        rules, lead = Simplifier(ranges_of(self.loops)), len(ours.indices) - len(theirs.indices)
        place, wanted = ours.buffer[ours.indices], theirs.buffer[theirs.indices]
        offsets = (ZERO,) * lead + substitute(theirs.indices, self.names)
        origin = tuple(rules.simplify(at - offset) for at, offset in zip(ours.indices, offsets, strict=False))
        moves = variables(origin) & {loop.var for loop in self.loops[self.depth :]} or any(map(reads_memory, origin))
        tile = Tile(ours.buffer, origin)
        if lead < 0 or moves or place.dtype is not wanted.dtype or self.tiles.setdefault(theirs.buffer, tile) != tile:
            what = f"the {wanted.dtype} element {wanted}"
            raise Mismatch(f"{place} is not {what} of one tile in the last axes of its buffer.")


def _without_fma(node: Node) -> Node | None:
    return node.args[2] + node.args[0] * node.args[1] if isinstance(node, Op) and node.name == "fma" else None


def _unclipped(body: Body, outer: Sequence[For]) -> Body:
    """A copy without its guard, if that only keeps it within the matrices of a global buffer, as TMA does itself."""
    match body:
        case (For() as loop,):
            return (loop.but(body=_unclipped(loop.body, [*outer, loop])),)
        case (If(guard, (Store() as store,), ()),):
            place: Load | Store = store
        case (Store(value=Op("if_then_else", (guard, Load() as place, fill))) as store,):
            if fill != const(0, fill.dtype):
                return body
            store = store.but(value=place)
        case _:
            return body
    inside = in_bounds(place.buffer.but(shape=place.buffer.shape[-2:]), place.indices[-2:])
    # The guard must be that test exactly. A narrower one skips elements that the instruction would copy.
    exact = not reads_memory(guard) and prove(inside, outer, [guard]) and prove(guard, outer, [inside])
    return (store,) if exact and place.buffer.scope == "global" else body


def _past_reach(tile: Tile, stored: bool, outer: Sequence[For]) -> str | None:
    """Why TMA, the copy engine, cannot take a tile of a global buffer."""
    name, (*lead, rows, columns) = tile.buffer.name, tile.buffer.shape
    if max(greatest(count, {}) for count in (rows, columns, prod(lead, start=ONE))) >= 2**31:
        return f"The instruction counts to 2^31, and {name} may have more rows, columns or matrices."
    if not all(prove(n > 0, outer) for n in (rows, columns)):
        return f"The instruction takes no empty buffer, and {name} may be one here."
    if stored and not all(prove(place >= 0, outer) for place in tile.indices[-2:]):
        return f"A tile that is stored cannot start before the first row or column of {name}."
    return None


def match_instruction(instruction: Instruction, body: Body, outer: Sequence[For]) -> tuple[Tile, ...] | Mismatch:
    """The tiles on which an instruction does what `body` does. `body` is simplified, and has no blocks."""
    params, theirs = instruction.body.params, simplify_body(without_blocks(instruction.body.body))
    if instruction.tensor_core:  # it stands for the sum over the reals, however that is rounded
        body, theirs = rewrite(body, _without_fma), rewrite(theirs, _without_fma)
    if any(needs.clipped for needs in instruction.needs):
        if any(map(out_of_bounds, accesses(body, outer))):  # the instruction would hide the fault
            return Mismatch("An access may be out of bounds.")
        body = _unclipped(body, outer)
    matcher = _Matcher(outer)
    try:
        matcher.body(body, theirs)
    except Mismatch as mismatch:
        return mismatch
    for param, needs in zip(params, instruction.needs, strict=True):
        if param not in matcher.tiles:
            return Mismatch(f"The instruction does not use its operand {param.name}.")
        buffer = matcher.tiles[param].buffer
        if buffer.scope not in needs.scopes:
            return Mismatch(f"{buffer.name} is in {buffer.scope}, but must be in {' or '.join(needs.scopes)}.")
        if needs.clipped and (fault := _past_reach(matcher.tiles[param], param in instruction.body.outputs, outer)):
            return Mismatch(fault)
        if needs.swizzled and buffer.layout != Layout.swizzled(buffer.dtype):
            return Mismatch(f"{buffer.name} must be swizzled.")
        # The hardware may read an operand later than its body says, so none may overlap the result.
        if param in instruction.body.outputs and sum(tile.buffer == buffer for tile in matcher.tiles.values()) > 1:
            return Mismatch(f"{buffer.name} would be both the result and another operand.")
    return tuple(matcher.tiles[param] for param in params)
