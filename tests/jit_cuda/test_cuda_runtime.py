"""Calling GPU kernels: arguments, streams, threads, and what happens with no GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refcomp
from refcomp import ops, te
from refcomp.jit_cuda.codegen import nvrtc
from refcomp.jit_cuda.target import cupy, gpu
from tests.cuda_support import func, needs_gpu, needs_no_gpu, whole_numbers
from tests.jit_cuda.test_cuda_rules import matmul

NO_GPU = """
import refcomp
kernel = refcomp.build(refcomp.parse('@T.prim_func\\ndef main(A: T.Buffer((1,), "int32")):\\n    A[0] = 1'), "cuda")
try:
    kernel()
except refcomp.TargetError as error:
    print(error)
"""


def test_with_no_gpu_a_kernel_builds_and_its_call_names_the_cause():
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.run([sys.executable, "-c", NO_GPU], env=hidden, capture_output=True, text=True, check=True).stdout
    assert said.startswith("cannot run on cuda: ") and said.count("\n") == 1
    assert "cuda extra" in said or "no usable GPU" in said


@needs_no_gpu
@pytest.mark.parametrize(
    ("spelling", "sm", "operand"),
    [("cuda", 80, "float32"), ("nvidia/nvidia-h100", 90, "float16")]
    + [("cuda -arch=sm_86", 86, operand) for operand in ("float16", "float64")],
)
def test_the_largest_tiles_fit_each_card_without_spills(spelling, sm, operand):
    kernel = refcomp.build(matmul(4096, 4096, 4096, operand, operand.replace("16", "32")), spelling)
    assert dict(kernel.program.annotations)["arch"] == f"sm_{sm}" and "cp.async" in kernel.source
    assert " 0 bytes stack frame" in nvrtc.compile_source(kernel.source, gpu(sm).arch).log
    assert refcomp.build(kernel.program, spelling).source == kernel.source


@needs_no_gpu
def test_an_old_architecture_is_refused():
    with pytest.raises(refcomp.TargetError, match="sm_52 is not supported"):
        refcomp.build(matmul(2, 2, 2), "cuda -arch=sm_52")


@needs_gpu
def test_device_arrays_may_be_unaligned_or_strided():
    cp, kernel = cupy(), refcomp.build(matmul(64, 64, 64), "cuda")
    a, b = whole_numbers((64, 64)), whole_numbers((64, 64), seed=1)
    room = cp.zeros(2 * a.size + 3, "float32")
    shifted, result = room[1 : a.size + 1].reshape(a.shape), room[a.size + 2 : -1].reshape(a.shape)
    shifted.set(a)
    assert kernel(shifted, cp.asarray(b.T.copy()).T, result) is result
    np.testing.assert_array_equal(room.get(), [0, *a.flat, 0, *(a @ b).flat, 0])
    assert isinstance(kernel(shifted, b), cp.ndarray)


@needs_gpu
def test_torch_tensors_pass_without_a_copy():
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(whole_numbers((48, 48), seed=seed)).cuda().bfloat16() for seed in range(2))
    c = torch.zeros(48, 48, device="cuda")
    refcomp.build(matmul(48, 48, 48, "bfloat16"), "cuda")(a, b, c)
    assert torch.equal(c.cpu(), a.cpu().float() @ b.cpu().float())


@needs_gpu
def test_repeated_calls_from_threads_and_streams_see_their_own_arguments():
    x = te.placeholder((te.var("n", bound=64), 8), name="X")
    y = ops.reduce_sum(ops.reduce_max(x, 0, True) + x, 1, True) * ops.reduce_min(x, 0, True)
    cp, kernel = cupy(), refcomp.build(te.create_prim_func([x, y]), "cuda")
    assert len(kernel.program.body) > 2  # enough to become a CUDA graph

    def work(worker):
        with cp.cuda.Stream(non_blocking=True):
            for turn in range(60):
                a = whole_numbers((1 + turn // 3, 8), seed=100 * worker + turn)
                np.testing.assert_array_equal(kernel(a), (a.max(0) + a).sum(1, keepdims=True) * a.min(0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@needs_gpu
def test_a_trap_leaves_the_card_usable():
    params = 'A: T.Buffer((4,), "int64"), B: T.Buffer((4,), "int64")'
    kernel = refcomp.build(func(params, "for i in range(4):\n    B[i] = A[A[i]]"), "cuda")
    with pytest.raises(refcomp.Trap, match="an index into A is out of bounds"):
        kernel(np.array([0, 1, 1 << 40, 3]))
    np.testing.assert_array_equal(kernel(np.array([1, 2, 3, 0])), [2, 3, 0, 1])


@needs_gpu
def test_indices_past_32_bits_and_memory_past_the_card():
    n = te.var("n", bound=1 << 40)
    kernel = refcomp.build(te.create_prim_func([te.compute((n,), lambda i: (i % 251).astype("uint8"), "Y")]), "cuda")
    size = (1 << 32) + 5
    np.testing.assert_array_equal(kernel(cupy().zeros(size, "uint8"))[-9:].get(), np.arange(size - 9, size) % 251)
    with pytest.raises(refcomp.Error, match="does not fit in memory"):
        kernel(n=1 << 40)
