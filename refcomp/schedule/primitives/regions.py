"""Bounds inference: builds the loops that run a block over just the part of its axes that an iteration needs.

Nothing here is trusted. The primitive that uses a region proves afterwards that it is right.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from refcomp.analysis.radix import invert
from refcomp.lowering import edit
from refcomp.spec.access import Access, Window, window
from refcomp.spec.affine import Simplifier, ranges_of
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import (
    ONE,
    ZERO,
    Buffer,
    Const,
    Expr,
    Var,
    all_of,
    conjuncts,
    in_range,
    only_sizes,
    substitute,
    variables,
)
from refcomp.spec.ir import Axis, Block, Body, For, nest
from refcomp.spec.names import Namer


@dataclass(frozen=True)
class Region:
    """Loops, the value that they give each axis of a block, and conditions on them."""

    loops: Sequence[For]
    values: Sequence[Expr]
    conditions: Sequence[Expr] = ()

    def around(self, block: Block, outer: Sequence[For]) -> Body:
        """The block within the loops, guarded to stay within its axes. Its own guard is given in terms of its axes."""
        axes = tuple(axis.but(value=value) for axis, value in zip(block.axes, self.values, strict=True))
        limits = [in_range(axis.value, axis.extent) for axis in axes]
        own = substitute(block.guard, {axis.var: axis.value for axis in axes})
        loops = [*outer, *self.loops]
        guard = edit.open_parts([*self.conditions, *limits, own], loops)
        return nest(self.loops, (edit.tidy(block.but(axes=axes, guard=guard), loops),))


def guard_in_axes(block: Block) -> Expr:
    """The parts of a block's guard that can be said of its axes, and so can move with it."""
    names = {axis.value: axis.var for axis in block.axes if isinstance(axis.value, Var) and not axis.value.is_size}
    parts = [part for part in conjuncts(block.guard) if only_sizes(part, besides=names)]
    return substitute(all_of(parts), names)


def boxed(namer: Namer, box: Window, keep_units: bool = True) -> Region:
    """A loop `ax0`, `ax1`, ... over each side of a box."""
    loops: list[For] = []
    values = []
    for origin, extent in box:
        if extent != ONE or keep_units:
            empty = isinstance(extent, Const) and extent.value < 0
            loops.append(For(namer.var(f"ax{len(loops)}"), ZERO if empty else extent, ()))
            origin = origin + loops[-1].var
        values.append(origin)
    return Region(loops, values)


def axes_over(namer: Namer, shape: Sequence[Expr]) -> tuple[Axis, ...]:
    """Spatial axes `v0`, `v1`, ... with these extents, for a region to give values to."""
    return tuple(Axis(namer.axis(f"v{at}"), "spatial", extent, ZERO) for at, extent in enumerate(shape))


def whole(axes: Iterable[Axis]) -> Window:
    """The box of some axes' declared extents."""
    return tuple((ZERO, axis.extent) for axis in axes)


def everywhere(namer: Namer, block: Block, outer: Sequence[For] = ()) -> Body:
    """A block within a new loop over the whole of each of its axes."""
    return boxed(namer, whole(block.axes)).around(block, outer)


def mirrored(namer: Namer, access: Access, depth: int, values: Sequence[Expr]) -> Region:
    """Copies of the loops below `depth` that move `values`, so as to follow an access where no box does."""
    kept = [loop for loop in access.loops[depth:] if loop.var in variables(values)]
    dropped = [loop for loop in access.loops[depth:] if loop not in kept]
    start = {loop.var: ZERO for loop in dropped}
    loops, renamed = namer.copies([For(loop.var, substitute(loop.extent, start), ()) for loop in kept])
    conditions = [*access.static_conditions, *(loop.extent > 0 for loop in dropped)]
    moved = {**start, **renamed}
    return Region(loops, substitute(tuple(values), moved), substitute(tuple(conditions), moved))


def solved(axes: Sequence[Axis], indices: Sequence[Expr], targets: Sequence[Expr]) -> dict[Axis, Expr]:
    """A guess at the values of the axes in `indices` that make those equal `targets`."""
    # The targets may use the same names for their own axes, so the unknowns get a dot.
    marked = {axis.var: axis.var.but(name=f".{axis.var.name}") for axis in axes if axis.var in variables(indices)}
    rules = Simplifier(ranges_of(For(marked[axis.var], axis.extent, ()) for axis in axes if axis.var in marked), True)
    guess = invert(substitute(tuple(indices), marked), targets, list(marked.values()), rules)
    return {axis: guess[marked[axis.var]] for axis in axes if axis.var in marked}


def axis_window(axes: Sequence[Axis], found: Sequence[tuple[Access, Sequence[Expr]]], inner: Collection[Var]) -> Window:
    """The box of some axes that holds the values paired with each access, as the `inner` loops run."""
    space = Buffer("axes", tuple(axis.extent for axis in axes), INDEX)
    probes = [replace(access, buffer=space, indices=tuple(values)) for access, values in found]
    return window(probes, inner)
