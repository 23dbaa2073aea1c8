"""Lets a loop whose extent is a size be bound to `threadIdx`: a fixed number of threads take its iterations in turn."""

from __future__ import annotations

from refcomp.lowering import edit
from refcomp.schedule.primitives.loops import split
from refcomp.spec.affine import greatest, ranges_of
from refcomp.spec.expr import sizes_in
from refcomp.spec.ir import For, Func, LoopKind, statements_of

_THREADS = {"threadIdx.x": 128, "threadIdx.y": 4, "threadIdx.z": 2}
_MOST_THREADS = 1024


def split_dynamic_threads(func: Func) -> Func:
    """Split each such loop that may be longer than a block has threads, and bind the inner part."""
    for loop in statements_of(func, For):
        if loop.thread not in _THREADS or not sizes_in(loop.extent):
            continue
        if greatest(loop.extent, ranges_of(edit.loops_around(func, loop))) > _MOST_THREADS:
            plain = edit.loop_named(func, loop.var.name).but(kind=LoopKind.SERIAL, thread="", annotations=())
            done = split(func, plain, [None, _THREADS[loop.thread]])
            assert isinstance(done.made, list)
            inner = edit.loop_named(done.func, done.made[1].var.name)
            func = edit.replace(done.func, inner, inner.but(kind=LoopKind.BOUND, thread=loop.thread))
    return func
