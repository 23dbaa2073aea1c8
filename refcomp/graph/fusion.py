"""Operator fusion: expands operators into stages, and decides which stages share a kernel.

A stage joins the kernel that alone reads it, either inlined or as a block of its own. A kernel is then one of:

- an elementwise block;
- an anchor, such as a matmul, with padding before it and an elementwise epilogue after it;
- several blocks that work row by row, as softmax does;
- attention whose scores are large: two anchors, and the kernels that work row by row between them.

Reshapes stay between kernels, as views. How a kernel's blocks are interleaved is for the target's rules to say.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial

from refcomp.graph.checks import replay_change
from refcomp.graph.expansions import expand, parallelize
from refcomp.graph.folding import UNPACKS, unpacks, worth_folding
from refcomp.graph.matching import view_or_stage
from refcomp.graph.rematerialize import rematerialize
from refcomp.graph.stages import StagePattern
from refcomp.ops.summation import ordered
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import greatest
from refcomp.spec.backend import Chains
from refcomp.spec.expr import Load, sizes_in
from refcomp.spec.graph import Graph, call, mapped, trace
from refcomp.spec.ir import Func
from refcomp.spec.node import Node, rewrite
from refcomp.spec.tensor import Origin, Stage, Tensor, in_order, make_func

MAX_STAGES = 40
MAX_COPIES = 8
"""How many times inlining may repeat one stage's expression. A packed code gets twice that, for `look_up`."""
MOST_SIZES = 16
"""A part of a concatenation with so many size parameters is stored. Inlined, its indices would have the others too."""
FEW_QUERIES = 64
"""With no more rows than this, attention's scores are no larger than its keys."""

_Place = Enum("_Place", ["BLOCK", "INLINE", "APART"])
"""Where a stage goes: into its readers' kernel as a block, into their expressions, or into a kernel of its own."""


@dataclass(eq=False)
class _Kernel:
    """Stages in reverse order, so that the first gives the result."""

    members: list[_Member] = field(default_factory=list)
    has_anchor: bool = False
    closed: bool = False
    """Whether it has a reduction or a second block already, and so is not the epilogue of one more reduction."""


class _Member(StagePattern):
    """A stage, its neighbours, and its place in a kernel. It starts as the one block of a kernel of its own."""

    def __init__(self, stage: Stage, position: int, constant: bool, packed: bool) -> None:
        super().__init__(stage)
        self.position, self.constant = position, constant
        self.packed = packed  # whether it widens packed constants, or works on such and on constants alone
        self.readers: list[_Member] = []
        self.escapes = False  # whether a view, a func or the graph's caller reads the result
        self.is_statistic = self.reduces and not self.is_anchor  # a plain reduction, or elementwise work on one
        self.epilogue_end: _Member | None = None  # an anchor and the stages of its epilogue all have the same
        self.first_pass = False  # whether it starts a separable transform or a sum, which its one reader finishes
        self.aligned = True  # whether its indices are those of the kernel's result
        self.kernel = _Kernel()
        self.hosts, self.copies = {self}, 1  # the blocks that hold its expression, and how many times in all

    def writes_planes(self) -> bool:
        """Whether it is an anchor whose epilogue moves the channels from the last axis."""
        end = self.epilogue_end
        return bool(self.is_anchor and end and end.is_transpose() and not end.transposes_rows())

    def reads_all(self, x: Tensor) -> bool:
        """Whether its kernel comes to read every element of `x` through it."""
        return self.permutes(x) and (self in self.hosts or any(y.reads_all(self.result) for y in self.readers))


def _epilogue(anchor: _Member, planes: bool) -> list[_Member]:
    """An anchor, and the most elementwise stages after it such that only the last has other readers."""
    taken, pending = [anchor], set(anchor.readers)
    cuts = [1]  # the lengths at which `taken` has one result
    while pending and not taken[-1].escapes and len(taken) < MAX_STAGES // 2:
        pending.remove(member := min(pending, key=lambda reader: reader.position))
        if member.epilogue_end:  # that epilogue can take in the rest, so store the narrowest tensor
            return taken[: min(reversed(cuts), key=lambda cut: taken[cut - 1].result.dtype.bytes)]
        in_place = all(member.reads_in_place(each.result) for each in taken if each.result in member.loads)
        moves = member.transposes_rows() or (planes and member.is_transpose() and anchor.slides_over_planes())
        if member.constant != anchor.constant or not (in_place or moves):
            break
        taken.append(member)
        if not pending:
            cuts.append(len(taken))
        if not in_place:
            break
        pending.update(member.readers)
    return taken[: cuts[-1]]


