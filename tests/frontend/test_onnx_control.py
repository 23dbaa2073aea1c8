"""If, Loop, Scan and sizes that depend on data: their values, and how often they compile."""

import numpy as np
import onnx
import pytest

import refcomp
from refcomp import InvalidProgram
from refcomp.onnx import InferenceSession


@pytest.fixture(params=["interp", "cpu"])
def session(request):
    header = '<ir_version: 8, opset_import: ["" : 18]>\n'
    return lambda text: InferenceSession(onnx.parser.parse_model(header + text), target=request.param)


def run(made, **feeds):
    return [np.asarray(y).tolist() for y in made.run(None, feeds)]


def test_only_the_branch_that_the_data_picks_runs(session):
    made = session("""f (int64[n] x, int64 i) => (y) {
      size = Size(x)
      inside = Less(i, size)
      y = If<then_branch = a () => (p) { p = Gather(x, i) }, else_branch = b () => (q) { q = Neg(x) }>(inside)
    }""")
    for i in range(12):
        assert run(made, x=[5, 6, 7], i=i) == [5 + i if i < 3 else [-5, -6, -7]]
    assert made.kernel.compiled == 3


def test_a_branch_on_a_shape_needs_no_pause(session):
    made = session("""f (int64[n] x) => (y) <int64 five = {5}> {
      size = Size(x)
      few = Less(size, five)
      y = If<then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Add(x, x) }>(few)
    }""")
    for n in range(2, 12):
        assert run(made, x=np.arange(n)) == [[i * (-1 if n < 5 else 2) for i in range(n)]]
    assert made.kernel.compiled == 2


COLLATZ = """f (int64 start, int64 limit) => (last, path) <int64 one = {1}, int64 two = {2}, int64 three = {3}> {
  first = Greater(start, one)
  last, path = Loop<body = g (int64 i, bool c, int64 n) => (bool going, int64 next, int64 seen) {
    rest = Mod(n, two)
    odd = Equal(rest, one)
    next = If<then_branch = a () => (p) { t = Mul(n, three) p = Add(t, one) },
      else_branch = b () => (q) { q = Div(n, two) }>(odd)
    going = Greater(next, one)
    seen = Identity(n)
  }>(limit, first, start)
}"""


def test_a_loop_stops_at_its_condition_or_its_limit(session):
    made = session(COLLATZ)
    assert run(made, start=6, limit=100) == [1, [6, 3, 10, 5, 16, 8, 4, 2]]
    assert run(made, start=6, limit=3) == [5, [6, 3, 10]]
    assert run(made, start=1, limit=3) == [1, []]
    assert run(made, start=6, limit=-1) == [6, []]
    assert len(run(made, start=27, limit=2**63 - 1)[1]) == 111
    assert made.kernel.compiled <= 8


def test_a_state_that_grows_and_a_count_that_slices_compile_by_range(session):
    made = session("""f (int64[100] x, int64 trips) => (y) <int64[1] one = {1}, int64[0] none = {}> {
      y = Loop<body = g (int64 i, bool c, int64[?] so_far) => (bool c, longer) {
        from = Reshape(i, one)
        to = Add(from, one)
        part = Slice(x, from, to)
        longer = Concat<axis = 0>(part, so_far)
      }>(trips, , none)
    }""")
    assert run(made, x=np.arange(100) ** 2, trips=100) == [[i * i for i in reversed(range(100))]]
    assert made.kernel.compiled <= 6


def test_loops_nest_and_read_the_graphs_around_them(session):
    made = session("""f (int64 n, int64[2] x) => (total, x) <int64[2] zero = {0, 0}> {
      total = Loop<body = outer (int64 i, bool c, int64[2] a) => (bool c, b) {
        b = Loop<body = inner (int64 j, bool d, int64[2] p) => (bool d, q) { t = Mul(x, j) q = Add(p, t) }>(i, , a)
      }>(n, , zero)
    }""")
    x = np.array([1, 10])
    total, same = made.run(None, {"n": 6, "x": x})
    assert total.tolist() == (x * sum(j for i in range(6) for j in range(i))).tolist()
    assert same.tolist() == [1, 10] and not np.shares_memory(same, x)


