"""Gives each draw of random numbers its own counters, as JAX splits keys.

A model that draws has one more input, `RANDOM_STATE`, which differs at each call. So a draw is an ordinary function of
an input, which no pass can fold or merge with another. Each trip of a loop makes its own state from the one outside.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from zlib import crc32

from onnx import NodeProto

from refcomp import ops
from refcomp.frontend.onnx.context import name_of
from refcomp.frontend.onnx.protos import nested_nodes
from refcomp.spec.dtypes import U64
from refcomp.spec.tensor import Tensor

_DRAWING = {"RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli", "Multinomial"}


def draws(nodes: Iterable[NodeProto], opset: int, constants: Mapping[str, Tensor]) -> bool:
    """Whether any of some nodes, or of those within them, may draw random numbers."""
    inner = list(nested_nodes(nodes))
    values = [(y, a.t) for node in inner if node.op_type == "Constant" for a in node.attribute for y in node.output]
    false = {name for name, t in values if t.data_type == t.BOOL and not any(t.raw_data or t.int32_data)}

    def is_false(name: str) -> bool:
        stored = constants.get(name)
        return not name or name in false or bool(stored and stored.constant and not stored.constant.array.any())

    def drops(node: NodeProto) -> bool:
        if node.op_type == "Dropout" and opset < 7:
            return not any(a.name == "is_test" and a.i for a in node.attribute)
        at = {"Dropout": 2, "com.microsoft.BiasDropout": 4}.get(name_of(node), len(node.input))
        return not all(map(is_false, node.input[at : at + 1]))

    return any(name_of(node) in _DRAWING or drops(node) for node in inner)


def _key_of(text: str) -> Tensor:
    return ops.constant(crc32(text.encode()), U64)


def of_trip(state: Tensor, path: str, count: Tensor) -> Tensor:
    """The state within one trip of the loop at `path`."""
    return ops.philox(state, _key_of(path)) + count.astype(U64)


def start_and_key(state: Tensor, seed: float | None, path: str) -> tuple[Tensor, Tensor]:
    """The first counter and the key for the node at `path`. As in onnxruntime, nodes with one `seed` draw alike."""
    key = _key_of(path) if seed is None else ops.constant(crc32(struct.pack("<d", seed)), U64)
    return ops.philox(ops.reshape(ops.take_range(state, 1, int(seed is None), 1), ()), key), key
