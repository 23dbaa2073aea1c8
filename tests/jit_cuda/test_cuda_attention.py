"""Fused attention: what the rewrite finds in a model, the operator's values, and Hopper's rule for it."""

import numpy as np
import onnx
import pytest

import refcomp
from refcomp import Graph, ops, te
from refcomp.graph.folding import split_constants
from refcomp.graph.fusion import fuse
from refcomp.graph.layout import carry_layouts
from refcomp.graph.rewrites import apply_rewrites
from tests.cuda_support import on_gpu, run
from tests.jit_cuda.test_cuda_hopper import BF16, HOPPER, pytestmark  # noqa: F401

SMALL = {"attention": {"tile": (8, 16, 8)}}


def drawn(*shapes, dtype="float16"):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def expected(q, k, v, mask=0.0):
    """In float64, for operands of (batch..., token, feature). A row that sees no key is 0."""
    q, k, v = (x.astype("float64") for x in (q, k, v))
    weights = np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + mask)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def causal(queries, keys, reach=0):
    return np.where(np.tri(queries, keys, reach), 0, -np.inf)


def assert_close(got, want):
    """Within a few roundings of the largest value, for the scale, the weights and the result."""
    assert got.shape == want.shape
    assert np.abs(got.astype("float64") - want).max(initial=0) <= (2**-6 if got.dtype == BF16 else 2**-9) * 2


def rewritten(graph, check=False):
    """The graph after the rewrite, and the text of its one attention."""
    after, applied = apply_rewrites(carry_layouts(graph), SMALL, check)
    assert applied == {"attention": 1}
    return after, next(line for line in str(after).splitlines() if "R.attention" in line)


def launches(graph):
    """The kernels of a graph that run at each call."""
    return [func.name for func in split_constants(fuse(graph))[1].funcs]


def loaded(tmp_path, signature, body):
    text = f'<ir_version: 10, opset_import: ["" : 23]> g {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return refcomp.load(tmp_path / "model.onnx")


def test_the_onnx_operator_is_causal_at_any_length_and_reads_its_heads_in_place(tmp_path):
    signature = "(float16[1,n,128] q, float16[1,n,128] k, float16[1,n,128] v) => (float16[1,n,128] y)"
    graph = loaded(tmp_path, signature, "y = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(q, k, v)")
    after, text = rewritten(graph)
    assert "reach=0" in text and launches(after) == ["attention"]
    kernel = refcomp.build(after, "interp")
    for n in (3, 19):
        given = drawn(*[(1, n, 128)] * 3)
        want = expected(*(x.reshape(1, n, 2, 64).swapaxes(1, 2) for x in given), causal(n, n))
        assert_close(kernel(*given), want.swapaxes(1, 2).reshape(1, n, 128))


@pytest.mark.parametrize(
    "body",
    [
        "y = Attention(q, k, v, seen)",
        """c = Constant<value = float {0.59460356}>() h = CastLike(c, q) t = Transpose<perm = [0, 1, 3, 2]>(k)
        low = Constant<value = float {-inf}>() far = CastLike(low, q) zero = Constant<value = float16 {0}>()
        a = Mul(q, h) b = Mul(t, h) s = MatMul(a, b) bias = Where(seen, zero, far) z = Add(s, bias) p = Softmax(z)
        lost = IsNaN(p) w = Where(lost, zero, p) y = MatMul(w, v)""",
    ],
    ids=["onnx", "torch"],
)
def test_a_row_whose_keys_are_all_masked_is_zero(tmp_path, body):
    inputs = "float16[1,2,5,8] q, float16[1,2,20,8] k, float16[1,2,20,8] v, bool[5,20] seen"
    after, _ = rewritten(loaded(tmp_path, f"({inputs}) => (float16[1,2,5,8] y)", body), check=True)
    given, seen = drawn((1, 2, 5, 8), *[(1, 2, 20, 8)] * 2), drawn((5, 20))[0] > 0
    seen[1], seen[2, :16] = False, False
    assert_close(refcomp.build(after, "interp")(*given, seen), expected(*given, np.where(seen, 0, -np.inf)))


