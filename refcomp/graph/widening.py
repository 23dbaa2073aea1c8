"""Keeps float32 between the operators of a float16 graph, as onnxruntime does on a CPU.

A CPU computes on halves in float32 anyway, and a model that was exported from mixed precision counts on that: its
spelled-out layer norm squares values that float16 cannot hold the square of.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from refcomp import ops
from refcomp.ops import movement
from refcomp.ops.base import Operator
from refcomp.spec.dtypes import F16, F32, F64, HALVES
from refcomp.spec.expr import const
from refcomp.spec.graph import Graph, call, leaves, mapped, trace
from refcomp.spec.ir import Func
from refcomp.spec.scalar import surely
from refcomp.spec.tensor import Tensor, in_order

_AS_WRITTEN = (ops.bitcast, ops.quantize, ops.dequantize, ops.attention, ops.write_cache)
"""What these give is defined on the bits of a float16."""
FEW_COLUMNS = 16
"""A product with fewer reads its left operand only once or twice."""


def _stays_half(results: Sequence[Tensor], operands: Sequence[Tensor]) -> bool:
    """Whether an operator's definition computes nothing in float32. Its numbers are then float16s."""
    stages = in_order(results, lambda y: None if y in operands else y.stage)
    return all(y.dtype is not F32 for stage in stages for y in stage.outputs)


def _as_float32(x: Tensor) -> Tensor:
    """A number stays a constant, which an operator may look at: a square is a product, and not a call of `pow`."""
    array = x.constant and x.constant.array
    return ops.constant(array, F32) if array is not None and array.size == 1 else x.astype(F32)


def _widened(wide: dict[Tensor, Tensor], callee: Operator | Func, arguments: tuple[object, ...]) -> Sequence[Tensor]:
    """A rule for `trace`. Results keep their dtypes, and `wide` gains the float32 that a float16 was rounded from."""
    results, tensors = call(callee, arguments), leaves(arguments, Tensor)
    if isinstance(callee, Func) or leaves(arguments, Graph) or callee in _AS_WRITTEN:
        return results
    if callee is ops.concat and any(x.varies and not x.stage and x.dtype is F16 for x in tensors):
        return results  # rows that join a cache are rounded now, as they will be when a later call reads them
    if callee is ops.astype and results[0].dtype is F16:
        if arguments[2] and tensors[0].dtype is F32:  # a cast for storage alone, which the next operator may skip
            wide[results[0]] = tensors[0]
        return results
    if callee in (ops.matmul, ops.conv) and tensors[0].dtype in HALVES:
        (x, weight), dtype = tensors, results[0].dtype
        if x.dtype is not weight.dtype or dtype not in (x.dtype, F32, F64):
            return results  # it rounds an operand first
        # These widen as they read, so weights stay half the size. But a register tile broadcasts each element of `x`,
        # and to convert that for every few columns would take as long as their products.
        is_reread = x.varies and weight.ndim > 1 and not surely(weight.shape[-1] < FEW_COLUMNS)
        x = wide.get(x) or (x.astype(F32) if is_reread else x)
        wider = (x, wide.get(weight, weight), *arguments[2:-1], F64 if dtype is F64 else F32)
    elif callee is ops.cached_attention and tensors[0].dtype is F16:  # it widens the caches as it reads them
        wider = (wide.get(tensors[0]) or _as_float32(tensors[0]), *arguments[1:])
    elif all(x.dtype is not F16 for x in tensors) or callee in (ops.matmul, ops.conv):
        return results
    elif callee.__module__ == movement.__name__ and wide.keys().isdisjoint(tensors):
        return results  # it rounds nothing, and moves half the bytes as it is
    else:
        if leaves(arguments, float) and _stays_half(results, tensors):  # `x + 0.1` adds the float16 nearest to 0.1
            arguments = mapped(arguments, float, lambda number: float(const(number, F16).value))
        wider = mapped(arguments, Tensor, lambda x: wide.get(x) or _as_float32(x) if x.dtype is F16 else x)
    pairs = [(y.astype(old.dtype), y) for old, y in zip(results, call(callee, wider), strict=True)]
    wide.update((narrow, y) for narrow, y in pairs if narrow.dtype is F16 and y.dtype is F32)
    return [narrow for narrow, _ in pairs]


def widen_halves(graph: Graph) -> Graph:
    """The graph with float16 only where it is stored or asked for: inputs, weights, outputs, casts and funcs."""
    if all(x.dtype not in HALVES for node in graph.nodes for x in (*node.inputs, *node.results)):
        return graph
    return graph.like(*trace(graph, partial(_widened, {})))
