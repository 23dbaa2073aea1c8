"""The gate: compares two programs, or a program and what a kernel made of its arguments."""

from __future__ import annotations

import difflib
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from refcomp.analysis.faults import unwritten_scratch
from refcomp.gate.compare import compare
from refcomp.gate.decisions import Coverage
from refcomp.gate.differences import different_bits, witness_of
from refcomp.gate.evidence import Evidence, Settled, Terms
from refcomp.gate.inputs import Draw
from refcomp.gate.sampling import Slice, choose_sample, extent_of
from refcomp.gate.subjects import Arrays, Compile
from refcomp.gate.verdict import Verdict, Witness
from refcomp.interp.program import IEEE, Program
from refcomp.spec.ir import Func
from refcomp.spec.limits import bounded
from refcomp.spec.validity import validate
from refcomp.support import progress
from refcomp.support.errors import CompilerBug, Error, Trap
from refcomp.support.locks import exclusive

__all__ = ["Verdict", "Witness", "beyond_rounding", "match", "replay", "trap_unwritten", "verify"]

REPLAY = Terms(exact=True, trusts_first=True, budget=1 << 21, refusal=1 << 29)
VERIFY = Terms(exact=False, trusts_first=False, budget=1 << 24, refusal=1 << 31)
MATCH_BUDGET = 1 << 25
SHOWN_LINES = 40


@progress.doing("verifying")
@exclusive()
@bounded()
def verify(before: Any, after: Any, compile: Compile | None = None) -> Verdict:
    """`refcomp.verify`, which passes in the compiler that large programs are run whole with."""
    programs = [getattr(program, "func", program) for program in (before, after)]
    for program in programs:
        if isinstance(program, Func):
            validate(program)
    funcs, terms = _as_funcs(programs, replace(VERIFY, compile=compile))
    return compare(*funcs, terms)


@progress.doing("replaying a step")
def replay(before: Any, after: Any, exact: bool, what: str, compile: Compile | None = None) -> Verdict:
    """Check the step `what`, and raise a CompilerBug if it changed the bits or, unless `exact`, the value.

    It warns if the verdict is undecided, as when `before` traps on every input or is too large to interpret.
    With a way to `compile` both, large programs run whole to choose the sample.
    """
    funcs, terms = _as_funcs([before, after], replace(REPLAY, exact=exact, compile=compile))
    if (verdict := compare(*funcs, terms)).witness:
        changed = f"{what} changed the {'bits' if exact else 'meaning'} of {before.name}"
        raise CompilerBug(f"{changed}: {verdict.witness}\n{_reproducer(before, after)}")
    if not verdict:
        warnings.warn(f"the replay of {what} in {before.name} is {verdict}", stacklevel=2)
    return verdict


@progress.doing("matching against the interpreter")
@exclusive()
def match(
    func: Func,
    before: Arrays,
    after: Arrays,
    sizes: Mapping[str, int] | None = None,
    suspects: Callable[[], Mapping[int, int]] = dict,
) -> Verdict:
    """Whether the interpreter, too, turns the arguments `before` into `after`, bit for bit.

    If there has to be a sample, `suspects` may name an element of each output, by flat index, that it must hold.
    """
    sizes = {var.name: size for var in func.sizes if (size := (sizes or {}).get(var.name)) is not None}
    program = _program(func, tuple(sizes.items()))
    too_long = program.plan.cost.work > MATCH_BUDGET
    part = _matched(program, tuple(suspects().items())) if too_long else Slice(program, None)
    shapes = [part.program.plan.shape(param) for param in func.params]
    given, got = ([np.ravel(x).reshape(shape) for x, shape in zip(xs, shapes, strict=True)] for xs in (before, after))
    how = "the kernel against the interpreter, bit for bit" + (f"; {extent_of(part.wanted)}" if part.wanted else "")
    try:
        expected = part.run(given, IEEE, None)
        differs = [different_bits(x, expected[at]) & (part.wanted or {}).get(at, True) for at, x in enumerate(got)]
        found = {at: np.asarray(mask) for at, mask in enumerate(differs) if mask.any()}
        witness = witness_of(func, given, sizes, "the given", found, got, expected) if found else None
    except Trap as trap:
        witness = replace(witness_of(func, given, sizes, "the given", {}), trap=f"the interpreter traps: {trap}")
    return Verdict("different" if witness else "tested", how, not witness, witness, part.wanted is not None)


