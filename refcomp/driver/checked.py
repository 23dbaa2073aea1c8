"""What `check=True` adds to a call: every kernel is matched against the interpreter, on the call's own data."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from refcomp.driver.compiler import Compiler
from refcomp.driver.records import digest
from refcomp.runtime.memo import recall, remember
from refcomp.runtime.variant import Call, CallLog, Lowered, Variant
from refcomp.spec.backend import Sizes
from refcomp.spec.graph import Apply, Graph
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Data
from refcomp.support import progress, workers
from refcomp.support.errors import CompilerBug
from refcomp.support.locks import compiling, lazy_import

if TYPE_CHECKING:
    from refcomp.gate import Verdict

BATCH_BYTES, BATCH_RUNS = 1 << 26, 1 << 10
"""A graph's kernels run ahead of the interpreter until there are so many runs, or their copies take so much memory."""
_WEAKEST_FIRST = ("undecided", "sampled", "whole", "proved")


def variant_of(compiler: Compiler, lowered: Lowered) -> Variant:
    """A lowered program with its code, checked at each call if the settings ask for that."""
    return _Checked(compiler, lowered) if compiler.check else Variant(compiler, lowered)


class _Run(NamedTuple):
    """A kernel's arguments before and after a call. One that the call left as it was is the same array in both."""

    func: Func
    sizes: Sizes
    before: list[np.ndarray]
    after: list[np.ndarray]

    @property
    def changed(self) -> dict[int, np.ndarray]:
        return {at: array for at, array in enumerate(self.after) if array is not self.before[at]}


@compiling()
def _match(runs: Sequence[_Run]) -> list[Verdict]:
    with lazy_import():  # slow, and only a checked build needs it
        from refcomp import gate
    return [gate.match(run.func, run.before, run.after, run.sizes) for run in runs]


def _match_all(runs: Sequence[_Run]) -> list[Verdict]:
    """The runs of one kernel are one job, since they share the interpreter's plan."""
    groups: dict[Func, list[int]] = {}
    for at, run in enumerate(runs):
        groups.setdefault(run.func, []).append(at)
    jobs = [partial(_match, [runs[at] for at in group]) for group in groups.values()]
    costs = [sum(array.nbytes for at in group for array in runs[at].before) for group in groups.values()]
    verdicts = chain.from_iterable(workers.gather("matching kernel", jobs, costs))
    found = dict(zip(chain.from_iterable(groups.values()), verdicts, strict=True))
    return [found[at] for at in range(len(runs))]


