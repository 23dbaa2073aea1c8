"""Prints a lowered func as an LLVM function. No name from the program appears in it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from refcomp.jit_cpu.codegen import expansion, templates
from refcomp.jit_cpu.codegen.builder import Module, Value, integers, literal, type_of
from refcomp.jit_cpu.codegen.frame import Frame, messages
from refcomp.jit_cpu.codegen.values import ZEROS, Scope, Values
from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec import ir
from refcomp.spec.addresses import footprint, shape_at, strides
from refcomp.spec.affine import interval
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import ZERO, Buffer, Const, Expr, Load, Var, substitute, variables
from refcomp.spec.ir import Alloc, Assert, Body, Call, For, Func, If, Let, LoopKind, Stmt, Store, Tile, statements_of
from refcomp.spec.node import find, walk
from refcomp.support.errors import CompilerBug

PREFETCH = "prefetch"
"""An annotation `(*buffer names, step, block)`, for buffers that it or its neighbours use a block of so many bytes at a
time: each iteration also fetches the next `step` bytes of the following block into L2."""
UNROLL_BY = "unroll_by"
"""An annotation: how many iterations or vectors, of those in `UNROLL_COUNTS`, one pass of the machine's loop runs."""
UNROLL_COUNTS = (2, 4, 8)
_NO_ALIASING = "memory(inaccessiblemem: readwrite)"  # or LLVM keeps storing a loop's accumulators


def _copies(loop: For) -> int | None:
    """How many iterations LLVM should run in each pass of a loop, if it should unroll it."""
    asked = loop.annotation(UNROLL_BY)
    return int(asked) if asked in UNROLL_COUNTS and not find(loop.body, If) else None


