"""The ordinary inputs that programs are compared on. They are seeded, so a verdict can be repeated."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import ml_dtypes
import numpy as np

from refcomp.gate.numbers import HALF
from refcomp.spec.access import accesses
from refcomp.spec.addresses import shape_at
from refcomp.spec.arithmetic import evaluate
from refcomp.spec.dtypes import BOOL, DType
from refcomp.spec.expr import Buffer, Load, Op, Var
from refcomp.spec.ir import Func, While, statements_of
from refcomp.spec.node import find

KINDS = ("signed", "random", "special")
ORDERED_KINDS = ("rising", "falling", "one-spike")
"""For programs that pick among values: negative with each row's last the largest, the opposite, and one large value."""
FIELD = "finite-field"
PERIOD = 65521
"""Larger inputs repeat after this many elements. It is prime, so that no two rows are alike."""

Limit = int | tuple[float, ...] | None
Limits = tuple[Limit, ...]
"""For each parameter, a number that its integers stay below and not under 0, or the values to draw from, or None."""


@dataclass(frozen=True, eq=False)
class Draw:
    """Contents for every parameter, made on demand. Outcomes on a draw that has a `key` are worth keeping."""

    kind: str
    make: Callable[[], list[np.ndarray]]
    key: Hashable = None


def elements(buffers: Sequence[Buffer], sizes: Mapping[Var, int]) -> int:
    """How many elements some buffers hold."""
    named = {var.name: size for var, size in sizes.items()}
    return sum(prod(shape_at(buffer, named)) for buffer in buffers)


@lru_cache(maxsize=64)
def picks_by_order(func: Func) -> bool:
    """Whether the func takes a minimum or maximum of data, or compares it."""
    stores = [access.stmt for access in accesses(func) if access.writes]
    choosing = [node for node in find(stores, Op) if node.name in ("min", "max", "lt", "le", "gt", "ge")]
    conditions = [condition for access in accesses(func) for condition in access.conditions]
    return bool(find([*choosing, *conditions], Load))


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
    return repeated(flat, shape)


def repeated(flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A read-only input that holds `flat` as often as it fits."""
    array = (flat if len(flat) == prod(shape) else np.resize(flat, prod(shape))).reshape(shape)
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
        return rng.choice(held, count).astype(dtype.numpy)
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
