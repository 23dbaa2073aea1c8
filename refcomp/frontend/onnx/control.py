"""Readers of the operators that hold graphs. Each becomes a region where shapes allow, and otherwise a graph break."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from onnx import GraphProto, NodeProto, ValueInfoProto

from refcomp import ops
from refcomp.frontend.onnx.context import Reader, name_of
from refcomp.frontend.onnx.protos import initializers, names_read, nested_nodes, port_of
from refcomp.frontend.onnx.scope import OWN, GraphBreak, Scope, Step, Trips, Value, is_fixed
from refcomp.frontend.onnx.streams import of_trip
from refcomp.frontend.ports import Port
from refcomp.graph.specialize import RANDOM_STATE, Rows
from refcomp.ops.base import axis_of, require
from refcomp.ops.control import record, regions, scalar
from refcomp.ops.movement import moveaxis
from refcomp.spec.addresses import footprint
from refcomp.spec.affine import greatest
from refcomp.spec.expr import DEFAULT_BOUND, variables
from refcomp.spec.scalar import Dim, Undecided, as_expr, product
from refcomp.spec.tensor import Tensor, constant
from refcomp.support.errors import Error, InvalidProgram

LARGE_BRANCHES = 100  # nodes
FIRST_ROOM = 1 << 20
"""A loop that may stop at any trip starts with this many bytes for its scan outputs, and gets more if it runs out."""
_GOING, _COUNT, _LIMIT, _NEXT_GOING, _NEXT_COUNT = (OWN + name for name in ("going", "count", "limit", "more", "next"))
_CONDITION, _OUTER_STATE = OWN + "condition", OWN + "outer random state"


@contextmanager
def _if_shapes_allow() -> Iterator[None]:
    """Around an attempt at a region. It swallows whatever shows that the host must make the decision instead.

    That includes any error, since code that the data never reaches need not be valid for these shapes.
    """
    start = constant(0).serial
    try:
        yield
    except Undecided:
        raise
    except GraphBreak as stop:
        # What was computed before the region can be read before it. Anything within it may not be computed at all.
        if stop.inputs or (isinstance(stop.needs, Tensor) and stop.needs.serial < start):
            raise
    except Error:
        pass


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise InvalidProgram("a sequence or an optional is given where a tensor is needed")
    return [value for value in values if isinstance(value, Tensor)]


def If(scope: Scope, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto) -> tuple[Value, ...]:
    sides, key = {"then": then_branch, "else": else_branch}, scope.key()
    # An input that chooses between two whole models, as in a merged decoder, is better off with a graph for each.
    large = len(list(nested_nodes([*then_branch.node, *else_branch.node]))) > LARGE_BRANCHES
    if condition.varies and key not in scope.tracer.env and not (large and condition in scope.tracer.inputs):
        with _if_shapes_allow():
            return ops.cond(condition, *(partial(scope.inline, *side) for side in sides.items()))
    taken = "then" if scope.known(condition, specialize=False, key=key).item() else "else"
    return scope.inline(taken, sides[taken])


def SequenceMap(scope: Scope, *inputs: Value, body: GraphProto) -> tuple[Value, ...]:
    length = len(inputs[0]) if isinstance(inputs[0], list) else 0
    columns = [each if isinstance(each, list) else [each] * length for each in inputs]
    require(len(set(map(len, columns))) == 1, "sequence_map.1", "the sequences differ in length")
    rows, state = [], scope.env.get(RANDOM_STATE)
    for at, row in enumerate(zip(*columns, strict=True)):
        own = {RANDOM_STATE: of_trip(state, scope.path, scalar(at))} if isinstance(state, Tensor) else {}
        rows.append(scope.within(at, own).inline("body", body, row))
    return tuple([row[place] for row in rows] for place in range(len(body.output)))


def _ports(body: GraphProto, count: int) -> list[Port]:
    """The inputs of a body that is given `count` values. Before IR version 4, its initializers are listed too."""
    stored = {tensor.name for tensor in body.initializer} if len(body.input) > count else set()
    return [port_of(info) for info in body.input if info.name not in stored]


def _single(value: Value) -> Tensor:
    one = isinstance(value, Tensor) and product(value.shape) == 1
    require(one, "onnx_loop.2", f"a trip count or condition must be one number, not {value}")
    return ops.reshape(value, ())


@dataclass(frozen=True)
class _Loop:
    """What Loop and Scan come to. While `going` holds and fewer than `limit` trips are made, the body runs.

    `enter` gives the body's other inputs their values, from the count and the `operands`. Its outputs are its
    `condition` if it has one, the next `states`, and then rows. The last of those are `appended` to sequences.
    """

    scope: Scope
    label: str
    body: GraphProto
    states: Mapping[str, Value]
    operands: Mapping[str, Value]
    enter: Callable[[Scope], None]
    limit: Tensor | None
    going: Tensor
    condition: str | None = None
    appended: Sequence[Rows] = ()

    @cached_property
    def outputs(self) -> list[str]:
        return [info.name for info in self.body.output][self.condition is not None :]

    @cached_property
    def steps(self) -> list[Step]:
        """One trip. A host loop keeps these, so they refer to tensors by name alone."""
        # Only what a node reads stays live across a graph break, so a node hands the condition to `_leave`.
        hand = [NodeProto(op_type="Identity", input=[self.condition], output=[_CONDITION])] if self.condition else []
        split = partial(_split_state, f"{self.scope.path}/{self.label}")
        return [self.enter, split, *self.body.node, *hand, partial(_leave, bool(hand))]

    @cached_property
    def scanned(self) -> slice:
        """Where the scan outputs are among the `outputs`."""
        return slice(len(self.states), len(self.outputs) - len(self.appended))

    @cached_property
    def given(self) -> dict[str, Value]:
        own = {_LIMIT: self.limit, _OUTER_STATE: self.scope.env.get(RANDOM_STATE)}
        return {**initializers(self.body, self.scope.context.path), **self.operands, **own}

    @cached_property
    def starts(self) -> Tensor:
        return self.going if self.limit is None else self.going & (self.limit > 0)

    def results(self) -> tuple[Value, ...]:
        """The last states, and then each kind of row: stacked, or as a sequence if it is appended."""
        tracer, key = self.scope.tracer, self.scope.key(self.label)
        if isinstance(answer := tracer.env.get(key), list):
            results = answer[2:]
            if any(stack is None for stack in results[self.scanned]):
                results[self.scanned] = self._no_rows()
            return tuple(results)
        if key not in tracer.declined and Rows.LISTED not in self.appended:
            with _if_shapes_allow():
                made, end = self._as_region(key), self.scanned.stop
                sequences: list[Value] = [[[stack]] for stack in made[end:]]
                return (*made[:end], *sequences)
        outer = sorted(names_read(self.body.node).union(self.outputs, [self.condition or ""]) & self.scope.env.keys())
        inputs = {info.name for info in self.body.input}
        values = {**{name: self.scope.env[name] for name in outer if name not in inputs}, **self.given}
        fixed = {name: value for name, value in values.items() if is_fixed(value)}
        feeds = {_GOING: self.starts, _COUNT: scalar(0), **self.states}
        trips = Trips(
            self.steps,
            [_NEXT_GOING, _NEXT_COUNT, *self.outputs],
            fixed,
            feeds | {name: value for name, value in values.items() if name not in fixed},
            [Rows.STACKED] * len(self.outputs[self.scanned]) + [*self.appended],
            self.scope.context,
        )
        raise GraphBreak(key, trips)

    def _trip(self, count: Tensor, states: Sequence[Value]) -> Scope:
        scope = self.scope.within(
            self.label, {**self.given, _COUNT: count, **dict(zip(self.states, states, strict=True))}
        )
        scope.run_all(self.steps, ())
        return scope

    def _no_rows(self) -> list[Tensor]:
        """The scan outputs of no trips. They have their declared types, or else those that a first trip would give."""
        ports = list(map(port_of, self.body.output))[self.condition is not None :][self.scanned]
        if all(port.dtype and port.shape is not None for port in ports):
            return [ops.full([0, *(n if type(n) is int else 0 for n in x.shape or ())], 0, x.dtype) for x in ports]
        rows = map(self._trip(scalar(0), list(self.states.values())).lookup, self.outputs[self.scanned])
        return [ops.full([0, *row.shape], 0, row.dtype) for row in _tensors(list(rows))]

    def _as_region(self, key: str) -> tuple[Value, ...]:
        start, stops_early = [self.starts, *_tensors(list(self.states.values()))], [self.going]

        def step(count: Tensor, _: Tensor, *old: Tensor) -> list[Tensor]:
            scope = self._trip(count, old)
            new = _tensors([scope.lookup(name) for name in (_NEXT_GOING, *self.outputs)])
            stops_early.extend([_single(scope.lookup(self.condition))] if self.condition else [])
            if any(x.shape != y.shape for x, y in zip(old, new[1:], strict=False)):
                raise InvalidProgram("a state changes its shape")
            return new

        (region,), captures = regions({"step": step}, [scalar(0), *start])
        repeat, carried = partial(record, region, captures, start), 1 + len(start)
        if len(region.outputs) == len(start):
            return repeat(0, lambda _, going, *states: going)[2:]
        values, limit = self.scope.tracer.values, self._known_limit()
        if limit is not None and all(is_fixed(x) and values[x] for x in stops_early):
            return repeat(limit, lambda _, going, *states: going)[2:]
        # The count of rows is known only afterwards. Memory is planned for a guess, and a loop that fills it traps.
        row_bytes = sum(map(footprint, region.outputs[len(start) :]))
        bound = min(max(FIRST_ROOM // max(row_bytes, 1), 4) * self.scope.tracer.headroom, DEFAULT_BOUND)
        bound = bound if limit is None else max(min(bound, greatest(as_expr(limit), {})), 1)
        most = scalar(bound) if self.limit is None else ops.clip(self.limit, 0, bound)
        results = repeat(
            self._guess(key, most, bound) if most.varies else bound, lambda at, going, *_: going & (at < bound)
        )
        count = scalar(self._guess(key, results[0] + results[1].astype("int64"), bound))
        rows = ops.arange(self.scope.extent(ops.minimum(results[0], count), bound))
        return (*results[2:carried], *(ops.gather(table, rows) for table in results[carried:]))

    def _known_limit(self) -> Dim | None:
        if self.limit is None or self.limit.varies:
            return None
        limit = self.scope.number(self.limit)
        return limit if limit >= 0 else 0

    def _guess(self, key: str, count: Tensor, bound: int) -> Dim:
        size = self.scope.tracer.data_size(key, count, bound)
        self.scope.tracer.guesses.update(variables(size.expr))
        return size


def _split_state(path: str, scope: Scope) -> None:
    """Start a trip with a random state of its own, if the model has one."""
    if isinstance(outer := scope.env[_OUTER_STATE], Tensor):
        scope.env[RANDOM_STATE] = of_trip(outer, path, _single(scope.env[_COUNT]))


def _leave(conditional: bool, scope: Scope) -> None:
    """End a trip: count it, and work out whether another follows."""
    scope.env[_NEXT_COUNT] = count = _single(scope.env[_COUNT]) + 1
    going = _single(scope.env[_CONDITION]).astype("bool") if conditional else constant(True)
    scope.env[_NEXT_GOING] = going if scope.env[_LIMIT] is None else going & (count < scope.env[_LIMIT])


def _count_as(counter: Port, scope: Scope) -> None:
    scope.env[counter.name] = ops.reshape(scope.env[_COUNT], [1] if counter.shape else [])


def _append_to(body: GraphProto, old: str, new: str) -> NodeProto | None:
    """The node that makes a sequence `new` by appending to `old`, if the body has no other use for either."""
    returned = [info.name for info in body.output if info.name in (old, new)]
    match [node for node in body.node if names_read([node]) & {old, new}]:
        case [node] if name_of(node) == "SequenceInsert" and returned == [new] == list(node.output):
            return node if node.input[0] == old and not any(node.input[2:]) else None
    return None


def _with_rows(body: GraphProto, appends: Mapping[int, NodeProto]) -> GraphProto:
    """A body that gives the items which it appended to the states at some places as its last outputs instead."""
    kept = [info for at, info in enumerate(body.output, -1) if at not in appends]
    return GraphProto(
        node=[node for node in body.node if node not in appends.values()],
        input=body.input,
        output=[*kept, *(ValueInfoProto(name=node.input[1]) for node in appends.values())],
        initializer=body.initializer,
        sparse_initializer=body.sparse_initializer,
    )


def Loop(
    scope: Scope, limit: Value = None, going: Value = None, *initial: Value, body: GraphProto
) -> tuple[Value, ...]:
    carried, ports = len(initial), _ports(body, len(initial) + 2)
    fits = len(ports) == carried + 2 and len(body.output) > carried
    require(fits, "onnx_loop.1", f"the body must take a count, a condition and {carried} values, and give the last two")
    counter, condition, *states = ports
    # A sequence that is only appended to, as a Python list is exported, is no state: its items are rows.
    lists = {at: x for at, x in enumerate(initial) if isinstance(x, list)}
    appends = {at: node for at in lists if (node := _append_to(body, states[at].name, body.output[1 + at].name))}
    joined = {at for at, name in enumerate(scope.node.output) if name in scope.context.concatenated}
    made = _Loop(
        scope,
        "loop",
        _with_rows(body, appends) if appends else body,
        states={port.name: initial[at] for at, port in enumerate(states) if at not in appends},
        operands={condition.name: constant([True] if condition.shape else True)},
        enter=partial(_count_as, counter),
        limit=None if limit is None else _single(limit).astype("int64"),
        going=constant(True) if going is None else _single(going).astype("bool"),
        condition=body.output[0].name,
        appended=[Rows.EITHER if at in joined else Rows.LISTED for at in appends],
    ).results()
    results = list(made[: len(made) - len(appends)])
    for at, items in zip(appends, made[len(results) :], strict=True):
        assert isinstance(items, list)
        results.insert(at, [*lists[at], *items])
    return tuple(results)


def _slice_as(names: Sequence[str], scope: Scope) -> None:
    scope.env.update({name: ops.gather(scope.env[OWN + "all " + name], scope.env[_COUNT]) for name in names})


def Scan(
    scope: Scope, *inputs: Tensor, body: GraphProto, num_scan_inputs: int, **layout: Sequence[int]
) -> tuple[Value, ...]:
    batched = scope.opset < 9  # then the first input has the length of each sequence in a batch
    carried, names = len(inputs) - batched - num_scan_inputs, [x.name for x in _ports(body, len(inputs) - batched)]
    fits = num_scan_inputs > 0 and 0 <= carried <= len(body.output) and len(names) == carried + num_scan_inputs
    require(fits, "scan.1", f"the body must take {carried} values and {num_scan_inputs} slices, and give those values")

    def ways(tensors: Sequence[Tensor], side: str) -> list[tuple[Tensor, int, bool]]:
        """Each tensor, the axis that is scanned, and whether that goes backward."""
        axes = layout.get(f"scan_{side}_axes") or [0] * len(tensors)
        backward = layout.get("directions" if batched and side == "input" else f"scan_{side}_directions")
        backward = backward or [0] * len(tensors)
        require(len(axes) == len(backward) == len(tensors), "scan.2", f"each scan {side} needs one axis and direction")
        return [(x, axis_of(axis, x.ndim), bool(b)) for x, axis, b in zip(tensors, axes, backward, strict=True)]

    def scan(label: str, values: Sequence[Tensor]) -> list[Tensor]:
        xs = [moveaxis(ops.flip(x, axis) if back else x, axis, 0) for x, axis, back in ways(values[carried:], "input")]
        require(all(x.shape[0] == xs[0].shape[0] for x in xs), "scan.3", "the scan inputs differ in length")
        states = dict(zip(names[:carried], values, strict=False))
        operands = {OWN + "all " + name: x for name, x in zip(names[carried:], xs, strict=True)}
        enter, length = partial(_slice_as, names[carried:]), scalar(xs[0].shape[0])
        results = _tensors(_Loop(scope, label, body, states, operands, enter, length, constant(True)).results())
        stacks = ways(results[carried:], "output")
        return [*results[:carried], *(moveaxis(ops.flip(y, 0) if back else y, 0, axis) for y, axis, back in stacks)]

    if not batched:
        return tuple(scan("scan", inputs))
    require(inputs[0] is None, "scan.4", "sequence_lens, which only opset 8 has, is not supported")
    require(all(0 < x.shape[0] == inputs[-1].shape[0] for x in inputs[1:]), "scan.5", "the batch sizes differ")
    rows = [scan(f"scan {at}", [ops.gather(x, scalar(at)) for x in inputs[1:]]) for at in range(inputs[-1].shape[0])]
    return tuple(ops.concat([ops.expand_dims(y, 0) for y in column], 0) for column in zip(*rows, strict=True))


READERS: dict[str, Reader] = {"If": If, "Loop": Loop, "Scan": Scan, "SequenceMap": SequenceMap}
