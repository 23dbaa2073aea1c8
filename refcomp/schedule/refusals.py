"""Words a refusal for the user: the rule, the place, the witness and the remedy."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from refcomp.analysis.dependence import Conflict
from refcomp.schedule.primitive import Primitive, Refusal
from refcomp.spec.ir import Block, Call, For, Stmt, Store, statements


def _line(stmt: Stmt) -> str:
    if isinstance(stmt, For):
        stmt = stmt.but(body=())
    elif isinstance(stmt, Block):
        stmt = Block(stmt.name, (), ())
    return str(stmt).splitlines()[0]


def explain(primitive: Primitive, given: list[Any], values: Mapping[str, Any], refusal: Refusal) -> str:
    """The message for a step that was `given` some arguments, which were read as `values`."""
    flat = [each for value in values.values() for each in (value if isinstance(value, list | tuple) else [value])]
    subjects = list(dict.fromkeys(each for each in flat if isinstance(each, For | Block)))[:3]
    leaves: Sequence[Stmt] = [stmt for stmt in statements(subjects[:1]) if isinstance(stmt, Store | Call)][-1:]
    if isinstance(refusal.witness, Conflict):
        leaves = list(dict.fromkeys(access.stmt for access in (refusal.witness.first, refusal.witness.second)))
    shown = ", ".join("..." if callable(each) else reprlib.repr(each) for each in given)
    place = [f"    {_line(stmt)}" for stmt in subjects] + [f"        {_line(stmt)}" for stmt in leaves]
    place = place or [f"    def {values['func'].name if values else 'main'}(...):"]
    lines = [f"{primitive.name}({shown}) needs {refusal.wants} (rule {refusal.rule})"]
    lines += [line if len(line) <= 120 else f"{line[:117]}..." for line in place]
    return "\n".join([*lines, f"  {str(refusal.witness).splitlines()[0][:400]}", f"  {refusal.remedy}"])
