"""Branch coverage of the difference between two funcs, and the boundary values that reach it.

A *decision* is an operation on data whose result has a kink or a jump: a comparison, a minimum, a maximum, a rounding.
Random inputs seldom land on one, and the finite field does not know where it lies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import isfinite

import numpy as np

from refcomp.gate.sites import Site, anonymous, outline, parts, sites
from refcomp.interp.vectorized.expressions import Compute, Extension
from refcomp.interp.vectorized.machine import Machine
from refcomp.interp.vectorized.memory import Value
from refcomp.spec.access import reads_memory, update_of
from refcomp.spec.affine import interval
from refcomp.spec.arithmetic import apply
from refcomp.spec.dtypes import BOOL
from refcomp.spec.expr import CHOICES, COMPARISONS, Buffer, Const, Expr, Load, Op, substitute
from refcomp.spec.ir import Func, Store
from refcomp.spec.node import Node, rewrite

ORDERING = ("min", "max", *COMPARISONS)
STEPPING = ("floor", "ceil", "trunc", "round", "floordiv", "floormod", "mod", "shr")
SIDES = {
    **dict.fromkeys(("min", "max"), ({-1, 0}, {0, 1})),
    **dict.fromkeys(("eq", "ne"), ({0}, {-1, 1})),
    **dict.fromkeys(("lt", "ge"), ({-1}, {0, 1})),
    **dict.fromkeys(("le", "gt"), ({-1, 0}, {1})),
}
"""The two ways that an operation can go, by the sign of its first operand less its second."""
MOST_DEPTH, ENOUGH_DIVERGENCES = 12, 3
States = Mapping[Op, np.ndarray]
_INVERSES: dict[str, Callable[[float], float]] = {
    "exp": np.log,
    "exp2": np.log2,
    "log": np.exp,
    "log2": np.exp2,
    "sqrt": np.square,
    "tanh": np.arctanh,
    "neg": np.negative,
    "sigmoid": lambda y: np.log(y / np.float64(1 - y)),
}


@dataclass(frozen=True, eq=False)
class Decision:
    """`op` is as written, and `resolved` has no local names."""

    op: Op
    resolved: Op
    site: Site

    @property
    def signature(self) -> Hashable:
        """The operation and its constant operand, which no schedule step changes."""
        return self.op.name, self.op.dtype, frozenset(arg for arg in self.resolved.args if isinstance(arg, Const))

    @property
    def jumps(self) -> bool:
        """Whether it can turn a small change into a large one, as a minimum or maximum cannot."""
        return self.op.name not in ("min", "max")

    @property
    def on_floats(self) -> bool:
        return self.op.args[0].dtype.is_float

    @property
    def has_two_sides(self) -> bool:
        """False for a step, a test for NaN, and a comparison with a value that no operand can pass."""
        if self.op.name not in ORDERING or self.resolved.args[0] is self.resolved.args[1]:
            return False
        if self.on_floats:
            most = self.op.args[0].dtype.finite_range[1]
            return all(abs(arg.value) < most for arg in self.resolved.args if isinstance(arg, Const))
        # An int8 is never below -128, so no search could take that test both ways.
        (low, high), (other_low, other_high) = (interval(arg, {}) for arg in self.resolved.args)
        possible = set(range(int(np.sign(float(low - other_high))), int(np.sign(float(high - other_low))) + 1))
        return all(side & possible for side in SIDES[self.op.name])


def _decides(op: Op) -> bool:
    source = op.args[0].dtype
    if op.name == "cast":
        # A cast to a float only rounds. One to a bool is a test, and one to an integer may truncate or wrap.
        return not op.dtype.is_float and source is not BOOL and (op.dtype is BOOL or not op.dtype.holds(source))
    return source is not BOOL and (op.name in (*ORDERING, *STEPPING) or (op.name == "div" and source.is_int))


@lru_cache(maxsize=16)
def decisions(func: Func) -> tuple[Decision, ...]:
    """Every decision of a func."""
    found = []
    for site in sites(func):
        for op in parts(site.exprs):
            if isinstance(op, Op) and _decides(op) and reads_memory(resolved := substitute(op, site.values)):
                found.append(Decision(op, resolved, site))
    return tuple(found)


class Boundaries:
    """Works back from the boundary of a decision to input values that land on it: `2 * x + 1 < 7` gives 3."""

    def __init__(self, func: Func) -> None:
        self.stored: dict[Buffer, list[Expr]] = defaultdict(list)
        for site in sites(func):
            if isinstance(site.stmt, Store):
                self.stored[site.stmt.buffer].append(site.resolved[0])

    def of(self, decision: Decision) -> list[float]:
        """Candidates, the likeliest first. Any other data that takes part is assumed to be 0, or 1 in a product."""
        name, args = decision.op.name, decision.resolved.args
        targets: list[float] = [arg.value for arg in args if isinstance(arg, Const)]
        if name == "shr":
            # `x >> n` first steps at 2^n. A narrowing cast steps at the ends of its dtype, and `round` at the halves.
            targets = [1 << min(max(int(shift), 0), 63) for shift in targets]
        elif name == "cast" and decision.op.dtype is not BOOL:
            targets = [1, -1, decision.op.dtype.highest, decision.op.dtype.lowest]
        elif len(args) == 1:
            targets = [0.5, 1.5, -0.5, 2.5] if name == "round" else [1, 0, -1]
        # Breadth first, from each operand back through the arithmetic and the stores that feed it.
        pending = [(arg, target) for target in targets or [0] for arg in args]
        seen: dict[tuple[Expr, float], None] = {}
        for _ in range(MOST_DEPTH):  # a recurrence would go on for ever
            pending = [x for x in dict.fromkeys(pending) if x not in seen and isfinite(x[1]) and reads_memory(x[0])]
            seen |= dict.fromkeys(pending := pending[:64])
            with np.errstate(all="ignore"):
                pending = [earlier for expr, target in pending for earlier in self._invert(expr, target)]
        loaded = [(expr.buffer in self.stored, target) for expr, target in seen if isinstance(expr, Load)]
        # Values of true inputs first, then those of buffers that the func also writes.
        return list(dict.fromkeys(target for _, target in sorted(loaded, key=lambda pair: pair[0])))

    def _invert(self, expr: Expr, target: float) -> Iterator[tuple[Expr, float]]:
        """Each operand of `expr`, with the value that would make `expr` equal `target`."""
        if isinstance(expr, Load):
            yield from ((value, target) for value in self.stored.get(expr.buffer, ()))
            return
        assert isinstance(expr, Op)
        left, right = expr.args[0], expr.args[-1]
        known = next((arg.value for arg in expr.args if isinstance(arg, Const)), None)
        data = right if isinstance(left, Const) else left
        if expr.name in _INVERSES:
            yield left, float(_INVERSES[expr.name](float(target)))
        elif expr.name == "abs":
            yield from ((left, target), (left, -target))
        elif expr.name == "mul" and left is right:
            yield left, float(np.sqrt(float(target)))
        elif expr.name == "sub":
            yield from ((left, target + (known or 0)), (right, (known or 0) - target))
        elif known and expr.name == "add":
            yield data, target - known
        elif known and expr.name == "mul":
            yield data, target / known if expr.dtype.is_float else target // known
        elif known and expr.name in ("div", "floordiv") and (data is left or target):
            yield data, target * known if data is left else known / target
        elif known and expr.name == "shr" and data is left and 0 < known < 64:
            yield data, target * (1 << known)
        else:
            yield from ((arg, target) for arg in expr.args[expr.name in CHOICES :])


class Watch(Extension):
    """Records which way some decisions go in a run: the sign of a comparison, or which step a value is on."""

    def __init__(self, watched: Iterable[Decision]) -> None:
        self.watched = {decision.op for decision in watched}
        self._noted: dict[Op, list[np.ndarray]] = {}

    def start(self) -> None:
        self._noted = {}

    def states(self) -> dict[Op, np.ndarray]:
        """For each decision, a number for each time that it was made, and NaN for lanes that did not make it."""
        return {op: np.concatenate(noted) for op, noted in self._noted.items()}

    def operands(self, op: Op, operands: list[Compute]) -> list[Compute]:
        if op not in self.watched:
            return operands
        values: list[Value] = [None] * len(operands)

        def noting(at: int) -> Compute:
            def run(machine: Machine) -> Value:
                values[at] = operands[at](machine)
                # Operands are evaluated in order, so after the last one all are known.
                if at == len(operands) - 1:
                    state = _state(op, [np.asarray(value) for value in values])
                    state = state if machine.mask is None else np.where(machine.mask, state, np.nan)
                    self._noted.setdefault(op, []).append(np.ravel(state))
                return values[at]

            return run

        return [noting(at) for at in range(len(operands))]


def _state(op: Op, args: Sequence[np.ndarray]) -> np.ndarray:
    if op.name in ORDERING:
        sign = np.subtract(args[0] > args[1], args[0] < args[1], dtype=np.float32)
        return np.where((sign != 0) | (args[0] == args[1]), sign, np.nan)
    # A remainder jumps where its quotient does.
    name = {"mod": "div", "floormod": "floordiv"}.get(op.name, op.name)
    return apply(name, args, op.dtype).astype(np.float64)


def changed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The instances of a decision that went differently in two runs, if they correspond."""
    return np.flatnonzero(np.abs(first - second) > 0 if len(first) == len(second) else [])


