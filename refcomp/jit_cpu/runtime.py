"""The routines that LLVM calls where an Arm core has no instruction, so that an object file needs no library.

LLVM expands a division or conversion wider than 128 bits into plain loops, which is how the 64-bit ones are written.
"""

from __future__ import annotations

import re

from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec.errors import TargetError

_DIVIDE = """arm_aapcscc {{ i64, i64 }} @{name}(i64 %a, i64 %b) noinline optnone {{
  %top = {extend} i64 %a to i129
  %bottom = {extend} i64 %b to i129
  %wide = {sign}div i129 %top, %bottom
  %quotient = trunc i129 %wide to i64
  %whole = mul i64 %quotient, %b
  %rest = sub i64 %a, %whole
  %first = insertvalue {{ i64, i64 }} poison, i64 %quotient, 0
  %both = insertvalue {{ i64, i64 }} %first, i64 %rest, 1
  ret {{ i64, i64 }} %both
}}"""
_TO_FLOAT = """arm_aapcscc {real} @{name}(i64 %x) noinline optnone {{
  %wide = {extend} i64 %x to i129
  %y = sitofp i129 %wide to {real}
  ret {real} %y
}}"""
_TO_INTEGER = """arm_aapcscc i64 @{name}({real} %x) noinline optnone {{
  %wide = fptosi {real} %x to i129
  %y = trunc i129 %wide to i64
  ret i64 %y
}}"""
_ROUND = """float @{name}(float %x) {{
  %size = call float @llvm.fabs(float %x)
  %shifted = fadd float %size, 8388608.0
  %back = fsub float %shifted, 8388608.0
  %small = fcmp olt float %size, 8388608.0
  %rounded = select i1 %small, float %back, float %size
  %near = call float @llvm.copysign(float %rounded, float %x)
  %past = fcmp {test}
  %stepped = fadd float {step}
  %either = select i1 %past, float %stepped, float %near
  %y = call float @llvm.copysign(float %either, float %x)
  ret float %y
}}"""
_REMAINDER = """{real} @{name}({real} %x, {real} %y) {{
start:
  %top = call {real} @llvm.fabs({real} %x)
  %bottom = call {real} @llvm.fabs({real} %y)
  %zero = fsub {real} %top, %top
  %defined = fcmp ogt {real} %bottom, %zero
  br i1 %defined, label %grow, label %undefined
grow:  ; to the largest bottom * 2^k that top holds; each subtraction below is then exact
  %part = phi {real} [%bottom, %start], [%doubled, %grow]
  %doubled = fadd {real} %part, %part
  %fits = fcmp ole {real} %doubled, %top
  br i1 %fits, label %grow, label %shrink
shrink:
  %step = phi {real} [%part, %grow], [%half, %shrink]
  %before = phi {real} [%top, %grow], [%rest, %shrink]
  %less = fsub {real} %before, %step
  %holds = fcmp oge {real} %before, %step
  %rest = select i1 %holds, {real} %less, {real} %before
  %half = fmul {real} %step, 0.5
  %more = fcmp ogt {real} %step, %bottom
  br i1 %more, label %shrink, label %done
done:
  %signed = call {real} @llvm.copysign({real} %rest, {real} %x)
  ret {real} %signed
undefined:
  ret {real} 0x7FF8000000000000
}}"""
_ROUTINES: dict[str, tuple[str, dict[str, str]]] = {
    "__aeabi_ldivmod": (_DIVIDE, {"extend": "sext", "sign": "s"}),
    "__aeabi_uldivmod": (_DIVIDE, {"extend": "zext", "sign": "u"}),
    "rintf": (_ROUND, {"test": "false float %x, %x", "step": "%x, %x"}),
    "floorf": (_ROUND, {"test": "ogt float %near, %x", "step": "%near, -1.0"}),
    "ceilf": (_ROUND, {"test": "olt float %near, %x", "step": "%near, 1.0"}),
    "truncf": (_ROUND, {"test": "ogt float %rounded, %size", "step": "%rounded, -1.0"}),
    "fmodf": (_REMAINDER, {"real": "float"}),
    "fmod": (_REMAINDER, {"real": "double"}),
} | {
    f"__aeabi_{name}": (template, {"real": real, "extend": "zext" if unsigned else "sext"})
    for real in ("float", "double")
    for unsigned in ("", "u")
    for name, template in ((f"{unsigned}l2{real[0]}", _TO_FLOAT), (f"{real[0]}2{unsigned}lz", _TO_INTEGER))
}


def needed(image: bytes, target: CpuTarget) -> str:
    """LLVM IR for the routines that an object file calls. They are local, so they meet no library's own."""
    if target.cpu == "cortex-m4" and re.search(rb"__aeabi_(d\w+|\w+2d)\0", image):
        raise TargetError(f"this program computes in float64, which {target.cpu} lacks; cortex-m7 has it")
    called = {name: routine for name, routine in _ROUTINES.items() if f"{name}\0".encode() in image}
    return "\n".join(f"define internal {text.format(name=name, **gaps)}" for name, (text, gaps) in called.items())
