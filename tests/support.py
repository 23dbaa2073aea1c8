"""Short ways to write a func, and to try a graph, in a test."""

import textwrap

import numpy as np

import refcomp
from refcomp.spec.graph import trace
from refcomp.spec.tensor import in_order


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


def run_if_small(graph):
    """Interprets a graph on ones, unless some tensor in it is large."""
    inputs, outputs = trace(graph)
    tensors = inputs + [y for stage in in_order(outputs, lambda y: y.stage) for y in stage.outputs]
    if all(np.prod(x.shape, dtype=float) < 10**4 for x in tensors):
        refcomp.build(graph, "interp")(*(np.ones(x.shape, x.dtype.numpy) for x in inputs))
