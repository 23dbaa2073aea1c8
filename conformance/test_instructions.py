"""Every instruction's emitted code against its body, in a program generated from its record."""

import numpy as np
import pytest

import refcomp
from conformance.runner import assert_right
from refcomp.spec import ir
from refcomp.spec.access import accesses
from refcomp.spec.expr import ONE, ZERO, Const, Var, op
from refcomp.spec.instructions import INSTRUCTIONS


class Harness:
    """A lowered func that feeds an instruction's operands from parameters, issues it, and stores what it wrote.

    Only other instructions can fill or read a fragment, so those are chained before and after.
    """

    def __init__(self, instruction):
        self.subject, self.thread = instruction, Var("thread")
        self.on_gpu = "cuda" in dict(instruction.emit)
        self.params, self.allocations, self.body = [], [], []
        self.issue(instruction)

    def issue(self, instruction, bound=None):
        """Append a call. `bound` is the fragment to use for the operand of its scope."""
        operands, after = [], []
        for param, needs in zip(instruction.body.params, instruction.needs, strict=True):
            scope, writes = needs.scopes[0], param in instruction.body.outputs
            buffer = bound if bound is not None and bound.scope == scope else self.buffer(param, scope)
            operands.append(buffer)
            if buffer is bound or scope == "global":
                continue
            if scope.startswith("wmma."):
                if reads(instruction, param):
                    self.issue(self.partner(buffer, reading=False), buffer)
                after += [(buffer, None)] * writes
            else:
                home = self.buffer(param, "global")
                self.copy(home, buffer)
                after += [(buffer, home)] * writes
        call = ir.Call(instruction, tuple(ir.Tile(buffer, (ZERO,) * len(buffer.shape)) for buffer in operands))
        self.body += [call, ir.Commit(), ir.Wait(0)] if instruction.asynchronous else [call]
        self.body += [call] * bool(instruction.tensor_core)  # so that the sum does not always start from zero
        for buffer, home in after:
            if home is None:
                self.issue(self.partner(buffer, reading=True), buffer)
            else:
                self.copy(buffer, home)

    def partner(self, fragment, reading):
        """An instruction that only reads, or only writes, a fragment like this, and transposes as the subject does."""
        candidates = [
            other
            for other in INSTRUCTIONS.values()
            for param in other.body.params
            if (param.scope, param.dtype, param.shape) == (fragment.scope, fragment.dtype, fragment.shape)
            and (reads(other, param), param in other.body.outputs) == (reading, not reading)
        ]
        return max(candidates, key=lambda other: ("trans" in other.name) == ("trans" in self.subject.name))

    def buffer(self, param, scope):
        buffer = param.but(name=f"{param.name}{len(self.params) + len(self.allocations)}", scope=scope)
        (self.params if scope == "global" else self.allocations).append(buffer)
        return buffer

    def copy(self, source, target):
        at = tuple(Var(f"i{axis}") for axis in range(len(source.shape)))
        loops = [ir.For(var, extent, ()) for var, extent in zip(at, source.shape, strict=True)]
        body = ir.nest(loops, (ir.Store(target, at, source[at]),))
        self.body += [ir.Barrier(), ir.If(op("eq", self.thread, 0), body), ir.Barrier()] if self.on_gpu else body

    def func(self, notes):
        body = self.allocated(tuple(self.body), shared=False)
        if self.on_gpu:
            count = Const(ir.GROUP_THREADS[self.subject.issuer])
            body = self.allocated((ir.For(self.thread, count, body, ir.LoopKind.BOUND, "threadIdx.x"),), shared=True)
            body = (ir.For(Var("block"), ONE, body, ir.LoopKind.BOUND, "blockIdx.x"),)
        return ir.unique_names(ir.Func("harness", tuple(self.params), body, lowered=True, notes=notes))

    def allocated(self, body, shared):
        for buffer in self.allocations:
            body = (ir.Alloc(buffer, body),) if (buffer.scope == "shared") == shared else body
        return body


def reads(instruction, param):
    return any(access.buffer == param and not access.writes for access in accesses(instruction.body))


def contents(buffer, random):
    shape, dtype = [extent.value for extent in buffer.shape], buffer.dtype
    if dtype.is_float:
        return random.normal(size=shape).astype(dtype.numpy)
    return random.integers(dtype.lowest, dtype.highest, shape, dtype.numpy, endpoint=True)


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_instruction(name, machine):
    instruction = INSTRUCTIONS[name]
    if machine.interprets:
        pytest.skip("the interpreter is the reference")
    if instruction.feature and instruction.feature not in machine.target.features:
        pytest.skip(f"the target lacks {instruction.feature}")
    func = Harness(instruction).func((("arch", machine.target.arch),) if instruction.feature.startswith("sm_") else ())
    random = np.random.default_rng(0)
    got = [contents(param, random) for param in func.params]
    before, want = [array.copy() for array in got], [array.copy() for array in got]
    machine.build(func)(*got)
    refcomp.build(func, "interp")(*want)
    assert any((new != old).any() for new, old in zip(want, before, strict=True))
    for param, *pair in zip(func.params, got, want, strict=True):
        assert_right(param.name, *pair, {})