def _place(member: _Member, hosts: set[_Member]) -> _Place:
    """Where a stage goes whose readers share a kernel. `hosts` are the blocks that hold those readers."""
    readers, kernel = member.readers, member.readers[0].kernel
    root = kernel.members[0]
    if member.first_pass:  # so that the rules can run both passes on a tile while that is in the cache
        return _Place.BLOCK
    if not (member.nest and root.nest) or member.constant != root.constant or len(kernel.members) >= MAX_STAGES:
        return _Place.APART
    if MOST_SIZES <= len(sizes_in(member.result.buffer.shape)) < len(sizes_in(root.result.buffer.shape)):
        return _Place.APART
    if member.epilogue_end:
        return _Place.APART if member.epilogue_end is member else _Place.BLOCK if member.reduces else _Place.INLINE
    # An index is checked only where it is used, so a lookup must neither vanish nor be skipped for some elements.
    may_trap = any(map(member.looks_up, member.stage.inputs))
    if any(reader.looks_up(member.result) or (may_trap and not reader.reads_all(member.result)) for reader in readers):
        return _Place.APART
    if not kernel.has_anchor:
        if member.reduces and member.aligned and not kernel.closed:  # the kernel is its epilogue
            return _Place.BLOCK
        if member.is_statistic and not member.aligned and member.is_row_of(root.result):  # as softmax's maximum is
            reread = len(hosts) > 1 or any(reader.work > member.work for reader in readers)
            return _Place.BLOCK if member.reduces or reread else _Place.INLINE
    return _Place.APART if member.reduces else _place_elementwise(member, hosts)


def _place_elementwise(member: _Member, hosts: set[_Member]) -> _Place:
    """Inlining repeats a stage's work at each read, so it pays only if that is free or if elements are read once."""
    (reader, *others), result = member.readers, member.result
    if member.packed and not others and (reader.packed or reader.work <= 2 * member.work):
        return _Place.INLINE  # also into a product with a vector, so that only the packed bytes come from memory
    if member.packed and not others and reader.is_anchor and reader.reduces:
        return _Place.BLOCK  # the rules may unpack a part at a time
    if any(host.is_anchor for host in hosts):
        if not others and reader.is_anchor and member.is_padding():  # the rules may read the border in place
            return _Place.BLOCK
        if not others and reader.reduces and len(reader.stage.inputs) == 1 and member.is_widening():  # as in a pool
            return _Place.INLINE
        in_place = reader.permutes(result) or reader.writes_planes()
        if result.dtype.is_int and reader.reduces and result is reader.stage.inputs[0]:
            in_place &= member.transposes_rows()  # a dot product instruction takes its activations side by side
        return _Place.INLINE if not others and member.is_transpose() and in_place else _Place.APART
    if len(hosts) > 1:  # as softmax's exponentials are, which a row then keeps between its blocks
        same_rows = result.buffer.shape == reader.kernel.members[0].result.buffer.shape
        return _Place.BLOCK if same_rows and not reader.kernel.has_anchor else _Place.APART
    places = sum(len(set(each.loads[result])) for each in member.readers if not each.reads_in_place(result))
    reads = max(places, 1) * max(host.work for host in hosts)
    return _Place.INLINE if reads <= 2 * member.work or member.is_copy() or member.widens() else _Place.APART


