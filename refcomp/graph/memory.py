"""Gives every tensor of a graph of kernels a place: an argument, a constant or a span of one arena."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refcomp.graph.aliases import owners
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import Ranges
from refcomp.spec.backend import ARENA_ALIGNMENT, BindSize, Branch, Loop, Plan, Slot, Step, Steps
from refcomp.spec.expr import Buffer
from refcomp.spec.graph import BIND_SIZE, BRANCH, LOOP, Apply, Graph
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Data

WIDE_RANGE = 256
"""A size may vary by more than this factor, as a prompt's length does."""
ARENA_LIMIT = 256 << 20
"""A lone func's scratch buffer that may be larger than this many bytes is allocated at each call, as it then is."""


@dataclass
class _Interval:
    """A tensor in the arena, and the first and the last call during which it is live."""

    buffer: Buffer
    first: int
    last: int


def _pack(sizes: Sequence[int], intervals: Sequence[_Interval]) -> list[int]:
    """Where each tensor starts. Greedy by size: from the largest down, each takes the lowest span that is free."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    first, last = np.array([(intervals[at].first, intervals[at].last) for at in order]).reshape(-1, 2).T
    low, high = np.zeros((2, len(order)), np.int64 if sum(sizes) < 2**63 else object)
    for at, size in enumerate(map(sizes.__getitem__, order)):
        (others,) = np.nonzero((first[:at] <= last[at]) & (last[:at] >= first[at]))
        others = others[np.argsort(low[others], kind="stable")]
        starts = np.concatenate([[0], np.maximum.accumulate(high[others])])
        low[at] = starts[np.argmax(np.append(starts[:-1] + size <= low[others], True))]
        high[at] = low[at] + size
    return low[np.argsort(order)].tolist()


class _Planner:
    """Walks a graph and its regions in the order of the text. Until packing, an arena slot is an interval's number."""

    def __init__(self) -> None:
        self.now = 0
        self.intervals: list[_Interval] = []
        self.constants: dict[Data, Slot] = {}

    def new(self, buffer: Buffer) -> Slot:
        self.intervals.append(_Interval(buffer, self.now, self.now))
        return Slot("arena", len(self.intervals) - 1)

    def node(self, node: Apply, inputs: list[Slot], results: list[Slot]) -> Steps:
        if isinstance(node.callee, Func):
            return (Step(node.callee, (*inputs, *results, *map(self.new, node.callee.scratch))),)
        if node.callee == BRANCH:
            return (Branch(inputs[0], *(self.graph(side, inputs[1:], results) for side in node.regions)),)
        if node.callee == LOOP:  # its results are its states, in place
            return (Loop(inputs[0], self.graph(node.regions[0], inputs, results)),)
        return (BindSize(inputs[0], node.arguments[1]),) if node.callee == BIND_SIZE else ()

    def graph(self, graph: Graph, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> Steps:
        owner = owners(graph)
        slots = dict(zip(map(owner, graph.inputs + graph.outputs), [*inputs, *outputs], strict=True))
        for buffer, data in graph.constants:
            slots[buffer] = self.constants.setdefault(data, Slot("constant", len(self.constants)))
        steps: list[Step | Branch | Loop | BindSize] = []
        for node in graph.nodes:
            self.now += 1
            slots |= {y: self.new(y) for y in map(owner, node.results) if y not in slots}
            given, made = ([slots[owner(x)] for x in side] for side in (node.inputs, node.results))
            steps += self.node(node, given, made)
            # `now` has passed the node's regions, so what a loop reads stays live through all of its body.
            for slot in given + made:
                if slot.space == "arena":
                    self.intervals[slot.at].last = self.now
        return tuple(steps)


def relocated(steps: Steps, move: Callable[[Slot], Slot]) -> Steps:
    """Steps with each of their slots moved."""

    def change(step: Step | Branch | Loop | BindSize) -> Step | Branch | Loop | BindSize:
        match step:
            case Step(func, slots):
                return Step(func, tuple(map(move, slots)))
            case Branch(slot, then, otherwise):
                return Branch(move(slot), relocated(then, move), relocated(otherwise, move))
            case Loop(slot, body):
                return Loop(move(slot), relocated(body, move))
        return replace(step, slot=move(step.slot))

    return tuple(map(change, steps))


def output_places(graph: Graph) -> list[int]:
    """Where each output is among a plan's arguments: at the input that it replaces, or else after the inputs."""
    targets, later = graph.in_place, iter(range(len(graph.inputs), len(graph.inputs + graph.outputs)))
    return [targets[at] if at in targets else next(later) for at in range(len(graph.outputs))]


def plan_memory(graph: Graph, ranges: Ranges, alignment: int = ARENA_ALIGNMENT) -> tuple[Plan, list[np.ndarray]]:
    """The plan of a graph that has been through `place_copies`, and its constants."""
    planner = _Planner()
    ends = ([Slot("argument", at) for at in side] for side in (range(len(graph.inputs)), output_places(graph)))
    steps = planner.graph(graph, *ends)
    sizes = [-(-footprint(each.buffer, ranges) // alignment) * alignment for each in planner.intervals]
    starts = _pack(sizes, planner.intervals)
    steps = relocated(steps, lambda slot: Slot("arena", starts[slot.at]) if slot.space == "arena" else slot)
    peak = max(map(sum, zip(starts, sizes, strict=True)), default=0)
    sparse = not ranges and any((var.bound or 0) > WIDE_RANGE * max(var.least, 1) for var in graph.sizes)
    return Plan(steps, peak, sparse), [np.asarray(data.array) for data in planner.constants]


def plan_func(func: Func) -> tuple[Plan, list[Buffer]]:
    """The one-step plan of a func, and the large scratch buffers that it takes as further arguments."""
    slots = [Slot("argument", at) for at in range(len(func.params))]
    large: list[Buffer] = []
    used = 0
    for buffer in func.scratch:
        if (size := footprint(buffer)) > ARENA_LIMIT:
            slots.append(Slot("argument", len(func.params) + len(large)))
            large.append(buffer)
        else:
            slots.append(Slot("arena", used))
            used += -(-size // ARENA_ALIGNMENT) * ARENA_ALIGNMENT
    return Plan((Step(func, tuple(slots)),), used), large
