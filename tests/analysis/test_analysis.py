"""The proofs against enumeration, on seeded loop nests that are small enough to list every run."""

import itertools
import operator
import random

import pytest

from refcomp.analysis.coverage import unwritten_read
from refcomp.analysis.dependence import carried_dependence
from refcomp.analysis.faults import out_of_bounds
from refcomp.spec.access import accesses, window
from refcomp.spec.dtypes import I32
from refcomp.spec.expr import TRUE, Buffer, Const, Var, const, op
from refcomp.spec.ir import For, Func, If, Store

I, J, K = Var("i"), Var("j"), Var("k")  # noqa: E741
X, OUT = Buffer("X", (Const(9), Const(4)), I32), Buffer("Out", (), I32)
PYTHON = {"floormod": operator.mod, "min": min, "max": max, "and": operator.and_}


def value(expr, at):
    if isinstance(expr, Const | Var):
        return expr.value if isinstance(expr, Const) else at[expr]
    return (PYTHON.get(expr.name) or getattr(operator, expr.name))(*(value(arg, at) for arg in expr.args))


def index(rng, loops):
    total = const(rng.randint(-1, 2))
    for var in loops:
        total = total + var * rng.choice([0, 0, 1, 1, 2, 3, -1])
    shape, n = rng.randrange(7), rng.randint(2, 4)
    return [total // n, total % n, op("min", total, n), total // 2 % n][shape] if shape < 4 else total


def program(rng):
    """Within a loop over i, a loop over j that writes X, and one over k that reads it."""
    nests = []
    for var in (J, K):
        place = index(rng, (I, var)), index(rng, (I, var))
        stmt = Store(X, place, const(1, I32)) if var is J else Store(OUT, (), X[place])
        test = rng.choice([TRUE, TRUE, index(rng, (I, var)) < 3, op("eq", var, 0)])
        nests.append(For(var, rng.choice([const(rng.randint(0, 5)), I + 1]), (If(test, (stmt,)),)))
    rng.shuffle(nests)
    return Func("f", (X, OUT), (For(I, const(rng.randint(1, 4)), tuple(nests)),))


def runs(func):
    """Each access to X in order, as (i, whether it writes, element)."""
    (outer,) = func.body
    for i, loop in itertools.product(range(outer.extent.value), outer.body):
        (branch,) = loop.body
        (store,) = branch.body
        for at in ({I: i, loop.var: n} for n in range(value(loop.extent, {I: i}))):
            if value(branch.condition, at):
                node = store if store.buffer == X else store.value
                yield i, node is store, tuple(value(each, at) for each in node.indices)


def inside(element):
    return 0 <= element[0] < 9 and 0 <= element[1] < 4


@pytest.mark.parametrize("seed", range(4))
def test_the_proofs_agree_with_enumeration(seed):
    rng, answers = random.Random(seed), set()
    for _ in range(60):
        func = program(rng)
        events, found = list(runs(func)), [access for access in accesses(func) if access.buffer == X]
        write, read = sorted(found, key=lambda access: not access.writes)

        carried = any(a[0] != b[0] and a[2] == b[2] and (a[1] or b[1]) for a in events for b in events)
        proved = carried_dependence(func, func.body[0], lambda first, _: first.buffer == OUT)
        assert (proved is not None) == carried, func

        for depth in (0, 1):
            early = [
                element
                for at, (i, writes, element) in enumerate(events)
                if not writes and inside(element)
                if not any(w and e == element and (j == i or not depth) for j, w, e in events[:at])
            ]
            point = unwritten_read(read, [write], depth)
            assert (point is not None) == bool(early), func
            assert not point or tuple(point.of(each).value for each in read.indices) in early

        for access in (write, read):
            outside = any(writes == access.writes and not inside(element) for _, writes, element in events)
            assert (out_of_bounds(access) is not None) == outside, func

        box = window(found, {J, K})
        for i, _, element in events:
            sides = [(value(origin, {I: i}), value(extent, {})) for origin, extent in box]
            assert not inside(element) or all(0 <= at - x < n for at, (x, n) in zip(element, sides, strict=True)), func
        answers |= {("carried", carried), ("early", bool(early)), ("outside", outside)}
    assert len(answers) == 6, "the programs should give each question both answers"
