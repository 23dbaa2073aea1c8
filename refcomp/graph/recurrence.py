"""Turns each recurrent layer from one kernel into a loop of kernels, with the same bits.

No rule schedules the inside of the one kernel. As a region, a step is an ordinary graph: its product gets register
tiles and weights that are packed once, and its gates are fused and vectorised.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from refcomp import ops
from refcomp.ops.base import Operator
from refcomp.ops.control import scalar
from refcomp.ops.recurrence import Step, layer
from refcomp.ops.summation import DOT_HEAD
from refcomp.spec.graph import Graph, call, leaves, mapped, trace
from refcomp.spec.ir import Func
from refcomp.spec.scalar import surely
from refcomp.spec.tensor import Tensor


def _scan(step: Step, states: Sequence[Tensor], xs: Sequence[Tensor], reverse: bool) -> Sequence[Tensor]:
    """Rows are read and written at their own time, so going backwards copies nothing."""
    length = xs[0].shape[0]
    end = scalar(length)

    def trip(count: Tensor, history: Tensor, *old: Tensor) -> list[Tensor]:
        time = end - 1 - count if reverse else count
        *new, output = step(*old, *(ops.gather(x, time) for x in xs))
        return [count + 1, ops.scatter_nd(history, ops.reshape(time, [1]), output), *new]

    start = [scalar(0), ops.full((length, *states[0].shape), 0, states[0].dtype), *states]
    _, history, *finals = ops.while_loop(lambda count, *_: count < end, trip, start)
    return [*finals, history]


_looped: Step = partial(layer, _scan)


def _call(strict: bool, callee: Operator | Func, arguments: tuple[object, ...]) -> Sequence[Tensor]:
    """A rule for `trace`."""
    if callee is ops.recurrent:
        x, *_, state = leaves(arguments[:4], Tensor)
        # The one kernel adds a row of any length as one chain, and a kernel of its own cuts a very long one.
        if not surely(x.shape[0] == 0) and (not strict or surely(state.shape[-1] <= DOT_HEAD)):
            return _looped(*arguments)
    return call(callee, mapped(arguments, Graph, partial(loop_layers, strict=strict)))


def loop_layers(graph: Graph, strict: bool) -> Graph:
    """The graph with a `loop` for each `recurrent`, in its regions too."""
    if all(node.callee != ops.recurrent.name for node in graph.walk()):
        return graph
    return graph.like(*trace(graph, partial(_call, strict)))
