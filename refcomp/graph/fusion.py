"""Expands operators into stages, and joins each stage to the kernel that alone reads it where that saves time.

A kernel is one of: an elementwise block; one reduction, with padding before it and an elementwise block after it; or
several blocks that work row by row, as softmax does. Reshapes stay between kernels, as views.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from refcomp import ops
from refcomp.graph.checks import replay_change
from refcomp.graph.folding import worth_folding
from refcomp.ops.base import is_one
from refcomp.ops.summation import ordered
from refcomp.schedule.library import patterns
from refcomp.spec.backend import Chains
from refcomp.spec.expr import ONE, ZERO, Load, Op, only_sizes, sizes_in, substitute
from refcomp.spec.graph import Graph, call, mapped, trace
from refcomp.spec.ir import Func
from refcomp.spec.node import Node, find, rewrite
from refcomp.spec.scalar import Scalar, surely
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


def _plain_nest(stage: Stage) -> patterns.Stage | None:
    """The stage's one nest, if that gives each element of one result as a function of its indices."""
    nest = patterns.as_stage(stage.body[0]) if len(stage.body) == len(stage.outputs) == 1 else None
    if nest is None or nest.store.indices != tuple(loop.var for loop in nest.spatial):
        return None
    own = {load.indices for load in find(nest.store, Load) if load.buffer is nest.store.buffer}
    return nest if own <= {nest.store.indices} else None


class _Member:
    """A stage, what kind it is, and its place in a kernel. A reader of None is a view, a func or the graph's caller.

    A `heavy` reduction, such as a matmul or a pool, reads some elements many times. It and the elementwise stages
    after it have one `end`. A stage `follows` a light reduction if it reads one through elementwise stages alone. It
    is `aligned` if its indices are those of the kernel's result. Its `hosts` are the blocks that will hold its
    expression, `copies` times in all.
    """

    def __init__(self, stage: Stage, place: int, constant: bool) -> None:
        self.stage, self.result, self.place, self.constant = stage, stage.outputs[0], place, constant
        self.nest = nest = _plain_nest(stage)
        loads = find(nest.store, Load) if nest else []
        self.loads = {x: [load for load in loads if load.buffer is x.buffer] for x in stage.inputs}
        self.reduces = bool(nest and nest.reduce)
        self.work = patterns.volume(nest.loops) if nest else 0
        self.heavy = self.reduces and (len(stage.inputs) > 1 or not all(map(self.permutes, stage.inputs)))
        self.heavy |= any(x.internal for x in (*stage.inputs, self.result))
        self.follows = self.reduces and not self.heavy
        self.readers: list[Any] = []
        self.end: _Member | None = None
        self.kernel, self.hosts, self.copies, self.aligned = _Kernel(), {self}, 1, True

    def permutes(self, x: Tensor) -> bool:
        """Whether it reads all of `x` at one place whose indices are plain loops."""
        places = set(self.loads[x])
        return self.nest is not None and len(places) == 1 and self.nest.indexing(places.pop()) is not None

    def reads_in_place(self, x: Tensor) -> bool:
        """Whether each element of the result reads only the same element of `x`."""
        if self.nest is None or self.reduces or x.buffer.shape != self.result.buffer.shape or self.looks_up(x):
            return False
        axes = [(axis, loop.var) for axis, loop in enumerate(self.nest.loops) if loop.extent != ONE]
        return all(load.indices[axis] == var for load in self.loads[x] for axis, var in axes)

    def reads_all(self, x: Tensor) -> bool:
        """Whether its kernel comes to read every element of `x` through it."""
        return self.permutes(x) and (self in self.hosts or any(y.reads_all(self.result) for y in self.readers))

    def looks_up(self, x: Tensor) -> bool:
        """Whether it reads `x` at an index that may be out of range: one from the data, or one that no loop moves."""
        indices = [pair for load in self.loads[x] for pair in zip(load.indices, x.shape, strict=True)]
        still = [(Scalar(at), n) for at, n in indices if at != ZERO and only_sizes(at)]
        return any(find(at, Load) for at, _ in indices) or not all(surely((at >= 0) & (at < n)) for at, n in still)

    def only_moves(self) -> bool:
        """Whether it computes nothing, and reads one tensor at most."""
        return self.nest is not None and not isinstance(self.nest.store.value, Op) and len(self.stage.inputs) <= 1

    def transposes(self) -> bool:
        """Whether it only puts the axes of a tensor in another order."""
        alike = [x for x in self.stage.inputs if Counter(x.buffer.shape) == Counter(self.result.buffer.shape)]
        return self.only_moves() and any(map(self.permutes, alike))

    def moves_rows(self) -> bool:
        """Whether it is a transpose that keeps the last axis."""
        store: Any = self.nest and self.nest.store
        return self.transposes() and store.value.indices[-1:] == store.indices[-1:]

    def is_row_of(self, whole: Tensor) -> bool:
        """Whether the result has one element for each row of `whole`."""
        shape = self.result.buffer.shape
        lead = max((axis + 1 for axis, n in enumerate(self.result.shape) if not is_one(n)), default=1)
        return len(shape) == whole.ndim > lead and shape[:lead] == whole.buffer.shape[:lead]


