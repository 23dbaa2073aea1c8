"""The default rules that go first on Arm cores."""

from refcomp.jit_cpu.rules.arm.dots import dot_product
from refcomp.jit_cpu.rules.arm.windows import scalar_window

RULES = (dot_product, scalar_window)
