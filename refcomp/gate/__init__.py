"""The gate: differential testing of two programs, or of a program and what a kernel made of its arguments.

- `compare` is the plan of a test, and `tester` runs both sides on each input and keeps the verdict.
- `inputs` and `sizes` generate the inputs. `search` directs them at the branches that `coverage` finds.
- `numbers` tells rounding from a change of meaning, by polynomial identity testing and by error bounds.
- `slicing` cuts a program that is too large to interpret down to a sample of its outputs, with the sets of `marks`.
"""

from __future__ import annotations

import difflib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refcomp.analysis.faults import unwritten_scratch
from refcomp.gate.compare import compare
from refcomp.gate.coverage import Coverage
from refcomp.gate.inputs import Draw, elements
from refcomp.gate.sizes import usual_sizes
from refcomp.gate.slicing import choose_sample
from refcomp.gate.subjects import Arrays, Compile, Subject, whole
from refcomp.gate.tester import Decided, Policy, Tester
from refcomp.gate.verdict import Outcome, Pair, Verdict, Witness
from refcomp.interp.program import STEP_LIMIT, Program, TooSlow
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Func
from refcomp.spec.limits import bounded
from refcomp.spec.validity import validate
from refcomp.support import findings, progress
from refcomp.support.errors import CompilerBug, Error, Trap
from refcomp.support.findings import Finding
from refcomp.support.locks import compiling, lazy_import

__all__ = ["Verdict", "Witness", "beyond_rounding", "match", "replay", "replay_if_quick", "replay_steps"]
__all__ += ["trap_unwritten", "verify"]

REPLAY = Policy(exact=True, trusts_first=True, budget=1 << 21, ceiling=1 << 29)
VERIFY = Policy(exact=False, trusts_first=False, budget=1 << 24, ceiling=1 << 31)
MATCH_BUDGET = 1 << 25
QUICK_STEPS, QUICK_ELEMENTS = 2500, 1 << 22
SHOWN_LINES = 40


@progress.doing("verifying")
@compiling()
@bounded()
def verify(before: object, after: object, compile: Compile | None = None) -> Verdict:
    """`refcomp.verify`, which passes in the compiler that large programs are run whole with."""
    programs: list[Func | Graph] = []
    for program in (getattr(each, "func", each) for each in (before, after)):
        if isinstance(program, Func):
            validate(program)
        elif not isinstance(program, Graph):
            raise Error(f"only a func, a Schedule or one graph can be compared, not {type(program).__name__}")
        programs.append(program)
    return _compare(programs, replace(VERIFY, compile=compile))


@progress.doing("replaying a step")
def replay(
    before: Func | Graph, after: Func | Graph, exact: bool, what: str, compile: Compile | None = None
) -> Verdict:
    """Check the step `what`, and raise a CompilerBug if it changed the bits or, unless `exact`, the value.

    It warns if the verdict is undecided, as when `before` traps on every input or is too large to interpret.
    With a way to `compile` both, large programs run whole to choose the sample.
    """
    return _judge(_compare([before, after], replace(REPLAY, exact=exact, compile=compile)), before, after, exact, what)


@progress.doing("replaying steps")
def replay_steps(start: Func, steps: Iterable[tuple[str, Func, bool]]) -> None:
    """`replay` for some steps, each given as its name, the func after it, and whether it is exact.

    A run of exact steps is replayed end to end, and so is a run of rounding ones. The two kinds stay apart, since only
    bits can show that an exact step has rounded. A run goes step by step only if it is not found equal.
    """
    for exact, group in groupby(_changes(start, steps), lambda change: change.exact):
        run = list(group)
        names = run[0].what if len(run) == 1 else f"{run[0].what} to {run[-1].what}"
        first, last = run[0].before, run[-1].after
        verdict = _compare([first, last], replace(REPLAY, exact=exact))
        for change in run if len(run) > 1 and not verdict else ():
            replay(*change)
        if verdict or verdict.witness or len(run) == 1:
            _judge(verdict, first, last, exact, names)


class _Change(NamedTuple):
    before: Func
    after: Func
    exact: bool
    what: str


def _changes(before: Func, steps: Iterable[tuple[str, Func, bool]]) -> Iterator[_Change]:
    for what, after, exact in steps:
        if after != before:
            yield _Change(before, after, exact, what)
        before = after


def _judge(verdict: Verdict, before: Func | Graph, after: Func | Graph, exact: bool, what: str) -> Verdict:
    if verdict.witness:
        changed = f"{what} changed the {'bits' if exact else 'meaning'} of {before.name}"
        raise CompilerBug(f"{changed}: {verdict.witness}\n{_reproducer(before, after)}")
    findings.note(Finding(verdict.extent, f"the replay of {what} in {before.name} is {verdict}"))
    return verdict


