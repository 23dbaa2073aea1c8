"""Turing, which lacks cp.async, tensor cores for bfloat16, and some scalar instructions."""

import numpy as np
import pytest

import refcomp
from refcomp import ops, te
from refcomp.jit_cuda.codegen import nvrtc
from refcomp.jit_cuda.codegen.scalars import PRELUDE
from refcomp.jit_cuda.target import cupy, gpu, present
from tests.cuda_support import needs_gpu, needs_no_gpu, run, whole_numbers
from tests.jit_cuda.test_cuda_rules import BF16, matmul

T4 = "nvidia/nvidia-t4"


@needs_no_gpu
@pytest.mark.parametrize(
    ("operand", "total", "code"),
    [("float16", "float32", "m16n8k8"), ("int8", "int32", "m8n8k16"), (BF16, "float32", "fma")],
)
def test_a_matmul_takes_what_the_card_has(operand, total, code):
    kernel = refcomp.build(matmul(40, 48, 208, operand, total), T4)
    a, b = whole_numbers((40, 208), operand), whole_numbers((208, 48), operand, 1)
    np.testing.assert_array_equal(run(kernel, a, b), a.astype(total) @ b.astype(total))
    assert code in kernel.source and "cp.async.c" not in kernel.source.removeprefix(PRELUDE)
    assert "A_global_pad_held" in kernel.source and "_held" not in str(kernel.program.scratch)


@needs_no_gpu
def test_a_softmax_in_bfloat16_builds():
    x = te.placeholder((4, 200), BF16, "x")
    assert "shfl" in refcomp.build(refcomp.Graph.of(x, ops.softmax(x)), T4).source


@needs_gpu
def test_the_scalar_code_for_turing_gives_numpys_bits_on_any_card():
    source = PRELUDE.replace("__CUDA_ARCH__ >= 800", "0") + (
        'extern "C" __global__ void each(float* a, float* b, float* low, float* high, bfloat16* half) {'
        "  int i = blockIdx.x; low[i] = minimum(a[i], b[i]); high[i] = maximum(a[i], b[i]);"
        "  half[i] = to_bfloat16(a[i]); }"
    )
    ties = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) + np.uint32([0, 0x7FFF, 0x8000, 0x8001])
    a, cp = ties.view(np.float32).ravel(), cupy()
    b = np.where(np.arange(a.size) % 2, a[::-1], -a)
    module = cp.cuda.Module()
    module.load(nvrtc.compile_source(source, gpu(present()).arch).cubin)
    got = [cp.empty(a.size, dtype) for dtype in ("float32", "float32", "uint16")]
    module.get_function("each")((a.size,), (1,), (cp.asarray(a), cp.asarray(b), *got))
    low, high, half = (x.get() for x in got)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(low, np.minimum(a, b))
        np.testing.assert_array_equal(high, np.maximum(a, b))
        np.testing.assert_array_equal(np.float32(half.view(BF16)), np.float32(a.astype(BF16)))
    assert np.signbit(low[0]) and not np.signbit(high[0])  # of 0 and -0