class _Function(Values):
    """Writes statements into one function. Parallel loops use the thread pool only where `threaded` is set."""

    def __init__(self, module: Module, target: CpuTarget, scope: Scope, messages: list[str], threaded: bool) -> None:
        super().__init__(module, target, scope)
        self.messages, self.threaded = messages, threaded
        self._allocas: dict[tuple[int, int], str] = {}
        self._fetches: dict[Buffer, tuple[str, str]] = {}
        self._body: Body = ()

    def callee(self, buffers: Iterable[Buffer], scalars: Iterable[Var], threaded: bool) -> tuple[_Function, list[str]]:
        """A new function that takes the frame, some buffers and some scalars; and its parameters."""
        pointers = {buffer: f"%b{at}" for at, buffer in enumerate(buffers)}
        values = {var: Value(f"%s{at}", var.dtype) for at, var in enumerate(scalars)}
        params = ["ptr %frame", *(f"ptr noalias {name}" for name in pointers.values()), *map(str, values.values())]
        scope = Scope(values, self.scope.ranges, pointers=pointers)
        return _Function(self.module, self.target, scope, self.messages, threaded), params

    def run(self, body: Body) -> None:
        for stmt in body:
            self._body = body
            self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Store(_, _, Load() as source) if not self.target.has_vectors and self.scope.lanes > 1:
                # LLVM would take a vector apart into its bytes
                to, given = (self.place(each.buffer, each.indices).pointer for each in (stmt, source))
                size = self.scope.lanes * source.dtype.bytes
                self.code.do(f"call void @llvm.memcpy.inline(ptr {to}, ptr {given}, i32 {size}, i1 false)")
            case Store(buffer, indices, expr):
                self.store(buffer, indices, self.value(expr))
            case For():
                self._loop(stmt)
            case If(condition, body, orelse):
                self._if(self.value(condition), body, orelse)
            case Let(var, expr, body):
                value, lets = self.value(expr), dict(self.scope.lets)
                if value.lanes > 1 and var.dtype is INDEX and not find(expr, Load):
                    lets[var] = substitute(expr, lets)  # so that an address shows its stride
                with self.within(values={**self.scope.values, var: value}, lets=lets):
                    self.run(body)
            case Alloc():
                self._alloc(stmt)
            case ir.While(condition, body):
                stem = self.code.fresh("while")
                self.code.do(f"br label %{stem}")
                self.code.label(stem)
                self.code.do(f"br {self.value(condition)}, label %{stem}.body, label %{stem}.end")
                with self.code.region(f"{stem}.body"):
                    self.run(body)
                    self.code.do(f"br label %{stem}")
                self.code.label(f"{stem}.end")
            case Assert(condition, message):
                failed = self.apply("not", self.value(condition))
                failed = self.code.any(self.apply("and", failed, self.scope.mask or True))
                record = f"cmpxchg ptr %frame, i32 0, i32 {self.messages.index(message) + 1} monotonic monotonic"
                self.code.branch(failed, lambda: self.code.do(f"{self.code.fresh()} = {record}"))
            case Call():
                self._call(stmt)
            case ir.Barrier() | ir.Commit() | ir.Wait() | ir.Fence():
                pass  # one thread runs each iteration, and its instructions complete at once
            case _:
                raise CompilerBug(f"a {type(stmt).__name__} was left in a func that was lowered for a CPU")

    def _if(self, condition: Value, body: Body, orelse: Body) -> None:
        if condition.lanes == 1:
            self.code.branch(condition, lambda: self.run(body), lambda: self.run(orelse))
            return
        for side, holds in ((body, condition), (orelse, self.apply("not", condition) if orelse else condition)):
            with self.masked(holds):
                if self.scope.mask and statements_of(side, For):
                    self._if(self.code.any(self.scope.mask), side, ())
                else:
                    self.run(side)

    def _alloc(self, alloc: Alloc) -> None:
        scope, buffer = self.scope, alloc.buffer
        changes: dict[str, Any] = {"per_lane": scope.per_lane | {buffer}} if scope.lanes > 1 else {}
        if buffer not in scope.pointers:
            count = footprint(buffer) // buffer.dtype.bytes * scope.lanes
            key = (id(alloc), count)  # the copies of an unrolled body take turns with one place
            if key not in self._allocas:
                align = max(self.target.vector_bytes, buffer.dtype.bytes)
                self._allocas[key] = self.code.alloca(count * buffer.dtype.bytes, align)
            changes |= {
                "pointers": {**scope.pointers, buffer: self._allocas[key]},
                "stack": {**scope.stack, buffer: count},
            }
        with self.within(**changes):
            self.run(alloc.body)

    def _iteration(self, loop: For, value: Value, **changes: Any) -> None:
        with self.within(values={**self.scope.values, loop.var: value}, **changes):
            self.run(loop.body)

    def _cursors(self, loop: For) -> list[tuple[str, int]]:
        """Where a loop keeps the addresses to prefetch, and their steps. A malformed annotation is ignored."""
        match loop.annotation(PREFETCH):
            case (*names, int(step), int(block)) if 0 < step <= 1024 and 0 < block < 1 << 30 and self.scope.lanes == 1:
                near = (node for node in walk((loop, *self._body)) if isinstance(node, Load | Store | Tile))
                uses = [use for use in near if use.buffer.name in names and use.buffer in self.scope.pointers]
                first = {use.buffer: use for use in reversed(uses) if not find(use.indices, Load)}
                return [(self._cursor(use, block), step) for use in first.values()]
        return []

    def _cursor(self, use: Load | Store | Tile, block: int) -> str:
        """The place of a buffer's address to prefetch, which starts again when the loop is in another block."""
        code, inside = self.code, {var: ZERO for var in variables(use.indices) if var not in self.scope.values}
        if use.buffer not in self._fetches:
            self._fetches[use.buffer] = code.alloca(8), code.alloca(8)
            code.allocas += [f"  store i64 0, ptr {word}" for word in self._fetches[use.buffer]]
        (start, cursor), place = self._fetches[use.buffer], self.place(use.buffer, substitute(use.indices, inside))
        here = Value(code.pure(f"ptrtoint ptr {place.pointer} to i64"))
        within = Value(
            code.pure(f"icmp ult {self.apply('sub', here, Value(self.code.word(0, table=start)))}, {block}"), BOOL
        )
        for word, new in ((start, here), (cursor, self.apply("add", here, block))):
            code.do(f"store {self.apply('select', within, Value(self.code.word(0, table=word)), new)}, ptr {word}")
        return cursor

    def _prefetch(self, cursors: list[tuple[str, int]], iterations: int) -> None:
        for cursor, step in cursors:
            address = Value(self.code.word(0, table=cursor))
            for ahead in range(0, step * iterations, expansion.CACHE_LINE):
                line = self.code.offset(self.code.pure(f"inttoptr {address} to ptr"), literal(ahead))
                self.code.do(f"call void @llvm.prefetch(ptr {line}, i32 0, i32 2, i32 1) {_NO_ALIASING}")
            self.code.do(f"store {self.apply('add', address, step * iterations)}, ptr {cursor}")

    def _loop(self, loop: For) -> None:
        most = interval(loop.extent, self.scope.ranges)[1]
        if most <= 0:
            return
        extent, lanes = self.value(loop.extent), expansion.lanes_of(loop, self.target)
        with self.within(ranges={**self.scope.ranges, loop.var: (0, most - 1)}):
            if lanes > 1 and most > 1:
                self._vector_loop(loop, extent, min(lanes, 1 << int(most - 1).bit_length()))
            elif loop.kind is LoopKind.PARALLEL and self.threaded and most > 1:
                self._parallel_loop(loop, extent)
            elif isinstance(loop.extent, Const) and expansion.unrolls(loop, set(self.scope.stack), self.target):
                fetch = self._cursors(loop)
                for number in range(loop.extent.value):
                    self._prefetch(fetch, 1)
                    self._iteration(loop, literal(number))
            else:
                self._serial_loop(loop)

    def _serial_loop(self, loop: For) -> None:
        crowded = not self.target.has_vectors and find(loop.body, Call)  # hoisted loads would only be spilled
        copies, fetch = _copies(loop), self._cursors(loop)
        start, stop = self.in_words(ZERO, ZERO, loop.extent)
        with self.code.loop(start, stop, hint=0 if crowded else copies) as at:
            if fetch:  # the first copy fetches for all, and the test goes when LLVM unrolls
                first = self.apply("eq", self.apply("and", at, (copies or 1) - 1), 0)
                self.code.branch(first, lambda: self._prefetch(fetch, copies or 1))
            self._iteration(loop, self.apply("cast", at, to=INDEX))

    def _vector_loop(self, loop: For, extent: Value, lanes: int) -> None:
        """Whole vectors, then what is left: under a mask if its length varies or masks are cheap, else as it is."""
        count = extent.known
        whole = self.apply("and", self.apply("max", extent, 0), -lanes) if count is None else literal(count & -lanes)
        room = expansion.UNROLL_LIMIT // max(expansion.expanded_size(loop.body, self.target), 1)
        done, wide = literal(0), lanes * expansion.chains(loop)
        if lanes < wide <= interval(loop.extent, self.scope.ranges)[1] // 2:
            done = self.apply("and", whole, -wide) if count is None else literal(count & -wide)
            fetch = self._cursors(loop)
            with self.code.loop(literal(0), done, wide) as start:
                self._prefetch(fetch, wide)
                self._iteration(loop, start, lane=loop.var, lanes=wide)
        if count is not None and (count - (done.known or 0)) // lanes <= min(expansion.STRAIGHT_VECTORS, room):
            for first in range(done.known or 0, count & -lanes, lanes):
                self._iteration(loop, literal(first), lane=loop.var, lanes=lanes)
        else:
            with self.code.loop(done, whole, lanes, _copies(loop)) as start:
                self._iteration(loop, start, lane=loop.var, lanes=lanes)
        if count is None:
            mask = self.apply("lt", integers(range(lanes)), self.apply("sub", extent, whole))
            self.code.branch(
                self.apply("lt", whole, extent),
                lambda: self._iteration(loop, whole, lane=loop.var, lanes=lanes, mask=mask),
            )
        elif (left := count % lanes) == 1:
            self._iteration(loop, whole)
        elif left:
            lanes = 1 << (left - 1).bit_length() if self.target.has_masks else left
            on = None if left == lanes else integers((lane < left for lane in range(lanes)), BOOL)
            self._iteration(loop, whole, lane=loop.var, lanes=lanes, mask=on, tail=(on, left))

    def _parallel_loop(self, loop: For, extent: Value) -> None:
        """Move the body into a task for the pool, which finds what it uses in a table on this function's stack."""
        used = {node.buffer for node in walk(loop.body) if isinstance(node, Load | Store | Tile | Alloc)}
        private = {stmt.buffer for stmt in statements_of(loop, Alloc)}
        buffers = [buffer for buffer in self.scope.pointers if buffer in used]
        scalars = [var for var in self.scope.values if var.is_size or var in variables(loop.body)]
        body, params = self.callee(buffers, scalars, threaded=False)
        with body.code.loop(Value("%begin"), Value("%end")) as at:
            body._iteration(loop, at)
        name = self.module.define("iterations", [*params, "i64 %begin", "i64 %end"], body.code, inline=False)

        captured = ["ptr %frame", *(f"ptr {self.scope.pointers[buffer]}" for buffer in buffers)]
        captured += [str(self.scope.values[var]) for var in scalars]
        table = self._allocas.setdefault((id(loop), 0), self.code.alloca(8 * len(captured)))
        task, _ = self.callee((), (), threaded=False)
        args = []
        for place, (item, buffer) in enumerate(zip(captured, [None, *buffers, *scalars], strict=True)):
            kind = item.split()[0]
            self.code.do(f"store {item}, ptr {self.code.offset(table, literal(place), 'i64')}")
            arg = task.code.word(place, kind, "%table")
            if buffer in private:
                stride = Value(task.code.word(Frame.WORKSPACE_STRIDE, table=task.code.word(0, "ptr", "%table")))
                arg = task.code.offset(arg, task.apply("mul", stride, Value("%thread")))
            args.append(f"{kind} {arg}")
        task.code.do(f"call void {name}({', '.join(args)}, i64 %begin, i64 %end)")
        name = self.module.define("task", ["ptr %table", "i64 %begin", "i64 %end", "i64 %thread"], task.code, False)
        pool, threads = self.code.word(Frame.POOL, "ptr"), self.code.word(Frame.THREADS)
        self.code.do(f"call void @refcomp_parallel(ptr {pool}, ptr {name}, ptr {table}, {extent}, i64 {threads})")

    def _call(self, call: Call) -> None:
        """Read each tile into one vector, run the instruction's template on those, and write back its results."""
        function, outputs = templates.define(call.instruction, self.module, self.target)
        lane, places = Var("#lane"), []
        for tile, param in zip(call.tiles, call.instruction.body.params, strict=True):
            *outer, width = shape_at(param, {}) or (1,)
            if len(outer) == 1 and not tile.buffer.layout.swizzle and strides(tile.buffer)[-2:-1] == (Const(width),):
                outer, width = [], outer[0] * width  # its rows follow one another
            rows = []
            for row in np.ndindex(*outer):
                steps: list[Expr | int] = [*[0] * len(tile.indices), *row, lane if width > 1 else 0]
                steps = steps[len(steps) - len(tile.indices) :]
                rows.append(tuple(index + step for index, step in zip(tile.indices, steps, strict=True)))
            scope = {"values": {**self.scope.values, lane: literal(0)}, "lane": lane, "lanes": width}
            places.append((tile.buffer, rows, scope, width))
        operands = []
        for buffer, rows, scope, width in places:
            with self.within(**scope):
                operands.append(self.code.join([self.code.splat(self.load(buffer, row), width) for row in rows]))
        kinds = "{" + ", ".join(operands[at].type for at in outputs) + "}"
        results = self.code.pure(f"call {kinds} {function}({', '.join(map(str, operands))})")
        for position, at in enumerate(outputs):
            buffer, rows, scope, width = places[at]
            result = operands[at]._replace(text=self.code.pure(f"extractvalue {kinds} {results}, {position}"))
            with self.within(**scope):
                for number, row in enumerate(rows):
                    picks = range(number * width, (number + 1) * width)
                    self.store(buffer, row, self.code.shuffle(result, picks) if len(rows) > 1 else result)


