"""Readers of control flow, assertions, and numbers that come from tensors. A body is a function of its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refcomp import ops
from refcomp.frontend.layers import need
from refcomp.frontend.torch.call import Call, Operand, Readers, typed
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.tensor import Tensor

reads = Readers()
Body = Callable[..., list[Tensor]]
Operands = Sequence[Operand]


@reads("higher_order.cond")
def cond(call: Call, condition: Operand, then: Body, otherwise: Body, operands: Operands) -> Sequence[Tensor]:
    if isinstance(condition, int):
        return (then if condition else otherwise)(*operands)
    return ops.cond(typed(condition, BOOL), lambda: then(*operands), lambda: otherwise(*operands))


@reads("higher_order.while_loop")
def while_loop(call: Call, condition: Body, body: Body, states: Operands, operands: Operands) -> Sequence[Tensor]:
    start = [x if isinstance(x, Tensor) else typed(x, INDEX) for x in states]
    return ops.while_loop(lambda *old: condition(*old, *operands)[0], lambda *old: body(*old, *operands), start)


@reads("higher_order.scan")
def scan(
    call: Call, body: Body, states: Sequence[Tensor], xs: Sequence[Tensor], operands: Operands
) -> Sequence[Tensor]:
    return ops.scan(lambda *given: body(*given, *operands), states, xs)


reads("higher_order.map_impl")(lambda call, body, xs, operands: scan(call, body, [], xs, operands))


@reads("_local_scalar_dense item")
def item(call: Call, x: Tensor) -> Tensor:
    return x


@reads("_assert_async _assert_async.msg _assert_scalar")
def assertion(call: Call, condition: Operand, message: str = "an assertion of the model failed") -> list[Tensor]:
    if isinstance(condition, int | float):
        need(condition, message)
    else:
        call.check(typed(condition, BOOL), message)
    return []


@reads("sym_constrain_range sym_constrain_range_for_size")
def constrain_range(call: Call, x: Operand, *, min: int | None, max: int | None) -> list[Tensor]:
    if isinstance(x, Tensor):  # a size has its range already
        call.check(ops.equal(ops.clip(x, min, max), x), f"a number is not within {min} to {max}")
    return []


@reads("_assert_tensor_metadata")
def assert_metadata(call: Call, *_: object) -> list[Tensor]:
    return []  # tracing has checked it
