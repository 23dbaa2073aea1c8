"""Reads the wmma calls that TVM's `tensorize` leaves, and synchronisation."""

from __future__ import annotations

import ast

from refcomp.spec import ir
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import Buffer, Const, Expr
from refcomp.spec.instructions import lookup
from refcomp.spec.instructions.wmma import SIDE, SPELLING
from refcomp.spec.text.scope import Scope
from refcomp.spec.text.source import ParseError, api, arguments, fail
from refcomp.spec.text.spelling import SYNCHRONISATION
from refcomp.spec.text.values import convert, held
from refcomp.spec.text.views import same, unflatten

WMMA = {
    "tvm_fill_fragment": "fragment m n k index value",
    "tvm_load_matrix_sync": "fragment m n k index buffer_ptr stride layout",
    "tvm_store_matrix_sync": "fragment m n k index buffer_ptr stride layout",
    "tvm_mma_sync": "fragment_d index_d fragment_a index_a fragment_b index_b fragment_c index_c",
}


def _refusal(node: ast.expr, reason: str) -> ParseError:
    return fail(node, f"refcomp reads this only as TVM's 16x16x16 wmma intrinsics write it: {reason}")


def _fragment(data: ast.expr, number: ast.expr, scope: Scope) -> ir.Tile:
    """TVM numbers the 16x16 tiles of a fragment buffer row by row."""
    buffer, index = scope.pointer(data).element.buffer, convert(scope.integer(number), INDEX)
    if not buffer.scope.startswith("wmma.") or len(buffer.shape) < 2:
        raise _refusal(data, f"{buffer.name} must be a matrix in a wmma scope")
    *lead, rows, columns = buffer.shape
    across = columns // SIDE
    for view in reversed(scope.buffers.values()):  # a matched tile has plainer indices than its number would give
        if view.buffer == buffer and view.shape == (Const(SIDE),) * 2:
            offset = view.elem_offset
            if same(index, offset // columns // SIDE * across + offset % columns // SIDE):
                return ir.Tile(buffer, view.start.element.indices)
    *outer, row, column = unflatten(index, (*lead, rows // SIDE, across))
    return ir.Tile(buffer, (*outer, row * SIDE, column * SIDE))


def _memory(address: ast.expr, stride: ast.expr, scope: Scope) -> ir.Tile:
    first, step = scope.pointer(address).element, convert(scope.integer(stride), INDEX)
    if len(first.indices) < 2 or not same(step, first.buffer.shape[-1]):
        raise _refusal(stride, f"the stride must be the length of a row of {first.buffer.name}")
    return ir.Tile(first.buffer, first.indices)


def _spelled(*tiles: ir.Tile) -> str:
    return "".join(SPELLING.get(tile.buffer.dtype, str(tile.buffer.dtype)) for tile in tiles)


def read_wmma(call: ast.Call, scope: Scope, orders: dict[Buffer, str]) -> ir.Call:
    """One of WMMA. `orders` remembers whether each fragment was loaded by rows or by columns."""
    given = arguments(call, WMMA[api(call)], ignored="dtype")
    if api(call) == "tvm_mma_sync":  # TVM does not tell it how B was loaded
        a, b, c, d = (_fragment(given[f"fragment_{x}"], given[f"index_{x}"], scope) for x in "abcd")
        if c != d:
            raise _refusal(call, "the product must be added in place")
        transposed = "_trans" * (orders.get(b.buffer) == "col_major")
        return ir.Call(lookup(f"wmma_sync_16x16x16_{_spelled(a, b, c)}{transposed}"), (a, b, c))
    if any(scope.constant(given[side], int) != SIDE for side in "mnk"):
        raise _refusal(call, "this has another shape")
    fragment = _fragment(given["fragment"], given["index"], scope)
    if "value" in given:
        value: Expr = held(scope.value(given["value"]))
        if value != 0:
            raise _refusal(given["value"], "a fragment is filled with 0")
        return ir.Call(lookup(f"wmma_fill_16x16x16_{_spelled(fragment)}"), (fragment,))
    memory, order = _memory(given["buffer_ptr"], given["stride"], scope), scope.constant(given["layout"], str)
    role, loads = fragment.buffer.scope.removeprefix("wmma.matrix_"), api(call) == "tvm_load_matrix_sync"
    if order != "row_major" and (order, role) != ("col_major", "b"):
        raise _refusal(given["layout"], "only matrix_b may be col_major")
    if not loads:
        return ir.Call(lookup(f"wmma_store_16x16x16_{_spelled(fragment)}_{memory.buffer.scope}"), (fragment, memory))
    if orders.setdefault(fragment.buffer, order) != order:
        raise fail(call, f"{fragment.buffer.name} is loaded both by rows and by columns")
    name = f"wmma_load_16x16x16_{_spelled(memory)}_{role}{'_trans' * (order == 'col_major')}_{memory.buffer.scope}"
    return ir.Call(lookup(name), (memory, fragment))


def read_synchronisation(call: ast.Call, scope: Scope) -> ir.Stmt:
    """A barrier, a fence, or a statement that completes asynchronous instructions."""
    kind, required, optional = SYNCHRONISATION[api(call)]

    def field(name: str, node: ast.expr) -> object:
        if name == "barrier":
            found = scope.element(node)
            return ir.Tile(found.buffer, found.indices)
        if name == "parity":
            return convert(scope.value(node), INDEX)
        return scope.constant(node, str) if name in ("queue", "kind") else scope.constant(node, int)

    given = arguments(call, required, optional) if required or optional else {}
    return kind(**{name: field(name, node) for name, node in given.items()})
