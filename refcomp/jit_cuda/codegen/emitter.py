"""A lowered func as CUDA C: one kernel for each launch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from refcomp.jit_cuda.codegen.calls import Calls, TensorMap, wmma_tiles
from refcomp.jit_cuda.codegen.registers import Handover, handover
from refcomp.jit_cuda.codegen.scalars import Scalars
from refcomp.jit_cuda.launch import SWIZZLE_ALIGNMENT, Launch, shared_footprint
from refcomp.jit_cuda.target import ARGUMENT_ALIGNMENT, MAX_EXTENTS, Gpu
from refcomp.spec import ir
from refcomp.spec.access import accesses
from refcomp.spec.addresses import extent_at, footprint
from refcomp.spec.affine import Simplifier, interval
from refcomp.spec.dtypes import F32, HALVES, INDEX
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Load, Op, Var, substitute, variables
from refcomp.spec.fragments import HOLDERS, registers
from refcomp.spec.instructions import cp_async
from refcomp.spec.ir import Alloc, Arrive, Assert, Barrier, Body, Call, For, Func, If, Let, LoopKind, Stmt, Store, While
from refcomp.spec.nests import counter_as_size
from refcomp.spec.validity import repeats_launches
from refcomp.support.errors import InvalidProgram, TargetError

_MAX_LOCAL_BYTES = 1 << 18
_MAX_UNROLL = 1024


@dataclass(frozen=True)
class Kernel:
    """One launch. It takes `maps`, `buffers`, `sizes` and a status word. Buffers go by their place in the func."""

    name: str
    blocks: tuple[Expr, ...]
    threads: tuple[int, ...]
    shared_bytes: int
    maps: tuple[tuple[int, TensorMap], ...]
    buffers: tuple[int, ...]
    sizes: tuple[Var, ...]

    def grid(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The blocks to launch. Where a loop is longer than its axis allows, blocks stride over it."""
        counts = (max(extent_at(extent, sizes), 0) for extent in self.blocks)
        return tuple(min(count, MAX_EXTENTS[axis]) for count, axis in zip(counts, ir.BLOCK_AXES, strict=True))


@dataclass(frozen=True)
class Repeat:
    """A loop that the host runs. Its `counter` is a size of the kernels within it."""

    counter: str
    extent: Expr
    body: tuple[Kernel | Repeat, ...]


def launch_order(
    body: Sequence[Kernel | Repeat], sizes: Mapping[str, int]
) -> Iterator[tuple[Kernel, Mapping[str, int]]]:
    """The launches of one call, each with its sizes."""
    for step in body:
        if isinstance(step, Kernel):
            yield step, sizes
        else:
            for count in range(extent_at(step.extent, sizes)):
                yield from launch_order(step.body, {**sizes, step.counter: count})


@dataclass(frozen=True)
class Module:
    """A func's kernels, and the `body` that launches them. A failed assert writes its place, from 1, as status."""

    source: str
    """It follows the prelude."""
    kernels: tuple[Kernel, ...]
    body: tuple[Kernel | Repeat, ...]
    asserts: tuple[Assert, ...]


def emit(func: Func, target: Gpu) -> Module:
    """Print a lowered func. Raises TargetError for what the target lacks."""
    printer, kernels = _Printer(func, target), list[Kernel]()

    def step(stmt: Stmt, sizes: tuple[Var, ...]) -> Kernel | Repeat:
        if repeats_launches(stmt):
            counter = counter_as_size(stmt)
            within = substitute(stmt.body, {stmt.var: counter})
            return Repeat(counter.name, stmt.extent, tuple(step(part, (*sizes, counter)) for part in within))
        kernels.append(printer.kernel(stmt, f"kernel_{len(kernels)}", sizes))
        return kernels[-1]

    body = tuple(step(stmt, func.sizes) for stmt in func.body)
    source = "\n".join([*printer.scalars.functions.values(), *printer.lines, ""])
    return Module(source, tuple(kernels), body, tuple(printer.asserts))


def _rounds_pair(loop: For, store: Store) -> bool:
    """Whether a cast in a loop of two fills one register of a fragment. ptxas would round each and then join them."""
    if store.buffer.scope not in ("mma", "wgmma") or store.buffer.shape[-1] == Const(4):
        return False
    rules = Simplifier({loop.var: (0, 1)})
    start = rules.linear(store.indices[-1] - loop.var)
    aligned = loop.var not in variables((*store.indices[:-1], start.expr())) and rules.alignment(start) % 2 == 0
    narrows = store.buffer.dtype in HALVES and isinstance(store.value, Op) and store.value.args[0].dtype is F32
    return loop.kind is LoopKind.VECTOR and narrows and aligned


