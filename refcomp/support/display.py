"""How a notebook draws refcomp's objects. The tools that draw them lie above them, so `refcomp` hands those down."""

from collections.abc import Callable

HTML: dict[str, Callable[[object], str]] = {}
"""For the name of a class, what its `_repr_html_` calls. It is filled once, when `refcomp` is imported."""
