"""One variant's call on torch's tensors, with all that follows from their shapes and strides worked out beforehand."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from refcomp.compat.torch.layouts import Layout, is_dense, is_static, layout_of, result_layout
from refcomp.runtime.variant import Call, CallLog, Variant
from refcomp.spec.addresses import shape_at
from refcomp.spec.backend import Array, Backend, Sizes
from refcomp.spec.expr import Buffer, Expr
from refcomp.spec.graph import Graph
from refcomp.support.errors import Error, Trap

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


class Result(NamedTuple):
    """What torch traced for an output, and its views count on. The `strides` are None if they follow from sizes."""

    dtype: torch.dtype
    device: torch.device
    layout: Layout
    strides: tuple[int, ...] | None
    is_dense: bool

    @staticmethod
    def of(fake: torch.Tensor) -> Result:
        exact = is_static(fake) and all(step or n < 2 for n, step in zip(fake.shape, fake.stride(), strict=True))
        strides = fake.stride() if exact else None
        return Result(fake.dtype, fake.device, result_layout(fake), strides, not exact or is_dense(fake))


@lru_cache(maxsize=256)
def _maker(result: Result, stored: tuple[int, ...]) -> Callable[[], torch.Tensor]:
    shape, strides = result.layout.restored(stored), result.strides or result.layout.strides(stored)
    return partial(torch.empty_strided, shape, strides, dtype=result.dtype, device=result.device)


def _row_major(device: torch.device, x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=device).copy_(x)


@cache
def _openmp() -> ctypes.CDLL | None:
    """A handle finds the symbols of what its library was linked with, and so this finds the runtime that torch uses."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


@lru_cache(maxsize=4096)
def _borrowed(backend: Backend, device: torch.device, address: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """The array owns nothing, so it serves whichever tensor is at that address later, and keeps none alive."""
    return backend.borrow(address, shape, dtype)


def memory_of(backend: Backend, device: torch.device) -> torch.device:
    """Where a back end's arrays are, for tensors on some device."""
    if backend.interprets or not backend.gpu_threads:
        return torch.device("cpu")
    return device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


class BoundCall:
    """A variant at fixed sizes, whose inputs are some weights and then the `feeds`. Torch allocates its outputs."""

    def __init__(
        self, variant: Variant, sizes: Sizes, feeds: Sequence[Feed], results: Sequence[Result], device: torch.device
    ) -> None:
        self.variant, self.sizes, self.feeds, self.results, self.device = variant, sizes, feeds, results, device
        self.executable, self.backend = variant.whole or variant.part_for(sizes), variant.device.backend
        if openmp := _openmp():
            self.executable.share_threads(openmp)
        assert isinstance(variant.program, Graph)
        params, self.inputs = variant.params, len(variant.program.inputs)
        self.weights, rooms = self.inputs - len(feeds), dict[tuple[Expr, ...], tuple[int, ...]]()
        for at, x in enumerate(params):  # a model's layers have few shapes among them
            rooms[x.shape] = rooms.get(x.shape) or variant.room(at, sizes)
        self.shapes, self.dtypes = [rooms[x.shape] for x in params], [x.dtype.numpy for x in params]
        self.copied_back = [at - self.weights for at in variant.results if at < self.inputs]
        self.copied_back = [at for at in self.copied_back if feeds[at].copy]
        self.makers, self.unfinished = list[Callable[[], torch.Tensor]](), list[int]()
        for at, (y, result) in enumerate(zip_longest(params[self.inputs :], results)):
            if result and result.is_dense and result.device == device and self.inputs + at not in variant.from_data:
                self.makers.append(_maker(result, rooms[y.shape]))
            else:
                self.makers.append(partial(torch.empty, rooms[y.shape], dtype=getattr(torch, y.dtype), device=device))
                self.unfinished += [at] * bool(result)
        lengths = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(self.shapes, self.dtypes, strict=True)]
        self.by_address = self.executable.call_by_address(lengths, sizes) if variant.repeatable else None
        self.empties = [at for at, length in enumerate(lengths) if not length]

    def __call__(self, weights: Sequence[int], args: Sequence[Argument]) -> list[torch.Tensor]:
        given = [args[at] if copy is None else copy(args[at]) for at, _, _, copy in self.feeds]
        tensors = given + (made := [make() for make in self.makers])
        addresses = [*weights, *map(torch.Tensor.data_ptr, tensors)]
        if addresses.count(0) != [addresses[at] for at in self.empties].count(0):
            raise Error("a tensor has elements and no storage")
        bound = None if self.by_address and self.by_address(addresses) else self._on_arrays(addresses, tensors)
        for at in self.copied_back:
            torch.Tensor.copy_(args[self.feeds[at].at], given[at])
        for at in self.unfinished:
            made[at] = self._finished(at, made[at], {**self.sizes, **(bound or {})})
        return made

    def _on_arrays(self, addresses: Sequence[int], tensors: Sequence[torch.Tensor]) -> Sizes | None:
        with self.backend.calling(tensors[-1:]):
            arrays = list(map(partial(_borrowed, self.backend, self.device), addresses, self.shapes, self.dtypes))
            try:
                return self.variant.execute(Call(self.variant, self.executable, arrays, self.sizes), CallLog())
            except Trap as trap:
                self.variant.explain(trap, self.sizes)
                raise

    def _finished(self, at: int, room: torch.Tensor, sizes: Sizes) -> torch.Tensor:
        """A result that could not be written in its place: its size comes from the data, or torch has it elsewhere."""
        stored, result = shape_at(self.variant.params[self.inputs + at], sizes), self.results[at]
        values = room.view(-1)[: math.prod(stored)].view(stored).permute(result.layout.restored(range(len(stored))))
        return _maker(result, stored)().copy_(values)
