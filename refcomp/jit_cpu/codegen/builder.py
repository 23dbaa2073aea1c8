"""Writes LLVM IR as text: values, control flow and functions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

from refcomp.spec.dtypes import BOOL, F32, F64, INDEX, DType

_TYPES = {BOOL: "i1", F32: "float", F64: "double"}
"""Every other dtype is an integer to LLVM: float16 and bfloat16 are held as their bits."""


@cache
def type_of(dtype: DType, lanes: int = 1) -> str:
    """LLVM's name for a scalar, or for a vector of `lanes` of them."""
    element = _TYPES.get(dtype) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value(NamedTuple):
    """A register or a literal. With one lane it is a scalar, which in a vector loop stands for every lane."""

    text: str
    dtype: DType = INDEX
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def known(self) -> int | None:
        """The value of an integer literal."""
        return int(self.text) if self.text.lstrip("-").isdigit() else None

    @property
    def number(self) -> float:
        """The value of a float32 or float64 literal, and NaN for anything else."""
        return struct.unpack(">d", bytes.fromhex(self.text[2:]))[0] if self.text.startswith("0x") else np.nan


def literal(value: int | float, dtype: DType = INDEX) -> Value:
    """A scalar that `dtype` holds exactly."""
    if dtype in (F32, F64):  # LLVM spells a float as the bits of the equal double
        return Value("0x" + struct.pack(">d", value).hex(), dtype)
    if dtype.is_float:
        return Value(str(np.array(value).astype(dtype.numpy).view(np.int16)), dtype)
    # The signed reading of the bits, so that equal constants have equal text.
    half = 1 << dtype.bits - 1
    return Value(str((int(value) + half) % (2 * half) - half), dtype)


def integers(values: Iterable[int], dtype: DType = INDEX) -> Value:
    """A vector of integer literals."""
    items = [str(literal(value, dtype)) for value in values]
    return Value(f"<{', '.join(items)}>", dtype, len(items))


