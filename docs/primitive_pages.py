"""Writes primitives.md from the primitives, their conditions and their conformance cases.

python -m docs.primitive_pages
"""

import inspect
from pathlib import Path

import refcomp
from conformance.runner import all_cases
from refcomp.schedule.invariants import INVARIANTS
from refcomp.schedule.schedule import FAMILIES, PRIMITIVES

PAGE = Path(__file__).parent / "reference" / "primitives.md"
OPENING = """\
# Schedule primitives

<!-- Written by `python -m docs.primitive_pages`. Change the code, not this page. -->

Each is a method of `refcomp.Schedule`, with TVM's name and arguments. [Schedules](../guides/schedules.md) explains
handles, traces and refusals. An *exact* step keeps the bits of every result. One that *may round* keeps their values
over the reals. A refusal's `rule` is the name of the condition that failed.
"""


def sentence(text):
    return " ".join(text.split())


def table(conditions):
    rows = [f"| `{each.name}` | {sentence(each.meaning)} |" for each in conditions]
    return ["", "| condition | what must hold |", "|---|---|", *rows] if rows else []


def signature(primitive):
    params = [each for each in primitive.signature.parameters.values() if each.name not in ("func", "random")]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in params])
    return f"sch.{primitive.name}{bare}"


def body(func):
    """A func's text, from its first statement on."""
    lines = str(func).splitlines()
    start = next(at for at, line in enumerate(lines) if line.startswith("def "))
    return [line.removeprefix("    ") for line in lines[start + 1 :]]


def example(case):
    schedule = refcomp.Schedule(refcomp.parse(case["program"]), replay=False)
    schedule.run(case["steps"])
    lines = ["# before", *body(schedule.trace.start), "", "# steps", *case["steps"].splitlines()]
    return ["", "```py docs/primitive_pages.py", *lines, "", "# after", *body(schedule.func), "```"]


def entry(primitive, case):
    lines = ["", f"### {primitive.name}", "", f"`{signature(primitive)}`", "", inspect.getdoc(primitive.edit)]
    if primitive.made_of:
        lines += ["", f"It has the conditions of {' and '.join(f'`{part.name}`' for part in primitive.made_of)}."]
    if case:
        lines += ["", "**Exact.**" if primitive.exact else "**May round.**", *table(primitive.needs), *example(case)]
    return lines


def page():
    examples = {case["name"]: case for _, case in all_cases() if "steps" in case and "refused" not in case}
    groups = {family: [x for x in PRIMITIVES.values() if x.edit.__module__ == family.__name__] for family in FAMILIES}
    titles = {family: family.__name__.rpartition(".")[2].capitalize() for family in FAMILIES}
    lines = [OPENING, "| family | steps |", "|---|---|"]
    for family, found in groups.items():
        lines.append(f"| {titles[family]} | {', '.join(f'[{each.name}](#{each.name})' for each in found)} |")
    lines += ["", "These conditions must hold after every step:", *table(INVARIANTS)]
    for family, found in groups.items():
        lines += ["", f"## {titles[family]}", "", family.__doc__]
        lines += [line for primitive in found for line in entry(primitive, examples.get(primitive.name))]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
