"""Coalesces the leading axes of a matmul's kernel, where every access takes them together.

A product of shape (32, 197, 768) is then one of 6304 rows. Its tiles are boxes of plain matrices, which a GPU's copy
engine can move, where before a tile could straddle two samples.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from refcomp import ops
from refcomp.graph.checks import replay_change
from refcomp.ops.base import Operator
from refcomp.schedule.library.contractions import as_contraction
from refcomp.schedule.library.patterns import Stage, is_fixed, stages
from refcomp.spec import ir
from refcomp.spec.affine import simplify
from refcomp.spec.expr import ONE, Buffer, Const, Load, Var, variables
from refcomp.spec.graph import Graph, call, freeze, leaves, trace
from refcomp.spec.nests import volume
from refcomp.spec.node import Node, rewrite
from refcomp.spec.tensor import Tensor


def _coalesced_stage(stage: Stage, merged: dict[Buffer, Buffer]) -> ir.Body | None:
    """A stage with one loop for its first two, if they are only ever the first two indices of a buffer, whole."""
    loops, block = stage.loops[:2], stage.block
    pair = [axis for loop in loops for axis in block.axes if axis.value == loop.var]
    if len(stage.spatial) < 3 or loops != stage.spatial[:2] or not is_fixed(*loops):
        return None
    extent, row, both = Const(volume(loops)), Var(f"{pair[0].var.name}."), tuple(axis.var for axis in pair)
    once = {axis.var: (0, 0) for axis in block.reduce_axes if axis.extent == ONE}  # as a 1x1 convolution's window is

    def change(node: Node) -> Node | None:
        if not isinstance(node, Load | ir.Store) or node.buffer.shape[:2] != tuple(loop.extent for loop in loops):
            return None
        if tuple(simplify(index, once) for index in node.indices[:2]) != both:
            return None
        buffer = merged.setdefault(node.buffer, node.buffer.but(shape=(extent, *node.buffer.shape[2:])))
        return node.but(buffer=buffer, indices=(row, *node.indices[2:]))

    body, init = (rewrite(part, change) for part in (block.body, block.init))
    if variables((*body, *init)) & set(both):
        return None
    body, init = (rewrite(part, lambda node: both[0] if node == row else None) for part in (body, init))
    axes = tuple(axis.but(extent=extent) if axis == pair[0] else axis for axis in block.axes if axis != pair[1])
    return ir.nest([loops[0].but(extent=extent), *stage.loops[2:]], (block.but(axes=axes, body=body, init=init),))


def _coalesced(func: ir.Func) -> ir.Func:
    merged: dict[Buffer, Buffer] = {}
    nests = [_coalesced_stage(stage, merged) for stage in stages(func)]
    body = tuple(stmt for nest in nests for stmt in nest or ())
    if len(body) < len(func.body) or not merged.keys().isdisjoint(ir.loaded(body) | ir.written(body)):
        return func
    params, scratch = (tuple(merged.get(x, x) for x in buffers) for buffers in (func.params, func.scratch))
    return _coalesced(func.but(params=params, scratch=scratch, body=body))


def _call_on_views(func: ir.Func, inputs: tuple[Tensor, ...], like: tuple[Tensor, ...]) -> list[Tensor]:
    shapes = [Tensor.like(param, param.name).shape for param in func.params]
    results = call(func, tuple(map(ops.reshape, inputs, shapes)))
    return [ops.reshape(y, old.shape) for y, old in zip(results, like, strict=True)]


def coalesce_rows(graph: Graph, by_hand: Collection[ir.Body], check: bool) -> Graph:
    """The graph of kernels, with views around each that has been coalesced."""
    products = [x for x in graph.funcs if x.body not in by_hand and not x.sizes and any(map(as_contraction, stages(x)))]
    changed = {old: new for old in products if (new := _coalesced(old)) != old}
    if not changed:
        return graph

    def rule(callee: Operator | ir.Func, arguments: Sequence[object]) -> Sequence[Tensor]:
        results = call(callee, arguments)
        if not isinstance(callee, ir.Func) or callee not in changed:
            return results
        if check:
            _replay(callee, changed[callee], len(arguments))
        return _call_on_views(changed[callee], tuple(leaves(arguments, Tensor)), tuple(results))

    return graph.like(*trace(graph, rule))


def _replay(old: ir.Func, new: ir.Func, count: int) -> None:
    given = tuple(Tensor.like(param, param.name) for param in old.params[:count])
    names, before = [param.name for param in old.params], tuple(call(old, given))
    sides = before, _call_on_views(new, given, before)
    first, second = (freeze(old.name, given, results, names[:count], names[count:]) for results in sides)
    replay_change(first, second, "coalescing")
