"""Turns an instruction's "llvm" template into a function, after checking that it can do no harm.

A template is straight-line LLVM IR over values, one instruction to a line. It finds the parameter `A` in `%A`, as a
vector of its elements in row-major order, and leaves a parameter `C` that it writes in `%C.out`. It sees no memory.
"""

from __future__ import annotations

import math
import re

from refcomp.jit_cpu.codegen import native
from refcomp.jit_cpu.codegen.builder import Builder, Module, Value
from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec.addresses import shape_at
from refcomp.spec.ir import Instruction
from refcomp.support.errors import InvalidProgram, TargetError

MOST_ELEMENTS = 1024
_OPCODES = (
    *("add", "sub", "mul", "shl", "lshr", "ashr", "and", "or", "xor", "icmp", "select", "call"),
    *("fneg", "fadd", "fsub", "fmul", "fdiv", "fcmp", "extractelement", "insertelement", "shufflevector"),
    *("trunc", "zext", "sext", "fptrunc", "fpext", "fptosi", "fptoui", "sitofp", "uitofp", "bitcast", "extractvalue"),
)
_LINE = re.compile(rf"%[\w.]+ = (?:{'|'.join(_OPCODES)}) (?:[\w\s.,%<>(){{}}+-]|@llvm\.)*")
_WORDS_THAT_REACH_MEMORY = re.compile(r"(?<![%.\w])(ptr|asm|label|inttoptr|unreachable|noundef)\b")


def define(instruction: Instruction, module: Module, target: CpuTarget) -> tuple[str, list[int]]:
    """The name of a function from the operands to a struct of the results, and which operands those replace."""
    name, func = instruction.name, instruction.body
    outputs = [at for at, param in enumerate(func.params) if param in func.outputs]
    if instruction not in module.helpers:
        if instruction.feature and instruction.feature not in target.features:
            raise TargetError(f"the instruction {name} needs {instruction.feature}, which {target.name} lacks")
        operands = [Value(f"%x{at}", x.dtype, math.prod(shape_at(x, {}))) for at, x in enumerate(func.params)]
        if not all(0 < operand.lanes <= MOST_ELEMENTS for operand in operands):
            raise TargetError(f"each operand of {name} must have from 1 to {MOST_ELEMENTS} elements on a CPU")
        code = Builder()
        code.lines += _lines(instruction)
        kinds, results = "{" + ", ".join(operands[at].type for at in outputs) + "}", "poison"
        for position, at in enumerate(outputs):
            results = code.get(f"insertvalue {kinds} {results}, {operands[at].type} %x{at}.out, {position}")
        params, alone = list(map(str, operands)), Module()
        alone.define("instruction", params, code, False, f"{kinds} {results}")
        _try_alone(instruction, str(alone).replace("define internal", "define", 1), target)
        module.helpers[instruction] = module.define("instruction", params, code, True, f"{kinds} {results}")
    return module.helpers[instruction], outputs


def _lines(instruction: Instruction) -> list[str]:
    """The template's lines, with the registers renamed so that they cannot meet the emitter's own."""
    template = dict(instruction.emit).get("llvm")
    if template is None:
        raise TargetError(f"the instruction {instruction.name} has no llvm template, so a CPU cannot run it")
    names: dict[str, str] = {}
    for at, param in enumerate(instruction.body.params):
        names |= {f"%{param.name}": f"%x{at}", f"%{param.name}.out": f"%x{at}.out"}
    lines = list(filter(None, (" ".join(line.partition(";")[0].split()) for line in template.splitlines())))
    for line in lines:
        if not _LINE.fullmatch(line) or line.count("=") != 1 or _WORDS_THAT_REACH_MEMORY.search(line):
            raise InvalidProgram(
                f"the llvm template of {instruction.name} has the line {line[:80]!r}. A line must be `%name = ...` "
                "with arithmetic other than integer division, a conversion, a shuffle or a call of an @llvm intrinsic"
            )
    return [re.sub(r"%[\w.]+", lambda name: names.get(name[0], f'%"t.{name[0][1:]}"'), f"  {line}") for line in lines]


def _try_alone(instruction: Instruction, function: str, target: CpuTarget) -> None:
    """Compile the function by itself first, since a fault within a kernel's module could abort this process."""
    text = f'target triple = "{target.triple}"\n{function}\nattributes #0 = {{ nounwind }}\n'
    if problem := native.impurity(text):
        raise InvalidProgram(f"the llvm template of {instruction.name} is not valid: {problem}")
    if problem := native.fatal_error(text, target):
        raise TargetError(f"LLVM cannot compile the instruction {instruction.name} for {target.name}: {problem}")
