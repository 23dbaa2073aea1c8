"""Readers of the operators that hold graphs. Most are traced in place; the host runs a loop's body for each trip."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto

from refcomp.frontend.onnx.protos import Port, initializers, names_read
from refcomp.frontend.onnx.scope import Scope
from refcomp.frontend.onnx.segments import Segment
from refcomp.ops.base import axis_of, require
from refcomp.spec.data import constant
from refcomp.spec.tensor import Tensor

Step = Callable[[dict[str, Any]], list[Any]]
"""Runs a body on inputs by name."""


def If(scope: Scope, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto) -> tuple[Any, ...]:
    return scope.inline(then_branch if scope.known(condition, pin_sources=False).item() else else_branch)


def SequenceMap(scope: Scope, *inputs: Any, body: GraphProto) -> tuple[Any, ...]:
    columns = [each if isinstance(each, list) else [each] * len(inputs[0]) for each in inputs]
    require(len(set(map(len, columns))) == 1, "sequence_map.1", "the sequences differ in length")
    rows = [scope.inline(body, row) for row in zip(*columns, strict=True)]
    return tuple([row[place] for row in rows] for place in range(len(body.output)))


def _ports(body: GraphProto, count: int) -> list[Port]:
    """The inputs of a body that is given `count` values. Before IR version 4, its initializers are listed too."""
    stored = {tensor.name for tensor in body.initializer} if len(body.input) > count else set()
    return [Port.of(info) for info in body.input if info.name not in stored]


def _repeat(scope: Scope, body: GraphProto, needs: Any, drive: Callable[..., Any], fixed: dict[str, Any]) -> Any:
    """What `drive` gives, when the host calls it with a Step and the values of `needs`."""
    outputs, fixed = [info.name for info in body.output], fixed | initializers(body, scope.context.path)
    outer = sorted(names_read(body.node).union(outputs).difference(fixed, (info.name for info in body.input)))
    captured = {name: scope.env[name] for name in outer if name in scope.env}
    fixed |= {name: value for name, value in captured.items() if scope.tracer.is_fixed(value)}
    captured = {name: value for name, value in captured.items() if name not in fixed}
    segment = Segment(scope.context, list(body.node), outputs, fixed, inner=True)

    def resume(values: Any, run: Callable[..., list[Any]]) -> tuple[Any, ...]:
        around = dict(zip(captured, values[0], strict=True))
        return tuple(drive(lambda feeds: run(segment, around | feeds), *values[1]))

    return scope.on_host([list(captured.values()), needs], resume)


def _stacked(rows: Sequence[Sequence[Any]], ports: Sequence[Port], probe: Callable[[], Any]) -> list[np.ndarray]:
    """Each trip's scan outputs, joined. With no trips they have their declared types, or else those of a `probe`."""
    if not rows and all(port.dtype and port.shape is not None for port in ports):
        shapes = [[n if type(n) is int else 0 for n in port.shape or ()] for port in ports]
        return [np.empty((0, *shape), p.dtype and p.dtype.numpy) for shape, p in zip(shapes, ports, strict=True)]
    columns = list(zip(*(rows or [probe()]), strict=True))
    for port, column in zip(ports, columns, strict=True):
        alike = all(isinstance(part, np.ndarray) and part.shape == column[0].shape for part in column)
        require(alike, "loop.2", f"the scan output {port.name} must be a tensor with one shape on every trip")
    return [np.stack(column)[: len(rows)] for column in columns]


def Loop(scope: Scope, limit: Any = None, going: Any = None, *initial: Any, body: GraphProto) -> tuple[Any, ...]:
    carried, ports = len(initial), _ports(body, len(initial) + 2)
    fits = len(ports) == carried + 2 and len(body.output) > carried
    require(fits, "loop.1", f"the body must take a count, a condition and {carried} values, and give the last two")
    (counter, condition, *state), scans = ports, list(map(Port.of, body.output[carried + 1 :]))

    def drive(step: Step, limit: Any, going: Any, *values: Any) -> list[Any]:
        def trip(number: int) -> list[Any]:
            feeds = {port.name: value for port, value in zip(state, values, strict=True)}
            return step(feeds | {counter.name: np.full((1,) if counter.shape else (), number, np.int64)})

        rows = []
        for number in count() if limit is None else range(_single(limit)):
            if going is not None and not _single(going):
                break
            going, *results = trip(number)
            values = tuple(results[:carried])
            rows.append(results[carried:])
        return [*values, *_stacked(rows, scans, lambda: trip(0)[carried + 1 :])]

    holds = {condition.name: constant([True] if condition.shape else True)}
    return _repeat(scope, body, [limit, going, *initial], drive, holds)


def _single(value: Any) -> int:
    require(np.size(value) == 1, "loop.3", f"a trip count or condition must be one number, not {np.size(value)}")
    return int(np.asarray(value).item())


def Scan(scope: Scope, *inputs: Any, body: GraphProto, num_scan_inputs: int, **layout: Any) -> tuple[Any, ...]:
    batched = scope.opset < 9  # then the first input has the length of each sequence in a batch
    carried, names = len(inputs) - batched - num_scan_inputs, [x.name for x in _ports(body, len(inputs) - batched)]
    fits = num_scan_inputs > 0 and 0 <= carried <= len(body.output) and len(names) == carried + num_scan_inputs
    require(fits, "scan.1", f"the body must take {carried} values and {num_scan_inputs} slices, and give those values")
    scans = list(map(Port.of, body.output[carried:]))

    def each(arrays: Sequence[np.ndarray], side: str) -> Any:
        axes = layout.get(f"scan_{side}_axes") or [0] * len(arrays)
        backward = layout.get("directions" if batched and side == "input" else f"scan_{side}_directions")
        backward = backward or [0] * len(arrays)
        require(len(axes) == len(backward) == len(arrays), "scan.2", f"each scan {side} needs one axis and direction")
        return [(x, axis_of(axis, x.ndim), -1 if b else 1) for x, axis, b in zip(arrays, axes, backward, strict=True)]

    def drive(step: Step, *values: Any) -> list[Any]:
        state, rows = values[:carried], []
        sources = [np.moveaxis(x, axis, 0)[::way] for x, axis, way in each(values[carried:], "input")]
        require(len(set(map(len, sources))) == 1, "scan.3", "the scan inputs differ in length")

        def trip(slices: Sequence[Any]) -> list[Any]:
            return step(dict(zip(names, (*state, *slices), strict=True)))

        for at in range(len(sources[0])):
            results = trip([x[at, ...] for x in sources])
            state = tuple(results[:carried])
            rows.append(results[carried:])
        joined = _stacked(rows, scans, lambda: trip([np.zeros(x.shape[1:], x.dtype) for x in sources])[carried:])
        return [*state, *(np.moveaxis(y[::way], 0, axis) for y, axis, way in each(joined, "output"))]

    def drive_batch(step: Step, *values: Any) -> list[Any]:
        rows = [drive(step, *(x[at, ...] for x in values)) for at in range(len(values[-1]))]
        return list(map(np.stack, zip(*rows, strict=True)))

    if batched:
        require(inputs[0] is None, "scan.4", "sequence_lens, which only opset 8 has, is not supported")
        require(all(0 < x.shape[0] == inputs[-1].shape[0] for x in inputs[1:]), "scan.5", "the batch sizes differ")
    return _repeat(scope, body, list(inputs[batched:]), drive_batch if batched else drive, {})


READERS: dict[str, Callable[..., Any]] = {"If": If, "Loop": Loop, "Scan": Scan, "SequenceMap": SequenceMap}
