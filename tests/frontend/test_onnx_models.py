"""Small transformers and a small convolutional network, against onnx's reference evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import refcomp
from benchmarks import models
from refcomp.jit_cpu.backend import BACKEND
from refcomp.onnx import InferenceSession


def assert_agrees(outputs, model, feeds):
    for got, want in zip(outputs, ReferenceEvaluator(model).run(None, feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max(), strict=True)


def convnet():
    net = models.Net(17)
    x = net.MaxPool(net.Relu(net.conv_norm("image", "a", "b", 3, 8, 3, 2)), kernel_shape=[2, 2], strides=[2, 2])
    y = net.conv_norm(net.Clip(net.conv_norm(x, "c", "d", 8, 8, 3, 1, 8), 0.0, 6.0), "e", "f", 8, 8, 1, 1)
    net.Softmax(net.dense(net.Flatten(net.GlobalAveragePool(net.Add(x, y))), 8, 5), out="y")
    model = net.model([("image", models.FLOAT, ["batch", 3, "side", "side"])], [("y", models.FLOAT, ["batch", 5])])
    return model, {"image": np.random.default_rng(0).standard_normal((2, 3, 19, 19), np.float32)}


def encoder():
    return models.bert(1, 24, 2), models.feeds("bert", 19)


def test_every_length_to_256_compiles_four_variants():
    model = encoder()[0]
    session = InferenceSession(model, threads=1)
    for tokens in range(1, 257):
        outputs = session.run(None, feeds := models.feeds("bert", tokens))
        if tokens in (1, 2, 17, 32, 33, 128, 129, 256):
            assert_agrees(outputs, model, feeds)
    assert session.kernel.compiled == 4


def test_generating_64_tokens_with_a_cache_compiles_two_variants():
    model = models.gpt2(1, 16, 2, 50)
    session, empty = InferenceSession(model, threads=1), np.zeros((1, 2, 0, 8), np.float32)
    feeds = {"input_ids": np.arange(5)[None], "past_key_values.0.key": empty, "past_key_values.0.value": empty}
    for total in range(5, 69):
        feeds["attention_mask"] = np.ones((1, total), np.int64)
        logits, key, value = session.run(None, feeds)
        if total in (5, 6, 33, 34, 68):
            assert_agrees([logits, key, value], model, feeds)
        feeds = {"input_ids": logits[:, -1:].argmax(-1), "past_key_values.0.key": key, "past_key_values.0.value": value}
    assert session.kernel.compiled == 2


@pytest.mark.parametrize("make", [convnet, encoder])
def test_strict_gives_the_same_bits_everywhere(make):
    model, feeds = make()
    (want,) = InferenceSession(model, target="interp", strict=True).run(None, feeds)
    assert_agrees([want], model, feeds)
    narrower = [
        name for name in ("llvm -mcpu=haswell", "llvm -mcpu=nehalem") if not BACKEND.unavailable(BACKEND.target(name))
    ]
    for target, threads in [("cpu", 1), ("cpu", 3), *((name, 2) for name in narrower)]:
        (got,) = InferenceSession(model, target=target, threads=threads, strict=True).run(None, feeds)
        assert got.tobytes() == want.tobytes(), (target, threads)


@pytest.mark.parametrize("make", [convnet, encoder])
def test_a_model_gives_the_bits_of_its_program(make):
    model, feeds = make()
    session = InferenceSession(model, threads=1)
    (got,) = session.run(None, feeds)
    assert got.tobytes() == refcomp.build(session.kernel.program, "interp")(**feeds).tobytes()
