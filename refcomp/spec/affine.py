"""A normal form for index arithmetic, with intervals and the simplifier built on it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, prod

from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import CHOICES, COMPARISONS, FALSE, TRUE, Buffer, Const, Expr, Load, Op, Var, all_of, variables
from refcomp.spec.ir import For
from refcomp.spec.node import derived, find, map_children

Interval = tuple[int, int]
Ranges = Mapping[Var, Interval]
"""The least and greatest value of each variable. Size parameters carry their own."""

LIMIT = 2**63
_MOST_FORMS = 1 << 15
OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


@dataclass(slots=True)
class Linear:
    """`offset` plus a sum of atoms with non-zero coefficients. An atom is a variable or anything not linear."""

    terms: dict[Expr, int]
    offset: int = 0

    def plus(self, other: Linear | int, scale: int = 1) -> Linear:
        """`self + other * scale`."""
        if isinstance(other, int):
            return Linear(self.terms, self.offset + other * scale)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            if total := terms.get(atom, 0) + factor * scale:
                terms[atom] = total
            else:
                terms.pop(atom, None)
        return Linear(terms, self.offset + other.offset * scale)

    def times(self, scale: int) -> Linear:
        """`self * scale`."""
        return Linear({}).plus(self, scale)

    def divide(self, divisor: int) -> tuple[Linear, Linear]:
        """`quotient` and `rest` such that `self = quotient * divisor + rest`, moving the terms that divide evenly."""
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = {atom: factor for atom, factor in self.terms.items() if factor % divisor}
        return Linear(whole, self.offset // divisor), Linear(rest, self.offset % divisor)

    def expr(self) -> Expr:
        """The form as an expression. Equal forms give equal expressions."""
        total: Expr | None = None
        offset = self.offset
        for atom, factor in sorted(self.terms.items(), key=lambda term: (-term[1], _spelling(term[0]))):
            term = atom if abs(factor) == 1 else _op("mul", atom, abs(factor))
            if total is None and factor < 0:
                total, offset = Const(wrap(offset)), 0
            total = term if total is None else _op("add" if factor > 0 else "sub", total, term)
        if total is None:
            return Const(wrap(offset))
        return _op("add" if offset > 0 else "sub", total, abs(offset)) if offset else total


def wrap(number: int) -> int:
    """`number` as an int64."""
    return (number + LIMIT) % (2 * LIMIT) - LIMIT


def _op(name: str, left: Expr, right: Expr | int) -> Expr:
    return Op(name, (left, Const(wrap(right)) if isinstance(right, int) else right), INDEX)


def _spelling(expr: Expr) -> str:
    """A key that orders atoms the same way in every process."""
    if isinstance(expr, Var):
        return expr.name
    match expr:
        case Op(name, args) | Load(Buffer(name), args):
            return f"{name}({','.join(map(_spelling, args))})"
    return repr(expr)


def quotient_or_remainder(atom: Expr, name: str) -> tuple[Expr, int] | None:
    """`(x, c)` if `atom` is the operation `name` ("floordiv" or "floormod") of `x` by a positive constant `c`."""
    if isinstance(atom, Op) and atom.name == name and isinstance(atom.args[1], Const) and atom.args[1].value > 0:
        return atom.args[0], atom.args[1].value
    return None


class Simplifier:
    """Normal forms and intervals under one set of ranges, remembered between calls.

    Rules that hold only over the integers are used only where intervals show that nothing wraps.
    With `keep_units`, a variable that has a single value stays in the result.
    """

    def __init__(self, ranges: Ranges, keep_units: bool = False) -> None:
        self.ranges = ranges
        self.keep_units = keep_units
        self._forms: dict[Expr, Linear] = {}
        self._intervals: dict[Expr, Interval] = {}
        self._simplified: dict[Expr, Expr] = {}

    def linear(self, expr: Expr) -> Linear:
        """The normal form of an index expression."""
        if isinstance(expr, Const):
            return Linear({}, int(expr.value))
        if (form := self._forms.get(expr)) is None:
            form = self._forms[expr] = self._linear(expr)
        return form

    def _linear(self, expr: Expr) -> Linear:
        match expr:
            case Var():
                low, high = self._atom_interval(expr)
                return Linear({}, low) if low == high and not self.keep_units else Linear({expr: 1})
            case Op("add" | "sub" as name, (left, right)):
                return self._rejoin(self.linear(left).plus(self.linear(right), 1 if name == "add" else -1))
            case Op("neg", (value,)):
                return self.linear(value).times(-1)
            case Op("mul", (left, right)):
                first, second = self.linear(left), self.linear(right)
                if not first.terms or not second.terms:
                    return second.times(first.offset) if not first.terms else first.times(second.offset)
            case Op("floordiv" | "floormod" | "div" | "mod" as name, (left, right)):
                top, bottom = self.linear(left), self.linear(right)
                usable = not bottom.terms and 0 < bottom.offset < LIMIT and self.fits(top)
                # Truncating division agrees with flooring division where the dividend is not negative.
                if usable and (name.startswith("floor") or self.span(top)[0] >= 0):
                    return (self.floordiv if name.endswith("div") else self.floormod)(top, bottom.offset)
            case Op("min" | "max" as name, (left, right)):
                first, second = self.linear(left), self.linear(right)
                low, high = self.span(first.plus(second, -1))
                if (high <= 0 or low >= 0) and self.fits(first) and self.fits(second):
                    return first if (high <= 0) == (name == "min") else second
            case Op("select" | "if_then_else", (condition, yes, no)):
                if isinstance(known := self.simplify(condition), Const):
                    return self.linear(yes if known.value else no)
            case Op("cast", (Op("cast", (value,), narrow),)) if value.dtype is INDEX and narrow.is_int:
                low, high = self.interval(value)
                if narrow.lowest <= low and high <= narrow.highest:
                    return self.linear(value)
        atom = map_children(expr, self.simplify)  # no rule applies, so it is opaque, unless it is a constant
        if variables(atom) or find(atom, Load):
            return Linear({atom: 1})
        return Linear({}, int(evaluate(atom, {})))

    def _digits(self, form: Linear, divisor: int) -> Iterator[tuple[int, Linear, Linear]]:
        """Each way to write `form = high * base + low` with `0 <= low < base`, for a `base` that divides `divisor`."""
        bases = {gcd(factor, divisor) for factor in form.terms.values()} - {1}
        for base in sorted(bases, reverse=True):
            high, low = form.divide(base)
            least, most = self.span(low)
            if least // base == most // base:
                yield base, high.plus(least // base), low.plus(least // base, -base)

    def floordiv(self, form: Linear, divisor: int) -> Linear:
        """The normal form of `form // divisor`."""
        whole, rest = form.divide(divisor)
        least, most = self.span(rest)
        if least // divisor == most // divisor:
            return whole.plus(least // divisor)
        for base, high, _ in self._digits(rest, divisor):  # (4 * i + j) // 8 is i // 2, if 0 <= j < 4
            return whole.plus(self.floordiv(high, divisor // base))
        for atom, factor in rest.terms.items():
            # (x // a + y) // b is (x + a * y) // (a * b)
            if factor == 1 and (inner := quotient_or_remainder(atom, "floordiv")):
                top = self.linear(inner[0]).plus(rest.plus(Linear({atom: -1})), inner[1])
                if self.fits(top) and inner[1] * divisor < LIMIT:
                    return whole.plus(self.floordiv(top, inner[1] * divisor))
            # x % (b * m) // b is x // b % m
            inner = quotient_or_remainder(atom, "floormod")
            if inner and rest == Linear({atom: 1}) and inner[1] % divisor == 0 and self.fits(self.linear(inner[0])):
                return whole.plus(self.floormod(self.floordiv(self.linear(inner[0]), divisor), inner[1] // divisor))
        return whole.plus(_raw("floordiv", rest, divisor)) if self.fits(rest) else _raw("floordiv", form, divisor)

    def floormod(self, form: Linear, divisor: int) -> Linear:
        """The normal form of `form % divisor`."""
        rest = form.divide(divisor)[1]
        least, most = self.span(rest)
        if least // divisor == most // divisor:
            return rest.plus(least // divisor, -divisor)
        for base, high, low in self._digits(rest, divisor):  # (4 * i + j) % 8 is i % 2 * 4 + j, if 0 <= j < 4
            return low.plus(self.floormod(high, divisor // base), base)
        for atom, factor in rest.terms.items():
            # (x % 8 + y) % 4 is (x + y) % 4
            if (inner := quotient_or_remainder(atom, "floormod")) and inner[1] * factor % divisor == 0:
                top = rest.plus(Linear({atom: -factor})).plus(self.linear(inner[0]), factor)
                if self.fits(top) and self.fits(self.linear(inner[0])):
                    return self.floormod(top, divisor)
        return _raw("floormod", rest if self.fits(rest) else form, divisor)

    def _rejoin(self, form: Linear) -> Linear:
        """Undo a fuse: `x // c * c + x % c` is `x`, and `x // c % m * c + x % c` is `x % (c * m)`."""
        if len(form.terms) < 2 or Op not in map(type, form.terms):
            return form
        for atom, factor in form.terms.items():
            if not (found := quotient_or_remainder(atom, "floormod")):
                continue
            whole, base = self.linear(found[0]), found[1]
            if not self.fits(whole):
                continue
            quotient = self.floordiv(whole, base)
            options = [(quotient, whole)]
            for other, scale in form.terms.items():
                if scale == factor * base and (outer := quotient_or_remainder(other, "floormod")):
                    options.append((self.floormod(quotient, outer[1]), self.floormod(whole, base * outer[1])))
            for high, joined in options:
                present = all(form.terms.get(part) == scale * base * factor for part, scale in high.terms.items())
                if present and high.terms and atom not in joined.terms:
                    rest = form.plus(Linear({atom: -factor})).plus(high, -base * factor)
                    return self._rejoin(rest.plus(joined, factor))
        return form

    def alignment(self, form: Linear) -> int:
        """A power of two that provably divides a form, wrapped or not; or 0 if the form is 0."""
        found = form.offset
        for atom, factor in form.terms.items():
            parts = atom.args if isinstance(atom, Op) and atom.name == "mul" else ()
            found = gcd(found, factor * prod(self.alignment(self.linear(part)) for part in parts))
        return found & -found  # its lowest set bit: wrapping at 2^64 keeps only that factor

    def span(self, form: Linear) -> Interval:
        """The least and greatest value of a form over the integers."""
        low = high = form.offset
        for atom, factor in form.terms.items():
            least, most = self._atom_interval(atom)
            low += factor * (least if factor > 0 else most)
            high += factor * (most if factor > 0 else least)
        return low, high

    def never_negative(self, form: Linear, splits: int = 10) -> bool:
        """Whether `form >= 0` can be proved. Unlike `span`, it sees that `n - min(n, 5)` has one `n`, not two.

        It takes the outermost min, max or quotient apart, until intervals are enough or it runs out of `splits`.
        """
        low, high = self.span(form)
        atoms = [atom for atom in form.terms if isinstance(atom, Op) and self._is_piecewise(atom)]
        if low >= 0 or high < 0 or not atoms or not splits:
            return low >= 0
        nested = {part for atom in atoms for part in find(atom.args, Op)}

        def needs_both(atom: Op) -> bool:
            """`min(a, b) + c >= 0` just if both sides are. For `max`, one side is enough but may not be needed."""
            return atom.name == ("min" if form.terms[atom] > 0 else "max")

        atom = max(atoms, key=lambda atom: (atom not in nested, needs_both(atom)))
        factor, (left, right) = form.terms[atom], map(self.linear, atom.args)
        rest = form.plus(Linear({atom: -factor}))
        if atom.name == "floordiv":
            # c * (x // c) is from x - (c - 1) to x, and for integers `form >= 0` is `c * form + (c - 1) >= 0`.
            slack = (right.offset - 1) * (1 - max(factor, 0))
            return self.never_negative(rest.times(right.offset).plus(left, factor).plus(slack), splits)
        sides = (self.never_negative(rest.plus(side, factor), splits - 1) for side in (left, right))
        return all(sides) if needs_both(atom) else any(sides)

    def _is_piecewise(self, atom: Op) -> bool:
        """Whether it is a min, max or quotient of forms that do not wrap."""
        known = atom.name in ("min", "max") or quotient_or_remainder(atom, "floordiv") is not None
        return known and all(self.fits(self.linear(arg)) for arg in atom.args)

    def proves(self, condition: Expr) -> bool:
        """Whether `never_negative` shows that a comparison of indices always holds."""
        match self.simplify(condition):
            case Op("lt" | "eq" | "ne" as name, args) if args[0].dtype is INDEX:
                left, right = map(self.linear, args)
                gap, holds = right.plus(left, -1), self.never_negative
                if not (self.fits(left) and self.fits(right)):
                    return False
                if name == "eq":
                    return holds(gap) and holds(gap.times(-1))
                return holds(gap.plus(-1)) or (name == "ne" and holds(gap.times(-1).plus(-1)))
        return False

    def fits(self, form: Linear) -> bool:
        """Whether a form's value over the integers is always an int64."""
        low, high = self.span(form)
        return low >= -LIMIT and high < LIMIT

    def interval(self, expr: Expr) -> Interval:
        """Bounds on an integer or boolean expression, both inclusive."""
        if expr.dtype is not INDEX:
            return self._atom_interval(expr)
        form = self.linear(expr)
        return self.span(form) if self.fits(form) else (-LIMIT, LIMIT - 1)

    def _atom_interval(self, atom: Expr) -> Interval:
        if (found := self._intervals.get(atom)) is None:
            whole = int(atom.dtype.lowest), int(atom.dtype.highest)
            found = self._estimate(atom) or whole
            # An estimate that leaves the dtype means that the value may wrap, and so be anything.
            found = self._intervals[atom] = found if whole[0] <= found[0] and found[1] <= whole[1] else whole
        return found

    def _estimate(self, atom: Expr) -> Interval | None:
        match atom:
            case Const(value):
                return int(value), int(value)
            case Var(_, _, bound, least):
                return self.ranges.get(atom) or (None if bound is None else (least, bound))
            case Op("cast", (value,)) if not value.dtype.is_float and atom.dtype is not BOOL:
                return self.interval(value)
            case Op(name, (_, yes, no)) if name in CHOICES:
                ends = self.interval(yes) + self.interval(no)
                return min(ends), max(ends)
            case Op("abs", (value,)):
                return 0, max(map(abs, self.interval(value)))
            case Op(name, (left, right)) if atom.dtype.is_int:
                return _combine(name, self.interval(left), self.interval(right))
        return None

    def simplify(self, expr: Expr) -> Expr:
        """An expression with the same value. Arithmetic on anything but indices and conditions is left as it is."""
        if isinstance(expr, Const):
            return expr
        if (found := self._simplified.get(expr)) is None:
            found = self._simplified[expr] = self._simplify(expr)
        return found

    def _simplify(self, expr: Expr) -> Expr:
        if expr.dtype is INDEX:
            return self.linear(expr).expr()
        if isinstance(expr, Op) and expr.name in COMPARISONS and expr.args[0].dtype is INDEX:
            return self._compare(expr.name, *map(self.linear, expr.args))
        expr = map_children(expr, self.simplify)
        match expr:
            case Op("and" | "or" as name, (left, right), dtype) if dtype is BOOL:
                absorbing = FALSE if name == "and" else TRUE
                if absorbing in (left, right):
                    return absorbing
                if isinstance(left, Const) or isinstance(right, Const) or left == right:
                    return right if isinstance(left, Const) else left
                return all_of([expr]) if name == "and" else expr
            case Op("not", (Const(value),), dtype) if dtype is BOOL:
                return FALSE if value else TRUE
            case Op("not", (Op(name, args),)) if name in COMPARISONS and args[0].dtype is INDEX:
                return self.simplify(Op(OPPOSITE[name], args, BOOL))
            case Op(name, (Const(value), yes, no)) if name in CHOICES:
                return yes if value else no
        return expr

    def _compare(self, name: str, left: Linear, right: Linear) -> Expr:
        """A comparison as `==`, `!=` or `<`, with positive coefficients on each side."""
        gap = right.plus(left, -1) if name in ("gt", "ge") else left.plus(right, -1)
        gap = gap.plus(-1) if name in ("le", "ge") else gap
        low, high = self.span(gap)
        above = {atom: factor for atom, factor in gap.terms.items() if factor > 0}
        below = {atom: -factor for atom, factor in gap.terms.items() if factor < 0}
        sides = Linear(above), Linear(below, -gap.offset)
        if not all(map(self.fits, (left, right, *sides))):
            return Op(name, (left.expr(), right.expr()), BOOL)
        if name in ("eq", "ne"):
            if low > 0 or high < 0 or low == high:
                return TRUE if (low == high == 0) == (name == "eq") else FALSE
            return Op(name, (sides[0].expr(), sides[1].expr()), BOOL)
        if high < 0 or low >= 0:
            return TRUE if high < 0 else FALSE
        for _, digit, _ in self._digits(gap, 0):  # 4 * i + j < 8 is i < 2, if 0 <= j < 4
            return self._compare("lt", digit, Linear({}))
        if not above:
            sides = Linear({}, gap.offset), Linear(below)
        return Op("lt", (sides[0].expr(), sides[1].expr()), BOOL)


