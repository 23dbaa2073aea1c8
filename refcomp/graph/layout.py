"""Layout propagation: keeps channels last between convolutions and pools, by sinking transposes until they cancel."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from refcomp import ops
from refcomp.graph.checks import replay_change, subgraphs
from refcomp.graph.matching import at_rank, is_scalar
from refcomp.ops.base import Operator, Shape, axes_of, axis_of, is_one, put
from refcomp.spec.graph import Graph, call, leaves, mapped, trace
from refcomp.spec.ir import Func
from refcomp.spec.scalar import greatest_of, product
from refcomp.spec.tensor import Tensor

Order = tuple[int, ...]
_RESHAPES = (ops.reshape, ops.squeeze, ops.expand_dims)
_POOLS = (ops.max_pool, ops.average_pool, ops.norm_pool)
_LONG_ROW = 32


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


class _Carrier:
    """A rule for `trace`. `sources` has, for each tensor that is a transpose of another, that one and the order.

    The tensors in `images` have their channels last because they come from an operator that slides a window.
    """

    def __init__(self, check: bool) -> None:
        self.sources: dict[Tensor, tuple[Tensor, Order]] = {}
        self.images: set[Tensor] = set()
        self.check = check

    def arrange(self, x: Tensor, order: Order) -> Tensor:
        """A transpose, joined with the one before it, and a view if it moves only axes of extent 1."""
        x, first = self.sources.get(x, (x, tuple(range(x.ndim))))
        order = tuple(first[axis] for axis in order)
        moved = [axis for axis in order if not is_one(x.shape[axis])]
        result = ops.reshape(x, [x.shape[a] for a in order]) if moved == sorted(moved) else ops.transpose(x, order)
        if result is not x:
            self.sources[result] = x, order
        return result

    def regroup(self, x: Tensor, shape: Shape) -> Tensor | None:
        """A reshape of a transpose as a transpose of a reshape, if the axes that it joins were neighbours before."""
        # (N, H, W, C) transposed to (N, C, H, W) and reshaped to (N, C, H * W) is (N, H * W, C), transposed.
        source, order = self.sources[x]
        kept = [axis for axis in range(source.ndim) if not is_one(source.shape[axis])]
        old = [kept.index(axis) for axis in order if axis in kept]
        sizes = [source.shape[kept[at]] for at in old]
        # Both shapes are cut wherever they hold as many elements so far. That pairs up groups of their axes.
        ends = {str(product(shape[:end])): end for end in range(len(shape) + 1)}
        cuts = [(at, ends[n]) for at in range(1, len(old) + 1) if (n := str(product(sizes[:at]))) in ends]
        groups = [(old[a:c], range(b, d)) for (a, b), (c, d) in pairwise([(0, 0), *cuts])]
        apart = any(axes != list(range(axes[0], axes[0] + len(axes))) for axes, _ in groups)
        if apart or "0" in ends or cuts[-1:] != [(len(old), len(shape))]:
            return None
        new = tuple(axis for _, axes in sorted(groups, key=lambda group: group[0]) for axis in axes)
        return self.arrange(ops.reshape(source, [shape[axis] for axis in new]), _inverse(new))

    def as_image(self, x: Tensor) -> Tensor:
        """Tokens that are folded into a grid with their features first, as a vision transformer's, are an image."""
        source, order = self.sources.get(x, (x, ()))
        if x.ndim > 3 and order and order[1] == x.ndim - 1:
            pixels = [axis for axis in put(order, 1) if not is_one(source.shape[axis])]
            if pixels == sorted(pixels):  # axes of extent 1 may stand anywhere
                self.images.add(image := ops.reshape(source, (*put(x.shape, 1), x.shape[1])))
                return self.arrange(image, (0, x.ndim - 1, *range(1, x.ndim - 1)))
        return x

    def below(self, callee: Operator, arguments: Sequence[Any], order: Order) -> Sequence[object] | None:
        """The arguments with which `callee` gives, before the transpose by `order`, what it gives after it."""
        rank, back = len(order), _inverse(order)

        def unmoved(x: Tensor) -> Tensor:
            if is_scalar(x) and x.ndim < rank:
                return x
            return self.arrange(at_rank(x, rank), back)

        match callee, arguments:
            case _ if callee.pointwise:
                return mapped(arguments, Tensor, unmoved)
            case ops.concat | ops.take_range | ops.upsample, [x, axis, *rest]:
                return mapped(x, Tensor, unmoved), order[axis_of(axis, rank)], *rest
            case ops.pad, [x, widths, *rest]:
                return unmoved(x), [widths[axis] for axis in back], *rest
            case ops.gather | ops.interpolate, [x, Tensor(ndim=1) as places, axis, *rest]:  # as a resize is read
                return unmoved(x), places, order[axis_of(axis, rank)], *rest
            case ops.reduce_sum | ops.reduce_mean | ops.reduce_max | ops.reduce_min, [x, axes, keepdims] if keepdims:
                moved = [order[axis] for axis in sorted(axes_of(axes, rank))]
                return (unmoved(x), moved, True) if moved == sorted(moved) else None  # the order of a sum must stay
            case ops.layer_norm, [x, scale, bias, axes, epsilon]:  # as an instance norm is read
                moved = [order[axis] for axis in sorted(axes_of(axes, rank))]
                operands = mapped([x, scale, bias], Tensor, unmoved)
                return (
                    (*operands, moved, epsilon) if moved == sorted(moved) and (len(moved) > 1 or moved == [1]) else None
                )
        return None

    def has_planes(self, x: Tensor) -> bool:
        """Whether a pool's operand has its channels last only for the pool, and rows long enough for vectors."""
        source, order = self.sources.get(x, (x, ()))
        moved = order == (0, *range(2, x.ndim), 1) and not is_one(x.shape[-1])
        return moved and source not in self.images and greatest_of(x.shape[-2]) >= _LONG_ROW

    def by_planes(self, pool: Operator, x: Tensor, window: Sequence[object]) -> Tensor:
        """A pool of each channel as an image of its own, which needs no transpose before it or after it."""
        source, order = self.sources[x]
        y = pool(ops.reshape(source, (product(source.shape[:2]), *source.shape[2:], 1)), *window)
        return self.arrange(ops.reshape(y, (*source.shape[:2], *y.shape[1:-1])), order)

    def __call__(self, callee: Operator | Func, arguments: Sequence[Any]) -> Sequence[Tensor]:
        if isinstance(callee, Func):
            return call(callee, arguments)
        tensors = leaves(arguments, Tensor)
        rank = max((tensor.ndim for tensor in tensors), default=0)
        channels_first = (0, rank - 1, *range(1, rank - 1))
        moved = [self.sources[tensor] for tensor in tensors if tensor in self.sources]
        reads_image = any(source in self.images and order == channels_first for source, order in moved)
        result = None
        if callee is ops.transpose and arguments[1] is not None:
            result = self.arrange(tensors[0], axes_of(arguments[1], rank))
        elif callee in _RESHAPES and moved:
            result = self.regroup(tensors[0], callee(*arguments).shape)
            if result is not None and moved[0][1] == (0, 2, 1):
                result = self.as_image(result)
        elif callee in _POOLS and self.has_planes(tensors[0]):
            result = self.by_planes(callee, tensors[0], arguments[1:])
        elif reads_image and rank > 2 and (earlier := self.below(callee, arguments, channels_first)):
            self.images.add(image := callee(*earlier))
            result = self.arrange(image, channels_first)
        if result is None:
            results = call(callee, arguments)
            if "strides" in callee.signature.parameters or (callee not in _RESHAPES and self.images & set(tensors)):
                self.images.update(y for y in results if y.ndim == rank)
            return results
        if self.check:
            pair = subgraphs(callee.name, [self.sources.get(x, (x,))[0] for x in tensors], callee(*arguments), result)
            replay_change(*pair, f"moving a transpose past {callee.name}")
        return (result,)


def carry_layouts(graph: Graph, check: bool = False) -> Graph:
    """Join transposes, and move those that put channels first past the operators that can work in either layout."""
    if all(node.callee != "transpose" for node in graph.nodes):
        return graph
    return graph.like(*trace(graph, _Carrier(check)))
