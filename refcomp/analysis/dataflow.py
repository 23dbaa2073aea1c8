"""Whether a block is pure, and whether reads still get the same values when it runs somewhere else.

A pure block gives each element a value that depends on the block's axes alone. It may run anywhere, and any number of
times, so long as its inputs are the same.

A question about reads is asked within one iteration of the `depth` outer loops, and answered with a witness or None.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from refcomp.analysis.coverage import missed, unwritten_read
from refcomp.analysis.dependence import Conflict, conflict, pairs
from refcomp.analysis.faults import describe, out_of_bounds, overrun
from refcomp.analysis.order import apart, ascending, later, runs_before, shared_loops
from refcomp.analysis.reducers import assignments
from refcomp.analysis.solver import Domain, Point
from refcomp.spec.access import Access, accesses, uses
from refcomp.spec.expr import ONE, TRUE, Buffer, Expr, Load, Var, all_of, all_zero, only_sizes, substitute, variables
from refcomp.spec.ir import Axis, Block, For, Func, If, Let, Store, statements_of, written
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
    """One output of a block, as it stands in a func. `store` gives its whole new value, and `write` is its access."""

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

    @staticmethod
    def outputs(func: Func, block: Block) -> list[StoreBlock]:
        """One for each buffer that the block writes, if its body only assigns to them at the same indices."""
        if single := StoreBlock.of(func, block):
            return [single]
        own = [x for x in accesses(func) if x.writes and x.block and x.block.name == block.name and not x.in_init]
        values = (found := own[0].block if own else None) and assignments(found.body)
        if not (found and values) or len({target.indices for target in values}) > 1:
            return []
        writes = {write.buffer: write for write in own}
        if statements_of(found.body, If):
            return []
        return [StoreBlock(func, found, Store(x.buffer, x.indices, new), writes[x.buffer]) for x, new in values.items()]

    @cached_property
    def own(self) -> list[Access]:
        """The block's accesses."""
        return [access for access in accesses(self.func) if access.block is self.write.block]

    @cached_property
    def inputs(self) -> list[Access]:
        """The block's reads of other buffers."""
        results = written(self.block.body)
        return [access for access in self.own if access.buffer not in results]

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
        own = {*block.bindings, *(stmt.var for stmt in statements_of(block, Let))}
        for var in sorted(variables(block.init + block.body) - own, key=lambda var: var.name):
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
        results = written(block.body)
        targets = {buffer[store.indices] for buffer in results}
        if block.init and {stmt.buffer[stmt.indices] for stmt in block.init if isinstance(stmt, Store)} != targets:
            return f'The init of block "{block.name}" is not one store to {target}, and to each other output.'
        summed = {axis.var for axis in self.reduce}
        if len(block.init) > len(targets) or find(store.indices, Load) or variables(store.indices) & summed:
            return f"{name} picks the element that it writes by data or by a reduce axis, or has a longer init."
        for access in uses(self.func, store.buffer):
            if access.writes and access.block is not self.write.block:
                other = f'block "{access.block.name}"' if access.block else "another statement"
                return f"{store.buffer.name} is also written by {other}."
        # Only a reduction may read its own buffer, and only the element that it accumulates.
        carried = [load for load in find(store, Load) if load not in targets or not block.init] + find(block.init, Load)
        for load in carried:
            if load.buffer in results:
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


Reads = tuple[Func, Sequence[Access]]
"""Some reads, and the func whose writes they see."""


def writes_to(func: Func, buffer: Buffer) -> list[Access]:
    """A func's writes to one buffer, in program order."""
    return [access for access in uses(func, buffer) if access.writes]


def common_depth(found: Sequence[Access]) -> int:
    """How many loops stand around all of some accesses."""
    return min((len(shared_loops(found[0], access)) for access in found), default=0)


def precedes(first: Access, second: Access, depth: int) -> Conflict | None:
    """A run of `first` and a later run of `second` at one element."""
    if len(shared := shared_loops(first, second)) < depth:
        return None
    return conflict(first, second, [loop.var for loop in shared[:depth]], runs_before(first, second))


