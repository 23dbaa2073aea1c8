"""Primitives that reshape loops, or change how they run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, pairwise

from refcomp.analysis import dependence
from refcomp.analysis.dependence import Conflict, commute, conflict, first_conflict, outer_vars, pairs, shared_pairs
from refcomp.analysis.order import ascending, later, primed
from refcomp.analysis.reducers import reducers
from refcomp.analysis.solver import prove
from refcomp.lowering import edit
from refcomp.schedule.invariants import independent_iterations, whole_warps
from refcomp.schedule.primitive import Edit, Refusal, condition, primitive
from refcomp.schedule.primitives import motion, partials
from refcomp.spec.access import Access, accesses
from refcomp.spec.affine import Simplifier, greatest, ranges_of, simplify
from refcomp.spec.empty_reductions import empty_cases
from refcomp.spec.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Var, all_of, only_sizes, op, substitute, variables
from refcomp.spec.ir import GPU_AXES, THREAD_AXES, Block, Body, For, Func, LoopKind, Store, nest
from refcomp.spec.limits import MAX_INDENT
from refcomp.spec.names import Namer, unique_names
from refcomp.spec.node import rewrite

MAX_ITERATIONS = 2**62


@condition("plain loops", "Bind and annotate loops after reshaping them, or call unannotate first.")
def plain_loops(loops: Sequence[For]) -> str | None:
    """No loop is bound or annotated, since the step would lose that. Other kinds of loop become serial."""
    for loop in loops:
        if loop.thread or loop.annotations:
            return f"The loop {loop.var.name} has {loop.thread or loop.annotations[0][0]!r} on it."
    return None


@condition(
    "factors that fit the loop", "Make the first factor None, and keep a partition's other parts within the loop."
)
def fitting_factors(fit: Expr, loop: For, outer: Sequence[For]) -> str | None:
    """A split's factors cover the loop, and a partition's parts lie within it. Only the first may depend on loops."""
    return None if prove(fit, outer) else f"The loop runs {loop.extent} times, and {fit} does not hold."


@condition("a perfect nest", "Move the other statements away first, with compute_at or reverse_compute_at.")
def perfect_nest(func: Func, loops: Sequence[For], adjacent: bool) -> str | None:
    """Each loop is the only statement of the one before. For `reorder`, other loops may stand between them."""
    for outer, inner in pairwise(loops):
        above = edit.own_loops(func, inner)
        if outer.var not in [loop.var for loop in (above[-1:] if adjacent else above)]:
            return f"The loop {inner.var.name} is not the only statement within {outer.var.name}."
    return None


@condition("rectangular loops", "Leave these loops in their order, and split or bind each by itself.")
def rectangular_loops(loops: Sequence[For], fused: bool) -> str | None:
    """No extent depends on a loop that is within it afterwards. Nor does any but the first of a fuse on any loop."""
    for at, loop in enumerate(loops):
        if variables(loop.extent) & {below.var for below in loops[at:]} or (
            at and fused and not only_sizes(loop.extent)
        ):
            return f"The loop {loop.var.name} runs {loop.extent} times."
    return None


@condition("loops that run when a reduction is empty", "Take decompose_reduction first, or fuse the two kinds apart.")
def kept_empty_cases(before: Func, after: Func, loops: Sequence[For], by_sizes: bool) -> str | None:
    """A reduce loop that may have no terms is not fused with one that picks the element: the init must still run.

    Nor may a spatial loop that can be empty vanish into a reduce loop: the init would run for no element.
    """
    kept = {case.block.name: case.empty for case in empty_cases(after)}
    for name in kept.keys() - {case.block.name for case in empty_cases(before)}:
        return f'Block "{name}" has no elements where {kept[name]}.'
    for case in empty_cases(before):
        if len({loop.var in case.summed for loop in loops}) > 1 and kept.get(case.block.name) != case.empty:
            return f'Block "{case.block.name}" has no terms where {case.empty}.'
        # Multiplying or dividing by a size may hide that a condition is a limit on the terms.
        moved = by_sizes and any(loop.var in case.summed for loop in loops)
        if moved and not prove(kept.get(case.block.name, FALSE), (), [case.empty]):
            return f'It cannot be shown that the init of block "{case.block.name}" still runs where {case.empty}.'
    return None


def _positive(factors: Sequence[int | None]) -> list[int]:
    known = [factor for factor in factors if factor is not None]
    if len(factors) > MAX_INDENT:
        raise Refusal(f"There are {len(factors):,} factors.", f"Loops nest at most {MAX_INDENT} deep.")
    if not factors or len(factors) - len(known) > 1 or min(known, default=1) < 1 or math.prod(known) > MAX_ITERATIONS:
        raise Refusal(f"The factors are {factors}.", "Give positive integers of modest size, and at most one None.")
    return known


@primitive(needs=[plain_loops, fitting_factors, kept_empty_cases])
def split(
    func: Func,
    loop: For,
    factors: list[int | None],
    preserve_unit_iters: bool = True,
    disable_predication: bool = False,
) -> Edit:
    """Turn a loop into a nest with these extents. Iterations past its end are guarded, whatever the flags say."""
    plain_loops([loop])
    outer, product = edit.loops_around(func, loop), math.prod(_positive(factors))
    rules = Simplifier(ranges_of(outer))
    rest = rules.simplify((loop.extent + (product - 1)) // product)
    if None not in factors:
        fitting_factors(loop.extent <= product, loop, outer)
    elif factors[0] is not None:
        # An inner extent multiplies a loop variable, and the proofs know such products only of sizes.
        if not only_sizes(rest):
            fitting_factors(op("eq", rest, most := Const(rules.interval(rest)[1])), loop, outer)
            rest = most
        rest = rules.simplify(op("max", rest, 0))
    extents = [rest if factor is None else Const(factor) for factor in factors]
    namer = Namer(func)
    loops = [For(namer.var(f"{loop.var.name}_{at}"), extent, ()) for at, extent in enumerate(extents)]
    value: Expr = loops[0].var
    for inner in loops[1:]:
        value = value * inner.extent + inner.var
    around = [*outer, *loops]
    # The guard stays only if the factors may overshoot the extent.
    body = edit.restrict(substitute(loop.body, {loop.var: value}), edit.open_parts([value < loop.extent], around))
    after = edit.replace(func, loop, nest(loops, edit.tidy(body, around)))
    if variables(extents[1:]):
        kept_empty_cases(func, after, [loop], True)
    return Edit(after, loops)


def _is_held(func: Func, loops: Sequence[For]) -> bool:
    """Whether some loops run at most once for each element of a parameter, so that memory bounds their product."""
    for param in func.params:
        sides = list(param.shape)
        for loop in (loop for loop in loops if loop.extent != ONE):
            if not (longer := [side for side in sides if prove(loop.extent <= side, ())]):
                break
            sides.remove(loop.extent if loop.extent in longer else longer[0])
        else:
            if all(prove(side > 0, ()) for side in sides):
                return True
    return False


def _product(func: Func, loops: Sequence[For], extents: Sequence[Expr], rules: Simplifier) -> Expr:
    """The iterations of a nest. Where only memory keeps that from overflowing, a `min` says so to the proofs."""
    if math.prod(greatest(extent, rules.ranges) for extent in extents) > MAX_ITERATIONS and not _is_held(func, loops):
        raise Refusal("The fused loop could run more than 2^62 times.", "Give the sizes smaller bounds.")
    total = op("max", extents[0], 0) if variables(extents[1:]) else extents[0]
    for extent in extents[1:]:
        if greatest(total, rules.ranges) * greatest(extent, {}) <= MAX_ITERATIONS:
            total = total * extent
        elif isinstance(extent, Const):
            total = op("min", total, MAX_ITERATIONS // extent.value) * extent
        else:
            total = op("min", op("max", total * extent, 0), MAX_ITERATIONS)
    return simplify(total, {})


@primitive(needs=[plain_loops, perfect_nest, rectangular_loops, kept_empty_cases])
def fuse(func: Func, *loops: For, preserve_unit_iters: bool = True) -> Edit:
    """Turn a nest, given from the outside in, into one loop."""
    _distinct(loops, 1)
    plain_loops(loops)
    perfect_nest(func, loops, True)
    rectangular_loops(loops, True)
    outer = edit.loops_around(func, loops[0])
    var = Namer(func).var("_".join(loop.var.name for loop in loops) + "_fused")
    extents = [loops[0].extent, *(simplify(op("max", loop.extent, 0), {}) for loop in loops[1:])]
    total = _product(func, loops, extents, Simplifier(ranges_of(outer)))
    # The digits of a mixed-radix number: (i, j) of extents (m, 4) become (f // 4, f % 4).
    values: dict[Var, Expr] = {}
    rest: Expr = var
    for loop, extent in zip(loops[:0:-1], extents[:0:-1], strict=True):
        base = ONE if extent == ZERO else extent
        values[loop.var], rest = rest % base, rest // base
    fused = For(var, total, substitute(loops[-1].body, values | {loops[0].var: rest}))
    after = edit.replace(func, loops[0], edit.tidy(fused, outer))
    kept_empty_cases(func, after, loops, bool(variables(extents[1:])))
    return Edit(after, fused)


def _distinct(loops: Sequence[For], least: int) -> None:
    if len({loop.var for loop in loops}) < max(len(loops), least):
        names = ", ".join(loop.var.name for loop in loops) or "none"
        raise Refusal(f"The loops given are {names}.", f"Give {least} or more loops, each once.")


def _reversal(
    func: Func, chain: Sequence[For], keys: Sequence[Expr], wanted: Callable[[Access, Access], bool]
) -> Conflict | None:
    """Two runs of `wanted` accesses at one element that change places if a nest's iterations are sorted by `keys`."""
    # One run comes first in the old order, and last in the new.
    old = ascending([(loop.var, primed(loop.var)) for loop in chain])
    swapped = all_of([old, ascending([(later(key, chain), key) for key in keys])])
    candidates = (pair for pair in shared_pairs(func, chain[-1]) if wanted(*pair))
    return first_conflict(candidates, lambda one, other: conflict(one, other, outer_vars(one, chain[0]), swapped))


