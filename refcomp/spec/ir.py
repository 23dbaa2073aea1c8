"""Statements, funcs and instruction records: the loop IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, reduce
from typing import Any, Self, TypeVar

from refcomp.spec.expr import TRUE, Buffer, Expr, Load, Var, all_zero, sizes_in
from refcomp.spec.identifiers import identifier
from refcomp.spec.node import Node, Replacement, Standalone, Tree, derived, map_children, text_of, walk
from refcomp.support.signatures import check_arguments

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
VIRTUAL_AXES = ("vthread.x", "vthread.y", "vthread.z")
GPU_AXES = BLOCK_AXES + THREAD_AXES + VIRTUAL_AXES
WARP, WARPGROUP = 32, 128
GROUP_THREADS = {"thread": 1, "warp": WARP, "warpgroup": WARPGROUP}
QUEUES = ("copy", "store", "wgmma")
"""The kinds of asynchronous instruction that a thread commits in groups, and waits for, apart from the others."""
FENCES = ("proxy", "wgmma")
LANES = "lanes"
"""The annotation behind `For.lanes`. Like any other, it has no effect on what the loop means."""
RETURNS = "returns"
"""The annotation that names a func's last parameter, a 0-d output, as the value that its text returns."""
AXIS_KINDS = ("spatial", "reduce", "scan", "opaque")

Annotation = int | float | str | tuple["Annotation", ...]
Annotations = tuple[tuple[str, Annotation], ...]
"""Hints for rules and back ends, sorted by key."""


class LoopKind(StrEnum):
    """How a loop runs. Every kind means what the serial loop means; the last three also promise no race."""

    SERIAL = "serial"
    UNROLLED = "unroll"
    VECTOR = "vectorized"
    PARALLEL = "parallel"
    BOUND = "thread_binding"


class Annotatable(Node):
    """A loop, block or func, which may carry annotations."""

    annotations: Annotations

    def annotation(self, key: str, default: object = None) -> Any:
        """The value of one annotation. A user may have given it any type."""
        return dict(self.annotations).get(key, default)

    def with_annotations(self, changes: Mapping[str, object]) -> Self:
        """A copy with some annotations set. None removes one."""
        merged = {**dict(self.annotations), **changes}
        return self.but(annotations=tuple(sorted(pair for pair in merged.items() if pair[1] is not None)))


class Stmt(Node):
    """A statement."""

    __str__ = text_of


Body = tuple[Stmt, ...]
S = TypeVar("S", bound=Stmt)


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """Write one element."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    children = ("indices", "value")


@dataclass(frozen=True, eq=False)
class For(Stmt, Annotatable):
    """Run `body` for `var` from 0 up to `extent`. A bound loop names its GPU axis in `thread`."""

    var: Var
    extent: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    thread: str = ""
    annotations: Annotations = ()
    children = ("extent", "body")

    @property
    def concurrent(self) -> bool:
        """Whether iterations may run at the same time."""
        return self.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED)

    @property
    def lanes(self) -> int:
        """The width of the one machine vector that lowering has made of this loop, or else 1."""
        lanes = self.annotation(LANES)
        return lanes if self.kind is LoopKind.VECTOR and isinstance(lanes, int) else 1

    @property
    def in_instruction(self) -> bool:
        """Whether it belongs to an instruction's body. `inline_call` marks those names with a dot."""
        return self.var.name[0] == "."


Loops = tuple[For, ...]
"""The loops around a place, outermost first."""


@dataclass(frozen=True, eq=False)
class Axis(Node):
    """A block's name for `value`. Its kind is spatial, reduce, scan or opaque; neither that nor `extent` is trusted."""

    var: Var
    kind: str
    extent: Expr
    value: Expr
    children = ("extent", "value")


@dataclass(frozen=True, eq=False)
class Block(Stmt, Annotatable):
    """A named statement. Where `guard` holds: bind the axes, run `init` if every reduce axis is 0, then run `body`."""

    name: str
    axes: tuple[Axis, ...]
    body: Body
    guard: Expr = TRUE
    init: Body = ()
    annotations: Annotations = ()
    children = ("guard", "axes", "init", "body")

    @property
    def bindings(self) -> dict[Var, Expr]:
        """Each axis's value."""
        return {axis.var: axis.value for axis in self.axes}

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        """The axes that decide when `init` runs."""
        return tuple(axis for axis in self.axes if axis.kind == "reduce")

    @property
    def other_axes(self) -> tuple[Axis, ...]:
        """The axes that are not reduce axes."""
        return tuple(axis for axis in self.axes if axis.kind != "reduce")

    @property
    def starts(self) -> Expr:
        """The condition on the axes under which `init` runs."""
        return all_zero(axis.var for axis in self.reduce_axes)


@dataclass(frozen=True, eq=False)
class If(Stmt):
    """Run `body` where `condition` holds and `orelse` elsewhere."""

    condition: Expr
    body: Body
    orelse: Body = ()
    children = ("condition", "body", "orelse")


