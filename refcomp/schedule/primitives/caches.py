"""Primitives that stage a block's input or result in a new buffer."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from refcomp.analysis import dataflow
from refcomp.analysis.dependence import Conflict
from refcomp.analysis.faults import describe
from refcomp.lowering import edit
from refcomp.schedule.arguments import IndexMap
from refcomp.schedule.primitive import Edit, condition, first_accepted, primitive
from refcomp.schedule.primitives import motion, regions
from refcomp.schedule.primitives.inlining import check_copy
from refcomp.schedule.primitives.layouts import mapped_shape
from refcomp.schedule.primitives.operands import Operand, Which, operand, pick, scope_named
from refcomp.schedule.primitives.placement import compute_at, reverse_compute_at
from refcomp.spec.access import Access, inner_vars, reads_memory, uses, window
from refcomp.spec.empty_reductions import empty_cases
from refcomp.spec.expr import Buffer, Expr, Layout, Load, variables
from refcomp.spec.ir import Axis, Block, For, Func, Store, Tile, loaded, written
from refcomp.spec.names import Namer
from refcomp.spec.node import Node, rewrite, walk

Indices = tuple[Expr, ...]


@dataclass(frozen=True)
class _Cache:
    """A new buffer, and a block over `axes` that copies `buffer[outside]` to `cache[inside]` or back."""

    name: str
    buffer: Buffer
    cache: Buffer
    axes: tuple[Axis, ...]
    outside: Indices
    inside: Indices
    by_axes: bool = False
    """Whether `axes` are those of the block that uses the cache, and not the buffer's own."""

    def copy(self, back: bool) -> Block:
        source, target = self.buffer[self.outside], self.cache[self.inside]
        source, target = (target, source) if back else (source, target)
        return Block(self.name, self.axes, (Store(target.buffer, target.indices, source),))

    def redirected(self, func: Func, blocks: Collection[str], writes: bool) -> Func:
        """`func` with some blocks using the cache: for their reads, or for their writes as well."""

        def use(kinds: tuple[type[Load | Tile | Store], ...], node: Node) -> Node | None:
            if isinstance(node, kinds) and node.buffer == self.buffer:
                return node.but(buffer=self.cache, indices=self.inside if self.by_axes else node.indices)
            return None

        for name in blocks:
            block = edit.block_named(func, name)
            reads = (Load,) if self.buffer in written(block) else (Load, Tile)  # a tile may be what writes it
            func = edit.replace(func, block, rewrite(block, partial(use, (Load, Tile, Store) if writes else reads)))
        return func.but(scratch=(*func.scratch, self.cache))


def _plain_cache(namer: Namer, buffer: Buffer, scope: str) -> _Cache:
    """A cache of the buffer's own shape."""
    name = f"{buffer.name}_{scope}"
    cache = buffer.but(name=namer.name(name), scope=scope_named(scope), layout=Layout())
    axes = regions.axes_over(namer, buffer.shape)
    indices = tuple(axis.var for axis in axes)
    return _Cache(namer.block(name), buffer, cache, axes, indices, indices)


def _within(found: Sequence[Access], blocks: Collection[str]) -> list[Access]:
    return [access for access in found if any(block.name in blocks for block in access.blocks)]


def _outside(found: Sequence[Access], blocks: Collection[str]) -> list[Access]:
    return [access for access in found if all(block.name not in blocks for block in access.blocks)]


def _regions(namer: Namer, cache: _Cache, found: Sequence[Access], depth: int) -> Iterator[regions.Region]:
    """The parts of the copy's axes that may serve some accesses within `depth` loops: a box, then the loops of one."""
    values = [(access, access.indices) for access in found]
    if cache.by_axes:
        values = [(found[-1], dataflow.in_loops(found[-1], [axis.var for axis in cache.axes]))]
    yield regions.boxed(namer, regions.axis_window(cache.axes, values, inner_vars(found, depth)))
    if all(map(found[-1].is_static, values[-1][1])):
        yield regions.mirrored(namer, found[-1], depth, values[-1][1])