SCAN = """f (int64[2] start, int64[2, n] x) => (last, sums) {
  last, sums = Scan<num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1], scan_output_axes = [1],
    scan_output_directions = [1],
    body = g (a, b) => (total, copy) { total = Add(a, b) copy = Identity(total) }>(start, x)
}"""


@pytest.mark.parametrize("length", [0, 1, 4])
def test_scan_follows_axes_and_directions(session, length):
    x = np.arange(2 * length).reshape(2, length)
    last, sums = session(SCAN).run(None, {"start": [100, 200], "x": x})
    np.testing.assert_array_equal(last, x.sum(1) + np.array([100, 200]), strict=True)
    np.testing.assert_array_equal(sums, np.cumsum(x[:, ::-1], 1)[:, ::-1] + [[100], [200]], strict=True)


def test_a_body_that_does_not_fit_is_refused(session):
    with pytest.raises(InvalidProgram, match=r"onnx_loop\.1"):
        run(session(COLLATZ.replace("first, start)", "first, start, start)")), start=6, limit=9)
    with pytest.raises(InvalidProgram, match="one shape on every trip"):
        run(session(COLLATZ.replace("Identity(n)", "Range(one, n, one)")), start=6, limit=3)


@pytest.mark.parametrize("count", ["count = ReduceSum(mask)", "count = Identity(given)"])
def test_a_value_that_decides_a_shape_compiles_by_range_once_it_changes(session, count):
    made = session(f"""f (int64[60] mask, int64[1] given) => (y) <int64[1] zero = {{0}}> {{
      {count}
      kept = Slice(mask, zero, count)
      y = Mul(kept, count)
    }}""")
    for n in [*range(61), 7]:
        assert run(made, mask=(np.arange(60) < n).astype(np.int64), given=[n]) == [[n] * n]
    assert made.kernel.compiled <= 6


def test_a_count_from_the_data_becomes_a_size_parameter(session):
    made = session("f (int64[60] x) => (y) { places = NonZero(x) y = Add(places, places) }")
    for count in range(61):
        assert run(made, x=(np.arange(60) < count).astype(np.int64)) == [[list(range(0, 2 * count, 2))]]
    assert made.kernel.compiled <= 5


def test_selections_by_one_mask_share_their_size(session):
    made = session("""f (int64[60] x) => (y, z) <int64 zero = {0}, int64 also_zero = {0}, int64 nine = {9}> {
      a = Greater(x, zero) b = Greater(x, also_zero) c = Greater(x, nine)
      some = Compress(x, a) places = NonZero(b) y = Add(some, places) z = Compress(x, c)
    }""")
    for count in range(12):
        x = np.where(np.arange(60) < count, np.arange(60) + 1, 0)
        assert run(made, x=x) == [[list(range(1, 2 * count, 2))], list(range(10, count + 1))]
    assert made.kernel.compiled == 1


def test_a_number_at_a_break_is_a_size_from_the_first_call(session):
    made = session("""f (float[3] x) => (y) <int64 zero = {0}, int64 one = {1}> {
      total = ReduceSum<keepdims = 0>(x) n = Cast<to = 7>(total) y = Range(zero, n, one)
    }""")
    for n in (5, 9, 20):
        assert run(made, x=np.float32([n - 1, 1, 0])) == [list(range(n))]
    assert made.kernel.compiled == 2


def native_calls(made, **feeds):
    made.kernel.run({name: np.asarray(value) for name, value in feeds.items()}, calls := [])
    return len(calls)


