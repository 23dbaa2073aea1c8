"""te's schedules, whose steps are noted and then taken in a `refcomp.Schedule`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

from refcomp import Schedule, ScheduleError
from refcomp.compat.tvm.names import Partial, offer
from refcomp.ops import te
from refcomp.spec.ir import Block, written
from refcomp.spec.node import find

_MARKS = ("parallel", "vectorize", "unroll", "bind", "annotate")


class Stage(Partial):
    """The steps for one operation. Each has a primitive's name, its axes, its other arguments and the axes it makes."""

    def __init__(self, op: Any) -> None:
        self.op, self.steps = op, list[tuple[str, Sequence[Any], Sequence[Any], list[Any]]]()
        self.place: Any = "root"

    def _note(self, name: str, axes: Sequence[Any], *rest: Any, makes: int = 0) -> Any:
        self.steps.append((name, axes, rest, [SimpleNamespace(loop=object()) for _ in range(makes)]))
        return self.steps[-1][-1]

    def _mark(self, name: str, axis: Any, *rest: Any) -> None:
        self._note(name, [axis], *rest)

    parallel, vectorize = partialmethod(_mark, "parallel"), partialmethod(_mark, "vectorize")
    unroll, bind = partialmethod(_mark, "unroll"), partialmethod(_mark, "bind")

    def pragma(self, var: Any, pragma_type: str, pragma_value: Any = 1) -> None:
        self._mark("annotate", var, f"pragma_{pragma_type}", pragma_value)

    def split(self, parent: Any, factor: int | None = None, nparts: int | None = None) -> Any:
        return self.divide(parent, [nparts, factor])

    def divide(self, axis: Any, factors: Sequence[int | None]) -> Any:
        return self._note("split", [axis], factors, makes=len(factors))

    def fuse(self, *axes: Any) -> Any:
        return self._note("fuse", axes, makes=1)[0]

    def reorder(self, *axes: Any) -> None:
        self._note("reorder", axes)

    def tile(self, x_parent: Any, y_parent: Any, x_factor: int, y_factor: int) -> Any:
        (x_outer, x_inner), (y_outer, y_inner) = self.split(x_parent, x_factor), self.split(y_parent, y_factor)
        self.reorder(*(axes := (x_outer, y_outer, x_inner, y_inner)))
        return axes

    def compute_at(self, parent: Stage, scope: Any) -> None:
        self.place = parent, scope

    def compute_inline(self) -> None:
        self.place = "inline"

    def compute_root(self) -> None:
        self.place = "root"


@offer("te.create_schedule")
class Stages(Partial):
    """A te schedule. Its parameters are not known until it is built, so that is when a step may be refused."""

    tuned: Schedule | None = None
    """What stands in for a template's steps, once it has been tuned."""

    def __init__(self, ops: Any) -> None:
        self._stages: dict[Any, Stage] = {}
        self._caches: list[tuple[Any, Any, str, Sequence[Any]]] = []

    def __getitem__(self, tensor: Any) -> Stage:
        return self._stages.setdefault(op := getattr(tensor, "op", tensor), Stage(op))

    def cache_read(self, tensor: Any, scope: str, readers: Any) -> Any:
        readers = [self[reader].op for reader in (readers if isinstance(readers, Sequence) else [readers])]
        self._caches.append((cache := te.compute(tensor.shape, tensor, tensor.name), tensor, scope, readers))
        return cache

    def cache_write(self, tensor: Any, scope: str) -> Any:
        self._caches.append((cache := replace(tensor, stage=replace(tensor.op)), tensor, scope, ()))
        return cache

    def apply(self, args: Sequence[Any], replay: bool = True) -> Schedule:
        """The `refcomp.Schedule` with these parameters."""
        if not args:
            raise ScheduleError("a te schedule is built with its tensors, as in build(s, [A, B])")
        sch = Schedule(te.create_prim_func(args), replay=replay)
        if self.tuned and self.tuned.trace.start == sch.func:
            return self.tuned
        tensors, blocks = [arg for arg in args if isinstance(arg, te.Tensor)], find(sch.func, Block)
        homes = {op: sch.get_block(blocks.pop(0).name) for op in te.stages(tensors) for _ in find(op.body, Block)}
        if strays := [
            op.name for op in self._stages.keys() - homes.keys() - {c[0].op for c in self._caches} if op.body
        ]:
            raise ScheduleError(f"{strays[0]} is scheduled, but is not computed for these arguments")
        for cache, tensor, scope, readers in self._caches:
            if readers:
                (source,) = (
                    written(sch.get(homes[tensor.op])) if tensor.stage else [sch.func.params[tensors.index(tensor)]]
                )
                homes[cache.op] = sch.cache_read(homes[readers[0]], source, scope, [homes[op] for op in readers])
            else:  # in te the cache takes over the computation, and the tensor becomes the copy
                homes[cache.op], homes[tensor.op] = homes[tensor.op], sch.cache_write(homes[tensor.op], 0, scope)
        order = [block.name for block in find(sch.func, Block)]
        self._take(sch, sorted(homes.items(), key=lambda pair: -order.index(sch.get(pair[1]).name)))
        return sch

    def _take(self, sch: Schedule, homes: Sequence[tuple[Any, Any]]) -> None:
        """Place and shape each stage after its consumers, as te does, and mark loops last."""
        loops: dict[tuple[Stage, Any], Any] = {}

        def loop(stage: Stage, axis: Any) -> Any:
            if (found := loops.get((stage, getattr(axis, "loop", None)))) is None:
                raise ScheduleError(f"a step names an axis that is not one of {stage.op.name}'s, or not a consumer's")
            return found

        def take(stage: Stage, marks: bool) -> None:
            for name, axes, rest, made in (step for step in stage.steps if (step[0] in _MARKS) == marks):
                results = getattr(sch, name)(*(loop(stage, axis) for axis in axes), *rest)
                results = results if isinstance(results, list) else [results]
                loops.update(zip(((stage, axis.loop) for axis in made), results, strict=False))

        for op, block in homes:
            if self[op].place == "inline":
                sch.compute_inline(block)
        for stage, block in ((self[op], block) for op, block in homes if self[op].place != "inline"):
            if stage.place != "root":
                sch.compute_at(block, loop(*stage.place), preserve_unit_loops=True)
            axes, own = [*stage.op.axis, *stage.op.reduce_axis], sch.get_loops(block)
            own = own[len(own) - len(sch.get(block).axes) :]
            loops.update(zip(((stage, axis.loop) for axis in axes), own, strict=False))
            take(stage, marks=False)
        for op, _ in homes:
            take(self[op], marks=True)


@offer("te.thread_axis")
def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> str:
    """The name of a GPU axis, for `bind`."""
    return tag or dom
