"""Which accesses of a vector loop can be one wide access. The rules and the lowering both ask."""

from __future__ import annotations

from math import gcd

from refcomp.spec.access import reads_memory
from refcomp.spec.addresses import address
from refcomp.spec.affine import Linear, Simplifier
from refcomp.spec.expr import Buffer, Expr, Var, variables

WIDEST = 16
"""The bytes in the widest access."""


def run_length(buffer: Buffer, indices: tuple[Expr, ...], var: Var, count: int, rules: Simplifier) -> int:
    """How many elements one aligned access can move as `var` runs up to `count`. It divides `count`."""
    swizzle = buffer.layout.swizzle
    form = rules.linear(address(buffer, indices, swizzled=False))
    rest = {atom: factor for atom, factor in form.terms.items() if atom != var}
    if form.terms.get(var) != 1 or var in variables(rest) or any(map(reads_memory, rest)):
        return 1
    # A swizzle moves whole runs of this many elements. A 0 sets no limit in a gcd.
    unswizzled = 1 << min(swizzle[1:]) if swizzle else 0
    return gcd(WIDEST // buffer.dtype.bytes, count, unswizzled, rules.alignment(Linear(rest, form.offset)))