def _join(member: _Member) -> None:
    """Put a stage in a kernel. Its readers have theirs already."""
    readers, place = member.readers, _Place.APART
    if not member.escapes and len({reader.kernel for reader in readers}) == 1:
        hosts = {host for reader in readers for host in reader.hosts}
        copies = sum(reader.copies * len(reader.loads[member.result]) for reader in readers)
        member.aligned = all(reader.aligned and reader.reads_in_place(member.result) for reader in readers)
        member.first_pass = member.is_stencil and all(y.is_stencil and not y.first_pass for y in readers)
        member.first_pass |= len(readers) == 1 and readers[0].adds_up_blocks(member)
        place = _place(member, hosts)
    if place is _Place.BLOCK:
        member.kernel = readers[0].kernel
        member.kernel.closed = True
    elif place is _Place.INLINE and copies <= MAX_COPIES * (1 + member.packed):
        member.kernel, member.hosts, member.copies = readers[0].kernel, hosts, copies
    else:
        member.kernel, member.aligned = _Kernel([], member.epilogue_end is not None, member.reduces), True
    member.kernel.members.append(member)


def _members(steps: Sequence[Origin | Stage], outputs: Sequence[Tensor]) -> dict[Tensor, _Member]:
    """A member for each stage, by its first result, linked to its readers."""
    constants = {tensor for step in steps for tensor in step.inputs if tensor.constant}
    members: dict[Tensor, _Member] = {}
    escaping = list(outputs)
    for position, step in enumerate(steps):
        sized = isinstance(step, Stage) and sizes_in(step.original.body)
        sides = ([tensor.buffer for tensor in side] for side in (step.inputs, step.outputs))
        varying = [x for x in step.inputs if x not in constants]
        packed = all(x in members and members[x].packed for x in varying) and bool(varying or unpacks(step.outputs[0]))
        if constant := not (varying or packed or sized) and worth_folding(*sides):
            constants.update(step.outputs)
        if isinstance(step, Origin):
            escaping += step.inputs
            continue
        member = _Member(step, position, constant, packed)
        for source in filter(None, map(members.get, step.inputs)):
            source.readers.append(member)
            member.is_statistic |= source.is_statistic and member.reads_in_place(source.result)
        members[member.result] = member
    for member in filter(None, map(members.get, escaping)):
        member.escapes = True
    return members


def _partition(members: Sequence[_Member], planes: bool) -> None:
    """Put each stage in a kernel, from the last back. Anchors first claim their epilogues."""
    anchors = [member for member in reversed(members) if member.is_anchor]
    for anchor in sorted(anchors, key=lambda member: member.reduces):  # a stencil has time to spare for a residual
        for member in (chain := _epilogue(anchor, planes)):
            member.epilogue_end = chain[-1]
    for member in reversed(members):
        _join(member)


def _attention(first: _Member, largest: int) -> list[_Kernel]:
    """The kernels from a product's to that of the product which sums along its rows, if only they read its result."""
    end = first.kernel.members[0]
    rows = end.result.buffer.shape[:-1]
    if not (first.multiplies_inputs() and rows) or footprint(end.result.buffer) <= largest:
        return []
    if greatest(rows[-1], {}) <= FEW_QUERIES or first.result.buffer.shape != end.result.buffer.shape:
        return []
    taken, last, pending = {end.kernel: end}, set[_Kernel](), [end]
    while pending:
        if (source := pending.pop()).escapes or source.result.buffer.shape[: len(rows)] != rows:
            return []
        for reader in source.readers:
            if reader.is_anchor and not (reader.multiplies_inputs() and reader.sums_rows(source.result)):
                return []
            if reader.kernel.has_anchor:
                last.add(reader.kernel)
            elif reader.kernel not in taken:
                pending.append(reader.kernel.members[0])
            taken[reader.kernel] = reader.kernel.members[0]
    order = sorted(taken, key=lambda kernel: taken[kernel].position)
    return order if last == {order[-1]} and len(order) > 2 else []


def _kernels(
    outputs: Sequence[Tensor], largest_scores: int | None, planes: bool
) -> tuple[dict[Tensor, _Member], set[Tensor]]:
    """Every stage in its kernel; and what is added to the scores of attention that is one kernel, such as a mask."""
    members, masks = _members(in_order(outputs, view_or_stage), outputs), set[Tensor]()
    _partition(list(members.values()), planes)
    whole = set[_Kernel]()
    for first in members.values():
        parts = _attention(first, largest_scores) if largest_scores else []
        if parts and whole.isdisjoint(parts):
            whole.add(kernel := _Kernel([member for part in reversed(parts) for member in part.members], True))
            for member in kernel.members:
                member.kernel = kernel
            scores = (y for y in kernel.members if y.result.buffer.shape[-2:] == first.result.buffer.shape[-2:])
            read = {x for y in scores if not y.is_anchor for x in y.stage.inputs}
            masks |= read - {member.result for member in kernel.members}
    return members, masks


