"""Repeats a call without Python: a builtin, written in LLVM IR, that checks arrays against a table and runs a plan."""

from __future__ import annotations

import ctypes
import sys
import sysconfig
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.frame import Frame
from refcomp.jit_cpu.codegen.modes import run_in_default_modes
from refcomp.jit_cpu.target import host
from refcomp.spec.backend import ANY_EXTENT, Cache, FastCall, Operand

_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_API = {
    "PyTuple_New": "ptr (i64)",
    "PyTuple_Size": "i64 (ptr)",
    "PyTuple_GetItem": "ptr (ptr, i64)",
    "PyTuple_SetItem": "i32 (ptr, i64, ptr)",
    "PyList_Size": "i64 (ptr)",
    "PyList_GetItem": "ptr (ptr, i64)",
    "PyList_Append": "i32 (ptr, ptr)",
    "PyObject_CallNoArgs": "ptr (ptr)",
    "PyEval_SaveThread": "ptr ()",
    "PyEval_RestoreThread": "void (ptr)",
    "Py_IncRef": "void (ptr)",
    "Py_DecRef": "void (ptr)",
}
_LAYOUTS = {
    "array": "count, ptr type, ptr data, i32 rank, ptr shape, ptr strides, ptr base, ptr dtype, i32 flags",
    "table": "ptr type, ptr none, given, total, results, ptr run, words, ptr frame, arena, ptr spare, ptr pop",
    "operand": "ptr make, ptr dtype, flags, rank, ptr shape, itemsize, word, result",
}
"""The 8-byte words of NumPy's array object, of a table, and of each operand that follows the table."""

