"""What PTX and CUDA do not allow is refused when a kernel is built, as something that the target lacks."""

import pytest

import refcomp
from refcomp.driver.backends import find_target
from refcomp.gate.harness import Harness
from refcomp.jit_cuda.codegen import nvrtc
from refcomp.jit_cuda.codegen.emitter import emit
from refcomp.jit_cuda.codegen.scalars import PRELUDE
from refcomp.jit_cuda.target import gpu
from refcomp.spec.instructions import INSTRUCTIONS
from tests.cuda_support import func


def test_a_launch_has_32764_bytes_of_parameters():
    def source(count):
        return f'extern "C" __global__ void f({", ".join(f"int* a{at}" for at in range(count))}) {{ *a0 = 1; }}'

    assert nvrtc.compile_source(source(4095), "sm_80").cubin
    with pytest.raises(refcomp.TargetError, match=r"needs 32768 bytes to name its buffers.* allows 32764"):
        nvrtc.compile_source(source(4096), "sm_80")


def test_1024_threads_have_64_registers_each():
    program = Harness(INSTRUCTIONS["wgmma_64x128x16_f16_kk"], *find_target("cuda")).func()
    crowded = refcomp.parse(str(program).replace("thread_binding(128", "thread_binding(1024"))
    with pytest.raises(refcomp.TargetError, match="leaves each thread 64 registers, but an instruction needs"):
        nvrtc.compile_source(PRELUDE + emit(crowded, gpu(90)).source, "sm_90a")


STORE = """
for b in T.thread_binding(2, thread="blockIdx.x"):
    S = T.alloc_buffer((64, 32), "float32", scope="shared", swizzle=[3, 2, 5], panel=32)
    for t in T.thread_binding(1, thread="threadIdx.x"):
        T.call_instruction("tma_store_float32", S[0, 0], C[b * 64 - {}, 0])
"""


def test_the_copy_engine_stores_from_no_negative_corner():
    inside, before = (func('C: T.Buffer((100, 32), "float32")', STORE.format(by), lowered=True) for by in (0, 8))
    assert "cp.async.bulk.tensor" in emit(inside, gpu(90)).source
    with pytest.raises(refcomp.TargetError, match="cannot start before the first row or column of C"):
        emit(before, gpu(90))


WMMA = """
for t in T.thread_binding(32, thread="threadIdx.x"):
    F = T.alloc_buffer((16, 16), "int8", scope="wmma.matrix_a")
    T.call_instruction("wmma_load_16x16x16_s8_a_global", A[0, 0], F[0, 0])
"""


def test_the_stride_of_wmma_has_32_bits():
    fits, wraps = (func(f'A: T.Buffer((16, {n}), "int8")', WMMA, lowered=True) for n in (2**32 - 16, 2**32))
    assert "wmma.load" in emit(fits, gpu(80)).source
    with pytest.raises(refcomp.TargetError, match=r"counts to 2\^32, but the rows of A may be longer"):
        emit(wraps, gpu(80))
