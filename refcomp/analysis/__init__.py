"""Proofs about bounds, coverage and dependences. Each answers yes, or no with a witness, or unknown.

The model is polyhedral: an access runs at the integer points of its loops where its conditions hold, and every question
becomes "is this set empty?". `radix` settles most of them by arithmetic, and `solver` hands the rest to isl. Unknown
always counts against the step that asked.
"""

from refcomp.analysis.faults import check_func
from refcomp.analysis.solver import prove

__all__ = ["check_func", "prove"]
