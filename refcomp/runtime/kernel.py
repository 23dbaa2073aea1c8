"""The one callable that `build` returns, for a func, a graph or a model.

A call binds its arguments, finds a specialisation whose guard accepts them or makes one, and runs its variant. After a
graph break it does the same with the rest of the program.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from refcomp.graph.specialize import (
    RANDOM_STATE,
    Continuation,
    Entry,
    Feeds,
    Generic,
    History,
    HostLoop,
    Inputs,
    Nested,
    Places,
    Rows,
    Specialization,
    each,
)
from refcomp.ops.memo import remembering
from refcomp.runtime import kernel_file
from refcomp.runtime.arguments import same_memory, view
from refcomp.runtime.device import Device
from refcomp.runtime.fast_path import FastPath
from refcomp.runtime.random_state import RandomStates
from refcomp.runtime.saved import Ranges, Saved, combinations, gather
from refcomp.runtime.traces import through_cache
from refcomp.runtime.variant import Call, CallLog, Timing, Variant
from refcomp.spec.backend import Array, Sizes, report_text
from refcomp.spec.graph import Graph, trace
from refcomp.spec.ir import Func
from refcomp.spec.limits import bounded
from refcomp.support.cancellation import CHECKPOINT
from refcomp.support.errors import Error, InvalidProgram, Trap
from refcomp.support.locks import compiling, seldom_collecting

if TYPE_CHECKING:
    from refcomp.gate import Verdict

MAX_VARIANTS = 64
"""How many specialisations each part of a program keeps. The oldest goes first."""
_MORE_ROOM = 16
_NOWHERE: Mapping[str, Array] = MappingProxyType({})


@contextmanager
def building() -> Iterator[None]:
    """Around a build. It keeps no other thread out: a kernel that compiles on demand takes its own lock inside it."""
    with compiling(), bounded(), seldom_collecting(), remembering():
        yield


class _NeedsValues(Error):
    def __init__(self) -> None:
        super().__init__("this model's graph depends on the values of its inputs, so call it first")


def _no_values(array: Array) -> np.ndarray:
    raise _NeedsValues


def _example_values(array: Array) -> np.ndarray:
    return array if array.flags.writeable else _no_values(array)


class Case(NamedTuple):
    """A specialisation with its code, of which there is none if it has nothing to compute."""

    specialization: Specialization
    variant: Variant | None


@dataclass
class Dispatch:
    """The cases of one generic program, newest first."""

    cases: deque[Case] = field(default_factory=lambda: deque(maxlen=MAX_VARIANTS))
    history: History = field(default_factory=History)

    def find(self, inputs: Inputs) -> tuple[Case, Sizes] | None:
        for case in tuple(self.cases):
            if (sizes := case.specialization.guard.sizes(inputs)) is not None:
                return case, sizes
        return None


class Kernel:
    """Call it with the program's arguments, by position or name. It returns the outputs: an array, or a tuple of them.

    A func's outputs may be passed too, and start as zeros if they are left out. `program`, `source`, `report` and
    `instructions` are those of the variant that ran last, and `compiled` counts the variants.
    """

    source = property(lambda self: self.variant.executable.source)
    report = property(lambda self: report_text(self.variant.lowered.report))
    instructions = property(lambda self: self.variant.executable.instructions)

    def __init__(
        self, entry: Entry, device: Device, compile: Callable[[Func | Graph], Variant], rebuild: Callable[[], Kernel]
    ) -> None:
        """`rebuild` makes the same kernel again, and is what a pickle holds."""
        self.device, self.input_names, self.output_names = device, entry.input_names, entry.output_names
        self.compiled = 0
        self.verdicts: tuple[Verdict, ...] = ()
        """With `check`, how the last call was matched."""
        self.entry, self._compile, self._rebuild = entry, compile, rebuild
        self._dispatch: WeakKeyDictionary[Generic, Dispatch] = WeakKeyDictionary()
        self.variants: WeakValueDictionary[Func | Graph, Variant] = WeakValueDictionary()
        self._last: Variant | None = None
        self._fast, self._view = FastPath(), partial(view, backend=device.backend)
        self._fast_into = defaultdict[tuple[str, ...], FastPath](FastPath, {(): self._fast})
        """By the names of the outputs whose arrays the caller gives."""
        self._require_present = cache(device.require_present)
        self._states = RandomStates()
        self._adding = threading.RLock()
        self._start = cache(partial(through_cache, entry))
        if entry.eager:
            with suppress(_NeedsValues):
                _ = self.variant

    def __reduce__(self) -> tuple[Callable[[], Kernel], tuple[()]]:
        return self._rebuild, ()

    def __repr__(self) -> str:
        return f"<kernel {self.entry.signature} for {self.device.target.name}>"

    @property
    def variant(self) -> Variant:
        """The variant that ran last, or before any call one for small sizes."""
        if self._last is None:
            inputs = Inputs(self.entry.example(), _no_values)
            with building(), self._adding:
                self._last = self._last or self._specialize(self.entry, inputs).variant
        if self._last is None:
            raise _NeedsValues
        return self._last

    @property
    def program(self) -> Func | Graph:
        """The lowered func, or the graph of lowered kernels in the order and with the names that its text gives."""
        program = self.variant.program
        return program if isinstance(program, Func) else program.like(*trace(program))

    def __call__(self, /, *args: object, **named: object) -> Any:
        results: tuple[object, ...] | None = None if named else self._fast.call(args)
        if results is None:
            values = self.entry.bind(args, named)
            results = tuple(self.run(values) if named else self._call(values, CallLog(), positional=True))
        return results[0] if len(results) == 1 else results or None

    def run(
        self,
        values: Mapping[str, object],
        calls: list[Call] | None = None,
        timings: list[Timing] | None = None,
        into: Mapping[str, Array] = _NOWHERE,
    ) -> list[Any]:
        """The outputs for arguments by name. Each native call is added to `calls`, and with its clock to `timings`.

        `into` offers arrays for a graph's outputs, and they may overlap the inputs. One that the native call can write
        is itself the result. One that it cannot, as when the data decides the shape, is left as it is.
        A model's cache is updated in place if its present is offered the very array of its past.
        """
        plain = calls is None and timings is None and len(values) == len(self.input_names)
        fast = self._fast_into[tuple(into)] if into else self._fast
        if plain and (results := fast.call((*map(values.get, self.input_names), *into.values()))) is not None:
            return list(results)
        positional = plain and all(name in values for name in self.input_names)
        return self._call(values, CallLog(calls, timings=timings), positional, into)

    def synchronize(self) -> None:
        """Wait for the calls that are queued on a GPU, and raise a `Trap` that one of this thread's has met."""
        self._require_present()
        self.device.backend.synchronize()

    def bind(self, /, *args: object, **named: object) -> dict[str, object]:
        """A call's arguments as `run` takes them."""
        return self.entry.bind(args, named)

    def arguments(self, /, *args: object, **named: object) -> tuple[list[Array], Sizes]:
        """Copies of the arrays that a call of a func would run on, and its sizes."""
        inputs = Inputs(self.entry.accept(self.bind(*args, **named), self._view))
        (specialization, _), sizes = self._select(self.entry, inputs)
        given = [None if at is None else inputs.arrays[at] for at in specialization.reads]
        pairs = zip(self.variant.arguments(given, sizes), given, strict=False)
        return [np.zeros_like(array) if passed is None else array.copy() for array, passed in pairs], sizes

    def save(self, path: str | os.PathLike[str], sizes: Ranges | None = None) -> None:
        """Write one file for `load_compiled`, with the variants so far and those for every combination of `sizes`."""
        if not isinstance(path, str | os.PathLike) or not isinstance(sizes, Mapping | None):
            raise Error("save takes a path, and then a dict from the names of sizes to their values")
        kernel_file.write(path, self.device.target.name, self.saved(sizes))

    def saved(self, sizes: Ranges | None = None) -> Saved:
        """What `save` writes."""
        with building(), self._adding:
            entry = self.entry
            first = dict.fromkeys([*self._cases(entry), *self._ahead(sizes)])
            saved = gather(self.device, entry.interface(), entry, lambda x: first if x is entry else self._cases(x))
            if not saved.start.cases:
                raise _NeedsValues
            return saved

    def _cases(self, generic: Generic) -> list[Case]:
        return list(self._dispatch.get(generic, Dispatch()).cases)

    def _ahead(self, ranges: Ranges | None) -> Iterable[Case]:
        """Cases for calls that have not been made. By default they cover all sizes if one can, or else small ones."""
        entry, found = self.entry, dict[Case, Sizes]()
        if ranges is None and (whole := entry.covering()) and (variant := self._compile(whole.program)).whole:
            return [Case(whole, variant)]
        choices = combinations(entry.size_params, ranges or {})
        for sizes in () if entry.eager or (ranges is None and self._cases(entry)) else choices:
            if (feeds := entry.zeros(sizes)) is None:
                raise _NeedsValues
            try:
                case, values = self._select(entry, Inputs(feeds, _no_values))
            except InvalidProgram:
                if ranges and sizes.keys() <= ranges.keys():
                    raise
                continue  # nobody asked for this size
            if isinstance(case.specialization.results, Continuation):
                raise _NeedsValues
            found[case] = {name: max(n, found.get(case, values)[name]) for name, n in values.items()}
            if len(found) > MAX_VARIANTS:
                raise Error(f"these sizes need over {MAX_VARIANTS} variants; name fewer")
        for (_, part), largest in found.items():
            if part and not part.whole:
                part.part_for(largest)
        return found

    def _call(
        self, values: Mapping[str, object], log: CallLog, positional: bool, into: Mapping[str, Array] = _NOWHERE
    ) -> list[object]:
        """The slow path. A `positional` call has the arguments that the fast path would get, and no others."""
        self._require_present()
        backend, coded = self.device.backend, self.entry.coded
        with backend.calling(values.values()):
            feeds = self.entry.accept(values, self._view)
            if RANDOM_STATE in feeds:  # no caller passes it, so no such call takes the fast path
                feeds = {**feeds, RANDOM_STATE: self._states.take()}
            pairs = ((y, x) for y, x in self.entry.caches.items() if y in into and y not in coded)
            shared = tuple({x: (y, x) for y, x in pairs if same_memory(into[y], feeds.get(x))}.values())
            inputs = Inputs({**feeds, **{x: into[y] for y, x in shared}}, self._host, shared)
            values = {**values, **{x: into[y] for y, x in shared if values[x] is feeds[x]}}
            results = self._evaluate(self.entry, inputs, log, values if positional and not coded else None, into)
            self.verdicts = tuple(log.verdicts)
            on_host = all(type(array) is np.ndarray for array in inputs.arrays)
            own = {id(array): values.get(name) for name, array in inputs.feeds.items()}
            own |= {id(array): array for array in into.values()}

            def for_caller(name: str, array: Array) -> object:
                if name in coded:
                    return self._host(array).view(coded[name])
                if id(array) in own:  # it was written in place
                    return own[id(array)]
                if on_host or type(array) is np.ndarray:
                    return self._host(array)
                return backend.result(array, values.values())

            return [each(y, partial(for_caller, name)) for name, y in zip(self.output_names, results, strict=True)]

    def _host(self, array: Array) -> np.ndarray:
        return array if type(array) is np.ndarray else self.device.backend.to_numpy(array)

    def _select(self, generic: Generic, inputs: Inputs) -> tuple[Case, Sizes]:
        if (dispatch := self._dispatch.get(generic)) and (found := dispatch.find(inputs)):
            return found
        with building(), self._adding:
            if (dispatch := self._dispatch.get(generic)) and (found := dispatch.find(inputs)):
                return found  # another thread has made it meanwhile
            if generic is self.entry and (found := self._with_expected(inputs)):
                return found
            sizes = (case := self._specialize(generic, inputs)).specialization.guard.sizes(inputs)
            assert sizes is not None, "a guard accepts the inputs that it was made for"
            return case, sizes

    def _with_expected(self, inputs: Inputs) -> tuple[Case, Sizes] | None:
        """Build for the calls that are to be expected after this one. Their cases may cover it too."""
        dispatch = self._dispatch.setdefault(self.entry, Dispatch())
        for example in self.entry.expected(inputs):
            example = replace(example, host=_example_values)
            with suppress(_NeedsValues, InvalidProgram):  # nobody has asked for this call, so it may be invalid
                _ = dispatch.find(example) or self._specialize(self.entry, example)
        return dispatch.find(inputs)

    def _specialize(self, generic: Generic, inputs: Inputs) -> Case:
        dispatch = self._dispatch.setdefault(generic, Dispatch())
        made = (self._start() if generic is self.entry else generic).specialize(inputs, dispatch.history)
        program = made.program
        if not (variant := self.variants.get(program)) and (isinstance(program, Func) or program.outputs):
            variant = self.variants[program] = self._compile(program)
            self.compiled += 1
        dispatch.cases.appendleft(case := Case(made, variant))
        return case

    def _evaluate(
        self,
        generic: Generic,
        inputs: Inputs,
        log: CallLog,
        passed: Mapping[str, object] | None = None,
        into: Mapping[str, Array] = _NOWHERE,
    ) -> list[Nested[Array]]:
        """The results of a generic program. With the caller's `passed` arguments, the fast path learns the call."""
        while True:
            CHECKPOINT.get()()
            case, sizes = self._select(generic, inputs)
            (made, variant), outputs = case, list[Array]()
            homes = self._homes(case, inputs.arrays, sizes, into) if into else {}
            try:
                if variant:
                    self._last = variant
                    given = [None if at is None else inputs.arrays[at] for at in made.reads]
                    given += map(homes.get, range(len(given), max(homes, default=-1) + 1))
                    outputs = variant.run(given, sizes, log)
            except Trap as trap:
                if trap.kind != "size" or not made.speculates:
                    raise
                self._outgrow(generic, case)
                continue
            if passed is not None and len(homes) == len(into):
                self._record(self._fast_into[tuple(into)], case, inputs, sizes, passed, outputs, homes)
            resolve = partial(_resolve, [*inputs.arrays, *outputs])
            if not isinstance(following := made.results, Continuation):
                return list(map(resolve, following))
            feeds = {name: resolve(places) for name, places in following.live.items()}
            if loop := following.loop:
                feeds[loop.result] = self._loop(loop, {name: resolve(x) for name, x in loop.feeds.items()}, log)
            generic, inputs, passed = following.rest, Inputs(feeds, self._host), None

    def _homes(self, case: Case, feeds: Sequence[Array], sizes: Sizes, into: Mapping[str, Array]) -> dict[int, Array]:
        """Those of the offered arrays that a case can write, by their positions among its variant's `params`."""
        made, variant = case
        # A speculation may have to run again, on inputs that these arrays overlap.
        if variant is None or made.speculates or isinstance(made.results, Continuation):
            return {}
        found, count = dict(zip(self.output_names, made.results, strict=True)), len(feeds)
        places = {name: variant.results[at - count] for name in into if type(at := found[name]) is int and at >= count}
        own = {place: feeds[at] for place, at in enumerate(made.reads) if at is not None}  # an alias writes its input
        offered = ((at, into[name]) for name, at in places.items())
        return {at: array for at, array in offered if own.get(at) is array or variant.takes(at, array, sizes)}

    def _outgrow(self, generic: Generic, case: Case) -> None:
        """Drop a case whose guess was too small. Its program changed no input, so it can simply run again."""
        with building(), self._adding, suppress(ValueError):  # another thread has dropped it
            self._dispatch[generic].cases.remove(case)
            self._dispatch[generic].history.headroom *= _MORE_ROOM

    def _record(
        self,
        fast: FastPath,
        case: Case,
        inputs: Inputs,
        sizes: Sizes,
        passed: Mapping[str, object],
        outputs: Sequence[Array],
        homes: Mapping[int, Array],
    ) -> None:
        (made, variant), count = case, len(inputs.feeds)
        direct = (
            made.by_shapes and len(inputs.arrays) == count and made.results == [*range(count, count + len(outputs))]
        )
        if variant and direct:
            places = {at: place for place, at in enumerate(made.reads)}
            given = [
                (places.get(at, -1), x if _is_view(x, passed.get(name)) else None)
                for at, (name, x) in enumerate(zip(inputs.feeds, inputs.arrays, strict=True))
            ]
            fast.record(variant, sizes, [*given, *homes.items()], outputs)
        else:
            fast.clear()

    def _loop(self, loop: HostLoop, feeds: Feeds, log: CallLog) -> Nested[Array]:
        states = list(feeds)[: loop.carried]
        rows: list[Sequence[Nested[Array]]] = []
        while each(feeds[states[0]], lambda going: self._host(going).item()):
            results = self._evaluate(loop.body, Inputs(feeds, self._host), log)
            feeds = {**feeds, **dict(zip(states, results, strict=False))}
            rows.append(results[loop.carried :])
        stacks = [self._collected([row[at] for row in rows], kind) for at, kind in enumerate(loop.rows)]
        return [*(feeds[name] for name in states), *stacks]

    def _collected(self, rows: list[Nested[Array]], kind: Rows) -> Nested[Array]:
        if kind is Rows.LISTED:
            return rows
        arrays = [self._host(row) for row in rows if row is not None and not isinstance(row, list)]
        alike = len(arrays) == len(rows) and len({(row.shape, row.dtype) for row in arrays}) < 2
        if kind is Rows.EITHER:
            return [[np.stack(arrays)]] if alike and arrays else rows
        if not alike:
            raise InvalidProgram("a loop's scan output must be a tensor with one shape on every trip")
        return np.stack(arrays) if arrays else None


def _is_view(array: Array, passed: object) -> bool:
    """Whether an argument was taken as it stood: a NumPy array itself, or an array in a device's memory."""
    return array is passed or (passed is not None and type(array) is not np.ndarray)


def _resolve(arrays: Sequence[Array], places: Places) -> Nested[Array]:
    if isinstance(places, list):
        return [_resolve(arrays, part) for part in places]
    return arrays[places] if isinstance(places, int) else places
