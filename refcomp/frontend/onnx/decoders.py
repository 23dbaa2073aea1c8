"""Recognises a decoder with a cache of keys and values, whose sizes change at every call.

Its code is made for two kinds of call, a prompt and a step of one token, and each covers every length of the context.
That changes no result: it only decides which sizes share code, and what is built ahead of its first use.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import NodeProto

from refcomp.frontend.onnx.context import domain_of
from refcomp.frontend.ports import Port
from refcomp.graph.specialize import Feeds, Inputs, each
from refcomp.ops.summation import DOT_HEAD
from refcomp.spec.dtypes import HALVES, DType

_WRITES = {"GroupQueryAttention": {1: 3, 2: 4}, "TensorScatter": {0: 0}}
"""For the operators that may update a cache in place, the place of each present and that of its past."""
_APPENDS = {"MultiHeadAttention": {1: 6, 2: 7}, "QAttention": {1: 8}, "Attention": {1: 4, 2: 5}}
_MOVES = {"Cast", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}

MOST_TOKENS, MOST_CONTEXT, MOST_CAPACITY = 4 << 10, 64 << 10, 1 << 20
"""The sizes that the first build covers. Memory is planned for them, so larger ones get ranges of their own."""
PLAIN_TOKENS = 1 << 10
"""The same where attention is spelled out, and masks and scores grow with the sizes. The context then goes up to
`DOT_HEAD`, so that a sum over it is one chain."""
_EXAMPLE_TOKENS, _EXAMPLE_PAST, _EXAMPLE_ROOM = 3, 7, 9


def caches_of(nodes: Sequence[NodeProto], inputs: Mapping[str, Port], outputs: Sequence[str]) -> dict[str, str]:
    """For each output that is an input with rows added or replaced, that input."""
    sources = {name: (name, False) for name, port in inputs.items() if len(port.shape or ()) > 2}
    for node in nodes:
        kind, given = node.op_type, list(node.input)
        places = {0: 0} if kind == "Concat" else _WRITES.get(kind) or _APPENDS.get(kind, {})
        for at, y in enumerate(node.output):
            place = places.get(at, 0 if kind in _MOVES else len(given))
            if place < len(given) and given[place] in sources:
                past, changed = sources[given[place]]
                sources[y] = past, changed or at in places
    attends = any(node.op_type == "Softmax" or node.op_type.endswith("Attention") for node in nodes)
    return {y: sources[y][0] for y in outputs if attends and y in sources and sources[y][1]}


@dataclass(frozen=True)
class Decoder:
    """`labels` names the dimensions of the inputs, as a `Segment` takes them. Of those names, `tokens` counts a call's
    new tokens, the `pasts` a cache's places, and the `totals` all tokens so far. The inputs `counts` hold that total.
    Code is built ahead for a context of each length in `starts`.
    """

    labels: Mapping[str, Sequence[str | None]]
    tokens: str
    pasts: frozenset[str]
    totals: frozenset[str]
    counts: frozenset[str]
    ranges: Mapping[str, tuple[int, int]]
    starts: Sequence[int]

    def expected(self, inputs: Inputs) -> list[Inputs]:
        """A prompt and a step like this call, at sizes that are the same for every call and equal by no chance."""

        def example(start: int, new: int) -> Feeds:
            total, past = start + new, start + _EXAMPLE_ROOM if inputs.shared else start
            sizes = {self.tokens: new} | dict.fromkeys(self.pasts, past) | dict.fromkeys(self.totals, total)

            def like(name: str, x: np.ndarray) -> np.ndarray:
                labels = self.labels.get(name, [None] * x.ndim)
                shape = [sizes.get(label or "", n) for label, n in zip(labels, x.shape, strict=True)]
                return np.full(shape, total, x.dtype) if name in self.counts else np.broadcast_to(x.dtype.type(), shape)

            return {name: each(value, partial(like, name)) for name, value in inputs.feeds.items()}

        return [Inputs(example(at, new), shared=inputs.shared) for at in self.starts for new in (_EXAMPLE_TOKENS, 1)]


def _takes_past(node: NodeProto, dtype: DType | None) -> bool:
    """Whether a node is attention whose reader gives `cached_attention`, for a past of this dtype."""
    place = _APPENDS.get(node.op_type, {}).get(1, len(node.input))
    return any(node.input[place : place + 1]) and (bool(domain_of(node)) or dtype not in HALVES)


def decoder_of(
    nodes: Sequence[NodeProto], inputs: Sequence[Port], outputs: Sequence[Port], caches: Mapping[str, str]
) -> Decoder | None:
    """What the dimensions of a model with these caches mean, if it takes any number of tokens."""
    kept, others = ([x for x in inputs if (x.name in caches.values()) is side] for side in (True, False))
    batch = {x.labels[0] for x in others if x.labels}
    free = {x.name: [label for label in x.labels if label and label not in batch] for x in inputs}
    new = [free[x.name][0] for x in others if free[x.name]]
    given = {label for y in outputs if y.name not in caches for label in y.labels}
    if not kept or not new:
        return None
    tokens = next(filter(given.__contains__, new), new[0])
    lengths = {x.name: x.labels[-2] if x.labels[-2] in free[x.name] else next(iter(free[x.name]), None) for x in kept}
    pasts = frozenset(label for label in lengths.values() if label and label != tokens)
    # A mask's last axis is the total, unless it is an encoder's length, which is an inner axis of its states too.
    inner = {label for x in inputs for label in x.labels[:-1]} | batch | pasts | {tokens}
    totals = frozenset(label for x in others for label in x.labels[-1:] if label and label not in inner)
    grouped = [node for node in nodes if node.op_type == "GroupQueryAttention"]
    counts = frozenset(name for node in grouped for name in node.input[6:7] if name in free)
    labels: dict[str, Sequence[str | None]] = {f"{name}_value": [f"{name}_value"] for name in counts}
    totals |= labels.keys()
    # A cache's heads and their size may be declared as symbols, but they never change.
    labels |= {x.name: [n if n in batch or n == lengths[x.name] else None for n in x.labels] for x in kept}
    labels |= {x.name: x.labels for x in others}
    is_fused = grouped or any(_takes_past(node, kept[0].dtype) for node in nodes)
    most, context = (MOST_TOKENS, MOST_CONTEXT) if is_fused else (PLAIN_TOKENS, DOT_HEAD)
    ranges = dict.fromkeys(pasts, (0, MOST_CAPACITY if grouped else context - most))
    ranges |= dict.fromkeys(totals, (1, context)) | {tokens: (2, most)}
    # A model may branch on its length, as LongRoPE does for its tables, and each side has code of its own.
    far = [context - most - _EXAMPLE_PAST] if any(node.op_type == "If" for node in nodes) else []
    return Decoder(labels, tokens, pasts, totals, counts, ranges, [_EXAMPLE_PAST, *far])
