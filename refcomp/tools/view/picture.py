"""Works out which iterations and threads touch each element in a corner of each buffer, without running anything."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import prod

import numpy as np

from refcomp.spec.access import Access, accesses
from refcomp.spec.addresses import shape_at
from refcomp.spec.affine import Simplifier, interval
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.expr import FALSE, Buffer, Const, Expr, Var, substitute, variables
from refcomp.spec.ir import Func

SIDE = 32
"""A picture has at most this many rows and columns, from a buffer's last two axes that are longer than 1."""
POINTS = 1 << 17
"""The most iterations followed for one access."""
_ANYONE = ""


@dataclass(frozen=True, eq=False)
class _Touches:
    """For each loop or GPU axis, rows of (cell, first value, last value). `doubt` says why some may be missing."""

    who: dict[str, np.ndarray]
    doubt: str = ""


def _window(shape: tuple[int, ...]) -> list[int]:
    shown = [axis for axis, extent in enumerate(shape) if extent > 1][-2:]
    return [min(extent, SIDE if axis in shown else 1) for axis, extent in enumerate(shape)]


def _counts(extents: Mapping[Var, Expr]) -> dict[Var, int]:
    ranges: dict[Var, tuple[int, int]] = {}
    for var, extent in extents.items():
        ranges[var] = 0, interval(extent, ranges)[1] - 1
    return {var: max(last + 1, 0) for var, (_, last) in ranges.items()}


def _trimmed(counts: dict[Var, int], conditions: list[Expr]) -> dict[Var, int]:
    """Counts without the later iterations that provably fail a condition."""
    ranges = {var: (0, count - 1) for var, count in counts.items()}
    for var in counts:
        while (last := ranges[var][1]) > 0:
            later = Simplifier(ranges | {var: (last // 2 + 1, last)})
            if all(later.simplify(condition) != FALSE for condition in conditions if var in variables(condition)):
                break
            ranges[var] = 0, last // 2
    return {var: last + 1 for var, (_, last) in ranges.items()}


def _touches(access: Access, sizes: Mapping[Var, Expr], window: list[int]) -> _Touches:
    if not all(map(access.is_static, access.indices)):
        return _Touches({}, "accesses whose indices depend on data are left out")
    extents = {loop.var: substitute(loop.extent, sizes) for loop in access.loops}
    counts, indices = _counts(extents), substitute(access.indices, sizes)
    if not all(counts.values()) or not all(window):
        return _Touches({})
    conditions = [substitute(condition, sizes) for condition in access.conditions if access.is_static(condition)]
    doubt = "conditions on data are taken to hold" * (len(conditions) < len(access.conditions))
    conditions += [var < extent for var, extent in extents.items() if variables(extent)]
    conditions += [test for index, side in zip(indices, window, strict=True) for test in (index >= 0, index < side)]
    grid = {var: count for var, count in _trimmed(counts, conditions).items() if var in variables(conditions)}
    for var in grid:  # outer loops are cut first
        while prod(grid.values()) > POINTS and grid[var] > 1:
            grid[var] //= 2
            doubt = "only the first iterations are drawn"
    # Every iteration is evaluated at once, each loop along an axis of its own, to the number of the cell it touches.
    shape = [count for count in grid.values() if count > 1]
    axes = iter(np.indices(shape, sparse=True))
    values = {var: next(axes) if count > 1 else 0 for var, count in grid.items()}
    cell, inside = np.zeros(shape, np.int64), np.ones(shape, bool)
    for condition in conditions:
        inside = inside & evaluate(condition, values)
    for index, side in zip(indices, window, strict=True):
        cell = cell * side + evaluate(index, values)
    cell = np.asarray(cell)[inside]
    cells = np.flatnonzero(np.bincount(cell))
    who = {_ANYONE: np.stack([cells, cells * 0, cells * 0], 1)}
    for loop in (loop for loop in access.loops if not loop.in_instruction):
        rows = [cells, cells * 0, cells * 0 + counts[loop.var] - 1]
        if loop.var in grid:
            span = grid[loop.var] + 1  # so that no run of keys goes on into the next cell
            # Sorted keys fall into runs of consecutive values, and each run becomes one row.
            keys = np.sort(cell * span + np.broadcast_to(values[loop.var], shape)[inside])
            edges = np.diff(keys, prepend=-2, append=1 << 62) > 1
            rows = [*np.divmod(keys[edges[:-1]], span), keys[edges[1:]] % span]
        who[loop.thread or loop.var.name] = np.stack(rows, 1)
    return _Touches(who, doubt)


def _runs(rows: Iterable[np.ndarray], count: int) -> list[tuple[int, ...]]:
    """For each cell, its values as (first, last, first, last, ...)."""
    runs: list[list[int]] = [[] for _ in range(count)]
    table = np.concatenate([np.zeros((0, 3), np.int64), *rows])
    for cell, first, last in table[np.lexsort((table[:, 1], table[:, 0]))].tolist():
        if (found := runs[cell]) and first <= found[-1] + 1:
            found[-1] = max(found[-1], last)
        else:
            found += first, last
    return [tuple(found) for found in runs]


class Pictures:
    """The pictures of several funcs. Most steps leave most of them alone, so each table is kept once, as JSON."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.tables: dict[str, int] = {}
        self._known: dict[object, _Touches] = {}
        self._who = cache(self._tables)

    def _tables(self, found: tuple[_Touches, ...], count: int) -> dict[str, int]:
        """The number of the table for each loop of some accesses."""
        numbers = {}
        for name in dict.fromkeys([_ANYONE, *(name for each in found for name in each.who)]):
            palette: dict[tuple[int, ...], int] = {}
            runs = _runs([each.who[name] for each in found if name in each.who], count)
            table = {"cells": [palette.setdefault(run, len(palette)) for run in runs], "sets": list(palette)}
            numbers[name] = self.tables.setdefault(json.dumps(table), len(self.tables))
        return numbers

    def of(self, func: Func) -> list[dict[str, object]]:
        """A panel for the reads of each buffer, and one for its writes."""
        sizes = {size: Const(self.sizes[size.name]) for size in func.sizes}
        groups: dict[tuple[Buffer, bool], list[Access]] = {}
        for access in accesses(func):
            groups.setdefault((access.buffer, access.writes), []).append(access)
        panels: list[dict[str, object]] = []
        buffers = dict.fromkeys([*func.params, *(buffer for buffer, _ in groups)])
        for buffer, writes in filter(groups.__contains__, product(buffers, (True, False))):
            shape = shape_at(buffer, self.sizes)
            window, found = _window(shape), []
            for access in groups[buffer, writes]:
                key = shape, access.indices, access.conditions, *[(n.var, n.extent, n.thread) for n in access.loops]
                if key not in self._known:
                    self._known[key] = _touches(access, sizes, window)
                found.append(self._known[key])
            (_, touched), *who = self._who(tuple(found), prod(window)).items()
            panel = {"name": buffer.name, "scope": buffer.scope, "writes": writes, "shape": shape, "window": window}
            panels.append(panel | {"touched": touched, "who": who, "doubts": sorted({x.doubt for x in found} - {""})})
        return panels