def _epilogue(reduction: _Member) -> list[_Member]:
    """A reduction, and the most elementwise stages after it such that only the last has other readers."""
    taken, pending, cuts = [reduction], set(reduction.readers), [1]
    while pending and None not in pending and len(taken) < MAX_STAGES // 2:
        pending.remove(member := min(pending, key=lambda reader: reader.place))
        in_place = all(member.reads_in_place(each.result) for each in taken if each.result in member.loads)
        if member.end:  # that epilogue can take in the rest, so store the narrowest tensor
            return taken[: min(reversed(cuts), key=lambda cut: taken[cut - 1].result.dtype.bytes)]
        if member.constant != reduction.constant or not (in_place or member.moves_rows()):
            break
        taken.append(member)
        cuts += [] if pending else [len(taken)]
        if not in_place:
            break
        pending.update(member.readers)
    return taken[: cuts[-1]]


def _placement(member: _Member, readers: Sequence[_Member], hosts: set[_Member]) -> str | None:
    """How a stage can join the kernel of its readers: as a "block" of its own, "inline", or not at all."""
    kernel, result = readers[0].kernel, member.result
    root = kernel.members[0]
    if result.internal:
        return "block"
    if not (member.nest and root.nest) or member.constant != root.constant or len(kernel.members) >= MAX_STAGES:
        return None
    if member.end:
        return None if member.end is member else "block" if member.reduces else "inline"
    may_trap = any(map(member.looks_up, member.stage.inputs))
    if any(reader.looks_up(result) or (may_trap and not reader.reads_all(result)) for reader in readers):
        return None  # the check of an index would be lost
    if member.reduces and member.aligned and not (kernel.reduces or kernel.heavy):
        return "block"
    if member.follows and member.is_row_of(root.result) and not kernel.heavy and not member.aligned:
        return "block" if member.reduces or any(r.work > member.work for r in readers) or len(hosts) > 1 else "inline"
    if member.reduces:
        return None
    if any(host.heavy for host in hosts):
        if len(readers) == 1 and member.nest.name == "pad" and readers[0].heavy:
            return "block"
        return "inline" if len(readers) == 1 and member.transposes() and readers[0].permutes(result) else None
    if len(hosts) > 1:
        return "block" if not kernel.heavy and result.buffer.shape == root.result.buffer.shape else None
    places = sum(len(set(reader.loads[result])) for reader in readers if not reader.reads_in_place(result))
    once = max(places, 1) * max(host.work for host in hosts) <= 2 * member.work
    return "inline" if once or member.only_moves() else None


def _join(member: _Member) -> None:
    """Put a stage in the kernel of its readers if they share one and it fits, and otherwise in its own."""
    readers, placement = member.readers, None
    if None not in readers and len({reader.kernel for reader in readers}) == 1:
        hosts = set().union(*(reader.hosts for reader in readers))
        copies = sum(reader.copies * len(reader.loads[member.result]) for reader in readers)
        member.aligned = all(reader.aligned and reader.reads_in_place(member.result) for reader in readers)
        placement = _placement(member, readers, hosts)
    if placement == "block":
        member.kernel = readers[0].kernel
        member.kernel.reduces = True
    elif placement == "inline" and copies <= MAX_COPIES:
        member.kernel, member.hosts, member.copies = readers[0].kernel, hosts, copies
    else:
        member.aligned, member.kernel.reduces, member.kernel.heavy = True, member.reduces, member.end is not None
    member.kernel.members.append(member)


