"""Size parameters: their values for a call's shapes, the ranges that share code, and the choice of both for a model."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from math import lcm
from numbers import Integral

from refcomp.spec.addresses import extent_at, shape_at
from refcomp.spec.affine import Linear, linear, quotient_or_remainder, simplify
from refcomp.spec.backend import Sizes
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import DEFAULT_BOUND, Buffer, Const, Expr, Op, Var, substitute, variables
from refcomp.spec.graph import Graph, trace
from refcomp.spec.identifiers import fresh, identifier
from refcomp.spec.node import find
from refcomp.spec.scalar import decide
from refcomp.support.errors import Error, InvalidProgram


def solve_sizes(
    buffers: Sequence[Buffer], shapes: Sequence[Sequence[int]], sizes: Sequence[Var], given: Sizes | None = None
) -> dict[str, int]:
    """The values of `sizes` at which `buffers` have these shapes. `given` holds those that the caller named."""
    values = dict(given or {})
    for name, value in values.items():
        if not isinstance(value, Integral) or abs(int(value)) >> 63:
            raise Error(f"the size {name} must be a 64-bit integer, not {value!r:.40}")
        values[name] = int(value)

    def mismatch(buffer: Buffer, shape: Sequence[int]) -> Error:
        wanted = ", ".join(map(str, buffer.shape)) + "," * (len(buffer.shape) == 1)
        known = sorted(var.name for var in variables(buffer.shape) if var.name in values)
        where = " with " * bool(known) + ", ".join(f"{name} = {values[name]}" for name in known)
        return Error(f"{buffer.name} must have shape ({wanted}){where}, but it has {tuple(shape)}")

    extents = []
    for buffer, shape in zip(buffers, shapes, strict=True):
        if len(shape) != len(buffer.shape):
            raise mismatch(buffer, shape)
        extents += [(extent, length, buffer, shape) for extent, length in zip(buffer.shape, shape, strict=True)]
    for _ in sizes:  # each round solves at least one, if any can be
        for extent, length, buffer, shape in extents:
            form = linear(extent, {var: (values[var.name],) * 2 for var in variables(extent) if var.name in values})
            match list(form.terms.items()):
                case [(Var(name), factor)]:
                    if (length - form.offset) % factor:
                        raise mismatch(buffer, shape)
                    values[name] = (length - form.offset) // factor
    for var in sizes:
        if var.name not in values:
            raise Error(f"the arguments' shapes do not decide the size {var.name}; pass {var.name}=...")
        if var.bound is not None and not var.least <= values[var.name] <= var.bound:
            raise Error(f"the size {var.name} is {values[var.name]}, outside its range of {var.least} to {var.bound}")
    for extent, length, buffer, shape in extents:
        if extent_at(extent, values) != length:
            raise mismatch(buffer, shape)
    return values


def size_range(size: int) -> tuple[int, int]:
    """The sizes that share compiled code with this one: 0, 1, then up to 32, 128, 512 and so on."""
    low, high = (size, size) if size < 2 else (2, 32)
    while size > high:
        low, high = high + 1, high * 4
    return low, high


def narrowed(var: Var, sizes: Mapping[str, int]) -> Var:
    """A size parameter for the range that shares compiled code with its value."""
    low, high = size_range(sizes[var.name])
    return var.but(least=max(low, var.least), bound=min(high, var.bound or 0))


def around(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """The graph with each of its size parameters `narrowed`."""
    ranges = {var: narrowed(var, sizes) for var in graph.sizes}
    if tuple(ranges.values()) == graph.sizes:
        return graph
    # An extent with one value becomes a constant, and would then no longer decide its size for the kernels.
    shaping = variables([extent for x in graph.inputs for extent in x.shape])
    fixed = {var: Const(new.least) for var, new in ranges.items() if var in shaping and new.least == new.bound}
    return graph.like(*trace(graph, sizes={**ranges, **fixed}))


def duck_sizes(inputs: Sequence[Buffer], sizes: Sizes) -> dict[Var, Expr]:
    """The replacements by which inputs that have one shape at these sizes share their size parameters.

    Torch gives each tensor of a key-value cache a size of its own. Each layer would then get kernels of its own.
    """
    roles: dict[Var, object] = {}
    for x in inputs:
        roles = {n: (shape_at(x, sizes), axis) for axis, n in enumerate(x.shape) if isinstance(n, Var)} | roles
    merged: dict[Var, Expr] = {}
    for role in set(roles.values()):
        group = sorted((var for var in roles if roles[var] == role), key=lambda var: var.name)
        shared = group[0].but(least=max(x.least for x in group), bound=min(x.bound or 0 for x in group))
        merged |= {var: shared for var in group if var != shared}
    return merged


class Extents:
    """What each labelled number of a model is, as a formula of size parameters whose values at hand are `actual`.

    A dimension that the model names becomes a size parameter, and so does any number that is seen to change. When an
    operator asks a question that its range does not settle, the range narrows around the size at hand until it does.
    `seen` has the numbers of earlier traces, with None for each that has changed. A label that is `wide` starts from
    that range, if its size is within it.
    """

    def __init__(
        self,
        ranges: Callable[[int], tuple[int, int]],
        seen: dict[tuple[str, int], list[int | None]],
        wide: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        self.ranges, self.seen, self.wide = ranges, seen, wide or {}
        self.extents: dict[tuple[str, int], Expr] = {}
        self.actual: dict[str, int] = {}

    def _extent(self, label: str | None, size: int) -> Expr:
        if label is None or not 0 <= size <= DEFAULT_BOUND:
            return Const(size)
        least, bound = self.wide.get(label, (1, 0))
        least, bound = (least, bound) if least <= size <= bound else self.ranges(size)
        if least == bound:
            return Const(size)
        if (label, size) not in self.extents:
            name = fresh(identifier(label), self.actual)
            self.extents[label, size], self.actual[name] = Var(name, INDEX, bound, least), size
        return simplify(self.extents[label, size], {})

    def follow(self, name: str, numbers: Sequence[int], labels: Sequence[str | None] = ()) -> tuple[Expr, ...]:
        """An expression for each number of a shape, or of an array that decides one."""
        before = zip(self.seen.get((name, len(numbers)), numbers), numbers, strict=True)
        self.seen[name, len(numbers)] = steady = [old if old == new else None for old, new in before]
        labels = labels if len(labels) == len(numbers) else [None] * len(numbers)
        changed = [f"{name}_{at}" if number is None else None for at, number in enumerate(steady)]
        return tuple(self._extent(a or b, number) for a, b, number in zip(labels, changed, numbers, strict=True))

    def _solved(self, question: Expr) -> dict[Var, Expr] | None:
        """One size in terms of others, if the question is whether they are equal and those at hand are."""
        if not (isinstance(question, Op) and question.name in ("eq", "ne") and question.args[0].dtype is INDEX):
            return None
        gap = linear(question.args[0] - question.args[1], {})
        sizes = [term for term in gap.terms if isinstance(term, Var)]
        if len(sizes) < max(len(gap.terms), 2) or gap.offset + sum(gap.terms[v] * self.actual[v.name] for v in sizes):
            return None
        var = max(sizes, key=lambda var: (abs(gap.terms[var]) == 1, self.actual[var.name], var.bound, var.name))
        return {var: Linear({var: 1}).plus(gap, -gap.terms[var]).expr()} if abs(gap.terms[var]) == 1 else None

    def _by_remainder(self, question: Expr) -> dict[Var, Expr] | None:
        """Each size as a multiple plus its remainder at hand, if that settles an equation such as `n // 4 * 4 == n`."""
        periods: dict[Var, int] = {}
        for node in find(question, Op):
            if found := quotient_or_remainder(node, "floordiv") or quotient_or_remainder(node, "floormod"):
                periods |= {var: lcm(periods.get(var, 1), found[1]) for var in variables(found[0])}
        changes, ranges = {}, {}
        for var, period in periods.items():
            whole, rest = divmod(self.actual[var.name], period)
            name = fresh(f"{var.name}_by_{period}", self.actual)
            quotient = Var(name, INDEX, ((var.bound or 0) - rest) // period, -((rest - var.least) // period))
            changes[var], self.actual[name] = quotient * period + rest, whole
            # At least two quotients must agree: `n // 4 == 5` is better served by a narrower range.
            ranges[quotient] = 0, max(quotient.bound or 0, 1)
        is_equation = isinstance(question, Op) and question.name in ("eq", "ne")
        return changes if is_equation and isinstance(decide(substitute(question, changes), ranges), Const) else None

    def _narrowed(self, question: Expr) -> dict[Var, Expr]:
        """The widest ranges found, around the sizes at hand, in which the question has one answer."""
        sizes = sorted(variables(question), key=lambda var: var.name)
        ranges = {var: (self.actual[var.name],) * 2 for var in sizes}

        def open_at(var: Var, low: int, high: int) -> bool:
            return not isinstance(decide(question, ranges | {var: (low, high)}), Const)

        for var in sizes:
            size = self.actual[var.name]
            above, below = range(size + 1, (var.bound or 0) + 1), range(size - 1, var.least - 1, -1)
            high = size + bisect_left(above, True, key=lambda n: open_at(var, size, n))
            ranges[var] = size - bisect_left(below, True, key=lambda n: open_at(var, n, high)), high
        if all(ranges[var] == (var.least, var.bound) for var in sizes):
            return {var: Const(self.actual[var.name]) for var in sizes}
        return {var: var.but(least=ranges[var][0], bound=ranges[var][1]) for var in sizes}

    def settle(self, question: Expr) -> None:
        """Restrict the sizes so that a question has the answer it has for those at hand."""
        if not variables(question):
            raise InvalidProgram(f"a shape depends on {question}, which cannot be worked out")
        changes = self._solved(question) or self._by_remainder(question) or self._narrowed(question)
        self.extents = {key: substitute(extent, changes) for key, extent in self.extents.items()}
