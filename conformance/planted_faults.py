"""Kinds of fault that a lowering pass might make. Each maps a node to its faulty form, or else to None."""

from refcomp.spec.access import update_of
from refcomp.spec.dtypes import F16, F32, I8, I32, INDEX
from refcomp.spec.expr import TRUE, ZERO, Const, Load, Op, Var, cast, const, op, substitute
from refcomp.spec.ir import (
    Alloc,
    Arrive,
    Assert,
    Await,
    Barrier,
    Block,
    Call,
    Commit,
    For,
    If,
    InitBarrier,
    Let,
    LoopKind,
    Store,
    Wait,
    While,
)
from refcomp.spec.node import rewrite

FAULTS = {}


def fault(name, kind, when, change):
    FAULTS[name] = lambda node: change(node) if isinstance(node, kind) and when(node) else None


def always(_):
    return True


def nothing(_):
    return ()


def misnamed(name, old, new, when=always):
    fault(name, Op, lambda x: x.name == old and when(x), lambda x: x.but(name=new))


def moving(x):
    return x.indices and not isinstance(x.indices[-1], Const)


def with_last(x, change):
    """An access whose last index is changed, and still in bounds."""
    return x.but(indices=(*x.indices[:-1], change(x.indices[-1]) % x.buffer.shape[-1]))


def square(x):
    return len(x.indices) > 1 and x.buffer.shape[-1] == x.buffer.shape[-2] and x.indices[-1] != x.indices[-2]


def interchanged(outer):
    (inner,) = outer.body
    return inner.but(body=(outer.but(body=inner.body),))


def fused(x):
    product, addend = x.args if getattr(x.args[0], "name", "") == "mul" else x.args[::-1]
    return op("fma", *product.args, addend)


def has(x, name):
    return any(isinstance(arg, Op) and arg.name == name for arg in x.args)


def serial(x):
    return x.kind is LoopKind.SERIAL


def serial_nest(x):
    return len(x.body) == 1 and isinstance(x.body[0], For) and serial(x) and serial(x.body[0])


def distributed(x):
    """The statements of a loop's body, each in a loop of its own."""
    other = Var(f"{x.var.name}_again")
    return x.but(body=x.body[:1]), x.but(var=other, body=substitute(x.body[1:], {x.var: other}))


def divergent(loop):
    return rewrite(loop, lambda node: If(loop.var < 1, (node,)) if isinstance(node, Barrier) else None)


def late(tile):
    return tile.but(indices=(*tile.indices[:-1], tile.indices[-1] + 1))


def _with_buffer(alloc, new):
    return rewrite(alloc, lambda node: node.but(buffer=new) if getattr(node, "buffer", None) == alloc.buffer else None)


def private(alloc):
    """Each thread gets a buffer of its own."""
    (threads, *others), new = alloc.body, alloc.buffer.but(scope="local")
    if not others and getattr(threads, "thread", "").startswith("threadIdx"):
        return threads.but(body=(_with_buffer(alloc.but(body=threads.body), new),))
    return None


def shortened(alloc):
    *outer, last = alloc.buffer.shape
    shape = (*outer, Const(last.value - 1) if isinstance(last, Const) else last)
    return _with_buffer(alloc, alloc.buffer.but(shape=shape))


