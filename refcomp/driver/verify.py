"""`verify`: the gate, given the CPU back end to run large programs whole with."""

from __future__ import annotations

from functools import cache

from refcomp import gate
from refcomp.analysis.faults import unwritten_scratch
from refcomp.driver import compile_func
from refcomp.driver.compiler import Compiler
from refcomp.gate.inputs import has_while
from refcomp.gate.sites import anonymous
from refcomp.gate.subjects import Runner
from refcomp.spec.ir import Func
from refcomp.support.errors import Error


def verify(before: object, after: object) -> gate.Verdict:
    """Whether two funcs, graphs or Schedules are equal over the reals, integers wrapping.

    The verdict's `status` is "proved", "tested", "different" or "undecided". A trap in only one is a difference.
    """
    return gate.verify(before, after, cache(on_host))


def on_host(func: Func) -> Runner | None:
    """A func's strict build for this machine. None if there is none, or if it could hang or hide a trap."""
    if has_while(func) or unwritten_scratch(func):
        return None
    try:
        host = Compiler.create("cpu", strict=True)
        kernel = compile_func(host, host.lower(anonymous(func)))  # the names that a graph gets are not identifiers
    except Error:
        return None
    return lambda arrays, sizes: kernel(*arrays, **sizes)
