"""`fenv.default_floats` in LLVM IR, for a call that skips Python. The modes are MXCSR on x86, FPCR on AArch64."""

from __future__ import annotations

from refcomp.jit_cpu.target import CpuTarget, Isa

# MXCSR's low six bits are the flags that operations raise. Of its modes, the default sets only the exceptions' masks.
_X86 = """
@default_modes = private constant i64 u0x1F80

define internal i64 @get_modes() {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %word = load i32, ptr %slot
  %modes = and i32 %word, -64
  %wide = zext i32 %modes to i64
  ret i64 %wide
}

define internal void @set_modes(i64 %modes) {
  %slot = alloca i32
  %word = trunc i64 %modes to i32
  store i32 %word, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
"""
_AARCH64 = """
@default_modes = private constant i64 0

define internal i64 @get_modes() {
  %modes = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %modes
}

define internal void @set_modes(i64 %modes) {
  call void @llvm.aarch64.set.fpcr(i64 %modes)
  ret void
}
"""
# A write may drain the pipeline, and is seldom needed.
_RUN = """
define internal i32 @run_in_default_modes(ptr %plan, ptr %frame) {
  %callers = call i64 @get_modes()
  %default = load i64, ptr @default_modes
  %same = icmp eq i64 %callers, %default
  br i1 %same, label %plain, label %switch
plain:
  %status = call i32 %plan(ptr %frame)
  ret i32 %status
switch:
  call void @set_modes(i64 %default)
  %switched = call i32 %plan(ptr %frame)
  call void @set_modes(i64 %callers)
  ret i32 %switched
}
"""


def run_in_default_modes(target: CpuTarget) -> str:
    """The definition of `i32 @run_in_default_modes(ptr %plan, ptr %frame)`."""
    return {Isa.X86: _X86, Isa.AARCH64: _AARCH64}[target.isa] + _RUN
