"""The interpreter: it runs any valid program, and traps where the program has no meaning.

Read `reference` to learn what a func means. `program` runs one quickly, on `vectorized` and its extension `gpu`.
"""

from refcomp.interp.program import Program as Program
from refcomp.interp.program import run as run
from refcomp.interp.tensor_core import mma

__all__ = ["mma"]