@dataclass(frozen=True, eq=False)
class While(Stmt):
    """Run `body` for as long as `condition` holds."""

    condition: Expr
    body: Body
    children = ("condition", "body")


@dataclass(frozen=True, eq=False)
class Assert(Stmt):
    """Trap unless `condition` holds. Compiled code records the failure, goes on, and raises after the call."""

    condition: Expr
    message: str
    children = ("condition",)


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """Evaluate `value` once and call it `var` within `body`."""

    var: Var
    value: Expr
    body: Body
    children = ("value", "body")


@dataclass(frozen=True, eq=False)
class Alloc(Stmt):
    """Give `body` a fresh, unwritten buffer."""

    buffer: Buffer
    body: Body
    children = ("body",)


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """Wait for every thread of the GPU block, or of this run of `threads` in it. Only a lowered func has barriers."""

    threads: int = 0


@dataclass(frozen=True, eq=False)
class Commit(Stmt):
    """Close a group: the instructions of one `queue` that this thread has issued since its last commit."""

    queue: str = "copy"


@dataclass(frozen=True, eq=False)
class Wait(Stmt):
    """Complete all but this thread's `pending` newest committed groups of one `queue`."""

    pending: int = 0
    queue: str = "copy"


@dataclass(frozen=True, eq=False)
class Fence(Stmt):
    """Show earlier accesses to the units that run beside the threads.

    "proxy": writes to shared memory, to wgmma and the copy engine. "wgmma": uses of fragments, to wgmma.
    """

    kind: str


@dataclass(frozen=True, eq=False)
class Tile(Node):
    """An instruction's operand. It starts at `indices`, and has its parameter's shape in the buffer's last axes."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    children = ("indices",)


@dataclass(frozen=True, eq=False)
class Signal(Stmt):
    """A use of an mbarrier, which is an element of a shared uint64 buffer. It goes through numbered phases."""

    barrier: Tile


@dataclass(frozen=True, eq=False)
class InitBarrier(Signal):
    """mbarrier.init: start phase 0. A phase ends once `count` threads have arrived, and their copies have landed."""

    count: int
    children = ("barrier",)


@dataclass(frozen=True, eq=False)
class Arrive(Signal):
    """Run `body`, and arrive. The asynchronous copies into shared memory that it starts complete with the phase."""

    body: Body = ()
    children = ("barrier", "body")


@dataclass(frozen=True, eq=False)
class Await(Signal):
    """Wait until the last phase to have ended has this `parity`. Before any has, that is 1."""

    parity: Expr
    children = ("barrier", "parity")


@dataclass(frozen=True, eq=False)
class Call(Stmt):
    """Run an instruction's body, with one tile for each of its parameters."""

    instruction: Instruction
    tiles: tuple[Tile, ...]
    children = ("tiles",)

    @property
    def operands(self) -> list[tuple[Tile, Buffer, Needs]]:
        """Each tile, with the instruction's parameter for it and what that needs."""
        return list(zip(self.tiles, self.instruction.body.params, self.instruction.needs, strict=True))


@dataclass(frozen=True, eq=False)
class Func(Annotatable, Standalone):
    """Loops over buffers. `scratch` holds the buffers that live for the whole call.

    In a `lowered` func, loops bound to `threadIdx` have per-thread meaning and buffers have their final size.
    """

    name: str
    params: tuple[Buffer, ...]
    body: Body
    scratch: tuple[Buffer, ...] = ()
    lowered: bool = False
    annotations: Annotations = ()
    children = ("body",)

    __str__ = text_of
    attrs = property(lambda self: {"global_symbol": self.name, **dict(self.annotations)})

    @check_arguments
    def with_attr(self, key: str | Mapping[str, object], value: object = None) -> Func:
        """The func with an annotation, or a dict of them. TVM's "global_symbol" is its name."""
        if isinstance(key, Mapping):
            return reduce(lambda func, pair: func.with_attr(*pair), key.items(), self)
        if key == "global_symbol":
            return self.but(name=identifier(str(value)))
        return self.with_annotations({key: value})

    @property
    def returns(self) -> bool:
        """Whether the last parameter is the value that its text returns."""
        return any(self.annotation(RETURNS) == last.name and not last.shape for last in self.params[-1:])

    @cached_property
    def sizes(self) -> tuple[Var, ...]:
        """The size parameters, by name."""
        buffers = [*self.params, *self.scratch, *allocated(self)]
        return sizes_in([self, *(extent for buffer in buffers for extent in buffer.shape)])

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        """The parameters that the func writes, and those that its annotation "outputs" names."""
        stored, named = written(self.body), self.annotation("outputs")
        named = named if isinstance(named, tuple) else ()
        return tuple(param for param in self.params if param in stored or param.name in named)


