"""Convolutions in groups, with awkward channel counts or with other than two axes: their rules, and NumPy's results."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import refcomp
from refcomp import ops, te
from tests.cuda_support import on_gpu, run, whole_numbers
from tests.jit_cuda.test_cuda_hopper import HOPPER, pytestmark  # noqa: F401
from tests.jit_cuda.test_cuda_rules import build


def convolution(x, w, groups=1, stride=1, dilation=1):
    """The graph of a padded convolution, and what NumPy makes it."""
    rank, image = x.ndim - 2, te.placeholder(x.shape, x.dtype, "x")
    pads, total = [(n // 2 * dilation,) * 2 for n in w.shape[:rank]], "int32" if x.dtype == "int8" else "float32"
    graph = refcomp.Graph.of(image, ops.conv(image, w, [stride] * rank, pads, [dilation] * rank, groups, total))
    reach = [(n - 1) * dilation + 1 for n in w.shape[:rank]]
    windows = sliding_window_view(np.pad(x.astype(total), [(0, 0), *pads, (0, 0)]), reach, range(1, rank + 1))
    windows = windows[:, *[slice(None, None, stride)] * rank, :, *[slice(None, None, dilation)] * rank]
    pixels, depth = windows.shape[: rank + 1], w.shape[-2]
    filters = w.astype(total).reshape(-1, depth, groups, w.shape[-1] // groups)
    want = np.einsum("pgct,tcgo->pgo", windows.reshape(-1, groups, depth, len(filters)), filters)
    return graph, want.reshape(*pixels, -1)


@pytest.mark.parametrize(
    ("dtype", "depth", "each", "rule"),
    [
        ("float16", 4, 4, "depthwise"),
        on_gpu("float16", 1, 2, "depthwise"),
        on_gpu("float32", 8, 8, "depthwise"),
        ("float16", 24, 24, "tensor cores"),
        on_gpu("float16", 12, 20, "tensor cores"),
        on_gpu("int8", 16, 16, "tensor cores"),
        on_gpu("float32", 16, 16, "register tiles"),
    ],
)
def test_a_group_depends_on_its_own_channels_alone(dtype, depth, each, rule):
    groups = 48 // each
    x, w = whole_numbers((2, 10, 9, groups * depth), dtype), whole_numbers((3, 3, depth, groups * each), dtype, 1)
    x[0, 4, 4, 0], w[w == 0] = 99 if dtype == "int8" else np.inf, 1  # another group's zero would make that NaN
    graph, want = convolution(x, w, groups)
    kernel = build(graph, rule)
    np.testing.assert_array_equal(run(kernel, x), want)
    assert kernel.source.count("__global__") == 1


@pytest.mark.parametrize(
    ("target", "channels", "window", "pixel"),
    [(HOPPER, 3, 7, 4), on_gpu("cuda -no-wgmma", 19, 3, 24), on_gpu(HOPPER, 58, 3, 64)],
)
def test_odd_pixels_are_padded_once_and_no_window_is_stored(target, channels, window, pixel):
    x, w = whole_numbers((1, 12, 11, channels), "float16"), whole_numbers((window, window, channels, 64), "float16", 1)
    graph, want = convolution(x, w)
    kernel = refcomp.build(graph, target)
    np.testing.assert_array_equal(run(kernel, x), want)
    scratch = [[n.value for n in buffer.shape] for node in kernel.program.nodes for buffer in node.callee.scratch]
    assert [1, 11 + window, 10 + window, pixel] in scratch


@pytest.mark.parametrize(
    ("shape", "window", "outputs", "steps"),
    [
        on_gpu((2, 90, 16), (5,), 24, {"stride": 2}),
        on_gpu((1, 4, 5, 6, 8), (3, 3, 3), 16, {}),
        on_gpu((1, 12, 12, 16), (3, 3), 16, {"dilation": 3}),
        on_gpu((1, 12, 12, 16), (3, 3), 3, {}),
        ((1, 16, 16, 16), (3, 3), 1, {}),
    ],
    ids=str,
)
def test_any_window_and_any_count_of_outputs_gets_tensor_cores(shape, window, outputs, steps):
    x, w = whole_numbers(shape, "float16"), whole_numbers((*window, shape[-1], outputs), "float16", 1)
    graph, want = convolution(x, w, **steps)
    np.testing.assert_array_equal(run(build(graph, "tensor cores"), x), want)


@pytest.mark.parametrize(("window", "stride", "phases"), [(3, 2, False), on_gpu(4, 2, True), on_gpu(3, 1, True)])
def test_a_transposed_convolution_adds_its_patches_in_wide_pieces(window, stride, phases, monkeypatch):
    monkeypatch.setattr("refcomp.jit_cuda.rules.windows.BUSY", 16)
    x, w = whole_numbers((1, 6, 5, 16), "float16"), whole_numbers((window, window, 8, 16), "float16", 1)
    want = np.zeros((1, 5 * stride + window, 4 * stride + window, 8), "float32")
    for r, s in np.ndindex(window, window):
        want[:, r : r + 6 * stride : stride, s : s + 5 * stride : stride] += np.float32(x) @ w[r, s].T
    image = te.placeholder(x.shape, x.dtype, "x")
    graph = refcomp.Graph.of(image, ops.conv_transpose(image, w, [stride] * 2, [(1, 1)] * 2))
    kernel = build(graph, "small windows")
    np.testing.assert_array_equal(run(kernel, x), want[:, 1:-1, 1:-1])
    assert ("phases" in kernel.report) == phases


def test_a_pool_tests_for_its_border_once_for_all_its_channels(monkeypatch):
    monkeypatch.setattr("refcomp.jit_cuda.rules.windows.BUSY", 16)
    x, image = whole_numbers((2, 7, 6, 16), "float16") - 9, te.placeholder((2, 7, 6, 16), "float16", "x")
    kernel = build(refcomp.Graph.of(image, ops.max_pool(image, (3, 3), (2, 2), [(1, 1)] * 2)), "small windows")
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-99), (3, 3), (1, 2))
    np.testing.assert_array_equal(run(kernel, x), windows[:, ::2, ::2].max((-2, -1)))
    assert "*(Pack<float16, 8>*)&x" in kernel.source


@pytest.mark.parametrize("target", ["cuda -no-wgmma", on_gpu(HOPPER)])
def test_the_parts_of_a_split_sum_need_no_zeroing(target):
    x, w = whole_numbers((1, 5, 7, 768), "float16"), whole_numbers((3, 3, 768, 32), "float16", 1)
    graph, want = convolution(x, w)
    kernel = refcomp.build(graph, target)
    np.testing.assert_array_equal(run(kernel, x), want)
    assert "3 parts" in kernel.report and kernel.source.count("__global__") == 2
