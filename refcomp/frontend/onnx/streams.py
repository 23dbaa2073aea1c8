"""Gives each draw of random numbers its own counters, as JAX splits keys.

A model that draws has one more input, `RANDOM_STATE`, which differs at each call. So a draw is an ordinary function of
an input, which no pass can fold or merge with another. Each trip of a loop makes its own state from the one outside.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence, Set
from zlib import crc32

from onnx import GraphProto, NodeProto

from refcomp import ops
from refcomp.frontend.onnx.context import name_of
from refcomp.spec.dtypes import U64
from refcomp.spec.tensor import Tensor

_DRAWING = {"RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli", "Multinomial"}


def draws(nodes: Sequence[NodeProto], opset: int, false: Set[str] = frozenset()) -> bool:
    """Whether any of a graph's nodes, or of those within them, may draw. The values named in `false` surely are."""
    values = [(y, a.t) for node in nodes if node.op_type == "Constant" for a in node.attribute for y in node.output]
    flags = ((name, t) for name, t in values if t.data_type == t.BOOL and not t.external_data)
    false = {"", *false, *(name for name, t in flags if not any(t.raw_data or t.int32_data))}

    def drops(node: NodeProto) -> bool:
        if node.op_type == "Dropout" and opset < 7:
            return not any(a.name == "is_test" and a.i for a in node.attribute)
        at = {"Dropout": 2, "com.microsoft.BiasDropout": 4}.get(name_of(node), len(node.input))
        return not set(node.input[at : at + 1]) <= false

    def within(graph: GraphProto) -> bool:
        return draws(graph.node, opset, false - {x.name for x in (*graph.input, *graph.initializer)})

    graphs = (a.g for node in nodes for a in node.attribute if a.HasField("g"))
    return any(name_of(node) in _DRAWING or drops(node) for node in nodes) or any(map(within, graphs))


def _key_of(text: str) -> Tensor:
    return ops.constant(crc32(text.encode()), U64)


def of_trip(state: Tensor, path: str, count: Tensor) -> Tensor:
    """The state within one trip of the loop at `path`."""
    return ops.philox(state, _key_of(path)) + count.astype(U64)


def start_and_key(state: Tensor, seed: float | None, path: str) -> tuple[Tensor, Tensor]:
    """The first counter and the key for the node at `path`. As in onnxruntime, nodes with one `seed` draw alike."""
    key = _key_of(path) if seed is None else ops.constant(crc32(struct.pack("<d", seed)), U64)
    return ops.philox(ops.reshape(ops.take_range(state, 1, int(seed is None), 1), ()), key), key
