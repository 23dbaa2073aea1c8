"""Reads TVMScript's declarations of buffers, views and annotations."""

from __future__ import annotations

import ast
import math
import operator
from contextlib import suppress
from functools import reduce
from itertools import zip_longest

from refcomp.spec import ir
from refcomp.spec.affine import simplify
from refcomp.spec.dtypes import F32, INDEX
from refcomp.spec.expr import ONE, ZERO, Buffer, Const, Expr, Layout, Var, const
from refcomp.spec.identifiers import identifier
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.text.expressions import Meaning, Named, Scope, Value, View, convert, type_of
from refcomp.spec.text.source import ParseError, api, arguments, fail, limited, syntax

ALLOCATIONS = {
    **dict.fromkeys(("alloc_buffer", "block_alloc_buffer", "decl_buffer"), "global"),
    **{"alloc_local": "local", "alloc_shared": "shared"},
}
"""The functions that allocate, each with its default scope."""
_VIEW_DEPTH = 16
_OPTIONS = "dtype data strides elem_offset scope"
_HINTS = "align offset_factor buffer_type axis_separators annotations aligns swizzle panel"


def plus(left: Expr, right: Expr) -> Expr:
    """A sum of indices, with constants folded."""
    if isinstance(left, Const) and isinstance(right, Const):
        return const(left.value + right.value)
    return right if left == ZERO else left if right == ZERO else left + right


def minus(left: Expr, right: Expr) -> Expr:
    """A difference of indices, with constants folded."""
    if isinstance(left, Const) and isinstance(right, Const):
        return const(left.value - right.value)
    return left if right == ZERO else left - right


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
    if not isinstance(node, ast.Dict) or None in node.keys:
        raise fail(node, "annotations are a dict")
    annotations = {}
    for key, item in zip(filter(None, node.keys), node.values, strict=True):
        name = scope.constant(key, str)
        with suppress(ParseError):
            annotations[name] = _plain_value(scope.anything(item))
    return tuple(sorted((name, value) for name, value in annotations.items() if value is not None))


def _triple(node: ast.expr, scope: Scope) -> tuple[int, int, int]:
    if not isinstance(node, ast.Tuple | ast.List) or len(node.elts) != 3:
        raise fail(node, "expected three integers")
    first, second, third = (scope.constant(item, int) for item in node.elts)
    return first, second, third


def read_buffer(name: str, given: dict[str, ast.expr], scope: Scope, memory: str = "global") -> Buffer:
    """A buffer of its own. TVM's strides and alignments are left out: they do not change what a program means."""
    if "data" in given:
        raise fail(given["data"], "a buffer can share only the memory of another, as in `data=A.data`")
    aligns = given.get("aligns", ast.List([]))
    if not isinstance(aligns, ast.Tuple | ast.List):
        raise fail(aligns, "expected a list of (axis, factor, offset)")
    swizzle = _triple(given["swizzle"], scope) if "swizzle" in given else None
    panel, memory = scope.option(given, "panel", 0), scope.option(given, "scope", memory)
    return Buffer(
        identifier(name),
        read_shape(given["shape"], scope),
        scope.dtype(given["dtype"]) if "dtype" in given else F32,
        {"shared.dyn": "shared", "": "global"}.get(memory, memory),
        Layout(tuple(_triple(item, scope) for item in aligns.elts), swizzle, panel),
    )


def check_compact(shape: tuple[Expr, ...], given: dict[str, ast.expr], scope: Scope, bound: bool = True) -> None:
    """A parameter or a view is always row-major. Where a call `bound` its strides and offset, they may be names."""

    def fits(found: Expr, wanted: Expr) -> bool:
        return (bound and isinstance(found, Var)) or simplify(found - wanted, {}) == ZERO

    offset = read_shape(given["elem_offset"], scope) if "elem_offset" in given else ()
    if not all(fits(part, ZERO) for part in offset):
        raise fail(given["elem_offset"], "this buffer must start at its first element; add the offset to its indices")
    strides = read_shape(given["strides"], scope) if "strides" in given else ()
    for axis, stride in enumerate(strides):
        if not fits(stride, reduce(operator.mul, shape[axis + 1 :] or [ONE])):
            raise fail(given["strides"], "this buffer must be row-major and compact; declare its padded shape")


