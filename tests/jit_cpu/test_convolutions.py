"""The CPU's kernels for convolutional networks, against NumPy and on every kind of CPU."""

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.driver.compiler import Compiler
from refcomp.graph.layout import carry_layouts
from refcomp.jit_cpu.backend import BACKEND
from refcomp.jit_cpu.rules.winograd import tile_for
from refcomp.jit_cpu.target import host
from tests.jit_cpu.test_cpu_rules import AVX512, NEON, assert_close, conv, program, random, taken, windows


@pytest.mark.parametrize(
    ("tile", "shape", "outputs", "pad"),
    [(4, (2, 9, 14, 140), 19, 1), (2, (1, 7, 5, 3), 150, 0), (4, (1, 1, 2, 9), 8, 1)],
)
def test_winograd_kernels_have_the_bits_of_the_interpreter(tile, shape, outputs, pad):
    image, weight, bias = random(shape, (3, 3, shape[-1], outputs), (outputs,))
    x = te.placeholder(shape, "float32", "x")
    graph = Graph.of(x, ops.relu(ops.winograd_conv(x, weight, [(pad, pad)] * 2, tile) + bias))
    kernel = refcomp.build(graph, "cpu", 2)
    assert kernel.report.count("a tile at a time") == 2 or shape[1] == 1
    assert_close(kernel(image), np.maximum(conv(1, pad)[1](image.astype(np.float64), weight) + bias, 0))
    assert kernel(image).tobytes() == refcomp.build(graph, "interp")(image).tobytes()


def test_a_convolution_takes_winograd_for_every_batch_unless_strict():
    images, weight = random((3, 14, 13, 48), (3, 3, 48, 48))
    x = te.placeholder((te.var("batch", bound=4), 14, 13, 48), "float32", "x")
    graph = Graph.of(x, ops.conv(x, weight, pads=[(1, 1)] * 2) + x)
    for strict in (False, True):
        kernel = refcomp.build(graph, "cpu", strict=strict)
        for some in (images[:2], images):
            assert_close(kernel(some), conv(1, 1)[1](some.astype(np.float64), weight) + some)
        assert ("rewrite winograd" in kernel.report) != strict


@pytest.mark.parametrize("target", [host(), AVX512, NEON], ids=["host", "avx512", "neon"])
def test_the_tile_follows_the_image_only_with_fast_math(target):
    def tile(size, channels, outputs=256, fast_math=True):
        return tile_for(target, te.placeholder((1, size, size, outputs)), channels, fast_math)

    assert [tile(56, 256), tile(1, 256), tile(56, 3), tile(512, 16, 16)] == [4, None, None, None]
    assert 2 in {tile(size, 256) for size in range(2, 14)}
    assert {tile(size, 256, fast_math=False) for size in (1, 7, 512)} == {2}
    assert tile(56, 3, fast_math=False) is None


@pytest.mark.parametrize(("size", "stride", "pad", "shape"), [(5, 2, 2, (2, 6, 21, 24)), (3, 1, 4, (1, 1, 2, 67))])
def test_a_depthwise_convolution_reads_its_padding_in_place(size, stride, pad, shape):
    compute, reference = conv(stride, pad, shape[-1])
    func, arrays = program(compute, shape, (size, size, 1, shape[-1])), random(shape, (size, size, 1, shape[-1]))
    for target in (host(), AVX512):
        lowered = Compiler(BACKEND, target).lower(func)
        assert taken("\n".join(map(str, lowered.report))) == {"channelwise"} and not lowered.func.scratch
        assert_close(refcomp.build(lowered.func, "cpu")(*arrays), reference(*arrays))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_pool_pads_with_the_lowest_value_and_may_put_its_channels_first(dtype):
    image = (random((1, 9, 11, 40))[0] * 9 - 60).astype(dtype)
    x = te.placeholder(image.shape, dtype, "x")
    pooled = ops.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
    kernel = refcomp.build(Graph.of(x, ops.transpose(pooled + 1, (0, 3, 1, 2))), "cpu")
    want = windows(image, (3, 3), 2, 1, -128).max((4, 5)) + 1
    assert "channelwise" in taken(kernel.report) and (kernel(image) == want.transpose(0, 3, 1, 2)).all()


