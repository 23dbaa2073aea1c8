"""What the records of several families are made of: operands, bodies, and pieces of inline PTX."""

from __future__ import annotations

from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Buffer, Const, Load, Var, cast
from refcomp.spec.ir import Body, For, Func, Store
from refcomp.spec.node import find

i, j, k = Var("i"), Var("j"), Var("k")


def operand(name: str, shape: tuple[int, ...], dtype: DType, scope: str = "global") -> Buffer:
    """A parameter of an instruction's body."""
    return Buffer(name, tuple(map(Const, shape)), dtype, scope)


def assign(target: Load, value: Load) -> Store:
    """`target = value`."""
    return Store(target.buffer, target.indices, value)


def multiply_add(total: Load, left: Load, right: Load) -> Store:
    """`total += left * right`, with the factors widened to the total's type."""
    return Store(total.buffer, total.indices, total + cast(left, total.dtype) * cast(right, total.dtype))


def over_all(name: str, store: Store) -> Func:
    """The func that runs a store in index notation: each of i, j and k loops over an axis that it indexes.

    Parameters are in the order of their names, so `C[i, j] += A[i, k] * B[k, j]` is a matmul of (A, B, C).
    """
    accesses: list[Store | Load] = [store, *find(store.value, Load)]
    extents = {var: n for x in accesses for var, n in zip(x.indices, x.buffer.shape, strict=True)}
    body: Body = (store,)
    for var in (k, j, i):
        body = (For(var, extents[var], body),) if var in extents else body
    return Func(name, tuple(sorted({x.buffer for x in accesses}, key=lambda x: x.name)), body)


def vector(first: int, count: int) -> str:
    """A run of an `asm` statement's operands, as a PTX vector: `{%4,%5}`."""
    return "{" + ",".join(f"%{first + place}" for place in range(count)) + "}"


def registers(constraint: str, array: str, places: range) -> str:
    """Elements of an array as an `asm` statement's operands: `"+f"($C[0]), "+f"($C[1])`."""
    return ", ".join(f'"{constraint}"({array}[{place}])' for place in places)
