"""A lowering pass for cores without masks: it tests for padding once for each run of elements, and not for each one."""

from __future__ import annotations

from refcomp.spec.access import reads_memory
from refcomp.spec.expr import TRUE, Op, all_of, cast, conjuncts, op, variables
from refcomp.spec.ir import For, Func, If, Store
from refcomp.spec.names import unique_names
from refcomp.spec.node import Node, rewrite


def _branch(store: Store) -> If | Store:
    """A store of a value or else of a constant, as a choice between two stores."""
    match store.value:
        case Op("cast", (Op("if_then_else", (test, *sides)),), dtype):
            return _branch(store.but(value=op("if_then_else", test, *(cast(side, dtype) for side in sides))))
        case Op("if_then_else", (test, value, fill)) if not reads_memory(test) and not reads_memory(fill):
            return If(test, (_branch(store.but(value=value)),), (store.but(value=fill),))
    return store


def _hoisted(loop: For) -> If | For:
    """A loop that holds only a branch, within the tests that do not change as it runs."""
    match loop.body:
        case (If(test, body, orelse),) if not reads_memory(test):
            outside = all_of(part for part in conjuncts(test) if loop.var not in variables(part))
            inside = all_of(part for part in conjuncts(test) if loop.var in variables(part))
            if outside != TRUE:
                rest = loop.but(body=body if inside == TRUE else (If(inside, body, orelse),))
                return If(outside, (_hoisted(rest),), (loop.but(body=orelse),) if orelse else ())
    return loop


def unswitch(func: Func) -> Func:
    """Turn each pad's choice into a branch, and move each of its tests out of the loops that do not change it."""

    def change(node: Node) -> Node | None:
        return _branch(node) if isinstance(node, Store) else _hoisted(node) if isinstance(node, For) else None

    return unique_names(rewrite(func, change))