@lru_cache(maxsize=512)
def _shared(ranges: tuple[tuple[Var, Interval], ...]) -> Simplifier:
    return Simplifier(dict(ranges))


def simplifier(ranges: Ranges) -> Simplifier:
    """A simplifier that remembers what others asked under the same ranges. It keeps their expressions alive."""
    found = _shared(tuple(ranges.items()))
    if len(found._forms) > _MOST_FORMS:
        _shared.cache_clear()
    return found


forget_forms = _shared.cache_clear


def _raw(name: str, form: Linear, divisor: int) -> Linear:
    return Linear({_op(name, form.expr(), divisor): 1})


def _combine(name: str, left: Interval, right: Interval) -> Interval | None:
    match name:
        case "add":
            return left[0] + right[0], left[1] + right[1]
        case "sub":
            return left[0] - right[1], left[1] - right[0]
        case "mul":
            ends = [a * b for a in left for b in right]
        case "floordiv" if right[0] > 0:
            ends = [a // b for a in left for b in right]
        case "floordiv" | "div" if left[0] >= 0 and right[0] >= 0:
            return 0, left[1]
        case "floormod" if right[0] > 0:
            return 0, min(right[1] - 1, left[1]) if left[0] >= 0 else right[1] - 1
        case "floormod" if left[0] >= 0 and right[0] >= 0:  # x % 0 is x
            return 0, left[1]
        case "mod" if right[0] > 0:
            return (0 if left[0] >= 0 else 1 - right[1]), right[1] - 1
        case "min":
            return min(left[0], right[0]), min(left[1], right[1])
        case "max":
            return max(left[0], right[0]), max(left[1], right[1])
        case "and" if left[0] >= 0 or right[0] >= 0:
            return 0, min(high for low, high in (left, right) if low >= 0)
        case "or" | "xor" if left[0] >= 0 and right[0] >= 0:
            return 0, (1 << max(left[1], right[1]).bit_length()) - 1
        case "shr" if left[0] >= 0 and right[0] >= 0:
            return 0, left[1] >> min(right[0], 64)
        case _:
            return None
    return min(ends), max(ends)


def linear(expr: Expr, ranges: Ranges) -> Linear:
    """The normal form of an index expression."""
    return Simplifier(ranges).linear(expr)


def interval(expr: Expr, ranges: Ranges) -> Interval:
    """Bounds on an integer expression, both inclusive. A variable with no range may have any value of its type."""
    return _own_interval(expr) if variables(expr).isdisjoint(ranges) else Simplifier(ranges).interval(expr)


@derived
def _own_interval(expr: Expr) -> Interval:
    return Simplifier({}).interval(expr)


def greatest(extent: Expr, ranges: Ranges) -> int:
    """The most iterations or elements that an extent can stand for. A negative one stands for none."""
    return max(extent.value if isinstance(extent, Const) else interval(extent, ranges)[1], 0)


def simplify(expr: Expr, ranges: Ranges) -> Expr:
    """An expression with the same value wherever the variables are in their ranges."""
    return Simplifier(ranges).simplify(expr)


def ranges_of(loops: Iterable[For], outer: Ranges | None = None) -> dict[Var, Interval]:
    """The range of each loop's variable, given loops from the outermost in."""
    ranges = dict(outer or {})
    for loop in loops:
        ranges[loop.var] = 0, max(greatest(loop.extent, ranges) - 1, 0)
    return ranges