class Coverage:
    """What a test must reach before it can call two funcs equal, and what it has reached, at any size.

    Side 0 is the first func, and side 1 the second.
    """

    def __init__(self, funcs: Sequence[Func]) -> None:
        self.funcs, self.decisions = funcs, [decisions(func) for func in funcs]
        self.signs: dict[tuple[int, Op], set[int]] = defaultdict(set)
        self.doubted = False
        """Whether the finite field has failed to vouch for the floats."""
        self.sampled = False
        self.divergences = 0
        """On how many draws a decision went one way in one func and another way in the other."""

    # How the funcs' texts differ

    @cached_property
    def novel(self) -> list[tuple[int, Decision]]:
        """The decisions that stand in a statement that the other func lacks, each with its side."""
        outlines = [{decision.site.outline for decision in own} for own in self.decisions]
        return [(side, x) for side in (0, 1) for x in self.decisions[side] if x.site.outline not in outlines[1 - side]]

    def novel_first(self, side: int) -> list[Decision]:
        """One func's novel decisions, and then all of them."""
        return [*(decision for own, decision in self.novel if own == side), *self.decisions[side]]

    @cached_property
    def new_signatures(self) -> set[Hashable]:
        """The signatures that only one func has."""
        return {x.signature for x in self.decisions[0]} ^ {x.signature for x in self.decisions[1]}

    @property
    def new_jumps(self) -> bool:
        """Whether a novel decision jumps."""
        return any(decision.jumps for _, decision in self.novel)

    @cached_property
    def only_ties(self) -> bool:
        """Whether the funcs are the same but for which way comparisons take ties. Then they round alike."""

        def strict(node: Node) -> Node | None:
            return node.but(name=node.name[0] + "t") if isinstance(node, Op) and node.name in ("le", "ge") else None

        return self.new_jumps and len({rewrite(anonymous(func), strict) for func in self.funcs}) == 1

    @cached_property
    def changed_constant(self) -> bool:
        """Whether each func has an expression that the other has only with other constants."""
        ours, theirs = ({outline(x): outline(x, False) for x in _computed(func)} for func in self.funcs)
        return bool({ours[x] for x in ours.keys() - theirs} & {theirs[x] for x in theirs.keys() - ours})

    @cached_property
    def on_integers(self) -> bool:
        """Whether integers decide or absorb anything. The finite field does not stand in for those."""
        return any(not x.on_floats for own in self.decisions for x in own) or any(map(_absorbs, self.funcs))

    @property
    def has_boundaries(self) -> bool:
        """Whether some inputs can be more telling than others."""
        return any(self.decisions) or self.on_integers

    @cached_property
    def boundaries(self) -> list[float]:
        """Input values at the boundaries of decisions, from each func in turn, with those that only one has first."""
        values = [
            dict.fromkeys(value for decision in self.novel_first(side)[:32] for value in solver.of(decision))
            for side, solver in enumerate(map(Boundaries, self.funcs))
        ]
        ranked = sorted((rank, value) for own in values for rank, value in enumerate(own))
        return sorted(dict.fromkeys(x for _, x in ranked), key=lambda x: x in values[0] and x in values[1])

    # What the runs have reached

    def record(self, side: int, states: States) -> None:
        """Enter a run of one func."""
        for op, state in states.items():
            if op.name in ORDERING and len(seen := self.signs[side, op]) < 3:
                seen.update(sign for sign in (-1, 0, 1) if (state == sign).any())

    def record_divergence(self, first: States, second: States) -> None:
        """Enter a run of both funcs on one draw, if their decisions correspond."""
        if len(self.decisions[0]) == len(self.decisions[1]):
            ops = [(x.op, y.op) for x, y in zip(*self.decisions, strict=True) if x.op in first and y.op in second]
            self.divergences += any(len(changed(first[ours], second[theirs])) for ours, theirs in ops)

    def reached(self) -> int:
        """How many ways the novel decisions have gone, in all."""
        return sum(len(self.signs[side, decision.op]) for side, decision in self.novel)

    def gap(self) -> str | None:
        """Why the runs so far could not have told the funcs apart, if that is so."""
        if not any(self.decisions):
            return None
        for side, decision in self.novel:
            op, seen = decision.op, self.signs[side, decision.op]
            vouched = decision.on_floats and not self.doubted and decision.signature not in self.new_signatures
            # One that a whole run never made is in dead code, but a sample may just have left it out.
            if vouched or not decision.has_two_sides or not (seen or self.sampled):
                continue
            if not all(way & seen for way in SIDES[op.name]):
                return f"no input was found that takes {op} both ways"
            # `<` and `<=` differ only on a tie.
            if op.name in COMPARISONS and 0 not in seen and all(x.op.name != op.name for x in self.decisions[1 - side]):
                return f"no input was found that makes a tie in {op}"
        # A constant can move a boundary by less than any search resolves, so a changed one must be seen to move it.
        if (self.doubted or self.on_integers) and self.divergences < ENOUGH_DIVERGENCES and self.changed_constant:
            return "the programs differ in a constant, and no input was found on which that shows"
        return None


def _computed(func: Func) -> Iterator[Expr]:
    """The whole expressions on data in a func."""
    return (expr for site in sites(func) for expr in site.resolved if isinstance(expr, Op) and reads_memory(expr))


def _absorbs(func: Func) -> bool:
    """Whether an integer reduction can reach a value that later terms do not change, as a product reaches 0."""
    stores = [site.stmt for site in sites(func) if isinstance(site.stmt, Store) and not site.stmt.value.dtype.is_float]
    return any((update := update_of(store)) and update.op in ("and", "or", "mul") for store in stores)
