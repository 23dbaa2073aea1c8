"""The pipeline of a graph. `lower_graph`, `_translate` and `fused` are its passes, in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from refcomp.driver import packing
from refcomp.driver.compiler import Compiler
from refcomp.driver.kernels import lower_kernels, schedule_kernels
from refcomp.graph.aliases import in_place, place_copies, zeroed
from refcomp.graph.checks import replay
from refcomp.graph.expansions import expanded
from refcomp.graph.folding import known_tensors, split_constants
from refcomp.graph.fusion import fuse
from refcomp.graph.guards import drop_constant_guards
from refcomp.graph.layout import carry_layouts
from refcomp.graph.regions import has_control_flow, map_blocks
from refcomp.graph.rewrites import apply_rewrites
from refcomp.graph.widening import widen_halves
from refcomp.runtime.kernel import building
from refcomp.runtime.memo import memoized
from refcomp.runtime.variant import Lowered
from refcomp.spec.addresses import footprint
from refcomp.spec.backend import Outcome, Report
from refcomp.spec.graph import Graph, collect_traces
from refcomp.spec.identifiers import Names
from refcomp.spec.ir import Body, Func
from refcomp.support import progress, workers
from refcomp.support.errors import InvalidProgram, Trap
from refcomp.support.findings import Findings, collect, note
from refcomp.support.locks import lazy_import

SMALL_GRAPH = 1 << 18
"""The interpreter is quick on a graph whose calls touch fewer bytes than this, and starts sooner than a compiler."""
_SECONDS_A_CALL = 0.03
"""About how long the kernels take to build, for each call that is unlike the others."""
_CHECK_FACTOR = 5


class _Translation(NamedTuple):
    """A basic block of lowered kernels in two parts: one folds constants, and the other runs at each call."""

    early: Graph
    late: Graph
    rewrites: Counter[str]
    report: Report
    sources: dict[str, Func]
    replays: dict[str, Findings]


@building()
@progress.doing("transforming the graph")
def lower_graph(graph: Graph, compiler: Compiler) -> Lowered:
    """The graph of lowered kernels, views and control flow."""
    rewrites, report, sources, fresh = Counter[str](), dict[str, Sequence[Outcome]](), dict[str, Func](), Names(())
    replays = dict[str, Findings]()

    def lower_block(block: Graph) -> Graph:
        _require_buildable(block, compiler)
        try:
            made = _cached(block, compiler)
            folded = _folded(made.early, made.late, compiler)
        except Trap:
            if not has_control_flow(graph):
                raise
            made = _translate(
                block, compiler, fold=False
            )  # the block may never run, so its trap must wait until it does
            folded = made.late
        block = _replayed(folded, drop_constant_guards(folded), "dropping guards", compiler)
        names = {name: fresh(name) for name in dict.fromkeys([*made.report, *(func.name for func in block.funcs)])}
        rewrites.update(made.rewrites)
        report.update((names[name], outcomes) for name, outcomes in made.report.items())
        sources.update((names[name], func) for name, func in made.sources.items())
        replays.update((names[name], found) for name, found in made.replays.items())
        return block.with_funcs({x: x.but(name=names[x.name]) for x in block.funcs if x.name != names[x.name]})

    lowered = _with_copies(map_blocks(_values(graph, compiler), lower_block).but(aliases=graph.aliases), compiler)
    applied = {f"rewrite {name}": (Outcome(f"applied to {count}"),) for name, count in rewrites.items()}
    return Lowered(lowered, {**applied, **report}, sources, replays)


def _translate(graph: Graph, compiler: Compiler, fold: bool = True) -> _Translation:
    # Workers start while the graph's passes run.
    seconds = _SECONDS_A_CALL * (_CHECK_FACTOR if compiler.check else 1)
    workers.expect(seconds * len({(node.callee, node.results[0].shape) for node in graph.nodes}))
    graph, by_hand, rewrites = fused(graph, compiler)
    graph, kernels = schedule_kernels(graph, compiler, by_hand)
    early, late = split_constants(graph) if fold else (Graph("constants", (), (), (), (), (), ()), graph)
    early = _with_copies(lower_kernels(early, host := _host(early, compiler)), host)
    if compiler.check and _is_small(graph):
        _replayed(graph, _folded(early, late, compiler), "folding", compiler)
    report, sources = ({x.scheduled.name: x.report for x in kernels}, {x.scheduled.name: x.source for x in kernels})
    compiler.anticipate((late := lower_kernels(late, compiler, kernels)).funcs)
    return _Translation(early, late, rewrites, report, sources, {x.scheduled.name: x.findings for x in kernels})


def fused(graph: Graph, compiler: Compiler) -> tuple[Graph, set[Body], Counter[str]]:
    """A basic block as the kernels that the rules get, the bodies that a user wrote, and each rewrite's count."""
    graph = graph.but(nodes=tuple(map(zeroed, graph.nodes)))
    backend, target, by_hand = compiler.backend, compiler.target, {func.body for func in graph.funcs}
    graph = _replayed(graph, carry_layouts(graph, compiler.check), "the layout pass", compiler)
    wanted = {} if compiler.strict else backend.rewrites(target)
    graph, applied = apply_rewrites(graph, wanted, compiler.check, compiler.fast_math)
    graph = _widened(graph, compiler)
    chains = None if compiler.strict else backend.chains(target)
    forms = backend.largest_scores(target), backend.convolves_planes(target), backend.gpu_threads
    kernels = fuse(graph, compiler.check, chains, *forms)
    if backend.gpu_threads:
        with lazy_import():  # it recognises matmuls as the rules do, which a warm load does not import
            from refcomp.graph.coalescing import coalesce_rows
        kernels = coalesce_rows(kernels, by_hand, compiler.check)
    known = known_tensors(kernels)
    kernels = kernels.but(nodes=tuple(in_place(node, known, by_hand) for node in kernels.nodes))
    unfused = expanded(graph) if compiler.check and _is_small(graph) else graph
    return _replayed(unfused, kernels, "fusion", compiler, exact=chains is None), by_hand, applied


