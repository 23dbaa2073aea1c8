"""The numbered rules that every func obeys, at every stage. docs/reference/semantics.md lists them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeGuard

from refcomp.spec import expr, ir
from refcomp.spec.access import reads_memory
from refcomp.spec.arithmetic import SIGNATURES
from refcomp.spec.dtypes import BOOL, INDEX, U64, round_float
from refcomp.spec.fragments import HOLDERS
from refcomp.spec.identifiers import identifier
from refcomp.spec.limits import MAX_BYTES, MAX_INDENT, MAX_RANK, excess
from refcomp.spec.node import derived
from refcomp.support.errors import InvalidProgram


class RuleViolation(InvalidProgram):
    """A func breaks `rule`, within `stmt` if that is not None."""

    def __init__(self, rule: str, reason: str, stmt: ir.Stmt | None = None) -> None:
        place = f"\n    {str(stmt).splitlines()[0][:110]}" if stmt else ""
        self.rule, self.reason, self.stmt = rule, f"{reason} (rule {rule})", stmt
        super().__init__(self.reason + place)

    def __reduce__(self) -> tuple[object, ...]:
        return InvalidProgram, self.args


@derived
def validate(func: ir.Func) -> None:
    """Raise `InvalidProgram` unless `func` obeys every rule. A func is checked only once."""
    if reason := excess(func):  # first, since the checker recurses
        raise RuleViolation("limit.1", reason)
    _Checker(func).check()


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, int | float | str)


def _holds(constant: expr.Const) -> bool:
    value, dtype = constant.value, constant.dtype
    if dtype.is_float:
        return type(value) is float and (math.isnan(value) or round_float(value, dtype) == value)
    return type(value) is (bool if dtype is BOOL else int) and dtype.lowest <= value <= dtype.highest


def launch_form(stmt: ir.Stmt) -> list[ir.Stmt]:
    """The statements that open a launch, outermost first."""
    opening: list[ir.Stmt] = []
    body: ir.Body = (stmt,)
    for wanted in (ir.BLOCK_AXES, ("shared",), ir.THREAD_AXES):
        left = list(wanted)
        while len(body) == 1:
            if isinstance(first := body[0], ir.For) and first.thread in left:
                left.remove(first.thread)
            elif not isinstance(first, ir.Alloc) or first.buffer.scope not in left:
                break
            opening.append(first)
            body = first.body
    return opening


def repeats_launches(stmt: ir.Stmt) -> TypeGuard[ir.For]:
    """Whether a statement outside any launch is a loop that the host runs: a serial one around bound loops."""
    return isinstance(stmt, ir.For) and not stmt.concurrent and any(x.thread for x in ir.statements_of(stmt, ir.For))


class _Checker:
    """One walk over a func, with what is in scope at the current statement."""

    def __init__(self, func: ir.Func) -> None:
        self.func = func
        self.stmt: ir.Stmt | None = None
        self.sizes: dict[str, expr.Var] = {}
        self.live: dict[str, expr.Var] = {}
        self.defined: set[expr.Var] = set()
        """The values of `live`."""
        self.data: set[expr.Var] = set()
        """The live variables whose values come from memory."""
        self.visible: dict[str, expr.Buffer] = {}
        self.declared: dict[str, expr.Buffer] = {}
        """Every buffer so far. One may be allocated twice, but two may not share a name."""
        self.loops: set[str] = set()
        self.blocks: set[str] = set()
        self.literals: set[expr.Const] = set()
        self.opening: list[ir.Stmt] = []
        """The `launch_form` of the current launch."""

    def broken(self, rule: str, reason: str) -> RuleViolation:
        return RuleViolation(rule, reason, self.stmt)

    def check(self) -> None:
        func = self.func
        self.name(func.name)
        self.annotations(func.annotations)
        for size in func.sizes:
            self.name(size.name)
            if size.dtype is not INDEX or not 0 <= size.least <= (size.bound or 0) <= INDEX.highest:
                raise self.broken("size.1", f"the size {size.name} must be an int64 with 0 <= least <= bound")
            if self.sizes.setdefault(size.name, size) != size:
                raise self.broken("size.1", f"the size {size.name} has two different ranges")
        self.live |= self.sizes
        self.defined.update(self.sizes.values())
        for buffer in (*func.params, *func.scratch):
            self.declare(buffer)
        for buffer in func.params:
            if buffer.layout != expr.Layout():
                raise self.broken("buffer.4", f"the parameter {buffer.name} cannot have a layout")
        self.launches(func.body, 1)

    def launches(self, body: ir.Body, indent: int) -> None:
        for stmt in body:
            self.opening = launch_form(stmt) if self.func.lowered else []
            if self.func.lowered and repeats_launches(stmt):
                self.stmt = stmt
                self.loop(stmt, indent, self.launches)
            else:
                self.statement(stmt, indent + isinstance(stmt, ir.Let | ir.Alloc))

    def name(self, name: str) -> None:
        if identifier(name) != name:
            raise self.broken("name.1", f"{name!r} cannot be a name; {identifier(name)!r} can")

    def annotations(self, annotations: ir.Annotations) -> None:
        keys = [key for key, _ in annotations]
        if not all(isinstance(key, str) for key in keys) or keys != sorted(set(keys)) or not _is_plain(annotations):
            raise self.broken("note.1", "annotations must be plain values, sorted by key")

    def declare(self, buffer: expr.Buffer) -> None:
        name, rank = buffer.name, len(buffer.shape)
        self.name(name)
        if name in self.visible or self.declared.setdefault(name, buffer) != buffer:
            raise self.broken("name.6", f"two buffers are called {name}")
        self.visible[name] = buffer
        if any(map(reads_memory, buffer.shape)) or not expr.only_sizes(buffer.shape):
            raise self.broken("buffer.2", f"the shape of {name} may use only constants and size parameters")
        for extent in buffer.shape:
            self.index(extent)
        constants = [extent.value for extent in buffer.shape if isinstance(extent, expr.Const)]
        if min(constants, default=0) < 0:
            raise self.broken("buffer.2", f"{name} has a negative extent")
        if rank > MAX_RANK or math.prod(filter(None, constants)) * buffer.dtype.bytes > MAX_BYTES:
            raise self.broken("buffer.2", f"{name} has more than {MAX_RANK} axes or 2^62 bytes")
        if buffer.scope not in expr.SCOPES:
            known = ", ".join(expr.SCOPES)
            raise self.broken("buffer.3", f"{name} has the scope {buffer.scope!r}; the scopes are {known}")
        self.layout(buffer)

    def layout(self, buffer: expr.Buffer) -> None:
        name, rank = buffer.name, len(buffer.shape)
        aligns, (bits, low, high) = buffer.layout.aligns, buffer.layout.swizzle or (1, 0, 1)
        if not all(0 <= axis < rank and 0 <= offset < factor < 2**31 for axis, factor, offset in aligns):
            raise self.broken("buffer.4", f"each alignment of {name} needs an axis, and 0 <= offset < factor")
        if len({axis for axis, _, _ in aligns}) < len(aligns):
            raise self.broken("buffer.4", f"an axis of {name} is aligned twice")
        if bits < 1 or low < 0 or low + bits > high or high + bits > 62:
            raise self.broken("buffer.4", f"the swizzle of {name} must take its bits from above those it changes")
        if buffer.layout.panel and (aligns or rank < 2 or not 0 < buffer.layout.panel < 2**31):
            raise self.broken("buffer.4", f"the panels of {name} need a width, two axes, and no alignments")
        if buffer.scope in HOLDERS and (rank < (1 if buffer.scope == "lanes" else 2) or buffer.layout != expr.Layout()):
            raise self.broken("buffer.4", f"the {buffer.scope} fragment {name} has too few axes, or a layout")

    def access(self, buffer: expr.Buffer, indices: tuple[expr.Expr, ...]) -> None:
        if self.visible.get(buffer.name) is not buffer:
            raise self.broken("name.5", f"the buffer {buffer.name} is not declared here with this type")
        if len(indices) != len(buffer.shape):
            raise self.broken("buffer.1", f"{buffer.name} has {len(buffer.shape)} axes, not {len(indices)}")
        for index in indices:
            self.index(index)

    def index(self, value: expr.Expr) -> None:
        self.expression(value)
        if value.dtype is not INDEX:
            raise self.broken("type.3", f"an index or extent must be int64, but {value} is {value.dtype}")

    def condition(self, value: expr.Expr) -> None:
        self.expression(value)
        if value.dtype is not BOOL:
            raise self.broken("type.4", f"a condition must be bool, but {value} is {value.dtype}")

    def expression(self, node: expr.Expr) -> None:
        if isinstance(node, expr.Var):
            if self.live.get(node.name) is not node:
                raise self.broken("name.2", f"the {node.dtype} variable {node.name} is not defined here")
        elif isinstance(node, expr.Op):
            # Without a load, only its variables can be at fault if it has passed anywhere else.
            if "_typed" in node.__dict__ and not reads_memory(node) and expr.variables(node) <= self.defined:
                return
            for arg in node.args:
                self.expression(arg)
            if "_typed" not in node.__dict__:  # the same anywhere
                self.operation(node)
                node.__dict__["_typed"] = True
        elif isinstance(node, expr.Load):
            self.access(node.buffer, node.indices)
        elif isinstance(node, expr.Const) and node not in self.literals:
            if not _holds(node):
                raise self.broken("type.1", f"{node.value!r} is not exactly a value of {node.dtype}")
            self.literals.add(node)

    def operation(self, node: expr.Op) -> None:
        name, signature = node.name, SIGNATURES.get(node.name)
        if signature is None or len(node.args) != signature.arity:
            raise self.broken("type.2", f"there is no operation {name} with {len(node.args)} operands")
        types = [arg.dtype for arg in node.args]
        dtype, first = types[-1], int(name in expr.CHOICES)
        if name in ("cast", "bitcast"):
            fits = node.dtype in signature.dtypes and (name == "cast" or node.dtype.bits == dtype.bits)
        else:
            fits = node.dtype is (BOOL if name in expr.COMPARISONS else dtype)
        if not fits or dtype not in signature.dtypes or types != [BOOL] * first + [dtype] * (len(types) - first):
            raise self.broken("type.2", f"{name} does not take {', '.join(map(str, types))} to {node.dtype}")

    def reads_data(self, value: expr.Expr) -> bool:
        return reads_memory(value) or not self.data.isdisjoint(expr.variables(value))

    def define(self, var: expr.Var, data: bool) -> None:
        self.name(var.name)
        if var.name in self.live or var.is_size or var.least:
            raise self.broken("name.3", f"{var.name} is already defined here, or is a size parameter")
        self.live[var.name] = var
        self.defined.add(var)
        if data:
            self.data.add(var)

    def forget(self, var: expr.Var) -> None:
        del self.live[var.name]
        self.defined.remove(var)
        self.data.discard(var)

    def body(self, body: ir.Body, indent: int) -> None:
        # `indent` counts levels as the printer does, so that every valid func's text can be read back.
        for place, stmt in enumerate(body, 1):
            self.statement(stmt, indent + (place < len(body) and isinstance(stmt, ir.Let | ir.Alloc)))

    def statement(self, stmt: ir.Stmt, indent: int) -> None:
        self.stmt = stmt
        if indent > MAX_INDENT:
            raise self.broken("limit.1", f"loops, blocks and conditions nest more than {MAX_INDENT} deep")
        match stmt:
            case ir.Store(buffer, indices, value):
                self.access(buffer, indices)
                self.holds(buffer, value)
            case ir.For():
                self.loop(stmt, indent, self.body)
            case ir.Block():
                self.block(stmt, indent)
            case ir.If() | ir.While() | ir.Assert():
                self.condition(stmt.condition)
                self.body(getattr(stmt, "body", ()), indent + 1)
                self.body(getattr(stmt, "orelse", ()), indent + 1)
            case ir.Let(var, value, body):
                self.holds(var, value)
                self.define(var, self.reads_data(value))
                self.body(body, indent)
                self.forget(var)
            case ir.Alloc(buffer, body):
                if buffer.scope == "shared" and any(isinstance(outer, ir.For) for outer in self.opening):
                    self.opens_launch(stmt, f"the shared buffer {buffer.name}")
                self.declare(buffer)
                self.body(body, indent)
                del self.visible[buffer.name]
            case ir.Call():
                self.call(stmt)
            case _:
                self.synchronisation(stmt, indent)

    def synchronisation(self, stmt: ir.Stmt, indent: int) -> None:
        threaded = any(isinstance(outer, ir.For) and outer.thread in ir.THREAD_AXES for outer in self.opening)
        match stmt:
            case ir.Barrier() | ir.Signal() | ir.Fence() if not self.func.lowered:
                raise self.broken("thread.2", "a barrier needs @T.prim_func(lowered=True); lowering inserts its own")
            case ir.Barrier(threads) if threads not in (0, 32, 128, 256, 384, 512):
                raise self.broken("thread.4", "a barrier is for a block, a warp, or one to four warpgroups")
            case ir.Signal(ir.Tile(buffer)) if buffer.scope != "shared" or buffer.dtype is not U64 or not threaded:
                raise self.broken("thread.4", "an mbarrier is an element of a shared uint64 buffer, used by threads")
            case ir.InitBarrier(_, count) if not 0 < count < 1 << 20:
                raise self.broken("thread.4", "an mbarrier counts from 1 to 2^20 - 1 arrivals")
            case ir.Signal(barrier):
                self.access(barrier.buffer, barrier.indices)
                self.index(parity := stmt.parity if isinstance(stmt, ir.Await) else expr.ZERO)
                if any(map(self.reads_data, (*barrier.indices, parity))):
                    raise self.broken("thread.4", "which mbarrier is used, and its parity, cannot depend on data")
                self.body(ir.inner(stmt), indent + 1)
            case ir.Wait(pending) if pending < 0:
                raise self.broken("call.3", "a wait cannot leave a negative number of groups")
            case ir.Wait(_, queue) | ir.Commit(queue) if queue not in ir.QUEUES:
                raise self.broken("call.3", f"the queues are {', '.join(ir.QUEUES)}")
            case ir.Fence(kind) if kind not in ir.FENCES:
                raise self.broken("call.3", f"the fences are {', '.join(ir.FENCES)}")

    def holds(self, holder: expr.Buffer | expr.Var, value: expr.Expr) -> None:
        self.expression(value)
        if value.dtype is not holder.dtype:
            raise self.broken("type.5", f"{holder.name} is {holder.dtype}, but the value is {value.dtype}")

    def opens_launch(self, stmt: ir.Stmt, what: str) -> None:
        if not any(stmt is outer for outer in self.opening):
            form = "blockIdx loops, then shared allocations, then threadIdx loops, with nothing between"
            raise self.broken("thread.3", f"{what} is out of place: a lowered launch is {form}")

    def loop(self, loop: ir.For, indent: int, within: Callable[[ir.Body, int], None]) -> None:
        name = loop.var.name
        self.index(loop.extent)
        self.annotations(loop.annotations)
        if self.reads_data(loop.extent):
            raise self.broken("size.2", f"the extent of {name} depends on data; use a while loop")
        if loop.thread not in (ir.GPU_AXES if loop.kind is ir.LoopKind.BOUND else ("",)):
            raise self.broken("thread.1", f"a bound loop, and no other, names one of {', '.join(ir.GPU_AXES)}")
        if loop.thread and self.func.lowered:
            self.opens_launch(loop, f"the loop {name}, bound to {loop.thread},")
        self.define(loop.var, data=False)
        self.index(loop.var)
        if name in self.loops:
            raise self.broken("name.4", f"two loops are called {name}")
        self.loops.add(name)
        within(loop.body, indent + 1)
        self.forget(loop.var)

    def block(self, block: ir.Block, indent: int) -> None:
        if block.name in self.blocks:
            raise self.broken("name.4", f"two blocks are called {block.name!r}")
        self.blocks.add(block.name)
        self.condition(block.guard)
        self.annotations(block.annotations)
        for axis in block.axes:
            if axis.kind not in ir.AXIS_KINDS:
                raise self.broken("block.1", f"{axis.kind!r} is not a kind of axis")
            self.index(axis.extent)
            self.index(axis.value)
        for axis in block.axes:  # all are bound at once, so no axis's value sees another
            self.define(axis.var, self.reads_data(axis.value))
            self.index(axis.var)
        self.body(block.init, indent + 2)
        self.body(block.body, indent + 1)
        for axis in block.axes:
            self.forget(axis.var)

    def call(self, call: ir.Call) -> None:
        name, params = call.instruction.name, call.instruction.body.params
        if len(call.tiles) != len(params):
            raise self.broken("call.1", f"{name} takes {len(params)} operands, not {len(call.tiles)}")
        for tile, param, needs in call.operands:
            buffer, rank, operand = tile.buffer, len(param.shape), f"operand {param.name} of {name}"
            self.access(buffer, tile.indices)
            if buffer.dtype is not param.dtype or len(buffer.shape) < rank:
                raise self.broken("call.1", f"{operand} needs a {param.dtype} buffer of rank {rank} or more")
            if buffer.scope not in needs.scopes:
                scopes = " or ".join(needs.scopes)
                raise self.broken("call.2", f"{operand} must be in {scopes}, but {buffer.name} is in {buffer.scope}")
            if needs.swizzled and buffer.layout != expr.Layout.swizzled(buffer.dtype):
                raise self.broken("call.2", f"{operand} must be swizzled, but {buffer.name} is not")
            if needs.clipped and buffer.layout != expr.Layout():
                raise self.broken("call.2", f"{operand} must be stored plainly, but {buffer.name} has a layout")
