"""Holds the interpreter's lanes against a scalar tree-walker that shares no code with it, on generated programs."""

import itertools
import operator
import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import refcomp
from refcomp.gate.sampling import Slice
from refcomp.interp import Program, debugger, run
from refcomp.interp.program import IEEE
from refcomp.interp.vectorized import loops, plan
from refcomp.spec.dtypes import F32, I32, I64
from refcomp.spec.expr import Buffer, Const, Load, Op, Var, cast, op
from refcomp.spec.ir import Alloc, Axis, Block, For, Func, If, Let, LoopKind, Store, While
from refcomp.spec.node import walk

SCALAR = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "lt", "eq")}
SCALAR |= {"floormod": operator.mod, "max": max, "and": operator.and_}
SIDE = 6


class Fault(Exception):
    pass


class Walker:
    """Runs one iteration at a time, and notes what each iteration of each loop reads and writes."""

    def __init__(self, func, arrays):
        self.func = func
        self.memory = {buffer: {} for buffer in func.scratch}
        self.memory |= {param: dict(np.ndenumerate(array)) for param, array in zip(func.params, arrays, strict=True)}
        self.running, self.stores = [], []
        self.clashes, self.carried = set(), set()

    def touch(self, node, env, writes):
        at = tuple(int(self.value(index, env)) for index in node.indices)
        if not all(0 <= place < extent.value for place, extent in zip(at, node.buffer.shape, strict=True)):
            raise Fault("bounds")
        if not writes and at not in self.memory[node.buffer]:
            raise Fault("unwritten")
        for loop, readers, writers in self.running:
            mine, key = env[loop.var], (node.buffer, at)
            if not writes and mine not in writers.get(key, ()):
                self.carried.add((loop, node.buffer))
            (writers if writes else readers).setdefault(key, set()).add(mine)
            if loop.concurrent and key in writers and len(writers[key] | readers.get(key, set())) > 1:
                self.clashes.add((loop, node.buffer))
        return at

    def races(self):
        def uses(tree, buffer):
            return sum(isinstance(node, Load | Store) and node.buffer == buffer for node in walk(tree))

        return any(
            buffer in self.func.params or (loop, buffer) in self.carried or uses(loop, buffer) < uses(self.func, buffer)
            for loop, buffer in self.clashes
        )

    def value(self, expr, env):
        match expr:
            case Const(value, dtype):
                return dtype.numpy.type(value)
            case Var():
                return env[expr]
            case Load(buffer):
                return self.memory[buffer][self.touch(expr, env, False)]
            case Op("if_then_else", (condition, yes, no)):
                return self.value(yes if self.value(condition, env) else no, env)
            case Op("cast", (arg,), dtype):
                return np.asarray(self.value(arg, env)).astype(dtype.numpy)[()]
        return SCALAR[expr.name](*(self.value(arg, env) for arg in expr.args))

    def run(self, body, env):
        for stmt in body:
            match stmt:
                case Store(buffer, _, value):
                    result = self.value(value, env)
                    self.memory[buffer][at := self.touch(stmt, env, True)] = result
                    self.stores.append(
                        (buffer, at, result, {loop.var.name: env[loop.var] for loop, *_ in self.running})
                    )
                case For(var, extent, within):
                    self.running.append((stmt, {}, {}))
                    for count in range(self.value(extent, env)):
                        self.run(within, {**env, var: np.int64(count)})
                    self.running.pop()
                case If(condition, yes, no):
                    self.run(yes if self.value(condition, env) else no, env)
                case While(condition, within):
                    while self.value(condition, env):
                        self.run(within, env)
                case Let(var, value, within):
                    self.run(within, {**env, var: self.value(value, env)})
                case Alloc(buffer, within):
                    self.memory[buffer] = {}
                    self.run(within, env)
                case Block() if self.value(stmt.guard, env):
                    bound = {**env, **{axis.var: self.value(axis.value, env) for axis in stmt.axes}}
                    first = all(bound[axis.var] == 0 for axis in stmt.axes if axis.kind == "reduce")
                    self.run(stmt.init * first + stmt.body, bound)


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
        return For(var, extent, tuple(make(var)), LoopKind.PARALLEL if self.chance(0.15) else LoopKind.SERIAL)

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


def check(seed):
    """What the walker made of one program, once the interpreter has agreed."""
    func = Generator(seed).func()
    arrays = arguments(func, seed)
    walker = Walker(func, arrays)
    try:
        with np.errstate(all="ignore"):
            walker.run(func.body, {})
        expected = "race" if walker.races() else "fine"
    except Fault as fault:
        expected = str(fault)
    if expected != "fine":
        with pytest.raises(refcomp.Trap) as caught:
            run(func, arrays)
        concurrent = any(isinstance(node, For) and node.concurrent for node in walk(func))
        assert caught.value.kind == expected or expected != "race" or concurrent, f"seed {seed}\n{func}"
        return expected
    wants = [np.array(list(walker.memory[param].values())).reshape(SIDE, SIDE) for param in func.params[2:]]
    if not all(np.isfinite(want).all() for want in wants):
        return "overflow"
    wanted = np.random.default_rng(seed).random((SIDE, SIDE)) < 0.06
    sliced = Slice(Program(func, {}), {2: wanted, 3: wanted}).run(arrays, IEEE, None)
    if seed % 3 == 0 and walker.stores:
        check_debugger(func, seed, walker.stores)
    trials = [np.array([-array, array, array.T] if array.ndim > 1 else [array] * 3) for array in arrays]
    with suppress(refcomp.Trap):  # other data may take another branch
        Program(func, {}).run(trials, trials=3)
        assert all(np.array_equal(trial[1], want) for trial, want in zip(trials[2:], wants, strict=True)), seed
    run(func, arrays)
    for want, whole, part in zip(wants, arrays[2:], sliced[2:], strict=True):
        assert np.array_equal(whole, want), f"seed {seed}\n{func}"
        assert np.array_equal(part[wanted], want[wanted]), f"seed {seed}, sliced\n{func}"
    return expected


@pytest.mark.parametrize(("lanes", "seeds"), [(1 << 15, range(150)), (20, range(300, 400)), (1, range(500, 560))])
def test_lanes_and_slices_agree_with_a_scalar_walker(monkeypatch, lanes, seeds):
    monkeypatch.setattr(loops, "LANES", lanes)
    monkeypatch.setattr(plan, "SMALL", 0)
    outcomes = Counter(map(check, seeds))
    assert outcomes["fine"] > len(seeds) / 3
    assert outcomes["race"] and outcomes["bounds"] + outcomes["unwritten"]
