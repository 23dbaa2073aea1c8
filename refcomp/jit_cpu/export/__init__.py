"""Turns a compiled plan into an object file, a C header and an example, which need no Python, heap or threads."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.frame import ENTRY, Frame
from refcomp.jit_cpu.export.c_interface import Array, c_files, c_name
from refcomp.jit_cpu.runtime.executable import Compiled
from refcomp.support.errors import TargetError

__all__ = ["Array", "Export", "c_name", "export"]


@dataclass(frozen=True)
class Export:
    """The files by name; and in bytes, what they put in flash and what a call needs of RAM, part by part."""

    files: Mapping[str, bytes]
    flash: Mapping[str, int]
    ram: Mapping[str, int]


def _wrapper(compiled: Compiled, name: str, arrays: int, sizes: Mapping[str, int], arena: int) -> str:
    """The plan's module, with its arena and an entry that C can call. It names the constants without defining them."""
    # A table's words have 8 bytes on every core, so a 32-bit address is padded.
    pad = f"[{8 - compiled.target.word.bytes} x i8]"
    word = f"{{ ptr, {pad} }}"
    table = [f"{word} {{ ptr @constant{at}, {pad} zeroinitializer }}" for at in range(len(compiled.constants))]
    fields: dict[int, str] = {
        Frame.STATUS: "i64 0",
        Frame.WORKSPACE: f"ptr getelementptr (i8, ptr @arena, i64 {compiled.arena_bytes})",
        Frame.ARENA: "ptr @arena",
        Frame.CONSTANTS: "ptr @constants",
        Frame.CLOCK: "ptr null",
        Frame.FUEL: f"i64 {2**63 - 1}",  # C has no Ctrl-C to wait for
        Frame.RESUME: "i64 0",
    }
    rest = [f"ptr %a{at}" for at in range(compiled.arguments)]
    rest += [f"i64 {sizes.get(size, 0)}" for size in compiled.size_names]
    fields.update(enumerate(rest, Frame.ARGUMENTS))
    lines = [
        compiled.source.replace(f"define i32 @{ENTRY}", f"define internal i32 @{ENTRY}").replace(ENTRY, "plan"),
        f"@arena = internal global [{arena} x i8] zeroinitializer, align {compiled.target.arena_alignment}",
        f"@constants = internal constant [{len(table)} x {word}] [{', '.join(table)}]",
        f"define i32 @{name}_run({', '.join(f'ptr %a{at}' for at in range(arrays))}) #0 {{",
        f"  %frame = alloca [{max(fields) + 1} x i64]",
        *(f"  %w{at} = getelementptr i64, ptr %frame, i32 {at}\n  store {x}, ptr %w{at}" for at, x in fields.items()),
        "  %failed = call i32 @plan(ptr %frame)\n  ret i32 %failed\n}\n",
    ]
    return "\n".join(lines)


def _stack_bytes(assembly: str) -> int:
    """The most stack that Thumb code uses, from its unwinding directives. Only one kernel runs at a time."""
    kernels, others = [0], 0
    for name, body in re.findall(r"^(\S+):\n\t\.fnstart(.*?)\.fnend", assembly, re.MULTILINE | re.DOTALL):
        size = sum(map(int, re.findall(r"\.pad\t#(\d+)", body)))
        size += sum((8 if v else 4) * len(saved.split(",")) for v, saved in re.findall(r"\.(v?)save\t{(.*)}", body))
        size += 16 * (".setfp" in body)  # it may also realign the stack
        kernels, others = ([*kernels, size], others) if name.startswith("kernel.") else (kernels, others + size)
    return max(kernels) + others


def export(compiled: Compiled, name: str, arrays: Sequence[Array], sizes: Mapping[str, int]) -> Export:
    """The files for a plan that was compiled for one thread, whose function is called `name` and then "_run"."""
    target, arena = compiled.target, compiled.arena_bytes + compiled.workspace_bytes(sizes)
    if arena >= 1 << 31:
        raise TargetError(f"{name} needs an arena of {arena:,} bytes, and a static one must be under 2 GiB")
    code, weights = _wrapper(compiled, name, len(arrays), sizes, arena), []
    for at, constant in enumerate(compiled.constants):
        escaped = ("\\" + constant.tobytes().hex("\\")) * (constant.size > 0)
        align = min(target.arena_alignment, 64)
        weights.append(f'@constant{at} = internal constant [{constant.nbytes} x i8] c"{escaped}", align {align}\n')
    image = native.compile_object(code + "".join(weights), target)
    weight_bytes = sum(constant.nbytes for constant in compiled.constants)
    flash = {"weights": weight_bytes, "code": native.stored_bytes(image) - weight_bytes}
    ram = {"arena": arena, "inputs and outputs": sum(math.prod(x.shape) * x.dtype.bytes for x in arrays)}
    if target.bare_metal:
        if sum(ram.values()) >= 1 << 31:
            raise TargetError(f"{name} needs {sum(ram.values()):,} bytes of RAM, which a Cortex-M cannot address")
        # Compiled again for its assembly, without the weights, which would take far longer to print than the code.
        code += "".join(f"@constant{at} = external constant i8\n" for at in range(len(weights)))
        ram["stack"] = _stack_bytes(native.compile_object(code, target, assembly=True).decode())
    return Export({f"{name}.o": image, **c_files(name, target.cpu, arrays, arena)}, flash, ram)
