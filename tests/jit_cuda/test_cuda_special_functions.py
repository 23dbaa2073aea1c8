"""The model of the special-function unit, against the card."""

from refcomp.jit_cuda.codegen.nvrtc import compile_source
from refcomp.jit_cuda.codegen.scalars import PRELUDE, Scalars
from refcomp.jit_cuda.target import cupy, parse
from refcomp.spec.dtypes import F32
from tests.cuda_support import needs_gpu

COUNT = """extern "C" __global__ void count(uint64* same) {
  float32 x = bitcast<float32>(blockIdx.x * 1024 + threadIdx.x), model = exp2_approx_float32(x), card = ex2_approx(x);
  int found = __syncthreads_count(bitcast<uint32>(model) == bitcast<uint32>(card) || (model != model && card != card));
  if (threadIdx.x == 0) atomicAdd(same, found);
}"""


@needs_gpu
def test_exp2_approx_is_the_cards_for_every_operand():
    printer, module, same = Scalars(), cupy().cuda.function.Module(), cupy().zeros(1, "uint64")
    source = PRELUDE + printer.functions[printer._elementary("exp2_approx", F32)] + COUNT
    module.load(compile_source(source, parse("cuda").arch).cubin)
    module.get_function("count")((1 << 22,), (1024,), (same,))
    assert same.item() == 1 << 32