def _values(graph: Graph, compiler: Compiler) -> Graph:
    """The graph that is cut into blocks. It knows nothing of storage, and float32 crosses from block to block."""
    graph = graph.but(aliases=(), model=None)
    return _widened(graph, compiler) if has_control_flow(graph) else graph


def blocks(graph: Graph, compiler: Compiler) -> list[Graph]:
    """The basic blocks that `lower_graph` would translate."""
    found: list[Graph] = []

    def keep(block: Graph) -> Graph:
        found.append(block)
        return block

    map_blocks(_values(graph, compiler), keep)
    return found


def _widened(graph: Graph, compiler: Compiler) -> Graph:
    if compiler.strict or not compiler.backend.keeps_float32(compiler.target):
        return graph
    return _replayed(graph, widen_halves(graph), "keeping float32", compiler, exact=False)


def _with_copies(graph: Graph, compiler: Compiler) -> Graph:
    return place_copies(graph, lambda copy: compiler.lower(copy).func)


def _require_buildable(graph: Graph, compiler: Compiler) -> None:
    for buffer, data in graph.constants:
        if data.array is None:
            raise InvalidProgram(f"the text gives only the digest of {buffer.name}; load the model that holds it")
    for result in (result for node in graph.nodes for result in node.results):
        compiler.require_memory(result.name, footprint(result, {var: (var.least, var.least) for var in graph.sizes}))


def _cached(graph: Graph, compiler: Compiler) -> _Translation:
    translate = partial(collect, partial(_translate, graph, compiler), shared=True)
    if compiler.caches(graph.funcs):
        weights = [data for _, data in graph.constants]
        made, found = memoized(f"graph {compiler.key}\n{graph!r}", weights, translate)
    else:
        made, found = translate()
    note(*found)
    return made


def _is_small(graph: Graph) -> bool:
    return sum(footprint(buffer) for node in graph.walk() for buffer in node.inputs + node.results) < SMALL_GRAPH


def _replayed(before: Graph, after: Graph, what: str, compiler: Compiler, exact: bool = True) -> Graph:
    """With `check`, a pass replays each change that it makes; a small graph is then replayed whole as well."""
    collect_traces(before)
    if compiler.check and before != after and _is_small(before):
        replay(before, after, what, exact)
    return after


def _host(early: Graph, compiler: Compiler) -> Compiler:
    """The compiler that folds constants."""
    name = "interp" if compiler.backend.interprets or _is_small(early) else "cpu"
    return Compiler.create(name, compiler.threads, strict=True, check=compiler.check)


def _folded(early: Graph, late: Graph, compiler: Compiler) -> Graph:
    return packing.fold(early, late, _host(early, compiler), compiler.caches(early.funcs))