def test_a_loop_with_a_branch_and_a_scan_are_each_one_native_call(session):
    assert native_calls(made := session(COLLATZ), start=27, limit=2**63 - 1) == 1
    assert native_calls(made, start=6, limit=3) == 1 and made.kernel.compiled == 1
    assert native_calls(session(SCAN), start=[1, 2], x=np.arange(40).reshape(2, 20)) == 1
    assert native_calls(session("f (int64[60] x) => (y) { y = NonZero(x) }"), x=np.arange(60)) == 1


def test_loading_runs_nothing_and_gives_one_graph(tmp_path):
    endless = "y = Loop<body = g (int64 i, bool c, float p) => (bool c, q) { q = Add(p, p) }>(, , one)"
    text = (
        f'<ir_version: 8, opset_import: ["" : 18]> f (float x) => (z) <float one = {{1}}> {{ {endless} z = Add(x, y) }}'
    )
    (file := tmp_path / "endless.onnxtxt").write_text(text)
    assert "R.loop(" in str(graph := refcomp.load(file)) and refcomp.parse(str(graph)) == graph


def test_a_loop_that_outgrows_its_scan_outputs_gets_more_room(session, monkeypatch):
    monkeypatch.setattr("refcomp.frontend.onnx.control.FIRST_ROOM", 32)
    made = session(COLLATZ)
    for start, steps in ((16, 4), (32, 5), (27, 111), (6, 8), (97, 118)):
        last, path = run(made, start=start, limit=1000)
        assert (last, len(path), path[0], path[-1]) == (1, steps, start, 2)
    assert made.kernel.compiled == 3


def test_a_branch_that_is_not_valid_for_these_shapes_is_an_error_only_if_it_is_taken(session):
    made = session("""f (int64[3] x, int64[2] w) => (y) <int64 zero = {0}> {
      least = ReduceMin<keepdims = 0>(x)
      positive = Greater(least, zero)
      y = If<then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Add(x, w) }>(positive)
    }""")
    assert run(made, x=[1, 2, 3], w=[1, 1]) == [[-1, -2, -3]]
    with pytest.raises(InvalidProgram, match="broadcast"):
        run(made, x=[0, 2, 3], w=[1, 1])


def test_a_size_from_the_data_within_a_loop_and_a_sequence_as_a_state(session):
    made = session("""f (int64[6] x, int64 trips) => (total, all) <int64 zero = {0}> {
      none = SequenceEmpty<dtype = 7>()
      total = Loop<body = g (int64 i, bool c, int64 sum) => (bool c, next) {
        above = Greater(x, i) places = NonZero(above) part = ReduceSum<keepdims = 0>(places) next = Add(sum, part)
      }>(trips, , zero)
      parts = Loop<body = h (int64 i, bool c, seq(int64[?]) old) => (bool c, new) {
        above = Greater(x, i) kept = Compress(x, above) new = SequenceInsert(old, kept)
      }>(trips, , none)
      all = ConcatFromSequence<axis = 0>(parts)
    }""")
    x = np.array([3, 0, 2, 1, 0, 3])
    want = [sum(np.flatnonzero(x > i).sum() for i in range(3)), np.concatenate([x[x > i] for i in range(3)]).tolist()]
    assert run(made, x=x, trips=3) == want


def test_a_condition_survives_a_break_later_in_the_body(session):
    made = session("""f (int64[1] x, int64 trips) => (y) <int64 two = {2}> {
      y = Loop<body = outer (int64 i, bool c, int64[?] v) => (bool going, w) {
        going = Less(i, two)
        w = Loop<body = inner (int64 j, bool d, int64[?] u) => (bool d, longer) {
          longer = Concat<axis = 0>(u, x)
        }>(i, "", v)
      }>(trips, "", x)
    }""")
    assert run(made, x=[7], trips=9) == [[7] * (1 + 0 + 1 + 2)]


