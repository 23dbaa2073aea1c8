"""Moves work on constants to build time: whole calls, and the loop nests within a kernel that pack its weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from functools import lru_cache

import numpy as np

from refcomp.graph.memory import most_bytes
from refcomp.spec.data import Data
from refcomp.spec.expr import Buffer, Layout, Load, variables
from refcomp.spec.graph import Apply, Graph
from refcomp.spec.ir import Alloc, Call, Func, Stmt, Tile, statements, written
from refcomp.spec.node import walk

MAX_GROWTH = 16
SMALL_BYTES = 1 << 20


def worth_folding(inputs: Sequence[Buffer], results: Sequence[Buffer]) -> bool:
    """Whether results computed from constants have a fixed size, and are not far larger than those."""
    if variables([extent for result in results for extent in result.shape]):
        return False
    return sum(map(most_bytes, results)) <= max(SMALL_BYTES, MAX_GROWTH * sum(map(most_bytes, inputs)))


@lru_cache(maxsize=256)
def replay_once(before: Func, after: Func, what: str) -> None:
    """Hold an exact change against the gate. A model repeats most of them in every layer."""
    if before != after:
        from refcomp.gate import replay

        replay(before, after, True, what)


def known_tensors(graph: Graph) -> set[Buffer]:
    """The constants, and the results that can be worked out from them at build time."""
    known = {buffer for buffer, _ in graph.constants}
    for node in graph.nodes:
        sized = isinstance(node.callee, Func) and node.callee.sizes
        if known.issuperset(node.inputs) and not sized and worth_folding(node.inputs, node.results):
            known.update(node.results)
    return known


def _part(graph: Graph, nodes: Sequence[Apply], outputs: tuple[Buffer, ...]) -> tuple[Graph, set[Buffer]]:
    """The graph of those of `nodes` that `outputs` need, and every tensor that it reads."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.inputs)
            kept.append(node)
    constants = tuple(pair for pair in graph.constants if pair[0] in needed)
    return graph.but(constants=constants, nodes=tuple(kept[::-1]), outputs=outputs), needed


def split_constants(graph: Graph) -> tuple[Graph, Graph]:
    """A graph of kernels and views as two: one with no inputs, and the rest, which `with_constants` completes."""
    known = known_tensors(graph)
    folded = [y for node in graph.nodes if isinstance(node.callee, Func) for y in node.results if y in known]
    skipped = set(folded)
    late, read = _part(graph, [node for node in graph.nodes if node.results[0] not in skipped], graph.outputs)
    early = _part(graph, graph.nodes, tuple(y for y in folded if y in read))[0]
    names = tuple(y.name for y in early.outputs)
    return early.but(name="constants", inputs=(), input_names=(), output_names=names), late


def with_constants(late: Graph, buffers: Sequence[Buffer], arrays: Sequence[np.ndarray]) -> Graph:
    """A graph with more constants. It keeps the arrays, so nothing else may write them."""
    return late.but(constants=(*late.constants, *zip(buffers, map(Data.of, arrays), strict=True)))


def _read(body: Iterable[Stmt]) -> set[Buffer]:
    return {node.buffer for node in walk(body) if isinstance(node, Load | Tile)}


def hoist(func: Func, constants: Set[str], check: bool = False) -> tuple[Func, Func] | None:
    """Split off the top-level nests that fill scratch from the parameters named in `constants` alone.

    The first func takes those and gives the scratch. The second takes the scratch before the other parameters.
    """
    plain = {b for b in func.scratch if b.scope == "global" and b.layout == Layout() and not variables(b.shape)}
    known = {param for param in func.params if param.name in constants}
    early: list[Stmt] = []
    late: list[Stmt] = []
    for place, nest in enumerate(func.body):
        others = [*late, *func.body[place + 1 :]]
        own, inside = written(nest), statements(nest)
        filled = own - {stmt.buffer for stmt in inside if isinstance(stmt, Alloc)}
        fixed = _read([nest]) <= known | own and not any(var.bound is not None for var in variables(nest))
        alone = filled <= plain and not filled & (written(others) | _read(late))
        if fixed and alone and _read([nest]) & known and not any(isinstance(stmt, Call) for stmt in inside):
            known |= filled
            early.append(nest)
        else:
            late.append(nest)
    needed = _read(late)
    packed = tuple(buffer for buffer in func.scratch if buffer in known and buffer in needed)
    if not packed:
        return None
    sources = tuple(param for param in func.params if param in _read(early))
    first = Func(
        f"{func.name}_pack", sources + packed, tuple(early), tuple(b for b in func.scratch if b in known - needed)
    )
    params = tuple(param for param in func.params if param in needed or param not in known)
    rest = func.but(params=packed + params, body=tuple(late), scratch=tuple(b for b in func.scratch if b not in known))
    if check:
        replay_once(func, func.but(body=first.body + rest.body), "hoisting work on constants")
    return first, rest
