"""Keeps float32 between the operators of a float16 graph, as onnxruntime does on a CPU.

A CPU computes on halves in float32 anyway, and a model that was exported from mixed precision counts on that: its
spelled-out layer norm squares values that float16 cannot hold the square of.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refcomp import ops
from refcomp.ops import movement
from refcomp.spec.dtypes import F16, F32, as_dtype
from refcomp.spec.expr import const
from refcomp.spec.graph import Graph, call, leaves, mapped, trace
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Tensor

_AS_WRITTEN = (ops.bitcast, ops.quantize, ops.dequantize, ops.attention)
"""What these give is defined on the bits of a float16."""


class _Widener:
    """A rule for `trace`. Its results keep their dtypes, and `wide` has the float32 that a float16 was rounded from."""

    def __init__(self) -> None:
        self.wide: dict[Tensor, Tensor] = {}

    def _arguments(self, callee: Any, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        """The arguments with which an operator gives its results unrounded, or None if it stays as written."""
        tensors = leaves(arguments, Tensor)
        if callee in _AS_WRITTEN or all(x.dtype is not F16 for x in tensors):
            return None
        if callee in (ops.matmul, ops.conv):  # these widen as they read, so weights stay half the size
            *operands, dtype = mapped(arguments, Tensor, lambda x: self.wide.get(x, x))
            return (*operands, F32 if as_dtype(dtype or F16) is F16 else dtype) if _all_halves(tensors, dtype) else None
        if callee.__module__ == movement.__name__ and self.wide.keys().isdisjoint(tensors):
            return None
        # A number beside a float16 tensor is a float16, unless its type says `float`, as an epsilon's does.
        numbers = [param.annotation == "Any" for param in callee.signature.parameters.values()]
        typed = [
            _half(x) if number and isinstance(x, float) else x for x, number in zip(arguments, numbers, strict=True)
        ]
        return mapped(typed, Tensor, lambda x: self.wide.get(x) or x.astype(F32) if x.dtype is F16 else x)

    def __call__(self, callee: Any, arguments: tuple[Any, ...]) -> Sequence[Tensor]:
        results = call(callee, arguments)
        if callee is ops.astype and results[0].dtype is F16:
            x, _, storage = arguments
            if storage and x.dtype is F32:
                self.wide[results[0]] = x
            return results
        if isinstance(callee, Func) or (wider := self._arguments(callee, arguments)) is None:
            return results
        pairs = [(y.astype(old.dtype), y) for old, y in zip(results, call(callee, wider), strict=True)]
        self.wide.update((narrow, y) for narrow, y in pairs if narrow.dtype is F16 and y.dtype is F32)
        return [narrow for narrow, _ in pairs]


def _all_halves(operands: Sequence[Tensor], dtype: Any) -> bool:
    """Whether a product takes its operands as they are, and does not round one to `dtype` first."""
    return all(x.dtype is F16 for x in operands) and as_dtype(dtype or F16).is_float


def _half(number: float) -> float:
    return float(const(number, F16).value)


def widen_halves(graph: Graph) -> Graph:
    """The graph with float16 only where it is stored or asked for: inputs, weights, outputs, casts and funcs."""
    if all(x.dtype is not F16 for node in graph.nodes for x in node.results):
        return graph
    return graph.like(*trace(graph, _Widener()))