@dataclass(frozen=True)
class Needs:
    """What an instruction asks of one operand: where it lives, and the byte alignment of its start and of its rows.

    A `swizzled` one has `Layout.swizzled`, starts at a multiple of 8 rows, and is reached past the threads' own view
    of memory. A `clipped` one may stick out of its buffer, where it reads as zero and is not written.
    """

    scopes: tuple[str, ...] = ("global", "shared", "local")
    align: int = 1
    row_align: int = 1
    swizzled: bool = False
    clipped: bool = False


@dataclass(frozen=True, eq=False)
class Instruction(Node):
    """A machine instruction: what it means, what it needs, and how it is emitted.

    `issuer` is a key of GROUP_THREADS: that many threads issue it together, and it runs once for them all.
    It completes at once, unless it has a `queue`: one of QUEUES for a `Wait`, or "mbarrier" for the `Arrive` around it.
    `tensor_core` names the rounding rule of a block dot product, whose `body` is then its meaning over the reals.
    `emit` pairs a language ("cuda", "llvm") with a template, and `feature` is what a target must have.
    """

    name: str
    body: Func
    needs: tuple[Needs, ...]
    emit: tuple[tuple[str, str], ...] = ()
    feature: str = ""
    issuer: str = "thread"
    queue: str = ""
    tensor_core: str = ""


SYNCHRONISING = (Barrier, Commit, Wait, Fence, Signal)


def inner(node: Node) -> Body:
    """The statements directly within a statement or func."""
    state = node.__dict__
    if type(body := state.get("body")) is not tuple:
        return ()
    return state.get("init", ()) + body + state.get("orelse", ())


def statements(tree: Node | Iterable[Stmt]) -> list[Stmt]:
    """Every statement of a tree, parents first and in program order. It skips expressions, so it is quick."""
    if isinstance(tree, Func):
        return list(_statements_of_func(tree))
    found: list[Stmt] = []
    pending = list((tree,) if isinstance(tree, Stmt) else inner(tree) if isinstance(tree, Node) else tree)[::-1]
    while pending:
        found.append(pending.pop())
        pending += inner(found[-1])[::-1]
    return found


@derived
def _statements_of_func(func: Func) -> list[Stmt]:
    return statements(func.body)


def statements_of(tree: Node | Iterable[Stmt], kind: type[S]) -> list[S]:
    """The `statements` of one class."""
    return [stmt for stmt in statements(tree) if isinstance(stmt, kind)]


def path_to(tree: Node | Body, wanted: Callable[[Stmt], bool]) -> list[Stmt]:
    """The statements within a tree that lead down to the first `wanted` one, inclusive. Empty if there is none."""
    for stmt in inner(tree) if isinstance(tree, Node) else tree:
        if wanted(stmt):
            return [stmt]
        if below := path_to(stmt, wanted):
            return [stmt, *below]
    return []


def map_inner(tree: Tree, change: Callable[[Stmt, Loops], Replacement], around: Loops = ()) -> Tree:
    """Apply `change` to the statements directly within a tree that stands in the loops `around`.

    It is given the loops around each, and returns a statement, or a tuple to splice in.
    """
    loops: Loops = (*around, tree) if isinstance(tree, For) else around
    return map_children(tree, lambda child: change(child, loops) if isinstance(child, Stmt) else child)


def loaded(tree: Node | Iterable[Node]) -> set[Buffer]:
    """The buffers that a tree's expressions read, and those of its tiles."""
    return {node.buffer for node in walk(tree) if isinstance(node, Load | Tile)}


def written(tree: Node | Iterable[Stmt]) -> set[Buffer]:
    """The buffers that some statements write."""
    found = set()
    for stmt in statements(tree):
        if isinstance(stmt, Store):
            found.add(stmt.buffer)
        elif isinstance(stmt, Call):
            found |= {tile.buffer for tile, param, _ in stmt.operands if param in stmt.instruction.body.outputs}
    return found


def allocated(tree: Node | Iterable[Stmt]) -> set[Buffer]:
    """The buffers that some statements allocate."""
    return {stmt.buffer for stmt in statements_of(tree, Alloc)}


def results(tree: Stmt | Body) -> set[Buffer]:
    """The buffers that some statements write and that outlive them."""
    return written(tree) - allocated(tree)


def group_calls(tree: Stmt | Body) -> list[Call]:
    """The calls that several threads issue together."""
    return [call for call in statements_of(tree, Call) if call.instruction.issuer != "thread"]


def guarded(condition: Expr, body: Body) -> Body:
    """`body`, run only where `condition` holds."""
    return body if condition == TRUE or not body else (If(condition, body),)


def allocating(buffers: Iterable[Buffer], body: Body) -> Body:
    """`body` within allocations of `buffers`, outermost first."""
    for buffer in reversed(list(buffers)):
        body = (Alloc(buffer, body),)
    return body


def nest(loops: Iterable[For], body: Body) -> Body:
    """`body` within copies of `loops`, outermost first."""
    for loop in reversed(list(loops)):
        body = (loop.but(body=body),)
    return body