class Builder:
    """The body of one function. It makes up every name itself, and numbers pure values so as to compute none twice."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.block = "start"
        self._count = 0
        self._available: dict[object, str] = {}

    def fresh(self, stem: str = "%v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def get(self, instruction: str) -> str:
        """The result of an instruction that reads or writes memory."""
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """The result of an instruction that depends on its operands alone."""
        if instruction not in self._available:
            self._available[instruction] = self.get(instruction)
        return self._available[instruction]

    def once(self, key: object, compute: Callable[[], Value]) -> str:
        """Like `pure`, for a value that takes many instructions and depends on `key` alone."""
        if key not in self._available:
            self._available[key] = compute().text
        return self._available[key]

    def alloca(self, size: int, align: int = 8) -> str:
        """Bytes on the stack. They are allocated in the entry block, or LLVM would not turn them into registers."""
        name = self.fresh()
        self.allocas.append(f"  {name} = alloca [{size} x i8], align {align}")
        return name

    def offset(self, pointer: str, amount: Value, element: str = "i8") -> str:
        return pointer if amount.known == 0 else self.pure(f"getelementptr {element}, ptr {pointer}, {amount}")

    def word(self, at: int, kind: str = "i64", table: str = "%frame") -> str:
        """The contents of one of a table's 8-byte words."""
        return self.get(f"load {kind}, ptr {self.offset(table, literal(at), 'i64')}")

    def splat(self, value: Value, lanes: int) -> Value:
        """`value` in each of `lanes` lanes."""
        if value.lanes == lanes:
            return value
        if not value.text.startswith("%"):
            return Value(f"splat ({value})", value.dtype, lanes)
        first = self.pure(f"insertelement {type_of(value.dtype, lanes)} poison, {value}, i32 0")
        spread = f"shufflevector {type_of(value.dtype, lanes)} {first}, {type_of(value.dtype, lanes)} poison"
        return Value(self.pure(f"{spread}, <{lanes} x i32> zeroinitializer"), value.dtype, lanes)

    def shuffle(self, value: Value, picks: Iterable[int]) -> Value:
        """Some lanes of a vector, in any order."""
        order = integers(picks, DType.I32)
        if order.lanes == 1:
            return Value(self.pure(f"extractelement {value}, {order.text[1:-1]}"), value.dtype)
        return Value(self.pure(f"shufflevector {value}, {value.type} poison, {order}"), value.dtype, order.lanes)

    def join(self, parts: list[Value]) -> Value:
        """Values of one type, side by side in one vector."""
        if len(parts) == 1:
            return parts[0]
        _, dtype, width = parts[0]
        whole = Value("poison", dtype, width * len(parts))
        for at, part in enumerate(parts):
            if width == 1:
                text = self.pure(f"insertelement {whole}, {part}, i32 {at}")
            else:
                wide = self.shuffle(part, [lane % width for lane in range(whole.lanes)])
                picks = (lane + whole.lanes * (lane // width == at) for lane in range(whole.lanes))
                text = self.pure(f"shufflevector {whole}, {wide}, {integers(picks, DType.I32)}")
            whole = whole._replace(text=text)
        return whole

    def frozen(self, value: Value) -> Value:
        """A vector with some fixed number in each lane that is undefined, as one that is masked off may be."""
        return value if value.lanes == 1 else value._replace(text=self.pure(f"freeze {value}"))

    def any(self, mask: Value) -> Value:
        return mask if mask.lanes == 1 else Value(self.pure(f"call i1 @llvm.vector.reduce.or({mask})"), BOOL)

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.block = name

    @contextmanager
    def region(self, name: str) -> Iterator[None]:
        """Code that may be skipped, and whose values are therefore not available after it."""
        count = len(self._available)
        self.label(name)
        yield
        while len(self._available) > count:
            self._available.popitem()

    def branch(
        self, condition: Value, then: Callable[[], Value | None], otherwise: Callable[[], Value | None] = lambda: None
    ) -> list[tuple[Value | None, str]]:
        """Run one of two pieces of code. Returns what each gave and the block where it ended, for a phi."""
        stem = self.fresh("if")
        self.do(f"br {condition}, label %{stem}.then, label %{stem}.else")
        results = []
        for side, code in (("then", then), ("else", otherwise)):
            with self.region(f"{stem}.{side}"):
                results.append((code(), self.block))
                self.do(f"br label %{stem}.end")
        self.label(f"{stem}.end")
        return results

    @contextmanager
    def loop(self, start: Value, stop: Value, hint: int | None = None) -> Iterator[Value]:
        """Repeat for each value of `range(start, stop)`. A `hint` is the number of the loop's metadata."""
        # The test is at the end, with one more before the loop: the rotated form that LLVM's loop passes work on.
        stem, before = self.fresh("for"), self.block
        self.do(f"br i1 {self.pure(f'icmp slt {start}, {stop.text}')}, label %{stem}, label %{stem}.end")
        with self.region(stem):
            self.do(f"%{stem}.i = phi {start.type} [{start.text}, %{before}], [%{stem}.j, %{stem}.next]")
            yield Value(f"%{stem}.i", start.dtype)
            self.do(f"br label %{stem}.next")
            self.label(f"{stem}.next")
            self.do(f"%{stem}.j = add nsw {start.type} %{stem}.i, 1")
            again = self.pure(f"icmp slt {start.type} %{stem}.j, {stop.text}")
            self.do(f"br i1 {again}, label %{stem}, label %{stem}.end{'' if hint is None else f', !llvm.loop !{hint}'}")
        self.label(f"{stem}.end")


class Module:
    """A set of functions, in which equal ones are written once."""

    def __init__(self) -> None:
        self.helpers: dict[object, str] = {}
        """The names of small functions that are already written, by what they compute."""
        self._functions: dict[tuple[str, str], str] = {}
        self._data: dict[Value, str] = {}

    def data(self, value: Value) -> str:
        """The address of a literal."""
        return self._data.setdefault(value, f"@data.{len(self._data)}")

    def define(self, stem: str, params: Iterable[str], body: Builder, inline: bool, result: str = "void") -> str:
        """Add an internal function, and return its name. `result` is a type and a value."""
        lines = ["start:", *body.allocas, *body.lines, f"  ret {result}"]
        rest = f"({', '.join(params)}) {'alwaysinline' if inline else 'noinline'} #0 {{\n" + "\n".join(lines) + "\n}\n"
        return self._functions.setdefault((result.rsplit(" ", 1)[0], rest), f"@{stem}.{len(self._functions)}")

    def __str__(self) -> str:
        data = [f"{name} = private constant {value}" for value, name in self._data.items()]
        functions = (f"define internal {result} {name}{rest}" for (result, rest), name in self._functions.items())
        return "\n".join([*data, *functions])
