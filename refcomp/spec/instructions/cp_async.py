"""cp.async: a thread starts a copy of 4, 8 or 16 bytes from global to shared memory, which a `Wait` completes."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.spec.addresses import shape_at
from refcomp.spec.dtypes import BF16, F16, F32, I8, DType
from refcomp.spec.expr import Load, const
from refcomp.spec.instructions.parts import assign, i, operand, over_all
from refcomp.spec.ir import Call, If, Instruction, Needs, Store
from refcomp.spec.node import find

WIDTHS = (4, 8, 16)
OR_ZEROS = "cuda, or zeros"
"""The template of a copy that is made if `$test` holds, and is otherwise that of as many zeros. It has no branch."""


def name(dtype: DType, count: int, cached: bool = True) -> str:
    """The name of the copy of `count` elements. One that is not `cached` bypasses L1."""
    return f"cp_async_{count}x{dtype}" + "_l2" * (not cached)


def zeros_name(dtype: DType, count: int) -> str:
    """The name of the cp.async that reads nothing, and so writes `count` zeros."""
    return f"cp_async_{count}x{dtype}_zeros"


def is_choice(stmt: If) -> bool:
    """Whether a branch is a copy, or else zeros in the same place. The source's address must be safe to work out."""
    match stmt:
        case If(_, (Call(copy, (source, target)),), (Call(zeros, (place,)),)) if OR_ZEROS in dict(copy.emit):
            alike = zeros.name == zeros_name(target.buffer.dtype, shape_at(copy.body.params[0], {})[0])
            return alike and place == target and not find(source, Load)
    return False


def records() -> Iterator[Instruction]:
    """A copy for each dtype and width, and more kinds for the operands of tensor cores."""
    for dtype in DType:
        yield from (_copy(dtype, width) for width in WIDTHS if width >= dtype.bytes)
    for dtype in (F16, BF16, I8, F32):
        yield _copy(dtype, WIDTHS[-1], cached=False)
        yield from (_zeros(dtype, width) for width in WIDTHS)


def _template(width: int, cached: bool, source: str, bytes_read: str = "") -> str:
    size, given = (", %2", f', "r"({bytes_read})') if bytes_read else ("", "")
    return (
        f'asm volatile("cp.async.{"ca" if cached else "cg"}.shared.global [%0], [%1], {width}{size};"'
        f' :: "r"(shared_address($C)), "l"({source}){given} : "memory");'
    )


def _copy(dtype: DType, width: int, cached: bool = True) -> Instruction:
    count = width // dtype.bytes
    source, target = operand("A", (count,), dtype), operand("C", (count,), dtype, "shared")
    body = over_all(name(dtype, count, cached), assign(target[i], source[i]))
    emit = ("cuda", _template(width, cached, "$A")), (OR_ZEROS, _template(width, cached, "$A", f"$test ? {width} : 0"))
    needs = (Needs(("global",), width), Needs(("shared",), width))
    return Instruction(body.name, body, needs, emit, feature="sm_80", queue="copy")


def _zeros(dtype: DType, width: int) -> Instruction:
    target = operand("C", (width // dtype.bytes,), dtype, "shared")
    body = over_all(zeros_name(dtype, width // dtype.bytes), Store(target, (i,), const(0, dtype)))
    emit = (("cuda", _template(width, True, "0ull", "0")),)
    return Instruction(body.name, body, (Needs(("shared",), width),), emit, feature="sm_80", queue="copy")