@condition("every dependence kept in order", "Keep the loops that carry it in their present order.")
def ordered_dependences(func: Func, chain: Sequence[For], keys: Sequence[Expr]) -> Conflict | None:
    """Two runs that touch one element, one of them a write, keep their order. Terms of one reduction need not."""
    return _reversal(func, chain, keys, lambda first, second: not commute(first, second))


def resorting_rounds(func: Func, chain: Sequence[For], keys: Sequence[Expr]) -> bool:
    """Whether sorting a nest's iterations by `keys` changes the order of a floating-point sum or product."""
    return bool(_reversal(func, chain, keys, lambda first, second: commute(first, second) and dependence.rounds(first)))


@primitive(needs=[perfect_nest, rectangular_loops, ordered_dependences], exact=False)
def reorder(func: Func, *ordered_loops: For) -> Edit:
    """Put some loops of a nest in this order. It rounds only if the terms of a floating-point sum change order."""
    _distinct(ordered_loops, 0)
    # The loops that are named swap among their own places, and those between them stay.
    given = sorted(ordered_loops, key=lambda loop: len(edit.path_to(func, loop)))
    perfect_nest(func, given, False)
    if list(ordered_loops) == given:
        return Edit(func)
    chain = [*edit.loops_around(func, given[-1]), given[-1]][len(edit.loops_around(func, given[0])) :]
    moved = {old.var: new for old, new in zip(given, ordered_loops, strict=True)}
    order = [moved.get(loop.var, loop) for loop in chain]
    rectangular_loops(order, False)
    keys = [loop.var for loop in order]
    ordered_dependences(func, chain, keys)
    after = edit.replace(func, chain[0], nest(order, chain[-1].body))
    return Edit(after, rounds=resorting_rounds(func, chain, keys))


