"""onnxruntime's own operators, against onnxruntime, or against NumPy where it has no kernel for a CPU."""

import math

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from refcomp import InvalidProgram, Trap
from refcomp.onnx import InferenceSession

random = np.random.default_rng(0)
DEFAULT_DOMAIN = "LayerNormalization", "SimplifiedLayerNormalization"


def normal(*shape):
    return random.standard_normal(shape, "f4")


def codes(*shape, dtype="u1", most=127):
    """Small enough that onnxruntime's 16-bit sums do not saturate."""
    return random.integers(0, most + 1, shape).astype(dtype)


def node(name, *inputs, outputs="y", fed=1, domain="com.microsoft", **attributes):
    """A model of one node, and its feeds: the first inputs. A dash among the outputs leaves one out."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds, results = dict(list(arrays.items())[:fed]), [y.strip("-") for y in outputs]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain="" if name in DEFAULT_DOMAIN else domain, **attributes)],
        name,
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feeds.items()],
        [onnx.ValueInfoProto(name=y) for y in results if y],
        [numpy_helper.from_array(x, key) for key, x in arrays.items() if key not in feeds],
    )
    opsets = [helper.make_opsetid(*pair) for pair in {domain: 1, "": 14}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def ours(case, target="interp"):
    return InferenceSession(case[0], target=target).run(None, case[1])


def assert_close(got, want, error=1e-5):
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype.itemsize == 1:  # a tie may round either way
            assert abs(a.astype(int) - b).max() <= 1 and np.mean(a != b) < 0.05
        else:
            np.testing.assert_allclose(a, b, rtol=0, atol=error * abs(b).max())


def assert_as_onnxruntime(case, target="interp", error=1e-5):
    want = onnxruntime.InferenceSession(case[0].SerializeToString()).run(None, case[1])
    assert_close(ours(case, target), want, error)


X, ROW, IMAGE, FILTERS = normal(2, 3, 16), normal(16), normal(1, 4, 5, 5), normal(4, 2, 3, 3)
QKV, PAST, IDS = (X, normal(16, 48) / 4, normal(48)), normal(2, 2, 2, 4, 8), codes(2, 3, dtype="i4", most=1)
FLAGS, ANGLES = np.int32([[1, 1, 1], [0, 1, 1]]), (normal(9, 8), normal(9, 8))
BYTES, STEP, WIDER, ZERO = codes(2, 4, 5, 6), np.float32(0.0213), np.float32(0.0371), np.uint8(61)
IN, OUT, SIGNED = (BYTES, STEP, ZERO), (WIDER, np.uint8(40)), codes(16, 48, dtype="i1") - 64
TABLES, NARROW = (normal(5, 16), normal(4, 16), normal(2, 16)), (normal(9, 4), normal(9, 4))


def grouped(new, last, capacity, *more, packed=False, **attributes):
    parts = [normal(len(last), new, n) for n in (64, 32, 32)]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    past = [normal(len(last), 2, capacity, 16) if capacity else None for _ in "kv"]
    inputs = *parts, *past, np.int32(last), np.int32(max(last) + 1), *more
    return node("GroupQueryAttention", *inputs, outputs="ykv", fed=7, num_heads=4, kv_num_heads=2, **attributes)


def n_bits(bits, depth, *more, **attributes):
    blocks = -(-depth // 16)
    stored = codes(6, blocks, 2 * bits, most=255), normal(6, blocks)
    return node(
        "MatMulNBits", normal(2, 3, depth), *stored, *more, K=depth, N=6, bits=bits, block_size=16, **attributes
    )


def gathered(data, scales, *zeros, indices=((1, -2, 0), (3, 3, 2)), **attributes):
    return node("GatherBlockQuantized", data, np.int64(indices), scales, *zeros, fed=0, block_size=16, **attributes)


def nibbles(*shape, dtype=ml_dtypes.int4):
    return codes(*shape, most=15).view(dtype)


CASES = [
    *(node(name, X) for name in ("Gelu", "FastGelu", "QuickGelu")),
    *(node(name, X, ROW) for name in ("BiasGelu", "FastGelu")),
    node("QuickGelu", X, alpha=1.0),
    node("FusedMatMul", X, normal(2, 3, 4), transA=1, alpha=0.5),
    node("FusedMatMul", normal(3, 2, 4, 5), normal(6, 2, 4, 5), transBatchA=1, transBatchB=1, transB=1),
    node("FusedMatMul", X, ROW, transB=1),
    node("FusedGemm", X[0], X[1], ROW[:3], transB=1, beta=2.0, activation="LeakyRelu", activation_alpha=0.2),
    node("FusedGemm", X[0], X[1], transA=1, activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.4),
    node("FusedConv", IMAGE, FILTERS, ROW[:4], IMAGE, group=2, pads=[1] * 4, activation="Relu"),
    node("FusedConv", IMAGE, FILTERS, group=2, strides=[2, 1], activation="Clip", activation_params=[-1.0, 2.0]),
    node("FusedConv", IMAGE, FILTERS, group=2, activation="HardSigmoid", activation_params=[0.1, 0.4]),
    node("LayerNormalization", X, X[0], X[1], outputs="yms", axis=1, epsilon=0.1),
    node("SimplifiedLayerNormalization", X, ROW, outputs="ys", epsilon=0.1),
    node("SkipLayerNormalization", X, normal(3, 16), ROW, normal(16), normal(16), outputs="y--s", epsilon=0.1),
    node("SkipSimplifiedLayerNormalization", X, X * X, ROW, normal(16), outputs="y--s"),
    node("EmbedLayerNormalization", IDS * 3, IDS, *TABLES, ROW, -ROW, FLAGS, outputs="yms"),
    node("EmbedLayerNormalization", IDS, None, *TABLES[:2], None, ROW, ROW, None, np.int32([[3, 0, 1]]), outputs="ym"),
    node(
        "QEmbedLayerNormalization",
        *(IDS, 1 - IDS, codes(5, 16), codes(4, 16), codes(2, 16), codes(16), codes(16), FLAGS),
        *(*abs(normal(5)), *codes(5)),
        outputs="ym",
    ),
    *(
        node("Attention", *QKV, mask, num_heads=2, unidirectional=causal)
        for mask, causal in [(None, 1), (FLAGS, 0), (np.int32([3, 2]), 1), (np.int32([3, 2, 1, 0]), 0)]
    ),
    node("Attention", *QKV, FLAGS, num_heads=2, unidirectional=1, mask_filter_value=-2.0),
    node("Attention", *QKV, np.int32([np.tri(3), np.eye(3)]), None, normal(1, 2, 3, 3), num_heads=2, scale=0.2),
    node("Attention", *QKV, num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    node("Attention", *QKV, np.int32([7, 6]), PAST, outputs="yp", num_heads=2, unidirectional=1),
    node("QAttention", codes(2, 3, 16), SIGNED, QKV[2], STEP, STEP, FLAGS, ZERO, np.int8(3), num_heads=2),
    node(
        "QAttention",
        *(codes(2, 3, 16), SIGNED, QKV[2], STEP, abs(normal(48)) / 99, None, ZERO, None, PAST),
        outputs="yp",
        num_heads=2,
        unidirectional=1,
    ),
    node("MultiHeadAttention", X, normal(2, 5, 16), normal(2, 5, 8), normal(40), np.int32([5, 2]), num_heads=2),
    node("MultiHeadAttention", X, X[:, [0, 1, 2, 1, 0]] / 2, X[:, [2, 0, 1, 1, 2]], num_heads=2, unidirectional=1),
    node("MultiHeadAttention", X, *PAST, normal(48), num_heads=2, scale=0.3),
    node(
        "MultiHeadAttention",
        *(X, X * X, -X, None, None, normal(2, 1, 3, 7), *PAST),
        outputs="ykv",
        num_heads=2,
        unidirectional=1,
    ),
    grouped(3, [2, 1], 0),
    grouped(1, [4, 2], 4, *ANGLES, do_rotary=1, packed=True),
    grouped(2, [4], 8, *ANGLES, do_rotary=1, rotary_interleaved=1, local_window_size=2, softcap=2.0),
    grouped(1, [3, 3], 3, *ANGLES, np.int64([[7], [1]]), normal(1, 4, 1, 4), normal(4), do_rotary=1, scale=0.1),
    grouped(3, [2], 0, smooth_softmax=1),
    node("RotaryEmbedding", normal(2, 3, 32), np.int64([2]), *ANGLES),
    node("RotaryEmbedding", normal(2, 2, 3, 16), np.int64(IDS), *ANGLES, interleaved=1),
    node("RotaryEmbedding", normal(2, 3, 32), np.int64(IDS), *NARROW, num_heads=2, rotary_embedding_dim=8),
    node("QuantizeLinear", X, abs(ROW[:3]) / 99, np.int16([1, -2, 3]), axis=1),
    node("DequantizeLinear", nibbles(2, 3), ROW[:3], nibbles(3), axis=1, fed=0),
    node("QLinearAdd", *IN, codes(6), WIDER, ZERO, *OUT),
    node("QLinearMul", *IN, codes(5, 1), WIDER, ZERO, *OUT),
    node("QLinearSigmoid", BYTES, STEP, None, STEP / 4, np.uint8(0)),
    node("QLinearLeakyRelu", *IN, *OUT, alpha=0.3),
    *(node("QLinearSoftmax", *IN, np.float32(1 / 256), np.uint8(0), axis=2, opset=opset) for opset in (11, 13)),
    node("QLinearSoftmax", *IN, np.float32(1 / 256), np.uint8(0), opset=11),
    *(node("QLinearGlobalAveragePool", *IN, STEP / 9, ZERO, channels_last=last) for last in (0, 1)),
    node("QLinearAveragePool", *IN, *OUT, kernel_shape=[3, 2], pads=[1, 0, 1, 1], count_include_pad=1),
    node("QLinearAveragePool", *IN, *OUT, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, channels_last=1),
    node("NhwcMaxPool", BYTES, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    node("QLinearConcat", *OUT, *IN, BYTES, *OUT, axis=-2, fed=0),
    node("QLinearWhere", BYTES > 60, *IN, codes(6), WIDER, ZERO, *OUT),
    node("QLinearConv", *IN, codes(3, 6, 2, 2), STEP / 9, ZERO, *OUT, np.int32([9, -999, 0]), channels_last=1),
    node("QGemm", codes(3, 16), STEP, ZERO, SIGNED, STEP / 9, np.int8(0), np.int32(SIGNED[0]) * 9, *OUT, alpha=0.5),
    node("QGemm", codes(4, 3), STEP, ZERO, codes(5, 4), ROW[:5], codes(5), transA=1, transB=1),
    node("MatMulIntegerToFloat", codes(2, 3, 16), SIGNED, STEP, QKV[2], ZERO, SIGNED[0] // 9, normal(48)),
    node("DynamicQuantizeMatMul", X, SIGNED // 2, STEP, None, normal(48)),
    n_bits(4, 40, codes(6, 2, most=255), None, normal(6)),
    n_bits(4, 32, abs(normal(6, 2)) * 4),
    n_bits(4, 32, None, np.int32(random.permutation(32) // 16)),
    n_bits(2, 48),
    n_bits(2, 80, codes(6, 2, most=255)),
    n_bits(8, 24, codes(6, 2)),
    *(
        node("MatMulBnb4", X[..., :9], codes(23, most=255), normal(3), K=9, N=5, block_size=16, quant_type=kind)
        for kind in (0, 1)
    ),
    node("MatMulBnb4", normal(2, 32), codes(48, most=255), normal(6), K=32, N=3, block_size=16, quant_type=1),
    gathered(codes(4, 24, most=255), normal(4, 3), codes(4, 2, most=255)),
    gathered(codes(4, 8, most=255), normal(4, 2), bits=2),
    gathered(codes(4, 20, most=255), normal(4, 2), bits=8, indices=[1, 4, -5]),
    gathered(nibbles(4, 40), normal(4, 3), nibbles(4, 3)),
    gathered(nibbles(20, 3, dtype=ml_dtypes.uint4), normal(2, 3), quantize_axis=0, indices=[17, 2]),
    gathered(nibbles(20, 4), normal(2, 4), quantize_axis=0, gather_axis=1),
]


def label(value):
    return value[0].graph.name if isinstance(value, tuple) else ""


@pytest.mark.parametrize("case", CASES, ids=label)
def test_the_answer_is_onnxruntimes(case):
    assert_as_onnxruntime(case)


@pytest.mark.parametrize("columns", [(), (16,)])
def test_a_quantised_lstm_is_within_the_rounding_of_its_activations(columns):
    weights = [codes(2, depth, 16, dtype="i1", most=60) - 30 for depth in (16, 4)]
    params = [np.float32(random.uniform(0.005, 0.01, (2, *columns))), np.zeros((2, *columns), "i1")] * 2
    inputs = X, *weights, normal(2, 32), None, normal(2, 3, 4), None, None, *params
    case = node("DynamicQuantizeLSTM", *inputs, outputs="yhc", hidden_size=4, direction="bidirectional")
    assert_as_onnxruntime(case, error=0.02)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def softmax(x, axes=-1):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def group_norm(x, gamma, beta):
    groups = x.reshape(*x.shape[:3], 2, -1)
    unit = (groups - groups.mean((1, 2, 4), keepdims=True)) / np.sqrt(groups.var((1, 2, 4), keepdims=True) + 1e-5)
    return unit.reshape(x.shape) * gamma + beta


def attended(q, k, v):
    return np.einsum("bhst,bthd->bshd", softmax(np.einsum("bshd,bthd->bhst", q, k) / 2), v).reshape(2, 3, 8)


PIXELS, PACKED, BUCKETS = normal(2, 3, 3, 16), normal(2, 3, 2, 3, 4), np.float32(np.arange(16))
NORMED, SUMMED, H = group_norm(PIXELS, ROW, -ROW), PIXELS + X[:, :1, None] + ROW, X @ QKV[1] + QKV[2]
SMALL, STEPS, RMS = (
    codes(16, 1, 16, most=255),
    normal(16, 1) / 99,
    2 * X / np.sqrt(np.mean(4 * X * X, -1, keepdims=True)),
)
DENSE, EIGHT = ((SMALL[:, 0] - 128.0) * STEPS).T, {"K": 16, "bits": 8, "block_size": 16}
GATE = RMS * ROW @ DENSE
FORMULAS = [
    (
        node("SwiGLU", X, activation_alpha=2.0, activation_beta=0.5, limit=1.0),
        [X[..., :8].clip(None, 1) / (1 + np.exp(-2 * X[..., :8].clip(None, 1))) * (X[..., 8:].clip(-1, 1) + 0.5)],
    ),
    (node("BiasDropout", X, ROW, X * X), [X + ROW + X * X]),
    (node("FusedMatMulActivation", X, X, transB=1, activation="Softmax", activation_axis=1), [softmax(X @ X.mT, 1)]),
    (
        node(
            "MatMulNBitsQkv",
            X,
            X,
            ROW,
            *[SMALL, STEPS, None] * 2,
            SMALL,
            -STEPS,
            ROW,
            outputs="qkvs",
            Nq=16,
            Nkv=16,
            **EIGHT,
        ),
        [GATE, GATE, ROW - GATE, 2 * X],
    ),
    (
        node(
            "MatMulNBitsMlp",
            X,
            None,
            ROW,
            SMALL,
            STEPS,
            None,
            SMALL,
            -STEPS,
            N=16,
            activation="silu",
            epsilon=0.0,
            **EIGHT,
        ),
        [-GATE * GATE / (1 + np.exp(-GATE))],
    ),
    (
        node("MatMulNBitsQLoRA", X, *[SMALL, STEPS] * 3, N=16, lora_block_size=16, **EIGHT),
        [X @ DENSE + X @ DENSE @ DENSE],
    ),
    (node("BiasAdd", X, ROW, X * X), [X + ROW + X * X]),
    (node("BiasSplitGelu", X, ROW), [(X + ROW)[..., :8] * gelu((X + ROW)[..., 8:])]),
    (node("GemmFastGelu", *QKV), [H / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (H + 0.044715 * H**3)))]),
    (node("BiasSoftmax", X, X[:, :1], axis=2, is_inner_broadcast=1), [softmax(X + X[:, :1])]),
    (node("BiasSoftmax", PIXELS, PIXELS[0], axis=2, is_inner_broadcast=0), [softmax(PIXELS + PIXELS[0], (2, 3))]),
    (node("GroupNorm", PIXELS, ROW, -ROW, groups=2, activation=1), [NORMED / (1 + np.exp(-NORMED))]),
    (
        node("GroupNorm", np.moveaxis(PIXELS, 3, 1), ROW, -ROW, groups=2, activation=0, channels_last=0),
        [np.moveaxis(NORMED, 3, 1)],
    ),
    (
        node("SkipGroupNorm", PIXELS, ROW, ROW, X[:, 0], ROW, outputs="ys", groups=2, activation=0),
        [group_norm(SUMMED, ROW, ROW), SUMMED],
    ),
    (node("NhwcConv", PIXELS, -PIXELS), [np.einsum("nhwc,mhwc->nm", PIXELS, -PIXELS)[:, None, None]]),
    (
        node("NhwcFusedConv", PIXELS, np.moveaxis(PIXELS, 3, 1), activation="Relu"),
        [np.einsum("nhwc,mhwc->nm", PIXELS, PIXELS)[:, None, None].clip(0)],
    ),
    (node("MultiHeadAttention", PACKED, num_heads=2), [attended(*np.moveaxis(PACKED, 3, 0))]),
    (
        node("MultiHeadAttention", PACKED[..., 0, :].reshape(2, 3, 8), PACKED[..., 1:, :], num_heads=2),
        [attended(*np.moveaxis(PACKED, 3, 0))],
    ),
    (
        node("RelativePositionBias", BUCKETS.reshape(8, 2), 2, 9, max_distance=16, is_bidirectional=1),
        [np.add.outer([[0, 8]], [[0, 5, 6, 6, 6, 6, 7, 7, 7], [1, 0, 5, 6, 6, 6, 6, 7, 7]])],
    ),
]


def test_attention_rotates_as_complex_numbers_do():
    q, k, v = np.moveaxis(H.reshape(2, 3, 3, 2, 8), 2, 0).swapaxes(2, 3).copy()
    for x in q, k:
        turned = (x[..., :2] + 1j * x[..., 2:4]) * np.exp(1j * np.outer([4, 5, 6], [1, 0.01]))
        x[..., :2], x[..., 2:4] = turned.real, turned.imag
    present = np.concatenate([PAST, [k, v]], 3)
    y = (softmax(q @ present[0].mT / 8**0.5) @ present[1]).swapaxes(1, 2).reshape(X.shape)
    case = node("Attention", *QKV, None, PAST, outputs="yp", num_heads=2, do_rotary=1, rotary_embedding_dim=4)
    assert_close(ours(case), [y, present])


def test_the_operators_for_cublaslt_round_where_their_patterns_did():
    def rounded(x, scale):
        return np.rint(x / scale).clip(-128, 127) * scale

    def check(name, *inputs, want, **attributes):
        assert_close(
            ours(node(f"QOrdered{name}", *inputs, **attributes)), [np.int8(np.rint(want / WIDER).clip(-128, 127))]
        )

    x, steps, biases = codes(2, 3, 16, dtype="i1") - 64, abs(normal(3, 16)) / 200, normal(3, 16)
    real, weights, fine = x * STEP, np.split(SIGNED, 3, 1), np.float32(1 / 127)
    stored, parts = (
        [w.T.copy() for w in weights],
        [real @ w * s + b for w, s, b in zip(weights, steps, biases, strict=True)],
    )
    check("Gelu", x, STEP, WIDER, want=gelu(real))
    unit = (real - real.mean(-1, keepdims=True)) / real.std(-1, keepdims=True)
    check("LayerNormalization", x, STEP, ROW, biases[0], WIDER, want=unit * ROW + biases[0], epsilon=0.0)
    orders = {"order_A": 1, "order_B": 0, "order_Y": 1}
    check("MatMul", x, STEP, stored[0], steps[0], WIDER, biases[0], x, STEP, want=parts[0] + real, **orders)
    scales = np.float32([0.03, 0.04, 0.05])
    q, k, v = (rounded(y, scale).reshape(2, 3, 2, 8).swapaxes(1, 2) for y, scale in zip(parts, scales, strict=True))
    shares = softmax(rounded(q @ k.mT, 0.1) / 8**0.5 + np.where(FLAGS, 0, -np.inf)[:, None, None])
    inputs = x, STEP, *scales, *stored, *steps, *biases, np.float32(0.1), fine, WIDER, FLAGS
    y = (rounded(shares, fine) @ v).swapaxes(1, 2).reshape(x.shape)
    check("Attention", *inputs, want=y, num_heads=2, order_input=1, order_weight=0, order_output=1)


@pytest.mark.parametrize(("case", "want"), FORMULAS, ids=label)
def test_the_answer_is_the_formulas(case, want):
    assert_close(ours(case), list(map(np.float32, want)))


def test_reordered_rows_take_the_zero_points_of_their_groups():
    """onnxruntime's kernel for a CPU leaves out packed zero points here, so it is given the same ones as floats."""
    packed, rows = codes(6, 1, most=255), np.int32(random.permutation(32) // 16)
    stored = X[0].reshape(-1)[:32], codes(6, 2, 8, most=255), normal(6, 2)
    forms = packed, np.float32(np.hstack([packed & 15, packed >> 4]))
    case, (model, feeds) = (node("MatMulNBits", *stored, zeros, rows, K=32, N=6, block_size=16) for zeros in forms)
    assert_close(ours(case), onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds))


