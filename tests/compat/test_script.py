"""The decorators read Python source as `parse` reads text."""

import inspect
import math
import types
from operator import attrgetter
from typing import TypeVar

import numpy as np
import pytest

import refcomp
from refcomp import InvalidProgram, parse, te
from refcomp.script import ir as I
from refcomp.script import tir as T
from refcomp.script import tirx as Other

CONFIG = types.SimpleNamespace(rows=np.int64(3))
i = "a global that a loop variable hides"


def test_constants_come_from_closures_frames_and_globals():
    def make(shape, dtype, scale, negate):
        @T.prim_func(private=True)
        def main(A: T.Buffer(shape, dtype), B: T.Buffer[(T.int64(4) * 2,), T.float32]):
            for i in range(CONFIG.rows * 2):
                if negate:
                    A[i, 0] = -A[i, 0]
                A[i, 0] = T.max(A[i, 0] * scale, -math.inf)

        return main

    assert make([6, 1], np.dtype("float16"), 0.5, False) == parse("""
        @T.prim_func
        def main(A: T.Buffer((6, 1), "float16"), B: T.Buffer((T.int64(4) * 2,))):
            for i in range(6):
                A[i, 0] = T.max(T.Cast("float32", A[i, 0]) * T.float32(0.5), T.float32("-inf"))
    """)


def test_sizes_from_outside():
    m, n, k = TypeVar("m"), te.var("n", bound=16), T.int64(bound=8)

    @Other.prim_func
    def main(A: Other.Buffer((m, n + 1, k))):
        A[0, 0, 0] = Other.float32(1)

    assert [(size.name, size.bound) for size in main.sizes] == [("k", 8), ("m", 2**31 - 1), ("n", 16)]


def test_modules():
    size = 4

    @I.ir_module
    class Module:
        @T.prim_func
        def main(A: T.Buffer((size,))):
            A[0] = 1

        @T.prim_func
        def other(a: T.handle):
            A = T.match_buffer(a, (size + 1,))
            A[0] = 2

    assert [str(Module[name].params[0].shape[0]) for name in ("main", "other")] == ["4", "5"]


def test_the_body_is_not_run_and_errors_name_the_file():
    ran = []
    line = inspect.currentframe().f_lineno + 5
    with pytest.raises(InvalidProgram, match=f"test_script.py, line {line}, column 13: `ran.append` is not"):

        @T.prim_func
        def main():
            ran.append(1)

    assert not ran


def test_a_function_without_source():
    with pytest.raises(InvalidProgram, match=r"use refcomp\.parse"):
        exec("@T.prim_func\ndef main(): pass", {"T": T})


@pytest.mark.parametrize(
    ("module", "name"),
    [("te", "compute"), ("script", "tir"), ("debug", "watch"), ("onnx", "InferenceSession"), ("tvm.relax.op", "add")],
)
def test_a_documented_path_imports_in_every_spelling(module, name):
    names = {}
    exec(f"import refcomp.{module} as whole; from refcomp.{module} import {name} as part", names)
    assert getattr(names["whole"], name) is names["part"] is attrgetter(f"{module}.{name}")(refcomp)