@primitive()
def add_unit_loop(func: Func, block_or_loop: Block | For) -> Edit:
    """Put a loop of one iteration around a block or a loop."""
    loop = For(Namer(func).var("u"), ONE, (block_or_loop,))
    return Edit(edit.replace(func, block_or_loop, loop), loop)


@primitive(needs=[plain_loops, fitting_factors])
def loop_partition(func: Func, loop: For, factors: list[int | None], preserve_unit_iters: bool = True) -> Edit:
    """Cut a loop into consecutive loops of these lengths. With no None, one more takes what is left over.

    Each part has its own copy of the blocks: "B" under the loop `i` becomes "B_i0", "B_i1" and so on.
    """
    plain_loops([loop])
    outer, total = edit.loops_around(func, loop), sum(_positive(factors))
    fitting_factors(loop.extent >= total, loop, outer)
    rest = simplify(loop.extent - total, {})
    extents = [rest if factor is None else Const(factor) for factor in factors]
    extents += [rest] if None not in factors and rest != ZERO else []
    namer, parts = Namer(func), []
    renamed: dict[str, str] = {}
    start: Expr = ZERO
    for at, extent in enumerate(extents):
        var = namer.var(f"{loop.var.name}{at}")
        names = {block.name: namer.block(f"{block.name}_{var.name}") for block in edit.blocks_in(loop)}
        body = rename_blocks(substitute(loop.body, {loop.var: var + start}), names)
        parts.append(edit.tidy(For(var, extent, body), outer))
        start, renamed = start + extent, renamed or names
    return Edit(unique_names(edit.replace(func, loop, tuple(parts))), parts, renamed=renamed)


def rename_blocks(body: Body, names: Mapping[str, str]) -> Body:
    """Some statements with their blocks renamed."""
    return rewrite(body, lambda node: node.but(name=names[node.name]) if isinstance(node, Block) else None)


@condition("loops of one shape", "Split or reorder the nests until they match down to the loops to merge.")
def matching_nests(chains: Sequence[Sequence[For]], siblings: Body) -> str | None:
    """The loops end perfect nests that are statements of one body, and have the same extents at every depth."""
    for chain in chains:
        if not chain or not any(chain[0] is stmt for stmt in siblings) or any(len(x.body) > 1 for x in chain[:-1]):
            return "One loop stands within another or in another branch, or its nest holds other statements above it."
        same = {loop.var: first.var for loop, first in zip(chain, chains[0], strict=False)}
        shapes = [", ".join(str(substitute(loop.extent, same)) for loop in each) for each in (chains[0], chain)]
        if shapes[0] != shapes[1]:
            return f"The nests have the extents ({shapes[0]}) and ({shapes[1]})."
    return None