def _inlined(members: Sequence[_Member]) -> list[Stage]:
    """The stages that stay blocks, with the expressions of the others wherever their results were read."""
    gone = {member.result.buffer: member.nest for member in members if member not in member.hosts}

    def expand(node: Node) -> Node | None:
        if isinstance(node, Load) and (nest := gone.get(node.buffer)):
            indices = {loop.var: index for loop, index in zip(nest.loops, node.indices, strict=True)}
            return substitute(rewrite(nest.store.value, expand), indices)
        return None

    return [replace(m.stage, body=rewrite(m.stage.body, expand)) for m in members if m in m.hosts]


def _func(kernel: _Kernel, check: bool, chains: Chains | None) -> tuple[Func, list[Tensor]]:
    """A kernel as a func, and the tensors it takes. Its names depend only on its structure, so equal ones are equal."""
    members = kernel.members[::-1]
    names = {member.result: member.nest.name if member.nest else member.result.name for member in members}
    inputs = list(dict.fromkeys(x for member in members for x in member.stage.inputs if x not in names))
    outputs, title = members[-1].stage.outputs, "_".join(list(dict.fromkeys(names.values()))[:4])

    def func_of(stages: Sequence[Stage]) -> Func:
        stages = [part for stage in stages for part in ordered(stage, chains, names[stage.outputs[0]])]
        labels = [f"x{at}" for at in range(len(inputs))] + ["y"] * len(outputs)
        labels += [names.get(y := stage.outputs[0], y.name) for stage in stages]
        return make_func(title, [*inputs, *outputs], stages, labels)

    func = func_of(_inlined(members))
    if check:
        replay_change(func_of([member.stage for member in members]), func, "fusion")
    return func, inputs


def _maker(tensor: Tensor) -> Origin | Stage | None:
    first = tensor.origins[0] if tensor.origins else None
    return first if first and (first.callee is ops.reshape or isinstance(first.callee, Func)) else tensor.stage


def _members(steps: Sequence[Origin | Stage], outputs: Sequence[Tensor]) -> dict[Tensor, _Member]:
    """A member for each stage, by its first result, in the kernel that it belongs to."""
    constants = {tensor for step in steps for tensor in step.inputs if tensor.constant}
    members: dict[Tensor, _Member] = {}
    for place, step in enumerate(steps):
        sized = isinstance(step, Stage) and sizes_in(step.body)
        sides = ([tensor.buffer for tensor in side] for side in (step.inputs, step.outputs))
        if constant := constants.issuperset(step.inputs) and not sized and worth_folding(*sides):
            constants.update(step.outputs)
        member = _Member(step, place, constant) if isinstance(step, Stage) else None
        for x in filter(members.__contains__, step.inputs):
            members[x].readers.append(member)
            if member and members[x].follows and member.reads_in_place(x):
                member.follows = True
        if member:
            members[member.result] = member
    for output in filter(members.__contains__, outputs):
        members[output].readers.append(None)
    heavy = [member for member in reversed(members.values()) if member.heavy]
    for reduction in sorted(heavy, key=lambda member: member.reduces):  # a transform has time to spare for a residual
        for member in (chain := _epilogue(reduction)):
            member.end = chain[-1]
    for member in reversed(members.values()):
        _join(member)
    return members


def fuse(graph: Graph, check: bool = False, chains: Chains | None = None) -> Graph:
    """The graph as calls of kernels and views. Work on constants alone stays apart from the rest, to be folded.

    Sums get the order of their definition, but for those that a back end asks to have as `chains`.
    """
    inputs, outputs = trace(graph)
    steps = in_order(outputs, _maker)
    members = _members(steps, outputs)
    fused: dict[Tensor, Tensor] = {}
    arguments: Sequence[Any]
    for step in steps:
        if isinstance(step, Origin):
            callee, arguments = step.callee, step.arguments
        elif (member := members[step.outputs[0]]) is member.kernel.members[0]:
            callee, arguments = _func(member.kernel, check, None if member.constant else chains)
        else:
            continue
        fused.update(zip(step.outputs, call(callee, mapped(arguments, Tensor, lambda x: fused.get(x, x))), strict=True))
    return graph.like(inputs, [fused.get(output, output) for output in outputs])