def test_constant_work_that_traps_does_so_only_when_its_branch_runs(session):
    made = session("""f (int64 x, bool c) => (y) <int64[2] table = {1, 2}, int64 far = {3}> {
      y = If<then_branch = a () => (p) { t = Gather(table, far) p = Add(t, x) },
        else_branch = b () => (q) { q = Neg(x) }>(c)
    }""")
    assert run(made, x=4, c=False) == [-4]
    with pytest.raises(refcomp.Trap):
        run(made, x=4, c=True)


APPENDS = """f (int64[1, 2] x, int64 trips) => (last, y) {
  start = %s
  items, last = Loop<body = g (int64 i, bool c, seq(int64) before, int64[?, 2] v) => (bool c, after, w) {
    w = %s
    after = SequenceInsert(before, w)
  }>(trips, "", start, x)
  y = %s
}"""


@pytest.mark.parametrize(("axis", "new_axis", "first"), [(0, 1, False), (-1, 1, True), (0, 0, True), (-1, 0, False)])
def test_a_list_that_is_appended_to_and_joined_is_one_native_call(session, axis, new_axis, first):
    start = "SequenceConstruct(x)" if first else "SequenceEmpty<dtype = 7>()"
    made = session(APPENDS % (start, "Add(v, x)", f"ConcatFromSequence<axis = {axis}, new_axis = {new_axis}>(items)"))
    x = np.array([[1, 10]])
    for trips in (1, 2, 40):
        last, y = made.kernel.run({"x": x, "trips": np.array(trips)}, calls := [])
        items = [x * k for k in range(2 - first, trips + 2)]
        assert y.tolist() == (np.stack if new_axis else np.concatenate)(items, axis).tolist()
        assert last.tolist() == items[-1].tolist() and len(calls) == 1
    assert made.kernel.compiled == 1


@pytest.mark.parametrize("use", ["ConcatFromSequence<axis = 0>(items)", "Identity(items)"])
def test_appended_items_may_differ_in_shape(session, use):
    made, x = session(APPENDS % ("SequenceConstruct(x)", "Concat<axis = 0>(v, x)", use)), np.array([[1, 10]])
    for trips in (0, 1, 3):
        y = made.run(["y"], {"x": x, "trips": np.array(trips)})[0]
        items = [[[1, 10]] * (k + 1) for k in range(trips + 1)]
        assert [part.tolist() for part in y] == (items if "Identity" in use else [row for z in items for row in z])


def test_a_scan_output_may_have_a_size_from_the_data(session):
    made = session("""f (int64[3] x, int64 trips) => (y) <int64 zero = {0}> {
      y = Loop<body = g (int64 i, bool c) => (bool c, row) {
        keep = Greater(x, zero)
        some = Compress(x, keep)
        row = Add(some, i)
      }>(trips, "")
    }""")
    assert run(made, x=[1, -1, 5], trips=2) == [[[1, 5], [2, 6]]]


def test_unique_takes_a_selection_that_turns_out_empty(session):
    made = session("""f (int64[2] x) => (y) <int64 zero = {0}> {
      keep = Greater(x, zero)
      some = Compress(x, keep)
      y = Unique(some)
    }""")
    assert [run(made, x=x)[0] for x in ([-1, -2], [4, 4], [4, 3])] == [[], [4], [3, 4]]


def test_a_body_that_reads_a_growing_sequence_does_not_compile_for_each_length(session):
    made = session("""f (int64[n] x, int64 trips) => (y) <int64 end = {-1}> {
      start = SequenceConstruct(x)
      items = Loop<body = g (int64 i, bool c, seq(int64) before) => (bool c, after) {
        last = SequenceAt(before, end)
        item = Add(last, x)
        after = SequenceInsert(before, item)
      }>(trips, "", start)
      y = SequenceAt(items, end)
    }""")
    for n in (2, 3):
        assert run(made, x=np.arange(n), trips=20) == [[21 * i for i in range(n)]]
    assert made.kernel.compiled < 10
