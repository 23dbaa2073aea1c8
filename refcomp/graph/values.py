"""Works out, while a model is read, the small tensors that decide shapes. Their elements may be symbolic sizes."""

from __future__ import annotations

from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np

from refcomp.spec.affine import simplify
from refcomp.spec.arithmetic import apply
from refcomp.spec.expr import CHOICES, Const, Expr, Load, Op, Var, cast, const, substitute, variables
from refcomp.spec.nests import Nest, volume
from refcomp.spec.node import map_children
from refcomp.spec.scalar import Scalar, Undecided, as_expr, without_floats
from refcomp.spec.tensor import Stage, Tensor, in_order, make_func
from refcomp.support.errors import Trap
from refcomp.support.locks import lazy_import
from refcomp.support.pages import require_memory

MAX_SYMBOLIC = 64
"""The most steps that a stage may take and still be followed symbolically."""


class Values:
    """Evaluates tensors that depend on constants and sizes alone, through the stages that define them."""

    def __init__(self) -> None:
        self.arrays: dict[Tensor, np.ndarray] = {}

    def __getitem__(self, tensor: Tensor) -> np.ndarray:
        """The elements: an array of the tensor's dtype, or of objects if some are Scalars."""
        for stage in in_order([tensor], lambda x: None if x in self.arrays else x.stage):
            self._run(stage)
        return tensor.constant.array if tensor.constant else self.arrays[tensor]

    def _run(self, stage: Stage) -> None:
        for y in stage.outputs:
            require_memory(f"{y.name}, which a shape depends on,", prod(map(int, y.shape)) * y.dtype.bytes)
        results = [np.zeros([int(extent) for extent in y.shape], y.dtype.numpy) for y in stage.outputs]
        inputs = [self[x] for x in stage.inputs]
        nest = Nest.of(stage.body[0]) if len(stage.body) == 1 else None
        if nest is None or volume(nest.loops) > MAX_SYMBOLIC:
            sizes: list[Expr] = [var for var in variables(stage.body) if var.is_size]
            sizes += [n.expr for array in inputs if array.dtype == object for n in array.flat if isinstance(n, Scalar)]
            if sizes:
                raise Undecided(sizes[0])
            with lazy_import():  # a warm start needs no interpreter
                from refcomp import interp
            interp.run(make_func("shape", [*stage.inputs, *stage.outputs], [stage]), inputs + results)
            self.arrays.update(zip(stage.outputs, results, strict=True))
            return
        result = results[0].astype(object)
        partial = {stage.outputs[0]: result, **dict(zip(stage.inputs, inputs, strict=True))}
        stores = [*substitute(nest.block.init, nest.block.bindings), nest.store]
        for point in product(*(range(Scalar(loop.extent)) for loop in nest.loops)):
            place = {loop.var: Const(at) for loop, at in zip(nest.loops, point, strict=True)}
            for store in stores[-1:] if any(point[result.ndim :]) else stores:
                value = _evaluate(substitute(store.value, place), partial)  # type: ignore[attr-defined]
                result[point[: result.ndim]] = value.value if isinstance(value, Const) else Scalar(value)
        symbolic = any(isinstance(element, Scalar) for element in result.flat)
        self.arrays[stage.outputs[0]] = result if symbolic else result.astype(results[0].dtype)


def _evaluate(expr: Expr, arrays: dict[Tensor, Any]) -> Expr:
    match expr:
        case Const() | Var():
            return expr
        case Load(buffer, indices):
            array = arrays[buffer.tensor]  # type: ignore[attr-defined]
            place = tuple(int(Scalar(_evaluate(index, arrays))) for index in indices)
            if not all(0 <= at < extent for at, extent in zip(place, array.shape, strict=True)):
                raise Trap(f"the index {list(place)} is outside {buffer.name}, of shape {array.shape}", "bounds")
            return as_expr(array.item(place), expr.dtype)
        case Op(name, (condition, yes, no)) if name in CHOICES:
            return _evaluate(yes if Scalar(_evaluate(condition, arrays)) else no, arrays)
    folded: Any = map_children(expr, partial(_evaluate, arrays=arrays))
    if all(isinstance(arg, Const) for arg in folded.args):
        args = [np.array(arg.value, arg.dtype.numpy) for arg in folded.args]
        return const(apply(folded.name, args, expr.dtype).item(), expr.dtype)
    if folded.args[0].dtype.is_float and expr.dtype.is_int:
        return cast(as_expr(without_floats(Scalar(folded))), expr.dtype)
    return simplify(folded, {})
