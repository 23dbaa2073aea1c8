"""Spells the operators of a cache in the forms that give a GPU's threads enough to share."""

from __future__ import annotations

from refcomp import ops
from refcomp.graph.matching import Site
from refcomp.spec.tensor import Origin, Tensor


def rewrite(y: Tensor, site: Site) -> Tensor | None:
    """`cached_attention` is its definition. `write_cache` loops over features first, which are provably independent."""
    match site.producer(y):
        case Origin(ops.cached_attention, arguments):
            return ops.cached_attention.define(*arguments)
        case Origin(ops.write_cache, [cache, rows, starts, False]):
            return ops.write_cache(cache, rows, starts, True)
    return None
