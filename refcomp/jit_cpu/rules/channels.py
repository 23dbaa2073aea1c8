"""The rule for windows that keep each channel to itself: depthwise convolutions and pools, with channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from refcomp.jit_cpu.rules.costs import count, lanes, operations
from refcomp.jit_cpu.rules.moves import contract, current, local_sums, use_threads
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.library import patterns
from refcomp.schedule.library.patterns import Stage
from refcomp.schedule.library.rules import require, result_of
from refcomp.spec.backend import Options
from refcomp.spec.expr import Const, Load, Op, variables
from refcomp.spec.ir import Func

MOST_PIXELS = 8
"""So many sums hide the latency of their updates."""
WIDEST_WINDOW = 7
LONGEST_TERM = 4


def _pad(func: Func, load: Load) -> Stage | None:
    """The stage that gives an operand, if it only puts a constant around whole pixels."""
    pad = patterns.producer(func, load.buffer)
    match pad and pad.store.value:
        case Op("if_then_else", (test, Load() as source, Const())) if pad and not pad.reduce:
            return pad if pad.stride(source, pad.loops[-1]) == 1 and pad.loops[-1].var not in variables(test) else None
    return None


def read_out(sch: Schedule, finish: Any, tile: Any, terms: Sequence[Any], block: Any) -> None:
    """Compute an epilogue in vectors after each iteration of `tile`, and start the sums just before their `terms`."""
    sch.reverse_compute_at(finish, tile, preserve_unit_loops=True)
    after, handles = current(sch, finish)
    sums = next(load for load in after.loads if load.buffer == result_of(sch, block))
    own = after.loops[len(after.loops) - len(after.block.axes) :]
    along = [loop for loop in own if loop.var in variables(sums.indices[-1])]
    require(along, "its epilogue does not follow the channels")
    if along[-1] is not own[-1]:
        sch.reorder(*(handles[loop.var] for loop in own if loop is not along[-1]), handles[along[-1].var])
    sch.vectorize(handles[along[-1].var])
    sch.vectorize(sch.get_loops(sch.decompose_reduction(block, terms[0]))[-1])


def channelwise(sch: Schedule, stage: Stage, target: CpuTarget, options: Options) -> str:
    """A few neighbouring pixels share their loads. Padding is tested for as it is read, and never stored."""
    window, width = [loop for loop in stage.reduce if count(loop) > 1], lanes(stage, target)
    require(window and len(stage.spatial) > 2 and width > 1, "it is no window over an image")
    *_, across, channels = stage.spatial
    slides = [load for load in stage.loads if {across.var, window[-1].var} <= variables(load.indices[-2:-1])]
    apart = all(stage.stride(access, channels) == 1 for access in stage.accesses)
    require(slides and apart and count(channels) >= min(width, 8), "it does not slide along vectors of channels")
    require(all(isinstance(loop.extent, Const) and count(loop) for loop in stage.reduce), "its window varies")
    require(count(window[-1]) <= WIDEST_WINDOW and operations(stage) <= LONGEST_TERM, "its terms are too long")
    block, after, pad = sch.get_block(stage.name), patterns.epilogue(sch.func, stage), _pad(sch.func, slides[0])
    contract(sch, block, stage, target, options)
    if pad and len(patterns.readers(sch.func, slides[0].buffer)) == 1:
        sch.compute_inline(pad.name)
    total = count(across)
    even = sorted(range(1, MOST_PIXELS + 1), key=lambda n: math.ceil(total / n) * (n + 4) * (1.2 if total % n else 1))
    pixels = options.knob("pixels", even[:4])
    finish = local_sums(sch, block, after)
    _, handles = current(sch, block)
    outer, terms = ([handles[loop.var] for loop in loops] for loops in (stage.spatial, stage.reduce))
    outer[-2], pixel = sch.split(outer[-2], [None, pixels])
    outer[-1], lane = sch.split(outer[-1], [None, min(width, count(channels))])
    sch.reorder(*outer, *terms, pixel, lane)
    read_out(sch, finish, outer[-1], terms, block)
    sch.unroll(handles[window[-1].var])
    sch.unroll(pixel)
    sch.vectorize(lane)
    use_threads(sch, outer[:-1], count(*stage.loops) / width)
    return f"{pixels} pixels at a time" + (f", with {after.name}" if after else "")
