"""The default rules, fastest first. What none of them takes runs on one thread, which fits every func."""

from __future__ import annotations

from refcomp.jit_cuda.rules.attention import is_attention, strips
from refcomp.jit_cuda.rules.hopper import warpgroups
from refcomp.jit_cuda.rules.rows import block_per_row
from refcomp.jit_cuda.rules.threads import independent_loops, thread_per_output, thread_per_sum
from refcomp.jit_cuda.rules.tiles import register_tiles, tensor_cores
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule import Schedule
from refcomp.schedule.patterns import as_stage
from refcomp.schedule.rules import apply_rules
from refcomp.schedule.trace import Trace
from refcomp.spec.backend import Options, Scheduled
from refcomp.spec.errors import ScheduleError
from refcomp.spec.ir import For, Func, statements_of

RULES = (warpgroups, tensor_cores, register_tiles, block_per_row, thread_per_sum, thread_per_output)


def schedule(func: Func, gpu: Gpu, options: Options) -> Scheduled:
    """Give each stage a rule, and then threads to whatever is independent in the other nests."""
    declined: list[str] = []
    if is_attention(func):
        sch = Schedule(func, strict=options.strict, replay=options.check)
        try:
            outcome = strips(sch, gpu, options)
            return Scheduled(sch.func, (f"scores: strips: {outcome}",), sch.trace)
        except ScheduleError as refusal:
            declined = [f"scores: strips: declined: {str(refusal).splitlines()[0]}"]
    done = apply_rules(func, RULES, gpu, options)
    left = [
        nest
        for nest in done.func.body
        if not as_stage(nest) and not any(stmt.concurrent for stmt in statements_of(nest, For))
    ]
    if not left:
        return Scheduled(done.func, (*declined, *done.report), done.trace)
    sch = Schedule(done.func, strict=options.strict, replay=options.check)
    lines = [f"{name}: independent loops: on threads" for nest in left for name in independent_loops(sch, nest, True)]
    report = [line for line in done.report if not lines or ":" in line]
    return Scheduled(sch.func, (*declined, *report, *lines), Trace(func, done.trace.steps + sch.trace.steps))
