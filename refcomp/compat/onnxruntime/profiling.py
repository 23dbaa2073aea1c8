"""A session's profile, as a file of Chrome's trace events with the fields that onnxruntime gives them."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

import onnx

from refcomp.runtime.variant import Timing
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Sizes
from refcomp.spec.expr import Buffer, variables
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Func
from refcomp.support.drafts import writing
from refcomp.support.errors import Error

MOST_EVENTS = 1_000_000
"""As in onnxruntime, later ones are dropped."""


class _Span(NamedTuple):
    """Something that a session did, with the native calls within it. Events are made of it only at the end."""

    name: str
    thread: int
    start: float
    end: float
    provider: str
    timings: Sequence[Timing]


def _types(buffers: Iterable[Buffer], sizes: Sizes) -> list[dict[str, Sequence[int]]]:
    def name(x: Buffer) -> str:
        return onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype.numpy)).lower()

    return [{name(x): shape_at(x, sizes)} for x in buffers if all(var.name in sizes for var in variables(x.shape))]


class Trace:
    """Gathers spans from any thread until `end` writes them."""

    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter()
        self._name = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._path = os.path.abspath(self._name)
        if not os.path.isdir(os.path.dirname(self._path)):
            raise Error(f"profile_file_prefix must start with a folder that exists, and {prefix!r} does not")
        self._spans: list[_Span] = []
        self._count, self._ended = 0, False

    @contextmanager
    def span(self, name: str, provider: str = "") -> Iterator[list[Timing] | None]:
        """Around some work. Gives the list for the timings of its native calls, or None if the trace is over."""
        timings, start, wanted = list[Timing](), time.perf_counter(), not self._ended and self._count < MOST_EVENTS
        try:
            yield timings if wanted else None
        finally:
            if wanted:
                self._count += 1 + sum(len(timing.seconds) for timing in timings)
                self._spans.append(
                    _Span(name, threading.get_native_id(), start, time.perf_counter(), provider, timings)
                )

    def _events(self, span: _Span) -> Iterator[dict[str, object]]:
        def event(kind: str, name: str, start: float, end: float, **args: object) -> dict[str, object]:
            first, last = (round(1e6 * (moment - self._origin)) for moment in (start, end))
            where = {"cat": kind, "pid": os.getpid(), "tid": span.thread}
            return where | {"dur": last - first, "ts": first, "ph": "X", "name": name, "args": args}

        yield event("Session", span.name, span.start, span.end)
        for program, sizes, start, seconds in span.timings:
            assert isinstance(program, Graph)
            calls = [(node, node.callee.name) for node in program.walk() if isinstance(node.callee, Func)]
            for at, ((node, name), taken) in enumerate(zip(calls, seconds, strict=False)):
                if taken:  # a branch that was not taken has none
                    ends = {"input_type_shape": _types(node.inputs, sizes)}
                    ends["output_type_shape"] = _types(node.results, sizes)
                    facts = {"op_name": name, "provider": span.provider, "node_index": str(at), **ends}
                    yield event("Node", f"{node.results[0].name}_kernel_time", start, start := start + taken, **facts)

    def end(self) -> str:
        """Write the file and give its name, or "" if that has been done."""
        if self._ended:
            return ""
        events = [json.dumps(event) for span in tuple(self._spans) for event in self._events(span)]
        with writing(self._path) as (stream,):
            stream.write(("[\n" + ",\n".join(events) + "\n]\n").encode())
        self._ended, self._spans = True, []
        return self._name
