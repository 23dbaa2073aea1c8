"""te's schedules. Their steps are recorded, and then taken in a `refcomp.Schedule` once the parameters are known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace
from typing import NamedTuple

from refcomp.compat.tvm.names import Incomplete, export
from refcomp.ops import te
from refcomp.schedule import Schedule
from refcomp.schedule.handles import Handle
from refcomp.spec.ir import Block, written
from refcomp.spec.node import find
from refcomp.spec.scalar import IterVar
from refcomp.spec.tensor import Stage as Operation
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import ScheduleError

Axis = IterVar | SimpleNamespace
"""An operation's own index, or one that a step made. Its `loop` identifies either."""
_ANNOTATIONS = ("parallel", "vectorize", "unroll", "bind", "annotate")


class _Step(NamedTuple):
    primitive: str
    axes: Sequence[Axis]
    arguments: Sequence[object]
    results: list[Axis]


class Stage(Incomplete):
    """The steps for one operation, and where it is computed."""

    def __init__(self, op: Operation) -> None:
        self.op, self.steps, self.inlined = op, list[_Step](), False
        self.attached: tuple[Stage, Axis] | None = None

    def _record(self, primitive: str, axes: Sequence[Axis], *arguments: object, results: int = 0) -> list[Axis]:
        self.steps.append(_Step(primitive, axes, arguments, [SimpleNamespace(loop=object()) for _ in range(results)]))
        return self.steps[-1].results

    def _annotate(self, primitive: str, axis: Axis, *arguments: object) -> None:
        self._record(primitive, [axis], *arguments)

    parallel, vectorize = partialmethod(_annotate, "parallel"), partialmethod(_annotate, "vectorize")
    unroll, bind = partialmethod(_annotate, "unroll"), partialmethod(_annotate, "bind")

    def pragma(self, var: Axis, pragma_type: str, pragma_value: object = 1) -> None:
        self._annotate("annotate", var, f"pragma_{pragma_type}", pragma_value)

    def split(self, parent: Axis, factor: int | None = None, nparts: int | None = None) -> list[Axis]:
        return self.divide(parent, [nparts, factor])

    def divide(self, axis: Axis, factors: Sequence[int | None]) -> list[Axis]:
        """A split into any number of loops, as AutoTVM's `define_split` gives."""
        return self._record("split", [axis], factors, results=len(factors))

    def fuse(self, *axes: Axis) -> Axis:
        return self._record("fuse", axes, results=1)[0]

    def reorder(self, *axes: Axis) -> None:
        self._record("reorder", axes)

    def tile(self, x_parent: Axis, y_parent: Axis, x_factor: int, y_factor: int) -> tuple[Axis, ...]:
        (x_outer, x_inner), (y_outer, y_inner) = self.split(x_parent, x_factor), self.split(y_parent, y_factor)
        self.reorder(*(axes := (x_outer, y_outer, x_inner, y_inner)))
        return axes

    def compute_at(self, parent: Stage, scope: Axis) -> None:
        self.inlined, self.attached = False, (parent, scope)

    def compute_inline(self) -> None:
        self.inlined, self.attached = True, None

    def compute_root(self) -> None:
        self.inlined, self.attached = False, None