# `x = kind.field y` loads a field of the structure at y. The flag 8 is METH_O.
_SOURCE = """
@name = private constant [5 x i8] c"call\\00"
@refcomp_method = global {{ ptr, ptr, i32, ptr }} {{ ptr @name, ptr @call, i32 8, ptr null }}

define internal i1 @fits(ptr %x, ptr %operand, ptr %table) {{
  %type = array.type %x
  %ndarray = table.type %table
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %head, label %no
head:
  %dtype = array.dtype %x
  %own.dtype = operand.dtype %operand
  %rank = array.rank %x
  %own.rank = operand.rank %operand
  %flags = array.flags %x
  %own.flags = operand.flags %operand
  %shape = array.shape %x
  %own.shape = operand.shape %operand
  %axes = sext i32 %rank to i64
  %bits = sext i32 %flags to i64
  %held = and i64 %bits, %own.flags
  %same.dtype = icmp eq ptr %dtype, %own.dtype
  %same.rank = icmp eq i64 %axes, %own.rank
  %same.flags = icmp eq i64 %held, %own.flags
  %same.type = and i1 %same.dtype, %same.rank
  %same = and i1 %same.type, %same.flags
  br i1 %same, label %axis, label %no
axis:
  %at = phi i64 [0, %head], [%next, %extent]
  %last = icmp eq i64 %at, %axes
  br i1 %last, label %yes, label %extent
extent:
  %here = getelementptr i64, ptr %shape, i64 %at
  %there = getelementptr i64, ptr %own.shape, i64 %at
  %length = load i64, ptr %here
  %own.length = load i64, ptr %there
  %next = add i64 %at, 1
  %exact = icmp eq i64 %length, %own.length
  %any = icmp eq i64 %own.length, {any}
  %equal = or i1 %exact, %any
  br i1 %equal, label %axis, label %no
yes:
  ret i1 true
no:
  ret i1 false
}}

; The address after the last element of a contiguous array.
define internal ptr @end(ptr %x, ptr %operand) {{
start:
  %rank = operand.rank %operand
  %itemsize = operand.itemsize %operand
  %shape = array.shape %x
  br label %axis
axis:
  %at = phi i64 [0, %start], [%next, %extent]
  %bytes = phi i64 [%itemsize, %start], [%more, %extent]
  %last = icmp eq i64 %at, %rank
  br i1 %last, label %done, label %extent
extent:
  %here = getelementptr i64, ptr %shape, i64 %at
  %length = load i64, ptr %here
  %more = mul i64 %bytes, %length
  %next = add i64 %at, 1
  br label %axis
done:
  %begin = array.data %x
  %end = getelementptr i8, ptr %begin, i64 %bytes
  ret ptr %end
}}

; Whether the array x shares memory with one of the first `count` arguments, and one of the two is written.
define internal i1 @overlaps(ptr %x, ptr %operand, ptr %args, ptr %operands, i64 %count) {{
start:
  %begin = array.data %x
  %result = operand.result %operand
  %end = call ptr @end(ptr %x, ptr %operand)
  br label %each
each:
  %at = phi i64 [0, %start], [%next, %one], [%next, %test]
  %last = icmp eq i64 %at, %count
  br i1 %last, label %no, label %one
one:
  %next = add i64 %at, 1
  %other = getelementptr {operand}, ptr %operands, i64 %at
  %its.result = operand.result %other
  %signs = and i64 %result, %its.result
  %only.read = icmp slt i64 %signs, 0
  br i1 %only.read, label %each, label %test
test:
  %y = call ptr @PyTuple_GetItem(ptr %args, i64 %at)
  %its.begin = array.data %y
  %its.end = call ptr @end(ptr %y, ptr %other)
  %before = icmp ult ptr %begin, %its.end
  %after = icmp ult ptr %its.begin, %end
  %both = and i1 %before, %after
  br i1 %both, label %yes, label %each
yes:
  ret i1 true
no:
  ret i1 false
}}

; The plan's memory, taken from the list of spare ones; or null if the last of those is missing or too small.
define internal ptr @borrow(ptr %table, ptr %frame, i64 %needed) {{
  %spare = table.spare %table
  %count = call i64 @PyList_Size(ptr %spare)
  %last = sub i64 %count, 1
  %some = icmp sge i64 %last, 0
  br i1 %some, label %measure, label %none
measure:
  %memory = call ptr @PyList_GetItem(ptr %spare, i64 %last)
  %shape = array.shape %memory
  %size = load i64, ptr %shape
  %enough = icmp sge i64 %size, %needed
  br i1 %enough, label %take, label %none
take:
  %arena = array.data %memory
  %arena.bytes = table.arena %table
  %workspace = getelementptr i8, ptr %arena, i64 %arena.bytes
  %arena.word = getelementptr i64, ptr %frame, i64 {arena}
  %workspace.word = getelementptr i64, ptr %frame, i64 {workspace}
  store ptr %arena, ptr %arena.word
  store ptr %workspace, ptr %workspace.word
  %pop = table.pop %table
  %taken = call ptr @PyObject_CallNoArgs(ptr %pop)
  ret ptr %taken
none:
  ret ptr null
}}

define internal ptr @call(ptr %self, ptr %args) {{
start:
  %holder = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %table = array.data %holder
  %operands = getelementptr {table}, ptr %table, i64 1
  %given = table.given %table
  %total = table.total %table
  %words = table.words %table
  %template = table.frame %table
  %outputs = table.results %table
  %copy = alloca i64, i64 %words
  %brought = icmp eq ptr %template, null
  %results = call ptr @PyTuple_New(i64 %outputs)
  %no.results = icmp eq ptr %results, null
  br i1 %no.results, label %fail, label %count
count:
  %passed = call i64 @PyTuple_Size(ptr %args)
  %extra = zext i1 %brought to i64
  %wanted = add i64 %given, %extra
  %right = icmp eq i64 %passed, %wanted
  br i1 %right, label %choose, label %miss
choose:
  br i1 %brought, label %bring, label %fill
bring:
  %own = call ptr @PyTuple_GetItem(ptr %args, i64 %given)
  %own.frame = array.data %own
  br label %framed
fill:
  %frame.bytes = mul i64 %words, 8
  call void @llvm.memcpy(ptr %copy, ptr %template, i64 %frame.bytes, i1 false)
  br label %framed
framed:
  %frame = phi ptr [%own.frame, %bring], [%copy, %fill]
  %frame.end = getelementptr i64, ptr %frame, i64 %words
  br label %each
each:
  %at = phi i64 [0, %framed], [%next, %keep], [%next, %drop]
  %operand = getelementptr {operand}, ptr %operands, i64 %at
  %next = add i64 %at, 1
  %last = icmp eq i64 %at, %total
  br i1 %last, label %ready, label %one
one:
  %is.given = icmp ult i64 %at, %given
  br i1 %is.given, label %check, label %make
check:
  %argument = call ptr @PyTuple_GetItem(ptr %args, i64 %at)
  %fits = call i1 @fits(ptr %argument, ptr %operand, ptr %table)
  br i1 %fits, label %apart, label %miss
apart:
  %shared = call i1 @overlaps(ptr %argument, ptr %operand, ptr %args, ptr %operands, i64 %at)
  br i1 %shared, label %miss, label %hold
hold:
  call void @Py_IncRef(ptr %argument)
  br label %place
make:
  %maker = operand.make %operand
  %made = call ptr @PyObject_CallNoArgs(ptr %maker)
  %not.made = icmp eq ptr %made, null
  br i1 %not.made, label %fail, label %place
place:
  %x = phi ptr [%argument, %hold], [%made, %make]
  %data = array.data %x
  %word = operand.word %operand
  %slot = getelementptr i64, ptr %frame, i64 %word
  store ptr %data, ptr %slot
  %result = operand.result %operand
  %only.read = icmp slt i64 %result, 0
  br i1 %only.read, label %drop, label %keep
drop:
  call void @Py_DecRef(ptr %x)
  br label %each
keep:
  call i32 @PyTuple_SetItem(ptr %results, i64 %result, ptr %x)
  br label %each
ready:
  %needed.word = getelementptr i64, ptr %frame.end, i64 -2
  %needed = load i64, ptr %needed.word
  %bare = icmp eq i64 %needed, 0
  br i1 %bare, label %run, label %borrow
borrow:
  %borrowed = call ptr @borrow(ptr %table, ptr %frame, i64 %needed)
  %lacking = icmp eq ptr %borrowed, null
  br i1 %lacking, label %miss, label %run
run:
  %memory = phi ptr [null, %ready], [%borrowed, %borrow]
  %plan = table.run %table
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 @run_in_default_modes(ptr %plan, ptr %frame)
  call void @PyEval_RestoreThread(ptr %thread)
  br i1 %bare, label %ran, label %return
return:
  %spare = table.spare %table
  %appended = call i32 @PyList_Append(ptr %spare, ptr %memory)
  call void @Py_DecRef(ptr %memory)
  %lost = icmp ne i32 %appended, 0
  br i1 %lost, label %fail, label %ran
ran:
  %status.word = getelementptr i64, ptr %frame.end, i64 -1
  %wide.status = sext i32 %status to i64
  store i64 %wide.status, ptr %status.word
  %ended = icmp eq i32 %status, 0
  %told = or i1 %ended, %brought
  br i1 %told, label %done, label %miss
done:
  ret ptr %results
miss:
  call void @Py_DecRef(ptr %results)
  %none = table.none %table
  call void @Py_IncRef(ptr %none)
  ret ptr %none
fail:
  call void @Py_DecRef(ptr %results)
  ret ptr null
}}
"""


