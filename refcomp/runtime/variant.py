"""A lowered func or graph with its code, for one range of sizes. It turns checked arrays into results."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from refcomp.graph.aliases import overwrites
from refcomp.graph.memory import output_places, plan_func, plan_memory
from refcomp.runtime.arguments import adopt, allocate, folds, neighbours, overlap
from refcomp.runtime.device import Device
from refcomp.spec.addresses import extent_at, footprint, shape_at
from refcomp.spec.affine import greatest
from refcomp.spec.backend import Array, Executable, LateTraps, Plan, Report, Sizes
from refcomp.spec.expr import Buffer, Const, Layout, variables
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Func
from refcomp.support.errors import Error, Trap
from refcomp.support.findings import Findings

if TYPE_CHECKING:
    from refcomp.gate import Verdict

ROOMY_ARENA = 1 << 30
"""A range of sizes whose arena would be larger than this is planned in parts, each close to the sizes at hand."""
_FEW_ARRAYS = 8  # so many are compared pair by pair
_WORTH_A_PROOF = 16 << 10  # a smaller output is zeroed without asking whether it needs to be


@dataclass(frozen=True)
class Lowered:
    """A program as code is generated from it. By the name of each kernel: its rules' outcomes, what they got, and
    with `check` what the replays of its rules and passes found."""

    program: Func | Graph
    report: Report = field(default_factory=dict)
    sources: Mapping[str, Func] = field(default_factory=dict)
    replays: Mapping[str, Findings] = field(default_factory=dict)


class Call(NamedTuple):
    """One run of an executable."""

    variant: Variant
    executable: Executable
    arrays: Sequence[Array]
    sizes: Sizes


class Timing(NamedTuple):
    """When a native call began, by `time.perf_counter`, and how long each call of a func took within it."""

    program: Func | Graph
    sizes: Sizes
    start: float
    seconds: Sequence[float]


@dataclass
class CallLog:
    """What a kernel's call did: how a check matched each kernel and, where a list is given, every native call."""

    calls: list[Call] | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    timings: list[Timing] | None = None


