"""Sizes that are only ever summed reach isl as one variable. The answers are held to enumeration."""

import itertools
import random

from refcomp.analysis import solver
from refcomp.spec.expr import Const, Var, op
from refcomp.spec.ir import For


def test_answers_and_witnesses_are_those_of_enumeration():
    pick, verdicts = random.Random(0), set()
    for _ in range(150):
        sizes = [Var(f"n{at}", bound=pick.randint(2, 4), least=pick.randint(0, 1)) for at in range(4)]
        rows = [(pick.randint(1, 4), pick.randint(1, 2), pick.randint(2, 3), pick.randint(0, 12)) for _ in range(2)]

        def sides(values, rows=rows):
            for count, scale, divisor, wanted in rows:
                total = sum(values[1:count], values[0]) * scale
                yield total // divisor + total, wanted

        points = itertools.product(*(range(size.least, size.bound + 1) for size in sizes))
        solutions = {point for point in points if all(a == b for a, b in sides(point))}
        found = solver.satisfy([], [op("eq", a, b) for a, b in sides(sizes)])
        assert (found is None) == (not solutions)
        assert not found or (found.certain and tuple(found.of(size).value for size in sizes) in solutions)
        verdicts.add(found is None)
    assert verdicts == {True, False}


def test_a_long_sum_is_one_variable(monkeypatch):
    counts, sample = [], solver._sample
    monkeypatch.setattr(solver, "_sample", lambda count, *rest: counts.append(count) or sample(count, *rest))
    sizes, i = [Var(f"n{at}", bound=30, least=2) for at in range(64)], Var("i")
    assert not solver.prove(i < sum(sizes[:32], Const(0)), [For(i, sum(sizes, Const(0)), ())])
    assert counts == [3]
