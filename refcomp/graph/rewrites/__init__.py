"""Algebraic rewrites: identities over the reals that no dependence test proves. Each is a module here.

A module's `rewrite(y, site, **options)` looks at how the tensor `y` is computed. It returns an equal tensor, made with
operators from any that come before `y`, or None. The options are those of the back end that asked for it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from refcomp import interp, ops
from refcomp.ops.base import is_one
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import sizes_in
from refcomp.spec.graph import Graph, freeze, trace
from refcomp.spec.tensor import Origin, Tensor, in_order, make_func
from refcomp.support.locks import lazy_import

REWRITES = ("qdq", "batch_norm", "attention", "factors", "winograd")
"""The closed list, in the order in which they are tried."""


def _origin(tensor: Tensor) -> Origin | None:
    return tensor.origins[-1] if tensor.origins else None


def is_normal(values: np.ndarray | None, dtype: DType) -> bool:
    """Whether some numbers are known, and each is 0 or has the full precision of `dtype`."""
    if values is None:
        return False
    sizes, limits = np.abs(values[values != 0]), np.finfo(dtype.numpy)
    return bool(((sizes >= limits.tiny) & (sizes <= limits.max)).all())


class Site:
    """What a rewrite may ask about the graph. `readers` has the calls that read a tensor, and None for the caller.

    Without `fast_math`, a rewrite may neither narrow the range nor let an output feel an input that it does not read.
    """

    def __init__(self, outputs: list[Tensor], fast_math: bool) -> None:
        self.fast_math = fast_math
        self.calls: list[Origin] = in_order(outputs, _origin)
        self.readers: dict[Tensor, list[Origin | None]] = defaultdict(list, {y: [None] for y in outputs})
        self._known: set[Tensor] = set()
        for call in self.calls:
            for x in dict.fromkeys(call.inputs):
                self.readers[x].append(call)
            if all(map(self.known, call.inputs)):
                self._known.update(call.outputs)

    def known(self, *values: Any) -> bool:
        """Whether each is a number, or a tensor that depends on no input."""
        return all(not isinstance(x, Tensor) or x.constant or x in self._known for x in values)

    def value(self, x: Tensor) -> np.ndarray | None:
        """The elements of a tensor that operators make from constants alone, for proofs about its range."""
        if x.constant:
            return x.constant.array
        if x.stage is None:
            return None
        moved = self.made_by(x, ops.transpose)  # as most weights are, and NumPy need not copy them
        if moved and (array := self.value(moved.x)) is not None:
            return array.transpose(moved.axes)
        stages = in_order([x], lambda tensor: tensor.stage)
        given = list(dict.fromkeys(each for stage in stages for each in stage.inputs if each.stage is None))
        arrays = [each.constant.array for each in given if each.constant and each.constant.array is not None]
        if len(arrays) < len(given):
            return None
        func = make_func("constant", [*given, x], stages)
        if sizes_in((*func.body, *x.buffer.shape)):
            return None
        interp.run(func, [*arrays, result := np.zeros(x.shape, x.dtype.numpy)])
        return result

    def made_by(self, tensor: Any, operator: Any, alone: bool = False) -> Any:
        """The arguments, as attributes, if `operator` gave a tensor; and, with `alone`, only one call reads that."""
        call = _origin(tensor) if isinstance(tensor, Tensor) else None
        if call is None or call.callee is not operator or (alone and len(self.readers[tensor]) > 1):
            return None
        return SimpleNamespace(**dict(zip(operator.signature.parameters, call.arguments, strict=True)))

    def scalings(self, y: Tensor, alone: bool) -> Iterator[tuple[Tensor, Any, bool]]:
        """Each way to read `y` as a tensor of its rank and one number: those two, and whether it divides by that."""
        times, over = (self.made_by(y, operator, alone) for operator in (ops.multiply, ops.divide))
        readings = [(times.x, times.y), (times.y, times.x)] if times else [(over.x, over.y)] if over else []
        for x, factor in readings:
            if isinstance(x, Tensor) and x.ndim == y.ndim and all(map(is_one, getattr(factor, "shape", ()))):
                yield x, factor, bool(over)


def _replace(
    outputs: list[Tensor], rewrite: Callable[[Tensor, Site], Any], name: str, check: bool, fast_math: bool
) -> int:
    """Try one rewrite on each tensor, from the last back, so that the longest pattern wins. Returns its count."""
    site, needed, count = Site(outputs, fast_math), set(outputs), 0
    old = {y for call in site.calls for y in call.outputs}
    for y in (y for call in reversed(site.calls) for y in call.outputs if y in needed):
        if (new := None if site.known(y) else rewrite(y, site)) is None:
            needed.update(y.origins[-1].inputs)
            continue
        added = in_order([new], lambda x: None if x in old else _origin(x))
        read = dict.fromkeys(x for x in (new, *(x for call in added for x in call.inputs)) if x in old or not x.origins)
        if check:
            with lazy_import():  # only a checked build pays for importing it
                from refcomp.gate import replay
            given = [x for x in read if not site.known(x)]
            names = [f"x{at}" for at in range(len(given))]
            before, after = (freeze(name, given, [result], names, ["y"]) for result in (y, new))
            replay(before, after, exact=False, what=f"the rewrite {name}")
        y.origins = [Origin(ops.reshape, (new, y.shape), (new,), (y,))]  # which the next trace passes over
        needed.update(read)
        count += 1
    return count


def apply_rewrites(
    graph: Graph, wanted: Mapping[str, Any], check: bool = False, fast_math: bool = False
) -> tuple[Graph, Counter[str]]:
    """The graph after the rewrites that are `wanted`, and how often each applied. With `check`, each is replayed."""
    names, applied = [name for name in REWRITES if name in wanted], Counter[str]()
    if not names:
        return graph, applied
    tensors = None
    for name in names:
        inputs, outputs = tensors = tensors or trace(graph)
        with lazy_import():
            rewrite = partial(import_module(f"{__name__}.{name}").rewrite, **wanted[name])
        if count := _replace(outputs, rewrite, name, check, fast_math):
            applied[name] = count
            graph, tensors = graph.like(inputs, outputs), None
    return graph, applied