class _Checked(Variant):
    repeatable = False  # the fast path would skip the check

    def __init__(self, compiler: Compiler, lowered: Lowered) -> None:
        super().__init__(compiler, lowered)
        self.compiler = compiler
        self._alone = cache(lambda func: Variant(compiler, Lowered(func, sources=lowered.sources)))
        self._digest = cache(digest)

    def execute(self, call: Call, log: CallLog) -> Sizes | None:
        to_numpy, program = self.device.backend.to_numpy, self.program
        if isinstance(program, Func):
            for run in self._observed(program, call):
                self._accept(run, _match([run])[0], log)
            return None
        before = [to_numpy(array).copy() for array in call.arrays[: len(program.inputs)]]
        bound = super().execute(call, log)
        sizes = {**call.sizes, **(bound or {})}
        got = [to_numpy(self.trimmed(at, call.arrays[at], sizes)) for at in self.results]
        with self.compiler.with_workers(program.funcs):
            self._follow(program, before, got, call.sizes, log)
        return bound

    @compiling()
    def _observed(self, func: Func, call: Call) -> list[_Run]:
        """Run a func. Returns the run, unless it was the interpreter's own."""
        if self.device.backend.interprets:
            call.executable(call.arrays, call.sizes)
            return []
        with lazy_import():  # as above
            from refcomp import gate
        to_numpy, arrays = self.device.backend.to_numpy, call.arrays[: len(func.params)]
        before = [to_numpy(array).copy() for array in arrays]
        # A read of unwritten scratch shows only in the func as written, which takes these arguments unless its
        # weights have been packed since.
        written = self.lowered.sources.get(func.name, func)
        alike = [(x.shape, x.dtype) for x in written.params] == [(x.shape, x.dtype) for x in func.params]
        gate.trap_unwritten(
            written, before if alike else None, {x.name: x.least for x in written.sizes} | {**call.sizes}
        )
        call.executable(call.arrays, call.sizes)
        pairs = zip(before, map(to_numpy, arrays), strict=True)
        return [_Run(func, call.sizes, before, [old if _same_bytes(old, new) else new.copy() for old, new in pairs])]

    def _accept(self, run: _Run, verdict: Verdict, log: CallLog) -> None:
        """Raise a CompilerBug unless the interpreter, too, left what the run did."""
        if not verdict:
            raise CompilerBug(
                f"{run.func.name} on {self.device.target.name} differs from the interpreter: {verdict}\n"
                'To reproduce, give the same arguments to the kernel k and to refcomp.build(k.program, "interp").'
            )
        extents = (finding.extent for finding in self.lowered.replays.get(run.func.name, ()))
        replayed = min(extents, key=_WEAKEST_FIRST.index, default="")
        log.verdicts.append(replace(verdict, kernel=run.func.name, replayed=replayed))

    @progress.doing("checking")
    def _follow(
        self, graph: Graph, inputs: list[np.ndarray], got: list[np.ndarray], sizes: Sizes, log: CallLog
    ) -> None:
        """Match each kernel on its real inputs, in memory of its own, and then the whole plan against those results."""
        with lazy_import():  # as above
            from refcomp.gate.verdict import different_bits
            from refcomp.interp.graphs import evaluate
        batch, held = list[tuple[Apply, _Run]](), 0

        def run(node: Apply, func: Func, arrays: list[np.ndarray], sizes: Sizes) -> None:
            nonlocal batch, held
            progress.rename(f"checking kernel {len(log.verdicts) + len(batch) + 1}")
            own, alone = {var.name: sizes[var.name] for var in func.sizes}, self._alone(func)
            call = Call(alone, alone.executable, alone.arguments(arrays, own), own)
            batch += ((node, each) for each in self._observed(func, call))
            for at in alone.results:
                arrays[at][...] = self.device.backend.to_numpy(call.arrays[at])
            if (held := held + sum(array.nbytes for array in arrays)) > BATCH_BYTES or len(batch) >= BATCH_RUNS:
                full, batch, held = batch, [], 0
                self._settle(graph, full, log)

        try:
            wanted = evaluate(graph, inputs, sizes, run)
        except Exception:
            self._settle(graph, batch, log)  # a trap may come of an earlier kernel's wrong result
            raise
        self._settle(graph, batch, log)
        for name, ours, theirs in zip(graph.output_names, got, wanted, strict=True):
            if ours.shape != theirs.shape or different_bits(ours, theirs).any():
                raise CompilerBug(f"each kernel matches the interpreter, but their memory plan gives another {name}")

    def _settle(self, graph: Graph, batch: Sequence[tuple[Apply, _Run]], log: CallLog) -> None:
        """Match some runs, and raise a CompilerBug for the first that differs."""
        for (node, run), verdict in zip(batch, self._verdicts([run for _, run in batch]), strict=True):
            try:
                self._accept(run, verdict, log)
            except CompilerBug as error:
                kept = run.before if node.aliases else run.before[: len(node.inputs)]
                raise CompilerBug(
                    f"kernel {len(log.verdicts) + 1} of {graph.name}, {node.results[0].name} = {run.func.name}(...), "
                    f"is the first that differs: {str(error).splitlines()[0]}\n"
                    + self._reproducer(run.func, kept, run.sizes)
                ) from None

    def _verdicts(self, runs: Sequence[_Run]) -> list[Verdict]:
        """The cache knows a run by its func, its arguments and what the code has just made of them.

        So it spares only the interpreter's work. Code that gives one other bit is matched afresh.
        """
        if not runs or not self.compiler.caches({run.func for run in runs}):
            return _match_all(runs)
        known = [
            (self._digest(x.func), x.sizes, [*x.changed], [*map(Data.digest_of, (*x.before, *x.changed.values()))])
            for x in runs
        ]
        kept: list[Verdict] | None = recall(key := f"matches {known}")
        if all(verdicts := kept or _match_all(runs)) and not kept:
            remember(key, verdicts)
        return verdicts

    def _reproducer(self, func: Func, inputs: Sequence[np.ndarray], sizes: Sizes) -> str:
        arrays = {param.name: array for param, array in zip(func.params, inputs, strict=False)}
        try:
            folder = Path(tempfile.mkdtemp(prefix="refcomp-bug-"))
            (folder / "kernel.tvmscript").write_text(f"{func}\n", encoding="utf-8")
            np.savez(folder / "inputs.npz", **arrays)  # type: ignore[arg-type]  # mypy matches them to allow_pickle
        except OSError as error:
            return f"No reproducer could be saved: {error}"
        files = f"{folder / 'kernel.tvmscript'} --input {folder / 'inputs.npz'}"
        options = "".join(f" --size {name}={size}" for name, size in sizes.items())
        return f"To reproduce: refcomp run {files} --target {self.device.target.name} --check{options}"


def _same_bytes(left: np.ndarray, right: np.ndarray) -> bool:
    return np.array_equal(left.reshape(-1).view(np.uint8), right.reshape(-1).view(np.uint8))