def quantized_layer(dtype, shape, kernel, stride):
    """A QDQ convolution whose scales are powers of two, so that it is exact; its input; and NumPy's answer."""
    rng, pad, zero = np.random.default_rng(0), kernel[0] // 2, np.array(3, dtype)
    image = rng.integers(0, 256, shape).astype(dtype)
    weight, scales = rng.integers(-128, 128, kernel, np.int8), 2 ** rng.integers(-3, 0, kernel[-1]).astype(np.float32)
    x, step = te.placeholder(shape, dtype, "x"), np.array(64, np.float32)
    operands = ops.dequantize(x, 1 / step[None], zero), ops.dequantize(weight, scales, np.array(0, np.int8))
    y = ops.quantize(conv(stride, pad)[0](*operands), step, zero)
    exact = conv(stride, pad)[1](image - 3.0, weight * scales) / 64 / 64
    return Graph.of(x, y), image, np.clip(np.rint(exact) + 3, np.iinfo(dtype).min, np.iinfo(dtype).max)


def only_on_x86(*values):
    return pytest.param(*values, marks=pytest.mark.skipif("sse2" not in host().features, reason="it names an x86 CPU"))


@pytest.mark.parametrize(
    ("target", "instruction", "layer"),
    [
        only_on_x86("llvm -mcpu=cascadelake", "dot_16x4_vnni", ("int8", (1, 5, 9, 3), (3, 3, 3, 21), 2)),
        only_on_x86("llvm -mcpu=alderlake", "dot_8x4_avxvnni", ("uint8", (2, 3, 7, 8), (1, 1, 8, 24), 1)),
        only_on_x86("llvm -mcpu=skylake-avx512", "dot_16x2_avx512bw", ("uint8", (1, 2, 3, 6), (3, 3, 6, 16), 1)),
        only_on_x86("llvm -mcpu=haswell", "dot_8x2_avx2", ("uint8", (1, 3, 13, 63), (3, 3, 63, 70), 1)),
        only_on_x86("llvm -mcpu=x86-64", "dot_4x2_sse2", ("int8", (1, 4, 5, 5), (3, 3, 5, 7), 1)),
        ("aarch64", "dot_4x4_sdot", ("uint8", (1, 5, 6, 7), (3, 3, 7, 12), 2)),
        ("cortex-m4", "smlad", ("int8", (1, 4, 4, 4), (3, 3, 4, 6), 1)),
    ],
)
def test_a_qdq_convolution_runs_on_integers(target, instruction, layer):
    """Code that this machine cannot run is compiled, and its program interpreted."""
    graph, image, want = quantized_layer(*layer)
    kernel = refcomp.build(graph, target)
    assert instruction in kernel.report and kernel.source
    runnable = refcomp.build(kernel.program, "interp") if BACKEND.unavailable(kernel.device.target) else kernel
    assert (runnable(image) == want).all() and len(np.unique(want)) > 5


def test_an_integer_matmul_packs_an_input_and_serves_every_row_count():
    func = program(lambda a, b: ops.matmul(a, b, "int32"), (te.var("n", bound=40), 12), (12, 27), dtype="int8")
    a, b = (np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in ((40, 12), (12, 27)))
    kernel = refcomp.build(func, "cpu", 2)
    assert "integer dots" in taken(kernel.report) or "sse2" not in host().features
    for rows in (0, 1, 13, 40):
        assert (kernel(a[:rows], b) == a[:rows].astype(int) @ b).all()


def test_channels_stay_last_through_slices_and_resizes():
    x = te.placeholder((1, 4, 5, 6), "float32", "x")
    y = ops.take_range(ops.transpose(ops.max_pool(x, (2, 2)), (0, 3, 1, 2)), 1, 5, 3, -2)
    y = ops.interpolate(ops.gather(y, np.array([0, 0, 2, 1]), -2), np.float32([0, 0.5, 2.25]), 3)
    graph = Graph.of(x, ops.max_pool(ops.transpose(y, (0, 2, 3, 1)), (2, 2)))
    after, (image,) = carry_layouts(graph), random(x.shape)
    assert "transpose" not in [node.callee for node in after.nodes]
    assert refcomp.build(after, "interp")(image).tobytes() == refcomp.build(graph, "interp")(image).tobytes()


