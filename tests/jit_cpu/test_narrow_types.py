"""Products of bytes and of packed weights on a CPU: the quick paths are taken, and are exact at the extremes."""

import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import refcomp
from refcomp import Graph, ops, te
from refcomp.jit_cpu.target import host
from refcomp.ops.linear import EXACT_CHANNELS
from refcomp.spec.addresses import footprint

LONG = int(os.environ.get("REFCOMP_TEST_SCALE", "1")) > 1
"""Whether to take more cases, such as a sum that is longer than one chain of terms."""
AVX2 = "llvm -mcpu=haswell"
needs_avx2 = pytest.mark.skipif("avx2" not in host().features, reason="it runs AVX2 code")


@needs_avx2
@pytest.mark.parametrize("dtype", [np.uint8, *[np.int8] * LONG])
def test_bytes_take_the_saturating_instruction_and_stay_exact(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    weight = rng.integers(-64, 65, (64, 40), np.int8)
    weight[:2, 0], weight[2:4, 1], weight[4:6, 2], weight[8:10, 3], weight[10:12, 4] = 64, -64, (64, 65), -128, 127
    data = rng.choice(np.array([limits.min, limits.max, limits.max], dtype), (7, 64))
    data[0] = limits.max
    x = te.placeholder(data.shape, np.dtype(dtype).name)
    kernel = refcomp.build(Graph.of(x, ops.matmul(x, weight, "int32")), AVX2)
    assert "dot_8x4_saturating_avx2" in str(kernel.report)
    np.testing.assert_array_equal(kernel(data), data.astype(np.int64) @ weight)


@needs_avx2
def test_winograd_on_bytes_is_exact_where_its_sums_are_largest():
    rng, channels = np.random.default_rng(0), EXACT_CHANNELS // 2 * 2
    weight, data = rng.integers(-128, 128, (3, 3, channels, 32), np.int8), np.full((1, 5, 7, channels), 255, np.uint8)
    weight[..., 0], weight[..., 1], data[:, 3:] = -128, 127, rng.integers(0, 256, (2, 7, channels))
    x = te.placeholder(data.shape, "uint8")
    kernel = refcomp.build(Graph.of(x, ops.conv(x, weight, dtype="int32")), AVX2)
    assert "a tile at a time" in str(kernel.report) and "dot_8x2_avx2" in str(kernel.report)
    windows = sliding_window_view(data.astype(np.int64), (3, 3), axis=(1, 2))
    np.testing.assert_array_equal(kernel(data), np.einsum("nhwcrs,rsco->nhwo", windows, weight))


def packed_matrix(rows, columns, axis, size):
    """4-bit codes in row-major order with a scale for each block along an axis; and their values, which are whole."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, rows * columns, np.uint8)
    blocks = [-(-n // size) if at == axis else n for at, n in enumerate((rows, columns))]
    scales = np.float32(rng.integers(1, 4, blocks))
    values = ops.unpack(codes[::2] | codes[1::2] << 4, "uint4", (rows, columns))
    floats = (codes.reshape(rows, columns) - np.float32(8)) * scales.repeat(size, axis)[:rows, :columns]
    return ops.dequantize_blocks(values, scales, ops.constant(8, "uint8"), axis, size), floats


@pytest.mark.parametrize(("rows", "depth"), [(2, 75), (13, 75), *[(5, 5200)] * LONG])
def test_packed_weights_are_unpacked_a_part_at_a_time(rows, depth):
    weight, floats = packed_matrix(depth, 202, 0, 32)
    x, data = te.placeholder((rows, depth)), np.float32(np.random.default_rng(1).integers(-4, 4, (rows, depth)))
    kernel = refcomp.build(Graph.of(x, x @ weight), "cpu", threads=2)
    np.testing.assert_array_equal(kernel(data), data @ floats)
    held = sum(array.array.nbytes for _, array in kernel.program.constants)
    assert "packed weights" in str(kernel.report) and held < floats.nbytes / 4
    assert all(footprint(buffer) < floats.nbytes / 4 for func in kernel.program.funcs for buffer in func.scratch)


def test_a_lookup_unpacks_only_its_rows_and_checks_their_indices():
    table, floats = packed_matrix(1000, 48, 1, 16)
    ids = te.placeholder((3,), "int64")
    kernel = refcomp.build(Graph.of(ids, ops.gather(table, ids)), "cpu")
    np.testing.assert_array_equal(kernel(np.array([999, 0, -2])), floats[[999, 0, -2]])
    assert kernel.variant.executable.arena_bytes < 4096
    with pytest.raises(refcomp.Trap):
        kernel(np.array([0, 1000, 0]))


@pytest.mark.parametrize(("dtype", "rows"), [("bfloat16", 1), ("float16", 3), ("float32", 2), ("float32", 23)])
def test_weights_in_torchs_order_are_read_where_they_lie(dtype, rows):
    """Small integers make every sum exact. The matrix is ragged both ways, and large enough to be prefetched."""
    x, weight = te.placeholder((rows, 1100), dtype, "x"), te.placeholder((301, 1100), dtype, "weight")
    kernel = refcomp.build(Graph.of([x, weight], ops.matmul(x, ops.transpose(weight), "float32")), threads=1)
    a, b = (np.random.default_rng(0).integers(-9, 10, each.shape) for each in (x, weight))
    np.testing.assert_array_equal(kernel(a.astype(x.dtype.numpy), b.astype(x.dtype.numpy)), a @ b.T)
    assert ("rows at a time" in kernel.report) == (rows <= 4)
