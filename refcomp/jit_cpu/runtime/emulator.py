"""Runs Arm machine code in unicorn, and counts its instructions."""

from __future__ import annotations

import ctypes
import io
import struct
from collections.abc import Sequence
from functools import cache, cached_property, partial

import numpy as np

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.frame import ENTRY, Frame
from refcomp.jit_cpu.runtime.executable import Compiled
from refcomp.jit_cpu.target import Isa, host, unavailable
from refcomp.spec.backend import Sizes
from refcomp.support.errors import CompilerBug, TargetError
from refcomp.support.pages import aligned_empty

_CODE = 1 << 16
"""Where the code starts. Nothing is mapped below it."""
_PAGE = 1 << 12
_STACK_BYTES = 1 << 20
_FUEL = 1 << 22

# unicorn's own counts miss the instructions of an IT block, so this decodes each basic block as it is entered.
# `state` has the count, the host's address for the guest's 0, and the least halfword that starts a 4-byte instruction.
_COUNTER = """
define void @count(ptr %uc, i64 %address, i32 %size, ptr %state) {
start:
  %fields = load { i64, ptr, i16 }, ptr %state
  %before = extractvalue { i64, ptr, i16 } %fields, 0
  %memory = extractvalue { i64, ptr, i16 } %fields, 1
  %least = extractvalue { i64, ptr, i16 } %fields, 2
  %block = getelementptr i8, ptr %memory, i64 %address
  br label %decode
decode:
  %at = phi i32 [0, %start], [%next, %decode]
  %count = phi i64 [%before, %start], [%after, %decode]
  %place = getelementptr i8, ptr %block, i32 %at
  %half = load i16, ptr %place
  %wide = icmp uge i16 %half, %least
  %length = select i1 %wide, i32 4, i32 2
  %next = add i32 %at, %length
  %after = add i64 %count, 1
  %more = icmp ult i32 %next, %size
  br i1 %more, label %decode, label %done
done:
  store i64 %after, ptr %state
  ret void
}
"""


@cache
def _counter() -> native.Library:
    return native.Library(native.compile_object(f'target triple = "{host().triple}"{_COUNTER}', host()), ("count",), {})


def _relocated(kind: int, word: int, to: int, at: int) -> int:
    """The 32 bits at the address `at`, made to refer to the address `to`."""
    match kind:
        case 2:  # R_ARM_ABS32
            return word + to
        case 10 | 30:  # R_ARM_THM_CALL, _JUMP24
            reach = to - at - 4
            sign = reach >> 24 & 1
            j1, j2 = (~(reach >> bit ^ sign) & 1 for bit in (23, 22))
            second = j1 << 13 | j2 << 11 | reach >> 1 & 0x7FF
            return word & 0xD000F800 | sign << 10 | reach >> 12 & 0x3FF | second << 16
        case 282 | 283:  # R_AARCH64_JUMP26, _CALL26
            return word | (to - at) >> 2 & 0x3FFFFFF
        case 275:  # R_AARCH64_ADR_PREL_PG_HI21
            pages = (to >> 12) - (at >> 12)
            return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        case 277 | 278 | 284 | 285 | 286 | 299:  # R_AARCH64_ADD_ABS_LO12_NC, and _LDST8_ to _LDST128_
            return word | (to & 0xFFF) >> {284: 1, 285: 2, 286: 3, 299: 4}.get(kind, 0) << 10
    raise CompilerBug(f"the emulator's loader does not know the relocation {kind}")


def _link(image: bytes) -> tuple[bytes, int]:
    """An object file's code and data as they lie from `_CODE` on, and the address of its entry."""
    from elftools.elf.elffile import ELFFile  # optional
    from elftools.elf.sections import Symbol

    elf, code, starts = ELFFile(io.BytesIO(image)), bytearray(), {}
    for number, section in enumerate(elf.iter_sections()):
        if section.name.startswith((".text", ".rodata")):
            code += bytes(-len(code) % 64)
            starts[number] = _CODE + len(code)
            code += section.data()
    symbols = list(elf.get_section_by_name(".symtab").iter_symbols())

    def address(symbol: Symbol) -> int:
        if symbol["st_shndx"] not in starts:
            raise CompilerBug(f"the code needs {symbol.name}, which it does not hold")
        return starts[symbol["st_shndx"]] + symbol["st_value"]

    for section in elf.iter_sections():
        if section.name.startswith(".rel") and section["sh_info"] in starts:
            for entry in section.iter_relocations():
                at = starts[section["sh_info"]] + entry["r_offset"]
                to = address(symbols[entry["r_info_sym"]]) + entry.entry.get("r_addend", 0)
                (word,) = struct.unpack_from("<I", code, at - _CODE)
                struct.pack_into("<I", code, at - _CODE, _relocated(entry["r_info_type"], word, to, at) % (1 << 32))
    return bytes(code), next(address(symbol) for symbol in symbols if symbol.name == ENTRY)


