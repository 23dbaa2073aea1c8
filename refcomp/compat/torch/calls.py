"""One variant's call on torch's tensors, with all that follows from their shapes and strides worked out beforehand."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from refcomp.compat.torch.layouts import Layout, is_dense, is_static, layout_of
from refcomp.runtime.variant import Call, CallLog, Variant
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Array, Backend, Sizes
from refcomp.spec.expr import Buffer
from refcomp.spec.graph import Graph
from refcomp.support.errors import Error

Argument: TypeAlias = "torch.Tensor | int | float"


class Feed(NamedTuple):
    """How the argument `at` becomes an input: as it lies, or as the tensor that `copy` makes of it."""

    at: int
    shape: tuple[int, ...]
    layout: Layout
    copy: Callable[[Argument], torch.Tensor] | None = None

    @staticmethod
    def of(port: Buffer, at: int, x: Argument, device: torch.device) -> Feed:
        dtype = getattr(torch, port.dtype)
        if not isinstance(x, torch.Tensor):
            shape = (int(x), 0) if port.shape else ()  # a size comes as the extent of a tensor with no elements
            return Feed(at, shape, Layout.row_major(len(shape)), partial(torch.full, shape, dtype=dtype, device=device))
        if x.dtype is not dtype:
            raise Error(f"{port.name} was traced as {dtype}, but it is {x.dtype}")
        if x.device == device and not x.is_neg() and (layout := layout_of(x.shape, x.stride())):
            return Feed(at, tuple(x.shape), layout)
        return Feed(at, tuple(x.shape), Layout.row_major(x.ndim), partial(_row_major, device))


def _row_major(device: torch.device, x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=device).copy_(x)


@cache
def _openmp() -> ctypes.CDLL | None:
    """A handle finds the symbols of what its library was linked with, and so this finds the runtime that torch uses."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


@lru_cache(maxsize=4096)
def borrowed(backend: Backend, address: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """The array owns nothing, so it serves whichever tensor is at that address later, and keeps none alive."""
    if not address and 0 not in shape:
        raise Error(f"a tensor of shape {shape} has no storage")
    return backend.borrow(address, shape, dtype)


def memory_of(backend: Backend, device: torch.device) -> torch.device:
    """Where a back end's arrays are, for tensors on some device."""
    if backend.interprets or not backend.gpu_threads:
        return torch.device("cpu")
    return device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


class BoundCall:
    """A variant at fixed sizes, whose inputs are some weights and then the `feeds`. Torch allocates its results.

    `results` has the fake tensor and the layout of each output that replaces no input.
    """

    def __init__(
        self,
        variant: Variant,
        sizes: Sizes,
        feeds: Sequence[Feed],
        results: Sequence[tuple[torch.Tensor, Layout]],
        device: torch.device,
    ) -> None:
        self.variant, self.sizes, self.feeds, self.results, self.device = variant, sizes, feeds, results, device
        self.executable, self.backend = variant.whole or variant.part_for(sizes), variant.device.backend
        if openmp := _openmp():
            self.executable.share_threads(openmp)
        assert isinstance(variant.program, Graph)
        self.inputs = len(variant.program.inputs)
        first, outputs = self.inputs - len(feeds), range(self.inputs, len(variant.params))
        rooms = [variant.room(at, sizes) for at in outputs]
        self.shapes = [*(feed.layout.stored(feed.shape) for feed in feeds), *rooms]
        self.dtypes = [x.dtype.numpy for x in variant.params[first:]]
        self.copied_back = [at - first for at in variant.results if at < self.inputs and feeds[at - first].copy]
        self.unfinished = [at for at in range(len(results)) if not self._is_direct(at)]
        self.makers = [
            _maker(*results[at], room)
            if at < len(results) and at not in self.unfinished
            else partial(torch.empty, room, dtype=getattr(torch, y.dtype), device=device)
            for at, (room, y) in enumerate(zip(rooms, variant.params[self.inputs :], strict=True))
        ]

    def _is_direct(self, at: int) -> bool:
        """Whether the kernels can write a result into the tensor that is returned."""
        fake, is_sized = self.results[at][0], self.inputs + at not in self.variant.from_data
        return is_sized and fake.device == self.device and (not is_static(fake) or is_dense(fake))

    def __call__(self, weights: Sequence[Array], args: Sequence[Argument]) -> list[torch.Tensor]:
        given = [args[at] if copy is None else copy(args[at]) for at, _, _, copy in self.feeds]
        tensors = given + (made := [make() for make in self.makers])
        with self.backend.calling(tensors[-1:]):
            addresses = map(torch.Tensor.data_ptr, tensors)
            arrays = [*weights, *map(partial(borrowed, self.backend), addresses, self.shapes, self.dtypes)]
            bound = self.variant.execute(Call(self.variant, self.executable, arrays, self.sizes), CallLog())
        for at in self.copied_back:
            torch.Tensor.copy_(args[self.feeds[at].at], given[at])
        for at in self.unfinished:
            made[at] = self._finished(at, made[at], {**self.sizes, **(bound or {})})
        return made

    def _finished(self, at: int, room: torch.Tensor, sizes: Mapping[str, int]) -> torch.Tensor:
        """A result that could not be written in its place: its size comes from the data, or torch has it elsewhere."""
        stored, (fake, layout) = shape_at(self.variant.params[self.inputs + at], sizes), self.results[at]
        values = room.view(-1)[: math.prod(stored)].view(stored).permute(layout.restored(range(len(stored))))
        return _maker(fake, layout, stored)().copy_(values)


def _maker(fake: torch.Tensor, layout: Layout, stored: tuple[int, ...]) -> Callable[[], torch.Tensor]:
    """What allocates a result. Torch's views of it count on the strides of its fake."""
    shape = layout.restored(stored)
    exact = is_static(fake) and not any(n > 1 and not step for n, step in zip(shape, fake.stride(), strict=True))
    strides = fake.stride() if exact else layout.strides(stored)
    return partial(torch.empty_strided, shape, strides, dtype=fake.dtype, device=fake.device)
