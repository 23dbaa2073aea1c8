"""Collects the IR's statements while a func's text is read, and gives its buffers and values their names."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from refcomp.spec import ir
from refcomp.spec.access import reads_memory
from refcomp.spec.affine import simplify
from refcomp.spec.dtypes import BOOL, DType
from refcomp.spec.expr import ONE, TRUE, ZERO, Buffer, Const, Expr, Load, Var, variables
from refcomp.spec.identifiers import fresh, identifier
from refcomp.spec.limits import MAX_DEPTH
from refcomp.spec.node import find
from refcomp.spec.text import jumps
from refcomp.spec.text.scope import Effects, Scope
from refcomp.spec.text.source import fail, limited
from refcomp.spec.text.values import Value, at_lane, convert, held, is_narrow, lane, lanes_of, type_of, widened
from refcomp.support.errors import InvalidProgram

Opener = Callable[[ir.Body], ir.Body]
"""Wraps a definition or a loop around the statements that can see it."""


class _Group(NamedTuple):
    node: ast.AST
    opener: Opener
    body: list[ir.Stmt]


class Builder(Effects):
    """The statements of one func so far.

    The text is flat and the IR nests: `a; x = v; b` is (a, Let(x, v, (b,))). So each definition opens a group, and at
    the end of a suite its groups are wrapped from the last to the first.
    """

    def __init__(self, definition: ast.AST) -> None:
        self.node = definition
        """The statement that is being read."""
        self.origins: dict[int, tuple[ir.Stmt, ast.AST]] = {}
        """The text of each statement, by its `id`, for placing a broken rule. The entry keeps that `id` taken."""
        self.buffers: dict[str, Buffer] = {}
        self.data: set[Var] = set()
        """The variables whose values come from memory."""
        self.atomics: list[Buffer] = []
        """The target of each atomic operation so far."""
        self.results: set[Buffer] = set()
        """The buffers that hold what is returned."""
        self.jumps = 0
        self._groups = [_Group(definition, tuple, [])]

    def emit(self, *body: ir.Stmt) -> None:
        """Add statements."""
        self.count += len(body)
        self._add(body, self.node)

    def _add(self, body: ir.Body, node: ast.AST) -> None:
        for stmt in body:
            self.origins.setdefault(id(stmt), (limited(node, stmt), node))
            if any(var.name[0] == "#" for var in variables(stmt)):
                raise fail(node, "expected a scalar, but this is a vector; T.Shuffle([vector], [0]) takes one lane")
        self._groups[-1].body.extend(body)

    def open(self, opener: Opener) -> None:
        """Put the statements that follow within something."""
        if len(self._groups) > 2 * MAX_DEPTH:
            raise fail(self.node, f"definitions nest more than {MAX_DEPTH} deep")
        self.count += 1
        self._groups.append(_Group(self.node, opener, []))

    @contextmanager
    def closing(self) -> Iterator[None]:
        """What is opened within ends here."""
        depth = len(self._groups)
        yield
        while len(self._groups) > depth:
            node, opener, body = self._groups.pop()
            try:
                wrapped = opener(tuple(body))
            except InvalidProgram as error:
                raise fail(node, str(error)) from None
            self._add(wrapped, node)

    def gathered(self, read: Callable[[], object]) -> ir.Body:
        """The statements that `read` adds, kept apart."""
        self._groups.append(_Group(self.node, tuple, []))
        with self.closing():
            read()
        return tuple(self._groups.pop().body)

    def declare(self, buffer: Buffer, scope: Scope) -> Buffer:
        """Bring a buffer into scope, renamed if its name stands for another."""
        if buffer.name in scope.visible or self.buffers.get(buffer.name, buffer) != buffer:
            buffer = buffer.but(name=fresh(buffer.name, self.buffers))
        self.buffers[buffer.name] = buffer
        scope.visible.add(buffer.name)
        return buffer

    def temporary(self, name: str, dtype: DType, lanes: int = 1, memory: str = "local") -> Load:
        """The scalar or vector in a new buffer, whose name no other in the func has or will have."""
        shape = (Const(lanes),) * (lanes > 1)
        buffer = Buffer(fresh(identifier(name), self.buffers), shape, dtype, memory)
        self.buffers[buffer.name] = buffer.but(scope="taken")
        return Load(buffer, (lane(lanes),) * len(shape))

    def allocate(self, buffer: Buffer) -> None:
        """Give a buffer to the statements that follow."""
        self.open(lambda body: (ir.Alloc(buffer, body),))

    def reads_data(self, value: Expr) -> bool:
        """Whether a value comes from memory."""
        return reads_memory(value) or not self.data.isdisjoint(variables(value))

    def let(self, name: str, value: Value, scope: Scope, dtype: DType | None = None) -> Value:
        """Evaluate a value now, for the statements that follow. A vector is kept in a buffer."""
        narrow = is_narrow(value) and dtype in (None, type_of(value))
        expr = held(value) if narrow or dtype is None else convert(value, dtype)
        if (lanes := lanes_of(expr)) > 1:
            if not reads_memory(expr):
                return widened(expr, narrow)
            self.allocate((kept := self.temporary(name, expr.dtype, lanes)).buffer)
            self.store(kept, expr, scope)
            return widened(kept, narrow)
        var = scope.variable(name, expr.dtype)
        if self.reads_data(expr):
            self.data.add(var)
        self.open(lambda body: (ir.Let(var, expr, body),))
        return widened(var, narrow)

    def store(self, target: Load, value: Value, scope: Scope, mask: Expr = TRUE) -> None:
        """Write an element, or the lanes of a vector where `mask` holds. All lanes are read before any is written."""
        stored = convert(value, target.dtype)
        lanes = lanes_of((target, stored, mask))
        if lanes != lanes_of(target):
            raise InvalidProgram(f"a vector of {lanes} lanes does not fit in one element of {target.buffer.name}")
        if lanes == 1:
            return self.emit(*ir.guarded(mask, (ir.Store(target.buffer, target.indices, stored),)))
        each = lane(lanes)
        steps = (simplify(at_lane(index, each + 1) - at_lane(index, each), {}) for index in target.indices)
        apart = any(isinstance(step, Const) and step != ZERO for step in steps)

        def settled(expr: Expr) -> Expr:
            own = [load for load in find(expr, Load) if load.buffer == target.buffer]
            return expr if all(apart and load == target for load in own) else held(self.let("lanes", expr, scope))

        with self.closing():
            store = ir.Store(target.buffer, tuple(map(settled, target.indices)), settled(stored))
            body, var = ir.guarded(settled(mask), (store,)), scope.nested().variable("lane")
            at_once = apart and not any(map(self.reads_data, target.indices))
            kind = ir.LoopKind.VECTOR if at_once else ir.LoopKind.SERIAL
            self.emit(ir.For(var, ONE * lanes, at_lane(body, var), kind))

    def jump(self, kind: str) -> None:
        """Add a jump, for `landing` to remove."""
        self.jumps += 1
        self.emit(jumps.Jump(kind))

    def landing(self, body: ir.Body, *kinds: str) -> ir.Body:
        """Statements in which each jump of these kinds goes to their end."""
        if not (self.jumps and jumps.has_jump(body, kinds)):
            return body
        return jumps.landing(body, kinds, self.temporary(f"did_{kinds[0]}", BOOL).buffer)
