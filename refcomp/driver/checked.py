"""What `check=True` adds to a call: every kernel is matched against the interpreter, on the call's own data."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from refcomp.driver.settings import Settings
from refcomp.runtime.variant import Call, CallLog, Lowered, Variant
from refcomp.spec.backend import Sizes
from refcomp.spec.graph import Apply, Graph
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.errors import CompilerBug
from refcomp.support.locks import compiling, lazy_import


def variant_of(settings: Settings, lowered: Lowered) -> Variant:
    """A lowered program with its code, checked at each call if the settings ask for that."""
    return (_Checked if settings.check else Variant)(settings, lowered)


class _Checked(Variant):
    repeatable = False  # the fast path would skip the check

    def execute(self, call: Call, log: CallLog) -> Sizes | None:
        to_numpy, program = self.device.backend.to_numpy, self.program
        given = call.arrays[: len(program.params if isinstance(program, Func) else program.inputs)]
        before = [to_numpy(array).copy() for array in given]
        if isinstance(program, Func):
            return self._match(program, call, before, log)
        bound = super().execute(call, log)
        sizes = {**call.sizes, **(bound or {})}
        got = [to_numpy(self.trimmed(at, call.arrays[at], sizes)) for at in self.results]
        self._follow(program, before, got, call.sizes, log)
        return bound

    @compiling()
    def _match(self, func: Func, call: Call, before: list[np.ndarray], log: CallLog) -> None:
        """Run a func, and raise a CompilerBug unless the interpreter, too, turns `before` into what it left."""
        if self.device.backend.interprets:
            call.executable(call.arrays, call.sizes)
            return
        with lazy_import():  # slow, and only a checked build needs it
            from refcomp import gate
        # A read of unwritten scratch shows only in the func as written, which takes these arguments unless its
        # weights have been packed since.
        written = self.lowered.sources.get(func.name, func)
        alike = [(x.shape, x.dtype) for x in written.params] == [(x.shape, x.dtype) for x in func.params]
        gate.trap_unwritten(
            written, before if alike else None, {x.name: x.least for x in written.sizes} | {**call.sizes}
        )
        call.executable(call.arrays, call.sizes)
        after = [self.device.backend.to_numpy(array) for array in call.arrays[: len(before)]]
        if not (verdict := gate.match(func, before, after, call.sizes)):
            raise CompilerBug(
                f"{func.name} on {self.device.target.name} differs from the interpreter: {verdict}\n"
                'To reproduce, give the same arguments to the kernel k and to refcomp.build(k.program, "interp").'
            )
        log.verdicts.append(verdict)

    @progress.doing("checking")
    def _follow(
        self, graph: Graph, inputs: list[np.ndarray], got: list[np.ndarray], sizes: Sizes, log: CallLog
    ) -> None:
        """Match each kernel on its real inputs, in memory of its own, and then the whole plan against those results."""
        with lazy_import():  # as above
            from refcomp.gate.verdict import different_bits
            from refcomp.interp.graphs import evaluate

        def run(node: Apply, func: Func, arrays: list[np.ndarray], sizes: Sizes) -> None:
            own = {var.name: sizes[var.name] for var in func.sizes}
            progress.rename(f"checking kernel {len(log.verdicts) + 1}")
            start = [array.copy() for array in arrays[len(node.inputs) :]]
            try:
                self._alone(func).run(arrays, own, CallLog(None, log.verdicts))
            except CompilerBug as error:
                kept = [*arrays[: len(node.inputs)], *start * bool(node.aliases)]
                raise CompilerBug(
                    f"kernel {len(log.verdicts) + 1} of {graph.name}, {node.results[0].name} = {func.name}(...), is "
                    f"the first that differs: {str(error).splitlines()[0]}\n{self._reproducer(func, kept, own)}"
                ) from None

        for name, ours, wanted in zip(graph.output_names, got, evaluate(graph, inputs, sizes, run), strict=True):
            if ours.shape != wanted.shape or different_bits(ours, wanted).any():
                raise CompilerBug(f"each kernel matches the interpreter, but their memory plan gives another {name}")

    @cached_property
    def _alone(self) -> Callable[[Func], Variant]:
        return cache(lambda func: _Checked(self.device, Lowered(func, sources=self.lowered.sources)))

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
