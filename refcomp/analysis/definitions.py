"""Whether a block is pure: it gives each element a value that depends on the block's axes alone.

Such a block may run anywhere, and any number of times, so long as its inputs are the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from refcomp.analysis.coverage import missed
from refcomp.analysis.dependence import conflict
from refcomp.analysis.faults import out_of_bounds
from refcomp.analysis.order import apart, ascending, later, runs_before
from refcomp.analysis.solver import Domain, Point
from refcomp.spec.access import Access, accesses, uses
from refcomp.spec.expr import ONE, TRUE, Buffer, Expr, Load, Var, all_of, all_zero, only_sizes, substitute, variables
from refcomp.spec.ir import Axis, Block, For, Func, Store
from refcomp.spec.node import find


def box_loops(axes: Sequence[Axis]) -> list[For]:
    """A loop over the declared extent of each axis, with the axis's own variable."""
    return [For(axis.var, axis.extent, ()) for axis in axes]


def in_loops(access: Access, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    """Expressions of the axes of the blocks around an access, in terms of its loops."""
    values = tuple(exprs)
    for block in reversed(access.blocks):
        values = substitute(values, block.bindings)
    return values


@dataclass(frozen=True)
class StoreBlock:
    """A block whose body is one store, as it stands in a func. `write` is that store's access."""

    func: Func
    block: Block
    store: Store
    write: Access

    @staticmethod
    def of(func: Func, block: Block) -> StoreBlock | None:
        """The block of `func` that has the name of `block`, if its body is one store."""
        for access in accesses(func):
            found = access.block
            if access.writes and found and found.name == block.name and not access.in_init:
                store = access.stmt
                alone = len(found.body) == 1 and found.body[0] is store
                return StoreBlock(func, found, store, access) if alone and isinstance(store, Store) else None
        return None

    @cached_property
    def own(self) -> list[Access]:
        """The block's accesses."""
        return [access for access in accesses(self.func) if access.block is self.write.block]

    @cached_property
    def inputs(self) -> list[Access]:
        """The block's reads of other buffers."""
        return [access for access in self.own if access.buffer != self.store.buffer]

    @cached_property
    def readers(self) -> list[Access]:
        """The other statements' reads of what the block writes."""
        found = uses(self.func, self.store.buffer)
        return [access for access in found if access.block is not self.write.block and not access.writes]

    @property
    def reduce(self) -> tuple[Axis, ...]:
        """The reduce axes. Without an init they mean nothing, and count as spatial."""
        return self.block.reduce_axes if self.block.init else ()

    @property
    def spatial(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.block.axes if axis not in self.reduce)

    def values(self, axes: Sequence[Axis]) -> tuple[Expr, ...]:
        """The values of some axes, in terms of loops."""
        return in_loops(self.write, [axis.var for axis in axes])

    def probe(self, axes: Sequence[Axis]) -> Access:
        """A made-up write of the block, to an element that is named by the values of some axes.

        It turns a question about axes into one about memory: two runs with equal axes are then a dependence.
        """
        shape = tuple(axis.extent for axis in axes)
        return replace(self.write, buffer=Buffer("axes", shape, self.store.buffer.dtype), indices=self.values(axes))

    @cached_property
    def depth(self) -> int:
        """How many loops stand around a whole reduction."""
        summed = variables(self.values(self.reduce))
        loops = self.write.loops
        return next((at for at, loop in enumerate(loops) if loop.var in summed and loop.extent != ONE), len(loops))

    def at(self, point: Point, axes: Sequence[Axis]) -> str:
        """The values of some axes at a point of the loops."""
        if not point.certain:
            return "some point"
        values = zip(axes, self.values(axes), strict=True)
        return ", ".join(f"{axis.var.name}={point.of(value)}" for axis, value in values)

    def _two_runs(self, axes: Sequence[Axis], relation: Expr) -> str | None:
        """Two runs within one reduction, in order, that agree on `axes` and meet `relation`."""
        probe, outer = self.probe(axes), [loop.var for loop in self.write.loops[: self.depth]]
        found = conflict(probe, probe, outer, all_of([runs_before(probe, probe), relation]))
        return self.at(found.point, self.block.axes) if found else None

    def later(self, axes: Sequence[Axis]) -> tuple[Expr, ...]:
        """The values of some axes in the second of two runs."""
        return later(self.values(axes), self.write.loops)

    @cached_property
    def in_order(self) -> bool:
        """Whether each element's terms come in the dictionary order of the reduce axes."""
        if [loop.var for loop in self.write.loops[self.depth :]] == list(self.values(self.reduce)):
            return True
        # Look for two runs at one element of which the later has the earlier term.
        backwards = ascending(list(zip(self.later(self.reduce), self.values(self.reduce), strict=True)))
        return self._two_runs(self.spatial, backwards) is None

    @cached_property
    def stray_axis(self) -> str | None:
        """Why the block's body is not a function of axes that stay within their declared extents, or None."""
        block, write = self.block, self.write
        known = {loop.var for loop in write.loops}
        places = [*self.values(block.axes), *write.conditions]
        if write.in_while or not all(map(write.is_static, places)) or not only_sizes(places, besides=known):
            return f'Where block "{block.name}" runs depends on data.'
        # A body that uses a loop's variable directly would change its meaning under other loops.
        for var in sorted(variables(block.init + block.body) - block.bindings.keys(), key=lambda var: var.name):
            if not var.is_size:
                return f'Block "{block.name}" uses {var.name}, which is not one of its axes.'
        if not all(only_sizes(axis.extent) and write.is_static(axis.extent) for axis in block.axes):
            return f'The extent of an axis of block "{block.name}" depends on more than sizes.'
        if point := out_of_bounds(self.probe(block.axes)):
            return f'Block "{block.name}" runs at {self.at(point, block.axes)}, outside the extents of its axes.'
        return None

    @cached_property
    def impurity(self) -> str | None:
        """Why the block is not pure, or None if it is."""
        return self._shared_result() or self.stray_axis or self._shared_element() or self._broken_reduction()

    def _shared_result(self) -> str | None:
        """Whether an element's value could depend on anything else that happens to its buffer."""
        block, store = self.block, self.store
        name, target = f'Block "{block.name}"', store.buffer[store.indices]
        if block.init and [stmt.buffer[stmt.indices] for stmt in block.init if isinstance(stmt, Store)] != [target]:
            return f'The init of block "{block.name}" is not one store to {target}.'
        summed = {axis.var for axis in self.reduce}
        if len(block.init) > 1 or find(store.indices, Load) or variables(store.indices) & summed:
            return f"{name} picks the element that it writes by data or by a reduce axis, or has a longer init."
        for access in uses(self.func, store.buffer):
            if access.writes and access.block is not self.write.block:
                other = f'block "{access.block.name}"' if access.block else "another statement"
                return f"{store.buffer.name} is also written by {other}."
        # Only a reduction may read its own buffer, and only the element that it accumulates.
        carried = [load for load in find(store, Load) if load != target or not block.init] + find(block.init, Load)
        for load in carried:
            if load.buffer == store.buffer:
                return f"{name} reads {load}, in the buffer that it writes."
        return None

    def _shared_element(self) -> str | None:
        """Two points of the spatial axes that write one element, so that the last to run would decide it."""
        axes = [axis for axis in self.spatial if axis.extent != ONE]
        # The usual case needs no proof: every axis is an index by itself.
        if all(axis.var in self.store.indices for axis in axes):
            return None
        probe = replace(self.write, indices=self.store.indices, loops=tuple(box_loops(self.spatial)), conditions=())
        found = conflict(probe, probe, (), apart(axis.var for axis in axes))
        return str(found) if found else None

    def _broken_reduction(self) -> str | None:
        """Each element must get its init first, and then every term exactly once."""
        if not self.reduce:
            return None
        write, axes = self.write, self.spatial + self.reduce
        outer, inner = write.loops[: self.depth], write.loops[self.depth :]
        name = f'the reduction of block "{self.block.name}"'
        if twice := self._two_runs(axes, TRUE):
            return f"In {name}, the term at {twice} is added more than once."
        # For each run, every point of the reduce axes must also be run at the same spatial point.
        terms = [For(Var(f".{axis.var.name}"), axis.extent, ()) for axis in self.reduce]
        wanted = [*self.values(self.spatial), *(loop.var for loop in terms)]
        domain = Domain([*inner, *terms], write.conditions)
        if point := missed(wanted, domain, self.values(axes), Domain(inner, write.conditions), outer):
            return f"In {name}, the element at {self.at(point, self.spatial)} lacks some of its terms."
        restarts = all_zero(self.later(self.reduce))
        if not self.in_order and (early := self._two_runs(self.spatial, restarts)):
            return f"In {name}, the term at {early} comes before the init."
        return None
