"""The default rules, fastest first. What none of them takes runs on one thread, which fits every func."""

from __future__ import annotations

from refcomp.jit_cuda.rules.attention import flash_attention, strips
from refcomp.jit_cuda.rules.hopper import warpgroups
from refcomp.jit_cuda.rules.operands import stage_operands
from refcomp.jit_cuda.rules.rows import block_per_row
from refcomp.jit_cuda.rules.threads import independent_loops, thread_per_output, thread_per_sum
from refcomp.jit_cuda.rules.tiles import register_tiles, tensor_cores
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule import Schedule
from refcomp.schedule.library.patterns import as_stage
from refcomp.schedule.library.rules import apply_rules, declined
from refcomp.schedule.trace import Trace
from refcomp.spec.backend import Options, Outcome, Scheduled
from refcomp.spec.ir import For, Func, statements_of
from refcomp.support.errors import ScheduleError
from refcomp.support.locks import lazy_import

RULES = (warpgroups, tensor_cores, register_tiles, block_per_row, thread_per_sum, thread_per_output)


def schedule(func: Func, gpu: Gpu, options: Options) -> Scheduled:
    """Give each stage a rule, and then threads to whatever is independent in the other nests."""
    refused: list[Outcome] = []
    if found := flash_attention(func):
        sch = Schedule(func, strict=options.strict, replay=options.check)
        try:
            outcome = strips(sch, found, gpu, options)
            options.trial(sch.func)
            return Scheduled(sch.func, (Outcome(outcome, found.scores.name, "strips"),), sch.trace)
        except ScheduleError as refusal:
            refused = [declined(refusal, found.scores.name, "strips")]
    staged = stage_operands(func, gpu, options)
    if options.check and staged != func:
        with lazy_import():
            from refcomp.gate import replay
        replay(func, staged, not gpu.tf32, "staging the operands")
    done = _on_threads(apply_rules(staged, RULES, gpu, options), options)
    return Scheduled(done.func, (*refused, *done.report), done.trace if staged == func else None)


def _on_threads(done: Scheduled, options: Options) -> Scheduled:
    """Go on from the rules, with the nests that are neither stages nor concurrent yet."""
    left = [
        nest
        for nest in done.func.body
        if not as_stage(nest) and not any(stmt.concurrent for stmt in statements_of(nest, For))
    ]
    if not left:
        return done
    sch = Schedule(done.func, strict=options.strict, replay=options.check)
    names = [name for nest in left for name in independent_loops(sch, nest, True)]
    lines = [Outcome("on threads", name, "independent loops") for name in names]
    try:
        options.trial(sch.func)
    except ScheduleError as refusal:
        return Scheduled(done.func, (declined(refusal, "", "independent loops"), *done.report), done.trace)
    report = [line for line in done.outcomes if not lines or line.stage]
    return Scheduled(sch.func, (*report, *lines), Trace(done.trace.start, done.trace.steps + sch.trace.steps))
