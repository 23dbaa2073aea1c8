"""Steps that find loops and blocks, or draw a tuner's choices. None changes the program."""

from __future__ import annotations

import math
from contextlib import suppress
from random import Random

from refcomp.lowering import edit
from refcomp.schedule.primitive import Edit, Location, Refusal, primitive
from refcomp.schedule.primitives.placement import compute_at
from refcomp.spec.expr import Const
from refcomp.spec.ir import Block, For, Func, inner, statements, written

query = primitive(query=True)
MAX_TILES = 32


@query
def get_sblock(func: Func, name: Block | Func, func_name: str | None = None) -> Edit:
    """The block with this name, which may be a name that it had before. "root" is the whole func."""
    if func_name not in (None, "main", func.name):
        raise Refusal(f"The schedule works on {func.name}, not {func_name}.", "Turn to that func with work_on.")
    return Edit(func, name)


@query
def get_loop(func: Func, name: For) -> Edit:
    """The loop whose variable has this name."""
    return Edit(func, name)


@query
def get_loops(func: Func, block: Block | Func) -> Edit:
    """The loops around a block, outermost first, up to the block that holds it."""
    loops: list[For] = []
    for outer in edit.path_to(func, block)[:-1] if isinstance(block, Block) else ():
        loops = [] if isinstance(outer, Block) else [*loops, outer] if isinstance(outer, For) else loops
    return Edit(func, loops)


@query
def get_child_blocks(func: Func, block_or_loop: Block | For | Func) -> Edit:
    """The outermost blocks within a block or a loop."""
    return Edit(func, edit.children_of(block_or_loop))


@query
def get_producers(func: Func, block: Block) -> Edit:
    """The earlier blocks that write what a block reads."""
    return Edit(func, edit.producers(func, block))


@query
def get_consumers(func: Func, block: Block) -> Edit:
    """The later blocks that read what a block writes."""
    return Edit(func, edit.consumers(func, block))


@query
def get_output_blocks(func: Func, scope_block: Block | Func) -> Edit:
    """The blocks within a block that write a parameter, or a buffer that is read outside it."""
    inside = {block.name for block in edit.blocks_in(scope_block)}
    outside = [x for x in edit.blocks_in(func) if x.name not in inside and scope_block not in statements(x)]
    kept = {*func.params, *(buffer for block in outside for buffer in edit.touched(block, writes=False))}
    return Edit(func, [block for block in edit.blocks_in(inner(scope_block)) if written(block) & kept])


@query
def sample_categorical(
    func: Func, random: Random, candidates: list[int], probs: list[float], decision: int | None = None
) -> Edit:
    """One of `candidates`, drawn with the weights `probs`. The decision is its position."""
    if len(probs) != len(candidates) or not all(prob >= 0 for prob in probs) or not 0 < sum(probs) < math.inf:
        raise Refusal(f"The weights are {probs}.", "Give one for each candidate: none negative, and not all 0.")
    at = random.choices(range(len(probs)), probs)[0] if decision is None else decision
    return Edit(func, candidates[_decided(at, 0, len(candidates))], decision=at)


def _decided(decision: int, low: int, high: int) -> int:
    if not low <= decision < high:
        raise Refusal(f"The decision is {decision}.", f"Give one from {low} to {high - 1}.")
    return decision


def _primes(number: int) -> list[int]:
    """The prime factors of a number, but that one past 2^32 may be composite."""
    found = []
    for factor in range(2, 2**16):
        while number % factor == 0:
            found.append(factor)
            number //= factor
        if factor * factor > number:
            break
    return [*found, number] if number > 1 else found


def _tiles(random: Random, extent: int, count: int, last: int) -> list[int]:
    """`count` factors of `extent`. With more than one, the last is at most `last`."""
    tiles, primes = [1] * count, _primes(extent)
    for prime in random.sample(primes, len(primes)):
        # Each prime goes to a random tile, but not to the last if that would pass its limit.
        tiles[random.randrange(count - (count > 1 and tiles[-1] * prime > last))] *= prime
    return tiles


def _tiling(func: Func, loop: For, n: int, decision: list[int | None] | None, draw: list[int]) -> Edit:
    """A loop whose extent is not a positive constant gets None, then ones."""
    extent = _extent(loop, n)
    tiles = decision if decision is not None else [*draw] if extent else [None, *[1] * (n - 1)]
    known = [tile for tile in tiles if tile is not None]
    if len(tiles) != n or min(known, default=1) < 1 or (extent and math.prod(known) != extent):
        raise Refusal(f"The decision is {tiles}.", f"Give {n} positive factors of {loop.extent}.")
    return Edit(func, list(tiles), decision=list(tiles))


def _extent(loop: For, n: int) -> int:
    if not 1 <= n <= MAX_TILES:
        raise Refusal(f"n is {n}.", f"Give a number of tiles from 1 to {MAX_TILES}.")
    return max(loop.extent.value, 0) if isinstance(loop.extent, Const) else 0


@query
def sample_perfect_tile(
    func: Func,
    random: Random,
    loop: For,
    n: int,
    max_innermost_factor: int = 16,
    decision: list[int | None] | None = None,
) -> Edit:
    """`n` factors whose product is a loop's extent. A `max_innermost_factor` of -1 sets no limit on the last."""
    extent = _extent(loop, n) or 1
    # The remainder turns -1 into a limit that nothing reaches.
    return _tiling(func, loop, n, decision, _tiles(random, extent, n, max_innermost_factor % 2**63))


@query
def sample_partitioned_tile(
    func: Func,
    random: Random,
    loop: For,
    n: int,
    partition_pos: int = 0,
    innerpart_factor: int = 1,
    decision: list[int | None] | None = None,
) -> Edit:
    """`n` factors of a loop's extent, of which those from `partition_pos` on hold the factor `innerpart_factor`."""
    extent, inner = _extent(loop, n) or 1, _decided(partition_pos, 0, n)
    fixed = innerpart_factor if innerpart_factor > 0 and extent % innerpart_factor == 0 else 1
    parts = _tiles(random, extent // fixed, n, extent), [1] * inner + _tiles(random, fixed, n - inner, extent)
    return _tiling(func, loop, n, decision, [one * other for one, other in zip(*parts, strict=True)])


@query
def sample_compute_location(func: Func, random: Random, block: Block, decision: int | None = None) -> Edit:
    """A place that `compute_at` accepts: a loop of the first consumer, by position, or -1 to stay, or -2 to inline."""
    places: list[For | Location] = [Location.INLINE, Location.ROOT]
    places += [loop for consumer in edit.consumers(func, block)[:1] for loop in edit.loops_around(func, consumer)]
    if decision is None:
        # Try the places in a random order, and keep the first that can be proved.
        for decision in random.sample(range(-2, len(places) - 2), len(places)):
            with suppress(Refusal):
                compute_at(func, block, places[decision + 2], preserve_unit_loops=True)
                break
    return Edit(func, places[_decided(decision or 0, -2, len(places) - 2) + 2], decision=decision)
