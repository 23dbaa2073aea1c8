"""Takes the large tensors out of a serialised model, so that protobuf does not copy them, nor Python copy its copy."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

_PATH = (7, 5, 9)  # the numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data
_LARGE = 1 << 16
_MOST_FIELDS = 200_000  # past this, protobuf alone is quicker


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 0x7F) << shift, at + 1
        if data[at - 1] < 0x80:
            return value, at
    raise IndexError


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)


def _fields(data: memoryview, seen: Iterator[int]) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field of a message: its tag, its contents, and all its bytes."""
    end = 0
    while end < len(data):
        tag, start = _varint(data, first := end)
        # The low three bits are the wire type: 0 is a varint, 2 has a length, and 1 and 5 are of 64 and 32 bits.
        if tag & 7 == 0:
            end = _varint(data, start)[1]
        else:
            size, start = _varint(data, start) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], start)
            end = start + size
        if end > len(data) or next(seen) > _MOST_FIELDS:
            raise IndexError
        yield tag, data[start:end], data[first:end]


def split_weights(model: memoryview) -> tuple[bytes, dict[int, memoryview]]:
    """A model without the raw data of its large initializers, and that data by their positions.

    Bytes that cannot be followed come back whole, for protobuf to judge.
    """
    weights: dict[int, memoryview] = {}
    seen, tensors = count(), count()

    def strip(data: memoryview, depth: int, place: int) -> bytes:
        """A message that lies `depth` steps along the path, encoded again. `place` numbers its initializer."""
        parts: list[bytes | memoryview] = []
        for tag, contents, whole in _fields(data, seen):
            wanted = tag == _PATH[depth] << 3 | 2
            place = next(tensors) if wanted and depth == 1 else place
            if wanted and depth == 2:
                weights[place] = contents
            elif wanted and (depth == 0 or len(contents) >= _LARGE):
                inner = strip(contents, depth + 1, place)
                parts += [_encoded(tag), _encoded(len(inner)), inner]
            else:
                parts.append(whole)
        return b"".join(parts)

    try:
        return strip(model, 0, 0) if len(model) >= _LARGE else bytes(model), weights
    except LookupError:
        return bytes(model), {}