def _read_through(func: Func, namer: Namer, cache: _Cache, blocks: Collection[str], named: bool = False) -> Edit:
    """Fill the cache before some blocks read it, as far out as the writes to the buffer allow.

    If the user `named` the blocks, it may stand in a writer's loops with the first of them. The rest find it filled.
    """
    found = uses(func, cache.buffer)
    reads = [access for access in _within(found, blocks) if not access.writes]
    earlier = [access for access in _outside(found, blocks) if access.writes and access.order < reads[0].order]
    # A write that shares loops with the reads keeps the copy within those, or the copy would be stale.
    least = max((dataflow.common_depth([*reads, write]) for write in earlier), default=0)

    def attempt(depth: int, region: regions.Region) -> Edit:
        around = reads[0].loops[:depth]
        place = edit.places(func, around, [read.stmt for read in reads])[0]
        after = cache.redirected(func, blocks, writes=False)
        after = edit.insert(after, around, place, region.around(cache.copy(back=False), around))
        copy = motion.pure(after, cache.copy(back=False))
        # The copy is a pure block. If it could be inlined again, then every read gets the value that it got before.
        check_copy(copy)
        motion.safe_accesses(after, copy.own)
        return Edit(after, copy.block)

    deepest = max(dataflow.common_depth(each) for each in (reads, *([reads[0], write] for write in earlier if named)))
    inside = {n: [x for x in reads if dataflow.common_depth([reads[0], x]) >= n] for n in range(least, deepest + 1)}
    return first_accepted(partial(attempt, n, x) for n, own in inside.items() for x in _regions(namer, cache, own, n))


@condition(
    "a buffer that nothing else touches meanwhile",
    "Cache the block before others move into its loops, or use cache_inplace.",
)
def undisturbed_buffer(cached: Sequence[Access], others: Sequence[Access], depth: int) -> Conflict | None:
    """No other statement reads or writes an element between a write to the cache and the end of its use."""
    return dataflow.any_precedes([access for access in cached if access.writes], others, depth)


@condition(
    "a cache that is written before it is read",
    "For a block that updates its buffer or writes a part, use cache_inplace.",
)
def filled_cache(func: Func, cache: Buffer, depth: int) -> str | None:
    """Each element that is read from the cache, or copied back, was written to it first."""
    return dataflow.unwritten(func, [access for access in uses(func, cache) if not access.writes], depth)


@condition("a copy of all that is written", "Use cache_write, which copies a box.")
def full_copy(cached: Sequence[Access], copy: dataflow.StoreBlock, depth: int) -> str | None:
    """Each element that is written to the cache is copied back."""
    for write in cached:
        if write.writes and (point := dataflow.unmatched(write, copy.inputs[0], depth)):
            return f"{describe(write, point)}, which would not be copied."
    return None


def _scopes(func: Func, found: Sequence[Access], depth: int) -> list[Block]:
    """The blocks without an init that stand directly within `depth` loops, and around the blocks of some accesses."""
    shared = [x for x in found[0].blocks if not x.init and all(x in access.blocks[:-1] for access in found)]
    return [block for block in shared if len(edit.loops_around(func, block)) == depth]


def _write_through(func: Func, namer: Namer, cache: _Cache, blocks: Collection[str], readers: Collection[str]) -> Edit:
    """Make some blocks write the cache, and copy it back after them, as far out as the buffer's other readers allow."""
    found = uses(func, cache.buffer)
    cached = _within(found, [*blocks, *readers])
    writes, others = [access for access in cached if access.writes], _outside(found, [*blocks, *readers])
    later = [access for access in _outside(found, blocks) if access.order > writes[-1].order]
    depth = max((dataflow.common_depth([*cached, access]) for access in later), default=0)
    around = writes[0].loops[:depth]
    near = [access for access in later if dataflow.common_depth([*cached, access]) == depth]
    home: list[For | Block] = [*around, *(_scopes(func, [*cached, near[0]], depth) if near else ())]
    place = edit.places(func, home, [write.stmt for write in writes])[-1] + 1
    last = edit.places(func, home, [access.stmt for access in cached])[-1]
    # Between the first write to the cache and the copy back, the buffer itself is out of date.
    meanwhile = [access for access in others if edit.places(func, home, [access.stmt])[:1] <= [last]]
    too_early = [access for access in meanwhile if access.writes or edit.places(func, home, [access.stmt]) < [place]]
    undisturbed_buffer(cached, too_early, depth)

    def attempt(region: regions.Region, boxed: bool) -> Edit:
        after = cache.redirected(func, [*blocks, *readers], writes=True)
        after = edit.insert(after, home, place, region.around(cache.copy(back=True), around))
        filled_cache(after, cache.cache, depth)
        copy = motion.store_block(after, cache.copy(back=True))
        # A box holds all the writes by construction. Copied loops follow only one of them.
        if not boxed:
            full_copy(uses(after, cache.cache), copy, depth)
        return Edit(after, copy.block)

    guesses = enumerate(_regions(namer, cache, writes, depth))
    return first_accepted(partial(attempt, region, boxed=at == 0) for at, region in guesses)


