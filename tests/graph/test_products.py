"""The folding of zero points against NumPy, with each operand known at build time or only at a call."""

import itertools

import numpy as np
import onnx
import pytest

import refcomp
from refcomp import ops, te
from refcomp.graph.folding import constant_value

RANDOM = np.random.default_rng(0)


def run(tmp_path, operator, arrays, constants, **attributes):
    """One ONNX node. The arrays named in `constants` are initializers."""
    helper, given = onnx.helper, {name: x for name, x in arrays.items() if name not in constants}
    ports = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in given.items()
    ]
    node = helper.make_node(operator, list(arrays), ["y"], **attributes)
    stored = [onnx.numpy_helper.from_array(arrays[name], name) for name in constants]
    graph = helper.make_graph([node], "g", ports, [helper.make_empty_tensor_value_info("y")], stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), tmp_path / "model.onnx")
    return refcomp.build(refcomp.load(tmp_path / "model.onnx"), "interp")(**given)


def drawn(shapes, dtypes):
    names = ("x", "w", "x_zero", "w_zero")
    return {
        n: RANDOM.integers(0, 256, shape).astype(dtype)
        for n, shape, dtype in zip(names, shapes, dtypes * 2, strict=True)
    }


CONSTANTS = [(), ("w", "w_zero"), ("w", "x_zero"), ("w", "x_zero", "w_zero")]


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 5), (5, 4), (3,), (4,)],
        [(2, 3, 5), (2, 5, 4), (2, 3, 1), (2, 1, 4)],
        [(5,), (2, 5, 4), (), ()],
        [(3, 5), (5,), (3,), ()],
        [(5,), (5,), (), ()],
    ],
    ids=str,
)
def test_a_matmul_with_zero_points_by_row_and_by_column(tmp_path, shapes):
    for constants, dtypes in zip(CONSTANTS, itertools.product(("uint8", "int8"), repeat=2), strict=True):
        arrays = drawn(shapes, dtypes)
        x, w, x_zero, w_zero = (each.astype(np.int32) for each in arrays.values())
        want = (x - (x_zero[:, None] if x_zero.ndim == 1 else x_zero)) @ (w - w_zero)
        np.testing.assert_array_equal(run(tmp_path, "MatMulInteger", arrays, constants), want, strict=True)


@pytest.mark.parametrize("constants", CONSTANTS, ids=str)
def test_a_convolution_is_padded_with_its_zero_point(tmp_path, constants):
    arrays = drawn([(1, 2, 6), (3, 2, 3), (), (3,)], ("uint8", "int8"))
    x, w, x_zero, w_zero = (each.astype(np.int32) for each in arrays.values())
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x - x_zero, [(0, 0), (0, 0), (2, 1)]), 3, 2)
    want = np.einsum("ncwk,ock->now", windows, w - w_zero[:, None, None])
    np.testing.assert_array_equal(run(tmp_path, "ConvInteger", arrays, constants, pads=[2, 1]), want, strict=True)


def test_a_tensor_has_a_value_once_all_its_sources_do():
    x, table = te.placeholder((2, 3), "int32"), np.arange(6, dtype=np.int32).reshape(3, 2)
    y = ops.transpose(ops.transpose(x) * table + 1)
    assert constant_value(y) is None and constant_value(ops.arange(te.var("n", bound=4))) is None
    assert constant_value(y, {x: np.full((2, 3), 2, np.int32)}).tolist() == (table.T * 2 + 1).tolist()
