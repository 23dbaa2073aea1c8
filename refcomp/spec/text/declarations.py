"""Reads TVMScript's declarations of buffers, views and annotations."""

from __future__ import annotations

import ast
import math
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest

from refcomp.spec import ir
from refcomp.spec.affine import simplify
from refcomp.spec.dtypes import BOOL, F32, INDEX, DType
from refcomp.spec.expr import ONE, SCOPES, ZERO, Buffer, Const, Expr, Layout, Var, variables
from refcomp.spec.identifiers import identifier
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.text.scope import Meaning, Scope
from refcomp.spec.text.source import ParseError, api, arguments, dotted, fail, limited, syntax
from refcomp.spec.text.values import Named, Narrow, Value, convert, held, minus, plus, times, type_of
from refcomp.spec.text.views import Pointer, View, compact, same, view_at

ALLOCATIONS = {
    **dict.fromkeys(("alloc_buffer", "block_alloc_buffer", "decl_buffer"), "global"),
    **{"alloc_local": "local", "alloc_shared": "shared"},
}
"""The functions that allocate, each with its default scope."""
BUFFER_TYPES = ("Buffer", "buffer")
_VIEW_DEPTH = 16
_OPTIONS = "dtype data strides elem_offset scope"
_HINTS = "align offset_factor buffer_type axis_separators annotations aligns swizzle panel"


def buffer_arguments(node: ast.expr, leading: str = "") -> dict[str, ast.expr]:
    """The arguments of `T.Buffer(...)`, of the older `T.Buffer[...]`, or of a function that takes the same."""
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        node = ast.copy_location(ast.Call(node.value, parts, []), node)
    return arguments(node, f"{leading} shape", _OPTIONS, _HINTS)


def quoted_extent(node: ast.AST, text: str) -> ast.expr:
    """The expression in a string such as "n + 1", placed where the string is."""
    try:
        body = syntax([text.strip()]).body if text.isprintable() else []
    except ParseError:
        body = []
    if len(body) != 1 or not isinstance(body[0], ast.Expr):
        raise fail(node, "a quoted extent must be an expression of sizes")
    for part in ast.walk(body[0].value):
        ast.copy_location(part, node)
    return body[0].value


def read_extents(node: ast.expr, scope: Scope) -> tuple[Value, ...]:
    """The extents in a tuple, or a single extent, with TVM's types."""
    found = scope.anything(node)
    extents = found if isinstance(found, tuple) else (found,)
    if len(extents) > MAX_RANK:
        raise fail(node, f"a buffer has at most {MAX_RANK} axes")
    read = [scope.value(quoted_extent(node, n)) if isinstance(n, str) else n for n in extents]
    if len(integers := [n for n in read if isinstance(n, Value) and type_of(n).is_int]) < len(read):
        raise fail(node, "a shape is a tuple of integers")
    return tuple(Named(n) if type(n) is int else n for n in integers)


def read_shape(node: ast.expr, scope: Scope) -> tuple[Expr, ...]:
    """The same as indices."""
    return tuple(convert(extent, INDEX) for extent in read_extents(node, scope))


def _plain_value(value: Meaning) -> ir.Annotation | None:
    if isinstance(value, tuple):
        parts = tuple([part for part in map(_plain_value, value) if part is not None])
        return parts if len(parts) == len(value) else None
    value = value.value if isinstance(value, Const) else value
    if isinstance(value, float) and math.isnan(value):
        return math.nan  # one object, so that annotations that hold it are equal
    return value if isinstance(value, int | float | str) else None


def read_annotations(node: ast.expr, scope: Scope) -> ir.Annotations:
    """Annotations. Those that hold one of TVM's own objects, such as a target, are dropped."""
    annotations = {}
    if isinstance(node, ast.Dict) and None not in node.keys:
        for key, item in zip(filter(None, node.keys), node.values, strict=True):
            name = scope.constant(key, str)
            with scope.without_effects(item), suppress(ParseError):
                annotations[name] = _plain_value(scope.anything(item))
    elif isinstance(found := scope.anything(node), dict):
        annotations = {name: _plain_value(value) for name, value in found.items()}
    else:
        raise fail(node, "annotations are a dict")
    return tuple(sorted((name, value) for name, value in annotations.items() if value is not None))