def any_precedes(firsts: Sequence[Access], seconds: Sequence[Access], depth: int) -> Conflict | None:
    """A dependence from one of `firsts` to one of `seconds`."""
    return next(filter(None, (precedes(first, second, depth) for first, second in pairs(firsts, seconds))), None)


def unwritten(func: Func, reads: Iterable[Access], depth: int = 0) -> str | None:
    """A read of an element that has not been written yet."""
    for read in reads:
        if point := unwritten_read(read, writes_to(func, read.buffer), depth):
            return f"{describe(read, point)} before it is written."
    return None


def unfinished(producer: StoreBlock, reads: Iterable[Access]) -> str | None:
    """A read that stands inside the producer's reduction, and so sees partial results."""
    for read in reads:
        if len(shared_loops(producer.write, read)) > producer.depth:
            loop, name = producer.write.loops[producer.depth], producer.block.name
            element = read.buffer[read.indices]
            return f'At {loop.var.name}=0, {element} is read while block "{name}" has added only some of its terms.'
    return None


def changed_input(sides: Sequence[Reads], depth: int, seen: frozenset[Buffer] = frozenset()) -> str | None:
    """A write that comes before some reads of a buffer and after others, so that they may see different values.

    The sides' funcs have the same writes to those buffers. A write that only repeats a definition does not count.
    """
    for buffer in dict.fromkeys(read.buffer for _, reads in sides for read in reads):
        own = [(func, [read for read in reads if read.buffer == buffer]) for func, reads in sides]
        # Each write, as it stands in each side. It is harmless if it is before all the reads or after them all.
        for copies in zip(*(writes_to(func, buffer) for func, _ in own), strict=True):
            meetings = [(write, read) for write, (_, reads) in zip(copies, own, strict=True) for read in reads]
            if not (between := _between(meetings, depth)):
                continue
            # Otherwise it must only store again what was there, as a producer does that was computed at a loop.
            if buffer in seen or not all(_recomputed(func, buffer, reads, depth, seen) for func, reads in own):
                return between
            break
    return None


def _between(meetings: Sequence[tuple[Access, Access]], depth: int) -> str | None:
    """Whether some write precedes its read while another follows its own. The likelier "no" is asked first."""
    orders = [meetings, [pair[::-1] for pair in meetings]]
    found = []
    # Both must be found, so one that is not ends the search.
    for ordered in sorted(orders, key=lambda ordered: ordered[0][0].order < ordered[0][1].order):
        found.append(next(filter(None, (precedes(first, second, depth) for first, second in ordered)), None))
        if found[-1] is None:
            return None
    return f"{found[0]} That write would come before one read and after another."


def _recomputed(func: Func, buffer: Buffer, reads: Sequence[Access], depth: int, seen: frozenset[Buffer]) -> bool:
    """Whether every write gives an element the same value, and `reads` see that value."""
    block = writes_to(func, buffer)[0].block
    outputs = StoreBlock.outputs(func, block) if block else []
    producer = next((each for each in outputs if each.store.buffer == buffer), None)
    return bool(
        producer
        and not any(each.impurity for each in outputs)
        and not unfinished(producer, reads)
        and not unwritten(func, reads, depth)
        and not changed_input([(func, producer.inputs)], depth, seen | {buffer})
    )


def unmatched(access: Access, other: Access, depth: int) -> Point | None:
    """A run of `access` at an element that no run of `other` touches."""
    if not all(map(access.is_static, access.indices)) or not other.is_certain:
        return Point({}, certain=False)
    domain, source = (Domain(each.loops[depth:], each.static_conditions) for each in (access, other))
    return missed(access.indices, domain, other.indices, source, access.loops[:depth])


def faulty(func: Func, found: Sequence[Access]) -> str | None:
    """One of some accesses that may be out of bounds, or may read scratch that is unwritten."""
    reads = [access for access in found if not access.writes and access.buffer not in func.params]
    return next(filter(None, map(overrun, found)), None) or unwritten(func, reads)
