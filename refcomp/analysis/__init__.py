"""Proofs about bounds, coverage and dependences. Each answers yes, or no with a witness, or unknown."""

from refcomp.analysis.faults import check_func
from refcomp.analysis.solver import prove

__all__ = ["check_func", "prove"]
