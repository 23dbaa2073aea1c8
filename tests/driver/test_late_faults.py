"""A rule whose result fails in lowering or in the code generator steps aside, and no rule goes by a name."""

import numpy as np
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.driver.compiler import Compiler
from refcomp.driver.pipeline import fused
from refcomp.jit_cpu import rules as cpu_rules
from refcomp.jit_cpu.backend import CpuBackend
from refcomp.jit_cuda import rules as cuda_rules
from refcomp.jit_cuda.codegen import nvrtc
from refcomp.support.errors import CompilerBug
from tests.cuda_support import func, run, whole_numbers

X = whole_numbers((4, 2048))


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    """The cache cannot tell that a test has changed the rules."""
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))


@pytest.fixture(params=["func", "graph"])
def doubling(request):
    x = te.placeholder(X.shape, name="x")
    return te.create_prim_func([x, x * 2]) if request.param == "func" else Graph.of(x, x * 2)


def put_first(monkeypatch, module, rule):
    monkeypatch.setattr(module, "RULES", (rule, *module.RULES))


def test_a_rule_that_fails_in_lowering_steps_aside(doubling, monkeypatch):
    def crowded(sch, stage, gpu, options):
        rows, columns = sch.get_loops(sch.get_block(stage.name))
        sch.bind(rows, "threadIdx.y")
        sch.bind(sch.split(columns, [None, 1024])[1], "threadIdx.x")
        return "4096 threads"

    put_first(monkeypatch, cuda_rules, crowded)
    kernel = refcomp.build(doubling, "cuda")
    assert "crowded: declined: its result does not build: a block has 4096 threads" in kernel.report
    assert "thread per output: 64 threads" in kernel.report
    assert str(refcomp.lower(doubling, "cuda")) == str(kernel.program)
    np.testing.assert_array_equal(run(kernel, X), X * 2)


def test_a_rule_that_nvrtc_refuses_steps_aside(doubling, monkeypatch):
    def odd(sch, stage, gpu, options):
        sch.bind(sch.get_loops(sch.get_block(stage.name))[0], "threadIdx.z")
        return "rows on z"

    real = nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda text, arch: real(text.replace("threadIdx.z", "?"), arch))
    put_first(monkeypatch, cuda_rules, odd)
    kernel = refcomp.build(doubling, "cuda")
    assert "odd: declined: its result does not build: NVRTC refused" in kernel.report
    np.testing.assert_array_equal(run(kernel, X), X * 2)


def test_a_rule_that_llvm_refuses_steps_aside_unless_the_build_is_checked(doubling, monkeypatch):
    def marked(sch, stage, target, options):
        sch.parallel(sch.split(sch.get_loops(sch.get_block(stage.name))[1], [None, 37])[0])
        return "pieces of 37"

    def fussy(self, plan, *rest, real=CpuBackend.compile):
        if any("37" in str(step.func) for step in plan.steps):
            raise CompilerBug("invalid LLVM IR")
        return real(self, plan, *rest)

    monkeypatch.setattr(CpuBackend, "compile", fussy)
    put_first(monkeypatch, cpu_rules, marked)
    kernel = refcomp.build(doubling, "cpu")
    assert "marked: declined: its result does not build: invalid LLVM IR" in kernel.report
    np.testing.assert_array_equal(kernel(X), X * 2)
    with pytest.raises(CompilerBug, match="invalid LLVM IR"):
        refcomp.build(doubling, "cpu", check=True)


def test_a_rule_that_needs_a_giant_buffer_steps_aside(monkeypatch):
    def greedy(sch, stage, gpu, options):
        block = sch.get_block(stage.name)
        rows, _ = sch.get_loops(block)
        sch.compute_at(sch.cache_read(block, "x", "local"), rows)
        sch.bind(rows, "blockIdx.x")
        return "all of x for each row"

    x = te.placeholder((1024, 1024), name="x")
    put_first(monkeypatch, cuda_rules, greedy)
    kernel = refcomp.build(te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j] + x[j, i])]), "cuda")
    assert "bytes of scratch" in kernel.report and not kernel.program.scratch


def test_what_a_user_scheduled_is_still_refused():
    body = 'for i in T.thread_binding(2048, thread="threadIdx.x"):\n    A[i] = T.float32(0)'
    with pytest.raises(refcomp.TargetError, match="a GPU allows 1024"):
        refcomp.build(func('A: T.Buffer((2048,), "float32")', body), "cuda")


def test_flash_attention_is_known_by_its_structure_alone():
    q = te.placeholder((64, 64), "float16", "q")
    graph = Graph.of(q, ops.attention(q, q, q, tile=(64, 64, 64)))
    text = str(fused(graph, Compiler.create("cuda"))[0].nodes[-1].callee)
    for old in ("queries", "keys", "values", "scores", "peak", "total", "sums", "swap", "result"):
        text = text.replace(old, old[::-1])
    assert "64x64 tiles" in refcomp.build(refcomp.parse(text), "cuda -arch=sm_90").report
