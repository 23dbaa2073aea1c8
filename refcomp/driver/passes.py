"""Takes a graph through layout, rewrites, fusion, rules, lowering and folding, to a graph of lowered kernels."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from refcomp.driver.compiler import Compiler, building
from refcomp.driver.kernel import overwrites
from refcomp.driver.plans import Variant
from refcomp.graph.checks import replay
from refcomp.graph.expansions import expanded
from refcomp.graph.folding import hoist, known_tensors, split_constants, with_constants
from refcomp.graph.fusion import fuse
from refcomp.graph.guards import drop_constant_guards
from refcomp.graph.layout import carry_layouts
from refcomp.graph.memory import own_outputs
from refcomp.graph.rewrites import apply_rewrites
from refcomp.graph.widening import widen_halves
from refcomp.runtime import kernel_cache
from refcomp.spec.addresses import footprint, shape_at
from refcomp.spec.backend import Outcome, Report
from refcomp.spec.data import Data
from refcomp.spec.expr import Var, const
from refcomp.spec.graph import Apply, Graph
from refcomp.spec.identifiers import Names
from refcomp.spec.ir import For, Func, Store, nest
from refcomp.spec.names import names
from refcomp.support import pages, progress
from refcomp.support.errors import InvalidProgram
from refcomp.support.pages import require_memory

SMALL_GRAPH = 1 << 18
"""The interpreter is quick on a graph whose calls touch fewer bytes than this, and starts sooner than a compiler."""

T = TypeVar("T")
Translation = tuple[Graph, Graph, Report, dict[str, Func]]
"""The lowered graph that runs once to fold constants, the one that runs at each call, the rules' report, and each
kernel as the rules got it, by name."""


def _is_small(graph: Graph) -> bool:
    return sum(footprint(buffer) for node in graph.nodes for buffer in node.inputs + node.results) < SMALL_GRAPH


def _replayed(before: Graph, after: Graph, what: str, compiler: Compiler, exact: bool = True) -> Graph:
    """With `check`, a pass replays each change that it makes; a small graph is then replayed whole as well."""
    if compiler.check and before != after and _is_small(before):
        replay(before, after, what, exact)
    return after


@dataclass(frozen=True)
class _Kernel:
    """A func of a graph after its rules: what packs its weights, if anything does, and the rest."""

    pack: Func | None
    scheduled: Func
    lowered: Func
    report: tuple[Outcome, ...]


def _kernel(func: Func, name: str, fixed: frozenset[str], by_hand: bool, compiler: Compiler) -> _Kernel:
    """In a func that operators made, only an index from the data can be at fault, and that is for a guard to trap.

    One that was written `by_hand` needs proofs.
    """
    scheduled = compiler.schedule(func, fixed) if by_hand else compiler.rules(func, fixed)
    kernel = scheduled.func.but(name=name)
    pack, kernel = (not kernel.lowered and hoist(kernel, fixed, compiler.check)) or (None, kernel)
    return _Kernel(pack, kernel, compiler.lower_kernel(kernel, func), scheduled.outcomes)


def _schedule(graph: Graph, compiler: Compiler, written: set[Any]) -> tuple[Graph, dict[_Kernel, Func]]:
    """Give each distinct kernel its rules, and make the packing of its weights a call of its own.

    Funcs with a body in `written` are a user's. Returns also each kernel, with the func that the rules got.
    """
    known, fresh = known_tensors(graph), graph.names()
    done: dict[Func, dict[frozenset[str], _Kernel]] = {}
    nodes: list[Apply] = []
    for node in progress.counted("scheduling kernel", graph.nodes):
        func = node.callee
        if not isinstance(func, Func) or node.results[0] in known:
            if isinstance(func, Func) and func.body in written:
                compiler.schedule(func)  # for its proofs
            nodes.append(node)
            continue
        given = {param.name: buffer for param, buffer in zip(func.params, node.arguments, strict=False)}
        fixed = frozenset(name for name, buffer in given.items() if buffer in known)
        if fixed not in done.setdefault(func, {}):
            name = fresh(func.name) if done[func] else func.name
            done[func][fixed] = compiler.until_lowered(partial(_kernel, func, name, fixed, func.body in written))
        pack, kernel = done[func][fixed].pack, done[func][fixed].scheduled
        if pack:
            sources = tuple(given[param.name] for param in pack.params if param.name in fixed)
            packed = pack.params[len(sources) :]
            given |= {param.name: param.but(name=fresh(f"{node.results[0].name}_packed")) for param in packed}
            nodes.append(Apply(pack, sources, tuple(given[param.name] for param in packed)))
        nodes.append(Apply(kernel, tuple(given[p.name] for p in kernel.params[: -len(node.results)]), node.results))
    return graph.but(nodes=tuple(nodes)), {kernel: func for func in done for kernel in done[func].values()}


def _lower_kernels(graph: Graph, compiler: Compiler, ready: Iterable[_Kernel] = ()) -> Graph:
    lowered: dict[Any, Func] = {kernel.scheduled: kernel.lowered for kernel in ready}
    funcs = dict.fromkeys(x.callee for x in graph.nodes if isinstance(x.callee, Func) and x.callee not in lowered)
    lowered |= {x: compiler.lower_kernel(x) for x in progress.counted("lowering kernel", funcs)}
    return graph.but(nodes=tuple(node.but(callee=lowered.get(node.callee, node.callee)) for node in graph.nodes))


def _host(early: Graph, compiler: Compiler) -> Compiler:
    """The compiler that folds constants."""
    name = "interp" if compiler.target.name == "interp" or _is_small(early) else "cpu"
    return Compiler.create(name, compiler.threads, strict=True, check=compiler.check)


@progress.doing("packing the weights")
def _folded(early: Graph, late: Graph, compiler: Compiler) -> Graph:
    # A packed weight may have padding that nothing writes. Zeros there let equal weights share their memory.
    require_memory("packing the constants", sum(map(footprint, early.outputs)))
    arrays = pages.zeros([(shape_at(y, {}), y.dtype.numpy) for y in early.outputs])
    if arrays:
        Variant(_host(early, compiler), early).run([], {}, into=arrays)
    graph = with_constants(late, early.outputs, arrays)
    kept = {id(data.array) for _, data in graph.constants}
    pages.release((data.array for _, data in early.constants), (array for array in arrays if id(array) not in kept))
    return graph


def _zeroed(node: Apply) -> Apply:
    """A call whose results start as zeros, as a kernel's do, unless its func provably writes them first."""
    if not isinstance(func := node.callee, Func) or func.lowered:
        return node
    for at in range(len(node.arguments), len(func.params)):
        if not overwrites(func, at):
            result, taken = func.params[at], Names(names(func))
            loops = [For(Var(taken("zero")), extent, ()) for extent in result.shape]
            fill = Store(result, tuple(loop.var for loop in loops), const(0, result.dtype))
            func = func.but(body=nest(loops, (fill,)) + func.body)
    return node.but(callee=func)


