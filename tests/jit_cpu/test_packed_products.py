"""MatMulNBits and its like: every shape, width and instruction set gives the defined bits, from packed weights."""

import os
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import ValueInfoProto, helper, numpy_helper

import refcomp
from refcomp import te
from refcomp.driver.backends import find_target
from refcomp.frontend import onnx
from refcomp.jit_cuda.rules import block_dots
from refcomp.spec.addresses import footprint

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))
long = pytest.mark.skipif(SCALE == 1, reason="tox -e long runs it")
TAKEN = re.compile(r"packed (dots|weights): (?!declined)")
INSTRUCTIONS = {
    "llvm -mcpu=haswell": "avx2",
    "llvm -mcpu=alderlake": "avxvnni",
    "llvm -mcpu=skylake-avx512": "avx512bw",
    "llvm -mcpu=cascadelake": "avx512vnni",
    "aarch64": "dotprod",
}


def model_of(nodes, inputs, constants):
    """`inputs` has a dtype and a shape for each name. The last node gives the one output."""
    declared = [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(np.dtype(t)), s) for k, t, s in inputs]
    stored = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "main", declared, [ValueInfoProto(name=nodes[-1].output[0])], stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def packed(codes, bits):
    each = 8 // bits
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % each)]).reshape(len(codes), -1, each)
    return np.uint8((codes << np.arange(each) * bits).sum(-1))


