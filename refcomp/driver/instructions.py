"""Registers a user's instruction, and holds an instruction's emitted code against its body."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from refcomp import gate, interp
from refcomp.driver.backends import find_target
from refcomp.driver.compiler import Compiler
from refcomp.driver.kernel import Kernel
from refcomp.gate.inputs import KINDS, draw, specials
from refcomp.interp.values import element
from refcomp.spec import instructions, ir
from refcomp.spec.access import accesses
from refcomp.spec.backend import Scheduled
from refcomp.spec.errors import CompilerBug, InvalidProgram, TargetError, Trap
from refcomp.spec.expr import ZERO, Buffer, Const, Var, op
from refcomp.spec.validity import validate

ELEMENTS = 1 << 15
"""An instruction is tried on as many sets of operands as hold about this many elements, and on at least 32."""
_TRIAL, _THREAD = Var("trial"), Var("thread")


def register_instruction(
    name: str,
    body: ir.Func,
    *,
    llvm: str | None = None,
    cuda: str | None = None,
    needs: Mapping[str, Mapping[str, Any]] | None = None,
    feature: str = "",
    issuer: str = "thread",
) -> ir.Instruction:
    """Make `body` an instruction that `tensorize` finds by name, unless its code gives other bits than `body` does.

    Code that this machine cannot run is checked when a kernel that uses it is built for a target that can.
    """
    codes = {target: code for target, code in (("cpu", llvm), ("cuda", cuda)) if code is not None}
    if not isinstance(body, ir.Func) or not all(isinstance(text, str) for text in (name, feature, *codes.values())):
        raise InvalidProgram("an instruction's body is a func, and its name, feature and code are strings")
    validate(body)
    emit = tuple((target.replace("cpu", "llvm"), code) for target, code in codes.items())
    record = instructions.described(name, body, emit, needs or {}, feature, issuer)
    try:
        interp.run(body, [draw(_shape(param), param.dtype, "random", None, 0).copy() for param in body.params])
    except Trap as trap:
        raise InvalidProgram(f"the body of {name} traps: {trap}") from None
    for target in codes:
        with suppress(TargetError):  # the kernels that use it will be refused for the same reason
            vet(record, Compiler(*find_target(target)))
    instructions.REGISTERED[name] = record
    return record


@lru_cache(maxsize=256)
def vet(instruction: ir.Instruction, compiler: Compiler) -> str:
    """Raise InvalidProgram if the code does not compile, or disagrees with the body. Otherwise say what was done."""
    func = Harness(instruction, compiler).func()
    try:
        kernel = Kernel(compiler, Scheduled(func))
    except CompilerBug as error:
        raise InvalidProgram(f"the code of the instruction {instruction.name} does not compile: {error}") from None
    if reason := compiler.backend.unavailable(compiler.target):
        return f"instruction {instruction.name}: compiled, but not yet checked, since {reason}"
    before = [operands(param, at) for at, param in enumerate(func.params)]
    kernel(*(after := [array.copy() for array in before]))
    if (found := gate.match(func, before, after).witness) is None:
        return f"instruction {instruction.name}: gave the bits of its body on {len(before[0])} sets of operands"
    lines = [f"the code of the instruction {instruction.name} disagrees with its body on {compiler.target.name}"]
    if not found.trap:
        name = element(found.buffer.rpartition("_")[0], found.index[1:])
        lines.append(f"  the code makes {name} {found.values[0]!s}, and the body {found.values[1]!s}, given")
        for param, array in zip(instruction.body.params, before, strict=False):
            tile = array[found.index[0], ...][tuple(map(slice, _shape(param)))].reshape(-1)
            lines.append(f"  {param.name} = {np.array2string(tile, 200, threshold=16, edgeitems=8)}")
    raise InvalidProgram("\n".join(lines) + found.trap)


def operands(param: Buffer, seed: int) -> np.ndarray:
    """Along the first axis: each usual kind of input, a mix of edge values, and one edge value throughout."""
    shape, edges, rng = _shape(param), specials(param.dtype), np.random.default_rng(seed)
    alike = rng.choice(edges, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    kinds = [*(draw(shape, param.dtype, kind, None, seed) for kind in KINDS), rng.choice(edges, shape), *[alike] * 4]
    result = np.empty(shape, param.dtype.numpy)
    for at, kind in enumerate(kinds):
        result[at :: len(kinds)] = kind[at :: len(kinds)]
    return result


def _shape(buffer: Buffer) -> tuple[int, ...]:
    return tuple(extent.value for extent in buffer.shape if isinstance(extent, Const))


def _reads(instruction: ir.Instruction, param: Buffer) -> bool:
    return any(access.buffer == param and not access.writes for access in accesses(instruction.body))


class Harness:
    """A lowered func that, in each trial, feeds an instruction from parameters, issues it, and stores what it wrote.

    Rows are longer than the tiles, which shows up a wrong stride or a stray write. Only other instructions can fill or
    read a fragment, so those are chained before and after.
    """

    def __init__(self, instruction: ir.Instruction, compiler: Compiler) -> None:
        self.subject, self.arch = instruction, getattr(compiler.target, "arch", "")
        self.on_gpu = compiler.target.name == "cuda"
        self.trials = Const(max(ELEMENTS // sum(prod(_shape(param)) for param in instruction.body.params), 32))
        self.params: list[Buffer] = []
        self.allocations: list[Buffer] = []
        self.body = self._issue(instruction, None)

    def _issue(self, instruction: ir.Instruction, fragment: Buffer | None) -> ir.Body:
        """A call, and the moves around it. `fragment` is the operand of its scope."""
        before: ir.Body = ()
        after: ir.Body = ()
        tiles = []
        for param, needs in zip(instruction.body.params, instruction.needs, strict=True):
            scope, writes = needs.scopes[0], param in instruction.body.outputs
            buffer = fragment if fragment is not None and fragment.scope == scope else self._buffer(param, scope, needs)
            tiles.append(ir.Tile(buffer, (_TRIAL,) * (scope == "global") + (ZERO,) * len(param.shape)))
            if buffer is fragment or scope == "global":
                continue
            if scope.startswith("wmma."):
                before += self._issue(self._partner(buffer, False), buffer) if _reads(instruction, param) else ()
                after += self._issue(self._partner(buffer, True), buffer) if writes else ()
            else:
                home = self._buffer(param, "global", needs)
                before, after = before + self._copy(home, buffer), after + self._copy(buffer, home) * writes
        call: ir.Body = (ir.Call(instruction, tuple(tiles)),)
        call += call * bool(instruction.tensor_core)  # so that the sum does not always start from zero
        return before + call + (ir.Commit(), ir.Wait(0)) * instruction.asynchronous + after

    def _partner(self, fragment: Buffer, reading: bool) -> ir.Instruction:
        """An instruction that only reads, or only writes, a fragment like this, and transposes as the subject does."""
        candidates = [
            other
            for other in instructions.INSTRUCTIONS.values()
            for param in other.body.params
            if param == fragment.but(name=param.name)
            and (_reads(other, param), param in other.body.outputs) == (reading, not reading)
        ]
        if not candidates:
            raise InvalidProgram(
                f"{self.subject.name} cannot be checked: nothing moves a fragment like {fragment.name}"
            )
        return max(candidates, key=lambda other: ("trans" in other.name) == ("trans" in self.subject.name))

    def _buffer(self, param: Buffer, scope: str, needs: ir.Needs) -> Buffer:
        shape, unit = param.shape, max(max(needs.align, needs.row_align) // param.dtype.bytes, 1)
        if shape and not scope.startswith("wmma."):
            shape = (*shape[:-1], Const(_shape(param)[-1] // unit * unit + unit))
        name = f"{param.name}_{len(self.params) + len(self.allocations)}"
        buffer = Buffer(name, (self.trials,) * (scope == "global") + shape, param.dtype, scope)
        (self.params if scope == "global" else self.allocations).append(buffer)
        return buffer

    def _copy(self, source: Buffer, target: Buffer) -> ir.Body:
        shape = min(source.shape, target.shape, key=len)
        loops = [ir.For(Var(f"i{axis}"), extent, ()) for axis, extent in enumerate(shape)]
        read, written = (
            (_TRIAL,) * (x.scope == "global") + tuple(loop.var for loop in loops) for x in (source, target)
        )
        body = ir.nest(loops, (ir.Store(target, written, source[read]),))
        return (ir.Barrier(), ir.If(op("eq", _THREAD, 0), body), ir.Barrier()) if self.on_gpu else body

    def func(self) -> ir.Func:
        """The func. On a GPU, a trial is a block."""
        body = self.body
        for shared in (False, True):
            for buffer in self.allocations:
                body = (ir.Alloc(buffer, body),) if (buffer.scope == "shared") == shared else body
            if self.on_gpu and not shared:
                threads = Const(ir.GROUP_THREADS[self.subject.issuer])
                body = (ir.For(_THREAD, threads, body, ir.LoopKind.BOUND, "threadIdx.x"),)
        loop = ir.For(_TRIAL, self.trials, body)
        loop = loop.but(kind=ir.LoopKind.BOUND, thread="blockIdx.x") if self.on_gpu else loop
        notes = (("arch", self.arch),) * self.on_gpu
        return ir.unique_names(ir.Func("harness", tuple(self.params), (loop,), lowered=True, notes=notes))
