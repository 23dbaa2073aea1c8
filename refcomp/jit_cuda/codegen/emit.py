"""A lowered func as CUDA C: one kernel for each top-level statement."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from refcomp.jit_cuda.codegen.calls import Calls, TensorMap, thread_number, wmma_tiles
from refcomp.jit_cuda.codegen.scalars import Scalars
from refcomp.jit_cuda.codegen.vectors import run_length
from refcomp.jit_cuda.target import ARGUMENT_ALIGNMENT, MAX_EXTENTS, MAX_THREADS, Gpu
from refcomp.spec.access import accesses
from refcomp.spec.addresses import extent_at, footprint
from refcomp.spec.affine import interval
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import ONE, Buffer, Const, Expr, Load, Op, Var
from refcomp.spec.fragments import HOLDERS, registers
from refcomp.spec.ir import (
    BLOCK_AXES,
    SYNCHRONISING,
    THREAD_AXES,
    WARP,
    Alloc,
    Arrive,
    Assert,
    Barrier,
    Body,
    Call,
    For,
    Func,
    If,
    Let,
    LoopKind,
    Stmt,
    Store,
    While,
    inner,
    statements_of,
    written,
)
from refcomp.spec.validity import launch_form
from refcomp.support.errors import InvalidProgram, TargetError

SHARED_ALIGNMENT, SWIZZLE_ALIGNMENT = 128, 1024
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
        """The blocks to launch. Where a loop is longer than its axis allows, each block takes several turns."""
        counts = (max(extent_at(extent, sizes), 0) for extent in self.blocks)
        return tuple(min(count, MAX_EXTENTS[axis]) for count, axis in zip(counts, BLOCK_AXES, strict=True))


@dataclass(frozen=True)
class Module:
    """A func's kernels, in order. `source` follows the prelude. A failed assert writes its place, from 1, as status."""

    source: str
    kernels: tuple[Kernel, ...]
    asserts: tuple[Assert, ...]


def emit(func: Func, target: Gpu) -> Module:
    """Print a lowered func. Raises TargetError for what the target lacks."""
    printer = _Printer(func, target)
    kernels = tuple(printer.kernel(stmt, f"kernel_{place}") for place, stmt in enumerate(func.body))
    source = "\n".join([*printer.scalars.functions.values(), *printer.lines, ""])
    return Module(source, kernels, tuple(printer.asserts))