@dataclass
class Layer:
    depth: int
    columns: int
    bits: int = 4
    size: int = 32
    level: int = 4
    zeros: str = ""
    scales: str = "float32"
    dtype: str = "float32"
    shuffled: bool = False

    def __post_init__(self):
        rng, blocks = np.random.default_rng(self.depth), -(-self.depth // self.size)
        self.codes = rng.integers(0, 1 << self.bits, (self.columns, blocks * self.size))
        self.codes[0] = (1 << self.bits) - 1  # the largest sums, with the row of ones in `data`
        self.scale = rng.standard_normal((self.columns, blocks)).astype(getattr(ml_dtypes, self.scales, self.scales))
        self.scale, self.bias = self.scale.astype(self.dtype), rng.standard_normal(self.columns).astype(self.dtype)
        self.zero = rng.integers(0, 1 << self.bits, self.scale.shape) if self.zeros else np.int64(1 << self.bits - 1)
        self.groups = np.int32(rng.permutation(self.depth) if self.shuffled else range(self.depth)) // self.size
        self.constants = {"b": packed(self.codes, self.bits).reshape(self.columns, blocks, -1), "s": self.scale}
        if self.zeros:
            self.constants["z"] = (
                packed(self.zero, self.bits) if self.zeros == "packed" else self.zero.astype(self.dtype)
            )
        self.constants |= {"bias": self.bias, **({"g": self.groups} if self.shuffled else {})}

    def node(self, x="x", y="y"):
        names = [name if name in self.constants else "" for name in ("b", "s", "z", "g", "bias")]
        form = {"K": self.depth, "N": self.columns, "bits": self.bits, "block_size": self.size}
        return helper.make_node(
            "MatMulNBits", [x, *names], [y], domain="com.microsoft", accuracy_level=self.level, **form
        )

    def model(self, *rows):
        return model_of([self.node()], [("x", self.dtype, (*rows, self.depth))], self.constants)

    def data(self, *rows):
        x = np.random.default_rng(1).standard_normal((*rows, self.depth)).astype(self.dtype)
        x.reshape(-1, self.depth)[1:2], x.reshape(-1, self.depth)[2:3, : self.size] = -1, 0
        return x

    @property
    def weights(self):
        zero, scale = (np.broadcast_to(x, self.scale.shape)[:, self.groups] for x in (self.zero, self.scale))
        return (self.codes[:, : self.depth] - zero) * np.float64(scale)

    def assert_right(self, x, got):
        if self.level < 4 or self.zeros == "float" or self.shuffled:
            want, size = x @ self.weights.T + self.bias, abs(x) @ abs(self.weights.T)
            assert (abs(got - want) <= 2.0**-23 * self.depth**0.5 * size + np.finfo(self.dtype).eps * abs(want)).all()
            return
        x = np.pad(np.float32(x), [*[(0, 0)] * (x.ndim - 1), (0, -self.depth % self.size)])
        total, zero = np.float32(0), np.broadcast_to(self.zero, self.scale.shape)
        for at, block in enumerate(np.split(x, self.scale.shape[1], -1)):
            peak = abs(block).max(-1, keepdims=True)
            terms = np.int64(np.rint(block * (127 / np.where(peak, peak, 1))))
            dots = terms @ (self.codes[:, at * self.size :][:, : self.size] - zero[:, at, None]).T
            total = np.float32(np.float64(np.float32(dots) * np.float32(self.scale[:, at])) * (peak / 127) + total)
        np.testing.assert_array_equal(got, (total + self.bias).astype(self.dtype))


def built(model, target="cpu", **options):
    return refcomp.build(onnx.read(model), target, **options)


def held(kernel):
    return sum({data: data.array.nbytes for _, data in kernel.program.constants}.values())


def drawn(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]  # noqa: E731
    size = pick(16, 32, 32, 64, 128, 256, 8, 24)
    depth = size * pick(1, 2, 3, 9) - pick(0, 0, 1, 5) + pick(*[0] * 9, 5120)
    layer = Layer(
        *(depth, pick(1, 7, 32, 45, 96, 130), pick(4, 4, 8, 2), size, pick(4, 4, 0)),
        *(pick("", "", "packed", "packed", "float"), pick("float32", "bfloat16", "float16")),
        *(pick("float32", "float32", "float16"), pick(*[False] * 5, True)),
    )
    return layer, pick((), (1,), (3,), (2, 5), (5, 1), (13,), (70,))


@pytest.mark.parametrize("seed", range(2 if SCALE == 1 else 30 * SCALE))
def test_generated_layers(seed):
    layer, rows = drawn(seed)
    kernel, x = built(layer.model(*rows), threads=2), layer.data(*rows)
    layer.assert_right(x, kernel(x))
    if layer.columns >= 32 and not layer.shuffled:  # no cliff: a rule took it, and nothing was widened
        assert TAKEN.search(kernel.report)
        assert held(kernel) < 1.5 * sum(x.nbytes for x in layer.constants.values()) + 64 * layer.columns


@pytest.mark.parametrize("level", [4, pytest.param(1, marks=long)])
def test_a_row_has_the_same_bits_among_any_others_and_weights_are_packed_once(level):
    layer = Layer(96, 64, level=level, scales="bfloat16")
    kernel, x = built(layer.model("rows")), layer.data(70)
    layer.assert_right(x, whole := kernel(x))
    first = {data for _, data in kernel.program.constants}
    np.testing.assert_array_equal(kernel(x[69:]), whole[69:])
    assert {data for _, data in kernel.program.constants} == first
    assert held(kernel) == layer.constants["b"].nbytes + layer.scale.nbytes // 2 + layer.bias.nbytes
    peer = onnxruntime.InferenceSession(layer.model("rows").SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(whole, peer, rtol=0, atol=1e-5 * abs(peer).max())


@long
@pytest.mark.parametrize("target", [*INSTRUCTIONS, "llvm -mcpu=x86-64", "cortex-m7", "cuda -arch=sm_90a"])
@pytest.mark.parametrize(("bits", "size"), [(4, 32), (4, 16), (8, 64), (2, 32)])
def test_each_target_gives_the_same_bits(target, bits, size):
    layer, (backend, found) = Layer(3 * size - 1, 70, bits, size, zeros="packed"), find_target(target)
    kernel, x = built(layer.model(3), target, strict="cuda" in target), layer.data(3)
    assert target not in INSTRUCTIONS or f"_uint{bits}_{INSTRUCTIONS[target]} " in str(kernel.report)
    layer.assert_right(x, (refcomp.build(kernel.program, "interp") if backend.unavailable(found) else kernel)(x))


@long
def test_a_gpu_need_not_store_the_dot_products(monkeypatch):
    monkeypatch.setattr(block_dots, "STORED_BYTES", 0)
    layer = Layer(64, 40, zeros="packed")
    kernel, x = built(layer.model(2, 5), "cuda -arch=sm_90a", strict=True, check=True), layer.data(2, 5)
    assert "dots in registers: 256" in str(kernel.report)
    layer.assert_right(x, refcomp.build(kernel.program, "interp")(x))


@long
@pytest.mark.parametrize(("rows", "level"), [(1, 4), (40, 4), (1, 0)])
def test_a_gpu_is_as_near_to_onnxruntime_in_its_own_order(rows, level):
    layer = Layer(250, 72, level=level, zeros="packed")
    kernel, x = built(model := layer.model(rows), "cuda -arch=sm_90a"), layer.data(rows)
    peer = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(refcomp.build(kernel.program, "interp")(x), peer, rtol=0, atol=1e-5 * abs(peer).max())


def test_tied_embeddings_are_held_once_and_activations_are_rounded_once():
    layer = Layer(64, 96, scales="bfloat16")
    nodes = [
        helper.make_node("Reshape", ["b", "shape"], ["table"]),
        helper.make_node("GatherBlockQuantized", ["table", "ids", "s"], ["x"], domain="com.microsoft", block_size=32),
        layer.node(y="tied"),
        layer.node(y="other"),
        helper.make_node("Concat", ["x", "tied", "other"], ["y"], axis=1),
    ]
    nodes[3].input[5] = ""
    nodes[3].input[2] = "t"
    constants = layer.constants | {"shape": np.int64([96, 32]), "t": -layer.scale}
    kernel = built(model_of(nodes, [("ids", "int64", [3])], constants))
    x, tied, _ = np.split(kernel(np.array([95, 0, -2])), [64, 160], 1)
    np.testing.assert_array_equal(x, layer.weights[[95, 0, -2]])
    layer.assert_right(x, tied)
    assert held(kernel) <= layer.constants["b"].nbytes + layer.scale.nbytes + layer.bias.nbytes + 64
    assert sum(node.results[0].dtype.numpy == np.int8 for node in kernel.program.nodes) == 1


@pytest.mark.parametrize("rows", [1, *(pytest.param(n, marks=long) for n in (None, 4, 30))])
def test_a_func_that_unpacks_its_own_weights_does_not_store_them(rows):
    layer, k = Layer(128, 1024, level=0), te.reduce_axis((0, 128), "k")
    lead = (rows,) if rows else ()
    x, words, scale = te.placeholder((*lead, 128)), te.placeholder((1024, 16), "uint32"), te.placeholder((1024, 4))

    def weight(j, k):
        return ((words[j, k // 8] >> (k % 8 * 4).astype("uint32") & 15).astype("float32") - 8) * scale[j, k // 32]

    w = te.compute((1024, 128), weight)
    y = te.compute((*lead, 1024), lambda *at: te.sum(x[(*at[:-1], k)] * w[at[-1], k], k))
    kernel, data = refcomp.build(te.create_prim_func([x, words, scale, y]), "cpu"), layer.data(*lead)
    layer.assert_right(
        data, kernel(data, layer.constants["b"].reshape(1024, -1).view(np.uint32), layer.scale) + layer.bias
    )
    assert (TAKEN.search(kernel.report) or not rows) and sum(map(footprint, kernel.program.scratch)) < 1024 * 128


@long
@pytest.mark.parametrize("rows", [1, 20])
def test_bitsandbytes_weights_stay_packed(rows):
    layer = Layer(256, 1024, size=64)
    form = {"K": 256, "N": 1024, "block_size": 64, "quant_type": 1}
    nodes = [helper.make_node("MatMulBnb4", ["x", "b", "s"], ["y"], domain="com.microsoft", **form)]
    model = model_of(nodes, [("x", "float32", (rows, 256))], {name: layer.constants[name].ravel() for name in "bs"})
    kernel, x = built(model), layer.data(rows)
    peer = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(kernel(x), peer, rtol=0, atol=1e-5 * abs(peer).max())
    assert held(kernel) + kernel.variant.executable.arena_bytes < 256 * 1024
