"""Rematerialisation: a large mask that is a short formula of smaller tensors is computed where it is read.

A causal mask has an element for each query and key, so to store it would take memory that is quadratic in the tokens.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cache

from refcomp.graph.checks import replay_change
from refcomp.graph.stages import StagePattern
from refcomp.spec import elementary
from refcomp.spec.addresses import footprint
from refcomp.spec.expr import ONE, Expr, Load, Op, substitute
from refcomp.spec.node import Node, Tree, find, rewrite
from refcomp.spec.tensor import Handle, Tensor, define, in_order, make_func

MOST_OPERATIONS = 40
"""A longer formula takes more time than the products that make a score."""


def rematerialize(masks: Collection[Tensor], stages: Iterable[StagePattern], largest: int, check: bool) -> bool:
    """Put the formulas of the `masks` of over `largest` bytes in the stages that read them. Says if any changed."""

    @cache
    def formula(x: Tensor) -> tuple[StagePattern, Expr] | None:
        if x.stage is None or (pattern := StagePattern(x.stage)).nest is None or pattern.reduces:
            return None
        # A vector is worth storing, unless it only counts: a comparison of indices needs no load.
        if (ONE in x.buffer.shape[-2:] or x.ndim < 2) and x.varies:
            return None
        value = inlined(pattern.element([loop.var for loop in pattern.nest.loops]))
        operations = [op.name for op in find(value, Op)]
        is_short = len(operations) <= MOST_OPERATIONS and not set(operations) & set(elementary.NAMES)
        return (pattern, value) if is_short and not any(map(pattern.looks_up, x.stage.inputs)) else None

    def inlined(tree: Tree, only: Collection[Tensor] | None = None) -> Tree:
        def element(node: Node) -> Expr | None:
            if not (isinstance(node, Load) and isinstance(node.buffer, Handle)):
                return None
            found = formula(node.buffer.tensor) if only is None or node.buffer.tensor in only else None
            if found is None or found[0].nest is None:
                return None
            return substitute(found[1], {x.var: at for x, at in zip(found[0].nest.loops, node.indices, strict=True)})

        return rewrite(tree, element)

    large = {x for x in masks if footprint(x.buffer) > largest and formula(x)}
    readers = [y for y in stages if y.nest and not y.is_anchor and not large.isdisjoint(y.stage.inputs)]
    for reader in readers:
        y, wanted = reader.result, {x for x in large.intersection(reader.stage.inputs) if not reader.looks_up(x)}
        define([y], inlined(reader.stage.body, wanted))
        if check:
            _replay(reader, wanted)
    return bool(readers)


def _replay(reader: StagePattern, masks: Collection[Tensor]) -> None:
    y = reader.result
    before = [*in_order(masks, lambda x: None if x in y.op.inputs else x.stage), reader.stage]
    made = {x for stage in before for x in stage.outputs}
    params = [*dict.fromkeys(x for stage in (*before, y.op) for x in stage.inputs if x not in made), y]
    replay_change(make_func(y.name, params, before), make_func(y.name, params, [y.op]), "rematerialising a mask")
