"""Runs a func on the reference interpreter and on the vectorized engine, which must give the same bits or trap."""

import pytest

import refcomp
from conformance.runner import differences
from refcomp.interp import Program, reference
from refcomp.interp.vectorized import loops, plan
from refcomp.spec.ir import For, statements_of

GUESSES = [(loops.LANES, plan.SMALL), (loops.LANES, 0), (20, 0), (1, plan.SMALL)]
"""The engine's aim for lanes and the size from which it shrinks scratch: its own, then some that change its guesses."""


def outcome(run, arrays):
    """The trap of a run on copies of some arrays, or else the copies."""
    try:
        run(copies := [array.copy() for array in arrays])
    except refcomp.Trap as trap:
        return trap
    return copies


def guessing(func, arrays, sizes, lanes, small):
    """The engine's outcome under one of `GUESSES`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loops, "LANES", lanes)
        patch.setattr(plan, "SMALL", small)
        return outcome(Program(func, sizes).run, arrays)


def assert_same(func, got, want):
    """A race may be named by another pair of iterations, and so may a warp's disagreement."""
    if not isinstance(want, refcomp.Trap):
        assert not isinstance(got, refcomp.Trap), f"{got}\n{func}"
        for param, *pair in zip(func.params, got, want, strict=True):
            assert not differences(*pair).any(), f"{param.name} is\n{pair[0]}\nand should be\n{pair[1]}\n{func}"
        return
    assert isinstance(got, refcomp.Trap), f"no trap, but there should be: {want}\n{func}"
    if got.kind == "race" != want.kind:  # lanes run ahead, so they may meet a later race before the first fault
        assert any(loop.concurrent for loop in statements_of(func, For))
    else:
        assert got.kind == want.kind, f"{got}\nshould be\n{want}\n{func}"
        assert want.kind in ("race", "warp") or str(got) == str(want), f"{got}\nshould be\n{want}\n{func}"


def agreed(func, arrays, sizes):
    """The reference's outcome, once the engine has had it too, whatever it guessed."""
    want = outcome(lambda copies: reference.run(func, copies, sizes), arrays)
    for guess in GUESSES:
        assert_same(func, guessing(func, arrays, sizes, *guess), want)
    return want