def _triple(node: ast.expr, scope: Scope) -> tuple[int, int, int]:
    if not isinstance(node, ast.Tuple | ast.List) or len(node.elts) != 3:
        raise fail(node, "expected three integers")
    first, second, third = (scope.constant(item, int) for item in node.elts)
    return first, second, third


def _array(given: dict[str, ast.expr], scope: Scope, dtype: DType = F32) -> View:
    """The type that some arguments declare, as a view of a nameless buffer."""
    dtype, lanes = scope.vector_type(given["dtype"]) if "dtype" in given else (dtype, 1)
    written = read_extents(given["shape"], scope)
    shape = tuple(convert(extent, INDEX) for extent in written) + (Const(lanes),) * (lanes > 1)
    return View(Buffer("", shape, dtype), shape, written=written, lanes=lanes)


def _memory(name: str) -> str:
    """A tag, as in "shared.dyn", only tells TVM's allocator which buffers to pool. A warp's memory is in registers."""
    untagged = name if name in SCOPES else name.partition(".")[0]
    return {"": "global", "warp": "local"}.get(untagged, untagged if untagged in SCOPES else name)


def read_buffer(name: str, given: dict[str, ast.expr], scope: Scope, memory: str = "global") -> View:
    """A buffer of its own. TVM's strides and alignments are left out: they do not change what a program means."""
    if "data" in given:
        raise fail(given["data"], "only T.decl_buffer can share the memory of another buffer")
    aligns = given.get("aligns", ast.List([]))
    if not isinstance(aligns, ast.Tuple | ast.List):
        raise fail(aligns, "expected a list of (axis, factor, offset)")
    swizzle = _triple(given["swizzle"], scope) if "swizzle" in given else None
    layout = Layout(tuple(_triple(item, scope) for item in aligns.elts), swizzle, scope.option(given, "panel", 0))
    array, memory = _array(given, scope), _memory(scope.option(given, "scope", memory))
    return replace(array, buffer=array.buffer.but(name=identifier(name), scope=memory, layout=layout))


def check_compact(view: View, given: dict[str, ast.expr], scope: Scope, bound: bool = True) -> None:
    """A parameter is always row-major. Where a call `bound` its strides and offset, they may be names."""

    def fits(found: Expr, wanted: Expr) -> bool:
        return (bound and isinstance(found, Var)) or same(found, wanted)

    offset = read_shape(given["elem_offset"], scope) if "elem_offset" in given else ()
    if not all(fits(part, ZERO) for part in offset):
        raise fail(given["elem_offset"], "this buffer must start at its first element; add the offset to its indices")
    strides = read_shape(given["strides"], scope) if "strides" in given else ()
    if not all(map(fits, strides, compact(view.shape[: view.rank]))):
        raise fail(given["strides"], "this buffer must be row-major and compact; declare its padded shape")


def bind_layout(view: View, given: dict[str, ast.expr], scope: Scope, free: set[Var]) -> None:
    """Give their values to the `free` variables that a match names as its strides or its offset."""
    strides = zip(getattr(given.get("strides"), "elts", ()), view.strides, strict=False)
    offset = [(given["elem_offset"], view.elem_offset)] if "elem_offset" in given else []
    for node, value in (*strides, *offset) if view.lanes == 1 else ():
        found = scope.scalars.get(dotted(node))
        if isinstance(found, Var | Narrow) and held(found) in free - variables(view.shape):
            scope.define(dotted(node), Narrow(value) if isinstance(found, Narrow) else value)


