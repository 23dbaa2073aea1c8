"""Calls between the members of a module, and how Relax's tuples and shapes pass through a graph's flat signature."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby

from refcomp import ops
from refcomp.compat.tvm.arrays import NDArray
from refcomp.compat.tvm.expressions import for_tvm, recording, scalar_tensor
from refcomp.compat.tvm.names import SEE_GUIDE
from refcomp.ops import te
from refcomp.spec.affine import linear
from refcomp.spec.dtypes import BOOL
from refcomp.spec.expr import FALSE, Buffer, Expr, Var
from refcomp.spec.graph import ALIASES, Graph, call, leaves, mapped, resized, trace
from refcomp.spec.identifiers import fresh, identifier
from refcomp.spec.ir import Assert, Func
from refcomp.spec.scalar import Dim, Scalar, as_dim, as_expr, as_shape, surely
from refcomp.spec.tensor import Tensor
from refcomp.support.errors import InvalidProgram

Value = Tensor | Dim | tuple["Value", ...]
Tensors = Tensor | Sequence[Tensor]

SIZE = ".size"
"""Ends the name of an input or output that only brings a size, as the first extent of an array with no elements."""
HIDDEN = " (hidden)"
"""Ends the name of an output that the caller does not get, such as an input that is updated in place."""
_MEMBER, _PLACES = "member", "places"
"""A callee's annotations: its name in the module, and which of that func's parameters each of its own is."""


def _places(value: object, name: str = "output") -> dict[str, object]:
    if not isinstance(value, Sequence) or isinstance(value, str) or not value:
        return {name: value}
    return {key: x for at, part in enumerate(value) for key, x in _places(part, f"{name}.{at}").items()}


def flattened(value: object) -> dict[str, object]:
    """The items of nested tuples as tensors, named by their places: `output.1.0` is `value[1][0]`."""
    return dict(
        (name + SIZE, ops.full((as_dim(x), 0), False, BOOL)) if isinstance(x, Scalar | int) else (name, x)
        for name, x in _places(value).items()
    )


def nested(names: Sequence[str], values: Sequence[Tensor | NDArray]) -> object:
    """The inverse of `flattened`. Under any other names, one value is itself and several are a tuple."""
    shown: list[tuple[str, object]] = [
        (name.removesuffix(SIZE), x.shape[0]) if name.endswith(SIZE) and x.shape[1:] == (0,) else (name, x)
        for name, x in zip(names, values, strict=True)
        if not name.endswith(HIDDEN)
    ]

    def part(items: list[tuple[str, object]], depth: int) -> object:
        if items[0][0].count(".") < depth:
            return items[0][1]
        groups = groupby(items, lambda item: item[0].split(".")[depth : depth + 1])
        return tuple(part(list(group), depth + 1) for _, group in groups)

    if shown and all(re.fullmatch(r"output(\.\d+)+", name) for name, _ in shown):
        value = part(shown, 1)
        if list(_places(value)) == [name for name, _ in shown]:
            return value
    return shown[0][1] if len(shown) == 1 else tuple(x for _, x in shown)


def operands(*values: object) -> list[Tensor | Scalar | float]:
    """The tensors, sizes and numbers in nested tuples and lists."""
    found: list[Tensor | Scalar | float] = []
    for x in values:
        if not isinstance(x, Tensor | Scalar | int | float | tuple | list):
            raise InvalidProgram(f"expected tensors, sizes, numbers and tuples of those, not {x!r:.60}")
        found += operands(*x) if isinstance(x, tuple | list) else [x]
    return found


def size_carrier(size: Scalar | float, name: str) -> Tensor:
    return Tensor((as_dim(size), 0), BOOL, name)


def solved(pairs: Iterable[tuple[Expr, Expr]], known: Collection[Var] = ()) -> dict[Var, Expr]:
    """The sizes at which each pair's formula is its extent. A plain `n` decides before `2 * n + 1` does."""
    found: dict[Var, Expr] = {}
    for formula, extent in sorted(pairs, key=lambda pair: not isinstance(pair[0], Var)):
        form = linear(formula, {})
        match list(form.terms.items()):
            case [(Var() as size, factor)] if size not in known:
                found.setdefault(size, as_expr(as_dim((Scalar(extent) - form.offset) // factor)))
    return found


def assume(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x` under other formulas for its extents. A call traps if their values differ."""
    own = as_shape(x.buffer.shape)
    if len(own) != len(shape) or any(surely(a != b) for a, b in zip(own, shape, strict=True)):
        raise InvalidProgram(f"{x} cannot have the shape {tuple(shape)}")
    if list(map(str, own)) == list(map(str, shape)):
        return x
    same = ops.equal(ops.extents(own), ops.extents(shape))

    # The padding keeps every read in bounds, so that the trap is the one that says why.
    def element(*at: Scalar) -> Scalar:
        return te.if_then_else(te.all(*(i < n for i, n in zip(at, own, strict=True))), x[at], te.const(0, x.dtype))

    return ops.checked(te.compute(shape, element, "match_cast"), same, f"{x} does not have the shape {tuple(shape)}")


def _passed(value: object, param: Buffer) -> Tensor:
    """An argument for a parameter whose sizes are the caller's."""
    if isinstance(value, Tensor):
        return assume(value, as_shape(param.shape))
    return ops.full((value, 0), False, BOOL) if param.shape else scalar_tensor(value, param.dtype)


def _extents(params: Sequence[Buffer], values: Sequence[object]) -> list[tuple[Expr, Expr]]:
    """Each extent of a parameter, with its argument's."""
    shapes = [x.buffer.shape if isinstance(x, Tensor) else (as_expr(x),) for x in values]
    return [pair for p, shape in zip(params, shapes, strict=True) for pair in zip(p.shape, shape, strict=False)]


def _arguments(name: str, count: int, *given: object) -> list[Tensor | Scalar | float]:
    if len(values := operands(*given)) != count:
        raise InvalidProgram(f"{name} has {count} parameters, but the call has {len(values)}")
    return values


def _inlined(callee: Graph, *args: object) -> object:
    """The results of a Relax function. Its calls become the caller's, so they fuse with those around them."""
    values = _arguments(callee.name, len(callee.inputs), *args)
    sizes = solved(_extents(callee.inputs, values))
    inputs = list(map(_passed, values, resized(callee.inputs, sizes)))
    if [x.dtype for x in inputs] != [x.dtype for x in callee.inputs]:
        raise InvalidProgram(f"{callee.name} takes {list(map(Tensor.like, callee.inputs))}, but is given {inputs}")
    return nested(callee.output_names, trace(callee, sizes=sizes, inputs=inputs)[1])


call_function = recording("", for_tvm(_inlined))


def _call_func(
    func: Func, name: str, places: Sequence[int], args: Sequence[object], wanted: Sequence[Tensor]
) -> Tensors:
    """A graph's callee has its arguments first and then its results, so the func's parameters move to `places`.

    One that is in both is updated in place: as an argument it is only the value that the result starts with.
    """
    if len(func.params) != len(set(places)):
        raise InvalidProgram(f"{name} has {len(func.params)} parameters, but the call has {len(set(places))}")
    params, aliases = [func.params[at] for at in places], list[str]()
    scalars = {p.name: x for p, x in zip(params, args, strict=False) if isinstance(x, Scalar | int)}
    sizes = {size: as_expr(as_dim(scalars[size.name])) for size in func.sizes if size.name in scalars}
    sizes |= solved(_extents(params, [*args, *wanted]))
    for at, param in enumerate(params[: len(args)]):
        if param in params[len(args) :]:
            params[at] = param.but(name=fresh(f"{param.name}_before", {p.name for p in (*params, *func.scratch)}))
            aliases += [param.name, params[at].name]
    notes = {_MEMBER: name, _PLACES: tuple(places), ALIASES: tuple(aliases) or func.annotation(ALIASES)}
    func = resized(func.but(params=tuple(params)).with_annotations(notes), sizes)
    results = call(func, list(map(_passed, args, func.params)))
    if [(y.dtype, y.ndim) for y in results] == [(y.dtype, y.ndim) for y in wanted]:
        pairs = [pair for y, z in zip(results, wanted, strict=True) for pair in zip(y.shape, z.shape, strict=True)]
        if not any(surely(a != b) for a, b in pairs):
            return tuple(assume(y, as_shape(z.buffer.shape)) for y, z in zip(results, wanted, strict=True))
    raise InvalidProgram(f"{name} gives {list(results)}, but the call says {list(wanted)}")


def call_tir_inplace(
    gvar: Func | str,
    args: object,
    inplace_indices: int | Sequence[int],
    out_sinfo: Tensors | None = None,
    tir_vars: Sequence[Dim] | None = None,
    out_ty: Tensors | None = None,
) -> Tensors:
    """The results of a func. Each is the argument at its index, as the func leaves it, or with -1 a new tensor."""
    given, wanted = operands(args), leaves([out_sinfo, out_ty], Tensor)
    indices, last = leaves([inplace_indices], int), operands(tir_vars or ())
    kept = [at for at in indices if at != -1]
    if len(indices) != len(wanted) or len(set(kept)) < len(kept) or not set(kept) <= set(range(len(given))):
        raise InvalidProgram(f"each result needs a type with a shape, and an argument of its own or -1: {indices}")
    new = iter(range(len(given), end := len(given) + indices.count(-1)))
    places = [*range(len(given)), *range(end, end + len(last)), *(next(new) if at == -1 else at for at in indices)]
    func = _declared(gvar, [*given, *wanted]) if isinstance(gvar, str) and not kept and not last else gvar
    if not isinstance(func, Func):
        raise InvalidProgram(f"only a func of the module can be called, not {gvar!r:.60}; {SEE_GUIDE}")
    results = tuple(
        leaves(_call_func(func, gvar if isinstance(gvar, str) else func.name, places, given + last, wanted), Tensor)
    )
    return results if len(results) > 1 else results[0]


def call_tir(
    gvar: Func | str,
    args: object,
    out_sinfo: Tensors | None = None,
    tir_vars: Sequence[Dim] | None = None,
    out_ty: Tensors | None = None,
) -> Tensors:
    """The results of a func, whose size parameters take the extents of the arguments and of the stated results."""
    count = len(leaves([out_sinfo, out_ty], Tensor))
    return call_tir_inplace(gvar, args, [-1] * max(count, 1), out_sinfo, tir_vars, out_ty)


def _declared(name: str, values: Sequence[object]) -> Func:
    """A callee that is known only by its name, until `linked` finds it in the module."""
    tensors = [scalar_tensor(x, "float64" if isinstance(x, float) else "int64") for x in values]
    params = tuple(Buffer(f"p{at}", x.buffer.shape, x.dtype) for at, x in enumerate(tensors))
    return Func(identifier(name), params, (Assert(FALSE, _unlinked(name)),)).with_annotations({"extern": True})


def _unlinked(name: str) -> str:
    return f"the module has no func {name!r}, and there are no packed functions; {SEE_GUIDE}"


def linked(graph: Graph, module: Mapping[str, object]) -> Graph:
    """A graph whose callees are the module's funcs of their names."""

    def call_latest(callee: object, args: Sequence[object]) -> Tensors:
        results = call(callee, mapped(args, Graph, lambda region: linked(region, module)))
        if not isinstance(callee, Func) or not (name := callee.annotation(_MEMBER)):
            return results
        if isinstance(func := module.get(name), Func):
            return _call_func(
                func.but(name=identifier(name)),
                name,
                callee.annotation(_PLACES, range(len(callee.params))),
                args,
                results,
            )
        if callee.annotation("extern"):
            raise InvalidProgram(_unlinked(name))
        return results

    calls = not graph.model and any(func.annotation(_MEMBER) for func in graph.funcs)
    return graph.like(*trace(graph, call_latest)) if calls else graph


def written_through(graph: Graph) -> Graph:
    """A graph that leaves in the caller's array what its calls in place made of an input, as TVM's does."""
    inputs = dict(zip(graph.inputs, graph.input_names, strict=True))
    for node in graph.nodes:
        for result, argument in node.aliases.items() if isinstance(node.callee, Func) else ():
            if node.inputs[argument] in inputs:
                inputs[node.results[result]] = inputs.pop(node.inputs[argument])
    outputs, aliases = dict(zip(graph.output_names, graph.outputs, strict=True)), []
    for y, name in ((y, name) for y, name in inputs.items() if y not in graph.inputs):
        label = next((label for label, output in outputs.items() if output == y), name + HIDDEN)
        outputs[label] = y
        aliases.append((label, name))
    return graph.but(outputs=tuple(outputs.values()), output_names=tuple(outputs), aliases=tuple(aliases))
