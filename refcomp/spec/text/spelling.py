"""How TVMScript spells each operation and synchronising statement: the tables that the printer and the parser share."""

import ast
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from refcomp.spec import ir

VERSIONS = ("1", "2")
"""The second adds regions and aliases to graphs. A text gets the first that can say it, so older releases read it."""
HEADER = "# refcomp text "

OR, AND, NOT, COMPARE, SUM, PRODUCT, SIGN, ATOM = range(8)
"""Python's precedences, loosest first."""


class Spelling(NamedTuple):
    """An operation's `T.` functions, of which the first is printed, and Python's operator for it, if it has one.

    `fold` is what that operator does to Python's own numbers. Where there is a `symbol`, that is printed.
    """

    calls: tuple[str, ...]
    operator: type[ast.AST] | None = None
    fold: Callable[..., float] | None = None
    symbol: str = ""
    level: int = ATOM


# Every operation is also read by its own name. A huge power or shift is folded so that it fails, and does not hang.
SPELLINGS = {
    "add": Spelling(("Add",), ast.Add, operator.add, "+", SUM),
    "sub": Spelling(("Sub",), ast.Sub, operator.sub, "-", SUM),
    "mul": Spelling(("Mul",), ast.Mult, operator.mul, "*", PRODUCT),
    "div": Spelling(("Div", "truncdiv"), ast.Div, operator.truediv, "/", PRODUCT),
    "mod": Spelling(("truncmod", "Mod", "fmod")),
    "floordiv": Spelling(("FloorDiv", "indexdiv"), ast.FloorDiv, operator.floordiv, "//", PRODUCT),
    "floormod": Spelling(("FloorMod", "indexmod"), ast.Mod, operator.mod, "%", PRODUCT),
    "neg": Spelling(("neg",), ast.USub, operator.neg),
    "abs": Spelling(("abs", "fabs")),
    "min": Spelling(("min", "Min")),
    "max": Spelling(("max", "Max")),
    "eq": Spelling(("EQ",), ast.Eq, operator.eq, "==", COMPARE),
    "ne": Spelling(("NE",), ast.NotEq, operator.ne, "!=", COMPARE),
    "lt": Spelling(("LT",), ast.Lt, operator.lt, "<", COMPARE),
    "le": Spelling(("LE",), ast.LtE, operator.le, "<=", COMPARE),
    "gt": Spelling(("GT",), ast.Gt, operator.gt, ">", COMPARE),
    "ge": Spelling(("GE",), ast.GtE, operator.ge, ">=", COMPARE),
    "and": Spelling(("bitwise_and", "And"), ast.BitAnd, operator.and_, "and", AND),
    "or": Spelling(("bitwise_or", "Or"), ast.BitOr, operator.or_, "or", OR),
    "xor": Spelling(("bitwise_xor",), ast.BitXor, operator.xor),
    "not": Spelling(("bitwise_not", "Not"), ast.Invert, operator.invert),
    "shl": Spelling(("shift_left",), ast.LShift, lambda value, count: value << min(count, 256)),
    "shr": Spelling(("shift_right",), ast.RShift, operator.rshift),
    "select": Spelling(("Select",)),
    "round": Spelling(("nearbyint",)),
    "pow": Spelling(("pow", "power"), ast.Pow, lambda x, power: x**power if abs(power) <= 128 else math.pow(x, power)),
    "cast": Spelling(("Cast", "cast")),
    "bitcast": Spelling(("reinterpret",)),
}

SYNCHRONISATION: dict[str, tuple[type[ir.Stmt], str, str]] = {
    "tvm_storage_sync": (ir.Barrier, "", ""),
    "group_sync": (ir.Barrier, "threads", ""),
    "ptx_commit_group": (ir.Commit, "", "queue"),
    "ptx_wait_group": (ir.Wait, "pending", "queue"),
    "fence": (ir.Fence, "kind", ""),
    "mbarrier_init": (ir.InitBarrier, "barrier count", ""),
    "mbarrier_arrive": (ir.Arrive, "barrier", ""),
    "mbarrier_wait": (ir.Await, "barrier parity", ""),
}
"""Each call's statement, with the fields that it must be given and the one that it may."""

REMAP = {"spatial": "S", "reduce": "R"}


def python_operators(*names: str) -> dict[object, Callable[..., object]]:
    """What Python computes for these operations, by the class of the operator in its syntax tree."""
    return {x.operator: x.fold for name, x in SPELLINGS.items() if name in names and x.fold}