@pytest.mark.parametrize(("bits", "rows"), [(2, 5), (4, 1), (4, 5), (8, 5)])
def test_weights_in_blocks_stay_packed(bits, rows):
    stored = codes(128, 8, 4 * bits, most=255), normal(128, 8)
    case = node("MatMulNBits", normal(rows, 256), *stored, K=256, N=128, bits=bits, block_size=32)
    assert_as_onnxruntime(case, "cpu")
    kernel = InferenceSession(case[0]).kernel
    assert sum(data.array.nbytes for _, data in kernel.program.constants) <= sum(x.nbytes for x in stored) + 64
    if rows == 1:  # no call reorders or widens them in memory
        built = kernel.variant.executable
        assert built.arena_bytes + built.workspace_bytes({}) < stored[0].nbytes / 4


def test_a_padded_chunk_counts_its_own_tokens():
    model, feeds = grouped(3, [6, 2], 12, *ANGLES, *[None] * 7, np.int32([3, 1]), do_rotary=1)
    (y, *caches), (want, *wanted) = (
        ours((model, feeds)),
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds),
    )
    assert_close(
        [y[0], y[1, :1], *(x[1, :, :3] for x in caches)], [want[0], want[1, :1], *(x[1, :, :3] for x in wanted)]
    )


def test_lengths_and_positions_out_of_range_are_named():
    with pytest.raises(Trap, match="more than the past and the new tokens"):
        ours(grouped(1, [6], 4))
    with pytest.raises(Trap, match="negative length"):
        ours(node("Attention", *QKV, np.int32([2, -1]), fed=4, num_heads=2))
    with pytest.raises(Trap, match="a position is negative"):
        ours(node("RotaryEmbedding", X, np.int64([-1]), *ANGLES, fed=2))