@progress.doing("looking for reads of unwritten scratch")
@exclusive()
def trap_unwritten(func: Func, arguments: Arrays | None, sizes: Mapping[str, int]) -> None:
    """Raise a Trap if a call of `func` reads scratch that it has not written, or warn if that cannot be told.

    Lowering zeroes such scratch, so no match would see it. Unless a proof rules it out, the func is interpreted whole.
    """
    if not (doubtful := _unwritten_scratch(func)):
        return
    program = _program(func, tuple((var.name, sizes[var.name]) for var in func.sizes))
    if arguments is None or program.plan.cost.work > VERIFY.refusal:
        names = ", ".join(buffer.name for buffer in doubtful)
        warnings.warn(f"it is undecided whether {func.name} reads {names} before writing it", stacklevel=2)
        return
    given = [np.reshape(array, program.plan.shape(param)) for array, param in zip(arguments, func.params, strict=True)]
    Slice(program, None).run(given, IEEE, None)


_unwritten_scratch = lru_cache(maxsize=256)(unwritten_scratch)


@exclusive()
def beyond_rounding(before: Func, after: Func, arguments: Arrays, sizes: Mapping[str, int]) -> bool:
    """Whether two funcs' results on some arguments are further apart than their error bounds allow."""
    evidence = Evidence((before, after), sizes, replace(REPLAY, exact=False), Coverage((before, after)))
    try:
        with np.errstate(all="ignore"):
            evidence.bound(Draw("the given", lambda: list(arguments)))
    except Settled:
        return True
    return evidence.faint is not None


@lru_cache(maxsize=16)
def _program(func: Func, sizes: tuple[tuple[str, int], ...]) -> Program:
    return Program(func, dict(sizes))


@lru_cache(maxsize=16)
def _matched(program: Program, suspects: tuple[tuple[int, int], ...]) -> Slice:
    return Slice(program, choose_sample(program.plan, MATCH_BUDGET, dict(suspects)))


def _as_funcs(programs: Sequence[Any], terms: Terms) -> tuple[tuple[Func, Func], Terms]:
    """A graph becomes a func of its inputs, outputs and constants. A func beside it gets the constants too."""
    if graphs := [program for program in programs if not isinstance(program, Func)]:
        from refcomp.gate.graphs import as_funcs
        from refcomp.spec.graph import Graph

        for graph in graphs:
            if not isinstance(graph, Graph):
                raise Error(f"only a func, a Schedule or one graph can be compared, not {type(graph).__name__}")
        funcs, constants = as_funcs(graphs)
        extra, terms = tuple(funcs[0].params[at] for at in constants), replace(terms, constants=constants)
        terms = replace(terms, folded=len({func.lowered for func in funcs}) > 1)
        programs = [x.but(params=x.params + extra) if isinstance(x, Func) else funcs.pop(0) for x in programs]
    card = {key: value for func in programs for key, value in func.notes if key == "arch"}
    if card:  # a func that names no GPU runs on the other's, since tensor cores round differently on each
        programs = [func.with_notes(card | dict(func.notes)) for func in programs]
    return (programs[0], programs[1]), terms


def _reproducer(before: Any, after: Any) -> str:
    """What changed, and the files that show it again."""
    texts = str(before), str(after)
    old, new = (text.splitlines() for text in texts)
    lines = list(difflib.unified_diff(old, new, "before", "after", lineterm="", n=2))
    if len(lines) > SHOWN_LINES:
        lines[SHOWN_LINES:] = ["..."]
    with suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix="refcomp-bug-"))
        paths = [folder / "before.tvmscript", folder / "after.tvmscript"]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text + "\n", encoding="utf-8")
        lines.append(f"To reproduce: refcomp verify {paths[0]} {paths[1]}")
    return "\n".join(lines)