def _fields(kind: str) -> list[tuple[str, str]]:
    return [(("i64 " + field).split()[-2], field.split()[-1]) for field in _LAYOUTS[kind].split(", ")]


@cache
def _source() -> str:
    sizes = {kind: f"[{len(_fields(kind))} x i64]" for kind in ("table", "operand")}
    lines = [f'target triple = "{host().triple}"', run_in_default_modes(host())]
    lines += [f"declare {signature.replace('(', f'@{name}(')}" for name, signature in _API.items()]
    loads = {f"{kind}.{name}": (at, type_) for kind in _LAYOUTS for at, (type_, name) in enumerate(_fields(kind))}
    for line in _SOURCE.format(arena=Frame.ARENA, workspace=Frame.WORKSPACE, any=ANY_EXTENT, **sizes).splitlines():
        match line.split():
            case [name, "=", field, base] if field in loads:
                lines.append(f"  {name}.at = getelementptr i64, ptr {base}, i64 {loads[field][0]}")
                line = f"  {name} = load {loads[field][1]}, ptr {name}.at"
        lines.append(line)
    return "\n".join(lines)


@cache
def _layout_holds() -> bool:
    """Whether this is a CPython with a GIL, whose arrays are laid out as the builtin reads them."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED") or sys.maxsize < 2**62:
        return False
    probe = np.zeros((2, 3, 5), np.float32)
    words = (ctypes.c_int64 * 9).from_address(id(probe))
    found = [words[1], words[2], words[3] & 0xFFFFFFFF, words[7], words[8] & 0xFFFFFFFF]
    return found == [id(np.ndarray), probe.ctypes.data, 3, id(probe.dtype), probe.flags.num]


def address(array: np.ndarray) -> int:
    """Where an array's data starts. `array.ctypes` takes several times as long to say."""
    return ctypes.c_int64.from_address(id(array) + 16).value if _layout_holds() else array.ctypes.data