def test_rows_of_a_cache_that_are_not_in_use_have_no_say():
    model, feeds = case = grouped(1, [4, 2], 8)
    want = ours(case)
    for past in feeds["x3"], feeds["x4"]:
        past[0, :, 4:] = past[1, :, 2:] = np.nan
    assert_close(ours(case), want, 0)
    for wrong in ([5, 2], [4, -1]):
        with pytest.raises(Trap):
            ours((model, feeds | {"x5": np.int32(wrong)}))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (node("Gelu", X, approximate="tanh"), "com.microsoft.Gelu 'y': the attribute approximate is not supported"),
        (node("FusedConv", IMAGE, FILTERS, ceil_mode=1), "the attribute ceil_mode is not supported"),
        (node("Gelu", X, X), "more than 1 inputs are not supported"),
        (node("Gelu", X, outputs="yz"), "its output 'z' is not supported"),
        (node("Attention", *QKV), "it needs the attribute num_heads"),
        (node("BiasGelu", X, None), "it needs the input bias"),
        (
            node("Attention", *QKV, num_heads=2, past_present_share_buffer=1),
            "its past_present_share_buffer is not supported",
        ),
        (grouped(1, [0], 0, k_quant_type="PER_TENSOR"), "its k_quant_type is not supported"),
        (n_bits(3, 16), "its bits is not supported"),
        (node("Tokenizer", X), "not supported: com.microsoft.Tokenizer$"),
        (node("Conv", X, domain="com.microsoft.nchwc"), "nchwc.Conv. .* original model, .*ORT_ENABLE_EXTENDED"),
    ],
    ids=label,
)
def test_what_is_not_supported_is_named(case, message):
    with pytest.raises(InvalidProgram, match=message):
        ours(case)


@pytest.mark.parametrize(("name", "gates", "outputs"), [("RNN", 1, "yh"), ("GRU", 3, "yh"), ("LSTM", 4, "yhc")])
def test_an_empty_sequence_ends_in_zeros_whatever_its_first_state(name, gates, outputs):
    weights, states = (normal(2, 4 * gates, 16), normal(2, 4 * gates, 4)), normal(len(outputs) - 1, 2, 3, 4)
    inputs = X, *weights, None, np.int32([2, 0, 1]), *states
    assert_as_onnxruntime(node(name, *inputs, outputs=outputs, domain="", hidden_size=4, direction="bidirectional"))
