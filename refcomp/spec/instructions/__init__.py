"""The instructions, by name. Each file holds the records of one built-in family.

A "cuda" template is CUDA C statements in `string.Template` syntax. For each parameter `P` of the body:

- `$P` points to the tile's first element. For a `wmma.*` operand it is this thread's eight `unsigned` registers.
  For another fragment it points into this thread's part. For a clipped one it is the four `asm` operands that name a
  tensor map and a place in it.
- `${P_stride}` is the number of elements from one row of the tile to the next, and `${P_panel}` the bytes from one
  panel to the next. `${P_at}(row, column)` points to any element, whatever the layout.
- `$mbarrier` is the address of the mbarrier of the `Arrive` around the call.

An "llvm" template is straight-line LLVM IR that finds `P` in the vector `%P`, and leaves its new value in `%P.out`.
"""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches
from importlib import import_module
from pkgutil import iter_modules
from types import MappingProxyType
from typing import Any

from refcomp.spec import ir
from refcomp.spec.expr import SCOPES, Const
from refcomp.support.errors import InvalidProgram

_MODULES = [import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)]
FAMILIES = [module for module in _MODULES if hasattr(module, "records")]
INSTRUCTIONS: Mapping[str, ir.Instruction] = MappingProxyType(
    {record.name: record for family in FAMILIES for record in family.records()}
)
REGISTERED: dict[str, ir.Instruction] = {}
"""A user's own. They have to be global, since the text form calls an instruction by its name."""


def lookup(name: str) -> ir.Instruction:
    """The instruction called `name`. TVM's `_shared_dyn` names stand for the `_shared` ones."""
    found = REGISTERED.get(name) or INSTRUCTIONS.get(name.removesuffix("_dyn"))
    if found is None:
        near = get_close_matches(name, [*INSTRUCTIONS, *REGISTERED], 1)
        hint = f"did you mean {near[0]!r}?" if near else "refcomp.register_instruction adds one"
        raise InvalidProgram(f"unknown instruction {name!r}; {hint}")
    return found


def foreign(func: ir.Func) -> list[ir.Instruction]:
    """The instructions that a func calls and that are not built in."""
    called = dict.fromkeys(stmt.instruction for stmt in ir.statements_of(func, ir.Call))
    return [record for record in called if INSTRUCTIONS.get(record.name) != record]


def described(
    name: str, body: ir.Func, emit: tuple[tuple[str, str], ...], needs: Mapping[str, Any], feature: str, issuer: str
) -> ir.Instruction:
    """A user's record. An operand may be in any memory, unless its parameter's scope or `needs` says otherwise."""

    def require(holds: object, reason: str) -> None:
        if not holds:
            raise InvalidProgram(f"cannot register the instruction {name!r}: {reason}")

    require(name.isidentifier() and name.isascii(), "a name is made of letters, digits and underscores")
    require(name.removesuffix("_dyn") not in INSTRUCTIONS, "a built-in one has that name")
    require(issuer in list(ir.GROUP_THREADS), f"its issuer must be one of {', '.join(ir.GROUP_THREADS)}")
    require(body.outputs, "its body writes no parameter")
    extents = [extent for param in body.params for extent in param.shape]
    fixed = not body.sizes and all(isinstance(extent, Const) and extent.value for extent in extents)
    require(fixed, "its operands must have constant shapes, and not be empty")
    barred = ir.Alloc, ir.Call, ir.Commit, ir.Wait
    rich = any(isinstance(stmt, barred) or getattr(stmt, "thread", "") for stmt in ir.statements(body))
    require(not (rich or body.lowered or body.scratch), "its body cannot allocate, call instructions or use threads")
    wanted = {param.name: ir.Needs() if param.scope == "global" else ir.Needs((param.scope,)) for param in body.params}
    form = 'needs must be like {"A": {"scopes": ("shared",), "align": 16, "row_align": 16}}, for its parameters'
    require(isinstance(needs, Mapping) and needs.keys() <= wanted.keys(), form)
    fields = "scopes", "align", "row_align"
    for key, given in needs.items():
        require(isinstance(given, Mapping) and given.keys() <= set(fields), form)
        scopes, *aligns = (given.get(field, getattr(wanted[key], field)) for field in fields)
        require(isinstance(scopes, tuple | list) and scopes and all(scope in SCOPES for scope in scopes), form)
        require(all(align in (1, 2, 4, 8, 16, 32) for align in aligns), "an alignment is a power of two up to 32")
        wanted[key] = ir.Needs(tuple(scopes), int(aligns[0]), int(aligns[1]))
    return ir.Instruction(name, body, tuple(wanted.values()), emit, feature, issuer)
