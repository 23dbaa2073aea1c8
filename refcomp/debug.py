"""The debugger. See docs/guides/debugging.md."""

from refcomp.tools.debugger import bisect, diffs, html, notebook, stop, watch

__all__ = ["bisect", "diffs", "html", "notebook", "stop", "watch"]