@export("te.create_schedule")
class TeSchedule(Incomplete):
    """A te schedule. Its parameters are not known until it is built, so that is when a step may be refused."""

    tuned: Schedule | None = None
    """What stands in for a template's steps, once it has been tuned."""

    def __init__(self, ops: object) -> None:
        self._stages: dict[Operation, Stage] = {}
        self._caches: dict[Operation, tuple[Tensor, str, list[Operation]]] = {}
        """For each cache, its tensor, its scope and its readers. A cache of writes has no readers."""

    def __getitem__(self, tensor: Tensor | Operation) -> Stage:
        return self._stages.setdefault(op := tensor.op if isinstance(tensor, Tensor) else tensor, Stage(op))

    def cache_read(self, tensor: Tensor, scope: str, readers: Tensor | Sequence[Tensor | Operation]) -> Tensor:
        cache = te.compute(tensor.shape, tensor, tensor.name)
        listed = readers if isinstance(readers, Sequence) else [readers]
        self._caches[cache.op] = tensor, scope, [self[reader].op for reader in listed]
        return cache

    def cache_write(self, tensor: Tensor, scope: str) -> Tensor:
        cache = replace(tensor, stage=replace(tensor.op))
        self._caches[cache.op] = tensor, scope, []
        return cache

    def apply(self, args: Sequence[Tensor], replay: bool = True) -> Schedule:
        """The `refcomp.Schedule` with these parameters."""
        if not args:
            raise ScheduleError("a te schedule is built with its tensors, as in build(s, [A, B])")
        sch = Schedule(te.create_prim_func(args), replay=replay)
        if self.tuned and self.tuned.trace.start == sch.func:
            return self.tuned
        tensors, unclaimed = [arg for arg in args if isinstance(arg, Tensor)], iter(find(sch.func, Block))
        # The func has the operations' blocks in order. One that has several is scheduled by its last.
        blocks = {op: sch.get_block(next(unclaimed).name) for op in te.stages(tensors) for _ in find(op.body, Block)}
        if strays := [op.name for op in self._stages.keys() - blocks.keys() - self._caches.keys() if op.body]:
            raise ScheduleError(f"{strays[0]} is scheduled, but is not computed for these arguments")
        for cache, (tensor, scope, readers) in self._caches.items():
            if readers:
                (source,) = (
                    written(sch.get(blocks[tensor.op])) if tensor.stage else [sch.func.params[tensors.index(tensor)]]
                )
                blocks[cache] = sch.cache_read(blocks[readers[0]], source, scope, [blocks[op] for op in readers])
            else:  # in te the cache takes over the computation, and the tensor becomes the copy
                blocks[cache], blocks[tensor.op] = blocks[tensor.op], sch.cache_write(blocks[tensor.op], 0, scope)
        order = [block.name for block in find(sch.func, Block)]
        last_first = sorted(blocks, key=lambda op: -order.index(sch.get(blocks[op]).name))
        _take_steps(sch, {self[op]: blocks[op] for op in last_first})
        return sch


def _take_steps(sch: Schedule, blocks: dict[Stage, Handle]) -> None:
    """Place and shape each stage after its consumers, as te does.

    Annotations come last, since the proof that a loop may be parallel or bound must see all that is placed in it.
    """
    loops: dict[tuple[Stage, object], Handle] = {}

    def loop(stage: Stage, axis: Axis) -> Handle:
        if (found := loops.get((stage, getattr(axis, "loop", None)))) is None:
            raise ScheduleError(f"a step names an axis that is not one of {stage.op.name}'s, or not a consumer's")
        return found

    def take(stage: Stage, annotations: bool) -> None:
        for step in (step for step in stage.steps if (step.primitive in _ANNOTATIONS) == annotations):
            made = getattr(sch, step.primitive)(*(loop(stage, axis) for axis in step.axes), *step.arguments)
            keys = [(stage, axis.loop) for axis in step.results]
            loops.update(zip(keys, made if isinstance(made, list) else [made], strict=False))

    for stage, block in blocks.items():
        if stage.inlined:
            sch.compute_inline(block)
    for stage, block in ((stage, block) for stage, block in blocks.items() if not stage.inlined):
        if stage.attached:
            sch.compute_at(block, loop(*stage.attached), preserve_unit_loops=True)
        axes, nest = [*stage.op.axis, *stage.op.reduce_axis], sch.get_loops(block)
        own = nest[len(nest) - len(sch.get(block).axes) :]  # those outside belong to the consumer
        loops.update(zip(((stage, axis.loop) for axis in axes), own, strict=False))
        take(stage, annotations=False)
    for stage in blocks:
        take(stage, annotations=True)


export("te.thread_axis")(lambda dom=None, tag="", name="": tag or dom)  # `bind` takes a GPU axis by its name
