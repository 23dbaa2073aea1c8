"""Expands operators into stages, and joins each stage to the kernel that alone reads it where that saves time.

A kernel is one of: an elementwise block; one reduction, with padding before it and an elementwise block after it; or
several blocks that work row by row, as softmax does. Reshapes stay between kernels, as views.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from refcomp.gate import replay
from refcomp.graph.folding import worth_folding
from refcomp.schedule import patterns
from refcomp.spec import ops
from refcomp.spec.expr import Buffer, Expr, Load, Op, Var, substitute, variables
from refcomp.spec.graph import Graph, call, mapped, trace
from refcomp.spec.ir import Func, Store
from refcomp.spec.node import Node, find, rewrite
from refcomp.spec.ops.base import is_one
from refcomp.spec.tensor import Origin, Stage, Tensor, in_order, make_func

MAX_STAGES = 40
MAX_COPIES = 8
"""How many times inlining may repeat one stage's expression."""


@dataclass(eq=False)
class _Kernel:
    """Stages in reverse order, so that the first gives the result."""

    members: list[_Member] = field(default_factory=list)
    reduces: bool = False
    heavy: bool = False


class _Member:
    """A stage, what kind it is, and its place in a kernel.

    A `heavy` reduction, such as a matmul or a pool, reads some elements many times. A stage `follows` the reduction
    that it reads through elementwise stages alone. It is `aligned` if its indices are those of the kernel's result,
    and its `hosts` are the blocks that will hold its expression, `copies` times in all.
    """

    def __init__(self, stage: Stage, makers: dict[Tensor, _Member], constants: set[Tensor]) -> None:
        self.stage, self.result = stage, stage.outputs[0]
        self.nest = patterns.as_stage(stage.body[0]) if len(stage.body) == len(stage.outputs) == 1 else None
        self.constant = constants.issuperset(stage.outputs)
        self.reduces = bool(self.nest and self.nest.reduce)
        self.work = patterns.volume(self.nest.loops) if self.nest else 0
        self.heavy = self.reduces and (len(stage.inputs) > 1 or not all(map(self.permutes, stage.inputs)))
        earlier = [makers[x].follows for x in stage.inputs if x in makers and self.reads_in_place(x)]
        earlier.sort(key=lambda reduction: (reduction is None, reduction and not reduction.heavy))
        self.follows: _Member | None = self if self.reduces else earlier[0] if earlier else None
        self.kernel, self.hosts, self.copies, self.aligned = _Kernel(), {self}, 1, True

    def loads(self, x: Tensor) -> list[Load]:
        return [load for load in find(self.nest.store if self.nest else (), Load) if load.buffer is x.buffer]

    def permutes(self, x: Tensor) -> bool:
        """Whether it reads all of `x` at one place whose indices are plain loops."""
        places = set(self.loads(x))
        return self.nest is not None and len(places) == 1 and self.nest.indexing(places.pop()) is not None

    def reads_in_place(self, x: Tensor) -> bool:
        """Whether each element of the result reads only the same element of `x`."""
        if self.nest is None or self.reduces or x.buffer.shape != self.result.buffer.shape:
            return False
        return all(self.nest.indexing(load) == self.nest.indexing(self.nest.store) for load in self.loads(x))

    def only_moves(self) -> bool:
        """Whether it computes nothing, and reads at places that do not depend on data."""
        value: Expr | None = self.nest.store.value if self.nest else None
        return value is not None and not isinstance(value, Op) and len(find(value, Load)) <= 1

    def is_row_of(self, whole: Tensor) -> bool:
        """Whether the result has one element for each row of `whole`."""
        shape = self.result.buffer.shape
        lead = max((axis + 1 for axis, n in enumerate(self.result.shape) if not is_one(n)), default=1)
        return len(shape) == whole.ndim > lead and shape[:lead] == whole.buffer.shape[:lead]


def _placement(member: _Member, readers: Sequence[_Member]) -> str | None:
    """How a stage can join the kernel of its readers: as a "block" of its own, "inline", or not at all."""
    kernel, result = readers[0].kernel, member.result
    root, hosts = kernel.members[0], set().union(*(reader.hosts for reader in readers))
    if not (member.nest and root.nest) or member.constant != root.constant or len(kernel.members) >= MAX_STAGES:
        return None
    aligned = all(reader.aligned and reader.reads_in_place(result) for reader in readers)
    after_heavy = member.follows is not None and member.follows.heavy
    if (member.reduces or after_heavy) and aligned and not kernel.reduces:
        return "block" if member.reduces else "inline"
    if after_heavy:
        return None
    if member.follows and member.is_row_of(root.result) and not kernel.heavy and not aligned:
        return "block" if member.reduces or any(r.work > member.work for r in readers) or len(hosts) > 1 else "inline"
    if member.reduces:
        return None
    if any(host.heavy for host in hosts):
        if len(readers) > 1:
            return None
        transposes = member.only_moves() and all(map(member.permutes, member.stage.inputs))
        inline = transposes and member.stage.inputs and readers[0].permutes(result)
        return "block" if member.nest.name == "pad" and readers[0].heavy else "inline" if inline else None
    if len(hosts) > 1:
        rows = not kernel.heavy and result.buffer.shape == root.result.buffer.shape
        return "block" if rows else None
    places = sum(len(set(reader.loads(result))) for reader in readers if not reader.reads_in_place(result))
    once = max(places, 1) * max(host.work for host in hosts) <= 2 * member.work
    return "inline" if once or member.only_moves() else None


