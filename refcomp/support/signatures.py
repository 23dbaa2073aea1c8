"""Checks the arguments of a public function against its annotations, before the function runs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from numbers import Integral, Real
from types import NoneType
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np

from refcomp.support.errors import Error

P = ParamSpec("P")
T = TypeVar("T")


class _Kind(NamedTuple):
    classes: tuple[type, ...]
    words: str


_KINDS = {
    "None": _Kind((NoneType,), "None"),
    "bool": _Kind((Integral, np.bool_, NoneType), "True or False"),
    "int": _Kind((Integral,), "a whole number"),
    "float": _Kind((Real,), "a number"),
    "str": _Kind((str,), "a string"),
    "type": _Kind((type,), "a class"),
    "Callable": _Kind((Callable,), "a function"),  # type: ignore[arg-type]  # to mypy it is no class
    "Mapping": _Kind((Mapping,), "a dict"),
    "Sequence": _Kind((list, tuple, range), "a list"),
    "Iterable": _Kind((Iterable,), "a list"),
}
"""Python's own kinds. A function checks for one of refcomp's classes itself, since it can say how to get one."""


def _kind(annotation: str) -> _Kind | None:
    """What an annotation accepts, if it is a union of the kinds above. The items of a container are not looked at.

    It is read as text, since a class that it names may be imported for the type checker alone.
    """
    while (bare := re.sub(r"\[[^][]*]", "", annotation)) != annotation:
        annotation = bare
    if not set(names := annotation.split(" | ")) <= _KINDS.keys():
        return None
    classes = [each for name in names for each in _KINDS[name].classes]
    return _Kind(tuple(classes), " or ".join(_KINDS[name].words for name in names))


def check_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Raise an Error that names the first argument of the wrong kind. What the function itself raises is left alone."""
    params = inspect.signature(function).parameters.values()
    positional = [x.name for x in params if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    single = [x for x in params if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    kinds = {x.name: _kind(str(x.annotation)) for x in single}
    title = function.__qualname__.removesuffix(".__init__")

    @wraps(function)
    def call(*args: P.args, **named: P.kwargs) -> T:
        for name, value in (*zip(positional, args, strict=False), *named.items()):
            if (kind := kinds.get(name)) and not isinstance(value, kind.classes):
                raise Error(f"{title}: {name} must be {kind.words}, not {type(value).__name__}")
        return function(*args, **named)

    return call