class _Printer:
    def __init__(self, func: Func, target: Gpu) -> None:
        self.func, self.target = func, target
        self.scalars = Scalars()
        self.lines: list[str] = []
        self.asserts: list[Assert] = []
        self.depth = 0
        self.handover: Handover | None = None
        self.fragments: list[Buffer] = []
        """The registers in scope that a wgmma uses."""

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def kernel(self, stmt: Stmt, name: str, sizes: tuple[Var, ...]) -> Kernel:
        launch, c, head = Launch.of(stmt), self.scalars, len(self.lines)
        launch.check_limits(self.target)
        shape = tuple(interval(launch.extent(axis), {})[1] for axis in ir.THREAD_AXES)
        threads, loops = prod(shape), list(launch.loops.values())
        self.calls = Calls(c, self.target, stmt, [loop for loop in loops if loop.thread in ir.THREAD_AXES])
        self.handover, shared_bytes = handover(launch), 0
        with self.braces():
            self.line("if (await_earlier()) return;")
            for place, var in enumerate(sizes):
                self.line(f"const {c.declare(var, interval(var, {}))} = size{place};")
            if launch.shared:
                self.line(f"extern __shared__ __align__({SWIZZLE_ALIGNMENT}) uint8 shared[];")
            for buffer in sorted(launch.shared, key=lambda buffer: not buffer.layout.panel):  # the most aligned first
                self.line(f"{buffer.dtype}* const {c.name(buffer)} = ({buffer.dtype}*)(shared + {shared_bytes});")
                shared_bytes += shared_footprint(buffer)
            self.bound(loops, launch.body if threads > 0 else (), bool(launch.shared))

        # The signature is written last, since the body decides which tensor maps it takes.
        every, used = (*self.func.params, *self.func.scratch), {access.buffer for access in accesses(stmt)}
        buffers, stored = {at: buffer for at, buffer in enumerate(every) if buffer in used}, ir.written(stmt)
        params = [f"const __grid_constant__ TensorMap {label}" for label in self.calls.maps.values()]
        # NVVM 13.0 turns `c ? a[i] : b[j]` into one load from either address, and if `a` is restricted, takes that for
        # a load of what never changes, even where the kernel writes `b`.
        rereads = any(not x.writes and x.buffer in stored and x.buffer in every for x in accesses(stmt))
        for buffer in buffers.values():
            pointer = (
                f"{buffer.dtype}*" if buffer in stored else f"const {buffer.dtype}*{' __restrict__' * (not rereads)}"
            )
            params.append(f"{pointer} {c.name(buffer)}")
        params += [*(f"int64 size{place}" for place in range(len(sizes))), "int* status"]
        bounds = f"{max(threads, ir.WARP)}"  # told of one thread, ptxas 13.0 loses packed halves
        bounds += ", 1" * bool(self.handover)
        self.lines[head] = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}({", ".join(params)}) {{'
        self.lines[head + 1 : head + 1] = [f"  if (threadIdx.x == 32) prefetch({x});" for x in self.calls.maps.values()]
        blocks, shape = tuple(map(launch.extent, ir.BLOCK_AXES)), tuple(max(n, 1) for n in shape)
        maps = tuple((every.index(each.buffer), each) for each in self.calls.maps)
        return Kernel(name, blocks, shape, shared_bytes, maps, tuple(buffers), sizes)

    def bound(self, loops: list[For], body: Body, shares: bool) -> None:
        """Bind each loop's variable to its axis, or to a grid-stride loop if the axis is too short."""
        if not loops:
            return self.body(body)
        loop, c = loops[0], self.scalars
        most = c.rules.interval(loop.extent)[1]
        declared = c.declare(loop.var, (0, max(most - 1, 0)))
        if most <= MAX_EXTENTS[loop.thread]:
            # A shuffle's result is known to be warp-uniform, which keeps wgmma's addresses in uniform registers.
            uniform = loop.thread == "threadIdx.y" and self.calls.whole_warpgroups
            self.line(f"const {declared} = {f'__shfl_sync(~0u, {loop.thread}, 0)' if uniform else loop.thread};")
            return self.bound(loops[1:], body, shares)
        block, step = f"block_{loop.thread[-1]}", f"gridDim.{loop.thread[-1]}"
        with self.braces(f"for (int64 {block} = {loop.thread}; {block} < {c.text(loop.extent)}; {block} += {step})"):
            self.line(f"const {declared} = {block};")
            if ir.statements_of(body, Arrive):
                raise TargetError(f"a launch with mbarriers can have {MAX_EXTENTS[loop.thread]} of {loop.thread}")
            # The next iteration reuses the shared memory, which slower threads may still be reading.
            self.bound(loops[1:], (*body, Barrier()) if shares else body, shares)

    def body(self, body: Body) -> None:
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        c = self.scalars
        match stmt:
            case Store(buffer, indices, value):
                self.line(f"{c.element(buffer, indices)} = {c.text(value)};")
            case For(var, _, (Store(buffer, indices, Load() as source),)) if stmt.lanes > 1:
                to, given = (substitute(side, {var: ZERO}) for side in (buffer[indices], source))
                wide = f"*(Pack<{buffer.dtype}, {stmt.lanes}>*)&"
                self.line(f"{wide}{c.element(to.buffer, to.indices)} = {wide}{c.element(given.buffer, given.indices)};")
            case For(var, Const(2), (Store(buffer, indices, Op("cast", (value,))) as store,)) if _rounds_pair(
                stmt, store
            ):
                with self.braces():
                    self.line("float32 pair[2];")
                    with self.braces(f"for ({c.declare(var, (0, 1))} = 0; {c.name(var)} < 2; ++{c.name(var)})"):
                        self.line(f"pair[{c.name(var)}] = {c.text(value)};")
                    self.line(f"round_{buffer.dtype}x2(&{c.element(buffer, substitute(indices, {var: ZERO}))}, pair);")
            case For() if stmt.kind is not LoopKind.BOUND:
                self.loop(stmt)
            case If(condition, (Call() as copy,)) if cp_async.is_choice(stmt):
                self.line(self.calls.call(copy, condition))
            case If(condition, yes, no):
                with self.braces(f"if ({c.text(condition)})"):
                    self.registers(stmt, "inc")
                    self.body(yes)
                if no:
                    with self.braces("else"):
                        self.registers(stmt, "dec")
                        self.body(no)
            case While(condition, repeated):
                with self.braces(f"while ({c.text(condition)})"):
                    self.body(repeated)
            case Assert(condition):
                self.asserts.append(stmt)
                self.line(f"if (!{c.text(condition)}) atomicCAS(status, 0, {len(self.asserts)});")
            case Let(var, value, within):
                text, bounds = c.text(value), c.rules.interval(value) if var.dtype is INDEX else None
                with self.braces():
                    self.line(f"const {c.declare(var, bounds)} = {text};")
                    self.body(within)
            case Alloc(buffer, within) if buffer.scope not in ("shared", "global"):
                with self.braces():
                    outer = self.fragments
                    self.allocate(buffer, within)
                    self.body(within)
                    self.fragments = outer
            case Call():
                self.line(self.calls.call(stmt))
            case _ if isinstance(stmt, ir.SYNCHRONISING):
                if isinstance(stmt, Arrive):
                    self.calls.arrivals.append(self.calls.mbarrier(stmt.barrier))
                    self.body(stmt.body)
                    self.calls.arrivals.pop()
                for line in self.calls.synchronisation(stmt, self.fragments):
                    self.line(line)
            case _:
                raise InvalidProgram(
                    "a lowered launch is blockIdx loops, then shared allocations, then threadIdx loops, then one "
                    f"thread's code; this is out of place:\n    {str(stmt).splitlines()[0]}"
                )

    def registers(self, branch: If, change: str) -> None:
        if self.handover and branch is self.handover.branch:
            count = self.handover.consumer if change == "inc" else self.handover.producer
            self.line(f'asm volatile("setmaxnreg.{change}.sync.aligned.u32 {count};");')

    def loop(self, loop: For) -> None:
        c = self.scalars
        most, extent, var = c.rules.interval(loop.extent)[1], c.index(loop.extent)[0], c.name(loop.var)
        if loop.kind in (LoopKind.UNROLLED, LoopKind.VECTOR) and isinstance(loop.extent, Const) and most <= _MAX_UNROLL:
            self.line("#pragma unroll")
        declared = c.declare(loop.var, (0, max(most - 1, 0)))
        with self.braces(f"for ({declared} = 0; {var} < {extent}; ++{var})"):
            self.body(loop.body)

    def allocate(self, buffer: Buffer, within: Body) -> None:
        """Declare a thread's own array: a local buffer, its part of a fragment, or 8 words for each wmma tile."""
        if buffer.scope in HOLDERS:
            calls = [x for x in ir.statements_of(within, Call) if x.instruction.queue == "wgmma"]
            pinned = any(tile.buffer == buffer for call in calls for tile in call.tiles)
            buffer = registers(buffer, buffer.shape)[0]
            self.fragments = self.fragments + [buffer] * pinned
        name, count = self.scalars.name(buffer), footprint(buffer) // buffer.dtype.bytes
        if buffer.scope == "local":
            if footprint(buffer) > _MAX_LOCAL_BYTES:
                raise TargetError(f"{buffer.name} takes {footprint(buffer)} bytes a thread, past {_MAX_LOCAL_BYTES}")
            return self.line(f"alignas({ARGUMENT_ALIGNMENT}) {buffer.dtype} {name}[{max(count, 1)}];")
        users = [access.stmt for access in accesses(within) if access.buffer == buffer]
        if not all(isinstance(user, Call) for user in users):
            raise TargetError(f"{buffer.name} is a {buffer.scope} fragment, so every access to it must be tensorized")
        used = sorted({user.instruction.name for user in users if isinstance(user, Call)})
        if buffer.scope == "wmma.matrix_b" and len({"_trans" in name for name in used}) > 1:
            raise TargetError(f"{buffer.name} is used by {' and '.join(used)}; all or none must be `_trans`")
        self.line(f"uint32 {name}[{max(footprint(wmma_tiles(buffer)) // buffer.dtype.bytes, 1)}][8];")