def region_view(call: ast.expr, scope: Scope, free: set[Var]) -> View:
    """`T.match_buffer(A[i, j : j + 4], (4,))`: a window whose axes are the last of the buffer's."""
    given = arguments(call, "source", f"shape {_OPTIONS}", _HINTS)
    if isinstance(source := given["source"], ast.Subscript):
        base, parts = scope.subscripts(source.value, source.slice)
    else:
        base, parts = scope.view(source), []
    if base.pun:
        raise fail(call, "a view in another dtype cannot be matched")
    if base.depth >= _VIEW_DEPTH:
        raise fail(call, f"matched buffers nest more than {_VIEW_DEPTH} deep")
    origin, lengths = [], []
    for part, whole in zip_longest(parts, base.shape, fillvalue=None):  # a source with no subscripts is taken whole
        assert whole is not None
        start, stop = (part.start, part.stop) if isinstance(part, slice) else (part, None)
        origin.append(ZERO if start is None else convert(start, INDEX))
        single = part is not None and not isinstance(part, slice)
        lengths.append(ONE if single else minus(whole if stop is None else convert(stop, INDEX), origin[-1]))
        if isinstance(part, slice) and part.step not in (None, 1):
            raise fail(source, "the region does not have the matched buffer's shape")
    view = replace(base, shape=tuple(simplify(length, {}) for length in lengths), written=None)
    view = _array(given, scope, base.buffer.dtype) if "shape" in given else view
    if len(view.shape) > len(base.shape):
        raise fail(call, "a matched buffer cannot have more axes than its source")
    if view.buffer.dtype is not base.buffer.dtype or view.lanes != base.lanes:
        raise fail(given.get("dtype", call), f"the source is {base.buffer.dtype}{f'x{base.lanes}' * (base.lanes > 1)}")
    lacking = len(base.shape) - len(view.shape)  # these axes have extent 1
    for length, extent in zip(lengths, (ONE,) * lacking + view.shape, strict=True):
        if isinstance(length, Const) and isinstance(extent, Const) and length != extent:
            raise fail(source, "the region does not have the matched buffer's shape")

    def place(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return base.place(tuple(limited(call, index) for index in map(plus, origin, (ZERO,) * lacking + indices)))

    view = View(base.buffer, view.shape, place, base.depth + 1, view.written, view.lanes, base.data)
    bind_layout(view := replace(view, steps=base.strides[lacking:]), given, scope, free)
    return view


def reshaped_view(call: ast.Call, scope: Scope) -> View | None:
    """`A.view(24)` or `T.decl_buffer((24,), data=A.data)`, if `call` is one: the same elements in another shape."""
    if isinstance(call.func, ast.Attribute) and call.func.attr == "view" and not call.keywords:
        base = scope.view(call.func.value)
        if base.strides != compact(base.shape) or base.lanes > 1 or base.pun:
            raise fail(call, "only a compact buffer of scalars can be reshaped")
        return view_at(base.start, read_shape(ast.copy_location(ast.Tuple(call.args), call), scope))
    given = buffer_arguments(call) if api(call) in (*BUFFER_TYPES, "decl_buffer") else {}
    if "data" not in given:
        return None
    pointer: Pointer = scope.pointer(given["data"])
    array = _array(given, scope)
    own, held_as = array.buffer.dtype, pointer.element.dtype
    if own is not held_as:
        if own.bits < held_as.bits or BOOL in (own, held_as):
            raise fail(call, f"a view's dtype cannot be narrower than its buffer's, {held_as}; use T.reinterpret")
        lanes = array.lanes * own.bits // held_as.bits
        array = replace(array, shape=array.shape[: array.rank] + (Const(lanes),) * (lanes > 1), lanes=lanes, pun=own)
    # TVM counts strides and offsets in the view's own elements, which may be vectors.
    strides, offset = (
        tuple(times(n, Const(array.lanes)) for n in read_shape(given[key], scope)) if key in given else ()
        for key in ("strides", "elem_offset")
    )
    if len(strides) not in (0, array.rank) or len(offset) > 1:
        raise fail(call, "a view has one offset, and a stride for each axis")
    view = view_at(pointer, array.shape, (*strides, ONE)[: len(array.shape)] if strides else None, *offset)
    return replace(view, written=array.written, lanes=array.lanes, pun=array.pun)