class Kernel(NamedTuple):
    """A func as a function of the module. It takes the frame, then the addresses of the func's parameters, of its
    scratch buffers and of each buffer in `workspace`, and last its sizes."""

    name: str
    workspace: dict[Buffer, Expr]
    """The allocations that are not on the stack, each with its byte offset in a thread's workspace."""


def define_kernel(module: Module, func: Func, target: CpuTarget, threaded: bool, arguments: Iterable[int]) -> Kernel:
    """Add a lowered func to a module, once. `arguments` are the positions of the buffers that the caller allocates."""
    given = frozenset(arguments if target.bare_metal else ())
    offsets, _ = expansion.workspace(func, target)
    if (func, given) not in module.helpers:
        buffers = [*func.params, *func.scratch, *offsets]
        outer = _Function(module, target, Scope(), messages(func), threaded)
        kernel, params = outer.callee(buffers, func.sizes, threaded)
        for at in set(range(len(buffers))) - given if target.bare_metal else ():
            params[at + 1] = params[at + 1].replace("noalias", "noalias align 8")  # for loads of two words at once
        kernel.run(func.body)
        module.helpers[func, given] = module.define("kernel", params, kernel.code, inline=False)
    return Kernel(module.helpers[func, given], offsets)


def module_text(module: Module, target: CpuTarget, entry: str) -> str:
    """A whole module: its functions, the definition `entry`, and the declarations and metadata that kernels use."""
    return (
        f'target triple = "{target.triple}"\n\n{ZEROS} = private constant {type_of(INDEX)} 0\n'
        f"declare void @refcomp_parallel(ptr, ptr, ptr, i64, i64)\n\n{module}\n{entry}\n"
        f'attributes #0 = {{ nounwind "no-builtins" "tune-cpu"="{target.cpu}" }}\n'
        '!0 = distinct !{!0, !{!"llvm.licm.disable"}}\n'
    ) + "".join(f'!{n} = distinct !{{!{n}, !{{!"llvm.loop.unroll.count", i32 {n}}}}}\n' for n in UNROLL_COUNTS)