def shared_footprint(buffer: Buffer) -> int:
    """The shared memory that a buffer takes."""
    unit = SWIZZLE_ALIGNMENT if buffer.layout.panel else SHARED_ALIGNMENT
    return -(-footprint(buffer) // unit) * unit


def check_limits(launch: Stmt, target: Gpu) -> None:
    """Raise a TargetError if a launch's blocks have more threads or shared memory than the card allows."""
    loops, shared, _ = _header(launch)
    threads = 1
    for axis in (axis for axis in THREAD_AXES if axis in loops):
        if not isinstance(extent := loops[axis].extent, Const):
            raise TargetError(f"in a lowered func, a loop bound to {axis} needs a constant extent, not {extent}")
        if extent.value > MAX_EXTENTS[axis]:
            raise TargetError(f"{axis} runs to {extent}, but a GPU allows {MAX_EXTENTS[axis]}; split the loop")
        threads *= extent.value
    if threads > MAX_THREADS:
        raise TargetError(f"a block has {threads} threads, but a GPU allows {MAX_THREADS}; bind shorter loops")
    if (size := sum(map(shared_footprint, shared))) > target.shared_bytes:
        raise TargetError(f"a block needs {size} bytes of shared memory, but {target.arch} has {target.shared_bytes}")


def _roles(body: Body, loops: Mapping[str, For]) -> If | None:
    """The branch that ends a launch of three warpgroups, if it parts two consumers from a producer."""
    shape = [loops[axis].extent if axis in loops else ONE for axis in THREAD_AXES]
    if shape != [Const(128), Const(3), ONE] or not body or not isinstance(last := body[-1], If):
        return None
    kinds = {stmt.instruction.queue for stmt in statements_of(last.orelse, Call)}
    produces = "mbarrier" in kinds and not kinds & {"copy", "wgmma"}  # a gather needs its registers for addresses
    return last if produces and last.condition == (loops["threadIdx.y"].var < 2) else None


def _header(stmt: Stmt) -> tuple[dict[str, For], list[Buffer], Body]:
    """A launch's bound loops by axis, its shared buffers, and the code of one thread."""
    opening = launch_form(stmt)
    loops = {each.thread: each for each in opening if isinstance(each, For)}
    shared = [each.buffer for each in opening if isinstance(each, Alloc)]
    return loops, shared, inner(opening[-1]) if opening else (stmt,)


def _plain_loads(expr: Expr) -> list[Load]:
    """The loads that evaluating `expr` always makes, but not those within indices."""
    if isinstance(expr, Op):
        return [load for arg in expr.args[: 1 if expr.name == "if_then_else" else None] for load in _plain_loads(arg)]
    return [expr] if isinstance(expr, Load) else []


class _Printer:
    def __init__(self, func: Func, target: Gpu) -> None:
        self.func, self.target = func, target
        self.scalars = Scalars()
        self.lines: list[str] = []
        self.asserts: list[Assert] = []
        self.depth = 0
        self.threads = 1
        self.roles: If | None = None
        self.fragments: list[Buffer] = []

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def kernel(self, stmt: Stmt, name: str) -> Kernel:
        loops, shared, body = _header(stmt)
        extents = {axis: loops[axis].extent if axis in loops else ONE for axis in MAX_EXTENTS}
        threads = tuple(interval(extents[axis], {})[1] for axis in THREAD_AXES)
        self.threads, shared_bytes = prod(threads), sum(map(shared_footprint, shared))
        check_limits(stmt, self.target)
        used, stored, c = {access.buffer for access in accesses(stmt)}, written(stmt), self.scalars
        thread = thread_number([loop for axis, loop in loops.items() if axis in THREAD_AXES])
        self.calls, head = Calls(c, self.target, stmt, thread, self.threads), len(self.lines)
        self.roles = _roles(body, loops)
        with self.braces():
            for place, var in enumerate(self.func.sizes):
                self.line(f"const {c.declare(var, interval(var, {}))} = size{place};")
            if shared:
                self.line(f"extern __shared__ __align__({SWIZZLE_ALIGNMENT}) uint8 shared[];")
            shared.sort(key=lambda buffer: not buffer.layout.panel)
            for place, buffer in enumerate(shared):
                offset = sum(map(shared_footprint, shared[:place]))
                self.line(f"{buffer.dtype}* const {c.name(buffer)} = ({buffer.dtype}*)(shared + {offset});")
            self.bound(list(loops.values()), body if self.threads > 0 else (), bool(shared))
        every = (*self.func.params, *self.func.scratch)
        buffers = {at: buffer for at, buffer in enumerate(every) if buffer in used}
        params = [f"const __grid_constant__ TensorMap {label}" for label in self.calls.maps.values()]
        params += [
            f"{buffer.dtype}* {c.name(buffer)}"
            if buffer in stored
            else f"const {buffer.dtype}* __restrict__ {c.name(buffer)}"
            for buffer in buffers.values()
        ]
        params += [*(f"int64 size{place}" for place in range(len(self.func.sizes))), "int* status"]
        bounds = f"{max(self.threads, WARP)}"  # told of one thread, ptxas 13.0 loses packed halves
        bounds += ", 1" * bool(self.roles)
        self.lines[head] = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}({", ".join(params)}) {{'
        self.lines[head + 1 : head + 1] = [f"  if (threadIdx.x == 32) prefetch({x});" for x in self.calls.maps.values()]
        blocks, shape = tuple(extents[axis] for axis in BLOCK_AXES), tuple(max(n, 1) for n in threads)
        maps = tuple((every.index(each.buffer), each) for each in self.calls.maps)
        return Kernel(name, blocks, shape, shared_bytes, maps, tuple(buffers), self.func.sizes)

    def bound(self, loops: list[For], body: Body, shares: bool) -> None:
        if not loops:
            return self.body(body)
        loop, c = loops[0], self.scalars
        most = c.rules.interval(loop.extent)[1]
        declared = c.declare(loop.var, (0, max(most - 1, 0)))
        if most <= MAX_EXTENTS[loop.thread]:
            # A value from a shuffle is known to be alike in a warp, which keeps wgmma's addresses in uniform registers.
            alike = loop.thread == "threadIdx.y" and self.calls.whole_warpgroups
            self.line(f"const {declared} = {f'__shfl_sync(~0u, {loop.thread}, 0)' if alike else loop.thread};")
            return self.bound(loops[1:], body, shares)
        turn, step = f"turn_{loop.thread[-1]}", f"gridDim.{loop.thread[-1]}"
        with self.braces(f"for (int64 {turn} = {loop.thread}; {turn} < {c.text(loop.extent)}; {turn} += {step})"):
            self.line(f"const {declared} = {turn};")
            if statements_of(body, Arrive):
                raise TargetError(f"a launch with mbarriers can have {MAX_EXTENTS[loop.thread]} of {loop.thread}")
            self.bound(loops[1:], (*body, Barrier()) if shares else body, shares)

    def body(self, body: Body) -> None:
        for stmt in body:
            self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        c = self.scalars
        match stmt:
            case Store(buffer, indices, value):
                self.line(f"{c.element(buffer, indices)} = {c.text(value)};")
            case For(kind=LoopKind.VECTOR, extent=Const(count)) if 1 < count <= 64 and all(
                isinstance(store, Store) for store in stmt.body
            ):
                for store in stmt.body:
                    self.vector(stmt, store, count)  # type: ignore[arg-type]
            case For() if stmt.kind is not LoopKind.BOUND:
                with self.loop(stmt):
                    self.body(stmt.body)
            case If(condition, yes, no):
                with self.braces(f"if ({c.text(condition)})"):
                    self.registers(stmt, "inc", 232)
                    self.body(yes)
                if no:
                    with self.braces("else"):
                        self.registers(stmt, "dec", 40)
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
            case _ if isinstance(stmt, SYNCHRONISING):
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

    def registers(self, branch: If, change: str, count: int) -> None:
        """The consumers take the registers that the producer does not need."""
        if branch is self.roles:
            self.line(f'asm volatile("setmaxnreg.{change}.sync.aligned.u32 {count};");')

    @contextmanager
    def loop(self, loop: For) -> Iterator[None]:
        c = self.scalars
        most, extent, var = c.rules.interval(loop.extent)[1], c.index(loop.extent)[0], c.name(loop.var)
        if loop.kind in (LoopKind.UNROLLED, LoopKind.VECTOR) and isinstance(loop.extent, Const) and most <= _MAX_UNROLL:
            self.line("#pragma unroll")
        declared = c.declare(loop.var, (0, max(most - 1, 0)))
        with self.braces(f"for ({declared} = 0; {var} < {extent}; ++{var})"):
            yield

    def vector(self, loop: For, store: Store, count: int) -> None:
        """One store of a vector loop. Whatever is contiguous and aligned in memory moves in wide pieces."""
        c = self.scalars
        lane = c.name(loop.var)
        c.declare(loop.var, (0, count - 1))

        def staged(element: Load, name: str, direction: str) -> tuple[str, str] | None:
            width = run_length(element.buffer, element.indices, loop.var, count, c.rules)
            if width == 1 or element.buffer.scope not in ("global", "shared"):
                return None
            pack = f"Pack<{element.dtype}, {width}>"
            self.line(f"{pack} {name}[{count // width}];")
            move = direction.format(
                f"{name}[{lane} / {width}]", f"*({pack}*)&{c.element(element.buffer, element.indices)}"
            )
            return (
                f"{name}[{lane} / {width}].at[{lane} % {width}]",
                f"for (int {lane} = 0; {lane} < {count}; {lane} += {width}) {move};",
            )

        with self.braces():
            for place, load in enumerate(dict.fromkeys(_plain_loads(store.value))):
                if found := staged(load, f"in{place}", "{0} = {1}"):
                    c.preloaded[load] = found[0]
                    self.line(f'_Pragma("unroll") {found[1]}')
            result = staged(store.buffer[store.indices], "out", "{1} = {0}")
            with self.loop(loop):
                self.line(f"{result[0] if result else c.element(store.buffer, store.indices)} = {c.text(store.value)};")
            if result:
                self.line(f'_Pragma("unroll") {result[1]}')
        c.preloaded.clear()

    def allocate(self, buffer: Buffer, within: Body) -> None:
        if buffer.scope in HOLDERS:
            calls = [x for x in statements_of(within, Call) if x.instruction.queue == "wgmma"]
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
