"""TVMScript in Python source: `from refcomp.script import ir as I, tir as T`. See docs/reference/text.md."""

from refcomp.compat.tvmscript import ir, tir

tirx = tir
__all__ = ["ir", "tir", "tirx"]
