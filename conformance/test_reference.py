"""Holds the vectorized engine to the reference interpreter, as a back end is held: the same bits, or the same trap."""

import os
import random
from contextlib import suppress

import numpy as np
import pytest

import refcomp
from conformance import test_cases, test_operators
from conformance.agreement import GUESSES, agreed, assert_same, guessing
from conformance.random_programs import random_program
from conformance.random_steps import steps
from conformance.runner import Machine, cases
from refcomp.gate.harness import operands
from refcomp.interp import Program, backend, reference
from refcomp.interp.vectorized import machine
from refcomp.spec import ir
from refcomp.spec.expr import ONE, ZERO, Layout, Var
from refcomp.spec.instructions import INSTRUCTIONS
from tests.support import func as parsed

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))
MOST_STORES = 600 * SCALE
"""The reference is slow, so larger funcs are left out."""


class Reference(Machine):
    """The target interp, with the reference giving the answers."""

    def __init__(self):
        super().__init__("interp")
        self.most_stores = MOST_STORES

    def build(self, program, strict=False, check=True):
        return refcomp.build(program, "interp", strict=strict)

    def run(self, func, arrays, sizes):
        if Program(func, sizes).plan.cost.work > self.most_stores:
            pytest.skip("too large for the reference, unless REFCOMP_TEST_SCALE is higher")
        if reference.has_threads(func):  # only the engine defines these, so it is held to itself
            got, *others = (guessing(func, arrays, sizes, *guess) for guess in GUESSES)
            for other in others:
                assert_same(func, other, got)
        else:
            got = agreed(func, arrays, sizes)
        if isinstance(got, refcomp.Trap):
            raise got
        for param, array, result in zip(func.params, arrays, got, strict=True):
            if param in func.outputs:
                array[...] = result


@pytest.fixture
def both(monkeypatch):
    monkeypatch.setattr(backend, "run", (target := Reference()).run)
    return target


def one_in(count, kind):
    """Parametrises a test by a slice of the cases of one kind, or by all of them in a longer run."""
    return pytest.mark.parametrize("case", cases(kind).args[1][:: count if SCALE == 1 else 1])


@cases("func")
def test_func(case, both):
    test_cases.test_func(case, both)


@one_in(12, "schedule")
def test_schedule(case, both):
    test_cases.test_schedule(case, both)


@one_in(6, "operator")
def test_operator(case, both):
    test_operators.test_operator(case, both)


@one_in(6, "onnx")
def test_onnx(case, both, tmp_path):
    test_cases.test_onnx(case, both, tmp_path)


@pytest.mark.parametrize("seed", range(16 * SCALE))
def test_generated_schedule(seed, both):
    """A program as written, after random steps, and lowered. One in four is meant for a GPU."""
    rng, gpu = random.Random(seed), seed % 4 == 0
    program = random_program(rng)
    sch = refcomp.Schedule(start := refcomp.parse(str(program)), seed=0, replay=False)
    for line in steps(sch, rng, gpu, program.family):
        with suppress(refcomp.ScheduleError):
            sch.run(line)
    stages = [start, sch.func]
    with suppress(refcomp.TargetError, refcomp.ScheduleError):
        stages.append(refcomp.lower(sch, "cuda -arch=sm_80" if gpu else "cpu"))
    for func in stages:
        args, want, error = program.example()
        both.build(func)(**args)
        for name in want if error < np.inf else ():
            np.testing.assert_allclose(args[name], want[name], 0, error, err_msg=f"{name} is wrong in\n{func}")


def copy(source, target):
    indices = tuple(Var(f"{target.name}_{axis}") for axis in range(len(source.shape)))
    nest = [ir.For(var, extent, ()) for var, extent in zip(indices, source.shape, strict=True)]
    return ir.nest(nest, (ir.Store(target, indices, source[indices]),))


@pytest.mark.parametrize("name", list(INSTRUCTIONS)[:: 8 if SCALE == 1 else 1])
def test_instruction(name, both):
    """The operands are copied to where the instruction needs them. A clipped one sticks out of its buffer by a row."""
    instruction, params, tiles, before, after = INSTRUCTIONS[name], [], [], (), ()
    for param, needs in zip(instruction.body.params, instruction.needs, strict=True):
        params.append(buffer := param.but(scope="global", layout=Layout()))
        if (scope := needs.scopes[0]) != "global":
            layout = Layout.swizzled(param.dtype) if needs.swizzled and scope == "shared" else Layout()
            buffer = param.but(name=f"{param.name}_tile", scope=scope, layout=layout)
            before += copy(params[-1], buffer)
            after += copy(buffer, params[-1]) * (param in instruction.body.outputs)
        tiles.append(ir.Tile(buffer, (ONE if needs.clipped else ZERO, ZERO, ZERO)[: len(param.shape)]))
    scratch = tuple(tile.buffer for tile in tiles if tile.buffer not in params)
    func = ir.Func("main", tuple(params), (*before, ir.Call(instruction, tuple(tiles)), *after), scratch)
    both.most_stores *= 12  # a tensor core's products count as stores, but the reference leaves them to mma
    both.build(func)(*(operands(param, at) for at, param in enumerate(params)))


def test_an_engine_that_trusts_its_guesses_is_caught(monkeypatch):
    scan = parsed("A: i32[4]", "for i in range(3): A[i + 1] = A[i + 1] + A[i]")
    assert agreed(scan, [np.ones(4, np.int32)], {})[0].tolist() == [1, 2, 3, 4]
    monkeypatch.setattr(machine, "find_conflict", lambda *_: None)
    with pytest.raises(AssertionError, match="should be"):
        agreed(scan, [np.ones(4, np.int32)], {})


def test_the_reference_refuses_threads():
    threads = parsed("A: i32[4]", 'for t in T.thread_binding(4, thread="threadIdx.x"): A[t] = 1', lowered=True)
    with pytest.raises(refcomp.Error, match="lowered to GPU threads"):
        reference.run(threads, [np.zeros(4, np.int32)], {})
