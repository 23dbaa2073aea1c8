"""The default rules, fastest first. What none of them takes runs on one thread, which fits every func."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from refcomp.jit_cuda.launch import MAX_REPEATS
from refcomp.jit_cuda.rules.attention import flash_attention, tiled_attention
from refcomp.jit_cuda.rules.block_dots import dots_in_registers
from refcomp.jit_cuda.rules.depthwise import depthwise
from refcomp.jit_cuda.rules.hopper import warpgroups
from refcomp.jit_cuda.rules.operands import stage_operands
from refcomp.jit_cuda.rules.rows import block_per_row, thread_per_row
from refcomp.jit_cuda.rules.thin import thin_product
from refcomp.jit_cuda.rules.threads import independent_loops, thread_per_output, thread_per_sum
from refcomp.jit_cuda.rules.tiles import register_tiles
from refcomp.jit_cuda.rules.transposes import transposed_tiles
from refcomp.jit_cuda.rules.warp_attention import warp_attention
from refcomp.jit_cuda.rules.warps import tensor_cores
from refcomp.jit_cuda.rules.windows import small_windows
from refcomp.jit_cuda.target import Gpu
from refcomp.schedule.library import Options, RuleRunner
from refcomp.schedule.library.patterns import serial_nests
from refcomp.schedule.library.rules import schedule_steps
from refcomp.spec.backend import Scheduled
from refcomp.spec.ir import Func

RULES = (
    dots_in_registers,
    thin_product,
    warpgroups,
    tensor_cores,
    register_tiles,
    depthwise,
    block_per_row,
    small_windows,
    thread_per_row,
    thread_per_sum,
    transposed_tiles,
    thread_per_output,
)


def schedule(func: Func, gpu: Gpu, options: Options) -> Scheduled:
    """The default rules. The host repeats the launches of a loop over time."""
    return schedule_steps(func, partial(_schedule, gpu=gpu, options=options), MAX_REPEATS)


def _schedule(func: Func, gpu: Gpu, options: Options) -> Scheduled:
    """Give an attention or each stage a rule, and then threads to whatever is independent in the other nests."""
    staged = stage_operands(func, gpu, options)
    runner = RuleRunner(staged, options)
    if found := tiled_attention(staged):
        rule = flash_attention if "sm_90a" in gpu.features else warp_attention
        runner.attempt(found.scores.name, "flash attention", partial(rule, found, gpu, options))
    runner.offer(RULES, gpu)
    if serial_nests(runner.sch.func):
        runner.attempt("", "independent loops", independent_loops)
    # Staging is no step of a schedule, so no trace leads from `func` to the result.
    return runner.result() if staged == func else replace(runner.result(), trace=None)
