"""Reads GPU intrinsics: the wmma calls that TVM's `tensorize` leaves, and synchronisation."""

from __future__ import annotations

import ast
import re

from refcomp.spec import ir
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import ZERO, Buffer, Const
from refcomp.spec.instructions import lookup
from refcomp.spec.instructions.wmma import SIDE, SPELLING
from refcomp.spec.text.expressions import Scope, convert
from refcomp.spec.text.source import api, arguments, fail
from refcomp.spec.text.spelling import SYNCHRONISATION

# Arguments are matched as text, since TVM spells out the same address arithmetic each time. V is a matched buffer.
_STRIDE = r"(?:(?P=V)\.strides\[0\]|[A-Za-z_]\w*)"
_INDEX = rf"(?P=V)\.elem_offset // {_STRIDE} // 16 \* \({_STRIDE} // 16\) \+ (?P=V)\.elem_offset % {_STRIDE} // 16"
_FRAGMENT = rf"(?P<V>\w+)\.data, (?:16, 16, 16, )?{_INDEX}"
_MEMORY = rf"T\.tvm_access_ptr\(.*, (?P<V>\w+)\.data, (?P=V)\.elem_offset, [^,]*, \d\), {_STRIDE}"
_A, _B, _C, _D = (_FRAGMENT.replace("V", name) for name in "ABCD")
FORMS = {
    "tvm_fill_fragment": rf"{_C}, (?:T\.\w+\()?0(?:\.0)?\)?",
    "tvm_load_matrix_sync": rf"{_C}, {_MEMORY.replace('V', 'A')}, '(?P<order>row|col)_major'",
    "tvm_store_matrix_sync": rf"{_A}, {_MEMORY.replace('V', 'C')}, 'row_major'",
    "tvm_mma_sync": rf"{_D}, {_A}, {_B}, {_C}",
}


def read_call(call: ast.Call, scope: Scope, orders: dict[Buffer, str]) -> ir.Call:
    """One of FORMS. `orders` remembers whether each fragment was loaded by "row" or by "col"."""
    # `T.int64(16)` and `16` are the same here. The limit on length bounds the time that backtracking can take.
    text = re.sub(r"T\.int(?:32|64)\((\d+)\)", r"\1", ", ".join(map(ast.unparse, call.args)))
    found = re.fullmatch(FORMS[api(call)], text) if len(text) < 2000 else None
    names = found.groupdict() if found else {}
    views = [scope.buffers.get(names[operand]) for operand in "ABC" if operand in names]
    tiles = tuple(ir.Tile(x.buffer, x.place((ZERO, ZERO))) for x in views if x and x.shape == (Const(SIDE),) * 2)
    if not found or len(tiles) < len(views) or names.get("D", names["C"]) != names["C"]:
        raise fail(call, "refcomp reads this only as TVM's 16x16x16 wmma intrinsics write it")
    first, last = tiles[0].buffer, tiles[-1].buffer
    types = [SPELLING.get(tile.buffer.dtype, "") for tile in tiles]
    if "order" in names:  # a load
        if orders.setdefault(last, names["order"]) != names["order"]:
            raise fail(call, f"{last.name} is loaded both by rows and by columns")
        name = f"load_16x16x16_{types[0]}_{last.scope[-1]}{'_trans' * (names['order'] == 'col')}_{first.scope}"
    elif "B" in names:  # a product, which TVM does not tell how B was loaded
        name = f"sync_16x16x16_{''.join(types)}{'_trans' * (orders.get(tiles[1].buffer) == 'col')}"
    else:
        name = f"store_16x16x16_{types[0]}_{last.scope}" if "A" in names else f"fill_16x16x16_{types[0]}"
    return ir.Call(lookup(f"wmma_{name}"), tiles)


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
