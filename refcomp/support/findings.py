"""What a build's checks have found, as data that can come back from a worker or from the kernel cache."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from refcomp.support import workers

T = TypeVar("T")


class Finding(NamedTuple):
    """A check that found no fault. Its `extent` is "proved", "whole", "sampled" or "undecided"."""

    extent: str
    text: str


Findings = tuple[Finding, ...]
Check = workers.Job[Findings]
"""It raises an error if it finds a fault. Equal checks run once."""


@dataclass
class _Collector:
    found: list[Finding] = field(default_factory=list)
    waiting: dict[Check, None] | None = None


_COLLECTOR: ContextVar[_Collector | None] = ContextVar("findings", default=None)


def note(*found: Finding) -> None:
    """Hand findings to the `collect` around this call. Without one, warn of those that are undecided."""
    if collector := _COLLECTOR.get():
        collector.found += found
        return
    for finding in dict.fromkeys(found):
        if finding.extent == "undecided":
            warnings.warn(finding.text, stacklevel=3)


def submit(check: Check) -> None:
    """Run a check: now, or before the end of a `collect` that is `shared`."""
    if (collector := _COLLECTOR.get()) is None or collector.waiting is None:
        note(*check())
    else:
        collector.waiting[check] = None
        workers.ahead([check], [1])


def collect(work: Callable[[], T], shared: bool = False) -> tuple[T, Findings]:
    """The result of some work, and its findings. Whoever uses the result must `note` them, each time.

    If its checks are `shared`, workers run them while the work goes on.
    """
    token = _COLLECTOR.set(collector := _Collector(waiting={} if shared else None))
    try:
        result = work()
    except Exception:
        _finish(collector)  # the work may have tripped over a fault that one of them names
        raise
    else:
        _finish(collector)
    finally:
        _COLLECTOR.reset(token)
    return result, tuple(dict.fromkeys(collector.found))


def _finish(collector: _Collector) -> None:
    if checks := list(collector.waiting or ()):
        collector.found += (x for found in workers.gather("replaying", checks, [1] * len(checks)) for x in found)
