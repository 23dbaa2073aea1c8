"""The routines that LLVM calls where an Arm core has no instruction, so that an object file needs no library."""

from __future__ import annotations

import re

from refcomp.jit_cpu.target import CpuTarget
from refcomp.support.errors import TargetError

_DIVIDE = """arm_aapcscc {{ i64, i64 }} @{name}(i64 %a, i64 %b) nounwind noinline optnone {{
  ; LLVM expands a division this wide into a loop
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
# Normalise, fold the low word into a sticky bit, convert the high word, and scale: so it rounds only once.
_TO_FLOAT = """arm_aapcscc float @{name}(i64 %x) nounwind {{
  %negative = icmp {sign}lt i64 %x, 0
  %negated = sub i64 0, %x
  %size = select i1 %negative, i64 %negated, i64 %x
  %zeros = call i64 @llvm.ctlz(i64 %size, i1 false)
  %normal = call i64 @llvm.fshl(i64 %size, i64 0, i64 %zeros)
  %low = and i64 %normal, 4294967295
  %carry = add i64 %low, 4294967295
  %sticky = or i64 %normal, %carry
  %high = lshr i64 %sticky, 32
  %top = trunc i64 %high to i32
  %rounded = uitofp i32 %top to float
  %shift = trunc i64 %zeros to i32
  %exponent = sub i32 159, %shift
  %bits = shl i32 %exponent, 23
  %scale = bitcast i32 %bits to float
  %plus = fmul float %rounded, %scale
  %minus = fneg float %plus
  %y = select i1 %negative, float %minus, float %plus
  ret float %y
}}"""
# Both words convert exactly, and the fma rounds once.
_TO_DOUBLE = """arm_aapcscc double @{name}(i64 %x) nounwind {{
  %shifted = lshr i64 %x, 32
  %high = trunc i64 %shifted to i32
  %low = trunc i64 %x to i32
  %upper = {sign}itofp i32 %high to double
  %lower = uitofp i32 %low to double
  %y = call double @llvm.fma(double %upper, double 4294967296.0, double %lower)
  ret double %y
}}"""
_TO_INTEGER = """arm_aapcscc i64 @{name}({real} %x) nounwind {{
  %size = call {real} @llvm.fabs({real} %x)
  %scaled = fdiv {real} %size, 4294967296.0
  %high = fptoui {real} %scaled to i32
  %upper = uitofp i32 %high to {real}
  %lower = call {real} @llvm.fma({real} %upper, {real} -4294967296.0, {real} %size)
  %low = fptoui {real} %lower to i32
  %first = insertelement <2 x i32> poison, i32 %low, i32 0
  %both = insertelement <2 x i32> %first, i32 %high, i32 1
  %plus = bitcast <2 x i32> %both to i64
  %minus = sub i64 0, %plus
  %negative = fcmp olt {real} %x, 0.0
  %y = select i1 %negative, i64 %minus, i64 %plus
  ret i64 %y
}}"""
# Adding 2^23 and taking it off again rounds to the nearest integer. The other modes then step back where that overshot.
_ROUND = """float @{name}(float %x) nounwind {{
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
_REMAINDER = """{real} @{name}({real} %x, {real} %y) nounwind {{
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
    "__aeabi_l2f": (_TO_FLOAT, {"sign": "s"}),
    "__aeabi_ul2f": (_TO_FLOAT, {"sign": "u"}),
    "__aeabi_l2d": (_TO_DOUBLE, {"sign": "s"}),
    "__aeabi_ul2d": (_TO_DOUBLE, {"sign": "u"}),
    **dict.fromkeys(("__aeabi_f2lz", "__aeabi_f2ulz"), (_TO_INTEGER, {"real": "float"})),
    **dict.fromkeys(("__aeabi_d2lz", "__aeabi_d2ulz"), (_TO_INTEGER, {"real": "double"})),
}
_BRANCH = re.compile(r"^\tb[a-z.]*\t(\w+)$", re.MULTILINE)
_FLOAT64 = re.compile(r"__aeabi_(d\w+|\w+2d)|fma|fmod|sqrt|floor|ceil|trunc|rint")
"""What LLVM calls for float64: the Arm ABI's helpers, and C's functions where that ABI has none."""


def needed(assembly: str, target: CpuTarget) -> str:
    """LLVM IR for the routines that some code calls. They are local, so they meet no library's own."""
    called = {name for name in set(_BRANCH.findall(assembly)) if f"\n{name}:" not in assembly}
    if not target.has_float64 and any(map(_FLOAT64.fullmatch, called)):
        raise TargetError(f"this program computes in float64, which {target.cpu} lacks; cortex-m7 has it")
    routines = (text.format(name=name, **gaps) for name, (text, gaps) in _ROUTINES.items() if name in called)
    return "\n".join(f"define internal {routine}" for routine in routines)
