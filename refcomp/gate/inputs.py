"""The sizes and inputs that programs are compared on. They are seeded, so a verdict can be repeated."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import cycle, repeat
from math import prod

import ml_dtypes
import numpy as np

from refcomp.gate.numbers import HALF
from refcomp.spec.access import accesses
from refcomp.spec.addresses import shape_at
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import BOOL, INDEX, DType
from refcomp.spec.expr import COMPARISONS, Buffer, Const, Load, Op, Var, sizes_in
from refcomp.spec.ir import Func, While, statements_of
from refcomp.spec.node import find

KINDS = ("signed", "random", "special")
ORDERED_KINDS = ("rising", "falling", "one-spike")
"""For programs that pick among values: negative with each row's last the largest, the opposite, and one large value."""
BORDERLINE = "borderline"
"""Many ties, and values at and beside the constants that the programs compare data with."""
FIELD = "finite-field"
PERIOD = 65521
"""Larger inputs repeat after this many elements. It is prime, so that no two rows are alike."""
MOST_AT_BOUND = 1 << 22

Limit = int | tuple[float, ...] | None
Limits = tuple[Limit, ...]
"""For each parameter, a number that its integers stay below and not under 0, or the values to draw from, or None."""


def size_choices(sizes: Sequence[Var], params: Sequence[Buffer], more: Sequence[int] = ()) -> list[dict[str, int]]:
    """The least sizes and two odd ones that are unlike each other; then the bounds and `more`, if those are small."""

    def near(aims: Iterable[int]) -> dict[Var, int]:
        return {var: min(max(aim, var.least), var.bound or 0) for var, aim in zip(sizes, aims, strict=False)}

    choices = [near(aims) for aims in (repeat(0), range(5, 1 << 16, 2), cycle(range(67, 18, -6)))]
    for larger in (near(repeat(aim)) for aim in (1 << 63, *more)):
        if max(larger.values(), default=0) <= 4096 and elements(params, larger) <= MOST_AT_BOUND:
            choices.append(larger)
    distinct = {tuple(choice.values()): choice for choice in choices}
    return [{var.name: size for var, size in choice.items()} for choice in distinct.values()]


def turning_sizes(funcs: Sequence[Func]) -> tuple[int, ...]:
    """Sizes at which loops may act otherwise: one of whole tiles, and one past the constants that sizes meet."""
    met = [node for node in find(funcs, Op) if sizes_in(node)]
    found = {abs(arg.value) for node in met for arg in node.args if isinstance(arg, Const) and arg.dtype is INDEX}
    return 64, *sorted(value + 1 for value in found if 67 <= value < 4096)[-1:]


def elements(buffers: Sequence[Buffer], sizes: Mapping[Var, int]) -> int:
    """How many elements some buffers hold."""
    return sum(prod(shape_at(buffer, sizes)) for buffer in buffers)


@lru_cache(maxsize=64)
def picks_by_order(func: Func) -> bool:
    """Whether the func takes a minimum or maximum of data, or compares it."""
    stores = [access.stmt for access in accesses(func) if access.writes]
    choosing = [node for node in find(stores, Op) if node.name in ("min", "max", "lt", "le", "gt", "ge")]
    conditions = [condition for access in accesses(func) for condition in access.conditions]
    return bool(find([*choosing, *conditions], Load))


def borders(funcs: Sequence[Func]) -> tuple[float, ...]:
    """The values of BORDERLINE inputs, or none if nothing turns on data."""
    choices = [node for node in find(funcs, Op) if node.name in ("min", "max", *COMPARISONS)]
    choices = [node for node in choices if node.args[0].dtype is not INDEX or find(node, Load)]
    found = {arg.value for node in choices for arg in node.args if isinstance(arg, Const)}
    near = {value + step for value in found if abs(value) < 1 << 15 or type(value) is int for step in (-1, 0, 1)}
    return tuple(sorted(near | {-1, 1, 2})) if choices else ()


