"""A slice of the campaign on hostile data, and proof that the campaign can fail."""

from dataclasses import replace

import numpy as np
import pytest

from conformance import hostile
from conformance.bounds import Bounded
from conformance.hostile_patterns import conv_3x3

COUNT = len(hostile.FAMILIES)
SLICE = [place + COUNT * (place % len(hostile.DTYPES)) for place in range(COUNT)]
"""Each family once, with the dtypes in turn."""


@pytest.mark.parametrize("seed", SLICE)
def test_each_output_is_within_its_own_bound(seed):
    verdict, detail = hostile.judge(seed)
    assert verdict == "passed", detail


def test_winograds_large_tiles_fail_where_the_default_passes():
    seeds = (seed for seed in range(hostile.FAMILIES.index(conv_3x3), 40 * COUNT, COUNT))
    seed = next(seed for seed in seeds if hostile.generate(seed).title == "conv_3x3 in float32, on outliers data")
    verdict, detail = hostile.judge(seed, fast_math=True)
    assert verdict == "failed" and "outputs are wrong" in detail
    assert hostile.judge(seed)[0] == "passed"


@pytest.mark.parametrize("seed", range(COUNT))
def test_one_wrong_output_fails_however_small_it_is(seed):
    case = hostile.generate(seed)
    right, sizes = case.want.value.astype(case.dtype), np.abs(case.want.value)
    assert hostile.fault(right, case) is None
    smallest = np.where(case.want.error < hostile.TIGHT * sizes, sizes, np.inf).argmin()
    for factor in (1.2, np.inf, np.nan):
        got = np.array(right)
        got.flat[smallest] *= factor
        assert hostile.fault(got, case).startswith("1 of")


@pytest.mark.parametrize(
    ("value", "error", "reason"),
    [
        ([1, 2], [0, np.inf], "no finite bound"),
        ([1, 2], [0, np.nan], "no finite bound"),
        ([1, 2], [0, 1], "swamp"),
        ([0, 0], [0, 0], "too few"),
        ([1, np.nan, np.inf], [0, 0, 0], "too few"),
    ],
)
def test_even_the_right_answer_fails_on_weak_bounds(value, error, reason):
    case = replace(hostile.generate(0), want=Bounded(np.array(value, float), np.array(error)))
    assert reason in hostile.fault(np.array(value, case.dtype), case)


def test_an_overflow_on_the_way_leaves_no_bound():
    x = Bounded.of([1e30, 1])
    assert np.isfinite(((x * x).through(np.tanh)).error).tolist() == [False, True]
