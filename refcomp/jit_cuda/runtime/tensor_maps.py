"""Tensor maps: the descriptions of buffers that TMA, the copy engine, needs, and that the driver encodes."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from math import prod

import numpy as np

from refcomp.jit_cuda.codegen.calls import TensorMap
from refcomp.jit_cuda.target import driver
from refcomp.spec.addresses import shape_at
from refcomp.support.errors import TargetError

_BYTES, _ALIGNMENT = 128, 64
_UNSIGNED = {1: 0, 2: 1, 4: 2}
"""The driver's numbers for the unsigned types. A copy needs to know only the size."""
_SWIZZLE_128, _FETCH_128 = 3, 2


def encode(described: TensorMap, pointer: int, sizes: Mapping[str, int]) -> np.ndarray:
    """A tensor map as a kernel's argument."""
    buffer, size = described.buffer, described.buffer.dtype.bytes
    *lead, rows, columns = shape_at(buffer, sizes)
    room = np.zeros(_BYTES + _ALIGNMENT, np.uint8)
    found = room[-room.ctypes.data % _ALIGNMENT :][:_BYTES]
    if not rows * columns * prod(lead):  # the driver describes no empty buffer, and tensorize lets no tile of one move
        return found.view([("bytes", np.uint8, _BYTES)])
    wide, narrow = ctypes.c_uint64 * 3, ctypes.c_uint32 * 3
    layout = wide(columns, rows, prod(lead)), wide(columns * size, rows * columns * size)
    box = narrow(*described.box[::-1], 1), narrow(1, 1, 1)
    address, start = ctypes.c_void_p(found.ctypes.data), ctypes.c_void_p(pointer)
    if driver().cuTensorMapEncodeTiled(
        address, _UNSIGNED[size], 3, start, *layout, *box, 0, _SWIZZLE_128, _FETCH_128, 0
    ):
        raise TargetError(f"the copy engine cannot describe {buffer.name}, of shape {(*lead, rows, columns)}")
    return found.view([("bytes", np.uint8, _BYTES)])