@pytest.mark.parametrize(("depth", "each", "taps"), [(24, 20, 9), (48, 16, 112)])
def test_each_group_gets_panels_of_its_own(depth, each, taps):
    signal, weight = random((1, taps + 20, 3 * depth), (taps, depth, 3 * each))
    x = te.placeholder((1, te.var("length", bound=256) + taps, 3 * depth), "float32", "x")
    kernel = refcomp.build(Graph.of(x, ops.conv(x, weight, groups=3)), "cpu")
    seen = np.lib.stride_tricks.sliding_window_view(signal[0].astype(np.float64), taps, 0).reshape(-1, 3, depth, taps)
    want = np.einsum("tgcr,rcgo->tgo", seen, weight.reshape(taps, depth, 3, each)).reshape(1, -1, 3 * each)
    assert_close(kernel(signal), want)
    assert "x1 packed" in kernel.report and taken(kernel.report) <= {"contraction", "window"}


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "groups", "ends"),
    [(8, 4, 1, 1, (2, 2)), (5, 3, 1, 2, (4, -2)), (2, 5, 1, 6, (0, 1)), (3, 2, 2, 1, (1, 0))],
)
def test_a_transposed_convolution_serves_every_length(size, stride, dilation, groups, ends):
    signal, weight = random((1, 23, 6), (size, 9, 6))
    x = te.placeholder((1, te.var("length", bound=32) + 2, 6), "float32", "x")
    kernel = refcomp.build(Graph.of(x, ops.conv_transpose(x, weight, [stride], [ends], [dilation], groups)), "cpu")
    for n in (23, 4):
        span = (n - 1) * stride + (size - 1) * dilation + 1
        whole = np.zeros((span + 2, groups, 9))
        for at, tap in np.ndindex(n, size):
            terms = (signal[0, at].astype(np.float64) * weight[tap]).reshape(9, groups, -1)
            whole[at * stride + tap * dilation] += terms.sum(-1).T
        assert_close(kernel(signal[:, :n]), whole[ends[0] : span - ends[1]].reshape(1, -1, groups * 9))
    assert kernel.compiled == 1 and ("rewrite phases" in kernel.report) == (size == 8)


@pytest.mark.parametrize("shape", [(9, 31, 37), (1, 17, 1024)])
def test_a_large_transpose_goes_in_strips_of_tiles(shape):
    (image,) = random(shape)
    x = te.placeholder(shape, "float32", "x")
    assert np.array_equal(refcomp.build(Graph.of(x, ops.moveaxis(x, -1, 0)), "cpu")(image), np.moveaxis(image, -1, 0))


@pytest.mark.parametrize(
    ("depth", "each", "groups", "stride", "pad"), [(1, 1, 10, 1, 0), (2, 3, 2, 2, 1), (1, 9, 1, 1, 1)]
)
def test_a_short_convolution_keeps_its_channels_first(depth, each, groups, stride, pad):
    image, weight = random((2, depth * groups, 6, 37), (3, 3, depth, each * groups))
    x = te.placeholder((*image.shape[:3], te.var("width", bound=64) + 3), "float32", "x")
    y = ops.conv(ops.moveaxis(x, 1, 3), weight, [stride] * 2, [(pad, pad)] * 2, groups=groups)
    graph = Graph.of(x, ops.moveaxis(ops.relu(y), 3, 1))
    kernel, padded = refcomp.build(graph, "cpu"), np.pad(image, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    seen = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]
    seen = seen.reshape(2, groups, depth, *seen.shape[2:]).astype(np.float64)
    want = np.einsum("ngcyxrs,rscgo->ngoyx", seen, weight.reshape(3, 3, depth, groups, each))
    assert_close(kernel(image), np.maximum(want, 0).reshape(2, -1, *want.shape[3:]))
    assert "planes" in taken(kernel.report) and len(kernel.program.funcs) == 1
    assert kernel(image).tobytes() == refcomp.build(graph, "interp")(image).tobytes()
