"""Equal expressions are one object."""

import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import refcomp
from refcomp import ops, te
from refcomp.spec.dtypes import BOOL, F32, I32
from refcomp.spec.expr import Buffer, Const, Var
from refcomp.spec.scalar import Local
from refcomp.spec.tensor import constant


def element(n):
    return Buffer("A", (Const(n),), F32)[Var("i") * n + 1] + float("nan")


def test_equal_expressions_are_one_object_and_others_are_not():
    assert element(3) is element(3) is pickle.loads(pickle.dumps(element(3)))
    others = [Const(0.0, F32), Const(-0.0, F32), Const(0), Const(0, I32), Const(False, BOOL), Const(0, BOOL)]
    others += [element(3), element(4), Var("i"), Var("i", bound=3), Var("i", bound=3, least=1), Local("i"), Local("i")]
    assert len(set(others)) == len(others)


def test_threads_that_race_to_make_an_expression_get_the_same_one():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            first, *rest = threads.map(lambda _: [element(n) for n in range(1000)], range(4))
    finally:
        sys.setswitchinterval(interval)
    assert rest == [first] * 3


def test_nothing_keeps_a_weight_alive_after_its_kernel():
    x, weight = te.placeholder((4, 37), name="x"), constant(np.arange(37 * 5, dtype=np.float32).reshape(37, 5))
    alive, before = weakref.ref(weight.constant), gc.get_threshold()
    refcomp.build(refcomp.Graph.of(x, ops.matmul(x, weight)), "cpu")
    del x, weight
    gc.collect()
    assert alive() is None
    assert gc.get_threshold() == before
