"""The CPU's kernels for convolutional networks, against NumPy and on every kind of CPU."""

import numpy as np
import pytest
from test_cpu_rules import AVX512, NEON, assert_close, conv, program, random, taken, windows

import refcomp
from refcomp import Graph, ops, te
from refcomp.driver.compiler import Compiler
from refcomp.jit_cpu.backend import BACKEND
from refcomp.jit_cpu.rules.winograd import tile_for
from refcomp.jit_cpu.target import host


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
    images, weight = random((3, 14, 13, 32), (3, 3, 32, 32))
    x = te.placeholder((te.var("batch", bound=4), 14, 13, 32), "float32", "x")
    graph = Graph.of(x, ops.conv(x, weight, pads=[(1, 1)] * 2) + x)
    for strict in (False, True):
        kernel = refcomp.build(graph, "cpu", strict=strict)
        for some in (images[:2], images):
            assert_close(kernel(some), conv(1, 1)[1](some.astype(np.float64), weight) + some)
        assert ("rewrite winograd" in kernel.report) != strict


@pytest.mark.parametrize("target", [host(), AVX512, NEON], ids=["host", "avx512", "neon"])
def test_the_tile_shrinks_with_the_image(target):
    def tile(size, channels):
        return tile_for(target, te.placeholder((1, size, size, 256)), channels)

    assert [tile(56, 256), tile(4, 256), tile(1, 256), tile(56, 3)] in ([4, 2, None, None], [4, None, None, None])


@pytest.mark.parametrize(("size", "stride", "pad", "shape"), [(5, 2, 2, (2, 6, 21, 24)), (3, 1, 4, (1, 1, 2, 67))])
def test_a_depthwise_convolution_reads_its_padding_in_place(size, stride, pad, shape):
    compute, reference = conv(stride, pad, shape[-1])
    func, arrays = program(compute, shape, (size, size, 1, shape[-1])), random(shape, (size, size, 1, shape[-1]))
    for target in (host(), AVX512):
        lowered = Compiler(BACKEND, target).lower(func)
        assert taken("\n".join(lowered.report)) == {"channelwise"} and not lowered.func.scratch
        assert_close(refcomp.build(lowered.func, "cpu")(*arrays), reference(*arrays))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_pool_pads_with_the_lowest_value_and_may_put_its_channels_first(dtype):
    image = (random((1, 9, 11, 40))[0] * 9 - 60).astype(dtype)
    x = te.placeholder(image.shape, dtype, "x")
    pooled = ops.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
    kernel = refcomp.build(Graph.of(x, ops.transpose(pooled + 1, (0, 3, 1, 2))), "cpu")
    want = windows(image, (3, 3), 2, 1, -128).max((4, 5)) + 1
    assert "channelwise" in taken(kernel.report) and (kernel(image) == want.transpose(0, 3, 1, 2)).all()
