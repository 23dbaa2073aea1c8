"""Turns a compiled plan into an object file, a C header and an example, which need no Python, heap or threads."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.frame import ENTRY, Frame
from refcomp.jit_cpu.runtime.executable import Compiled
from refcomp.spec.dtypes import BOOL, F32, F64, DType
from refcomp.spec.identifiers import fresh
from refcomp.support.errors import TargetError

_HEADER = """/* refcomp export 1: a model compiled for {target}. Its code and weights are in {name}.o. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* How many elements each row-major array has. */
{counts}

/* The size of the static arena. Because of it, two calls must not overlap. */
#define {upper}_ARENA_BYTES {arena}

#ifdef __cplusplus
extern "C"
#endif
/* Returns 0, or else the number of a kernel that met an index out of range or failed an assertion.
   An output must not overlap another array. */
int {name}_run({params});
"""
_MAIN = """/* Usage: main {usage}
   Each file holds an array's raw bytes. Without its file, an input is zeros and an output is only printed. */
#include <stdio.h>
#include "{name}.h"

{arrays}

static int transfer(const char *path, void *data, size_t bytes, int write) {{
    FILE *file = fopen(path, write ? "wb" : "rb");
    int ok = file && (write ? fwrite(data, 1, bytes, file) : fread(data, 1, bytes, file)) == bytes;
    ok = ok && (write || fgetc(file) == EOF);
    if ((file && fclose(file)) || !ok) {{
        fprintf(stderr, "cannot %s %s as %lu bytes\\n", write ? "write" : "read", path, (unsigned long)bytes);
        return 1;
    }}
    return 0;
}}

int main(int argc, char **argv) {{
{reads}
    int failed = {name}_run({arguments});
    if (failed) {{
        fprintf(stderr, "kernel %d failed\\n", failed);
        return 1;
    }}
{writes}
    return 0;
}}
"""


class Array(NamedTuple):
    """An argument of the exported function."""

    name: str
    dtype: DType
    shape: Sequence[int]
    output: bool
    quantization: tuple[float, int] | None = None
    """The scale and zero point that the model gives its integers."""

    @property
    def c_type(self) -> str:
        """A 16-bit float is held as its bits."""
        integer = f"{'int' if self.dtype.is_int and self.dtype.is_signed else 'uint'}{self.dtype.bits}_t"
        return {BOOL: "bool", F32: "float", F64: "double"}.get(self.dtype, integer)


@dataclass(frozen=True)
class Export:
    """The files by name; and in bytes, what they put in flash and what a call needs of RAM, part by part."""

    files: Mapping[str, bytes]
    flash: Mapping[str, int]
    ram: Mapping[str, int]


def c_name(text: str) -> str:
    """The nearest lower-case C identifier, but for a leading digit."""
    return re.sub(r"[^a-z0-9]+", "_", text.lower())[:48].strip("_")


def _wrapper(compiled: Compiled, name: str, arrays: int, sizes: Mapping[str, int], arena: int) -> str:
    """The plan's module, with its arena and an entry that C can call. It names the constants without defining them."""
    padding = 8 - compiled.target.word.bytes
    word = f"{{ ptr, [{padding} x i8] }}"
    table = [
        f"{word} {{ ptr @constant{at}, [{padding} x i8] zeroinitializer }}" for at in range(len(compiled.constants))
    ]
    fields: dict[int, str] = {
        Frame.STATUS: "i64 0",
        Frame.WORKSPACE: f"ptr getelementptr (i8, ptr @arena, i64 {compiled.arena_bytes})",
        Frame.ARENA: "ptr @arena",
        Frame.CONSTANTS: "ptr @constants",
        Frame.CLOCK: "ptr null",
        Frame.FUEL: f"i64 {2**63 - 1}",  # C has no Ctrl-C to wait for
        Frame.RESUME: "i64 0",
    }
    rest = [
        *(f"ptr %a{at}" for at in range(compiled.arguments)),
        *(f"i64 {sizes.get(n, 0)}" for n in compiled.size_names),
    ]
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


def _c_files(name: str, target: str, arrays: Sequence[Array], arena: int) -> dict[str, bytes]:
    labels: list[str] = []
    for array in arrays:
        labels.append(fresh(c_name(f"{'out' if array.output else 'in'}_{array.name}"), [*labels, f"{name}_run"]))
    named = [(array, label, f"{name}_{label}_count".upper()) for array, label in zip(arrays, labels, strict=True)]
    counts = [f"#define {count} {math.prod(x.shape)} /* {x.dtype}{list(x.shape)} */" for x, _, count in named]
    for x, label, _ in named:
        if x.quantization:
            stem, (scale, zero) = f"{name}_{label}".upper(), x.quantization
            counts.append(f"\n/* An element q of {label} stands for SCALE * (q - ZERO_POINT). */")
            counts.append(f"#define {stem}_SCALE {scale:#.9g}f\n#define {stem}_ZERO_POINT ({zero})")
    params = ", ".join(f"{'const ' * (not x.output)}{x.c_type} *{label}" for x, label, _ in named)
    header = _HEADER.format(
        target=target, name=name, upper=name.upper(), arena=arena, counts="\n".join(counts), params=params or "void"
    )
    reads: list[str] = []
    writes: list[str] = []
    for at, (x, label, count) in enumerate(named, 1):
        if x.output:
            writes.append(f'    printf("{label}:");')
            writes.append(f'    for (int i = 0; i < {count} && i < 16; i++) printf(" %g", (double){label}[i]);')
            writes.append('    printf("\\n");')
        move = f"transfer(argv[{at}], {label}, {count} * sizeof *{label}, {int(x.output)})"
        (writes if x.output else reads).append(f"    if (argc > {at} && {move}) return 2;")
    main = _MAIN.format(
        name=name,
        usage=" ".join(f"[{label}.bin]" for label in labels),
        arrays="\n".join(f"static {x.c_type} {label}[{n if math.prod(x.shape) else 1}];" for x, label, n in named),
        arguments=", ".join(labels),
        reads="\n".join(reads),
        writes="\n".join(writes),
    )
    return {f"{name}.h": header.encode(), "main.c": main.encode()}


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
        code += "".join(f"@constant{at} = external constant i8\n" for at in range(len(weights)))
        ram["stack"] = _stack_bytes(native.compile_object(code, target, assembly=True).decode())
    return Export({f"{name}.o": image, **_c_files(name, target.cpu, arrays, arena)}, flash, ram)