READ = (motion.pure_block, motion.unchanged_inputs, motion.safe_accesses)
WRITE = (undisturbed_buffer, filled_cache, full_copy)


def _names(blocks: Sequence[Block], buffer: Buffer) -> list[str]:
    """The names of some blocks, which must read a buffer."""
    return list(dict.fromkeys(block.name for block in blocks if pick(block, buffer.name, writes=False)))


@primitive(needs=READ)
def cache_read(
    func: Func, block: Block, read_buffer_index: Which, storage_scope: str, consumer_blocks: list[Block] | None = None
) -> Edit:
    """Copy what a block reads of a buffer into a new one, and read that. Returns the block that copies.

    `consumer_blocks` use the copy. By default they are all the buffer's readers or, failing that, `block` alone.
    """
    buffer, namer = pick(block, read_buffer_index, writes=False), Namer(func)
    cache = _plain_cache(namer, buffer, storage_scope)
    if consumer_blocks:
        return _read_through(func, namer, cache, _names(consumer_blocks, buffer), named=True)
    readers = {use.block.name: use.block for use in _outside(uses(func, buffer), [block.name]) if use.block}
    others = [name for name, reader in readers.items() if buffer not in written(reader)]
    choices = [[block.name, *others], [block.name]] if others else [[block.name]]
    return first_accepted(partial(_read_through, func, namer, cache, names) for names in choices)


@primitive(needs=WRITE)
def cache_write(
    func: Func, block: Block, write_buffer_index: Which, storage_scope: str, consumer_blocks: list[Block] | None = None
) -> Edit:
    """Make a block write a new buffer, and copy that to the old one. Returns the block that copies.

    `consumer_blocks` read the new buffer too. The init of a decomposed reduction goes with its update.
    """
    buffer, namer = pick(block, write_buffer_index, writes=True), Namer(func)
    cache, readers = _plain_cache(namer, buffer, storage_scope), _names(consumer_blocks or [], buffer)
    # If the block alone would read an unwritten cache, as a decomposed update does, the other writers come too.
    writers = [write.block.name for write in _outside(dataflow.writes_to(func, buffer), [block.name]) if write.block]
    choices = [[block.name], list(dict.fromkeys([block.name, *writers]))] if writers else [[block.name]]
    attempts = [partial(_write_through, func, namer, cache, names, readers) for names in choices]
    if readers and not writers:
        attempts.append(partial(_read_later, func, namer, cache, block, readers))
    return first_accepted(attempts)


def _read_later(func: Func, namer: Namer, cache: _Cache, block: Block, readers: Collection[str]) -> Edit:
    """Copy back as early as the other readers need. `block` alone writes the buffer, so the cache stays up to date."""
    done = _write_through(func, namer, cache, [block.name], [])
    after = cache.redirected(done.func, readers, writes=False).but(scratch=done.func.scratch)
    filled_cache(after, cache.cache, 0)
    return Edit(after, done.made)


@primitive(needs=[motion.safe_accesses])
def cache_inplace(func: Func, block: Block, read_buffer_index: Which, storage_scope: str) -> Edit:
    """Copy what a block updates into a new buffer before its loops, and back after them. Returns both copies.

    A buffer that the block only writes, perhaps in part, is given by its name.
    """
    name = read_buffer_index if isinstance(read_buffer_index, str) else pick(block, read_buffer_index, False).name
    buffer, namer = pick(block, name, writes=True), Namer(func)
    cache, top = _plain_cache(namer, buffer, storage_scope), [*edit.own_loops(func, block), block][0]
    around, found = edit.loops_around(func, top), _within(uses(func, buffer), [block.name])
    box = window(found, inner_vars(found, len(around)))
    copies = [cache.copy(back=False), cache.copy(back=True).but(name=namer.block(cache.name))]
    fill, back = (regions.boxed(namer, box).around(copy, around) for copy in copies)
    after = cache.redirected(func, [block.name], writes=True)
    top = edit.path_to(after, top)[-1]
    after = edit.replace(after, top, (*fill, top, *back))
    motion.safe_accesses(after, motion.store_block(after, copies[0]).own)
    return Edit(after, copies)


