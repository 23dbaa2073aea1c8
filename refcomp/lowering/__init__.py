"""The lowering passes that every back end shares. Each maps a func to a func and keeps its bits."""

from refcomp.lowering.allocations import place_allocations
from refcomp.lowering.blocks import erase_blocks
from refcomp.lowering.guards import guard_accesses
from refcomp.lowering.host import host_passes
from refcomp.lowering.simplify import simplify_func
from refcomp.lowering.tails import peel_tails
from refcomp.lowering.unswitch import unswitch_loops, unswitch_vectors

__all__ = ["erase_blocks", "guard_accesses", "host_passes", "peel_tails", "place_allocations", "simplify_func"]
__all__ += ["unswitch_loops", "unswitch_vectors"]