def _inlined(members: Sequence[_Member]) -> list[Stage]:
    """The stages that stay blocks, with the expressions of the others wherever their results were read."""
    gone: dict[Node, _Member] = {member.result.buffer: member for member in members if member not in member.hosts}

    def inline(node: Node) -> Node | None:
        if isinstance(node, Load) and node.buffer in gone:
            return rewrite(gone[node.buffer].element(node.indices), inline)
        return None

    kept = (member.stage for member in members if member in member.hosts)
    return [replace(stage, body=rewrite(stage.body, inline)) for stage in kept]


def _func(
    kernel: _Kernel, check: bool, chains: Chains | None, made: dict[object, Func]
) -> tuple[Func, tuple[Tensor, ...]]:
    """A kernel as a func, and the tensors it takes. Its names depend only on its structure, so equal ones are equal."""
    members = kernel.members[::-1]
    names = {member.result: member.nest.name if member.nest else member.result.name for member in members}
    inputs = tuple(dict.fromkeys(x for member in members for x in member.stage.inputs if x not in names))
    places = {x: at for at, x in enumerate([*inputs, *names])}

    def form(member: _Member) -> object:
        wiring, results = map(places.get, member.stage.inputs), [(y.name, y.in_lanes) for y in member.stage.outputs]
        return member.stage.original, member in member.hosts, member.packed, *wiring, *results

    if (key := (chains, *map(form, members))) in made:  # as in each layer of a model after the first
        return made[key], inputs
    outputs, title = members[-1].stage.outputs, "_".join(list(dict.fromkeys(names.values()))[:4])

    def func_of(stages: Sequence[Stage]) -> Func:
        stages = [part for stage in stages for part in ordered(stage, chains, names[stage.outputs[0]])]
        labels = [f"x{at}" for at in range(len(inputs))] + ["y"] * len(outputs)
        labels += [names.get(y := stage.outputs[0], y.name) for stage in stages]
        return make_func(title, [*inputs, *outputs], stages, labels)

    func = func_of(_inlined(members))
    if check:
        replay_change(func_of([member.stage for member in members]), func, "fusion")
    made[key] = func.with_annotations({UNPACKS: any(member.packed for member in members) or None})
    return made[key], inputs


def fuse(
    graph: Graph,
    check: bool = False,
    chains: Chains | None = None,
    largest_scores: int | None = None,
    planes: bool = False,
    parallel: bool = False,
) -> Graph:
    """The graph as calls of kernels and views. Work on constants alone stays apart from the rest, to be folded.

    Sums get the order of their definition, but for those that a back end asks to have as `chains`. Attention is
    one kernel if its scores would take more bytes than `largest_scores`. With `planes`, so is a short convolution
    between two transposes, which can then keep its channels first. Scans, sorts and scatters get their `parallel`
    forms, which keep the bits unless there are `chains`.
    """
    inputs, outputs = trace(graph, partial(expand, check=check, approximate=parallel and chains is not None))
    if parallel:
        parallelize(outputs, chains is None, check)
    members, masks = _kernels(outputs, largest_scores, planes)
    if largest_scores and rematerialize(masks, members.values(), largest_scores, check):
        members, _ = _kernels(outputs, largest_scores, planes)
    fused, made = dict[Tensor, Tensor](), dict[object, Func]()
    for step in in_order(outputs, view_or_stage):
        if isinstance(step, Origin):
            callee, arguments = step.callee, step.arguments
        elif (member := members[step.outputs[0]]) is member.kernel.members[0]:
            callee, arguments = _func(member.kernel, check, None if member.constant else chains, made)
        else:
            continue
        fused.update(zip(step.outputs, call(callee, mapped(arguments, Tensor, lambda x: fused.get(x, x))), strict=True))
    return graph.like(inputs, [fused.get(output, output) for output in outputs])
