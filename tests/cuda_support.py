"""Builds funcs for CUDA and runs them: on the GPU where there is one, and always in the interpreter."""

import textwrap
from unittest import mock

import numpy as np
import pytest

import refcomp
from refcomp.jit_cuda.target import why_absent
from refcomp.spec.ir import statements

needs_gpu = pytest.mark.skipif(why_absent() is not None, reason="needs a GPU")
needs_no_gpu = pytest.mark.skipif(not why_absent(), reason="a card takes the place of the target")


def on_gpu(*values):
    """Parameters that are worth their build time only where they can run on hardware."""
    return pytest.param(*values, marks=needs_gpu)


def func(params, body, lowered=False):
    head = "@T.prim_func" + "(lowered=True)" * lowered
    return refcomp.parse(f"{head}\ndef main({params}):\n{textwrap.indent(textwrap.dedent(body), '    ')}")


def whole_numbers(shape, dtype="float32", seed=0):
    """Small enough that sums of them are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def run(kernel, *inputs, **sizes):
    """What the lowered program returns in the interpreter. A GPU must return the same bits."""
    copies = [array.copy() for array in inputs]
    want = refcomp.build(kernel.program, "interp")(*copies, **sizes)
    if why_absent() is None:
        got = kernel(*inputs, **sizes)
        for ours, theirs in zip(*(each if isinstance(each, tuple) else (each,) for each in (got, want)), strict=True):
            assert ours.tobytes() == theirs.tobytes()
    return want


def count(program, kind):
    return sum(isinstance(stmt, kind) for stmt in statements(program))


def pretend_an_h100(monkeypatch):
    """Enough of CuPy to choose a target and to describe the card."""
    cupy = mock.MagicMock()
    cupy.cuda.Device().configure_mock(compute_capability="90", attributes={"MultiProcessorCount": 132})
    cupy.cuda.runtime.getDeviceProperties.return_value = {"name": b"H100", "multiProcessorCount": 132}
    for module in ("target", "backend"):
        monkeypatch.setattr(f"refcomp.jit_cuda.{module}.why_absent", lambda: None)
        monkeypatch.setattr(f"refcomp.jit_cuda.{module}.cupy", lambda: cupy)
