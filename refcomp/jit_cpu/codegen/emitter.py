"""Prints a lowered func as an LLVM function, loop for loop. No name from the program appears in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from refcomp.jit_cpu.annotations import PREFETCH, UNROLL_BY, UNROLL_COUNTS
from refcomp.jit_cpu.codegen import templates
from refcomp.jit_cpu.codegen.builder import Builder, Module, Value, integers, literal
from refcomp.jit_cpu.codegen.frame import Frame, messages
from refcomp.jit_cpu.codegen.values import ZEROS, Scope, Values
from refcomp.jit_cpu.codegen.workspace import workspace
from refcomp.jit_cpu.target import CACHE_LINE, CpuTarget
from refcomp.spec import ir
from refcomp.spec.addresses import footprint, shape_at, strides
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Load, Var, substitute, variables
from refcomp.spec.node import find, walk
from refcomp.support.errors import CompilerBug

_NO_HOISTING = 0
"""The number of the loop metadata that turns LICM off. Those numbered in `UNROLL_COUNTS` unroll that often."""
_LONGEST_PREFETCH = 1 << 12
_NO_ALIASING = "memory(inaccessiblemem: readwrite)"  # or LLVM keeps storing a loop's accumulators


def define_kernel(module: Module, func: ir.Func, target: CpuTarget, threaded: bool, arguments: Iterable[int]) -> str:
    """Add a lowered func to a module, once, and return its name. `arguments` are the positions of the caller's buffers.

    It takes the frame, the addresses of the func's parameters, scratch buffers and `workspace`, and last its sizes.
    """
    offsets = workspace(func, target).offsets
    buffers = [*func.params, *func.scratch, *offsets]
    # The arena and the constants are aligned, which lets a 32-bit core load two words at once (LDRD).
    aligned = frozenset(range(len(buffers))).difference(arguments) if target.bare_metal else frozenset()
    if (func, aligned) not in module.helpers:
        kernel = _Function(module, target, buffers, func.sizes, messages(func), threaded)
        for at in aligned:
            kernel.params[at + 1] = kernel.params[at + 1].replace("noalias", "noalias align 8")
        kernel.run(func.body)
        module.helpers[func, aligned] = module.define("kernel", kernel.params, kernel.code, inline=False)
    return module.helpers[func, aligned]


def module_text(module: Module, target: CpuTarget, entry: str) -> str:
    """A whole module: its functions, the definition `entry`, and the declarations and metadata that kernels use."""
    return (
        f'target triple = "{target.triple}"\n\n{ZEROS} = private constant i64 0\n'
        f"declare void @refcomp_parallel(ptr, ptr, ptr, i64, i64)\n\n{module}\n{entry}\n"
        f'attributes #0 = {{ nounwind "no-builtins" "tune-cpu"="{target.cpu}" }}\n'
        f'!{_NO_HOISTING} = distinct !{{!{_NO_HOISTING}, !{{!"llvm.licm.disable"}}}}\n'
    ) + "".join(f'!{n} = distinct !{{!{n}, !{{!"llvm.loop.unroll.count", i32 {n}}}}}\n' for n in UNROLL_COUNTS)


class _Function(Values):
    """A function of the frame, some buffers and some scalars. Its parallel loops use the pool if it is `threaded`."""

    def __init__(
        self,
        module: Module,
        target: CpuTarget,
        buffers: Sequence[Buffer],
        scalars: Sequence[Var],
        messages: list[str],
        threaded: bool,
    ) -> None:
        pointers = {buffer: f"%b{at}" for at, buffer in enumerate(buffers)}
        values = {var: Value(f"%s{at}", var.dtype) for at, var in enumerate(scalars)}
        super().__init__(module, target, Scope(values, pointers=pointers))
        self.params = ["ptr %frame", *(f"ptr noalias {name}" for name in pointers.values()), *map(str, values.values())]
        self.messages, self.threaded = messages, threaded
        self._allocas: dict[tuple[int, int], str] = {}
        self._cursors: dict[Buffer, tuple[str, str]] = {}
        self._around: list[ir.Body] = []

    def run(self, body: ir.Body) -> None:
        self._around.append(body)
        for stmt in body:
            self._statement(stmt)
        self._around.pop()

    def _statement(self, stmt: ir.Stmt) -> None:
        code, scope = self.code, self.scope
        match stmt:
            case ir.Store(_, _, Load() as source) if scope.lanes > 1 and not self.target.has_vectors:
                # LLVM would take a vector apart into its bytes
                to, given = (self.place(each.buffer, each.indices).pointer for each in (stmt, source))
                size = scope.lanes * source.dtype.bytes
                code.do(f"call void @llvm.memcpy.inline(ptr {to}, ptr {given}, i32 {size}, i1 false)")
            case ir.Store(buffer, indices, expr):
                self.store(buffer, indices, self.value(expr))
            case ir.For():
                self._loop(stmt)
            case ir.If(condition, body, orelse):
                self._if(self.value(condition), body, orelse)
            case ir.Let(var, expr, body):
                value = self.value(expr)
                if value.lanes > 1 and var.dtype is INDEX and not find(expr, Load):
                    scope = replace(scope, lets={**scope.lets, var: substitute(expr, scope.lets)})
                with self.within(scope.binding(var, value)):
                    self.run(body)
            case ir.Alloc():
                self._alloc(stmt)
            case ir.While(condition, body):
                stem = code.fresh("while")
                code.do(f"br label %{stem}")
                code.label(stem)
                code.do(f"br {self.value(condition)}, label %{stem}.body, label %{stem}.end")
                with code.region(f"{stem}.body"):
                    self.run(body)
                    code.do(f"br label %{stem}")
                code.label(f"{stem}.end")
            case ir.Assert(condition, message):  # the first failure stays in the frame's status, whichever thread's
                failed = code.any(self.apply("and", self.apply("not", self.value(condition)), scope.mask or True))
                record = f"cmpxchg ptr %frame, i32 0, i32 {self.messages.index(message) + 1} monotonic monotonic"
                code.branch(failed, lambda: code.do(f"{code.fresh()} = {record}"))
            case ir.Call():
                self._call(stmt)
            case ir.Barrier() | ir.Commit() | ir.Wait() | ir.Fence():
                pass  # one thread runs each iteration, and its instructions complete at once
            case _:
                raise CompilerBug(f"a {type(stmt).__name__} was left in a func that was lowered for a CPU")

    def _if(self, condition: Value, body: ir.Body, orelse: ir.Body) -> None:
        """A branch; or if the lanes may disagree, both sides under masks (if-conversion)."""
        if condition.lanes == 1:
            self.code.branch(condition, lambda: self.run(body), lambda: self.run(orelse))
            return
        for side, holds in ((body, condition), (orelse, self.apply("not", condition) if orelse else condition)):
            with self.within(self.masked(holds)):
                if self.scope.mask and self._is_worth_skipping(side):
                    self._if(self.code.any(self.scope.mask), side, ())
                else:
                    self.run(side)

    def _is_worth_skipping(self, body: ir.Body) -> bool:
        """Whether it costs more than a branch to run under a mask with no lane on."""
        stored = {store.buffer for store in ir.statements_of(body, ir.Store)} - self.scope.stack.keys()
        return bool(ir.statements_of(body, ir.For) or (stored and not self.target.has_masks))

    def _alloc(self, alloc: ir.Alloc) -> None:
        scope, buffer = self.scope, alloc.buffer
        if scope.lanes > 1:
            scope = replace(scope, per_lane=scope.per_lane | {buffer})
        if buffer not in scope.pointers:  # or it is in the workspace, and the caller has passed its address
            count = footprint(buffer) // buffer.dtype.bytes * scope.lanes
            key = (id(alloc), count)  # the copies of an unrolled body take turns with one place
            if key not in self._allocas:
                align = max(self.target.vector_bytes, buffer.dtype.bytes)
                self._allocas[key] = self.code.alloca(count * buffer.dtype.bytes, align)
            pointers = {**scope.pointers, buffer: self._allocas[key]}
            scope = replace(scope, pointers=pointers, stack={**scope.stack, buffer: count})
        with self.within(scope):
            self.run(alloc.body)

    def _loop(self, loop: ir.For) -> None:
        if (most := self.interval(loop.extent)[1]) <= 0:
            return
        # A lane's variable never has a range of one value, or an address would be simplified and lose its stride.
        last = max(most, min(loop.lanes, 2)) - 1
        with self.within(replace(self.scope, ranges={**self.scope.ranges, loop.var: (0, last)})):
            if loop.lanes > 1:
                self._vector(loop)
            elif loop.kind is ir.LoopKind.PARALLEL and self.threaded and most > 1:
                self._parallel_loop(loop)
            elif loop.kind is ir.LoopKind.UNROLLED and isinstance(loop.extent, Const):
                streams = self._streams(loop)
                for number in range(loop.extent.value):
                    self._prefetch(streams, 1)
                    self._iteration(loop, literal(number))
            else:
                self._serial_loop(loop, self._streams(loop))

    def _iteration(self, loop: ir.For, value: Value) -> None:
        with self.within(self.scope.binding(loop.var, value)):
            self.run(loop.body)

    def _serial_loop(self, loop: ir.For, streams: list[tuple[str, int]]) -> None:
        crowded = not self.target.has_vectors and ir.statements_of(loop, ir.Call)  # hoisted loads would only be spilled
        copies = int(loop.annotation(UNROLL_BY) or 1)
        start, stop = self.in_words(ZERO, ZERO, loop.extent)
        with self.code.loop(start, stop, _NO_HOISTING if crowded else copies if copies > 1 else None) as at:
            if streams:  # the first copy fetches for all, and the test goes when LLVM unrolls
                first = self.apply("eq", self.apply("and", at, copies - 1), 0)
                self.code.branch(first, lambda: self._prefetch(streams, copies))
            self._iteration(loop, self.apply("cast", at, to=INDEX))

    def _vector(self, loop: ir.For) -> None:
        """The body once, for all lanes. Those past the loop's extent are masked off."""
        scope, extent = replace(self.scope, lane=loop.var, lanes=loop.lanes), self.value(loop.extent)

        def body(scope: Scope) -> None:
            with self.within(scope):
                self.run(loop.body)

        if (count := extent.known) is None:
            mask = self.apply("lt", integers(range(loop.lanes)), extent)
            self.code.branch(self.apply("gt", extent, 0), lambda: body(replace(scope, mask=mask)))
        elif count == loop.lanes:
            body(scope)
        elif count > 0:
            body(replace(scope, mask=integers((lane < count for lane in range(loop.lanes)), BOOL), live=count))

    def _streams(self, loop: ir.For) -> list[tuple[str, int]]:
        """For each buffer that a loop prefetches, its cursor and its step. A senseless annotation is ignored."""
        match loop.annotation(PREFETCH):
            case (*names, int(step), int(block)) if 0 < step <= _LONGEST_PREFETCH and 0 < block < 1 << 30:
                near = (
                    node
                    for node in walk((loop, *chain(*reversed(self._around))))
                    if isinstance(node, Load | ir.Store | ir.Tile)
                )
                uses = [use for use in near if use.buffer.name in names and use.buffer in self.scope.pointers]
                first = {use.buffer: use for use in reversed(uses) if not find(use.indices, Load)}
                return [(self._cursor(use, block), step) for use in first.values() if self.scope.lanes == 1]
        return []

    def _cursor(self, use: Load | ir.Store | ir.Tile, block: int) -> str:
        """The stack slot that holds a buffer's next address to prefetch.

        It keeps running through the next block while the loop is entered again and again within this one. A second
        slot holds where this block starts, to tell when the loop has moved on, and the cursor must start again.
        """
        code, inside = self.code, {var: ZERO for var in variables(use.indices) if var not in self.scope.values}
        if use.buffer not in self._cursors:
            self._cursors[use.buffer] = code.alloca(8), code.alloca(8)
            code.allocas += [f"  store i64 0, ptr {slot}" for slot in self._cursors[use.buffer]]
        (start, cursor), place = self._cursors[use.buffer], self.place(use.buffer, substitute(use.indices, inside))
        here = Value(code.pure(f"ptrtoint ptr {place.pointer} to i64"))
        distance = self.apply("sub", here, Value(code.word(0, table=start)))
        same_block = Value(code.pure(f"icmp ult {distance}, {block}"), BOOL)
        for slot, new in ((start, here), (cursor, self.apply("add", here, block))):
            code.do(f"store {self.apply('select', same_block, Value(code.word(0, table=slot)), new)}, ptr {slot}")
        return cursor

    def _prefetch(self, streams: list[tuple[str, int]], iterations: int) -> None:
        for cursor, step in streams:
            address = Value(self.code.word(0, table=cursor))
            for ahead in range(0, step * iterations, CACHE_LINE):
                line = self.code.offset(self.code.pure(f"inttoptr {address} to ptr"), literal(ahead))
                self.code.do(f"call void @llvm.prefetch(ptr {line}, i32 0, i32 2, i32 1) {_NO_ALIASING}")
            self.code.do(f"store {self.apply('add', address, step * iterations)}, ptr {cursor}")

    def _parallel_loop(self, loop: ir.For) -> None:
        """Outline the loop, and hand the pool a task that calls it with what a table on this function's stack holds."""
        code, scope, extent = self.code, self.scope, self.value(loop.extent)
        used = {node.buffer for node in walk(loop.body) if isinstance(node, Load | ir.Store | ir.Tile | ir.Alloc)}
        buffers, private = [buffer for buffer in scope.pointers if buffer in used], ir.allocated(loop)
        scalars = [var for var in scope.values if var.is_size or var in variables(loop.body)]
        body = _Function(self.module, self.target, buffers, scalars, self.messages, threaded=False)
        body.scope = replace(body.scope, ranges=scope.ranges)
        with body.code.loop(Value("%begin"), Value("%end")) as at:
            body._iteration(loop, at)
        name = self.module.define("iterations", [*body.params, "i64 %begin", "i64 %end"], body.code, inline=False)

        captured = [("ptr", "%frame"), *(("ptr", scope.pointers[buffer]) for buffer in buffers)]
        captured += [(scope.values[var].type, scope.values[var].text) for var in scalars]
        table, task, args = self._allocas.setdefault((id(loop), 0), code.alloca(8 * len(captured))), Builder(), []
        for place, ((kind, text), item) in enumerate(zip(captured, [None, *buffers, *scalars], strict=True)):
            code.do(f"store {kind} {text}, ptr {code.offset(table, literal(place), 'i64')}")
            arg = task.word(place, kind, "%table")
            if item in private:  # each thread has it in a workspace of its own
                stride = task.word(Frame.WORKSPACE_STRIDE, table=task.word(0, "ptr", "%table"))
                arg = task.offset(arg, Value(task.pure(f"mul i64 {stride}, %thread")))
            args.append(f"{kind} {arg}")
        task.do(f"call void {name}({', '.join(args)}, i64 %begin, i64 %end)")
        name = self.module.define("task", ["ptr %table", "i64 %begin", "i64 %end", "i64 %thread"], task, inline=False)
        pool, threads = code.word(Frame.POOL, "ptr"), code.word(Frame.THREADS)
        code.do(f"call void @refcomp_parallel(ptr {pool}, ptr {name}, ptr {table}, {extent}, i64 {threads})")

    def _call(self, call: ir.Call) -> None:
        """Read each tile into one vector, run the instruction's template on those, and write back its results."""
        function, outputs = templates.define(call.instruction, self.module, self.target)
        tiles = [self._rows(tile, param) for tile, param, _ in call.operands]
        operands = []
        for scope, rows in tiles:
            with self.within(scope):
                operands.append(self.code.join([self.code.splat(self.value(row), scope.lanes) for row in rows]))
        kinds = "{" + ", ".join(operands[at].type for at in outputs) + "}"
        results = self.code.pure(f"call {kinds} {function}({', '.join(map(str, operands))})")
        for position, at in enumerate(outputs):
            scope, rows = tiles[at]
            result = operands[at]._replace(text=self.code.pure(f"extractvalue {kinds} {results}, {position}"))
            with self.within(scope):
                for number, row in enumerate(rows):
                    picks = range(number * scope.lanes, (number + 1) * scope.lanes)
                    self.store(row.buffer, row.indices, self.code.shuffle(result, picks) if len(rows) > 1 else result)

    def _rows(self, tile: ir.Tile, param: Buffer) -> tuple[Scope, list[Load]]:
        """A tile's rows, as accesses within a vector that has a lane for each element of a row."""
        *outer, width = shape_at(param, {}) or (1,)
        if len(outer) == 1 and not tile.buffer.layout.swizzle and strides(tile.buffer)[-2:-1] == (Const(width),):
            outer, width = [], outer[0] * width  # its rows follow one another
        lane, rank, rows = Var("#lane"), len(tile.indices), []
        for row in np.ndindex(*outer):
            steps: list[Expr | int] = [*[0] * rank, *row, lane if width > 1 else 0]
            rows.append(tile.buffer[tuple(at + step for at, step in zip(tile.indices, steps[-rank:], strict=False))])
        return replace(self.scope, lane=lane, lanes=width), rows
