"""Turns Python's own error, from deep within a public function, into one that names the argument at fault."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import wraps
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from refcomp.support.errors import Error

F = TypeVar("F", bound=Callable[..., Any])
_KINDS: dict[str, tuple[Any, str]] = {
    "None": (type(None), "None"),
    "bool": (Integral, "True or False"),
    "int": (Integral, "a whole number"),
    "float": (Real, "a number"),
    "str": (str, "a string"),
    "type": (type, "a class"),
    "Callable": (Callable, "a function"),
    "Mapping": (Mapping, "a dict"),
    "Sequence": (list | tuple | range, "a list"),
    "Iterable": (Iterable, "a list"),
}


def _fault(function: Callable[..., Any], args: Any, named: Any) -> str | None:
    """What is wrong with the first argument that does not fit its annotation, if that is made of the kinds above."""
    signature = inspect.signature(function)
    with suppress(TypeError):  # a missing or unknown argument, which Python names well enough
        for name, value in signature.bind(*args, **named).arguments.items():
            words = re.sub(r"\[.*]", "", str(signature.parameters[name].annotation)).split(" | ")
            if set(words) <= _KINDS.keys() and not any(isinstance(value, _KINDS[word][0]) for word in words):
                return f"{name} must be {' or '.join(_KINDS[word][1] for word in words)}, not {type(value).__name__}"
    return None


def explained(function: F) -> F:
    """Arguments are looked at only after a failure, so a good call pays nothing and refcomp's own bug stays visible."""

    @wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        try:
            return function(*args, **named)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            if fault := _fault(function, args, named):
                raise Error(f"{function.__qualname__.removesuffix('.__init__')}: {fault}") from None
            raise

    return cast(F, call)
