"""Graphs of very many calls, each as tensors, as an ONNX model and in NumPy. Their input is a 3 by 3 matrix."""

import numpy as np
from onnx import helper, numpy_helper

import refcomp
from tests.stress_support import onnx_model

TURN = np.float32([[0, 1, 0], [0, 0, -1], [1, 0, 0]])
NUMPY = {"Add": np.add, "Transpose": np.transpose, "MatMul": np.matmul, "Neg": np.negative}
OPERATORS = {"Add": "add", "Transpose": "transpose", "MatMul": "matmul", "Neg": "negative"}


def chain(count):
    """Each call reads the one before. Products keep them in many kernels."""
    calls, last = [], "x"
    for at in range(count):
        name, *more = [("Add", "x"), ("Transpose",), ("MatMul", "turn"), ("Neg",)][at % 4]
        calls.append((name, [last, *more], last := f"t{at}"))
    return calls, {"turn": TURN}, [last]


def pointwise(count):
    """A chain that fusion could take whole."""
    calls = [("Add", [f"t{at - 1}" if at else "x", "x"], f"t{at}") for at in range(count)]
    return calls, {}, [calls[-1][2]]


def wide(count):
    """Every call reads the input and a weight of its own, and is an output."""
    calls = [("Add", ["x", f"w{at}"], f"t{at}") for at in range(count)]
    return calls, {f"w{at}": TURN + at for at in range(count)}, [result for _, _, result in calls]


def ladder(count):
    """Half the calls' results are alive at once, as in a U-Net."""
    half = count // 2
    down = [("MatMul", [f"t{at - 1}" if at else "x", "turn"], f"t{at}") for at in range(half)]
    up = [("Add", [f"t{half + at - 1}", f"t{half - at - 1}"], f"t{half + at}") for at in range(half)]
    return down + up, {"turn": TURN}, [up[-1][2]]


FORMS = [chain, pointwise, wide, ladder]


def _follow(calls, values, outputs, functions):
    for name, inputs, result in calls:
        values[result] = functions[name](*map(values.get, inputs))
    return [values[name] for name in outputs]


def in_numpy(calls, weights, outputs, x):
    return _follow(calls, weights | {"x": x}, outputs, NUMPY)


def as_graph(calls, weights, outputs):
    ops, x = refcomp.ops, refcomp.te.placeholder((3, 3), name="x")
    values = {name: ops.constant(array) for name, array in weights.items()} | {"x": x}
    return refcomp.Graph.of(x, _follow(calls, values, outputs, {key: getattr(ops, OPERATORS[key]) for key in NUMPY}))


def as_onnx(calls, weights, outputs):
    nodes = [helper.make_node(name, inputs, [result]) for name, inputs, result in calls]
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    return onnx_model(nodes, {"x": [3, 3]}, dict.fromkeys(outputs), stored)
