"""Schedule as its users call it: handles, arguments, refusals and traces. What steps mean is in conformance/."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import refcomp
from conformance.runner import all_cases
from docs import primitive_pages
from refcomp import tvm
from refcomp.schedule.library import Options, RuleRunner, stages
from refcomp.schedule.library.contractions import as_contraction
from refcomp.schedule.schedule import PRIMITIVES
from refcomp.script import tir as T
from tests.support import func

CASES = [(file, case) for file, case in all_cases() if "steps" in case]
PROGRAMS = {case["base"]: case["program"] for _, case in CASES if "base" in case}


def schedule(name="matmul", **options):
    return refcomp.Schedule(refcomp.parse(PROGRAMS[name]), **{"replay": False} | options)


def outcome(case):
    sch = refcomp.Schedule(refcomp.parse(case["program"]), replay=False)
    try:
        sch.run(case["steps"])
    except refcomp.ScheduleError as refusal:
        return refusal
    return sch


@pytest.fixture(scope="module")
def outcomes():
    return [outcome(case) for _, case in CASES]


def test_the_reference_page_is_current():
    assert primitive_pages.PAGE.read_text("utf-8") == primitive_pages.page(), "run python -m docs.primitive_pages"


def test_every_step_has_an_example_for_the_docs():
    examples = {case["name"] for _, case in CASES if "refused" not in case}
    refused = {case["name"].partition("_needs_")[0] for _, case in CASES if case.get("refused") == "safe_step"}
    assert {name for name, found in PRIMITIVES.items() if not found.query} <= examples | refused


def test_refusals_have_a_rule_a_place_a_witness_and_a_remedy(outcomes):
    refusals = [each for each in outcomes if isinstance(each, refcomp.ScheduleError)]
    assert len(refusals) > 100
    for refusal in refusals:
        first, *place, witness, remedy = lines = str(refusal).splitlines()
        assert len(lines) <= 10
        assert first.endswith(f"(rule {refusal.rule})")
        assert place and all(line.startswith("    ") for line in place)
        assert all(line.startswith("  ") and line[2] != " " and line.endswith(".") for line in (witness, remedy)), (
            refusal
        )


REWRITES = {"safe_step", "padding_pattern", "honest_axes", "live_elements", "plain_stores", "separable_stores"}
"""The rules whose remedy is to write the program otherwise."""


def test_each_remedy_is_followed_in_a_case():
    rules = {case["refused"] for _, case in CASES if "refused" in case} - REWRITES - {"argument"}
    assert rules == {case["refused"] for _, case in CASES if "followed" in case}


@pytest.mark.parametrize("case", [case for _, case in CASES if "followed" in case], ids=lambda case: case["name"])
def test_a_remedy_works_when_it_is_followed(case):
    sch = refcomp.Schedule(refcomp.parse(case["program"]), replay=False)
    sch.run(case["followed"])
    assert sch.func != sch.trace.start
    # Where the remedy names steps, the case takes one of them, or else takes the refused step after all.
    first, *_, remedy = str(outcome(case)).splitlines()
    named = set(re.findall(r"\w+", remedy)) & PRIMITIVES.keys()
    assert not named or {step.name for step in sch.trace} & {*named, re.search(r"(\w+)\(", first)[1]}


def test_a_long_loop_is_proved_and_not_replayed():
    for length, replayed in (100, True), (10**6, False):
        sch = refcomp.Schedule(func(f"Y: f32[{length + 1}]", f"for t in range({length}): Y[t + 1] = Y[t] * 0.5"))
        sch.split("t", factors=[None, 8])
        assert [step.replayed for step in sch.trace] == [replayed]


def test_a_rule_cannot_change_the_parameters():
    runner = RuleRunner(schedule("scale").func, Options())
    assert not runner.attempt("B", "pack", lambda sch: sch.transform_layout("B", "A", lambda i: (i // 2, i % 2)))


@pytest.mark.parametrize("name", ["plain_matmul", "plain_rows", "plain_accumulator"])
def test_plain_loops_reach_the_rules_as_a_contraction(name):
    assert as_contraction(stages(RuleRunner(schedule(name).func, Options()).sch.func)[0])


@pytest.mark.parametrize("steps", ['sch.fuse("j", "k")', 'sch.split("k", factors=[2, None])'])
def test_a_sum_over_sizes_still_starts_when_it_has_no_terms(steps):
    (sch := schedule("any_planes")).run(steps)
    kernel = refcomp.build(sch, "interp")
    for shape in (2, 0, 3), (2, 3, 0), (2, 0, 0):
        assert kernel(np.zeros(shape, np.int32)).tolist() == [1, 1]


def test_a_script_reads_what_it_schedules():
    sch = tvm.tir.Schedule(schedule().func, replay=False)
    outer, inner = sch.split("k", factors=[None, T.int32(2)])
    sch.bind("i", "blockIdx.x")
    block, loop = sch.get(sch.get_block("C")), sch.get("i")
    assert [int(sch.get(each).extent) for each in (outer, inner)] == [3, 2]
    assert [(axis.iter_type, axis.dom.extent) for axis in block.iter_vars] == [(0, 3), (0, 4), (2, 5)]
    assert [read.buffer.name for read in block.reads] == ["A", "B"] and loop.thread_binding.thread_tag == "blockIdx.x"
    assert [(side.min.name, side.extent) for side in block.writes[0].region] == [("vi", 1), ("vj", 1)]
    assert block.same_as(sch.get_sref("C").stmt) and not block.same_as(loop)
    assert isinstance(loop, tvm.tir.For) and not isinstance(loop, tvm.tir.SBlock)


def test_a_refusal_in_full():
    sch = schedule("scan")
    with pytest.raises(refcomp.ScheduleError) as caught:
        sch.vectorize(sch.get_loops("U")[0])
    assert str(caught.value).splitlines()[:4] == [
        "vectorize(i) needs independent iterations (rule independent_iterations)",
        "    for i in range(5):",
        "        A[vi + 1] = A[vi + 1] + A[vi]",
        "  i=0 writes A[1] and i=1 reads it.",
    ]


def test_traces_load_back(outcomes):
    for sch in outcomes:
        if isinstance(sch, refcomp.Schedule):
            again = refcomp.Schedule(sch.trace.start, replay=False)
            again.run(sch.trace.to_json() if len(sch.trace) % 2 else str(sch.trace))
            assert (again.func, str(again.trace)) == (sch.func, str(sch.trace))
            assert refcomp.parse(str(sch.func)) == sch.func


def test_only_steps_that_say_so_round(outcomes):
    steps = [step for sch in outcomes if isinstance(sch, refcomp.Schedule) for step in sch.trace]
    rounded = {step.name for step in steps if not step.exact}
    assert {"rfactor", "contract", "bind", "tensorize"} <= rounded
    assert not any(PRIMITIVES[name].exact for name in rounded)


@pytest.mark.parametrize("name", ["trace_1.py", "trace_1.json"])
def test_stored_traces_open(name):
    sch = schedule()
    sch.run((Path(__file__).parents[1] / "data" / f"formats/{name}.txt").read_text("utf-8"))
    assert [int(sch.get(loop).extent.value) for loop in sch.get_loops("C")] == [2, 3, 2, 5]
    assert [tuple(extent.value for extent in buffer.shape) for buffer in sch.func.scratch] == [(2, 5, 2)]


def test_a_trace_as_tvm_prints_it():
    sch = schedule()
    sch.run(
        "# from tvm import s_tir\n"
        "def apply_trace(sch: s_tir.Schedule) -> None:\n"
        '  b0 = sch.get_sblock(name="C", func_name="main")\n'
        "  l1, l2, l3 = sch.get_loops(block=b0)\n"
        "  v4, v5 = sch.sample_perfect_tile(loop=l2, n=2, max_innermost_factor=64, decision=[2, 2])\n"
        "  l6, l7 = sch.split(loop=l2, factors=[v4, v5], preserve_unit_iters=True, disable_predication=False)\n"
        '  b8 = sch.cache_read(block=b0, read_buffer_index=1, storage_scope="shared.dyn")\n'
        '  sch.transform_layout(block=b8, buffer=("write", 0), index_map=lambda k, j: (j // T.int64(2), k, j % 2,),'
        " pad_value=None, assume_injective_transform=False)\n"
        '  b9 = sch.get_sblock(name="root", func_name="main")\n'
        '  sch.annotate(block_or_loop=b9, ann_key="meta_schedule.unroll_explicit", ann_val=v4)\n'
        "  sch.enter_postproc()\n"
    )
    assert [step.name for step in sch.trace] == ["split", "cache_read", "transform_layout", "annotate"]
    assert sch.func.annotations == (("meta_schedule.unroll_explicit", 2),)


@pytest.mark.parametrize(
    "save",
    [
        lambda x: f"```\n{x}\n```",
        lambda x: "\ufeff" + x,
        lambda x: x.replace("\n", "\r\n"),
        lambda x: "\t" + x.replace("\n", "\n\t"),
    ],
)
def test_a_trace_as_people_save_it(save):
    sch = schedule()
    sch.split("i", [None, 2])
    for text in (str(sch.trace), json.dumps(json.loads(sch.trace.to_json()), indent=2)):
        again = schedule()
        again.run(save(text))
        assert again.func == sch.func


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import os", "line 1, column 1: a trace holds only calls"),
        ("x = open('f')", "line 1, column 5: a trace cannot hold open"),
        ("sch.__init__(1)", "there is no step __init__"),
        ("sch.unroll(q)", "line 1, column 12: no earlier step gives q"),
        ("a, b = sch.get_loops('C')", "gives 3 results, not 2"),
        ("sch.get_loops('C')[3]", "only 3 items"),
        ("x = 1 // 0", "a divisor must be"),
        ("x = 99999999999 * 99999999999 * 2", "does not fit 64 bits"),
        ("x = [0, 0]\n" + "x = [*x, *x]\n" * 20, "more than 10,000 items"),
        ("x = [0, 0]\n" + "x = [x, x]\n" * 60 + "sch.annotate('i', 'a', x)", "more than 10,000 items"),
        ("sch.unroll('i'", "line 1, column"),
        ("# refcomp trace 2\n", "version 2 of traces"),
        ('{"refcomp_trace": 2, "steps": []}', "version 2 of traces"),
        ('{"refcomp_trace": 1,\n "steps": [}', "line 2, column 12"),
        ('{"steps": 3}', "not a refcomp trace"),
        ("sch.unroll('i')\nsch.parallel('k')", "line 2: parallel"),
    ],
)
def test_a_bad_trace_is_named_and_takes_no_step(text, message):
    sch = schedule()
    with pytest.raises(refcomp.ScheduleError, match=message):
        sch.run(text)
    assert sch.trace.steps == ()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.split("i"), "missing a required argument: 'factors'"),
        (lambda s: s.split("i", 4), "Give a list of int or None"),
        (lambda s: s.split("i", [None, None]), "at most one None"),
        (lambda s: s.split("i", [None, 0]), "positive"),
        (lambda s: s.split("i", [None, 2.5]), "factors is"),
        (lambda s: s.split("i", [None, 2**70]), "factors is"),
        (lambda s: s.split("i", [None, 2], np.ones(2)), "preserve_unit_iters is"),
        (lambda s: s.sample_categorical([1, 2], [10**400, 1]), "probs is"),
        (lambda s: s.split(s.get_block("C"), [None, 2]), "Give a loop"),
        (lambda s: s.fuse(), "1 or more loops"),
        (lambda s: s.reorder("i", "i"), "each once"),
        (lambda s: s.get_block("D"), "There are: C"),
        (lambda s: s.bind("i", "warp"), "no axis 'warp'"),
        (lambda s: s.cache_read("C", 2, "local"), "reads 0: A, 1: B"),
        (lambda s: s.cache_read("C", 0, "texture"), "no scope 'texture'"),
        (lambda s: s.tensorize("i", "dot_4x2_sse"), "did you mean 'dot_4x2_sse2'"),
        (lambda s: s.transform_block_layout("C", lambda i: (i,)), "fails on 3 indices"),
        (lambda s: s.transform_block_layout("C", lambda i, j, k: (i, j / 2, k)), "index map gives"),
        (lambda s: s.transform_block_layout("C", lambda i, j, k: (i - 1, j, k)), "can be negative"),
        (lambda s: s.annotate("i", "a", object()), "ann_val is"),
        (lambda s: s.annotate("root", "arch", "sm_80"), "lowering writes"),
        (lambda s: s.rfactor("k", 3), "from -3 to 2"),
        (lambda s: s.sample_categorical([1, 2], [1.0]), "one for each candidate"),
        (lambda s: s.sample_perfect_tile("j", 2, decision=[3, 1]), "factors of 4"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    sch = schedule()
    with pytest.raises(refcomp.ScheduleError, match=message) as caught:
        call(sch)
    assert (caught.value.rule, sch.func, len(sch.trace)) == ("argument", sch.trace.start, 0)


@pytest.mark.parametrize("call", [lambda s: s.run(None), lambda s: s.seed([1])])
def test_a_bad_trace_or_seed_is_named(call):
    with pytest.raises(refcomp.ScheduleError, match=r"not a NoneType|not \[1\]"):
        call(schedule())


def test_a_schedules_module_and_trace_serve_as_they_are():
    sch, again = schedule(), schedule()
    sch.split("i", [None, 2])
    again.run(sch.trace)
    assert refcomp.build(again.mod, "interp").program == sch.mod["main"] == sch.func
    assert refcomp.verify(before=sch.trace.start, after=sch.mod)


def test_handles_survive_until_replaced():
    sch = schedule()
    block, (i, _, k) = sch.get_block("C"), sch.get_loops("C")
    sch.split(i, [None, 2])
    sch.decompose_reduction(block, k)
    assert sch.get(block).name == "C_update"
    assert sch.get_block("C") is sch.get_block("C_update") is block
    assert sch.get_loops(block)[-1] is k
    with pytest.raises(refcomp.ScheduleError, match="An earlier step replaced i"):
        sch.unroll(i)


def test_a_handle_never_stands_for_a_later_loop_of_its_name():
    sch = schedule("scale")
    copy = sch.cache_read("B", 0, "local")
    (loop,) = sch.get_loops(copy)
    sch.compute_inline(copy)
    assert sch.get(sch.get_loops(sch.cache_read("B", 0, "local"))[0]).var.name == "ax0"
    with pytest.raises(refcomp.ScheduleError, match="An earlier step replaced ax0"):
        sch.unroll(loop)


def test_a_copy_goes_on_by_itself():
    sch = schedule()
    i = sch.get_loop("i")
    other = sch.copy()
    outer, _ = other.split(i, [None, 2])
    sch.unroll(i)
    assert [[step.name for step in each.trace] for each in (sch, other)] == [["unroll"], ["split"]]
    with pytest.raises(refcomp.ScheduleError, match="another schedule's"):
        sch.unroll(outer)


@pytest.mark.parametrize(("program", "exact"), [("sum", False), ("max", True), ("accumulate", True)])
def test_strict_refuses_just_the_steps_that_round(program, exact):
    loose, strict = schedule(program), schedule(program, strict=True)
    loose.reorder(*reversed(loose.split("k", [None, 2])))
    assert loose.exact == exact
    if exact:
        strict.run(str(loose.trace))
    else:
        with pytest.raises(refcomp.ScheduleError, match="rule strict"):
            strict.run(str(loose.trace))


def test_samples_follow_the_seed_and_their_limits():
    def draws(seed):
        sch = schedule("tile", seed=seed)
        return [tuple(sch.sample_perfect_tile("i", 3, max_innermost_factor=2)) for _ in range(60)]

    assert draws(1) == draws(1) != draws(2)
    assert set(draws(1)) <= {(a, b, c) for a in range(17) for b in range(17) for c in (1, 2) if a * b * c == 16}
    assert len(set(draws(1))) >= 7
    assert schedule("any_rows").sample_perfect_tile("i", 2) == [None, 1]


def test_a_sampled_location_is_accepted():
    seen = set()
    for seed in range(12):
        sch = schedule("two_readers", seed=seed)
        sch.compute_at("B", place := sch.sample_compute_location("B"))
        seen.add(repr(place))
    assert seen == {"root", "inline", "j"}


def test_names_stay_text_in_a_trace():
    sch = refcomp.Schedule(refcomp.parse(PROGRAMS["scale"].replace('"B")', '"sch\\n\'é\\"")')))
    sch.cache_read(sch.get_child_blocks("root")[0], 0, "local")
    sch.annotate("sch\n'é\"", "key\n", ["')", float("inf")])
    again = refcomp.Schedule(sch.trace.start)
    again.run(str(sch.trace))
    assert again.func == sch.func


def test_a_step_that_beats_its_proof_fails_its_replay(monkeypatch):
    from refcomp.schedule.primitives.loops import ordered_dependences

    monkeypatch.setattr(ordered_dependences, "test", lambda *_: None)
    sch = schedule("wavefront", replay=True)
    with pytest.raises(refcomp.CompilerBug, match="reorder"):
        sch.reorder("j", "i")
    assert sch.func == sch.trace.start
