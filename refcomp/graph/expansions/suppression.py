"""Non-maximum suppression on a GPU: the candidates are sorted, and a block takes a class's a chunk at a time.

Its threads hold each box of the chunk against those kept so far, and against the others in the chunk. One thread then
goes through the chunk in order, with only masks of bits to test.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from refcomp import ops
from refcomp.graph.expansions.blocks import THREADS
from refcomp.ops import te
from refcomp.ops.base import clamped, wide
from refcomp.ops.ordering import BOX, box_of, overlap
from refcomp.ops.statements import Code
from refcomp.spec.dtypes import INDEX
from refcomp.spec.scalar import Dim, Scalar, ceil_div
from refcomp.spec.tensor import Tensor

CHUNK = 32
PARTS = THREADS // CHUNK
"""How many threads share a box's tests."""
HIDDEN = 1 << CHUNK
"""In a box's mask, bit `i` says that it overlaps box `i` of its chunk, and this one that it is out in any case."""


def _row(x: Tensor, *at: Scalar) -> list[Scalar]:
    return [x[(*at, part)] for part in range(BOX)]


def _copy(code: Code, target: Sequence[Scalar], source: Sequence[Scalar]) -> None:
    for place, value in zip(target, source, strict=True):
        code.set(place, value)


def suppress_overlaps(
    exact: bool, corners: Tensor, scores: Tensor, candidates: Tensor, count: Dim, threshold: Tensor
) -> Tensor:
    (*lines, n), length, limit = scores.shape, candidates.shape[2], threshold[(0,) * threshold.ndim]
    order = ops.argsort(ops.gather_elements(scores, ops.minimum(candidates, n - 1), 2), descending=True)
    code, chosen, corners = Code(), Tensor((*lines, count), INDEX, "suppress"), wide(corners)
    kept = Tensor((*lines, count, BOX), corners.dtype, "kept")
    with code.each(chosen.shape) as at:
        code.set(chosen[at], -1)
    with code.each(lines) as line:
        found = code.array([1], INDEX, "found", "shared")[0]
        code.set(found, 0)
        with code.loop(ceil_div(length, CHUNK), "chunk") as chunk:
            numbers = code.array([CHUNK], INDEX, "numbers", "shared")
            boxes = code.array([CHUNK, BOX], corners.dtype, "boxes", "shared")
            masks = code.array([CHUNK, PARTS], INDEX, "masks", "shared")
            with code.loop(CHUNK, "box") as i:
                tried = (chunk * CHUNK + i < length) & (found < count)
                ranked = candidates[(*line, clamped(order[(*line, clamped(chunk * CHUNK + i, length))], length))]
                code.set(numbers[i], number := code.let(te.if_then_else(tried, ranked, n), "number"))
                given = [corners[line[0], clamped(number, n), part] for part in range(4)]
                _copy(code, _row(boxes, i), box_of(code, given))
            with code.each(masks.shape) as (i, part):
                mask = code.variable(te.select(numbers[i] < n, te.const(0, INDEX), HIDDEN), "mask")
                other = code.variable(part, "other")
                with code.during((mask == 0) & (other < found)):
                    hit = overlap(_row(boxes, i), _row(kept, *line, clamped(other, count))) > limit
                    code.set(mask, te.select(hit, HIDDEN, mask))
                    code.set(other, other + PARTS)
                with code.when(mask == 0), code.loop(CHUNK // PARTS, "turn") as turn:
                    hit = overlap(_row(boxes, i), _row(boxes, turn * PARTS + part)) > limit
                    code.set(mask, mask | hit.astype(INDEX) << turn * PARTS + part)
                code.set(masks[i, part], mask)
            taken = code.variable(te.const(HIDDEN, INDEX), "taken")
            with code.when(found < count), code.loop(CHUNK, "box") as i:
                hits = reduce(or_, (masks[i, part] for part in range(PARTS)))
                with code.when((hits & taken == 0) & (found < count)):
                    code.set(chosen[(*line, clamped(found, count))], numbers[i])
                    _copy(code, _row(kept, *line, clamped(found, count)), _row(boxes, i))
                    code.set(taken, taken | te.const(1, INDEX) << i)
                    code.set(found, found + 1)
    return code.define([chosen, kept])
