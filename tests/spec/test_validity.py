"""Each validity rule, with funcs that break it and nothing else."""

import re
from pathlib import Path

import pytest

from refcomp.spec import ir
from refcomp.spec.dtypes import BOOL, F16, F32, I8, I32
from refcomp.spec.expr import ONE, TRUE, ZERO, Buffer, Const, Layout, Load, Op, Var, cast
from refcomp.spec.instructions import INSTRUCTIONS
from refcomp.spec.limits import MAX_DEPTH, MAX_INDENT
from refcomp.spec.validity import RuleViolation, validate

FOUR = Const(4)
A, N = Buffer("A", (FOUR,), F32), Buffer("N", (FOUR,), I32)
SHARED = Buffer("S", (FOUR,), F32, "shared")
i, j, n = Var("i"), Var("j"), Var("n", bound=8)
WRITE = ir.Store(A, (ZERO,), Const(1.0, F32))
COPY = INSTRUCTIONS["cp_async_8xfloat16"]


def func(*body, scratch=(), lowered=False):
    return ir.Func("f", (A, N), body, scratch, lowered)


def storing(value):
    return func(ir.Store(A, (ZERO,), value))


def declaring(**changes):
    return func(scratch=(SHARED.but(**changes),))


def loop(var, *body, extent=FOUR):
    return ir.For(var, extent, body)


def bound(thread, *body, name=None):
    return ir.For(Var(name or thread.replace(".", "_")), FOUR, body, ir.LoopKind.BOUND, thread)


def block(*axes, body=()):
    return ir.Block("b", axes, body)


def calling(**changes):
    buffers = [
        param.but(**{"name": f"P{place}", "scope": needs.scopes[0]} | changes)
        for place, (param, needs) in enumerate(zip(COPY.body.params, COPY.needs, strict=True))
    ]
    return func(ir.Call(COPY, tuple(ir.Tile(b, (ZERO,) * len(b.shape)) for b in buffers)), scratch=tuple(buffers))


def repeated(count, step, start):
    for _ in range(count):
        start = step(start)
    return start


