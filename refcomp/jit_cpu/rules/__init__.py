"""The default rules for a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from refcomp.jit_cpu.rules.channels import channelwise
from refcomp.jit_cpu.rules.integers import integer_dots
from refcomp.jit_cpu.rules.maps import elementwise
from refcomp.jit_cpu.rules.rows import rows
from refcomp.jit_cpu.rules.sums import settle_sums
from refcomp.jit_cpu.rules.tiles import contraction, window
from refcomp.jit_cpu.rules.transposes import transposed_tiles
from refcomp.jit_cpu.rules.winograd import winograd
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule import Schedule
from refcomp.schedule.library.patterns import stages, volume
from refcomp.schedule.library.rules import Rule, apply_rules
from refcomp.schedule.trace import Trace
from refcomp.spec.backend import Options, Scheduled
from refcomp.spec.ir import Func
from refcomp.support.locks import lazy_import

RULES = (winograd, channelwise, integer_dots, transposed_tiles, contraction, rows, window, elementwise)
TINY = 128
"""With no more iterations than this, a call takes longer than the loops do, and scalar ones compile soonest."""


def _rules(target: CpuTarget) -> Sequence[Rule[CpuTarget]]:
    if target.has_vectors and "neon" not in target.features:
        return RULES
    with lazy_import():
        from refcomp.jit_cpu.rules import arm
    return *arm.RULES, *RULES


def schedule(func: Func, target: CpuTarget, options: Options) -> Scheduled:
    """Offer each stage to the rules in turn. Only with `fast_math` may a rule choose the order of a sum."""
    sch = Schedule(func, strict=options.strict, replay=options.check)
    if not (options.strict or options.fast_math):
        settle_sums(sch, target)
        options = replace(options, strict=True)
    if all(volume(stage.loops) <= TINY for stage in stages(func)):
        return Scheduled(sch.func, ("serial loops, as written",), sch.trace)
    done = apply_rules(sch.func, _rules(target), target, options)
    return replace(done, trace=Trace(func, sch.trace.steps + done.trace.steps))