def _rounded_up(size: int) -> int:
    """The next number with at most three significant bits."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


class Variant:
    """`params` are the plan's arguments, and `results` the positions of those that a call returns.

    For a func they are its parameters, and then its large scratch buffers. For a graph they are its inputs, and then
    the outputs that replace none of those.
    """

    def __init__(self, device: Device, lowered: Lowered) -> None:
        self.device, self.lowered, self.program = device, lowered, (program := lowered.program)
        self._shapes = lru_cache(maxsize=256)(self._new_shapes)
        self.part = lru_cache(maxsize=4)(self._compile_up_to)
        self.parts: set[tuple[int, ...]] = set()
        """Without a `whole`: the greatest sizes of each executable that `part` has made."""
        self._overwrites = cache(overwrites)
        if isinstance(program, Func):
            (plan, large), constants = plan_func(program), list[np.ndarray]()
            self.params = (*program.params, *large)
            self.results = [at for at, param in enumerate(program.params) if param in program.outputs]
            self._names = {at: self.params[at].name for at in self.results}
        else:
            plan, constants = plan_memory(program, {}, device.target.arena_alignment)
            self.results = output_places(program)
            new = (y for y, at in zip(program.outputs, self.results, strict=True) if at >= len(program.inputs))
            self.params = (*program.inputs, *new)
            self._names = dict(zip(self.results, program.output_names, strict=True))
        self.from_data = [at for at, x in enumerate(self.params) if not variables(x.shape) <= set(program.sizes)]
        """The results whose shapes depend on the data. They get room for their bounds, and are cut to size."""
        roomy = isinstance(program, Func) or plan.arena_bytes <= ROOMY_ARENA
        self.whole = self._compile(plan, constants) if roomy else None
        self.executable = self.whole or self.part(*(var.least for var in program.sizes))
        """The one that ran last, or before any call one for the least sizes."""

    @property
    def repeatable(self) -> bool:
        """Whether a call is nothing but the native one, on the caller's arrays and on new results."""
        scratch = isinstance(self.program, Func) and len(self.params) > len(self.program.params)
        return self.whole is not None and not scratch

    def _compile(self, plan: Plan, constants: Sequence[np.ndarray]) -> Executable:
        executable, spoiled = self.device.compile(plan, constants), partial(_only_results, self.lowered, self.results)
        executable.allow_late_traps(LateTraps(spoiled, partial(_in_own_names, self.program, {})))
        return executable

    def _compile_up_to(self, *sizes: int) -> Executable:
        graph = self.program
        assert isinstance(graph, Graph)
        ranges = {var: (var.least, min(n, var.bound or 0)) for var, n in zip(graph.sizes, sizes, strict=True)}
        plan, constants = plan_memory(graph, ranges, self.device.target.arena_alignment)
        outputs = sum(footprint(output, ranges) for output in graph.outputs)
        self.device.require_memory(f"the working memory of {graph.name}", plan.arena_bytes + outputs)
        executable = self._compile(plan, constants)
        self.parts.add(sizes)
        return executable

    def part_for(self, sizes: Sizes) -> Executable:
        """An executable whose arena is close to what these sizes need."""
        return self.part(*(_rounded_up(sizes[x.name]) for x in self.program.sizes))

    def room(self, at: int, sizes: Sizes) -> tuple[int, ...]:
        """The shape of the array for one of `params`."""
        buffer = self.params[at]
        if at in self.from_data:
            ranges = {var: (sizes[var.name],) * 2 for var in self.program.sizes}
            return tuple(greatest(extent, ranges) for extent in buffer.shape)
        shape = tuple(extent_at(extent, sizes) for extent in buffer.shape)
        if min(shape, default=0) < 0:
            raise Error(f"at the sizes {dict(sizes)}, {buffer.name} would have the shape {shape}")
        if buffer.layout != Layout():  # padded or swizzled, so only its bytes matter
            return (footprint(buffer.but(shape=tuple(map(Const, shape)))) // buffer.dtype.bytes,)
        return shape

    def _new_shapes(self, missing: tuple[int, ...], *sizes: tuple[str, int]) -> list[tuple[int, ...]]:
        shapes = [self.room(at, dict(sizes)) for at in missing]
        total = sum(math.prod(shape) * self.params[at].dtype.bytes for at, shape in zip(missing, shapes, strict=True))
        self.device.require_memory(f"a call of {self.program.name}", total)
        return shapes

    def takes(self, at: int, array: Array, sizes: Sizes) -> bool:
        """Whether a graph's result, which would otherwise be a new array, can be written into this one."""
        new = isinstance(self.program, Graph) and at >= len(self.program.inputs) and at not in self.from_data
        return new and (array.dtype, array.shape) == (self.params[at].dtype.numpy, self.room(at, sizes))

    def needs_zeros(self, at: int, array: Array) -> bool:
        """Whether a new array must start as zeros: a func's output that it may read, or write only in part."""
        if not isinstance(func := self.program, Func) or at >= len(func.params):
            return False
        return array.nbytes < _WORTH_A_PROOF or not self._overwrites(self.lowered.sources.get(func.name, func), at)

    def arguments(self, given: Sequence[Array | None], sizes: Sizes) -> list[Array]:
        """An array for each of `params`, new where none is given. No result shares memory with another array."""
        backend, params = self.device.backend, self.params
        arrays = {at: adopt(backend, params[at].name, x) for at, x in enumerate(given) if x is not None}
        if not self._names.keys().isdisjoint(arrays):
            self._keep_apart({at: x for at, x in enumerate(given) if x is not None}, arrays)
        missing = tuple(at for at in range(len(params)) if at not in arrays)
        for at, shape in zip(missing, self._shapes(missing, *sizes.items()), strict=True):
            arrays[at] = allocate(backend, params[at].name, shape, params[at].dtype)
            if self.needs_zeros(at, arrays[at]):
                arrays[at].fill(0)
        return [arrays[at] for at in range(len(params))]

    def _keep_apart(self, given: Mapping[int, Array], arrays: dict[int, Array]) -> None:
        """Refuse a caller's output that cannot be written, and copy the inputs that one would overwrite."""
        names = self._names
        for at, output in ((at, given[at]) for at in names if at in given):
            if type(output) is np.ndarray and not output.flags.writeable:
                raise Error(f"{names[at]} is an output, but its array is read-only")
            if arrays[at] is not output and folds(output):
                raise Error(f"{names[at]} is an output, but its array is broadcast or overlaps itself")
        for first, second in neighbours(given) if len(given) > _FEW_ARRAYS else combinations(given, 2):
            if first in names and second in names:
                if overlap(given[first], given[second]):
                    raise Error(f"the outputs {names[first]} and {names[second]} share memory")
            elif (first in names or second in names) and overlap(arrays[first], arrays[second]):
                read = second if first in names else first
                arrays[read] = arrays[read].copy()

    def execute(self, call: Call, log: CallLog) -> Sizes | None:
        """Make the native call. A checked build also holds it to the interpreter here."""
        if log.timings is None:
            return call.executable(call.arrays, call.sizes)
        start, (bound, seconds) = time.perf_counter(), call.executable.timed(call.arrays, call.sizes)
        log.timings.append(Timing(self.program, {**call.sizes, **(bound or {})}, start, seconds or ()))
        return bound

    def run(self, given: Sequence[Array | None], sizes: Sizes, log: CallLog) -> list[Array]:
        """The results: the given array where there is one, and otherwise a new one of the back end's."""
        self.executable = executable = self.whole or self.part_for(sizes)
        call = Call(self, executable, arrays := self.arguments(given, sizes), sizes)
        try:
            bound = self.execute(call, log)
        except Trap as trap:
            self.explain(trap, sizes)
            raise
        if log.calls is not None:
            log.calls.append(call)
        results = []
        for at in self.results:
            array, home = arrays[at], given[at] if at < len(given) else None
            if home is not None and array is not home:
                home[...] = self.device.backend.to_numpy(array) if type(home) is np.ndarray else array
            results.append(self.trimmed(at, array, {**sizes, **(bound or {})}) if home is None else home)
        return results

    def explain(self, trap: Trap, sizes: Sizes) -> None:
        """Put a trap's message in the names of the program's own tensors."""
        trap.args = (_in_own_names(self.program, sizes, str(trap)), *trap.args[1:])

    def trimmed(self, at: int, array: Array, sizes: Sizes) -> Array:
        """A result at the sizes that the data gave. Kernels wrote it row-major at those, from the start of its room."""
        if at not in self.from_data:
            return array
        shape = shape_at(self.params[at], sizes)
        return array.reshape(-1)[: math.prod(shape)].reshape(shape).copy()


def _only_results(lowered: Lowered, results: Sequence[int]) -> list[int]:
    """Those of the results whose arrays held nothing that the caller needs: no state, and no part left as it was."""
    if isinstance(program := lowered.program, Graph):
        return [at for at in results if at >= len(program.inputs)]
    return [at for at in results if overwrites(lowered.sources.get(program.name, program), at)]


def _in_own_names(program: Func | Graph, sizes: Sizes, message: str) -> str:
    """A trap's message, with the tensor that a kernel's parameter stands for. Equal kernels may give several."""

    def described(x: Buffer) -> str:
        known = all(var.name in sizes for var in variables(x.shape))
        return f"{x.name} {shape_at(x, sizes)}" if known else x.name

    found = [
        described(x)
        for node in (program.walk() if isinstance(program, Graph) else ())
        if isinstance(func := node.callee, Func)
        for param, x in zip(func.params, (*node.inputs, *node.results), strict=True)
        if f"{func.name}: an index into {param.name} is" in message
    ]
    names = " or ".join(list(dict.fromkeys(found))[:4])
    return re.sub(r"(?<=an index into )\w+", lambda _: names, message) if found else message