BREAKS = {
    "limit.1": [
        storing(repeated(100 * MAX_DEPTH, lambda x: -x, A[0])),
        storing(repeated(60, lambda x: x + x, A[0])),
        func(repeated(MAX_INDENT, lambda stmt: ir.If(TRUE, (stmt,)), WRITE)),
    ],
    "name.1": [func().but(name="a b"), declaring(name="T"), func(loop(Var("for")))],
    "name.2": [
        storing(A[i]),
        func(loop(i), ir.Store(A, (i,), A[0])),
        func(loop(i, extent=i)),
        func(ir.Let(Var("x", I32), N[0], (ir.Store(A, (Var("x"),), A[0]),))),
        func(block(ir.Axis(i, "spatial", FOUR, ZERO), ir.Axis(j, "spatial", FOUR, i))),
        func(block(ir.Axis(i, "spatial", FOUR, ZERO)).but(guard=i < 1)),
    ],
    "name.3": [func(loop(i, ir.Let(i, ONE, ()))), func(loop(Var("n"), extent=n)), func(loop(n))],
    "name.4": [func(loop(i), loop(i)), func(block(), block())],
    "name.5": [
        storing(SHARED[0]),
        storing(A.but(shape=(ONE,))[0]),
        func(ir.Alloc(SHARED, ()), *storing(SHARED[0]).body),
    ],
    "name.6": [declaring(name="A"), func(ir.Alloc(SHARED, ()), ir.Alloc(SHARED.but(dtype=F16), ()))],
    "type.1": [storing(Const(0.1, F32)), storing(Const(1, F32)), storing(cast(Const(128, I8), F32))],
    "type.2": [
        storing(Op("gamma", (A[0],), F32)),
        storing(Op("add", (A[0],), F32)),
        storing(Op("add", (N[0], A[0]), F32)),
        storing(Op("shl", (A[0], A[0]), F32)),
        storing(Op("lt", (A[0], A[0]), F32)),
        storing(Op("select", (A[0], A[0], A[0]), F32)),
        storing(Op("bitcast", (ZERO,), F32)),
        func(ir.If(Op("bitcast", (Const(1, I8),), BOOL), ())),
    ],
    "type.3": [storing(Load(A, (N[0],))), func(loop(Var("i", I32))), func(loop(i, extent=Const(4, I32)))],
    "type.4": [func(ir.If(ONE, ())), func(ir.While(ONE, ())), func(block().but(guard=ONE)), func(ir.Assert(ONE, ""))],
    "type.5": [storing(N[0]), func(ir.Let(i, A[0], ()))],
    "size.1": [
        declaring(shape=(n.but(least=9),)),
        declaring(shape=(n, n.but(bound=9))),
        declaring(shape=(n.but(dtype=I32),)),
    ],
    "size.2": [
        func(loop(i, extent=cast(N[0], i.dtype))),
        func(ir.Let(j, cast(N[0], i.dtype), (loop(i, extent=j + 1),))),
    ],
    "buffer.1": [storing(A[0, 0]), storing(A[()])],
    "buffer.2": [declaring(shape=shape) for shape in [(i,), (Const(-1),), (Const(2**40),) * 2, (ONE,) * 33]],
    "buffer.3": [declaring(scope="texture")],
    "buffer.4": [
        *(declaring(layout=Layout(aligns)) for aligns in [((1, 8, 0),), ((0, 0, 0),), ((0, 8, 1), (0, 4, 1))]),
        declaring(layout=Layout(swizzle=(3, 2, 4))),
        declaring(layout=Layout(panel=-1)),
        ir.Func("f", (A.but(layout=Layout(((0, 8, 0),))),), ()),
    ],
    "block.1": [func(block(ir.Axis(i, "sideways", FOUR, ZERO)))],
    "note.1": [func().but(annotations=(("b", 1), ("a", 1))), func(loop(i).but(annotations=(("a", None),)))],
    "thread.1": [func(bound("warp.x")), func(loop(i).but(thread="blockIdx.x"))],
    "thread.2": [func(bound("threadIdx.x", ir.Barrier()))],
    "thread.3": [
        func(launch, lowered=True)
        for launch in [
            bound("threadIdx.x", bound("blockIdx.x")),
            bound("threadIdx.x", bound("threadIdx.x", name="again")),
            bound("blockIdx.x", WRITE, bound("threadIdx.x")),
            bound("threadIdx.x", ir.Alloc(SHARED, ())),
            bound("blockIdx.x", loop(i, bound("threadIdx.x"))),
            bound("vthread.x"),
        ]
    ],
    "thread.4": [
        func(bound("threadIdx.x", ir.Barrier(48)), lowered=True),
        func(bound("threadIdx.x", ir.Arrive(ir.Tile(A, (ZERO,)))), lowered=True),
    ],
    "call.1": [func(ir.Call(COPY, ())), calling(dtype=I8), calling(shape=())],
    "call.2": [calling(scope="wmma.accumulator")],
    "call.3": [func(ir.Wait(-1)), func(ir.Commit("post")), func(ir.Fence("garden"), lowered=True)],
}


@pytest.mark.parametrize("rule", BREAKS)
def test_rule(rule):
    for broken in BREAKS[rule]:
        with pytest.raises(RuleViolation) as caught:
            validate(broken)
        assert caught.value.rule == rule
        assert len(str(caught.value).splitlines()) <= 2


def test_the_valid_neighbours_pass():
    launch = bound("blockIdx.x", ir.Alloc(SHARED, (bound("threadIdx.y", bound("threadIdx.x", ir.Barrier())),)))
    valid = [
        func(launch, WRITE, lowered=True),
        func(bound("threadIdx.x", bound("threadIdx.x", name="fetch"))),
        func(ir.Alloc(SHARED, ()), ir.Alloc(SHARED, ())),
        func(loop(i, ir.Let(j, i + n, (loop(Var("A"), extent=j),)))),
        func(repeated(MAX_INDENT - 1, lambda stmt: ir.If(TRUE, (stmt,)), WRITE)),
        calling(),
    ]
    assert [validate(each) for each in valid] == [None] * len(valid)


def test_the_manual_lists_the_rules():
    root = Path(__file__).parents[2]
    listed = re.findall(r"^\| `(\w+\.\d)` \|", (root / "docs/reference/semantics.md").read_text(), re.MULTILINE)
    assert (
        set(listed) == set(BREAKS) == set(re.findall(r'"(\w+\.\d)"', (root / "refcomp/spec/validity.py").read_text()))
    )
