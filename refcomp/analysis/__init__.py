"""Proofs about bounds, coverage and dependences. Each answers yes, or no with a witness, or unknown."""

from refcomp.analysis.coverage import unwritten_read
from refcomp.analysis.dependence import Conflict, carried_dependence, conflict
from refcomp.analysis.faults import check_func
from refcomp.analysis.order import primed
from refcomp.analysis.solver import prove

__all__ = ["Conflict", "carried_dependence", "check_func", "conflict", "primed", "prove", "unwritten_read"]
