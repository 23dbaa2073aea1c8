"""How the tuner and the command line print figures."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence


def duration(seconds: float) -> str:
    """A kernel's time, in milliseconds or microseconds."""
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None) -> str:
    """Aligned columns, each line ending in a newline. Cells fold to fit `width`, which is by default the terminal's."""
    # rich is slow to import.
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    grid = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))  # so that a name is never read as markup
    Console(file=(text := io.StringIO()), width=width, color_system=None, force_jupyter=False).print(grid)
    return text.getvalue()