def _join(member: _Member, readers: Sequence[_Member]) -> None:
    """Put a stage in the kernel of its readers if they share one and it fits, and otherwise in its own."""
    placement = _placement(member, readers) if len({reader.kernel for reader in readers}) == 1 else None
    copies = sum(reader.copies * len(reader.loads(member.result)) for reader in readers)
    if placement == "block" or (placement and copies <= MAX_COPIES):
        member.kernel = readers[0].kernel
        member.aligned = all(reader.aligned and reader.reads_in_place(member.result) for reader in readers)
        if placement == "inline":
            member.hosts, member.copies = set().union(*(reader.hosts for reader in readers)), copies
        member.kernel.reduces |= placement == "block"
    member.kernel.members.append(member)
    member.kernel.reduces |= member.reduces
    member.kernel.heavy |= member.heavy


@lru_cache(maxsize=1024)
def _inlined(func: Func, gone: tuple[bool, ...], check: bool) -> Func:
    """Put the expression of each nest that is `gone` wherever its result is read."""
    stores: dict[Buffer, Store] = {}

    def expand(node: Node) -> Node | None:
        if isinstance(node, Load) and (store := stores.get(node.buffer)):
            return substitute(store.value, dict(zip(find(store.indices, Var), node.indices, strict=True)))
        return None

    body = []
    for nest, inline in zip(func.body, gone, strict=True):
        nest = rewrite(nest, expand)
        if inline:
            (store,) = find(nest, Store)
            stores[store.buffer] = store
        else:
            body.append(nest)
    fused = func.but(body=tuple(body), scratch=tuple(buffer for buffer in func.scratch if buffer not in stores))
    if check:
        replay(func, fused, True, "fusion")
    return fused


def _func(kernel: _Kernel, check: bool) -> tuple[Func, list[Tensor]]:
    """A kernel as a func, and the tensors it takes. Its names depend only on its structure, so equal ones are equal."""
    members = kernel.members[::-1]
    made = {tensor for member in members for tensor in member.stage.outputs}
    inputs = list(dict.fromkeys(x for member in members for x in member.stage.inputs if x not in made))
    outputs, names = members[-1].stage.outputs, [m.nest.name if m.nest else m.result.name for m in members]
    labels = [*(f"x{place}" for place in range(len(inputs))), *["y"] * len(outputs), *names]
    title = "_".join(list(dict.fromkeys(names))[:4])
    func = make_func(title, [*inputs, *outputs], [member.stage for member in members], labels)
    gone = tuple(member not in member.hosts for member in members)
    return _inlined(func, gone, check) if any(gone) else func, inputs


def _maker(tensor: Tensor) -> Origin | Stage | None:
    first = tensor.origins[0] if tensor.origins else None
    return first if first and (first.callee is ops.reshape or isinstance(first.callee, Func)) else tensor.stage


def fuse(graph: Graph, check: bool = False) -> Graph:
    """The graph as calls of kernels and views. Work on constants alone stays apart from the rest, to be folded."""
    inputs, outputs = trace(graph)
    steps = in_order(outputs, _maker)
    constants = {tensor for step in steps for tensor in step.inputs if tensor.constant}
    makers: dict[Tensor, _Member] = {}
    readers: dict[Tensor, list[Any]] = defaultdict(list, {output: [None] for output in outputs})
    for step in steps:
        sized = isinstance(step, Stage) and any(var.bound is not None for var in variables(step.body))
        sides = ([tensor.buffer for tensor in side] for side in (step.inputs, step.outputs))
        if constants.issuperset(step.inputs) and not sized and worth_folding(*sides):
            constants.update(step.outputs)
        if isinstance(step, Stage):
            makers[step.outputs[0]] = _Member(step, makers, constants)
        for tensor in step.inputs:
            readers[tensor].append(makers.get(step.outputs[0]))
    for member in reversed(makers.values()):
        _join(member, () if None in readers[member.result] else readers[member.result])
    fused: dict[Tensor, Tensor] = {}
    for step in steps:
        if isinstance(step, Origin):
            callee, arguments = step.callee, step.arguments
        elif (member := makers[step.outputs[0]]) is member.kernel.members[0]:
            callee, arguments = _func(member.kernel, check)
        else:
            continue
        fused.update(zip(step.outputs, call(callee, mapped(arguments, Tensor, lambda x: fused.get(x, x))), strict=True))
    return graph.like(inputs, [fused.get(output, output) for output in outputs])
