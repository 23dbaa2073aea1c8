"""The interpreter: it runs any valid program, and traps where the program has no meaning."""

from refcomp.interp.program import Program as Program
from refcomp.interp.program import run as run
from refcomp.interp.tensor_core import mma

__all__ = ["mma"]