def limit_ladder(func: Func, sizes: Mapping[Var, int]) -> Iterator[Limits]:
    """Ever narrower ranges for the integer inputs, for a func that uses them as indices or to end a loop."""
    steering: dict[Buffer, int] = {}
    smallest = 8
    for access in accesses(func):
        for index, extent in zip(access.indices, access.buffer.shape, strict=True):
            if not access.is_static(index):
                size = max(evaluate(extent, sizes), 1)
                smallest = min(smallest, size)
                for load in find(index, Load):
                    steering[load.buffer] = min(steering.get(load.buffer, size), size)
    integers = [param.dtype.is_int for param in func.params]
    endless = any(integers) and has_while(func)
    if not endless:
        yield tuple(steering.get(param) for param in func.params)
    never_zero: Limits = ((1, 2, 3, 5, 6),) if endless else ()
    for limit in (smallest, *never_zero, min(smallest, 2), 1) if any(integers) else ():
        yield tuple(limit if integer else None for integer in integers)


def draw(shape: tuple[int, ...], dtype: DType, kind: str, limit: Limit, seed: int) -> np.ndarray:
    """A read-only input."""
    count = prod(shape)
    if dtype.is_float and kind in ("rising", "falling"):
        flat = (np.linspace(-2, -0.5, count) * (1 if kind == "rising" else -1)).astype(dtype.numpy)
    else:
        flat = _pattern(min(count, PERIOD), dtype, kind, limit, seed)
    array = (flat if len(flat) == count else np.resize(flat, count)).reshape(shape)
    array.flags.writeable = False
    return array


@lru_cache(maxsize=256)
def _pattern(count: int, dtype: DType, kind: str, limit: Limit, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, *kind.encode()])
    if dtype is BOOL:
        return rng.random(count) < {"rising": 0.02, "falling": 0.98}.get(kind, 0.5)
    if dtype.is_float and kind == FIELD:
        return rng.integers(-HALF, HALF + 1, count)
    if isinstance(limit, tuple):
        held = np.array([value for value in limit if dtype.lowest <= value <= dtype.highest], object)
        return rng.choice(held, count).astype(np.float64 if dtype.is_float else object).astype(dtype.numpy)
    if dtype.is_int and limit is not None:
        distinct = kind != "random" and limit < 1 << 20  # a scatter may need its indices to differ
        flat = rng.permutation(max(count, limit))[:count] if distinct else rng.integers(0, limit, count)
        return (flat % min(limit, int(dtype.highest) + 1, 1 << 62)).astype(dtype.numpy)
    flat = (_floats if dtype.is_float else _integers)(rng, count, dtype, kind).astype(dtype.numpy)
    if kind == "special":
        chosen = rng.random(count) < min(0.3, 2 / (count + 1) ** 0.5)  # sparse, so that not every sum is NaN
        flat[chosen] = rng.choice(specials(dtype), int(chosen.sum()))
    if kind == "one-spike" and count:
        flat[rng.integers(count)] = 100
    return flat


def _floats(rng: np.random.Generator, count: int, dtype: DType, kind: str) -> np.ndarray:
    return rng.uniform(0.25, 1.75, count) if kind == "random" else rng.standard_normal(count)


def _integers(rng: np.random.Generator, count: int, dtype: DType, kind: str) -> np.ndarray:
    if kind in ("random", FIELD):
        return rng.integers(int(dtype.lowest), int(dtype.highest), count, dtype.numpy, endpoint=True)
    if kind in ("rising", "falling"):
        ramp = np.arange(count, 0, -1) * min(int(dtype.highest), count) // max(count, 1)
        return -ramp - (ramp == 0) if kind == "rising" else ramp + (ramp == 0)
    return rng.integers(-9 if dtype.is_signed else 0, 10, count)


def specials(dtype: DType) -> np.ndarray:
    """The values at the edges of a dtype."""
    if not dtype.is_float:
        return np.array([0, 1, dtype.lowest, dtype.highest, -dtype.is_signed, dtype.bits], dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    ends = [0.0, 1.0, 0.5, np.inf, float(info.max), float(info.tiny), float(info.smallest_subnormal)]
    return np.array([np.nan, *ends, *(-end for end in ends)], dtype.numpy)


@lru_cache(maxsize=64)
def has_floats(func: Func) -> bool:
    """Whether anything in the func can round."""
    return any(buffer.dtype.is_float for buffer in func.params) or any(op.dtype.is_float for op in find(func, Op))


def has_while(func: Func) -> bool:
    """Whether the func might never end."""
    return bool(statements_of(func, While))
