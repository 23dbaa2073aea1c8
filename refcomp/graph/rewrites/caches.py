"""Spells attention over a cache as matmuls and a softmax, for a target whose rules do better with those."""

from __future__ import annotations

from refcomp import ops
from refcomp.graph.matching import Site
from refcomp.spec.tensor import Origin, Tensor


def rewrite(y: Tensor, site: Site) -> Tensor | None:
    """`cached_attention` is its definition."""
    match site.producer(y):
        case Origin(ops.cached_attention, arguments):
            return ops.cached_attention.define(*arguments)
    return None
