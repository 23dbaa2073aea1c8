"""ONNX's random operators: their distributions, and which draws agree."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import refcomp
from refcomp.onnx import InferenceSession, set_seed

UNIFORM = "RandomUniform<shape = [8]>()"
SEEDED = "RandomUniform<shape = [8], seed = 3.0>()"


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "local" : 1]> {text}')


def kernel(text, target="interp"):
    return InferenceSession(parsed(text), target=target).kernel


def all_distinct(*arrays):
    values = np.concatenate([np.ravel(x) for x in arrays])
    return len(set(values)) == values.size > 0


def test_the_distributions_and_their_bits_on_each_target():
    text = """f (float[n] x, float[2, k] logits) => (float[n] a, double[n] b, bool[n] c, int32[2, 20000] d, float[n] e,
                                                      bool[n] kept) {
        a = RandomNormalLike<mean = 1.0, scale = 2.0, seed = 1.0>(x)
        b = RandomUniformLike<low = -1.0, high = 3.0, dtype = 11, seed = 2.0>(x)
        c = Bernoulli<dtype = 9, seed = 3.0>(x)
        d = Multinomial<sample_size = 20000, seed = 4.0>(logits)
        ratio = Constant<value = float {0.2}>() on = Constant<value = bool {1}>()
        e, kept = Dropout<seed = 5>(x, ratio, on) }"""
    feeds = np.full(20000, 0.25, "f4"), np.float32([[90, 90, 90, 90], [-np.inf, 0, np.log(3), -np.inf]])
    normal, uniform, hits, classes, dropped, kept = results = kernel(text, "cpu")(*feeds)
    for got, want in zip(results, kernel(text)(*feeds), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    tenths = 1 + 2 * np.float32([-1.2816, -0.5244, 0, 0.5244, 1.2816])
    np.testing.assert_allclose((normal[:, None] < tenths).mean(0), [0.1, 0.3, 0.5, 0.7, 0.9], atol=0.012)
    np.testing.assert_allclose(np.histogram(uniform, 4, (-1, 3))[0] / 20000, 0.25, atol=0.012)
    np.testing.assert_allclose([hits.mean(), kept.mean()], [0.25, 0.8], atol=0.012)
    shares = [np.bincount(row, minlength=4) / 20000 for row in classes]
    np.testing.assert_allclose(shares, [[0.25] * 4, [0, 0.25, 0.75, 0]], atol=0.012)
    assert set(classes[1]) == {1, 2}
    np.testing.assert_allclose(dropped, kept * 0.25 / 0.8, rtol=1e-6)
    assert abs(np.corrcoef([normal[1:], normal[:-1], uniform[1:]]) - np.eye(3)).max() < 0.03


def test_a_seed_gives_each_kernel_of_a_model_the_same_series(tmp_path):
    onnx.save(parsed(f"f () => (float[8] y) {{ y = {SEEDED} }}"), tmp_path / "m.onnx")
    model, series = refcomp.load(tmp_path / "m.onnx"), []
    for seed in (1, 2):
        set_seed(seed)
        built = refcomp.build(model, "interp")
        series.append([built() for _ in range(3)])
    assert all_distinct(*series[0]) and np.array_equal(*series)


def test_the_seed_of_the_process_serves_the_nodes_that_have_none():
    def first(seed):
        set_seed(seed)
        built = kernel(f"f () => (float[8] y) {{ y = {UNIFORM} }}")
        return built(), built()

    assert np.array_equal(first(1), first(1)) and all_distinct(*first(1), *first(2), *first(-1))


def test_equal_nodes_are_neither_folded_nor_merged():
    built = kernel(
        f"""f () => (float[8] a, float[8] b, float[8] c, float[8] d) {{
            a = {UNIFORM} b = {UNIFORM} c = local.noise() d = local.noise() }}
        <domain: "local", opset_import: ["" : 21]> noise () => (y) {{ y = {UNIFORM} }}""",
        "cpu",
    )
    assert all_distinct(*built(), *built(), *built()) and built.compiled == 1


def test_threads_share_out_one_series():
    text = f"f (float[8] x) => (float[8] y) {{ noise = {SEEDED} y = Add(x, noise) }}"
    shared, alone, x = kernel(text, "cpu"), kernel(text, "cpu"), np.zeros(8, "f4")
    with ThreadPoolExecutor(4) as pool:
        drawn = {y.tobytes() for y in pool.map(shared, [x] * 200)}
    assert len(drawn) == 200 and drawn == {alone(x).tobytes() for _ in range(200)}


@pytest.mark.parametrize("draw", [UNIFORM, SEEDED])
@pytest.mark.parametrize("state", ["Identity(old)", "Concat<axis = 0>(old, old)"], ids=["region", "host"])
def test_each_trip_of_each_loop_draws_anew(draw, state):
    def loop(body):
        return f"""Loop<body = b (int64 i, bool c, float[k] old) => (bool more, float[m] new, float row) {{
            more = Identity(c) new = {state} {body} }}>(two, , x)"""

    nested = loop(f"inner, row = {loop(f'row = {draw}')}")
    built = kernel(f"""f (float[1] x) => (float[2, 2, 8] y, float[2, 2, 8] z) {{
        two = Constant<value = int64 {{2}}>() a, y = {nested} b, z = {nested} }}""")
    x = np.zeros(1, "f4")
    assert all_distinct(*built(x), *built(x))


def test_each_element_of_a_sequence_draws_anew():
    built = kernel(f"""f (seq(float[8]) xs) => (seq(float[8]) ys) {{
        ys = SequenceMap<body = b (float[8] x) => (float[8] y) {{ y = {SEEDED} }}>(xs) }}""")
    assert all_distinct(*built([np.zeros(8, "f4")] * 3))


def test_a_random_shape_builds_no_variant_for_each_call():
    built = kernel("""f () => (float[n] y) {
        u = RandomUniform<shape = [1], low = 3.0, high = 30.0, seed = 1.0>() n = Cast<to = 7>(u)
        ones = ConstantOfShape(n) y = RandomUniformLike<seed = 2.0>(ones) }""")
    draws = [built() for _ in range(12)]
    assert all_distinct(*draws) and len(set(map(len, draws))) > 4 >= built.compiled


def test_dropout_that_is_off_needs_no_state():
    built = kernel("f (float[3] x) => (float[3] y) { off = Constant<value = bool {0}>() y = Dropout(x, , off) }")
    assert len(built.program.inputs) == 1


ON, OFF = (f"t = Constant<value = bool {{{flag}}}>()" for flag in (1, 0))


@pytest.mark.parametrize(
    "text",
    [
        f"""f (float[99] x) => (float[99] y) {{ yes = Constant<value = bool {{1}}>()
            y = If(yes) <then_branch = a () => (float[99] p) {{ {ON} p = Dropout(x, "", t) }},
                         else_branch = b () => (float[99] q) {{ {OFF} q = Dropout(x, "", t) }}> }}""",
        """f (float[99] x) => (float[99] y) <bool t = {0}, bool yes = {1}> { y = local.g(x, yes) }
            <domain: "local", opset_import: ["" : 21]> g (a, t) => (b) { b = Dropout(a, "", t) }""",
    ],
    ids=["branch", "function"],
)
def test_a_false_flag_of_the_same_name_elsewhere_does_not_stop_a_dropout(text):
    assert set(kernel(text)(np.ones(99, "f4"))) == {0, 2}


def test_a_dropout_that_is_surely_off_needs_no_random_state():
    text = f'f (float[2] x) => (float[2] y) <bool u = {{0}}> {{ {OFF} z = Dropout(x, "", t) y = Dropout(z, "", u) }}'
    assert not kernel(text).entry.random_state
