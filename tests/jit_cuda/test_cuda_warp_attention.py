"""Attention on cards with no wgmma. The expansion is Hopper's, so its masks and layouts are tested there."""

import numpy as np
import pytest

import refcomp
from refcomp import Graph
from tests.cuda_support import needs_no_gpu, on_gpu, run
from tests.jit_cuda.test_cuda_attention import assert_close, attend, causal, drawn, expected, is_flash, placeholders
from tests.jit_cuda.test_cuda_rules import BF16


def attention(given, mask, target):
    return refcomp.build(Graph.of(inputs := placeholders(given), attend(*inputs, mask)), target)


@pytest.mark.parametrize(
    ("queries", "keys", "features", "dtype"),
    [
        on_gpu(70, 70, 32, "float16"),
        on_gpu(300, 300, 128, BF16),
        on_gpu(40, 200, 80, "float16"),
        on_gpu(130, 130, 256, "float16"),
        on_gpu(1, 900, 64, BF16),
    ],
    ids=str,
)
def test_causal_attention_keeps_its_scores_in_fragments(queries, keys, features, dtype):
    given = drawn(*((1, 2, n, features) for n in (queries, keys, keys)), dtype=dtype)
    mask = causal(queries, keys, keys - queries)
    kernel = attention(given, mask.astype(dtype), "cuda -no-wgmma")
    assert is_flash(kernel) and "ldmatrix" in kernel.source
    assert_close(run(kernel, *given), expected(*given, mask))


@needs_no_gpu
def test_the_widest_head_fits_turing():
    given = drawn(*((n, 256) for n in (64, 40, 40)))
    kernel = attention(given, None, "nvidia/nvidia-t4")
    assert is_flash(kernel) and "m16n8k8" in kernel.source
    assert_close(run(kernel, *given), expected(*given))


@needs_no_gpu
def test_turing_keeps_separate_kernels_for_bfloat16():
    given = drawn(*[(8, 8)] * 3, dtype=BF16)
    kernel = attention(given, None, "nvidia/nvidia-t4")
    assert "attention" not in kernel.report
    np.testing.assert_allclose(np.float32(run(kernel, *given)), expected(*given), atol=0.05)
