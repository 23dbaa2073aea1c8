"""A region as a callable, which builds a variant for each range of sizes, layout, count of threads and frozen model."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from refcomp.compat.torch.calls import Argument, BoundCall, Feed, Result, memory_of
from refcomp.compat.torch.freezing import Freezer
from refcomp.compat.torch.layouts import Layout, as_stored
from refcomp.compat.torch.options import Options
from refcomp.compat.torch.partition import Cut, tensors_of
from refcomp.driver import compile_graph
from refcomp.driver.compiler import Compiler
from refcomp.frontend.torch import read
from refcomp.graph.sizes import around, duck_sizes, solve_sizes
from refcomp.graph.specialize import Entry, History, Inputs
from refcomp.runtime.kernel import MAX_VARIANTS, building
from refcomp.runtime.variant import Variant
from refcomp.spec.backend import Sizes
from refcomp.spec.expr import Buffer
from refcomp.spec.graph import Graph, trace
from refcomp.spec.ir import Func
from refcomp.support.errors import Error, InvalidProgram, TargetError

_MOST_CALLS = 256
Run = Callable[[Sequence[int], Sequence[Argument]], Sequence[torch.Tensor]]


class _Build(NamedTuple):
    """A variant, and what it was built for. `ports` are its inputs but the weights, with torch's order of axes."""

    variant: Variant
    threads: int
    ports: Sequence[Buffer]
    layouts: Sequence[Layout]


@dataclass
class _Builds:
    """What is compiled for any weights, or with those at the positions `fixed` as constants."""

    fixed: Sequence[int] = ()
    builds: deque[_Build] = field(default_factory=lambda: deque(maxlen=MAX_VARIANTS))
    calls: dict[Hashable, Run] = field(default_factory=dict)


def _kind(x: Argument) -> Hashable:
    return (x.shape, x.stride(), x.dtype, x.device, x.is_neg()) if isinstance(x, torch.Tensor) else x


def _sizes(ports: Sequence[Buffer], feeds: Sequence[Feed], graph: Func | Graph) -> Sizes:
    distinct = {(port.shape, feed.shape): port for port, feed in zip(ports, feeds, strict=True)}  # as a cache's layers
    return solve_sizes(list(distinct.values()), [shape for _, shape in distinct], graph.sizes)


class CompiledRegion:
    """Weights are read where they lie, so no write to one can be missed. If they are `frozen`, they are constants.

    Dynamo's guards hold the weights' types. `leave` is told why a region that does not build is left to torch.
    """

    __name__ = __qualname__ = "region"  # what FX calls it

    def __init__(self, cut: Cut, options: Options, frozen: bool, leave: Callable[[str], None]) -> None:
        self.cut, self.options, self.frozen, self.leave = cut, options, frozen and cut.weights > 0, leave
        self.names = [x.name for x in cut.module.graph.find_nodes(op="placeholder")]
        self.places = {name: at for at, name in enumerate(self.names)}
        outputs = cut.module.graph.output_node().args[0]
        self.results = [Result.of(*tensors_of(y)) for y in outputs[: len(outputs) - len(cut.updated)]]
        self._compiler = lru_cache(maxsize=8)(partial(options.compiler, cut.device))
        self.backend = self._compiler(torch.get_num_threads()).backend
        self.device = memory_of(self.backend, cut.device)
        self.weights = cut.weights if self.frozen or self.device == cut.device else 0
        self._any, self._frozen = _Builds(), Freezer(_Builds)

    def __call__(self, *args: Argument) -> Sequence[torch.Tensor]:
        if self.device.type == "cuda" and self.device.index != torch.cuda.current_device():
            with torch.cuda.device(self.device):
                return self(*args)
        weights = args[: self.weights]
        addresses = tuple(map(torch.Tensor.data_ptr, weights))
        builds = self._frozen(weights, addresses) if self.frozen else self._any
        key = (threads := torch.get_num_threads(), *map(_kind, args[self.weights :]))
        if (call := builds.calls.get(key)) is None:
            if len(builds.calls) >= _MOST_CALLS:
                builds.calls.clear()
            call = builds.calls[key] = self._bind(builds, threads, args)
        return call(() if self.frozen else addresses, args)

    def _feeds(self, ports: Sequence[Buffer], args: Sequence[Argument]) -> list[Feed]:
        return [Feed.of(x, at := self.places[x.name], args[at], self.device) for x in ports]

    def _bind(self, kept: _Builds, threads: int, args: Sequence[Argument]) -> Run:
        for variant, own_threads, ports, layouts in tuple(kept.builds):
            feeds = self._feeds(ports, args)
            if (own_threads, layouts) == (threads, [feed.layout for feed in feeds]):
                try:
                    sizes = _sizes(ports, feeds, variant.program)
                except Error:  # it is for other sizes
                    continue
                return BoundCall(variant, sizes, feeds, self.results, self.device)
        (compiler := self._compiler(threads)).require_present()
        try:
            if (build := self._build(compiler, threads, args, kept.fixed)) is None:
                return lambda weights, args: ()
        except (InvalidProgram, TargetError) as error:
            self.leave(str(error))
            return self._in_torch
        kept.builds.appendleft(build)
        sizes = _sizes(build.ports, feeds := self._feeds(build.ports, args), build.variant.program)
        return BoundCall(build.variant, sizes, feeds, self.results, self.device)

    @building()
    def _build(self, compiler: Compiler, threads: int, args: Sequence[Argument], fixed: Sequence[int]) -> _Build | None:
        """It reads the graph each time, so that no plain copy of frozen weights stays in memory."""
        constants = {self.names[at]: args[at] for at in fixed}
        aliases = {len(self.results) + at: self.names[x] for at, x in enumerate(self.cut.updated)}
        if not (graph := read(self.cut.module, constants, aliases)).outputs:
            return None
        first = 0 if self.frozen else self.weights
        graph = _specialized(graph, feeds := self._feeds(_ports(graph), args))
        layouts = {name: feed.layout for name, feed in zip(graph.input_names, feeds, strict=True)}
        layouts |= {f"y{at}": y.layout for at, y in enumerate(self.results)}
        layouts |= {y: layouts[x] for y, x in graph.aliases}
        variant = compile_graph(compiler, as_stored(graph, layouts))
        return _Build(variant, threads, _ports(graph)[first:], [feed.layout for feed in feeds[first:]])

    def _in_torch(self, weights: Sequence[int], args: Sequence[Argument]) -> Sequence[torch.Tensor]:
        results = self.cut.module(*args)
        for at, value in zip(self.cut.updated, results[len(self.results) :], strict=True):
            torch.Tensor.copy_(args[at], value)
        return results


def _ports(graph: Graph) -> list[Buffer]:
    return [x.but(name=name) for x, name in zip(graph.inputs, graph.input_names, strict=True)]


def _specialized(graph: Graph, feeds: Sequence[Feed]) -> Graph:
    """The graph for a range of sizes around those of some feeds."""
    if isinstance(graph.model, Entry):
        ports = zip(_ports(graph), feeds, strict=True)
        zeros = {x.name: np.broadcast_to(np.zeros((), x.dtype.numpy), feed.shape) for x, feed in ports}
        narrow = graph.model.specialize(Inputs(zeros), History()).program
        assert isinstance(narrow, Graph)
    else:
        narrow = around(graph, _sizes(_ports(graph), feeds, graph))
    merged = duck_sizes(narrow.inputs, _sizes(_ports(narrow), feeds, narrow))
    return narrow.like(*trace(narrow, sizes=merged)) if merged else narrow