fault("a loop stops one short", For, always, lambda x: x.but(extent=x.extent - 1))
fault("a loop runs one over", For, always, lambda x: x.but(extent=x.extent + 1))
fault("a loop skips its first iteration", For, always, lambda x: x.but(body=(If(x.var > 0, x.body),)))
fault("a loop runs backwards", For, serial, lambda x: x.but(body=substitute(x.body, {x.var: x.extent - 1 - x.var})))
fault("a loop's variable sticks at 0", For, always, lambda x: x.but(body=substitute(x.body, {x.var: ZERO})))
fault("an empty loop runs once", For, lambda x: x.extent == ZERO, lambda x: x.but(extent=Const(1)))
fault("two loops change places", For, serial_nest, interchanged)
fault("a loop is cut in two", For, lambda x: len(x.body) > 1, distributed)
fault("a serial loop runs as lanes", For, serial, lambda x: x.but(kind=LoopKind.VECTOR))
fault("statements change places", For | Alloc, lambda x: len(x.body) > 1, lambda x: x.but(body=x.body[::-1]))
fault("a while loop runs once", While, always, lambda x: If(x.condition, x.body))
fault("a store is lost", Store, always, nothing)
fault("an update happens twice", Store, update_of, lambda x: (x, x))
fault("an update forgets the sum so far", Store, update_of, lambda x: x.but(value=update_of(x).term))
fault("a store is off by one", Store, moving, lambda x: with_last(x, lambda at: at + 1))
fault("a load is off by one", Load, moving, lambda x: with_last(x, lambda at: at + 1))
fault("a load has twice the stride", Load, moving, lambda x: with_last(x, lambda at: at * 2))
fault("a load is transposed", Load, square, lambda x: x.but(indices=(*x.indices[:-2], *x.indices[:-3:-1])))
fault("a load gives 0", Load, always, lambda x: const(0, x.dtype))
fault("a named value is read late", Let, always, lambda x: substitute(x.body, {x.var: x.value}))
fault("a guard is lost", If, always, lambda x: x.body)
fault("a guard is inverted", If, always, lambda x: x.but(condition=op("not", x.condition)))
fault("an else is lost", If, lambda x: x.orelse, lambda x: x.but(orelse=()))
fault("an assertion is lost", Assert, always, nothing)
fault("a block loses its guard", Block, lambda x: x.guard != TRUE, lambda x: x.but(guard=TRUE))
fault("an init is lost", Block, lambda x: x.init, lambda x: x.but(init=()))
fault("an init runs every time", Block, lambda x: x.init, lambda x: x.but(init=(), body=x.init + x.body))
fault("a constant is off by one", Const, lambda x: x.dtype is I32, lambda x: x.but(value=x.value ^ 1))
fault("a sum loses its precision", Op, lambda x: x.dtype is F32, lambda x: cast(cast(x, F16), F32))
fault("a sum wraps at 8 bits", Op, lambda x: x.dtype is I32, lambda x: cast(cast(x, I8), I32))
fault("an index wraps at 32 bits", Op, lambda x: x.dtype is INDEX, lambda x: cast(cast(x, I32), INDEX))
fault("a product is not rounded", Op, lambda x: x.name == "add" and x.dtype.is_float and has(x, "mul"), fused)
fault("a difference is reversed", Op, lambda x: x.name == "sub", lambda x: x.but(args=x.args[::-1]))
fault("half of a test is lost", Op, lambda x: x.name == "and", lambda x: x.args[0])
misnamed("a strict bound is not strict", "lt", "le")
misnamed("a sum subtracts", "add", "sub", lambda x: x.dtype is not INDEX)
misnamed("a maximum is a minimum", "max", "min")
misnamed("a quotient rounds toward 0", "floordiv", "div")
misnamed("a remainder takes the dividend's sign", "floormod", "mod")
misnamed("both sides of a choice are loaded", "if_then_else", "select")
fault("a barrier is lost", Barrier, always, nothing)
fault("only one thread's turn has a barrier", For, lambda x: x.thread == "threadIdx.x", divergent)
fault("a wait is lost", Wait, always, nothing)
fault("a wait leaves one group more", Wait, always, lambda x: Wait(x.pending + 1))
fault("a commit is lost", Commit, always, nothing)
fault("a wait for a phase is lost", Await, always, nothing)
fault("a wait is for the other phase", Await, always, lambda x: x.but(parity=1 - x.parity))
fault("an arrival is lost", Arrive, always, lambda x: x.body)
fault("a phase ends an arrival early", InitBarrier, lambda x: x.count > 1, lambda x: x.but(count=x.count - 1))
fault("an instruction is lost", Call, always, nothing)
fault("a tile starts one element late", Call, always, lambda x: x.but(tiles=(late(x.tiles[0]), *x.tiles[1:])))
fault("shared memory is private", Alloc, lambda x: x.buffer.scope == "shared", private)
fault("scratch is one element short", Alloc, lambda x: x.buffer.shape, shortened)
