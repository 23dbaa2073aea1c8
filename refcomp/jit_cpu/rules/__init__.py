"""The default rules for a CPU."""

from __future__ import annotations

from refcomp.jit_cpu.rules.channels import channelwise
from refcomp.jit_cpu.rules.integers import integer_dots
from refcomp.jit_cpu.rules.maps import elementwise
from refcomp.jit_cpu.rules.rows import rows
from refcomp.jit_cpu.rules.tiles import contraction, window
from refcomp.jit_cpu.rules.winograd import winograd
from refcomp.jit_cpu.target import CpuTarget
from refcomp.schedule.patterns import stages, volume
from refcomp.schedule.rules import apply_rules
from refcomp.spec.backend import Options, Scheduled
from refcomp.spec.ir import Func

RULES = (winograd, channelwise, integer_dots, contraction, rows, window, elementwise)
TINY = 128
"""With no more iterations than this, a call takes longer than the loops do, and scalar ones compile soonest."""


def schedule(func: Func, target: CpuTarget, options: Options) -> Scheduled:
    """Offer each stage to the rules in turn."""
    if all(volume(stage.loops) <= TINY for stage in stages(func)):
        return Scheduled(func, ("serial loops, as written",))
    if target.is_x86:
        return apply_rules(func, RULES, target, options)
    from refcomp.jit_cpu import arm_rules

    return apply_rules(func, (*arm_rules.RULES, *RULES), target, options)
