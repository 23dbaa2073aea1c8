"""Prints lowered funcs as C. Names are numbered and messages stay in Python, so no text of a user's reaches the C."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from textwrap import indent

from refcomp import Error, TargetError, Trap
from refcomp import backend as ir
from refcomp_cc.scalars import Scalars, c_type, literal


def _braced(head: str, lines: Iterable[str]) -> str:
    return f"{head} {{\n".lstrip() + "".join(indent(line, "    ") + "\n" for line in lines) + "}"


class Printer:
    """Gathers one C file. A function returns 0, or the number of the first of `faults` that it met, counted from 1."""

    def __init__(self) -> None:
        self.faults: list[Callable[[], Error]] = []
        self._scalars = Scalars()
        self._names: dict[ir.Func | ir.Buffer | ir.Var, str] = {}
        self._functions: list[str] = []

    def source(self) -> str:
        """The whole file."""
        prelude = Path(__file__).with_name("prelude.h").read_text("utf-8")
        return "\n".join([prelude, *self._scalars.functions.values(), "", *self._functions, ""])

    def function(self, func: ir.Func) -> str:
        """Add a func, unless it is there already, and give its symbol."""
        if func not in self._names:
            lines = ["int fault = 0;"]
            for at, buffer in enumerate(func.params + func.scratch):
                lines.append(f"{c_type(buffer.dtype)} *{self._name(buffer)} = buffers[{at}];")
            lines += [f"int64_t {self._name(var)} = sizes[{at}];" for at, var in enumerate(func.sizes)]
            lines += [*self._body(func, func.body), "return fault;"]
            self._functions.append(_braced(f"int {self._name(func)}(void **buffers, const int64_t *sizes)", lines))
        return self._name(func)

    def _name(self, node: ir.Func | ir.Buffer | ir.Var) -> str:
        return self._names.setdefault(node, f"{type(node).__name__.lower()}{len(self._names)}")

    def _fail(self, make: Callable[[], Error]) -> str:
        self.faults.append(make)
        return f"fault = fault ? fault : {len(self.faults)};"

    def _body(self, func: ir.Func, body: Iterable[ir.Stmt]) -> Iterator[str]:
        for stmt in body:
            yield from self._statement(func, stmt)

    def _statement(self, func: ir.Func, stmt: ir.Stmt) -> Iterator[str]:
        match stmt:
            case ir.Store(buffer, indices, value):
                yield f"{self._element(buffer, indices)} = {self._expr(value)};"
            case ir.For(var, extent, body, kind) if kind is not ir.LoopKind.BOUND:
                i = self._name(var)
                head = f"for (int64_t {i} = 0, {i}_end = {self._expr(extent)}; {i} < {i}_end; {i}++)"
                yield _braced(head, self._body(func, body))
            case ir.If(condition, body, orelse):
                yield _braced(f"if ({self._expr(condition)})", self._body(func, body))
                if orelse:
                    yield _braced("else", self._body(func, orelse))
            case ir.While(condition, body):
                yield _braced(f"while ({self._expr(condition)})", self._body(func, body))
            case ir.Assert(condition, message):
                trap = partial(Trap, f"{func.name}: {message}", "bounds" if "out of bounds" in message else "assert")
                yield f"if (!{self._expr(condition)}) {self._fail(trap)}"
            case ir.Let(var, value, body):
                yield _braced(
                    "", [f"{c_type(var.dtype)} {self._name(var)} = {self._expr(value)};", *self._body(func, body)]
                )
            case ir.Alloc(buffer, body):
                name, sides = self._name(buffer), "".join(f" * fmax({self._expr(n)}, 0)" for n in buffer.shape)
                failure = self._fail(partial(Error, f"{func.name}: {buffer.name} does not fit in memory"))
                start = f"{c_type(buffer.dtype)} *{name} = allocate(sizeof *{name}{sides});"
                use = _braced(f"if (!{name}) {failure} else", self._body(func, body))
                yield _braced("", [start, use, f"free({name});"])
            case _:
                raise TargetError(
                    f"cc has no GPU threads and no instructions, and cannot run {str(stmt).splitlines()[0]}"
                )

    def _element(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> str:
        """A buffer's layout never changes what a program computes, so all are row-major here."""
        offset = self._expr(indices[0]) if indices else "0"
        for extent, index in zip(buffer.shape[1:], indices[1:], strict=True):
            offset = f"({offset}) * {self._expr(extent)} + {self._expr(index)}"
        return f"{self._name(buffer)}[{offset}]"

    def _expr(self, expr: ir.Expr) -> str:
        match expr:
            case ir.Const():
                return literal(expr)
            case ir.Var():
                return self._name(expr)
            case ir.Load(buffer, indices):
                return self._element(buffer, indices)
            case ir.Op():
                return self._scalars.apply(expr, [self._expr(arg) for arg in expr.args])
        raise TypeError(f"{expr} is not an expression")
