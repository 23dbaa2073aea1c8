"""Instruction calls and synchronisation as CUDA C."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from string import Template
from typing import NamedTuple

from refcomp.jit_cuda.codegen.scalars import Scalars
from refcomp.jit_cuda.target import Gpu
from refcomp.jit_cuda.vectors import WIDEST
from refcomp.spec import ir
from refcomp.spec.access import accesses
from refcomp.spec.addresses import address, footprint, in_panels, strides
from refcomp.spec.dtypes import HALVES, I32
from refcomp.spec.expr import ONE, SWIZZLES, ZERO, Buffer, Const, Expr, Layout, Load, Op, Var, op
from refcomp.spec.fragments import HOLDERS, alignments, holder
from refcomp.spec.instructions.cp_async import OR_ZEROS
from refcomp.spec.instructions.wmma import SIDE
from refcomp.spec.node import find
from refcomp.support.errors import InvalidProgram, TargetError
from refcomp.support.locks import lazy_import

_QUEUES = {"copy": "cp.async.{}_group", "store": "cp.async.bulk.{}_group", "wgmma": "wgmma.{}_group.sync.aligned"}
_FENCES = {"proxy": "fence.proxy.async.shared::cta", "wgmma": "wgmma.fence.sync.aligned"}
_FIRST_BARRIER = {128: 1, 256: 9, 384: 13, 512: 15}
"""A block has 16 numbered barriers. Each size of run has its own, so that runs which overlap never share one."""


class TensorMap(NamedTuple):
    """What TMA must know of a global buffer, as a stack of matrices, to move a `box` of it."""

    buffer: Buffer
    box: tuple[int, ...]


def _asm(text: str) -> str:
    return f'asm volatile("{text};" ::: "memory");'


def wmma_tiles(buffer: Buffer) -> Buffer:
    """A buffer with one element for each fragment of a wmma buffer."""
    shape = (*buffer.shape[:-2], *((side + SIDE - 1) // SIDE for side in buffer.shape[-2:]))
    return Buffer(buffer.name, shape, buffer.dtype)


def _converted(launch: ir.Stmt) -> set[str]:
    """The buffers whose elements may reach a conversion to 16 bits as they are, once constants are folded."""
    stores = ir.statements_of(launch, ir.Store)
    filled = {x.buffer for x in stores} - {x.buffer for x in stores if ir.loaded(x.value) - {x.buffer}}
    filled -= {tile.buffer for call in ir.statements_of(launch, ir.Call) for tile in call.tiles}

    def passed(value: Expr) -> set[str]:
        if not isinstance(value, Op):
            return {value.buffer.name} if isinstance(value, Load) else set()
        unknown = [arg for arg in value.args if ir.loaded(arg) - filled]
        computed = value.name in ("add", "sub", "mul", "fma") and len(unknown) > 1
        return set() if computed else set().union(*map(passed, value.args))

    found = set().union(*(passed(x) for x in find(launch, Op) if x.name == "cast" and x.dtype in HALVES))
    while more := set().union(*(passed(x.value) for x in stores if x.buffer.name in found)) - found:
        found |= more
    return found


class Calls:
    """Prints those of one launch, given its `threadIdx` loops. It gathers the tensor maps that they use."""

    def __init__(self, scalars: Scalars, target: Gpu, launch: ir.Stmt, loops: Sequence[ir.For]) -> None:
        self.c, self.target, self.threads = scalars, target, prod(_count(loop.extent) for loop in loops)
        steps = (x.var * prod(_count(y.extent) for y in loops if y.thread < x.thread) for x in loops)
        self.thread = thread = sum(steps, start=ZERO)
        """A thread's place in its block."""
        self.maps: dict[TensorMap, str] = {}
        lanes = [x.extent for x in loops if x.thread == "threadIdx.x"]
        self.whole_warpgroups = lanes == [Const(128)] and any(x.scope == "wgmma" for x in ir.allocated(launch))
        self.converted = _converted(launch) if self.whole_warpgroups else set()
        self.arrivals: list[str] = []
        """The mbarriers of the arrivals around the statement at hand."""
        # A thread reaches only its own registers, so each plain access to a fragment must be proved to stay in those.
        for x in accesses(launch) if any(buffer.scope in HOLDERS for buffer in ir.written(launch)) else ():
            if x.buffer.scope in HOLDERS and not isinstance(x.stmt, ir.Call):
                with lazy_import():  # which a warm build of other kernels then need not import
                    from refcomp.analysis import prove
                own = x.simplifier.simplify(op("eq", holder(x.buffer, x.indices), thread % HOLDERS[x.buffer.scope]))
                if not prove(own, x.loops, x.static_conditions):
                    raise TargetError(f"{x.buffer[x.indices]} may be in the registers of a thread other than its user")

    def mbarrier(self, tile: ir.Tile) -> str:
        """An mbarrier's address."""
        self._require("sm_90", "mbarriers")
        return f"shared_address(&{self.c.element(tile.buffer, tile.indices)})"

    def _require(self, feature: str, what: str) -> None:
        if feature and feature not in self.target.features:
            raise TargetError(f"{self.target.arch} lacks {what}")

    def synchronisation(self, stmt: ir.Stmt, fragments: Sequence[Buffer]) -> list[str]:
        """A statement that orders others. The compiler must not move uses of wgmma's `fragments` across it."""
        pins = [f"pin<{footprint(own) // 4}>({self.c.name(own)});" for own in fragments]
        match stmt:
            case ir.Barrier(0):
                return ["__syncthreads();"]
            case ir.Barrier(size) if size == ir.WARP:
                return ["__syncwarp();"]
            case ir.Barrier(size):
                if (last := _FIRST_BARRIER[size] + self.threads // size - 1) > 15:
                    raise TargetError(f"a block of {self.threads} threads has no barrier number {last} for {size}")
                number = self.c.index(self.c.rules.simplify(self.thread // size + _FIRST_BARRIER[size]))[0]
                return [f'asm volatile("bar.sync %0, {size};" :: "r"({number}) : "memory");']
            case ir.Commit("copy") | ir.Wait(_, "copy") if "sm_80" not in self.target.features:
                return []  # with no cp.async, every copy is done by now
            case ir.Commit(queue) | ir.Wait(_, queue):
                self._require("sm_90a" * (queue != "copy"), f"the {queue} queue")
                if isinstance(stmt, ir.Commit):
                    return [_asm(_QUEUES[queue].format("commit"))]
                done = queue == "wgmma" and not stmt.pending  # only then may the sums be read
                sums = [own for own in fragments if own.dtype.bytes == 4 and own.name in self.converted]
                pins += [f"settle<{footprint(own) // 4}>({self.c.name(own)});" for own in sums]
                wait = f"{_QUEUES[queue].format('wait')}{'.read' * (queue == 'store')} {stmt.pending}"
                return [_asm(wait), *pins * done]
            case ir.Fence(kind):
                self._require("sm_90a", f"the {kind} fence")
                return [*pins * (kind == "wgmma"), _asm(_FENCES[kind])]
            case ir.InitBarrier(barrier, count):
                return [f"mbarrier_init({self.mbarrier(barrier)}, {count});"]
            case ir.Await(barrier, parity):
                return [f"mbarrier_wait({self.mbarrier(barrier)}, {self.c.index(parity)[0]} & 1);"]
        assert isinstance(stmt, ir.Arrive)
        copies = any(x.instruction.queue == "copy" for x in ir.statements_of(stmt, ir.Call))
        return [f"mbarrier_arrive<{str(copies).lower()}>({self.mbarrier(stmt.barrier)});"]

    def call(self, call: ir.Call, test: Expr | None = None) -> str:
        """An instruction's template, filled in. With a `test`, it is a cp.async that writes zeros if that fails."""
        record, c = call.instruction, self.c
        template = dict(record.emit).get("cuda" if test is None else OR_ZEROS)
        self._require(record.feature if template is not None else "code", f"the instruction {record.name}")
        assert template is not None
        if self.threads % ir.GROUP_THREADS[record.issuer] and (record.issuer == "warp" or self.threads < 128):
            raise TargetError(f"{record.name} needs a whole {record.issuer}, but the block has {self.threads} threads")
        if record.queue == "mbarrier" and not self.arrivals:
            raise TargetError(f"{record.name} needs a producer to issue it: pipeline its loop with producer=True")
        fields = {"mbarrier": self.arrivals[-1]} if self.arrivals else {}
        fields |= {} if test is None else {"test": c.text(test)}
        for param, tile, needs in zip(record.body.params, call.tiles, record.needs, strict=True):
            name, stored = param.name, strides(in_panels(tile.buffer))
            anywhere = f"{name}_at" in template
            self._check(tile, param, needs, record.name, anywhere)
            self._check_reach(tile, needs, record, param in record.body.outputs)
            fields[name] = self._operand(tile, param, needs)
            fields[f"{name}_stride"] = c.index(stored[-2] if len(stored) > 1 else ONE)[0]
            if tile.buffer.layout.panel:
                fields[f"{name}_panel"] = c.index(c.rules.simplify(stored[-3] * tile.buffer.dtype.bytes))[0]
            if anywhere:  # `$A_at(i, j)` is the address of any element of the tile, whatever its layout
                steps = [Var(f"{name}_{axis}") for axis in range(len(param.shape))]
                head = ", ".join(c.declare(x, (0, _count(n) - 1)) for x, n in zip(steps, param.shape, strict=True))
                moved = [at + x for at, x in zip(tile.indices[::-1], steps[::-1], strict=False)][::-1]
                element = c.element(tile.buffer, (*tile.indices[: -len(steps)], *moved))
                fields[f"{name}_at"] = f"[&]({head}) {{ return &{element}; }}"
        try:
            return f"{{ {Template(template).substitute(fields)} }}"
        except (KeyError, ValueError) as error:
            raise InvalidProgram(f"the cuda template of {record.name} has a bad placeholder: {error}") from None

    def _check(self, tile: ir.Tile, param: Buffer, needs: ir.Needs, instruction: str, anywhere: bool) -> None:
        buffer, layout = tile.buffer, tile.buffer.layout
        if buffer.scope not in needs.scopes:
            raise TargetError(f"{instruction} needs {buffer.name} in {' or '.join(needs.scopes)}, not {buffer.scope}")
        if buffer.scope in ("mma", "wgmma") and (buffer.shape[-1] == Const(4)) != (param.shape[-1] == Const(4)):
            raise TargetError(f"{instruction} needs {buffer.name} to have exactly {param.shape[-1]} columns")
        one_piece = len(param.shape) == 1 and footprint(param) <= min(needs.align, WIDEST)
        widths = SWIZZLES if anywhere or one_piece else SWIZZLES[:1] * needs.swizzled
        follows = any(layout == Layout.swizzled(buffer.dtype, width) for width in widths)
        if (layout.swizzle or layout.panel) and not follows:
            raise TargetError(f"{instruction} needs an unswizzled tile of {buffer.name}")
        for what, value, multiple in alignments(tile, param, needs):
            if self.c.rules.alignment(self.c.rules.linear(value)) % multiple:
                found = f"its tile of {buffer.name} {what} {self.c.rules.simplify(value)}"
                raise TargetError(f"{instruction} needs a multiple of {multiple}, provably, where {found}")

    def _check_reach(self, tile: ir.Tile, needs: ir.Needs, record: ir.Instruction, stored: bool) -> None:
        """TMA takes its coordinates, and wmma its stride, in 32 bits."""
        buffer, interval = tile.buffer, self.c.rules.interval
        if needs.clipped:
            if max(interval(n)[1] for n in (*buffer.shape[-2:], prod(buffer.shape[:-2], start=ONE))) > I32.highest:
                raise TargetError(f"the copy engine counts to 2^31, but {buffer.name} may be larger")
            if stored and min(interval(self.c.rules.simplify(at))[0] for at in tile.indices[-2:]) < 0:
                raise TargetError(f"{record.name} cannot start before the first row or column of {buffer.name}")
        elif record.name.startswith("wmma_") and buffer.scope == "global" and interval(strides(buffer)[-2])[1] >> 32:
            raise TargetError(f"{record.name} counts to 2^32, but the rows of {buffer.name} may be longer")

    def _operand(self, tile: ir.Tile, param: Buffer, needs: ir.Needs) -> str:
        buffer, c = tile.buffer, self.c
        if buffer.scope.startswith("wmma."):
            which = address(wmma_tiles(buffer), (*tile.indices[:-2], *(place // SIDE for place in tile.indices[-2:])))
            return f"{c.name(buffer)}[{c.index(c.rules.simplify(which))[0]}]"
        if not needs.clipped:
            return f"(&{c.element(buffer, tile.indices)})"
        name = self.maps.setdefault(TensorMap(buffer, tuple(map(_count, param.shape))), f"map{len(self.maps)}")
        matrix = address(Buffer("", buffer.shape[:-2], buffer.dtype), tile.indices[:-2]) if buffer.shape[2:] else ZERO
        # A corner that int32 cannot hold is outside the buffer, and so is the nearest aligned one that it can.
        corners = zip((*tile.indices[:-3:-1], matrix), (needs.align // buffer.dtype.bytes, 1, 1), strict=True)
        places = [c.rules.simplify(op("max", op("min", at, 2**31 - unit), I32.lowest)) for at, unit in corners]
        return ", ".join([f'"l"(&{name})', *(f'"r"((int32){c.index(place)[0]})' for place in places)])


def _count(extent: Expr) -> int:
    assert isinstance(extent, Const)
    return int(extent.value)
