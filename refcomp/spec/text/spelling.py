"""How TVMScript spells each operation: the one table that the printer and the parser share."""

VERSION = 1
HEADER = "# refcomp text "

OR, AND, NOT, COMPARE, SUM, PRODUCT, SIGN, ATOM = range(8)
"""Python's precedences, loosest first."""

INFIX = {
    "or": ("or", OR),
    "and": ("and", AND),
    "eq": ("==", COMPARE),
    "ne": ("!=", COMPARE),
    "lt": ("<", COMPARE),
    "le": ("<=", COMPARE),
    "gt": (">", COMPARE),
    "ge": (">=", COMPARE),
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "floordiv": ("//", PRODUCT),
    "floormod": ("%", PRODUCT),
}

CALLS = {
    "add": ("Add",),
    "sub": ("Sub",),
    "mul": ("Mul",),
    "div": ("Div", "truncdiv"),
    "mod": ("truncmod", "Mod", "fmod"),
    "floordiv": ("FloorDiv", "indexdiv"),
    "floormod": ("FloorMod", "indexmod"),
    "min": ("min", "Min"),
    "max": ("max", "Max"),
    "and": ("bitwise_and", "And"),
    "or": ("bitwise_or", "Or"),
    "xor": ("bitwise_xor",),
    "not": ("bitwise_not", "Not"),
    "shl": ("shift_left",),
    "shr": ("shift_right",),
    "abs": ("abs", "fabs"),
    "eq": ("EQ",),
    "ne": ("NE",),
    "lt": ("LT",),
    "le": ("LE",),
    "gt": ("GT",),
    "ge": ("GE",),
    "select": ("Select",),
    "round": ("nearbyint",),
    "pow": ("pow", "power"),
    "cast": ("Cast", "cast"),
    "bitcast": ("reinterpret",),
}
"""The `T.` functions for an operation, of which the first is printed. Every operation is also read by its own name."""

REMAP = {"spatial": "S", "reduce": "R"}
