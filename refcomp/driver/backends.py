"""Finds the back end that a target's name belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module

from refcomp.spec.backend import Backend, Target
from refcomp.support.errors import TargetError
from refcomp.support.locks import lazy_import

BUILT_IN = {"interp": "refcomp.interp", "cpu": "refcomp.jit_cpu", "cuda": "refcomp.jit_cuda"}
"""These are entry points too, but naming them here is quicker, and works in a checkout that is not installed."""


def backend_names() -> Iterator[str]:
    """The name of every back end, which is also the name of its default target. Built-in ones come first."""
    yield from BUILT_IN
    from importlib.metadata import entry_points

    yield from sorted(entry_points(group="refcomp.backends").names - set(BUILT_IN))


def load_backend(name: str) -> Backend:
    """The back end called `name`."""
    try:
        with lazy_import():
            if name in BUILT_IN:
                return import_module(f"{BUILT_IN[name]}.backend").BACKEND
            from importlib.metadata import entry_points

            found = entry_points(group="refcomp.backends")[name].load()
    except Exception as error:  # another package may fail in any way, and must not take the other targets with it
        raise TargetError(f"the {name} back end cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(found, Backend):
        raise TargetError(f"the entry point {name} must name an instance of refcomp.backend.Backend, not {found!r:.80}")
    return found


def find_target(spelling: str) -> tuple[Backend, Target]:
    """The first back end that knows `spelling`, and the target that it names."""
    if not isinstance(spelling, str):
        raise TargetError(f'a target is a name such as "cpu", not {type(spelling).__name__}')
    broken, aliases = "", list[str]()
    for name in [spelling] if spelling in BUILT_IN else backend_names():
        try:
            backend = load_backend(name)
        except TargetError as error:
            if name == spelling:
                raise
            broken += f"; {error}"
            continue
        if (target := backend.target(spelling)) is not None:
            return backend, target
        aliases += backend.aliases
    known = ", ".join([*backend_names(), *aliases])
    raise TargetError(f"unknown target {spelling[:80]!r}; the targets are {known}{broken}")
