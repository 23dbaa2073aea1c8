"""Prints the loop IR as TVMScript."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from refcomp.spec import ir
from refcomp.spec.dtypes import BOOL, I32, INDEX
from refcomp.spec.expr import CHOICES, DEFAULT_BOUND, TRUE, Buffer, Const, Expr, Load, Op, Var, variables
from refcomp.spec.node import text_of
from refcomp.spec.text import spelling
from refcomp.support.fenv import default_floats

Extents = Mapping[Var, Expr]
"""The extent of each enclosing loop."""
_SYNCHRONISATION = {kind: (call, *fields) for call, (kind, *fields) in spelling.SYNCHRONISATION.items()}


def literal(value: object) -> str:
    """A string, a number or a tuple of those, as the text form writes it."""
    if isinstance(value, str):
        return '"' + "".join('\\"' if char == '"' else repr(char)[1:-1] for char in value) + '"'
    if isinstance(value, tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'T.float64("{value}")'
    return str(value)


def _annotations(annotations: ir.Annotations) -> str:
    return "{" + ", ".join(f"{literal(key)}: {literal(value)}" for key, value in annotations) + "}"


def _typed(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype.is_float and not math.isfinite(value):
        return f'T.{dtype}("{value}")'
    if dtype.is_float and not (abs(value) < 1e9 and value == int(value)):
        # The fewest digits that give the same value of its type: 0.1, not 0.10000000149011612.
        short = float(str(dtype.numpy.type(value)))
        value = short if float(dtype.numpy.type(short)) == value else value
    return f"T.{dtype}({value})"


def _operands(args: tuple[Expr, ...], levels: Iterable[int]) -> list[str]:
    """Operands of one type. An int32 or int64 literal goes bare only where another operand tells its type."""
    texts = [expression(arg, level) for arg, level in zip(args, levels, strict=False)]
    if args and isinstance(args[0], Const) and all(isinstance(arg, Const) for arg in args):
        return [_typed(args[0]), *texts[1:]]
    return [_beside(arg, text) for arg, text in zip(args, texts, strict=True)]


def _beside(value: Expr, text: str) -> str:
    """The text of a value whose type shows in what stands beside it. A bare literal reads as an int32."""
    return str(value.value) if isinstance(value, Const) and value.dtype is I32 else text


def _operation(node: Op) -> tuple[str, int]:
    """The text of an operation, and how tightly it binds."""
    name, args = node.name, node.args
    spelled = spelling.SPELLINGS.get(name) or spelling.Spelling((name,))
    called, symbol, level = spelled.calls[0], spelled.symbol, spelled.level
    if name in ("cast", "bitcast"):
        return f'T.{called}("{node.dtype}", {_operands(args, [spelling.OR])[0]})', spelling.ATOM
    if name == "neg":
        return "-" + _operands(args, [spelling.ATOM])[0], spelling.SIGN
    if name == "not" and node.dtype is BOOL:
        return "not " + expression(args[0], spelling.NOT), spelling.NOT
    # Python's `and` and `or` are for bools alone, and `/` for floats.
    if symbol and (node.dtype is BOOL if level <= spelling.AND else name != "div" or node.dtype.is_float):
        # Operators group to the left, but `a < b < c` would be a chain.
        return f" {symbol} ".join(_operands(args, [level + (level == spelling.COMPARE), level + 1])), level
    first = 1 if name in CHOICES else 0
    texts = [*map(expression, args[:first]), *_operands(args[first:], [spelling.OR] * len(args))]
    return f"T.{called}({', '.join(texts)})", spelling.ATOM


def expression(node: Expr, level: int = spelling.OR) -> str:
    """An expression, in parentheses if it binds more loosely than `level`."""
    match node:
        case Var():
            return node.name
        case Const():
            return str(node.value) if node.dtype is INDEX else _typed(node)
        case Load():
            return element(node.buffer, node.indices)
        case Op():
            text, own = _operation(node)
            return text if own >= level else f"({text})"
    raise TypeError(f"{type(node).__name__} is not an expression")


def _index(node: Expr) -> str:
    """An index, without the widening cast that the parser puts back."""
    match node:
        case Op("cast", (Load() | Var() | Op() as narrow,)) if narrow.dtype.is_int and node.dtype is INDEX:
            return expression(narrow)
    return expression(node)


def element(buffer: Buffer, indices: tuple[Expr, ...]) -> str:
    """One element of a buffer."""
    return f"{buffer.name}[{', '.join(map(_index, indices)) or '()'}]"


def _buffer_type(buffer: Buffer, quoted: bool = False) -> str:
    extents = [literal(expression(n)) if quoted and variables(n) else expression(n) for n in buffer.shape]
    shape = ", ".join(extents) + "," * (len(extents) == 1)
    options = {"scope": buffer.scope != "global" and buffer.scope, **vars(buffer.layout)}
    return ", ".join([f'({shape}), "{buffer.dtype}"', *(f"{key}={literal(x)}" for key, x in options.items() if x)])


def parameter(buffer: Buffer) -> str:
    """A buffer in a signature. As in TVM, an extent is quoted if it uses a size, which only the body declares."""
    return f"{buffer.name}: T.Buffer({_buffer_type(buffer, quoted=True)})"


def indent(lines: Iterable[str]) -> list[str]:
    """Lines as the body of a compound statement."""
    return [f"    {line}" if line else line for line in lines] or ["    T.evaluate(0)"]


def suite(body: ir.Body, extents: Extents, open_ended: bool = True) -> list[str]:
    """Statements. A last `Let` or `Alloc` needs no `with`, as a name lasts to the end of its suite."""
    lines: list[str] = []
    for place, stmt in enumerate(body, 1):
        lines += _statement(stmt, extents, open_ended and place == len(body))
    return lines


def _plain(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.SERIAL and not stmt.annotations


def _loop(loop: ir.For, extents: Extents) -> list[str]:
    # Plain loops directly within one another share a `T.grid`, unless an extent uses a variable of that grid.
    grid = [loop]
    while _plain(loop) and len(grid[-1].body) == 1 and isinstance(below := grid[-1].body[0], ir.For) and _plain(below):
        if not variables(below.extent).isdisjoint(outer.var for outer in grid):
            break
        grid.append(below)
    arguments = [expression(each.extent) for each in grid]
    if loop.kind is ir.LoopKind.BOUND:
        arguments.append(f"thread={literal(loop.thread)}")
    if loop.annotations:
        arguments.append(f"annotations={_annotations(loop.annotations)}")
    iterator = "T.grid" if len(grid) > 1 else "range" if _plain(loop) else f"T.{loop.kind}"
    body = suite(grid[-1].body, {**extents, **{each.var: each.extent for each in grid}})
    return [f"for {', '.join(each.var.name for each in grid)} in {iterator}({', '.join(arguments)}):", *indent(body)]


def axis_line(axis: ir.Axis) -> str:
    """The definition of one block axis."""
    return f"{axis.var.name} = T.axis.{axis.kind}({expression(axis.extent)}, {expression(axis.value)})"


def _axes(axes: tuple[ir.Axis, ...], extents: Extents) -> Iterator[str]:
    def whole_loop(axis: ir.Axis) -> bool:
        return axis.kind in spelling.REMAP and isinstance(axis.value, Var) and extents.get(axis.value) == axis.extent

    for remapped, group in groupby(axes, whole_loop):
        run = list(group)
        if remapped and len(run) > 1:
            names = ", ".join(axis.var.name for axis in run)
            kinds = "".join(spelling.REMAP[axis.kind] for axis in run)
            yield f'{names} = T.axis.remap("{kinds}", [{", ".join(expression(axis.value) for axis in run)}])'
        else:
            yield from map(axis_line, run)


def _block(block: ir.Block, extents: Extents) -> list[str]:
    lines = list(_axes(block.axes, extents))
    if block.guard != TRUE:
        lines.append(f"T.where({expression(block.guard)})")
    if block.annotations:
        lines.append(f"T.sblock_attr({_annotations(block.annotations)})")
    if block.init:
        lines += ["with T.init():", *indent(suite(block.init, extents))]
    return [f"with T.sblock({literal(block.name)}):", *indent(lines + suite(block.body, extents))]


def _statement(stmt: ir.Stmt, extents: Extents, last: bool) -> list[str]:
    match stmt:
        case ir.Store(buffer, indices, value):
            return [f"{element(buffer, indices)} = {_beside(value, expression(value))}"]
        case ir.For():
            return _loop(stmt, extents)
        case ir.Block():
            return _block(stmt, extents)
        case ir.If(condition, body, orelse):
            lines = [f"if {expression(condition)}:", *indent(suite(body, extents))]
            return [*lines, "else:", *indent(suite(orelse, extents))] if orelse else lines
        case ir.While(condition, body):
            return [f"while {expression(condition)}:", *indent(suite(body, extents))]
        case ir.Assert(condition, message):
            return [f"assert {expression(condition)}, {literal(message)}"]
        case ir.Let(var, value, body) if last:
            return [f"{var.name}: T.let[T.{var.dtype}] = {expression(value)}", *suite(body, extents)]
        case ir.Let(var, value, body):
            return [f"with T.LetStmt({expression(value)}) as {var.name}:", *indent(suite(body, extents))]
        case ir.Alloc(buffer, body) if last:
            return [f"{buffer.name} = T.alloc_buffer({_buffer_type(buffer)})", *suite(body, extents)]
        case ir.Alloc(buffer, body):
            return [f"with T.alloc_buffer({_buffer_type(buffer)}) as {buffer.name}:", *indent(suite(body, extents))]
        case ir.Barrier(0):
            return ['T.tvm_storage_sync("shared")']
        case ir.Arrive(_, body) if body:
            return [f"with {_synchronisation(stmt)}:", *indent(suite(body, extents))]
        case ir.Call(instruction, tiles):
            arguments = [literal(instruction.name), *(element(tile.buffer, tile.indices) for tile in tiles)]
            return [f"T.call_instruction({', '.join(arguments)})"]
    return [_synchronisation(stmt)]


def _synchronisation(stmt: ir.Stmt) -> str:
    def text(value: object) -> str:
        if isinstance(value, ir.Tile):
            return element(value.buffer, value.indices)
        return _index(value) if isinstance(value, Expr) else literal(value)

    call, required, optional = _SYNCHRONISATION[type(stmt)]
    changed = optional and getattr(stmt, optional) != getattr(type(stmt), optional)
    fields = f"{required} {optional}" if changed else required
    return f"T.{call}({', '.join(text(getattr(stmt, name)) for name in fields.split())})"


def size_line(size: Var) -> str:
    """The declaration of a size parameter."""
    limits = [f"bound={size.bound}"] * (size.bound != DEFAULT_BOUND) + [f"least={size.least}"] * (size.least != 0)
    return f"{size.name} = T.int64({', '.join(limits)})"


def function(func: ir.Func) -> list[str]:
    """A func."""
    params = [parameter(param) for param in func.params]
    lines = [size_line(size) for size in func.sizes]
    lines += [f"T.func_attr({_annotations(func.annotations)})"] if func.annotations else []
    lines += [f"{buffer.name} = T.sblock_alloc_buffer({_buffer_type(buffer)})" for buffer in func.scratch]
    match func.body:
        case (ir.Block("root"),):  # the parser takes one root block off
            lines += _block(ir.Block("root", (), func.body), {})
        case _:
            lines += suite(func.body, {}, open_ended=False)
    decorator = "@T.prim_func(lowered=True)" if func.lowered else "@T.prim_func(s_tir=True)"
    return [decorator, f"def {func.name}({', '.join(params)}):", *indent(lines)]


def program(lines: Iterable[str], version: str = spelling.VERSIONS[0]) -> str:
    """A whole text, under the line that gives its version."""
    return "\n".join([f"{spelling.HEADER}{version}", *lines])


def module(programs: Iterable[str]) -> str:
    """The texts of some programs, as the members of one class."""
    texts = [text.split("\n") for text in programs]
    members = [line for lines in texts for line in ("", *lines[1:])]
    version = max((lines[0].removeprefix(spelling.HEADER) for lines in texts), default=spelling.VERSIONS[0])
    return program(["@I.ir_module", "class Module:", *indent(members[1:])], version)


@text_of.register
@default_floats()
def _text(node: Expr | ir.Stmt | ir.Func) -> str:
    if isinstance(node, ir.Func):
        return program(function(node))
    return expression(node) if isinstance(node, Expr) else "\n".join(suite((node,), {}))
