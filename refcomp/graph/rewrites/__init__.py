"""Algebraic rewrites: identities over the reals that no dependence test proves. Each is a module here.

A module's `rewrite(y, site, **options)` looks at how the tensor `y` is computed. It returns an equal tensor, made with
operators from any that come before `y`, or None. The options are those of the back end that asked for it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain

from refcomp import ops
from refcomp.graph.checks import replay, subgraphs
from refcomp.graph.matching import Site, producer
from refcomp.graph.rewrites import (
    attention,
    batch_norm,
    caches,
    factors,
    halves,
    packed,
    pairs,
    panels,
    phases,
    projections,
    qdq,
    scores,
    winograd,
)
from refcomp.spec.expr import Buffer, Const
from refcomp.spec.graph import Apply, Graph, collect_traces, mapped, resized, trace
from refcomp.spec.tensor import Origin, Tensor, in_order

REWRITES: Mapping[str, Callable[..., Tensor | None]] = {
    "qdq": qdq.rewrite,
    "pairs": pairs.rewrite,
    "packed": packed.rewrite,
    "panels": panels.rewrite,
    "halves": halves.rewrite,
    "batch_norm": batch_norm.rewrite,
    "caches": caches.rewrite,
    "attention": attention.rewrite,
    "projections": projections.rewrite,
    "scores": scores.rewrite,
    "factors": factors.rewrite,
    "phases": phases.rewrite,
    "winograd": winograd.rewrite,
}
"""The closed list, in the order in which they are tried."""


def _form(graph: Graph) -> object:
    """What a graph is, whatever its tensors are called and its weights hold. The values of scalars count."""
    numbers: dict[Buffer, int] = {}

    def numbered(x: Buffer) -> Buffer:
        return x.but(name=f"x{numbers.setdefault(x, len(numbers))}")

    inputs = mapped(graph.inputs, Buffer, numbered)
    nodes = tuple(Apply(x.callee, *mapped((x.arguments, x.results), Buffer, numbered)) for x in graph.nodes)
    scalars = tuple((numbered(x), data.digest) for x, data in graph.constants if not x.shape)
    return inputs, nodes, scalars, mapped(graph.outputs, Buffer, numbered)


def _unseen(pair: tuple[Graph, Graph], seen: set[object]) -> list[tuple[Graph, Graph]]:
    """A change of layout to replay, on a few rows; or none if it has been, with other weights."""
    if (form := tuple(map(_form, pair))) in seen:
        return []
    seen.add(form)
    few = {size: Const(max(size.least, min(size.bound or 0, 2))) for size in pair[0].sizes}
    return [resized(pair, few)]


def _apply(name: str, rewrite: Callable[[Tensor, Site], Tensor | None], site: Site, check: bool) -> int:
    """Try one rewrite on each tensor, from the last back, so that the longest pattern wins. Returns its count."""
    old = {y for call in site.calls for y in call.outputs}
    needed, count, seen = {y for y in old if None in site.readers[y]}, 0, set[object]()
    for y in (y for call in reversed(site.calls) for y in call.outputs if y in needed):
        site.premises, site.domain, site.by_layout = {}, None, False
        if (new := None if site.known(y) else rewrite(y, site)) is None:
            needed.update(y.origins[-1].inputs)
            continue
        added = in_order([new], lambda x: None if x in old else producer(x))
        read = [x for x in (new, *(x for call in added for x in call.inputs)) if x in old or not x.origins]
        if check:
            given = [*(x for x in read if x not in site.premises), *chain(*site.premises.values())]
            before, after = (ops.where(site.domain, x, 0) if site.domain else x for x in (y, new))
            pair = subgraphs(name, [x for x in given if not site.known(x)], before, after)
            for first, second in _unseen(pair, seen) if site.by_layout else [pair]:
                replay(first, second, f"the rewrite {name}", exact=False)
        y.origins = [Origin(ops.reshape, (new, y.shape), (new,), (y,))]  # a no-op, which the next trace drops
        needed.update(read)
        count += 1
    return count


def apply_rewrites(
    graph: Graph, wanted: Mapping[str, Mapping[str, object]], check: bool = False, fast_math: bool = False
) -> tuple[Graph, Counter[str]]:
    """The graph after the rewrites that are `wanted`, and how often each applied. With `check`, each is replayed."""
    applied, traced = Counter[str](), None
    for name in filter(wanted.__contains__, REWRITES):
        inputs, outputs = traced = traced or trace(graph)
        if count := _apply(name, partial(REWRITES[name], **wanted[name]), Site(outputs, fast_math), check):
            applied[name] = count
            graph, traced = graph.like(inputs, outputs), None
            del inputs, outputs
            collect_traces(graph)
    return graph, applied
