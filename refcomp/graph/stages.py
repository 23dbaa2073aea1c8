"""How a stage of an operator reads its inputs. These facts, and no name or flag, are what fusion decides on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from refcomp.ops.base import is_one
from refcomp.spec.access import reads_memory
from refcomp.spec.dtypes import F32, HALVES, INDEX
from refcomp.spec.expr import ONE, ZERO, Expr, Load, Op, only_sizes, substitute, variables
from refcomp.spec.nests import Nest, volume
from refcomp.spec.node import find
from refcomp.spec.scalar import Scalar, surely
from refcomp.spec.tensor import Stage, Tensor

FEW_TERMS = 64
"""A sum of no more terms than this takes about as long as transposing its operand and its result."""


class StagePattern:
    """A stage and its access pattern.

    It has a `nest` if it gives each element of one result as a function of that element's indices. One without, such
    as a scatter or a scan, is opaque. That nest is the `original` stage's, so a layer that a model repeats needs no
    statements of its own. Only `element` reads this stage's own tensors.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage, self.result = stage, stage.outputs[0]
        original = stage.original
        nest = Nest.of(original.body[0]) if len(original.body) == len(stage.outputs) == 1 else None
        loads = find(nest.store, Load) if nest else []
        if nest:
            written = {nest.store.indices, *(load.indices for load in loads if load.buffer is nest.store.buffer)}
            nest = nest if written == {tuple(loop.var for loop in nest.spatial)} else None
        self.nest = nest
        pairs = zip(stage.inputs, original.inputs, strict=True)
        self.loads = {x: [load for load in loads if nest and load.buffer is first.buffer] for x, first in pairs}
        self.reduces = bool(nest and nest.reduce)
        self.work = volume(nest.loops) if nest else 0
        self.value = nest.store.value if nest else None

    def element(self, indices: Sequence[Expr]) -> Expr:
        """The element of an elementwise stage's result at some indices, in terms of its inputs."""
        nest = self.nest if self.stage is self.stage.original else Nest.of(self.stage.body[0])
        assert nest
        return substitute(nest.store.value, {x.var: at for x, at in zip(nest.loops, indices, strict=True)})

    def permutes(self, x: Tensor) -> bool:
        """Whether it reads all of `x` at one place whose indices are plain loops, as in `x[j, i]`."""
        places = set(self.loads[x])
        return self.nest is not None and len(places) == 1 and self.nest.indexing(places.pop()) is not None

    def reads_in_place(self, x: Tensor) -> bool:
        """Whether each element of the result reads only the same element of `x`."""
        if self.nest is None or self.reduces or x.buffer.shape != self.result.buffer.shape or self.looks_up(x):
            return False
        axes = [(axis, loop.var) for axis, loop in enumerate(self.nest.loops) if loop.extent != ONE]
        return all(load.indices[axis] == var for load in self.loads[x] for axis, var in axes)

    def looks_up(self, x: Tensor) -> bool:
        """Whether it reads `x` at an index that may be out of range: one from the data, or one that no loop moves."""
        indices = {pair for load in self.loads[x] for pair in zip(load.indices, x.buffer.shape, strict=True)}
        fixed = [(Scalar(at), Scalar(n)) for at, n in indices if at != ZERO and only_sizes(at)]
        return any(reads_memory(at) for at, _ in indices) or not all(surely((at >= 0) & (at < n)) for at, n in fixed)

    def is_copy(self) -> bool:
        """Whether it computes nothing and reads one tensor at most, as a slice, a broadcast or a fill does."""
        return self.nest is not None and not isinstance(self.value, Op) and len(self.stage.inputs) <= 1

    def is_widening(self) -> bool:
        """Whether it only converts a tensor of 16-bit floats to float32."""
        match self.value, self.stage.inputs:
            case Op("cast", (Load(),), dtype), [x]:
                return dtype is F32 and x.dtype in HALVES and self.reads_in_place(x)
        return False

    def widens(self) -> bool:
        """Whether it only takes 16-bit floats to float32, which costs a reader less than the bytes that it saves."""
        match self.value:
            case Op("cast", (Load() as load,)) if not self.reduces:
                return load.dtype in HALVES and self.result.dtype is F32 and self.reads_in_place(self.stage.inputs[0])
        return False

    def is_transpose(self) -> bool:
        """Whether it only puts the axes of a tensor in another order."""
        alike = [x for x in self.stage.inputs if Counter(x.buffer.shape) == Counter(self.result.buffer.shape)]
        return self.is_copy() and any(map(self.permutes, alike))

    def transposes_rows(self) -> bool:
        """Whether it is a transpose that keeps the last axis, and so moves whole rows."""
        return bool(
            self.nest and self.is_transpose() and self.nest.loads[0].indices[-1:] == self.nest.store.indices[-1:]
        )

    def is_padding(self) -> bool:
        """Whether it copies a tensor axis by axis into a larger one, with a fill or repeated elements around it."""
        match self.value:
            case (Load() as load) | Op("if_then_else", (_, Load() as load, _)) if self.nest:
                source, shape = load.buffer.shape, self.result.buffer.shape
                fills = all(at == ZERO for other in self.nest.loads if other != load for at in other.indices)
                if fills and len(source) == len(shape) and source != shape:
                    axes = zip(load.indices, self.nest.loops, source, strict=True)
                    return all(x.var in variables(at) and surely(Scalar(x.extent) >= n) for at, x, n in axes)
        return False

    def slides_over_planes(self) -> bool:
        """Whether it is a convolution of few terms, over an image that had its channels first or has only one."""
        if not self.nest or len(self.stage.inputs) != 2 or not 1 < volume(self.nest.reduce) <= FEW_TERMS:
            return False
        pixels, taps = ({x.var for x in loops if x.extent != ONE} for loops in (self.nest.spatial, self.nest.reduce))
        for image, loads in self.loads.items():
            if any(variables(at) & pixels and variables(at) & taps for load in loads for at in load.indices[:-1]):
                source = image.stage and StagePattern(image.stage)
                if source and source.is_padding():
                    source = (padded := source.stage.inputs[0].stage) and StagePattern(padded)
                moved = source and source.is_transpose() and not source.transposes_rows()
                return image.dtype.is_float and bool(moved or is_one(image.shape[-1]))
        return False

    def is_row_of(self, whole: Tensor) -> bool:
        """Whether the result has one element for each row of `whole`."""
        shape = self.result.buffer.shape
        lead = max((axis + 1 for axis, n in enumerate(self.result.shape) if not is_one(n)), default=1)
        return len(shape) == whole.ndim > lead and shape[:lead] == whole.buffer.shape[:lead]

    def multiplies_inputs(self) -> bool:
        """Whether it is a matrix product of floats, and neither factor is a weight."""
        factors = [x for x in self.stage.inputs if self.reduces and x.varies and self.permutes(x)]
        return self.reduces and self.result.dtype.is_float and len(factors) == len(self.stage.inputs) == 2

    def sums_rows(self, x: Tensor) -> bool:
        """Whether it sums along the last axis of `x`, and its result has the same rows."""
        along = [loop.var for loop in self.nest.reduce] if self.nest else []
        same_rows = x.buffer.shape[:-1] == self.result.buffer.shape[:-1]
        return same_rows and all([load.indices[-1]] == along for load in self.loads[x])

    def adds_up_blocks(self, dots: StagePattern) -> bool:
        """Whether it sums, in floats, the integer dot products that another stage gives for each block of terms."""
        both = self.reduces and self.result.dtype.is_float and dots.reduces and dots.result.dtype.is_int
        return both and dots.is_anchor and self.permutes(dots.result) and dots.result.ndim == self.result.ndim + 1

    @cached_property
    def is_stencil(self) -> bool:
        """Whether it is a sum of products that is written out, over several elements of one tensor."""
        taps = [x for x, loads in self.loads.items() if len(set(loads)) > 2 and not self.looks_up(x)]
        if not (taps and self.nest) or self.reduces:
            return False
        names = {op.name for op in find(self.nest.store, Op) if op.dtype is not INDEX}
        return "fma" in names or (self.result.dtype.is_int and {"add", "mul", "select"} <= names)

    @cached_property
    def is_anchor(self) -> bool:
        """Whether it reads elements many times, as a matmul, a pool or a stencil does. Kernels are built around it."""
        inputs = self.stage.inputs
        return (len(inputs) > 1 or not all(map(self.permutes, inputs))) if self.reduces else self.is_stencil