class EmulatedExecutable(Compiled):
    """Each call copies its arrays into a new machine. `instructions` is how many the last one executed."""

    @cached_property
    def _linked(self) -> tuple[bytes, int]:
        if obstacle := unavailable(self.target):
            raise TargetError(obstacle)
        return _link(self.image)

    def __call__(self, arguments: Sequence[np.ndarray], sizes: Sizes) -> Sizes | None:
        (code, entry), workspace = self._linked, self.workspace_bytes(sizes)
        arrays = [*self.constants, *arguments[: self.arguments]]
        words = len(self.constants) + Frame.ARGUMENTS + self.arguments + len(self.size_names)
        lengths = [len(code), _STACK_BYTES, 8 * words, self.arena_bytes + workspace, *(x.nbytes for x in arrays)]
        _, _, table, arena, *places, end = np.cumsum([_CODE, *(n + -n % 256 for n in lengths)]).tolist()
        if end > self.target.word.highest:
            raise TargetError(f"this call needs {end:,} bytes, which {self.target.name} cannot address")
        memory = aligned_empty((end + -end % _PAGE,), np.dtype(np.uint8), _PAGE)
        memory[_CODE : _CODE + len(code)] = np.frombuffer(code, np.uint8)
        memory[arena : places[0] if places else end] = 0xA5  # so that nothing can lean on fresh memory being zero
        views = [np.ndarray(x.shape, x.dtype, memory.data, at) for x, at in zip(arrays, places, strict=True)]
        for view, array in zip(views, arrays, strict=True):
            view[...] = array
        count = len(self.constants)
        fields: dict[int, int] = {
            Frame.THREADS: 1,
            Frame.WORKSPACE: arena + self.arena_bytes,
            Frame.WORKSPACE_STRIDE: workspace,
            Frame.ARENA: arena,
            Frame.CONSTANTS: table,
            Frame.FUEL: _FUEL,
        }
        frame = memory[table : table + 8 * words].view(np.int64)
        frame[:] = [*places[:count], *self.frame(fields, places[count:], sizes)]
        self.instructions = 0
        try:
            return self.complete(partial(self._emulate, memory, entry, table, table + 8 * count), frame[count:])
        finally:
            for at in self.plan.written:
                arguments[at].reshape(-1).view(np.uint8)[:] = views[count + at].reshape(-1).view(np.uint8)

    def _emulate(self, memory: np.ndarray, entry: int, stack: int, frame: int) -> int:
        """Call the function at `entry`, and return its result."""
        import unicorn  # optional
        from unicorn import arm64_const as a64
        from unicorn import arm_const as a32
        from unicorn.unicorn_py3.unicorn import uclib

        thumb, stop = self.target.isa is Isa.THUMB, stack - 8
        if thumb:  # unicorn's M-profile cores have no usable FPU, and this one runs the same Thumb instructions
            machine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, a32.UC_CPU_ARM_MAX)
            machine.reg_write(a32.UC_ARM_REG_FPEXC, 1 << 30)
            first, pointer, link = a32.UC_ARM_REG_R0, a32.UC_ARM_REG_SP, a32.UC_ARM_REG_LR
        else:
            machine = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM, a64.UC_CPU_ARM64_MAX)
            first, pointer, link = a64.UC_ARM64_REG_X0, a64.UC_ARM64_REG_SP, a64.UC_ARM64_REG_LR
        machine.mem_map_ptr(_CODE, memory.size - _CODE, unicorn.UC_PROT_ALL, memory.ctypes.data + _CODE)
        for register, value in ((first, frame), (pointer, stack - 16), (link, stop | thumb)):
            machine.reg_write(register, value)
        state = (ctypes.c_uint64 * 3)(0, memory.ctypes.data, 0xE800 if thumb else 0)
        library = _counter()  # threads that come first each make one, and the cache keeps only the last alive
        hook, counter = ctypes.c_size_t(), ctypes.c_void_p(library.symbols["count"])
        uclib.uc_hook_add(machine._uch, ctypes.byref(hook), unicorn.UC_HOOK_BLOCK, counter, state, 1, 0)
        try:
            machine.emu_start(entry, stop)
        except unicorn.UcError as error:
            raise CompilerBug(f"the code for {self.target.name} failed in the emulator: {error}") from None
        self.instructions = (self.instructions or 0) + state[0]
        return ctypes.c_int32(machine.reg_read(first)).value
