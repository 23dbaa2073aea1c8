"""The lowering passes that every back end shares. Each maps a func to a func and keeps its bits."""

from refcomp.lowering.allocations import place_allocations
from refcomp.lowering.blocks import erase_blocks
from refcomp.lowering.guards import guard_accesses
from refcomp.lowering.simplify import simplify_func
from refcomp.lowering.tails import peel_tails

__all__ = ["erase_blocks", "guard_accesses", "peel_tails", "place_allocations", "simplify_func"]
