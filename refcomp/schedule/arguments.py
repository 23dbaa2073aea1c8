"""Reads a user's arguments to a step by the types of its parameters, and writes them back as a trace's text."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np

from refcomp.schedule.index_map import IndexMap
from refcomp.schedule.primitive import Refusal
from refcomp.schedule.primitives.placement import Location
from refcomp.spec.affine import simplify
from refcomp.spec.expr import Buffer, Const
from refcomp.spec.instructions import lookup
from refcomp.spec.ir import Block, For, Func, Instruction
from refcomp.spec.scalar import Scalar
from refcomp.support.errors import InvalidProgram

PLACES = (For, Block, Func, Location)
_WORDS = {For: "a loop", Block: "a block", Func: "the root", IndexMap: "a function", Instruction: "an instruction"}


@dataclass(frozen=True, eq=False)
class Handle:
    """Stands for a loop or a block across steps, until one replaces it. `label` is its name in the trace."""

    kind: type
    label: str

    def __repr__(self) -> str:
        return self.label


class Sample(int):
    """A number that a sampling step drew. The trace names it by `label`."""

    label: str


class Unfit(Exception):
    """An argument is not of its parameter's type."""


Resolver = Callable[[Handle | str, tuple[type, ...]], Any]
"""Finds what a handle or a name stands for, which must be of one of some kinds."""


def read(value: Any, hint: Any, resolve: Resolver) -> Any:
    """`value` as the type `hint`."""
    options = get_args(hint) if get_origin(hint) in (UnionType, Union) else (hint,)
    if (places := tuple(kind for kind in options if kind in PLACES)) and isinstance(value, Handle | str):
        return resolve(value, places)
    value = simplify(value.expr, {}) if isinstance(value, Scalar) else value
    value = value.name if isinstance(value, Buffer) else value.value if isinstance(value, Const) else value
    for option in options:
        kind, items = get_origin(option) or option, get_args(option)
        if kind in (list, tuple) and isinstance(value, list | tuple):
            hints = list(items) if kind is tuple and ... not in items else [items[0]] * len(value)
            if len(hints) == len(value):
                hints = [hint if item is Any else item for item in hints]  # `Any` marks a type that holds itself
                return kind(read(each, item, resolve) for each, item in zip(value, hints, strict=True))
        elif kind is Any or (kind in (NoneType, bool, str, Instruction) and isinstance(value, kind)):
            return value
        elif kind is int and isinstance(value, Integral) and not isinstance(value, bool) and abs(int(value)) < 2**63:
            return int(value)
        elif kind is float and isinstance(value, Real) and not (isinstance(value, int) and abs(value) >= 2**1000):
            return int(value) if isinstance(value, Integral) else float(value)
        elif kind is IndexMap and callable(value):
            return IndexMap(value)
        elif kind is Instruction and isinstance(value, str):
            try:
                return lookup(value)
            except InvalidProgram as error:
                raise Refusal(f"There is an {error}.", "Give the name of an instruction that exists.") from None
    if bool in options and np.isscalar(value) and value in (0, 1):
        return bool(value)
    raise Unfit


def wording(hint: Any) -> str:
    """A type, for a person to read."""
    kind, items = get_origin(hint), get_args(hint)
    if kind in (UnionType, Union):
        return " or ".join(wording(item) for item in items if item is not Location)
    if kind:
        return f"a {kind.__name__} of {', '.join(wording(item) for item in items if item is not ...)}"
    return _WORDS.get(hint) or ("None" if hint is NoneType else hint.__name__)


def text(given: Any, value: Any, label: Callable[[Any], str]) -> str:
    """An argument in Python's syntax, from what the user gave and what was read from it."""
    if isinstance(given, Sample):
        return label(given)
    if isinstance(value, PLACES):
        return label(value)
    if isinstance(value, list | tuple):
        items = ", ".join(text(*pair, label) for pair in zip(given, value, strict=True))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value.name if isinstance(value, Instruction) else value)
