"""Moves work on constants to build time: whole calls, and the loop nests within a kernel that pack its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set

import numpy as np

from refcomp.gate import replay
from refcomp.graph.memory import most_bytes
from refcomp.spec.expr import Buffer, Layout, Load, variables
from refcomp.spec.graph import Apply, Graph, constant
from refcomp.spec.ir import Alloc, Call, Func, Stmt, Tile, statements, written
from refcomp.spec.node import walk

MAX_GROWTH = 16
SMALL_BYTES = 1 << 20


def worth_folding(inputs: Sequence[Buffer], results: Sequence[Buffer]) -> bool:
    """Whether results computed from constants have a fixed size, and are not far larger than those."""
    if variables([extent for result in results for extent in result.shape]):
        return False
    return sum(map(most_bytes, results)) <= max(SMALL_BYTES, MAX_GROWTH * sum(map(most_bytes, inputs)))


def fold(graph: Graph, evaluate: Callable[[Graph], Sequence[np.ndarray]]) -> Graph:
    """Replace calls on constants by their results. `evaluate` runs a graph that has no inputs."""
    data = dict(graph.constants)
    known = set(data)
    early: list[Apply] = []
    late: list[Apply] = []
    for node in graph.nodes:
        sized = isinstance(node.callee, Func) and node.callee.sizes
        if sized or not known.issuperset(node.inputs) or not worth_folding(node.inputs, node.results):
            late.append(node)
            continue
        known.update(node.results)
        if node.callee == "reshape" and node.inputs[0] in data:
            array = np.reshape(data[node.inputs[0]].array, [n.value for n in node.results[0].shape])  # type: ignore
            data[node.results[0]] = constant(array).constant
        else:
            early.append(node)
    used = dict.fromkeys([*(buffer for node in late for buffer in node.inputs), *graph.outputs])
    if wanted := tuple(buffer for buffer in used if buffer in known and buffer not in data):
        names = tuple(buffer.name for buffer in wanted)
        arrays = evaluate(Graph("constants", (), tuple(data.items()), tuple(early), wanted, (), names))
        data.update((buffer, constant(array).constant) for buffer, array in zip(wanted, arrays, strict=True))
    return graph.but(constants=tuple((buffer, data[buffer]) for buffer in used if buffer in data), nodes=tuple(late))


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
        replay(func, func.but(body=first.body + rest.body), True, "hoisting work on constants")
    return first, rest
