"""Prints a plan as one LLVM module: a kernel for each func, and the entry function that calls them."""

from __future__ import annotations

from collections.abc import Callable

from refcomp.jit_cpu.codegen.builder import Builder, Module, Value, literal
from refcomp.jit_cpu.codegen.emitter import define_kernel, module_text
from refcomp.jit_cpu.codegen.frame import ENTRY, Frame, frame_layout, messages
from refcomp.jit_cpu.codegen.operations import Operations
from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec.backend import Plan
from refcomp.spec.dtypes import BOOL


def _clock(entry: Builder, module: Module, target: CpuTarget) -> Callable[[int], None]:
    """Gives what writes, into `entry`, a reading of the frame's clock into one place of its table."""
    if target.emulated:
        return lambda place: None
    tick = Builder()
    table = tick.word(Frame.CLOCK, "ptr")

    def read() -> None:
        place = tick.offset(tick.offset(table, literal(16)), Value("%place"), "[2 x i64]")
        tick.do(f"call i32 {tick.word(0, 'ptr', table)}(i32 {tick.word(1, 'i32', table)}, ptr {place})")

    tick.branch(Value(tick.pure(f"icmp ne ptr {table}, null"), BOOL), read)
    name = module.define("tick", ["ptr %frame", "i64 %place"], tick, inline=False)
    return lambda place: entry.do(f"call void {name}(ptr %frame, i64 {place})")


def emit(plan: Plan, target: CpuTarget, threaded: bool) -> str:
    """The module for a plan. Without `threaded` it needs no thread pool."""
    module, code = Module(), Builder()
    apply = Operations(code, module, target)
    arguments, size_names = frame_layout(plan)
    sizes = {name: Value(code.word(Frame.ARGUMENTS + arguments + at)) for at, name in enumerate(size_names)}
    arena, constants, space = (code.word(at, "ptr") for at in (Frame.ARENA, Frame.CONSTANTS, Frame.WORKSPACE))
    tick = _clock(code, module, target)
    for position, step in enumerate(plan.steps):
        func = step.func
        tick(position)
        given = (at for at, slot in enumerate(step.slots) if slot.space == "argument")
        kernel = define_kernel(module, func, target, threaded, given)
        pointers = [
            code.offset(arena, literal(slot.at))
            if slot.space == "arena"
            else code.word(slot.at, "ptr", constants)
            if slot.space == "constant"
            else code.word(Frame.ARGUMENTS + slot.at, "ptr")
            for slot in step.slots
        ]
        values = {size: sizes[size.name] for size in func.sizes}
        pointers += [code.offset(space, apply.evaluate(offset, values)) for offset in kernel.workspace.values()]
        args = ["ptr %frame", *(f"ptr {pointer}" for pointer in pointers), *map(str, values.values())]
        code.do(f"call void {kernel.name}({', '.join(args)})")
        if messages(func):
            failed, stem = code.pure(f"icmp ne i32 {code.word(Frame.STATUS, 'i32')}, 0"), code.fresh("trap")
            code.do(f"br i1 {failed}, label %{stem}, label %{stem}.none\n{stem}:\n  ret i32 {position + 1}")
            code.label(f"{stem}.none")
    tick(len(plan.steps))
    body = "\n".join(code.lines)
    entry = f"define i32 @{ENTRY}(ptr %frame) noinline optnone #0 {{\nstart:\n{body}\n  ret i32 0\n}}\n"
    return module_text(module, target, entry)
