"""Expressions and memory accesses in LLVM IR, for one iteration or for the lanes of a vector loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

from refcomp.jit_cpu.codegen.builder import Builder, Module, Value, integers, literal, type_of
from refcomp.jit_cpu.codegen.operations import Operations
from refcomp.jit_cpu.target import CpuTarget
from refcomp.spec.access import is_limit, reads_memory
from refcomp.spec.addresses import address
from refcomp.spec.affine import Linear, simplifier
from refcomp.spec.dtypes import BOOL, F32, HALVES, I8, I32, INDEX, U8, DType
from refcomp.spec.expr import (
    ARITHMETIC,
    COMPARISONS,
    ZERO,
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    Var,
    all_of,
    conjuncts,
    only_sizes,
    substitute,
    variables,
)
from refcomp.spec.node import Node, find, walk

ZEROS = "@zeros"
"""What a scalar load reads when every lane is masked off."""
_WIDEST_SHUFFLED_STRIDE = 4
_MANY_SIZES = 8
_address = lru_cache(maxsize=256)(address)  # an unrolled body asks for each many times


@dataclass(frozen=True)
class Scope:
    """What is known at one point of a function.

    Within a vector, the variable `lane` holds 0, 1, ... up to `lanes`, and only the lanes in `mask` take effect.
    A buffer in `per_lane` has a copy of each element for each lane, side by side.
    """

    values: Mapping[Var, Value] = field(default_factory=dict)
    ranges: Mapping[Var, tuple[int, int]] = field(default_factory=dict)
    lets: Mapping[Var, Expr] = field(default_factory=dict)
    """The definitions of the indices that differ by lane, so that an address which uses one still shows its stride."""
    pointers: Mapping[Buffer, str] = field(default_factory=dict)
    stack: Mapping[Buffer, int] = field(default_factory=dict)
    """How many elements each buffer on the stack has."""
    lane: Var | None = None
    lanes: int = 1
    mask: Value | None = None
    per_lane: frozenset[Buffer] = frozenset()
    live: int = 0
    """How many lanes are on, if `mask` is known to be just the first so many."""

    def binding(self, var: Var, value: Value) -> Scope:
        """This scope, with one more variable."""
        return replace(self, values={**self.values, var: value})


@dataclass(frozen=True)
class Place:
    """The elements that an access touches: `stride` apart from `pointer`, or else at `offsets` from it.

    They are `owned` if they lie at a fixed place within a buffer on the stack, so that masked lanes may be touched.
    """

    pointer: str
    dtype: DType
    stride: int = 0
    offsets: Value | None = None
    owned: bool = False


class _Index(NamedTuple):
    """In the lane `n`, the index `scalar + constant + stride * n + irregular[n]`."""

    scalar: Value
    constant: int
    stride: int
    irregular: Value | None


def _is_long_formula(expr: Expr) -> bool:
    return len(variables(expr)) > _MANY_SIZES and only_sizes(expr) and not reads_memory(expr)


def _with_long_sums(form: Linear) -> Linear:
    """A form in which many sizes of one coefficient are one term, such as where a part of a concatenation starts.

    The test that led to the part has computed that sum already. Term by term, n parts would take n^2 instructions.
    """
    for factor in dict.fromkeys(form.terms.values()):
        sizes = Linear({x: 1 for x, own in form.terms.items() if own == factor and isinstance(x, Var) and x.is_size})
        if len(sizes.terms) > _MANY_SIZES:
            form = form.plus(sizes, -factor).plus(Linear({sizes.expr(): factor}))
    return form


class Values:
    """Evaluates expressions into one function."""

    def __init__(self, module: Module, target: CpuTarget, scope: Scope) -> None:
        self.code, self.module, self.target, self.scope = Builder(), module, target, scope
        self.apply = Operations(self.code, module, target)

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        yield
        self.scope = outer

    def masked(self, condition: Value) -> Scope:
        """This scope, for the lanes where `condition` holds."""
        mask, condition = self.scope.mask, self.code.splat(condition, self.scope.lanes)
        if mask is not None:  # in a lane that was off, the condition may be poison
            condition = self.apply("and", mask, self.code.frozen(condition))
        return replace(self.scope, mask=condition, live=0)

    def value(self, expr: Expr) -> Value:
        match expr:
            case Const(value, dtype):
                return literal(value, dtype)
            case Var() if expr == self.scope.lane:
                return integers(range(self.scope.lanes))
            case Var():
                return self.scope.values[expr]
            case Load(buffer, indices):
                return self._load(buffer, indices)
            case Op("add", (a, b)) if expr.dtype is INDEX and _is_long_formula(expr):
                return Value(self.code.once(expr, lambda: self.apply("add", self.value(a), self.value(b))))
            case Op("if_then_else", (condition, then, otherwise)):
                if isinstance(then, Load) and (inside := self._in_all_lanes(condition)) is not None:
                    sides = lambda: self.value(then), lambda: self._choose(self.value(condition), then, otherwise)
                    return self._either(inside, *sides, then.dtype, self.scope.lanes)  # only a border needs masks
                return self._choose(self.value(condition), then, otherwise)
            case Op("floordiv" | "floormod" as name, (a, Const(divisor) as b)) if a.dtype is INDEX and divisor > 0:
                if divisor.bit_count() > 1 and self.interval(a)[0] >= 0:  # unsigned, it needs no fix for the sign
                    divided = self.apply.binary("udiv" if name == "floordiv" else "urem", *self.in_words(expr, a, b))
                    return self.apply("cast", divided, to=INDEX)
            case Op("lt" | "le" | "gt" | "ge" as name, (a, b)) if a.dtype is INDEX and self.scope.lane is not None:
                if (mask := self._lanes_below(name, a, b)) is not None:
                    return mask
        assert isinstance(expr, Op)
        if expr.name in (*ARITHMETIC, *COMPARISONS) and expr.args[0].dtype is INDEX:
            return self.apply("cast", self.apply(expr.name, *self.in_words(expr, *expr.args)), to=expr.dtype)
        return self.apply(expr.name, *map(self.value, expr.args), to=expr.dtype)

    def in_words(self, result: Expr, *indices: Expr) -> list[Value]:
        """Some indices, in a 32-bit machine's own word if they and what is computed from them fit it."""
        values = list(map(self.value, indices))
        ends = (end for each in (result, *indices) for end in self.interval(each))
        if self.target.word is INDEX or any(abs(end) > self.target.word.highest for end in ends):
            return values
        return [self.apply("cast", value, to=self.target.word) for value in values]

    def _lanes_below(self, name: str, a: Expr, b: Expr) -> Value | None:
        """A comparison of neighbouring indices with a limit, in narrow lanes rather than 64-bit ones."""
        if max(abs(end) for side in (a, b) for end in self.interval(side)) >= 1 << 60:
            return None
        form = self._form(a - b)
        match [(term, factor) for term, factor in form.terms.items() if any(map(self._varies, walk(term)))]:
            case [(Op("floordiv", (x, Const(divisor))) as quotient, 1 | -1 as sign)] if name == "lt" and divisor > 0:
                # `x // d + r < 0` is `x + r * d < 0`, and `r - x // d < 0` is `r * d + d - 1 < x`.
                scaled = form.plus(Linear({quotient: sign}), -1).expr() * divisor
                return self._lanes_below(name, *((x + scaled, ZERO) if sign > 0 else (scaled + (divisor - 1), x)))
        first, constant, stride, rest = self._split(form)
        if abs(stride) != 1 or rest is not None:
            return None
        # `stride * lane < limit`, where a limit beyond the lanes can be clamped to them with the same result.
        limit = self.apply("sub", -constant, first)
        limit = self.apply("max", self.apply("min", limit, self.scope.lanes), -self.scope.lanes)
        dtype = I8 if self.scope.lanes == self.target.vector_bytes else I32  # as wide as the lanes that it masks
        steps = integers((stride * lane for lane in range(self.scope.lanes)), dtype)
        return self.apply(name, steps, self.apply("cast", limit, to=dtype))

    def _in_all_lanes(self, condition: Expr) -> Value | None:
        """Whether limits that differ by lane hold in all, where a test of the first and last is enough, and pays."""
        lane, lanes = self.scope.lane, self.scope.lanes
        if lane is None or self.scope.mask or self.target.has_masks or not self.target.has_vectors:
            return None

        def is_monotone(index: Expr) -> bool:
            match [term for term in self._form(index).terms if any(map(self._varies, walk(term)))]:
                case [Op("floordiv", (dividend, Const()))]:
                    return is_monotone(dividend)
                case varying:
                    return varying in ([], [lane]) and max(map(abs, self.interval(index))) < 1 << 60

        condition = substitute(condition, self.scope.lets)
        for part in conjuncts(condition):
            if not is_limit(part) or not all(map(is_monotone, (*part.args, part.args[0] - part.args[1]))):
                return None
        if lane not in variables(condition):
            return None
        inside = self.value(all_of(substitute(condition, {lane: Const(at)}) for at in (0, lanes - 1)))
        return inside if inside.lanes == 1 else None

    def _choose(self, condition: Value, then: Expr, otherwise: Expr) -> Value:
        """Every operation is total, so only loads need to be kept from running on the side that is not taken."""
        if not (reads_memory(then) or reads_memory(otherwise)):
            return self.apply("select", condition, self.value(then), self.value(otherwise))
        if condition.lanes > 1:
            with self.within(self.masked(condition)):
                first = self.value(then)

            def blended() -> Value:
                return self.apply("select", condition, first, self.value(otherwise))

            with self.within(rest := self.masked(self.apply("not", condition))):
                if not (rest.mask and any(map(self._is_gather, find(otherwise, Load)))):
                    return blended()
                # A border's gather is skipped in the interior, where no lane wants it.
                return self._either(self.code.any(rest.mask), blended, lambda: first, then.dtype, condition.lanes)
        if isinstance(then, Load) and isinstance(otherwise, Const) and then.dtype is not BOOL and not self.scope.mask:
            lanes, plain = self.scope.lanes, not find(then.indices, Load)
            if lanes > 1 and plain and (place := self.place(then.buffer, then.indices)).stride == 1:
                # Padding without a branch: one load, from the buffer or from a constant vector.
                fill = self.module.data(self.code.splat(self.value(otherwise), lanes))
                pointer = self.code.pure(f"select {condition}, ptr {place.pointer}, ptr {fill}")
                return self._read(pointer, then.dtype, lanes, None)
        lanes = self.scope.lanes if any(map(self._varies, walk((then, otherwise)))) else 1
        return self._either(condition, lambda: self.value(then), lambda: self.value(otherwise), then.dtype, lanes)

    def _either(
        self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value], dtype: DType, lanes: int
    ) -> Value:
        """One of two values, of which only that one is computed."""
        splat = self.code.splat
        sides = self.code.branch(condition, lambda: splat(then(), lanes), lambda: splat(otherwise(), lanes))
        incoming = ", ".join(f"[{value.text}, %{block}]" for value, block in sides if value)
        return Value(self.code.get(f"phi {type_of(dtype, lanes)} {incoming}"), dtype, lanes)

    def _is_gather(self, load: Load) -> bool:
        terms = self._form(_address(load.buffer, load.indices)).terms
        return any(term != self.scope.lane and any(map(self._varies, walk(term))) for term in terms)

    def _varies(self, node: Node) -> bool:
        """Whether a node is by itself a reason for a value to differ from lane to lane."""
        if isinstance(node, Var):
            return node == self.scope.lane or self.scope.values[node].lanes > 1
        return isinstance(node, Load) and node.buffer in self.scope.per_lane

    def _form(self, expr: Expr) -> Linear:
        form = simplifier(self.scope.ranges).linear(substitute(expr, self.scope.lets))
        return _with_long_sums(form) if len(form.terms) > _MANY_SIZES else form

    def interval(self, expr: Expr) -> tuple[int, int]:
        return simplifier(self.scope.ranges).interval(expr)

    def _split(self, form: Linear) -> _Index:
        sums: dict[bool, Value] = {}
        constant, stride, word, binary = form.offset, 0, self.target.word, self.apply.binary
        for term, factor in form.terms.items():
            if term == self.scope.lane:
                stride = factor
                continue
            if (value := self.value(term)).known is not None:
                constant += value.known * factor
                continue
            if value.dtype is not word:  # an address is right modulo the word's size
                value = self.apply("cast", value, to=word)
            value = value if factor == 1 else binary("mul", value, literal(factor, word))
            varies = value.lanes > 1
            sums[varies] = binary("add", sums[varies], value) if varies in sums else value
        return _Index(sums.get(False, literal(0)), constant, stride, sums.get(True))

    def place(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Place:
        """Where an access lies. The constant part is added last, so that an unrolled body shares the rest."""
        scope, dtype = self.scope, U8 if buffer.dtype is BOOL else buffer.dtype
        offset = _address(buffer, indices)
        per_lane = buffer in scope.per_lane
        first, constant, stride, rest = self._split(self._form(offset * scope.lanes if per_lane else offset))
        stride += per_lane
        pointer = self.code.offset(scope.pointers[buffer], first, type_of(dtype))
        pointer = self.code.offset(pointer, literal(constant), type_of(dtype))
        if rest is not None:
            return Place(pointer, dtype, offsets=self.apply("add", rest, self._steps(stride)))
        ends = (constant, constant + stride * (scope.lanes - 1))
        owned = first.known == 0 and min(ends) >= 0 and max(ends) < scope.stack.get(buffer, 0)
        return Place(pointer, dtype, stride, owned=owned)

    def _steps(self, stride: int) -> Value:
        return integers(stride * lane for lane in range(self.scope.lanes))

    def _scattered(self, place: Place) -> tuple[str, Value]:
        """A pointer and a mask bit for each lane."""
        lanes = self.scope.lanes
        pointers = self.code.offset(place.pointer, place.offsets or self._steps(place.stride), type_of(place.dtype))
        return f"<{lanes} x ptr> align 1 {pointers}", self.scope.mask or self.code.splat(literal(1, BOOL), lanes)

    def _alignment(self, dtype: DType) -> int:
        """A host's arrays may lie anywhere. A microcontroller's are C arrays, and its FPU needs that."""
        return dtype.bytes if self.target.bare_metal else 1

    def _read(self, pointer: str, dtype: DType, lanes: int, mask: Value | None) -> Value:
        kind = type_of(dtype, lanes)
        if mask is None:
            return Value(self.code.get(f"load {kind}, ptr {pointer}, align {self._alignment(dtype)}"), dtype, lanes)

        def masked() -> Value:
            call = f"call {kind} @llvm.masked.load(ptr align 1 {pointer}, {mask}, {kind} zeroinitializer)"
            return Value(self.code.get(call), dtype, lanes)

        if self.target.masks_loads(dtype) or not mask.text.startswith("%"):
            return masked()
        # LLVM branches for each lane. But only at a border are some lanes on and some off.
        some_on, some_off = self.code.any(mask), self.code.any(self.apply("not", mask))
        ragged = partial(self._either, some_on, masked, partial(literal, 0, dtype), dtype, lanes)
        return self._either(some_off, ragged, partial(self._read, pointer, dtype, lanes, None), dtype, lanes)

    def _live(self, buffer: Buffer, place: Place) -> int:
        """How short a vector can stand in for a masked access to a tile, or 0.

        LLVM keeps a tile in registers only if its accesses have no masks, and none reaches into the next row.
        """
        return self.scope.live if buffer.scope == "local" and place.stride == 1 else 0

    def _load(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Value:
        """The cheapest of a broadcast, a plain load, loads with a shuffle, a load for each lane, and a gather."""
        if (value := self._repeats(buffer, indices)) is not None:
            return value
        place, lanes = self.place(buffer, indices), self.scope.lanes
        pointer, dtype, stride = place.pointer, place.dtype, place.stride
        mask = None if place.owned else self.scope.mask
        is_column = dtype in (F32, *HALVES) and stride * dtype.bytes == 16 and lanes % 4 == 0
        if stride == 0 and place.offsets is None:
            if mask is not None:  # with every lane off, the address may be out of bounds
                pointer = self.code.pure(f"select {self.code.any(mask)}, ptr {pointer}, ptr {ZEROS}")
            value = self._read(pointer, dtype, 1, None)
        elif live := self._live(buffer, place):
            value = self.code.shuffle(self._read(pointer, dtype, live, None), (at % live for at in range(lanes)))
        elif stride == 1:
            value = self._read(pointer, dtype, lanes, mask)
        elif stride == -1 and mask is None:
            start = self.code.offset(pointer, literal(1 - lanes), type_of(dtype))
            value = self.code.shuffle(self._read(start, dtype, lanes, None), reversed(range(lanes)))
        elif is_column and place.owned and self.scope.stack[buffer] == stride * lanes:
            value = self._column(buffer, indices, dtype)
        elif 1 < stride <= _WIDEST_SHUFFLED_STRIDE:
            value = self._every(stride, pointer, dtype, mask)
        elif place.offsets is None and mask is None:  # a gather would first work out a vector of addresses
            pointers = [self.code.offset(pointer, literal(stride * lane), type_of(dtype)) for lane in range(lanes)]
            value = self.code.join([self._read(each, dtype, 1, None) for each in pointers])
        else:
            (places, mask), kind = self._scattered(place), type_of(dtype, lanes)
            call = f"call {kind} @llvm.masked.gather({places}, {mask}, {kind} zeroinitializer)"
            value = Value(self.code.get(call), dtype, lanes)
        return self.apply("ne", value, 0) if buffer.dtype is BOOL else value

    def _repeats(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Value | None:
        """A load whose lanes share neighbouring elements, as in `x[lane // 2]`: a shorter one, and a shuffle."""
        lane, lanes = self.scope.lane, self.scope.lanes
        if lane is None or self.scope.mask or buffer in self.scope.per_lane or buffer.dtype is BOOL:
            return None
        terms = self._form(_address(buffer, indices)).terms
        match [
            (term, factor)
            for term, factor in terms.items()
            if not _is_long_formula(term) and any(map(self._varies, walk(term)))
        ]:
            case [(Op("floordiv", (var, Const(times))), 1)] if var == lane and 1 < times < lanes:
                start = self.place(buffer, substitute(substitute(indices, self.scope.lets), {lane: ZERO}))
                part = self._read(start.pointer, start.dtype, (lanes - 1) // times + 1, None)
                return self.code.shuffle(part, (at // times for at in range(lanes)))
        return None

    def _column(self, buffer: Buffer, indices: tuple[Expr, ...], dtype: DType) -> Value:
        """A column of a tile on the stack that has four floats for each lane, by the usual 4x4 transposes.

        The tile is read as it was written, so it stays in registers, and the columns share all but the last shuffle.
        Eight 16-bit floats move as four pairs.
        """
        code, lanes, start = self.code, self.scope.lanes, self.scope.pointers[buffer]
        column, half = divmod(self._split(self._form(_address(buffer, indices))).constant, 4 // dtype.bytes)

        def fenced(value: Value) -> Value:  # or LLVM merges the steps, and moves one element at a time
            return value._replace(text=code.pure(f"call {value.type} @llvm.arithmetic.fence({value})"))

        def mixed(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
            order = integers((at // 4 * 4 + picks[at % 4] for at in range(lanes)), I32)
            return fenced(a._replace(text=code.pure(f"shufflevector {a}, {b}, {order}")))

        rows = [self._read(code.offset(start, literal(4 * at), type_of(F32)), F32, 4, None) for at in range(lanes)]
        a, b, c, d = (fenced(code.join(rows[at::4])) for at in range(4))
        pair, own = column // 2 * 2, column % 2
        halves = (pair, pair + 1, lanes + pair, lanes + pair + 1)
        words = mixed(mixed(a, b, halves), mixed(c, d, halves), (own, own + 2, lanes + own, lanes + own + 2))
        if dtype is F32:
            return words
        wide = type_of(I32, lanes)
        bits = code.pure(f"lshr {wide} {code.pure(f'bitcast {words} to {wide}')}, splat (i32 {16 * half})")
        return Value(code.pure(f"trunc {wide} {bits} to {type_of(dtype, lanes)}"), dtype, lanes)

    def _every(self, stride: int, pointer: str, dtype: DType, mask: Value | None) -> Value:
        """Elements a few apart, from whole vectors. The last of those overlaps, so as to end on the last element."""
        lanes, result = self.scope.lanes, None
        span = (lanes - 1) * stride + 1
        for start in [*range(0, span - lanes, lanes), span - lanes]:
            # An element between two that are wanted may lie outside the buffer if only one of them is.
            places = range(start, start + lanes)
            own = mask and self.code.shuffle(mask, (at // stride for at in places))
            own = own and self.apply("and", own, integers((at % stride == 0 for at in places), BOOL))
            part = self._read(self.code.offset(pointer, literal(start), type_of(dtype)), dtype, lanes, own)
            wanted = [stride * lane - start for lane in range(lanes)]
            picks = integers((at if 0 <= at < lanes else lanes + lane for lane, at in enumerate(wanted)), I32)
            result = Value(self.code.pure(f"shufflevector {part}, {result or part}, {picks}"), dtype, lanes)
        assert result is not None
        return result

    def store(self, buffer: Buffer, indices: tuple[Expr, ...], value: Value) -> None:
        place, lanes, mask = self.place(buffer, indices), self.scope.lanes, self.scope.mask
        value = self.code.splat(self.apply("cast", value, to=place.dtype), lanes)
        if lanes > 1 and place.stride != 1 and mask is None and place.offsets is None:  # no vector of addresses
            for lane in range(lanes):
                pointer = self.code.offset(place.pointer, literal(lane * place.stride), type_of(place.dtype))
                self.code.do(f"store {self.code.shuffle(value, [lane])}, ptr {pointer}, align 1")
        elif lanes > 1 and place.stride != 1:
            pointers, mask = self._scattered(place)
            self.code.do(f"call void @llvm.masked.scatter({value}, {pointers}, {mask})")
        elif live := self._live(buffer, place):
            self.code.do(f"store {self.code.shuffle(value, range(live))}, ptr {place.pointer}, align 1")
        elif mask is not None and not place.owned:
            self.code.do(f"call void @llvm.masked.store({value}, ptr align 1 {place.pointer}, {mask})")
        else:
            if mask is not None:  # a blend, which keeps the buffer in registers as a masked store would not
                value = self.apply("select", mask, value, self._read(place.pointer, place.dtype, lanes, None))
            self.code.do(f"store {value}, ptr {place.pointer}, align {self._alignment(place.dtype)}")