def replay_if_quick(before: Func, after: Func, exact: bool, what: str) -> Verdict | None:
    """`replay`, or None if the buffers are too large or the serial loops too long for a person to wait for it."""
    for func in (before, after):
        for sizes in usual_sizes(sorted({*before.sizes, *after.sizes}, key=lambda var: var.name), before.params):
            if elements(func.params, sizes) > QUICK_ELEMENTS:
                return None
            plan = whole(func, *((var.name, size) for var, size in sizes.items())).program.plan
            if plan.cost.steps > QUICK_STEPS or elements(list(plan.placements), sizes) > 4 * QUICK_ELEMENTS:
                return None
    limit = STEP_LIMIT.set(QUICK_STEPS)
    try:
        return replay(before, after, exact, what)
    except TooSlow:
        return None
    finally:
        STEP_LIMIT.reset(limit)


@progress.doing("matching against the interpreter")
@compiling()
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
    subject = whole(func, *sizes.items())
    if subject.program.plan.cost.work > MATCH_BUDGET:
        subject = _sampled(subject, *suspects().items())
    given, got = (list(map(np.reshape, arrays, subject.shapes)) for arrays in (before, after))
    try:
        expected = Outcome(subject.run(given))
    except Trap as trap:
        expected = Outcome(trap=trap)
    # The inputs are compared too, in full, unless they are the very same arrays: a kernel must leave them alone.
    touched = [at for at, param in enumerate(func.params) if param in func.outputs or after[at] is not before[at]]
    compared = {at: (subject.sample or {}).get(at, slice(None)) for at in touched}
    pair = Pair(Draw("the given", given.copy), [Outcome(got), expected], compared)
    fault = f"the interpreter traps: {expected.trap}" if expected.trap else pair.differs
    witness = pair.witness(func, sizes, fault) if expected.trap or pair.differs.any() else None
    how = "; ".join(["the kernel against the interpreter, bit for bit", *subject.extent])
    return Verdict("different" if witness else "tested", how, not witness, witness, bool(subject.extent))


@lru_cache(maxsize=16)
def _sampled(subject: Subject, *suspects: tuple[int, int]) -> Subject:
    sample = choose_sample(subject.program.plan, MATCH_BUDGET, dict(suspects))
    return Subject(Program(subject.func, subject.sizes), sample)


@progress.doing("looking for reads of unwritten scratch")
@compiling()
def trap_unwritten(func: Func, arguments: Arrays | None, sizes: Mapping[str, int]) -> None:
    """Raise a Trap if a call of `func` reads scratch that it has not written, or warn if that cannot be told.

    Lowering zeroes such scratch, so no match would see it. Unless a proof rules it out, the func is interpreted whole.
    """
    if not (doubtful := _unwritten_scratch(func)):
        return
    subject = whole(func, *((var.name, sizes[var.name]) for var in func.sizes))
    if arguments is None or subject.program.plan.cost.work > VERIFY.ceiling:
        names = ", ".join(buffer.name for buffer in doubtful)
        findings.note(Finding("undecided", f"it is undecided whether {func.name} reads {names} before writing it"))
    else:
        subject.run(list(map(np.reshape, arguments, subject.shapes)))


_unwritten_scratch = lru_cache(maxsize=256)(unwritten_scratch)


@compiling()
def beyond_rounding(before: Func, after: Func, arguments: Arrays, sizes: Mapping[str, int]) -> bool:
    """Whether two funcs' results on some arguments are further apart than their error bounds allow."""
    tester = Tester(Coverage((before, after)), dict(sizes), replace(REPLAY, exact=False))
    try:
        with np.errstate(all="ignore"):
            tester.check_bounds(tester.run(Draw("the given", lambda: list(arguments))))
    except Decided:
        return True
    return tester.subtle is not None


def _compare(programs: Sequence[Func | Graph], policy: Policy) -> Verdict:
    """A graph becomes a func of its inputs, outputs and constants. A func beside it gets the constants too."""
    funcs = [program for program in programs if isinstance(program, Func)]
    if graphs := [program for program in programs if isinstance(program, Graph)]:
        with lazy_import():  # it needs the operators, which are slow to import
            from refcomp.gate.graphs import as_funcs
        chains, constants = as_funcs(graphs)
        policy = replace(policy, constants=constants, folded=len({func.lowered for func in chains}) > 1)
        extra = tuple(chains[0].params[at] for at in constants)
        funcs = [x.but(params=x.params + extra) if isinstance(x, Func) else chains.pop(0) for x in programs]
    # A func that names no GPU runs on the other's, since tensor cores round differently on each.
    if card := {key: value for func in funcs for key, value in func.annotations if key == "arch"}:
        funcs = [func.with_annotations(card | dict(func.annotations)) for func in funcs]
    return compare(funcs[0], funcs[1], policy)


def _reproducer(before: Func | Graph, after: Func | Graph) -> str:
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
