"""Shows a func's steps: as coloured diffs in a terminal, or as one self-contained page."""

from __future__ import annotations

import html
import json
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from importlib.resources import files
from string import Template

from rich.text import Text

from refcomp.tools.bisect import Stage
from refcomp.tools.view.picture import Pictures

_CONTEXT = 2
_EXAMPLE_SIZE = 24


def _diff(steps: Sequence[Stage], position: int) -> list[tuple[str, str]]:
    """The lines before and after a step, each marked " ", "-" or "+". One that was only indented counts as kept."""
    old, new = (str(steps[at].func).split("\n")[1:] for at in (max(position - 1, 0), position))
    matcher = SequenceMatcher(None, [line.strip() for line in old], [line.strip() for line in new], autojunk=False)
    lines = []
    for tag, old_start, old_stop, start, stop in matcher.get_opcodes():
        lines += [("-", line) for line in old[old_start:old_stop] if tag != "equal"]
        lines += [(" " if tag == "equal" else "+", line) for line in new[start:stop]]
    return lines


def coloured(steps: Sequence[Stage]) -> Iterator[Text]:
    """For each step, a rich Text of the lines that it changed and a few around them."""
    for position, step in enumerate(steps):
        text, lines = Text.assemble((f"{position}. {step.title}", "bold")), _diff(steps, position)
        near = {at + by for at, (mark, _) in enumerate(lines) if mark != " " for by in range(-_CONTEXT, _CONTEXT + 1)}
        for at, (mark, line) in enumerate(lines):
            if at in near or position == 0:
                text.append(f"\n{mark} {line}", {"+": "green", "-": "red"}.get(mark))
            elif at + 1 in near:
                text.append("\n  ...", "dim")
        yield text if near or position == 0 else text.append("\n  no change", "dim")


def page(steps: Sequence[Stage], sizes: Mapping[str, int]) -> str:
    """An HTML document that loads nothing else. A size that is not given gets a small value within its range."""
    every = {size for step in steps for size in step.func.sizes}
    example = {size.name: max(size.least, min(size.bound or 0, _EXAMPLE_SIZE)) for size in every}
    pictures = Pictures(dict(sorted((example | dict(sizes)).items())))
    shown = [{"title": x.title, "lines": _diff(steps, at), "panels": pictures.of(x.func)} for at, x in enumerate(steps)]
    data = {"steps": shown, "sizes": pictures.sizes, "tables": [json.loads(table) for table in pictures.tables]}
    assets = {name: (files(__name__) / f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")  # so that no name can end the script
    return Template(assets.pop("html")).substitute(assets, name=html.escape(steps[0].func.name), data=embedded)
