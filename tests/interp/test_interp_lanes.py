"""Holds the engine, its slices and the debugger to the reference interpreter, on loops that are hard to vectorize."""

import itertools
import os
import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import refcomp
from conformance.agreement import GUESSES, agreed
from refcomp import te
from refcomp.gate.subjects import Subject
from refcomp.interp import Program, debugger, reference
from refcomp.interp.vectorized import loops, plan
from refcomp.interp.vectorized.accessors import Accessor
from refcomp.spec.dtypes import F32, I32, I64
from refcomp.spec.expr import Buffer, Const, Load, Var, cast, op
from refcomp.spec.ir import Alloc, Assert, Axis, Block, For, Func, If, Let, LoopKind, Store, While

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))
SIDE = 6


class Generator:
    """Programs in which independent loops, scans, reductions, private scratch, races and faults are all common."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), itertools.count()
        self.dtype = self.random.choice([I32, F32])
        self.source, self.first, self.second, self.scratch = (self.buffer(name) for name in "ABCS")
        self.table = Buffer("J", (Const(SIDE),), I32)

    def buffer(self, name):
        return Buffer(name, (Const(SIDE), Const(SIDE)), self.dtype)

    def chance(self, probability):
        return self.random.random() < probability

    def index(self, known):
        if not known:
            return Const(self.random.randrange(SIDE))
        one, other = self.random.choice(known), self.random.choice(known)
        forms = [(one + other) % SIDE, SIDE - 1 - one, one // 2, (one + 5) % SIDE, cast(self.table[one], I64), Const(0)]
        return one if self.chance(0.6) else one + 1 if self.chance(0.05) else self.random.choice(forms)

    def indices(self, known):
        if len(known) > 1 and self.chance(0.5):
            return tuple(known[:2])
        return self.index(known), self.index(known)

    def value(self, known, readable, depth=2):
        if depth and self.chance(0.6):
            left, right = (self.value(known, readable, depth - 1) for _ in "lr")
            if self.chance(0.2):
                return op("if_then_else", self.condition(known), left, right)
            return op(self.random.choice(["add", "sub", "add", "mul"]), left, right)
        if self.chance(0.1):
            return cast(self.index(known), self.dtype)
        return Load(self.random.choice(readable), self.indices(known))

    def condition(self, known):
        if self.chance(0.3):
            return Load(self.random.choice([self.source, self.first]), self.indices(known)) < 0
        return self.index(known) < self.index(known) + self.random.randrange(3)

    def loop(self, known, make, whole=False):
        var = Var(f"i{next(self.count)}")
        extent = SIDE if whole else self.random.choice([SIDE, SIDE, 5, 3, 2, 1, 0] if self.chance(0.3) else [SIDE, 4])
        extent = self.random.choice(known) + 1 if known and not whole and self.chance(0.1) else Const(extent)
        kinds = [(LoopKind.PARALLEL, ""), (LoopKind.VECTOR, ""), (LoopKind.BOUND, "threadIdx.x")]
        return For(var, extent, tuple(make(var)), *(self.random.choice(kinds) if self.chance(0.15) else ()))

    def reduction(self, known, readable):
        target, indices = self.random.choice([self.first, self.second]), self.indices(known)

        def update(summed):
            axes = tuple(Axis(Var(f"r{var.name}"), "reduce", Const(SIDE), var) for var in summed)
            term = self.value([*known, *(axis.var for axis in axes)], readable)
            total = op(self.random.choice(["add", "add", "sub", "max"]), target[indices], term + 1)
            init = (Store(target, indices, self.value(known, readable, 0)),) * self.chance(0.7)
            guard = self.condition([*known, *summed]) if self.chance(0.4) else Const(1) < 2
            return [Block(f"b{next(self.count)}", axes, (Store(target, indices, total),), guard, init)]

        if self.chance(0.5):
            return self.loop(known, lambda k: update([k]))
        return self.loop(known, lambda k: [self.loop(known, lambda inner: update([k, inner]))])

    def staged(self, known, readable):
        """Fill a row of scratch, and use it."""
        scratch = self.scratch if self.chance(0.6) else self.buffer(f"L{next(self.count)}")
        row = self.index(known)
        fill = self.loop(known, lambda k: [Store(scratch, (row, k), self.value([*known[-1:], k], readable))], True)
        taken = scratch[row if self.chance(0.85) else self.index(known), self.index(known)]
        body = [fill, Store(self.first, self.indices(known), taken + self.value(known, readable))]
        return body if scratch is self.scratch else [Alloc(scratch, tuple(body))]

    def body(self, known, depth):
        readable = [self.source] * 3 + [self.first, self.second] * self.chance(0.4)
        choice = self.random.random()
        if depth and (len(known) < 2 or choice < 0.15):
            return [self.loop(known, lambda var: self.several([*known, var], depth - 1))]
        if depth and choice < 0.3:
            orelse = self.body(known, depth - 1) if self.chance(0.5) else []
            return [If(self.condition(known), tuple(self.several(known, depth - 1)), tuple(orelse))]
        if depth and choice < 0.35:
            var = Var(f"x{next(self.count)}")
            return [Let(var, self.index(known) % SIDE, tuple(self.several([*known, var], depth - 1)))]
        if choice < 0.5:
            return [self.reduction(known, readable)]
        if choice < 0.7:
            return self.staged(known, readable)
        if choice < 0.75:
            at = self.indices(known)
            small = op("and", self.second[at] < 3, self.second[at] * -1 < 20)
            return [While(small, (Store(self.second, at, self.second[at] + 2),))]
        if choice < 0.77:
            return [Assert(op("or", self.condition(known), self.index(known) < 4), "generated")]
        return [Store(self.random.choice([self.first, self.second]), self.indices(known), self.value(known, readable))]

    def several(self, known, depth):
        return [stmt for _ in range(self.random.choice([1, 1, 2])) for stmt in self.body(known, depth)]

    def func(self):
        params = self.source, self.table, self.first, self.second
        return Func("generated", params, tuple(self.several([], self.random.choice([1, 2, 3]))), (self.scratch,))


def arguments(func, seed):
    rng = np.random.default_rng(seed)
    arrays = [(rng.standard_normal((SIDE, SIDE)) * 4).astype(param.dtype.numpy) for param in func.params]
    arrays[1] = (rng.permutation(SIDE) if seed % 2 else rng.integers(0, SIDE, SIDE)).astype(np.int32)
    return arrays


def check_debugger(func, seed, stores):
    """Watch the element of some store, and stop at the first store that has made it what that one did."""
    buffer, at, value, loops = stores[seed % len(stores)]
    name = f"{buffer.name}[{at[0]}, {at[1]}]"
    watched = debugger.watch(func, arguments(func, seed), {}, name).stores
    assert [(w.value, w.loops) for w in watched] == [store[2:] for store in stores if store[:2] == (buffer, at)], seed
    if buffer not in func.params:
        return
    state = dict(zip(func.params, arguments(func, seed), strict=True))
    for store in stores:
        if store[0] in state:
            state[store[0]][store[1]] = store[2]
        if state[buffer][at] == value:
            loops = store[3]
            break
    stopped = debugger.stop(func, arguments(func, seed), {}, None, f"{name} == {value.item()!r}", 1)
    assert stopped.loops == loops, seed
    assert all(np.array_equal(stopped.buffers[param.name], state[param]) for param in state), seed


def stores_of(func, arrays):
    """Each store that the reference makes, with the values of the loops around it."""
    found, store = [], reference.Walker.store

    def recording(walker, view, index, value, scope):
        found.append((view.memory.buffer, index, value, {x.loop.var.name: x.number for x in scope.loops}))
        store(walker, view, index, value, scope)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference.Walker, "store", recording)
        reference.run(func, arrays, {})
    return found


def check(seed):
    """What the reference made of one program, once the engine has agreed."""
    func = Generator(seed).func()
    arrays = arguments(func, seed)
    if isinstance(results := agreed(func, arrays, {}), refcomp.Trap):
        return results.kind
    wants = results[2:]
    if not all(np.isfinite(want).all() for want in wants):
        return "overflow"
    wanted = np.random.default_rng(seed).random((SIDE, SIDE)) < 0.06
    sliced = Subject(Program(func, {}), dict.fromkeys((2, 3), np.flatnonzero(wanted))).run(arrays)
    if seed % 3 == 0 and (stores := stores_of(func, arguments(func, seed))):
        check_debugger(func, seed, stores)
    trials = [np.array([-array, array, array.T] if array.ndim > 1 else [array] * 3) for array in arrays]
    with suppress(refcomp.Trap):  # other data may take another branch
        Program(func, {}).run(trials, trials=3)
        assert all(np.array_equal(trial[1], want) for trial, want in zip(trials[2:], wants, strict=True)), seed
    for want, part in zip(wants, sliced[2:], strict=True):
        assert np.array_equal(part[wanted], want[wanted]), f"seed {seed}, sliced\n{func}"
    return "fine"


@pytest.mark.parametrize("batch", range(3 * SCALE))
def test_lanes_and_slices_agree_with_the_reference(monkeypatch, batch):
    lanes, small = GUESSES[1 + batch % 3]
    monkeypatch.setattr(loops, "LANES", lanes)
    monkeypatch.setattr(plan, "SMALL", small)
    outcomes = Counter(map(check, range(40 * batch, 40 * batch + 40)))
    assert outcomes["fine"] > 10 and outcomes["race"] + outcomes["bounds"] + outcomes["unwritten"]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_the_terms_of_an_integer_sum_run_as_lanes_and_still_wrap_and_trap(dtype):
    x, at, k = te.placeholder((3, 50), dtype), te.placeholder((40,), "int64"), te.reduce_axis((0, 40))
    y = te.compute((3,), lambda i: te.sum(x[i, at[k]] * x[i, k], k, init=7))
    kernel, rng = refcomp.build(te.create_prim_func([x, at, y]), "interp"), np.random.default_rng(0)
    data, places = rng.integers(0, np.iinfo(dtype).max, (3, 50), dtype), rng.integers(0, 50, 40)
    np.testing.assert_array_equal(kernel(data, places), (data[:, places] * data[:, :40]).sum(1, dtype, initial=7))
    for first in (1, 23):
        with pytest.raises(refcomp.Trap, match=rf"\[0, {50 + first}\]"):
            kernel(data, np.where(np.arange(40) < first, places, 50 + np.arange(40)))


def test_an_integer_sum_takes_far_fewer_steps_than_it_has_terms(monkeypatch):
    stores, real = [], Accessor.store
    monkeypatch.setattr(Accessor, "store", lambda *args: stores.append(1) or real(*args))
    x, k = te.placeholder((500,), "int32"), te.reduce_axis((0, 500))
    kernel = refcomp.build(te.create_prim_func([x, te.compute((1,), lambda i: te.sum(x[k], k))]), "interp")
    assert kernel(np.arange(500, dtype=np.int32)) == 124750 and len(stores) < 5
