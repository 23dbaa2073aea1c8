"""Gives each distinct kernel of a fused graph its rules and its lowering passes."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import partial

from refcomp.driver.compiler import Compiler
from refcomp.graph.folding import hoist, known_tensors
from refcomp.spec.backend import Outcome
from refcomp.spec.graph import Apply, Graph, aliases_of
from refcomp.spec.ir import Body, Func
from refcomp.support import progress


@dataclass(frozen=True)
class KernelStages:
    """A kernel as the rules got it, as they left it, and lowered. `pack` is what they split off for its weights."""

    source: Func
    pack: Func | None
    scheduled: Func
    lowered: Func
    report: tuple[Outcome, ...]


def fixed_params(node: Apply, func: Func, known: Container[object]) -> frozenset[str]:
    """The parameters that the rules may pack at build time. One that a result starts as must stay as it is."""
    constants = frozenset(param.name for param, x in zip(func.params, node.inputs, strict=False) if x in known)
    return constants.difference(aliases_of(func).values())


def _stages(func: Func, name: str, fixed: frozenset[str], by_hand: bool, compiler: Compiler) -> KernelStages:
    # In a func that operators made, only an index from the data can be at fault, and that is for a guard to trap.
    # One that was written by hand needs proofs.
    scheduled = compiler.schedule(func, fixed) if by_hand else compiler.rules(func, fixed)
    kernel = scheduled.func.but(name=name)
    pack, kernel = (not kernel.lowered and hoist(kernel, fixed, compiler.check)) or (None, kernel)
    return KernelStages(func, pack, kernel, compiler.lower_kernel(kernel, func), scheduled.outcomes)


def schedule_kernels(graph: Graph, compiler: Compiler, by_hand: Container[Body]) -> tuple[Graph, list[KernelStages]]:
    """The graph of scheduled kernels, in which the packing of each one's weights is a call of its own."""
    known, fresh = known_tensors(graph), graph.names()
    done: dict[Func, dict[frozenset[str], KernelStages]] = {}
    nodes: list[Apply] = []
    for node in progress.counted("scheduling kernel", graph.nodes):
        func = node.callee
        if not isinstance(func, Func) or node.results[0] in known:
            if isinstance(func, Func) and func.body in by_hand:
                compiler.schedule(func)  # for its proofs
            nodes.append(node)
            continue
        given = {param.name: buffer for param, buffer in zip(func.params, node.inputs, strict=False)}
        if (fixed := fixed_params(node, func, known)) not in done.setdefault(func, {}):
            name = fresh(func.name) if done[func] else func.name
            done[func][fixed] = compiler.until_lowered(partial(_stages, func, name, fixed, func.body in by_hand))
        pack, kernel = done[func][fixed].pack, done[func][fixed].scheduled
        if pack:
            sources = tuple(given[param.name] for param in pack.params if param.name in fixed)
            packed = pack.params[len(sources) :]
            given |= {param.name: param.but(name=fresh(f"{node.results[0].name}_packed")) for param in packed}
            nodes.append(Apply(pack, sources, tuple(given[param.name] for param in packed)))
        nodes.append(Apply(kernel, tuple(given[p.name] for p in kernel.params[: -len(node.results)]), node.results))
    return graph.but(nodes=tuple(nodes)), [kernel for kernels in done.values() for kernel in kernels.values()]


def lower_kernels(graph: Graph, compiler: Compiler, ready: Iterable[KernelStages] = ()) -> Graph:
    """The graph with each of its funcs lowered."""
    lowered = {kernel.scheduled: kernel.lowered for kernel in ready}
    rest = [func for func in graph.funcs if func not in lowered]
    return graph.with_funcs(lowered | {x: compiler.lower_kernel(x) for x in progress.counted("lowering kernel", rest)})
