"""Decides whether conditions on loop variables can hold, by the normal form first and then by isl."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product
from typing import Literal, NamedTuple

from refcomp.spec.access import Access, reads_memory
from refcomp.spec.affine import LIMIT, Linear, Simplifier, forget_forms, quotient_or_remainder, ranges_of, simplifier
from refcomp.spec.dtypes import BOOL, INDEX
from refcomp.spec.expr import (
    CHOICES,
    FALSE,
    ZERO,
    Const,
    Expr,
    Op,
    Var,
    conjuncts,
    only_sizes,
    op,
    substitute,
    variables,
)
from refcomp.spec.ir import For

QUOTA = 400_000
"""The operations that isl may spend on one question."""

MOST_MULTIPLES = 12
"""Past this many products and quotients by sizes, a question does not relate them: their pairs are too many."""

RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=", "ne": "!="}


class Domain(NamedTuple):
    """The points of some loops at which some conditions hold."""

    loops: Sequence[For]
    conditions: Sequence[Expr]


@dataclass(frozen=True)
class Point:
    """Values at which conditions hold. If not `certain`, the solver only failed to rule such a point out."""

    values: dict[Var, int]
    certain: bool = True

    def of(self, expr: Expr) -> Expr:
        """`expr` at this point. A variable that did not matter takes its least value."""
        values = {var: Const(self.values.get(var, var.least)) for var in variables(expr) if var.dtype is INDEX}
        return Simplifier({}).simplify(substitute(expr, values))

    def describe(self, shown: Iterable[Var]) -> str:
        """Some variables' values, as "i=0, j=3". Primes are left out."""
        return ", ".join(var.name.rstrip("'") + f"={self.values.get(var, 0)}" for var in shown)

    def element(self, access: Access) -> str:
        """The element that an access touches at this point, as "A[0, 3]"."""
        return f"{access.buffer.name}[{', '.join(str(self.of(index)) for index in access.indices)}]"


