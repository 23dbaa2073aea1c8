"""The lowering passes that every back end shares, and their order on a machine with no GPU threads.

Each maps a func to a func and keeps its bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from refcomp.lowering.allocations import place_allocations
from refcomp.lowering.blocks import erase_blocks
from refcomp.lowering.guards import guard_accesses
from refcomp.lowering.simplify import simplify_func
from refcomp.lowering.splitting import split_loops
from refcomp.lowering.tails import peel_tails
from refcomp.lowering.unswitch import unswitch_loops, unswitch_vectors
from refcomp.spec.backend import Pass
from refcomp.spec.ir import Call, For, Func, LoopKind
from refcomp.spec.node import Node, rewrite
from refcomp.support.errors import TargetError

__all__ = ["erase_blocks", "guard_accesses", "host_passes", "peel_tails", "place_allocations", "simplify_func"]
__all__ += ["split_loops", "unswitch_loops", "unswitch_vectors"]


def _unbind(language: str, func: Func) -> Func:
    """Loops that are bound to GPU axes become ordinary ones, and those over blocks may use threads."""

    def change(node: Node) -> Node | None:
        if isinstance(node, Call) and language not in dict(node.instruction.emit):
            name = node.instruction.name
            raise TargetError(f"the instruction {name} has no {language} template, so this target cannot run it")
        if isinstance(node, For) and node.kind is LoopKind.BOUND:
            kind = LoopKind.PARALLEL if node.thread.startswith("blockIdx") else LoopKind.SERIAL
            return node.but(kind=kind, thread="")
        return None

    return rewrite(func, change)


def host_passes(language: str, extra: Sequence[Pass] = ()) -> list[Pass]:
    """Passes that leave loops, ifs, stores and allocations, with every access in bounds. `extra` exact ones go last.

    They refuse an instruction that has no template in `language`.
    """
    passes = [
        Pass("unbind", partial(_unbind, language)),
        Pass("erase_blocks", erase_blocks),
        Pass("guard_accesses", guard_accesses),
        Pass("place_allocations", place_allocations),
        Pass("simplify", simplify_func),
        *extra,
    ]
    last = passes.pop()
    return [*passes, replace(last, run=lambda func: last.run(func).but(lowered=True))]