@condition("every dependence kept in order", "Try compute_at, which computes just what each iteration needs.")
def ordered_statements(
    before: Sequence[Access], after: Sequence[Access], outer: Sequence[For], swapped: Expr
) -> Conflict | None:
    """No statement comes to run after one that it used to precede, if both touch one element and one writes it."""
    same = [loop.var for loop in outer]
    return first_conflict(pairs(before, after), lambda first, second: conflict(first, second, same, swapped))


@primitive(needs=[plain_loops, matching_nests, ordered_statements])
def merge(func: Func, *loops: For) -> Edit:
    """Turn sibling loops of one extent into one loop, which stands where the last of them stood."""
    _distinct(loops, 2)
    siblings, paths = edit.side_by_side(func, loops)
    chains = [[stmt for stmt in path if isinstance(stmt, For)] for path in paths]
    separate = chains == paths and len({id(chain[0]) for chain in chains}) == len(chains)
    matching_nests(chains if separate else [[]], siblings)
    nests: dict[int, list[For]] = dict(sorted((siblings.index(chain[0]), chain) for chain in chains))
    plain_loops([loop for chain in nests.values() for loop in chain])
    copies, _ = Namer(func).copies(nests[min(nests)], "_m")
    merged = [loop.but(kind=LoopKind.SERIAL) for loop in copies]
    bodies = {
        at: substitute(chain[-1].body, {old.var: new.var for old, new in zip(chain, merged, strict=True)})
        for at, chain in nests.items()
    }
    outer = edit.loops_around(func, siblings[min(nests)])
    found = {at: accesses(body, [*outer, *merged]) for at, body in bodies.items()}
    # An earlier nest is interleaved with each later one, and moves down past every statement in between.
    for first, second in combinations(range(min(nests), max(nests) + 1), 2):
        if first in nests and second in nests:
            ordered_statements(found[first], found[second], outer, ascending([(primed(x.var), x.var) for x in merged]))
        elif first in nests:
            ordered_statements(found[first], accesses(siblings[second], outer), outer, TRUE)
    for at in nests:
        body = nest(merged, sum(bodies.values(), ())) if at == max(nests) else ()
        func = edit.replace(func, siblings[at], body)
    return Edit(func, merged[-1])


def _mark(func: Func, loop: For, kind: LoopKind, thread: str = "") -> Func:
    return edit.replace(func, loop, loop.but(kind=kind, thread=thread))


@primitive(needs=[independent_iterations])
def parallel(func: Func, loop: For) -> Func:
    """Run a loop's iterations on several threads."""
    return _mark(func, loop, LoopKind.PARALLEL)


@primitive(needs=[independent_iterations])
def vectorize(func: Func, loop: For) -> Func:
    """Run a loop's iterations as the lanes of vectors."""
    return _mark(func, loop, LoopKind.VECTOR)


@primitive()
def unroll(func: Func, loop: For) -> Func:
    """Write out each iteration of a loop."""
    return _mark(func, loop, LoopKind.UNROLLED)


def _is_joint(block: Block) -> bool:
    """Whether a block is a reduction that regroups, though it is not just one store."""
    return [type(stmt) for stmt in block.body] != [Store] and bool(reducers(block))


@primitive(needs=[independent_iterations, whole_warps, partials.separate_loops, motion.pure_block], exact=False)
def bind(func: Func, loop: For, thread_axis: str) -> Edit:
    """Run a loop's iterations as GPU blocks or threads. It rounds only if threads then share a floating-point sum.

    Where threads share a reduction with several outputs, the step writes out their partial results, "C_rf", and the
    tree of blocks that merges those. It then rounds as `rfactor` does.
    """
    thread = "vthread.x" if thread_axis == "vthread" else thread_axis
    if thread not in GPU_AXES:
        raise Refusal(f"There is no axis {thread_axis!r}.", "Use blockIdx, threadIdx or vthread, with .x, .y or .z.")
    bound = _mark(func, loop, LoopKind.BOUND, thread)
    match edit.children_of(loop):
        case [block] if thread in THREAD_AXES and _is_joint(block) and loop.var in variables(block.reduce_axes):
            if dependence.race(bound, edit.loop_named(bound, loop.var.name)):
                return partials.across_threads(func, loop, thread)
    # Threads add their terms in an order of their own. That can round exactly if running the loop backwards could.
    shares_a_sum = thread in THREAD_AXES and resorting_rounds(func, [loop], [-loop.var])
    return Edit(bound, rounds=shares_a_sum)