def region_view(call: ast.expr, scope: Scope) -> View:
    """`T.match_buffer(A[i, j : j + 4], (4,))`: a window whose axes are the last of the buffer's."""
    given = buffer_arguments(call, "source")
    source, shape = given["source"], read_shape(given["shape"], scope)
    base, parts = scope.subscripts(source) if isinstance(source, ast.Subscript) else (scope.view(source), [])
    if base.depth >= _VIEW_DEPTH:
        raise fail(call, f"matched buffers nest more than {_VIEW_DEPTH} deep")
    if len(shape) > len(base.shape):
        raise fail(call, "a matched buffer cannot have more axes than its source")
    if "dtype" in given and scope.dtype(given["dtype"]) is not base.buffer.dtype:
        raise fail(given["dtype"], f"the source is {base.buffer.dtype}")
    # The source's axes that the window lacks have extent 1, and a source with no subscripts is taken whole.
    origin, wanted = [], (ONE,) * (len(base.shape) - len(shape)) + shape
    for part, whole, extent in zip_longest(parts, base.shape, wanted):
        part = part or ast.Slice()
        bounds = (part.lower, part.upper) if isinstance(part, ast.Slice) else (part, None)
        start, stop = (convert(scope.integer(bound), INDEX) if bound else None for bound in bounds)
        origin.append(ZERO if start is None else start)
        length = minus(whole if stop is None else stop, origin[-1]) if isinstance(part, ast.Slice) else ONE
        differs = isinstance(length, Const) and isinstance(extent, Const) and length != extent
        if differs or getattr(part, "step", None):
            raise fail(source, "the region does not have the matched buffer's shape")

    def place(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        padded = (ZERO,) * (len(origin) - len(indices)) + indices
        return base.place(tuple(limited(call, index) for index in map(plus, origin, padded)))

    return View(base.buffer, shape, place, base.depth + 1, read_extents(given["shape"], scope))


def reshaped_view(call: ast.Call, scope: Scope) -> View | None:
    """`A.view(24)` or `T.decl_buffer((24,), data=A.data)`, if `call` is one: the same elements in another shape."""
    given = buffer_arguments(call) if api(call) in ("Buffer", "decl_buffer") else {}
    if isinstance(call.func, ast.Attribute) and call.func.attr == "view" and not call.keywords:
        base = scope.view(call.func.value)
        shape = read_shape(ast.copy_location(ast.Tuple(call.args), call), scope)
    elif isinstance(data := given.get("data"), ast.Attribute):
        base, shape = scope.view(data.value), read_shape(given["shape"], scope)
        check_compact(shape, given, scope, bound=False)
        if (scope.dtype(given["dtype"]) if "dtype" in given else F32) is not base.buffer.dtype:
            raise fail(call, f"a view keeps its buffer's dtype, {base.buffer.dtype}; use T.reinterpret on elements")
    else:
        return None
    if base.depth or not base.shape:
        raise fail(call, "only a whole buffer with at least one axis can be reshaped")

    def place(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        # Flatten by the view's shape, and unflatten by the buffer's.
        flat = indices[0] if indices else ZERO
        for index, extent in zip(indices[1:], shape[1:], strict=True):
            flat = flat * extent + index
        digits: list[Expr] = []
        for extent in base.shape[:0:-1]:
            digits.append(flat % extent)
            flat //= extent
        return tuple(limited(call, index) for index in (flat, *digits[::-1]))

    return base if shape == base.shape else View(base.buffer, shape, place, 1)
