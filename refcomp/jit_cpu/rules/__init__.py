"""The default rules for a CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from refcomp.jit_cpu.rules import (
    arm_dots,
    attention,
    maps,
    nests,
    planes,
    rows,
    sums,
    tiles,
    transposes,
    unpacking,
    windows,
    winograd,
    x86_dots,
)
from refcomp.jit_cpu.rules.costs import operations
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.library import Options, Rule, RuleRunner, Stage, stages, volume
from refcomp.schedule.library.patterns import serial_nests
from refcomp.schedule.library.rules import schedule_steps
from refcomp.spec.backend import Scheduled
from refcomp.spec.ir import Func

RULES: tuple[Rule[CpuTarget], ...] = (
    unpacking.packed_dots,
    arm_dots.dot_product,
    windows.scalar_window,
    winograd.winograd,
    planes.planes,
    windows.channelwise,
    x86_dots.integer_dots,
    unpacking.packed_weights,
    attention.attention,
    transposes.transposed_tiles,
    tiles.contraction,
    rows.rows,
    tiles.window,
    maps.elementwise,
)
"""From the most special to the most general."""
NEEDS: dict[Rule[CpuTarget], Callable[[CpuTarget], bool]] = {
    arm_dots.dot_product: lambda target: any(dot.feature in target.features for dot in arm_dots.SHAPES),
    x86_dots.integer_dots: lambda target: any(dot.feature in target.features for dot in x86_dots.DOTS),
    unpacking.packed_weights: lambda target: target.has_caches,
    attention.attention: lambda target: target.has_caches,
    planes.planes: lambda target: target.has_vectors,
    windows.scalar_window: lambda target: not target.has_vectors,
}
"""The rules that only some targets are offered."""
TINY = 128
"""With no more iterations than this, a call takes longer than the loops do, and scalar ones compile soonest."""


def _is_tiny(stage: Stage, target: CpuTarget) -> bool:
    """Vectors repay a long expression, such as a recurrent cell's gates, after fewer iterations."""
    weight = max(operations(stage) // 4, 1) if target.has_vectors else 1
    return volume(stage.loops) * weight <= TINY


def schedule(func: Func, target: CpuTarget, options: Options) -> Scheduled:
    """The default rules. Without vectors, the steps of a loop over time are as quick as written, and smaller."""
    rules = partial(_schedule, target=target, options=options)
    return schedule_steps(func, rules) if target.has_vectors else rules(func)


def _schedule(func: Func, target: CpuTarget, options: Options) -> Scheduled:
    """Offer each stage to the rules in turn. Only with `fast_math` may a rule choose the order of a sum."""
    runner = RuleRunner(func, options)
    func = runner.sch.func
    if not (options.strict or options.fast_math):
        sums.fix_order(runner.sch, target)
        runner.forbid_rounding()
    if attention.online_products(func):
        own = options.for_rule("", "online_attention")
        runner.attempt("", "online attention", partial(attention.online_attention, target=target, options=own))
    if serial_nests(runner.sch.func):
        runner.attempt("", "independent loops", partial(nests.independent_loops, target=target))
    if not all(_is_tiny(stage, target) for stage in stages(func)):
        runner.offer([rule for rule in RULES if rule not in NEEDS or NEEDS[rule](target)], target)
    return runner.result()
