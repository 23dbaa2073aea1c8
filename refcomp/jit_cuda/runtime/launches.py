"""A plan's launches, queued through the driver, with the tensor maps that describe buffers to TMA."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

from refcomp.jit_cuda.codegen.calls import TensorMap
from refcomp.jit_cuda.codegen.emitter import Module, launch_order
from refcomp.jit_cuda.target import call_driver, cupy
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Plan, Sizes, Slot

if TYPE_CHECKING:
    from cupy.cuda import Function, Graph

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_UNSIGNED = {1: 0, 2: 1, 4: 2}
"""The driver's numbers for the unsigned types. A copy needs to know only the size."""
_SWIZZLE_128, _FETCH_128 = 3, 2
_PROGRAMMATIC = (ctypes.c_uint64 * 9)(6, 1)
"""The driver's attribute for programmatic dependent launch: a kernel starts while the one before it ends, and itself
waits for that before it touches memory."""
_KEPT = 16
"""How many sets of addresses are remembered."""


class _Config(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint32 * 7),  # the grid, the block and the shared memory
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("count", ctypes.c_uint32),
    )


class Launch:
    """One kernel. The driver copies its arguments from the host addresses in `params` each time that it is queued."""

    def __init__(self, function: Function, sizes: Sequence[int], params: Sequence[int], overlaps: bool = False) -> None:
        self._config = _Config(tuple(sizes), None, ctypes.addressof(_PROGRAMMATIC), overlaps)
        pointers = (ctypes.c_void_p * len(params))(*params)
        self._arguments = ctypes.byref(self._config), ctypes.c_void_p(function.ptr), pointers, None

    def __call__(self, stream: int) -> None:
        self._config.stream = stream
        call_driver("cuLaunchKernelEx", *self._arguments)


class _Map:
    """A tensor map as a kernel's argument, at the host address `at`. It describes the buffer that `word` points to."""

    def __init__(self, described: TensorMap, word: int, sizes: Sizes) -> None:
        self.word, self.pointer, self._room = word, 0, ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
        self.at = -(-ctypes.addressof(self._room) // _MAP_ALIGNMENT) * _MAP_ALIGNMENT
        (*lead, rows, columns), size = shape_at(described.buffer, sizes), described.buffer.dtype.bytes
        wide, narrow = ctypes.c_uint64 * 3, ctypes.c_uint32 * 3
        self._empty = not rows * columns * prod(lead)  # the driver describes no empty buffer, and no tile of one moves
        self._head = ctypes.c_void_p(self.at), _UNSIGNED[size], 3
        self._layout = wide(columns, rows, prod(lead)), wide(columns * size, rows * columns * size)
        self._box = narrow(*described.box[::-1], 1), narrow(1, 1, 1), 0, _SWIZZLE_128, _FETCH_128, 0

    def encode(self, pointer: int) -> None:
        if not self._empty:
            call_driver("cuTensorMapEncodeTiled", *self._head, ctypes.c_void_p(pointer), *self._layout, *self._box)
        self.pointer = pointer


@dataclass(frozen=True)
class Code:
    """A plan on one device: each step's module, their functions by source and name, and where the constants are."""

    plan: Plan
    modules: Sequence[Module]
    functions: Mapping[tuple[str, str], Function]
    constants: Sequence[int]
    overlaps: bool
    """Whether the card has programmatic dependent launch."""

    @property
    def status(self) -> int:
        """Where in the arena each step has a word for the assert that failed."""
        return -(-self.plan.arena_bytes // 4) * 4


class Launches:
    """A plan's launches at fixed sizes. They all read one table of words, so new addresses cost one assignment.

    The caller keeps other threads out.
    """

    def __init__(self, code: Code, arguments: int, sizes: Sizes) -> None:
        statuses = [Slot("arena", code.status + 4 * place) for place in range(len(code.modules))]
        used = dict.fromkeys([*statuses, *(slot for step in code.plan.calls for slot in step.slots)])
        self._offsets = [slot.at for slot in used if slot.space == "arena"]
        fixed: dict[Slot, int] = {slot: code.constants[slot.at] for slot in used if slot.space == "constant"}
        self._numbers: dict[int, ctypes.c_int64] = {}
        moving = [*(Slot("argument", at) for at in range(arguments)), *(Slot("arena", at) for at in self._offsets)]
        self._words = (ctypes.c_uint64 * (len(moving) + len(fixed)))(*[0] * len(moving), *fixed.values())
        self._places = {key: place for place, key in enumerate([*moving, *fixed])}
        self._arena, self._maps, self._graphs = -1, list[_Map](), dict[tuple[object, ...], "Graph | None"]()
        self.steps: list[list[Launch]] = []
        for step, module, status in zip(code.plan.calls, code.modules, statuses, strict=True):
            self.steps.append([])
            for kernel, known in launch_order(module.body, sizes):
                if min(grid := kernel.grid(known)) > 0:
                    maps = [_Map(each, self._places[step.slots[at]], sizes) for at, each in kernel.maps]
                    params = [each.at for each in maps] + [self._word(step.slots[at]) for at in kernel.buffers]
                    params += [*(self._number(known[var.name]) for var in kernel.sizes), self._word(status)]
                    function, shape = code.functions[module.source, kernel.name], (*grid, *kernel.threads)
                    overlaps = code.overlaps and any(self.steps)  # the first follows work that is not ours
                    self.steps[-1].append(Launch(function, (*shape, kernel.shared_bytes), params, overlaps))
                    self._maps += maps
        self._all = [launch for step in self.steps for launch in step]

    def _word(self, key: Slot) -> int:
        """The host address of the word that holds a buffer's address."""
        return ctypes.addressof(self._words) + 8 * self._places[key]

    def _number(self, value: int) -> int:
        """The host address of a word that holds a size, or the count of a loop that the host runs."""
        return ctypes.addressof(self._numbers.setdefault(value, ctypes.c_int64(value)))

    def aim(self, addresses: Sequence[int], arena: int) -> None:
        """Point the launches at a call's arguments and working memory."""
        words, count = self._words, len(addresses)
        words[:count] = [*addresses]
        if arena != self._arena:
            words[count : count + len(self._offsets)], self._arena = [arena + at for at in self._offsets], arena
        for each in self._maps:
            if words[each.word] != each.pointer:
                each.encode(words[each.word])

    def queue(self, stream: int, addresses: Sequence[int], arena: int, replay: bool) -> None:
        """With `replay`, three launches or more that repeat earlier addresses go as one CUDA graph."""
        if replay and len(self._all) > 2:
            # A least-recently-used cache: the dict keeps its keys in the order of their calls.
            seen = (key := (arena, *addresses)) in self._graphs
            if (graph := self._graphs.pop(key, None)) is None and seen:
                self.aim(addresses, arena)
                graph = record(self._all)
            self._graphs[key] = graph
            if len(self._graphs) > _KEPT:
                del self._graphs[next(iter(self._graphs))]
            if graph is not None:
                return call_driver("cuGraphLaunch", ctypes.c_void_p(graph.graphExec), ctypes.c_void_p(stream))
        self.aim(addresses, arena)
        for launch in self._all:
            launch(stream)


def record(launches: Iterable[Launch]) -> Graph:
    """Some launches as a CUDA graph."""
    recorder = cupy().cuda.Stream(non_blocking=True)
    recorder.begin_capture()
    try:
        for launch in launches:
            launch(recorder.ptr)
    finally:
        graph = recorder.end_capture()
    return graph
