"""Repeats a call on torch tensors from their addresses alone, with no DLPack capsules and no CuPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import TYPE_CHECKING

from refcomp.jit_cuda.runtime import capture, traps
from refcomp.jit_cuda.target import ARGUMENT_ALIGNMENT, cupy
from refcomp.spec.backend import Operand

if TYPE_CHECKING:
    from cupy.cuda import Stream
    from torch import Tensor

Queue = Callable[["Stream", Sequence[int], int], None]
"""Queues a plan on a stream, given the addresses of its arguments and of its arena."""


class AddressCall:
    """Queues a plan on torch's stream, on the GPU that is current when this is made; or says that it could not."""

    def __init__(self, arena_bytes: int, queue: Queue) -> None:
        self._torch, self._cupy = (torch := sys.modules["torch"]), cupy()
        self._arena_bytes, self._queue = arena_bytes, queue
        self.device = torch.device("cuda", self._cupy.cuda.runtime.getDevice())
        self._streams: dict[int, Stream] = {}

    def __call__(self, addresses: Sequence[int]) -> bool:
        torch, device, cuda = self._torch, self.device, self._cupy.cuda
        if cuda.runtime.getDevice() != (index := device.index) or gcd(*addresses) % ARGUMENT_ALIGNMENT:
            return False
        # `torch.cuda.current_stream` takes longer than the launch. Inductor and Triton ask as this does.
        if (stream := self._streams.get(handle := torch._C._cuda_getCurrentRawStream(index))) is None:
            stream = self._streams[handle] = cuda.Stream.from_external(torch.cuda.current_stream(index))
        if capture.is_capturing(stream) or capture.is_capturing(cuda.get_current_stream()):
            return False
        capture.release()
        traps.deliver()
        try:
            arena = torch.empty(self._arena_bytes, dtype=torch.uint8, device=device) if self._arena_bytes else None
        except torch.cuda.OutOfMemoryError:
            return False
        self._queue(stream, addresses, 0 if arena is None else arena.data_ptr())
        return True


class TorchCall:
    """A `FastCall` through an `AddressCall`. Anything unusual is left to the slow path."""

    def __init__(self, operands: Sequence[Operand], call: AddressCall) -> None:
        self._torch, self._call, self._device = (torch := sys.modules["torch"]), call, call.device
        kinds = [(x.shape, getattr(torch, x.dtype.name)) for x in operands]
        count = sum(x.make is None for x in operands)
        self._given = kinds[:count]
        self._new = [(torch.zeros if x.zeroed else torch.empty, *kinds[at]) for at, x in enumerate(operands) if x.make]
        self._bytes = [prod(x.shape) * x.dtype.itemsize for x in operands]
        self._places = [at for _, at in sorted((x.place, at) for at, x in enumerate(operands) if x.place >= 0)]
        self._results = [
            at for _, at in sorted((x.result, at) for at, x in enumerate(operands) if x.result is not None)
        ]
        self._apart = [(at, other) for at in self._results if at < count for other in range(count) if other != at]

    def _fits(self, tensors: Sequence[Tensor]) -> bool:
        torch, device = self._torch, self._device
        for x, (shape, dtype) in zip(tensors, self._given, strict=True):
            if type(x) is not torch.Tensor or x.layout is not torch.strided or x.is_nested or x.device != device:
                return False
            if x.shape != shape or x.dtype is not dtype or not x.is_contiguous() or x.requires_grad or x.is_neg():
                return False
        return not self._apart or not any(self._overlap(tensors, *pair) for pair in self._apart)

    def _overlap(self, tensors: Sequence[Tensor], a: int, b: int) -> bool:
        return -self._bytes[a] < tensors[a].data_ptr() - tensors[b].data_ptr() < self._bytes[b]

    def __call__(self, given: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if not given or len(given) != len(self._given) or not self._fits(given):
            return None
        try:
            tensors = [*given, *(make(shape, dtype=dtype, device=self._device) for make, shape, dtype in self._new)]
        except self._torch.cuda.OutOfMemoryError:
            return None
        if not self._call([tensors[at].data_ptr() for at in self._places]):
            return None
        return tuple([tensors[at] for at in self._results])
