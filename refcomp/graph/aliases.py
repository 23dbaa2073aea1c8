"""In-place updates: finds the kernels that can make one, and adds a copy wherever the old value is still needed.

Graphs have value semantics, so an alias never changes a result. `in_place` only declares that a result starts as an
argument. `place_copies` then proves, by liveness, that the two may share storage, or else copies the argument first.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import cache, partial

from refcomp.spec.access import accesses
from refcomp.spec.expr import Buffer, Load, Var, const
from refcomp.spec.graph import ALIASES, BRANCH, LOOP, Apply, Graph, aliases_of, mapped
from refcomp.spec.identifiers import Names
from refcomp.spec.ir import Assert, Body, For, Func, Let, Stmt, Store, loaded, nest, statements_of
from refcomp.spec.names import names
from refcomp.spec.nests import Nest
from refcomp.spec.scalar import Local
from refcomp.spec.tensor import Tensor, block_nest, define, make_func
from refcomp.support.locks import compiling, lazy_import


@compiling()
def overwrites(func: Func, at: int) -> bool:
    """Whether a parameter's contents before the call provably affect nothing."""
    with lazy_import():  # it is slow, and a warm load proves nothing
        from refcomp.analysis.coverage import written_first
    output = func.params[at]
    indices = tuple(Var(f"result.{axis}") for axis in range(len(output.shape)))
    loops = [For(var, extent, ()) for var, extent in zip(indices, output.shape, strict=True)]
    found = accesses(func.body + nest(loops, (Let(Var("result.", output.dtype), output[indices], ()),)))
    return written_first([access for access in found if access.buffer == output])


def zeroed(node: Apply) -> Apply:
    """A call whose results start as zeros, as a kernel's do, unless they are aliases or provably written first."""
    if not isinstance(func := node.callee, Func) or func.lowered:
        return node
    for at, result in list(enumerate(func.params))[len(node.arguments) :]:
        if result.name not in aliases_of(func) and not overwrites(func, at):
            taken = Names(names(func))
            loops = [For(Var(taken("zero")), extent, ()) for extent in result.shape]
            fill = Store(result, tuple(loop.var for loop in loops), const(0, result.dtype))
            func = func.but(body=nest(loops, (fill,)) + func.body)
    return node.but(callee=func)


def _copied(first: Stmt) -> tuple[Buffer, Buffer] | None:
    """The target and the source, if a loop nest does nothing but copy one whole buffer to another."""
    if (found := Nest.of(first)) is None or found.block.init or not isinstance(source := found.store.value, Load):
        return None
    whole = tuple(loop.extent for loop in found.loops) == found.store.buffer.shape == source.buffer.shape
    same = found.store.indices == source.indices == tuple(loop.var for loop in found.loops)
    return (found.store.buffer, source.buffer) if whole and same else None


def in_place(node: Apply, constants: Container[Buffer], by_hand: Container[Body]) -> Apply:
    """A kernel that starts with `y = x` and never reads `x` again, as a scatter does, with an alias for that copy."""
    if not isinstance(func := node.callee, Func) or func.body in by_hand or len(func.body) < 2:
        return node
    given = dict(zip(func.params, node.inputs, strict=False))
    match _copied(func.body[0]):
        case (y, x) if y in func.params and x in given and given[x] not in constants and x not in loaded(func.body[1:]):
            return node.but(callee=func.but(body=func.body[1:]).with_annotations({ALIASES: (y.name, x.name)}))
    return node


def _is_view(node: Apply) -> bool:
    return not isinstance(node.callee, Func) and node.callee not in (BRANCH, LOOP)


def owners(graph: Graph, aliases: bool = True) -> Callable[[Buffer], Buffer]:
    """Gives the tensor whose memory a tensor is: itself, unless it is a view or, with `aliases`, an update."""
    found: dict[Buffer, Buffer] = {}
    for node in graph.nodes:
        for y, x in ({0: 0} if _is_view(node) else node.aliases if aliases else {}).items():
            found[node.results[y]] = found.get(node.inputs[x], node.inputs[x])
    return lambda buffer: found.get(buffer, buffer)