def builtin_image(store: Cache) -> bytes:
    """The builtin's machine code."""
    return native.runtime_image(_source(), store)


@cache
def _binder(image: bytes) -> Callable[[object], FastCall]:
    """Gives the builtin whose `self` is a tuple that starts with a table. Its code is never freed."""
    imports = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in _API}
    method, word = native.resident(image, ("refcomp_method",), imports)["refcomp_method"], ctypes.c_void_p
    new = ctypes.PYFUNCTYPE(ctypes.py_object, word, ctypes.py_object, word)(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda kept: new(method, kept, None)


def load_builtin(store: Cache) -> None:
    """Do now what the first `builtin` would need LLVM for."""
    _binder(builtin_image(store))


class NativeCall(NamedTuple):
    """A plan's entry, which borrows its memory from `spare`. `owner` keeps its code alive."""

    entry: int
    arguments: int
    arena_bytes: int
    spare: list[np.ndarray]
    owner: object


def builtin(call: NativeCall, frame: np.ndarray | int, operands: Sequence[Operand], store: Cache) -> FastCall | None:
    """What `Executable.fast_call` returns, for a frame that lacks only its addresses.

    The frame has two more words: the bytes of memory to borrow, and one for the plan's status. If only its length is
    given, each call brings its own frame after its arrays, and gives its results whatever the status.
    """
    if not _layout_holds():
        return None
    bind, (words, template) = (
        _binder(builtin_image(store)),
        (frame, 0) if isinstance(frame, int) else (len(frame), address(frame)),
    )
    extents = np.array([extent for operand in operands for extent in operand.shape], np.int64)
    shape, pop, rows, results = address(extents), call.spare.pop, list[int](), 0
    for operand in operands:
        used = 0 <= operand.place < call.arguments  # until the plan has run, the status's word takes the others
        rows += [id(operand.make), id(operand.dtype), _CONTIGUOUS | _WRITEABLE * (operand.result is not None)]
        rows += [len(operand.shape), shape, operand.dtype.itemsize]
        rows += [
            Frame.ARGUMENTS + operand.place if used else words - 1,
            -1 if operand.result is None else operand.result,
        ]
        shape, results = shape + 8 * len(operand.shape), results + (operand.result is not None)
    head = [id(np.ndarray), id(None), sum(operand.make is None for operand in operands), len(operands), results]
    head += [call.entry, words, template, call.arena_bytes, id(call.spare), id(pop)]
    return bind((np.array(head + rows, np.int64), frame, extents, pop, operands, call))
