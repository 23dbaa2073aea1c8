"""A user's own space: a function that schedules a func, and asks for its decisions."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from numbers import Integral

from refcomp.schedule import Schedule
from refcomp.schedule.arguments import Invocation
from refcomp.schedule.handles import Handle
from refcomp.schedule.primitive import Primitive
from refcomp.spec.backend import Choice, Decisions
from refcomp.spec.expr import Const
from refcomp.spec.ir import Func
from refcomp.support.errors import Error
from refcomp.support.signatures import check_arguments

MOST_SPLITS = 1 << 16
MOST_ITERATIONS = 1 << 40
MOST_DRAWS = 512
_NOMINAL_EXTENT = 64
"""What the splits of a loop whose extent is not fixed are chosen for."""
POLICIES = ("factors", "power2", "verbose", "candidate")
Template = Callable[[Schedule, "Config"], object]
"""It takes steps in the schedule that it is given, or returns another of the same func."""


class Split(list[int]):
    """The extents of a split's loops, outermost first. `size` is AutoTVM's name for them."""

    size = property(lambda self: self)


def _inner_factors(extent: int, count: int, policy: str, most: int) -> Iterator[tuple[int, ...]]:
    """Every choice of `count` inner extents. A power of two need not divide, and then the split pads."""
    if not count:
        yield ()
        return
    low = [n for n in range(1, math.isqrt(extent) + 1) if extent % n == 0] if policy != "power2" else []
    powers = [1 << n for n in range((2 * extent - 1).bit_length())] if policy != "factors" else []
    for last in sorted(n for n in {*low, *(extent // n for n in low), *powers} if n <= most):
        yield from ((*rest, last) for rest in _inner_factors(-(-extent // last), count - 1, policy, most))


class Config:
    """What a template asks for its decisions. Outside tuning, `Config()` gives each knob's first choice."""

    def __init__(self, decisions: Decisions | None = None, sch: Schedule | None = None) -> None:
        self._decisions, self._sch = decisions or Decisions(), sch

    @check_arguments
    def define_knob(self, name: str, choices: Iterable[Choice]) -> Choice:
        """One of `choices`. Each is known by its `str`, and the search learns from the numbers in that."""
        if name in self._decisions.taken:
            raise Error(f"the knob {name!r} is defined twice")
        if not 0 < len(choices := list(islice(choices, MOST_SPLITS + 1))) <= MOST_SPLITS:
            raise Error(f"the knob {name!r} has {f'more than {MOST_SPLITS:,}' if choices else 'no'} choices")
        return self._decisions.take(name, choices)

    @check_arguments
    def define_split(
        self,
        name: str,
        loop: Handle | str | int,
        num_outputs: int = 2,
        policy: str = "factors",
        filter: Callable[[Split], object] | None = None,
        max_factor: int | None = None,
        candidate: Sequence[Sequence[int]] | None = None,
    ) -> Split:
        """Factors for `sch.split`, of a loop or an extent. The first is None for a loop whose extent is not fixed."""
        if policy not in POLICIES or (policy == "candidate" and not candidate) or not 1 <= num_outputs <= 8:
            raise Error(f"the split {name!r} needs 1 to 8 outputs, and candidates or a policy of {POLICIES[:3]}")
        extent = loop if isinstance(loop, Integral) or not self._sch else self._sch.get(loop).extent
        extent = extent.value if isinstance(extent, Const) else extent
        fixed = isinstance(extent, Integral)
        length = max(int(extent), 1) if isinstance(extent, Integral) else _NOMINAL_EXTENT
        if length > MOST_ITERATIONS:
            raise Error(f"the split {name!r} is of {length:,} iterations, and the limit is {MOST_ITERATIONS:,}")
        inner = _inner_factors(length, num_outputs - 1, policy if fixed else "power2", max(max_factor or 2 * length, 1))
        splits: list[Split] = []
        for given in candidate or ((-1, *rest) for rest in islice(inner, MOST_SPLITS + 1)):
            whole = isinstance(given, list | tuple) and all(isinstance(n, Integral) for n in given)
            if not whole or sum(n < 1 for n in given) > min(given.count(-1), 1):
                raise Error(f"the split {name!r} takes positive factors and at most one -1, not {given}")
            # A -1 makes the product negative, so this is the ceiling of length over the other factors.
            parts = [n if n > 0 else -(length // math.prod(given)) for n in given[1:]]
            splits.append(Split([-(-length // math.prod(parts)) if fixed else None, *parts]))  # type: ignore[list-item]
        kept = [split for split in splits if not filter or filter(split)]
        if not kept:
            label = getattr(filter, "__name__", filter)
            warnings.warn(f"the filter {label} of {name!r} leaves no split of {length}, so it is ignored", stacklevel=3)
        return self.define_knob(name, kept or splits)


class _Sampling(Schedule):
    """A schedule in which a sampling step is a knob, among the decisions that it is seen to draw."""

    decisions: Decisions
    within_build = True

    def _take(self, primitive: Primitive, /, *args: object, **named: object) -> object:
        names = list(primitive.signature.parameters)
        if "random" in names and named.get("decision") is None and len(args) < len(names) - 2:
            # A step does not list its decisions, so it is drawn from until new ones have stopped coming.
            drawn: dict[str, object] = {}
            misses, patience = 0, 4 if primitive.name == "sample_compute_location" else 32  # that one draws by proofs
            for seed in range(MOST_DRAWS):
                self.seed(seed)
                decision = Invocation(primitive, self.func, args, named).apply(self._handles, self._random).decision
                misses = misses + 1 if str(decision) in drawn else 0
                drawn.setdefault(str(decision), decision)
                if misses > patience * len(drawn) ** 0.5:
                    break
            name = f"{primitive.name}_{sum(name.startswith('sample_') for name in self.decisions.taken)}"
            named["decision"] = self.decisions.take(name, drawn.values())
        return super()._take(primitive, *args, **named)


def apply_template(template: Template, func: Func, strict: bool, decisions: Decisions) -> Schedule:
    """The schedule that a template makes with some decisions. Its steps are proved, and not replayed."""
    sch = _Sampling(func, strict=strict, replay=False)
    sch.decisions = decisions
    made = template(sch, Config(decisions, sch))
    if isinstance(made, Schedule) and made is not sch:
        if made.trace.start.but(name=func.name) != func:
            raise Error("a template may only return a Schedule of the func that is being tuned")
        sch = _Sampling(func, strict=strict, replay=False)
        sch.run(made.trace)
    return sch