@pytest.mark.parametrize(
    ("mask", "reach"),
    [(causal(9, 9), True), (causal(9, 9, 1), False), (causal(9, 9).T, False), (np.maximum(causal(9, 9), -9), False)],
)
def test_only_a_constant_that_is_the_causal_mask_is_dropped(mask, reach):
    q, k, v = (te.placeholder((9, 8), "float16", name) for name in "qkv")
    scores = q @ ops.transpose(k) * 8**-0.5 + ops.constant(mask, "float16")
    after, text = rewritten(Graph.of([q, k, v], ops.softmax(scores) @ v))
    assert ("reach=0" in text) == reach
    assert_close(refcomp.build(after, "interp")(*(given := drawn(*[(9, 8)] * 3))), expected(*given, mask))


def test_no_keys_give_zeros_and_large_scores_do_not_overflow():
    q, k = (te.placeholder((n, 8), "float16", name) for n, name in ((3, "q"), (te.var("n", bound=20), "k")))
    kernel = refcomp.build(Graph.of([q, k], ops.attention(q, k, k, tile=(8, 8, 8))), "interp")
    keys = np.diag(np.arange(1, 9) * 7000).astype("float16").repeat(2, 0)
    assert not kernel(keys[:3], keys[:0]).any()
    np.testing.assert_array_equal(kernel(keys[[0, 15, 7]], keys), keys[[0, 15, 7]])


def on_hopper(shapes, dtype, scores=lambda x: x, order=(0, 1, 2, 3)):
    inputs = [te.placeholder(shape, dtype, name) for shape, name in zip(shapes, "qkvm", strict=False)]
    q, k, v = (ops.transpose(x, order) for x in inputs[:3])
    weights = ops.softmax(scores(q @ ops.transpose(k, (0, 1, 3, 2)) * q.shape[-1] ** -0.5, *inputs[3:]))
    return refcomp.build(Graph.of(inputs, ops.transpose(weights @ v, order)), HOPPER)


def is_flash(kernel):
    return "flash attention: " in kernel.report and "flash attention: declined" not in kernel.report


def hide_later(scores):
    rows, columns = map(ops.arange, scores.shape[-2:])
    return ops.where(ops.less(ops.expand_dims(rows, 1), columns), -np.inf, scores)


@pytest.mark.parametrize(
    ("heads", "tokens", "features", "dtype"),
    [(1, 136, 64, "float16"), on_gpu(2, 400, 128, BF16), on_gpu(2, 50, 128, "float16"), on_gpu(2, 130, 80, BF16)],
    ids=str,
)
def test_causal_attention_is_one_launch(heads, tokens, features, dtype):
    given = drawn(*[(1, heads, tokens, features)] * 3, dtype=dtype)
    kernel = on_hopper([x.shape for x in given], dtype, hide_later)
    (node,) = kernel.program.nodes
    assert is_flash(kernel) and len(node.callee.body) == 1 and "mask" not in str(node.callee)
    assert_close(run(kernel, *given), expected(*given, causal(tokens, tokens)))


