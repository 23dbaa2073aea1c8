"""Short ways to write a func in a test."""

import textwrap

import refcomp


def func(params, body, lowered=False):
    """A func from parameters such as "A: f32[4, n]; B: i8[4]" and a body."""
    dtypes = {"f": "float", "i": "int", "u": "uint"}
    signature = []
    for param in params.split(";"):
        name, dtype, shape = param.replace(":", "[").rstrip("]").split("[")
        extents = [int(extent) if extent.strip().isdecimal() else extent.strip() for extent in shape.split(",")]
        signature.append(f"{name.strip()}: T.Buffer({extents}, '{dtypes[dtype[1]]}{dtype[2:]}')")
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return refcomp.parse(f"@T.prim_func(lowered={lowered})\ndef main({', '.join(signature)}):\n{lines}")