class _Encoder:
    """Writes conditions in isl's syntax.

    What isl cannot express, such as `i * j` or a load, becomes a new variable that may take any value in its interval.
    That only adds points, so "empty" is still a proof, but a point that is found is no longer `exact`.
    """

    def __init__(self, rules: Simplifier, groups: Iterable[Sequence[Var]] = ()) -> None:
        """Each of `groups` is a sum of sizes that becomes one variable, in the place of its first."""
        self.rules = rules
        self.groups: dict[Expr, Sequence[Var]] = {var: group for group in groups for var in group}
        self.forms: list[Linear] = []
        self.names: dict[Expr, str] = {}
        self.definitions: list[str] = []
        self.exact = True

    def name(self, atom: Expr) -> str:
        if atom not in self.names:
            name = self.names[atom] = f"x{len(self.names)}"
            # A select is piecewise affine, so it can be said exactly.
            if isinstance(atom, Op) and atom.name in CHOICES and atom.dtype is INDEX:
                test, yes, no = self.formula(atom.args[0]), self.value(atom.args[1]), self.value(atom.args[2])
                self.definitions.append(f"(({test} and {name} = {yes}) or (not ({test}) and {name} = {no}))")
            else:
                low, high = map(sum, zip(*map(self.rules.interval, self.groups.get(atom, [atom])), strict=True))
                self.definitions.append(f"{low} <= {name} <= {high}")
                self.exact &= isinstance(atom, Var) and (atom in self.rules.ranges or atom.bound is not None)
        return self.names[atom]

    def value(self, expr: Expr) -> str:
        form = self.rules.linear(expr)
        # isl's integers are unbounded and the IR's wrap, so a sum that may overflow is left uninterpreted.
        return self.form(form) if self.rules.fits(form) else self.name(expr)

    def form(self, form: Linear) -> str:
        self.forms.append(form)
        terms = ((atom, factor) for atom, factor in form.terms.items() if self.groups.get(atom, [atom])[0] is atom)
        return " + ".join([*(f"{factor}*{self.atom(atom)}" for atom, factor in terms), str(form.offset)])

    def inseparable(self) -> list[list[Var]]:
        """The sizes that have had the same coefficient in every form so far. Only their sum matters."""
        columns: dict[Var, list[tuple[int, int]]] = {}
        for row, form in enumerate(self.forms):
            for atom, factor in form.terms.items():
                if isinstance(atom, Var) and atom.is_size:
                    columns.setdefault(atom, []).append((row, factor))
        groups: dict[tuple[tuple[int, int], ...], list[Var]] = {}
        for var, column in columns.items():
            groups.setdefault(tuple(column), []).append(var)
        return [group for group in groups.values() if len(group) > 1]

    def values(self, point: Sequence[int]) -> dict[Var, int]:
        """The variables' values at a point of isl's. A group's sum is shared out within its sizes' ranges."""
        found = {atom: value for atom, value in zip(self.names, point, strict=False) if isinstance(atom, Var)}
        for first in [var for var in found if var in self.groups]:
            spans = {var: self.rules.interval(var) for var in self.groups[first]}
            spare = found[first] - sum(low for low, _ in spans.values())
            for var, (low, high) in spans.items():
                found[var] = min(low + spare, high)
                spare -= found[var] - low
        return found

    def atom(self, atom: Expr) -> str:
        if parts := quotient_or_remainder(atom, "floordiv"):
            return f"floor(({self.value(parts[0])})/{parts[1]})"
        if parts := quotient_or_remainder(atom, "floormod"):
            return f"(({self.value(parts[0])}) mod {parts[1]})"
        if isinstance(atom, Op) and atom.name in ("min", "max"):
            return f"({atom.name}({self.value(atom.args[0])}, {self.value(atom.args[1])}))"
        return self.name(atom)

    def formula(self, condition: Expr) -> str:
        match condition:
            case Const(value):
                return "(0 = 0)" if value else "(0 = 1)"
            case Op("and" | "or" as name, (left, right)):
                return f"({self.formula(left)} {name} {self.formula(right)})"
            case Op("not", (inner,)):
                return f"(not {self.formula(inner)})"
            case Op(name, (left, right)) if name in RELATIONS and left.dtype is INDEX:
                return f"({self.value(left)} {RELATIONS[name]} {self.value(right)})"
        assert condition.dtype is BOOL
        return f"({self.name(condition)} = 1)"

    @property
    def multiplies(self) -> bool:
        """Whether some variable stands for a product or a quotient by a size."""
        atoms = (atom for atom in self.names if isinstance(atom, Op) and atom.name in ("mul", "floordiv", "floormod"))
        return any(_is_size(side) for atom in atoms for side in atom.args)

    def lemmas(self) -> list[str]:
        """Linear facts about the products and quotients by sizes, which a fuse or a split of dynamic loops leaves.

        This is incremental linearisation. For one `d` that is positive, `a * d`, `x - x % d` and `3 * d` are multiples
        of `d`, by `a`, `x // d` and 3. Multiples are in the order of their factors, and at least `d` apart.
        """
        multiples: dict[Expr, dict[str, str]] = {}
        constants = {form.offset for form in self.forms if not form.terms}
        found = []
        for atom in self._atoms():
            match atom:
                case Op("floordiv" | "floormod", (top, size)) if _is_size(size):
                    rest, divisor = self.value(top % size), self.value(size)
                    multiples.setdefault(size, {})[f"({self.value(top)}) - ({rest})"] = self.value(top // size)
                    found.append(f"{divisor} <= 0 or 0 <= {rest} < {divisor}")
                case Op("mul", sides) if atom.dtype is INDEX:
                    ends = [self.rules.interval(side) for side in sides]
                    wraps = max(abs(x * y) for x in ends[0] for y in ends[1]) >= LIMIT
                    for factor, size in (sides, sides[::-1]):
                        if _is_size(size) and (not wraps or min(ends)[0] >= 0):
                            # A product that wraps is no greater than it should be. `name` is what it should be.
                            name = self.unbounded(atom) if wraps else self.name(atom)
                            multiples.setdefault(size, {})[name] = self.value(factor)
                            found += [f"{self.name(atom)} <= {name}", f"{self.value(size)} != 0 or {name} = 0"]
                            constants.add(self.rules.interval(factor)[1])
        for size, known in multiples.items() if sum(map(len, multiples.values())) <= MOST_MULTIPLES else ():
            form, step = self.rules.linear(size), self.value(size)
            scales = {x.terms[atom] // n for atom, n in form.terms.items() for x in self.forms if atom in x.terms}
            fixed = [(f"{n}*({step})", str(n)) for n in sorted({0, 1, *constants, *scales}, key=abs)[:MOST_MULTIPLES]]
            for (p, a), (q, b) in (*combinations(known.items(), 2), *product(known.items(), fixed)):
                cases = (
                    f"{a} != {b} or {p} = {q}",
                    f"{a} >= {b} or {p} + {step} <= {q}",
                    f"{a} <= {b} or {q} + {step} <= {p}",
                )
                found += [f"{step} <= 0 or {case}" for case in cases]
        return list(dict.fromkeys(found))

    def _atoms(self) -> Iterator[Expr]:
        """Every atom that has a name, and those that get one meanwhile."""
        done = 0
        while fresh := list(self.names)[done:]:
            yield from fresh
            done += len(fresh)

    def unbounded(self, atom: Expr) -> str:
        """A variable that stands for an operation's value over the integers, and has no range."""
        return self.names.setdefault(Op("unbounded", (atom,), INDEX), f"x{len(self.names)}")

    def domain(self, loops: Sequence[For], conditions: Sequence[Expr]) -> str:
        """Constant extents are left to the variables' ranges."""
        limits = [loop.var < loop.extent for loop in loops if not _surely_runs(loop)]
        return " and ".join(["0 = 0", *map(self.formula, [*limits, *conditions])])


def _is_size(expr: Expr) -> bool:
    return expr.dtype is INDEX and bool(variables(expr)) and only_sizes(expr) and not reads_memory(expr)


def _surely_runs(loop: For) -> bool:
    return isinstance(loop.extent, Const) and loop.extent.value > 0


@lru_cache(maxsize=4096)
def _sample(
    count: int, inside: str, outside: tuple[str, ...], lemmas: tuple[str, ...] = ()
) -> tuple[int, ...] | Literal["none", "unknown"]:
    """A point of `count` coordinates that meets `inside` and `lemmas` and none of `outside`; else "none" or "unknown".

    Each lemma splits the set in pieces, so one is added only when a point breaks it.
    """
    import islpy  # slow to import, and most builds never get this far

    context = islpy.Context()
    context.set_max_operations(QUOTA)
    space = ", ".join(f"x{place}" for place in range(count))
    try:
        points = islpy.Set.read_from_str(context, f"{{ [{space}] : {inside} }}")
        for other in outside:
            points = points.subtract(islpy.Set.read_from_str(context, f"{{ [{space}] : {other} }}"))
        facts = [islpy.Set.read_from_str(context, f"{{ [{space}] : {lemma} }}") for lemma in lemmas]
        while not (point := points.sample_point()).is_void():
            alone = islpy.Set.from_point(point)
            if (broken := next((fact for fact in facts if alone.is_disjoint(fact)), None)) is None:
                return tuple(point.get_coordinate_val(islpy.dim_type.set, place).to_python() for place in range(count))
            points = points.intersect(broken)
        return "none"
    except islpy.Error:  # a spent quota surfaces as any kind of error
        return "unknown"


def satisfy(loops: Sequence[For], conditions: Iterable[Expr], unless: Sequence[Domain] = ()) -> Point | None:
    """A point of `loops` where all `conditions` hold, or None if there is provably none.

    With `unless`, the point must also leave each of those domains empty. Their loops are their own, and their
    conditions may use both sets of variables. Equal loads count as equal values.
    """
    rules = simplifier(ranges_of(loops))
    parts = [part for condition in conditions for part in conjuncts(rules.simplify(condition))]
    if FALSE in parts or any(loop.extent == ZERO for loop in loops):
        return None
    encoder = _Encoder(rules)
    inside = encoder.domain(loops, parts)
    # isl's time is at least cubic in the variables, and a concatenation of n tensors compares sums of n sizes.
    if not unless and not encoder.multiplies and (groups := encoder.inseparable()):
        inside = (encoder := _Encoder(rules, groups)).domain(loops, parts)
    outside = [_exists(encoder, loops, domain) for domain in unless]
    others = tuple(filter(None, outside))
    found = _sample(len(encoder.names), " and ".join([inside, *encoder.definitions]), others)
    lemmas = tuple(encoder.lemmas()) if not isinstance(found, str) and encoder.multiplies else ()
    if lemmas and _sample(len(encoder.names), " and ".join([inside, *encoder.definitions]), others, lemmas) == "none":
        return None
    if isinstance(found, str):
        return None if found == "none" else Point({}, certain=False)
    return Point(encoder.values(found), encoder.exact and all(outside))


def _exists(outer: _Encoder, loops: Sequence[For], domain: Domain) -> str:
    """The condition that `domain` has a point, or nothing if isl cannot express that exactly.

    This set is subtracted, so it must not grow as the others may: that would remove real points.
    """
    own = [loop.var for loop in domain.loops]
    encoder = _Encoder(simplifier(ranges_of([*loops, *domain.loops])))
    used = variables([*domain.conditions, *(loop.extent for loop in domain.loops)])
    for var in sorted(used.difference(own), key=lambda var: var.name):
        encoder.names[var] = outer.name(var)
    encoder.names |= {var: f"y{place}" for place, var in enumerate(own)}
    known = len(encoder.names)
    limits = [f"0 <= {encoder.names[var]} <= {encoder.rules.ranges[var][1]}" for var in own]
    text = " and ".join([encoder.domain(*domain), *limits])
    if len(encoder.names) > known:
        return ""
    return f"exists ({', '.join(encoder.names[var] for var in own)} : {text})" if own else text


def counterexample(claim: Expr, loops: Sequence[For], conditions: Sequence[Expr] = ()) -> Point | None:
    """A point of `loops` where `conditions` hold and `claim` does not, or None if there is provably none."""
    spans = tuple([(loop.var, loop.extent) for loop in loops])  # all that a proof reads of the loops
    return _counterexample(claim, spans, tuple(conditions))


@lru_cache(maxsize=4096)
def _counterexample(claim: Expr, spans: tuple[tuple[Var, Expr], ...], conditions: tuple[Expr, ...]) -> Point | None:
    loops = [For(var, extent, ()) for var, extent in spans]
    rules = simplifier(ranges_of(loops))
    open_parts = conjuncts(rules.simplify(claim))
    given = [part for condition in conditions for part in conjuncts(rules.simplify(condition))] if open_parts else []
    # One question for each part that the simplifier left open: a negated conjunction is much harder for isl.
    for part in open_parts:
        if part not in given and (point := satisfy(loops, [*given, op("not", part)])):
            return point
    return None


def prove(claim: Expr, loops: Sequence[For], conditions: Sequence[Expr] = ()) -> bool:
    """Whether `claim` provably holds at every point of `loops` where `conditions` hold."""
    return counterexample(claim, loops, conditions) is None


def forget() -> None:
    """Drop the answers that are remembered between questions."""
    _sample.cache_clear()
    _counterexample.cache_clear()
    forget_forms()