@pytest.mark.parametrize(("queries", "keys"), [on_gpu(1, 300), on_gpu(128, 128), on_gpu(200, 33)])
def test_packed_heads_with_a_padding_mask(queries, keys):
    *given, mask = drawn((2, queries, 2, 64), *[(2, keys, 2, 64)] * 2, (2, 1, 1, keys))
    mask[0, ..., keys // 2 :] = -np.inf
    kernel = on_hopper([x.shape for x in (*given, mask)], "float16", ops.add, (0, 2, 1, 3))
    assert is_flash(kernel)
    assert_close(run(kernel, *given, mask), expected(*(x.swapaxes(1, 2) for x in given), mask).swapaxes(1, 2))


@pytest.mark.parametrize(("hidden", "features"), [on_gpu(False, 64), on_gpu(True, 64), on_gpu(True, 128)])
def test_the_batch_and_the_lengths_may_be_sizes(hidden, features):
    batch, queries, keys = te.var("batch", bound=8), te.var("queries", bound=500), te.var("keys", bound=500)
    kernel = on_hopper([(batch, 1, n, features) for n in (queries, keys, keys)], "float16", *[hide_later] * hidden)
    for count, rows, columns in ((2, 129, 300), (3, 260, 131)):
        given = drawn((count, 1, rows, features), *[(count, 1, columns, features)] * 2)
        kernel(*given)  # which picks the range of sizes
        assert is_flash(kernel)
        assert_close(run(kernel, *given), expected(*given, causal(rows, columns) if hidden else 0))


def test_a_key_that_is_masked_out_has_no_say():
    q, k, v, bias = (te.placeholder((8, 8), "float16", name) for name in ("q", "k", "v", "bias"))
    seen = te.placeholder((1, 8), "bool", "seen")
    y = ops.softmax(ops.where(seen, q @ ops.transpose(k) * 8**-0.5 + bias, -np.inf)) @ v
    after, _ = rewritten(Graph.of([q, k, v, bias, seen], y))
    (q, k, v, bias), seen = drawn(*[(8, 8)] * 4), np.arange(8)[None] < 5
    want = expected(q, k[:5], v[:5], bias[:, :5])
    k[5], k[6], bias[:, 7] = np.inf, np.nan, np.inf
    assert_close(refcomp.build(after, "interp")(q, k, v, bias, seen), want)


@pytest.mark.parametrize(("dtype", "value"), [("float16", 65504), (BF16, 2.0**126)], ids=str)
def test_a_mean_of_the_largest_values_is_that_value(dtype, value):
    q, k, v = (te.placeholder((n, 8), dtype, name) for n, name in zip((64, 24, 24), "qkv", strict=True))
    kernel = refcomp.build(Graph.of([q, k, v], ops.attention(q, k, v, tile=(8, 8, 8))), "interp")
    queries, keys = drawn((64, 8), (24, 8), dtype=dtype)
    keys[2:] = keys[1]  # so that their weights all round the same way
    assert (kernel(queries, keys, np.full((24, 8), value, dtype)) == value).all()


def attend(q, k, v, mask=None):
    scores = q @ ops.moveaxis(k, -1, -2) * q.shape[-1] ** -0.5
    return ops.softmax(scores if mask is None else scores + mask) @ v


def placeholders(arrays):
    return [te.placeholder(x.shape, x.dtype, name) for x, name in zip(arrays, "qkvm", strict=False)]


def repeated(x, times):
    """Hugging Face's `repeat_kv`."""
    batch, heads, *rest = x.shape
    return ops.reshape(ops.expand(ops.expand_dims(x, 2), (batch, heads, times, *rest)), (batch, heads * times, *rest))


def split_projection(x, layout):
    """Queries, keys and values, from a joint projection whose axes are 3, batch, head and token in some order."""
    return [ops.squeeze(part, 0) for part in ops.split(ops.transpose(x, [*np.argsort(layout), 4]), 0, [1, 1, 1])]


@pytest.mark.parametrize("layout", [(1, 3, 0, 2), (1, 3, 2, 0), (3, 1, 0, 2)], ids=["ViT", "NeoX", "tokens first"])
def test_a_joint_projection_is_read_in_place(layout):
    (parts,) = drawn((3, 2, 2, 11, 8))
    (x,) = placeholders([stored := parts.transpose(*layout, 4).copy()])
    after, _ = rewritten(Graph.of([x], attend(*split_projection(x, layout))))
    assert launches(after) == ["attention"]
    assert_close(refcomp.build(after, "interp")(stored), expected(*parts))


def test_a_projection_of_all_tokens_at_once_is_read_a_sample_at_a_time():
    x = te.placeholder((2 * 11, 48), "float16", "x")
    after, _ = rewritten(Graph.of([x], attend(*split_projection(ops.reshape(x, (2, 11, 3, 2, 8)), (1, 3, 0, 2)))))
    (func,) = split_constants(fuse(after))[1].funcs
    assert [[n.value for n in param.shape] for param in func.params[:3]] == [[2, 11, 48]] * 3


@pytest.mark.parametrize("features", [on_gpu(n) for n in (32, 40, 48, 72, 80, 96, 160, 256)])
def test_a_head_of_any_size_is_not_touched_by_its_neighbour(features):
    (parts,) = drawn((3, 1, 2, 150, features))
    parts[:, :, 1] = np.nan
    (x,) = placeholders([stored := parts.transpose(1, 3, 0, 2, 4).copy()])
    kernel = refcomp.build(Graph.of([x], attend(*split_projection(x, (1, 3, 0, 2)))), HOPPER)
    assert is_flash(kernel) and len(kernel.program.funcs) == 1
    assert_close(run(kernel, stored)[:, 0], expected(*parts[:, :, 0]))


@pytest.mark.parametrize(("depth", "width"), [on_gpu(192, 128), on_gpu(20, 36)])
def test_values_may_have_a_size_of_their_own(depth, width):
    given = drawn((1, 1, 70, depth), (1, 1, 200, depth), (1, 1, 200, width))
    kernel = refcomp.build(Graph.of(inputs := placeholders(given), attend(*inputs)), HOPPER)
    assert is_flash(kernel)
    assert_close(run(kernel, *given), expected(*given))


@pytest.mark.parametrize(("queries", "dtype"), [(1, "float16"), (2, BF16), (11, "float16")], ids=str)
def test_grouped_heads_are_not_copied_and_few_queries_share_out_the_keys(queries, dtype):
    given = drawn((1, 6, queries, 8), *[(1, 2, 90, 8)] * 2, dtype=dtype)
    q, k, v = placeholders(given)
    y = ops.attention(q, repeated(k, 3), repeated(v, 3), reach=90 - queries, tile=(8, 8, 8), processors=8)
    graph = Graph.of([q, k, v], y)
    assert launches(graph) == ["attention", "merge_shares"][: 1 + (queries < 8)]
    want = expected(given[0], *(x.repeat(3, 1) for x in given[1:]), causal(queries, 90, 90 - queries))
    assert_close(refcomp.build(graph, "interp")(*given), want)


@pytest.mark.parametrize(("queries", "features", "dtype"), [on_gpu(1, 128, "float16"), on_gpu(3, 64, BF16)], ids=str)
def test_a_step_of_a_decoder_with_a_padding_mask(queries, features, dtype):
    *given, mask = drawn((2, 4, queries, features), *[(2, 1, 700, features)] * 2, (2, 1, 1, 700), dtype=dtype)
    mask[0, ..., 300:], mask[1, ..., :256] = -np.inf, 0
    q, k, v, m = inputs = placeholders([*given, mask])
    kernel = refcomp.build(Graph.of(inputs, attend(q, repeated(k, 4), repeated(v, 4), m)), HOPPER)
    assert is_flash(kernel) and "merge_shares" in kernel.report
    assert_close(run(kernel, *given, mask), expected(*given, mask.astype("float64")))


@pytest.mark.parametrize(
    ("tokens", "features", "target"), [(2, 8, "interp"), on_gpu(1, 64, HOPPER), on_gpu(70, 128, HOPPER)]
)
def test_a_cache_is_read_in_place_and_its_unused_places_may_hold_anything(tokens, features, target):
    length = 40 if target == "interp" else 600
    q, k, v = drawn((1, tokens, 4, features), *[(1, 2, length + 8, features)] * 2)
    used = length // 3
    want = expected(
        q.swapaxes(1, 2), *(x[:, :, :used].repeat(2, 1) for x in (k, v)), causal(tokens, used, used - tokens)
    )
    k[:, :, used:] = v[:, :, used:] = np.nan
    inputs = placeholders(given := [q, k, v, np.arange(used - tokens, used)[None] + 1])
    graph = Graph.of(inputs, ops.cached_attention(*inputs[:3], length, inputs[3], scale=features**-0.5))
    if target == "interp":
        graph = rewritten(apply_rewrites(graph, {"caches": {}})[0])[0]
        assert f"{length}, {features})" not in str(fuse(graph, check=True)).split("@R.function")[-1]
    kernel = refcomp.build(graph, target)
    assert target == "interp" or is_flash(kernel)
    assert_close(kernel(*given) if target == "interp" else run(kernel, *given), want.swapaxes(1, 2))


def decoder_mask(kept, fill):
    """A causal mask and a padding mask in one, as Hugging Face's models make it and torch's exporters add it."""
    place = ops.arange(kept.shape[-1])
    seen = ops.less_equal(place, ops.expand_dims(place, 1)) & ops.expand_dims(kept, (1, 2))
    return ops.where(seen, ops.constant(0, "float16"), fill)


def test_a_causal_mask_with_padding_is_a_reach_and_one_row():
    given, kept = drawn(*[(2, 1, 19, 8)] * 3), np.arange(19) < [[19], [12]]
    *inputs, flags = placeholders([*given, kept])
    after, text = rewritten(Graph.of([*inputs, flags], attend(*inputs, decoder_mask(flags, -np.inf))), check=True)
    assert "reach=0" in text and "(2, 1, 19, 19)" not in str(fuse(after))
    want = expected(*given, np.where(kept[:, None, None], causal(19, 19), -np.inf))
    assert_close(refcomp.build(after, "interp")(*given, kept), want)


@pytest.mark.parametrize(("tokens", "target"), [(70, "interp"), on_gpu(270, HOPPER)])
def test_the_lowest_number_does_not_hide_keys_from_a_query_that_sees_none(tokens, target):
    given, kept = drawn(*[(1, 1, tokens, 8)] * 3), np.arange(tokens)[None] >= tokens // 4
    *inputs, flags = placeholders([*given, kept])
    graph = Graph.of([*inputs, flags], attend(*inputs, decoder_mask(flags, -65504)))
    kernel = refcomp.build(graph if target == HOPPER else rewritten(graph, check=True)[0], target)
    mask = np.where(kept, causal(tokens, tokens), -np.inf)
    mask[: tokens // 4] = 0
    assert_close(run(kernel, *given, kept) if target == HOPPER else kernel(*given, kept), expected(*given, mask))


@pytest.mark.parametrize("stored", [False, True])
def test_the_causal_mask_of_torchs_exporter_is_dropped(stored):
    given = drawn(*[(1, 1, 9, 8)] * 3)
    ones = ops.constant(np.tri(9), "float32") if stored else ops.triangle(ops.full((9, 9), 1), upper=False)
    mask = ops.where(ops.equal(ones, 0), ops.constant(-65504, "float16"), 0)
    after, text = rewritten(Graph.of(inputs := placeholders(given), attend(*inputs, mask)))
    assert "reach=0" in text and "mask" not in text
    assert_close(refcomp.build(after, "interp")(*given), expected(*given, causal(9, 9)))


def test_the_lowest_number_may_take_the_place_of_later_scores():
    q, k, v = inputs = placeholders(given := drawn(*[(9, 8)] * 3))
    scores = ops.where(ops.constant(np.tri(9), "bool"), q @ ops.transpose(k) * 8**-0.5, -65504)
    after, text = rewritten(Graph.of(inputs, ops.softmax(scores) @ v), check=True)
    assert "reach=0" in text and "mask" not in text
    assert_close(refcomp.build(after, "interp")(*given), expected(*given, causal(9, 9)))


def test_a_bias_with_its_heads_last_is_not_taken_for_an_image():
    *given, table = drawn(*[(1, 2, 9, 8)] * 3, (9, 9, 2))  # as T5 looks its bias up
    *inputs, bias = placeholders([*given, table])
    after, _ = rewritten(Graph.of([*inputs, bias], attend(*inputs, ops.expand_dims(ops.moveaxis(bias, 2, 0), 0))))
    assert_close(refcomp.build(after, "interp")(*given, table), expected(*given, table.transpose(2, 0, 1)))


@pytest.mark.parametrize("tile", [on_gpu((64, 64, 64)), on_gpu((64, 128, 64))], ids=str)
def test_a_tile_that_the_mask_hides_is_skipped(tile):
    *given, mask = drawn((64, 64), *[(5 * tile[1], 64)] * 2, (1, 5 * tile[1]))
    mask[:, : tile[1]], mask[:, tile[1] : 4 * tile[1]] = 0, -np.inf
    want = expected(*given, mask)
    given[2][tile[1] : 4 * tile[1]] = np.nan
    inputs = placeholders([*given, mask])
    kernel = refcomp.build(Graph.of(inputs, ops.attention(*inputs[:3], None, inputs[3], tile=tile)), HOPPER)
    assert is_flash(kernel)
    assert_close(run(kernel, *given, mask), want)


@pytest.mark.parametrize("scale", [-0.3, 0, 1e-9, 77])
def test_any_scale_on_scores_of_any_size(scale):
    q, k, v = drawn((24, 8), *[(40, 8)] * 2)
    q *= np.float16(1.45) ** np.arange(24, dtype="float16")[:, None]
    k *= 1000
    y = ops.attention(*(inputs := placeholders([q, k, v])), scale, tile=(8, 8, 8), processors=6)
    scores = q.astype("float64") @ k.T * scale
    weights = np.exp(scores - scores.max(1, keepdims=True))
    assert_close(refcomp.build(Graph.of(inputs, y), "interp")(q, k, v), weights @ v / weights.sum(1, keepdims=True))
