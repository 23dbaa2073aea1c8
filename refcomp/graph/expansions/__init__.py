"""Expansions: the tiled algorithms that compute some operators in place of their plain definitions.

An expansion takes the result of the definition and the operator's arguments, and gives a tensor that is equal over the
reals. Every target gets it, the interpreter too, so that a graph has the same bits and needs as little memory on all.
Only a GPU gets the `PARALLEL` and `APPROXIMATE` forms.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from refcomp import ops
from refcomp.graph.checks import replay_change, subgraphs
from refcomp.graph.expansions import activations, fft, scans, scatters, sorts, suppression
from refcomp.graph.expansions.cached_attention import cached_attention
from refcomp.graph.expansions.flash_attention import flash_attention
from refcomp.graph.expansions.views import first_sources
from refcomp.graph.expansions.winograd import winograd
from refcomp.graph.matching import producer, view_or_stage
from refcomp.ops.base import Operator
from refcomp.ops.memo import remembered
from refcomp.ops.summation import ordered
from refcomp.spec.graph import Graph, call, freeze, leaves, trace
from refcomp.spec.ir import Func
from refcomp.spec.scalar import defining, greatest_of
from refcomp.spec.tensor import Origin, Tensor

EXPANSIONS: Mapping[Operator, Callable[..., Tensor]] = {
    ops.attention: flash_attention,
    ops.cached_attention: cached_attention,
    ops.winograd_conv: winograd,
}
_LOOK_BACK = (ops.attention,)
"""These read what their operands are copies of, so their types alone do not say what they expand to."""
PARALLEL: Mapping[Operator, Callable[..., Tensor | None]] = {
    ops.accumulate: scans.accumulate,
    ops.true_positions: scans.true_positions,
    ops.fourier: fft.fourier,
    ops.argsort: sorts.argsort,
    ops.suppress_overlaps: suppression.suppress_overlaps,
    ops.scatter_elements: scatters.scatter_elements,
    ops.scatter_nd: scatters.scatter_nd,
}
"""The operators whose definitions would leave a GPU idle, most of them by going in order.

Each form takes whether it must keep the bits, and then the arguments. It gives the result's elements, or declines.
"""
APPROXIMATE: Mapping[object, Callable[..., Tensor | None]] = {
    ops.gelu: activations.gelu,
    ops.sigmoid: activations.sigmoid,
}
"""The forms that a GPU takes unless it must keep the bits. Each takes the operator's arguments, and may decline."""


def expand(
    callee: Operator | Func, arguments: Sequence[object], check: bool = False, approximate: bool = False
) -> Sequence[Tensor]:
    """A rule for `trace`, which takes an operator's expansion if it has one. With `check`, that is replayed."""
    results = call(callee, arguments)
    if approximate and callee in APPROXIMATE and results[0].varies:
        with defining():
            quick = APPROXIMATE[callee](*arguments)
        if quick and check:
            pair = subgraphs(str(callee.name), leaves(arguments, Tensor), results[0], quick)
            replay_change(*pair, f"the approximation of {callee.name}", exact=False)
        return (quick,) if quick else results
    if isinstance(callee, Func) or callee not in EXPANSIONS:
        return results
    with defining():
        define, given = EXPANSIONS[callee], (*results, *arguments)
        tiled = define(*given) if callee in _LOOK_BACK else remembered(define, given)
    if check:
        free = (x for x in leaves(arguments, Tensor) if x.ndim or x.varies)  # it may count on the value of a scale
        sources = (source for x in free for source in first_sources(x))
        pair = subgraphs(callee.name, sources, results[0], tiled)
        replay_change(*pair, f"the expansion of {callee.name}", exact=False)
    return (tiled,)


def parallelize(outputs: Sequence[Tensor], exact: bool, check: bool = False) -> None:
    """Gives the tensors that `outputs` need their forms for a GPU, also where another operator has made the call."""
    pending, seen = list(outputs), set[Tensor]()
    while pending:
        if (y := pending.pop()) in seen:
            continue
        seen.add(y)
        for origin in (each for each in reversed(y.origins) if each.callee in PARALLEL):
            extents = [n for x in (y, *origin.inputs) for n in x.shape]
            folded = not y.varies and all(isinstance(n, int) for n in extents)  # on a CPU
            with defining():
                new = (
                    None
                    if folded or 0 in map(greatest_of, extents)
                    else PARALLEL[origin.callee](exact, *origin.arguments)
                )
            if new:
                new = ops.reshape(new, y.shape)
                if check:
                    pair = subgraphs(origin.callee.name, _sources(origin), y, new)
                    replay_change(*pair, f"the expansion of {origin.callee.name}", exact)
                y.origins = [Origin(ops.reshape, (new, y.shape), (new,), (y,))]  # a view, which fusion then drops
                break
        pending += step.inputs if (step := view_or_stage(y)) else ()


def _sources(origin: Origin) -> list[Tensor]:
    """A call's tensors. An expansion may look through a broadcast or a view, and count on a constant number's value."""

    def source(x: Tensor) -> Tensor:
        made = producer(x)
        return source(made.inputs[0]) if made and made.callee in (ops.expand, ops.reshape) else x

    return [source(x) for x in origin.inputs if x.ndim or x.varies]


def expanded(graph: Graph) -> Graph:
    """A graph with the bits that `fuse` must keep: those of the expansions. It has a func for each stage."""
    if {operator.name for operator in EXPANSIONS}.isdisjoint(node.callee for node in graph.nodes):
        return graph
    return freeze(graph.name, *trace(graph, expand), graph.input_names, graph.output_names, ordered)
