"""Prints a plan as one LLVM module: a kernel for each func, and the entry function that calls them.

The entry is a coroutine. Native code cannot notice Ctrl-C, so a loop that has run for a while returns `SUSPENDED`,
Python handles its signals, and the next call jumps back to the head of that loop.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import count

from refcomp.jit_cpu.codegen.builder import Builder, Module, Value, literal
from refcomp.jit_cpu.codegen.emitter import define_kernel, module_text
from refcomp.jit_cpu.codegen.frame import ENTRY, SUSPENDED, Frame, frame_layout, messages
from refcomp.jit_cpu.codegen.operations import Operations
from refcomp.jit_cpu.codegen.workspace import workspace
from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec.addresses import footprint
from refcomp.spec.backend import BindSize, Branch, Loop, Plan, Slot, Step, Steps, flattened
from refcomp.spec.dtypes import BOOL
from refcomp.spec.ir import Func

_CALL_COST = 64  # in bytes of fuel


def _define_tick(module: Module) -> str:
    """A function that, if the frame has a clock, adds the time since its last call to one place of that table."""
    code = Builder()
    table, now = code.word(Frame.CLOCK, "ptr"), code.alloca(16)

    def read() -> None:
        code.do(f"call i32 {code.word(0, 'ptr', table)}(i32 {code.word(1, 'i32', table)}, ptr {now})")
        seconds = code.pure(f"mul i64 {code.word(0, table=now)}, 1000000000")
        time = code.pure(f"add i64 {seconds}, {code.word(1, table=now)}")
        elapsed = code.pure(f"sub i64 {time}, {code.word(2, table=table)}")
        total = code.offset(table, Value("%place"), "i64")
        code.do(f"store i64 {code.pure(f'add i64 {code.word(0, table=total)}, {elapsed}')}, ptr {total}")
        code.do(f"store i64 {time}, ptr {code.offset(table, literal(2), 'i64')}")

    code.branch(Value(code.pure(f"icmp ne ptr {table}, null"), BOOL), read)
    return module.define("tick", ["ptr %frame", "i64 %place"], code, inline=False)


class _Entry:
    """Writes a plan's steps. A step is known by its position among the flattened ones, counted from 1."""

    def __init__(self, plan: Plan, target: CpuTarget, threaded: bool, symbols: Mapping[Func, str]) -> None:
        self.symbols, self.declarations = symbols, dict[str, str]()
        self.offsets = cache(lambda func: workspace(func, target).offsets)
        self.module, self.code, self.target, self.threaded = Module(), Builder(), target, threaded
        self.apply = Operations(self.code, self.module, target)
        arguments, names = frame_layout(plan)
        self.size_words = {name: Frame.ARGUMENTS + arguments + at for at, name in enumerate(names)}
        self.positions, self.clock_places = count(1), count(3)
        self.straight = len(plan.calls) == len(list(flattened(plan.steps)))
        bound = {step.size.name for step in flattened(plan.steps) if isinstance(step, BindSize)}
        self.sizes = {name: Value(self.code.word(at)) for name, at in self.size_words.items() if name not in bound}
        words = Frame.ARENA, Frame.CONSTANTS, Frame.WORKSPACE
        self.arena, self.constants, self.workspace = (self.code.word(at, "ptr") for at in words)
        self.clock = None if target.emulated else _define_tick(self.module)
        self.tick(2)  # this one only sets the last time
        if heads := [at for at, step in enumerate(flattened(plan.steps), 1) if isinstance(step, Loop)]:
            self.code.do(f"%fuel = alloca i64\n  store i64 {self.code.word(Frame.FUEL)}, ptr %fuel")
            cases = " ".join(f"i64 {at}, label %loop{at}" for at in heads)
            self.code.do(f"switch i64 {self.code.word(Frame.RESUME)}, label %begin [{cases}]")
            self.code.label("begin")

    def tick(self, place: int) -> None:
        if self.clock:
            self.code.do(f"call void {self.clock}(ptr %frame, i64 {place})")

    def pointer(self, slot: Slot) -> str:
        if slot.space == "arena":
            return self.code.offset(self.arena, literal(slot.at))
        if slot.space == "constant":
            return self.code.word(slot.at, "ptr", self.constants)
        return self.code.word(Frame.ARGUMENTS + slot.at, "ptr")

    def store(self, word: int, value: object) -> None:
        self.code.do(f"store i64 {value}, ptr {self.code.offset('%frame', literal(word), 'i64')}")

    def return_if(self, condition: str, status: int) -> None:
        stem = self.code.fresh("exit")
        self.code.do(f"br i1 {condition}, label %{stem}, label %{stem}.none\n{stem}:\n  ret i32 {status}")
        self.code.label(f"{stem}.none")

    def test(self, slot: Slot, yes: str, no: str) -> None:
        flag = self.code.get(f"load i8, ptr {self.pointer(slot)}")
        self.code.do(f"br i1 {self.code.get(f'icmp ne i8 {flag}, 0')}, label %{yes}, label %{no}")

    def call(self, step: Step, position: int) -> None:
        code, func = self.code, step.func
        given = (at for at, slot in enumerate(step.slots) if slot.space == "argument")
        name = self.symbols.get(func) or define_kernel(self.module, func, self.target, self.threaded, given)
        pointers = list(map(self.pointer, step.slots))
        sizes = {var: self.sizes.get(var.name) or Value(code.word(self.size_words[var.name])) for var in func.sizes}
        pointers += [code.offset(self.workspace, self.apply.evaluate(at, sizes)) for at in self.offsets(func).values()]
        args = ["ptr %frame", *(f"ptr {pointer}" for pointer in pointers), *map(str, sizes.values())]
        if func in self.symbols:
            self.declarations[name] = f"declare void {name}({', '.join(arg.split()[0] for arg in args)})\n"
        code.do(f"call void {name}({', '.join(args)})")
        if messages(func):
            self.return_if(code.pure(f"icmp ne i32 {code.word(Frame.STATUS, 'i32')}, 0"), position)
        self.tick(next(self.clock_places))

    def bind(self, step: BindSize, position: int) -> None:
        size, value = step.size, self.code.get(f"load i64, ptr {self.pointer(step.slot)}, align 1")
        self.store(self.size_words[size.name], value)
        above = self.code.pure(f"sub i64 {value}, {size.least}")  # a value below the range wraps to far above it
        self.return_if(self.code.pure(f"icmp ugt i64 {above}, {(size.bound or 0) - size.least}"), position)

    def spend(self, loop: Loop, position: int) -> None:
        """End a trip: take its cost from the fuel, and suspend if none is left."""
        calls = Plan(loop.body).calls
        cost = sum(_CALL_COST + sum(map(footprint, step.func.params)) for step in calls)
        left = self.code.get(f"sub i64 {self.code.word(0, table='%fuel')}, {min(_CALL_COST + cost, 1 << 32)}")
        self.code.do(f"store i64 {left}, ptr %fuel")
        self.store(Frame.RESUME, position)
        self.return_if(self.code.pure(f"icmp slt i64 {left}, 0"), SUSPENDED)

    def block(self, label: str) -> AbstractContextManager[None]:
        """A block that shares no value with later ones. A resumed call jumps past whatever came before its loop."""
        self.code.do(f"br label %{label}")
        return self.code.region(label)

    def run(self, steps: Steps) -> None:
        for step in steps:
            position = next(self.positions)
            stem = f"{'loop' if isinstance(step, Loop) else 'step'}{position}"
            with nullcontext() if self.straight else self.block(stem):
                match step:
                    case Step():
                        self.call(step, position)
                    case BindSize():
                        self.bind(step, position)
                    case Branch(slot) | Loop(slot):
                        self.test(slot, f"{stem}.yes", f"{stem}.no")
            match step:
                case Branch(_, then, otherwise):
                    for label, side in (("yes", then), ("no", otherwise)):
                        self.code.label(f"{stem}.{label}")
                        self.run(side)
                        self.code.do(f"br label %{stem}.end")
                    self.code.label(f"{stem}.end")
                case Loop(_, body):
                    self.code.label(f"{stem}.yes")
                    self.run(body)
                    with self.block(f"{stem}.next"):
                        self.spend(step, position)
                    self.code.do(f"br label %{stem}")
                    self.code.label(f"{stem}.no")


def emit(plan: Plan, target: CpuTarget, threaded: bool, symbols: Mapping[Func, str] | None = None) -> str:
    """The module for a plan. Without `threaded` it needs no thread pool. Kernels with `symbols` are only declared."""
    entry = _Entry(plan, target, threaded, symbols or {})
    entry.run(plan.steps)
    body = "\n".join(entry.code.lines)
    text = f"define i32 @{ENTRY}(ptr %frame) noinline optnone #0 {{\nstart:\n{body}\n  ret i32 0\n}}\n"
    return module_text(entry.module, target, "".join([*entry.declarations.values(), text]))
