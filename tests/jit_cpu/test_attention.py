"""Attention on a CPU: memory that is linear in the tokens, and the bits that its stages give when they run apart."""

import os

import numpy as np
import onnx
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.driver.compiler import Compiler
from refcomp.driver.pipeline import fused
from refcomp.jit_cpu.backend import CpuBackend
from refcomp.spec.addresses import footprint

LONG = int(os.environ.get("REFCOMP_TEST_SCALE", "1")) > 1
"""Whether to take sums that are longer than one chain of terms, and so several products."""
HEADS, SIZE = 2, 8
AVX2, AVX512 = "llvm -mcpu=haswell", "llvm -mcpu=skylake-avx512"


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def by_heads(x):
    return ops.transpose(ops.reshape(x, (*x.shape[:2], HEADS, SIZE)), (0, 2, 1, 3))


def bert(q, k, v, mask):
    scores = by_heads(q) @ ops.moveaxis(by_heads(k), -1, -2) / 3 + ops.expand_dims(mask, (1, 2))
    return ops.transpose(ops.softmax(scores) @ by_heads(v), (0, 2, 1, 3))


def causal_mask(mask):
    places = ops.arange(mask.shape[-1])
    return ops.where(places <= ops.expand_dims(places, 1), ops.expand_dims(mask, (1, 2)), -1e9)


def guarded_decoder(q, k, v, mask):
    weights = ops.softmax(ops.tanh((by_heads(q) * 0.5) @ ops.moveaxis(by_heads(k), -1, -2)) + causal_mask(mask))
    return ops.where(ops.not_equal(weights, weights), 0, weights) @ by_heads(v)


def bmm(q, k, v, mask):
    batch, tokens = mask.shape
    q, k, v = (ops.reshape(by_heads(x), (batch * HEADS, tokens, SIZE)) for x in (q, k, v))
    scores = ops.reshape(q @ ops.transpose(k, (0, 2, 1)), (batch, HEADS, tokens, tokens)) + causal_mask(mask)
    return ops.softmax(ops.reshape(scores, (batch * HEADS, tokens, tokens))) @ v


def einsums(q, k, v, mask):
    scores = ops.einsum("bhid,bhjd->bhij", [by_heads(q), by_heads(k)]) + ops.expand_dims(mask, (1, 2))
    return ops.einsum("bhij,bhjd->bhid", [ops.softmax(scores), by_heads(v)])


def operator(q, k, v, mask):
    halves = [by_heads(x).astype("float16") for x in (q, k, v)]
    return ops.attention(*halves, None, ops.expand_dims(mask, (1, 2)), 0, "masked")


def graph_of(spelling, batch, tokens):
    inputs = [te.placeholder((batch, tokens, HEADS * SIZE), name=name) for name in "qkv"]
    inputs.append(te.placeholder((batch, tokens), name="mask"))
    return Graph.of(inputs, spelling(*inputs))


def feeds(batch, tokens):
    return [
        *np.random.default_rng(0).standard_normal((3, batch, tokens, HEADS * SIZE), "f4"),
        np.zeros((batch, tokens), "f4"),
    ]


def memory(kernel, **sizes):
    """The plan's arena and the threads' workspaces."""
    return kernel.variant.executable._memory_bytes(sizes)


@pytest.mark.parametrize("spelling", [bert, guarded_decoder, bmm, einsums, operator])
def test_no_kernel_hands_another_a_matrix_of_scores_or_a_mask(spelling):
    kernels = fused(graph_of(spelling, 2, 4000), Compiler.create(AVX2))[0]
    assert max(footprint(y) for node in kernels.nodes for y in node.results) <= 2 * 4000 * HEADS * SIZE * 4


def test_the_kernel_reads_its_heads_in_place_and_one_rule_takes_all_of_it():
    kernels = fused(graph_of(lambda q, k, v, mask: bert(q, k, v * v, mask), 8, 4000), Compiler.create(AVX2))[0]
    assert [func.name.partition("_")[0] for func in kernels.funcs] == ["multiply", "transpose"]
    assert len(kernels.funcs[1].params) == 5
    outcomes = Compiler.create(AVX512).rules(kernels.funcs[1], frozenset()).outcomes
    assert [outcome.rule for outcome in outcomes if not outcome.declined] == ["attention"]


def test_a_sample_has_the_same_bits_alone_in_stages_and_padded_in_a_fused_batch():
    kernel = refcomp.build(graph_of(bert, te.var("batch"), te.var("tokens")), "cpu", threads=2)
    *operands, mask = feeds(3, 531)
    mask[0, 29:] = -1e9
    batched = kernel(*operands, mask)
    assert "queries at a time" in str(kernel.report)
    q, k, v = (x.reshape(3, 531, HEADS, SIZE).swapaxes(1, 2).astype(np.float64) for x in operands)
    want = softmax(q @ k.swapaxes(2, 3) / 3 + mask[:, None, None]) @ v
    np.testing.assert_allclose(batched, want.swapaxes(1, 2), atol=1e-5)
    alone = kernel(*(x[:1, :29] for x in (*operands, mask)))
    assert "queries at a time" not in str(kernel.report) and alone.tobytes() == batched[:1, :29].tobytes()


def test_a_causal_model_with_grouped_heads_takes_linear_memory(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 23]>
    g (float[1, 2, T, 8] q, float[1, 1, T, 8] k, float[1, 1, T, 8] v) => (float[1, 2, T, 8] y) {
        y = Attention<is_causal = 1>(q, k, v)
    }"""
    tokens, top = (5300, 8192) if LONG else (2000, 2048)  # an arena is planned for the top of a range of sizes
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, heads, tokens, 8), "f4") for heads in (2, 1, 1))
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "attention.onnx")
    kernel = refcomp.build(refcomp.load(path), "cpu", threads=1)
    y = kernel(q, k, v)
    assert memory(kernel, T=tokens) < 1000 * top  # one head's scores would take 4 * top**2
    for row in (0, 47, 48, tokens - 181, tokens - 180, tokens - 1):
        weights = softmax(q[0, :, row].astype(np.float64) @ k[0, 0, : row + 1].T / 8**0.5)
        np.testing.assert_allclose(y[0, :, row], weights @ v[0, 0, : row + 1], atol=1e-5)


def test_a_fused_kernel_with_its_mask_gives_the_bits_of_the_interpreter(monkeypatch):
    monkeypatch.setattr(CpuBackend, "largest_scores", lambda *_: 20_000)
    monkeypatch.setattr(Compiler, "caches", lambda *_: False)
    graph, arrays = graph_of(bmm, 2, 67), feeds(2, 67)
    kernel = refcomp.build(graph, "cpu")
    got, want = kernel(*arrays), refcomp.build(graph, "interp")(*arrays)
    assert "queries at a time" in str(kernel.report)
    assert got.tobytes() == want.tobytes()
