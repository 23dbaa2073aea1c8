"""The simplifier and windows against Python's own integers."""

import itertools
import operator
import random

import pytest

from refcomp.spec.access import accesses, window
from refcomp.spec.addresses import address, footprint
from refcomp.spec.affine import Simplifier, interval, simplify
from refcomp.spec.dtypes import F32, I64
from refcomp.spec.expr import Buffer, Const, Layout, Var, const, op
from refcomp.spec.ir import For, Store

I, J, K = Var("i"), Var("j"), Var("k")  # noqa: E741
PYTHON = {"floormod": operator.mod, "min": min, "max": max, "and": operator.and_, "not": operator.not_}


def evaluate(expr, values):
    if isinstance(expr, Const | Var):
        return expr.value if isinstance(expr, Const) else values[expr]
    return (PYTHON.get(expr.name) or getattr(operator, expr.name))(*(evaluate(arg, values) for arg in expr.args))


def random_index(rng, depth):
    if depth == 0:
        return rng.choice([I, J, K, const(rng.randint(-5, 9))])
    left, number = random_index(rng, depth - 1), rng.choice([1, 2, 3, 4, 6, 8, 12])
    right = random_index(rng, rng.randrange(depth))
    choices = [left + right, left * number + right, left - right, left // number, left % number]
    return rng.choice([*choices, left // number * number + left % number, op(rng.choice(["min", "max"]), left, right)])


@pytest.mark.parametrize("seed", range(4))
def test_simplify_keeps_every_value(seed):
    rng = random.Random(seed)
    for _ in range(150):
        ranges = {var: (0, rng.choice([0, 1, 2, 3, 5])) for var in (I, J, K)}
        index = random_index(rng, 4)
        test = op(rng.choice(["lt", "le", "gt", "ge", "eq", "ne"]), index, random_index(rng, 1))
        low, high = interval(index, ranges)
        pairs = [(expr, simplify(expr, ranges)) for expr in (index, test, op("not", test))]
        for point in itertools.product(*(range(most + 1) for _, most in ranges.values())):
            values = dict(zip(ranges, point, strict=True))
            assert low <= evaluate(index, values) <= high
            assert all(evaluate(before, values) == evaluate(after, values) for before, after in pairs)


def test_what_is_proved_holds_at_every_point():
    rng, beyond_intervals = random.Random(0), 0
    ranges = {I: (0, 7), J: (0, 3), K: (0, 2)}
    points = [dict(zip(ranges, point, strict=True)) for point in itertools.product(range(8), range(4), range(3))]
    for _ in range(400):
        left, right = random_index(rng, 2), random_index(rng, 2)
        claim = op(rng.choice(["lt", "le", "ge", "eq", "ne"]), left, op(rng.choice(["min", "max"]), left, right))
        if Simplifier(ranges).proves(claim):
            beyond_intervals += 1
            assert all(evaluate(claim, point) for point in points), claim
    assert beyond_intervals > 10


def test_a_window_holds_every_element_touched():
    rng = random.Random(0)
    buffer = Buffer("A", (const(40),), F32)
    for _ in range(300):
        indices = [random_index(rng, 3) for _ in range(rng.randint(1, 2))]
        body = tuple(Store(buffer, (index,), const(0, F32)) for index in indices)
        loop = For(I, const(4), (For(J, const(3), (For(K, const(5), body),)),))
        ((origin, extent),) = window(accesses(loop), {J, K})
        for i, j, k, index in itertools.product(range(4), range(3), range(5), indices):
            place = evaluate(index, {I: i, J: j, K: k})
            assert not 0 <= place < 40 or 0 <= place - evaluate(origin, {I: i}) < extent.value


@pytest.mark.parametrize(
    ("name", "right", "want"), [("and", 6, 4), ("shl", 1, 10), ("floormod", -3, -1), ("div", 0, 0)]
)
def test_a_variable_with_one_value_gives_an_exact_interval(name, right, want):
    """A launch counts its blocks this way."""
    assert interval(op(name, I, right), {I: (5, 5)}) == (want, want)


def test_split_and_fuse_cancel():
    ranges = {I: (0, 99), J: (0, 7)}
    assert simplify((I * 8 + J) // 8, ranges) == I
    assert simplify(I // 35 * 35 + I // 7 % 5 * 7 + I % 7, ranges) == I


def test_arithmetic_that_may_wrap_is_left_alone():
    data = Buffer("X", (const(1),), I64)[0]
    assert simplify(data * 4 // 4, {}) == data * 4 // 4
    assert simplify(data + 1 > data, {}) == (data + 1 > data)


def test_layouts_pad_and_swizzle_addresses():
    padded = Buffer("A", (const(4), const(8)), F32, layout=Layout(aligns=((0, 8, 1),)))
    assert (evaluate(address(padded, (const(2), const(3))), {}), footprint(padded)) == (21, 144)
    swizzled = padded.but(layout=Layout(swizzle=(2, 0, 3)))
    assert [evaluate(address(swizzled, (const(row), const(1))), {}) for row in range(4)] == [1, 8, 19, 26]


@pytest.mark.parametrize(
    ("expr", "want"), [(I * (J * 64) * 2 + K * 256, 128), ((I * 2) * (J * 4 + 2), 4), (I * J * 12 + 6, 2), (I - I, 0)]
)
def test_alignment_sees_into_products(expr, want):
    rules = Simplifier({})
    assert rules.alignment(rules.linear(expr)) == want
