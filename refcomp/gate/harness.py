"""Programs and operands with which an instruction's emitted code is held against its body."""

from __future__ import annotations

from math import prod

import numpy as np

from refcomp.gate.inputs import KINDS, draw, specials
from refcomp.spec import instructions, ir
from refcomp.spec.access import accesses
from refcomp.spec.addresses import shape_at
from refcomp.spec.affine import interval
from refcomp.spec.backend import Backend, Target
from refcomp.spec.dtypes import U64
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Layout, Var, op
from refcomp.spec.fragments import HOLDERS, held, registers
from refcomp.spec.names import unique_names
from refcomp.support.errors import InvalidProgram

ELEMENTS = 1 << 15
"""An instruction is tried on as many sets of operands as hold about this many elements, and on each kind of input."""
_TRIAL, _THREAD = Var("trial"), Var("thread")


def operands(param: Buffer, seed: int) -> np.ndarray:
    """Along the first axis: each usual kind of input, a mix of edge values, and one edge value throughout."""
    shape, edges, rng = shape_at(param, {}), specials(param.dtype), np.random.default_rng(seed)
    alike = rng.choice(edges, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    kinds = [*(draw(shape, param.dtype, kind, None, seed) for kind in KINDS), rng.choice(edges, shape), *[alike] * 4]
    result = np.empty(shape, param.dtype.numpy)
    for at, kind in enumerate(kinds):
        result[at :: len(kinds)] = kind[at :: len(kinds)]
    return result


def _reads(instruction: ir.Instruction, param: Buffer) -> bool:
    return any(access.buffer == param and not access.writes for access in accesses(instruction.body))


def _move(source: Buffer, target: Buffer, place: tuple[Expr, ...]) -> ir.Store:
    """Copies one element. A global buffer has a first axis for the trials."""
    read, written = ((_TRIAL,) * (x.scope == "global") + place for x in (source, target))
    return ir.Store(target, written, source[read])


class Harness:
    """A lowered func that, in each trial, feeds an instruction from parameters, issues it, and stores what it wrote.

    Rows are longer than the tiles, which shows up a wrong stride or a stray write. Only other instructions can fill or
    read a wmma fragment, so those are chained before and after.
    """

    def __init__(self, instruction: ir.Instruction, backend: Backend, target: Target) -> None:
        self.subject, self.arch = instruction, getattr(target, "arch", "")
        self.on_gpu = backend.gpu_threads
        least = len(KINDS) + 2 if instruction.feature == "sm_90a" else 32  # these operands are large
        self.trials = Const(max(ELEMENTS // sum(prod(shape_at(param, {})) for param in instruction.body.params), least))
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
            # A clipped tile hangs over two edges in some trials.
            corner = (_TRIAL % 3 * needs.align // param.dtype.bytes if needs.clipped else ZERO,) * len(param.shape)
            tiles.append(ir.Tile(buffer, (_TRIAL,) * (scope == "global") + corner))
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
        return before + self._completed(instruction, call) + after

    def _completed(self, instruction: ir.Instruction, call: ir.Body) -> ir.Body:
        """Calls, with what must come before them and what waits for them."""
        if any(needs.swizzled for needs in instruction.needs):
            call = ir.Fence("proxy"), ir.Barrier(), *(ir.Fence("wgmma"),) * (instruction.queue == "wgmma"), *call
        if instruction.queue != "mbarrier":
            return call + (ir.Commit(instruction.queue), ir.Wait(0, instruction.queue)) * bool(instruction.queue)
        self.allocations.append(Buffer("landed", (), U64, "shared"))
        landed = ir.Tile(self.allocations[-1], ())
        return ir.InitBarrier(landed, 1), *call[:-1], ir.Arrive(landed, call[-1:]), ir.Await(landed, ZERO)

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
            name = self.subject.name
            raise InvalidProgram(f"{name} cannot be checked: nothing moves a fragment like {fragment.name}")
        return max(candidates, key=lambda other: ("trans" in other.name) == ("trans" in self.subject.name))

    def _buffer(self, param: Buffer, scope: str, needs: ir.Needs) -> Buffer:
        shape, unit = param.shape, max(max(needs.align, needs.row_align) // param.dtype.bytes, 1)
        if shape and scope in ("global", "shared", "local") and not (needs.swizzled and scope == "shared"):
            shape = (*shape[:-1], Const(shape_at(param, {})[-1] // unit * unit + unit))
        name = f"{param.name}_{len(self.params) + len(self.allocations)}"
        buffer = Buffer(name, (self.trials,) * (scope == "global") + shape, param.dtype, scope)
        buffer = buffer.but(layout=Layout.swizzled(param.dtype)) if needs.swizzled and scope == "shared" else buffer
        (self.params if scope == "global" else self.allocations).append(buffer)
        return buffer

    def _copy(self, source: Buffer, target: Buffer) -> ir.Body:
        shape = min(source.shape, target.shape, key=len)
        if fragment := next((side for side in (source, target) if side.scope in HOLDERS), None):
            return self._by_holders(source, target, fragment)
        loops = [ir.For(Var(f"i{axis}"), extent, ()) for axis, extent in enumerate(shape)]
        body = ir.nest(loops, (_move(source, target, tuple(loop.var for loop in loops)),))
        return (ir.Barrier(), ir.If(op("eq", _THREAD, 0), body), ir.Barrier()) if self.on_gpu else body

    def _by_holders(self, source: Buffer, target: Buffer, fragment: Buffer) -> ir.Body:
        """A copy in which each thread moves the elements of a fragment that it holds."""
        own = registers(fragment, fragment.shape)[0]
        extents = (Const(interval(n, {})[1]) for n in own.shape)
        loops = [ir.For(Var(f"i{axis}"), n, (), ir.LoopKind.UNROLLED) for axis, n in enumerate(extents)]
        place = held(fragment, _THREAD, [loop.var for loop in loops])
        return ir.nest(loops, (_move(source, target, place),))

    def func(self) -> ir.Func:
        """The func. On a GPU, a trial is a block."""
        body = ir.allocating((x for x in reversed(self.allocations) if x.scope != "shared"), self.body)
        if self.on_gpu:
            threads = Const(ir.GROUP_THREADS[self.subject.issuer])
            body = (ir.For(_THREAD, threads, body, ir.LoopKind.BOUND, "threadIdx.x"),)
        body = ir.allocating((x for x in reversed(self.allocations) if x.scope == "shared"), body)
        loop = ir.For(_TRIAL, self.trials, body)
        loop = loop.but(kind=ir.LoopKind.BOUND, thread="blockIdx.x") if self.on_gpu else loop
        annotations = (("arch", self.arch),) * self.on_gpu
        return unique_names(ir.Func("harness", tuple(self.params), (loop,), lowered=True, annotations=annotations))
