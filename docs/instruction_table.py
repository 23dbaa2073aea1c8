"""Writes instruction_table.md from the instructions' records: `python -m docs.instruction_table`."""

from pathlib import Path

from refcomp.spec.instructions import FAMILIES
from refcomp.spec.ir import Needs

PAGE = Path(__file__).parent / "reference" / "instruction_table.md"
OPENING = """\
# Every built-in instruction

<!-- Written by `python -m docs.instruction_table`. Change the code, not this page. -->

These are the names that `tensorize` takes. [Instructions](../guides/instructions.md) explains them. An operand in
bold is written, and one with no scope may be in any memory.
"""


def _operand(param, needs, written):
    scope = "" if needs.scopes == Needs().scopes else f" in {' or '.join(needs.scopes)}"
    name = f"**{param.name}**" if written else param.name
    return f"{name}: {'x'.join(map(str, param.shape)) or 'one'} {param.dtype}{scope}"


def _row(record):
    pairs = zip(record.body.params, record.needs, strict=True)
    operands = "; ".join(_operand(param, needs, param in record.body.outputs) for param, needs in pairs)
    return f"| `{record.name}` | {operands} | {record.issuer} | `{record.feature}` |"


def page():
    lines = [OPENING]
    for family in FAMILIES:
        lines += [f"## {family.__name__.rpartition('.')[2]}\n", family.__doc__.splitlines()[0], ""]
        lines += ["| name | operands | issuer | feature |", "|---|---|---|---|", *map(_row, family.records()), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
