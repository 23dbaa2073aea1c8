"""Drops the bounds checks of indices that come from constants and are in range.

A kernel is lowered before its constants are known, so it guards every index that it loads. A guard costs a branch,
and on a GPU the caller must wait for the kernel to learn whether one failed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np

from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import FALSE, Buffer, Const, Expr, Load, Op, Var
from refcomp.spec.graph import Apply, Graph
from refcomp.spec.ir import Assert, Body, For, Func, If, Loops, Stmt, map_inner, statements_of
from refcomp.spec.node import Node, map_children
from refcomp.support.locks import lazy_import

Ranges = Mapping[Buffer, tuple[int, int]]
"""The least and the greatest element of some integer parameters."""
_LARGEST = 1 << 31


def drop_constant_guards(graph: Graph) -> Graph:
    """A graph of lowered kernels, without the guards that hold for every element of its constants."""
    tables = {x: data.array for x, data in graph.constants if x.dtype.is_int and data.array is not None}
    if not tables:
        return graph
    calls: dict[Func, list[Apply]] = {}
    for node in graph.nodes:
        if isinstance(node.callee, Func):
            calls.setdefault(node.callee, []).append(node)
        elif node.inputs[0] in tables:
            tables[node.results[0]] = tables[node.inputs[0]]
    changed: dict[Func, Func] = {}
    for func, nodes in calls.items():
        if statements_of(func, Assert) and (ranges := _ranges(func, nodes, tables)):
            changed[func] = func.but(body=map_children(func.body, partial(_unguarded, loops=(), ranges=ranges)))
    return graph.with_funcs(changed)


def _ranges(func: Func, calls: Sequence[Apply], tables: Mapping[Buffer, np.ndarray]) -> Ranges:
    """The ranges of the parameters that are given a table at every call."""
    found = {}
    for param, *given in zip(func.params, *(call.inputs for call in calls), strict=False):
        if all(x in tables and tables[x].size for x in given):
            low, high = min(int(tables[x].min()) for x in given), max(int(tables[x].max()) for x in given)
            if max(-low, high) < _LARGEST:
                found[param] = low, high
    return found


def _unguarded(stmt: Stmt, loops: Loops, ranges: Ranges) -> Stmt | Body:
    stmt = map_inner(stmt, partial(_unguarded, ranges=ranges), loops)
    match stmt:
        case If(test, guarded, (Assert(condition),)) if condition == FALSE and _holds(test, loops, ranges):
            return guarded
    return stmt


def _holds(test: Expr, loops: Loops, ranges: Ranges) -> bool:
    """Whether a test passes whichever element each load of a table finds: each becomes a loop over its range."""
    sweeps: list[For] = []

    @cache
    def element(load: Load) -> Expr:
        low, high = ranges[load.buffer]
        sweeps.append(For(Var(f"element {len(sweeps)}"), Const(high - low + 1), ()))
        return sweeps[-1].var + low

    def swept(node: Node) -> Node:
        match node:
            case Op("cast", (Load() as load,)) | (Load() as load) if node.dtype is INDEX and load.buffer in ranges:
                return element(load)
        return map_children(node, swept)

    claim = swept(test)
    if not sweeps:
        return False
    with lazy_import():  # a build from the cache pays for importing it only here
        from refcomp.analysis.solver import prove
    return isinstance(claim, Expr) and prove(claim, [*loops, *sweeps])