def fused(graph: Graph, compiler: Compiler) -> tuple[Graph, set[Any], dict[str, int]]:
    """The graph of the kernels that the rules get, the bodies that a user wrote, and how often each rewrite applied."""
    graph = graph.but(nodes=tuple(map(_zeroed, graph.nodes)))
    written = {node.callee.body for node in graph.nodes if isinstance(node.callee, Func)}
    graph = _replayed(graph, carry_layouts(graph, compiler.check), "the layout pass", compiler)
    wanted = {} if compiler.strict else compiler.backend.rewrites(compiler.target)
    graph, applied = apply_rewrites(graph, wanted, compiler.check, compiler.fast_math)
    if not compiler.strict and compiler.backend.keeps_float32(compiler.target):
        graph = _replayed(graph, widen_halves(graph), "keeping float32", compiler, exact=False)
    chains = None if compiler.strict else compiler.backend.chains(compiler.target)
    kernels = fuse(graph, compiler.check, chains)
    unfused = expanded(graph) if compiler.check and _is_small(graph) else graph
    return _replayed(unfused, kernels, "fusion", compiler, exact=chains is None), written, applied


def _translate(graph: Graph, compiler: Compiler) -> Translation:
    graph, written, applied = fused(graph, compiler)
    graph, kernels = _schedule(graph, compiler, written)
    rewrites = {f"rewrite {name}": (Outcome(f"applied to {count}"),) for name, count in applied.items()}
    report = rewrites | {kernel.scheduled.name: kernel.report for kernel in kernels}
    unscheduled = {kernel.scheduled.name: func for kernel, func in kernels.items()}
    early, late = split_constants(graph)
    early = _lower_kernels(early, _host(early, compiler))
    if compiler.check and _is_small(graph):
        _replayed(graph, _folded(early, late, compiler), "folding", compiler)
    return early, _lower_kernels(own_outputs(late), compiler, kernels), report, unscheduled


def remembered(key: str, weights: Iterable[Data], make: Callable[[], T], keeps: Callable[[T], bool] = bool) -> T:
    """What `make` gives, from the cache. That holds no `weights`: to pack them again is as quick as to read them."""
    by_digest = {data.digest: data for data in weights}

    class Writer(pickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            return item.digest if isinstance(item, Data) and item.digest in by_digest else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, digest: str) -> Data:
            return by_digest[digest]

    if entry := kernel_cache.load(key):
        return Reader(io.BytesIO(entry)).load()
    if keeps(made := make()):
        Writer(stream := io.BytesIO()).dump(made)
        kernel_cache.save(key, stream.getvalue())
    return made


def _cached(graph: Graph, compiler: Compiler) -> Translation:
    weights = (data for _, data in graph.constants)
    return remembered(f"graph {compiler.key}\n{graph!r}", weights, partial(_translate, graph, compiler))


@building()
@progress.doing("transforming the graph")
def lower(graph: Graph, compiler: Compiler) -> tuple[Graph, Report, dict[str, Func]]:
    """The graph of lowered kernels and views, the rule that each kernel took, and each as the rules got it."""
    for buffer, data in graph.constants:
        if data.array is None:
            raise InvalidProgram(f"the text gives only the digest of {buffer.name}; load the model that holds it")
    for result in (result for node in graph.nodes for result in node.results):
        compiler.require_memory(result.name, footprint(result, {var: (var.least, var.least) for var in graph.sizes}))
    keeps = compiler.caches(node.callee for node in graph.nodes if isinstance(node.callee, Func))
    early, late, report, unscheduled = (_cached if keeps else _translate)(graph.but(model=None), compiler)
    folded = _folded(early, late, compiler)
    return _replayed(folded, drop_constant_guards(folded), "dropping guards", compiler), report, unscheduled


def build_variant(graph: Graph, compiler: Compiler) -> Variant:
    """The graph, lowered and compiled."""

    def generate(lowered: tuple[Graph, Report, dict[str, Func]]) -> Variant:
        variant = Variant(compiler, *lowered)
        _ = variant.executable  # one that is planned in parts would otherwise first meet the code generator at a call
        return variant

    return compiler.until_built(partial(lower, graph), generate)
