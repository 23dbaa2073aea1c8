"""Computes the projections of one tensor into heads, as queries, keys and values are, by one matmul.

Their weights stand side by side, and each takes its heads from the joint result, which its readers do in place. A
transpose of the tokens moves from before the matmul to after it, where they see through that too.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from refcomp import ops
from refcomp.graph.matching import Site, untransposed
from refcomp.ops.base import is_one, put
from refcomp.spec.scalar import surely
from refcomp.spec.tensor import Origin, Tensor


class _Projection(NamedTuple):
    """`heads` is a reshape of what the `steps` make of a `product`. Each adds a bias or changes the dtype."""

    product: Origin
    steps: list[Origin]
    heads: Tensor

    @property
    def form(self) -> tuple[object, ...]:
        """What those that are computed together have in common."""
        calls = [(call.callee, call.outputs[0].dtype) for call in (self.product, *self.steps)]
        return *calls, self.product.inputs[1].dtype, str(self.heads.shape[:-2]), self.heads.shape[-1]


def _bias(call: Origin, y: Tensor, site: Site) -> Tensor | None:
    others = [x for x in call.arguments if isinstance(x, Tensor) and x is not y and x.shape == y.shape[-1:]]
    return others[0] if call.callee is ops.add and others and site.known(others[0]) else None


def _projections(x: Tensor, site: Site) -> Iterator[_Projection]:
    for product in filter(None, site.readers[x]):
        if (
            product.callee is not ops.matmul
            or product.inputs[0] is not x
            or not site.known(weight := product.inputs[-1])
        ):
            continue
        y, steps = product.outputs[0], list[Origin]()
        while weight.ndim == 2 and len(site.readers[y]) == 1 and (call := site.readers[y][0]):
            if call.callee is not ops.astype and _bias(call, y, site) is None:
                heads = call.outputs[0]
                fixed = call.callee is ops.reshape and heads.ndim > 2 and all(type(n) is int for n in heads.shape[-2:])
                if fixed and surely(heads.shape[-2] * heads.shape[-1] == y.shape[-1]):
                    yield _Projection(product, steps, heads)
                break
            y, steps = call.outputs[0], [*steps, call]


def _joined(x: Tensor, group: list[_Projection], site: Site) -> Tensor:
    """The heads of all of a group, side by side."""
    source, order = untransposed(x)
    moves = order[-1] == x.ndim - 1
    weights = ops.concat([each.product.inputs[1] for each in group], 1)
    y = ops.matmul(source if moves else x, weights, group[0].product.outputs[0].dtype)
    for calls in zip(*(each.steps for each in group), strict=True):
        if calls[0].callee is ops.astype:
            y = y.astype(calls[0].outputs[0].dtype)
        else:
            y = y + ops.concat([next(filter(site.known, call.inputs)) for call in calls], 0)
    if moves and source is not x:
        y = ops.transpose(y, order)
    *tokens, _, size = group[0].heads.shape
    return ops.reshape(y, (*tokens, y.shape[-1] // size, size))


def rewrite(y: Tensor, site: Site) -> Tensor | None:
    """The bits stay the same, but for the order in which a target sums a matmul of another shape."""
    if (call := site.producer(y)) is None or call.callee is not ops.reshape:
        return None
    # With one token, the transpose that puts the heads first is a second reshape, and no slice is fused through one.
    swapped = [y.buffer.shape[axis] for axis in (0, 2, 1, 3)] if y.ndim == 4 and is_one(y.shape[2]) else None
    moved = list(call.inputs[0].buffer.shape) == swapped
    heads = call.inputs[0] if moved and len(site.readers[call.inputs[0]]) == 1 else y
    while call and call.callee in (ops.reshape, ops.add, ops.astype):
        call = site.producer(next((x for x in call.inputs if not site.known(x)), y))
    if call is None or call.callee is not ops.matmul:
        return None
    found = list(_projections(x := call.inputs[0], site))
    group = [each for each in found for own in found if own.heads is heads and each.form == own.form]
    source, order = untransposed(x)
    if not group or (len(group) == 1 and (source is x or order[-1] != x.ndim - 1)):
        return None
    if (first := group[0].heads) not in site.shared:
        site.shared[first] = _joined(x, group, site)
    starts = [0, *accumulate(int(each.heads.shape[-2]) for each in group)]
    at = next(at for at, each in enumerate(group) if each.heads is heads)
    axis = y.ndim - 2 if heads is y else 1
    joint = ops.reshape(site.shared[first], put(y.shape, axis, starts[-1]))
    return ops.take_range(joint, axis, starts[at], y.shape[axis])
