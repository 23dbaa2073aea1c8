"""Gives each distinct kernel of a fused graph its rules and its lowering passes."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import partial

from refcomp.driver.compiler import Compiler
from refcomp.graph.folding import hoist, known_tensors
from refcomp.runtime.memo import memoized
from refcomp.spec.backend import Outcome
from refcomp.spec.graph import Apply, Graph, aliases_of
from refcomp.spec.identifiers import Names
from refcomp.spec.ir import Body, Func
from refcomp.spec.limits import measure
from refcomp.support import progress, workers
from refcomp.support.findings import Findings, collect, note

_Call = tuple[Func, frozenset[str]]
"""A kernel, and those of its parameters that are constants."""


@dataclass(frozen=True)
class KernelStages:
    """A kernel as the rules got it, as they left it, and lowered. `pack` is what they split off for its weights."""

    source: Func
    pack: Func | None
    scheduled: Func
    lowered: Func
    report: tuple[Outcome, ...]
    findings: Findings = ()
    """With `check`, those of the replays that lead from `source` to `lowered`."""

    def named(self, name: str) -> KernelStages:
        """The same stages for a kernel of another name."""
        if name == self.scheduled.name:
            return self
        pack = self.pack and self.pack.but(name=f"{name}_pack")
        return replace(self, pack=pack, scheduled=self.scheduled.but(name=name), lowered=self.lowered.but(name=name))


def fixed_params(node: Apply, func: Func, known: Container[object]) -> frozenset[str]:
    """The parameters that the rules may pack at build time. One that a result starts as must stay as it is."""
    constants = frozenset(param.name for param, x in zip(func.params, node.inputs, strict=False) if x in known)
    return constants.difference(aliases_of(func).values())


def _stages(func: Func, fixed: frozenset[str], by_hand: bool, compiler: Compiler) -> KernelStages:
    # In a func that operators made, only an index from the data can be at fault, and that is for a guard to trap.
    # One that was written by hand needs proofs.
    scheduled = compiler.schedule(func, fixed) if by_hand else compiler.rules(func, fixed)
    kernel = scheduled.func
    pack, kernel = (not kernel.lowered and hoist(kernel, fixed, compiler.check)) or (None, kernel)
    return KernelStages(func, pack, kernel, compiler.lower_kernel(kernel, func), scheduled.outcomes)


def _cached_stages(func: Func, fixed: frozenset[str], by_hand: bool, compiler: Compiler) -> KernelStages:
    """Any model that has this kernel, under any name, finds it in the cache."""

    def make() -> KernelStages:
        stages, found = collect(lambda: compiler.until_lowered(partial(_stages, func, fixed, by_hand)))
        return replace(stages, findings=found)

    if not compiler.caches([func]):
        return make()
    keyed = func if compiler.winners else func.but(name="")
    return memoized(f"kernel {compiler.key} {sorted(fixed)} {by_hand}\n{keyed!r}", (), make)


def _distinct_stages(
    calls: Iterable[_Call], compiler: Compiler, by_hand: Container[Body], fresh: Names
) -> dict[_Call, KernelStages]:
    distinct = list(dict.fromkeys(calls))
    jobs = [partial(_cached_stages, func, fixed, func.body in by_hand, compiler) for func, fixed in distinct]
    made = workers.gather("scheduling kernel", jobs, [measure(func)[0] for func, _ in distinct])
    found, seen = {}, set()
    for (func, fixed), stages in zip(distinct, made, strict=True):
        found[func, fixed] = replace(stages, source=func).named(fresh(func.name) if func in seen else func.name)
        seen.add(func)
        note(*stages.findings)
    return found


def schedule_kernels(graph: Graph, compiler: Compiler, by_hand: Container[Body]) -> tuple[Graph, list[KernelStages]]:
    """The graph of scheduled kernels, in which the packing of each one's weights is a call of its own."""
    known, fresh = known_tensors(graph), graph.names()
    calls: dict[Apply, _Call] = {}
    for node in graph.nodes:
        if isinstance(func := node.callee, Func) and node.results[0] not in known:
            calls[node] = func, fixed_params(node, func, known)
        elif isinstance(func, Func) and func.body in by_hand:
            compiler.schedule(func)  # for its proofs
    done = _distinct_stages(calls.values(), compiler, by_hand, fresh)
    nodes: list[Apply] = []
    for node in graph.nodes:
        if node not in calls:
            nodes.append(node)
            continue
        func, fixed = calls[node]
        given = {param.name: buffer for param, buffer in zip(func.params, node.inputs, strict=False)}
        pack, kernel = done[func, fixed].pack, done[func, fixed].scheduled
        if pack:
            sources = tuple(given[param.name] for param in pack.params if param.name in fixed)
            packed = pack.params[len(sources) :]
            given |= {param.name: param.but(name=fresh(f"{node.results[0].name}_packed")) for param in packed}
            nodes.append(Apply(pack, sources, tuple(given[param.name] for param in packed)))
        nodes.append(Apply(kernel, tuple(given[p.name] for p in kernel.params[: -len(node.results)]), node.results))
    return graph.but(nodes=tuple(nodes)), list(done.values())


def lower_kernels(graph: Graph, compiler: Compiler, ready: Iterable[KernelStages] = ()) -> Graph:
    """The graph with each of its funcs lowered."""
    lowered = {kernel.scheduled: kernel.lowered for kernel in ready}
    rest = [func for func in graph.funcs if func not in lowered]
    return graph.with_funcs(lowered | {x: compiler.lower_kernel(x) for x in progress.counted("lowering kernel", rest)})