@condition("one access to the buffer", "Use cache_read or cache_write, and transform_layout on the copy.")
def one_access(found: dataflow.StoreBlock, buffer: Buffer) -> str | None:
    """The block touches the buffer at one place, which depends on the block's axes and not on data."""
    places = sorted({node.indices for node in _nodes(found.block, buffer)}, key=str)
    if len(places) > 1 or any(map(reads_memory, places[0])):
        return f'Block "{found.block.name}" uses {" and ".join(str(buffer[place]) for place in places[:2])}.'
    return found.stray_axis


@condition(
    "a place for what the init reads", "Leave the reduce axes out of the map, or take decompose_reduction first."
)
def place_for_init(func: Func, block: Block, buffer: Buffer, inside: Sequence[Expr]) -> str | None:
    """If a reduction may have no terms, no reduce axis indexes a copy that its init reads: the copy would be empty."""
    if buffer in loaded(block.init) and not variables(inside).isdisjoint(axis.var for axis in block.reduce_axes):
        for case in empty_cases(func):
            if case.block.name == block.name:
                return f'Where {case.empty}, block "{block.name}" has no terms, but its init reads {buffer.name}.'
    return None


def _nodes(block: Block, buffer: Buffer) -> list[Load | Store]:
    return [node for node in walk(block) if isinstance(node, Load | Store) and node.buffer == buffer]


def _reindexed(
    func: Func, block: Block, buffer: Buffer, writes: bool, scope: str | None, index_map: IndexMap | None
) -> Edit:
    """Stage a buffer in a cache that is indexed by the block's own axes, or by a map of them."""
    found, namer = motion.store_block(func, block), Namer(func)
    one_access(found, buffer)
    outside = _nodes(block, buffer)[0].indices
    every = tuple(axis.var for axis in block.axes)
    inside = index_map(every) if index_map else tuple(var for var in every if var in variables(outside))
    place_for_init(func, block, buffer, inside)
    axes = tuple(axis.but(kind="spatial") for axis in block.axes if axis.var in variables([*outside, *inside]))
    name = f"{buffer.name}_{scope or 'reindex'}"
    shape = mapped_shape(inside, dataflow.box_loops(axes))
    new = Buffer(namer.name(name), shape, buffer.dtype, scope_named(scope or buffer.scope))
    cache = _Cache(namer.block(name), buffer, new, axes, outside, inside, by_axes=True)
    if not writes:
        return _read_through(func, namer, cache, [block.name])
    motion.pure_block(found)
    result = _write_through(func, namer, cache, [block.name], [])
    motion.pure(result.func, block)
    return result


REINDEX = (motion.one_store, one_access, place_for_init)


@primitive(needs=[*REINDEX, *READ, *WRITE[:2]])
def reindex(func: Func, block: Block, buffer: Operand) -> Edit:
    """Stage a buffer in a new one that has an axis for each of the block's axes that index it. Returns the copy."""
    return _reindexed(func, block, *operand(block, buffer), None, None)


@primitive(needs=[*REINDEX, *READ])
def reindex_cache_read(
    func: Func, block: Block, read_buffer_index: Which, storage_scope: str, index_map: IndexMap
) -> Edit:
    """`cache_read` into a buffer whose indices are `index_map` of the block's axes."""
    return _reindexed(func, block, pick(block, read_buffer_index, writes=False), False, storage_scope, index_map)


@primitive(needs=[*REINDEX, motion.pure_block, *WRITE[:2]])
def reindex_cache_write(
    func: Func, block: Block, write_buffer_index: Which, storage_scope: str, index_map: IndexMap
) -> Edit:
    """`cache_write` into a buffer whose indices are `index_map` of the block's axes."""
    return _reindexed(func, block, pick(block, write_buffer_index, writes=True), True, storage_scope, index_map)


@primitive(made_of=[cache_read, compute_at])
def read_at(func: Func, loop: For, block: Block, read_buffer_index: Which, storage_scope: str) -> Edit:
    """`cache_read` for this block alone, then `compute_at` of the copy."""
    cached = cache_read(func, block, read_buffer_index, storage_scope, [block])
    loop = edit.loop_named(cached.func, loop.var.name)
    return Edit(compute_at(cached.func, cached.made, loop, preserve_unit_loops=True).func, cached.made)


@primitive(made_of=[cache_write, reverse_compute_at])
def write_at(func: Func, loop: For, block: Block, write_buffer_index: Which, storage_scope: str) -> Edit:
    """`cache_write`, then `reverse_compute_at` of the copy."""
    cached = cache_write(func, block, write_buffer_index, storage_scope)
    loop = edit.loop_named(cached.func, loop.var.name)
    return Edit(reverse_compute_at(cached.func, cached.made, loop, preserve_unit_loops=True).func, cached.made)
