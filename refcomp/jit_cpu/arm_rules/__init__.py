"""The default rules that go first on Arm cores."""

from refcomp.jit_cpu.arm_rules.dots import dot_product
from refcomp.jit_cpu.arm_rules.windows import scalar_window

RULES = (dot_product, scalar_window)
