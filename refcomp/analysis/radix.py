"""Reads indices as mixed-radix numbers: which variables an element determines, and what their values are.

After splits, an index is a sum such as `32 * a + 4 * b + c` with b < 8 and c < 4, whose digits can be read off again.
This is delinearisation. It settles most dependence tests without isl.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

from refcomp.spec.access import Access
from refcomp.spec.affine import Linear, Simplifier, quotient_or_remainder, simplify
from refcomp.spec.expr import ZERO, Expr, Op, Var, only_sizes, substitute, variables


def _by_weight(terms: Iterable[tuple[Expr, int]]) -> list[tuple[Expr, int]]:
    return sorted(terms, key=lambda term: -abs(term[1]))


def _numbers(first: Access, second: Access, shared: Collection[Var]) -> Iterator[tuple[dict[Expr, int], int]]:
    """For each axis: the digits that both indices have, and how far the sums of them can differ where those meet."""
    ours, theirs = first.simplifier, second.simplifier
    for one, other in zip(first.indices, second.indices, strict=True):
        left, right = ours.linear(one), theirs.linear(other)
        if first.is_static(one) and second.is_static(other) and ours.fits(left) and theirs.fits(right):
            common = {
                atom: factor
                for atom, factor in left.terms.items()
                if right.terms.get(atom) == factor and only_sizes(atom, besides=shared)
            }
            low, high = ours.span(left.plus(Linear(common), -1))
            least, most = theirs.span(right.plus(Linear(common), -1))
            yield common, max(high - least, most - low)


def agreeing(first: Access, second: Access, shared: Collection[Var], equal: Collection[Var]) -> set[Var]:
    """The `shared` loops that must be at the same iteration for two accesses to meet, given that `equal` ones are."""
    rules = first.simplifier
    known: set[Expr] = {*equal, *(var for var in shared if rules.ranges[var] == (0, 0))}

    def is_known(atom: Expr) -> bool:
        return atom in known or only_sizes(atom, besides=known)

    numbers = list(_numbers(first, second, shared))
    count = -1
    joined: set[Expr] = set()
    while count != len(known) + len(joined):
        count = len(known) + len(joined)
        for terms, slack in numbers:
            digits = _by_weight(term for term in terms.items() if not is_known(term[0]))
            # A digit must agree if one step of it is more than the lower digits and the slack can make up.
            for place, (atom, factor) in enumerate(digits):
                low, high = rules.span(Linear(dict(digits[place + 1 :])))
                if abs(factor) <= slack + high - low:
                    break
                known.add(atom)
        # A fuse leaves `x // c` and `x % c`. Once both agree, so does x, which is then a number with its own digits.
        for atom in known - joined:
            parts = quotient_or_remainder(atom, "floormod") or _by_size(atom, "floormod")
            if not parts or not rules.fits(whole := rules.linear(parts[0])):
                continue
            if all(map(is_known, rules.linear(parts[0] // parts[1]).terms)):
                joined.add(atom)
                numbers.append((whole.terms, 0))
    return {var for var in shared if var in known}


def _by_size(atom: Expr, name: str) -> tuple[Expr, Expr] | None:
    """`(x, n)` if `atom` is the operation `name` of `x` by an expression `n` of sizes."""
    found = isinstance(atom, Op) and atom.name == name and variables(atom.args[1]) and only_sizes(atom.args[1])
    return (atom.args[0], atom.args[1]) if isinstance(atom, Op) and found else None


def _value_of(values: Mapping[Expr, Expr], unknowns: Collection[Var], atom: Expr) -> Expr | None:
    if atom in values:
        return values[atom]
    needed = variables(atom).intersection(unknowns)
    return substitute(atom, {var: values[var] for var in needed}) if needed <= values.keys() else None


def _joined(quotient: Expr, remainder: Expr, size: Expr) -> Expr:
    """The number with these digits. Where they were taken from one, that is used, since a product may overflow."""
    quotient, remainder = simplify(quotient, {}), simplify(remainder, {})
    sides = _by_size(remainder, "floormod")
    return sides[0] if sides and sides[1] == size and quotient == sides[0] // size else quotient * size + remainder


def invert(
    indices: Sequence[Expr], targets: Sequence[Expr], unknowns: Collection[Var], rules: Simplifier
) -> dict[Var, Expr]:
    """A guess at values of `unknowns` that make `indices` equal `targets`. It undoes splits and fuses.

    The caller must prove whatever it needs of the guess. `targets` must not use the unknowns.
    """
    values: dict[Expr, Expr] = {}
    joined: set[Expr] = set()
    value_of = partial(_value_of, values, unknowns)

    def solve(form: Linear, target: Expr) -> None:
        digits = {}
        for atom, factor in form.terms.items():
            if (value := value_of(atom)) is None:
                digits[atom] = factor
            else:
                target = target - value * factor
        for atom, sides in [(atom, found) for atom in digits if (found := _by_size(atom, "mul"))]:  # a in a * n + b
            solve(rules.linear(sides[0]), (target - form.offset) // (weight := sides[1] * digits.pop(atom)))
            target = (target - form.offset) % weight + form.offset
        # Count from the least value of the sum, and peel off the digits from the highest down.
        rest = target - rules.span(Linear(digits, form.offset))[0]
        for atom, factor in _by_weight(digits.items()):
            low, high = rules.interval(atom)
            values[atom] = rest // factor + low if factor > 0 else high - rest // -factor
            rest = rest % abs(factor)

    def join(atom: Expr, force: bool) -> bool:
        """Recover `x` from a known `x % c` and `x // c`. With `force`, take a missing one of them as 0."""
        if parts := quotient_or_remainder(atom, "floormod"):
            quotient = rules.floordiv(rules.linear(parts[0]), parts[1])
            known = [(value_of(part), factor) for part, factor in quotient.terms.items()]
            if not force and any(value is None for value, _ in known):
                return False
            high = sum((value * factor for value, factor in known if value is not None), start=ZERO + quotient.offset)
            solve(rules.linear(parts[0]), high * parts[1] + values[atom])
        elif (sides := _by_size(atom, "floormod")) and (force or sides[0] // sides[1] in values):
            solve(rules.linear(sides[0]), _joined(values.get(sides[0] // sides[1], ZERO), values[atom], sides[1]))
        elif force and (parts := quotient_or_remainder(atom, "floordiv")):
            solve(rules.linear(parts[0]), values[atom] * parts[1])
        else:
            return False
        joined.add(atom)
        return True

    forms = [(rules.linear(index), target) for index, target in zip(indices, targets, strict=True)]
    # Short sums first, since what they determine is then known in the longer ones.
    for form, target in sorted(forms, key=lambda pair: len(pair[0].terms)):
        solve(form, target)
    while any(join(atom, force) for force in (False, True) for atom in list(values) if atom not in joined):
        pass
    return {var: values.get(var, ZERO) for var in unknowns}
