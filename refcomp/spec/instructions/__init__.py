"""The built-in instructions, by name. Each file holds the records of one family.

A "cuda" template is CUDA C statements in `string.Template` syntax. For each parameter `P` of the body:

- `$P` points to the tile's first element. For a `wmma.*` operand it is this thread's eight `unsigned` registers.
- `${P_stride}` is the number of elements from one row of the tile to the next.

An "llvm" template is straight-line LLVM IR that finds `P` in the vector `%P`, and leaves its new value in `%P.out`.
"""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches
from types import MappingProxyType

from refcomp.spec.errors import InvalidProgram
from refcomp.spec.instructions import cp_async, wmma, x86
from refcomp.spec.ir import Instruction

INSTRUCTIONS: Mapping[str, Instruction] = MappingProxyType(
    {record.name: record for family in (cp_async, wmma, x86) for record in family.records()}
)


def lookup(name: str) -> Instruction:
    """The instruction called `name`. TVM's `_shared_dyn` names stand for the `_shared` ones."""
    found = INSTRUCTIONS.get(name.removesuffix("_dyn"))
    if found is None:
        near = get_close_matches(name, INSTRUCTIONS, 1)
        raise InvalidProgram(f"unknown instruction {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
    return found
