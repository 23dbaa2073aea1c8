"""Each algebraic rewrite applies where its cases say, keeps the value over the reals, and stays within its error."""

from pathlib import Path

import numpy as np

import refcomp
from conformance.graphs import graph_of
from conformance.runner import all_cases, cases
from refcomp.driver.backends import find_target
from refcomp.graph.layout import carry_layouts
from refcomp.graph.rewrites import REWRITES, apply_rewrites


def listed(results):
    return [each.astype(np.float64) for each in (results if isinstance(results, tuple) else [results])]


def assert_close(kernel, graph, arrays, case):
    for got, want in zip(listed(kernel(**arrays)), listed(refcomp.build(graph, "interp")(**arrays)), strict=True):
        assert np.abs(got - want).max() <= case["error"] * np.abs(want).max()


def test_every_rewrite_has_a_case_that_it_takes_and_one_that_it_leaves():
    found = {(case["rewrite"], case["applied"] > 0) for _, case in all_cases() if "rewrite" in case}
    assert found == {(name, taken) for name in REWRITES for taken in (False, True)}


def test_every_rewrite_is_asked_for_and_has_its_row_in_the_guide():
    found = map(find_target, ("llvm -mcpu=haswell", "cuda -arch=sm_90"))
    assert {name for backend, target in found for name in backend.rewrites(target)} == set(REWRITES)
    guide = (Path(__file__).parents[1] / "docs/guides/graphs.md").read_text("utf-8")
    assert [name for name in REWRITES if f"\n| `{name}` |" not in guide] == []


@cases("rewrite")
def test_identity(case):
    (graph, arrays, _), name = graph_of(case), case["rewrite"]
    backend, target = find_target(case.get("target", "llvm -mcpu=haswell"))
    options = {**backend.rewrites(target).get(name, {}), **case.get("options", {})}
    after, applied = apply_rewrites(carry_layouts(graph), {name: options}, True, case.get("fast_math", False))
    assert applied[name] == case["applied"]
    if case["applied"]:
        verdict = refcomp.verify(graph, after)
        assert case["undecided"] in verdict.how if "undecided" in case else verdict
        assert_close(refcomp.build(after, "interp"), graph, arrays, case)