class _Copier:
    """Adds copies to a graph and its regions. `lower` takes the func of one through the target's rules and passes."""

    def __init__(self, fresh: Names, lower: Callable[[Func], Func]) -> None:
        self.fresh, self.lower = fresh, lower
        self.func = cache(self._func)

    def _func(self, like: Buffer, over: bool) -> Func:
        x, old, y = (Tensor.like(like, name) for name in ("x", "old", "y"))
        axes = tuple(Local(f"i{axis}") for axis in range(x.ndim))
        ranges = [(var, "spatial", extent) for var, extent in zip(axes, like.shape, strict=True)]
        define([y], block_nest("copy", ranges, (Store(y.buffer, axes, Load(x.buffer, axes)),)))
        func = make_func("copy", [x, *[old] * over, y], [y.op], ["x", *["old"] * over, "y"])
        aliases = {ALIASES: (func.params[2].name, func.params[1].name)} if over else {}
        return self.lower(func.with_annotations(aliases)).but(name=self.fresh("copy"))

    def copy(self, nodes: list[Apply], fresh: Names, x: Buffer, *old: Buffer) -> Buffer:
        """Append a copy of `x`, into new memory or over an `old` tensor."""
        y = x.but(name=fresh("copied"))
        nodes.append(Apply(self.func(x.but(name="x"), bool(old)), (x, *old), (y,)))
        return y

    def updates(self, graph: Graph, targets: Mapping[int, int], fresh: Names) -> list[Apply]:
        """The nodes, with a copy before each update of a value that is not the graph's to overwrite, or is live."""
        value = owners(graph, aliases=False)
        last_read = {value(x): at for at, node in enumerate(graph.nodes) for x in node.inputs}
        writable = {y for node in graph.nodes for y in node.results} | {graph.inputs[x] for x in targets.values()}
        writable -= set(map(value, graph.outputs))
        nodes: list[Apply] = []
        for at, node in enumerate(graph.nodes):
            inputs, read = list(node.inputs), list(map(value, node.inputs))
            for x in node.aliases.values():
                if read[x] not in writable or last_read[read[x]] > at or read.count(read[x]) > 1:
                    inputs[x] = self.copy(nodes, fresh, inputs[x])
            # A loop's body leaves each state where it found it, so the next trip needs no pointer to change.
            regions = partial(self.graph, targets=node.aliases if node.callee == LOOP else {})
            arguments = mapped(node.arguments, Buffer, partial(next, iter(inputs)))
            nodes.append(node.but(arguments=mapped(arguments, Graph, regions)))
        return nodes

    def graph(self, graph: Graph, targets: Mapping[int, int]) -> Graph:
        """A graph in which each output has memory of its own, or that of the input which `targets` gives for it."""
        fresh, outputs = graph.names(), list(graph.outputs)
        nodes = self.updates(graph, targets, fresh)
        owner = owners(graph.but(nodes=tuple(nodes)))
        free = {y for node in nodes for y in node.results}
        overwritten = {graph.inputs[x] for x in targets.values()}
        misplaced = {y: graph.inputs[x] for y, x in targets.items() if owner(outputs[y]) != graph.inputs[x]}
        # As in a parallel move, every value leaves the memory that is about to be overwritten before any is.
        for at, y in enumerate(graph.outputs):
            if owner(y) in overwritten if at in misplaced else at not in targets and owner(y) not in free:
                outputs[at] = self.copy(nodes, fresh, y)
            if at not in targets:
                free.discard(owner(y))
        for at, target in misplaced.items():
            outputs[at] = self.copy(nodes, fresh, outputs[at], target)
        return graph.but(nodes=tuple(nodes), outputs=tuple(outputs))


def _checks_first(graph: Graph) -> Graph:
    """Moves each kernel that may trap before all updates of the caller's memory, unless it needs the result of one.

    So a decoder whose last layer has no room for a token has not yet evicted any from its first layer's cache.
    """
    if not graph.in_place:
        return graph
    owner, given = owners(graph), {graph.inputs[x] for x in graph.in_place.values()}
    may_trap, updated = cache(lambda func: bool(statements_of(func, Assert))), set[Buffer]()
    for node in graph.nodes:
        if not updated.isdisjoint(node.inputs) or any(owner(node.results[y]) in given for y in node.aliases):
            updated.update(node.results)
    start = next((at for at, node in enumerate(graph.nodes) if not updated.isdisjoint(node.results)), 0)
    early, late, needed = list[Apply](), list[Apply](), set[Buffer]()
    for node in reversed(graph.nodes[start:]):
        checks = updated.isdisjoint([*node.inputs, *node.results]) and isinstance(node.callee, Func)
        if (checks and may_trap(node.callee)) or not needed.isdisjoint(node.results):
            needed.update(node.inputs)
            early.append(node)
        else:
            late.append(node)
    return graph.but(nodes=(*graph.nodes[:start], *early[::-1], *late[::-1])) if updated else graph


def place_copies(graph: Graph, lower: Callable[[Func], Func]) -> Graph:
    """A graph of kernels in which every alias may share storage, and every output has the memory that it must."""
    return _Copier(graph.names(), lower).graph(_checks_first(graph), graph.in_place)
